//! What to do about a chart's hook. A hook is written only in its own step, and is never repaired.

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
            run::Run,
            steps,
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

/// Whether an object of this kind runs only once. If an earlier object of such a kind stayed, it would be mistaken for
/// the present run's hook.
fn runs_once(key: &ObjectKey) -> bool {
    matches!(key.kind.parts(), ("batch", "Job") | ("", "Pod") | ("argoproj.io", "Workflow"))
}

impl Agent {
    /// Tracks the objects of the present step's hooks, and marks them as dirty. A delete hook needs this, because it is
    /// in no unit's content by the time that it runs.
    pub(crate) fn summon_hooks(&mut self, id: &UnitId) {
        for clause in self.runs.all.get(id).map(|run| run.hooks().to_vec()).unwrap_or_default() {
            self.follow_kind_of(id, &clause, &Options::default());
            self.objects.entry(clause.key().clone()).or_default();
            self.dirty.insert(clause.key().clone());
        }
    }

    /// Whether what a departing run has delivered goes on running, under another owner or under none. A delete hook
    /// would tear that down.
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

    /// Whether the hook has succeeded, or `None` until it has ended.
    pub(crate) fn hook_outcome(&self, run: &Run, clause: &Clause) -> Option<bool> {
        if self.is_left_as_it_is(clause) {
            return Some(true);
        }
        self.live(clause.key()).filter(|live| live.stamp == Some(run.hook_digest(clause)))?.outcome
    }

    /// Whether this leftover is a hook whose run has progress that is not stored yet. Until that is stored, the hook's
    /// object is the only trace that the hook has run.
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

    /// Schedules a retry for a hook that is blocked by an earlier object of its name. An object that is not ours is not
    /// watched, so only another try shows that it has gone.
    pub(crate) fn pause_blocked_hook(&mut self, key: &ObjectKey, now: Instant) {
        let is_blocked =
            self.turn_of(key).is_some_and(|(_, run, clause)| self.is_blocked_by_an_earlier_one(run, clause));
        if is_blocked && let Some(tracked) = self.objects.get_mut(key) {
            let message = "an earlier one of this name is there, which spokesync may not delete; delete it, and the hook runs";
            tracked.failed(Problem::new(Reason::HookBlocked, message), now);
        }
    }

    /// Plans a hook. Returns `None` unless the object is a hook that a run has, or a hook whose turn it is.
    pub(crate) fn plan_hook(&self, key: &ObjectKey, now: Instant) -> Option<(Step, ObjectState)> {
        let tracked = self.objects.get(key)?;
        let turn = self.turn_of(key);
        // An object that is to stay is written as a hook only if its own unit has a hook with the same key.
        let is_of_a_namesake = turn.is_some_and(|(id, run, _)| {
            matches!(run.step(), Some(steps::Step::Hook(_)))
                && tracked.winner().is_some_and(|(winner, _)| winner == id)
        });
        if tracked.is_wanted_to_stay() && !is_of_a_namesake {
            return None;
        }
        let Some((id, run, clause)) = turn else {
            return tracked.is_wanted().then_some((Step::Rest, ObjectState::Applied));
        };
        let kind = self.kinds.get(&key.kind)?;
        let failure = if run.progress.hook_failed {
            Some(Problem::new(
                Reason::HookFailed,
                "this hook has failed; it runs again for a change, or for `spokesync reconcile`",
            ))
        } else {
            kind.problem.clone().or(tracked.failure.as_ref().map(|failure| failure.problem.clone()))
        };
        let standing = failure.map_or(
            ObjectState::Ailing(Problem::new(Reason::HookRunning, "this hook has yet to succeed")),
            ObjectState::Failed,
        );
        if !kind.listed || kind.problem.is_some() || self.queue.is_running(key) {
            return Some((Step::Rest, standing));
        }
        let task = if run.is_inheriting() {
            self.inheritance_task(id, clause)
        } else {
            self.hook_task(id, run, clause)
        };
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
        let is_remembered = self.receiver.units().get(id).is_some_and(|unit| unit.remembered);
        let step = if !self.has_desired_state || is_remembered {
            Step::Wait(Blocker::Hub)
        } else if run.terms.suspended || run.has_conflict {
            Step::Wait(Blocker::Turn)
        } else if self.suspension.stops(tracked.live.as_ref()).is_some() {
            Step::Wait(Blocker::Resumption)
        } else if !is_stored {
            Step::Wait(Blocker::Ledger)
        } else if let Some(failure) = &tracked.failure
            && now < failure.retry_at
        {
            Step::Wait(Blocker::Until(failure.retry_at))
        } else {
            Step::Run(Operation {
                key: key.clone(),
                resource: resource_of(clause),
                identity: self.runs.identity(id),
                is_confidential: self.is_confidential(key),
                task,
            })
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
            && matches!(run.step(), Some(steps::Step::Hook(_)))
            && self.live(clause.key()).is_some_and(stays)
    }

    fn hook_task(&self, id: &UnitId, run: &Run, clause: &Clause) -> Option<Task> {
        let key = clause.key();
        let hook = Hook::of(&clause.manifest);
        let digest = run.hook_digest(clause);
        // If an earlier object blocks the hook, a create is tried, which fails for as long as that object exists.
        let live = if self.is_blocked_by_an_earlier_one(run, clause) { None } else { self.live(key) };
        let is_spent = matches!(run.step(), Some(steps::Step::Sweep(_)))
            || run.progress.hook_failed && hook.is_deleted("hook-failed");
        let is_to_stay = self.objects.get(key).is_some_and(Tracked::is_wanted_to_stay);
        if live.is_some_and(|live| live.deleting) || self.is_left_as_it_is(clause) {
            return None;
        }
        if is_spent {
            return if is_to_stay { None } else { deletion(key, live?) };
        }
        if run.progress.hook_failed || live.is_some_and(|live| live.stamp == Some(digest)) {
            return None;
        }
        let must_make_way = !is_to_stay && (runs_once(key) || hook.is_deleted("before-hook-creation"));
        if must_make_way
            && let Some(live) = live
            && let Some(task) = deletion(key, live)
        {
            return Some(task);
        }
        let cause = match live {
            None => Cause::Missing,
            Some(live) if live.origin == Origin::Foreign => Cause::Foreign,
            Some(_) => Cause::Changed,
        };
        let preserved = match &clause.handling {
            Some(handling) if live.is_some() => handling.preserved.clone(),
            _ => Vec::new(),
        };
        Some(Task::Apply(Apply {
            manifest: Arc::new(clause.manifest.as_ref().clone().with_digest(digest)),
            unit: id.clone(),
            cause,
            uid: live.map(|live| live.uid.clone()),
            created: live.is_none_or(|live| live.origin == Origin::Created),
            kept: Vec::new(),
            preserved,
            succeeds_helm: false,
            replaceable: false,
            bare_namespace: true,
        }))
    }
}
