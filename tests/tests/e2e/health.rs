//! Health and aggregated status, as Kubernetes' own controllers make them.

use spokesync_tests::eventually;

use crate::scenario::{Scenario, Site};

/// Says of a Pod what its kubelet would.
fn set_pod_status(site: &Site, selector: &str, status: &str) {
    let pod = eventually(|| {
        let pods = site.kubectl(&format!("--namespace NS get pods --selector {selector} --output name"));
        pods.trim().strip_prefix("pod/").map(String::from).ok_or(format!("no Pod has {selector}"))
    });
    site.patch_status(&format!("pods/NS/{pod}"), status);
}

#[test]
fn real_controllers_make_the_health_and_the_aggregated_status() {
    let mut s = Scenario::start();
    let controllers = "deployment,replicaset,job,serviceaccount";
    let _controllers = s.both().map(|site| s.fleet.lab.run_controllers(site.api, controllers));
    let api = "deployments/NS/api";
    let migrate = "jobs/NS/migrate";
    let run = |site| {
        set_pod_status(site, "run=api", "{phase: Running, conditions: [{type: Ready, status: 'True'}]}");
        set_pod_status(site, "job-name=migrate", "{phase: Succeeded}");
    };
    s.example("aggregated-status");
    s.expect_ready("fleet", 2);

    run(&s.east);
    s.east.expect(migrate, "status: {succeeded: 1}");
    s.hub.expect("bindingpolicies/fleet", "status: {summary: {healthy: 1}}");
    s.expect_condition(
        "fleet",
        "Healthy",
        "{status: 'False', message: '~Deployment.apps/NS/api on west: availableReplicas is 0 of 1'}",
    );
    s.hub.expect(api, "
        metadata: {labels: {managed-by.kubestellar.io/multiwecstatus: 'true', kubestellar.io/executing-count: null}}
        status:
          {observedGeneration: 1, replicas: 1, availableReplicas: null, unavailableReplicas: 1,
           conditions: [{type: Available, status: 'False', reason: MinimumReplicasUnavailable}, {type: Progressing}]}");
    s.hub.expect(
        migrate,
        "status: {startTime: '~Z', succeeded: null, completionTime: null, conditions: null}",
    );

    run(&s.west);
    s.expect_condition("fleet", "Healthy", "{status: 'True', reason: Available}");
    s.hub.kubectl("--namespace NS rollout status deployment/api --timeout 60s");
    s.hub.kubectl("--namespace NS wait --for=condition=Complete job/migrate --timeout 60s");
    s.hub.expect("bindingpolicies/fleet", "status: {errors: null}");

    s.agents[1].stop();
    s.expect_condition("fleet", "Healthy", "{status: Unknown}");
    s.hub.expect(api, "status: {availableReplicas: 1}");
    s.hub.delete("bindingpolicies/fleet");
    s.hub.expect(api, "metadata: {labels: null}");
    s.hub.expect(migrate, "metadata: {labels: {managed-by.kubestellar.io/multiwecstatus: null}}");
}

#[test]
fn any_kind_is_judged_by_its_standard_conditions() {
    let s = Scenario::start();
    [&s.hub, &s.east].iter().for_each(|site| site.define_widgets(true));
    s.hub.object("NS.test/v1", "Widget", "w", "", "");
    s.policy("p", "east", "{apiGroup: NS.test}");
    s.expect_condition("p", "Healthy", "{status: 'True'}");
    s.expect_ready("p", 1);
    s.east.patch_status(
        "widgets.NS.test/NS/w",
        "{conditions: [{type: Ready, status: 'False', message: no power}]}",
    );
    s.expect_condition("p", "Healthy", "{status: 'False', message: '~on east: Ready is False: no power'}");
    s.expect_ready("p", 1);
    assert!(s.hub.get("widgets.NS.test/NS/w")["status"].is_null());
}
