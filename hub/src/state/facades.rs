//! Facades: their CRDs, their status, and their end.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use serde_json::json;
use spokesync_api::{
    Compliance, FacadeSpec, FacadeStatus, Reason, UnitState,
    names::{ClusterName, FACADE_FINALIZER, annotation},
};
use spokesync_proto::{GroupKind, UnitId};
use spokesync_runtime::{
    ApiError, Name, ResourceType,
    watch::{Query, WatchEvent},
};

use super::{
    Action, Feed, Hub, Step, Write, WriteKey,
    instances::Instance,
    records::{Mirror, Table},
};
use crate::{
    deliver::{Key, key, title},
    facade::{Blueprint, Definition},
    status::{delivery::conditions, outlook::Outlook},
};

/// Its counts can change with each instance.
const GATHER: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Facades {
    pub records: Table<FacadeSpec, FacadeStatus>,
    pub all: BTreeMap<Arc<str>, Facade>,
}

pub struct Facade {
    pub name: Arc<str>,
    uid: String,
    pub generation: i64,
    pub blueprint: Blueprint,
    /// Why the stored spec cannot be read. The blueprint is then an earlier one, or a stand-in.
    pub is_unreadable: bool,
    pub is_deleting: bool,
    /// It has at most the one CRD.
    definitions: Mirror<(), Definition>,
    /// The API server's, of the CRD.
    refusal: Option<String>,
    /// `None` while its kind is not followed.
    pub instances: Option<Mirror<Key, Instance>>,
    pub watch_error: Option<String>,
    pub loss: Loss,
    /// The units that lost instances had on their way to each cluster.
    pub unconfirmed: BTreeMap<ClusterName, Vec<UnitId>>,
}

/// Deleting a CRD deletes all its objects. That is an uninstall and no withdrawal, so clusters keep what those
/// instances sent.
#[derive(Clone, Copy, PartialEq)]
pub enum Loss {
    None,
    /// The hub has seen it, and has yet to annotate the Facade.
    Seen,
    /// The Facade has the annotation, so the instances can go.
    Stored,
}

fn crds() -> ResourceType {
    ResourceType::of::<CustomResourceDefinition>()
}

impl Facade {
    pub fn definition(&self) -> Option<&Definition> {
        self.definitions.get(&())
    }

    pub fn is_losing_its_crd(&self) -> bool {
        self.definition().is_some_and(|definition| definition.is_deleting)
    }

    pub fn kind(&self) -> GroupKind {
        GroupKind::new(&self.blueprint.spec.group, &self.blueprint.spec.names.kind)
    }

    /// It has a schema, and the CRD is another's.
    pub fn is_usurping(&self) -> bool {
        self.blueprint.has_schema() && self.definition().is_some_and(|definition| !definition.is_generated())
    }

    /// An instance that is not among those known does not exist.
    pub fn knows_all_instances(&self) -> bool {
        self.instances.as_ref().is_some_and(Mirror::is_listed)
            || self.definitions.is_listed() && self.definition().is_none()
    }

    pub fn served_instances(&self) -> impl Iterator<Item = (&Key, &Instance)> {
        self.instances
            .iter()
            .flat_map(Mirror::iter)
            .filter(|(_, instance)| instance.is_taken_on() || !self.is_usurping())
    }

    fn has_no_instances(&self) -> bool {
        let never_had_any =
            self.blueprint.resource.is_none() || self.definition().is_some_and(|own| !own.is_established);
        never_had_any
            || self.knows_all_instances()
                && self.watch_error.is_none()
                && self.served_instances().next().is_none()
    }

    /// Why the CRD must stay as it is, although the Facade asks for another.
    fn breakage(&self) -> Option<String> {
        let (definition, crd) = self.definition().zip(self.blueprint.crd.as_ref())?;
        (!definition.is(crd) && !self.has_no_instances()).then(|| definition.breakage(crd))?
    }

    /// What is wrong with it, as far as that shows before the API server has seen its CRD.
    pub fn fault(&self) -> Option<String> {
        self.blueprint.fault.as_ref().map(|fault| fault.message.clone()).or_else(|| self.breakage())
    }

    /// One edit can change the schema and the Package, and the new Package must not get values of the old schema.
    pub fn reason_to_hold(&self) -> Option<Outlook> {
        let is_behind = self
            .definition()
            .zip(self.blueprint.crd.as_ref())
            .is_some_and(|(definition, crd)| !definition.is(crd));
        if self.blueprint.fault.is_some()
            || is_behind
                && (self.refusal.is_some()
                    || self.is_deleting
                    || self.is_usurping()
                    || self.breakage().is_some())
        {
            return Some(Outlook::failed(
                Reason::FacadeInvalid,
                "a change to its Facade is refused, and it keeps what it has until that is corrected",
            ));
        }
        is_behind.then(|| Outlook::pending(Reason::Loading, "its CRD is being changed"))
    }

    /// `Ok` if there is nothing to say but that it is served; `Err(None)` while that is not known.
    fn obstacle(&self, name: &str) -> Result<(), Option<Outlook>> {
        let failed = |reason, message: String| Err(Some(Outlook::failed(reason, message)));
        self.blueprint.fault.clone().map_or(Ok(()), |fault| Err(Some(fault)))?;
        self.refusal.clone().map_or(Ok(()), |refusal| {
            failed(Reason::InvalidSchema, format!("the API server refuses its CRD: {refusal}"))
        })?;
        self.watch_error.clone().map_or(Ok(()), |error| failed(Reason::ReadFailed, error))?;
        if self.loss != Loss::None {
            let message = format!(
                "its CRD was deleted, and clusters keep what the lost instances sent; create them again, or remove the \
         annotation {} to have that deleted",
                annotation::CRD_DELETED
            );
            return failed(Reason::CRDDeleted, message);
        }
        let is_awaited = !self.definitions.is_listed() || self.blueprint.has_schema();
        let definition = match self.definition() {
            None if is_awaited => return Err(None),
            None => {
                return failed(Reason::CRDNotFound, format!("it has no schema, and there is no CRD {name}"));
            }
            Some(definition) => definition,
        };
        if self.is_usurping() {
            return failed(
                Reason::CRDExists,
                format!("the CRD {name} is not from a Facade; to serve it as it is, give no schema"),
            );
        }
        definition
            .misfit
            .iter()
            .try_for_each(|misfit| failed(Reason::CRDMismatch, format!("the CRD {name} {misfit}")))?;
        definition.obstacle.iter().try_for_each(|obstacle| failed(Reason::CRDMismatch, obstacle.clone()))?;
        self.knows_all_instances().then_some(()).ok_or(None)?;
        self.breakage().map_or(Ok(()), |breakage| {
            failed(
                Reason::IncompatibleSchema,
                format!("{breakage}, so the CRD stays as it was while it has objects"),
            )
        })?;
        self.blueprint.crd.iter().all(|crd| definition.is(crd)).then_some(()).ok_or(None)?;
        if self.blueprint.spec.delivery.contains_key("rollout") && !definition.keeps_status_field("rollout") {
            return failed(
                Reason::CRDMismatch,
                "a rollout is kept in status.rollout, which the CRD lacks".into(),
            );
        }
        let mut faults =
            self.served_instances().filter_map(|(key, instance)| Some((key, instance.fields.fault()?)));
        faults
            .next()
            .map_or(Ok(()), |(key, error)| failed(Reason::InvalidStatus, format!("{}: {error}", title(key))))
    }
}

impl Hub {
    pub(super) fn observe_facade(&mut self, name: &Arc<str>) {
        self.pacer.mark(WriteKey::Facade(name.clone()), self.now.instant);
        let (record, earlier) = (self.facades.records.get(name), self.facades.all.get(name));
        if earlier.is_some_and(|earlier| record.is_none_or(|record| record.uid != earlier.uid)) {
            self.stop_following_instances(name);
            self.facades.all.remove(name);
            self.actions.push(Action::Follow(Feed::Definition(name.clone()), None));
        }
        self.mark_departing_packages();
        let Some(record) = self.facades.records.get(name) else { return };
        let blueprint = || {
            let mut blueprint =
                Blueprint::new(name, record.spec.clone().unwrap_or_default(), &self.settings.namespace);
            blueprint.fault = record
                .spec
                .as_ref()
                .err()
                .map(|error| Outlook::failed(Reason::InvalidSpec, error))
                .or(blueprint.fault);
            blueprint
        };
        let (is_unreadable, is_deleting) = (record.spec.is_err(), record.deleting);
        let is_annotated = record.annotations.contains_key(annotation::CRD_DELETED);
        match self.facades.all.get_mut(name) {
            // Mostly this is the echo of a write.
            Some(own)
                if record.spec.as_ref() == Ok(&own.blueprint.spec)
                    && (own.generation, own.is_deleting) == (record.generation, is_deleting)
                    && (own.loss == Loss::Stored) == is_annotated =>
            {
                return;
            }
            Some(own) => {
                own.generation = record.generation;
                if is_annotated {
                    own.loss = Loss::Stored;
                } else if own.loss == Loss::Stored {
                    own.loss = Loss::None;
                }
                (own.blueprint, own.is_unreadable, own.is_deleting, own.refusal) =
                    (blueprint(), is_unreadable, is_deleting, None)
            }
            None => {
                let (definitions, refusal, instances, watch_error) = Default::default();
                let (uid, blueprint) = (record.uid.clone(), blueprint());
                self.facades.all.insert(
                    name.clone(),
                    Facade {
                        name: name.clone(),
                        uid,
                        generation: record.generation,
                        blueprint,
                        is_unreadable,
                        is_deleting,
                        definitions,
                        refusal,
                        instances,
                        watch_error,
                        unconfirmed: BTreeMap::new(),
                        loss: if is_annotated { Loss::Stored } else { Loss::None },
                    },
                );
                self.actions.push(Action::Follow(
                    Feed::Definition(name.clone()),
                    Some(Query::one(crds(), &Name::global(name))),
                ));
            }
        }
        self.reconsider_facade(name);
    }

    pub(super) fn observe_definition(&mut self, name: &Arc<str>, event: WatchEvent) {
        let Some(facade) = self.facades.all.get_mut(name) else { return };
        facade.definitions.observe(event, |_| (), |object| Definition::read(&object, &facade.blueprint.spec));
        self.reconsider_facade(name);
    }

    /// A CRD that went while no hub ran shows only by the count in the Facade's status.
    pub(super) fn notice_loss(&mut self, name: &Arc<str>) {
        let Some(facade) = self.facades.all.get_mut(name).filter(|facade| facade.loss == Loss::None) else {
            return;
        };
        let counted = self
            .facades
            .records
            .get(name)
            .and_then(|record| record.status.as_ref())
            .is_some_and(|status| status.instances > 0);
        let has_vanished =
            facade.definitions.is_listed() && facade.definition().is_none() && !facade.is_deleting;
        let has_instances = facade.served_instances().any(|(_, instance)| instance.is_taken_on());
        if facade.is_losing_its_crd() && has_instances || has_vanished && (counted || has_instances) {
            facade.loss = Loss::Seen;
            self.pacer.mark(WriteKey::Facade(name.clone()), self.now.instant);
        }
    }

    fn reconsider_facade(&mut self, name: &Arc<str>) {
        self.notice_loss(name);
        self.mark_clusters_with_instances();
        let Some(facade) = self.facades.all.get_mut(name) else { return };
        let is_usable = facade
            .definition()
            .is_some_and(|definition| definition.is_established && definition.misfit.is_none());
        match facade.blueprint.resource.clone().filter(|_| is_usable) {
            Some(resource) if facade.instances.is_none() => {
                facade.instances = Some(Mirror::default());
                self.actions.push(Action::Follow(Feed::Instances(name.clone()), Some(Query::all(resource))));
            }
            Some(_) => self.pending.plans.extend(facade.instances.iter().flat_map(Mirror::keys).cloned()),
            None => self.stop_following_instances(name),
        }
        self.pacer.mark(WriteKey::Facade(name.clone()), self.now.instant);
        self.pacer.mark(WriteKey::Definition(name.clone()), self.now.instant);
    }

    fn stop_following_instances(&mut self, name: &Arc<str>) {
        let Some(facade) = self.facades.all.get_mut(name) else { return };
        facade.watch_error = None;
        if let Some(instances) = facade.instances.take() {
            self.pending.plans.extend(instances.keys().cloned());
            self.actions.push(Action::Follow(Feed::Instances(name.clone()), None));
        }
        self.mark_clusters_with_instances();
    }

    /// One of its instances has changed.
    pub(super) fn mark_facade(&mut self, name: &Arc<str>) {
        self.pacer.mark(WriteKey::Facade(name.clone()), self.now.instant + GATHER);
        self.pacer.mark(WriteKey::Definition(name.clone()), self.now.instant + GATHER);
    }

    pub(super) fn definition_write(&self, name: &str) -> Option<Write> {
        let facade = self
            .facades
            .all
            .get(name)
            .filter(|facade| facade.definitions.is_listed() && facade.blueprint.resource.is_some())?;
        // A CRD must not outlive its Facade unnoticed.
        self.facades.records.get(name)?.has_finalizer(FACADE_FINALIZER).then_some(())?;
        let wanted =
            facade.blueprint.crd.as_ref().filter(|_| facade.blueprint.fault.is_none() && !facade.is_deleting);
        let Some(definition) = facade.definition() else {
            // With a new CRD, a restart could no longer tell that the earlier one was lost.
            if facade.loss == Loss::Seen {
                return None;
            }
            return Some(Write::create(crds(), Name::global(name), vec![Step::Create(wanted?.clone())]));
        };
        let step = match wanted {
            _ if !definition.is_generated() || definition.is_deleting => return None,
            _ if facade.is_deleting && facade.has_no_instances() => Step::Delete,
            Some(crd) if !definition.is(crd) && facade.breakage().is_none() => Step::Merge(
                json!({"metadata": {"annotations": crd["metadata"]["annotations"]}, "spec": crd["spec"]}),
            ),
            _ => return None,
        };
        let (uid, resource_version) = (definition.uid.clone(), definition.resource_version.clone());
        Some(Write { resource: crds(), name: Name::global(name), uid, resource_version, steps: vec![step] })
    }

    pub(super) fn record_definition(&mut self, name: &Arc<str>, result: Result<String, ApiError>) {
        let refusal = result.err().filter(|error| matches!(error.code(), Some(400 | 403 | 413 | 422)));
        let (Some(facade), refusal) =
            (self.facades.all.get_mut(name), refusal.map(|error| error.to_string()))
        else {
            return;
        };
        if std::mem::replace(&mut facade.refusal, refusal) != facade.refusal {
            self.pending.plans.extend(facade.instances.iter().flat_map(Mirror::keys).cloned());
        }
        self.pacer.mark(WriteKey::Facade(name.clone()), self.now.instant);
    }

    pub(super) fn facade_write(&mut self, name: &Arc<str>) -> Option<Write> {
        self.pacer.mark(WriteKey::Definition(name.clone()), self.now.instant);
        let (record, facade) = (self.facades.records.get(name)?, self.facades.all.get(name)?);
        let write = |steps: Vec<Step>| Some(record.write::<spokesync_api::Facade>(steps));
        let is_tidy = || facade.definition().is_none_or(|definition| !definition.is_generated());
        if facade.loss == Loss::Seen {
            let note = json!({annotation::CRD_DELETED: format!("{:.0}", self.now.wall)});
            return write(vec![Step::Merge(json!({"metadata": {"annotations": note}}))]);
        }
        let is_finished = facade.has_no_instances() && facade.loss == Loss::None;
        if facade.is_deleting && is_finished && facade.definitions.is_listed() && is_tidy() {
            return write(Vec::from_iter(record.drop_finalizer(FACADE_FINALIZER)));
        }
        let will_generate = facade.blueprint.crd.is_some()
            && facade.blueprint.fault.is_none()
            && facade.definitions.is_listed()
            && facade.definition().is_none();
        let is_serving = will_generate || facade.instances.is_some() && !facade.is_usurping();
        let mut steps = Vec::from_iter(record.add_finalizer(FACADE_FINALIZER).filter(|_| is_serving));

        let (instances, stored) =
            (facade.served_instances().count(), record.status.clone().unwrap_or_default());
        let package =
            self.packages.release(&key(&self.settings.namespace, &facade.blueprint.spec.package_ref.name));
        let (outlook, is_stalled) = match (facade.obstacle(name), package) {
            _ if facade.is_deleting && instances > 0 => {
                let message = format!("it is deleted once its kind has no objects; there are {instances}");
                (Outlook::new(UnitState::Deleting, Reason::InstancesExist, message), false)
            }
            (Err(Some(obstacle)), _) => (obstacle, true),
            (Ok(()), Err(obstacle)) if obstacle.state == UnitState::Failed => (obstacle, false),
            (Ok(()), Ok(_)) if facade.definition().is_some_and(|own| !own.can_be_waited_for()) => {
                let message = "its CRD has no status subresource with the hub's fields, so only the clusters' reports show how an instance stands";
                (Outlook::new(UnitState::Ready, Reason::ServedWithoutStatus, message), false)
            }
            (Ok(()), Ok(_)) => {
                (Outlook::new(UnitState::Ready, Reason::Served, format!("{name} is served")), false)
            }
            // What only repeats an earlier hub's findings is no news until it has ended.
            _ if stored.observed_generation == record.generation => return write(steps),
            _ => (Outlook::pending(Reason::Loading, "its CRD or its Package is on its way"), false),
        };
        let ready = facade.served_instances().filter(|(_, instance)| {
            instance.status.compliance_state == Some(Compliance::Compliant)
                && instance.status.observed_generation == instance.record.generation
        });
        steps.extend(record.set_status(FacadeStatus {
            observed_generation: record.generation,
            last_handled_reconcile_at: record.reconcile_at(),
            conditions: conditions(&outlook, is_stalled, &stored.conditions, self.now.wall),
            instances: instances as i64,
            ready_instances: ready.count() as i64,
        }));
        write(steps)
    }
}
