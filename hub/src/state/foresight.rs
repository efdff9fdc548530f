//! What Deliveries render to, whether or not a cluster may start on that yet. The command line asks this
//! of a core of its own, to which no agent is connected.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::json;
use spokesync_api::{UnitState, names::ClusterName};
use spokesync_proto::{
    Digest, Directive, PROTOCOL_VERSION, Picture, Reserved, Unit, UnitId,
    wire::{Api, ContentTerms, Facts, Terms},
};
use spokesync_render::render::Wait;

use super::{Hub, Input};
use crate::{
    deliver::{Line, Plan, Presence},
    fleet::{AgentFacts, Report},
};

/// What a cluster counts as that has never said its version.
const ASSUMED_VERSION: &str = "v1.34.0";

pub struct Glimpse<'a> {
    pub unit: &'a Unit,
    /// The stage at which it ends, as that reads from the cluster.
    pub unread: Option<&'a str>,
    /// A chart's lookups have found nothing, or its generated values are not the cluster's.
    pub is_supposed: bool,
    inputs: Digest,
}

impl Glimpse<'_> {
    fn directive(&self) -> Directive {
        let content = ContentTerms { partial: self.unread.is_some(), ..ContentTerms::default() };
        Directive::set(self.unit.clone()).on(Terms { content: Some(content), ..Terms::default() })
    }
}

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

    /// Its render, as far as that gets without asking a cluster.
    fn glimpse(&self, line: &Line) -> Option<Glimpse<'_>> {
        let (_, inputs) = line.slot?;
        let rendered = self.bench.renders.result(inputs)?.as_ref().ok()?;
        let unread = match &rendered.wait {
            None => None,
            Some((stage, Wait::Unread)) => Some(stage.as_str()),
            Some(_) => return None,
        };
        Some(Glimpse { unit: rendered.unit()?, unread, is_supposed: rendered.is_of_its_cluster, inputs })
    }

    /// Of each component, or why there is none. `None` if the Delivery does not select the cluster.
    pub fn rendered(
        &self,
        delivery: &str,
        cluster: &ClusterName,
    ) -> Option<Vec<(&UnitId, Result<Glimpse<'_>, &str>)>> {
        let site =
            self.deliveries.site(delivery, cluster).filter(|site| site.presence == Presence::Selected)?;
        Some(
            site.lines
                .iter()
                .map(|line| (&line.id, self.glimpse(line).ok_or(line.outlook.message.as_str())))
                .collect(),
        )
    }

    /// Each render that ends at a `get` from a cluster: its owner's title, that stage, the cluster, and what stands for its inputs.
    pub fn blind_spots(&self) -> BTreeSet<(String, String, ClusterName, Digest)> {
        let mut spots = BTreeSet::new();
        for key in self.deliveries.plans.keys() {
            for (cluster, site) in self.deliveries.sites_of(key) {
                let glimpses = site.lines.iter().filter_map(|line| self.glimpse(line));
                spots.extend(glimpses.filter_map(|own| {
                    Some((self.title(key), own.unread?.into(), cluster.clone(), own.inputs))
                }));
            }
        }
        spots
    }

    /// By title, what stands for each Delivery's or instance's spec, and for the state of what it reads.
    pub fn delivery_versions(&self) -> BTreeMap<String, Digest> {
        let version = |plan: &Plan| Digest::of(json!([plan.spec, plan.inputs]).to_string());
        self.deliveries.plans.values().map(|plan| (self.title(&plan.key), version(plan))).collect()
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
                    .filter_map(|line| Some((line.id.clone(), self.glimpse(line)?.directive()))),
            );
        }
        picture
    }

    /// By key, the first for each of its components.
    pub fn delivery_errors(&self) -> BTreeMap<&str, Vec<String>> {
        let errors = |key| {
            let lines = self.deliveries.sites_of(key).flat_map(|(_, site)| &site.lines).filter(|line| {
                line.outlook.state == UnitState::Failed || line.slot.is_some() && self.glimpse(line).is_none()
            });
            let errors = BTreeMap::from_iter(lines.map(|line| (&line.id, line.outlook.message.clone())));
            BTreeSet::from_iter(errors.into_values()).into_iter().collect()
        };
        let plans = self.deliveries.plans.iter();
        plans
            .map(|(key, plan)| {
                (
                    &**key,
                    self.unserved(plan.namespace())
                        .or_else(|| plan.fault())
                        .map_or_else(|| errors(key), |fault| vec![fault.message]),
                )
            })
            .collect()
    }
}
