//! A user whose policy has a rollout, with `east` as its canary. Some of the edits are refused by every
//! cluster, and a second policy, which has no rollout, sends one of the objects too.

use std::collections::{BTreeMap, BTreeSet};

use fastrand::Rng;
use serde_json::{Value, json};

use super::{World, cluster::Cluster, hub::Side};

const SHARED: &str = "a";
const NAMES: [&str; 4] = [SHARED, "b", "c", "d"];

/// Each object's `data`.
type Content = BTreeMap<&'static str, Value>;

#[derive(Default)]
pub struct Staged {
    version: u64,
    bad_versions: BTreeSet<u64>,
    /// All that the hub has had since the last rollout that was seen to be complete, and that one's.
    history: Vec<Content>,
    pub rollbacks: u64,
}

fn content<'a>(get: impl Fn(&str) -> Option<&'a Value>) -> Content {
    NAMES.into_iter().filter_map(|name| Some((name, get(name)?["data"].clone()))).collect()
}

fn on_the_hub(hub: &Side) -> Content {
    content(|name| hub.store.get("configmaps", name))
}

fn is_good(content: &Content) -> bool {
    content.values().all(|data| data["bad"].is_null())
}

fn steer(hub: &mut Side, patch: Value) {
    hub.write("bindingpolicies", "staged", Some(patch));
}

impl Staged {
    fn put(&mut self, hub: &mut Side, name: &str, is_bad: bool) {
        self.version += 1;
        if is_bad {
            self.bad_versions.insert(self.version);
        }
        let data =
            json!({"version": self.version.to_string(), "fixed": "yes", "bad": is_bad.then_some("yes")});
        hub.write("configmaps", name, Some(json!({"metadata": {"namespace": "shop"}, "data": data})));
        self.history.push(on_the_hub(hub));
    }

    pub fn edit(&mut self, hub: &mut Side, random: &mut Rng) {
        let name = random.choice(NAMES).unwrap();
        match random.u32(..12) {
            choice @ 0..8 => self.put(hub, name, choice < 2),
            8..10 if name != SHARED => {
                hub.write("configmaps", name, None);
                self.history.push(on_the_hub(hub));
            }
            10 => steer(hub, json!({"spec": {"rollout": {"paused": random.bool()}}})),
            _ => retry(hub, random),
        }
    }

    /// After each step.
    pub fn check(&self, [canary, rest]: &[Cluster; 2]) {
        assert!(rest.tried.is_subset(&canary.tried), "something has passed the canary by");
        assert!(rest.tried.is_disjoint(&self.bad_versions), "a bad revision has got past the canary");
    }
}

fn retry(hub: &mut Side, random: &mut Rng) {
    steer(
        hub,
        json!({"metadata": {"annotations": {"spokesync.io/reconcile-at": random.u64(..).to_string()}}}),
    );
}

impl World {
    pub(super) fn begin_rollouts(&mut self) {
        let mut staged = Staged::default();
        NAMES[..3].iter().for_each(|name| staged.put(&mut self.hub, name, false));
        self.clusters.iter_mut().for_each(|cluster| cluster.may_roll_back = true);
        let rollout = json!({
            "steps": [{"name": "canary", "clusterSelectors": [{"matchLabels": {"spokesync.io/name": "east"}}]}],
            "minReadyDuration": self.random.choice(["0s", "2s"]), "progressDeadline": self.random.choice(["5s", "20s"]),
            "onFailure": self.random.choice(["Halt", "Rollback", "Rollback"]),
        });
        let spec = |names: &[&str]| json!({"clusterSelectors": [{}], "downsync": [{"resources": ["configmaps"], "objectNames": names}]});
        steer(&mut self.hub, json!({"spec": spec(&NAMES)}));
        steer(&mut self.hub, json!({"spec": {"rollout": rollout}}));
        self.staged = Some(staged);
        self.settle_rollout();
        self.hub.write("bindingpolicies", "eager", Some(json!({"spec": spec(&[SHARED])})));
    }

    /// Expects a good revision to arrive everywhere, and a bad one to leave no trace if it is rolled back.
    pub(super) fn settle_rollout(&mut self) {
        steer(&mut self.hub, json!({"spec": {"rollout": {"paused": null}}}));
        let wanted = on_the_hub(&self.hub);
        let policy = |world: &Self| world.hub.store.get("bindingpolicies", "staged").unwrap().clone();
        let state = |world: &Self| policy(world)["status"]["rollout"]["state"].clone();
        // Faults, and the long pauses here, can fail a good one.
        for _ in 0..8 {
            self.calm_down();
            if state(self) == "Complete" || !is_good(&wanted) && state(self) != "Progressing" {
                break;
            }
            if state(self) != "Progressing" {
                self.expect_no_trace();
                retry(&mut self.hub, &mut self.random);
                self.run_briskly();
            }
        }
        self.calm_down();
        if is_good(&wanted) {
            assert_eq!(state(self), "Complete", "{}", policy(self)["status"]);
            assert_eq!(self.contents(), [wanted.clone(), wanted.clone()]);
            self.staged.as_mut().unwrap().history = vec![wanted];
        } else {
            assert!(state(self) == "Halted" || state(self) == "RolledBack", "{}", policy(self)["status"]);
            self.expect_no_trace();
        }
    }

    pub(super) fn run_briskly(&mut self) {
        for _ in 0..40 {
            self.pass(std::time::Duration::from_millis(500));
            self.run_to_rest();
        }
    }

    fn contents(&self) -> [Content; 2] {
        self.clusters.each_ref().map(|cluster| content(|name| cluster.objects.get(name)))
    }

    fn expect_no_trace(&mut self) {
        let status = &self.hub.store.get("bindingpolicies", "staged").unwrap()["status"];
        let [canary, rest] = self.contents();
        let staged = self.staged.as_mut().unwrap();
        if status["rollout"]["state"] == "RolledBack" && status["rollout"]["cycle"] != 0 {
            for content in [&canary, &rest] {
                assert!(
                    is_good(content) && staged.history.contains(content),
                    "{content:?} is no revision to go back to"
                );
            }
            // The canary may have proved a revision that has not reached the rest, but never the other way round.
            let history = &staged.history;
            assert!(
                history.iter().rposition(|content| *content == canary)
                    >= history.iter().position(|content| *content == rest),
                "the canary has gone back further than the rest: {status}"
            );
            staged.rollbacks += 1;
        }
    }
}
