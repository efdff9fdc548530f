//! `bootstrap`: makes the Source and the root Delivery through which the hub takes its own objects from git.

use std::time::Duration;

use anyhow::{Context, bail};
use serde_json::{Value, json};
use spokesync_api::{
    Delivery, Reason, Source, WorkloadCluster,
    names::{annotation, label},
};
use spokesync_hub::join::Authority;
use spokesync_runtime::{
    Kube, KubeArgs, Name, Patch, ResourceType,
    watch::{Query, list_all},
};

use crate::{
    output::{self, plain},
    owner::{StoredObject, readiness},
    until::{UNREPORTED, until},
};

/// The name of the WorkloadCluster that stands for the hub's own API server.
const BUILT_IN_CLUSTER: &str = "spokesync-hub";

#[derive(clap::Args)]
#[command(after_help = "It can be run again, to change any of these.\n\nExample:\n  \
    spokesync bootstrap --url https://git.example.com/fleet.git --path hub --secret fleet-login")]
pub struct Bootstrap {
    /// The git repository
    #[arg(long)]
    url: String,
    /// The branch to follow [default: the repository's default branch]
    #[arg(long)]
    branch: Option<String>,
    /// The folder with the hub's objects. It is built with kustomize, and needs no kustomization
    #[arg(long, value_name = "FOLDER")]
    path: String,
    /// A Secret in the hub's namespace with the login, or with known_hosts for SSH
    #[arg(long, value_name = "NAME")]
    secret: Option<String>,
    /// A Secret in the hub's namespace with keys for the files that SOPS has encrypted
    #[arg(long, value_name = "NAME")]
    decryption_secret: Option<String>,
    /// Allow a URL with plain HTTP
    #[arg(long)]
    insecure: bool,
    /// The name of the Source and of the Delivery
    #[arg(long, default_value = "root")]
    name: String,
    /// How long to wait for the first delivery
    #[arg(long, env = "SPOKESYNC_TIMEOUT", default_value = "5m", value_name = "DURATION", value_parser = humantime::parse_duration)]
    timeout: Duration,
}

impl Bootstrap {
    pub async fn run(self, args: &KubeArgs) -> anyhow::Result<()> {
        let kube = args.connect().await?;
        Authority::load(&kube, &args.namespace).await?;
        let name = Name::new(&args.namespace, &self.name);
        let deliveries = ResourceType::of::<Delivery>();
        let selectors = json!([{"matchLabels": {label::HUB_CLUSTER: "true"}}]);
        if let Some(existing) = kube.get(&deliveries, &name).await?
            && existing.decode::<Value>()?["spec"]["clusterSelectors"] != selectors
        {
            bail!(
                "there is a Delivery {} already, which does not go to the hub; choose another --name",
                self.name
            );
        }

        let request = jiff::Timestamp::now().to_string();
        let reference = |secret: &Option<String>| secret.as_ref().map(|name| json!({"name": name}));
        let source = json!({
            "git": {"url": self.url, "ref": self.branch.as_ref().map(|branch| json!({"branch": branch}))},
            "secretRef": reference(&self.secret),
            "decryption": reference(&self.decryption_secret).map(|secret| json!({"secretRef": secret})),
            "insecure": self.insecure.then_some(true),
        });
        // The repository may have these two objects as well. Taking them out of it again must not end the root.
        let metadata = json!({"annotations": {annotation::PRUNE: "disabled"}});
        put(&kube, &ResourceType::of::<Source>(), &name, json!({"metadata": metadata, "spec": source}))
            .await?;
        ensure_hub_cluster(&kube).await?;
        let component = json!({
            "name": "fleet",
            "stages": [{"sourceRef": {"name": self.name}, "kustomize": {"path": self.path, "keepNamespaces": true}}],
            "targetNamespace": args.namespace,
            // The objects have statuses of their own. Waiting for those would let one cluster that is away stop all
            // changes to the fleet's definition.
            "wait": false,
            // What was applied by hand before it moved into git is pruned like the rest.
            "adoption": "Own",
        });
        let delivery = json!({
            "metadata": {"annotations": {annotation::RECONCILE_AT: request, annotation::PRUNE: "disabled"}},
            // Deleting the root must not delete all that the fleet runs.
            "spec": {"clusterSelectors": selectors, "deletionPolicy": "Orphan", "components": [component]},
        });
        put(&kube, &deliveries, &name, delivery).await?;

        let check = async |root: StoredObject| {
            let Some(status) = root.status().filter(|status| status.last_handled_reconcile_at == request)
            else {
                return Ok(Err(UNREPORTED.into()));
            };
            match readiness(&status.conditions) {
                (Reason::Compliant, _) => Ok(Ok(())),
                (
                    Reason::FetchFailed | Reason::NotFound | Reason::RenderFailed | Reason::InvalidSpec,
                    message,
                ) => {
                    bail!("{message}{}", self.key_advice(&kube, &name).await)
                }
                (_, message) => Ok(Err(message.into())),
            }
        };
        until(&kube, (&deliveries, &name), None, self.timeout, check).await.with_context(|| {
            format!("the Source and the Delivery {} are made, and the hub keeps trying", self.name)
        })?;
        output::print(&format!("The hub follows {} in {}.\n", plain(&self.path), plain(&self.url)))
    }

    /// Names the public key with which the hub signs in over SSH, if it has one.
    async fn key_advice(&self, kube: &Kube, name: &Name) -> String {
        let source = kube.get(&ResourceType::of::<Source>(), name).await.ok().flatten();
        match source.and_then(|source| source.decode::<Source>().ok()?.status) {
            Some(status) if !status.public_key.is_empty() && status.artifact.is_none() => {
                format!("; the git server must know this deploy key: {}", status.public_key)
            }
            _ => String::new(),
        }
    }
}

/// Has the hub run an agent for its own API server, unless an agent has joined for that already.
async fn ensure_hub_cluster(kube: &Kube) -> anyhow::Result<()> {
    let clusters = ResourceType::of::<WorkloadCluster>();
    let query = Query { labels: format!("{}=true", label::HUB_CLUSTER), ..Query::all(clusters.clone()) };
    if let Some(cluster) = list_all(kube, &query).await.context("cannot list the clusters")?.first() {
        eprintln!("The hub's own cluster is {}.", cluster.name.name);
        return Ok(());
    }
    let cluster = json!({
        "apiVersion": clusters.api_version(), "kind": clusters.kind,
        "metadata": {"name": BUILT_IN_CLUSTER, "labels": {label::HUB_CLUSTER: "true"}}, "spec": {"builtIn": true},
    });
    kube.create(&clusters, "", &cluster)
        .await
        .with_context(|| format!("cannot create the cluster {BUILT_IN_CLUSTER}"))?;
    Ok(())
}

/// Creates an object, or merges `content` into it. So what a user has added since, such as a webhook, stays.
async fn put(kube: &Kube, resource: &ResourceType, name: &Name, mut content: Value) -> anyhow::Result<()> {
    let result = if kube.get(resource, name).await?.is_some() {
        kube.patch(resource, name, Patch::Merge(content)).await
    } else {
        content["apiVersion"] = resource.api_version().into();
        content["kind"] = json!(resource.kind);
        content["metadata"]["name"] = json!(name.name);
        kube.create(resource, &name.namespace, &content).await
    };
    result.map(drop).with_context(|| format!("cannot write the {} {}", resource.kind, name.name))
}
