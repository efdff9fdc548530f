//! The status of a Binding and its policy. Problems are listed, while successes are only counted. A cluster counts as
//! having only what it has confirmed.

use jiff::Timestamp;
use spokesync_api::{
    BindingStatus, Problem, Reason, RolloutState, RolloutStatus, Summary, Verdict, names::ClusterName,
};
use spokesync_runtime::abbreviate;

use crate::model::{Status, UnitReport};

const MAX_PROBLEMS: usize = 20;
const MAX_ERRORS: usize = 50;
const MAX_ERROR_BYTES: usize = 1024;

#[derive(Default)]
pub struct BindingFacts<'a> {
    /// Why the spec is not resolved in full.
    pub errors: Vec<String>,
    /// What else is wrong, without affecting any condition.
    pub remarks: Vec<String>,
    /// The StatusCollectors that the Binding names and that cannot be used, sorted by name.
    pub missing_collectors: Vec<String>,
    pub deleting: bool,
    pub objects: usize,
    pub content_digest: String,
    pub destinations: Vec<DestinationFacts<'a>>,
    /// How many connected clusters that the Binding has lost have yet to remove its objects.
    pub leaving: usize,
    /// The policy's rollout. It affects the conditions, but the caller must put it into the status.
    pub rollout: Option<&'a RolloutStatus>,
}

pub struct DestinationFacts<'a> {
    pub name: &'a ClusterName,
    pub connected: bool,
    /// The cluster has been offered the current content: the unit is not held.
    pub offered: bool,
    /// The cluster's report on the unit, if that is about the content that the cluster should have.
    pub report: Option<&'a UnitReport>,
    /// The unit's status on this cluster if a rollout determines it, as when the cluster waits for its turn.
    pub in_rollout: Option<Status>,
}

impl DestinationFacts<'_> {
    pub fn is_up_to_date(&self) -> bool {
        self.offered && self.report.is_some_and(|report| !report.applying && report.failed == 0)
    }

    pub fn is_applying(&self) -> bool {
        self.connected
            && self.offered
            && self.in_rollout.is_none()
            && self.report.is_none_or(|report| report.applying && report.failed == 0)
    }

    fn is_healthy(&self) -> bool {
        self.connected
            && self.is_up_to_date()
            && self.report.is_some_and(|report| report.unhealthy.is_empty())
    }

    fn has_failed(&self) -> bool {
        self.report.is_some_and(|report| report.failed > 0)
    }

    fn is_cut_off_and_behind(&self) -> bool {
        self.offered && !self.connected && !self.is_up_to_date()
    }

    fn problems(&self) -> impl Iterator<Item = Problem> {
        let problem = |object: String, reason: Reason, message: &str| Problem {
            cluster: self.name.to_string(),
            object,
            reason,
            message: message.into(),
        };
        let message = "its agent is not connected, and has not confirmed the current content";
        let cut_off =
            self.is_cut_off_and_behind().then(|| problem(String::new(), Reason::Disconnected, message));
        let reported = self.report.into_iter().flat_map(|report| &report.problems);
        let reported = reported.map(move |p| problem(p.object.to_string(), p.reason.clone(), &p.message));
        cut_off.into_iter().chain(reported)
    }
}

impl BindingFacts<'_> {
    pub fn status(&self, generation: i64, stored: Option<&BindingStatus>, now: Timestamp) -> BindingStatus {
        let count = |test: fn(&DestinationFacts<'_>) -> bool| {
            self.destinations.iter().filter(|d| test(d)).count() as i64
        };
        let clusters = count(|_| true);
        let up_to_date = count(|d| d.is_up_to_date());
        let summary = Summary {
            objects: self.objects as i64,
            clusters,
            up_to_date,
            healthy: count(|d| d.is_healthy()),
            failed: count(|d| d.has_failed()),
            disconnected: count(|d| !d.connected),
            removing: self.leaving as i64
                + count(|d| d.connected && d.report.is_some_and(|report| report.removing)),
            progress: format!("{up_to_date}/{clusters}"),
        };
        // Failed clusters come first, so that those that are only disconnected cannot crowd them out of the list.
        let (failed, others): (Vec<_>, Vec<_>) = self.destinations.iter().partition(|d| d.has_failed());
        let problems = Vec::from_iter(
            failed.into_iter().chain(others).flat_map(DestinationFacts::problems).take(MAX_PROBLEMS),
        );
        let stored_conditions = stored.map_or(&[][..], |status| &status.conditions);
        let ready = self.ready(&summary, &problems);
        let healthy = self.healthy(&ready, &summary);
        let verdicts = [self.synced(), ready, healthy, self.collectors_available()];
        let waiting = self.destinations.iter().filter(|d| d.connected && !d.is_up_to_date());
        BindingStatus {
            observed_generation: generation,
            conditions: verdicts.map(|verdict| verdict.into_condition(stored_conditions, now)).into(),
            errors: self.error_lines(),
            summary: Some(summary),
            problems,
            waiting_for: waiting.map(|destination| destination.name.to_string()).take(MAX_PROBLEMS).collect(),
            content_digest: self.content_digest.clone(),
            rollout: None,
            history: Default::default(),
        }
    }

    fn error_lines(&self) -> Vec<String> {
        let messages = self.errors.iter().chain(&self.remarks);
        let mut lines: Vec<_> =
            messages.take(MAX_ERRORS).map(|line| abbreviate(line, MAX_ERROR_BYTES)).collect();
        let omitted = self.errors.len() + self.remarks.len() - lines.len();
        if omitted > 0 {
            lines.push(format!("and {omitted} more"));
        }
        lines
    }

    fn synced(&self) -> Verdict {
        match self.errors.first() {
            None => Verdict::new("Synced", true, Reason::ReconcileSuccess, ""),
            Some(first) => {
                Verdict::new("Synced", false, Reason::ReconcileError, abbreviate(first, MAX_ERROR_BYTES))
            }
        }
    }

    fn collectors_available(&self) -> Verdict {
        const TYPE: &str = "StatusCollectorsAvailable";
        if self.missing_collectors.is_empty() {
            return Verdict::new(
                TYPE,
                true,
                Reason::ReconcileSuccess,
                "All StatusCollector(s) are available",
            );
        }
        let names = abbreviate(&self.missing_collectors.join(" "), MAX_ERROR_BYTES);
        Verdict::new(TYPE, false, Reason::ReconcileError, format!("Missing StatusCollector(s) [{names}]"))
    }

    fn healthy(&self, ready: &Verdict, summary: &Summary) -> Verdict {
        let ailments = self.destinations.iter().filter_map(|destination| {
            let first = destination.report?.unhealthy.first()?;
            Some(format!("{} on {}: {}", first.object, destination.name, abbreviate(&first.message, 200)))
        });
        if let Some(first) = self.destinations.iter().find(|destination| !destination.connected) {
            let cut_off = format!(
                "{} of {} clusters are disconnected, first {}",
                summary.disconnected, summary.clusters, first.name
            );
            let message = Vec::from_iter([cut_off].into_iter().chain(ailments.take(3))).join("; ");
            return Verdict { holds: None, ..Verdict::new("Healthy", false, Reason::Disconnected, message) };
        }
        let is_ready = ready.holds == Some(true);
        let progress = format!("{} of {} clusters are healthy", summary.healthy, summary.clusters);
        let mut parts = vec![progress];
        if !is_ready {
            parts.push("it is not Ready".into());
        }
        parts.extend(ailments.take(3));
        let holds = is_ready && summary.healthy == summary.clusters;
        let message = parts.join("; ");
        Verdict::new("Healthy", holds, if holds { Reason::Available } else { Reason::Unavailable }, message)
    }

    fn ready(&self, summary: &Summary, problems: &[Problem]) -> Verdict {
        let not_ready = |reason, message: &str| Verdict::new("Ready", false, reason, message);
        let progress = format!("{} of {} clusters are up to date", summary.up_to_date, summary.clusters);
        if self.deleting {
            not_ready(Reason::Deleting, "it is being deleted")
        } else if !self.errors.is_empty() {
            not_ready(Reason::Unavailable, "it is not Synced; see status.errors")
        } else if summary.clusters == 0 {
            not_ready(Reason::Unavailable, "no cluster is selected")
        } else if let Some(stopped) = self.rollout.and_then(Status::of_stopped_rollout) {
            not_ready(Reason::Unavailable, &stopped.message)
        } else if let Some(Problem { cluster, object, message, .. }) = problems.first() {
            let place = if object.is_empty() { cluster.clone() } else { format!("{object} on {cluster}") };
            let is_paused = problems.iter().all(|problem| problem.reason == Reason::Suspended);
            not_ready(
                if is_paused { Reason::ReconcilePaused } else { Reason::Unavailable },
                &format!("{progress}; {place}: {message}"),
            )
        } else if summary.up_to_date < summary.clusters {
            match self.rollout.map(|rollout| (rollout.state, &rollout.step)) {
                Some((RolloutState::Paused, _)) => {
                    not_ready(Reason::ReconcilePaused, &format!("{progress}; the rollout is paused"))
                }
                Some((RolloutState::AwaitingApproval, _)) => {
                    not_ready(Reason::Creating, &format!("{progress}; the rollout awaits an approval"))
                }
                Some((RolloutState::Progressing, step)) => {
                    not_ready(Reason::Creating, &format!("{progress}; the rollout is at step {step}"))
                }
                _ => not_ready(Reason::Creating, &progress),
            }
        } else {
            Verdict::new("Ready", true, Reason::Available, progress)
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::LazyLock;

    use spokesync_proto::{Digest, GroupKind};

    use super::*;
    use crate::model::ObjectProblem;

    static OSLO: LazyLock<ClusterName> = LazyLock::new(|| "oslo".parse().unwrap());

    fn report(applying: bool, failed: u32) -> UnitReport {
        let problem = |index: u32| ObjectProblem {
            object: GroupKind::new("", "ConfigMap").object("shop", &index.to_string()),
            reason: Reason::ApplyFailed,
            message: "denied".into(),
        };
        UnitReport {
            digest: Digest::default(),
            applying,
            failed,
            problems: (0..failed).map(problem).collect(),
            unhealthy: Vec::new(),
            ..UnitReport::default()
        }
    }

    fn facts(connected: bool, report: Option<&UnitReport>) -> BindingFacts<'_> {
        BindingFacts {
            destinations: vec![DestinationFacts {
                name: &OSLO,
                connected,
                offered: true,
                report,
                in_rollout: None,
            }],
            ..BindingFacts::default()
        }
    }

    fn ready(facts: BindingFacts<'_>) -> String {
        let status = facts.status(1, None, Timestamp::UNIX_EPOCH);
        let ready = &status.conditions[1];
        format!("{} {} {}", ready.status, ready.reason, status.summary.as_ref().unwrap().progress)
    }

    #[test]
    fn ready_means_that_every_destination_has_confirmed() {
        let applied = report(false, 0);
        let applying = report(true, 0);
        let failed = report(true, 1);
        assert_eq!(ready(facts(true, Some(&applied))), "True Available 1/1");
        assert_eq!(ready(facts(false, Some(&applied))), "True Available 1/1");
        assert_eq!(ready(facts(true, Some(&applying))), "False Creating 0/1");
        assert_eq!(ready(facts(true, None)), "False Creating 0/1");
        assert_eq!(ready(facts(false, None)), "False Unavailable 0/1");
        assert_eq!(ready(facts(true, Some(&failed))), "False Unavailable 0/1");
        assert_eq!(ready(BindingFacts::default()), "False Unavailable 0/0");

        let done = || facts(true, Some(&applied));
        assert_eq!(ready(BindingFacts { deleting: true, ..done() }), "False Deleting 1/1");
        assert_eq!(ready(BindingFacts { errors: vec!["bad".into()], ..done() }), "False Unavailable 1/1");
        assert_eq!(ready(BindingFacts { remarks: vec!["odd".into()], ..done() }), "True Available 1/1");
    }

    #[test]
    fn healthy_needs_ready_and_is_unknown_while_a_cluster_is_cut_off() {
        let healthy = |facts: BindingFacts<'_>| {
            let status = facts.status(1, None, Timestamp::UNIX_EPOCH);
            format!("{}: {}", status.conditions[2].status, status.conditions[2].message)
        };
        let ailing = UnitReport { unhealthy: report(false, 1).problems, ..report(false, 0) };
        assert_eq!(healthy(facts(true, Some(&report(false, 0)))), "True: 1 of 1 clusters are healthy");
        assert_eq!(
            healthy(facts(true, Some(&report(true, 0)))),
            "False: 0 of 1 clusters are healthy; it is not Ready"
        );
        assert_eq!(
            healthy(facts(true, Some(&ailing))),
            "False: 0 of 1 clusters are healthy; ConfigMap/shop/0 on oslo: denied"
        );
        assert_eq!(
            healthy(facts(false, Some(&report(false, 0)))),
            "Unknown: 1 of 1 clusters are disconnected, first oslo"
        );
        assert!(healthy(BindingFacts::default()).starts_with("False"));
    }

    #[test]
    fn status_stays_small_however_much_is_wrong() {
        let failed = report(false, 30);
        let facts = BindingFacts { errors: vec!["e".repeat(5000); 60], ..facts(true, Some(&failed)) };
        let status = facts.status(1, None, Timestamp::UNIX_EPOCH);
        assert_eq!(status.problems.len(), MAX_PROBLEMS);
        assert_eq!(status.errors.last().unwrap(), "and 10 more");
        assert!(status.errors.iter().all(|line| line.len() < MAX_ERROR_BYTES + 10));
    }
}
