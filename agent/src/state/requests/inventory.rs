//! What the agent can tell from memory to someone who looks into the cluster. Nothing here changes any state.

use spokesync_api::Reason;
use spokesync_proto::{
    Clause, GroupKind, ObjectKey, UnitId,
    wire::{
        Node,
        node::{Health, Standing},
    },
};

use crate::{
    object::{KnownSecrets, Live, Origin},
    state::{
        Agent,
        model::{run::Run, terms::is_listed, tracked::ObjectState},
    },
};

/// One of an owner's objects.
pub struct Entry {
    pub key: ObjectKey,
    pub node: Node,
    /// The object's UID, if the object exists and is spokesync's.
    pub uid: Option<String>,
}

/// The health of an object that exists, with the reason if it is not healthy.
pub fn health_of(live: &Live) -> (Health, String) {
    match &live.ailment {
        _ if live.deleting => (Health::Unhealthy, "it is being deleted".into()),
        None => (Health::Healthy, String::new()),
        Some(ailment) => (if live.has_failed { Health::Failed } else { Health::Unhealthy }, ailment.clone()),
    }
}

fn entry(unit: &UnitId, key: &ObjectKey, standing: Standing, (health, message): (Health, String)) -> Entry {
    let node = Node {
        object: Some(key.to_wire()),
        component: unit.as_component().map(|(_, component)| component.into()).unwrap_or_default(),
        health: health.into(),
        message,
        standing: standing.into(),
        ..Node::default()
    };
    Entry { key: key.clone(), node, uid: None }
}

impl Agent {
    /// Returns whether the object may hold a secret value, or `None` if spokesync has not delivered it.
    pub fn delivered(&self, key: &ObjectKey) -> Option<bool> {
        let is_ours = self.objects.get(key).is_some_and(|tracked| match &tracked.live {
            Some(live) => live.origin != Origin::Foreign,
            None => tracked.is_wanted(),
        });
        if is_ours {
            let units = self.objects.get(key).into_iter().flat_map(|tracked| tracked.offers.keys());
            let contents = units.filter_map(|id| self.runs.all.get(id)?.content_terms());
            let was_confidential = is_listed(key, contents.flat_map(|content| &content.once_confidential));
            return Some(was_confidential || self.is_confidential(key));
        }
        // The terms that said whether it holds a secret have gone with its unit.
        self.remains.is_left_in_place(key).then_some(true)
    }

    /// The Secrets that units want in this namespace, and the secret values of the units that have objects there.
    pub fn secrets_in(&self, namespace: &str) -> KnownSecrets {
        let first = GroupKind::new("", "Secret").object(namespace, "");
        let secrets = self.objects.range(&first..);
        let secrets =
            secrets.take_while(|(key, _)| key.kind == first.kind && key.namespace == first.namespace);
        let offers = secrets.flat_map(|(_, tracked)| tracked.offers.values());
        let secrets = offers.map(|offer| offer.clause.manifest.clone()).collect();
        let is_there = |(id, _): &(&UnitId, &Run)| {
            let content = self.receiver.units().get(*id).and_then(|unit| unit.content.as_ref());
            content
                .is_some_and(|content| content.clauses().any(|clause| *clause.key().namespace == *namespace))
        };
        let has_values =
            |(_, run): &(_, &Run)| run.content_terms().is_some_and(|it| !it.secret_values.is_empty());
        let runs = self.runs.all.iter().filter(has_values).filter(is_there);
        let values = runs.filter_map(|(_, run)| run.content_terms()).flat_map(|it| it.secret_values.clone());
        KnownSecrets { secrets, values: values.collect() }
    }

    /// The objects whose removal awaits the hub's permit.
    pub fn awaiting_removal(&self) -> Vec<Node> {
        let node = |(key, unit): (&ObjectKey, Option<&UnitId>)| Node {
            object: Some(key.to_wire()),
            component: unit.map(UnitId::to_string).unwrap_or_default(),
            standing: Standing::WaitingToGo.into(),
            ..Node::default()
        };
        self.removals.awaiting().map(node).collect()
    }

    pub fn is_suspended(&self) -> bool {
        matches!(self.suspension.stops(None), Some(Some(_)))
    }

    /// The objects that the owner wants, has yet to remove, or has left in place. `owner` is as for `UnitId::is_of`.
    pub fn inventory(&self, owner: &str) -> Vec<Entry> {
        let mut entries = Vec::new();
        let units =
            self.receiver.units().iter().filter(|(id, _)| id.is_of(owner) && id.rehearsed().is_none());
        for (id, unit) in units {
            let clauses = unit.content.iter().flat_map(|content| content.clauses());
            entries.extend(clauses.map(|clause| self.wanted_entry(id, clause)));
        }
        for (key, id) in self.remains.leaving().filter(|(_, id)| id.is_of(owner)) {
            let Some(live) = self.live(key) else { continue };
            let (health, _) = health_of(live);
            let waits_for = match self.remains.blockage(key) {
                Some(problem) => problem.message.clone(),
                None if live.deleting || self.removals.is_permitted(key) => "it is being removed".into(),
                None => "it waits for its turn, or for the hub's permit".into(),
            };
            let uid = Some(live.uid.clone());
            entries.push(Entry { uid, ..entry(id, key, Standing::WaitingToGo, (health, waits_for)) });
        }
        for (key, left) in self.remains.left().filter(|(key, _)| !self.is_wanted(key)) {
            if let Some(id) = left.unit.as_ref().filter(|id| id.is_of(owner)) {
                entries.push(entry(
                    id,
                    key,
                    Standing::LeftInPlace,
                    (Health::Unknown, left.why.explanation().into()),
                ));
            }
        }
        entries
            .sort_by(|one, other| (&one.node.component, &one.key).cmp(&(&other.node.component, &other.key)));
        entries
    }

    fn wanted_entry(&self, id: &UnitId, clause: &Clause) -> Entry {
        let key = clause.key();
        // A tenant whose offer does not count learns nothing of the object.
        let tracked = self.objects.get(key).filter(|tracked| tracked.offers.contains_key(id));
        let live = tracked.and_then(|tracked| tracked.live.as_ref());
        let standing = match live.map(|live| live.origin) {
            // Helm's record of a release is handled as a hook, but is none of the chart's.
            _ if clause.is_hook() && !key.name.starts_with("sh.helm.release.") => Standing::Hook,
            Some(Origin::Foreign) => Standing::Foreign,
            Some(Origin::Adopted) => Standing::Adopted,
            Some(Origin::Created) | None => Standing::Delivered,
        };
        let mut drift = tracked.and_then(|tracked| tracked.drift.clone());
        let own_health = || live.map_or((Health::Missing, String::new()), health_of);
        let health = match self.reports.state_of(id, key) {
            ObjectState::Failed(problem) if problem.reason == Reason::Drifted => {
                drift = Some(problem.message);
                own_health()
            }
            ObjectState::Failed(problem) => (Health::Failed, problem.message),
            ObjectState::Ailing(problem) => (Health::Unhealthy, problem.message),
            ObjectState::Pending => (Health::Pending, "it has yet to be applied".into()),
            ObjectState::Unknown => (Health::Unknown, "its kind is being listed".into()),
            ObjectState::Applied => own_health(),
        };
        let mut entry = entry(id, key, standing, health);
        entry.node.drift = drift.unwrap_or_default();
        entry.uid = live.filter(|live| live.origin != Origin::Foreign).map(|live| live.uid.clone());
        entry
    }
}
