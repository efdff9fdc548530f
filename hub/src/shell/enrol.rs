//! Installs an agent on a cluster that is being enrolled, from the agent's own chart.

use std::collections::BTreeMap;

use anyhow::{Context, anyhow, ensure};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Secret;
use serde_json::json;
use spokesync_api::{
    ValuesKind,
    names::{ENROLMENT_VALUES, label},
};
use spokesync_hub_core::effects::InstallJob;
use spokesync_proto::{Token, Unit};
use spokesync_render::{
    Data, Limits,
    fetch::Snapshot,
    render::{Recipe, Renderer, Request},
};
use spokesync_runtime::{ForeignConfig, Kube, Name, Patch, ResourceType, survey::survey, to_yaml};

use super::fetch_render::served_apis;
use crate::join::{Grant, create_token, list_tokens};

macro_rules! chart_files {
    ($($path:literal),*) => {
        [$(($path, include_str!(concat!("../../../deploy/charts/spokesync-agent/", $path)))),*]
    };
}

const CHART: [(&str, &str); 7] = chart_files![
    "Chart.yaml",
    "values.schema.json",
    "values.yaml",
    "templates/_helpers.tpl",
    "templates/daemonset.yaml",
    "templates/monitoring.yaml",
    "templates/rbac.yaml"
];

/// Renders the agent's chart with a new join token, and applies it to the job's cluster. `namespace` is the hub's own
/// namespace, and the agent is installed in a namespace of the same name.
pub async fn install_agent(
    kube: &Kube,
    renderer: &Renderer,
    namespace: &str,
    job: &InstallJob,
) -> anyhow::Result<()> {
    let cluster = connect(kube, job).await?;
    let version = survey(&cluster).await.context("its API server")?.server_version;
    let uid = cluster.cluster_uid().await.context("its Namespace kube-system")?;
    ensure!(uid.is_none_or(|uid| !job.joined.contains(&uid)), "it has joined already, under another name");
    let apis = served_apis(&cluster).await?;
    let token = new_token(kube, namespace, job).await?;
    let request = Request {
        recipe: recipe(namespace, job, &token)?.into(),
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

async fn connect(kube: &Kube, InstallJob { origin, reach, .. }: &InstallJob) -> anyhow::Result<Kube> {
    let name = Name::new(&origin.namespace, &format!("{}-kubeconfig", origin.name));
    let read = async {
        let secret = kube.get(&ResourceType::of::<Secret>(), &name).await?.context("it does not exist")?;
        let value = secret
            .decode()
            .ok()
            .and_then(|secret: Secret| secret.data?.remove("value"))
            .context("it has no key value")?;
        let config = ForeignConfig::parse(&spokesync_render::yaml::text("value", &value.0)?).await?;
        let (host, port) = config.server();
        let address = reach.pin(host, port).await?;
        config.connect(address)
    };
    read.await.with_context(|| format!("Secret {}", name.name))
}

/// Makes the join token for an enrolment. The tokens of earlier attempts are revoked, so that at most one is valid.
async fn new_token(kube: &Kube, namespace: &str, job: &InstallJob) -> anyhow::Result<Token> {
    let labels = BTreeMap::from([(label::OWNER_NAMESPACE.to_owned(), job.origin.namespace.clone())]);
    let cluster = Some(job.cluster.clone());
    for earlier in list_tokens(kube, namespace).await? {
        if (&earlier.grant.cluster, &earlier.grant.labels) == (&cluster, &labels) {
            earlier.revoke(kube).await.context("cannot revoke an earlier token")?;
        }
    }
    let expires = Timestamp::now() + job.token_lifetime;
    create_token(kube, namespace, Grant { cluster, replace: false, labels, expires, uses: 1 }).await
}

fn recipe(namespace: &str, job: &InstallJob, token: &Token) -> anyhow::Result<Recipe> {
    let data = |keys: &[(&str, &str)]| {
        Data::new(keys.iter().map(|(key, text)| (key.to_string(), text.as_bytes().into())).collect())
    };
    let image = job.image.rsplit_once(':').filter(|(_, tag)| !tag.contains('/'));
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
        defaults: image
            .map(|(repository, tag)| ("image".into(), json!({"repository": repository, "tag": tag})))
            .into_iter()
            .collect(),
        sources: [("chart".into(), Snapshot::of_files(&data(&CHART), "", Limits::default())?)].into(),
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
        let body = Patch::Apply(to_yaml(&serde_json::from_slice(manifest.json())?).into());
        let applied = cluster.patch(&resource, &Name::new(&key.namespace, &key.name), body).await;
        applied.map_err(|error| anyhow!("{key}: {}", error.describe(resource.is_secret())))?;
    }
    Ok(())
}
