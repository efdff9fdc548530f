//! The earlier revisions that some cluster is to get: reading their recordings, and fetching their Sources again. These
//! fetches are apart from the Sources' own, so no other user of a Source is moved.

use std::{
    collections::{BTreeMap, BTreeSet},
    mem,
    sync::{Arc, OnceLock},
    time::{Duration, Instant},
};

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use spokesync_api::{ArtifactStatus, Reason, SourceSpec, UnitState};
use spokesync_proto::Digest;
use spokesync_render::fetch::{ChartName, Snapshot};
use spokesync_runtime::WorkQueue;

use super::plan::{Course, Plan, Plans};
use crate::{
    effects::{Action, Effects, FetchDone, FetchPurpose, LoadError},
    model::{ConfigCache, Key, OwnerId, RecordedSource, Recording, RevisionId, Settings, Status, key},
    rollout::fingerprint,
    sources::{FetchDemand, Fetches, KnownSource, SourceChanges, Sources},
};

const RETRY: Duration = Duration::from_secs(10);

/// An earlier revision, with all that it is made from.
pub struct Replay {
    pub id: RevisionId,
    pub recording: Recording,
    /// The recorded ConfigMaps and Secrets.
    pub configs: ConfigCache,
    /// The content of each recorded Source, by its name.
    pub snapshots: BTreeMap<String, Snapshot>,
}

enum Loaded {
    NotYet,
    Failed(String),
    /// The recording has been read. The status says why some of its Sources are not there, if they are not.
    Read(Box<Replay>, Option<Status>),
}

struct Planned {
    plan: Plan,
    /// A preview does not know the salt of the stored digests. It takes the first inputs that it sees for the newest
    /// revision's.
    supposed_inputs: OnceLock<Digest>,
}

pub struct Replays {
    settings: Arc<Settings>,
    plans: BTreeMap<OwnerId, Planned>,
    /// The revisions that a preview has been told to show.
    forced: BTreeMap<OwnerId, i64>,
    loaded: BTreeMap<OwnerId, BTreeMap<i64, (RevisionId, Loaded)>>,
    loads: WorkQueue<RevisionId>,
    fetches: Fetches,
    are_fetches_outdated: bool,
    changes: ReplayChanges,
}

#[derive(Default)]
pub struct ReplayChanges {
    /// The owners whose course has changed, or one of whose replays has.
    pub courses: BTreeSet<OwnerId>,
    /// The owners whose stored history has other revisions than before.
    pub histories: BTreeSet<OwnerId>,
    /// The owners whose record has changed in any way.
    pub observed: BTreeSet<OwnerId>,
    pub gone: BTreeSet<OwnerId>,
}

/// The status of a revision that cannot be delivered again.
pub fn unavailable(number: i64, cause: &str) -> Status {
    Status::failed(Reason::RevisionUnavailable, format!("revision {number} can no longer be had: {cause}"))
}

impl Replays {
    pub fn new(settings: Arc<Settings>) -> Self {
        Self {
            fetches: Fetches::new(settings.limits, FetchPurpose::Replay),
            settings,
            plans: BTreeMap::new(),
            forced: BTreeMap::new(),
            loaded: BTreeMap::new(),
            loads: WorkQueue::default(),
            are_fetches_outdated: false,
            changes: ReplayChanges::default(),
        }
    }

    pub(super) fn plan(&self, owner: &OwnerId) -> Option<&Plan> {
        self.plans.get(owner).map(|planned| &planned.plan)
    }

    /// The course of an owner whose inputs have this digest. While they are not known, an undo holds.
    pub fn course(&self, owner: &OwnerId, inputs: Option<Digest>) -> Course {
        let mut course = Course::default();
        if let Some(number) = self.forced.get(owner) {
            course.undo = Some(*number);
        } else if let Some(Planned { plan, supposed_inputs }) = self.plans.get(owner) {
            let is_refused = |inputs: Digest| {
                if self.settings.assumes_writes {
                    return *supposed_inputs.get_or_init(|| inputs) == inputs;
                }
                plan.kept.values().next_back() == Some(&fingerprint(inputs, &self.settings.hub_id))
            };
            course = plan.course.clone();
            course.undo.take_if(|_| !inputs.is_none_or(is_refused));
        }
        course
    }

    /// The earlier revisions that the owner's plan names, each with its replay or with why there is none.
    pub fn of(&self, owner: &OwnerId) -> impl Iterator<Item = (i64, Result<&Replay, Status>)> + use<'_> {
        self.loaded.get(owner).into_iter().flatten().map(|(number, (_, loaded))| {
            let replay = match loaded {
                Loaded::NotYet => {
                    Err(Status::pending(Reason::Loading, format!("revision {number} is being read")))
                }
                Loaded::Failed(cause) => Err(unavailable(*number, cause)),
                Loaded::Read(_, Some(obstacle)) => Err(obstacle.clone()),
                Loaded::Read(replay, None) => Ok(&**replay),
            };
            (*number, replay)
        })
    }

    /// Has a preview show the owner at this revision.
    pub fn force(&mut self, owner: OwnerId, number: i64) {
        self.forced.insert(owner.clone(), number);
        self.changes.courses.insert(owner);
    }

    pub fn next_timer(&self) -> Option<Instant> {
        self.loads.next_timer().into_iter().chain(self.fetches.next_timer()).min()
    }

    pub fn finish_load(&mut self, id: RevisionId, result: Result<Recording, LoadError>, now: Instant) {
        let entry = self.loaded.get_mut(&id.owner).and_then(|loaded| loaded.get_mut(&id.number));
        let Some((_, loaded)) = entry.filter(|(wanted, _)| *wanted == id) else { return };
        self.changes.courses.insert(id.owner.clone());
        self.are_fetches_outdated = true;
        *loaded = match result {
            Ok(recording) => {
                let configs = match &recording {
                    Recording::Delivery(delivery) => ConfigCache::of_recorded(&delivery.configs),
                    Recording::Policy(_) => ConfigCache::default(),
                };
                Loaded::Read(Replay { id, recording, configs, snapshots: BTreeMap::new() }.into(), None)
            }
            Err(error) => {
                self.loads.add_at(&id, now + RETRY);
                match error {
                    LoadError::Unanswered => Loaded::NotYet,
                    LoadError::Unusable(cause) => Loaded::Failed(cause),
                }
            }
        };
    }

    pub fn finish_fetch(&mut self, done: FetchDone, now: Instant) {
        self.are_fetches_outdated |= !self.fetches.finish(done, now).is_empty();
    }

    pub fn sync(
        &mut self,
        plans: Plans,
        (sources, source_changes): (&Sources, &SourceChanges),
        fx: &mut Effects,
    ) -> ReplayChanges {
        for (owner, plan) in plans {
            self.set_plan(owner, plan);
        }
        for owner in self.changes.courses.clone() {
            self.want(&owner, fx.now());
        }
        while let Some(id) = self.loads.pop_due(fx.now()) {
            let wanted = self.loaded.get(&id.owner).and_then(|loaded| loaded.get(&id.number));
            if wanted.is_some_and(|(wanted, _)| *wanted == id) {
                fx.act(Action::LoadRevision(id));
            }
        }
        if mem::take(&mut self.are_fetches_outdated) || source_changes.any {
            self.gather_sources(sources, fx);
        }
        self.fetches.start_jobs(fx);
        mem::take(&mut self.changes)
    }

    fn set_plan(&mut self, owner: OwnerId, plan: Option<Plan>) {
        self.changes.observed.insert(owner.clone());
        let earlier = self.plans.get(&owner).map(|planned| &planned.plan);
        if earlier.map(|plan| &plan.kept) != plan.as_ref().map(|plan| &plan.kept) {
            self.changes.histories.insert(owner.clone());
        }
        let has_detours = earlier.into_iter().chain(&plan).any(|plan| plan.wanted().next().is_some());
        if has_detours && earlier != plan.as_ref() {
            self.changes.courses.insert(owner.clone());
        }
        match plan {
            Some(plan) => drop(self.plans.insert(owner, Planned { plan, supposed_inputs: OnceLock::new() })),
            None => {
                self.plans.remove(&owner);
                self.changes.gone.insert(owner);
            }
        }
    }

    /// Drops the owner's replays that its plan no longer names, and starts to load the new ones.
    fn want(&mut self, owner: &OwnerId, now: Instant) {
        let mut earlier = self.loaded.remove(owner).unwrap_or_default();
        self.are_fetches_outdated = true;
        let Some(Planned { plan, .. }) = self.plans.get(owner) else { return };
        for number in BTreeSet::from_iter(plan.wanted().chain(self.forced.get(owner).copied())) {
            let Some(id) = plan.id(owner, number) else { continue };
            let entry = earlier.remove(&number).filter(|(known, _)| *known == id).unwrap_or_else(|| {
                self.loads.add_at(&id, now);
                (id, Loaded::NotYet)
            });
            self.loaded.entry(owner.clone()).or_default().insert(number, entry);
        }
    }

    /// Gets the content of the recorded Sources that the replays still lack.
    fn gather_sources(&mut self, sources: &Sources, fx: &Effects) {
        let mut needed_fetches = BTreeSet::new();
        for (id, loaded) in self.loaded.values_mut().flat_map(BTreeMap::values_mut) {
            let (Loaded::Read(replay, obstacle), OwnerId::Delivery(delivery)) = (loaded, &id.owner) else {
                continue;
            };
            let Recording::Delivery(recording) = &replay.recording else { continue };
            let namespace = delivery.namespace();
            let mut obstacles = Vec::new();
            for (name, recorded) in &recording.sources {
                if replay.snapshots.contains_key(name) {
                    continue;
                }
                let Some(source) = sources.get(&key(namespace, name)) else {
                    obstacles.push(unavailable(id.number, &format!("there is no Source {name}")));
                    continue;
                };
                let fetch_key = key(namespace, &format!("{name}@{}", id.secret()));
                let configs = if source.spec.config_map.is_some() {
                    &replay.configs
                } else {
                    sources.configs(namespace)
                };
                let fetching = Fetching { key: &fetch_key, source, recorded, configs };
                match fetching.snapshot(&mut self.fetches, &self.settings, fx) {
                    Ok(snapshot) => drop(replay.snapshots.insert(name.clone(), snapshot)),
                    Err(trouble) => {
                        let trouble = trouble.about(format_args!("Source {name}"));
                        let has_failed = trouble.state == UnitState::Failed;
                        obstacles.push(if has_failed {
                            unavailable(id.number, &trouble.message)
                        } else {
                            trouble
                        });
                        needed_fetches.insert(fetch_key);
                    }
                }
            }
            let worst = obstacles.into_iter().min_by_key(|obstacle| obstacle.state);
            if mem::replace(obstacle, worst) != *obstacle {
                self.changes.courses.insert(id.owner.clone());
            }
        }
        for key in Vec::from_iter(self.fetches.keys().filter(|key| !needed_fetches.contains(*key)).cloned()) {
            self.fetches.remove(&key);
        }
    }
}

/// One recorded Source that is to be had again.
struct Fetching<'a> {
    key: &'a Key,
    source: KnownSource<'a>,
    recorded: &'a RecordedSource,
    configs: &'a ConfigCache,
}

impl Fetching<'_> {
    fn snapshot(&self, fetches: &mut Fetches, settings: &Settings, fx: &Effects) -> Result<Snapshot, Status> {
        let Self { key, source, recorded, configs } = self;
        let has_the_files = |snapshot: &&Snapshot| {
            snapshot
                .artifact
                .as_ref()
                .is_some_and(|files| format!("sha256:{}", files.digest) == recorded.digest)
        };
        if let Some(current) = source.fetch.snapshot().filter(has_the_files) {
            return Ok(current.clone());
        }
        // Files are fetched as if the Source were suspended on them. Charts are asked for by their exact versions.
        let has_files = !recorded.digest.is_empty();
        let pin = ArtifactStatus {
            revision: recorded.revision.clone(),
            digest: recorded.digest.clone(),
            size: 0,
            last_update_time: Time(fx.wall()),
        };
        let exact = |name: &str, version: &str| ChartName { name: name.into(), range: version.into() };
        let demand = FetchDemand {
            name: &source.record.name,
            uid: &source.record.uid,
            spec: &SourceSpec { suspend: has_files, ..source.spec.clone() },
            stored: has_files.then_some(&pin),
            charts: recorded.charts.iter().map(|chart| exact(&chart.name, &chart.version)).collect(),
            requests: BTreeSet::new(),
            reach: settings.reach(&source.record.name.namespace),
        };
        fetches.update(key, &demand, configs, fx.now());
        let awaited = || Status::pending(Reason::Fetching, "it is being fetched");
        let fetch = fetches.get(key).ok_or_else(awaited)?;
        if fetch.has_lost_its_artifact() {
            return Err(Status::failed(Reason::None, format!("it no longer has {}", recorded.revision)));
        }
        let mut snapshot = fetch.result()?.clone();
        let fetched = mem::take(&mut snapshot.charts);
        for chart in &recorded.charts {
            let found = fetched.get(&exact(&chart.name, &chart.version)).ok_or_else(awaited)?;
            let found = found.clone().map_err(|error| Status::failed(error.reason, error.message))?;
            snapshot.charts.insert(exact(&chart.name, &chart.range), Ok(found));
        }
        Ok(snapshot)
    }
}
