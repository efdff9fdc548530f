//! What to do about a chart's hook. It is written only in its own step, and never repaired.

use std::{sync::Arc, time::Instant};

use spokesync_api::Reason;
use spokesync_proto::{Clause, ObjectKey, UnitId};

use crate::{
    object::{Hook, Live, Options, Origin, Problem, Removal},
    state::{
        Agent,
        model::{
            io::{Apply, Cause, Operation, Remove, Task},
            queue::Blocker,
            run::{self, Run},
            tracked::{ObjectState, Tracked},
        },
        objects::{
            kinds::resource_of,
            plan::{Step, exclusion},
        },
    },
};

fn deletion(key: &ObjectKey, live: &Live) -> Option<Task> {
    let remove = Remove {
        uid: live.uid.clone(),
        resource_version: live.resource_version.clone(),
        how: Removal::Delete,
        is_awaited: true,
        needs_an_operator: false,
    };
    (Removal::of(key, live.origin, live.prune) == Some(Removal::Delete)).then_some(Task::Remove(remove))
}

/// One of these that stayed would pass for this run's.
fn runs_once(key: &ObjectKey) -> bool {
    matches!(key.kind.parts(), ("batch", "Job") | ("", "Pod") | ("argoproj.io", "Workflow"))
}

impl Agent {
    /// A delete hook is in no unit any longer, and so must be made known again.
    pub(crate) fn summon_hooks(&mut self, id: &UnitId) {
        for clause in self.runs.all.get(id).map(|run| run.hooks().to_vec()).unwrap_or_default() {
            self.follow_kind_of(id, &clause, &Options::default());
            self.objects.entry(clause.key().clone()).or_default();
            self.dirty.insert(clause.key().clone());
        }
    }

    /// What a departing run has had goes on running, under another owner or under none. A delete hook would tear it down.
    pub(crate) fn lives_on(&self, id: &UnitId, run: &Run) -> bool {
        let stays = |clause: &Clause| {
            let fate = self.live(clause.key()).map(|live| Removal::of(clause.key(), live.origin, live.prune));
            self.is_wanted(clause.key()) || matches!(fate, Some(None | Some(Removal::Release(_))))
        };
        let mut objects = run.to_prune.clauses().filter(|clause| !clause.is_hook()).peekable();
        run.delete_hooks().any(|hook| self.is_wanted(hook.key()) || self.has_passed_on(id, run, hook))
            || objects.peek().is_some() && objects.all(stays)
    }

    fn is_left_as_it_is(&self, clause: &Clause) -> bool {
        clause.create_only && self.live(clause.key()).is_some_and(|live| !live.deleting)
    }

    /// Whether it has succeeded. `None` until it has ended.
    pub(crate) fn hook_outcome(&self, run: &Run, clause: &Clause) -> Option<bool> {
        if self.is_left_as_it_is(clause) {
            return Some(true);
        }
        self.live(clause.key()).filter(|live| live.stamp == Some(run.hook_digest(clause)))?.outcome
    }

    /// A hook's object is the only trace of its run until the run's progress is stored.
    pub(crate) fn is_an_unstored_trace(&self, key: &ObjectKey) -> bool {
        self.runs.leaving(key).any(|(id, run)| {
            let stored = self.ledger.stored_run(id).and_then(|stored| stored.stored.progress);
            run.to_prune.get(key).is_some_and(Clause::is_hook)
                && stored.is_some_and(|stored| stored != run.progress)
        })
    }

    pub(crate) fn is_swept(&self, clause: &Clause) -> bool {
        let key = clause.key();
        clause.create_only
            || self.objects.get(key).is_some_and(Tracked::is_wanted_to_stay)
            || self.kinds.get(&key.kind).is_none_or(|kind| kind.listed)
                && !self.queue.is_running(key)
                && self.live(key).is_none_or(|live| live.deleting || deletion(key, live).is_none())
    }

    fn turn_of(&self, key: &ObjectKey) -> Option<(&UnitId, &Run, &Clause)> {
        let offering = self.objects.get(key)?.offers.keys().filter_map(|id| self.runs.all.get_key_value(id));
        offering
            .chain(self.runs.leaving(key))
            .find_map(|(id, run)| Some((id, run, run.hooks().iter().find(|hook| hook.key() == key)?)))
    }

    /// What is not ours is not watched, so only another try shows that it has gone.
    pub(crate) fn pause_blocked_hook(&mut self, key: &ObjectKey, now: Instant) {
        let is_blocked =
            self.turn_of(key).is_some_and(|(_, run, clause)| self.is_blocked_by_an_earlier_one(run, clause));
        if is_blocked && let Some(tracked) = self.objects.get_mut(key) {
            let message = "an earlier one of this name is there, which spokesync may not delete; delete it, and the hook runs";
            tracked.failed(Problem::new(Reason::HookBlocked, message), now);
        }
    }

    /// `None` unless the object is a hook that a run has, or whose turn it is.
    pub(crate) fn plan_hook(&self, key: &ObjectKey, now: Instant) -> Option<(Step, ObjectState)> {
        let tracked = self.objects.get(key)?;
        let turn = self.turn_of(key);
        // An object that is to stay is written as a hook only for a namesake in its own unit.
        let is_of_a_namesake = turn.is_some_and(|(id, run, _)| {
            matches!(run.step(), Some(run::Step::Hook(_)))
                && tracked.winner().is_some_and(|(winner, _)| winner == id)
        });
        if tracked.is_wanted_to_stay() && !is_of_a_namesake {
            return None;
        }
        let Some((id, run, clause)) = turn else {
            return tracked.is_wanted().then_some((Step::Rest, ObjectState::Applied));
        };
        let kind = self.kinds.get(&key.kind)?;
        let failure = match run.progress.hook_failed {
            true => Some(Problem::new(
                Reason::HookFailed,
                "this hook has failed; it runs again for a change, or for `spokesync reconcile`",
            )),
            false => kind.problem.clone().or(tracked.failure.as_ref().map(|failure| failure.problem.clone())),
        };
        let standing = failure.map_or(
            ObjectState::Ailing(Problem::new(Reason::HookRunning, "this hook has yet to succeed")),
            ObjectState::Failed,
        );
        let task = if run.is_inheriting() {
            self.inheritance_task(id, clause)
        } else {
            self.hook_task(id, run, clause)
        };
        let task =
            if kind.listed && kind.problem.is_none() && !self.queue.is_running(key) { task } else { None };
        let Some(task) = task else { return Some((Step::Rest, standing)) };
        if !runs_once(key)
            && let Some(problem) = tracked.live.as_ref().and_then(exclusion)
        {
            return Some((Step::Wait(Blocker::Resumption), ObjectState::Failed(problem)));
        }

        // What has run must be on record before its traces go, or a restart would run it again.
        let is_stored = self.ledger.surely_has_kind(&key.kind)
            && self.ledger.stored_run(id).is_some_and(|stored| stored.stored.progress == Some(run.progress));
        // An object that is to be pruned must be on record as a leftover before it is ours.
        let is_stored = is_stored
            && (!run.is_inheriting()
                || self.ledger.stored_run(id).is_some_and(|stored| stored.to_prune == run.to_prune));
        let step = match tracked.failure.as_ref().map(|failure| failure.retry_at).filter(|at| now < *at) {
            _ if !self.has_desired_state
                || self.receiver.units().get(id).is_some_and(|unit| unit.remembered) =>
            {
                Step::Wait(Blocker::Hub)
            }
            _ if run.terms.suspended || run.has_conflict => Step::Wait(Blocker::Turn),
            _ if self.suspension.stops(tracked.live.as_ref()).is_some() => Step::Wait(Blocker::Resumption),
            _ if !is_stored => Step::Wait(Blocker::Ledger),
            Some(at) => Step::Wait(Blocker::Until(at)),
            None => Step::Run(Operation {
                key: key.clone(),
                resource: resource_of(clause),
                identity: self.runs.identity(id),
                is_confidential: self.is_confidential(key),
                task,
            }),
        };
        Some((step, standing))
    }

    fn is_blocked_by_an_earlier_one(&self, run: &Run, clause: &Clause) -> bool {
        let stays = |live: &Live| {
            !live.deleting
                && live.stamp != Some(run.hook_digest(clause))
                && deletion(clause.key(), live).is_none()
        };
        runs_once(clause.key())
            && matches!(run.step(), Some(run::Step::Hook(_)))
            && self.live(clause.key()).is_some_and(stays)
    }

    fn hook_task(&self, id: &UnitId, run: &Run, clause: &Clause) -> Option<Task> {
        let key = clause.key();
        let hook = Hook::of(&clause.manifest);
        let digest = run.hook_digest(clause);
        // A create fails for as long as that one is there.
        let live = if self.is_blocked_by_an_earlier_one(run, clause) { None } else { self.live(key) };
        let is_spent = matches!(run.step(), Some(run::Step::Sweep(_)))
            || run.progress.hook_failed && hook.is_deleted("hook-failed");
        let is_to_stay = self.objects.get(key).is_some_and(Tracked::is_wanted_to_stay);
        match live {
            Some(live) if live.deleting => return None,
            _ if self.is_left_as_it_is(clause) => return None,
            _ if is_spent => return deletion(key, live.filter(|_| !is_to_stay)?),
            _ if run.progress.hook_failed => return None,
            Some(live) if live.stamp == Some(digest) => return None,
            _ => {}
        }
        let makes_way = live
            .filter(|_| !is_to_stay && (runs_once(key) || hook.is_deleted("before-hook-creation")))
            .and_then(|live| deletion(key, live));
        Some(makes_way.unwrap_or_else(|| {
            Task::Apply(Apply {
                manifest: Arc::new(clause.manifest.as_ref().clone().with_digest(digest)),
                unit: id.clone(),
                cause: live.map_or(Cause::Missing, |live| {
                    if live.origin == Origin::Foreign { Cause::Foreign } else { Cause::Changed }
                }),
                uid: live.map(|live| live.uid.clone()),
                created: live.is_none_or(|live| live.origin == Origin::Created),
                kept: Vec::new(),
                preserved: clause
                    .handling
                    .iter()
                    .filter(|_| live.is_some())
                    .flat_map(|handling| handling.preserved.clone())
                    .collect(),
                succeeds_helm: false,
                replaceable: false,
                bare_namespace: true,
            })
        }))
    }
}
