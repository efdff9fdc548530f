//! What Deliveries render to, whether or not a cluster may start on that yet. The command line asks this
//! of a core of its own, to which no agent is connected.

use std::collections::BTreeMap;

use spokesync_api::{DeliverySpec, UnitState, names::ClusterName};
use spokesync_proto::{
    Directive, PROTOCOL_VERSION, Picture, Reserved, Unit, UnitId,
    wire::{Api, Facts},
};

use super::{Hub, Input};
use crate::{
    deliver::{Line, Presence, name_of, namespace_of, title},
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
        let name = name_of(source).split('@').next();
        let mut packages =
            self.packages.all.iter().filter(|(key, _)| namespace_of(key) == namespace_of(source));
        let is_of_a_package = packages.any(|(_, package)| package.sources().any(|own| Some(own) == name));
        self.deliveries
            .plans
            .values()
            .any(|plan| plan.sources.contains(source) || is_of_a_package && !plan.packages.is_empty())
    }

    /// Such as `Delivery shop`, with its namespace unless that is the hub's.
    pub fn title(&self, key: &str) -> String {
        let namespace = namespace_of(key);
        if self.is_system(namespace) { title(key) } else { format!("{} in {namespace}", title(key)) }
    }

    /// Whether it is the hub's namespace, or a tenant's.
    pub fn serves(&self, namespace: &str) -> bool {
        self.unserved(namespace).is_none()
    }

    /// What a Delivery or an instance asks for.
    pub fn delivery_spec(&self, key: &str) -> Option<&DeliverySpec> {
        self.deliveries.plans.get(key).map(|plan| &plan.spec)
    }

    fn unit_of(&self, line: &Line) -> Option<&Unit> {
        let rendered = self.bench.renders.result(line.slot?.1)?.as_ref().ok()?;
        rendered.wait.is_none().then_some(&rendered.unit)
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

    /// By key, the first for each of its components.
    pub fn delivery_errors(&self) -> BTreeMap<&str, Vec<String>> {
        let errors = |key| {
            let lines = self.deliveries.sites_of(key).flat_map(|(_, site)| &site.lines).filter(|line| {
                line.outlook.state == UnitState::Failed || line.slot.is_some() && self.unit_of(line).is_none()
            });
            BTreeMap::from_iter(lines.map(|line| (&line.id, line.outlook.message.clone())))
                .into_values()
                .collect()
        };
        let plans = self.deliveries.plans.iter();
        plans
            .map(|(key, plan)| {
                (&**key, plan.fault().map_or_else(|| errors(key), |fault| vec![fault.message]))
            })
            .collect()
    }

    /// Why the Delivery or instance does not go to the cluster, if it does not.
    pub fn cluster_miss(&self, key: &str, cluster: &ClusterName) -> Option<String> {
        let (Some(plan), Some(labels)) = (self.deliveries.plans.get(key), self.labels_of(cluster)) else {
            return Some("it is not served".into());
        };
        let narrowing = plan.instance.as_ref().and_then(|terms| terms.narrowing.as_ref());
        let field = if plan.instance.is_some() {
            "the Facade's delivery.clusterSelectors"
        } else {
            "spec.clusterSelectors"
        };
        let lists = [(field, &plan.spec.cluster_selectors)]
            .into_iter()
            .chain(narrowing.map(|list| ("spec.clusterSelectors", list)));
        let miss = |(field, list): (&str, &Vec<_>)| match Selector::compile_all(list, "", &mut Vec::new()) {
            selectors if selectors.iter().any(|selector| selector.matches(labels)) => None,
            selectors if selectors.is_empty() => Some(format!("{field} is empty")),
            selectors => Some(Selector::explain_all(field, &selectors, "the cluster", labels)),
        };
        let refusal = self
            .pass(plan.namespace(), labels)
            .err()
            .map(|_| format!("no TenantGrant lets namespace {} reach it", plan.namespace()));
        lists.filter_map(miss).chain(refusal).next()
    }
}
