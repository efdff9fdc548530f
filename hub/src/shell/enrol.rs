//! Installs an agent on a cluster that is being enrolled, from the agent's own chart.

use std::collections::BTreeMap;

use anyhow::{Context, anyhow, ensure};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Namespace, Secret};
use serde_json::{Map, Value, json};
use spokesync_api::{
    ValuesKind,
    names::{ENROLMENT_VALUES, label},
};
use spokesync_hub_core::effects::InstallJob;
use spokesync_proto::{Token, Unit};
use spokesync_render::{
    Data, Limits,
    fetch::{Reach, Snapshot},
    render::{Recipe, Renderer, Request},
};
use spokesync_runtime::{ForeignConfig, Kube, Name, Patch, ResourceType, survey::survey, to_yaml};

use super::fetch_render::served_apis;
use crate::{
    charts::{AGENT_CHART, split_image},
    join::{Grant, replace_token},
};

/// A pod may use the node's network only in a namespace where this label is `privileged`, or where Pod Security is off.
const POD_SECURITY_LABEL: &str = "pod-security.kubernetes.io/enforce";

/// A client for a cluster of Cluster API.
pub struct Connection {
    pub kube: Kube,
    /// The `HOST:PORT` of the cluster's API server.
    address: String,
}

/// Renders the agent's chart with a new join token, and applies it to the job's cluster. `namespace` is the hub's own
/// namespace, and the agent is installed in a namespace of the same name.
pub async fn install_agent(
    kube: &Kube,
    renderer: &Renderer,
    namespace: &str,
    job: &InstallJob,
) -> anyhow::Result<()> {
    let connection = connect(kube, &job.origin, &job.reach).await?;
    let Connection { kube: cluster, address } =
        connection.with_context(|| format!("Secret {}-kubeconfig: it does not exist", job.origin.name))?;
    let version = survey(&cluster).await.context("its API server")?.server_version;
    let uid = cluster.cluster_uid().await.context("its Namespace kube-system")?;
    ensure!(uid.is_none_or(|uid| !job.joined.contains(&uid)), "it has joined already, under another name");
    let apis = served_apis(&cluster).await?;
    let token = new_token(kube, namespace, job).await?;
    let request = Request {
        recipe: recipe(namespace, job, &token, &address)?.into(),
        kubernetes_version: version,
        apis: apis.into(),
        ..Request::default()
    };
    let rendered = renderer
        .render(&request)
        .await
        .with_context(|| format!("the agent's chart, with ConfigMap {ENROLMENT_VALUES}"))?;
    apply(&cluster, namespace, rendered.unit().context("the agent's chart has given no objects")?).await?;
    tracing::info!(cluster = %job.cluster, "installed its agent");
    Ok(())
}

/// Connects by the kubeconfig that Cluster API has written for a Cluster. Returns `None` if there is no such Secret.
pub async fn connect(kube: &Kube, origin: &Name, reach: &Reach) -> anyhow::Result<Option<Connection>> {
    let name = Name::new(&origin.namespace, &format!("{}-kubeconfig", origin.name));
    let read = async {
        let Some(secret) = kube.get(&ResourceType::of::<Secret>(), &name).await? else { return Ok(None) };
        let value = secret
            .decode()
            .ok()
            .and_then(|secret: Secret| secret.data?.remove("value"))
            .context("it has no key value")?;
        let config = ForeignConfig::parse(&spokesync_render::yaml::text("value", &value.0)?).await?;
        let (host, port) = config.server();
        let address = if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") };
        let pinned = reach.pin(host, port).await?;
        anyhow::Ok(Some(Connection { kube: config.connect(pinned)?, address }))
    };
    read.await.with_context(|| format!("Secret {}", name.name))
}

/// Makes the join token for an enrolment.
async fn new_token(kube: &Kube, namespace: &str, job: &InstallJob) -> anyhow::Result<Token> {
    let labels = BTreeMap::from([(label::OWNER_NAMESPACE.to_owned(), job.origin.namespace.clone())]);
    let cluster = Some(job.cluster.clone());
    let expires = Timestamp::now() + job.token_lifetime;
    replace_token(kube, namespace, Grant { cluster, replace: false, labels, expires, uses: 1 }).await
}

fn recipe(namespace: &str, job: &InstallJob, token: &Token, api_server: &str) -> anyhow::Result<Recipe> {
    let data = |keys: &[(&str, &str)]| {
        Data::new(keys.iter().map(|(key, text)| (key.to_string(), text.as_bytes().into())).collect())
    };
    // A new cluster has no network plugin, and perhaps no kube-proxy, until the agent delivers them.
    let mut defaults =
        Map::from_iter([("hostNetwork".into(), true.into()), ("apiServer".into(), api_server.into())]);
    if let (repository, Some(tag)) = split_image(&job.image) {
        defaults.insert("image".into(), json!({"repository": repository, "tag": tag}));
    }
    let mut configs = job.configs.clone();
    // The token is passed as the value of a Secret, so that it is redacted from whatever helm prints.
    configs.insert((ValuesKind::Secret, "token".into()), data(&[("token", &token.reveal())]));
    let component = json!({
        "name": "spokesync-agent",
        "targetNamespace": namespace,
        "stages": [{"name": "chart", "sourceRef": {"name": "chart"}, "helm": {"chart": "."}}],
        "valuesFrom": [{"kind": "ConfigMap", "name": ENROLMENT_VALUES}, {"kind": "Secret", "name": "token", "key": "*"}],
        "values": {"cluster": job.cluster},
    });
    Ok(Recipe {
        component: serde_json::from_value(component)?,
        defaults,
        sources: [("chart".into(), Snapshot::of_files(&data(AGENT_CHART), "", Limits::default())?)].into(),
        configs,
        ..Recipe::default()
    })
}

async fn apply(cluster: &Kube, namespace: &str, unit: &Unit) -> anyhow::Result<()> {
    cluster.ensure_namespace(namespace).await.with_context(|| format!("Namespace {namespace}"))?;
    let mut manifests = Vec::from_iter(unit.clauses().map(|clause| &clause.manifest));
    // Bindings go after roles, as a user with fewer rights than the agent cannot bind a role that does not exist yet.
    manifests.sort_by_key(|manifest| {
        (manifest.key.kind.kind() == "DaemonSet", manifest.key.kind.kind().ends_with("Binding"))
    });
    for manifest in manifests {
        let key = &manifest.key;
        let resource =
            ResourceType::new(key.kind.group(), &manifest.version, key.kind.kind(), &manifest.resource);
        let object: Value = serde_json::from_slice(manifest.json())?;
        if object["spec"]["template"]["spec"]["hostNetwork"] == true {
            let label = Patch::Merge(json!({"metadata": {"labels": {POD_SECURITY_LABEL: "privileged"}}}));
            let labelled =
                cluster.patch(&ResourceType::of::<Namespace>(), &Name::global(namespace), label).await;
            labelled.with_context(|| format!("Namespace {namespace}"))?;
        }
        let body = Patch::Apply(to_yaml(&object).into());
        let applied = cluster.patch(&resource, &Name::new(&key.namespace, &key.name), body).await;
        applied.map_err(|error| anyhow!("{key}: {}", error.describe(resource.is_secret())))?;
    }
    Ok(())
}
