use std::{fmt, process::ExitCode};

use jiff::Timestamp;
use serde::Serialize;
use spokesync_api::{History, Revision, Right, names::ClusterName};
use spokesync_proto::{
    UnitId,
    wire::{Question, Stint, item::Item, question::Subject},
};
use spokesync_runtime::{KubeArgs, abbreviate};

use super::{Revised, describe};
use crate::{
    inspect::{Event, Route, terms},
    names::{Namespaces, Reference},
    output::{NOTABLE, Output, plain, table},
};

/// The most runs that are shown. An agent keeps fewer.
const MAX_RUNS: usize = 10_000;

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
    #[command(flatten)]
    route: Route,
}

impl Show {
    pub async fn run(self, args: &KubeArgs, namespaces: &Namespaces) -> anyhow::Result<ExitCode> {
        let revised = Revised::find(&self.owner, args, namespaces).await?;
        let history = &revised.status.history;
        let Some(cluster) = self.cluster else {
            if history.revisions.is_empty() {
                eprintln!("{} has no revision yet, or its historyLimit is 0.", revised.title());
            }
            self.output.print(&OfFleet(history))?;
            return Ok(ExitCode::SUCCESS);
        };
        let terms = terms(Some(&cluster), None)?;
        let session = self.route.open(&revised.kube, namespaces, Right::Objects, terms).await?;
        let subject = Some(Subject::Runs(revised.owner.id.to_string()));
        let mut answers = session.ask(Question { subject, ..Question::default() }).await?;
        let mut runs = Vec::new();
        while let Some(event) = answers.next().await {
            if let Event::Item(_, Item::Stint(stint)) = event
                && runs.len() < MAX_RUNS
            {
                runs.push(Run::of(stint, history));
            }
        }
        if answers.is_complete() {
            if runs.is_empty() {
                eprintln!("{cluster} has nothing of {}.", revised.title());
            }
            self.output.print(&OfCluster { runs })?;
        }
        answers.finish()
    }
}

impl<'a> Run<'a> {
    fn of(Stint { unit, revision, unix_seconds, is_rollback }: Stint, history: &'a History) -> Self {
        const SLACK_SECONDS: i64 = 5;
        let digest = format!("{revision:016x}");
        let since = Timestamp::from_second(unix_seconds.max(0)).unwrap_or_default();
        // Inputs can return, so of several revisions with the digest it is the last that was made by then.
        let named = || history.revisions.iter().filter(|revision| revision.digest == digest);
        let was_made =
            |revision: &&Revision| revision.time.0.as_second() <= since.as_second() + SLACK_SECONDS;
        let revision = named().find(was_made).or_else(|| named().next_back());
        let component =
            abbreviate(UnitId::from(unit.as_str()).as_component().map_or("", |(_, name)| name), 253);
        Self { component, digest, since, rollback: is_rollback, revision }
    }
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
    /// The component that has changed. A policy has none.
    #[serde(skip_serializing_if = "String::is_empty")]
    component: String,
    digest: String,
    /// When the cluster took the revision, by its own clock.
    since: Timestamp,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    rollback: bool,
    /// The revision, unless it has left the history or was never in it.
    #[serde(skip_serializing_if = "Option::is_none")]
    revision: Option<&'a Revision>,
}

impl fmt::Display for OfCluster<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.runs.is_empty() {
            return Ok(());
        }
        let cells = |run @ Run { revision, .. }: &Run<'_>| {
            let number = revision.map_or("not in the history".into(), |revision| revision.number.to_string());
            [
                run.since.to_string(),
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
