//! Explains a policy, a hand-made Binding, a Delivery or an instance of a Facade.

use std::{collections::BTreeMap, fmt};

use serde::Serialize;
use spokesync_api::names::ClusterName;
use spokesync_hub::preview::{NO_POLICY, Preview};
use spokesync_hub_core::model::OwnerId;
use spokesync_runtime::RawObject;

use super::{Inquiry, Rows, content::Content, destination, write_states};
use crate::{
    output::{BAD, HEADING, plain},
    owner::{Owner, OwnerStatus, is_forbidden},
};

/// How many problems are shown without `-o`.
const SHOWN_PROBLEMS: usize = 10;

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Answer {
    kind: String,
    name: String,
    /// The one cluster that was asked about.
    cluster: Option<ClusterName>,
    /// Why the owner does not select that cluster.
    cluster_miss: Option<String>,
    /// The owner's state on each cluster that it selects.
    states: BTreeMap<ClusterName, String>,
    /// The problems that affect all of the owner's clusters.
    problems: Vec<String>,
    #[serde(flatten)]
    content: Option<Content>,
}

impl Answer {
    pub(super) async fn new(
        inquiry: &Inquiry<'_>,
        owner: &Owner,
        object: &RawObject,
    ) -> anyhow::Result<Self> {
        let mut status = owner.status(inquiry.kube, object.decode()?).await?;
        let mut answer = Self {
            kind: owner.resource.kind.clone(),
            name: owner.name.name.clone(),
            cluster: inquiry.cluster.clone(),
            cluster_miss: None,
            states: BTreeMap::new(),
            problems: Vec::new(),
            content: None,
        };
        let (preview, rows) = match read_hub(inquiry, owner).await {
            Ok(read) => read,
            // A tenant may read its own objects, and nothing else.
            Err(error) if is_forbidden(&error) && owner.id.as_delivery().is_some() => {
                eprintln!("You may not read the whole hub, so this is only what its own status says.");
                let listed = status.listed_clusters().into_iter().filter_map(|name| name.parse().ok());
                answer.add_status(inquiry, status.as_ref(), listed, &Rows::new());
                return Ok(answer);
            }
            Err(error) => return Err(error),
        };

        let view = preview.view();
        status.compare_with(view);
        answer.content = Some(Content::new(view, &owner.id, inquiry.cluster.as_ref(), &rows));
        match &owner.id {
            OwnerId::Binding(name) => {
                answer.kind = view.owner_kind(name).into();
                answer.problems = view.errors(&owner.id);
            }
            OwnerId::Delivery(id) => {
                if let Some(cause) = view.why_unserved(id.namespace()) {
                    answer.problems.push(cause);
                    return Ok(answer);
                }
            }
        }
        answer.cluster_miss =
            inquiry.cluster.as_ref().and_then(|cluster| view.cluster_miss(&owner.id, cluster));
        // A Delivery whose spec is invalid has no destinations, and yet its clusters keep what they have.
        let clusters = view.cluster_names().filter(|cluster| view.cluster_miss(&owner.id, cluster).is_none());
        answer.add_status(inquiry, status.as_ref(), clusters.cloned(), &rows);
        Ok(answer)
    }

    fn add_status(
        &mut self,
        inquiry: &Inquiry<'_>,
        status: &dyn OwnerStatus,
        clusters: impl Iterator<Item = ClusterName>,
        rows: &Rows,
    ) {
        for cluster in clusters.filter(|cluster| inquiry.is_about(cluster)) {
            let is_connected = rows.get(cluster.as_str()).is_some_and(|row| row.connected);
            let state = status.state_on(&cluster, is_connected);
            self.states.insert(cluster, state);
        }
        for problem in status.setback().into_iter().chain(status.remarks()) {
            if !self.problems.contains(&problem) {
                self.problems.push(problem);
            }
        }
    }
}

/// Reads only as much of the hub as is needed to explain this owner.
async fn read_hub(inquiry: &Inquiry<'_>, owner: &Owner) -> anyhow::Result<(Preview, Rows)> {
    let policy = owner.id.as_binding().map_or(NO_POLICY, |name| name);
    let mut preview = inquiry.preview(Some(policy)).await?;
    if owner.id.as_delivery().is_some() {
        preview.read_deliveries(Some(&owner.name)).await?;
    }
    Ok((preview, inquiry.rows().await?))
}

impl fmt::Display for Answer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { kind, name, cluster, cluster_miss, states, problems, content } = self;
        writeln!(f, "{HEADING}{kind} {name} {}.{HEADING:#}", destination(cluster.as_ref(), states.len()))?;
        if let Some(miss) = cluster_miss {
            writeln!(f, "  {}", plain(miss))?;
        }
        write_states(f, states)?;
        for problem in problems.iter().take(SHOWN_PROBLEMS) {
            writeln!(f, "  {BAD}problem:{BAD:#} {}", plain(problem))?;
        }
        if problems.len() > SHOWN_PROBLEMS {
            writeln!(f, "  and {} more; -o yaml has all", problems.len() - SHOWN_PROBLEMS)?;
        }
        if let Some(content) = content {
            content.fmt(f)?;
        }
        Ok(())
    }
}
