//! Renders a component's stages into the unit that one cluster gets.

mod ciphertext;
mod clauses;
mod decrypt;
mod edits;
mod expander;
mod filters;
mod get;
mod helm;
pub(crate) mod jinja;
mod kustomize;
mod manifests;
mod memo;
mod overlay;
mod phases;
mod preflight;
mod reader;
mod sandbox;
mod scope;
mod secrets;
mod stages;
mod status;
mod substitute;
mod target;
mod values;

#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    sync::Arc,
    time::Duration,
};

use anyhow::Context;
pub use expander::probe_expander;
pub use get::LookupRequest;
pub use helm::release_name;
pub use preflight::{footprint, inspect};
pub use reader::{Inquiry, Reader, Silence};
pub use sandbox::{EXPAND_TEMPLATES, Sandbox, expand_templates};
pub use secrets::{SecretFinder, Secrets};
use serde_json::{Map, Value, json};
use spokesync_api::{ComponentSpec, DriftIgnore, Reason, Stage, ValuesKind};
use spokesync_proto::{
    Digest, Unit,
    wire::{self, answer::Finding},
};
use spokesync_runtime::abbreviate;
pub use status::{StatusFields, compile_status_field};
pub use target::{Matcher, parse_selector};
pub use values::merge;

use self::{clauses::Staged, memo::Memo, values::Values};
use crate::{
    Artifact, Data, Keyring, Limits, budget,
    fetch::{self, Reach, Snapshot},
    sops::Plaintext,
};

/// The time limit for each run of a program or a template.
const DEADLINE: Duration = Duration::from_secs(60);
const MAX_OUTPUT_BYTES: usize = 64 << 20;

/// The ConfigMaps and Secrets of one namespace. Cheap to clone.
pub type Configs = imbl::OrdMap<(ValuesKind, String), Data>;

/// All that a component's render depends on, but for the cluster.
#[derive(Clone, Default)]
pub struct Recipe {
    /// The component, with the stages and rules of its Package if it names one.
    pub component: ComponentSpec,
    /// The default values from the component's Package.
    pub defaults: Map<String, Value>,
    /// The Delivery or instance without its status.
    pub owner: Arc<Value>,
    /// The plural name of the Facade, if the owner is an instance of one.
    pub plural: String,
    /// That Facade's `statusFrom`: an expression for each field of the instance's status.
    pub status_from: BTreeMap<String, String>,
    pub allows_empty: bool,
    pub ignored_drift: Vec<DriftIgnore>,
    /// The Sources that the component's stages use, by name.
    pub sources: BTreeMap<String, Snapshot>,
    /// The keys of those Sources that have `decryption`, by the Source's name.
    pub keyrings: BTreeMap<String, Keyring>,
    pub configs: Configs,
    /// The ConfigMaps and Secrets of the hub's namespace, which has the expanders' Secrets.
    pub expanders: Configs,
    pub repositories: Arc<Repositories>,
    /// The worker processes in which templates run. Only tests have none, and run templates in their own process.
    pub sandbox: Option<Arc<Sandbox>>,
    /// Whether the owner is in a tenant's namespace.
    pub is_a_tenants: bool,
}

/// What the dependencies of one namespace's charts are fetched with.
#[derive(Default)]
pub struct Repositories {
    pub namespace: String,
    /// The namespace's helm Sources, whose logins the dependencies may need.
    pub known: Vec<KnownRepository>,
    pub reach: Reach,
}

pub struct KnownRepository {
    pub name: String,
    pub url: String,
    pub access: fetch::Access,
    /// The keys of which one must have signed each chart, if the Source has `verify`.
    pub trusted_keys: Option<Data>,
}

impl Repositories {
    /// A digest of the keys that dependencies must be signed with, if any must.
    pub fn trust(&self) -> Option<Digest> {
        let verified = self.known.iter().filter(|known| known.trusted_keys.is_some());
        let trust = Vec::from_iter(verified.map(|known| json!([known.name, known.url, known.trusted_keys])));
        (!trust.is_empty()).then(|| Digest::of(json!(trust).to_string()))
    }
}

#[derive(Clone, Default)]
pub struct Request {
    pub recipe: Arc<Recipe>,
    /// What templates see as `cluster`.
    pub cluster: Value,
    pub kubernetes_version: String,
    pub apis: Arc<[wire::Api]>,
    /// The user to act as when reading the cluster. Empty for the agent itself.
    pub identity: String,
    /// The answers for `get` stages, by `LookupRequest::digest`.
    pub answers: BTreeMap<Digest, Finding>,
    /// How a chart can read the cluster. Only charts need this field and the ones below.
    pub access: Access,
    pub unit: String,
    /// What the cluster has reported about the unit named `unit`.
    pub holding: wire::Holding,
    /// Changes when a reconcile is requested. See `Terms::attempt`.
    pub attempt: String,
    pub regenerate_at: Option<jiff::Timestamp>,
    /// The releases from an earlier render of these inputs, which was not sent because it had to wait for its turn.
    pub unsent: Vec<wire::Release>,
    /// Whether the charts' tests run after each install and upgrade, for a check of a rollout.
    pub runs_tests: bool,
}

impl Request {
    /// A digest of the cluster's version and kinds.
    fn platform(&self) -> Digest {
        let apis = BTreeSet::from_iter(self.apis.iter().map(prost::Message::encode_to_vec));
        Digest::of_parts(apis.iter().map(Vec::as_slice).chain([self.kubernetes_version.as_bytes()]))
    }
}

/// How a chart's render can learn of its cluster.
#[derive(Clone, Default)]
pub enum Access {
    /// The cluster is not read. The chart is rendered as an install on an empty cluster.
    #[default]
    None,
    /// The agent keeps no releases, and answers no lookup.
    TooOld,
    Through(Reader),
}

#[derive(Clone, Debug)]
pub enum Content {
    Unit(Unit),
    /// The cluster has the unit already, so it was not built. All that is known of it is `Rendered::rendition`.
    OnTheCluster,
}

impl Default for Content {
    fn default() -> Self {
        Self::Unit(Unit::default())
    }
}

#[derive(Clone, Debug, Default)]
pub struct Rendered {
    pub content: Content,
    pub warnings: Vec<String>,
    /// Whether the result is specific to its cluster, because a chart has looked something up or generated a value.
    pub is_of_its_cluster: bool,
    /// The values from Secrets and encrypted files, which a diff must mask. Only a preview's render has them.
    pub secrets: Secrets,
    /// This field and the next five are passed on as the fields of the same names in `ContentTerms`.
    pub install_inputs: Option<Digest>,
    pub rendition: Option<wire::Rendition>,
    pub releases: Vec<wire::Release>,
    pub inheritance: Vec<wire::Clause>,
    pub confidential: Vec<String>,
    pub secret_values: Vec<String>,
    /// All lookups that the `get` stages have asked for, answered or not.
    pub lookups: Vec<Arc<LookupRequest>>,
    /// The title of the stage that waits, and what it waits for. The unit then has only the stages before that one.
    pub wait: Option<(String, Wait)>,
    /// The result of evaluating `Recipe::status_from`.
    pub status: StatusFields,
}

impl Rendered {
    pub fn digest(&self) -> Digest {
        match &self.content {
            Content::Unit(unit) => unit.digest(),
            Content::OnTheCluster => self
                .rendition
                .as_ref()
                .and_then(|rendition| Digest::from_wire(&rendition.digest))
                .unwrap_or_default(),
        }
    }

    pub fn object_count(&self) -> usize {
        match &self.content {
            Content::Unit(unit) => unit.object_count(),
            Content::OnTheCluster => {
                self.rendition.as_ref().map_or(0, |rendition| rendition.objects as usize)
            }
        }
    }

    pub fn unit(&self) -> Option<&Unit> {
        if let Content::Unit(unit) = &self.content { Some(unit) } else { None }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Wait {
    /// The lookup of a `get` stage has no answer yet.
    Unread,
    /// This object or field is missing.
    Absent(String),
    /// An expander wants to be asked again, for this reason.
    Later(String),
}

impl Wait {
    fn redacted(self, values: &mut Values) -> Self {
        match self {
            Self::Unread => Self::Unread,
            Self::Absent(what) => Self::Absent(values.redact(what)),
            Self::Later(reason) => Self::Later(values.redact(reason)),
        }
    }
}

enum StageOutput {
    Objects(Staged),
    /// A chart that has yet to be rendered. That happens only once all stages are known, as the cluster may have their
    /// result already.
    Chart(Box<helm::Prepared>),
}

/// How one stage has ended.
enum Outcome {
    Objects(Staged),
    Chart(Box<helm::Prepared>),
    Outputs(Value),
    Wait(Wait),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Failure {
    pub reason: Reason,
    pub message: String,
    /// Whether a retry with the same inputs may succeed.
    pub is_transient: bool,
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Failure {}

fn transient(message: String) -> anyhow::Error {
    Failure { reason: Reason::RenderFailed, message, is_transient: true }.into()
}

async fn within_deadline<T>(what: &str, work: impl Future<Output = anyhow::Result<T>>) -> anyhow::Result<T> {
    let late = |_| transient(format!("{what} takes longer than {} s", DEADLINE.as_secs()));
    tokio::time::timeout(DEADLINE, work).await.map_err(late)?
}

/// Renders components. It caches what renders share, so that equal inputs run no program twice.
#[derive(Default)]
pub struct Renderer {
    limits: Limits,
    guesses_kinds: bool,
    keeps_secrets: bool,
    passes_ciphertext: bool,
    /// The path of the helm program. With `None`, helm is looked for on `PATH`.
    helm: Option<std::path::PathBuf>,
    charts: Memo<helm::Chart>,
    /// The cached outputs of charts. An entry is `None` if the output depends on the cluster.
    outputs: Memo<Option<Arc<helm::Pure>>>,
    units: Memo<clauses::Built>,
    /// The records of the releases that were rendered with `Access::None`, where no cluster keeps them.
    supposed_releases: tokio::sync::Mutex<BTreeMap<Digest, helm::Record>>,
    builds: Memo<Vec<u8>>,
    plaintexts: Memo<Plaintext>,
    manifests: clauses::Manifests,
    silences: expander::Silences,
}

/// One render under way.
struct Work<'a> {
    renderer: &'a Renderer,
    request: &'a Request,
    values: Values,
    /// The name and the chart of each helm stage so far.
    releases: Vec<(String, String)>,
    warnings: Vec<String>,
    outputs: Map<String, Value>,
    lookups: Vec<Arc<LookupRequest>>,
}

impl Recipe {
    /// Whether clusters with the same version and APIs could get different results.
    pub fn reads_the_cluster(&self) -> bool {
        let ComponentSpec { stages, values_template, values_from, .. } = &self.component;
        let reads = |stage: &Stage| {
            stage.substitute
                || stage.jinja.is_some()
                || stage.get.is_some()
                || stage.grpc.is_some()
                || stage.helm.as_ref().is_some_and(|helm| !helm.values_template.is_empty())
        };
        !values_template.is_empty()
            || !self.status_from.is_empty()
            || values_from.iter().any(|from| from.name.contains('{'))
            || stages.iter().any(reads)
    }

    pub fn has_chart(&self) -> bool {
        self.component.stages.iter().any(|stage| stage.helm.is_some())
    }

    fn namespace(&self) -> &str {
        self.component.target_namespace.as_deref().unwrap_or("default")
    }

    fn source(&self, stage: &Stage) -> anyhow::Result<&Snapshot> {
        self.sources
            .get(&stage.source_ref.as_ref().context("it needs a sourceRef")?.name)
            .context("its Source has not been fetched")
    }

    fn files(&self, stage: &Stage) -> anyhow::Result<&Arc<Artifact>> {
        self.source(stage)?
            .artifact
            .as_ref()
            .context("its Source is a chart repository, which has no files; use a helm stage with a chart")
    }
}

pub fn stage_name(stage: &Stage, index: usize) -> String {
    if stage.name.is_empty() { format!("stage{index}") } else { stage.name.clone() }
}

/// Returns what messages call the stage.
pub fn stage_title(stage: &Stage, index: usize) -> String {
    if stage.name.is_empty() { format!("stages[{index}]") } else { format!("stage {}", stage.name) }
}

impl Renderer {
    pub fn new(limits: Limits) -> Self {
        Self { limits, ..Self::default() }
    }

    pub fn with_helm(path: std::path::PathBuf) -> Self {
        Self { helm: Some(path), ..Self::default() }
    }

    /// Makes a renderer for a preview. Any kind that is not in the request counts as namespaced, as another component
    /// may bring it. Each result has the secret values that went into it.
    pub fn previewing(limits: Limits) -> Self {
        Self { limits, guesses_kinds: true, keeps_secrets: true, ..Self::default() }
    }

    /// Makes a renderer for a caller that only looks at what a folder has, and delivers none of it.
    pub fn inspecting() -> Self {
        Self { passes_ciphertext: true, ..Self::previewing(Limits::default()) }
    }

    /// Renders a component for one cluster. This needs a multi-threaded runtime.
    pub async fn render(&self, request: &Request) -> Result<Rendered, Failure> {
        let mut work = Work {
            renderer: self,
            request,
            values: Values::default(),
            releases: Vec::new(),
            warnings: Vec::new(),
            outputs: Map::new(),
            lookups: Vec::new(),
        };
        let bytes = if request.recipe.is_a_tenants { budget::TENANT_BYTES } else { budget::SYSTEM_BYTES };
        budget::within(bytes, work.run()).await.map_err(|error| {
            let failure = error.downcast_ref::<Failure>();
            Failure {
                reason: failure.map_or(Reason::RenderFailed, |failure| failure.reason.clone()),
                message: abbreviate(&work.values.redact(format!("{error:#}")), 1000),
                is_transient: failure.is_some_and(|failure| failure.is_transient)
                    || error.is::<std::io::Error>(),
            }
        })
    }
}
