//! Keeps the notice of each object, which is derived from its stored status. When a notice changes, the hub records an
//! Event. A notice that is a warning is also listed as a problem in the FleetReport.

use std::{
    collections::BTreeMap,
    hash::{BuildHasher, RandomState},
    time::{Duration, Instant},
};

use spokesync_api::{Finding, Subject};
use spokesync_runtime::{Event, Name, ResourceType, watch::WatchEvent};

use crate::{
    effects::{Action, Effects},
    facades::Facades,
    model::{ControlKind, DeliveryId, Notice, Record, Synopsis},
    queue::RateLimit,
};

/// The rate limit on Events is five a second, after a burst of a hundred. Further Events are dropped, as status has the
/// same information.
const EVENT_COST: Duration = Duration::from_millis(200);
const EVENT_BURST: Duration = Duration::from_secs(20);

pub struct Notices {
    objects: BTreeMap<ControlKind, BTreeMap<Name, Noted>>,
    instances: BTreeMap<DeliveryId, Noted>,
    events: Events,
}

/// What is kept of one object.
#[derive(Default)]
pub struct Noted {
    /// The hash of the object's last notice.
    last: Option<u64>,
    /// The object's notice, if it is a warning.
    pub problem: Option<Box<Finding>>,
    pub is_suspended: bool,
}

struct Events {
    hasher: RandomState,
    /// Warnings have their own rate limit, so that normal Events cannot crowd them out.
    warnings: RateLimit,
    others: RateLimit,
}

impl Events {
    /// Records an object's current notice, and emits an Event if the notice has changed. The notices that a hub finds
    /// when it starts cause no Events.
    fn note(
        &mut self,
        noted: &mut Noted,
        notice: Option<Notice>,
        resource: ResourceType,
        name: &Name,
        uid: &str,
        fx: &mut Effects,
    ) {
        noted.problem = None;
        let Some(notice) = notice else { return };
        let hash = self.hasher.hash_one(&notice);
        let Notice { is_warning, reason, message } = notice;
        if is_warning {
            let Name { namespace, name } = name.clone();
            let subject =
                Subject { api_version: resource.api_version(), kind: resource.kind.clone(), namespace, name };
            noted.problem =
                Some(Box::new(Finding { subject, reason: reason.clone(), message: message.clone() }));
        }
        let budget = if is_warning { &mut self.warnings } else { &mut self.others };
        if noted.last.replace(hash) != Some(hash) && fx.is_warm() && budget.affords(EVENT_COST, fx.now()) {
            let reason = reason.to_string();
            fx.act(Action::Announce(Event {
                resource,
                name: name.clone(),
                uid: uid.into(),
                is_warning,
                reason,
                message,
            }));
        }
    }
}

impl Notices {
    pub fn new(now: Instant) -> Self {
        let budget = || RateLimit::new(EVENT_BURST, now);
        let events = Events { hasher: RandomState::new(), warnings: budget(), others: budget() };
        Self { objects: BTreeMap::new(), instances: BTreeMap::new(), events }
    }

    pub fn of_kind(&self, kind: ControlKind) -> impl Iterator<Item = &Noted> {
        self.objects.get(&kind).into_iter().flat_map(BTreeMap::values)
    }

    pub fn of_instance(&self, id: &DeliveryId) -> Option<&Noted> {
        self.instances.get(id)
    }

    /// Updates the notices from a watch event. Returns whether objects of this kind have notices.
    pub fn observe(&mut self, kind: ControlKind, event: &WatchEvent, fx: &mut Effects) -> bool {
        let Some(summarize) = kind.row().summarize else { return false };
        let objects = self.objects.entry(kind).or_default();
        match event {
            WatchEvent::Present(object) => match summarize(object) {
                Some(Synopsis { notice, is_suspended }) => {
                    let noted = objects.entry(object.name.clone()).or_default();
                    noted.is_suspended = is_suspended;
                    self.events.note(noted, notice, kind.resource(), &object.name, &object.uid, fx);
                }
                None => drop(objects.remove(&object.name)),
            },
            WatchEvent::Deleted(object) => drop(objects.remove(&object.name)),
            WatchEvent::Listed { names, .. } => objects.retain(|name, _| names.contains(name)),
            WatchEvent::Failed(_) | WatchEvent::Resumed => {}
        }
        true
    }

    pub fn observe_instance(&mut self, id: &DeliveryId, facades: &Facades, fx: &mut Effects) {
        let served = facades
            .instance(id)
            .and_then(|(facade, instance)| Some((facade, facade.compiled.resource.clone()?, instance)));
        let Some((facade, resource, instance)) = served else { return drop(self.instances.remove(id)) };
        let noted = self.instances.entry(id.clone()).or_default();
        noted.is_suspended = facade.compiled.spec.delivery.get("suspend").is_some_and(|value| *value == true);
        let Record { name, uid, .. } = &instance.record;
        self.events.note(noted, Notice::of_delivery(&instance.status), resource, name, uid, fx);
    }
}
