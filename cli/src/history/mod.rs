//! The commands about an owner's revisions: `history`, `rollout undo` and `rollout approve`.

mod approve;
mod show;
mod undo;

use anyhow::Context;
use serde::Deserialize;
use spokesync_api::{History, Revision, RolloutStatus};
use spokesync_runtime::{Kube, KubeArgs};

pub use self::{approve::Approve, show::Show, undo::Undo};
use crate::{
    names::{Namespaces, Reference},
    owner::Owner,
    until::WithStatus,
};

/// A policy, a Delivery or an instance, with what its status says about its revisions.
pub struct Revised {
    pub kube: Kube,
    pub owner: Owner,
    pub status: RevisedStatus,
}

#[derive(Default, Deserialize)]
pub struct RevisedStatus {
    pub rollout: Option<RolloutStatus>,
    #[serde(flatten)]
    pub history: History,
}

impl Revised {
    pub async fn find(
        reference: &Reference,
        args: &KubeArgs,
        namespaces: &Namespaces,
    ) -> anyhow::Result<Self> {
        let kube = args.connect().await?;
        let (resource, object) = reference.find(&kube, namespaces).await?;
        let owner = Owner::recognize_revised(&kube, &resource, &object.name)
            .await?
            .context("only a BindingPolicy, a Delivery or a Facade's instance has revisions")?;
        let WithStatus { status } =
            object.decode().ok().context("its status has no history that can be read")?;
        Ok(Self { kube, owner, status: status.unwrap_or_default() })
    }

    pub fn title(&self) -> String {
        format!("{} {}", self.owner.resource.kind, self.owner.name.name)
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
