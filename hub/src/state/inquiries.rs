//! What the command line asks about Deliveries and instances that takes no render.

use spokesync_api::{DeliverySpec, Reason, Subject, names::ClusterName};
use spokesync_proto::UnitId;
use spokesync_runtime::Name;

use super::Hub;
use crate::{
    deliver::{Plan, name_of, namespace_of, title},
    resolve::Selector,
};

impl Hub {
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

    pub fn why_unserved(&self, namespace: &str) -> Option<String> {
        self.unserved(namespace).map(|outlook| outlook.message)
    }

    pub fn delivery_keys(&self) -> impl Iterator<Item = &str> {
        self.deliveries.plans.keys().map(|key| &**key)
    }

    /// Whether a cluster's report means the Delivery or instance with this key.
    pub fn is_owner(&self, key: &str, owner: &Subject) -> bool {
        owner.namespace == namespace_of(key) && title(key) == format!("{} {}", owner.kind, owner.name)
    }

    /// By title, of all that policies and Deliveries draw on.
    pub fn supplier_errors(&self) -> Vec<(String, Vec<String>)> {
        let facades = self.facades.all.values();
        let facades =
            facades.filter_map(|facade| Some((format!("Facade {}", facade.name), vec![facade.fault()?])));
        let transforms = self
            .transforms
            .keys()
            .map(|name| (format!("CustomTransform {name}"), self.transform_errors(name)));
        let collectors = self.collectors.keys();
        let collectors = collectors
            .filter_map(|name| Some((format!("StatusCollector {name}"), self.collector_errors(name)?)));
        let packages = self.packages.all.iter().filter_map(|(key, package)| {
            let invalid = package
                .obstacle
                .as_ref()
                .filter(|own| matches!(own.reason, Reason::InvalidSpec | Reason::DuplicateVersion))?;
            Some((format!("Package {key}"), vec![invalid.message.clone()]))
        });
        facades.chain(transforms).chain(collectors).chain(packages).collect()
    }

    /// The change by which a unit no longer sends objects that the cluster has from it.
    pub fn why_dropped(&self, unit: &UnitId, cluster: &ClusterName) -> String {
        let unselected = |owner: &str, miss| format!("{owner} no longer selects this cluster: {miss}");
        if let Some(name) = unit.as_binding() {
            let owner = format!("{} {name}", self.owner_kind(name));
            return match self.resolver.placement(name).map(|_| self.policy_miss(name, cluster)) {
                None => format!("the policy or Binding {name} is no longer on the hub"),
                Some(Some(miss)) => unselected(&owner, miss),
                Some(None) => format!("{owner} no longer selects them, or they are no longer on the hub"),
            };
        }
        let (key, component) = unit.as_component().unwrap_or_default();
        let owner = self.title(key);
        let Some(plan) = self.deliveries.plans.get(key).filter(|plan| !plan.is_deleting) else {
            return format!("{owner} was deleted");
        };
        if let Some(miss) = self.cluster_miss(key, cluster) {
            unselected(&owner, miss)
        } else if plan.spec.components.iter().all(|own| own.name != component) {
            format!("{owner} no longer has the component {component}")
        } else {
            format!(
                "the component {component} of {owner} no longer renders them, after a change to it, its Source or its values"
            )
        }
    }

    /// The titles of all that names a Source, a Package or a Facade, or comes under a TenantGrant.
    pub fn users(&self, kind: &str, name: &Name) -> Vec<String> {
        let key = name.to_string();
        let uses = |plan: &&Plan| match kind {
            "Source" => plan.sources.contains(key.as_str()),
            "Package" => plan.packages.contains(key.as_str()),
            "Facade" => plan.instance.as_ref().is_some_and(|terms| *terms.facade.0 == key),
            _ => self.tenants.tenancy.has_grant(plan.namespace(), &key),
        };
        let packages = self.packages.all.iter().filter(|(own, package)| {
            kind == "Source"
                && namespace_of(own) == name.namespace
                && package.sources().any(|source| source == name.name)
        });
        let facades = self.facades.all.values().filter(|facade| {
            kind == "Package"
                && self.is_system(&name.namespace)
                && facade.blueprint.spec.package_ref.name == name.name
        });
        (self.deliveries.plans.values().filter(uses).map(|plan| self.title(&plan.key)))
            .chain(packages.map(|(own, _)| format!("Package {}", name_of(own))))
            .chain(facades.map(|facade| format!("Facade {}", facade.name)))
            .collect()
    }

    /// Why the Delivery or instance does not go to the cluster, if it does not.
    pub fn cluster_miss(&self, key: &str, cluster: &ClusterName) -> Option<String> {
        let (Some(plan), Some(labels)) = (self.deliveries.plans.get(key), self.labels_of(cluster)) else {
            let unserved = self.why_unserved(namespace_of(key));
            return Some(
                unserved.unwrap_or("it or the cluster is not valid for delivery; see its status".into()),
            );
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
