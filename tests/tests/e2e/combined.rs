//! StatusCollectors and CombinedStatus.

use crate::scenario::Scenario;

/// The name of the CombinedStatus, in `namespace`.
fn combined(s: &Scenario, namespace: &str, object: &str, owner: &str) -> String {
    let [object, owner] =
        [object, owner].map(|name| s.hub.get(name)["metadata"]["uid"].as_str().unwrap().to_owned());
    format!("combinedstatuses/{namespace}/{object}.{owner}")
}

#[test]
fn results_follow_reports_the_object_the_collectors_and_the_destinations() {
    let mut s = Scenario::start();
    let object = "deployments/NS/counted";
    s.example("combined-status");
    s.expect_ready("counted", 1);
    s.east.patch_status(object, "{replicas: 3, readyReplicas: 3, availableReplicas: 3}");
    s.west.patch_status(object, "{unavailableReplicas: 3}");
    let status = combined(&s, "NS", object, "bindingpolicies/counted");
    let expected = "
        metadata:
          labels: {status.kubestellar.io/api-group: apps, status.kubestellar.io/binding-policy: counted}
          ownerReferences: [{apiVersion: apps/v1, kind: Deployment, name: counted}]
        results:
          - name: by-health
            columnNames: [full, clusters]
            rows:
              - columns: [{type: Bool, bool: false}, {type: Number, float: '1'}]
              - columns: [{type: Bool, bool: true}, {type: Number, float: '1'}]
          - {name: short, rows: [{columns: [{string: west}, {float: '3'}]}]}";
    let stored = s.hub.expect(&status, expected);
    let table = s.hub.kubectl("--namespace NS get combinedstatuses --no-headers");
    assert_eq!(
        table.split_whitespace().skip(1).collect::<Vec<_>>(),
        ["apps", "deployments", &s.hub.namespace, "counted", "counted"]
    );
    s.expect_condition(
        "counted",
        "StatusCollectorsAvailable",
        "{status: 'True', message: All StatusCollector(s) are available}",
    );

    s.restart_hub();
    s.settle();
    assert_eq!(s.hub.get(&status), stored);
    s.hub.delete(&status);
    s.hub.expect(&status, expected);

    s.hub.patch(object, "spec: {replicas: 4}");
    s.hub.expect(&status, "results: [{rows: [{columns: [{bool: false}, {float: '2'}]}]}, {}]");
    s.hub.kubectl("label wec west env-");
    s.hub.expect(&status, "results: [{rows: [{columns: [{bool: false}, {float: '1'}]}]}, {rows: null}]");

    s.hub.patch("statuscollectors/short", "spec: {filter: nothing}");
    s.hub.expect("statuscollectors/short", "status: {observedGeneration: 2, errors: ['~spec.filter']}");
    s.hub.delete("statuscollectors/by-health");
    s.hub.expect(&status, "results: null");
    s.expect_condition(
        "counted",
        "StatusCollectorsAvailable",
        "{status: 'False', message: 'Missing StatusCollector(s) [by-health short]'}",
    );
    s.expect_ready("counted", 1);

    s.hub_process.stop();
    s.hub.delete("bindingpolicies/counted");
    s.hub_process = s.fleet.start_hub(&[]);
    s.hub.expect_gone(&status);
}

#[test]
fn a_collector_can_be_added_later_reads_no_secret_and_covers_cluster_scoped_objects() {
    let s = Scenario::start();
    s.hub.object("v1", "Secret", "db", "", "stringData: {password: hunter2}");
    let clauses = |more: &str| {
        format!("{{objectNames: [NS], {more}}}, {{resources: [secrets], namespaces: [NS], {more}}}")
    };
    s.policy("p", "both", &clauses(""));
    s.expect_ready("p", 2);
    s.hub.control(
        "StatusCollector",
        "all",
        "{select: [{name: o, def: obj}, {name: s, def: returned.status}], limit: 1}",
    );
    s.hub.control(
        "StatusCollector",
        "sum",
        "{combinedFields: [{name: total, type: SUM, subject: obj.kind}]}",
    );
    s.policy("p", "both", &clauses("statusCollectors: [sum, all]"));

    let of_namespace = combined(&s, "kubestellar-report", "namespaces/NS", "bindingpolicies/p");
    let row = "{columns: [{object: {kind: Namespace, status: null}}, {object: {phase: Active}}]}";
    s.hub.expect(
        &of_namespace,
        &format!("results: [{{rows: [{row}]}}, {{aggregationErrors: [{{error: ~east}}]}}]"),
    );
    let of_secret = s
        .hub
        .expect(&combined(&s, "NS", "secrets/NS/db", "bindingpolicies/p"), "results: [{}, {}]")
        .to_string();
    assert!(
        of_secret.contains("Opaque") && !of_secret.contains("hunter2") && !of_secret.contains("aHVudGVyMg")
    );
    s.hub.expect("bindingpolicies/p", "status: {errors: ['~column total of collector sum']}");

    s.policy("p", "both", &clauses(""));
    s.hub.expect_gone(&of_namespace);
    s.hub.expect("bindingpolicies/p", "status: {errors: null}");
}

#[test]
fn a_burst_of_reports_is_coalesced_and_its_last_value_lands() {
    let s = Scenario::start();
    s.hub.deployment("web");
    s.hub.control(
        "StatusCollector",
        "c",
        "{combinedFields: [{name: most, type: MAX, subject: returned.status.replicas}]}",
    );
    s.policy("p", "east", "{resources: [deployments], namespaces: [NS], statusCollectors: [c]}");
    s.expect_ready("p", 1);
    let before = s.hub.api.writes("combinedstatuses");
    let started = std::time::Instant::now();
    let deployments = spokesync_runtime::ResourceType::new("apps", "v1", "Deployment", "deployments");
    let name = spokesync_runtime::Name::new(&s.east.namespace, "web");
    for replicas in 1..=200 {
        let patch = spokesync_runtime::Patch::Merge(serde_json::json!({"status": {"replicas": replicas}}));
        spokesync_tests::block_on(s.east.api.kube.patch_status(&deployments, &name, patch)).unwrap();
    }
    let status = combined(&s, "NS", "deployments/NS/web", "bindingpolicies/p");
    s.hub.expect(&status, "results: [{rows: [{columns: [{float: '200'}]}]}]");
    // However slow the machine, two writes are at least 50 ms apart.
    assert!(s.hub.api.writes("combinedstatuses") - before <= 2.0 + started.elapsed().as_secs_f64() * 20.0);
}
