//! What to do about one object, decided from the current state alone.

use std::{sync::Arc, time::Instant};

use spokesync_proto::{Clause, GroupKind, ObjectKey, UnitId};

use super::{
    Agent, Apply, Cause, Operation, Remove, Task, kinds::resource_of, queue::Blocker, reports::Standing,
    tracked::Tracked,
};
use crate::object::{Origin, Problem, Removal};

pub enum Step {
    /// Nothing, until something is heard about the object or its kind.
    Rest,
    Wait(Blocker),
    Run(Operation),
    /// It is not wanted, and nothing of ours is left of it.
    Forget,
}

impl Agent {
    /// The step, and how the object stands for the units that offer the chosen content.
    pub(super) fn plan(&mut self, key: &ObjectKey, now: Instant) -> (Step, Standing) {
        let (Some(tracked), Some(kind)) = (self.objects.get_mut(key), self.kinds.get(&key.kind)) else {
            return (Step::Forget, Standing::Applied);
        };
        if !tracked.is_wanted() {
            let refusal =
                tracked.failure.as_ref().map(|f| Problem { reason: "RemoveFailed", ..f.problem.clone() });
            return match self.plan_removal(key, now) {
                Step::Forget => (Step::Forget, Standing::Applied),
                step => (step, refusal.map_or(Standing::Applied, Standing::Failed)),
            };
        }
        let clause = tracked.choice().cloned();
        let is_confirmed =
            clause.as_ref().is_some_and(|clause| tracked.confirmed == Some(clause.manifest.digest()));
        let health = tracked.health();
        let waiting = |standing| if is_confirmed { health.clone() } else { standing };
        if let Some(problem) = &kind.problem {
            return (Step::Rest, Standing::Failed(problem.clone()));
        }
        if !kind.listed {
            return (Step::Rest, waiting(Standing::Unknown));
        }
        if tracked.live.as_ref().is_some_and(|live| live.deleting) {
            let message =
                "it is being deleted on the cluster, and is created again when its finalizers let it go";
            return (Step::Rest, Standing::Failed(Problem::new("Terminating", message)));
        }
        let Some(clause) = clause else { return (Step::Rest, Standing::Applied) };
        let is_running = self.queue.is_running(key);
        if let Some((live, owners)) =
            tracked.live.as_ref().and_then(|live| Some((live, live.owners_but_ocm.clone()?)))
        {
            // Removing OCM would otherwise have the object collected as garbage.
            let task = Task::Disown { resource_version: live.resource_version.clone(), owners };
            let operation = Operation { key: key.clone(), resource: resource_of(&clause), task };
            let trouble = tracked.failure.as_ref().or(tracked.disowning.as_ref());
            let step = match trouble.filter(|trouble| trouble.retry_at > now) {
                _ if is_running => Step::Rest,
                Some(trouble) => Step::Wait(Blocker::Until(trouble.retry_at)),
                None => Step::Run(operation),
            };
            return (
                step,
                trouble.map_or(Standing::Pending, |trouble| Standing::Failed(trouble.problem.clone())),
            );
        }
        let is_left_alone = tracked.is_create_only() && tracked.live.is_some();
        if !is_running && (is_left_alone || tracked.is_in_step(&clause.manifest, &self.hub_id)) {
            (tracked.confirmed, tracked.failure) = (Some(clause.manifest.digest()), None);
            tracked.live.iter_mut().for_each(|live| live.forget_body());
            return (Step::Rest, health);
        }

        let tracked = &self.objects[key];
        let failure = tracked.failure.as_ref();
        let standing = failure.map_or(waiting(Standing::Pending), |f| Standing::Failed(f.problem.clone()));
        if is_running {
            return (Step::Rest, standing);
        }
        match self.obstacle(key, tracked, &clause, now) {
            Some((blocker, problem)) => (Step::Wait(blocker), problem.map_or(standing, Standing::Failed)),
            None => (Step::Run(self.apply(key, tracked, &clause)), standing),
        }
    }

    /// What an apply has to wait for, with the problem if that is one.
    fn obstacle(
        &self,
        key: &ObjectKey,
        tracked: &Tracked,
        clause: &Clause,
        now: Instant,
    ) -> Option<(Blocker, Option<Problem>)> {
        // A held unit whose content was lost with a restart still has its say.
        let mut units = self.receiver.units().iter();
        let holder = units.find(|(_, unit)| unit.content.is_none() && unit.reserved.objects.contains(key));
        let stamp = tracked.live.as_ref().and_then(|live| live.stamp);
        if let Some((holder, _)) =
            holder.filter(|_| stamp.is_some_and(|stamp| stamp != clause.manifest.digest()))
        {
            return Some((Blocker::Hub, Some(held_by(holder))));
        }
        let ledger = &self.ledger.certain;
        if !ledger.has_kind(&key.kind) || !tracked.offers.keys().any(|unit| ledger.units.contains(unit)) {
            let problem = self.ledger.error.as_ref().map(|error| {
                Problem::new("StoreFailed", format!("the agent cannot write its own records: {error}"))
            });
            return Some((Blocker::Ledger, problem));
        }
        if tracked.live.is_none() && self.namespace_is_coming(&key.namespace) {
            return Some((Blocker::Namespace(key.namespace.clone()), None));
        }
        backoff(tracked, now).map(|blocker| (blocker, None))
    }

    fn wanted_namespace(&self, name: &str) -> Option<&Tracked> {
        self.objects.get(&GroupKind::namespace().object("", name)).filter(|namespace| namespace.is_wanted())
    }

    /// It is wanted and missing, and nothing has gone wrong with it so far.
    pub(super) fn namespace_is_coming(&self, name: &str) -> bool {
        let is_coming = |namespace: &Tracked| {
            namespace.live.is_none() && namespace.failure.is_none() && namespace.choice().is_some()
        };
        self.wanted_namespace(name).is_some_and(is_coming)
            && self.kinds.get(&GroupKind::namespace()).is_some_and(|kind| kind.problem.is_none())
    }

    fn apply(&self, key: &ObjectKey, tracked: &Tracked, clause: &Clause) -> Operation {
        let (live, digest) = (tracked.live.as_ref(), Some(clause.manifest.digest()));
        let cause = match live {
            None => Cause::Missing,
            Some(live) if live.origin == Origin::Foreign && tracked.confirmed.is_none() => Cause::Foreign,
            Some(live) if live.stamp.or(tracked.confirmed) == digest => Cause::Drifted,
            Some(_) => Cause::Changed,
        };
        let apply = Apply {
            manifest: Arc::clone(&clause.manifest),
            cause,
            uid: live.map(|live| live.uid.clone()),
            created: live.is_none_or(|live| live.origin == Origin::Created),
            bare_namespace: self.wanted_namespace(&key.namespace).is_none(),
        };
        Operation { key: key.clone(), resource: resource_of(clause), task: Task::Apply(apply) }
    }

    fn plan_removal(&self, key: &ObjectKey, now: Instant) -> Step {
        let (tracked, kind) = (&self.objects[key], &self.kinds[&key.kind]);
        if self.queue.is_running(key) {
            return Step::Rest;
        }
        let forbidden =
            tracked.withdrawal.as_ref().filter(|withdrawal| withdrawal.forbids_pruning).map(|_| false);
        let Some((live, how)) =
            tracked.live.as_ref().filter(|live| !live.deleting).and_then(|live| {
                Some((live, Removal::of(&key.kind, live.origin, forbidden.or(live.prune))?))
            })
        else {
            return Step::Forget;
        };
        if !kind.listed || kind.problem.is_some() {
            return Step::Rest;
        }
        // Unknown is not absent.
        let mut units = self.receiver.units().values();
        if units.any(|unit| unit.content.is_none() || unit.reserved.covers(key, &kind.resource.plural)) {
            return Step::Wait(Blocker::Hub);
        }
        if how == Removal::DeleteIfEmpty && self.has_unwanted_contents(key) {
            return Step::Wait(Blocker::Contents);
        }
        let remove = Remove { uid: live.uid.clone(), resource_version: live.resource_version.clone(), how };
        let operation =
            Operation { key: key.clone(), resource: kind.resource.clone(), task: Task::Remove(remove) };
        backoff(tracked, now).map_or(Step::Run(operation), Step::Wait)
    }

    /// Whether this Namespace or CRD holds objects of ours that may yet go.
    fn has_unwanted_contents(&self, holder: &ObjectKey) -> bool {
        let namespace = holder.kind.is_namespace().then_some(&*holder.name);
        let mut kinds = self.kinds.iter().filter(|(_, kind)| namespace.is_some() || kind.crd() == *holder);
        kinds.any(|(name, _)| {
            let from = self.objects.range(name.object(namespace.unwrap_or_default(), "")..);
            from.take_while(|(key, _)| key.kind == *name && namespace.is_none_or(|ns| ns == &*key.namespace))
                .any(|(_, tracked)| !tracked.is_wanted())
        })
    }
}

fn backoff(tracked: &Tracked, now: Instant) -> Option<Blocker> {
    tracked.failure.as_ref().map(|failure| failure.retry_at).filter(|at| *at > now).map(Blocker::Until)
}

pub fn held_by(unit: &UnitId) -> Problem {
    Problem::new(
        "HeldBy",
        format!("{unit} also sends this object, with other content; it changes when both agree"),
    )
}
