//! Objects that pass from one Delivery or component to another.

use crate::{
    gitops::{component, config_map, inline, maps},
    scenario::{CONFIG_MAPS, Scenario},
};

#[test]
fn a_conflict_goes_by_priority_and_then_to_the_holder_and_the_next_takes_over_in_place() {
    let s = Scenario::start();
    s.delivery("z", &component("c", &maps("a", "z"), ""), "");
    let uid = s.east.expect_value("a", "z")["metadata"]["uid"].take();
    s.delivery("b", &component("c", &maps("a b", "b"), ""), "");
    s.expect_delivery("b", "Conflict", "/z/c sends this object with other content, and holds it");
    s.east.expect_value("b", "b");
    s.delivery("z", &component("c", &maps("a", "z2"), ""), "");
    s.east.expect_value("a", "z2");
    s.delivery("stop", &component("c", &maps("a stop", "stop"), ""), "stopOnConflict: true, priority: 1");
    s.expect_delivery("stop", "Conflict", "has a higher priority");

    s.hub.config_map("a", "binding");
    s.policy("p", "east", CONFIG_MAPS);
    s.hub.expect("bindingpolicies/p", "status: {problems: [{reason: Conflict}]}");
    for name in ["z", "b"] {
        s.hub.patch(&s.own("deliveries", name), "spec: {priority: 99}");
    }
    s.east.expect_value("a", "binding");
    assert!(s.east.get("configmaps/NS/stop").is_null());
    s.hub.kubectl(&format!(
        "delete --wait=false --namespace {} delivery/z delivery/b bp/p",
        s.fleet.namespace
    ));
    s.east.expect_value("stop", "stop");
    assert_eq!(s.east.expect_value("a", "stop")["metadata"]["uid"], uid);
}

#[test]
fn an_object_that_one_commit_moves_between_deliveries_is_never_deleted() {
    let s = Scenario::start();
    let (repository, _web) = s.repository(&[
        ("x/a.yaml", &config_map("a", "one")),
        ("x/x.yaml", &config_map("x", "one")),
        ("y/y.yaml", &config_map("y1", "one")),
    ]);
    for name in ["x", "y"] {
        s.delivery(
            &format!("d{name}"),
            &component("c", &format!("{{sourceRef: {{name: git}}, manifests: {{path: '{name}'}}}}"), ""),
            "",
        );
        s.expect_compliant(&format!("d{name}"));
    }
    s.push(
        &repository,
        &[
            ("x/a.yaml", ""),
            ("x/x.yaml", &config_map("x", "two")),
            ("y/a.yaml", &config_map("a", "two")),
            ("y/bad.yaml", "a: ["),
        ],
    );
    s.expect_delivery("dy", "RenderFailed", "y/bad.yaml:1");
    s.east.expect_value("x", "two");
    s.expect_delivery("dx", "Compliant", "/a is not removed yet: Delivery/");
    s.settle();
    s.push(&repository, &[("y/bad.yaml", "")]);
    s.east.expect_value("a", "two");

    s.fleet.cli("suspend delivery/dx").unwrap();
    s.expect_delivery("dx", "Suspended", "");
    s.push(&repository, &[("x/a.yaml", &config_map("a", "three")), ("y/a.yaml", "")]);
    s.expect_delivery("dy", "Compliant", "/dx/c is suspended, and may want its objects");
    assert!(s.fleet.cli("status").unwrap().starts_with("Warning: delivery dy"));
    s.settle();
    s.fleet.cli("resume delivery/dx").unwrap();
    s.east.expect_value("a", "three");
    s.hub.expect(&s.own("deliveries", "dy"), "status: {clusters: [{name: east, reason: null}]}");

    let newcomer = component("c", "{sourceRef: {name: git}, manifests: {path: z}}", "");
    s.delivery("dz", &newcomer, "suspend: true");
    s.expect_delivery("dz", "Suspended", "");
    s.push(&repository, &[("x/a.yaml", ""), ("z/a.yaml", &config_map("a", "four"))]);
    s.expect_delivery("dx", "Compliant", "/dz/c is suspended");
    s.delivery("dz", &newcomer, "");
    s.east.expect_value("a", "four");
    s.push(&repository, &[("x/x.yaml", "# nothing")]);
    s.expect_delivery("dx", "RenderFailed", "it renders to no object");
    assert!(s.deeds().iter().all(|deed| !deed.starts_with("deleted")), "{:?}", s.deeds());
    s.hub.patch(&s.own("deliveries", "dx"), "metadata: {annotations: {spokesync.io/allow-empty: 'true'}}");
    s.east.expect_gone("configmaps/NS/x");
}

#[test]
fn what_a_component_loses_stays_while_a_sibling_cannot_be_rendered_or_it_is_suspended() {
    let s = Scenario::start();
    s.delivery("d", &component("old", &maps("a", "one"), ""), "");
    s.expect_compliant("d");
    s.delivery("d", &component("new", &inline(&["a: ["]), ""), "");
    s.expect_delivery("d", "RenderFailed", "");
    s.settle();
    s.delivery("d", &component("new", &maps("a", "two"), ""), "");
    s.expect_compliant("d");

    let other = component("other", &maps("b", "one"), "");
    s.delivery("d", &format!("{}, {other}", component("new", &maps("a", "two"), "")), "");
    s.expect_compliant("d");
    let moved =
        [component("new", &maps("a b", "two"), "suspend: true"), component("other", &maps("c", "one"), "")];
    s.delivery("d", &moved.join(", "), "");
    s.hub.expect("workloadclusters/east", "status: {blockedRemovals: {objects: [{name: b}]}}");
    assert!(s.fleet.cli("wait delivery/d --timeout 1s").is_err());
    s.settle();
    s.delivery("d", &moved[0], "");
    s.expect_delivery("d", "RemovalBlocked", "/d/new is suspended, and may want its objects");
    s.delivery("d", &component("new", &maps("a b c", "two"), ""), "");
    s.expect_compliant("d");

    s.delivery("d", &component("new", &maps("a", "two"), "suspend: true"), "");
    s.hub.delete(&s.own("deliveries", "d"));
    s.expect_delivery("d", "Deleting", "all components are suspended");
    s.settle();
    assert!(s.deeds().iter().all(|deed| !deed.starts_with("deleted")), "{:?}", s.deeds());
    s.delivery("d", &component("new", &maps("a", "two"), ""), "");
    s.hub.expect_gone(&s.own("deliveries", "d"));
    assert!(s.east.get("configmaps/NS/a").is_null());
}
