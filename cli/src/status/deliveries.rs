//! The part of the overview that is about Sources, Packages and Deliveries.

use serde::Serialize;
use spokesync_api::{Compliance, Condition, Delivery, DeliverySummary, Package, Source};
use spokesync_runtime::abbreviate;

use super::overview::{Problem, group};

#[derive(Serialize)]
pub struct Row {
    name: String,
    pub compliance: Compliance,
    reason: String,
    summary: DeliverySummary,
    revisions: Vec<String>,
}

pub const HEADER: [&str; 4] = ["DELIVERY", "STATE", "COMPLIANT", "REVISION"];

impl Row {
    pub fn cells(&self) -> [String; 4] {
        let short = |revision: &String| {
            abbreviate(revision, revision.find(':').map_or(40, |colon| colon + 8)).replace('…', "")
        };
        let revisions = Vec::from_iter(self.revisions.iter().take(2).map(short)).join(",");
        [
            self.name.clone(),
            self.reason.clone(),
            format!("{}/{}", self.summary.compliant, self.summary.selected),
            revisions,
        ]
    }
}

/// The worst first.
pub fn rows(deliveries: &[Delivery]) -> Vec<Row> {
    let row = |Delivery { metadata, status, .. }: &Delivery| {
        let status = status
            .clone()
            .filter(|status| metadata.generation == Some(status.observed_generation))
            .unwrap_or_default();
        let revisions = status
            .components
            .iter()
            .flat_map(|component| &component.revisions)
            .map(|count| count.revision.clone());
        Row {
            name: metadata.name.clone().unwrap_or_default(),
            compliance: status.compliance_state.unwrap_or(Compliance::Pending),
            reason: Condition::find(&status.conditions, "Ready")
                .map_or("Behind".into(), |ready| ready.reason.clone()),
            revisions: std::collections::BTreeSet::from_iter(revisions).into_iter().collect(),
            summary: status.summary,
        }
    };
    let mut rows = Vec::from_iter(deliveries.iter().map(row));
    rows.sort_by_key(|row| row.compliance.rank());
    rows
}

/// A Source or a Package that fails is named once, and not for each of its Deliveries.
pub fn problems(sources: &[Source], packages: &[Package], deliveries: &[Delivery]) -> Vec<Problem> {
    let (mut problems, mut failing) = (Vec::new(), Vec::new());
    let sources =
        sources.iter().filter_map(|own| Some(("Source", &own.metadata, &own.status.as_ref()?.conditions)));
    let packages =
        packages.iter().filter_map(|own| Some(("Package", &own.metadata, &own.status.as_ref()?.conditions)));
    for (kind, metadata, conditions) in sources.chain(packages) {
        let has_failed =
            |ready: &&Condition| ready.status != "True" && !["Fetching", "Loading"].contains(&&*ready.reason);
        if let Some(ready) = Condition::find(conditions, "Ready").filter(has_failed) {
            let name = metadata.name.as_deref().unwrap_or_default();
            problems.push(Problem::new(
                &ready.reason,
                &format!("{} {name}", kind.to_lowercase()),
                Vec::new(),
                &ready.message,
            ));
            failing.push(format!("{kind} {name}: "));
        }
    }
    for (metadata, status) in
        deliveries.iter().filter_map(|delivery| Some((&delivery.metadata, delivery.status.as_ref()?)))
    {
        let (subject, ready) = (
            format!("delivery {}", metadata.name.as_deref().unwrap_or_default()),
            Condition::find(&status.conditions, "Ready"),
        );
        let is_its_own = |message: &str| !failing.iter().any(|source| message.contains(source));
        // A rollout that has stopped says more than any of its clusters.
        let has_stopped = status.rollout.as_ref().is_some_and(|rollout| rollout.state.has_failed());
        let failures = status.clusters.iter().filter(|cluster| {
            !has_stopped
                && cluster.compliance_state == Compliance::NonCompliant
                && is_its_own(&cluster.message)
        });
        let failures = group(failures.map(|cluster| ((&cluster.reason, &cluster.message), &cluster.name)));
        let needs_a_person = |ready: &&Condition| {
            status.compliance_state == Some(Compliance::NonCompliant)
                || ["NoClustersSelected", "Deleting"].contains(&&*ready.reason)
        };
        let whole =
            ready.filter(|ready| failures.is_empty() && needs_a_person(ready) && is_its_own(&ready.message));
        problems.extend(whole.map(|ready| Problem::new(&ready.reason, &subject, Vec::new(), &ready.message)));
        problems.extend(
            failures
                .into_iter()
                .map(|((reason, message), clusters)| Problem::new(reason, &subject, clusters, message)),
        );
    }
    problems
}
