//! A simulation of one Cluster's deletion, with a hub that is killed and calls that fail at any step.

use proptest::{collection::vec, prelude::*};
use serde_json::Value;

use super::*;
use crate::model::testing::{raw, seeded, yaml};

#[derive(Clone, Copy, Debug)]
enum Happening {
    Review,
    /// The hub's write is lost on its way.
    LostWrite,
    Sweep,
    FailedSweep,
    /// The cloud has removed one load balancer that a sweep had deleted.
    CloudWorks,
    HubRestarts,
    UserDeletes,
}

struct World {
    cleanups: Cleanups,
    cluster: Value,
    now: Instant,
    has_joined: bool,
    load_balancers: usize,
    sweeps: usize,
}

fn merge(object: &mut Value, patch: &Value) {
    let Some(members) = patch.as_object() else { return *object = patch.clone() };
    for (name, value) in members {
        if !value.is_null() {
            merge(&mut object[name], value);
        } else if let Some(object) = object.as_object_mut() {
            object.remove(name);
        }
    }
}

impl World {
    fn new(patch: &str) -> Self {
        let mut cluster: Value =
            yaml("{metadata: {name: lima, namespace: a, finalizers: [cluster.cluster.x-k8s.io]}, spec: {}}");
        merge(&mut cluster, &yaml(patch));
        let now = Instant::now();
        Self { cleanups: Cleanups::default(), cluster, now, has_joined: true, load_balancers: 2, sweeps: 0 }
    }

    fn is_paused(&self) -> bool {
        self.cluster["spec"]["paused"] == true
    }

    fn note(&self, name: &str) -> &str {
        self.cluster["metadata"]["annotations"][name].as_str().unwrap_or_default()
    }

    fn review(&mut self) -> Option<Step> {
        let joined = self.has_joined.then(|| Joined { cluster_uid: "u".into(), reach: Reach::Anywhere });
        self.cleanups.review(&"a/lima".into(), &Record::new(raw(self.cluster.clone())), joined, self.now)
    }

    fn sweep(&mut self, result: SweepResult) {
        let Some(job) = self.cleanups.next_job(self.now) else { return };
        assert!(self.is_paused() && !self.cluster["metadata"]["deletionTimestamp"].is_null());
        self.sweeps += 1;
        self.cleanups.finish(&job, result, self.now);
    }

    fn happen(&mut self, happening: Happening) {
        self.now += Duration::from_secs(20);
        match happening {
            Happening::Review => {
                if let Some(Step::Merge(patch)) = self.review() {
                    merge(&mut self.cluster, &patch);
                }
            }
            Happening::LostWrite => drop(self.review()),
            Happening::Sweep if self.load_balancers == 0 => self.sweep(SweepResult::Clean),
            Happening::Sweep => self.sweep(SweepResult::Waiting("it waits".into())),
            Happening::FailedSweep => self.sweep(SweepResult::Failed("no answer".into())),
            Happening::CloudWorks if self.sweeps > 0 => {
                self.load_balancers = self.load_balancers.saturating_sub(1)
            }
            Happening::CloudWorks => {}
            Happening::HubRestarts => self.cleanups = Cleanups::default(),
            Happening::UserDeletes => {
                self.cluster["metadata"]["deletionTimestamp"] = "2026-01-01T00:00:00Z".into()
            }
        }
    }

    fn delete_and_settle(&mut self) {
        for _ in 0..8 {
            for happening in
                [Happening::UserDeletes, Happening::Review, Happening::Sweep, Happening::CloudWorks]
            {
                self.happen(happening);
            }
        }
    }
}

proptest! {
    #![proptest_config(seeded(300))]

    #[test]
    fn only_a_deleted_cluster_is_swept_and_its_pause_ends_exactly_when_it_is_clean(
        happenings in vec(prop::sample::select(&[
            Happening::Review, Happening::Review, Happening::LostWrite, Happening::Sweep, Happening::FailedSweep,
            Happening::CloudWorks, Happening::HubRestarts, Happening::UserDeletes,
        ][..]), 0..60)
    ) {
        let mut world = World::new("{}");
        for happening in happenings {
            world.happen(happening);
            prop_assert_eq!(world.is_paused(), world.note(annotation::CLEANUP_STATE) == RUNNING);
            prop_assert!(world.note(annotation::CLEANUP_STATE) != DONE || world.load_balancers == 0);
        }
        world.delete_and_settle();
        prop_assert_eq!((world.load_balancers, world.is_paused()), (0, false));
        prop_assert_eq!(world.review(), None);
    }
}

#[test]
fn a_cluster_that_is_moved_or_paused_or_exempt_is_left_alone() {
    for patch in [
        "spec: {paused: true}",
        "metadata: {annotations: {cluster.x-k8s.io/paused: ''}}",
        "metadata: {annotations: {clusterctl.cluster.x-k8s.io/delete-for-move: ''}}",
        "metadata: {annotations: {spokesync.io/cleanup: None}}",
        "metadata: {finalizers: [example.com/other]}",
    ] {
        let mut world = World::new(patch);
        world.delete_and_settle();
        assert_eq!((world.sweeps, world.note(annotation::CLEANUP_STATE)), (0, ""), "{patch}");
    }
}

#[test]
fn a_hub_that_comes_too_late_does_not_freeze_the_teardown() {
    let mut world =
        World::new("status: {conditions: [{type: Deleting, reason: WaitingForControlPlaneDeletion}]}");
    world.happen(Happening::UserDeletes);
    world.happen(Happening::Review);
    world.happen(Happening::Review);
    assert!(world.is_paused());
    world.happen(Happening::FailedSweep);
    world.happen(Happening::Review);
    assert!(!world.is_paused());
}

#[test]
fn a_mistyped_scope_holds_the_deletion_until_the_user_gives_up_the_cleanup() {
    let mut world = World::new("metadata: {annotations: {spokesync.io/cleanup: volume}}");
    world.delete_and_settle();
    assert!(world.is_paused() && world.sweeps == 0);
    assert!(world.note(annotation::CLEANUP_MESSAGE).contains("must be LoadBalancers, Volumes or None"));
    world.cluster["metadata"]["annotations"][annotation::CLEANUP] = "None".into();
    world.delete_and_settle();
    assert!(!world.is_paused() && world.sweeps == 0 && world.note(annotation::CLEANUP_MESSAGE).is_empty());
}
