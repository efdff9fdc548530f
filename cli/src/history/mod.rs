//! The commands about an owner's revisions: `history`, `rollout undo` and `rollout approve`.

mod approve;
mod show;
mod undo;

use std::time::Duration;

use anyhow::Context;
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::json;
use spokesync_api::{Binding, History, OwnerName, Revision, RolloutStatus};
use spokesync_runtime::{Kube, KubeArgs, ResourceType};

pub use self::{approve::Approve, show::Show, undo::Undo};
use crate::{
    names::{Namespaces, Reference},
    owner::Owner,
    until::until,
};

/// How long the hub may take to answer an Approval or an Inspection.
const PATIENCE: Duration = Duration::from_secs(45);

/// A policy, a Delivery or an instance, with what its status says about its revisions.
pub struct Revised {
    pub kube: Kube,
    pub owner: Owner,
    pub status: RevisedStatus,
    /// The namespace in which requests about the owner are made.
    home: String,
}

#[derive(Default, Deserialize)]
pub struct RevisedStatus {
    pub rollout: Option<RolloutStatus>,
    #[serde(flatten)]
    pub history: History,
}

#[derive(Deserialize)]
struct WithStatus<S> {
    status: Option<S>,
}

impl Revised {
    pub async fn find(
        reference: &Reference,
        args: &KubeArgs,
        namespaces: &Namespaces,
    ) -> anyhow::Result<Self> {
        let kube = args.connect().await?;
        let (resource, object) = reference.find(&kube, namespaces).await?;
        let owner = Owner::recognize(&kube, &resource, &object.name).await?;
        let owner = owner
            .filter(|owner| owner.resource != ResourceType::of::<Binding>())
            .context("only a BindingPolicy, a Delivery or a Facade's instance has revisions")?;
        let WithStatus { status } =
            object.decode().ok().context("its status has no history that can be read")?;
        let home = if object.name.namespace.is_empty() { &namespaces.hub } else { &object.name.namespace };
        Ok(Self { kube, owner, status: status.unwrap_or_default(), home: home.clone() })
    }

    pub fn title(&self) -> String {
        format!("{} {}", self.owner.resource.kind, self.owner.name.name)
    }

    fn owner_name(&self) -> OwnerName {
        let Owner { resource, name, .. } = &self.owner;
        OwnerName {
            group: resource.group.clone(),
            resource: resource.plural.clone(),
            name: name.name.clone(),
        }
    }

    /// Creates a request of the kind `K` about the owner, and returns the hub's answer.
    async fn ask<K: kube::Resource<DynamicType = ()>, Answer: DeserializeOwned>(
        &self,
        spec: impl Serialize,
    ) -> anyhow::Result<Answer> {
        let resource = ResourceType::of::<K>();
        let prefix = format!("{:.40}", self.owner.name.name).trim_end_matches(['.', '-']).to_owned() + "-";
        let request = json!({
            "apiVersion": resource.api_version(), "kind": resource.kind, "metadata": {"generateName": prefix}, "spec": spec,
        });
        let created = self.kube.create(&resource, &self.home, &request).await;
        let created = created.with_context(|| format!("cannot create the {}", resource.kind))?;
        let answer = async |request: WithStatus<Answer>| {
            Ok(request
                .status
                .ok_or("the hub has not answered; see whether it runs, with `spokesync status`".into()))
        };
        until(&self.kube, (&resource, &created.name), None, PATIENCE, answer).await
    }
}

/// What a revision was made from, in one line.
fn describe(revision: &Revision) -> String {
    let sources = revision.sources.iter().map(|source| {
        let short = match source.revision.rsplit_once(':') {
            Some((label, hash)) => format!("{label}:{hash:.8}"),
            None => source.revision.clone(),
        };
        if source.subject.is_empty() {
            format!("{} {short}", source.name)
        } else {
            format!("{} {short} \"{}\" by {}", source.name, source.subject, source.author)
        }
    });
    let charts = revision.charts.iter().map(|chart| format!("chart {chart}"));
    let packages = revision.packages.iter().map(|package| format!("Package {package}"));
    Vec::from_iter(sources.chain(charts).chain(packages)).join("; ")
}
