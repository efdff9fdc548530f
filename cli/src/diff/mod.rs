mod changes;
mod dry_run;

use std::{collections::BTreeMap, fmt, path::PathBuf, process::ExitCode};

use anyhow::{bail, ensure};
use serde::Serialize;
use spokesync_api::{WorkloadCluster, names::ClusterName};
use spokesync_hub::Preview;
use spokesync_hub_core::{
    model::{DeliveryId, managed_clusters},
    view::View,
};
use spokesync_proto::{DesiredState, Directive, Reserved, UnitId};
use spokesync_runtime::{KubeArgs, RawObject, ResourceType};

use self::changes::{Change, Effect, Group};
use crate::{
    manifests,
    names::Namespaces,
    output::{BAD, GOOD, HEADING, NOTABLE, Output, count, no_effect, plain, some_of},
};

const CHANGED: u8 = 1;
pub const FAILED: u8 = 2;

#[derive(clap::Args)]
#[command(
    after_help = "Nothing is written. It exits with 0 for no change, 1 for a change, and 2 for a failure.\n\n\
                  Examples:\n  spokesync diff -f examples/shop.yaml\n  spokesync diff --delete -k overlays/old"
)]
pub struct Diff {
    /// A file or folder of policies, objects, transforms, clusters, Sources, Packages or Deliveries, or - for stdin. May be repeated
    #[arg(
        long = "filename",
        short = 'f',
        env = "SPOKESYNC_FILENAME",
        required_unless_present = "kustomize",
        value_name = "FILE"
    )]
    files: Vec<PathBuf>,
    /// Also read the subfolders of the folders given with -f
    #[arg(long, short = 'R')]
    recursive: bool,
    /// A folder to build with kustomize
    #[arg(long, short, value_name = "FOLDER")]
    kustomize: Option<PathBuf>,
    /// Show what `kubectl delete` of these objects would do
    #[arg(long)]
    delete: bool,
    #[command(flatten)]
    output: Output,
}

#[derive(Serialize)]
struct Forecast {
    /// The errors that the change would introduce, by the title of the object that would have them.
    errors: BTreeMap<String, Vec<String>>,
    groups: Vec<Group>,
    /// The owners whose changes cannot all be previewed, each with the stage that reads from a cluster. What comes
    /// after that stage may change too.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    unforeseen: BTreeMap<String, String>,
}

fn outcomes(view: View<'_>) -> BTreeMap<ClusterName, DesiredState> {
    view.cluster_names().map(|name| (name.clone(), view.outcome(name))).collect()
}

/// Each cluster's desired state after the change. A Delivery with `dryRun` withdraws nothing. The preview cannot tell
/// that by itself, as it hears from no cluster, so the units that such a Delivery had before are held here.
fn outcomes_after(
    view: View<'_>,
    before: &BTreeMap<ClusterName, DesiredState>,
) -> BTreeMap<ClusterName, DesiredState> {
    let mut after = outcomes(view);
    let is_a_dry_run = |id: &&UnitId| {
        DeliveryId::of_unit(id).and_then(|owner| view.delivery_spec(&owner)).is_some_and(|spec| spec.dry_run)
    };
    for (cluster, desired) in &mut after {
        let kept = before.get(cluster).into_iter().flat_map(DesiredState::keys).filter(is_a_dry_run);
        desired.extend(kept.map(|id| (id.clone(), Directive::hold(Reserved::default()))));
    }
    after
}

fn errors(view: View<'_>) -> BTreeMap<String, Vec<String>> {
    let of_owners = view.owners().map(|owner| (view.title(&owner), view.errors(&owner)));
    of_owners.chain(view.supplier_errors()).collect()
}

/// Refuses, or warns of, a deletion whose effect goes beyond the objects that clusters are sent.
fn vet_deletion(resource: &ResourceType, name: &str) -> anyhow::Result<()> {
    let is_the_hubs = matches!(name.split_once('.'), Some((_, "spokesync.io" | "control.kubestellar.io")));
    ensure!(
        !(resource.kind == "CustomResourceDefinition" && is_the_hubs),
        "deleting the CRD {name} deletes all of that kind and stops the hub, which this cannot preview; name its objects instead"
    );
    if *resource == ResourceType::of::<WorkloadCluster>() {
        eprintln!("Cluster {name} would be cut off from the hub, and keep what it runs.");
    }
    Ok(())
}

impl Diff {
    pub async fn run(self, args: &KubeArgs, namespaces: &Namespaces) -> anyhow::Result<ExitCode> {
        let mut manifests = Vec::new();
        for path in &self.files {
            manifests.extend(manifests::read(path, self.recursive)?);
        }
        if let Some(folder) = &self.kustomize {
            manifests.extend(manifests::build(folder).await?);
        }
        if self.recursive && !self.files.iter().any(|path| path.is_dir()) {
            no_effect("-R", "none of the paths after -f is a folder");
        }
        ensure!(!manifests.is_empty(), "the files hold no object");
        let kube = args.connect().await?;
        let mut preview = Preview::load(&kube, &namespaces.hub, None).await?;
        let (kinds, objects) =
            dry_run::dry_run(&kube, manifests, namespaces.object.as_deref(), self.delete).await?;
        if self.delete {
            objects.iter().try_for_each(|(resource, object)| vet_deletion(resource, &object.name.name))?;
        }
        let bears_on_deliveries = |(resource, RawObject { name, .. }): &(ResourceType, RawObject)| {
            let namespace = if resource.kind == "Namespace" { &name.name } else { &name.namespace };
            resource.group == "spokesync.io"
                || *resource == managed_clusters()
                || preview.view().why_unserved(namespace).is_none()
        };
        if objects.iter().any(bears_on_deliveries) {
            preview.render_deliveries(None).await?;
        }
        for (name, error) in preview.view().first_errors() {
            eprintln!(
                "{name} does not render here as it is, so what it would lose is not shown: {}",
                plain(&error)
            );
        }
        let view = preview.view();
        let before = outcomes(view);
        let mut known_errors = errors(view);
        let known_blind_spots = view.blind_spots();
        let versions = view.delivery_versions();
        if self.delete {
            preview.suppose_deleted(objects).await?;
        } else {
            preview.suppose(kinds, objects).await?;
        }
        // If a Delivery's spec or inputs change, its old errors are reported again, because they hide what the change
        // would do.
        let new_versions = preview.view().delivery_versions();
        known_errors.retain(|owner, _| versions.get(owner) == new_versions.get(owner));

        let mut errors = errors(preview.view());
        if errors.values().any(|errors| !errors.is_empty())
            && let Some(error) = preview.properties_error.as_ref()
        {
            bail!("cannot read the clusters' properties, which templates may need: {error}");
        }
        errors.retain(|owner, errors| {
            errors.retain(|error| known_errors.get(owner).is_none_or(|known| !known.contains(error)));
            !errors.is_empty()
        });
        let blind_spots = preview.view().blind_spots();
        let unforeseen = blind_spots
            .symmetric_difference(&known_blind_spots)
            .map(|spot| (spot.owner.clone(), spot.stage.clone()))
            .collect();
        let groups = changes::group(&before, &outcomes_after(preview.view(), &before));
        let forecast = Forecast { errors, groups, unforeseen };
        self.output.print(&forecast)?;
        Ok(if forecast.is_empty() { ExitCode::SUCCESS } else { CHANGED.into() })
    }
}

impl Forecast {
    fn is_empty(&self) -> bool {
        self.errors.is_empty() && self.groups.is_empty() && self.unforeseen.is_empty()
    }
}

impl fmt::Display for Forecast {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (owner, errors) in &self.errors {
            writeln!(f, "{BAD}{owner} would have errors:{BAD:#}")?;
            errors.iter().try_for_each(|error| writeln!(f, "  {}", plain(error)))?;
            writeln!(f)?;
        }
        for Group { clusters, changes } in &self.groups {
            writeln!(f, "{HEADING}{} would:{HEADING:#}", some_of(clusters))?;
            changes.iter().try_for_each(|change| write!(f, "{change}"))?;
            writeln!(f)?;
        }
        for (owner, stage) in &self.unforeseen {
            let owner = plain(owner);
            writeln!(
                f,
                "{NOTABLE}{owner} may change or lose objects after {stage}{NOTABLE:#}, which reads from a cluster.\n"
            )?;
        }
        if !self.unforeseen.is_empty() {
            writeln!(f, "As far as can be seen from here:")?;
        }
        let clusters = |test: fn(&Change) -> bool| {
            self.groups
                .iter()
                .filter(|group| group.changes.iter().any(test))
                .map(|group| group.clusters.len())
                .sum()
        };
        match (clusters(|_| true), clusters(|change| change.effect == Effect::Lose)) {
            (0, _) => writeln!(f, "No cluster would change."),
            (changed, 0) => writeln!(f, "{} would change, and lose nothing.", count(changed, "cluster")),
            (changed, losing) => writeln!(
                f,
                "{} would change, and {BAD}{losing} would lose objects{BAD:#}.",
                count(changed, "cluster")
            ),
        }
    }
}

impl fmt::Display for Change {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (style, verb) = match self.effect {
            Effect::Lose => (BAD, "LOSE  "),
            Effect::Change => (NOTABLE, "change"),
            Effect::Gain => (GOOD, "gain  "),
        };
        let note = self.note.map(|note| format!(" ({note})")).unwrap_or_default();
        writeln!(f, "  {style}{verb}{style:#} {}{note}", plain(&self.object))?;
        for line in self.diff.lines() {
            let style = match line.chars().next() {
                Some('-') => BAD,
                Some('+') => GOOD,
                _ => anstyle::Style::new(),
            };
            writeln!(f, "    {style}{}{style:#}", plain(line))?;
        }
        Ok(())
    }
}
