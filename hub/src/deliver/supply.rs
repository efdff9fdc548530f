//! When each Source is fetched, and what it has given.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Bound,
    time::{Duration, Instant},
};

use serde_json::json;
use spokesync_api::{ArtifactStatus, SourceSpec, ValuesKind};
use spokesync_proto::Digest;
use spokesync_render::{
    Limits,
    fetch::{Access, ChartName, Fetch, IDENTITY, Reach, Snapshot},
};
use spokesync_runtime::{Backoff, Name, abbreviate};

use super::{ConfigStore, Key, namespace_of};
use crate::status::outlook::{Outlook, SUSPENDED};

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

pub struct Supply {
    /// What to fetch and a digest of it, or why that is not known.
    order: Result<(Fetch, Digest), Outlook>,
    deploy_key: Option<(Name, String, String)>,
    /// Of a suspended Source: the digest that it is frozen on.
    frozen_on: Option<String>,
    /// The order that is being fetched, and the last that has been.
    running: Option<Digest>,
    answered: Option<Digest>,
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
        self.order.as_ref().ok().map(|(fetch, _)| &fetch.access)
    }

    fn is_frozen(&self) -> bool {
        self.order.as_ref().is_ok_and(|(fetch, _)| fetch.spec.suspend) && self.snapshot.is_some()
    }

    /// `None` if its snapshot is all that is asked for. While it is pending, that may be of another spec.
    pub fn trouble(&self) -> Option<Outlook> {
        match (&self.order, &self.error) {
            _ if self.is_frozen() => None,
            (Err(outlook), _) => Some(outlook.clone()),
            (Ok((_, wanted)), _) if self.answered != Some(*wanted) => {
                Some(Outlook::pending("Fetching", "it is being fetched"))
            }
            (_, error) => error.as_ref().map(|error| Outlook::failed("FetchFailed", error)),
        }
    }

    /// Changes whenever a render might.
    pub fn content(&self) -> Option<Digest> {
        let snapshot = self.snapshot.as_ref()?;
        let charts = snapshot.charts.iter().map(|(name, chart)| {
            json!([name.name, name.range, chart.as_ref().map(|chart| chart.files.digest)])
        });
        Some(Digest::of(
            json!([snapshot.artifact.as_ref().map(|artifact| artifact.digest), Vec::from_iter(charts)])
                .to_string(),
        ))
    }
}

fn order(wishes: &Wishes<'_>, configs: &ConfigStore, limits: Limits) -> Result<(Fetch, Digest), Outlook> {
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
        return Err(Outlook::pending(SUSPENDED, "it was suspended before its first fetch"));
    }
    let charts = Vec::from_iter(wishes.charts.iter().map(|chart| [&chart.name, &chart.range]));
    let digest = Digest::of(json!([spec, versions, charts, wishes.requests]).to_string());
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
    Ok((fetch, digest))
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
            order: Err(Outlook::pending("Loading", "")),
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
        let essence = |order: &Result<(Fetch, Digest), Outlook>| {
            order.as_ref().map(|(_, digest)| *digest).map_err(Outlook::clone)
        };
        if essence(&order) == essence(&supply.order) {
            return false;
        }
        let is_ssh = wishes.spec.git.as_ref().is_some_and(|git| git.url.starts_with("ssh:"));
        let needs_key =
            is_ssh && order.as_ref().is_ok_and(|(fetch, _)| !fetch.access.secret.contains_key(IDENTITY));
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
        let (fetch, wanted) = supply.order.as_ref().ok()?;
        let is_new = supply.answered != Some(*wanted) || supply.public_key.is_none();
        let wants_public_key = is_new
            && fetch.spec.git.as_ref().is_some_and(|git| git.url.starts_with("ssh:"))
            || supply.deploy_key.is_some();
        let fetch = Fetch {
            previous: supply.snapshot.clone().filter(|_| supply.specs[2] == supply.specs[0]),
            ..fetch.clone()
        };
        (supply.running, supply.due, supply.specs[1]) = (Some(*wanted), None, supply.specs[0]);
        lane.running += 1;
        Some(FetchJob { key, order: *wanted, fetch, deploy_key: supply.deploy_key.clone(), wants_public_key })
    }

    /// Returns whether its Deliveries have to look again.
    pub fn finish(&mut self, FetchDone { key, order, result, public_key }: FetchDone, now: Instant) -> bool {
        self.lanes
            .entry(namespace_of(&key).into())
            .and_modify(|lane| lane.running = lane.running.saturating_sub(1));
        let Some(supply) = self.all.get_mut(&key).filter(|supply| supply.running == Some(order)) else {
            return false;
        };
        let state = |supply: &Supply| {
            (
                supply.trouble(),
                supply.content(),
                supply.snapshot.as_ref().map(|snapshot| snapshot.revision.clone()),
            )
        };
        let (before, fetched) = (state(supply), supply.running.take());
        // One that an edit has overtaken is dropped.
        let Some(spec) = supply
            .order
            .as_ref()
            .ok()
            .filter(|(_, wanted)| Some(*wanted) == fetched)
            .map(|(fetch, _)| fetch.spec.clone())
        else {
            self.schedule(&key, Some(now));
            return false;
        };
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
            "this hub process lacks the artifact that it is fixed on, and cannot get that again";
        match result.and_then(|snapshot| if has_moved(&snapshot) { Err(MOVED.into()) } else { Ok(snapshot) })
        {
            Ok(snapshot) => {
                (supply.snapshot, supply.error, supply.specs[2]) = (Some(snapshot), None, supply.specs[1])
            }
            Err(error) => supply.error = Some(abbreviate(&error, 1000)),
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
        self.schedule(&key, spec.config_map.is_none().then_some(now + pause));
        has_news
    }
}
