//! Reads the status of a Delivery, or of an instance of a Facade.

use spokesync_api::{
    ClusterCompliance, Compliance, Condition, DeliveryStatus, Reason, RolloutStatus,
    names::{CAVEAT, ClusterName, annotation},
};

use super::{
    problem::{Problem, group},
    status::{Basis, OwnerStatus, Progress, Target},
};
use crate::{
    output::plain,
    owner::stored::{StoredObject, readiness},
    until::UNREPORTED,
};

pub struct StatusOfDelivery {
    status: DeliveryStatus,
    /// The status is about the present generation.
    is_observed: bool,
    /// The status is also about the last request to reconcile.
    has_handled_request: bool,
}

impl StatusOfDelivery {
    pub fn new(object: &StoredObject) -> Self {
        let status = object.last_status();
        let annotations = object.metadata.annotations.as_ref();
        let request = annotations
            .and_then(|annotations| annotations.get(annotation::RECONCILE_AT))
            .map_or("", String::as_str);
        let is_observed = object.metadata.generation == Some(status.observed_generation);
        let has_handled_request = is_observed && request == status.last_handled_reconcile_at;
        Self { status, is_observed, has_handled_request }
    }

    /// What a person should know although `Ready` holds.
    fn caveat(&self) -> Option<&str> {
        Condition::find(&self.status.conditions, CAVEAT).map(|caveat| caveat.message.as_str())
    }

    /// The caveat, and what the renders warn of.
    fn warnings(&self) -> Vec<String> {
        let mut warnings = Vec::from_iter(self.caveat().map(String::from));
        for component in &self.status.components {
            warnings
                .extend(component.warnings.iter().map(|warning| format!("{}: {warning}", component.name)));
        }
        warnings
    }

    fn ready_message(&self) -> &str {
        readiness(&self.status.conditions).1
    }
}

impl OwnerStatus for StatusOfDelivery {
    fn basis(&self) -> Basis {
        Basis::Inputs(self.status.observed_inputs.clone())
    }

    fn rollout(&self) -> Option<&RolloutStatus> {
        if self.is_observed { self.status.rollout.as_ref() } else { None }
    }

    fn progress(&self, target: Target) -> Progress {
        let DeliveryStatus { summary, compliance_state, .. } = &self.status;
        let lacks_only_the_absent =
            *compliance_state == Some(Compliance::Unknown) && summary.pending == 0 && summary.compliant > 0;
        let is_reached = *compliance_state == Some(Compliance::Compliant)
            || target.tolerates_disconnected && lacks_only_the_absent;
        let obstacle = if !self.has_handled_request {
            Some(UNREPORTED.into())
        } else if is_reached {
            None
        } else {
            self.setback().or_else(|| Some(self.ready_message().into()))
        };
        let mut remark = self.caveat().map(|caveat| format!(", but {}", plain(caveat))).unwrap_or_default();
        if summary.compliant < summary.selected {
            remark += "; the rest are disconnected or suspended";
        }
        Progress {
            reached: summary.compliant,
            selected: summary.selected,
            removing: summary.removing,
            obstacle,
            remark,
            selects_no_object: false,
        }
    }

    fn listed_clusters(&self) -> Vec<&str> {
        if !self.is_observed {
            return Vec::new();
        }
        self.status.clusters.iter().map(|cluster| cluster.name.as_str()).collect()
    }

    fn state_on(&self, cluster: &ClusterName, _: bool) -> String {
        if !self.is_observed {
            return UNREPORTED.into();
        }
        let listed = &self.status.clusters;
        // The status lists only the worst clusters, so an unlisted cluster is no worse than the last listed cluster.
        let are_the_rest_ready = listed.last().is_some_and(|last| last.reason.is_none())
            && self.status.summary.selected > listed.len() as i64;
        match listed.iter().find(|entry| entry.name == cluster.as_str()) {
            Some(entry) if !entry.reason.is_none() => format!("{}: {}", entry.reason, entry.message),
            None if !are_the_rest_ready => format!("not known; {}", self.ready_message()),
            _ => "ready".into(),
        }
    }

    fn remarks(&self) -> Vec<String> {
        if !self.is_observed {
            return vec![UNREPORTED.into()];
        }
        let mut remarks = Vec::new();
        if self.status.clusters.is_empty() && !self.status.conditions.is_empty() {
            remarks.push(self.ready_message().into());
        }
        remarks.extend(self.warnings());
        remarks
    }

    fn own_problems(&self, subject: &str, is_shown_elsewhere: &dyn Fn(&str) -> bool) -> Vec<Problem> {
        let status = &self.status;
        // If the rollout has stopped, that says more than the failures of single clusters, so those are left out.
        let has_stopped = status.rollout.as_ref().is_some_and(|rollout| rollout.state.has_failed());
        let is_worth_a_line = |cluster: &&ClusterCompliance| {
            let is_amiss =
                cluster.compliance_state == Compliance::NonCompliant || cluster.reason == Reason::NotCurrent;
            is_amiss && !has_stopped && !is_shown_elsewhere(&cluster.message)
        };
        let failures = status.clusters.iter().filter(is_worth_a_line);
        let failures = group(failures.map(|cluster| ((&cluster.reason, &cluster.message), &cluster.name)));

        let mut problems = Vec::new();
        let (reason, message) = readiness(&status.conditions);
        let needs_a_person = status.compliance_state == Some(Compliance::NonCompliant)
            || matches!(reason, Reason::NoClustersSelected | Reason::Deleting);
        if needs_a_person && failures.is_empty() && !is_shown_elsewhere(message) {
            problems.push(Problem::new(reason, subject, Vec::new(), message));
        }
        for warning in self.warnings() {
            problems.push(Problem::new("Warning", subject, Vec::new(), &warning));
        }
        for ((reason, message), clusters) in failures {
            problems.push(Problem::new(reason, subject, clusters, message));
        }
        problems
    }
}
