//! A step that needs an approval. `east` is the canary, and `west` waits.

use serde_json::{Value, json};
use spokesync_tests::{eventually, product, run};

use crate::{
    gitops::{component, config_map, inline, showing},
    history::expect_revision,
    scenario::{CONFIG_MAPS, Scenario},
};

pub const ROLLOUT: &str = "rollout: {steps: [{name: canary, clusterSelectors: [{matchLabels: {side: east}}]},
                                        {name: prod, clusterSelectors: [{}], approval: {}}]}";

#[track_caller]
fn expect_awaiting(s: &Scenario, owner: &str, revision: u32) {
    let awaiting = format!("awaiting: {{step: prod, revision: {revision}}}");
    s.hub.expect(owner, &format!("status: {{rollout: {{state: AwaitingApproval, {awaiting}}}}}"));
}

/// Runs `spokesync` as the user `ada`.
fn as_ada(s: &Scenario, line: &str) -> Result<String, String> {
    let mut config: Value =
        serde_json::from_str(&s.hub.kubectl("config view --raw --minify -o json")).unwrap();
    config["users"][0]["user"]["as"] = json!("ada");
    let file = s.folder().join("ada.kubeconfig");
    std::fs::write(&file, config.to_string()).unwrap();
    let mut command = product("spokesync");
    command.arg("--kubeconfig").arg(file).env("SPOKESYNC_NAMESPACE", &s.fleet.namespace);
    run(command.args(line.split(' ')))
}

fn allow_ada(s: &Scenario, on_deliveries: &str) {
    let rbac = "rbac.authorization.k8s.io/v1";
    let rules = format!(
        "rules: [{{apiGroups: [spokesync.io], resources: [deliveries], verbs: [get, {on_deliveries}]}},
                 {{apiGroups: [spokesync.io], resources: [approvals], verbs: [create, list, watch]}}]"
    );
    s.put(rbac, "Role", "ada", &rules);
    let binding = "roleRef: {kind: Role, name: ada, apiGroup: rbac.authorization.k8s.io}, subjects: [{kind: User, name: ada}]";
    s.put(rbac, "RoleBinding", "ada", binding);
}

#[test]
fn an_approval_is_a_right_of_its_own_and_lets_only_its_revision_through() {
    let mut s = Scenario::start();
    let d = &s.own("deliveries", "d");
    let deliver = |s: &Scenario, value: &str| {
        let components = component("c", &inline(&[&config_map("a", value)]), "");
        let spec = format!("spec: {{clusterSelectors: [{{}}], components: [{components}], {ROLLOUT}}}");
        s.put("spokesync.io/v1alpha1", "Delivery", "d", &spec);
    };
    deliver(&s, "one");
    expect_awaiting(&s, d, 1);
    s.west.expect_gone("configmaps/NS/a");

    allow_ada(&s, "patch, update");
    eventually(|| match as_ada(&s, "rollout approve delivery/d") {
        Err(refusal) if refusal.contains("you lack the verb approve") => Ok(()),
        other => Err(format!("{other:?}")),
    });
    let digest = s.hub.get(d)["status"]["history"][0]["digest"].take();
    let approval = |approver: &str| {
        let owner = json!({"group": "spokesync.io", "resource": "deliveries", "name": "d"});
        let object = json!({
            "apiVersion": "spokesync.io/v1alpha1", "kind": "Approval", "metadata": {"name": "a", "namespace": s.fleet.namespace},
            "spec": {"owner": owner, "revision": 1, "digest": digest, "step": "prod", "approver": approver},
        });
        s.hub.api.try_kubectl(&["create", "--filename=-"], &object.to_string())
    };
    assert!(approval("ada").unwrap_err().contains("must be the name of the user"));
    allow_ada(&s, "approve");
    eventually(|| as_ada(&s, "rollout approve delivery/d"));
    s.west.expect_value("a", "one");
    assert_eq!(expect_revision(&s, d, 1)[0]["approvals"][0]["approver"], "ada");

    deliver(&s, "two");
    expect_awaiting(&s, d, 2);
    deliver(&s, "three");
    expect_awaiting(&s, d, 3);
    assert!(s.fleet.cli("rollout approve delivery/d --revision 2").unwrap_err().contains("it is revision 3"));
    s.restart_hub();
    s.settle();
    s.west.expect_value("a", "one");
    let labels = format!("kind=\"Delivery\",name=\"d\",owner_namespace=\"{}\"", s.fleet.namespace);
    assert_eq!(
        s.hub_process.metric(&format!("spokesync_owner_state{{{labels},state=\"AwaitingApproval\"}}")),
        1.0
    );

    // Until `west` is back, a restarted hub leaves the rollout undecided, and so still waiting with revision 3.
    s.hub_process.stop();
    s.agents[1].stop();
    s.hub_process = s.fleet.start_hub(&[]);
    s.fleet.cli("rollout undo delivery/d --to 2").unwrap();
    let refusal = s.fleet.cli("rollout approve delivery/d").unwrap_err();
    assert!(refusal.contains("revision 3 has been replaced"), "{refusal}");
    s.agents[1] = s.fleet.start_agent(s.west.api, &[]);

    // An undo is no way around the approval.
    s.east.expect_value("a", "two");
    expect_awaiting(&s, d, 2);
    s.west.expect_value("a", "one");
    s.fleet.cli("rollout approve delivery/d --revision 2").unwrap();
    s.west.expect_value("a", "two");
}

#[test]
fn a_cluster_that_joins_while_a_revision_waits_gets_the_last_approved_one() {
    let s = Scenario::start();
    let d = &s.own("deliveries", "d");
    let selectors = "clusterSelectors: [{matchLabels: {chosen: 'yes'}}]";
    let deliver = |value: &str| {
        let components = component("c", &inline(&[&config_map("b", value)]), "");
        s.put(
            "spokesync.io/v1alpha1",
            "Delivery",
            "d",
            &format!("spec: {{{selectors}, components: [{components}], {ROLLOUT}}}"),
        );
        s.hub.config_map("a", value);
    };
    s.hub.kubectl("label wec east west chosen=yes");
    deliver("one");
    s.hub.control("BindingPolicy", "p", &format!("{{{selectors}, downsync: [{CONFIG_MAPS}], {ROLLOUT}}}"));
    let owners = [(d.as_str(), "delivery/d"), ("bindingpolicies/p", "bp/p")];
    let approve = |revision| {
        for (owner, name) in owners {
            expect_awaiting(&s, owner, revision);
            s.fleet.cli(&format!("rollout approve {name}")).unwrap();
            expect_revision(&s, owner, revision);
        }
    };
    approve(1);
    s.hub.kubectl("label wec west chosen-");
    ["a", "b"].iter().for_each(|name| s.west.expect_gone(&format!("configmaps/NS/{name}")));
    deliver("two");
    owners.iter().for_each(|(owner, _)| drop(expect_revision(&s, owner, 2)));

    s.hub.kubectl("label wec west chosen=yes");
    ["a", "b"].iter().for_each(|name| drop(s.west.expect_value(name, "one")));
    owners.iter().for_each(|(owner, _)| drop(s.hub.expect(owner, "status: {rollout: {newcomers: null}}")));
    s.settle();
    ["a", "b"].iter().for_each(|name| drop(s.west.expect_value(name, "one")));
    approve(2);
    ["a", "b"].iter().for_each(|name| drop(s.west.expect_value(name, "two")));
}

#[test]
fn a_label_that_a_template_reads_needs_an_approval_too() {
    let s = Scenario::start();
    let d = &s.own("deliveries", "d");
    s.hub.kubectl("label wec east west tier=small");
    let components = component("c", &showing("a", "cluster.labels.tier"), "");
    s.put(
        "spokesync.io/v1alpha1",
        "Delivery",
        "d",
        &format!("spec: {{clusterSelectors: [{{}}], components: [{components}], {ROLLOUT}}}"),
    );
    expect_awaiting(&s, d, 1);
    assert!(s.fleet.cli("status").unwrap().contains("revision 1 waits at step prod"));
    s.fleet.cli("rollout approve delivery/d").unwrap();
    s.west.expect_value("a", "small");

    s.hub.kubectl("label --overwrite wec west tier=large");
    expect_awaiting(&s, d, 2);
    s.west.expect_value("a", "small");
    s.fleet.cli("rollout approve delivery/d").unwrap();
    s.west.expect_value("a", "large");
}
