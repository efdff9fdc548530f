//! A policy's part in its history: its inputs, its course, and the earlier revisions that it delivers.

use std::{collections::BTreeMap, mem};

use spokesync_api::{History, RolloutStatus};

use super::{BindingChanges, Policies, replay::ReplayedUnit, unit::BindingMode};
use crate::{
    clusters::ClusterChanges,
    effects::Effects,
    history::{
        Advanced, ClusterStanding, Course, Owner, Plan, Plans, ReplayChanges, Replays, Review, conclude,
        has_approvals,
    },
    model::{AssignmentChanges, BindingName, OwnerId},
    placement::Fleet,
    queue::Urgency,
};

impl Policies {
    /// The plans of the policies that have changed since the last poll.
    pub fn plans(&self) -> Plans {
        let plan = |name: &BindingName| {
            let policy = self.policies.get(name)?;
            let Some(status) = &policy.status else { return Some(Plan::default()) };
            let request = policy.undo_request();
            Some(Plan::new(&status.history, status.rollout.as_ref(), request))
        };
        self.observed.iter().map(|name| (OwnerId::Binding(name.clone()), plan(name))).collect()
    }

    /// Brings the courses and the replays up to date, after the units have been.
    pub(super) fn follow_replays(
        &mut self,
        (replays, replay_changes): (&Replays, &ReplayChanges),
        (fleet, cluster_changes): (Fleet<'_>, &ClusterChanges),
        bindings: &BTreeMap<BindingName, BindingChanges>,
        assignments: &mut AssignmentChanges,
        fx: &mut Effects,
    ) {
        let replanned = replay_changes.courses.iter().filter_map(OwnerId::as_binding);
        self.replaying.extend(replanned.cloned());
        for name in mem::take(&mut self.replaying) {
            let owner = OwnerId::Binding(name.clone());
            let selected = &fleet.placements.of_binding(&name).selected;
            let is_live = self.compiled.get(&name).is_some_and(|it| it.options.mode == BindingMode::Live);
            let Some(unit) = self.units.get_mut(&name) else { continue };
            let course =
                if is_live { replays.course(&owner, unit.inputs_digest()) } else { Course::default() };
            let is_replanned = replay_changes.courses.contains(&owner);
            let has_changed = mem::replace(&mut unit.course, course) != unit.course || is_replanned;
            if is_replanned {
                let mut earlier = mem::take(&mut unit.replays);
                for (number, replay) in replays.of(&owner) {
                    let known = earlier.remove(&number).and_then(Result::ok);
                    let replayed = replay.and_then(|replay| match known {
                        Some(known) if known.id == replay.id => Ok(known),
                        _ => ReplayedUnit::new(replay),
                    });
                    unit.replays.insert(number, replayed);
                }
            }

            let mut affected = if has_changed { selected.clone() } else { Default::default() };
            let moved = bindings.get(&name).into_iter().flat_map(|changes| &changes.moved);
            for cluster in affected.iter().chain(moved).chain(&cluster_changes.properties) {
                if selected.contains(cluster)
                    && let Some(detour) = unit.course.of(cluster)
                    && let Some(Ok(replay)) = unit.replays.get_mut(&detour.number)
                    && let Some(state) = fleet.clusters.get(cluster)
                {
                    replay.customizer.add_destination(cluster, state.description.properties.clone());
                }
            }
            for replay in unit.replays.values_mut().flatten() {
                affected.extend(replay.customizer.take_changes().expansions.into_values().flatten());
            }
            if !unit.replays.is_empty() {
                self.replaying.insert(name.clone());
            }
            if has_changed || !affected.is_empty() {
                assignments.may_remove = true;
                assignments.desired.extend(affected);
                self.request_status(&name, Urgency::Outcome, fleet, fx);
            }
        }
    }

    pub(super) fn advance_history(
        &self,
        name: &BindingName,
        fleet: Fleet<'_>,
        review: &mut Review<'_>,
        fx: &mut Effects,
    ) -> Option<Advanced> {
        let policy = self.policies.get(name)?;
        let unit = self.units.get(name)?;
        let stored = policy.status.as_ref().map(|status| status.history.clone()).unwrap_or_default();
        let is_live = self.compiled.get(name)?.options.mode == BindingMode::Live;
        let Some(spec) = policy.spec.as_ref().ok().filter(|_| is_live) else {
            return Some(Advanced { history: stored, in_effect: None, changes_course: false });
        };
        let owner = Owner {
            id: OwnerId::Binding(name.clone()),
            stored: &stored,
            request: policy.undo_request(),
            history_limit: spec.history_limit,
            has_approvals: has_approvals(spec.rollout.as_ref()),
            inputs: unit.inputs(&fleet.placements.of_binding(name).selected),
            course: &unit.course,
            record: &|| unit.recording(),
            can_replay: &|number| unit.replay(number).map(drop),
        };
        Some(review.recorder.advance(owner, review.approvals, fx))
    }

    /// Adds to the history how its revisions stand on the clusters.
    pub(super) fn conclude_history(
        &self,
        name: &BindingName,
        Advanced { mut history, in_effect, .. }: Advanced,
        rollout: Option<&RolloutStatus>,
        fleet: Fleet<'_>,
        fx: &Effects,
    ) -> History {
        if let (Some(number), Some(unit)) = (in_effect, self.units.get(name)) {
            let clusters = fleet.destinations(&OwnerId::Binding(name.clone())).map(|(name, cluster)| {
                ClusterStanding::new(
                    name,
                    cluster,
                    [unit.assignment(name, cluster)].into_iter(),
                    fx.in_grace(),
                )
            });
            conclude(&mut history, number, &unit.course, rollout, &Vec::from_iter(clusters));
        }
        history
    }
}
