//! TenantGrants: which namespaces they make tenants, what follows for those, and their status.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use k8s_openapi::api::core::v1::Namespace;
use serde_json::json;
use spokesync_api::{Reason, TenantGrant, TenantGrantSpec, TenantGrantStatus, UnitState, names::label};
use spokesync_render::fetch::Reach;
use spokesync_runtime::{Labels, Name, ResourceType, watch::WatchEvent};

use super::{
    Action, Feed, Hub, Step, Write, WriteKey,
    records::{Mirror, Table},
};
use crate::{
    deliver::{Key, namespace_of},
    status::{delivery::conditions, outlook::Outlook},
    tenancy::{Grant, Pass, Refusal, Tenancy},
};

/// Its counts can change with each cluster that joins.
const GATHER: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Tenants {
    pub records: Table<TenantGrantSpec, TenantGrantStatus>,
    /// Their labels. They are followed from the first grant on.
    namespaces: Option<Mirror<Arc<str>, Labels>>,
    /// The UID and generation that each grant was compiled from.
    compiled: BTreeMap<Arc<str>, (String, i64)>,
    pub tenancy: Tenancy,
}

impl Tenants {
    pub fn is_loaded(&self) -> bool {
        self.records.is_listed() && self.namespaces.as_ref().is_none_or(Mirror::is_listed)
    }
}

impl Hub {
    pub(super) fn is_system(&self, namespace: &str) -> bool {
        namespace == self.settings.namespace
    }

    /// Why an object of this namespace is left alone.
    pub(super) fn unserved(&self, namespace: &str) -> Option<Outlook> {
        let message = || {
            let doubt =
                if self.tenants.tenancy.has_doubts() { ", but for perhaps one that is invalid" } else { "" };
            format!(
                "its namespace is not the hub's, {}, and no TenantGrant selects it{doubt}",
                self.settings.namespace
            )
        };
        (!self.is_system(namespace) && !self.tenants.tenancy.is_tenant(namespace))
            .then(|| Outlook::failed(Reason::NamespaceNotServed, message()))
    }

    pub(super) fn pass(&self, namespace: &str, cluster: &Labels) -> Result<Pass<'_>, Refusal> {
        if self.is_system(namespace) {
            Ok(Pass::of_the_system())
        } else {
            self.tenants.tenancy.pass(namespace, cluster)
        }
    }

    pub(super) fn reach(&self, namespace: &str) -> Reach {
        if self.is_system(namespace) {
            Reach::Anywhere
        } else {
            Reach::Tenant(self.settings.tenant_networks.clone())
        }
    }

    pub(super) fn observe_grant(&mut self, name: &Arc<str>) {
        self.pacer.mark(WriteKey::Grant(name.clone()), self.now.instant);
        let Tenants { records, namespaces, compiled, tenancy } = &mut self.tenants;
        let record = records.get(name);
        let version = record.map(|record| (record.uid.clone(), record.generation));
        if version.as_ref() == compiled.get(name) && !self.settings.is_preview {
            return;
        }
        let had_doubts = tenancy.has_doubts();
        match record.zip(version) {
            Some((record, version)) => {
                let grant = record.spec.clone().and_then(|spec| Grant::compile(&spec));
                tenancy.grants.insert(name.clone(), grant.map(Arc::new));
                compiled.insert(name.clone(), version);
            }
            None => drop((tenancy.grants.remove(name), compiled.remove(name))),
        }
        if had_doubts != tenancy.has_doubts() {
            self.pending.recipes.extend(self.deliveries.plans.keys().cloned());
        }
        self.actions
            .extend(namespaces.is_none().then(|| Action::Follow(Feed::Namespaces, Some(Feed::namespaces()))));
        let names = Vec::from_iter(namespaces.get_or_insert_default().keys().cloned());
        names.iter().for_each(|name| self.update_tenant(name));
    }

    pub(super) fn observe_namespaces(&mut self, event: WatchEvent) {
        let namespaces = self.tenants.namespaces.get_or_insert_default();
        for name in namespaces.observe(event, |name| name.name.as_str().into(), |object| object.labels) {
            self.update_tenant(&name);
        }
        self.mark_grants();
    }

    fn update_tenant(&mut self, namespace: &Arc<str>) {
        let is_system = self.is_system(namespace);
        let Tenants { namespaces, tenancy, .. } = &mut self.tenants;
        let labels = namespaces.as_ref().and_then(|all| all.get(namespace)).filter(|_| !is_system);
        let (has_changed, is_tenant) = (tenancy.update(namespace, labels), tenancy.is_tenant(namespace));
        self.resolver.set_tenant(namespace, is_tenant, self.now.wall.as_second());
        if !has_changed {
            return;
        }
        if !is_tenant {
            self.drop_configs(namespace);
        }
        let is_its = |key: &&Key| namespace_of(key) == &**namespace;
        self.pending.sources.extend(self.sources.keys().filter(is_its).cloned());
        self.pending.recipes.extend(self.deliveries.plans.keys().filter(is_its).cloned());
        Vec::from_iter(self.package_records.keys().filter(is_its).cloned())
            .iter()
            .for_each(|key| self.observe_package(key));
        self.mark_enrolments();
    }

    pub(super) fn guard_write(&self, namespace: &str) -> Option<Write> {
        let (entry, since) = self.resolver.unstored_guard(namespace)?;
        Some(Write {
            resource: ResourceType::of::<Namespace>(),
            name: Name::global(namespace),
            uid: entry.uid.clone(),
            resource_version: entry.resource_version.clone(),
            steps: vec![Step::Merge(
                json!({"metadata": {"labels": {label::TENANT_SINCE: since.to_string()}}}),
            )],
        })
    }

    pub(super) fn mark_grants(&mut self) {
        for name in self.tenants.records.keys() {
            self.pacer.mark(WriteKey::Grant(name.clone()), self.now.instant + GATHER);
        }
    }

    pub(super) fn grant_write(&self, name: &str) -> Option<Write> {
        let Tenants { records, namespaces, tenancy, .. } = &self.tenants;
        let (record, grant) = (records.get(name)?, tenancy.grants.get(name)?);
        let namespaces = namespaces.as_ref().filter(|namespaces| namespaces.is_listed())?;
        let (namespaces, clusters) = grant.as_ref().map_or((0, 0), |grant| {
            let covered = namespaces
                .iter()
                .filter(|(name, labels)| !self.is_system(name) && grant.covers_namespace(labels));
            let clusters = self.fleet.members.keys().filter_map(|cluster| self.labels_of(cluster));
            (covered.count(), clusters.filter(|labels| grant.covers_cluster(labels)).count())
        });
        let outlook = match grant {
            Ok(_) => Outlook::new(UnitState::Ready, Reason::Accepted, "it is valid"),
            Err(error) => Outlook::failed(Reason::InvalidSpec, error),
        };
        let stored = record.status.as_ref().map_or(&[][..], |status| &status.conditions);
        let status = TenantGrantStatus {
            observed_generation: record.generation,
            last_handled_reconcile_at: record.reconcile_at(),
            conditions: conditions(&outlook, true, stored, self.now.wall),
            namespaces: namespaces as i64,
            clusters: clusters as i64,
        };
        Some(record.write::<TenantGrant>(record.set_status(status)))
    }
}
