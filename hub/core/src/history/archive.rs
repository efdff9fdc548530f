//! The Secrets that hold the recordings of revisions. One is created only after a stored status names its revision,
//! and is deleted when none does.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::{Duration, Instant},
};

use k8s_openapi::api::core::v1::Secret;
use serde::de::IgnoredAny;
use spokesync_api::names::{annotation, label};
use spokesync_runtime::{
    Name, RawObject, ResourceType, WorkQueue,
    watch::{Query, WatchEvent},
};

use super::replays::Replays;
use crate::{
    effects::{Action, Effects},
    facades::Facades,
    model::{
        OptionalWatch, OwnerId, Record, Recording, RevisionId, Step, Store, Write, WriteKey, metadata_of,
    },
    queue::Urgency,
};

const SAVES_AT_A_TIME: usize = 2;
const RETRY: Duration = Duration::from_secs(30);

struct Archived {
    owner: Option<OwnerId>,
    uid: String,
    resource_version: String,
}

pub struct Archive {
    namespace: String,
    is_watching: bool,
    secrets: Store<String, Archived>,
    /// The recordings that have yet to be saved. `None` stands for one that needs no further try.
    unsaved: BTreeMap<OwnerId, BTreeMap<i64, (RevisionId, Option<Recording>)>>,
    /// The owners that may have a recording to save.
    saves: WorkQueue<OwnerId>,
    retries: WorkQueue<OwnerId>,
}

impl Archive {
    pub fn new(namespace: &str) -> Self {
        Self {
            namespace: namespace.into(),
            is_watching: false,
            secrets: Store::default(),
            unsaved: BTreeMap::new(),
            saves: WorkQueue::new(SAVES_AT_A_TIME),
            retries: WorkQueue::default(),
        }
    }

    pub fn observe(&mut self, event: WatchEvent, fx: &mut Effects) {
        let read = |object: RawObject| {
            let Record::<Option<IgnoredAny>, IgnoredAny> { annotations, uid, resource_version, .. } =
                Record::new(object);
            let owner = annotations.get(annotation::OWNER).and_then(|owner| OwnerId::parse(owner));
            Archived { owner, uid, resource_version }
        };
        let was_listed = self.secrets.is_listed();
        for name in self.secrets.observe(event, |name| name.name.clone(), read) {
            if let Some(owner) = self.secrets.get(&name).and_then(|secret| secret.owner.as_ref()) {
                self.saves.add(owner);
                fx.request_write(WriteKey::Revision(name), Urgency::Progress);
            }
        }
        if !was_listed && self.secrets.is_listed() {
            for owner in self.unsaved.keys() {
                self.saves.add(owner);
            }
        }
    }

    /// Captures the inputs of an owner's newest revision, unless they are stored or captured already.
    pub fn offer(&mut self, id: RevisionId, record: &dyn Fn() -> Option<Recording>) {
        let captured = self.unsaved.get(&id.owner).and_then(|unsaved| unsaved.get(&id.number));
        if self.secrets.get(&id.secret()).is_some() || captured.is_some_and(|(known, _)| *known == id) {
            return;
        }
        self.saves.add(&id.owner);
        self.unsaved.entry(id.owner.clone()).or_default().insert(id.number, (id, record()));
    }

    pub fn finish_save(&mut self, id: &RevisionId, may_succeed_later: bool, now: Instant) {
        self.saves.finish(&id.owner);
        if may_succeed_later {
            return self.retries.add_at(&id.owner, now + RETRY);
        }
        let entry = self.unsaved.get_mut(&id.owner).and_then(|unsaved| unsaved.get_mut(&id.number));
        if let Some((_, recording)) = entry.filter(|(known, _)| known == id) {
            *recording = None;
        }
        self.saves.add(&id.owner);
    }

    pub fn next_timer(&self) -> Option<Instant> {
        self.retries.next_timer()
    }

    /// `changed` has the owners whose stored history has other revisions than before.
    pub fn sync(
        &mut self,
        replays: &Replays,
        changed: &BTreeSet<OwnerId>,
        have_kinds_changed: bool,
        fx: &mut Effects,
    ) {
        if !std::mem::replace(&mut self.is_watching, true) {
            let query = Query {
                namespace: self.namespace.clone(),
                labels: label::REVISION_OF.into(),
                ..metadata_of(ResourceType::of::<Secret>())
            };
            fx.act(Action::Follow(OptionalWatch::Revisions, Some(query)));
        }
        for owner in changed {
            let prefix = RevisionId::prefix_of(owner);
            for name in self.secrets.keys_from(&prefix).take_while(|name| name.starts_with(&prefix)) {
                fx.request_write(WriteKey::Revision(name.clone()), Urgency::Progress);
            }
            self.saves.add(owner);
        }
        if have_kinds_changed {
            let is_ownerless = |secret: &Archived| secret.owner.iter().any(|it| replays.plan(it).is_none());
            for (name, _) in self.secrets.iter().filter(|(_, secret)| is_ownerless(secret)) {
                fx.request_write(WriteKey::Revision(name.clone()), Urgency::Progress);
            }
        }
        while let Some(owner) = self.retries.pop_due(fx.now()) {
            self.saves.add(&owner);
        }
        let mut next_save = |owner: &OwnerId| {
            let unsaved = self.unsaved.get_mut(owner)?;
            let plan = replays.plan(owner);
            let is_named =
                |id: &RevisionId| plan.and_then(|plan| plan.kept.get(&id.number)) == Some(&id.digest);
            // A capture that is newer than the stored history belongs to a write that is still under way.
            let is_coming =
                |number: i64| plan.is_some_and(|plan| plan.kept.keys().all(|kept| *kept < number));
            unsaved.retain(|number, (id, _)| {
                self.secrets.get(&id.secret()).is_none() && (is_named(id) || is_coming(*number))
            });
            let mut due = unsaved.values().filter(|(id, _)| is_named(id) && self.secrets.is_listed());
            let save =
                due.find_map(|(id, recording)| Some(Action::SaveRevision(id.clone(), recording.clone()?)));
            if unsaved.is_empty() {
                self.unsaved.remove(owner);
            }
            save
        };
        while let Some(save) = self.saves.start(&mut next_save) {
            fx.act(save);
        }
    }

    /// The deletion of a Secret whose revision is in no history.
    pub fn write(&self, name: &str, replays: &Replays, facades: &Facades) -> Option<Write> {
        let Archived { owner, uid, resource_version } = self.secrets.get(name)?;
        let owner = owner.as_ref()?;
        let first_part = name.split('.').next()?;
        let is_needed = match replays.plan(owner) {
            Some(plan) => {
                let mut revisions = plan.kept.keys().filter_map(|number| plan.id(owner, *number));
                revisions.any(|id| id.secret() == first_part)
            }
            None => owner.as_delivery().is_some_and(|id| facades.may_have_unseen(id)),
        };
        (!is_needed).then(|| Write {
            resource: ResourceType::of::<Secret>(),
            name: Name::new(&self.namespace, name),
            uid: uid.clone(),
            resource_version: resource_version.clone(),
            steps: vec![Step::Delete],
        })
    }
}
