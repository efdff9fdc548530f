//! One rule of removal each, told with the real cores in the simulated world. All is said of the cluster `east`.

use std::time::Duration;

use serde_json::{Value, json};
use spokesync_hub_core::effects::Action;

use super::{
    KINDS_OF_STEP, World,
    deliveries::{Author, FACADE, component, deliver, folder, inline, object, offer_boxes, reconcile},
    hub::CRDS,
};

const FETCHES: usize = 9;

impl World {
    /// The Sources `one` and `two` name one repository, and are fetched only on request.
    fn story() -> Self {
        let mut world = Self::new(1);
        world.deletion_brake = 0;
        world.clusters.iter_mut().for_each(|cluster| cluster.has_deliveries = true);
        world.commit(&["unused/file"]);
        ["system/one", "system/two"].into_iter().for_each(|name| world.add_source(name));
        world.rest();
        world
    }

    fn add_source(&mut self, name: &str) {
        let spec = json!({"git": {"url": "https://git.example.org/fleet"}, "interval": "24h"});
        self.hub.write("sources", name, Some(json!({"spec": spec})));
    }

    /// Each is `folder/name`, for an object of that name. One named `broken` cannot be parsed.
    fn commit(&mut self, files: &[&str]) {
        let file = |path: &&str| {
            let name = path.rsplit('/').next().unwrap();
            (
                format!("{path}.yaml"),
                if name == "broken" { "kind: [".into() } else { object(name, 1, json!({})) },
            )
        };
        self.hub.commit(self.random.u64(..), files.iter().map(file));
    }

    /// Only the Source `one` is told.
    fn push(&mut self, files: &[&str]) {
        self.commit(files);
        reconcile(&mut self.hub, "sources", "system/one", &mut self.random);
    }

    fn deliver_folder(&mut self, name: &str, source: &str) {
        let path = name.rsplit('/').next().unwrap();
        deliver(&mut self.hub, name, json!({"components": [component("c", json!([folder(source, path)]))]}));
    }

    fn deliver_inline(&mut self, name: &str, objects: &[&str]) {
        deliver(&mut self.hub, name, json!({"components": [component("c", inline(objects))]}));
    }

    /// Half a minute passes.
    fn rest(&mut self) {
        self.rest_without(KINDS_OF_STEP);
    }

    /// Steps of one kind are not taken meanwhile.
    fn rest_without(&mut self, kind: usize) {
        (0..60).for_each(|_| self.tick(Duration::from_millis(500), kind));
    }

    /// Lets this time pass, and then takes all steps but those of one kind.
    fn tick(&mut self, time: Duration, left_out: usize) {
        self.pass(time);
        (0..6).for_each(|n| self.bring_up(n % 2, n as u32 / 2));
        let steps = (0..2 * KINDS_OF_STEP).filter(|n| n / 2 != left_out);
        assert!((0..1000).any(|_| steps.clone().filter_map(|n| self.step(n % 2, n / 2, false)).count() == 0));
    }

    pub(super) fn restart_hub(&mut self) {
        self.hub.process = None;
        self.streams = Default::default();
    }

    /// From now on, to remove it fails the test.
    fn protect(&mut self, name: &str) {
        assert!(self.has(name), "{name} has not arrived");
        self.clusters[0].allowances.entry(name.into()).or_default().is_wanted = true;
    }

    fn has(&self, name: &str) -> bool {
        self.clusters[0].objects.contains_key(name)
    }

    fn status(&self, resource: &str, name: &str) -> &Value {
        &self.hub.store.get(resource, name).unwrap()["status"]
    }

    #[track_caller]
    fn expect_said(&self, resource: &str, name: &str, words: &str) {
        let status = self.status(resource, name).to_string();
        assert!(status.contains(words), "{words}: {status}");
    }

    fn label_east(&mut self, labels: Value) {
        self.hub.write("workloadclusters", "east", Some(json!({"metadata": {"labels": labels}})));
    }

    /// It selects the ConfigMaps that `put_object` makes.
    fn put_policy(&mut self, name: &str, clusters: Value) {
        let clause =
            json!({"resources": ["configmaps"], "objectSelectors": [{"matchLabels": {"owner": name}}]});
        self.hub.write(
            "bindingpolicies",
            name,
            Some(json!({"spec": {"clusterSelectors": [clusters], "downsync": [clause]}})),
        );
    }

    fn put_object(&mut self, name: &str, policy: &str) {
        let metadata = json!({"labels": {"owner": policy}, "creationTimestamp": self.now.wall.to_string()});
        self.hub.write(
            "configmaps",
            &format!("shop/{name}"),
            Some(json!({"metadata": metadata, "data": {"version": "1", "fixed": "yes"}})),
        );
    }

    fn admit_tenant(&mut self, namespace: &str) {
        self.hub.write("namespaces", namespace, Some(json!({"metadata": {"labels": {"tenant": "yes"}}})));
        Author::toggle_grant(&mut self.hub);
    }
}

#[test]
fn an_object_that_one_commit_moves_to_another_source_stays_even_while_that_cannot_be_fetched() {
    let mut world = World::story();
    world.push(&["giver/a", "giver/moved", "taker/b"]);
    world.deliver_folder("system/giver", "one");
    world.deliver_folder("system/taker", "two");
    world.rest();
    world.protect("moved");

    world.push(&["giver/a", "taker/moved", "taker/b"]);
    world.rest_without(FETCHES);
    world.hub.git_is_down = true;
    world.rest();
    world.expect_said("workloadclusters", "east", "Delivery/system/taker/c has yet to arrive");
    world.hub.git_is_down = false;
    world.calm_down();
    assert_eq!(world.status("workloadclusters", "east")["blockedRemovals"], Value::Null);
}

#[test]
fn an_object_that_one_commit_moves_to_a_tenant_stays() {
    let mut world = World::story();
    world.push(&["giver/a", "giver/moved", "taker/tenants"]);
    world.admit_tenant("team");
    world.add_source("team/own");
    world.deliver_folder("system/giver", "one");
    world.deliver_folder("team/taker", "own");
    world.rest();
    world.protect("moved");
    world.clusters.iter_mut().for_each(|cluster| cluster.shared_with_tenants = Some("moved"));
    world.push(&["giver/a", "taker/moved", "taker/tenants"]);
    world.rest();
    assert_eq!(world.status("deliveries", "team/taker")["complianceState"], "Compliant");
}

#[test]
fn only_a_neighbour_that_the_same_commit_has_touched_holds_a_removal() {
    let mut world = World::story();
    let neighbours = ["same/broken", "other/broken", "paused/b", "template/broken"];
    let with = |own: &[&'static str]| [&neighbours[..], own].concat();
    world.push(&with(&["own/a", "own/x", "own/y", "own/z"]));
    for (name, source) in [("own", "one"), ("same", "one"), ("other", "two"), ("paused", "two")] {
        world.deliver_folder(&format!("system/{name}"), source);
    }
    let template = json!([{"sourceRef": {"name": "one"}, "jinja": {"path": "template/broken.yaml"}}]);
    deliver(&mut world.hub, "system/template", json!({"components": [component("c", template)]}));
    world.rest();
    let mut paused = component("c", json!([folder("two", "paused")]));
    paused["suspend"] = json!(true);
    deliver(&mut world.hub, "system/paused", json!({"components": [paused]}));
    world.rest();

    world.push(&with(&["own/a", "own/y", "own/z"]));
    world.rest();
    assert!(!world.has("x"));
    world.restart_hub();
    world.push(&with(&["own/a", "own/z"]));
    world.rest();
    assert!(!world.has("y"));

    world.protect("z");
    world.push(&with(&["own/a", "same/z"]));
    world.rest();
    world.restart_hub();
    world.clusters[0].process = None;
    world.rest();
    world.expect_said("workloadclusters", "east", "Delivery/system/same/c has yet to arrive");
}

#[test]
fn a_removal_waits_for_a_watch_however_late_that_is() {
    let mut world = World::story();
    world.put_policy("p", json!({}));
    ["handed", "dropped"].into_iter().for_each(|name| world.put_object(name, "p"));
    world.rest();
    world.protect("handed");

    world.hub.process.as_mut().unwrap().stalled = Some("deliveries".into());
    world.deliver_inline("system/taker", &["handed"]);
    ["shop/handed", "shop/dropped"].into_iter().for_each(|name| world.hub.write("configmaps", name, None));
    world.rest();
    assert!(world.has("dropped"));
    world.calm_down();
    assert!(!world.has("dropped"));
}

#[test]
fn a_removal_that_waits_long_for_a_fetch_says_so() {
    let mut world = World::story();
    world.deliver_inline("system/own", &["a", "dropped"]);
    world.push(&["slow/b"]);
    world.deliver_folder("system/slow", "one");
    world.rest_without(FETCHES);
    world.deliver_inline("system/own", &["a"]);
    world.rest_without(FETCHES);
    assert!(world.has("dropped"));
    world.expect_said("workloadclusters", "east", "the Delivery system/slow is still being fetched");
    world.rest();
    assert!(!world.has("dropped"));
    world.expect_said("workloadclusters", "east", "NoneHeld");
}

#[test]
fn a_renamed_component_waits_for_its_rollout_and_is_rolled_back_with_it() {
    let mut world = World::story();
    let canary =
        json!({"name": "canary", "clusterSelectors": [{"matchLabels": {"spokesync.io/name": "east"}}]});
    let revise = |world: &mut World, part: Value, paused: bool| {
        let rollout = json!({"steps": [canary], "minReadyDuration": "0s", "progressDeadline": "40s", "onFailure": "Rollback", "paused": paused});
        deliver(&mut world.hub, "system/d", json!({"components": [part], "rollout": rollout}));
        world.rest();
    };
    revise(&mut world, component("old", inline(&["old"])), false);
    let mut never_ready = component("new", inline(&["new"]));
    never_ready["readiness"] = json!([{"target": {"kind": "ConfigMap"}, "readyIf": "false"}]);
    let on_both =
        |world: &World, name| world.clusters.each_ref().map(|cluster| cluster.objects.contains_key(name));

    revise(&mut world, never_ready.clone(), true);
    assert_eq!([on_both(&world, "old"), on_both(&world, "new")], [[true; 2], [false; 2]]);
    revise(&mut world, never_ready, false);
    assert_eq!([on_both(&world, "old"), on_both(&world, "new")], [[false, true], [true, false]]);
    world.rest();
    assert_eq!(world.status("deliveries", "system/d")["rollout"]["state"], "RolledBack");
    assert_eq!(on_both(&world, "old"), [true; 2]);

    revise(&mut world, component("new", inline(&["new"])), false);
    assert_eq!([on_both(&world, "old"), on_both(&world, "new")], [[false; 2], [true; 2]]);
}

#[test]
fn an_object_can_move_into_a_dependency_with_other_content() {
    let mut world = World::story();
    let revise = |world: &mut World, base: Value, app: &[&str]| {
        let mut app = component("app", inline(app));
        app["dependsOn"] = json!(["base"]);
        deliver(&mut world.hub, "system/d", json!({"components": [component("base", base), app]}));
        world.rest();
    };
    revise(&mut world, inline(&["a"]), &["b", "moved"]);
    world.protect("moved");
    revise(&mut world, json!([{"manifests": {"inline": object("moved", 2, json!({}))}}]), &["b"]);
    assert_eq!(world.clusters[0].objects["moved"]["data"]["version"], "2");
    assert_eq!(world.status("deliveries", "system/d")["complianceState"], "Compliant");
}

#[test]
fn a_delete_hook_runs_only_when_the_objects_go() {
    let mut world = World::story();

    let hook = object("hook-wipe", 1, json!({"argocd.argoproj.io/hook": "PostDelete", "life": "1"}));
    let revise = |world: &mut World, name: &str, more: &str| {
        let text = [hook.clone(), object("a", 1, json!({})), object(more, 1, json!({}))].join("\n");
        deliver(
            &mut world.hub,
            "system/d",
            json!({"components": [component(name, json!([{"manifests": {"inline": text}}]))]}),
        );
        world.rest();
    };
    revise(&mut world, "old", "b");
    revise(&mut world, "new", "c");
    assert!(world.clusters[0].hooks.is_empty() && world.has("a") && !world.has("b"));
    world.hub.write("deliveries", "system/d", None);
    world.rest();
    assert!(world.clusters[0].hooks.len() == 1 && !world.has("a"));
}

#[test]
fn nothing_is_sent_before_its_finalizer_is_stored() {
    let mut world = World::story();
    world.deliver_inline("system/d", &["a"]);
    let mut writes = Vec::new();
    for _ in 0..5 {
        world.rest_without(1);
        let calls = &mut world.hub.process.as_mut().unwrap().calls;
        writes
            .extend(calls.extract_if(.., |call| matches!(call, super::hub::Call::Action(Action::Write(..)))));
        while world.step(0, 1, false).is_some() {}
    }
    assert!(!writes.is_empty() && !world.has("a"));
    world.hub.process.as_mut().unwrap().calls.extend(writes);
    world.rest();
    assert!(world.has("a"));
}

#[test]
fn a_source_that_is_reconciled_during_each_fetch_still_delivers() {
    let mut world = World::story();
    world.push(&["own/a"]);
    world.deliver_folder("system/own", "one");
    world.rest();
    for _ in 0..4 {
        world.push(&["own/a", "own/later"]);
        world.rest_without(FETCHES);
        reconcile(&mut world.hub, "sources", "system/one", &mut world.random);
        world.rest_without(FETCHES);
        for fetched in std::mem::take(&mut world.hub.process.as_mut().unwrap().fetches) {
            world.tell_hub(fetched);
        }
    }
    assert!(world.has("later"));
}

#[test]
fn an_instance_goes_when_it_is_deleted_and_its_objects_stay_when_its_crd_is() {
    let mut world = World::story();
    let create = |world: &mut World| {
        world.hub.write("boxes", "system/box", Some(json!({"spec": {"size": 1}})));
        world.rest();
    };
    offer_boxes(&mut world.hub);
    world.rest();
    create(&mut world);
    assert!(world.has("boxed"));
    world.hub.failing_rounds = 2;
    world.hub.write("boxes", "system/box", None);
    world.rest();
    assert!(!world.has("boxed") && world.hub.store.get("boxes", "system/box").is_none());

    create(&mut world);
    world.protect("boxed");
    world.hub.delete_crd(FACADE);
    world.rest();
    world.restart_hub();
    world.rest();
    world.expect_said("facades", FACADE, "CRDDeleted");
    assert!(world.hub.store.get(CRDS, FACADE).is_some());
}

#[test]
fn a_grant_takes_nothing_from_a_policy_and_its_end_gives_it_nothing() {
    let mut world = World::story();
    world.put_policy("p", json!({}));
    world.put_object("earlier", "p");
    world.rest();
    world.protect("earlier");
    world.admit_tenant("shop");
    world.rest();
    world.expect_said("bindingpolicies", "p", "clusters keep it");

    world.pass(Duration::from_secs(3600));
    world.put_object("private", "p");
    Author::toggle_grant(&mut world.hub);
    world.rest();
    world.restart_hub();
    world.rest();
    assert!(!world.has("private"));
    world.hub.write(
        "namespaces",
        "shop",
        Some(json!({"metadata": {"labels": {"spokesync.io/tenant-since": null}}})),
    );
    world.rest();
    assert!(world.has("private"));
}

#[test]
fn a_tenants_cluster_keeps_what_it_has_and_gets_only_what_asks_for_it() {
    let mut world = World::story();
    world.put_policy("all", json!({}));
    world.put_object("of-a-policy", "all");
    world.deliver_inline("system/all", &["of-a-delivery"]);
    world.rest();
    ["of-a-policy", "of-a-delivery"].into_iter().for_each(|name| world.protect(name));

    world.label_east(json!({"spokesync.io/owner-namespace": "team"}));
    world.rest();
    world.restart_hub();
    world.put_object("more", "all");
    world.deliver_inline("system/all", &["of-a-delivery", "yet-more"]);
    world.put_policy("new", json!({"matchLabels": {"colour": "red"}}));
    world.put_object("new", "new");
    world.put_policy("asking", json!({"matchLabels": {"spokesync.io/owner-namespace": "team"}}));
    world.put_object("asked", "asking");
    world.rest();
    assert_eq!(["more", "yet-more", "new", "asked"].map(|name| world.has(name)), [false, false, false, true]);
    let desired = world.hub.process.as_ref().unwrap().core.view().desired_state(&"east".parse().unwrap());
    assert!(desired.keys().all(|id| id.as_binding() != Some("new")));
}

#[test]
fn a_policy_counts_a_cluster_that_it_has_lost_until_its_objects_have_gone_also_after_a_restart() {
    let mut world = World::story();
    world.put_policy("p", json!({"matchLabels": {"colour": "red"}}));
    world.put_object("a", "p");
    world.rest();
    world.hub.failing_rounds = u32::MAX;
    world.label_east(json!({"colour": "blue"}));
    world.rest();
    world.restart_hub();
    world.rest();
    assert_eq!(world.status("bindingpolicies", "p")["summary"]["removing"], 1);
    world.expect_said("workloadclusters", "east", "the API server is busy");
    world.hub.failing_rounds = 0;
    world.rest();
    assert!(!world.has("a") && world.status("bindingpolicies", "p")["summary"]["removing"].is_null());
}

#[test]
fn a_held_delivery_does_not_keep_what_another_had_just_applied_when_the_agent_crashed() {
    let mut world = World::story();
    world.deliver_inline("system/held", &["a"]);
    world.rest();
    deliver(
        &mut world.hub,
        "system/held",
        json!({"components": [component("c", json!([{"manifests": {"inline": "kind: ["}}]))]}),
    );
    world.deliver_inline("system/own", &["b"]);
    world.rest();
    world.protect("a");
    world.deliver_inline("system/own", &["b", "fresh"]);
    for n in (0..10_000).map(|n| n % (2 * KINDS_OF_STEP)) {
        if !world.has("fresh") {
            world.step(n % 2, n / 2, false);
            world.pass(Duration::from_millis(1));
        }
    }
    assert!(world.has("fresh"));
    world.clusters[0].process = None;
    world.cut(0);
    world.hub.write("deliveries", "system/own", None);
    world.rest();
    assert!(!world.has("fresh") && !world.has("b"));
}

#[test]
fn an_object_that_leaves_a_policy_waits_for_a_fetch_that_has_only_just_begun() {
    let mut world = World::story();
    world.push(&["taker/b"]);
    world.deliver_folder("system/taker", "one");
    world.put_policy("p", json!({}));
    world.put_object("moved", "p");
    world.rest();
    world.protect("moved");

    world.push(&["taker/b", "taker/moved"]);
    world.put_object("moved", "nobody");
    world.rest_without(FETCHES);
    world.expect_said("deliveries", "system/taker", "it is being fetched");
    world.calm_down();
    assert!(world.has("moved"));
}

#[test]
fn a_commit_to_other_files_is_reported_and_sends_a_cluster_nothing() {
    let mut world = World::story();
    world.push(&["own/a"]);
    world.deliver_folder("system/own", "one");
    world.rest();
    let (sent, reported) = (world.frames_received, world.status("deliveries", "system/own").clone());

    world.push(&["own/a", "other/b"]);
    world.rest();
    let revision = world.status("sources", "system/one")["artifact"]["revision"].as_str().unwrap().to_owned();
    assert!(!reported.to_string().contains(&revision));
    world.expect_said("workloadclusters", "east", &revision);
    world.expect_said("deliveries", "system/own", &revision);
    assert_eq!(world.frames_received, sent);
}

#[test]
fn a_change_waits_for_a_dependency_whose_fetch_has_only_just_begun() {
    let mut world = World::story();
    let deliver_app = |world: &mut World, objects: &[&str]| {
        let spec = json!({"dependsOn": [{"name": "base"}], "components": [component("c", inline(objects))]});
        deliver(&mut world.hub, "system/app", spec);
    };
    world.push(&["base/a"]);
    world.deliver_folder("system/base", "one");
    deliver_app(&mut world, &["early"]);
    world.rest();

    world.push(&["base/a", "base/b"]);
    deliver_app(&mut world, &["early", "late"]);
    world.rest_without(FETCHES);
    assert!(world.has("early") && !world.has("late"));
    world.rest();
    assert!(world.has("b") && world.has("late"));
}

#[test]
fn a_failure_is_reported_however_often_other_files_are_pushed() {
    for tenths_between_pushes in [5, 7, 9, 11, 13] {
        let mut world = World::story();
        world.push(&["own/a"]);
        world.deliver_folder("system/own", "one");
        world.rest();
        for tenth in 0..80 {
            if tenth % tenths_between_pushes == 0 {
                world.push(&["own/a", "own/broken", &format!("other/c{tenth}")]);
            }
            let is_fetching = tenth % tenths_between_pushes < 3;
            world.tick(Duration::from_millis(100), if is_fetching { FETCHES } else { KINDS_OF_STEP });
        }
        let state = &world.status("deliveries", "system/own")["complianceState"];
        assert_ne!(state, "Compliant", "{tenths_between_pushes}");
    }
}
