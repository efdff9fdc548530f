//! Where one object goes, and why it does not go elsewhere. The answers come from the same queries as `spokesync explain`.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use spokesync_api::names::ClusterName;
use spokesync_hub_core::{
    model::OwnerId,
    view::{Cause, ClusterEntry, Explanation, OwnerEntry, State},
};
use spokesync_proto::{GroupKind, ObjectKey};
use spokesync_runtime::{Name, View, discovery::discover};

use super::{
    Gap, REFRESH_SECONDS,
    objects::{Pattern, find_sent, may_list_policies},
};
use crate::console::{
    access::Permission,
    census::Tally,
    refusal::Refusal,
    screens::{
        Screen,
        parts::{OwnerRef, Paged, Sample},
    },
    visit::Visit,
};

const MISSES: usize = 10;

/// Which owners send an object, to which clusters, and why not to a given one.
#[derive(Deserialize, JsonSchema)]
pub struct Why {
    /// The object's API group. It is absent for the core group.
    #[serde(default)]
    group: String,
    kind: String,
    #[serde(default)]
    namespace: String,
    name: String,
    /// The cluster on which it is expected.
    cluster: Option<String>,
    /// The page of the policies that do not select it.
    page: Option<usize>,
}

#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct WhyPage {
    object: String,
    /// Whether some owner sends it to `cluster`, or to any cluster if none is given.
    is_sent: bool,
    /// Whether the hub's API server has it. It is null if the user may not know.
    is_on_hub: Option<bool>,
    /// Why no policy can deliver it, if that is so.
    never_delivered: Option<&'static str>,
    senders: Vec<Sender>,
    /// The policies that do not select it.
    misses: Paged<Miss>,
    /// The Deliveries that may be meant to send it.
    gaps: Sample<Gap>,
}

#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
struct Sender {
    owner: OwnerRef,
    /// How the owner stands on the clusters that it sends the object to.
    clusters: Tally,
    /// Present if a cluster is given.
    on_cluster: Option<OnCluster>,
}

#[derive(Serialize, JsonSchema)]
struct Miss {
    owner: OwnerRef,
    /// For each of its clauses, the first test that the object fails.
    clauses: Vec<String>,
}

/// How an owner stands on one cluster.
#[derive(Serialize, JsonSchema)]
pub struct OnCluster {
    /// Null if it does not go there.
    state: Option<State>,
    cause: Option<Cause>,
    /// Why it does not go there.
    miss: Option<String>,
}

impl OnCluster {
    fn missing(miss: String) -> Self {
        Self { state: None, cause: None, miss: Some(miss) }
    }

    pub async fn of(visit: &Visit, owner: &OwnerEntry, cluster: &ClusterEntry) -> Result<Self, Refusal> {
        let (id, name) = (owner.id.clone(), cluster.name.clone());
        Ok(match (visit.ask(move |view| view.cluster_miss(&id, &name)).await?, cluster.cell(&owner.id)) {
            // The reason quotes the cluster's labels.
            (Some(_), _) if !visit.lists_clusters => Self::missing("it does not select this cluster".into()),
            (Some(miss), _) => Self::missing(miss),
            (None, Some(cell)) => {
                let own = visit.own_state(cluster).map(|(_, cause)| cause);
                Self { state: Some(cell.state), cause: cell.cause.as_deref().or(own).cloned(), miss: None }
            }
            (None, None) => Self { state: Some(State::Pending), cause: None, miss: None },
        })
    }
}

/// How policies treat the object. The outer `None` says that the user may not know, and the inner that it is not there.
async fn explain(visit: &Visit, key: &ObjectKey) -> Result<Option<Option<Explanation>>, Refusal> {
    if !may_list_policies(visit).await? {
        return Ok(None);
    }
    let kube = &visit.console.kube;
    let Some(served) = discover(kube).await?.of_kind(key.kind.group(), key.kind.kind()).cloned() else {
        return Ok(Some(None));
    };
    let name = Name::new(&key.namespace, &key.name);
    if !visit.may(&Permission::in_namespace("list", &served.resource, &name.namespace)).await? {
        return Ok(None);
    }
    let Some(object) = kube.get_as(&served.resource, &name, View::Full).await? else { return Ok(Some(None)) };
    visit.ask(move |view| Some(Some(view.explain(&served.resource, &object, None)))).await
}

impl Sender {
    async fn new(
        visit: &Visit,
        owner: &OwnerEntry,
        clusters: &[ClusterName],
        asked: Option<&ClusterEntry>,
    ) -> Result<Self, Refusal> {
        let mut on_cluster = None;
        if let Some(asked) = asked {
            let own = OnCluster::of(visit, owner, asked).await?;
            let lacks_it = own.miss.is_none() && !clusters.contains(&asked.name);
            let miss = || OnCluster::missing(format!("what it renders for {} lacks the object", asked.name));
            on_cluster = Some(if lacks_it && own.state == Some(State::Ready) { miss() } else { own });
        }
        let state = |name: &ClusterName| Some(visit.cluster(name.as_str()).ok()?.cell(&owner.id)?.state);
        Ok(Self {
            owner: OwnerRef::of(owner),
            clusters: clusters.iter().filter_map(state).collect(),
            on_cluster,
        })
    }
}

impl Screen for Why {
    const PATH: &str = "/why";
    const TEMPLATE: &str = "why.html";
    const SECTION: &str = "";
    const REFRESH_SECONDS: u32 = REFRESH_SECONDS;
    type Page = WhyPage;

    async fn load(self, visit: &Visit) -> Result<WhyPage, Refusal> {
        if [&self.namespace, &self.name]
            .iter()
            .any(|part| part.contains('/') || [".", ".."].contains(&part.as_str()))
        {
            return Err(Refusal::invalid("no object has such a namespace or name"));
        }
        let asked = self.cluster.as_deref().map(|name| visit.cluster(name)).transpose()?;
        let key = GroupKind::new(&self.group, &self.kind).object(&self.namespace, &self.name);
        let on_hub = explain(visit, &key).await?;
        let is_on_hub = on_hub.as_ref().map(Option::is_some);
        let Explanation { never_delivered, owners: policies, .. } = on_hub.flatten().unwrap_or_default();
        let found = find_sent(visit, &Pattern::Exact(key.clone())).await?;

        let mut sending: Vec<(&OwnerEntry, Vec<ClusterName>)> = Vec::new();
        let mut misses = Vec::new();
        for policy in policies {
            let Some(owner) = visit.find_owner(&OwnerId::Binding(policy.name.as_str().into())) else {
                continue;
            };
            if policy.treatment.is_some() {
                sending.push((owner, policy.clusters));
            } else {
                let clauses =
                    policy.clauses.into_iter().filter_map(|it| Some(format!("{}: {}", it.field, it.miss?)));
                misses.push(Miss { owner: OwnerRef::of(owner), clauses: clauses.collect() });
            }
        }
        sending.extend(found.sent.into_iter().map(|(owner, _, clusters)| (owner, clusters)));
        let reaches =
            |clusters: &[ClusterName]| asked.map_or(!clusters.is_empty(), |it| clusters.contains(&it.name));
        let is_sent = sending.iter().any(|(_, clusters)| reaches(clusters));
        let mut senders = Vec::new();
        for (owner, clusters) in sending {
            senders.push(Sender::new(visit, owner, &clusters, asked).await?);
        }
        Ok(WhyPage {
            object: key.to_string(),
            is_sent,
            is_on_hub,
            never_delivered,
            senders,
            misses: Paged::of(misses, self.page, MISSES),
            gaps: if is_sent { Sample::default() } else { found.gaps },
        })
    }
}
