//! What the hub has yet to hear. Only the newest state is ever sent, so nothing queues up.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use spokesync_api::Reason;
use spokesync_proto::{AGENT_FRAME_BYTES, Digest, MAX_STATUS_BYTES, ObjectKey, Unit, UnitId, wire};

use super::{
    Agent,
    model::{run::Run, tracked::ObjectState},
    requests::dry_runs::DryRun,
};
use crate::object::Problem;

const MAX_PROBLEMS: usize = 10;

/// The objects of one unit that are not yet both applied and ready.
#[derive(Default)]
struct Tally {
    unknown: HashSet<ObjectKey>,
    pending: HashSet<ObjectKey>,
    failed: BTreeMap<ObjectKey, Problem>,
    ailing: BTreeMap<ObjectKey, Problem>,
    sent: Option<wire::UnitReport>,
}

#[derive(Default)]
pub struct Reports {
    /// The hub has sent its desired state on this stream. It reads reports only after that.
    pub listening: bool,
    cluster_due: bool,
    sent_cluster: Option<wire::ClusterReport>,
    facts: Option<wire::Facts>,
    facts_due: bool,
    due_holdings: BTreeSet<UnitId>,
    sent_holdings: BTreeMap<UnitId, wire::Holding>,
    tallies: BTreeMap<UnitId, Tally>,
    due_units: BTreeSet<UnitId>,
    due_statuses: BTreeSet<ObjectKey>,
    /// The objects whose status the hub may have. Each has the digest of the last report, if the hub surely has that
    /// report.
    sent_statuses: BTreeMap<ObjectKey, Option<Digest>>,
}

impl Reports {
    pub fn set_state(&mut self, unit: &UnitId, key: &ObjectKey, state: ObjectState) {
        let Some(tally) = self.tallies.get_mut(unit) else { return };
        tally.unknown.remove(key);
        tally.pending.remove(key);
        tally.failed.remove(key);
        tally.ailing.remove(key);
        match state {
            ObjectState::Ailing(problem) => drop(tally.ailing.insert(key.clone(), problem)),
            ObjectState::Unknown => drop(tally.unknown.insert(key.clone())),
            ObjectState::Pending => drop(tally.pending.insert(key.clone())),
            ObjectState::Failed(problem) => drop(tally.failed.insert(key.clone(), problem)),
            ObjectState::Applied => {}
        }
        self.due_units.insert(unit.clone());
    }

    /// The state that `set_state` has last given the object.
    pub fn state_of(&self, unit: &UnitId, key: &ObjectKey) -> ObjectState {
        match self.tallies.get(unit) {
            Some(tally) if let Some(problem) = tally.failed.get(key) => ObjectState::Failed(problem.clone()),
            Some(tally) if let Some(problem) = tally.ailing.get(key) => ObjectState::Ailing(problem.clone()),
            Some(tally) if tally.pending.contains(key) => ObjectState::Pending,
            Some(tally) if !tally.unknown.contains(key) => ObjectState::Applied,
            _ => ObjectState::Unknown,
        }
    }

    /// Has the unit's summary sent, even if it is the same as before.
    pub fn repeat_unit(&mut self, unit: &UnitId) {
        self.tallies.entry(unit.clone()).or_default().sent = None;
        self.due_units.insert(unit.clone());
    }

    pub fn review_unit(&mut self, unit: &UnitId) {
        self.due_units.insert(unit.clone());
    }

    pub fn review_holding(&mut self, unit: &UnitId) {
        self.due_holdings.insert(unit.clone());
    }

    /// The unit's objects that are not yet both applied and ready. An object that another owner has won counts only if
    /// `with_conflicts` is set.
    pub fn unsettled(
        &self,
        unit: &UnitId,
        with_conflicts: bool,
    ) -> impl Iterator<Item = &ObjectKey> + use<'_> {
        self.tallies.get(unit).into_iter().flat_map(move |tally| {
            let failed = tally
                .failed
                .iter()
                .filter(move |(_, problem)| with_conflicts || problem.reason != Reason::Conflict);
            tally
                .unknown
                .iter()
                .chain(tally.ailing.keys())
                .chain(failed.map(|(key, _)| key))
                .chain(&tally.pending)
        })
    }

    pub fn has_conflict(&self, unit: &UnitId) -> bool {
        self.tallies
            .get(unit)
            .is_some_and(|tally| tally.failed.values().any(|problem| problem.reason == Reason::Conflict))
    }

    pub fn drop_unit(&mut self, unit: &UnitId) {
        self.tallies.remove(unit);
    }

    pub fn review_status(&mut self, key: &ObjectKey, wanted: bool) {
        if wanted || self.sent_statuses.contains_key(key) {
            self.due_statuses.insert(key.clone());
        }
    }

    /// Has the object's status sent, even if it is the same as before.
    pub fn repeat_status(&mut self, key: &ObjectKey) {
        if let Some(sent) = self.sent_statuses.get_mut(key) {
            *sent = None;
            self.due_statuses.insert(key.clone());
        }
    }

    pub fn review_cluster(&mut self) {
        self.cluster_due = true;
    }

    pub fn set_facts(&mut self, facts: wire::Facts) {
        self.facts_due |= self.facts.as_ref() != Some(&facts);
        self.facts = Some(facts);
    }

    /// Has everything reported again on a new stream. `holdings` are the holdings in that stream's `Hello`.
    pub fn repeat_all(&mut self, holdings: BTreeMap<UnitId, wire::Holding>) {
        self.sent_holdings = holdings;
        self.cluster_due = true;
        self.sent_cluster = None;
        self.facts_due = true;
        let units = Vec::from_iter(self.tallies.keys().cloned());
        for unit in &units {
            self.repeat_unit(unit);
        }
        let keys = Vec::from_iter(self.sent_statuses.keys().cloned());
        for key in &keys {
            self.repeat_status(key);
        }
    }
}

impl Tally {
    /// The unit's report, or `None` while the state of some object is unknown, as when a restarted agent is still
    /// finding out that nothing has changed.
    fn summary(&self, unit: &UnitId, content: &Unit, is_complete: bool) -> Option<wire::UnitReport> {
        let first_few = |problems: &BTreeMap<ObjectKey, Problem>| {
            problems.iter().take(MAX_PROBLEMS).map(|(key, problem)| problem.to_wire(key)).collect()
        };
        // Unready objects are not counted while the unit is being applied, as each object would then cause a report.
        let unready = if self.pending.is_empty() {
            self.ailing.len() + self.failed.keys().filter(|key| content.get(key).is_some()).count()
        } else {
            0
        };
        let drifted = self.failed.values().filter(|problem| problem.reason == Reason::Drifted).count();
        self.unknown.is_empty().then(|| wire::UnitReport {
            unit: unit.to_string(),
            digest: content.digest().to_wire(),
            applying: !self.pending.is_empty() || !is_complete,
            failed: self.failed.len().try_into().unwrap_or(u32::MAX),
            problems: first_few(&self.failed),
            unhealthy: first_few(&self.ailing),
            unready: unready.try_into().unwrap_or(u32::MAX),
            drifted: drifted.try_into().unwrap_or(u32::MAX),
            ..wire::UnitReport::default()
        })
    }
}

impl Agent {
    /// The next frame for the hub, if there is news.
    pub fn take_report(&mut self) -> Option<wire::AgentFrame> {
        let mut frame = wire::AgentFrame::default();
        let mut bytes = 0;
        while self.reports.listening && bytes < AGENT_FRAME_BYTES {
            // Statuses go first, so that they are on the hub when their policy turns ready.
            if let Some(key) = self.reports.due_statuses.pop_first() {
                let status = self.status_news(&key);
                bytes += status.as_ref().map_or(0, prost::Message::encoded_len);
                frame.statuses.extend(status);
            } else if let Some(unit) = self.reports.due_holdings.pop_first() {
                bytes += self.add_holding_news(unit, &mut frame);
            } else if let Some(answer) = self.lookups.next_answer() {
                bytes += prost::Message::encoded_len(&answer);
                frame.answers.push(answer);
            } else if let Some(reading) = self.reads.next_answer() {
                bytes += prost::Message::encoded_len(&reading);
                frame.readings.push(reading);
            } else if let Some(unit) = self.reports.due_units.pop_first() {
                let summary = self.unit_news(&unit);
                bytes += summary.as_ref().map_or(0, prost::Message::encoded_len);
                frame.units.extend(summary);
            } else {
                break;
            }
        }
        if self.reports.listening && std::mem::take(&mut self.reports.cluster_due) {
            frame.cluster =
                self.cluster_report().filter(|report| self.reports.sent_cluster.as_ref() != Some(report));
            self.reports.sent_cluster = frame.cluster.clone().or(self.reports.sent_cluster.take());
        }
        if self.reports.listening && std::mem::take(&mut self.reports.facts_due) {
            frame.facts = self.reports.facts.clone();
        }
        (bytes > 0 || frame.cluster.is_some() || frame.facts.is_some()).then_some(frame)
    }

    /// Adds the unit's holding to the frame, if it has changed. Returns roughly how many bytes were added.
    fn add_holding_news(&mut self, unit: UnitId, frame: &mut wire::AgentFrame) -> usize {
        let holding = self.holding(&unit);
        if self.reports.sent_holdings.get(&unit) == holding.as_ref() {
            return 0;
        }
        let Some(holding) = holding else {
            self.reports.sent_holdings.remove(&unit);
            frame.ended_holdings.push(unit.to_string());
            return unit.as_str().len();
        };
        let bytes = prost::Message::encoded_len(&holding);
        self.reports.sent_holdings.insert(unit, holding.clone());
        frame.changed_holdings.push(holding);
        bytes
    }

    pub fn has_reports(&self) -> bool {
        let Reports { listening, cluster_due, facts_due, due_holdings, due_units, due_statuses, .. } =
            &self.reports;
        *listening
            && (*cluster_due
                || *facts_due
                || !due_holdings.is_empty()
                || self.lookups.has_news()
                || self.reads.has_news()
                || !due_units.is_empty()
                || !due_statuses.is_empty())
    }

    fn unit_news(&mut self, unit: &UnitId) -> Option<wire::UnitReport> {
        let content = self.receiver.units().get(unit)?.content.as_ref()?;
        let tally = self.reports.tallies.get_mut(unit)?;
        let run = self.runs.all.get(unit);
        let is_complete =
            run.is_none_or(Run::is_complete) && self.dry_runs.get(unit).is_none_or(DryRun::is_complete);
        let reversion = self.staging.reversions.get(unit).copied().unwrap_or_default();
        let reverted_to = match self.staging.fallbacks.get(unit) {
            Some(fallback) if reversion == wire::unit_report::Reversion::Done => fallback.revision.clone(),
            _ => String::new(),
        };
        let summary = wire::UnitReport {
            timed_out: run.is_some_and(|run| run.has_timed_out),
            last_pruned: run.and_then(|run| run.last_pruned).unwrap_or(0),
            reversion: reversion.into(),
            reverted_to,
            forecast: self.dry_runs.get(unit).map(|dry_run| dry_run.forecast.clone()).unwrap_or_default(),
            revision: self.history.revision_of(unit),
            deferred: self.history.is_deferred(unit),
            removing: self.runs.pruning.contains(unit) || self.remains.has_leaving(unit),
            ..tally.summary(unit, content, is_complete)?
        };
        if tally.sent.as_ref() == Some(&summary) {
            return None;
        }
        Some(tally.sent.insert(summary).clone())
    }

    fn status_news(&mut self, key: &ObjectKey) -> Option<wire::StatusReport> {
        let mut report = wire::StatusReport { object: Some(key.to_wire()), ..wire::StatusReport::default() };
        let Some(tracked) = self.objects.get(key).filter(|tracked| tracked.wants_status()) else {
            self.reports.sent_statuses.remove(key)?;
            return Some(wire::StatusReport { retracted: true, ..report });
        };
        if !self.kinds.get(&key.kind)?.listed {
            return None;
        }
        // When a Job's TTL has removed it, the last status that was reported stays valid.
        if tracked.live.is_none() && tracked.choice().is_some_and(|offer| self.ran.contains(&offer.digest()))
        {
            return None;
        }
        if let Some(live) = &tracked.live {
            if live.status.len() <= MAX_STATUS_BYTES {
                report.json = live.status.clone();
            }
            report.generation = live.generation;
            report.applied_digest = live.stamp.map(Digest::to_wire).unwrap_or_default();
        }
        let digest = Some(Digest::of(prost::Message::encode_to_vec(&report)));
        (self.reports.sent_statuses.insert(key.clone(), digest) != Some(digest)).then_some(report)
    }
}
