//! The fleet on one screen. What many clusters have in common is said once, so the length of the text does not depend
//! on the number of clusters.

use std::{collections::BTreeMap, fmt};

use jiff::Timestamp;
use k8s_openapi::{api::coordination::v1::Lease, apimachinery::pkg::apis::meta::v1::ObjectMeta};
use serde::{Deserialize, Serialize};
use spokesync_api::{Compliance, ObjectListing, Reason, Subject, Summary, WorkloadCluster};
use spokesync_runtime::{Name, abbreviate, count};

use super::deliveries;
use crate::{
    clusters::Row,
    lease::is_held,
    output::{BAD, GOOD, HEADING, plain, some_of, table},
    owner::StoredObject,
    owner::{OwnerStatus, PolicyState, PolicyStatus, Problem, group},
};

const SHOWN_PROBLEMS: usize = 8;
const SHOWN_ROWS: usize = 12;

#[derive(Default)]
pub struct Records {
    pub clusters: Vec<WorkloadCluster>,
    pub policies: Vec<PolicyStatus>,
    pub bindings: Vec<PolicyStatus>,
    /// The hub's own namespace.
    pub namespace: String,
    /// Sources, Packages, Facades and TenantGrants.
    pub suppliers: Vec<StoredObject>,
    /// Deliveries, and the instances of Facades.
    pub deliveries: Vec<StoredObject>,
    pub checked: Vec<Checked>,
    /// An error for each kind that cannot be read, and so is missing from these records.
    pub unreadable: Vec<String>,
    /// The hub's Lease, or `None` if it cannot be read.
    pub lease: Option<Lease>,
    /// The error that interrupts the watch, and so may leave all these records out of date.
    pub outage: Option<String>,
}

/// A CustomTransform or a StatusCollector.
#[derive(Deserialize)]
pub struct Checked {
    kind: String,
    metadata: ObjectMeta,
    #[serde(default)]
    status: Verdict,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Verdict {
    errors: Vec<String>,
    warnings: Vec<String>,
}

impl Checked {
    /// The object's errors and warnings, each as a reason and a message.
    pub fn findings(&self) -> impl Iterator<Item = (&'static str, String)> {
        let Verdict { errors, warnings } = &self.status;
        let errors = errors.iter().map(|error| ("Invalid", error.clone()));
        errors.chain(warnings.iter().map(|warning| ("Warning", warning.clone())))
    }

    fn problems(&self) -> impl Iterator<Item = Problem> {
        let subject =
            format!("{} {}", self.kind.to_lowercase(), self.metadata.name.as_deref().unwrap_or_default());
        self.findings().map(move |(reason, message)| Problem::new(reason, &subject, Vec::new(), &message))
    }
}

#[derive(Serialize)]
pub struct Overview {
    clusters: Clusters,
    /// The problems, with the most urgent first.
    problems: Vec<Problem>,
    policies: Vec<Policy>,
    deliveries: Vec<deliveries::Row>,
    /// The objects that spokesync no longer manages, and has not deleted.
    #[serde(rename = "leftInPlace", skip_serializing_if = "Remains::is_empty")]
    left_in_place: Remains,
}

#[derive(Serialize)]
struct Remains {
    count: i64,
    /// The first few objects of each cluster.
    objects: Vec<Problem>,
}

impl Remains {
    fn of<'a>(rows: &'a [Row], listing: impl Fn(&'a Row) -> &'a Option<ObjectListing>) -> Self {
        let listings = || rows.iter().filter_map(|row| Some((&row.name, listing(row).as_ref()?)));
        let findings = listings().flat_map(|(cluster, listing)| {
            listing
                .objects
                .iter()
                .map(move |found| ((&found.subject, &found.reason, &found.message), cluster))
        });
        let objects = group(findings).into_iter().map(
            |((Subject { kind, namespace, name, .. }, reason, message), clusters)| {
                Problem::new(reason, &format!("{kind}/{}", Name::new(namespace, name)), clusters, message)
            },
        );
        Self {
            count: listings().fold(0, |sum, (_, listing)| listing.count.saturating_add(sum)),
            objects: objects.collect(),
        }
    }

    fn is_empty(&self) -> bool {
        self.count == 0
    }
}

#[derive(Serialize)]
struct Clusters {
    total: usize,
    connected: usize,
    ready: usize,
}

#[derive(Serialize)]
struct Policy {
    state: PolicyState,
    name: String,
    summary: Summary,
}

impl Overview {
    pub fn new(records: Records, now: Timestamp) -> Self {
        let rows = Vec::from_iter(records.clusters.into_iter().map(Row::new));
        let mut problems = Vec::new();
        if let Some(error) = &records.outage {
            problems.push(Problem::new("OutOfDate", "the hub's API server", Vec::new(), error));
        }
        if records.lease.is_some_and(|lease| !is_held(&lease, now)) {
            let message = "no hub is running, so all below is as it was last written; look at the hub's pods and their logs";
            problems.push(Problem::new("NoHub", "spokesync-hub", Vec::new(), message));
        }
        problems.extend(of_clusters(&rows));
        problems.extend(records.checked.iter().flat_map(Checked::problems));
        let unreadable = |error: &String| {
            Problem::new("Unreadable", "a kind whose problems would be here", Vec::new(), error)
        };
        problems.extend(records.unreadable.iter().map(unreadable));
        problems.extend(deliveries::problems(&records.suppliers, &records.deliveries, &records.namespace));
        problems.extend(deliveries::unowned_problems(&rows, &records.deliveries));

        // A policy replaces the Binding of the same name in this map, so only hand-made Bindings are left.
        let mut owners = BTreeMap::new();
        for binding in &records.bindings {
            owners.insert(binding.name(), (format!("binding/{}", binding.name()), binding));
        }
        for policy in &records.policies {
            owners.insert(policy.name(), (policy.name().into(), policy));
        }
        let mut owners = Vec::from_iter(owners.into_values());
        owners.sort_by_cached_key(|(_, status)| status.state());
        for (name, status) in &owners {
            problems.extend(status.problems(&format!("policy {name}"), &|_| false));
        }
        let mut blocked = Remains::of(&rows, |row| &row.report.blocked_removals).objects;
        blocked.retain(|removal| {
            !problems.iter().any(|shown: &Problem| shown.message.contains(&removal.message))
        });
        for removal in blocked {
            problems.push(Problem { reason: Reason::RemovalBlocked.to_string(), ..removal });
        }
        let policies = owners.into_iter().map(|(name, status)| Policy {
            state: status.state(),
            name,
            summary: status.summary(),
        });

        let clusters = Clusters {
            total: rows.len(),
            connected: rows.iter().filter(|row| row.connected).count(),
            ready: rows.iter().filter(|row| row.state == "Ready").count(),
        };
        Self {
            clusters,
            problems,
            policies: policies.collect(),
            deliveries: deliveries::rows(&records.deliveries, &records.namespace),
            left_in_place: Remains::of(&rows, |row| &row.report.left_in_place),
        }
    }
}

fn of_clusters(rows: &[Row]) -> impl Iterator<Item = Problem> {
    let held = Vec::from_iter(rows.iter().filter(|row| row.held_deletions > 0));
    let mut problems = Vec::new();
    if !held.is_empty() {
        let total = held.iter().fold(0, |sum, row| usize::saturating_add(sum, row.held_deletions as usize));
        let objects = count(total, "object");
        let message =
            format!("{objects} would be removed; restore what selected them, or run `spokesync confirm`");
        let names = held.iter().map(|row| row.name.clone()).collect();
        problems.push(Problem::new("DeletionsHeld", "", names, &message));
    }
    let lagging = rows.iter().filter_map(|row| Some((row.lag.as_ref()?, &row.name)));
    for (message, names) in group(lagging) {
        problems.push(Problem::new("CatchingUp", "", names, message));
    }
    let unready =
        rows.iter().filter(|row| row.state != "Ready").map(|row| ((&row.state, &row.message), &row.name));
    for ((state, message), names) in group(unready) {
        problems.push(Problem::new(state, "", names, message));
    }
    problems.into_iter()
}

impl fmt::Display for Overview {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            clusters: Clusters { total, connected, ready },
            problems,
            policies,
            deliveries,
            left_in_place,
        } = self;
        if problems.is_empty() {
            writeln!(f, "{GOOD}No problems.{GOOD:#}")?;
        }
        for Problem { reason, subject, clusters, message } in problems.iter().take(SHOWN_PROBLEMS) {
            let on = if subject.is_empty() || clusters.is_empty() { "" } else { " on " };
            writeln!(
                f,
                "{BAD}{}{BAD:#}: {}",
                plain(reason),
                plain(&format!("{subject}{on}{}", some_of(clusters)))
            )?;
            writeln!(f, "  {}", plain(&abbreviate(message, 300)))?;
        }
        if let more @ 1.. = problems.len().saturating_sub(SHOWN_PROBLEMS) {
            writeln!(f, "and {}; -o yaml has all", count(more, "more problem"))?;
        }

        writeln!(f, "\n{HEADING}Clusters:{HEADING:#} {connected} of {total} connected, {ready} ready")?;
        let arrived = policies.iter().filter(|policy| policy.state >= PolicyState::Unhealthy).count();
        writeln!(
            f,
            "{HEADING}Policies:{HEADING:#} {arrived} of {} up to date on all their clusters",
            policies.len()
        )?;
        if !deliveries.is_empty() {
            let compliant = deliveries.iter().filter(|row| row.compliance == Compliance::Compliant).count();
            writeln!(f, "{HEADING}Deliveries:{HEADING:#} {compliant} of {} compliant", deliveries.len())?;
        }
        if let Some(Problem { subject, clusters, message, .. }) = left_in_place.objects.first() {
            let first = plain(&format!("{subject} on {} ({message})", some_of(clusters)));
            let objects = count(left_in_place.count as usize, "object");
            writeln!(f, "{HEADING}Left in place:{HEADING:#} {objects}, first {first}; -o yaml lists them")?;
        }
        let cells = |Policy { state, name, summary }: &Policy| {
            let of_all = |part: i64| format!("{part}/{}", summary.clusters);
            [
                name.clone(),
                format!("{state:?}"),
                of_all(summary.up_to_date),
                of_all(summary.healthy),
                summary.objects.to_string(),
            ]
        };
        let room = if policies.is_empty() || deliveries.is_empty() { SHOWN_ROWS } else { SHOWN_ROWS / 2 };
        write_table(
            f,
            ["POLICY", "STATE", "UP-TO-DATE", "HEALTHY", "OBJECTS"],
            policies.iter().map(cells),
            room,
        )?;
        write_table(f, deliveries::HEADER, deliveries.iter().map(deliveries::Row::cells), room)
    }
}

fn write_table<const N: usize>(
    f: &mut fmt::Formatter<'_>,
    header: [&str; N],
    rows: impl ExactSizeIterator<Item = [String; N]>,
    room: usize,
) -> fmt::Result {
    let total = rows.len();
    if total > 0 {
        write!(f, "\n{}", table(header, rows.take(room)))?;
    }
    if total > room {
        writeln!(f, "and {} more, none of them worse", total - room)?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;

    fn condition(name: &str, holds: bool, reason: &str) -> Value {
        let status = if holds { "True" } else { "False" };
        json!({"type": name, "status": status, "reason": reason, "message": "why", "lastTransitionTime": "2020-01-01T00:00:00Z"})
    }

    #[test]
    fn three_thousand_clusters_fit_on_one_screen_and_their_text_stays_text() {
        let cluster = |index: usize| {
            let is_up = !index.is_multiple_of(3);
            let conditions = [condition("Connected", is_up, ""), condition("Ready", is_up, "Disconnected")];
            from_value(json!({"metadata": {"name": format!("c{index}")}, "spec": {}, "status": {"conditions": conditions}})).unwrap()
        };
        let policy = |index: usize| {
            let problem = |c| json!({"cluster": format!("c{c}"), "object": "Job/a", "reason": "ApplyFailed", "message": "\u{1b}[2J\n"});
            let status = json!({"observedGeneration": 1, "problems": Vec::from_iter((0..20).map(problem))});
            from_value(json!({"metadata": {"name": format!("p{index}"), "generation": 1}, "status": status}))
                .unwrap()
        };
        let clusters = (0..3000).map(cluster).collect();
        let policies = (0..200).map(policy).collect();
        let records = Records { clusters, policies, lease: Some(Lease::default()), ..Records::default() };
        let text = Overview::new(records, Timestamp::UNIX_EPOCH).to_string();
        assert!(text.lines().count() <= 36 && !text.contains("\u{1b}[2J"), "{text}");
        assert!(text.lines().next().unwrap().contains("NoHub"), "{text}");
        assert!(
            text.contains("c0, c3, c6, c9, c12 and 995 more") && text.contains("2000 of 3000 connected"),
            "{text}"
        );
    }
}
