//! Other tools' marks on objects: those that protect them, own them or make them hooks.

use spokesync_tests::eventually;

use crate::{
    gitops::{component, config_map, inline},
    scenario::Scenario,
};

fn annotated(name: &str, annotations: &str) -> String {
    config_map(name, "ours").replace("}\ndata", &format!(", annotations: {{{annotations}}}}}\ndata"))
}

#[track_caller]
fn expect_left(s: &Scenario, name: &str, reason: &str) {
    s.east.expect(
        &format!("configmaps/NS/{name}"),
        &format!("metadata: {{labels: {{spokesync.io/managed: left-{reason}}}}}"),
    );
}

#[test]
fn other_tools_marks_hold_on_the_cluster_and_what_they_leave_is_listed() {
    let s = Scenario::start();
    s.east.kubectl("create namespace NS");
    s.east.config_map("once", "theirs");
    let objects = [
        annotated("argo", "argocd.argoproj.io/sync-options: Prune=false"),
        annotated("flux", ""),
        annotated("once", "kustomize.toolkit.fluxcd.io/ssa: IfNotPresent"),
        annotated("plain", ""),
        annotated("last", "argocd.argoproj.io/hook: PostDelete"),
    ];
    s.delivery("d", &component("c", &inline(&objects.each_ref().map(String::as_str)), ""), "");
    s.expect_compliant("d");
    assert!(s.east.get("configmaps/NS/last").is_null());
    s.east.expect_value("once", "theirs");
    s.east.patch("configmaps/NS/flux", "metadata: {labels: {kustomize.toolkit.fluxcd.io/prune: Disabled}}");
    s.settle();

    s.hub.kubectl(&format!("--namespace {} delete delivery d", s.fleet.namespace));
    s.east.expect_gone("configmaps/NS/plain");
    assert!(s.deeds().contains(&"created last".into()));
    ["argo", "flux"].into_iter().for_each(|name| expect_left(&s, name, "marked"));
    eventually(|| {
        let status = s.fleet.cli("status")?;
        status.contains("Left in place").then_some(()).ok_or(status)
    });
    s.east.expect_value("once", "theirs");
}

#[test]
fn a_policy_honours_the_marks_on_the_hubs_copy() {
    let s = Scenario::start();
    s.east.kubectl("create namespace NS");
    for (name, mark) in [
        ("once", "kustomize.toolkit.fluxcd.io/ssa: IfNotPresent"),
        ("ignored", "kustomize.toolkit.fluxcd.io/reconcile: disabled"),
        ("mistyped", "kustomize.toolkit.fluxcd.io/ssa: IfNotExists"),
        ("drifting", "helm.toolkit.fluxcd.io/driftDetection: disabled"),
    ] {
        s.east.config_map(name, "theirs");
        s.hub.object("v1", "ConfigMap", name, &format!("annotations: {{{mark}}}"), "data: {key: ours}");
    }
    s.policy("p", "east", crate::scenario::CONFIG_MAPS);
    s.hub.expect("bindingpolicies/p", "status: {errors: ['~IfNotExists']}");
    s.east.expect_value("drifting", "ours");
    s.east.patch("configmaps/NS/drifting", "data: {key: theirs}");
    s.settle();
    for name in ["once", "ignored", "mistyped", "drifting"] {
        assert_eq!(s.east.get(&format!("configmaps/NS/{name}"))["data"]["key"], "theirs", "{name}");
    }
}

#[test]
fn what_ocm_owned_or_an_owner_asks_for_becomes_ours_and_the_rest_is_left() {
    let s = Scenario::start();
    s.east.kubectl("create namespace NS");
    let ocm = "ownerReferences: [{apiVersion: work.open-cluster-management.io/v1, kind: AppliedManifestWork, name: w, uid: '1'}]";
    for (name, metadata) in
        [("inherited", ocm), ("adopted", ""), ("owned", ""), ("once", ""), ("component", "")]
    {
        s.east.object("v1", "ConfigMap", name, metadata, "data: {key: theirs}");
        s.hub.config_map(name, "ours");
    }
    s.policy("keeping", "east", "{namespaces: [NS], objectNames: [inherited, adopted]}");
    let clauses = "[{namespaces: [NS], objectNames: [owned]}, {namespaces: [NS], objectNames: [once], createOnly: true}]";
    s.hub.control(
        "BindingPolicy",
        "owning",
        &format!("{{clusterSelectors: [{{}}], adoption: Own, downsync: {clauses}}}"),
    );
    s.delivery("d", &component("c", &inline(&[&config_map("component", "ours")]), "adoption: Own"), "");
    ["keeping", "owning"].into_iter().for_each(|policy| s.expect_ready(policy, 2));
    s.expect_compliant("d");
    s.east.expect_value("once", "theirs");

    s.hub.kubectl(&format!("--namespace {} delete bp/keeping bp/owning delivery/d", s.fleet.namespace));
    for name in ["inherited", "owned", "once", "component"] {
        s.east.expect_gone(&format!("configmaps/NS/{name}"));
    }
    expect_left(&s, "adopted", "adopted");
}

#[test]
fn argo_cds_hooks_last_through_the_sync_spare_what_is_protected_and_leave_no_namespace_behind() {
    let s = Scenario::start();
    let revise = |value: &str| {
        let objects = [
            "{apiVersion: v1, kind: Namespace, metadata: {name: NS}}\n".to_owned(),
            annotated(
                "once",
                "argocd.argoproj.io/hook: PreSync, kustomize.toolkit.fluxcd.io/ssa: IfNotPresent",
            ),
            annotated(
                "conf",
                "argocd.argoproj.io/hook: Sync, argocd.argoproj.io/hook-delete-policy: HookSucceeded, argocd.argoproj.io/sync-wave: '-1'",
            ),
            config_map("main", value),
            annotated("post", "argocd.argoproj.io/hook: PostSync"),
        ];
        s.delivery("d", &component("c", &inline(&objects.each_ref().map(String::as_str)), ""), "");
    };
    revise("one");
    s.expect_deeds(&[
        &s.hub.fill("created NS"),
        "created once",
        "created conf",
        "created main",
        "created post",
        "deleted conf",
    ]);
    s.east.patch("configmaps/NS/once", "data: {key: rotated}");
    s.east.patch(
        "configmaps/NS/post",
        "{metadata: {annotations: {kustomize.toolkit.fluxcd.io/reconcile: disabled}}, data: {key: rotated}}",
    );
    s.settle();
    revise("two");
    s.hub.expect(&s.own("deliveries", "d"), "status: {clusters: [{message: '~fluxcd.io/reconcile'}]}");
    assert_eq!(
        ["once", "post"].map(|name| s.east.get(&format!("configmaps/NS/{name}"))["data"]["key"].take()),
        ["rotated"; 2]
    );

    s.east.delete("configmaps/NS/post");
    s.expect_compliant("d");
    s.hub.delete(&s.own("deliveries", "d"));
    s.east.expect("namespaces/NS", "status: {phase: Terminating}");
}
