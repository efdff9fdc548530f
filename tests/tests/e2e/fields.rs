//! Changes that server-side apply alone cannot deliver, and fields that are left to others.

use serde_json::{Value, json};

use crate::{
    gitops::{component, inline},
    scenario::Scenario,
    workloads::{RBAC, WEB, edit, job, object, send, thing, things, web, webhook},
};

#[test]
fn fields_that_block_a_change_go_and_those_beside_them_stay() {
    let s = Scenario::start();
    let http = "livenessProbe: {httpGet: {port: 80}}";
    s.east.kubectl("create namespace NS");
    s.east.apply(&web("", http).replace("{name: web}", "{name: web, namespace: NS}"));
    let container = "/spec/template/spec/containers/0";
    edit(
        &s,
        WEB,
        json!([{"op": "add", "path": format!("{container}/livenessProbe/timeoutSeconds"), "value": 7}]),
    );
    let uid = s.east.get(WEB)["metadata"]["uid"].take();

    // Both collide with what is there, already at the adoption.
    let variable = "livenessProbe: {tcpSocket: {port: 80}}, env: [{name: A, value: a}]";
    send(&s, &[&web("strategy: {type: Recreate}", variable)]);
    let probe = "livenessProbe: {tcpSocket: {port: 80}, httpGet: null, timeoutSeconds: 7}";
    let wanted = format!(
        "metadata: {{uid: {uid}}}\nspec: {{strategy: {{type: Recreate, rollingUpdate: null}},
           template: {{spec: {{containers: [{{{probe}, env: [{{value: a, valueFrom: null}}, {{name: B}}]}}]}}}}}}"
    );
    let from = json!({"name": "A", "valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}});
    edit(
        &s,
        WEB,
        json!([{"op": "replace", "path": format!("{container}/env"), "value": [from, {"name": "B"}]}]),
    );
    s.east.expect(WEB, &wanted);

    // Content that is invalid by itself takes nothing.
    let both = "livenessProbe: {tcpSocket: {port: 80}, exec: {command: [x]}}";
    s.delivery("d", &component("c", &inline(&[&web("strategy: {type: Recreate}", both)]), "wait: false"), "");
    s.expect_delivery("d", "ApplyFailed", "more than 1 handler");
    s.east.expect(WEB, &wanted);
}

#[test]
fn what_others_wrote_is_not_removed_for_a_refused_edit_for_room_or_for_a_reference() {
    let s = Scenario::start();
    let secret = |size| object("v1", "Secret", "s", &format!("stringData: {{ours: {}}}", "a".repeat(size)));
    let with_volume = |name: &str, container: &str| {
        web("", container)
            .replace("containers:", &format!("volumes: [{{name: {name}, emptyDir: {{}}}}], containers:"))
    };
    let good = with_volume("logs", "resources: {requests: {memory: 1Mi}}");
    send(&s, &[&good, &secret(1)]);
    let theirs = "{metadata: {labels: {theirs: a}}, spec: {containers: [
        {name: c, resources: {limits: {cpu: '1', memory: 2Mi}}}, {name: side, image: i, volumeMounts: [{name: logs, mountPath: /l}]}]}}";
    let write = |object: String| {
        let flags = ["apply", "--server-side", "--field-manager=other", "-n", &s.east.namespace, "-f-"];
        s.east.api.try_kubectl(&flags, &object).unwrap();
    };
    write(object("apps/v1", "Deployment", "web", &format!("spec: {{template: {theirs}}}")));
    write(object("v1", "Secret", "s", &format!("data: {{theirs: {}}}", "YWFh".repeat(300_000))));

    for (objects, cause) in [
        ([with_volume("log", ""), secret(1)], "Not found"),
        ([good.replace("{labels: {app: a}}", "{labels: {app: typo}}"), secret(1)], "does not match"),
        ([good.clone(), secret(200_000)], "Secret"),
    ] {
        s.delivery("d", &component("c", &inline(&[&objects[0], &objects[1]]), "wait: false"), "");
        s.expect_delivery("d", "ApplyFailed", cause);
    }

    // Only the limit that is below the request collides.
    send(&s, &[&good.replace("1Mi", "3Mi"), &secret(2)]);
    s.east.expect(WEB, &format!("spec: {{template: {}}}", theirs.replace("2Mi", "null")));
    assert!(s.east.get("secrets/NS/s")["data"]["theirs"].is_string());
    let events = s.east.kubectl("--namespace NS get events --field-selector reason=FieldsRemoved");
    assert!(events.contains(r#"containers[{"name":"c"}].resources.limits.memory"#), "{events}");
}

#[test]
fn a_port_that_was_edited_by_hand_is_repaired_and_one_that_was_added_stays() {
    let s = Scenario::start();
    s.hub.object(
        "v1",
        "Service",
        "web",
        "",
        "spec: {ports: [{name: http, port: 80, nodePort: null}], type: NodePort}",
    );
    s.policy("p", "east", "{resources: [services], namespaces: [NS]}");
    s.expect_ready("p", 1);
    let ports = json!([{"name": "http", "port": 81}, {"name": "metrics", "port": 90}]);
    edit(&s, "services/NS/web", json!([{"op": "replace", "path": "/spec/ports", "value": ports}]));
    spokesync_tests::eventually(|| {
        let mut ports = Vec::from_iter(
            s.east.get("services/NS/web")["spec"]["ports"]
                .as_array()
                .unwrap()
                .iter()
                .map(|port| port["port"].as_u64()),
        );
        ports.sort();
        (ports == [Some(80), Some(90)]).then_some(()).ok_or(format!("{ports:?}"))
    });
}

#[test]
fn a_custom_resource_loses_only_the_nulls_that_its_schema_refuses_and_a_member_of_a_union() {
    let s = Scenario::start();
    let schema =
        "{type: object, x-kubernetes-validations: [{rule: 'has(self.a) != has(self.b)'}], properties: {
        a: {type: integer}, b: {type: integer}, list: {type: array, items: {type: string}},
        map: {type: object, properties: {c: {type: integer}}},
        values: {type: object, x-kubernetes-preserve-unknown-fields: true}}}";
    send(&s, &[&things(schema), &thing("{a: 1, list: null, values: {gone: null}}")]);
    let name = "things.NS.test/NS/t";
    let wanted = json!({"a": 1, "values": {"gone": null}});
    assert_eq!(s.east.get(name)["spec"], wanted);
    s.east.patch(name, "spec: {a: null, b: 2}");
    assert_eq!(s.east.expect(name, "spec: {a: 1}")["spec"], wanted);

    for (written, stored) in [("{c: 1}", json!({"c": 1})), ("{c: null}", json!({}))] {
        send(&s, &[&things(schema), &thing(&format!("{{a: 1, map: {written}}}"))]);
        assert_eq!(s.east.get(name)["spec"], json!({"a": 1, "map": stored}));
    }
}

#[test]
fn what_a_controller_fills_is_neither_written_nor_wiped() {
    let s = Scenario::start();
    let role = "clusterroles/NS";
    let hooks = "validatingwebhookconfigurations/NS";
    let rules =
        |resource: &str| format!("rules: [{{apiGroups: [''], resources: [{resource}], verbs: [get]}}]");
    let aggregated = format!(
        "aggregationRule: {{clusterRoleSelectors: [{{matchLabels: {{of: NS}}}}]}}, {}",
        rules("secrets")
    );
    s.hub.apply(&object(RBAC, "ClusterRole", "NS", &aggregated));
    s.policy("p", "east", "{resources: [clusterroles], objectNames: [NS]}");
    send(&s, &[&webhook(5)]);
    s.expect_ready("p", 1);
    assert_eq!(s.east.get(role)["rules"], Value::Null);

    s.east.patch(role, &rules("configmaps"));
    edit(&s, hooks, json!([{"op": "add", "path": "/webhooks/0/clientConfig/caBundle", "value": "Y2E="}]));
    s.hub.patch(role, "metadata: {labels: {edited: 'yes'}}");
    send(&s, &[&webhook(6)]);
    s.east.expect(role, "metadata: {labels: {edited: 'yes'}}\nrules: [{resources: [configmaps]}]");
    s.east.expect(hooks, "webhooks: [{timeoutSeconds: 6, clientConfig: {caBundle: Y2E=}}]");
    assert!(!s.deeds().iter().any(|deed| deed.starts_with("repaired")), "{:?}", s.deeds());
}

#[test]
fn an_autoscaler_that_comes_later_finds_the_replicas_as_they_were() {
    let s = Scenario::start();
    let autoscaler = |name: &str, target: &str| {
        let spec = format!("spec: {{maxReplicas: 9, scaleTargetRef: {{{target}}}}}");
        object("autoscaling/v2", "HorizontalPodAutoscaler", name, &spec)
    };
    let definition = things("{type: object, x-kubernetes-preserve-unknown-fields: true}");
    send(&s, &[&web("replicas: 5", ""), &definition, &thing("{replicas: 5}")]);
    let stages = [
        inline(&[&web("minReadySeconds: 1", ""), &definition, &thing("{a: 1}")]),
        inline(&[&autoscaler("t", "apiVersion: NS.test/v1, kind: Thing, name: t")]),
    ];
    s.delivery("d", &component("c", &stages.join(","), "wait: false"), "");
    s.expect_compliant("d");
    assert_eq!(s.east.expect(WEB, "spec: {minReadySeconds: 1}")["spec"]["replicas"], 5);
    assert_eq!(s.east.get("things.NS.test/NS/t")["spec"], json!({"a": 1, "replicas": 5}));

    let on_the_hub =
        |yaml: &str| s.hub.api.try_kubectl(&["apply", "-n", &s.hub.namespace, "-f-"], yaml).unwrap();
    on_the_hub(&web("replicas: 5", ""));
    s.policy("p", "west", "{resources: [deployments, horizontalpodautoscalers], namespaces: [NS]}");
    s.expect_ready("p", 1);
    let target = "apiVersion: apps/v1, kind: Deployment, name: web";
    on_the_hub(&format!("{}---\n{}", web("minReadySeconds: 1", ""), autoscaler("web", target)));
    assert_eq!(s.west.expect(WEB, "spec: {minReadySeconds: 1}")["spec"]["replicas"], 5);
}

#[test]
fn force_knows_the_servers_ways_to_say_immutable() {
    let s = Scenario::start();
    for (word, number) in [("a", 1), ("b", 2)] {
        let role_ref = format!("roleRef: {{apiGroup: rbac.authorization.k8s.io, kind: Role, name: {word}}}");
        send(
            &s,
            &[
                &object(
                    "storage.k8s.io/v1",
                    "StorageClass",
                    "NS",
                    &format!("provisioner: {word}.test, parameters: {{a: {word}}}"),
                ),
                &object("scheduling.k8s.io/v1", "PriorityClass", "NS", &format!("value: {number}")),
                &object("node.k8s.io/v1", "RuntimeClass", "NS", &format!("handler: {word}")),
                &object(
                    "networking.k8s.io/v1",
                    "IngressClass",
                    "NS",
                    &format!("spec: {{controller: a.test/{word}}}"),
                ),
                &object(RBAC, "RoleBinding", "r", &role_ref),
                &object("v1", "Secret", "s", &format!("type: a.test/{word}")),
                &object("v1", "ConfigMap", "m", &format!("immutable: true, data: {{a: {word}}}")),
                &job("j", "").replace("image: i", &format!("image: {word}")),
                &web("", "").replace("app: a", &format!("app: {word}")),
                &web(&format!("serviceName: {word}"), "").replace("Deployment", "StatefulSet"),
            ],
        );
    }
    assert_eq!(s.deeds().iter().filter(|deed| deed.starts_with("deleted")).count(), 10);
}
