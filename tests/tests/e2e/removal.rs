//! What holds up the removal of a whole Delivery.

use spokesync_tests::matches;

use crate::{
    gitops::{component, maps},
    scenario::Scenario,
};

#[test]
fn a_cluster_that_is_away_holds_the_finalizer_only_until_it_has_learnt_to_orphan() {
    let mut s = Scenario::start();
    for (name, more) in [
        ("goes", ""),
        ("stays", ""),
        ("told", "deletionPolicy: Orphan"),
        ("kept", "keepOnSelectorMismatch: true"),
    ] {
        s.delivery(name, &component("c", &maps(name, "one"), ""), more);
        s.expect_compliant(name);
    }
    s.hub.patch(&s.own("deliveries", "kept"), "spec: {clusterSelectors: []}");
    let status = s.expect_delivery("kept", "NoClustersSelected", "");
    assert!(matches(&status, "{complianceState: Pending, summary: {selected: 0, retained: 1}}"), "{status}");
    s.expect_stored(4);
    s.agents[0].stop();
    s.hub.patch(&s.own("deliveries", "stays"), "spec: {deletionPolicy: Orphan}");
    assert_eq!(s.expect_delivery("stays", "Disconnected", "")["complianceState"], "Unknown");
    for name in ["goes", "stays", "told"] {
        s.hub.delete(&s.own("deliveries", name));
    }
    for name in ["goes", "told"] {
        s.hub.expect_gone(&s.own("deliveries", name));
    }
    s.expect_delivery("stays", "Deleting", "on east, its agent is not connected");

    s.agents[0] = s.fleet.start_agent(s.east.api, &[]);
    s.hub.expect_gone(&s.own("deliveries", "stays"));
    s.east.expect_gone("configmaps/NS/goes");
    for name in ["stays", "told"] {
        s.east.expect(
            &format!("configmaps/NS/{name}"),
            "metadata: {labels: {spokesync.io/managed: left-orphaned}}",
        );
    }
    s.east.expect("configmaps/NS/kept", "metadata: {labels: {spokesync.io/managed: 'true'}}");
    s.hub.delete(&s.own("deliveries", "kept"));
    s.east.expect_gone("configmaps/NS/kept");
}

#[test]
fn the_brake_holds_a_deliverys_removal_and_its_delete_hook() {
    let s = Scenario::with_flags(&["--deletion-brake=1"]);
    let hook = "apiVersion: v1\nkind: ConfigMap\nmetadata: {name: hook, annotations: {helm.sh/hook: 'pre-delete,pre-upgrade'}}";
    let _git = s.repository(&[
        ("Chart.yaml", "{apiVersion: v2, name: c, version: 1.0.0}"),
        ("templates/hook.yaml", hook),
    ]);
    s.delivery(
        "d",
        &component(
            "c",
            &format!(
                "{}, {}, {{sourceRef: {{name: git}}, helm: {{chart: .}}}}",
                maps("a b", "one"),
                maps("c", "one")
            ),
            "",
        ),
        "",
    );
    s.expect_compliant("d");
    s.hub.patch(&s.own("deliveries", "d"), "spec: {clusterSelectors: []}");
    s.hub.expect("workloadclusters/east", "status: {heldDeletions: {count: 3}}");
    s.hub.patch(&s.own("deliveries", "d"), "spec: {clusterSelectors: [{}]}");
    s.expect_compliant("d");
    s.hub.expect("workloadclusters/east", "status: {heldDeletions: null}");
    assert_eq!(s.deeds().len(), 3, "{:?}", s.deeds());
}
