use serde_json::Value;
use spokesync_tests::eventually;

use super::{deliver_shop, pods};
use crate::{
    gitops::{component, maps},
    scenario::{CONFIG_MAPS, Scenario},
};

/// Waits until the tree has these lines, each of an object's depth, kind, name, health and standing.
#[track_caller]
fn expect_tree(s: &Scenario, owner: &str, wanted: &[String]) -> Vec<Value> {
    eventually(|| {
        let mut objects = s.say(&format!("tree {owner} --cluster east -o json")).json()["objects"].take();
        let mut objects = std::mem::take(objects.as_array_mut().unwrap());
        objects.retain(|object| object["kind"] != "Namespace");
        let line = |object: &Value| {
            let words = ["kind", "name", "health", "standing"].map(|field| object[field].as_str().unwrap());
            format!("{} {}", object["depth"], words.join(" "))
        };
        let lines = Vec::from_iter(objects.iter().map(line));
        if lines == wanted { Ok(objects) } else { Err(format!("{lines:#?} should be {wanted:#?}")) }
    })
}

#[test]
fn a_tree_goes_down_to_the_pods_and_says_why_one_is_not_healthy() {
    let s = Scenario::start();
    deliver_shop(&s);
    let [good, bad] = &pods(&s.east)[..] else { panic!() };
    s.east.patch_status(
        &format!("pods/NS/{good}"),
        "{phase: Running, conditions: [{type: Ready, status: 'True'}]}",
    );
    let crashing = "{name: main, image: i, imageID: '', ready: false, restartCount: 4, state: {waiting: {reason: CrashLoopBackOff}}}";
    s.east.patch_status(
        &format!("pods/NS/{bad}"),
        &format!("{{phase: Running, containerStatuses: [{crashing}]}}"),
    );
    let set = good.rsplit_once('-').unwrap().0;
    let wanted = [
        "0 Secret db Healthy delivered".into(),
        "0 Deployment web Unhealthy delivered".into(),
        format!("1 ReplicaSet {set} Unhealthy descendant"),
        format!("2 Pod {good} Healthy descendant"),
        format!("2 Pod {bad} Unhealthy descendant"),
    ];
    expect_tree(&s, "delivery/d", &wanted);
    let text = s.say("tree delivery/d --cluster east").ok();
    let last = text.lines().last().unwrap();
    assert!(last.contains(&format!("   └─ Pod/{bad}")) && last.contains("CrashLoopBackOff"), "{text}");
    assert!(s.say("tree delivery/d --cluster west").err.contains("west has nothing of Delivery d"));
}

#[test]
fn a_tree_marks_what_is_adopted_has_drifted_was_left_in_place_or_waits_to_go() {
    let mut s = Scenario::start();
    s.east.kubectl("create namespace NS");
    for name in ["adopted", "left"] {
        s.east.config_map(name, "theirs");
    }
    let deliver = |s: &Scenario, names| {
        s.delivery("d", &component("c", &maps(names, "one"), ""), "drift: {mode: Report}")
    };
    deliver(&s, "adopted drifted left stuck");
    s.expect_compliant("d");
    s.east.patch("configmaps/NS/stuck", "metadata: {finalizers: [example.com/hold]}");
    deliver(&s, "adopted drifted");
    s.east.expect("configmaps/NS/stuck", "metadata: {deletionTimestamp: '~T'}");
    s.east.patch("configmaps/NS/drifted", "data: {key: edited}");
    let wanted = [
        "0 ConfigMap adopted Healthy adopted",
        "0 ConfigMap drifted Healthy delivered",
        "0 ConfigMap left Unknown left in place",
        "0 ConfigMap stuck Unhealthy waiting to go",
    ];
    for _ in 0..2 {
        eventually(|| {
            let objects = expect_tree(&s, "delivery/d", &wanted.map(String::from));
            let drifts = Vec::from_iter(objects.iter().map(|object| object["drift"].is_string()));
            (drifts == [false, true, false, false]).then_some(()).ok_or(format!("{objects:#?}"))
        });
        s.restart_east_with("--access=managed");
    }
    s.east.patch("configmaps/NS/stuck", "metadata: {finalizers: null}");

    s.hub.config_map("sent", "one");
    s.policy("p", "east", CONFIG_MAPS);
    expect_tree(&s, "policy/p", &["0 ConfigMap sent Healthy delivered".into()]);
    s.say("tree cm/sent -n NS --cluster east").fails_with("only a BindingPolicy");
}
