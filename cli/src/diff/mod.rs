mod branch;
mod markdown;
mod revisions;
mod terminal;
mod words;

use std::{path::PathBuf, process::ExitCode};

use anyhow::{Context, ensure};
use spokesync_api::{Source, WorkloadCluster, names::ClusterName};
use spokesync_hub::preview::{
    Change, Forecast, LiveRequest, Preview,
    dry_run::{Outcome, Write, dry_run},
};
use spokesync_runtime::{Kube, KubeArgs, ResourceType};

use self::{
    branch::{BranchFlag, read_source},
    terminal::ForTerminal,
};
use crate::{
    history::Revised,
    inspect::{Route, terms},
    manifests::{self, Manifest},
    names::{Namespaces, Reference},
    output::{self, Format, no_effect, plain},
    owner::Owner,
};

const CHANGED: u8 = 1;

#[derive(clap::Args)]
#[command(
    after_help = "Nothing is written. It exits with 0 for no change, 1 for a change, and 2 for a failure.\n\n\
                  Examples:\n  spokesync diff -f examples/shop.yaml\n  spokesync diff --delete -k overlays/old\n  \
                  spokesync diff --source fleet=refs/pull/7/merge -o markdown\n  spokesync diff delivery/shop --revision 3..5\n  \
                  spokesync diff -f examples/shop.yaml --live",
    group = clap::ArgGroup::new("comparison").args(["revision", "live"])
)]
pub struct Diff {
    /// A BindingPolicy, Delivery or instance: with --revision to compare its revisions, or with --live to compare what it wants with what clusters have
    #[arg(value_name = "KIND/NAME", requires = "comparison", conflicts_with_all = ["files", "kustomize", "branches", "delete"])]
    owner: Option<Reference>,
    /// Show what differs between two revisions from `spokesync history`. Without B, it is the newest
    #[arg(long, value_name = "A..B", requires = "owner")]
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
    branches: Vec<BranchFlag>,
    /// Have the hub render, and each cluster make a dry run, to show what would really change there
    #[arg(long)]
    live: bool,
    /// With --live: ask only this cluster
    #[arg(long, value_name = "NAME", requires = "live", conflicts_with = "clusters")]
    cluster: Option<ClusterName>,
    /// With --live: ask only the clusters whose labels match, as in env=prod
    #[arg(long, value_name = "SELECTOR", requires = "live")]
    clusters: Option<String>,
    /// Print the full result in a machine-readable format, or as a comment for a pull request
    #[arg(long = "output", short = 'o', env = "SPOKESYNC_OUTPUT")]
    format: Option<DiffFormat>,
    #[command(flatten)]
    route: Route,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum DiffFormat {
    Json,
    Yaml,
    Markdown,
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
        forecast.notes.iter().for_each(|note| eprintln!("{}", plain(note)));
        match self.format {
            None => output::print(&ForTerminal(&forecast)),
            Some(DiffFormat::Json) => Format::Json.print(&forecast),
            Some(DiffFormat::Yaml) => Format::Yaml.print(&forecast),
            Some(DiffFormat::Markdown) => output::print(&markdown::comment(&forecast)),
        }?;
        Ok(if forecast.is_empty() { ExitCode::SUCCESS } else { CHANGED.into() })
    }

    async fn forecast(&self, args: &KubeArgs, namespaces: &Namespaces) -> anyhow::Result<Forecast> {
        let manifests = self.read_manifests().await?;
        let kube = args.connect().await?;
        if !self.live {
            let mut preview = Preview::load(&kube, &namespaces.hub, None).await?;
            return preview.forecast(self.change(&kube, manifests, namespaces).await?).await;
        }
        let request = match &self.owner {
            Some(reference) => {
                let (resource, object) = reference.find(&kube, namespaces).await?;
                let owner = Owner::recognize(&kube, &resource, &object.name).await?;
                let owner = owner
                    .context("name a BindingPolicy, a Delivery or a Facade's instance, or give files")?;
                LiveRequest::Owner(owner.id.to_string())
            }
            None => LiveRequest::Change(self.change(&kube, manifests, namespaces).await?),
        };
        let terms = terms(self.cluster.as_ref(), self.clusters.as_deref())?;
        self.route.open(&kube, namespaces, request.right(), terms).await?.preview(&request).await
    }

    /// The writes that the files and `--source` amount to, as the hub's API server would store them for this user.
    async fn change(
        &self,
        kube: &Kube,
        manifests: Vec<Manifest>,
        namespaces: &Namespaces,
    ) -> anyhow::Result<Change> {
        let write = if self.delete { Write::Delete } else { Write::KubectlApply };
        let Outcome { kinds, mut objects, absent, refusals } =
            dry_run(kube, manifests, namespaces.object.as_deref(), write).await?;
        if let Some((place, error)) = refusals.into_iter().next() {
            return Err(error.context(place));
        }
        for object in absent {
            eprintln!("The hub has no {}, so deleting it changes nothing.", plain(&object));
        }
        if self.delete {
            objects.iter().try_for_each(|(resource, object)| vet_deletion(resource, &object.name.name))?;
        }
        let sources = ResourceType::of::<Source>();
        let branches = Vec::from_iter(self.branches.iter().map(|flag| flag.resolve(namespaces)));
        for name in branches.iter().map(|branch| branch.source()) {
            if !objects.iter().any(|(resource, object)| *resource == sources && object.name == name) {
                objects.push((sources.clone(), read_source(kube, &name).await?));
            }
        }
        Ok(Change { kinds, objects, is_a_deletion: self.delete, branches })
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
}
