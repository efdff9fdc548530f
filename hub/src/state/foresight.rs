//! What Deliveries render to, whether or not a cluster may start on that yet. The command line asks this
//! of a core of its own, to which no agent is connected.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::json;
use spokesync_api::{DeliverySpec, UnitState, names::ClusterName};
use spokesync_proto::{
    Digest, Directive, PROTOCOL_VERSION, Picture, Reserved, Unit, UnitId,
    wire::{Api, ContentTerms, Facts, Terms},
};
use spokesync_render::render::{Rendered, Wait};
use spokesync_runtime::Name;

use super::{Hub, Input};
use crate::{
    deliver::{Key, Line, Plan, Presence, name_of, namespace_of, title},
    fleet::{AgentFacts, Report},
    resolve::Selector,
};

/// What a cluster counts as that has never said its version.
const ASSUMED_VERSION: &str = "v1.34.0";

pub struct Glimpse<'a> {
    pub unit: &'a Unit,
    /// The stage at which it ends, as that reads from the cluster.
    pub unread: Option<&'a str>,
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

    /// Its render, as far as that gets without asking a cluster.
    fn glimpse(&self, line: &Line) -> Option<Glimpse<'_>> {
        let (_, inputs) = line.slot?;
        let Rendered { unit, wait, .. } = self.bench.renders.result(inputs)?.as_ref().ok()?;
        let unread = match wait {
            None => None,
            Some((stage, Wait::Unread)) => Some(stage.as_str()),
            Some(_) => return None,
        };
        Some(Glimpse { unit, unread, inputs })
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

    /// Each render that ends at a `get` from a cluster: its owner's title, that stage, and what stands for its inputs.
    pub fn blind_spots(&self) -> BTreeSet<(String, String, Digest)> {
        let of_owner = |key: &Key| {
            let lines = self.deliveries.sites_of(key).flat_map(|(_, site)| &site.lines);
            let glimpses = lines.filter_map(|line| self.glimpse(line));
            Vec::from_iter(glimpses.filter_map(|own| Some((self.title(key), own.unread?.into(), own.inputs))))
        };
        self.deliveries.plans.keys().flat_map(of_owner).collect()
    }

    /// The titles of the Deliveries and instances that draw on a Source, a Package, a Facade or a TenantGrant.
    pub fn users(&self, kind: &str, name: &Name) -> Vec<String> {
        let key = name.to_string();
        let uses = |plan: &&Plan| match kind {
            "Source" => plan.sources.contains(key.as_str()),
            "Package" => plan.packages.contains(key.as_str()),
            "Facade" => plan.instance.as_ref().is_some_and(|terms| *terms.facade.0 == key),
            _ => self.tenants.tenancy.has_grant(plan.namespace(), &key),
        };
        self.deliveries.plans.values().filter(uses).map(|plan| self.title(&plan.key)).collect()
    }

    /// By title, what stands for each Delivery's or instance's spec, and for the state of what it reads.
    pub fn delivery_versions(&self) -> BTreeMap<String, Digest> {
        let version = |plan: &Plan| Digest::of(json!([plan.spec, plan.inputs]).to_string());
        self.deliveries.plans.values().map(|plan| (self.title(&plan.key), version(plan))).collect()
    }

    /// By name.
    pub fn facade_faults(&self) -> impl Iterator<Item = (&str, String)> {
        self.facades.all.values().filter_map(|facade| Some((&*facade.name, facade.fault()?)))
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
