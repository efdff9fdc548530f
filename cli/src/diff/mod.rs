mod branch;
mod changes;
mod dry_run;
mod forecast;
mod hub_objects;
mod markdown;
mod mask;
mod retention;
mod revisions;

use std::{collections::BTreeMap, path::PathBuf, process::ExitCode};

use anyhow::{bail, ensure};
use spokesync_api::{Source, WorkloadCluster, names::ClusterName};
use spokesync_hub::Preview;
use spokesync_hub_core::{
    model::{DeliveryId, managed_clusters},
    view::View,
};
use spokesync_proto::{DesiredState, Directive, Reserved, UnitId};
use spokesync_runtime::{Kube, KubeArgs, RawObject, ResourceType};

use self::{
    branch::Branch,
    dry_run::{Outcome, Write, dry_run},
    forecast::Forecast,
    hub_objects::{HubObjects, Writes},
};
use crate::{
    history::Revised,
    manifests::{self, Manifest},
    names::{Namespaces, Reference},
    output::{self, Format, no_effect, plain},
};

const CHANGED: u8 = 1;
/// How many times a change is followed through Deliveries that deliver Deliveries to the hub.
const MAX_NESTING: usize = 10;

#[derive(clap::Args)]
#[command(
    after_help = "Nothing is written. It exits with 0 for no change, 1 for a change, and 2 for a failure.\n\n\
                  Examples:\n  spokesync diff -f examples/shop.yaml\n  spokesync diff --delete -k overlays/old\n  \
                  spokesync diff --source fleet=refs/pull/7/merge -o markdown\n  spokesync diff delivery/shop --revision 3..5"
)]
pub struct Diff {
    /// With --revision: the BindingPolicy, Delivery or instance whose revisions are compared
    #[arg(value_name = "KIND/NAME", requires = "revision")]
    owner: Option<Reference>,
    /// Show what differs between two revisions from `spokesync history`. Without B, it is the newest
    #[arg(long, value_name = "A..B", requires = "owner", conflicts_with_all = ["files", "kustomize", "branches", "delete"])]
    revision: Option<revisions::Range>,
    /// A file or folder of policies, objects, transforms, clusters, Sources, Packages or Deliveries, or - for stdin. May be repeated
    #[arg(
        long = "filename",
        short = 'f',
        env = "SPOKESYNC_FILENAME",
        required_unless_present_any = ["kustomize", "branches", "owner"],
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
    #[arg(long, conflicts_with = "branches")]
    delete: bool,
    /// Show what would change if this Source followed REF: a branch, a commit or a full name such as refs/tags/v2, or
    /// an OCI tag or digest. NAME may be NAMESPACE/NAME. May be repeated
    #[arg(long = "source", value_name = "NAME=REF")]
    branches: Vec<Branch>,
    /// Print the full result in a machine-readable format, or as a comment for a pull request
    #[arg(long = "output", short = 'o', env = "SPOKESYNC_OUTPUT")]
    format: Option<DiffFormat>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum DiffFormat {
    Json,
    Yaml,
    Markdown,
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
        let forecast = match self.owner.as_ref().zip(self.revision) {
            Some((owner, range)) => {
                revisions::compare(&Revised::find(owner, args, namespaces).await?, range, namespaces).await?
            }
            None => self.forecast(args, namespaces).await?,
        };
        match self.format {
            None => output::print(&forecast),
            Some(DiffFormat::Json) => Format::Json.print(&forecast),
            Some(DiffFormat::Yaml) => Format::Yaml.print(&forecast),
            Some(DiffFormat::Markdown) => output::print(&markdown::comment(&forecast)),
        }?;
        Ok(if forecast.is_empty() { ExitCode::SUCCESS } else { CHANGED.into() })
    }

    /// What would change if the files were applied or deleted, and the Sources followed their new references.
    async fn forecast(&self, args: &KubeArgs, namespaces: &Namespaces) -> anyhow::Result<Forecast> {
        let manifests = self.read_manifests().await?;
        let kube = args.connect().await?;
        let mut preview = Preview::load(&kube, &namespaces.hub, None).await?;
        let write = if self.delete { Write::Delete } else { Write::KubectlApply };
        let Outcome { kinds, mut objects, refusals } =
            dry_run(&kube, manifests, namespaces.object.as_deref(), write).await?;
        if let Some((place, error)) = refusals.into_iter().next() {
            return Err(error.context(place));
        }
        if self.delete {
            objects.iter().try_for_each(|(resource, object)| vet_deletion(resource, &object.name.name))?;
        }
        let sources = ResourceType::of::<Source>();
        for branch in &self.branches {
            let name = branch.name(namespaces);
            if !objects.iter().any(|(resource, object)| *resource == sources && object.name == name) {
                objects.push((sources.clone(), branch.read_source(&kube, namespaces).await?));
            }
        }
        self.follow_branches(&mut objects, namespaces)?;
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
        let mut secrets = view.secrets();
        let mut hub_objects = HubObjects::default();
        hub_objects.advance(view);
        if self.delete {
            preview.suppose_deleted(objects).await?;
        } else {
            preview.suppose(kinds, objects).await?;
        }
        let refusals = self.suppose_hub_writes(&kube, &mut preview, hub_objects, namespaces).await?;
        secrets.extend(&preview.view().secrets());
        let secrets = secrets.finder()?;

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
        for (object, error) in refusals {
            let mut message = format!("{error:#}");
            if secrets.are_in(&message) {
                message = "the hub refuses it, with a message that quotes a secret value".into();
            }
            errors.entry(object).or_default().push(message);
        }
        let blind_spots = preview.view().blind_spots();
        let unforeseen = blind_spots
            .symmetric_difference(&known_blind_spots)
            .map(|spot| (spot.owner.clone(), spot.stage.clone()))
            .collect();
        let groups = changes::group(&before, &outcomes_after(preview.view(), &before), &secrets);
        Ok(Forecast { errors, groups, unforeseen })
    }

    async fn read_manifests(&self) -> anyhow::Result<Vec<Manifest>> {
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
        let has_files = !self.files.is_empty() || self.kustomize.is_some();
        ensure!(!has_files || !manifests.is_empty(), "the files hold no object");
        Ok(manifests)
    }

    /// Points the Sources among `objects` that `--source` names at their references.
    fn follow_branches(
        &self,
        objects: &mut [(ResourceType, RawObject)],
        namespaces: &Namespaces,
    ) -> anyhow::Result<()> {
        for (resource, object) in objects {
            let branch = self.branches.iter().rfind(|branch| branch.name(namespaces) == object.name);
            if let Some(branch) = branch.filter(|_| *resource == ResourceType::of::<Source>()) {
                *object = branch.apply_to(object)?;
            }
        }
        Ok(())
    }

    /// Supposes that what the hub would now deliver to itself is written, and then what follows from that. Returns the
    /// objects that the hub's API server would refuse.
    async fn suppose_hub_writes(
        &self,
        kube: &Kube,
        preview: &mut Preview,
        mut hub_objects: HubObjects,
        namespaces: &Namespaces,
    ) -> anyhow::Result<Vec<(String, anyhow::Error)>> {
        let mut refusals = Vec::new();
        for _ in 0..MAX_NESTING {
            let Writes { applied, deleted } = hub_objects.advance(preview.view());
            if applied.is_empty() && deleted.is_empty() {
                return Ok(refusals);
            }
            let mut deleted = dry_run(kube, deleted, None, Write::Delete).await?;
            deleted.objects.retain(|(_, live)| retention::prune_mark(&live.json) != Some(false));
            let mut applied = dry_run(kube, applied, None, Write::AgentApply).await?;
            refusals.extend(deleted.refusals.into_iter().chain(applied.refusals));
            // A repository can hold its own Source.
            self.follow_branches(&mut applied.objects, namespaces)?;
            preview.suppose(applied.kinds, applied.objects).await?;
            if !deleted.objects.is_empty() {
                preview.suppose_deleted(deleted.objects).await?;
            }
        }
        bail!("what the hub delivers to itself would still change after {MAX_NESTING} rounds")
    }
}
