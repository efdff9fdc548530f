use std::io::{Write, stdin, stdout};

use anyhow::{Context, ensure};
use spokesync_api::{HeldDeletions, Steer, WorkloadCluster, names::ClusterName};
use spokesync_hub::Preview;
use spokesync_hub_core::view::View;
use spokesync_proto::UnitId;
use spokesync_runtime::{KubeArgs, Name, Patch, ResourceType, count};

use crate::{
    clusters,
    names::{Namespaces, unknown},
    output::plain,
};

#[derive(Debug, clap::Args)]
pub struct Confirm {
    /// The clusters whose held deletions may go ahead
    #[arg(value_name = "CLUSTER", required_unless_present = "all", conflicts_with = "all")]
    clusters: Vec<ClusterName>,
    /// Confirm for every cluster that has held deletions
    #[arg(long, env = "SPOKESYNC_ALL")]
    all: bool,
    /// Do not prompt before confirming
    #[arg(long, short, env = "SPOKESYNC_YES")]
    yes: bool,
}

impl Confirm {
    pub async fn run(self, args: &KubeArgs, namespaces: &Namespaces) -> anyhow::Result<()> {
        let kube = args.connect().await?;
        let mut clusters = clusters::list(&kube, "").await?;
        if let Some(name) = self.clusters.iter().find(|name| !clusters.contains_key(name.as_str())) {
            return Err(unknown("cluster", name.as_str(), clusters.keys()));
        }
        clusters.retain(|name, _| self.all || self.clusters.iter().any(|named| named.as_str() == name));

        let mut sets = Vec::new();
        let read = async {
            let mut preview = Preview::load(&kube, &namespaces.hub, None).await?;
            preview.read_deliveries(None).await.map(|()| preview)
        };
        let has_held_deletions = clusters
            .values()
            .any(|cluster| cluster.status.as_ref().is_some_and(|status| status.held_deletions.is_some()));
        // The preview only explains the causes. A user who may confirm may lack the rights to read it, so an error is
        // ignored.
        let preview = if has_held_deletions { read.await.ok() } else { None };
        for (name, cluster) in clusters {
            let Some(held) = cluster.status.and_then(|status| status.held_deletions) else { continue };
            if held.id.is_empty() {
                eprintln!(
                    "{name} would lose about {}, which it can name only once it connects.",
                    objects(held.count)
                );
            } else {
                describe(&name, &held, preview.as_ref().map(Preview::view))?;
                sets.push((name, held));
            }
        }
        if sets.is_empty() {
            eprintln!("There is nothing to confirm.");
            return Ok(());
        }
        let total = sets.iter().fold(0, |sum: i64, (_, held)| sum.saturating_add(held.count));
        if !self.yes {
            eprint!("Remove {}? [y/N] ", objects(total));
            let mut answer = String::new();
            stdin().read_line(&mut answer)?;
            ensure!(
                ["y", "yes"].contains(&answer.trim().to_lowercase().as_str()),
                "nothing was confirmed; answer y, or pass --yes"
            );
        }
        for (name, held) in &sets {
            let patch = Patch::Merge(Steer::Confirm(held.id.clone()).patch());
            let result = kube.patch(&ResourceType::of::<WorkloadCluster>(), &Name::global(name), patch).await;
            result.with_context(|| format!("cannot confirm {name}, nor any cluster after it"))?;
        }
        eprintln!("Confirmed. A cluster whose set has changed since it was listed stays held.");
        Ok(())
    }
}

fn objects(number: i64) -> String {
    count(number, "object")
}

fn describe(cluster: &str, held: &HeldDeletions, view: Option<View<'_>>) -> std::io::Result<()> {
    let HeldDeletions { count, sample, units, .. } = held;
    let mut out = stdout().lock();
    writeln!(out, "{cluster} would lose {}:", objects(*count))?;
    sample.iter().try_for_each(|object| writeln!(out, "  {}", plain(object)))?;
    if let more @ 1.. = count - sample.len() as i64 {
        writeln!(out, "  and {more} more")?;
    }
    units.iter().try_for_each(|(unit, count)| {
        let cause = view
            .zip(cluster.parse().ok())
            .map(|(view, name)| view.why_dropped(&UnitId::from(&**unit), &name));
        let cause = cause.unwrap_or_else(|| format!("{unit} no longer sends them"));
        writeln!(out, "{} would go because {}.", objects(*count), plain(&cause))
    })
}
