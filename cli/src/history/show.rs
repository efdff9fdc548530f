use std::fmt;

use anyhow::ensure;
use serde::Serialize;
use spokesync_api::{
    ClusterRun, History, Inspection, InspectionSpec, InspectionStatus, Revision, names::ClusterName,
};
use spokesync_runtime::KubeArgs;

use super::{Revised, describe};
use crate::{
    names::{Namespaces, Reference},
    output::{NOTABLE, Output, plain, table},
};

#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  spokesync history delivery/shop\n  spokesync history policy/shop --cluster oslo"
)]
pub struct Show {
    /// A BindingPolicy, a Delivery or an instance of a Facade
    #[arg(value_name = "KIND/NAME")]
    owner: Reference,
    /// Ask this cluster's agent what it has run, and when
    #[arg(long, env = "SPOKESYNC_CLUSTER")]
    cluster: Option<ClusterName>,
    #[command(flatten)]
    output: Output,
}

impl Show {
    pub async fn run(self, args: &KubeArgs, namespaces: &Namespaces) -> anyhow::Result<()> {
        let revised = Revised::find(&self.owner, args, namespaces).await?;
        let history = &revised.status.history;
        let Some(cluster) = self.cluster else {
            if history.revisions.is_empty() {
                eprintln!("{} has no revision yet, or its historyLimit is 0.", revised.title());
            }
            return self.output.print(&OfFleet(history));
        };
        let spec = InspectionSpec { owner: revised.owner_name(), cluster: cluster.to_string() };
        let InspectionStatus { answered, error, runs } = revised.ask::<Inspection, _>(spec).await?;
        ensure!(answered, "{error}");
        if runs.is_empty() {
            eprintln!("{cluster} has nothing of {}.", revised.title());
        }
        let runs = runs.into_iter().map(|run| Run { revision: revision_of(&run, history), run }).collect();
        self.output.print(&OfCluster { runs })
    }
}

/// The revision that a cluster took. Inputs can return, so of several revisions with the digest it is the last that was
/// made by then.
fn revision_of<'a>(run: &ClusterRun, history: &'a History) -> Option<&'a Revision> {
    const SLACK_SECONDS: i64 = 5;
    let named = || history.revisions.iter().filter(|revision| revision.digest == run.digest);
    let was_made =
        |revision: &&Revision| revision.time.0.as_second() <= run.since.0.as_second() + SLACK_SECONDS;
    named().find(was_made).or_else(|| named().next_back())
}

#[derive(Serialize)]
struct OfFleet<'a>(&'a History);

impl fmt::Display for OfFleet<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.0.revisions.is_empty() {
            return Ok(());
        }
        if let Some(message) = self.0.undo_message() {
            writeln!(f, "{NOTABLE}Undo in force{NOTABLE:#}: {message}.\n")?;
        }
        let cells = |revision: &Revision| {
            let Revision { number, time, result, clusters, cluster_names, approvals, .. } = revision;
            let clusters = match *clusters as usize {
                0 => "-".into(),
                count if count > cluster_names.len() => {
                    format!("{count} ({}, ...)", cluster_names.join(", "))
                }
                count => format!("{count} ({})", cluster_names.join(", ")),
            };
            let approvals = approvals
                .iter()
                .filter(|given| !given.lapsed)
                .map(|given| format!("{} by {}", given.step, given.approver));
            let approvals = Vec::from_iter(approvals).join(", ");
            [
                number.to_string(),
                time.0.to_string(),
                format!("{result:?}"),
                clusters,
                or_dash(approvals),
                or_dash(describe(revision)),
            ]
        };
        let header = ["REVISION", "TIME", "RESULT", "CLUSTERS NOW", "APPROVED", "FROM"];
        f.write_str(&table(header, self.0.revisions.iter().map(cells)))
    }
}

#[derive(Serialize)]
struct OfCluster<'a> {
    runs: Vec<Run<'a>>,
}

#[derive(Serialize)]
struct Run<'a> {
    #[serde(flatten)]
    run: ClusterRun,
    /// The revision, unless it has left the history or was never in it.
    #[serde(skip_serializing_if = "Option::is_none")]
    revision: Option<&'a Revision>,
}

impl fmt::Display for OfCluster<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.runs.is_empty() {
            return Ok(());
        }
        let cells = |Run { run, revision }: &Run<'_>| {
            let number = revision.map_or("not in the history".into(), |revision| revision.number.to_string());
            [
                run.since.0.to_string(),
                or_dash(plain(&run.component)),
                if run.rollback { number + " (rollback)" } else { number },
                or_dash(revision.map(describe).unwrap_or_default()),
            ]
        };
        f.write_str(&table(["SINCE", "COMPONENT", "REVISION", "FROM"], self.runs.iter().map(cells)))
    }
}

fn or_dash(cell: String) -> String {
    if cell.is_empty() { "-".into() } else { cell }
}
