//! Fetches a Source into an artifact. A Source that has not changed costs one request, which downloads nothing.

mod access;
mod azure;
mod bucket;
pub(crate) mod charts;
mod cosign;
mod error;
mod git;
mod github;
mod http;
mod jwt;
mod oci;
mod post;
mod reach;
mod signers;
mod ssh;
mod unused;

use std::{
    collections::{BTreeMap, BTreeSet},
    fs::{self, File},
    path::Path,
    sync::Arc,
};

pub use access::Access;
use anyhow::{Context, bail};
pub use bucket::{AWS_IDENTITIES, explain_bucket_error};
pub use charts::{Chart, ChartName};
pub use error::FetchError;
pub use post::{Post, PostError};
pub use reach::Reach;
use spokesync_api::{Signature, SourceSpec};
pub use ssh::{IDENTITY, new_deploy_key};
pub use unused::unused_keys;

use crate::{Artifact, Data, Limits, tree::Tree};

#[derive(Clone, Default)]
pub struct Fetch {
    pub spec: SourceSpec,
    pub access: Access,
    /// The files of a ConfigMap Source.
    pub files: Data,
    /// The public keys of `spec.verify`, if the Source has that.
    pub trusted_keys: Option<Data>,
    /// The charts that Deliveries want from a helm Source.
    pub charts: BTreeSet<ChartName>,
    /// The last snapshot of the same spec and the same trusted keys.
    pub previous: Option<Snapshot>,
    /// An earlier revision to fetch again, where the server keeps those.
    pub pin: Option<String>,
    pub limits: Limits,
}

#[derive(Clone, Debug, Default)]
pub struct Snapshot {
    pub revision: String,
    /// The first line of a commit's message, and the name of its author. They are empty for anything but git.
    pub subject: String,
    pub author: String,
    /// The Source's files. A chart repository in a registry has none.
    pub artifact: Option<Arc<Artifact>>,
    pub charts: BTreeMap<ChartName, Result<Chart, FetchError>>,
    /// The signatures that were checked on the artifact. A chart has its own.
    signatures: Vec<Signature>,
    /// The token with which a GitHub App has fetched the snapshot.
    app_token: Option<github::AppToken>,
    /// The ETag of a chart repository's index.
    etag: Option<String>,
    /// Whether the artifact is a chart that `helm package` has made.
    is_a_chart: bool,
}

impl Snapshot {
    pub fn has_packaged_charts(&self) -> bool {
        self.is_a_chart || !self.charts.is_empty()
    }

    /// The signatures that were checked on the artifact and on the charts.
    pub fn signatures(&self) -> BTreeSet<&Signature> {
        let of_charts = self.charts.values().flatten().filter_map(|chart| chart.signature.as_ref());
        self.signatures.iter().chain(of_charts).collect()
    }

    pub fn new(revision: String, artifact: Artifact) -> Self {
        Self { revision, artifact: Some(artifact.into()), ..Self::default() }
    }

    /// Makes a snapshot from files in memory. Each key of `files` is a path.
    pub fn of_files(files: &Data, ignore: &str, limits: Limits) -> anyhow::Result<Self> {
        let mut tree = Tree::new(limits)?;
        files.iter().try_for_each(|(name, content)| tree.add(name, &content[..], false))?;
        let artifact = tree.finish(Some(ignore))?;
        Ok(Self::new(format!("sha256:{}", artifact.digest), artifact))
    }

    /// Makes a snapshot of a work tree, without the files that git ignores.
    pub fn of_folder(root: &Path) -> anyhow::Result<Self> {
        let mut tree = Tree::new(Limits::default())?;
        let mut walk = ignore::WalkBuilder::new(root);
        walk.hidden(false).ignore(false).git_global(false).filter_entry(|entry| entry.file_name() != ".git");
        for entry in walk.build() {
            let path = entry?.into_path();
            let name = path.strip_prefix(root)?.to_string_lossy();
            if path.is_symlink() {
                tree.add_link(&name, &fs::read_link(&path)?.to_string_lossy())?;
            } else if path.is_file() {
                tree.add(&name, File::open(&path).with_context(|| format!("cannot read {name}"))?, false)?;
            }
        }
        Ok(Self::new(String::new(), tree.finish(Some(""))?))
    }
}

impl Fetch {
    /// Fetches the Source within its `spec.timeout`. This needs a multi-threaded runtime.
    pub async fn run(&self) -> anyhow::Result<Snapshot> {
        let timeout = self.spec.timeout.0;
        let late = || format!("it takes longer than spec.timeout, {} s", timeout.as_secs_f64());
        tokio::time::timeout(timeout, self.snapshot()).await.ok().with_context(late)?
    }

    /// The public key with which a git Source signs in over SSH, or `None` if it cannot be derived.
    pub async fn public_key(&self) -> Option<String> {
        tokio::time::timeout(self.spec.timeout.0, ssh::public_key(&self.access)).await.ok()?.ok()
    }

    async fn snapshot(&self) -> anyhow::Result<Snapshot> {
        match &self.spec {
            SourceSpec { git: Some(git), .. } => git::fetch(self, git).await,
            SourceSpec { s3: Some(s3), .. } => {
                bucket::fetch(self, bucket::s3(s3, &self.access)?, &s3.prefix).await
            }
            SourceSpec { azure_blob: Some(blob), .. } => {
                let folder = crate::workspace::scratch()?;
                bucket::fetch(self, azure::store(blob, &self.access, folder.path())?, &blob.prefix).await
            }
            SourceSpec { oci: Some(oci), .. } => oci::fetch(self, oci).await,
            SourceSpec { helm: Some(helm), .. } => charts::fetch(self, &helm.url).await,
            SourceSpec { config_map: Some(_), .. } => {
                Snapshot::of_files(&self.files, &self.spec.ignore, self.limits)
            }
            _ => bail!("its spec names nothing to fetch"),
        }
    }

    fn unchanged(&self, revision: &str) -> Option<Snapshot> {
        self.previous.clone().filter(|previous| previous.revision == revision)
    }

    fn finish(&self, revision: String, tree: Tree) -> anyhow::Result<Snapshot> {
        Ok(Snapshot::new(revision, tokio::task::block_in_place(|| tree.finish(Some(&self.spec.ignore)))?))
    }
}
