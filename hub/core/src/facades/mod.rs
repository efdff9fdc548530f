//! Facades, their CRDs and their instances. A Facade offers a Package as a kind. Each object of that kind, an instance,
//! stands for a Delivery with one component, and the rest of the pipeline treats it as a Delivery.

mod compiled;
mod crd;
mod facade;
mod instance;
mod rounds;
mod simple_schema;
mod status;

use std::{
    collections::{BTreeMap, BTreeSet},
    mem,
    sync::Arc,
    time::Instant,
};

use jiff::Timestamp;
use spokesync_api::{
    FacadeSpec, FacadeStatus,
    names::{DELIVERY_FINALIZER, FACADE_FINALIZER},
};
use spokesync_runtime::{
    ApiError, Name,
    watch::{Query, WatchEvent},
};

pub use self::compiled::read_status;
use self::{
    crd::StoredCrd,
    facade::{Facade, Loss, crds},
    instance::Instance,
    rounds::Rounds,
    status::facade_steps,
};
use crate::{
    effects::{Action, CatchUpFor, Effects, Probe},
    model::{
        DeliveryId, OptionalWatch, Record, Settings, Store, Table, Watched, Write, WriteKey, is_refusal,
    },
    packages::{PackageChanges, Packages},
    queue::Urgency,
    spec::{DeliveryInput, DeliveryUpdate, StoredDelivery},
};

pub struct Facades {
    settings: Arc<Settings>,
    records: Table<FacadeSpec, FacadeStatus>,
    all: BTreeMap<Arc<str>, Facade>,
    rounds: Rounds,
    changes: FacadeChanges,
}

#[derive(Default)]
pub struct FacadeChanges {
    /// The instances whose record has changed, or that may stand for a different Delivery than before.
    pub instances: BTreeSet<DeliveryId>,
    /// Whether some Facade or its CRD has changed, or how much is known of its instances has.
    pub kinds: bool,
}

impl Facades {
    pub fn new(settings: Arc<Settings>) -> Self {
        Self {
            settings,
            records: Table::default(),
            all: BTreeMap::new(),
            rounds: Rounds::default(),
            changes: FacadeChanges::default(),
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = &Facade> {
        self.all.values()
    }

    /// The instance with this ID, and its Facade. Returns `None` for a Delivery, and for an instance that is not
    /// served.
    pub fn instance(&self, id: &DeliveryId) -> Option<(&Facade, &Instance)> {
        self.iter().find_map(|facade| Some((facade, facade.served_instance(id)?)))
    }

    pub fn input(&self, id: &DeliveryId) -> Option<DeliveryInput> {
        let (facade, instance) = self.instance(id)?;
        let is_deletion_meant = |round| {
            self.settings.assumes_writes || self.rounds.has_passed(round) && !facade.is_losing_its_crd()
        };
        facade.input(instance, instance.deletion_round.is_some_and(is_deletion_meant), &self.settings)
    }

    pub fn stored(&self, id: &DeliveryId) -> Option<StoredDelivery<'_>> {
        let (facade, instance) = self.instance(id)?;
        let Record { generation, deleting, .. } = instance.record;
        Some(StoredDelivery {
            uid: &instance.record.uid,
            generation,
            request: instance.record.reconcile_at(),
            undo_request: instance.record.undo_request(),
            labels: &instance.record.labels,
            status: Some(&instance.status),
            keeps_history: facade
                .crd()
                .is_some_and(|crd| instance.keeps_history(crd, &facade.compiled.spec.status_from)),
            has_finalizer: instance.is_taken_on(),
            lacks_finalizer: !instance.is_taken_on() && !deleting && !facade.is_deleting,
            goes_with_its_crd: facade.is_losing_its_crd() && facade.loss == Loss::Stored && deleting,
        })
    }

    /// Whether instances of the same kind as `id` have been lost with their CRD.
    pub fn has_lost_kind_of(&self, id: &DeliveryId) -> bool {
        let kind = id.instance_kind();
        self.iter().any(|facade| facade.loss != Loss::None && Some(facade.kind()) == kind)
    }

    /// Whether this instance may exist, or may be wanted back, although the hub does not see it.
    pub fn may_have_unseen(&self, id: &DeliveryId) -> bool {
        let Some(kind) = id.instance_kind() else { return false };
        let mut of_this_kind = self.iter().filter(|facade| facade.kind() == kind).peekable();
        if of_this_kind.peek().is_none() {
            return self.iter().any(|facade| facade.is_unreadable);
        }
        of_this_kind.any(|facade| !facade.knows_all_instances() || facade.loss != Loss::None)
    }

    /// Whether `may_have_unseen` is false for every instance.
    pub fn sees_all_instances(&self) -> bool {
        self.iter()
            .all(|facade| !facade.is_unreadable && facade.knows_all_instances() && facade.loss == Loss::None)
    }

    pub fn records(&self) -> impl Iterator<Item = &Record<FacadeSpec, FacadeStatus>> {
        self.records.values()
    }

    /// The names of the Facades that name the Package.
    pub fn offering<'a>(&'a self, package: &'a str) -> impl Iterator<Item = &'a str> {
        self.iter().filter(move |facade| *facade.package(&self.settings) == *package).map(|it| &*it.name)
    }

    pub fn next_timer(&self) -> Option<Instant> {
        self.rounds.next_timer()
    }

    pub fn observe(&mut self, event: WatchEvent, fx: &mut Effects) {
        for name in self.records.update(event) {
            self.update(&name, fx);
        }
    }

    fn update(&mut self, name: &Arc<str>, fx: &mut Effects) {
        fx.request_write(WriteKey::Facade(name.clone()), Urgency::Outcome);
        // The CRD waits for the Facade's finalizer.
        fx.request_write(WriteKey::Crd(name.clone()), Urgency::Outcome);
        let uid = self.records.get(name).map(|record| &record.uid);
        if self.all.get(name).is_some_and(|earlier| Some(&earlier.uid) != uid) {
            self.stop_following_instances(name, fx);
            self.all.remove(name);
            fx.act(Action::Follow(OptionalWatch::Crd(name.clone()), None));
        }
        let Some(record) = self.records.get(name) else { return };
        match self.all.get_mut(name) {
            // Most changes to a record are the hub's own writes, which change nothing that matters here.
            Some(facade) if facade.is_of(record) => return,
            Some(facade) => facade.update(record, &self.settings.namespace),
            None => {
                self.all.insert(name.clone(), Facade::new(name, record, &self.settings.namespace));
                let query = Query::one(crds(), &Name::global(name));
                fx.act(Action::Follow(OptionalWatch::Crd(name.clone()), Some(query)));
            }
        }
        self.reconsider(name, fx);
    }

    pub fn observe_crd(&mut self, name: &Arc<str>, event: WatchEvent, fx: &mut Effects) {
        let Some(facade) = self.all.get_mut(name) else { return };
        facade.crds.observe(event, |_| (), |object| StoredCrd::read(&object, &facade.compiled.spec));
        self.reconsider(name, fx);
    }

    pub fn observe_instances(&mut self, name: &Arc<str>, event: WatchEvent, fx: &mut Effects) {
        let Some(facade) = self.all.get_mut(name) else { return };
        self.changes.kinds |= matches!(event, WatchEvent::Listed { .. });
        self.changes.instances.extend(facade.observe_instances(event, || self.rounds.request()));
        self.notice_loss(name, fx);
        recount(name, fx);
    }

    /// Reacts to a change of the Facade or its CRD, and starts or stops the watch on its instances.
    fn reconsider(&mut self, name: &Arc<str>, fx: &mut Effects) {
        self.notice_loss(name, fx);
        self.changes.kinds = true;
        let Some(facade) = self.all.get_mut(name) else { return };
        let is_usable = facade.crd().is_some_and(|crd| crd.is_established && crd.misfit.is_none());
        match (&facade.compiled.resource, &facade.instances) {
            (Some(resource), None) if is_usable => {
                fx.act(Action::Follow(
                    OptionalWatch::Instances(name.clone()),
                    Some(Query::all(resource.clone())),
                ));
                facade.instances = Some(Store::default());
            }
            (Some(_), Some(instances)) if is_usable => {
                self.changes.instances.extend(instances.keys().cloned())
            }
            _ => self.stop_following_instances(name, fx),
        }
        fx.request_write(WriteKey::Facade(name.clone()), Urgency::Outcome);
        fx.request_write(WriteKey::Crd(name.clone()), Urgency::Outcome);
    }

    fn stop_following_instances(&mut self, name: &Arc<str>, fx: &mut Effects) {
        let Some(facade) = self.all.get_mut(name) else { return };
        self.changes.kinds = true;
        facade.watch_error = None;
        if let Some(instances) = facade.instances.take() {
            self.changes.instances.extend(instances.keys().cloned());
            fx.act(Action::Follow(OptionalWatch::Instances(name.clone()), None));
        }
    }

    fn notice_loss(&mut self, name: &Arc<str>, fx: &mut Effects) {
        let (Some(facade), Some(record)) = (self.all.get_mut(name), self.records.get(name)) else { return };
        // If the CRD was deleted while no hub ran, the only sign of lost instances is their count in the Facade's
        // status.
        let were_counted = record.status.as_ref().is_some_and(|status| status.instances > 0);
        if facade.loss == Loss::None && facade.has_lost_instances(were_counted) {
            facade.loss = Loss::Seen;
            fx.request_write(WriteKey::Facade(name.clone()), Urgency::Decision);
        }
    }

    pub fn finish_round(&mut self, has_passed: bool, now: Instant) {
        self.rounds.finish(has_passed, now);
        if !has_passed {
            return;
        }
        let instances = self.all.values().flat_map(Facade::served_instances);
        let deleted = instances.filter(|(_, instance)| instance.record.deleting);
        self.changes.instances.extend(deleted.map(|(id, _)| id.clone()));
    }

    pub fn sync(&mut self, fx: &mut Effects) -> FacadeChanges {
        if self.rounds.start(fx.now()) {
            let crds = self.all.keys().map(|name| Watched::Optional(OptionalWatch::Crd(name.clone())));
            fx.act(Action::CatchUp(CatchUpFor::Instances, crds.map(Probe::whole).collect()));
        }
        mem::take(&mut self.changes)
    }

    /// Requests a write for each Facade if any Package has changed, as a Facade's status shows how its Package stands.
    pub fn follow_packages(&self, packages: &PackageChanges, fx: &mut Effects) {
        if packages.any {
            for name in self.all.keys() {
                fx.request_write(WriteKey::Facade(name.clone()), Urgency::Outcome);
            }
        }
    }

    pub fn write(&self, name: &str, packages: &Packages, now: Timestamp) -> Option<Write> {
        let record = self.records.get(name)?;
        let facade = self.all.get(name)?;
        let package = packages.family(&facade.package(&self.settings)).err();
        Some(record.write::<spokesync_api::Facade>(facade_steps(record, facade, package, now)))
    }

    pub fn write_crd(&self, name: &str) -> Option<Write> {
        // The CRD is written only while the Facade has its finalizer, so that it cannot outlive the Facade unnoticed.
        if self.records.get(name)?.has_finalizer(FACADE_FINALIZER) {
            self.all.get(name)?.crd_write()
        } else {
            None
        }
    }

    pub fn finish_crd_write(&mut self, name: &Arc<str>, error: Option<&ApiError>, fx: &mut Effects) {
        let Some(facade) = self.all.get_mut(name) else { return };
        let refusal = error.filter(|error| is_refusal(error)).map(ToString::to_string);
        if facade.refusal != refusal {
            facade.refusal = refusal;
            self.changes.instances.extend(facade.instances.iter().flat_map(Store::keys).cloned());
            fx.request_write(WriteKey::Facade(name.clone()), Urgency::Failure);
        }
    }

    pub fn write_instance(
        &mut self,
        id: &DeliveryId,
        update: DeliveryUpdate,
        fx: &mut Effects,
    ) -> Option<Write> {
        let facade = self.all.values_mut().find(|facade| facade.served_instance(id).is_some())?;
        let instance = facade.instances.as_mut()?.get_mut(id)?;
        let step = match update {
            DeliveryUpdate::AddFinalizer => instance.record.add_finalizer(DELIVERY_FINALIZER),
            DeliveryUpdate::DropFinalizer => instance.record.drop_finalizer(DELIVERY_FINALIZER),
            DeliveryUpdate::Status(status, fields) => {
                let crd = facade.crds.get(&()).filter(|crd| crd.has_status)?;
                let earlier_fault = instance.fault().cloned();
                let step = instance.status_step(&status, fields, crd, &facade.compiled.spec.status_from);
                if instance.fault() != earlier_fault.as_ref() {
                    recount(&facade.name, fx);
                }
                step
            }
        };
        Some(instance.record.write_as(facade.compiled.resource.clone()?, step))
    }

    pub fn fail_instance_write(&mut self, id: &DeliveryId, error: &ApiError, fx: &mut Effects) {
        if error.code() == Some(422) {
            for facade in self.all.values_mut() {
                if let Some(instance) = facade.instances.as_mut().and_then(|instances| instances.get_mut(id))
                {
                    instance.note_refusal(error);
                    recount(&facade.name, fx);
                }
            }
        }
    }
}

/// Requests the writes that follow a change to one of the Facade's instances. The Facade's status counts them, and the
/// deletion of its CRD may be waiting for the last one to go.
fn recount(name: &Arc<str>, fx: &mut Effects) {
    fx.request_write(WriteKey::Facade(name.clone()), Urgency::Progress);
    fx.request_write(WriteKey::Crd(name.clone()), Urgency::Progress);
}
