//! Tracks which objects a HorizontalPodAutoscaler targets. Their `spec.replicas` is left to the autoscaler.

use std::{
    collections::{HashMap, HashSet},
    time::{Duration, Instant},
};

use spokesync_proto::{GroupKind, ObjectKey};
use spokesync_runtime::{
    Name, RawObject, ResourceType,
    special::{autoscaler_kinds, has_replicas},
    watch::{Query, WatchEvent},
};

use crate::{
    object::{Live, scale_target},
    state::{
        Agent,
        model::{io::Action, queue::Blocker, tracked::Offer},
    },
};

/// How long a policy's change to one replica waits for an autoscaler to appear. `kubectl apply` writes one object after
/// another, and the hub's API server defaults `replicas` to one when a manifest drops the field. So a policy can send
/// that default before the autoscaler from the same file is on the hub.
const TIME_FOR_AN_AUTOSCALER: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct Autoscalers {
    followed: bool,
    /// The autoscalers have been listed, or the agent may not list them.
    pub known: bool,
    targets: HashMap<Name, ObjectKey>,
    scaled: HashMap<ObjectKey, HashSet<Name>>,
}

impl Autoscalers {
    /// Returns the action that starts the watch on autoscalers, on the first call only. It is called for each scalable
    /// object.
    pub fn follow(&mut self) -> Option<Action> {
        (!std::mem::replace(&mut self.followed, true)).then(|| Action::WatchAutoscalers(autoscaler_query()))
    }
}

pub fn autoscaler_query() -> Query {
    Query::all(ResourceType::new("autoscaling", "v2", "HorizontalPodAutoscaler", "horizontalpodautoscalers"))
}

pub fn autoscaler_target(autoscaler: &RawObject) -> Option<ObjectKey> {
    let Name { namespace, name } = &autoscaler.name;
    let key = GroupKind::new("autoscaling", "HorizontalPodAutoscaler").object(namespace, name);
    scale_target(&key, &autoscaler.json)
}

/// Whether an apply must leave the object's `spec.replicas` as it is. If the manifest has no `replicas`, the count would
/// fall to its default. For a built-in workload that is never what is meant, because its autoscaler may come later or
/// from elsewhere. A custom resource may give the field's absence a meaning of its own.
pub fn keeps_replicas(
    key: &ObjectKey,
    offer: &Offer,
    live: Option<&Live>,
    is_autoscaled: bool,
    is_to_be_scaled: impl FnOnce() -> bool,
) -> bool {
    let would_fall = offer.options.replicas.is_none() && live.is_some_and(|live| live.is_scaled);
    is_autoscaled || would_fall && (has_replicas(key.kind.parts()) || is_to_be_scaled())
}

impl Agent {
    pub(crate) fn keeps_replicas(&self, key: &ObjectKey, offer: &Offer) -> bool {
        let is_autoscaled = self.autoscalers.scaled.contains_key(key);
        keeps_replicas(key, offer, self.live(key), is_autoscaled, || self.is_to_be_scaled(key))
    }

    /// When the object may be scaled down, or `None` unless a policy's new content takes it to one replica.
    pub(crate) fn time_to_scale_down(
        &mut self,
        key: &ObjectKey,
        offer: &Offer,
        now: Instant,
    ) -> Option<Instant> {
        let is_an_edit = |stamp| stamp != offer.digest();
        let would_fall = offer.is_of_a_binding
            && offer.options.replicas == Some(1)
            && self.live(key).is_some_and(|live| live.is_scaled && live.stamp.is_some_and(is_an_edit))
            && !self.autoscalers.scaled.contains_key(key);
        let at = &mut self.objects.get_mut(key)?.scales_down_at;
        *at = would_fall.then(|| at.unwrap_or(now + TIME_FOR_AN_AUTOSCALER));
        *at
    }

    /// Whether some unit delivers an autoscaler for the object. The autoscaler may be applied after the object.
    pub(crate) fn is_to_be_scaled(&self, key: &ObjectKey) -> bool {
        autoscaler_kinds().any(|(group, kind)| {
            let first = GroupKind::new(group, kind).object(&key.namespace, "");
            let from = self.objects.range(&first..);
            from.take_while(|(other, _)| other.kind == first.kind && other.namespace == key.namespace)
                .flat_map(|(_, tracked)| tracked.offers.values())
                .any(|offer| offer.options.scales.as_deref() == Some(key))
        })
    }

    pub(crate) fn observe_autoscaler(&mut self, event: WatchEvent) {
        match event {
            WatchEvent::Present(autoscaler) => {
                return self.set_target(&autoscaler.name, autoscaler_target(&autoscaler));
            }
            WatchEvent::Deleted(autoscaler) => return self.set_target(&autoscaler.name, None),
            WatchEvent::Listed { names, .. } => {
                let gone: Vec<_> =
                    self.autoscalers.targets.keys().filter(|name| !names.contains(name)).cloned().collect();
                for name in &gone {
                    self.set_target(name, None);
                }
            }
            WatchEvent::Failed(error) if matches!(error.code(), Some(403 | 404)) => {}
            WatchEvent::Failed(_) | WatchEvent::Resumed => return,
        }
        self.autoscalers.known = true;
        self.dirty.extend(self.queue.blocked_by(Blocker::Autoscalers));
    }

    fn set_target(&mut self, autoscaler: &Name, target: Option<ObjectKey>) {
        let Autoscalers { targets, scaled, .. } = &mut self.autoscalers;
        if targets.get(autoscaler) == target.as_ref() {
            return;
        }
        if let Some(old) = targets.remove(autoscaler)
            && scaled.get_mut(&old).is_some_and(|names| names.remove(autoscaler) && names.is_empty())
        {
            scaled.remove(&old);
            if let Some(tracked) = self.objects.get_mut(&old) {
                tracked.doubt();
            }
            self.dirty.insert(old);
        }
        if let Some(target) = target {
            scaled.entry(target.clone()).or_default().insert(autoscaler.clone());
            targets.insert(autoscaler.clone(), target);
        }
    }
}
