//! TenantGrants: which namespaces they make tenants, what those tenants may do, and the grants' status.

mod grants;

use std::{collections::BTreeSet, mem, sync::Arc};

use jiff::Timestamp;
use spokesync_api::{Reason, TenantGrant, TenantGrantSpec, TenantGrantStatus};
use spokesync_runtime::{Labels, watch::WatchEvent};

use self::grants::Tenancy;
pub use self::grants::{Refusal, TenantAccess};
use crate::{
    clusters::{ClusterChanges, Clusters},
    effects::{Action, Effects},
    model::{OptionalWatch, Settings, Status, Store, Table, Write, WriteKey},
    queue::Urgency,
};

pub struct Tenants {
    settings: Arc<Settings>,
    records: Table<TenantGrantSpec, TenantGrantStatus>,
    /// The labels of all namespaces. This is `None` until there is a first grant, which starts the watch on namespaces.
    namespaces: Option<Store<Arc<str>, Labels>>,
    tenancy: Tenancy,
    changes: TenantChanges,
}

#[derive(Default)]
pub struct TenantChanges {
    /// The namespaces whose grants have changed.
    pub namespaces: BTreeSet<Arc<str>>,
    /// Whether a grant has become the only invalid one, or the last invalid one has been corrected. See
    /// `Refusal::InDoubt`.
    pub doubts: bool,
}

impl TenantChanges {
    pub fn is_empty(&self) -> bool {
        self.namespaces.is_empty() && !self.doubts
    }

    pub fn concern(&self, namespace: &str) -> bool {
        self.doubts || self.namespaces.contains(namespace)
    }
}

impl Tenants {
    pub fn new(settings: Arc<Settings>) -> Self {
        Self {
            settings,
            records: Table::default(),
            namespaces: None,
            tenancy: Tenancy::default(),
            changes: TenantChanges::default(),
        }
    }

    pub fn is_loaded(&self) -> bool {
        self.namespaces.as_ref().is_none_or(Store::is_listed)
    }

    pub fn is_tenant(&self, namespace: &str) -> bool {
        self.tenancy.is_tenant(namespace)
    }

    /// Whether the namespace is the hub's or a tenant's.
    pub fn serves(&self, namespace: &str) -> bool {
        self.settings.is_system(namespace) || self.is_tenant(namespace)
    }

    /// Why the hub does not serve the objects of this namespace, if it does not.
    pub fn unserved(&self, namespace: &str) -> Option<Status> {
        if self.serves(namespace) {
            return None;
        }
        let doubt = if self.tenancy.has_doubts() { ", but for perhaps one that is invalid" } else { "" };
        let system = &self.settings.namespace;
        let message =
            format!("its namespace is not the hub's, {system}, and no TenantGrant selects it{doubt}");
        Some(Status::failed(Reason::NamespaceNotServed, message))
    }

    /// What the namespace may do on a cluster with these labels.
    pub fn access(&self, namespace: &str, cluster: &Labels) -> Result<TenantAccess<'_>, Refusal> {
        if self.settings.is_system(namespace) {
            Ok(TenantAccess::of_the_system())
        } else {
            self.tenancy.access(namespace, cluster)
        }
    }

    pub fn may_enrol(&self, namespace: &str) -> bool {
        self.settings.is_system(namespace) || self.tenancy.may_enrol(namespace)
    }

    /// Whether the namespace may, on some cluster, use a Package of the hub's namespace that has these labels.
    pub fn may_use_package(&self, namespace: &str, labels: &Labels) -> bool {
        self.tenancy.may_use_package(namespace, labels)
    }

    pub fn has_grant(&self, namespace: &str, grant: &str) -> bool {
        self.tenancy.has_grant(namespace, grant)
    }

    pub fn observe_grants(&mut self, event: WatchEvent, fx: &mut Effects) {
        for name in self.records.update(event) {
            fx.request_write(WriteKey::Grant(name.clone()), Urgency::Outcome);
            let had_doubts = self.tenancy.has_doubts();
            if !self.tenancy.set_grant(&name, self.records.get(&name).map(|record| &record.spec)) {
                continue;
            }
            self.changes.doubts |= had_doubts != self.tenancy.has_doubts();
            if self.namespaces.is_none() {
                fx.act(Action::Follow(OptionalWatch::Namespaces, Some(OptionalWatch::namespaces())));
            }
            for namespace in Vec::from_iter(self.namespaces.get_or_insert_default().keys().cloned()) {
                self.update_namespace(namespace);
            }
        }
    }

    pub fn observe_namespaces(&mut self, event: WatchEvent, fx: &mut Effects) {
        let namespaces = self.namespaces.get_or_insert_default();
        for name in namespaces.observe(event, |name| name.name.as_str().into(), |object| object.labels) {
            self.update_namespace(name);
        }
        self.recount(fx);
    }

    fn update_namespace(&mut self, name: Arc<str>) {
        if self.settings.is_system(&name) {
            return;
        }
        let labels = self.namespaces.as_ref().and_then(|namespaces| namespaces.get(&name));
        if self.tenancy.update(&name, labels) {
            self.changes.namespaces.insert(name);
        }
    }

    pub fn sync(&mut self, clusters: &ClusterChanges, fx: &mut Effects) -> TenantChanges {
        if !clusters.relabelled.is_empty() {
            self.recount(fx);
        }
        mem::take(&mut self.changes)
    }

    /// Requests a write for each grant, as a grant's status counts the namespaces and the clusters that it covers.
    fn recount(&self, fx: &mut Effects) {
        for name in self.records.keys() {
            fx.request_write(WriteKey::Grant(name.clone()), Urgency::Progress);
        }
    }

    pub fn write(&self, name: &str, clusters: &Clusters, now: Timestamp) -> Option<Write> {
        let record = self.records.get(name)?;
        let namespaces = self.namespaces.as_ref().filter(|namespaces| namespaces.is_listed())?;
        let (status, namespaces, clusters) = match self.tenancy.grant(name)? {
            Ok(grant) => {
                let others = namespaces.iter().filter(|(name, _)| !self.settings.is_system(name));
                (
                    Status::ready(Reason::Accepted, "it is valid"),
                    others.filter(|(_, labels)| grant.covers_namespace(labels)).count(),
                    clusters.iter().filter(|(_, cluster)| grant.covers_cluster(cluster.labels())).count(),
                )
            }
            Err(error) => (Status::failed(Reason::InvalidSpec, error), 0, 0),
        };
        let stored = record.status.as_ref().map_or(&[][..], |status| &status.conditions);
        Some(record.write::<TenantGrant>(record.set_status(TenantGrantStatus {
            observed_generation: record.generation,
            last_handled_reconcile_at: record.reconcile_at(),
            conditions: status.conditions(true, stored, now),
            namespaces: namespaces as i64,
            clusters: clusters as i64,
        })))
    }
}
