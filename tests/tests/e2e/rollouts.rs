//! Staged rollouts. `east` is the canary, and `west` the rest. A Deployment is healthy when a test says so.

use serde_json::Value;
use spokesync_tests::eventually;

use crate::{
    commands::Transcript,
    gitops::{component, config_map, inline},
    rendering::WIDGETS,
    scenario::{CONFIG_MAPS, Scenario, Site},
};

const CANARY: &str = "steps: [{name: canary, clusterSelectors: [{matchLabels: {side: east}}]}]";
const POLICY: &str = "bindingpolicies/p";
/// A ConfigMap is ready unless it says `bad`, and someone on the cluster can let that pass.
const READINESS: &str =
    "readiness: [{target: {kind: ConfigMap}, readyIf: \"data.key != 'bad' || 'pardon' in data\"}]";

fn staged_policy(s: &Scenario, name: &str, clauses: &str, more: &str) {
    let spec = format!("{{clusterSelectors: [{{}}], downsync: [{clauses}], rollout: {{{CANARY}, {more}}}}}");
    s.hub.control("BindingPolicy", name, &spec);
}

fn staged_delivery(s: &Scenario, name: &str, components: &str, more: &str) {
    let spec = format!(
        "spec: {{clusterSelectors: [{{}}], components: [{components}], rollout: {{{CANARY}, {more}}}}}"
    );
    s.put("spokesync.io/v1alpha1", "Delivery", name, &spec);
}

fn map(name: &str, value: &str) -> String {
    component(name, &inline(&[&config_map(name, value)]), READINESS)
}

#[track_caller]
fn expect_rollout(s: &Scenario, owner: &str, pattern: &str) -> Value {
    s.hub.expect(owner, &format!("status: {{rollout: {{undecided: null, {pattern}}}}}"))["status"]["rollout"]
        .take()
}

/// Shortens the deadline only once the rollout is stuck, so that no slow machine fails a good revision.
fn set_deadline(s: &Scenario, owner: &str, deadline: &str) {
    s.hub.patch(owner, &format!("spec: {{rollout: {{progressDeadline: {deadline}}}}}"));
}

fn set_image(s: &Scenario, image: &str) {
    s.hub.kubectl(&format!("--namespace NS set image deployment/web c={image}"));
}

#[track_caller]
fn expect_image(site: &Site, image: &str) -> Value {
    site.expect(
        "deployments/NS/web",
        &format!("spec: {{template: {{spec: {{containers: [{{image: {image}}}]}}}}}}"),
    )
}

#[track_caller]
fn make_healthy(site: &Site, image: &str) {
    let generation = &expect_image(site, image)["metadata"]["generation"];
    let counts = "replicas: 2, updatedReplicas: 2, readyReplicas: 2, availableReplicas: 2";
    let conditions = "[{type: Available, status: 'True'}, {type: Progressing, status: 'True', reason: NewReplicaSetAvailable}]";
    site.patch_status(
        "deployments/NS/web",
        &format!("{{observedGeneration: {generation}, {counts}, conditions: {conditions}}}"),
    );
}

/// The policy `p` has brought the Deployment `web` and the ConfigMaps `a` and `old` to both clusters.
fn shop(more: &str) -> Scenario {
    let s = Scenario::start();
    s.hub.deployment("web");
    ["a", "old"].iter().for_each(|name| s.hub.config_map(name, "one"));
    staged_policy(&s, "p", &format!("{CONFIG_MAPS}, {{resources: [deployments], namespaces: [NS]}}"), more);
    s.both().iter().for_each(|site| make_healthy(site, "i"));
    expect_rollout(&s, POLICY, "state: Complete, updated: 2");
    s
}

#[test]
fn a_policy_goes_step_by_step_halts_at_its_canary_and_keeps_its_place_through_a_restart() {
    let mut s = shop("");
    set_image(&s, "two");
    expect_image(&s.east, "two");
    let before = expect_rollout(&s, POLICY, "state: Progressing, step: canary, updated: 0");
    s.restart_hub();
    s.west.patch("configmaps/NS/a", "data: {key: drifted}");
    s.west.expect_value("a", "one");
    s.settle();
    assert_eq!(expect_rollout(&s, POLICY, ""), before);
    expect_image(&s.west, "i");
    let mut transcript = Transcript::default();
    transcript.run(&s, "rollout status bp/p --watch=false");

    set_deadline(&s, POLICY, "1s");
    s.expect_condition(
        "p",
        "Ready",
        "message: '~has halted at step canary: east has failed: Deployment.apps/NS/web'",
    );
    transcript.run(&s, "rollout status bp/p");
    assert!(s.fleet.cli("status").unwrap().starts_with("Halted: policy p"));
    assert_eq!(s.hub_process.metric("spokesync_hub_rollouts{state=\"Halted\"}"), 1.0);
    s.hub.expect("workloadclusters/east", "status: {units: [{reason: ProgressDeadlineExceeded}]}");
    set_deadline(&s, POLICY, "1h");
    s.restart_hub();
    s.settle();
    expect_rollout(&s, POLICY, "state: Halted, failed: 1");
    expect_image(&s.west, "i");

    make_healthy(&s.east, "two");
    expect_image(&s.west, "two");
    // The canary's success is on record, so it need not be there.
    s.agents[0].stop();
    s.fleet.expect_connected("east", false);
    s.restart_hub();
    make_healthy(&s.west, "two");
    expect_rollout(&s, POLICY, "state: Complete");
    s.policy("plain", "both", "{resources: [secrets], namespaces: [NS]}");
    for line in
        ["status bp/p", "retry bp/p", "pause bp/p", "resume bp/p", "pause bp/plain", "status wec/east"]
    {
        transcript.run(&s, &format!("rollout {line}"));
    }
    s.hub.kubectl("label wec east side=typo --overwrite");
    expect_rollout(&s, POLICY, "steps: [{name: canary, clusters: 0}, {}]");
    eventually(|| {
        s.fleet.cli("status").and_then(|text| {
            text.contains("step canary of its rollout has no cluster").then_some(()).ok_or(text)
        })
    });
    transcript.check("rollout");
}

#[test]
fn a_policy_is_rolled_back_whole_and_stays_so_until_it_is_retried_or_changed() {
    let mut s = shop("onFailure: Rollback");
    s.fleet.cli("rollout pause bp/p").unwrap();
    expect_rollout(&s, POLICY, "state: Paused");
    set_image(&s, "bad");
    s.hub.config_map("a", "two");
    s.hub.config_map("new", "two");
    s.hub.delete("configmaps/NS/old");
    s.settle();
    s.east.expect_value("a", "one");
    s.expect_condition("p", "Ready", "reason: ReconcilePaused");
    s.fleet.cli("rollout resume bp/p").unwrap();
    s.east.expect_value("new", "two");
    s.east.expect_gone("configmaps/NS/old");

    // What it goes back to must outlast the agent.
    s.restart_agent(0);
    s.settle();
    set_deadline(&s, POLICY, "1s");
    expect_rollout(&s, POLICY, "state: RolledBack, message: '~rolled back: east'");
    set_deadline(&s, POLICY, "1h");
    expect_image(&s.east, "i");
    ["a", "old"].iter().for_each(|name| drop(s.east.expect_value(name, "one")));
    s.east.expect_gone("configmaps/NS/new");
    for line in ["explain cm/new -n NS", "explain bp/p", "wait bp/p --timeout 0s"] {
        spokesync_tests::eventually(|| {
            let said = s.fleet.cli(&s.hub.fill(line)).unwrap_or_else(|error| error);
            said.contains("the rollout was rolled back").then_some(()).ok_or(said)
        });
    }

    s.restart_hub();
    s.restart_agent(0);
    s.east.patch("configmaps/NS/a", "data: {key: drifted}");
    s.east.expect_value("a", "one");
    s.settle();
    s.both().iter().for_each(|site| drop(expect_image(site, "i")));
    let file = s.folder().join("backup");
    s.fleet.cli(&format!("backup {}", file.display())).unwrap();
    let saved =
        std::io::read_to_string(flate2::read::GzDecoder::new(std::fs::File::open(file).unwrap())).unwrap();
    assert!(saved.contains(r#""paused":true"#), "a restored hub would try it again");

    s.fleet.cli("rollout retry bp/p").unwrap();
    expect_image(&s.east, "bad");
    set_image(&s, "good");
    s.both().iter().for_each(|site| make_healthy(site, "good"));
    s.fleet.cli("rollout status bp/p --timeout 1m").unwrap();
    s.west.expect_gone("configmaps/NS/old");
}

#[test]
fn a_revision_that_cuts_its_cluster_off_fails_and_a_first_one_has_nothing_to_go_back_to() {
    let mut s = Scenario::start();
    s.hub.config_map("a", "one");
    staged_policy(&s, "p", CONFIG_MAPS, "onFailure: Rollback, minReadyDuration: 1h");
    s.east.expect_value("a", "one");
    s.agents[0].stop();
    set_deadline(&s, POLICY, "1s");
    expect_rollout(
        &s,
        POLICY,
        "state: RolledBack, message: 'east has failed: it is not connected; yet to confirm the rollback: east'",
    );
    s.agents[0] = s.fleet.start_agent(s.east.api, &[]);
    expect_rollout(&s, POLICY, "message: '~keeping the revision, for want of an earlier one: east'");
    s.settle();
    s.east.expect_value("a", "one");
    s.west.expect_gone("configmaps/NS/a");

    s.hub.delete(POLICY);
    s.east.expect_gone("configmaps/NS/a");
}

#[test]
fn a_rollback_leaves_an_object_that_the_revision_took_over_from_another_owner() {
    let s = Scenario::start();
    let d = &s.own("deliveries", "d");
    let moved = "configmaps/NS/moved";
    let revision = |objects: &[&str]| {
        staged_delivery(&s, "d", &component("c", &inline(objects), READINESS), "onFailure: Rollback")
    };
    s.hub.config_map("moved", "one");
    s.policy("q", "both", CONFIG_MAPS);
    revision(&[&config_map("a", "one")]);
    expect_rollout(&s, d, "state: Complete");
    let uids = || s.both().map(|site| site.expect(moved, "{}")["metadata"]["uid"].take());
    let before = uids();

    revision(&[&config_map("a", "bad"), &config_map("moved", "one")]);
    s.east.expect_value("a", "bad");
    s.hub.delete("bindingpolicies/q");
    s.hub.expect_gone("bindings/q");
    s.settle();
    set_deadline(&s, d, "1s");
    s.east.expect_value("a", "one");
    s.settle();
    assert_eq!(uids(), before);
}

#[test]
fn a_component_can_await_its_siblings_kind_and_an_object_that_moved_between_them_goes_back() {
    let s = Scenario::start();
    let d = &s.own("deliveries", "d");
    let crd = s.hub.fill(&format!("{WIDGETS}\n"));
    let widget = s.hub.fill("apiVersion: NS.test/v1\nkind: Widget\nmetadata: {name: w}\n");
    let revision = |base: &[&str], app: &[&str]| {
        let app = component("app", &inline(app), &format!("dependsOn: [base], {READINESS}"));
        staged_delivery(
            &s,
            "d",
            &format!("{}, {app}", component("base", &inline(base), "")),
            "onFailure: Rollback",
        );
    };
    revision(&[&crd, &config_map("moved", "one")], &[&widget]);
    expect_rollout(&s, d, "state: Complete, updated: 2");
    revision(&[&crd], &[&widget, &config_map("moved", "bad")]);
    s.east.expect_value("moved", "bad");
    set_deadline(&s, d, "1s");
    s.east.expect_value("moved", "one");
}

#[test]
fn a_cluster_waits_for_its_window_and_a_bad_one_holds_everything() {
    let s = Scenario::start();
    // Open for a minute in every four years.
    let window = |side: &str, schedule: &str, zone: &str| {
        format!(
            "windows: [{{clusterSelectors: [{{matchLabels: {{side: {side}}}}}], schedule: '{schedule}', duration: 1m, timeZone: {zone}}}]"
        )
    };
    s.hub.config_map("a", "one");
    staged_policy(&s, "p", CONFIG_MAPS, &window("west", "0 0 29 2 *", "Asia/Tokyo"));
    s.west.expect_value("a", "one");
    s.hub.config_map("a", "two");
    expect_rollout(&s, POLICY, "updated: 1, message: '~west waits for its window at 20'");
    s.west.expect_value("a", "one");

    staged_policy(&s, "p", CONFIG_MAPS, &window("west", "* * * * *", "Mars/Olympus"));
    s.expect_condition("p", "Synced", "message: '~windows[0].timeZone: \"Mars/Olympus\"'");
    s.hub.config_map("a", "three");
    staged_delivery(&s, "d", &map("d", "one"), &window("west", "soon", "UTC"));
    s.expect_delivery("d", "InvalidSpec", "windows[0].schedule");
    assert!(s.fleet.cli("rollout status bp/p").unwrap_err().contains("Mars/Olympus"));
    s.settle();
    s.east.expect_value("a", "two");
    s.east.expect_gone("configmaps/NS/d");

    staged_policy(&s, "p", CONFIG_MAPS, &window("west", "* * * * *", "UTC"));
    s.west.expect_value("a", "three");
    let step = "{name: a, clusterSelectors: []}";
    for (rollout, complaint) in [
        ("maxUnavailable: 150%".into(), "maxUnavailable"),
        ("maxFailures: -1".into(), "maxFailures"),
        ("onFailure: Continue".into(), "onFailure"),
        (format!("steps: [{step}, {step}]"), "Duplicate value"),
    ] {
        let policy = format!(
            "---\n{{apiVersion: control.kubestellar.io/v1alpha1, kind: BindingPolicy, metadata: {{name: q}}, spec: {{rollout: {{{rollout}}}}}}}"
        );
        let refusal = s.hub.api.try_kubectl(&["create", "--filename=-"], &policy).unwrap_err();
        assert!(refusal.contains(complaint), "{refusal}");
    }
}

#[test]
fn an_object_that_another_owner_sends_too_does_not_slip_past_the_gate() {
    let s = Scenario::start();
    let both = |value: &str| component("c", &inline(&[&config_map("shared", value)]), "");
    let eager = |value: &str| {
        let spec =
            format!("spec: {{clusterSelectors: [{{}}], priority: 200, components: [{}]}}", both(value));
        s.put("spokesync.io/v1alpha1", "Delivery", "eager", &spec);
    };
    s.hub.config_map("a", "one");
    let named = "{resources: [configmaps], namespaces: [NS], objectNames: [a, b]}";
    s.policy("q", "both", named);
    staged_policy(&s, "p", named, "");
    eager("one");
    staged_delivery(&s, "d", &both("one"), "");
    for owner in [POLICY, &s.own("deliveries", "d")] {
        expect_rollout(&s, owner, "state: Complete, updated: 2");
        s.hub.patch(owner, "spec: {rollout: {paused: true}}");
    }

    s.hub.config_map("a", "two");
    s.hub.config_map("b", "two");
    staged_delivery(&s, "d", &both("two"), "paused: true");
    expect_rollout(&s, &s.own("deliveries", "d"), "state: Paused, updated: 0");
    eager("two");
    s.expect_delivery("eager", "HeldBy", "its rollout allows no change on this cluster yet");
    s.hub.expect("bindingpolicies/q", "status: {summary: {objects: 2, failed: 2}}");
    for name in ["a", "shared"] {
        s.west.patch(&format!("configmaps/NS/{name}"), "data: {key: drifted}");
        s.both().iter().for_each(|site| drop(site.expect_value(name, "one")));
    }
    s.east.expect_gone("configmaps/NS/b");
    s.fleet.cli("suspend delivery/d").unwrap();
    s.expect_delivery("d", "Suspended", "");
    s.settle();
    s.east.expect_value("shared", "one");
    s.fleet.cli("resume delivery/d").unwrap();

    ["bp/p", "delivery/d"]
        .iter()
        .for_each(|owner| drop(s.fleet.cli(&format!("rollout resume {owner}")).unwrap()));
    ["a", "b", "shared"].iter().for_each(|name| drop(s.west.expect_value(name, "two")));
}

#[test]
fn a_delivery_halts_at_its_canary_and_keeps_its_place_through_a_restart() {
    let mut s = Scenario::start();
    let d = &s.own("deliveries", "d");
    staged_delivery(&s, "d", &map("a", "one"), "");
    s.expect_compliant("d");
    staged_delivery(&s, "d", &map("a", "bad"), "");
    s.east.expect_value("a", "bad");
    s.hub.expect(d, "status: {clusters: [{name: east}, {name: west, reason: RolloutWaiting}]}");
    let before = expect_rollout(&s, d, "state: Progressing, step: canary");
    s.restart_hub();
    s.settle();
    assert_eq!(expect_rollout(&s, d, ""), before);

    set_deadline(&s, d, "1s");
    let status = s.expect_delivery("d", "RolloutHalted", "east has failed: ConfigMap/NS/a: readyIf");
    assert_eq!(
        (&status["complianceState"], &status["conditions"][1]["type"]),
        (&"NonCompliant".into(), &"Stalled".into())
    );
    set_deadline(&s, d, "1h");
    s.restart_hub();
    s.west.delete("configmaps/NS/a");
    s.west.expect_value("a", "one");
    s.fleet.cli("rollout retry delivery/d").unwrap();
    expect_rollout(&s, d, "state: Progressing, step: canary, failed: 0");

    for site in s.both() {
        site.expect_value("a", "bad");
        site.patch("configmaps/NS/a", "data: {pardon: x}");
    }
    s.fleet.cli("rollout status delivery/d --timeout 1m").unwrap();
    s.expect_compliant("d");
}

#[test]
fn a_delivery_is_rolled_back_without_hooks_and_a_commit_that_changes_nothing_does_not_retry_it() {
    let mut s = Scenario::start();
    let d = &s.own("deliveries", "d");
    let hook = config_map("hook", "x")
        .replace("name: hook", "name: hook, annotations: {helm.sh/hook: 'pre-install,pre-upgrade'}");
    let (repository, _web) = s.repository(&[
        ("Chart.yaml", "{apiVersion: v2, name: c, version: 1.0.0}"),
        ("templates/a.yaml", &config_map("a", "one")),
        ("templates/hook.yaml", &hook),
    ]);
    let chart = component("c", "{sourceRef: {name: git}, helm: {chart: .}}", READINESS);
    staged_delivery(&s, "d", &chart, "onFailure: Rollback");
    s.expect_compliant("d");
    expect_rollout(&s, d, "state: Complete");

    let good = format!("trunk@sha1:{}", repository.git("rev-parse HEAD"));
    s.fleet.cli("rollout pause delivery/d").unwrap();
    s.push(
        &repository,
        &[("templates/a.yaml", &config_map("a", "bad")), ("templates/b.yaml", &config_map("b", "one"))],
    );
    staged_delivery(&s, "d", &format!("{chart}, {}", map("added", "one")), "onFailure: Rollback");
    s.fleet.cli("rollout resume delivery/d").unwrap();
    s.east.expect_value("a", "bad");
    ["b", "added"].iter().for_each(|name| drop(s.east.expect_value(name, "one")));
    let hook_runs = |s: &Scenario| s.deeds().iter().filter(|deed| *deed == "created hook").count();
    assert_eq!(hook_runs(&s), 2);

    set_deadline(&s, d, "1s");
    s.expect_delivery("d", "RolledBack", "rolled back: east");
    set_deadline(&s, d, "1h");
    s.east.expect_value("a", "one");
    ["b", "added"].iter().for_each(|name| s.east.expect_gone(&format!("configmaps/NS/{name}")));
    s.hub.expect(
        d,
        "status: {clusters: [{name: east, reason: RolledBack}, {name: west, reason: RolloutWaiting}]}",
    );

    eventually(|| {
        let units = s.hub.get("workloadclusters/east")["status"]["units"].take();
        let runs_it = |unit: &Value| unit["reason"] == "RolledBack" && unit["readyRevision"] == *good;
        units.as_array().is_some_and(|units| units.iter().any(runs_it)).then_some(()).ok_or(units.to_string())
    });

    let revision = expect_rollout(&s, d, "")["revision"].clone();
    s.push(&repository, &[("README.md", "news")]);
    s.restart_hub();
    eventually(|| {
        (expect_rollout(&s, d, "state: RolledBack")["revision"] != revision)
            .then_some(())
            .ok_or("the commit is not seen".into())
    });
    s.settle();
    s.both().iter().for_each(|site| drop(site.expect_value("a", "one")));
    assert_eq!(hook_runs(&s), 2);

    s.push(&repository, &[("templates/a.yaml", &config_map("a", "two"))]);
    s.west.expect_value("a", "two");
    s.expect_compliant("d");
    assert_eq!(hook_runs(&s), 3);
}

#[test]
fn the_example_of_a_rollout_waits_for_its_canary() {
    let s = Scenario::start();
    s.example("rollout");
    s.hub.kubectl("label --overwrite wec west env=test");
    expect_rollout(&s, "bindingpolicies/staged", "state: Progressing, step: canary, message: updating west");
    s.west.expect("configmaps/NS/prices", "data: {discount: '10'}");
}

#[test]
fn a_rollback_moves_only_the_clusters_that_took_the_revision_and_each_to_its_last_healthy_one() {
    let mut s = Scenario::start();
    let d = &s.own("deliveries", "d");
    // A third step whose cluster is away keeps every rollout from completing.
    s.hub.object("spokesync.io/v1alpha1", "WorkloadCluster", "away", "", "spec: {}");
    let deliver = |s: &Scenario, a: &str, b: &str| {
        let west = "{name: second, clusterSelectors: [{matchLabels: {side: west}}]}";
        let steps = CANARY.replace("}]}]", &format!("}}]}}, {west}]"));
        let components = [map("a", a), map("b", b)].join(", ");
        let spec = format!(
            "spec: {{clusterSelectors: [{{}}], components: [{components}], rollout: {{{steps}, onFailure: Rollback}}}}"
        );
        s.put("spokesync.io/v1alpha1", "Delivery", "d", &spec);
    };
    for (a, b) in [("one", "one"), ("two", "one"), ("two", "two")] {
        deliver(&s, a, b);
        s.west.expect_value("a", a);
        s.west.expect_value("b", b);
        expect_rollout(&s, d, "state: Progressing, step: (rest), updated: 2");
    }
    s.restart_agent(1);

    deliver(&s, "bad", "two");
    s.east.expect_value("a", "bad");
    set_deadline(&s, d, "1s");
    s.expect_delivery("d", "RolledBack", "rolled back: east");
    s.east.expect_value("a", "two");
    s.hub.delete("workloadclusters/away");
    s.settle();
    for site in s.both() {
        site.expect_value("a", "two");
        site.expect_value("b", "two");
    }
}
