//! All read-only queries about the fleet. The command line queries a core of its own. In the hub,
//! `hub/src/shell/questions.rs` limits the time that queries may take.

mod deliveries;
mod inspections;
mod policies;
mod renders;

use spokesync_api::{ClusterInfo, Reason, names::ClusterName};
use spokesync_proto::{DesiredState, UnitId};
use spokesync_runtime::Name;

pub use self::{
    inspections::Testimony,
    policies::{Explanation, Owner, key_of},
    renders::PreviewRender,
};
use crate::{
    assignments::Assignments,
    clusters::Clusters,
    deliveries::{Deliveries, Upstream},
    effects::Effects,
    feedback::Feedback,
    model::{ControlKind, OwnerId, Settings, Status, name_of},
    placement::Placement,
    policies::Policies,
    reports::{FleetMetrics, ReportInputs, Reports},
    requests::Inspections,
    sources::Reader,
};

#[derive(Clone, Copy)]
pub struct View<'a> {
    pub(crate) settings: &'a Settings,
    pub(crate) upstream: Upstream<'a>,
    pub(crate) policies: &'a Policies,
    pub(crate) deliveries: &'a Deliveries,
    pub(crate) assignments: Assignments<'a>,
    pub(crate) inspections: &'a Inspections,
    pub(crate) feedback: &'a Feedback,
    pub(crate) reports: &'a Reports,
    pub(crate) report_inputs: ReportInputs<'a>,
    pub(crate) fx: &'a Effects,
}

impl<'a> View<'a> {
    fn clusters(self) -> &'a Clusters {
        self.upstream.fleet.clusters
    }

    fn placement(self, owner: &OwnerId) -> &'a Placement {
        self.upstream.fleet.placements.of(owner)
    }

    /// The fleet's metrics, or `None` until the hub has loaded the whole fleet.
    pub fn metrics(self) -> Option<FleetMetrics> {
        self.fx.is_warm().then(|| self.reports.metrics(self.report_inputs, self.fx.writes()))
    }

    pub fn cluster_names(self) -> impl Iterator<Item = &'a ClusterName> {
        self.clusters().names()
    }

    /// The clusters whose API server is the hub's own.
    pub fn hub_clusters(self) -> impl Iterator<Item = &'a ClusterName> {
        self.clusters().iter().filter(|(_, cluster)| cluster.description.is_hub).map(|(name, _)| name)
    }

    /// The clusters whose agent has not reported which kinds they serve, each with the `ClusterInfo` of its stored
    /// report.
    pub fn unheard_clusters(self) -> impl Iterator<Item = (&'a ClusterName, Option<&'a ClusterInfo>)> {
        let unheard = self.clusters().iter().filter(|(_, cluster)| cluster.facts.is_none());
        unheard.map(move |(name, _)| {
            let status = self.clusters().record(name).and_then(|record| record.status.as_ref());
            (name, status.and_then(|status| status.report.cluster.as_ref()))
        })
    }

    /// All policies, hand-made Bindings, Deliveries and instances.
    pub fn owners(self) -> impl Iterator<Item = OwnerId> {
        let bindings = self.policies.names().cloned().map(OwnerId::Binding);
        bindings.chain(self.deliveries.iter().map(|delivery| OwnerId::Delivery(delivery.id.clone())))
    }

    /// How messages name an owner, as in `BindingPolicy shop` or `Delivery shop in team-a`.
    pub fn title(self, owner: &OwnerId) -> String {
        match owner {
            OwnerId::Binding(name) => format!("{} {name}", self.owner_kind(name)),
            OwnerId::Delivery(id) if self.settings.is_system(id.namespace()) => id.title(),
            OwnerId::Delivery(id) => format!("{} in {}", id.title(), id.namespace()),
        }
    }

    /// The clusters that the owner selects.
    pub fn destinations(self, owner: &OwnerId) -> impl Iterator<Item = &'a ClusterName> + use<'a> {
        self.placement(owner).selected.iter()
    }

    /// Why the owner does not select the cluster, or `None` if it does.
    pub fn cluster_miss(self, owner: &OwnerId, cluster: &ClusterName) -> Option<String> {
        match owner {
            OwnerId::Binding(name) => self.policy_miss(name, cluster),
            OwnerId::Delivery(id) => self.delivery_miss(id, cluster),
        }
    }

    pub fn desired_state(self, cluster: &ClusterName) -> DesiredState {
        self.assignments.desired_state(cluster)
    }

    /// Why the hub ignores the objects of this namespace, or `None` if it serves the namespace.
    pub fn why_unserved(self, namespace: &str) -> Option<String> {
        self.upstream.tenants.unserved(namespace).map(|status| status.message)
    }

    /// Explains which change made a unit drop objects that the cluster still has from it.
    pub fn why_dropped(self, unit: &UnitId, cluster: &ClusterName) -> String {
        let Some(owner) = OwnerId::of_unit(unit) else { return format!("the hub does not know {unit}") };
        let title = self.title(&owner);
        let spec = match &owner {
            OwnerId::Binding(name) if self.policies.unit(name).is_none() => {
                return format!("the policy or Binding {name} is no longer on the hub");
            }
            OwnerId::Binding(_) => None,
            OwnerId::Delivery(id) => match self.deliveries.get(id) {
                Some(delivery) if !delivery.is_deleting => Some(&delivery.spec),
                _ => return format!("{title} was deleted"),
            },
        };
        if let Some(miss) = self.cluster_miss(&owner, cluster) {
            return format!("{title} no longer selects this cluster: {miss}");
        }
        match spec.zip(unit.as_component()) {
            None => format!("{title} no longer selects them, or they are no longer on the hub"),
            Some((spec, (_, component))) if spec.components.iter().all(|listed| listed.name != component) => {
                format!("{title} no longer has the component {component}")
            }
            Some((_, (_, component))) => format!(
                "the component {component} of {title} no longer renders them, after a change to it, its Source or its values"
            ),
        }
    }

    /// The errors of the Facades, CustomTransforms, StatusCollectors and Packages that policies and Deliveries depend
    /// on, each under the title of its object.
    pub fn supplier_errors(self) -> Vec<(String, Vec<String>)> {
        let mut errors = Vec::new();
        for facade in self.upstream.facades.iter() {
            if let Some(fault) = facade.fault() {
                errors.push((format!("Facade {}", facade.name), vec![fault]));
            }
        }
        let transforms = self.policies.transforms();
        errors.extend(
            transforms.names().map(|name| (format!("CustomTransform {name}"), transforms.errors(name))),
        );
        for name in self.feedback.collector_names() {
            if let Some(faults) = self.feedback.collector_errors(name) {
                errors.push((format!("StatusCollector {name}"), faults));
            }
        }
        for (key, package) in self.upstream.packages.iter() {
            if let Some(Status { reason: Reason::InvalidSpec | Reason::DuplicateVersion, message, .. }) =
                &package.obstacle
            {
                errors.push((format!("Package {key}"), vec![message.clone()]));
            }
        }
        errors
    }

    /// The titles of everything that uses the object of this kind and name or, for a TenantGrant, is covered by it.
    pub fn users(self, kind: ControlKind, name: &Name) -> Vec<String> {
        let key = name.to_string();
        let Upstream { tenants, sources, facades, .. } = self.upstream;
        let uses = |owner: &OwnerId| match owner {
            OwnerId::Binding(binding) => self.binding_uses(binding, kind, &key),
            OwnerId::Delivery(id) => self.deliveries.get(id).is_some_and(|delivery| match kind {
                ControlKind::Sources => sources
                    .readers_of(&key)
                    .any(|reader| matches!(reader, Reader::Delivery(reader_id) if reader_id == id)),
                ControlKind::Packages => delivery.packages.contains(key.as_str()),
                ControlKind::Facades => {
                    delivery.instance.as_ref().is_some_and(|instance| *instance.facade == key)
                }
                ControlKind::Grants => tenants.has_grant(id.namespace(), &key),
                _ => false,
            }),
        };
        let mut users = Vec::from_iter(self.owners().filter(uses).map(|owner| self.title(&owner)));
        match kind {
            ControlKind::Sources => {
                users.extend(sources.readers_of(&key).filter_map(|reader| match reader {
                    Reader::Package(package) => Some(format!("Package {}", name_of(package))),
                    _ => None,
                }))
            }
            ControlKind::Packages => users.extend(facades.users_of(&key)),
            _ => {}
        }
        users
    }
}
