//! Status that comes back to the hub.

use crate::scenario::{CONFIG_MAPS, Scenario};

const WEB: &str = "deployments/NS/web";
const SINGLETON: &str = "{resources: [deployments], namespaces: [NS], wantSingletonReportedState: true}";

fn marks(count: &str, marked: &str) -> String {
    format!(
        "metadata: {{labels: {{kubestellar.io/executing-count: {count}, managed-by.kubestellar.io/singletonstatus: {marked}}}}}"
    )
}

#[test]
fn singleton_status_is_returned_in_the_hubs_generations() {
    let s = Scenario::start();
    s.hub.deployment("web");
    for replicas in [3, 4] {
        s.hub.patch(WEB, &format!("spec: {{replicas: {replicas}}}"));
    }
    s.policy("p", "east", SINGLETON);
    s.east.expect(WEB, "metadata: {generation: 1}");
    s.east.patch_status(
        WEB,
        "{observedGeneration: 1, replicas: 4, updatedReplicas: 4, readyReplicas: 4, availableReplicas: 4}",
    );
    s.hub.expect(WEB, "{metadata: {generation: 3}, status: {observedGeneration: 3, readyReplicas: 4}}");
    s.hub.expect(WEB, &marks("'1'", "'true'"));
    s.hub.kubectl("--namespace NS rollout status deployment/web --timeout 30s");

    s.hub.patch(WEB, "spec: {replicas: 5}");
    s.east.expect(WEB, "metadata: {generation: 2}");
    s.east.patch_status(WEB, "{readyReplicas: 3, availableReplicas: 3}");
    s.hub.expect(WEB, "status: {observedGeneration: 3, readyReplicas: 3}");
    s.east.patch_status(WEB, "{observedGeneration: 2}");
    s.hub.expect(WEB, "status: {observedGeneration: 4}");
    // Neither the status nor its labels were sent back down.
    s.east.expect(WEB, "metadata: {generation: 2, labels: {kubestellar.io/executing-count: null}}");
}

#[test]
fn singleton_status_is_cleared_unless_exactly_one_cluster_is_asked() {
    let s = Scenario::start();
    s.hub.deployment("web");
    s.policy("p", "east", SINGLETON);
    s.policy("unflagged", "west", "{resources: [deployments], namespaces: [NS]}");
    s.expect_ready("p", 1);
    s.east.patch_status(WEB, "{replicas: 2}");
    s.hub.expect(WEB, "status: {replicas: 2}");

    s.policy("q", "west", SINGLETON);
    s.hub.expect(WEB, &format!("{{{}, status: {{replicas: null}}}}", marks("'2'", "null")));
    s.hub.expect("bindingpolicies/p", "status: {errors: ['~Deployment.apps/NS/web goes to 2']}");
    s.expect_ready("p", 1);

    s.hub.delete("bindingpolicies/q");
    s.hub.expect(WEB, "status: {replicas: 2}");
    s.hub.expect("bindingpolicies/p", "status: {errors: null}");
    s.hub.delete("bindingpolicies/p");
    s.hub.expect(WEB, "{metadata: {labels: null}, status: {replicas: null}}");
}

#[test]
fn status_reaches_a_kind_without_the_subresource_and_does_not_loop() {
    let s = Scenario::start();
    let widget = "widgets.NS.test/NS/w";
    for site in [&s.hub, &s.east] {
        site.define_widgets(false);
    }
    s.hub.object("NS.test/v1", "Widget", "w", "", "spec: {}");
    s.policy("p", "east", "{apiGroup: NS.test, wantSingletonReportedState: true}");
    s.expect_ready("p", 1);
    s.east.patch(widget, "status: {observedGeneration: 2, up: true}");
    let returned =
        s.hub.expect(widget, "{metadata: {generation: 2}, status: {observedGeneration: 2, up: true}}");
    s.settle();
    assert_eq!(s.hub.get(widget), returned);
}

#[test]
fn ready_counts_only_what_a_cluster_has_confirmed() {
    let mut s = Scenario::start();
    s.hub.config_map("a", "one");
    s.policy("nowhere", "north", CONFIG_MAPS);
    s.expect_condition(
        "nowhere",
        "Ready",
        "{status: 'False', reason: Unavailable, message: no cluster is selected}",
    );
    s.policy("p", "both", CONFIG_MAPS);
    s.expect_ready("p", 1);

    s.agents[1].stop();
    s.fleet.expect_connected("west", false);
    s.hub.expect("bindingpolicies/p", "status: {summary: {upToDate: 2, disconnected: 1}}");
    s.hub.config_map("a", "two");
    let behind = "status: {summary: {progress: 1/2}, problems: [{cluster: west, reason: Disconnected}]}";
    s.hub.expect("bindingpolicies/p", behind);
    s.expect_condition("p", "Ready", "{status: 'False', reason: Unavailable}");

    s.agents[1] = s.fleet.start_agent(s.west.api, &[]);
    s.expect_ready("p", 1);
    assert_eq!(s.west.get("configmaps/NS/a")["data"]["key"], "two");
}

#[test]
fn status_is_cleared_as_far_as_the_hub_allows() {
    let s = Scenario::start();
    let pod = "{metadata: {labels: {a: b}}, spec: {containers: [{name: c, image: i}]}}";
    s.hub.object(
        "apps/v1",
        "StatefulSet",
        "db",
        "labels: {app: a}",
        &format!("spec: {{selector: {{matchLabels: {{a: b}}}}, template: {pod}}}"),
    );
    s.hub.job("j");
    s.policy(
        "p",
        "east",
        "{resources: [statefulsets, jobs], namespaces: [NS], wantSingletonReportedState: true}",
    );
    s.expect_ready("p", 2);
    let returned = [
        ("statefulsets/NS/db", "{replicas: 1, collisionCount: 0}", "{replicas: 0}"),
        ("jobs/NS/j", "{active: 1, startTime: '2020-01-01T00:00:00Z'}", "{active: null}"),
    ];
    for (object, status, _) in returned {
        s.east.patch_status(object, status);
        s.hub.expect(object, &format!("status: {status}"));
    }
    s.hub.delete("bindingpolicies/p");
    for (object, _, cleared) in returned {
        s.hub.expect(object, &format!("{{metadata: {{labels: {{app: a, managed-by.kubestellar.io/singletonstatus: null}}}}, status: {cleared}}}"));
    }
}

#[test]
fn a_status_that_the_hub_refuses_is_named() {
    let s = Scenario::start();
    [&s.hub, &s.east].iter().for_each(|site| site.define_widgets(true));
    let schema = r#"[{"op":"add","path":"/spec/versions/0/schema/openAPIV3Schema/properties","value":{"status":{"type":"object","properties":{"up":{"type":"integer"}}}}}]"#;
    s.hub.kubectl(&format!("patch crd widgets.NS.test --type json --patch {schema}"));
    s.hub.object("NS.test/v1", "Widget", "w", "", "");
    s.policy("p", "east", "{apiGroup: NS.test, wantSingletonReportedState: true}");
    s.expect_ready("p", 1);
    s.east.patch_status("widgets.NS.test/NS/w", "{up: text}");
    s.hub.expect(
        "bindingpolicies/p",
        "status: {errors: ['~the hub refuses the status of Widget.NS.test/NS/w']}",
    );
    s.east.patch_status("widgets.NS.test/NS/w", "{up: 1}");
    s.hub.expect("bindingpolicies/p", "status: {errors: null}");
}

#[test]
fn a_controller_on_the_hub_that_fights_returned_status_is_named() {
    let s = Scenario::start();
    s.hub.deployment("web");
    s.policy("p", "east", SINGLETON);
    s.expect_ready("p", 1);
    s.east.patch_status(WEB, "{replicas: 2}");
    for round in 0..3 {
        s.hub.expect(WEB, "status: {replicas: 2}");
        assert!(!s.hub_process.log().contains("overwriting"), "after {round} rounds");
        s.hub.patch_status(WEB, "{replicas: 9}");
    }
    s.hub.expect(
        "bindingpolicies/p",
        "status: {errors: ['~NS/web: a controller on the hub keeps overwriting']}",
    );
    assert_eq!(s.hub_process.wait_for_log("overwriting")["object"], s.hub.fill("Deployment.apps/NS/web"));
}
