//! Finds objects on the hub, where policies select them, and in what Deliveries render.

use std::collections::BTreeSet;

use spokesync_api::{BindingPolicy, Right, names::ClusterName};
use spokesync_hub_core::{
    model::{metadata_of, without_private_secrets},
    view::{OwnerEntry, Sent, State, View, key_of},
};
use spokesync_proto::{GroupKind, ObjectKey, wire::question::Subject};
use spokesync_runtime::{
    Name, ResourceType,
    discovery::discover,
    watch::{Query, list_all},
};

use super::Gap;
use crate::console::{
    access::Permission,
    refusal::Refusal,
    screens::{
        live::nodes,
        parts::{OwnerRef, Sample},
    },
    visit::Visit,
};

/// The most objects that are taken from the hub, and from all Deliveries.
const MAX_FOUND: usize = 1000;
const DELIVERIES_AT_A_TIME: usize = 20;
/// The most Deliveries for whose objects one search asks a cluster.
const MAX_LOOKS: usize = 10;

#[derive(Clone)]
pub enum Pattern {
    Exact(ObjectKey),
    /// What a user has typed, in lower case.
    Typed {
        /// The kind as it was typed, and the hub's resource of that name if it has one.
        kind: Option<(String, Option<ResourceType>)>,
        namespace: Option<String>,
        name: String,
    },
}

impl Pattern {
    /// Reads `NAME`, `KIND/NAME` or `KIND/NAMESPACE/NAME`.
    pub async fn typed(visit: &Visit, text: &str) -> Result<Self, Refusal> {
        let Some((kind, rest)) = text.split_once('/') else {
            return Ok(Self::Typed { kind: None, namespace: None, name: text.into() });
        };
        let resource =
            discover(&visit.console.kube).await?.find(kind).ok().map(|served| served.resource.clone());
        let (namespace, name) =
            rest.split_once('/').map_or((None, rest), |(namespace, name)| (Some(namespace), name));
        Ok(Self::Typed {
            kind: Some((kind.into(), resource)),
            namespace: namespace.map(String::from),
            name: name.into(),
        })
    }

    fn matches(&self, key: &ObjectKey) -> bool {
        let (kind, namespace, name) = match self {
            Self::Exact(wanted) => return key == wanted,
            Self::Typed { kind, namespace, name } => (kind, namespace, name),
        };
        let is_its_kind = |(word, resource): &(String, Option<ResourceType>)| {
            resource.as_ref().is_some_and(|it| key.kind.parts() == (&it.group, &it.kind))
                || [key.kind.kind(), &key.kind.to_string()].iter().any(|kind| kind.eq_ignore_ascii_case(word))
        };
        let has_name =
            key.name.as_bytes().windows(name.len().max(1)).any(|it| it.eq_ignore_ascii_case(name.as_bytes()));
        (has_name || name.is_empty())
            && namespace.as_ref().is_none_or(|namespace| *key.namespace == **namespace)
            && kind.as_ref().is_none_or(is_its_kind)
    }
}

pub async fn may_list_policies(visit: &Visit) -> Result<bool, Refusal> {
    visit.may(&Permission::in_namespace("list", &ResourceType::of::<BindingPolicy>(), "")).await
}

/// The objects on the hub that match, and that the user may list. Only policies deliver those, so a user who may not
/// list policies finds none.
pub async fn find_on_hub(visit: &Visit, pattern: &Pattern) -> Result<Vec<ObjectKey>, Refusal> {
    if !may_list_policies(visit).await? {
        return Ok(Vec::new());
    }
    let wanted = pattern.clone();
    let mut found = visit
        .ask(move |view| {
            let matching = view.watched_objects().filter(|(_, key)| wanted.matches(key)).take(MAX_FOUND);
            Vec::from_iter(matching.map(|(resource, key)| (resource.clone(), key.clone())))
        })
        .await?;
    // The hub watches only the kinds that some policy can select, and "no policy selects its kind" is an answer too.
    if let Pattern::Typed { kind: Some((_, Some(resource))), name, .. } = pattern
        && spokesync_api::names::is_dns_subdomain(name)
    {
        let by_name = Query::one(resource.clone(), &Name::global(name));
        let query =
            without_private_secrets(Query { fields: by_name.fields, ..metadata_of(resource.clone()) });
        let named = list_all(&visit.console.kube, &query).await.unwrap_or_default();
        let keys = named.iter().map(|object| key_of(resource, object)).filter(|key| pattern.matches(key));
        found.extend(keys.take(MAX_FOUND).map(|key| (resource.clone(), key)));
    }
    let list = |(resource, key): &(ResourceType, ObjectKey)| {
        Permission::in_namespace("list", resource, &key.namespace)
    };
    let needed = BTreeSet::from_iter(found.iter().map(list)).into_iter().collect();
    let lacking = BTreeSet::from_iter(visit.console.rights.lacking(&visit.user, needed).await?);
    Ok(found.into_iter().filter(|object| !lacking.contains(&list(object))).map(|(_, key)| key).collect())
}

#[derive(Default)]
pub struct Found<'a> {
    /// Each object that matches, with a Delivery that sends it, and the clusters that it sends it to.
    pub sent: Vec<(&'a OwnerEntry, ObjectKey, Vec<ClusterName>)>,
    pub gaps: Sample<Gap>,
}

/// Searches what the user's Deliveries and instances render.
pub async fn find_sent<'a>(visit: &'a Visit, pattern: &Pattern) -> Result<Found<'a>, Refusal> {
    let deliveries: Vec<&OwnerEntry> =
        visit.owners().filter(|owner| owner.id.as_delivery().is_some()).collect();
    let mut found = Found::default();
    let mut looks = 0;
    for owners in deliveries.chunks(DELIVERIES_AT_A_TIME) {
        let ids = Vec::from_iter(owners.iter().filter_map(|owner| owner.id.as_delivery().cloned()));
        let wanted = pattern.clone();
        let search = move |view: View<'_>| {
            Vec::from_iter(ids.iter().map(|id| view.sent_by(id, |key| wanted.matches(key))))
        };
        for (owner, Sent { mut objects, unbuilt, is_whole }) in owners.iter().zip(visit.ask(search).await?) {
            let mut gap = (!is_whole).then(|| why_unrendered(visit, owner));
            if !unbuilt.is_empty() {
                looks += 1;
                let keys =
                    if looks <= MAX_LOOKS { ask_a_cluster(visit, owner, &unbuilt).await } else { None };
                if keys.is_none() {
                    gap = Some("only its clusters know its objects; open its tree on one of them".into());
                }
                for key in keys.into_iter().flatten().filter(|key| pattern.matches(key)) {
                    objects.entry(key).or_default().extend_from_slice(&unbuilt);
                }
            }
            if let Some(cause) = gap {
                found.gaps.add(|| Gap { owner: OwnerRef::of(owner), cause });
            }
            let room = MAX_FOUND - found.sent.len();
            found.sent.extend(objects.into_iter().take(room).map(|(key, clusters)| (*owner, key, clusters)));
        }
    }
    Ok(found)
}

fn why_unrendered(visit: &Visit, owner: &OwnerEntry) -> String {
    match (&owner.cause, visit.fleet().state_of(owner)) {
        (Some(cause), _) => format!("it does not render: {}", cause.message),
        (None, State::Suspended) => "it is suspended, and so is not rendered".into(),
        _ if visit.fleet().tally(&owner.id).total() == 0 => "it selects no cluster".into(),
        _ => "some of it is not rendered at present".into(),
    }
}

/// The objects that the owner has on one of these clusters. After a restart, the hub does not render again what a
/// chart has made for one cluster alone.
async fn ask_a_cluster(
    visit: &Visit,
    owner: &OwnerEntry,
    clusters: &[ClusterName],
) -> Option<Vec<ObjectKey>> {
    let is_here =
        |name: &&ClusterName| visit.cluster(name.as_str()).is_ok_and(|it| visit.state_of(it) != State::Away);
    let cluster = clusters.iter().find(is_here)?;
    let home = visit.home(Right::Objects, Some(owner)).await.ok()?;
    let items = visit.look(home, cluster, Subject::Tree(owner.id.to_string())).await.ok()?.ok()?;
    let own = nodes(items).filter(|node| node.depth == 0);
    Some(
        own.map(|node| GroupKind::new(&node.group, &node.kind).object(&node.namespace, &node.name)).collect(),
    )
}
