//! What the hub is told of the runs: what the cluster has of each unit, and what blocks its removal.

use spokesync_proto::{Clause, UnitId, wire};

use crate::state::{Agent, model::run::Run};

impl Agent {
    /// The unit's run, if the unit has or may have objects on the cluster.
    pub(crate) fn substantial_run(&self, id: &UnitId) -> Option<&Run> {
        self.runs.all.get(id).filter(|run| run.content_terms().is_some() || self.runs.pruning.contains(id))
    }

    pub(crate) fn holding(&self, id: &UnitId) -> Option<wire::Holding> {
        let run = self.substantial_run(id)?;
        let stored = self.ledger.stored_run(id);
        // Such a run stays only to release objects that its unit may have had, and the hub need not wait for that.
        if self.runs.searching.contains(id) && run.is_complete() && run.remaining.is_empty() {
            return None;
        }
        let chart = run.content_terms().filter(|content| content.has_chart);
        let departing = run.departure.is_some() && self.runs.pruning.contains(id);
        let obstacle = if departing { self.departure_obstacle(id, run) } else { self.pruning_obstacle(run) };
        let content = self.receiver.units().get(id).and_then(|unit| unit.content.as_ref());
        let rendition = chart.and_then(|chart| chart.rendition.clone()).filter(|rendition| {
            run.departure.is_none()
                && content.is_some_and(|content| rendition.digest == content.digest().as_bytes())
        });
        Some(wire::Holding {
            rendition,
            unit: id.to_string(),
            has_been_ready: run.has_been_ready && chart.is_some(),
            install_inputs: chart.map(|content| content.install_inputs.clone()).unwrap_or_default(),
            orphans: stored.is_some_and(|stored| stored.terms.orphans),
            departing,
            package: run.content_terms().map(|content| content.package.clone()).unwrap_or_default(),
            // The stored value is reported, because a crash could take back an upgrade that went on from a value that
            // is not stored.
            ready_package: stored.map(|stored| stored.stored.ready_package.clone()).unwrap_or_default(),
            obstacle: obstacle.unwrap_or_default(),
        })
    }

    /// Why a complete run still has an object that it has dropped, if that may last for a long time.
    fn pruning_obstacle(&self, run: &Run) -> Option<String> {
        if !run.is_complete() {
            return None;
        }
        let (_, key) = run.remaining.last()?;
        Some(format!("{key} is not removed yet: {}", self.remains.blockage(key)?.message))
    }

    /// What a departing run waits for. That is given only once the run has failed, timed out or met a lasting wait,
    /// because the text would otherwise change with each object.
    pub(crate) fn departure_obstacle(&self, id: &UnitId, run: &Run) -> Option<String> {
        let reprieve = self.reason_to_keep(id, run);
        if let Some(reprieve) = reprieve.as_ref().filter(|reprieve| reprieve.may_last) {
            return Some(reprieve.reason.clone());
        }
        if let Some(key) = run.hooks().first().map(Clause::key).or(run.remaining.last().map(|(_, key)| key)) {
            let failure = self.objects.get(key).and_then(|tracked| Some(&tracked.failure.as_ref()?.problem));
            if run.progress.hook_failed {
                return Some(format!("{key}: this hook has failed"));
            }
            if let Some(problem) = failure {
                return Some(format!("{key}: {}", problem.message));
            }
            // A finalizer is usually gone in a moment, so it is reported only after the timeout.
            let is_terminating = self.live(key).is_some_and(|live| live.deleting);
            if (!is_terminating || run.has_timed_out)
                && let Some(problem) = self.remains.blockage(key)
            {
                return Some(format!("{key}: {}", problem.message));
            }
        }
        if !run.has_timed_out {
            return None;
        }
        let dependant = || self.runs.departing_dependant(id).map(|other| format!("{other} goes first"));
        reprieve.map(|reprieve| reprieve.reason).or_else(dependant)
    }
}
