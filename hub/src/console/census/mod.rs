//! The console's copy of how the fleet stands. Screens read only this copy for their counts and lists, so the number of
//! open pages costs the core nothing. It is brought up to date while someone looks, and dropped when nobody does.

mod grouping;

use std::{
    collections::{BTreeMap, HashMap},
    convert::Infallible,
    sync::{Arc, Mutex, PoisonError},
    time::{Duration, Instant},
};

use schemars::JsonSchema;
use serde::Serialize;
use spokesync_api::names::ClusterName;
use spokesync_hub_core::{
    model::OwnerId,
    standing::OwnerState,
    view::{ClusterEntry, OwnerEntry, State, SupplierEntry, View},
};
use tokio::{
    sync::watch,
    time::{sleep, timeout},
};

pub use self::grouping::{ClusterGroup, Grouping};
use super::refusal::Refusal;
use crate::shell::EngineHandle;

const INTERVAL: Duration = Duration::from_secs(1);
/// After each piece of work, the keeper rests this many times as long. So it takes a twentieth of a core at most.
const REST_FACTOR: u32 = 19;
/// One question to the core ends once it has covered this many pairs of an owner and a cluster.
const CELLS_AT_A_TIME: usize = 500;
const KEPT_FOR: Duration = Duration::from_mins(2);
const KEPT_GROUPINGS: usize = 16;
/// How long a request waits for the first census.
const PATIENCE: Duration = Duration::from_secs(20);

/// How many clusters are in each state.
#[derive(Clone, Copy, Default, PartialEq, Serialize, JsonSchema)]
#[serde(rename_all = "PascalCase")]
pub struct Tally {
    failed: usize,
    unhealthy: usize,
    away: usize,
    pending: usize,
    suspended: usize,
    ready: usize,
}

impl Tally {
    pub fn add(&mut self, state: State) {
        self.add_many(state, 1);
    }

    fn add_many(&mut self, state: State, count: usize) {
        *match state {
            State::Failed => &mut self.failed,
            State::Unhealthy => &mut self.unhealthy,
            State::Away => &mut self.away,
            State::Pending => &mut self.pending,
            State::Suspended => &mut self.suspended,
            State::Ready => &mut self.ready,
        } += count;
    }

    pub fn of(self, state: State) -> usize {
        [self.failed, self.unhealthy, self.away, self.pending, self.suspended, self.ready][state as usize]
    }

    pub fn total(self) -> usize {
        State::ALL.map(|state| self.of(state)).iter().sum()
    }

    pub fn worst(self) -> Option<State> {
        State::ALL.into_iter().find(|state| self.of(*state) > 0)
    }
}

impl FromIterator<State> for Tally {
    fn from_iter<I: IntoIterator<Item = State>>(states: I) -> Self {
        let mut tally = Self::default();
        states.into_iter().for_each(|state| tally.add(state));
        tally
    }
}

impl std::iter::Sum for Tally {
    fn sum<I: Iterator<Item = Self>>(tallies: I) -> Self {
        let mut sum = Self::default();
        for tally in tallies {
            State::ALL.into_iter().for_each(|state| sum.add_many(state, tally.of(state)));
        }
        sum
    }
}

pub struct Census {
    pub fleet: Arc<Fleet>,
    pub owners: BTreeMap<OwnerId, OwnerEntry>,
    pub suppliers: Vec<SupplierEntry>,
    /// When the work on it began. Nothing in it is older.
    pub taken_at: Instant,
}

#[derive(Default)]
pub struct Fleet {
    serial: Option<u64>,
    /// In the order of their names. A cluster's position here is its slot.
    pub clusters: Vec<Arc<ClusterEntry>>,
    /// The serial of each cluster's entry, by its slot.
    serials: Vec<u64>,
    placements: HashMap<OwnerId, Placement>,
    /// How many clusters have each label.
    pub label_keys: BTreeMap<String, usize>,
    /// The slots of the clusters that are not ready.
    pub unready: Vec<usize>,
    /// The groupings that pages have asked for, by their label.
    groupings: Mutex<HashMap<String, Arc<Grouping>>>,
}

/// The clusters of one owner.
#[derive(Default)]
pub struct Placement {
    /// Each cluster's slot, and how the owner stands there.
    pub cells: Vec<(usize, State)>,
    pub tally: Tally,
}

impl Fleet {
    fn new(serial: u64, mut entries: Vec<(Arc<ClusterEntry>, u64)>) -> Self {
        entries.sort_by(|(one, _), (other, _)| one.name.cmp(&other.name));
        let (clusters, serials): (Vec<_>, _) = entries.into_iter().unzip();
        let mut placements = HashMap::<_, Placement>::new();
        let mut label_keys = BTreeMap::<_, usize>::new();
        for (slot, cluster) in clusters.iter().enumerate() {
            for cell in &cluster.cells {
                let placement = placements.entry(cell.owner.clone()).or_default();
                placement.cells.push((slot, cell.state));
                placement.tally.add(cell.state);
            }
            for key in cluster.labels.keys() {
                *label_keys.entry(key).or_default() += 1;
            }
        }
        let label_keys = label_keys.into_iter().map(|(key, count)| (key.clone(), count)).collect();
        let unready = (0..clusters.len()).filter(|slot| clusters[*slot].state() != State::Ready).collect();
        Self {
            serial: Some(serial),
            clusters,
            serials,
            placements,
            label_keys,
            unready,
            groupings: Mutex::default(),
        }
    }

    /// All clusters by a label. Open pages share it, until a cluster changes.
    pub fn grouping(&self, key: &str) -> Arc<Grouping> {
        let mut groupings = self.groupings.lock().unwrap_or_else(PoisonError::into_inner);
        if groupings.len() > KEPT_GROUPINGS {
            groupings.clear();
        }
        let states = self.clusters.iter().map(|cluster| cluster.state()).enumerate();
        groupings.entry(key.into()).or_insert_with(|| Grouping::new(self, key, states).into()).clone()
    }

    pub fn slot_of(&self, name: &str) -> Option<usize> {
        self.clusters.binary_search_by(|cluster| cluster.name.as_str().cmp(name)).ok()
    }

    pub fn placement(&self, owner: &OwnerId) -> Option<&Placement> {
        self.placements.get(owner)
    }

    pub fn tally(&self, owner: &OwnerId) -> Tally {
        self.placement(owner).map(|placement| placement.tally).unwrap_or_default()
    }

    /// An owner is as bad as its worst cluster, except that some clusters may be away or suspended.
    pub fn state_of(&self, owner: &OwnerEntry) -> State {
        let tally = self.tally(&owner.id);
        match (owner.state, tally.worst()) {
            (OwnerState::Failed | OwnerState::RolledBack, _) => State::Failed,
            (OwnerState::Suspended, _) => State::Suspended,
            (_, Some(worst @ (State::Failed | State::Unhealthy))) => worst,
            _ if tally.of(State::Pending) > 0 || owner.selects_no_object => State::Pending,
            (_, Some(absent @ (State::Away | State::Suspended))) if tally.of(State::Ready) == 0 => absent,
            (OwnerState::Delivered, _) => State::Ready,
            _ => State::Pending,
        }
    }
}

pub struct CensusKeeper {
    engine: EngineHandle,
    last_wanted: watch::Sender<Option<Instant>>,
    current: watch::Sender<Option<Arc<Census>>>,
}

impl CensusKeeper {
    pub fn new(engine: EngineHandle) -> Self {
        Self { engine, last_wanted: watch::Sender::default(), current: watch::Sender::default() }
    }

    pub async fn get(&self) -> Result<Arc<Census>, Refusal> {
        self.last_wanted.send_replace(Some(Instant::now()));
        let mut current = self.current.subscribe();
        let census = timeout(PATIENCE, current.wait_for(Option::is_some)).await;
        let census = census.ok().and_then(|census| census.ok()?.clone());
        census.ok_or_else(|| Refusal::unavailable("the hub is still loading the fleet"))
    }

    pub async fn keep(&self) -> Infallible {
        let is_wanted = |last: &Option<Instant>| last.is_some_and(|at| at.elapsed() < KEPT_FOR);
        let mut last_wanted = self.last_wanted.subscribe();
        loop {
            if !is_wanted(&last_wanted.borrow()) {
                self.current.send_replace(None);
                drop(last_wanted.wait_for(is_wanted).await);
            }
            let earlier = self.current.borrow().as_ref().map(|census| census.fleet.clone());
            let mut taking =
                Taking { engine: &self.engine, is_awaited: earlier.is_none(), owed_rest: Duration::ZERO };
            if let Some(census) = taking.take(earlier.unwrap_or_default()).await {
                self.current.send_replace(Some(census.into()));
            }
            sleep(INTERVAL.max(taking.owed_rest)).await;
        }
    }
}

/// The work on one census.
struct Taking<'a> {
    engine: &'a EngineHandle,
    /// Whether someone waits who has no census at all. The keeper then rests only afterwards.
    is_awaited: bool,
    owed_rest: Duration,
}

impl Taking<'_> {
    async fn ask<T: Send + 'static>(
        &mut self,
        question: impl FnOnce(View<'_>) -> T + Send + 'static,
    ) -> Option<T> {
        if !self.is_awaited {
            sleep(std::mem::take(&mut self.owed_rest)).await;
        }
        let timed = |view: View<'_>| (Instant::now(), question(view), Instant::now());
        let (began, answer, ended) = self.engine.ask(timed).await?;
        self.owed_rest = (ended - began) * REST_FACTOR;
        Some(answer)
    }

    /// Returns `None` while the hub is starting or stopping.
    async fn take(&mut self, earlier: Arc<Fleet>) -> Option<Census> {
        let taken_at = Instant::now();
        let known = earlier.serial;
        let (serial, clusters) = self
            .ask(move |view| {
                let serial = view.census_serial()?;
                Some((serial, (Some(serial) != known).then(|| view.cluster_serials())))
            })
            .await??;
        let entries = match clusters {
            Some(clusters) => Some(self.entries(&earlier, clusters).await?),
            None => None,
        };
        let (owners, suppliers) = self
            .ask(|view| {
                (
                    Vec::from_iter(view.owners().filter_map(|id| view.owner_entry(&id))),
                    view.supplier_entries(),
                )
            })
            .await?;
        let began = Instant::now();
        let fleet = entries.map_or(earlier, |entries| Fleet::new(serial, entries).into());
        let owners = owners.into_iter().map(|owner| (owner.id.clone(), owner)).collect();
        self.owed_rest += began.elapsed() * REST_FACTOR;
        Some(Census { fleet, owners, suppliers, taken_at })
    }

    /// The entries of these clusters. The core is asked only for those whose serial is new.
    async fn entries(
        &mut self,
        earlier: &Fleet,
        clusters: Vec<(ClusterName, u64)>,
    ) -> Option<Vec<(Arc<ClusterEntry>, u64)>> {
        let mut entries = Vec::with_capacity(clusters.len());
        let mut stale = Vec::new();
        for (name, serial) in clusters {
            match earlier.slot_of(name.as_str()).filter(|slot| earlier.serials[*slot] == serial) {
                Some(slot) => entries.push((earlier.clusters[slot].clone(), serial)),
                None => stale.push((name, serial)),
            }
        }
        while !stale.is_empty() {
            let some = move |view: View<'_>| {
                let mut cells = 0;
                while cells < CELLS_AT_A_TIME
                    && let Some((name, serial)) = stale.pop()
                {
                    let Some(entry) = view.cluster_entry(&name) else { continue };
                    cells += 1 + entry.cells.len();
                    entries.push((entry.into(), serial));
                }
                (entries, stale)
            };
            (entries, stale) = self.ask(some).await?;
        }
        Some(entries)
    }
}
