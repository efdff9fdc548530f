//! What it takes for an object to be ready.

use crate::{
    gitops::{component, config_map, inline},
    scenario::Scenario,
    workloads::{WEB, job, object, web},
};

#[test]
fn the_next_stage_waits_for_a_job_and_not_for_what_is_meant_to_wait() {
    let s = Scenario::start();
    let first = [
        object(
            "storage.k8s.io/v1",
            "StorageClass",
            "NS",
            "provisioner: a.test, volumeBindingMode: WaitForFirstConsumer",
        ),
        object(
            "v1",
            "PersistentVolumeClaim",
            "v",
            "spec: {storageClassName: NS, accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Gi}}}",
        ),
        web("paused: true", ""),
        job("later", "suspend: true"),
        job("migrate", ""),
    ];
    let stages =
        format!("{}, {}", inline(&first.each_ref().map(String::as_str)), inline(&[&config_map("a", "one")]));
    s.delivery("d", &component("c", &stages, ""), "");
    let name = "jobs/NS/migrate";
    let started = "startTime: '2026-01-01T00:00:00Z'";
    s.east.expect(name, "{}");
    s.east.patch_status(name, &format!("{{{started}, active: 1}}"));
    s.expect_delivery("d", "NotCurrent", "it has not completed");
    let status = s.fleet.cli("status").unwrap();
    assert!(status.starts_with("NotCurrent: delivery d on east"), "{status}");
    s.settle();
    assert!(s.east.get("configmaps/NS/a").is_null());
    let conditions = "[{type: SuccessCriteriaMet, status: 'True'}, {type: Complete, status: 'True'}]";
    s.east.patch_status(
        name,
        &format!("{{completionTime: '2026-01-01T00:00:01Z', active: 0, conditions: {conditions}}}"),
    );
    s.expect_compliant("d");
}

#[test]
fn a_job_that_has_failed_stays_failed_when_its_ttl_has_removed_it() {
    let mut s = Scenario::start();
    let stages =
        [job("migrate", "ttlSecondsAfterFinished: 0"), config_map("a", "one")].map(|one| inline(&[&one]));
    s.delivery("d", &component("c", &stages.join(","), ""), "");
    s.expect_delivery("d", "NotCurrent", "it has not started");
    let conditions = "[{type: FailureTarget, status: 'True'}, {type: Failed, status: 'True', reason: BackoffLimitExceeded}]";
    s.east.patch_status(
        "jobs/NS/migrate",
        &format!("{{startTime: '2026-01-01T00:00:00Z', conditions: {conditions}}}"),
    );
    s.expect_delivery("d", "Unhealthy", "BackoffLimitExceeded");
    s.east.delete("jobs/NS/migrate");
    s.expect_delivery("d", "Unhealthy", "has removed it");
    s.settle();
    s.restart_agent(0);
    s.settle();
    assert!(s.east.get("configmaps/NS/a").is_null() && s.east.get("jobs/NS/migrate").is_null());
}

#[test]
fn a_workload_that_is_not_ready_gives_the_clusters_own_reason() {
    let s = Scenario::start();
    s.hub.deployment("web");
    s.policy("p", "east", "{resources: [deployments], namespaces: [NS]}");
    s.expect_ready("p", 1);
    let failure = "[{type: ReplicaFailure, status: 'True', reason: FailedCreate, message: exceeded quota}]";
    s.east.patch_status(WEB, &format!("{{observedGeneration: 1, conditions: {failure}}}"));
    s.expect_condition("p", "Healthy", "message: '~exceeded quota'");

    s.east.object("v1", "ServiceAccount", "default", "", "");
    s.east.object("v1", "Pod", "web-1", "labels: {app: a}", "spec: {containers: [{name: c, image: i}]}");
    let unschedulable =
        "[{type: PodScheduled, status: 'False', reason: Unschedulable, message: no node fits}]";
    s.east.patch_status("pods/NS/web-1", &format!("{{conditions: {unschedulable}}}"));
    s.east.patch_status(WEB, "{replicas: 2, updatedReplicas: 2, conditions: null}");
    s.expect_condition("p", "Healthy", "message: '~pod web-1: Unschedulable: no node fits'");
    let waiting = "{name: c, image: i, imageID: '', ready: false, restartCount: 0, state: {waiting: {reason: ImagePullBackOff}}}";
    s.east.patch_status("pods/NS/web-1", &format!("{{conditions: null, containerStatuses: [{waiting}]}}"));
    s.expect_condition("p", "Healthy", "message: '~container c is in ImagePullBackOff'");
}
