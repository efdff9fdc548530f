//! One request of a known user. Screens reach the census and the clusters only through this, which leaves out all that
//! the user may not see.

use std::{
    collections::{BTreeSet, HashSet},
    sync::Arc,
    time::Duration,
};

use prost::Message;
use spokesync_api::{Inspection, InspectionTerms, Right, UserInfo, WorkloadCluster, names::ClusterName};
use spokesync_hub_core::{
    model::{ControlKind, OwnerId},
    requests::Reach,
    view::{Cause, Cell, ClusterEntry, HeldOn, OwnerDetail, OwnerEntry, State, SupplierEntry, View},
};
use spokesync_proto::{
    Digest,
    wire::{Question, item::Item, question::Subject},
};
use spokesync_runtime::{Labels, Name, ResourceType, abbreviate};
use tokio::time::timeout;

use super::{
    Console,
    access::Permission,
    census::{Census, Fleet, Grouping},
    refusal::Refusal,
};

/// How long a cluster may take to answer. It is less than a page waits for the hub.
const LOOK_DEADLINE: Duration = Duration::from_secs(20);
/// The same look of the same user is logged once in this time.
const LOGGED_FOR: Duration = Duration::from_mins(1);
const CLUSTERS_AT_A_TIME: usize = 200;

static NO_LABELS: Labels = Labels::new();

pub struct Visit {
    pub console: Arc<Console>,
    pub user: Arc<UserInfo>,
    census: Arc<Census>,
    /// Whether the user may list WorkloadClusters. Otherwise they see only the names of their owners' clusters.
    pub lists_clusters: bool,
    hidden_owners: HashSet<OwnerId>,
    /// The kinds of supplier that the user may not list, each with the namespace.
    hidden_suppliers: BTreeSet<(ControlKind, String)>,
    /// The slots of the clusters that the user sees, if those are not all.
    own_clusters: Option<BTreeSet<usize>>,
}

impl Visit {
    pub async fn new(console: Arc<Console>, user: Arc<UserInfo>) -> Result<Self, Refusal> {
        let census = console.census.get().await?;
        let list =
            |resource: &ResourceType, namespace: &str| Permission::in_namespace("list", resource, namespace);
        let of_clusters = list(&ResourceType::of::<WorkloadCluster>(), "");
        let owners =
            BTreeSet::from_iter(census.owners.values().map(|it| (&it.resource, it.name.namespace.as_str())));
        let suppliers =
            BTreeSet::from_iter(census.suppliers.iter().map(|it| (it.kind, it.name.namespace.as_str())));
        let mut wanted = vec![of_clusters.clone()];
        wanted.extend(owners.iter().map(|(resource, namespace)| list(resource, namespace)));
        wanted.extend(suppliers.iter().map(|(kind, namespace)| list(&kind.resource(), namespace)));
        let lacking = BTreeSet::from_iter(console.rights.lacking(&user, wanted).await?);

        let is_hidden = |it: &&OwnerEntry| {
            !lacking.is_empty() && lacking.contains(&list(&it.resource, &it.name.namespace))
        };
        let hidden_owners =
            HashSet::from_iter(census.owners.values().filter(is_hidden).map(|it| it.id.clone()));
        let hidden_suppliers = suppliers
            .into_iter()
            .filter(|(kind, namespace)| lacking.contains(&list(&kind.resource(), namespace)));
        let hidden_suppliers = hidden_suppliers.map(|(kind, namespace)| (kind, namespace.into())).collect();
        let lists_clusters = !lacking.contains(&of_clusters);
        let own_clusters = (!lists_clusters).then(|| {
            let own = census.owners.keys().filter(|id| !hidden_owners.contains(id));
            let placements = own.filter_map(|id| census.fleet.placement(id));
            placements.flat_map(|placement| &placement.cells).map(|(slot, _)| *slot).collect()
        });
        Ok(Self { console, user, census, lists_clusters, hidden_owners, hidden_suppliers, own_clusters })
    }

    /// How old the census is.
    pub fn age(&self) -> Duration {
        self.census.taken_at.elapsed()
    }

    /// The whole fleet. It is for looking up what belongs to an owner that the user sees.
    pub fn fleet(&self) -> &Fleet {
        &self.census.fleet
    }

    pub fn owners(&self) -> impl Iterator<Item = &OwnerEntry> {
        self.census.owners.values().filter(|owner| !self.hidden_owners.contains(&owner.id))
    }

    pub fn find_owner(&self, id: &OwnerId) -> Option<&OwnerEntry> {
        self.census.owners.get(id).filter(|_| !self.hidden_owners.contains(id))
    }

    /// The owner with this ID, as `OwnerId` writes it.
    pub fn owner(&self, id: &str) -> Result<&OwnerEntry, Refusal> {
        OwnerId::parse(id)
            .and_then(|id| self.find_owner(&id))
            .ok_or_else(|| Refusal::not_found(format!("owner {id}")))
    }

    pub async fn owner_detail(&self, owner: &OwnerEntry) -> Result<OwnerDetail, Refusal> {
        let id = owner.id.clone();
        let detail = self.ask(move |view| view.owner_detail(&id)).await?;
        detail.ok_or_else(|| Refusal::not_found(format!("owner {}", owner.id)))
    }

    pub fn suppliers(&self) -> impl Iterator<Item = &SupplierEntry> {
        let hidden = &self.hidden_suppliers;
        let all = self.census.suppliers.iter();
        all.filter(|it| hidden.is_empty() || !hidden.contains(&(it.kind, it.name.namespace.clone())))
    }

    pub fn sees_supplier(&self, kind: ControlKind, name: &Name) -> bool {
        self.suppliers().any(|supplier| supplier.kind == kind && supplier.name == *name)
    }

    /// Whether the user may read the spec by which the owner delivers. That of an instance is in its Facade.
    pub fn sees_spec_of(&self, owner: &OwnerEntry) -> bool {
        owner.id.as_delivery().is_none_or(|id| id.instance_kind().is_none())
            || self.sees_supplier(ControlKind::Facades, &Name::global(&owner.resource.to_string()))
    }

    /// Each cluster, with its slot.
    pub fn clusters(&self) -> impl Iterator<Item = (usize, &ClusterEntry)> {
        let all = self.fleet().clusters.iter().map(Arc::as_ref).enumerate();
        all.filter(|(slot, _)| self.sees_slot(slot))
    }

    /// Those of the clusters that may have a problem or held deletions. They are usually few.
    pub fn unready_clusters(&self) -> impl Iterator<Item = &ClusterEntry> {
        let slots = self.fleet().unready.iter().filter(|slot| self.sees_slot(slot));
        slots.map(|slot| &*self.fleet().clusters[*slot])
    }

    fn sees_slot(&self, slot: &usize) -> bool {
        self.own_clusters.as_ref().is_none_or(|own| own.contains(slot))
    }

    /// The clusters by a label, or in one group if the user sees no labels.
    pub fn grouping(&self, key: &str) -> Arc<Grouping> {
        if self.lists_clusters {
            return self.fleet().grouping(key);
        }
        Grouping::new(self.fleet(), "", self.clusters().map(|(slot, it)| (slot, self.state_of(it)))).into()
    }

    pub fn cluster(&self, name: &str) -> Result<&ClusterEntry, Refusal> {
        let slot = self.fleet().slot_of(name);
        let slot = slot.filter(|slot| self.sees_slot(slot));
        slot.map(|slot| &*self.fleet().clusters[slot])
            .ok_or_else(|| Refusal::not_found(format!("cluster {name}")))
    }

    /// The clusters of an owner, each with how the owner stands there.
    pub fn cells_of<'a>(
        &'a self,
        owner: &'a OwnerEntry,
    ) -> impl Iterator<Item = (&'a ClusterEntry, &'a Cell)> {
        let slots = self.fleet().placement(&owner.id).into_iter().flat_map(|placement| &placement.cells);
        let clusters = slots.map(|(slot, _)| &*self.fleet().clusters[*slot]);
        clusters.filter_map(|cluster| Some((cluster, cluster.cell(&owner.id)?)))
    }

    /// How each owner stands on the cluster. What an owner that has gone has left behind belongs to the cluster.
    pub fn cells_on<'a>(&'a self, cluster: &'a ClusterEntry) -> impl Iterator<Item = &'a Cell> {
        let is_seen = |owner| {
            !self.hidden_owners.contains(owner)
                && (self.lists_clusters || self.census.owners.contains_key(owner))
        };
        cluster.cells.iter().filter(move |cell| is_seen(&cell.owner))
    }

    /// The deletions that are held now on those of the clusters that had some in the census, which can be a few seconds
    /// old. Only a user who may list WorkloadClusters sees any.
    pub async fn held_deletions(&self, clusters: Vec<&ClusterEntry>) -> Result<Vec<HeldOn>, Refusal> {
        let held = clusters.iter().filter(|cluster| self.lists_clusters && cluster.held.is_some());
        let names = Vec::from_iter(held.map(|cluster| cluster.name.clone()));
        let hidden = Arc::new(self.hidden_owners.clone());
        let mut all = Vec::new();
        for names in names.chunks(CLUSTERS_AT_A_TIME) {
            let (names, hidden) = (names.to_vec(), hidden.clone());
            let read = move |view: View<'_>| {
                Vec::from_iter(
                    names.iter().filter_map(|name| view.held_deletions(name, |id| !hidden.contains(id))),
                )
            };
            all.extend(self.ask(read).await?);
        }
        Ok(all)
    }

    pub fn labels<'a>(&self, cluster: &'a ClusterEntry) -> &'a Labels {
        if self.lists_clusters { &cluster.labels } else { &NO_LABELS }
    }

    /// What is the matter with the cluster itself. An owner's status says only whether it is away or suspended.
    pub fn own_state<'a>(&self, cluster: &'a ClusterEntry) -> Option<&'a (State, Cause)> {
        cluster
            .own
            .as_ref()
            .filter(|(state, _)| self.lists_clusters || matches!(state, State::Away | State::Suspended))
    }

    pub fn state_of(&self, cluster: &ClusterEntry) -> State {
        if self.lists_clusters {
            return cluster.state();
        }
        let worst = self.cells_on(cluster).map(|cell| cell.state).min().unwrap_or(State::Ready);
        self.own_state(cluster).map_or(worst, |(own, _)| worst.min(*own))
    }

    /// Asks the core. The caller must leave out of the answer what the user may not see.
    pub async fn ask<T: Send + 'static>(
        &self,
        question: impl FnOnce(View<'_>) -> T + Send + 'static,
    ) -> Result<T, Refusal> {
        self.console
            .relay
            .engine()
            .ask(question)
            .await
            .ok_or_else(|| Refusal::unavailable("the hub is shutting down"))
    }

    pub async fn may(&self, permission: &Permission) -> Result<bool, Refusal> {
        Ok(self.console.rights.allows(&self.user, permission).await?)
    }

    pub async fn require(&self, permission: &Permission) -> Result<(), Refusal> {
        if self.may(permission).await? { Ok(()) } else { Err(self.lacks(permission)) }
    }

    pub fn lacks(&self, permission: &Permission) -> Refusal {
        Refusal::forbidden(format!(
            "this needs the right to {permission}, which {} lacks",
            self.user.username
        ))
    }

    /// The namespace whose reach the user has when looking at an owner: the hub's, or else the owner's.
    pub async fn home(&self, right: Right, owner: Option<&OwnerEntry>) -> Result<String, Refusal> {
        let resource = ResourceType { plural: right.plural(), ..ResourceType::of::<Inspection>() };
        let create = |namespace: &str| Permission::in_namespace("create", &resource, namespace);
        let hub = self.console.namespace.as_str();
        if self.may(&create(hub)).await? {
            return Ok(hub.into());
        }
        let own = owner.map(|owner| owner.name.namespace.as_str()).filter(|it| !it.is_empty()).unwrap_or(hub);
        self.require(&create(own)).await.map(|()| own.into())
    }

    /// Whether the user may see the owner's objects on clusters, and its diffs.
    pub async fn may_look_at(&self, owner: &OwnerEntry) -> bool {
        self.home(Right::Objects, Some(owner)).await.is_ok()
    }

    /// What that namespace reaches: one cluster, or all.
    pub async fn reach(&self, home: String, cluster: Option<&ClusterName>) -> Result<Reach, Refusal> {
        let cluster = cluster.map(ClusterName::to_string).unwrap_or_default();
        let terms = InspectionTerms { cluster, ..InspectionTerms::default() };
        self.ask(move |view| view.reach_from(&home, &terms)).await?.map_err(Refusal::forbidden)
    }

    /// Puts a question to a cluster's agent, with the reach of the namespace `home`. The agent masks secret values. The
    /// inner error says why the cluster has not answered.
    pub async fn look(
        &self,
        home: String,
        cluster: &ClusterName,
        subject: Subject,
    ) -> Result<Result<Vec<Item>, String>, Refusal> {
        let reach = self.reach(home, Some(cluster)).await?;
        let target =
            reach.targets.get(cluster).ok_or_else(|| Refusal::not_found(format!("cluster {cluster}")))?;
        let question = Question { subject: Some(subject), ..Question::default() };
        let user = self.user.username.as_str();
        let key = Digest::of_parts([user.as_bytes(), cluster.as_str().as_bytes(), &question.encode_to_vec()]);
        if self.console.logged_looks.get(key).is_none() {
            self.console.logged_looks.put(key, (), LOGGED_FOR);
            let question = abbreviate(&question.summary(), 300);
            tracing::info!(user, %cluster, question, "looking into a cluster from the console");
        }
        let answer = async {
            self.console.relay.ask(reach.tenant(), (cluster, target), question).await?.whole().await
        };
        let answer = timeout(LOOK_DEADLINE, answer).await.unwrap_or(Err("its agent takes too long".into()));
        Ok(answer.map(|(items, _)| items))
    }
}
