//! What the hub is told of the runs: what the cluster has of each, and what keeps that from going.

use spokesync_proto::{Clause, UnitId, wire};

use super::{Agent, run::Run, runs::Runs};

impl Runs {
    /// Why a run that is complete keeps what it has dropped, if that may go on for long.
    fn pruning_obstacle(&self, run: &Run) -> Option<String> {
        let (_, key) = run.remaining.last().filter(|_| run.is_complete())?;
        Some(format!("{key} is not removed yet: {}", self.lasting_reason_to_keep(run)?))
    }

    fn lasting_reason_to_keep(&self, run: &Run) -> Option<String> {
        self.possible_taker(run)
            .filter(|(_, taker)| taker.terms.may_last)
            .and_then(|_| self.reason_to_keep(run))
    }
}

impl Agent {
    /// The runs that have something on the cluster, or may have.
    pub(super) fn substantial_runs(&self) -> impl Iterator<Item = (&UnitId, &Run)> {
        self.runs
            .all
            .iter()
            .filter(|(id, run)| run.content_terms().is_some() || self.runs.pruning.contains(id))
    }

    pub(super) fn holdings(&self) -> wire::Holdings {
        let holding = |(id, run): (&UnitId, &Run)| {
            let chart = run.content_terms().filter(|content| content.has_chart);
            wire::Holding {
                unit: id.to_string(),
                has_been_ready: run.has_been_ready && chart.is_some(),
                install_inputs: chart.map(|content| content.install_inputs.clone()).unwrap_or_default(),
                orphans: self.ledger.stored_run(id).is_some_and(|stored| stored.terms.orphans),
                departing: run.departure.is_some(),
                package: run.content_terms().map(|content| content.package.clone()).unwrap_or_default(),
                // An upgrade that went on from what is not stored could be taken back by a crash.
                ready_package: self
                    .ledger
                    .stored_run(id)
                    .map(|stored| stored.course.ready_package.clone())
                    .unwrap_or_default(),
                obstacle: run
                    .departure
                    .map_or_else(|| self.runs.pruning_obstacle(run), |_| self.departure_obstacle(id, run))
                    .unwrap_or_default(),
            }
        };
        // Such a run stays only so that what it may have had is released, which the hub need not await.
        let lingers = |run: &Run| run.is_orphaning() && run.is_complete() && run.remaining.is_empty();
        wire::Holdings {
            units: self.substantial_runs().filter(|(_, run)| !lingers(run)).map(holding).collect(),
        }
    }

    /// Only once it has failed, timed out or met a lasting wait, as it would otherwise change with each object.
    fn departure_obstacle(&self, id: &UnitId, run: &Run) -> Option<String> {
        let key = run.hooks().first().map(Clause::key).or(run.remaining.last().map(|(_, key)| key));
        let tracked = key.and_then(|key| self.objects.get(key));
        let refusal = tracked.and_then(|tracked| Some(tracked.failure.as_ref()?.problem.message.clone()));
        let blockers = || {
            tracked?
                .live
                .as_ref()
                .filter(|live| live.deleting && run.has_timed_out)
                .map(|live| super::plan::terminating(live).message)
        };
        let cause =
            run.progress.hook_failed.then(|| "this hook has failed".into()).or(refusal).or_else(blockers);
        let waiting = || {
            self.runs
                .reason_to_keep(run)
                .or_else(|| self.runs.departing_dependant(id).map(|other| format!("{other} goes first")))
        };
        key.zip(cause)
            .map(|(key, cause)| format!("{key}: {cause}"))
            .or_else(|| self.runs.lasting_reason_to_keep(run))
            .or_else(|| run.has_timed_out.then(waiting)?)
    }
}
