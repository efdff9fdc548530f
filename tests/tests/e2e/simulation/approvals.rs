//! A user whose owner has a canary with a check, `east`, and then a step that needs an approval. The user approves
//! late, approves without the right to, and undoes. A Notifier reports to a receiver that is often down.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use fastrand::Rng;
use serde_json::{Value, json};
use spokesync_hub_core::{
    Input,
    effects::{MeasureDone, MeasureJob},
};

use super::{
    CLUSTERS, World,
    cluster::Cluster,
    deliveries::{component, deliver, object, reconcile},
    hub::Side,
};

const NAMES: [&str; 3] = ["a", "b", "c"];

/// The version of each object.
type Content = BTreeMap<String, u64>;

#[derive(Default)]
pub struct Approver {
    is_a_policy: bool,
    version: u64,
    content: Content,
    /// A cluster with one of these versions is healthy, and fails the check.
    slow_versions: BTreeSet<u64>,
    approved_versions: BTreeSet<u64>,
    /// An approval that the user has been shown and has yet to give, with what its revision holds.
    shown: Option<(Value, Content)>,
    pub undos: u64,
}

fn content_of<'a>(objects: impl Iterator<Item = &'a Value>) -> Content {
    let version = |object: &Value| {
        let name = object["metadata"]["name"].as_str().filter(|name| NAMES.contains(name))?;
        Some((name.to_owned(), object["data"]["version"].as_str()?.parse().ok()?))
    };
    objects.filter_map(version).collect()
}

impl Approver {
    fn owner(&self) -> (&'static str, &'static str) {
        if self.is_a_policy { ("bindingpolicies", "gated") } else { ("deliveries", "system/gated") }
    }

    fn status<'a>(&self, hub: &'a Side) -> &'a Value {
        let (resource, name) = self.owner();
        &hub.store.get(resource, name).unwrap()["status"]
    }

    fn steer(&self, hub: &mut Side, patch: Value) {
        let (resource, name) = self.owner();
        hub.write(resource, name, Some(patch));
    }

    fn is_slow(&self, content: &Content) -> bool {
        content.values().any(|version| self.slow_versions.contains(version))
    }

    /// Gives an object a new version, or removes it.
    fn put(&mut self, hub: &mut Side, name: &str, is_there: bool) {
        self.version += 1;
        self.content.remove(name);
        if is_there {
            self.content.insert(name.into(), self.version);
        }
        if self.is_a_policy {
            let data = json!({"version": self.version.to_string(), "fixed": "yes"});
            let object = json!({"metadata": {"namespace": "shop"}, "data": data});
            return hub.write("configmaps", name, is_there.then_some(object));
        }
        let objects = self.content.iter().map(|(name, version)| object(name, version, json!({})));
        let stages = json!([{"manifests": {"inline": Vec::from_iter(objects).join("\n")}}]);
        deliver(hub, "system/gated", json!({"components": [component("c", stages)]}));
    }

    /// The digest of a revision and what it holds, as `diff --revision` would show it.
    fn revision(&self, hub: &Side, number: &Value) -> Option<(Value, Content)> {
        let status = self.status(hub);
        let revision = status["history"].as_array()?.iter().find(|revision| revision["number"] == *number)?;
        let ending = format!("-{number}-{}", revision["digest"].as_str()?);
        let (_, recording) = hub.recordings.iter().find(|(name, _)| name.ends_with(&ending))?;
        let recording: Value = serde_json::from_slice(recording).unwrap();
        let objects: Vec<Value> = match recording["policyV1"]["objects"].as_array() {
            Some(objects) => objects.iter().map(|stored| stored["object"].clone()).collect(),
            None => {
                let inline = &recording["deliveryV1"]["components"][0]["stages"][0]["manifests"]["inline"];
                inline.as_str()?.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
            }
        };
        Some((revision["digest"].clone(), content_of(objects.iter())))
    }

    fn look(&mut self, hub: &Side) {
        let status = self.status(hub);
        let awaiting = &status["rollout"]["awaiting"];
        let Some((digest, content)) = self.revision(hub, &awaiting["revision"]) else { return };
        if self.is_slow(&content) {
            let may_be_an_undos = status["undo"].is_object() || status["rollout"]["undecided"] == true;
            return assert!(may_be_an_undos, "a revision has got past its check: {status}");
        }
        let (resource, _) = self.owner();
        let group = if self.is_a_policy { "control.kubestellar.io" } else { "spokesync.io" };
        let spec = json!({
            "owner": {"group": group, "resource": resource, "name": "gated"}, "approver": "someone",
            "revision": awaiting["revision"], "digest": digest, "step": awaiting["step"],
        });
        self.shown = Some((spec, content));
    }

    fn approve(&mut self, hub: &mut Side, is_forged: bool, random: &mut Rng) {
        let Some((spec, content)) = self.shown.take() else { return };
        if !is_forged {
            self.approved_versions.extend(content.into_values());
        }
        let name = format!("system/{}-{}", if is_forged { "forged" } else { "given" }, random.u64(..));
        let metadata = json!({"creationTimestamp": "2020-01-01T00:00:00Z"});
        hub.write("approvals", &name, Some(json!({"metadata": metadata, "spec": spec})));
    }

    fn undo(&mut self, hub: &mut Side, to: Option<u64>, random: &mut Rng) {
        let request = json!({"at": random.u64(..).to_string(), "to": to}).to_string();
        self.steer(hub, json!({"metadata": {"annotations": {"spokesync.io/undo": request}}}));
    }

    pub fn edit(&mut self, hub: &mut Side, random: &mut Rng) {
        let name = random.choice(NAMES).unwrap();
        let newest = self.status(hub)["history"][0]["number"].as_u64().unwrap_or(1);
        match random.u32(..20) {
            0..2 => self.put(hub, name, true),
            2 => {
                self.put(hub, name, true);
                self.slow_versions.insert(self.version);
            }
            3 => self.put(hub, name, name == NAMES[0]),
            4..10 => self.look(hub),
            10..15 => self.approve(hub, random.u32(..4) == 0, random),
            15 => self.undo(hub, None, random),
            16 => self.undo(hub, Some(random.u64(1..=newest + 1)), random),
            17 => reconcile(hub, self.owner().0, self.owner().1, random),
            _ => hub.receiver_is_down ^= true,
        }
    }

    /// After each step.
    pub fn check(&self, hub: &Side, [_, guarded]: &[Cluster; 2]) {
        let unapproved = Vec::from_iter(guarded.tried.difference(&self.approved_versions));
        assert!(unapproved.is_empty(), "the versions {unapproved:?} have got past the approval");

        let status = self.status(hub);
        let mut conditions = status["conditions"].as_array().into_iter().flatten();
        let tells_of_an_undo = conditions.any(|condition| {
            condition["type"] == "Caveat" && condition["message"].as_str().unwrap().contains("is undone")
        });
        assert_eq!(tells_of_an_undo, status["undo"].is_object(), "the status contradicts itself: {status}");
    }
}

impl World {
    pub(super) fn begin_approvals(&mut self) {
        let is_a_policy = self.random.bool();
        self.begin_approvals_of(is_a_policy);
    }

    fn begin_approvals_of(&mut self, is_a_policy: bool) {
        let mut user = Approver { is_a_policy, ..Approver::default() };
        self.hub.watches_overtake = self.random.bool();
        self.clusters.iter_mut().for_each(|cluster| cluster.may_roll_back = true);
        let query = json!({"url": "http://prometheus", "query": "up", "passIf": "true", "interval": "1s", "count": 2});
        let step = |name, cluster| json!({"name": name, "clusterSelectors": [{"matchLabels": {"spokesync.io/name": cluster}}]});
        let (mut canary, mut guarded) = (step("canary", "east"), step("guarded", "west"));
        canary["checks"] = json!([{"name": "fast", "prometheus": query}]);
        canary["soak"] = json!(self.random.choice(["0s", "3s"]));
        guarded["approval"] = json!({});
        let rollout = json!({
            "steps": [canary, guarded], "minReadyDuration": "0s", "progressDeadline": "5m",
            "onFailure": self.random.choice(["Halt", "Rollback"]),
        });
        let mut spec = json!({"clusterSelectors": [{}], "rollout": rollout, "historyLimit": self.random.choice([1, 3, 10])});
        if user.is_a_policy {
            spec["downsync"] = json!([{"resources": ["configmaps"], "objectNames": NAMES}]);
        }
        user.steer(&mut self.hub, json!({"spec": spec}));
        NAMES.iter().for_each(|name| user.put(&mut self.hub, name, true));
        // The address is `https://receiver`.
        self.hub.write(
            "secrets",
            "system/hook",
            Some(json!({"data": {"address": "aHR0cHM6Ly9yZWNlaXZlcg=="}})),
        );
        let notifier =
            json!({"type": "CloudEvents", "secretRef": {"name": "hook"}, "owners": [{"name": "gated"}]});
        self.hub.write("notifiers", "system/all", Some(json!({"spec": notifier})));
        self.approver = Some(user);
        self.settle_approvals();
    }

    pub(super) fn is_slow<'a>(&self, objects: impl Iterator<Item = &'a Value>) -> bool {
        self.approver.as_ref().is_some_and(|user| user.is_slow(&content_of(objects)))
    }

    pub(super) fn measure(&self, MeasureJob { id, turn, .. }: MeasureJob) -> Input {
        let index = usize::from(id.cluster.as_str() == CLUSTERS[1]);
        let is_slow = self.is_slow(self.clusters[index].objects.values());
        let result = self.streams[index].as_ref().map(|_| if is_slow { Err("slow".into()) } else { Ok(()) });
        Input::Measured(MeasureDone { id, turn, result })
    }

    /// Approves all that waits, and returns the status once nothing moves any more.
    fn approve_all(&mut self) -> Value {
        for _ in 0..3 {
            self.calm_down();
            let user = self.approver.as_mut().unwrap();
            user.look(&self.hub);
            user.approve(&mut self.hub, false, &mut self.random);
        }
        self.calm_down();
        self.approver.as_ref().unwrap().status(&self.hub).clone()
    }

    fn expect_everywhere(&self, content: &Content, status: &Value) {
        for cluster in &self.clusters {
            assert_eq!(&content_of(cluster.objects.values()), content, "{status}");
        }
    }

    /// Expects an undo to hold, and the next good edit to end it. The receiver must have heard how each has ended.
    pub(super) fn settle_approvals(&mut self) {
        self.hub.receiver_is_down = false;
        let status = self.approve_all();
        let user = self.approver.as_mut().unwrap();
        if status["undo"].is_object() {
            user.undos += 1;
            let (_, content) = user.revision(&self.hub, &status["undo"]["to"]).unwrap();
            if !user.is_slow(&content) {
                self.expect_everywhere(&content, &status);
            }
        } else if user.is_slow(&user.content) {
            let state = &status["rollout"]["state"];
            assert!(state == "Halted" || state == "RolledBack", "{status}");
            self.expect_to_have_heard(true);
        }

        let user = self.approver.as_mut().unwrap();
        NAMES.iter().for_each(|name| user.put(&mut self.hub, name, true));
        let content = user.content.clone();
        let status = self.approve_all();
        self.expect_everywhere(&content, &status);
        assert!(status["undo"].is_null() && status["history"][0]["result"] == "Delivered", "{status}");
        assert_eq!(status["history"][0]["clusters"], 2, "{status}");
        self.expect_to_have_heard(false);
        let secrets = self.hub.store.objects.keys().filter(|(_, name)| name.contains("spokesync-revision"));
        assert!(secrets.count() <= status["history"].as_array().unwrap().len(), "a Secret is left: {status}");
    }

    fn expect_to_have_heard(&mut self, of_a_failure: bool) {
        // The longest pause between two tries to send.
        self.pass(Duration::from_secs(300));
        self.calm_down();
        let heard = &self.hub.heard;
        assert!(heard.keys().copied().eq(1..=heard.len() as i64), "a notification is lost: {heard:?}");
        let failed = |event: &Value| match event["data"]["event"].as_str()? {
            "RolledBack" if event["data"]["message"].as_str()?.contains("is undone") => None,
            "Failed" | "RolledBack" => Some(true),
            "Recovered" => Some(false),
            _ => None,
        };
        assert_eq!(heard.values().rev().find_map(failed).unwrap_or(false), of_a_failure, "{heard:#?}");
    }
}

/// A hub that has just started lets the stored status stand until the clusters have reported. `Approver::check` judges
/// each write meanwhile.
#[test]
fn an_undo_that_begins_or_ends_before_the_clusters_are_back_shows_in_the_whole_status() {
    for is_a_policy in [true, false] {
        let mut world = World::new(1);
        world.begin_approvals_of(is_a_policy);
        world.approver.as_ref().unwrap().steer(&mut world.hub, json!({"spec": {"historyLimit": 10}}));
        world.settle_approvals();
        for (to, undo) in [(2, json!(2)), (3, Value::Null)] {
            world.restart_hub();
            world.approver.as_mut().unwrap().undo(&mut world.hub, Some(to), &mut world.random);
            world.hub.start(world.deletion_brake, world.now);
            for _ in 0..5 {
                world.pass(Duration::from_secs(1));
                world.run_to_rest();
            }
            let status = world.approver.as_ref().unwrap().status(&world.hub);
            assert_eq!(status["undo"]["to"], undo, "{status}");
            world.calm_down();
        }
    }
}
