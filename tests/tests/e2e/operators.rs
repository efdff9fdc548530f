//! The order in which an operator and what it finalizes are removed.

use crate::{
    gitops::{component, config_map, inline},
    scenario::Scenario,
    workloads::{WEB, send, thing, things, web, webhook},
};

#[test]
fn a_finalizer_holds_up_only_what_may_be_its_operator() {
    let s = Scenario::start();
    let definition = things("{type: object}");
    let other = thing("{}").replace("name: t}", "name: other}");
    let operator = web("", "");
    let map = config_map("m", "one");
    send(&s, &[&definition, &operator, &map, &thing("{}"), &other]);
    s.east.patch("things.NS.test/NS/t", "metadata: {finalizers: [NS.test/stuck]}");
    let keep = |objects: &[&str]| s.delivery("d", &component("c", &inline(objects), "wait: false"), "");
    keep(&[&definition, &operator, &other]);
    s.east.expect_gone("configmaps/NS/m");

    keep(&[&definition]);
    s.east.expect_gone("things.NS.test/NS/other");
    spokesync_tests::eventually(|| {
        let status = s.fleet.cli("status")?;
        status.contains("may be part of an operator").then_some(()).ok_or(status)
    });
    s.east.patch("things.NS.test/NS/t", "metadata: {finalizers: null}");
    s.east.expect_gone(WEB);
}

#[test]
fn an_operator_and_its_webhook_outlast_what_it_finalizes() {
    let s = Scenario::start();
    let definition = things("{type: object}");
    let name = "things.NS.test/NS/t";
    let expect_order = |remove: &dyn Fn()| {
        s.east.patch(name, "metadata: {finalizers: [NS.test/clean-up]}");
        let before = s.deeds().len();
        remove();
        s.east.expect(name, "metadata: {deletionTimestamp: '~'}");
        s.settle();
        assert!(s.east.get(WEB).is_object());
        s.east.patch(name, "metadata: {finalizers: null}");
        s.east.expect_gone(WEB);
        spokesync_tests::eventually(|| {
            let deleted = Vec::from_iter(
                s.deeds().split_off(before).into_iter().filter(|deed| deed.starts_with("deleted")),
            );
            (deleted == ["deleted t", &s.east.fill("deleted NS"), "deleted web"])
                .then_some(())
                .ok_or(format!("{deleted:?}"))
        });
    };
    s.east.kubectl("create namespace NS");
    let objects = [definition.as_str(), &web("", ""), &webhook(5), &thing("{}")];
    send(&s, &objects);
    expect_order(&|| s.hub.delete(&s.own("deliveries", "d")));

    for object in objects {
        let yaml = s.hub.fill(object);
        spokesync_tests::eventually(|| {
            s.hub.api.try_kubectl(&["apply", "-n", &s.hub.namespace, "-f-"], &yaml)
        });
    }
    s.policy("p", "east", "{resources: [deployments, things], namespaces: [NS]}, {resources: [validatingwebhookconfigurations], objectNames: [NS]}");
    s.expect_ready("p", 3);
    expect_order(&|| s.hub.delete("bindingpolicies/p"));
}
