//! What is asked of one Source, and what its fetches have returned.

use std::{collections::BTreeSet, time::Duration};

use serde_json::json;
use spokesync_api::{ArtifactStatus, Reason, SourceSpec, UnitState, ValuesKind};
use spokesync_proto::Digest;
use spokesync_render::{
    Data, Limits,
    fetch::{Access, ChartName, Fetch, FetchError, IDENTITY, Reach, Snapshot},
};
use spokesync_runtime::{Backoff, Name, abbreviate};

use super::address::repository_id;
use crate::{
    effects::{DeployKey, FetchDone, FetchId, FetchJob, FetchPurpose},
    model::{ConfigCache, Key, Status},
};

/// No Source is polled more often than this.
const LEAST_INTERVAL: Duration = Duration::from_secs(5);
const MOVED: &str =
    "it is suspended on an artifact that the hub no longer has and cannot fetch again; resume it";

/// All that is asked of a Source.
pub struct FetchDemand<'a> {
    pub name: &'a Name,
    pub uid: &'a str,
    pub spec: &'a SourceSpec,
    pub stored: Option<&'a ArtifactStatus>,
    pub charts: BTreeSet<ChartName>,
    /// The values of `reconcile-at` on the Source and on its readers.
    pub requests: BTreeSet<String>,
    pub reach: Reach,
}

struct FetchRequest {
    fetch: Fetch,
    id: RequestId,
}

#[derive(Clone, Copy, PartialEq)]
struct RequestId {
    /// The digest of `spec.verify` and of its keys, if the Source has that.
    trust: Option<Digest>,
    /// The digest of `trust`, and of the spec without `suspend`. A fetch builds only on a snapshot of the same spec.
    spec: Digest,
    /// The digest of the spec, and of the versions of the Secrets and the ConfigMap that it names. The result of a
    /// fetch with a different `substance` is of no use.
    substance: Digest,
    /// The digest of `substance`, of the charts that are asked for, and of the `reconcile-at` requests.
    whole: Digest,
}

/// A commit that another Source of the same repository has seen, and that this Source may lack.
struct Lag {
    commit: String,
    /// Whether a fetch of this Source has begun since the commit was seen.
    is_catching_up: bool,
}

pub struct FetchState {
    /// What to fetch, or why that is not known.
    request: Result<FetchRequest, Status>,
    /// See `repository_id`.
    repository: Option<String>,
    lag: Option<Lag>,
    /// Whether this hub process or an earlier one has fetched the Source successfully.
    has_worked: bool,
    /// Whether requests come faster than fetches end. The Source's readers then take each result, although a newer one
    /// is due.
    is_outpaced: bool,
    deploy_key: Option<DeployKey>,
    /// The digest that a suspended Source is frozen on.
    frozen_on: Option<String>,
    /// See `has_lost_its_artifact`.
    is_lost: bool,
    running: Option<RequestId>,
    /// The last request whose fetch has ended.
    answered: Option<RequestId>,
    backoff: Backoff,
    snapshot: Option<Snapshot>,
    /// The request that has brought the snapshot.
    snapshot_request: Option<RequestId>,
    error: Option<FetchError>,
    public_key: Option<String>,
}

/// The objects that a fetch needs: the Secret with its login, the Secret with its certificates, the ConfigMap with its
/// files, and the Secret with the keys that it trusts.
fn configs_named_by(spec: &SourceSpec) -> [Option<(ValuesKind, &str)>; 4] {
    [
        (ValuesKind::Secret, spec.secret_ref.as_ref()),
        (ValuesKind::Secret, spec.cert_secret_ref.as_ref()),
        (ValuesKind::ConfigMap, spec.config_map.as_ref()),
        (ValuesKind::Secret, spec.verify.as_ref().map(|verify| &verify.secret_ref)),
    ]
    .map(|(kind, reference)| Some((kind, reference?.name.as_str())))
}

impl FetchRequest {
    fn new(demand: &FetchDemand<'_>, configs: &ConfigCache, limits: Limits) -> Result<Self, Status> {
        let spec = demand.spec;
        if spec.suspend && demand.stored.is_none() && spec.helm.is_none() {
            return Err(Status::pending(Reason::Suspended, "it was suspended before its first fetch"));
        }
        let named = configs_named_by(spec);
        let [secret, certificates, files, trusted_keys] =
            named.map(|named| named.map_or(Ok(Data::default()), |(kind, name)| configs.require(kind, name)));
        let versions = named.map(|named| named.map(|(kind, name)| configs.version(kind, name)));
        let charts = Vec::from_iter(demand.charts.iter().map(|chart| [&chart.name, &chart.range]));
        let substance = Digest::of(json!([spec, versions]).to_string());
        let trusted_keys = trusted_keys?;
        let trust = spec.verify.as_ref().map(|verify| Digest::of(json!([verify, trusted_keys]).to_string()));
        let id = RequestId {
            trust,
            spec: Digest::of(json!([SourceSpec { suspend: false, ..spec.clone() }, trust]).to_string()),
            substance,
            whole: Digest::of(json!([substance, charts, demand.requests]).to_string()),
        };
        let fetch = Fetch {
            spec: spec.clone(),
            access: Access {
                secret: secret?,
                certificates: certificates?,
                insecure: spec.insecure,
                reach: demand.reach.clone(),
            },
            files: files?,
            trusted_keys: spec.verify.is_some().then_some(trusted_keys),
            charts: demand.charts.clone(),
            previous: None,
            pin: demand.frozen_artifact().map(|stored| stored.revision.clone()),
            limits,
        };
        Ok(Self { fetch, id })
    }
}

impl FetchDemand<'_> {
    fn frozen_artifact(&self) -> Option<&ArtifactStatus> {
        if self.spec.suspend { self.stored } else { None }
    }
}

impl FetchState {
    pub(super) fn new() -> Self {
        Self {
            request: Err(Status::pending(Reason::Loading, "")),
            repository: None,
            lag: None,
            has_worked: false,
            is_outpaced: false,
            deploy_key: None,
            frozen_on: None,
            is_lost: false,
            running: None,
            answered: None,
            backoff: Backoff::exact(Duration::from_secs(1), Duration::from_secs(60)),
            snapshot: None,
            snapshot_request: None,
            error: None,
            public_key: None,
        }
    }

    pub fn snapshot(&self) -> Option<&Snapshot> {
        self.snapshot.as_ref()
    }

    /// The snapshot if it is all that is asked for, and otherwise why it is not.
    pub fn result(&self) -> Result<&Snapshot, Status> {
        if let Some(trouble) = self.trouble() {
            return Err(trouble);
        }
        self.snapshot().ok_or_else(|| Status::pending(Reason::Fetching, "it is being fetched"))
    }

    /// Whether the last fetch has brought other content than the Source is frozen on.
    pub fn has_lost_its_artifact(&self) -> bool {
        self.is_lost
    }

    pub fn public_key(&self) -> Option<&str> {
        self.public_key.as_deref()
    }

    pub fn access(&self) -> Option<&Access> {
        self.request.as_ref().ok().map(|request| &request.fetch.access)
    }

    pub fn trusted_keys(&self) -> Option<&Data> {
        self.request.as_ref().ok()?.fetch.trusted_keys.as_ref()
    }

    pub fn repository(&self) -> Option<&str> {
        self.repository.as_deref()
    }

    /// The commit that another Source of the same repository has seen, if this Source may lack it.
    pub fn behind(&self) -> Option<&str> {
        if self.is_frozen() { None } else { self.lag.as_ref().map(|lag| lag.commit.as_str()) }
    }

    /// Whether the Source's readers must wait for a fetch to end before they use its snapshot.
    pub fn is_awaited(&self) -> bool {
        !self.is_outpaced && self.trouble().is_some_and(|trouble| trouble.state != UnitState::Failed)
    }

    /// Why the snapshot is not all that is asked for, or `None` if it is. While the returned status is pending, the
    /// snapshot may be from another spec.
    pub fn trouble(&self) -> Option<Status> {
        if self.is_frozen() {
            return None;
        }
        match (&self.request, &self.error) {
            (Err(obstacle), _) => Some(obstacle.clone()),
            (Ok(request), _) if self.answered != Some(request.id) => {
                Some(Status::pending(Reason::Fetching, "it is being fetched"))
            }
            (_, error) => error.as_ref().map(|error| Status::failed(error.reason.clone(), &error.message)),
        }
    }

    /// A digest that changes whenever a render might.
    pub fn content(&self) -> Option<Digest> {
        let snapshot = self.snapshot.as_ref()?;
        let files = snapshot.artifact.as_ref().map(|artifact| artifact.digest_with_gaps());
        let charts = snapshot.charts.iter().map(|(name, chart)| {
            let content = chart.as_ref().map(|chart| chart.files.digest).map_err(|error| &error.message);
            let refresh_error = chart.as_ref().ok().and_then(|chart| chart.refresh_error.as_ref());
            json!([name.name, name.range, content, refresh_error.map(|error| &error.message)])
        });
        Some(Digest::of(json!([files, Vec::from_iter(charts)]).to_string()))
    }

    /// The commit or digest of the snapshot, without the ref that has led to it.
    pub(super) fn commit(&self) -> Option<&str> {
        self.snapshot.as_ref()?.revision.rsplit(':').next()
    }

    fn is_frozen(&self) -> bool {
        self.request.as_ref().is_ok_and(|request| request.fetch.spec.suspend) && self.snapshot.is_some()
    }

    pub(super) fn can_be_fetched(&self) -> bool {
        self.running.is_none() && self.request.is_ok() && !self.is_frozen()
    }

    /// Whether this Source may lack the commit that `other` has just seen. A Source that has never been fetched does
    /// not count, as it would hold up every removal in the repository.
    pub(super) fn may_lack_commit_of(&self, other: &Self) -> bool {
        let (Ok(own), Ok(theirs)) = (&self.request, &other.request) else { return false };
        let [own_ref, their_ref] =
            [own, theirs].map(|request| request.fetch.spec.git.as_ref().map(|git| &git.r#ref));
        // One Source may name the branch that the other gets by default.
        let [own_branch, their_branch] =
            [self, other].map(|state| Some(state.snapshot.as_ref()?.revision.split_once('@')?.0));
        let moves_with_it = self.repository.is_some()
            && self.repository == other.repository
            && own.fetch.spec.config_map.is_none()
            && (own_ref == their_ref || own_branch.is_some() && own_branch == their_branch);
        moves_with_it && self.has_worked && !self.is_frozen() && self.commit() != other.commit()
    }

    pub(super) fn fall_behind(&mut self, commit: &str) {
        self.lag = Some(Lag { commit: commit.into(), is_catching_up: false });
    }

    /// Sets what is asked of the Source. Returns whether the request differs from the previous one.
    pub(super) fn ask(&mut self, demand: &FetchDemand<'_>, configs: &ConfigCache, limits: Limits) -> bool {
        let request = FetchRequest::new(demand, configs, limits);
        let old_id = self.request.as_ref().map(|request| request.id);
        let new_id = request.as_ref().map(|request| request.id);
        let has_begun_to_verify = demand.spec.verify.is_some()
            && self.snapshot_request.is_some_and(|request| request.trust.is_none());
        if old_id == new_id && !has_begun_to_verify {
            return false;
        }
        self.is_outpaced &= old_id.ok().map(|id| id.substance) == new_id.ok().map(|id| id.substance);
        self.has_worked |= demand.stored.is_some();
        self.repository = repository_id(demand.spec);
        let is_ssh = demand.spec.git.as_ref().is_some_and(|git| git.is_ssh());
        let lacks_key =
            request.as_ref().is_ok_and(|request| !request.fetch.access.secret.contains_key(IDENTITY));
        self.deploy_key = (is_ssh && lacks_key).then(|| DeployKey {
            secret: Name::new(&demand.name.namespace, &format!("{}-deploy-key", demand.name.name)),
            source: demand.name.name.clone(),
            source_uid: demand.uid.into(),
        });
        if !is_ssh {
            self.public_key = None;
        }
        self.frozen_on = demand.frozen_artifact().map(|stored| stored.digest.clone());
        // Content that was not checked against the keys that count now must not be rendered, even if no other comes.
        let checked_with = self.snapshot_request.and_then(|request| request.trust);
        let is_unchecked = match &request {
            Ok(request) => request.id.trust != checked_with,
            Err(_) => checked_with.is_none(),
        };
        if demand.spec.verify.is_some() && is_unchecked {
            self.snapshot = None;
            self.snapshot_request = None;
        }
        self.request = request;
        self.backoff.reset();
        true
    }

    pub(super) fn start(&mut self, key: Key, purpose: FetchPurpose) -> Option<FetchJob> {
        let FetchRequest { fetch, id } = self.request.as_ref().ok()?;
        if let Some(lag) = &mut self.lag {
            lag.is_catching_up = true;
        }
        let is_new = self.answered != Some(*id) || self.public_key.is_none();
        let is_ssh = fetch.spec.git.as_ref().is_some_and(|git| git.is_ssh());
        let has_same_spec = self.snapshot_request.is_some_and(|request| request.spec == id.spec);
        let previous = if has_same_spec { self.snapshot.clone() } else { None };
        self.running = Some(*id);
        Some(FetchJob {
            id: FetchId { key, request: id.whole, purpose },
            fetch: Fetch { previous, ..fetch.clone() },
            deploy_key: self.deploy_key.clone(),
            wants_public_key: is_new && is_ssh || self.deploy_key.is_some(),
        })
    }

    /// All of the state that the Source's readers depend on, as a value to compare.
    pub(super) fn outward_state(&self) -> impl PartialEq + use<> {
        let revision = self.snapshot.as_ref().map(|snapshot| snapshot.revision.clone());
        (self.trouble(), self.content(), revision, self.is_awaited(), self.behind().is_some())
    }

    /// Records the result of a fetch. Returns the delay until the next fetch, or `None` if there is to be none.
    pub(super) fn finish(&mut self, FetchDone { id, result, public_key }: FetchDone) -> Option<Duration> {
        // A result is dropped if the spec, or an object that it names, has been edited since the fetch began. If only
        // the charts or the `reconcile-at` requests have changed, the result is still the newest there is.
        let Some(fetched) = self.running.take_if(|running| running.whole == id.request) else {
            return Some(Duration::ZERO);
        };
        let Ok(request) = &self.request else { return Some(Duration::ZERO) };
        if fetched.substance != request.id.substance {
            return Some(Duration::ZERO);
        }
        let spec = request.fetch.spec.clone();
        let is_overtaken = fetched != request.id;
        self.is_outpaced = is_overtaken && Some(fetched) != self.answered;
        self.answered = Some(fetched);
        self.public_key = public_key.or(self.public_key.take());
        self.is_lost = result.as_ref().is_ok_and(|snapshot| self.has_moved(snapshot, &spec));
        match result {
            Ok(_) if self.is_lost => self.error = Some(MOVED.into()),
            Ok(snapshot) => {
                self.snapshot = Some(snapshot);
                self.snapshot_request = Some(fetched);
                self.error = None;
                self.has_worked = true;
                let commit = self.commit().map(String::from);
                self.lag.take_if(|lag| lag.is_catching_up || commit.as_ref() == Some(&lag.commit));
            }
            Err(error) => {
                self.error = Some(FetchError { message: abbreviate(&error.message, 1000), ..error })
            }
        }
        let pause = self.pause(&id.key, &spec);
        if is_overtaken || self.lag.as_ref().is_some_and(|lag| !lag.is_catching_up) {
            Some(Duration::ZERO)
        } else {
            // A Source with a ConfigMap is not polled, as the ConfigMap is watched.
            spec.config_map.is_none().then_some(pause)
        }
    }

    /// Whether a suspended Source has fetched something other than what it is frozen on.
    fn has_moved(&self, snapshot: &Snapshot, spec: &SourceSpec) -> bool {
        if let Some(artifact) = &snapshot.artifact {
            return self
                .frozen_on
                .as_ref()
                .is_some_and(|frozen| *frozen != format!("sha256:{}", artifact.digest));
        }
        // Nothing records which version a range has resolved to in a registry, so only an exact version is surely the
        // same.
        let mut charts = snapshot.charts.iter();
        spec.suspend
            && charts.any(|(name, chart)| chart.as_ref().is_ok_and(|chart| chart.version != name.range))
    }

    fn pause(&mut self, key: &str, spec: &SourceSpec) -> Duration {
        // The interval varies by up to a tenth either way, so that Sources which were made together drift apart.
        let jitter = 0.9 + f64::from(Digest::of(key).as_bytes()[0]) / 1275.0;
        let interval = spec.interval.0.max(LEAST_INTERVAL).mul_f64(jitter);
        let mut charts = self.snapshot.iter().flat_map(|snapshot| snapshot.charts.values());
        if self.error.is_some()
            || charts.any(|chart| !chart.as_ref().is_ok_and(|chart| chart.refresh_error.is_none()))
        {
            self.backoff.next_delay().min(interval)
        } else {
            self.backoff.reset();
            interval
        }
    }
}
