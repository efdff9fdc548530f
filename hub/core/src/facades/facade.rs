//! One Facade with its CRD and its instances.

use std::sync::Arc;

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use serde_json::{Value, json};
use spokesync_api::{FacadeSpec, FacadeStatus, Reason, names::annotation};
use spokesync_proto::GroupKind;
use spokesync_runtime::{Name, ResourceType, watch::WatchEvent};

use super::{compiled::CompiledFacade, crd::StoredCrd, instance::Instance};
use crate::{
    model::{DeliveryId, Key, Record, Settings, Status, Step, Store, Write, key},
    spec::DeliveryInput,
};

pub type FacadeRecord = Record<FacadeSpec, FacadeStatus>;

pub struct Facade {
    pub name: Arc<str>,
    pub(super) uid: String,
    generation: i64,
    pub compiled: CompiledFacade,
    /// Whether the stored spec cannot be read, so that `compiled` is a stand-in.
    pub(super) is_unreadable: bool,
    pub(super) is_deleting: bool,
    /// The cache of the Facade's CRD. It has at most one entry.
    pub(super) crds: Store<(), StoredCrd>,
    /// Why the API server refuses the CRD.
    pub(super) refusal: Option<String>,
    /// The Facade's instances, or `None` while its kind is not watched.
    pub(super) instances: Option<Store<DeliveryId, Instance>>,
    pub(super) watch_error: Option<String>,
    pub(super) loss: Loss,
}

/// Whether a Facade has lost instances with its CRD. Deleting a CRD deletes all its objects. That counts as an
/// uninstall and not as a withdrawal, so clusters keep what those instances sent.
#[derive(Clone, Copy, PartialEq)]
pub enum Loss {
    None,
    /// The hub has seen the loss, and has yet to annotate the Facade.
    Seen,
    /// The Facade has the annotation, so the instances can go.
    Stored,
}

pub fn crds() -> ResourceType {
    ResourceType::of::<CustomResourceDefinition>()
}

fn compile(name: &str, record: &FacadeRecord, system: &str) -> CompiledFacade {
    let mut compiled = CompiledFacade::new(name, record.spec.clone().unwrap_or_default(), system);
    if let Err(error) = &record.spec {
        compiled.fault = Some(Status::failed(Reason::InvalidSpec, error));
    }
    compiled
}

fn notes_a_loss(record: &FacadeRecord) -> bool {
    record.annotations.contains_key(annotation::CRD_DELETED)
}

impl Facade {
    /// Compiles a Facade whose CRD and instances are not known yet. `system` is the hub's namespace.
    pub(super) fn new(name: &Arc<str>, record: &FacadeRecord, system: &str) -> Self {
        Self {
            name: name.clone(),
            uid: record.uid.clone(),
            generation: record.generation,
            compiled: compile(name, record, system),
            is_unreadable: record.spec.is_err(),
            is_deleting: record.deleting,
            crds: Store::default(),
            refusal: None,
            instances: None,
            watch_error: None,
            loss: if notes_a_loss(record) { Loss::Stored } else { Loss::None },
        }
    }

    /// Whether the Facade is up to date with this record.
    pub(super) fn is_of(&self, record: &FacadeRecord) -> bool {
        record.spec.as_ref() == Ok(&self.compiled.spec)
            && self.generation == record.generation
            && self.is_deleting == record.deleting
            && (self.loss == Loss::Stored) == notes_a_loss(record)
    }

    pub(super) fn update(&mut self, record: &FacadeRecord, system: &str) {
        self.generation = record.generation;
        self.compiled = compile(&self.name, record, system);
        self.is_unreadable = record.spec.is_err();
        self.is_deleting = record.deleting;
        self.refusal = None;
        if notes_a_loss(record) {
            self.loss = Loss::Stored;
        } else if self.loss == Loss::Stored {
            self.loss = Loss::None;
        }
    }

    /// Applies a watch event, and returns the instances that have changed. `next_round` asks for a round of catching up
    /// (see `Rounds`).
    pub(super) fn observe_instances(
        &mut self,
        event: WatchEvent,
        next_round: impl FnOnce() -> u64,
    ) -> Vec<DeliveryId> {
        let kind = self.kind();
        let Some(instances) = &mut self.instances else { return Vec::new() };
        match &event {
            WatchEvent::Failed(error) if error.code() == Some(403) => {
                self.watch_error = Some(error.to_string())
            }
            WatchEvent::Listed { .. } | WatchEvent::Resumed => self.watch_error = None,
            _ => {}
        }
        let id_of = |name: &Name| DeliveryId::of_instance(&kind, name);
        instances
            .observe_with_earlier(event, id_of, |object, earlier| Instance::new(object, earlier, next_round))
    }

    pub fn kind(&self) -> GroupKind {
        GroupKind::new(&self.compiled.spec.group, &self.compiled.spec.names.kind)
    }

    pub(super) fn package(&self, settings: &Settings) -> Key {
        key(&settings.namespace, &self.compiled.spec.package_ref.name)
    }

    pub(super) fn crd(&self) -> Option<&StoredCrd> {
        self.crds.get(&())
    }

    pub(super) fn is_losing_its_crd(&self) -> bool {
        self.crd().is_some_and(|crd| crd.is_deleting)
    }

    /// Whether the CRD is known not to exist.
    pub(super) fn lacks_crd(&self) -> bool {
        self.crds.is_listed() && self.crd().is_none()
    }

    /// Whether the stored CRD differs from the CRD that the Facade's schema generates.
    pub(super) fn is_crd_behind(&self) -> bool {
        self.crd().zip(self.compiled.crd.as_ref()).is_some_and(|(stored, wanted)| !stored.is(wanted))
    }

    /// Whether the Facade has a schema although its CRD exists and was not generated by a Facade.
    pub(super) fn is_usurping(&self) -> bool {
        self.compiled.has_schema() && self.crd().is_some_and(|crd| !crd.is_generated())
    }

    /// Whether all instances are known, so that an instance which is not in the cache does not exist.
    pub fn knows_all_instances(&self) -> bool {
        self.instances.as_ref().is_some_and(Store::is_listed) || self.lacks_crd()
    }

    fn serves(&self, instance: &Instance) -> bool {
        instance.is_taken_on() || !self.is_usurping()
    }

    pub(super) fn served_instance(&self, id: &DeliveryId) -> Option<&Instance> {
        self.instances.as_ref()?.get(id).filter(|instance| self.serves(instance))
    }

    pub fn served_instances(&self) -> impl Iterator<Item = (&DeliveryId, &Instance)> {
        self.instances.iter().flat_map(Store::iter).filter(|(_, instance)| self.serves(instance))
    }

    pub(super) fn has_no_instances(&self) -> bool {
        let never_had_any =
            self.compiled.resource.is_none() || self.crd().is_some_and(|crd| !crd.is_established);
        never_had_any
            || self.knows_all_instances()
                && self.watch_error.is_none()
                && self.served_instances().next().is_none()
    }

    /// Whether the CRD is being deleted or is gone, and takes instances with it. `were_counted` is whether the Facade's
    /// stored status counts any instances.
    pub(super) fn has_lost_instances(&self, were_counted: bool) -> bool {
        let has_instances = || self.served_instances().any(|(_, instance)| instance.is_taken_on());
        let has_vanished = self.lacks_crd() && !self.is_deleting;
        self.is_losing_its_crd() && has_instances() || has_vanished && (were_counted || has_instances())
    }

    /// Why the CRD must stay as it is, although the Facade asks for another.
    pub(super) fn breakage(&self) -> Option<String> {
        if !self.is_crd_behind() || self.has_no_instances() {
            return None;
        }
        self.crd()?.breakage(self.compiled.crd.as_ref()?)
    }

    /// What is wrong with the Facade, as far as that shows before the API server has seen its CRD.
    pub fn fault(&self) -> Option<String> {
        self.compiled.fault.as_ref().map(|fault| fault.message.clone()).or_else(|| self.breakage())
    }

    /// Why this instance may not change anything on its clusters, if it is held. It is held until the CRD is up to
    /// date, because one edit of the Facade can change both the schema and the Package, and the new Package must not
    /// get values of the old schema.
    fn reason_to_hold(&self, instance: &Instance, settings: &Settings) -> Option<Status> {
        let is_crd_stuck =
            || self.refusal.is_some() || self.is_deleting || self.is_usurping() || self.breakage().is_some();
        let (reason, message) = if self.is_losing_its_crd() {
            (Reason::CRDDeleted, "its CRD is being deleted, and its clusters keep what they have")
        } else if self.is_deleting && !instance.is_taken_on() {
            // Taking on new instances could keep the Facade from ever being deleted.
            (Reason::FacadeTerminating, "its Facade is being deleted, and takes no new instance")
        } else if self.compiled.fault.is_some() || self.is_crd_behind() && is_crd_stuck() {
            (
                Reason::FacadeInvalid,
                "a change to its Facade is refused, and it keeps what it has until that is corrected",
            )
        } else if self.is_crd_behind() && !settings.assumes_writes {
            return Some(Status::pending(Reason::Loading, "its CRD is being changed"));
        } else {
            return None;
        };
        Some(Status::failed(reason, message))
    }

    /// The Delivery that an instance stands for.
    pub(super) fn input(
        &self,
        instance: &Instance,
        is_deleting: bool,
        settings: &Settings,
    ) -> Option<DeliveryInput> {
        let record = &instance.record;
        let mut spec = record.spec.clone();
        // When a CRD gains a default, the API server sends no watch event for the objects that get it.
        if let (Ok(spec), Some(crd)) = (&mut spec, self.crd()) {
            crd.add_defaults(spec, self.compiled.crd.as_ref());
        }
        let values = spec.as_ref().unwrap_or(&Value::Null);
        let mut terms = self.compiled.terms(&self.name, self.generation, &record.name.name, values);
        terms.refusal = self.reason_to_hold(instance, settings).or(terms.refusal);
        Some(DeliveryInput {
            owner: record.as_owner(self.compiled.resource.as_ref()?, values.clone()),
            spec: spec.and_then(|spec| self.compiled.delivery(&record.name, &spec, &settings.namespace)),
            is_deleting,
            instance: Some(terms),
        })
    }

    pub(super) fn crd_write(&self) -> Option<Write> {
        if !self.crds.is_listed() || self.compiled.resource.is_none() {
            return None;
        }
        let name = Name::global(&self.name);
        let wanted = if self.compiled.fault.is_none() && !self.is_deleting {
            self.compiled.crd.as_ref()
        } else {
            None
        };
        let Some(stored) = self.crd() else {
            // The loss must be stored first. Once there is a new CRD, a restarted hub could not tell that the earlier
            // one was lost.
            if self.loss == Loss::Seen {
                return None;
            }
            return Some(Write::create(crds(), name, vec![Step::Create(wanted?.clone())]));
        };
        if !stored.is_generated() || stored.is_deleting {
            return None;
        }
        let step = if self.is_deleting && self.has_no_instances() {
            Step::Delete
        } else {
            let crd = wanted?;
            if stored.is(crd) || self.breakage().is_some() {
                return None;
            }
            let metadata = json!({"annotations": crd["metadata"]["annotations"]});
            Step::Merge(json!({"metadata": metadata, "spec": crd["spec"]}))
        };
        let uid = stored.uid.clone();
        Some(Write {
            resource: crds(),
            name,
            uid,
            resource_version: stored.resource_version.clone(),
            steps: vec![step],
        })
    }
}
