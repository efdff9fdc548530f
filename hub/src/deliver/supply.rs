//! When each Source is fetched, and what it has given.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Bound,
    time::{Duration, Instant},
};

use serde_json::json;
use spokesync_api::{ArtifactStatus, Reason, SourceSpec, UnitState, ValuesKind};
use spokesync_proto::Digest;
use spokesync_render::{
    Limits,
    fetch::{Access, ChartName, Fetch, IDENTITY, Reach, Snapshot},
};
use spokesync_runtime::{Backoff, Name, abbreviate};

use super::{ConfigStore, Key, namespace_of, url_of};
use crate::status::outlook::Outlook;

const FETCHES_AT_A_TIME: usize = 8;
/// Of each.
const FETCHES_OF_A_TENANT: usize = 2;

/// All that is asked of a Source.
pub struct Wishes<'a> {
    pub name: &'a Name,
    pub uid: &'a str,
    pub spec: &'a SourceSpec,
    pub stored: Option<&'a ArtifactStatus>,
    pub charts: BTreeSet<ChartName>,
    /// The values of `reconcile-at` on it and on its Deliveries.
    pub requests: BTreeSet<String>,
    pub reach: Reach,
}

pub struct FetchJob {
    pub key: Key,
    /// Stands for what is asked, as the Source may be made anew meanwhile.
    pub order: Digest,
    pub fetch: Fetch,
    /// The Secret that has its SSH key, which may have to be made, with the Source's name and UID.
    pub deploy_key: Option<(Name, String, String)>,
    pub wants_public_key: bool,
}

pub struct FetchDone {
    pub key: Key,
    pub order: Digest,
    pub result: Result<Snapshot, String>,
    pub public_key: Option<String>,
}

struct Order {
    fetch: Fetch,
    id: OrderId,
}

#[derive(Clone, Copy, PartialEq)]
struct OrderId {
    /// Stands for the spec, and for the objects that it names. A result for any other is of no use.
    substance: Digest,
    /// Also for the charts and the requests.
    whole: Digest,
}

/// Another Source of the same repository has seen a commit that this one may lack.
struct Lag {
    commit: String,
    /// A fetch has begun since.
    is_catching_up: bool,
}

pub struct Supply {
    /// What to fetch, or why that is not known.
    order: Result<Order, Outlook>,
    /// Stands for the place that it fetches from, within its namespace. `None` for a chart repository.
    repository: Option<String>,
    lag: Option<Lag>,
    /// Some hub process has fetched it.
    has_worked: bool,
    /// Requests come faster than fetches end, so its Deliveries take each result although a newer one is due.
    is_outpaced: bool,
    deploy_key: Option<(Name, String, String)>,
    /// Of a suspended Source: the digest that it is frozen on.
    frozen_on: Option<String>,
    /// The order that is being fetched, and the last that has been.
    running: Option<OrderId>,
    answered: Option<OrderId>,
    due: Option<Instant>,
    backoff: Backoff,
    pub snapshot: Option<Snapshot>,
    /// Stands for the spec of the order, that of the running fetch, and that of the snapshot.
    specs: [Digest; 3],
    error: Option<String>,
    pub public_key: Option<String>,
}

#[derive(Default)]
pub struct Supplies {
    all: BTreeMap<Key, Supply>,
    /// By namespace, so that no tenant's slow servers hold up another's.
    lanes: BTreeMap<String, Lane>,
}

#[derive(Default)]
struct Lane {
    timers: BTreeSet<(Instant, Key)>,
    running: usize,
    width: usize,
}

impl Lane {
    fn next_timer(&self) -> Option<Instant> {
        self.timers.first().map(|(at, _)| *at).filter(|_| self.running < self.width)
    }
}

impl Supply {
    pub fn access(&self) -> Option<&Access> {
        self.order.as_ref().ok().map(|order| &order.fetch.access)
    }

    pub fn repository(&self) -> Option<&str> {
        self.repository.as_deref()
    }

    /// The commit that it may lack.
    pub fn behind(&self) -> Option<&str> {
        self.lag.as_ref().filter(|_| !self.is_frozen()).map(|lag| lag.commit.as_str())
    }

    /// Whether one commit can change both.
    fn moves_with(&self, other: &Self) -> bool {
        let (Ok(own), Ok(theirs)) = (&self.order, &other.order) else { return false };
        let [own_ref, their_ref] =
            [own, theirs].map(|order| order.fetch.spec.git.as_ref().map(|git| &git.r#ref));
        // One may name the branch that the other gets by default.
        let [own_branch, their_branch] =
            [self, other].map(|supply| Some(supply.snapshot.as_ref()?.revision.split_once('@')?.0));
        self.repository.is_some()
            && self.repository == other.repository
            && own.fetch.spec.config_map.is_none()
            && (own_ref == their_ref || own_branch.is_some() && own_branch == their_branch)
    }

    /// Its Deliveries must not use its snapshot until some fetch has ended.
    pub fn is_awaited(&self) -> bool {
        !self.is_outpaced && self.trouble().is_some_and(|trouble| trouble.state != UnitState::Failed)
    }

    /// The commit or digest, whichever ref has led to it.
    fn commit(&self) -> Option<&str> {
        self.snapshot.as_ref()?.revision.rsplit(':').next()
    }

    fn is_frozen(&self) -> bool {
        self.order.as_ref().is_ok_and(|order| order.fetch.spec.suspend) && self.snapshot.is_some()
    }

    /// `None` if its snapshot is all that is asked for. While it is pending, that may be of another spec.
    pub fn trouble(&self) -> Option<Outlook> {
        match (&self.order, &self.error) {
            _ if self.is_frozen() => None,
            (Err(outlook), _) => Some(outlook.clone()),
            (Ok(order), _) if self.answered != Some(order.id) => {
                Some(Outlook::pending(Reason::Fetching, "it is being fetched"))
            }
            (_, error) => error.as_ref().map(|error| Outlook::failed(Reason::FetchFailed, error)),
        }
    }

    /// Changes whenever a render might.
    pub fn content(&self) -> Option<Digest> {
        let snapshot = self.snapshot.as_ref()?;
        let charts = snapshot.charts.iter().map(|(name, chart)| {
            json!([name.name, name.range, chart.as_ref().map(|chart| chart.files.digest)])
        });
        Some(Digest::of(
            json!([
                snapshot.artifact.as_ref().map(|artifact| artifact.digest_with_gaps()),
                Vec::from_iter(charts)
            ])
            .to_string(),
        ))
    }
}

/// The same for the usual spellings of one git repository: over SSH or HTTPS, with or without `.git`.
fn repository(spec: &SourceSpec) -> Option<String> {
    let url = url_of(spec).to_lowercase();
    let (_, place) = url.split_once("://").unwrap_or(("", &url));
    let (host, path) = place.split_once('/').unwrap_or((place, ""));
    let host = host.split(':').next().unwrap_or(host);
    let place = format!("{host}/{}", path.trim_end_matches('/').trim_end_matches(".git"));
    spec.helm.is_none().then(|| format!("{:.16}", Digest::of(place).to_string()))
}

fn order(wishes: &Wishes<'_>, configs: &ConfigStore, limits: Limits) -> Result<Order, Outlook> {
    let spec = wishes.spec;
    let references = [
        (ValuesKind::Secret, &spec.secret_ref),
        (ValuesKind::Secret, &spec.cert_secret_ref),
        (ValuesKind::ConfigMap, &spec.config_map),
    ];
    let [secret, certificates, files] = references.map(|(kind, reference)| {
        reference.as_ref().map_or(Ok(Default::default()), |reference| configs.require(kind, &reference.name))
    });
    let versions = references
        .map(|(kind, reference)| reference.as_ref().map(|reference| configs.version(kind, &reference.name)));
    if spec.suspend && wishes.stored.is_none() && spec.helm.is_none() {
        return Err(Outlook::pending(Reason::Suspended, "it was suspended before its first fetch"));
    }
    let charts = Vec::from_iter(wishes.charts.iter().map(|chart| [&chart.name, &chart.range]));
    let substance = Digest::of(json!([spec, versions]).to_string());
    let id =
        OrderId { substance, whole: Digest::of(json!([substance, charts, wishes.requests]).to_string()) };
    let fetch = Fetch {
        spec: spec.clone(),
        access: Access {
            secret: secret?,
            certificates: certificates?,
            insecure: spec.insecure,
            reach: wishes.reach.clone(),
        },
        files: files?,
        charts: wishes.charts.clone(),
        previous: None,
        pin: wishes.stored.filter(|_| spec.suspend).map(|stored| stored.revision.clone()),
        limits,
    };
    Ok(Order { fetch, id })
}

impl Supplies {
    pub fn get(&self, key: &str) -> Option<&Supply> {
        self.all.get(key)
    }

    pub fn remove(&mut self, key: &Key) {
        self.schedule(key, None);
        self.all.remove(key);
        let prefix = format!("{}/", namespace_of(key));
        let next = self.all.range::<str, _>((Bound::Included(prefix.as_str()), Bound::Unbounded)).next();
        if next.is_none_or(|(other, _)| !other.starts_with(&prefix)) {
            self.lanes.retain(|namespace, lane| namespace != namespace_of(key) || lane.running > 0);
        }
    }

    /// Returns whether its Deliveries have to look again.
    pub fn update(
        &mut self,
        key: &Key,
        wishes: &Wishes<'_>,
        configs: &ConfigStore,
        limits: Limits,
        now: Instant,
    ) -> bool {
        let order = order(wishes, configs, limits);
        let supply = self.all.entry(key.clone()).or_insert_with(|| Supply {
            order: Err(Outlook::pending(Reason::Loading, "")),
            repository: None,
            lag: None,
            has_worked: false,
            is_outpaced: false,
            deploy_key: None,
            frozen_on: None,
            running: None,
            answered: None,
            due: None,
            backoff: Backoff::exact(Duration::from_secs(1), Duration::from_secs(60)),
            snapshot: None,
            specs: Default::default(),
            error: None,
            public_key: None,
        });
        let essence =
            |order: &Result<Order, Outlook>| order.as_ref().map(|order| order.id).map_err(Outlook::clone);
        if essence(&order) == essence(&supply.order) {
            return false;
        }
        let substance = |order: &Result<Order, Outlook>| order.as_ref().ok().map(|order| order.id.substance);
        supply.is_outpaced &= substance(&order) == substance(&supply.order);
        supply.has_worked |= wishes.stored.is_some();
        supply.repository = repository(wishes.spec);
        let is_ssh = wishes.spec.git.as_ref().is_some_and(|git| git.is_ssh());
        let needs_key =
            is_ssh && order.as_ref().is_ok_and(|order| !order.fetch.access.secret.contains_key(IDENTITY));
        let secret = Name::new(&wishes.name.namespace, &format!("{}-deploy-key", wishes.name.name));
        supply.deploy_key = needs_key.then(|| (secret, wishes.name.name.clone(), wishes.uid.into()));
        supply.frozen_on = wishes.stored.filter(|_| wishes.spec.suspend).map(|stored| stored.digest.clone());
        supply.specs[0] = Digest::of(json!(SourceSpec { suspend: false, ..wishes.spec.clone() }).to_string());
        (supply.order, supply.public_key) = (order, supply.public_key.take().filter(|_| is_ssh));
        supply.backoff.reset();
        self.lanes.entry(namespace_of(key).into()).or_default().width =
            if wishes.reach == Reach::Anywhere { FETCHES_AT_A_TIME } else { FETCHES_OF_A_TENANT };
        self.schedule(key, Some(now));
        true
    }

    fn schedule(&mut self, key: &Key, at: Option<Instant>) {
        let Some((supply, lane)) = self.all.get_mut(key).zip(self.lanes.get_mut(namespace_of(key))) else {
            return;
        };
        let at = at.filter(|_| supply.running.is_none() && supply.order.is_ok() && !supply.is_frozen());
        if let Some(earlier) = std::mem::replace(&mut supply.due, at) {
            lane.timers.remove(&(earlier, key.clone()));
        }
        lane.timers.extend(at.map(|at| (at, key.clone())));
    }

    pub fn next_timer(&self) -> Option<Instant> {
        self.lanes.values().filter_map(Lane::next_timer).min()
    }

    pub fn next_job(&mut self, now: Instant) -> Option<FetchJob> {
        let lane = self.lanes.values_mut().find(|lane| lane.next_timer().is_some_and(|at| at <= now))?;
        let (_, key) = lane.timers.pop_first()?;
        let supply = self.all.get_mut(&key)?;
        let Order { fetch, id: wanted } = supply.order.as_ref().ok()?;
        if let Some(lag) = &mut supply.lag {
            lag.is_catching_up = true;
        }
        let is_new = supply.answered != Some(*wanted) || supply.public_key.is_none();
        let wants_public_key =
            is_new && fetch.spec.git.as_ref().is_some_and(|git| git.is_ssh()) || supply.deploy_key.is_some();
        let fetch = Fetch {
            previous: supply.snapshot.clone().filter(|_| supply.specs[2] == supply.specs[0]),
            ..fetch.clone()
        };
        (supply.running, supply.due, supply.specs[1]) = (Some(*wanted), None, supply.specs[0]);
        lane.running += 1;
        Some(FetchJob {
            key,
            order: wanted.whole,
            fetch,
            deploy_key: supply.deploy_key.clone(),
            wants_public_key,
        })
    }

    /// Returns the Sources whose Deliveries have to look again.
    pub fn finish(&mut self, done: FetchDone, now: Instant) -> Vec<Key> {
        let key = done.key.clone();
        let commit = |all: &Self| all.get(&key)?.commit().map(String::from);
        let before = commit(self);
        let mut changed = Vec::from_iter(self.record(done, now).then(|| key.clone()));
        if let Some(commit) = commit(self).filter(|commit| before.as_ref() != Some(commit)) {
            changed.extend(self.fetch_siblings(&key, &commit, now));
        }
        changed
    }

    /// One commit can move an object from this Source's Deliveries to those of another in the same repository. One
    /// that has never worked is left out, as it would hold every removal there.
    fn fetch_siblings(&mut self, key: &Key, commit: &str, now: Instant) -> Vec<Key> {
        let Some(own) = self.all.get(key) else { return Vec::new() };
        let may_lack_it =
            |other: &Supply| other.has_worked && other.commit() != Some(commit) && !other.is_frozen();
        let siblings = self.all.iter().filter(|(_, other)| may_lack_it(other) && other.moves_with(own));
        let siblings = Vec::from_iter(siblings.map(|(other, _)| other.clone()));
        for sibling in &siblings {
            let lag = Lag { commit: commit.into(), is_catching_up: false };
            self.all.entry(sibling.clone()).and_modify(|other| other.lag = Some(lag));
            self.schedule(sibling, Some(now));
        }
        siblings
    }

    /// Returns whether its Deliveries have to look again.
    fn record(&mut self, FetchDone { key, order, result, public_key }: FetchDone, now: Instant) -> bool {
        self.lanes
            .entry(namespace_of(&key).into())
            .and_modify(|lane| lane.running = lane.running.saturating_sub(1));
        let is_its = |supply: &&mut Supply| supply.running.is_some_and(|running| running.whole == order);
        let Some(supply) = self.all.get_mut(&key).filter(is_its) else { return false };
        let state = |supply: &Supply| {
            let revision = supply.snapshot.as_ref().map(|snapshot| snapshot.revision.clone());
            (supply.trouble(), supply.content(), revision, supply.is_awaited(), supply.behind().is_some())
        };
        let (before, fetched) = (state(supply), supply.running.take());
        // One that an edit has overtaken is dropped. One that only a request has is still the newest there is.
        let is_of_use =
            |order: &&Order| fetched.is_some_and(|fetched| fetched.substance == order.id.substance);
        let Some((spec, wanted)) =
            supply.order.as_ref().ok().filter(is_of_use).map(|order| (order.fetch.spec.clone(), order.id))
        else {
            self.schedule(&key, Some(now));
            return false;
        };
        let is_overtaken = fetched != Some(wanted);
        supply.is_outpaced = is_overtaken && fetched != supply.answered;
        let has_moved = |snapshot: &Snapshot| match &snapshot.artifact {
            Some(artifact) => supply
                .frozen_on
                .as_ref()
                .is_some_and(|frozen| *frozen != format!("sha256:{}", artifact.digest)),
            // Nothing records what a range came to in a registry.
            None => {
                spec.suspend
                    && snapshot
                        .charts
                        .iter()
                        .any(|(name, chart)| chart.as_ref().is_ok_and(|chart| chart.version != name.range))
            }
        };
        const MOVED: &str =
            "it is suspended on an artifact that the hub no longer has and cannot fetch again; resume it";
        match result.and_then(|snapshot| if has_moved(&snapshot) { Err(MOVED.into()) } else { Ok(snapshot) })
        {
            Ok(snapshot) => {
                (supply.snapshot, supply.error, supply.specs[2]) = (Some(snapshot), None, supply.specs[1])
            }
            Err(error) => supply.error = Some(abbreviate(&error, 1000)),
        }
        if supply.error.is_none() {
            supply.has_worked = true;
            supply.lag =
                supply.lag.take().filter(|lag| !lag.is_catching_up && supply.commit() != Some(&lag.commit));
        }
        (supply.answered, supply.public_key) = (fetched, public_key.or(supply.public_key.take()));
        // By up to a tenth either way, so that Sources which were made together drift apart.
        let jitter = 0.9 + f64::from(Digest::of(&*key).as_bytes()[0]) / 1275.0;
        let interval = spec.interval.0.max(Duration::from_secs(5)).mul_f64(jitter);
        let has_failed = supply.error.is_some()
            || supply.snapshot.iter().flat_map(|snapshot| snapshot.charts.values()).any(Result::is_err);
        let pause = if has_failed { supply.backoff.next_delay().min(interval) } else { interval };
        if !has_failed {
            supply.backoff.reset();
        }
        let has_news = before != state(supply);
        let is_due = is_overtaken || supply.lag.as_ref().is_some_and(|lag| !lag.is_catching_up);
        self.schedule(
            &key,
            if is_due { Some(now) } else { spec.config_map.is_none().then_some(now + pause) },
        );
        has_news
    }
}
