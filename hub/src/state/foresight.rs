//! What Deliveries render to, whether or not a cluster may start on that yet. The command line asks this
//! of a core of its own, to which no agent is connected.

use std::collections::BTreeMap;

use spokesync_api::{UnitState, names::ClusterName};
use spokesync_proto::{
    Directive, PROTOCOL_VERSION, Picture, Reserved, Unit, UnitId,
    wire::{Api, Facts},
};

use super::{Hub, Input};
use crate::{
    deliver::{Line, Presence},
    fleet::{AgentFacts, Report},
    resolve::Selector,
};

/// What a cluster counts as that has never said its version.
const ASSUMED_VERSION: &str = "v1.34.0";

impl Hub {
    pub fn suppose_connected(&mut self, apis: &[Api]) {
        let unheard = self.fleet.members.iter().filter(|(_, member)| member.facts.is_none());
        for cluster in Vec::from_iter(unheard.map(|(name, _)| name.clone())) {
            let stored = self
                .clusters
                .get(cluster.as_str())
                .and_then(|record| record.status.as_ref()?.report.cluster.clone());
            let (server_version, server_platform) = stored
                .map_or((ASSUMED_VERSION.into(), String::new()), |info| (info.server_version, info.platform));
            let facts = Facts { server_version, server_platform, apis: apis.to_vec(), ..Facts::default() };
            self.handle(
                Input::Connected(
                    cluster.clone(),
                    AgentFacts { protocol_version: PROTOCOL_VERSION, ..AgentFacts::default() },
                ),
                self.now,
            );
            self.handle(
                Input::Reported(cluster, Report { facts: Some(facts.into()), ..Report::default() }),
                self.now,
            );
        }
    }

    pub fn is_in_use(&self, source: &str) -> bool {
        let name = source.rsplit('/').next().and_then(|name| name.split('@').next());
        let is_of_a_package =
            self.packages.all.values().any(|package| package.sources().any(|own| Some(own) == name));
        self.deliveries
            .plans
            .values()
            .any(|plan| plan.sources.contains(source) || is_of_a_package && !plan.packages.is_empty())
    }

    fn unit_of(&self, line: &Line) -> Option<&Unit> {
        Some(&self.renders.result(line.slot?.1)?.as_ref().ok()?.unit)
    }

    /// Of each component, or why there is none. `None` if the Delivery does not select the cluster.
    pub fn rendered(
        &self,
        delivery: &str,
        cluster: &ClusterName,
    ) -> Option<Vec<(&UnitId, Result<&Unit, &str>)>> {
        let site =
            self.deliveries.site(delivery, cluster).filter(|site| site.presence == Presence::Selected)?;
        Some(
            site.lines
                .iter()
                .map(|line| (&line.id, self.unit_of(line).ok_or(line.outlook.message.as_str())))
                .collect(),
        )
    }

    /// What the cluster has in the end.
    pub fn outcome(&mut self, cluster: &ClusterName) -> Picture {
        let mut picture = self.picture(cluster);
        picture.retain(|id, _| id.as_component().is_none());
        for (key, site) in
            self.deliveries.sites_on(cluster).filter(|(_, site)| site.presence != Presence::Leaving)
        {
            let is_dry_run = self.deliveries.plans.get(key).is_some_and(|plan| plan.spec.dry_run);
            picture
                .extend(site.directives.keys().map(|id| (id.clone(), Directive::hold(Reserved::default()))));
            picture.extend(
                site.lines
                    .iter()
                    .filter(|_| !is_dry_run)
                    .filter_map(|line| Some((line.id.clone(), Directive::set(self.unit_of(line)?.clone())))),
            );
        }
        picture
    }

    /// By name, the first for each of its components.
    pub fn delivery_errors(&self) -> BTreeMap<&str, Vec<String>> {
        let errors = |key| {
            let lines = self
                .deliveries
                .sites_of(key)
                .flat_map(|(_, site)| &site.lines)
                .filter(|line| line.outlook.state == UnitState::Failed);
            BTreeMap::from_iter(lines.map(|line| (&line.id, line.outlook.message.clone())))
                .into_values()
                .collect()
        };
        let plans = self.deliveries.plans.iter();
        plans
            .map(|(key, plan)| {
                (
                    key.rsplit('/').next().unwrap_or_default(),
                    plan.fault().map_or_else(|| errors(key), |fault| vec![fault.message]),
                )
            })
            .collect()
    }

    /// Why these selectors do not select the cluster, if they do not.
    pub fn cluster_miss(
        &self,
        selectors: &[spokesync_api::LabelSelector],
        cluster: &ClusterName,
    ) -> Option<String> {
        let Some(labels) = self.resolver.cluster_labels(cluster) else {
            return Some("it is the hub's own cluster, which is never a destination".into());
        };
        let selectors = Selector::compile_all(selectors, "", &mut Vec::new());
        match selectors.iter().any(|selector| selector.matches(labels)) {
            true => None,
            false if selectors.is_empty() => Some("spec.clusterSelectors is empty".into()),
            false => Some(Selector::explain_all("spec.clusterSelectors", &selectors, "the cluster", labels)),
        }
    }
}
