//! For a policy, or a hand-made Binding.

use std::{collections::BTreeMap, fmt};

use anyhow::Context;
use serde::Serialize;
use spokesync_api::{Binding, BindingPolicy, BindingStatus, Condition, names::ClusterName};
use spokesync_hub_core::{model::OwnerId, view::View};
use spokesync_runtime::{Kube, Name, ResourceType};

use super::{Inquiry, Rows, destination, state::State, write_states};
use crate::{
    output::{BAD, HEADING, count, plain, some_of},
    rollout::setback,
};

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Answer {
    kind: &'static str,
    name: String,
    cluster: Option<ClusterName>,
    /// Why it does not select that one.
    cluster_miss: Option<String>,
    states: BTreeMap<ClusterName, String>,
    objects: Vec<String>,
    problems: Vec<String>,
}

/// What the hub has stored about one policy or Binding.
pub struct Record {
    /// `None` unless it is about the present content.
    pub status: Option<BindingStatus>,
    pub setback: Option<String>,
}

impl Record {
    pub async fn read(kube: &Kube, view: View<'_>, name: &str) -> anyhow::Result<Self> {
        let status_of = async |resource: ResourceType| {
            let found = kube.get(&resource, &Name::global(name)).await;
            let found = found.with_context(|| format!("cannot read {} {name}", resource.kind))?;
            let status = found.and_then(|found| {
                found.decode::<serde_json::Value>().ok()?.get_mut("status").map(|own| own.take())
            });
            anyhow::Ok(status.and_then(|status| serde_json::from_value::<BindingStatus>(status).ok()))
        };
        let is_current =
            |status: &BindingStatus| Some(&status.content_digest) == view.content_digest(name).as_ref();
        Ok(Self {
            status: status_of(ResourceType::of::<Binding>()).await?.filter(is_current),
            setback: status_of(ResourceType::of::<BindingPolicy>())
                .await?
                .and_then(|status| setback(&status.rollout)),
        })
    }

    /// The state of `object`. Without one, it is that of the first object that fails.
    pub fn state(&self, object: Option<&str>, cluster: &ClusterName, rows: &Rows) -> State {
        let is_connected = rows.get(cluster.as_str()).is_some_and(|row| row.connected);
        match (State::of(object, cluster, is_connected, self.status.as_ref()), &self.setback) {
            (State::Applied, _) => State::Applied,
            (_, Some(setback)) => State::Failed(setback.clone()),
            (state, None) => state,
        }
    }
}

impl Answer {
    pub(super) async fn new(inquiry: &Inquiry<'_>, name: &str) -> anyhow::Result<Self> {
        let preview = inquiry.preview(Some(name)).await?;
        let rows = inquiry.rows().await?;
        let view = preview.view();
        let owner = OwnerId::Binding(name.into());
        let record = Record::read(inquiry.kube, view, name).await?;
        let clusters = view.destinations(&owner).filter(|cluster| inquiry.is_about(cluster)).cloned();
        let mut problems = view.errors(&owner);
        for status in record.status.iter() {
            problems
                .extend(Vec::from_iter(status.errors.iter().filter(|own| !problems.contains(own)).cloned()));
            let health =
                Condition::find(&status.conditions, "Healthy").filter(|health| health.status == "False");
            problems.extend(
                health
                    .filter(|_| Condition::holds(&status.conditions, "Ready"))
                    .map(|own| own.message.clone()),
            );
        }
        let state = |cluster: ClusterName| (cluster.clone(), record.state(None, &cluster, &rows).to_string());
        Ok(Self {
            kind: view.owner_kind(name),
            name: name.into(),
            cluster_miss: inquiry.cluster.as_ref().and_then(|cluster| view.cluster_miss(&owner, cluster)),
            cluster: inquiry.cluster.clone(),
            states: clusters.map(state).collect(),
            objects: view.selected_by(name).map(|(_, key)| key.to_string()).collect(),
            problems,
        })
    }
}

impl fmt::Display for Answer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { kind, name, cluster, cluster_miss, states, objects, problems } = self;
        writeln!(f, "{HEADING}{kind} {name} {}.{HEADING:#}", destination(cluster.as_ref(), states.len()))?;
        cluster_miss.iter().try_for_each(|miss| writeln!(f, "  {}", plain(miss)))?;
        write_states(f, states)?;
        if objects.is_empty() {
            writeln!(f, "\nIt selects no object. Explain an object to see which test it fails.")?;
        } else {
            writeln!(f, "\nIt selects {}: {}", count(objects.len(), "object"), plain(&some_of(objects)))?;
        }
        problems
            .iter()
            .take(5)
            .try_for_each(|problem| writeln!(f, "  {BAD}problem:{BAD:#} {}", plain(problem)))
    }
}
