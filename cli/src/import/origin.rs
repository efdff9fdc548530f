//! Where another tool's objects are read from: files, or the clusters that it runs on.

use std::path::PathBuf;

use anyhow::Context;
use serde_json::{Value, json};
use spokesync_runtime::{
    Kube, KubeArgs,
    discovery::discover,
    watch::{Query, list_all},
};

#[derive(clap::Args)]
pub struct Origin {
    /// A checkout of the repository, a folder in it, or a file
    #[arg(long = "filename", short = 'f', value_name = "FOLDER", required_unless_present = "contexts")]
    pub path: Option<PathBuf>,
    /// A context of the kubeconfig to read from, as CONTEXT or as CLUSTER=CONTEXT. May be repeated
    #[arg(long = "from-context", value_name = "CONTEXT", conflicts_with = "path")]
    contexts: Vec<String>,
    /// The URL of the repository that -f is in [default: that of git's remote origin]
    #[arg(long, requires = "path")]
    pub url: Option<String>,
    /// The name of the cluster that the tool itself runs on, where the files do not say
    #[arg(long, value_name = "NAME", requires = "path")]
    pub cluster: Option<String>,
    /// Take the clusters' names for the values of this label, as when a folder stands for an environment
    #[arg(long, value_name = "KEY")]
    pub cluster_label: Option<String>,
}

/// A cluster that the other tool runs on.
pub struct LiveCluster {
    pub name: String,
    pub kube: Kube,
}

impl Origin {
    pub async fn connect(&self, args: &KubeArgs) -> anyhow::Result<Vec<LiveCluster>> {
        let mut clusters = Vec::new();
        for given in &self.contexts {
            let (name, context) = given.split_once('=').unwrap_or((given, given));
            let args = KubeArgs { context: Some(context.into()), ..args.clone() };
            let kube = args.connect_advising("check --from-context").await?;
            clusters.push(LiveCluster { name: name.into(), kube });
        }
        Ok(clusters)
    }
}

impl LiveCluster {
    /// All objects of the kinds that `is_wanted` accepts, given their group and name.
    pub async fn objects(&self, is_wanted: impl Fn(&str, &str) -> bool) -> anyhow::Result<Vec<Value>> {
        let discovery = discover(&self.kube).await.with_context(|| format!("cannot reach {}", self.name))?;
        let mut objects = Vec::new();
        for served in discovery.resources {
            if is_wanted(&served.resource.group, &served.resource.kind) {
                objects.extend(self.list(Query::all(served.resource)).await?);
            }
        }
        Ok(objects)
    }

    pub async fn list(&self, query: Query) -> anyhow::Result<Vec<Value>> {
        let resource = &query.resource;
        let listed = list_all(&self.kube, &query)
            .await
            .with_context(|| format!("cannot list {resource} on {}", self.name))?;
        let mut objects = Vec::new();
        for object in listed {
            let mut object: Value = object.decode()?;
            object["apiVersion"] = resource.api_version().into();
            object["kind"] = json!(resource.kind);
            objects.push(object);
        }
        Ok(objects)
    }
}
