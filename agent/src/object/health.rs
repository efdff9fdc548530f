//! Whether an object is ready. The rules are those of kstatus, which Flux and kpt use. They differ only where kstatus
//! would let the next step start too early, or would wait for something that is not meant to happen.

use serde_json::Value;
use spokesync_proto::GroupKind;

use super::clue::pod_trouble;

type Verdict = Result<(), String>;

/// Judges whether an object is ready. The error says why it is not. `is_authored` tells whether we have written the
/// given field of the object's spec.
pub fn judge(kind: &GroupKind, object: &Value, is_authored: impl Fn(&str) -> bool) -> Verdict {
    let spec = &object["spec"];
    let status = Status(&object["status"]);
    let observed = status.0["observedGeneration"].as_i64();
    if let Some(observed) = observed
        && let Some(generation) = object["metadata"]["generation"].as_i64()
        && observed != generation
    {
        return Err(UNOBSERVED.into());
    }
    status.refuse("Stalled", "True")?;
    status.refuse("Reconciling", "True")?;

    let replicas = spec["replicas"].as_i64().unwrap_or(1);
    match kind.parts() {
        // A paused or suspended workload counts as ready only if our manifest stopped it. If someone on the cluster
        // did, such as a job queue, the workload's author still expects it to go on.
        ("apps", "Deployment") if spec["paused"] == true && is_authored("paused") => Ok(()),
        ("batch", "Job") if spec["suspend"] == true && is_authored("suspend") => {
            status.refuse("Failed", "True")
        }
        ("apps", "Deployment") => deployment(spec, status, replicas).map_err(|ailment| {
            if spec["paused"] == true {
                return format!("it is paused on the cluster, and {ailment}");
            }
            status.refuse("ReplicaFailure", "True").err().unwrap_or(ailment)
        }),
        ("apps", "StatefulSet") => stateful_set(spec, status, replicas),
        ("apps", "DaemonSet") => {
            let desired = observed.and(status.0["desiredNumberScheduled"].as_i64()).ok_or(UNOBSERVED)?;
            status.reach(desired, &["currentNumberScheduled"])?;
            if spec["updateStrategy"]["type"] != "OnDelete" {
                status.reach(desired, &["updatedNumberScheduled"])?;
            }
            status.reach(desired, &["numberAvailable", "numberReady"])
        }
        ("apps", "ReplicaSet") => {
            status.refuse("ReplicaFailure", "True")?;
            status.reach(replicas, &["fullyLabeledReplicas", "availableReplicas", "readyReplicas"])?;
            status.has_no_more_than(replicas)
        }
        ("batch", "Job") if status.is("Complete", "True") => Ok(()),
        ("batch", "Job") => {
            status.refuse("Failed", "True")?;
            require(spec["suspend"] != true, "it is suspended on the cluster")?;
            require(status.0["startTime"].is_string(), "it has not started")?;
            Err("it has not completed".into())
        }
        ("", "Pod") => pod(status),
        ("", "PersistentVolumeClaim") => require(status.0["phase"] == "Bound", "it is not bound"),
        ("", "Service") => {
            let has_address = spec["clusterIP"].as_str().is_some_and(|address| !address.is_empty());
            require(spec["type"] != "LoadBalancer" || has_address, "it has no cluster IP")
        }
        ("apiextensions.k8s.io", "CustomResourceDefinition") => status
            .refuse("NamesAccepted", "False")
            .and(require(status.is("Established", "True"), "it is not established")),
        ("policy", "PodDisruptionBudget") | ("batch", "CronJob") => Ok(()),
        _ => status.refuse("Ready", "False").and(status.refuse("Ready", "Unknown")),
    }
}

/// Whether a Job, a Pod or an Argo Workflow has succeeded, or `None` while it runs. An object of any other kind has
/// nothing to run, and counts as having succeeded.
pub fn outcome(kind: &GroupKind, status: impl FnOnce() -> Value) -> Option<bool> {
    let ended = |succeeded: bool, failed: bool| (succeeded || failed).then_some(succeeded);
    match kind.parts() {
        ("batch", "Job") => {
            let status = status();
            ended(Status(&status).is("Complete", "True"), Status(&status).is("Failed", "True"))
        }
        ("", "Pod") => {
            let status = status();
            ended(status["phase"] == "Succeeded", status["phase"] == "Failed")
        }
        ("argoproj.io", "Workflow") => {
            let status = status();
            ended(status["phase"] == "Succeeded", status["phase"] == "Failed" || status["phase"] == "Error")
        }
        _ => Some(true),
    }
}

const UNOBSERVED: &str = "its controller has not observed its latest generation";

fn deployment(spec: &Value, status: Status<'_>, replicas: i64) -> Verdict {
    let progress = status.condition("Progressing");
    require(progress["reason"] != "ProgressDeadlineExceeded", "it has exceeded its progress deadline")?;
    status.reach(replicas, &["replicas", "updatedReplicas"])?;
    status.has_no_more_than(replicas)?;
    status.reach(status.count("updatedReplicas"), &["availableReplicas"])?;
    status.reach(replicas, &["readyReplicas"])?;
    // Without a deadline, the controller says nothing of progress.
    let has_deadline =
        spec["progressDeadlineSeconds"].as_i64().is_some_and(|seconds| seconds != i64::from(i32::MAX));
    let is_rolled_out = progress["status"] == "True" && progress["reason"] == "NewReplicaSetAvailable";
    require(!has_deadline || is_rolled_out, "its new ReplicaSet is not available")?;
    require(status.is("Available", "True"), "it is not available")
}

fn stateful_set(spec: &Value, status: Status<'_>, replicas: i64) -> Verdict {
    let strategy = &spec["updateStrategy"];
    status.reach(replicas, &["replicas", "readyReplicas"])?;
    status.has_no_more_than(replicas)?;
    if strategy["type"] == "OnDelete" {
        return Ok(());
    }
    if let Some(partition) = strategy["rollingUpdate"]["partition"].as_i64() {
        return status.reach(replicas.saturating_sub(partition), &["updatedReplicas"]);
    }
    status.reach(replicas, &["currentReplicas"])?;
    require(status.0["currentRevision"] == status.0["updateRevision"], "its update is under way")
}

fn pod(status: Status<'_>) -> Verdict {
    let trouble = |otherwise: &str| Err(pod_trouble(status.0).unwrap_or(otherwise.into()));
    match status.0["phase"].as_str() {
        Some("Succeeded") => Ok(()),
        Some("Failed") => {
            let details = ["reason", "message"].into_iter().filter_map(|field| status.0[field].as_str());
            Err(Vec::from_iter(["it has failed"].into_iter().chain(details)).join(": "))
        }
        Some("Running") if status.is("Ready", "True") => Ok(()),
        Some("Running") => trouble("it is running, but not ready"),
        _ => trouble("it is not running"),
    }
}

fn require(holds: bool, otherwise: &str) -> Verdict {
    if holds { Ok(()) } else { Err(otherwise.into()) }
}

#[derive(Clone, Copy)]
struct Status<'a>(&'a Value);

impl<'a> Status<'a> {
    fn condition(self, name: &str) -> &'a Value {
        let mut conditions = self.0["conditions"].as_array().into_iter().flatten();
        conditions.find(|condition| condition["type"] == name).unwrap_or(&Value::Null)
    }

    fn is(self, name: &str, status: &str) -> bool {
        self.condition(name)["status"] == status
    }

    fn refuse(self, name: &str, status: &str) -> Verdict {
        let details =
            ["message", "reason"].map(|field| self.condition(name)[field].as_str().unwrap_or_default());
        let detail = details.iter().find(|text| !text.is_empty()).map(|text| format!(": {text}"));
        require(!self.is(name, status), &format!("{name} is {status}{}", detail.unwrap_or_default()))
    }

    fn count(self, counter: &str) -> i64 {
        self.0[counter].as_i64().unwrap_or(0)
    }

    fn reach(self, wanted: i64, counters: &[&str]) -> Verdict {
        let short = counters.iter().find(|counter| self.count(counter) < wanted);
        short.map_or(Ok(()), |counter| Err(format!("{counter} is {} of {wanted}", self.count(counter))))
    }

    fn has_no_more_than(self, replicas: i64) -> Verdict {
        require(self.count("replicas") <= replicas, "old replicas are still there")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Checks that the object `current` is ready, and then checks each case. A case is a change to some top-level
    /// members of the object's spec and status, and the verdict that is expected after it.
    #[track_caller]
    fn check(kind: &str, current: &str, cases: &[(&str, &str)]) {
        let (kind, group) = kind.split_once('.').unwrap_or((kind, ""));
        for (change, verdict) in [("", "current")].iter().chain(cases) {
            let mut object = serde_json::json!({"metadata": {"generation": 2}});
            for text in [current, change] {
                let members: serde_json::Map<_, _> = serde_saphyr::from_str(&format!("{{{text}}}")).unwrap();
                for (path, value) in members {
                    let (part, name) = path.split_once('.').unwrap_or(("status", &path));
                    object[part][name] = value;
                }
            }
            let found = judge(&GroupKind::new(group, kind), &object, |_| object["spec"]["byUs"] == true)
                .err()
                .unwrap_or("current".into());
            assert!(found.contains(verdict), "{kind} with {change}: {found}");
        }
    }

    #[test]
    fn deployments() {
        let progress = |reason| {
            format!(
                "conditions: [{{type: Available, status: 'True'}}, {{type: Progressing, status: 'True', reason: {reason}}}]"
            )
        };
        let current = "spec.replicas: 2, spec.progressDeadlineSeconds: 600, observedGeneration: 2, replicas: 2, updatedReplicas: 2, availableReplicas: 2, readyReplicas: 2";
        check(
            "Deployment.apps",
            &format!("{current}, {}", progress("NewReplicaSetAvailable")),
            &[
                ("observedGeneration: 1", "not observed"),
                ("updatedReplicas: 1", "updatedReplicas is 1 of 2"),
                ("replicas: 3", "old replicas"),
                ("updatedReplicas: 0, spec.paused: true, spec.byUs: true", "current"),
                ("updatedReplicas: 0, spec.paused: true", "paused on the cluster"),
                (
                    "replicas: 0, conditions: [{type: ReplicaFailure, status: 'True', message: quota}]",
                    "quota",
                ),
                ("availableReplicas: null", "availableReplicas is 0 of 2"),
                ("readyReplicas: 1", "readyReplicas"),
                (&progress("ReplicaSetUpdated"), "new ReplicaSet"),
                (&progress("ProgressDeadlineExceeded"), "deadline"),
                ("spec.progressDeadlineSeconds: 2147483647, conditions: []", "it is not available"),
            ],
        );
    }

    #[test]
    fn other_sets_of_pods() {
        let current = "spec.replicas: 2, replicas: 2, readyReplicas: 2, currentReplicas: 2, currentRevision: a, updateRevision: a";
        check(
            "StatefulSet.apps",
            current,
            &[
                ("readyReplicas: 1", "readyReplicas"),
                ("currentReplicas: 1", "currentReplicas"),
                ("updateRevision: b", "under way"),
                ("updateRevision: b, spec.updateStrategy: {type: OnDelete}", "current"),
                ("readyReplicas: 0, spec.updateStrategy: {type: OnDelete}", "readyReplicas"),
                ("spec.updateStrategy: {rollingUpdate: {partition: 1}}", "updatedReplicas is 0 of 1"),
                (
                    "updateRevision: b, updatedReplicas: 1, spec.updateStrategy: {rollingUpdate: {partition: 1}}",
                    "current",
                ),
            ],
        );
        let current = "observedGeneration: 2, desiredNumberScheduled: 1, currentNumberScheduled: 1, updatedNumberScheduled: 1, numberAvailable: 1, numberReady: 1";
        check(
            "DaemonSet.apps",
            current,
            &[
                ("observedGeneration: null", "not observed"),
                ("numberReady: 0", "numberReady"),
                ("updatedNumberScheduled: 0", "updatedNumberScheduled"),
                ("updatedNumberScheduled: 0, spec.updateStrategy: {type: OnDelete}", "current"),
            ],
        );
        check(
            "ReplicaSet.apps",
            "replicas: 1, fullyLabeledReplicas: 1, availableReplicas: 1, readyReplicas: 1",
            &[
                ("replicas: 2", "old replicas"),
                ("spec.replicas: 2", "fullyLabeledReplicas"),
                (
                    "conditions: [{type: ReplicaFailure, status: 'True', message: quota}]",
                    "ReplicaFailure is True: quota",
                ),
            ],
        );
    }

    #[test]
    fn pods_and_jobs() {
        check(
            "Pod",
            "phase: Running, conditions: [{type: Ready, status: 'True'}]",
            &[
                ("conditions: []", "not ready"),
                (
                    "conditions: [], containerStatuses: [{name: c, state: {waiting: {reason: CrashLoopBackOff}}}]",
                    "container c is in CrashLoopBackOff",
                ),
                (
                    "phase: Pending, conditions: [{type: PodScheduled, status: 'False', reason: Unschedulable}]",
                    "Unschedulable",
                ),
                ("phase: Pending", "not running"),
                ("phase: Succeeded, conditions: []", "current"),
                ("phase: Failed, reason: Evicted", "it has failed: Evicted"),
            ],
        );
        check(
            "Job.batch",
            "startTime: t, conditions: [{type: Complete, status: 'True'}]",
            &[
                ("startTime: null, conditions: []", "not started"),
                ("conditions: []", "not completed"),
                ("conditions: [], spec.suspend: true", "suspended on the cluster"),
                ("conditions: [], spec.suspend: true, spec.byUs: true", "current"),
                (
                    "conditions: [{type: Failed, status: 'True', reason: BackoffLimitExceeded}]",
                    "BackoffLimitExceeded",
                ),
            ],
        );
    }

    #[test]
    fn the_remaining_kinds_and_the_standard_conditions() {
        check("PersistentVolumeClaim", "phase: Bound", &[("phase: Pending", "not bound")]);
        check(
            "Service",
            "spec.type: LoadBalancer, spec.clusterIP: 10.0.0.1",
            &[("spec.clusterIP: ''", "no cluster IP")],
        );
        check(
            "PodDisruptionBudget.policy",
            "observedGeneration: 2",
            &[("observedGeneration: 1", "not observed")],
        );
        check(
            "CustomResourceDefinition.apiextensions.k8s.io",
            "conditions: [{type: Established, status: 'True'}]",
            &[
                ("conditions: []", "not established"),
                ("conditions: [{type: NamesAccepted, status: 'False', message: taken}]", "taken"),
            ],
        );
        check(
            "Widget.example.com",
            "",
            &[
                ("conditions: 7", "current"),
                ("conditions: [{type: Ready, status: 'True'}]", "current"),
                ("conditions: [{type: Ready, status: Unknown}]", "Ready is Unknown"),
                ("conditions: [{type: Ready, status: 'False'}]", "Ready is False"),
                (
                    "conditions: [{type: Ready, status: 'True'}, {type: Reconciling, status: 'True'}]",
                    "Reconciling",
                ),
                ("conditions: [{type: Stalled, status: 'True'}]", "Stalled"),
            ],
        );
    }
}
