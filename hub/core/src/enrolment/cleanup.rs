//! Empties an enrolled cluster of its load balancers, and of its volumes if asked, before Cluster API deletes it. They
//! would otherwise stay at the cloud, where nothing owns them.
//!
//! Cluster API starts its teardown as soon as a Cluster is marked for deletion, and no finalizer delays that. So the hub
//! pauses the Cluster, sweeps the cluster until nothing is left, and then ends the pause. An annotation that is written
//! together with the pause says that the pause is the hub's, so a new hub process goes on where the last one stopped.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use serde::Deserialize;
use serde_json::json;
use spokesync_api::names::annotation;
use spokesync_render::fetch::Reach;
use spokesync_runtime::{Backoff, Lanes, abbreviate};

use crate::{
    effects::{SweepJob, SweepResult},
    model::{Key, Record, Step, namespace_of},
};

/// Cluster API tears down only a Cluster that has this finalizer.
const TEARDOWN_FINALIZER: &str = "cluster.cluster.x-k8s.io";
/// `clusterctl move` deletes a Cluster from its old management cluster with this annotation. The cluster runs on.
const MOVE_ANNOTATION: &str = "clusterctl.cluster.x-k8s.io/delete-for-move";
/// Cluster API leaves a Cluster with this annotation alone, as when someone is detaching a cluster that is to run on.
const PAUSE_ANNOTATION: &str = "cluster.x-k8s.io/paused";
/// The reasons of a Cluster's condition `Deleting` by which its API server is gone, or about to go.
const LATE_STEPS: [&str; 3] =
    ["WaitingForControlPlaneDeletion", "WaitingForInfrastructureDeletion", "DeletionCompleted"];
const RUNNING: &str = "Running";
const DONE: &str = "Done";
const SWEEPS_IN_EACH_NAMESPACE: usize = 2;

pub type ClusterRecord = Record<ClusterSpec, ClusterStatus>;

/// What the hub reads of a Cluster's spec.
#[derive(Default, Deserialize)]
pub struct ClusterSpec {
    #[serde(default)]
    paused: bool,
}

/// What the hub reads of a Cluster's status.
#[derive(Deserialize)]
pub struct ClusterStatus {
    #[serde(default)]
    conditions: Vec<ClusterCondition>,
}

#[derive(Deserialize)]
struct ClusterCondition {
    r#type: String,
    #[serde(default)]
    reason: String,
}

/// The cluster behind a Cluster that is enrolled, and whose agent has joined.
pub struct Joined {
    /// The UID of its Namespace `kube-system`.
    pub cluster_uid: String,
    pub reach: Reach,
}

pub struct Cleanups {
    sweeps: BTreeMap<Key, Sweep>,
    /// The schedule of sweeps, with a lane for each namespace.
    queue: Lanes<String, Key>,
}

struct Sweep {
    job: SweepJob,
    backoff: Backoff,
    last_result: Option<SweepResult>,
}

impl Default for Cleanups {
    fn default() -> Self {
        Self { sweeps: BTreeMap::new(), queue: Lanes::new(|key| namespace_of(key).into()) }
    }
}

impl Cleanups {
    pub fn next_timer(&self) -> Option<Instant> {
        self.queue.next_timer()
    }

    /// Decides what comes next for a Cluster, and returns the write to it that this needs.
    pub fn review(
        &mut self,
        key: &Key,
        cluster: &ClusterRecord,
        joined: Option<Joined>,
        now: Instant,
    ) -> Option<Step> {
        let note = |name: &str| cluster.annotations.get(name).map(String::as_str);
        let is_torn_down = cluster.deleting
            && cluster.has_finalizer(TEARDOWN_FINALIZER)
            && note(MOVE_ANNOTATION).is_none()
            && note(PAUSE_ANNOTATION).is_none();
        let scope = note(annotation::CLEANUP).unwrap_or("LoadBalancers");
        let is_wanted = is_torn_down && scope != "None";
        let is_running = cluster.deleting && note(annotation::CLEANUP_STATE) == Some(RUNNING);

        let (true, Some(joined)) = (is_wanted, joined) else {
            self.forget(key);
            return is_running.then(resume);
        };
        if !is_running {
            self.forget(key);
            // Someone else's pause means that nothing is to happen to the cluster yet.
            let is_paused = !cluster.spec.as_ref().is_ok_and(|spec| !spec.paused);
            let may_begin = !is_paused && note(annotation::CLEANUP_STATE) != Some(DONE);
            return may_begin.then(pause);
        }

        let obstacle = if let "LoadBalancers" | "Volumes" = scope {
            let job = SweepJob {
                key: key.clone(),
                origin: cluster.name.clone(),
                cluster_uid: joined.cluster_uid,
                reach: joined.reach,
                removes_volumes: scope == "Volumes",
                is_too_late_to_wait: is_losing_its_control_plane(cluster),
            };
            match &self.demand(job, now).last_result {
                None => return None,
                Some(SweepResult::Clean | SweepResult::Impossible(_)) => return Some(resume()),
                Some(SweepResult::Waiting(cause) | SweepResult::Failed(cause)) => abbreviate(cause, 600),
            }
        } else {
            self.forget(key);
            format!("the annotation {} must be LoadBalancers, Volumes or None", annotation::CLEANUP)
        };
        let message =
            format!("{obstacle}. To skip the cleanup, set the annotation {}=None", annotation::CLEANUP);
        if note(annotation::CLEANUP_MESSAGE) == Some(&message) {
            return None;
        }
        Some(Step::Merge(json!({"metadata": {"annotations": {annotation::CLEANUP_MESSAGE: message}}})))
    }

    /// Schedules the sweep, unless the same one is under way.
    fn demand(&mut self, job: SweepJob, now: Instant) -> &Sweep {
        let key = job.key.clone();
        if self.sweeps.get(&key).is_some_and(|sweep| sweep.job != job) {
            self.sweeps.remove(&key);
        }
        self.sweeps.entry(key).or_insert_with(|| {
            self.queue.schedule(&job.key, now, SWEEPS_IN_EACH_NAMESPACE);
            let backoff = Backoff::exact(Duration::from_millis(500), Duration::from_secs(15));
            Sweep { job, backoff, last_result: None }
        })
    }

    pub fn forget(&mut self, key: &Key) {
        self.sweeps.remove(key);
        self.queue.cancel(key);
    }

    pub fn next_job(&mut self, now: Instant) -> Option<SweepJob> {
        while let Some(key) = self.queue.start(now) {
            match self.sweeps.get(&key) {
                Some(sweep) => return Some(sweep.job.clone()),
                None => self.queue.finish(&key),
            }
        }
        None
    }

    /// Returns what the result comes to. Returns `None` if another sweep is wanted by now, or none.
    pub fn finish(&mut self, job: &SweepJob, result: SweepResult, now: Instant) -> Option<SweepResult> {
        self.queue.finish(&job.key);
        let sweep = self.sweeps.get_mut(&job.key).filter(|sweep| sweep.job == *job)?;
        let result = match result {
            SweepResult::Failed(cause) if job.is_too_late_to_wait => {
                SweepResult::Impossible(format!("its control plane was already being deleted: {cause}"))
            }
            result => result,
        };
        if let SweepResult::Waiting(_) | SweepResult::Failed(_) = result {
            self.queue.schedule(&job.key, now + sweep.backoff.next_delay(), SWEEPS_IN_EACH_NAMESPACE);
        }
        sweep.last_result = Some(result.clone());
        Some(result)
    }
}

fn is_losing_its_control_plane(cluster: &ClusterRecord) -> bool {
    let mut conditions = cluster.status.iter().flat_map(|status| &status.conditions);
    conditions
        .any(|condition| condition.r#type == "Deleting" && LATE_STEPS.contains(&condition.reason.as_str()))
}

fn pause() -> Step {
    Step::Merge(json!({
        "metadata": {"annotations": {annotation::CLEANUP_STATE: RUNNING}},
        "spec": {"paused": true},
    }))
}

fn resume() -> Step {
    Step::Merge(json!({
        "metadata": {"annotations": {annotation::CLEANUP_STATE: DONE, annotation::CLEANUP_MESSAGE: null}},
        "spec": {"paused": null},
    }))
}

#[cfg(test)]
mod tests;
