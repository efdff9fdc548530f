//! The measurements of Prometheus checks. A decision says which clusters are to be measured, and takes their counts
//! into the stored admissions. So a restart repeats only the measurements of the last second.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Instant,
};

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use spokesync_api::{Admission, CheckProgress, PrometheusCheck, names::ClusterName};
use spokesync_proto::wire::MetricQuery;
use spokesync_runtime::WorkQueue;

use super::step::{Query, Verdict};
use crate::{
    effects::{Action, Effects, MeasureDone, MeasureJob, Measurement, Probing},
    model::{OwnerId, WriteKey},
    queue::Urgency,
};

const MEASUREMENTS_AT_A_TIME: usize = 32;

/// The checks of one cluster's turn.
#[derive(Clone)]
pub struct Trial {
    /// The `content` and the `since` of the turn's admission.
    pub turn: (String, Time),
    pub progress: Vec<CheckProgress>,
    /// Why each check's last failed measurement has failed.
    pub causes: BTreeMap<String, String>,
    pub queries: Vec<Arc<Query>>,
    /// The cluster, and then the clusters that give the baseline. Each comes with the user to ask it as.
    pub subject: (ClusterName, String),
    pub baseline: Vec<(ClusterName, String)>,
}

impl Trial {
    pub fn is_of(&self, admission: &Admission) -> bool {
        self.turn.0 == admission.content && self.turn.1 == admission.since
    }
}

pub struct Trials {
    owners: BTreeMap<OwnerId, BTreeMap<ClusterName, Trial>>,
    /// When each measurement is due.
    timers: WorkQueue<Measurement>,
    due: WorkQueue<Measurement>,
}

impl Default for Trials {
    fn default() -> Self {
        Self {
            owners: BTreeMap::new(),
            timers: WorkQueue::default(),
            due: WorkQueue::new(MEASUREMENTS_AT_A_TIME),
        }
    }
}

impl Trials {
    pub fn get(&self, owner: &OwnerId, cluster: &ClusterName) -> Option<&Trial> {
        self.owners.get(owner)?.get(cluster)
    }

    /// Sets which of the owner's clusters are being measured.
    pub fn replace(&mut self, owner: &OwnerId, trials: Vec<Trial>, now: Instant) {
        let earlier = self.owners.remove(owner).unwrap_or_default();
        for mut trial in trials {
            let cluster = trial.subject.0.clone();
            let running = earlier.get(&cluster).filter(|running| running.turn == trial.turn);
            for query in &trial.queries {
                if !running.is_some_and(|running| running.queries.iter().any(|it| it.name == query.name)) {
                    let measurement = Measurement {
                        owner: owner.clone(),
                        cluster: cluster.clone(),
                        check: query.name.clone(),
                    };
                    self.timers.remove(&measurement);
                    self.timers.add_at(&measurement, now + query.spec.interval.0);
                }
            }
            trial.causes = running.map(|running| running.causes.clone()).unwrap_or_default();
            self.owners.entry(owner.clone()).or_default().insert(cluster, trial);
        }
    }

    pub fn next_timer(&self) -> Option<Instant> {
        self.timers.next_timer()
    }

    /// Starts the measurements that are due. `gone` has the owners that have been deleted.
    pub fn sync(&mut self, gone: &BTreeSet<OwnerId>, fx: &mut Effects) {
        for owner in gone {
            self.owners.remove(owner);
        }
        while let Some(measurement) = self.timers.pop_due(fx.now()) {
            self.due.add(&measurement);
        }
        while let Some(job) = self.due.start(|id| job(id, self.owners.get(&id.owner)?.get(&id.cluster)?)) {
            fx.act(Action::Measure(job.into()));
        }
    }

    pub fn finish(&mut self, MeasureDone { id, turn, result }: MeasureDone, fx: &mut Effects) {
        self.due.finish(&id);
        let trial = self.owners.get_mut(&id.owner).and_then(|trials| trials.get_mut(&id.cluster));
        let Some(trial) = trial.filter(|trial| trial.turn == turn) else { return };
        let Some(query) = trial.queries.iter().find(|query| query.name == id.check) else { return };
        self.timers.add_at(&id, fx.now() + query.spec.interval.0);
        // A broken link says nothing of the revision, and the deadline of the turn deals with it.
        let Some(result) = result else { return };
        if trial.progress.iter().all(|check| check.name != id.check) {
            trial.progress.push(CheckProgress { name: id.check.clone(), ..CheckProgress::default() });
        }
        for check in trial.progress.iter_mut().filter(|check| check.name == id.check) {
            check.passed += i64::from(result.is_ok());
            check.failed += i64::from(result.is_err());
        }
        if let Err(cause) = result {
            trial.causes.insert(id.check, cause);
        }
        fx.request_write(WriteKey::of_owner(&id.owner), Urgency::Rollout);
    }
}

fn job(id: &Measurement, trial: &Trial) -> Option<MeasureJob> {
    let query = trial.queries.iter().find(|query| query.name == id.check)?;
    if query.verdict(&trial.progress) != Verdict::Open {
        return None;
    }
    let probing = |(cluster, identity): &(ClusterName, String)| Probing {
        cluster: cluster.clone(),
        identity: identity.clone(),
        query: metric_query(&query.spec, cluster),
    };
    let baseline = if query.pass_if.reads_the_baseline() { &trial.baseline[..] } else { &[] };
    Some(MeasureJob {
        id: id.clone(),
        turn: trial.turn.clone(),
        subject: probing(&trial.subject),
        baseline: baseline.iter().map(probing).collect(),
        pass_if: query.pass_if.clone(),
    })
}

fn metric_query(spec: &PrometheusCheck, cluster: &ClusterName) -> MetricQuery {
    // A cluster's name has no character that could end a string in PromQL.
    let name = cluster.as_str();
    let proxy_path = spec.service.as_ref().map(|service| {
        format!(
            "/api/v1/namespaces/{}/services/{}:{}/proxy{}",
            service.namespace, service.name, service.port, service.path
        )
    });
    let secret = spec.secret_ref.as_ref();
    MetricQuery {
        query: spec.query.replace("{{ cluster.name }}", name).replace("{{cluster.name}}", name),
        url: spec.url.clone(),
        secret_namespace: secret.map(|secret| secret.namespace.clone()).unwrap_or_default(),
        secret_name: secret.map(|secret| secret.name.clone()).unwrap_or_default(),
        proxy_path: proxy_path.unwrap_or_default(),
    }
}
