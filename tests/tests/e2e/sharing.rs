//! Sharing a cluster with its operators, its controllers and its admission.

use crate::scenario::{CONFIG_MAPS, Scenario};

const A: &str = "configmaps/NS/a";
const WEB: &str = "deployments/NS/web";
const DEPLOYMENTS: &str = "{resources: [deployments], namespaces: [NS]}";

#[test]
fn an_autoscaler_keeps_its_replicas_for_as_long_as_it_is_there() {
    let s = Scenario::start();
    s.hub.deployment("web");
    s.policy("p", "east", DEPLOYMENTS);
    s.expect_ready("p", 1);
    let target = "scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: web}";
    s.east.object(
        "autoscaling/v2",
        "HorizontalPodAutoscaler",
        "web",
        "",
        &format!("spec: {{{target}, maxReplicas: 9}}"),
    );
    s.settle();

    // Handing the field over, while it is still ours alone, does not reset it.
    s.hub.control(
        "CustomTransform",
        "t",
        "{apiGroup: apps, resource: deployments, remove: [$.spec.replicas]}",
    );
    s.hub.expect("customtransforms/t", "status: {observedGeneration: 1}");
    s.hub.kubectl("--namespace NS label deployment web edit=1");
    s.east.expect(WEB, "{metadata: {labels: {edit: '1'}}, spec: {replicas: 2}}");
    s.hub.delete("customtransforms/t");

    s.east.kubectl("--namespace NS scale deployment web --replicas 7");
    s.hub.kubectl("--namespace NS label --overwrite deployment web edit=2");
    s.east.expect(WEB, "{metadata: {labels: {edit: '2'}}, spec: {replicas: 7}}");
    s.east.kubectl("--namespace NS scale deployment web --replicas 8");
    let scaled = s.east.get(WEB);
    s.settle();
    assert_eq!(s.east.get(WEB), scaled);

    s.east.delete("horizontalpodautoscalers/NS/web");
    s.east.expect(WEB, "spec: {replicas: 2}");
}

#[test]
fn ignored_fields_are_written_once_and_then_left_to_the_cluster() {
    let s = Scenario::start();
    let ignoring = "annotations: {spokesync.io/ignore-drift: '/data/theirs, /data/untouched'}";
    s.hub.object("v1", "ConfigMap", "a", ignoring, "data: {theirs: first, untouched: first, key: one}");
    s.policy("p", "east", CONFIG_MAPS);
    s.expect_ready("p", 1);
    s.east.patch(A, "data: {theirs: local, key: local}");
    s.east.expect(A, "data: {theirs: local, key: one}");
    s.hub.patch(A, "data: {theirs: second, untouched: second, key: two}");
    s.east.expect(A, "data: {theirs: local, untouched: first, key: two}");
}

#[test]
fn adoption_takes_over_earlier_managers_fields_unless_it_is_disabled() {
    let s = Scenario::start();
    s.east.kubectl("create namespace NS");
    s.east.object("v1", "ConfigMap", "a", "", "data: {shared: x, theirs: x}");
    s.east.config_map("refused", "theirs");
    s.hub.object("v1", "ConfigMap", "a", "", "data: {shared: x}");
    s.hub.object(
        "v1",
        "ConfigMap",
        "refused",
        "annotations: {spokesync.io/adopt: disabled}",
        "data: {key: ours}",
    );
    s.policy("p", "east", CONFIG_MAPS);
    s.hub.expect(
        "bindingpolicies/p",
        "status: {problems: [{object: ConfigMap/NS/refused, reason: Conflict}]}",
    );
    s.east.expect(A, "metadata: {labels: {spokesync.io/managed: 'true'}}");
    s.hub.patch(A, "data: {shared: null}");
    s.east.expect(A, "data: {shared: null, theirs: x}");
    s.east.expect_value("refused", "theirs");
    s.east.delete("configmaps/NS/refused");
    s.east.expect_value("refused", "ours");
}

#[test]
fn an_object_is_replaced_only_if_asked_if_it_is_ours_and_if_its_successor_is_accepted() {
    let mut s = Scenario::start();
    let replace = "annotations: {spokesync.io/replace: enabled}";
    let create = |s: &Scenario, value: &str| {
        for (name, metadata) in [("a", replace), ("b", ""), ("c-theirs", replace), ("d-refused", replace)] {
            s.hub.object(
                "v1",
                "ConfigMap",
                name,
                metadata,
                &format!("immutable: true, data: {{key: {value}}}"),
            );
        }
    };
    s.east.kubectl("create namespace NS");
    s.east.object("v1", "ConfigMap", "c-theirs", "", "immutable: true, data: {key: one}");
    create(&s, "one");
    s.policy("p", "east", CONFIG_MAPS);
    s.expect_ready("p", 4);
    let rule = "{apiGroups: [''], apiVersions: [v1], operations: [CREATE], resources: [configmaps]}";
    let spec = format!(
        "spec: {{matchConstraints: {{resourceRules: [{rule}]}}, validations: [{{expression: \"!object.metadata.name.endsWith('refused')\"}}]}}"
    );
    let admission = "admissionregistration.k8s.io/v1";
    s.east.object(admission, "ValidatingAdmissionPolicy", "NS", "", &spec);
    s.east.object(
        admission,
        "ValidatingAdmissionPolicyBinding",
        "NS",
        "",
        "spec: {policyName: NS, validationActions: [Deny]}",
    );
    spokesync_tests::eventually(|| {
        let probe = s.east.api.try_kubectl(&["create", "configmap", "refused", "--dry-run=server"], "");
        probe.map_or(Ok(()), Err)
    });

    // An immutable object must be deleted on the hub too, which the cluster is not to see.
    s.hub_process.stop();
    s.hub.kubectl("--namespace NS delete configmaps --all");
    create(&s, "two");
    s.hub_process = s.fleet.start_hub(&[]);
    s.east.expect_value("a", "two");
    let problems =
        "[{object: ~NS/b, message: ~immutable}, {object: ~theirs, message: ~immutable}, {message: ~denied}]";
    s.hub.expect("bindingpolicies/p", &format!("status: {{problems: {problems}}}"));
    for name in ["b", "c-theirs", "d-refused"] {
        s.east.expect_value(name, "one");
    }
}

#[test]
fn a_suspension_from_either_side_stops_writes_and_is_reported() {
    let mut s = Scenario::start();
    s.hub.config_map("a", "one");
    s.policy("p", "east", CONFIG_MAPS);
    s.expect_ready("p", 1);
    let home = format!("namespaces/{}", s.fleet.namespace);
    let annotate = |value: &str| format!("metadata: {{annotations: {{spokesync.io/suspend: {value}}}}}");
    for (object, place) in [(A, "object"), (home.as_str(), "namespace")] {
        s.east.patch(object, &annotate("'true'"));
        if object == home {
            s.hub
                .expect("workloadclusters/east", "status: {conditions: [{}, {reason: ReconcilePaused}, {}]}");
        }
        s.east.patch(A, "data: {key: local}");
        s.expect_condition("p", "Ready", &format!("{{reason: ReconcilePaused, message: ~{place}}}"));
        assert_eq!(s.east.get(A)["data"]["key"], "local");
        s.east.patch(object, &annotate("null"));
        s.east.expect_value("a", "one");
    }

    s.hub.patch("workloadclusters/east", "spec: {suspend: true}");
    s.hub.config_map("a", "two");
    s.expect_condition("p", "Ready", "{reason: ReconcilePaused, message: ~spec.suspend}");
    s.restart_agent(0);
    s.fleet.expect_connected("east", true);
    assert_eq!(s.east.get(A)["data"]["key"], "one");
    s.hub.patch("workloadclusters/east", "spec: {suspend: false}");
    s.east.expect_value("a", "two");
}

#[test]
fn a_writer_that_keeps_changing_a_field_is_named() {
    let s = Scenario::start();
    s.hub.config_map("a", "one");
    s.policy("p", "east", CONFIG_MAPS);
    s.expect_ready("p", 1);
    for _ in 0..13 {
        s.east.expect_value("a", "one");
        s.east.patch(A, "data: {key: mine}");
    }
    s.hub.expect(
        "bindingpolicies/p",
        "status: {problems: [{reason: Contested, message: ~kubectl-patch changes .data.key}]}",
    );
    s.east.expect_value("a", "one");
    s.expect_ready("p", 1);
}

#[test]
fn what_admission_rewrites_is_no_drift() {
    let mut s = Scenario::start();
    // Built-in admission changes a Pod as a mutating webhook would: it adds a volume, and tolerations.
    s.east.kubectl("create namespace NS");
    for site in [&s.hub, &s.east] {
        site.kubectl("--namespace NS create serviceaccount default");
    }
    s.east.object(
        "v1",
        "LimitRange",
        "defaults",
        "",
        "spec: {limits: [{type: Container, default: {cpu: 1}}]}",
    );
    s.hub.object("v1", "Pod", "p", "", "spec: {containers: [{name: c, image: i}]}");
    s.policy("p", "east", "{resources: [pods], namespaces: [NS]}");
    s.east.expect("pods/NS/p", "spec: {containers: [{resources: {limits: {cpu: '1'}}}]}");
    s.expect_ready("p", 1);
    let writes = s.east.api.writes("pods");
    s.restart_agent(0);
    s.settle();
    assert_eq!(s.east.api.writes("pods"), writes);
}

#[test]
fn a_job_that_its_ttl_has_removed_does_not_run_again() {
    let mut s = Scenario::start();
    let job = "jobs/NS/j";
    s.hub.job("j");
    s.hub.patch(job, "spec: {ttlSecondsAfterFinished: 0}");
    s.policy("p", "east", "{resources: [jobs], namespaces: [NS]}");
    s.expect_ready("p", 1);
    // One that has not finished is repaired like any object.
    s.east.delete(job);
    s.east.expect(job, "{}");

    let _controllers = s.fleet.lab.run_controllers(s.east.api, "ttl-after-finished,garbagecollector");
    let now = "'2020-01-01T00:00:00Z'";
    let conditions = ["SuccessCriteriaMet", "Complete"]
        .map(|name| format!("{{type: {name}, status: 'True', lastTransitionTime: {now}}}"));
    s.east.patch_status(
        job,
        &format!("{{startTime: {now}, completionTime: {now}, conditions: [{}]}}", conditions.join(", ")),
    );
    s.east.expect_gone(job);
    s.settle();
    s.restart_agent(0);
    s.settle();
    s.expect_ready("p", 1);
    assert!(s.east.get(job).is_null());
}

#[test]
fn a_terminating_namespace_is_waited_for() {
    let s = Scenario::start();
    s.east.kubectl("create namespace NS");
    s.east.delete("namespaces/NS");
    s.hub.config_map("a", "one");
    s.policy("p", "east", CONFIG_MAPS);
    s.hub.expect("bindingpolicies/p", "status: {problems: [{message: ~being terminated}]}");
    let finalize = format!("/api/v1/namespaces/{}/finalize", s.east.namespace);
    let emptied =
        serde_json::json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": s.east.namespace}});
    s.east
        .api
        .try_kubectl(&["replace", "--raw", &finalize, "--filename", "-"], &emptied.to_string())
        .unwrap();
    s.expect_ready("p", 1);
}

#[test]
fn a_kind_is_followed_into_its_next_version() {
    let mut s = Scenario::start();
    let crd = "customresourcedefinitions/widgets.NS.test";
    let widget = "widgets.NS.test/NS/w";
    let version = |name: &str, storage: bool| {
        let schema = "{openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}}";
        format!("{{name: {name}, served: true, storage: {storage}, schema: {schema}}}")
    };
    let [both, only_new] =
        [format!("{}, {}", version("v1", false), version("v2", true)), version("v2", true)];
    [&s.hub, &s.east, &s.west].iter().for_each(|site| site.define_widgets(false));
    s.hub.object("NS.test/v1", "Widget", "w", "", "spec: {size: 1}");
    s.policy("p", "both", "{apiGroup: NS.test}");
    s.expect_ready("p", 1);
    let uid = s.east.get(widget)["metadata"]["uid"].take();

    s.agents[1].stop();
    for site in [&s.east, &s.west, &s.hub] {
        site.patch(crd, &format!("spec: {{versions: [{both}]}}"));
        site.kubectl("--namespace NS annotate widgets.v1.NS.test w stored=anew");
        site.patch_status(crd, "{storedVersions: [v2]}");
        site.patch(crd, &format!("spec: {{versions: [{only_new}]}}"));
    }
    let in_v2 = |site: &crate::scenario::Site| {
        site.api.try_kubectl(&["get", "--raw", &site.fill("/apis/NS.test/v2/namespaces/NS/widgets/w")], "")
    };
    spokesync_tests::eventually(|| {
        let patch = [
            "patch",
            "--namespace",
            &s.hub.namespace,
            &s.hub.fill("widgets.v2.NS.test"),
            "w",
            "--type=merge",
            r#"-p={"spec":{"size":2}}"#,
        ];
        s.hub.api.try_kubectl(&patch, "")?;
        let found = in_v2(&s.east)?;
        (found.contains(r#""size":2"#) && found.contains(uid.as_str().unwrap())).then_some(()).ok_or(found)
    });

    // West's agent knows the kind only in a version that is gone, and still finds what to prune.
    s.hub.delete("bindingpolicies/p");
    s.agents[1] = s.fleet.start_agent(s.west.api, &[]);
    for site in s.both() {
        spokesync_tests::eventually(|| in_v2(site).map_or(Ok(()), Err));
    }
}
