//! The part of the overview that is about Deliveries and the instances of Facades, and about the objects that they use.

use std::collections::BTreeSet;

use serde::Serialize;
use spokesync_api::{Compliance, Condition, DeliverySummary, Reason, Subject, UnitState, UnitStatus};
use spokesync_runtime::abbreviate;

use crate::{
    clusters,
    owner::StoredObject,
    owner::{OwnerStatus, Problem, StatusOfDelivery, group},
};

#[derive(Serialize)]
pub struct Row {
    kind: String,
    /// The name, preceded by the namespace unless that is the hub's namespace.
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
        let name = if self.kind == "Delivery" {
            self.name.clone()
        } else {
            format!("{} {}", self.kind.to_lowercase(), self.name)
        };
        let compliant = format!("{}/{}", self.summary.compliant, self.summary.selected);
        [name, self.reason.clone(), compliant, revisions]
    }
}

/// The object's name, preceded by its namespace unless that is `system`, the hub's namespace.
fn name(StoredObject { metadata, .. }: &StoredObject, system: &str) -> String {
    let namespace = metadata.namespace.iter().filter(|namespace| *namespace != system);
    Vec::from_iter(namespace.chain(&metadata.name).map(String::as_str)).join("/")
}

fn subject(owner: &StoredObject, system: &str) -> String {
    format!("{} {}", owner.kind.to_lowercase(), name(owner, system))
}

/// Makes a row for each Delivery and instance, with the worst first.
pub fn rows(deliveries: &[StoredObject], system: &str) -> Vec<Row> {
    let row = |owner: &StoredObject| {
        let status = owner.status().unwrap_or_default();
        let revisions = status
            .components
            .iter()
            .flat_map(|component| &component.revisions)
            .map(|count| count.revision.clone());
        Row {
            kind: owner.kind.clone(),
            name: name(owner, system),
            compliance: status.compliance_state.unwrap_or(Compliance::Pending),
            reason: Condition::find(&status.conditions, "Ready")
                .map_or("Behind".into(), |ready| ready.reason.to_string()),
            revisions: BTreeSet::from_iter(revisions).into_iter().collect(),
            summary: status.summary,
        }
    };
    let mut rows = Vec::from_iter(deliveries.iter().map(row));
    rows.sort_by_key(|row| row.compliance.rank());
    rows
}

/// The problems of suppliers and Deliveries. A Source or a Package that fails is named once, and not again for each of
/// its Deliveries.
pub fn problems(suppliers: &[StoredObject], deliveries: &[StoredObject], system: &str) -> Vec<Problem> {
    let mut problems = Vec::new();
    let mut failing = Vec::new();
    for supplier in suppliers {
        let has_failed = |ready: &&Condition| {
            ready.status != "True" && !matches!(ready.reason, Reason::Fetching | Reason::Loading)
        };
        if let Some(ready) = Condition::find(&supplier.last_status().conditions, "Ready").filter(has_failed) {
            problems.push(Problem::new(
                &ready.reason,
                &subject(supplier, system),
                Vec::new(),
                &ready.message,
            ));
            let name = supplier.metadata.name.as_deref().unwrap_or_default();
            failing.push((&supplier.metadata.namespace, format!("{} {name}: ", supplier.kind)));
        }
    }
    for delivery in deliveries {
        let subject = subject(delivery, system);
        let has_status = Condition::find(&delivery.last_status().conditions, "Ready").is_some();
        // The hub's finalizer is the only sign of life on an instance whose kind has no status.
        if !has_status && !delivery.is_taken_up() {
            let mut message = "the hub has not taken it up".to_owned();
            if delivery.metadata.namespace.as_deref() != Some(system) {
                message += &format!("; outside {system}, a TenantGrant must select its namespace");
            }
            problems.push(Problem::new("NotServed", &subject, Vec::new(), &message));
        }
        let blames_a_supplier = |message: &str| {
            let is_in_reach = |namespace: &Option<String>| {
                [delivery.metadata.namespace.as_deref(), Some(system)].contains(&namespace.as_deref())
            };
            failing.iter().any(|(namespace, mention)| is_in_reach(namespace) && message.contains(mention))
        };
        problems.extend(StatusOfDelivery::new(delivery).problems(&subject, &blames_a_supplier));
    }
    problems
}

/// The failures that only clusters' reports can show, as their owner has gone, or has no status.
pub fn unowned_problems(clusters: &[clusters::Row], deliveries: &[StoredObject]) -> Vec<Problem> {
    let mut without_status = BTreeSet::new();
    for owner in deliveries {
        if owner.last_status().conditions.is_empty() {
            let StoredObject { kind, metadata, .. } = owner;
            without_status.insert((kind, metadata.namespace.as_ref(), metadata.name.as_ref()));
        }
    }
    let units = clusters.iter().flat_map(|row| row.report.units.iter().map(|unit| (unit, &row.name)));
    let failures = units.filter(|(UnitStatus { state, reason, owner, .. }, _)| {
        *state == UnitState::Failed
            && (*reason == Reason::LeftBehind
                || without_status.contains(&(&owner.kind, Some(&owner.namespace), Some(&owner.name))))
    });
    let problem = |((reason, owner, message), clusters): ((&Reason, &Subject, &String), _)| {
        let subject = format!("{} {}/{}", owner.kind.to_lowercase(), owner.namespace, owner.name);
        Problem::new(reason, &subject, clusters, message)
    };
    let groups = group(failures.map(|(unit, cluster)| ((&unit.reason, &unit.owner, &unit.message), cluster)));
    groups.into_iter().map(problem).collect()
}
