use std::{collections::BTreeMap, fmt};

use anyhow::{Context, bail};
use serde::Serialize;
use spokesync_api::{ClusterReport, Compliance, Condition, Reason, WorkloadCluster, names::label};
use spokesync_runtime::{
    Kube, KubeArgs, Labels, ResourceType,
    watch::{Query, list_all},
};

use crate::{
    lease::warn_without_hub,
    names::{NO_HUB, Namespaces},
    output::{self, Output},
};

#[derive(clap::Args)]
#[command(after_help = "Example:\n  spokesync clusters -l env=prod")]
pub struct Clusters {
    /// List only the clusters whose labels match, as in env=prod,region!=eu
    #[arg(long, short = 'l', env = "SPOKESYNC_SELECTOR", default_value = "", hide_default_value = true)]
    selector: String,
    #[command(flatten)]
    output: Output,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Row {
    pub name: String,
    pub connected: bool,
    /// `Ready`, or one word for why the cluster is not ready.
    pub state: String,
    pub message: String,
    pub held_deletions: i64,
    compliance: Compliance,
    kubernetes: Option<String>,
    agent: Option<String>,
    pub labels: Labels,
    #[serde(skip)]
    pub report: ClusterReport,
    /// Why the cluster's removals wait, if they are waiting for the hub to catch up.
    #[serde(skip)]
    pub lag: Option<String>,
}

impl Row {
    pub fn new(cluster: WorkloadCluster) -> Self {
        let status = cluster.status.unwrap_or_default();
        let [link, ready] = ["Connected", "Ready"].map(|name| Condition::find(&status.conditions, name));
        let is_enrolled =
            cluster.metadata.labels.iter().any(|labels| labels.contains_key(label::OWNER_NAMESPACE));
        let (state, message) = match (link, ready) {
            (_, Some(ready)) if ready.status == "True" => ("Ready", ""),
            (Some(link), _) if link.reason == Reason::NotJoined && is_enrolled => {
                ("NotJoined", "no agent has joined; see the Events of its Cluster")
            }
            (Some(link), _) if link.reason == Reason::NotJoined => {
                ("NotJoined", "no agent has joined; see `spokesync token create --cluster`")
            }
            (_, Some(ready)) if ready.reason == Reason::ReconcilePaused => ("Suspended", &*ready.message),
            (_, Some(ready)) => (ready.reason.as_str(), &*ready.message),
            (_, None) => ("Unknown", "no hub has looked at it yet"),
        };
        Self {
            name: cluster.metadata.name.unwrap_or_default(),
            connected: Condition::holds(&status.conditions, "Connected"),
            state: state.into(),
            message: message.into(),
            held_deletions: status.held_deletions.map_or(0, |held| held.count),
            compliance: status.report.compliance_state.unwrap_or(Compliance::Unknown),
            kubernetes: status.report.cluster.as_ref().map(|cluster| cluster.server_version.clone()),
            agent: status.report.agent.as_ref().map(|agent| agent.version.clone()),
            labels: cluster.metadata.labels.unwrap_or_default(),
            lag: Condition::find(&status.conditions, "DeletionsHeld")
                .filter(|held| held.reason == Reason::CatchingUp)
                .map(|held| held.message.clone()),
            report: status.report,
        }
    }
}

#[derive(Serialize)]
struct Listing(Vec<Row>);

impl fmt::Display for Listing {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let cells = |row: &Row| {
            let labels = output::labels(row.labels.iter().filter(|(key, _)| *key != label::CLUSTER_NAME));
            let [kubernetes, agent] =
                [&row.kubernetes, &row.agent].map(|version| version.clone().unwrap_or("-".into()));
            let compliance = format!("{:?}", row.compliance);
            let held = row.held_deletions.to_string();
            [row.name.clone(), row.state.clone(), compliance, held, kubernetes, agent, labels]
        };
        let header = ["NAME", "STATE", "COMPLIANCE", "HELD", "KUBERNETES", "AGENT", "LABELS"];
        f.write_str(&output::table(header, self.0.iter().map(cells)))
    }
}

impl Clusters {
    pub async fn run(self, args: &KubeArgs, namespaces: &Namespaces) -> anyhow::Result<()> {
        let kube = args.connect().await?;
        let clusters = list(&kube, &self.selector).await?;
        warn_without_hub(&kube, &namespaces.hub).await;
        self.output.print(&Listing(clusters.into_values().map(Row::new).collect()))
    }
}

/// Lists the WorkloadClusters that match a label selector, by name. An empty selector matches all.
pub async fn list(kube: &Kube, selector: &str) -> anyhow::Result<BTreeMap<String, WorkloadCluster>> {
    let query = Query { labels: selector.into(), ..Query::all(ResourceType::of::<WorkloadCluster>()) };
    let objects = match list_all(kube, &query).await {
        Err(error) if error.is_not_found() => bail!(NO_HUB),
        listed => listed.context("cannot list the WorkloadClusters")?,
    };
    let decode = |object: spokesync_runtime::RawObject| {
        let cluster =
            object.decode().with_context(|| format!("cannot read WorkloadCluster {}", object.name))?;
        Ok((object.name.name, cluster))
    };
    objects.into_iter().map(decode).collect()
}
