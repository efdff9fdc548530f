//! An owner's objects, each with its descendants.

use std::collections::{BTreeSet, HashMap, HashSet};

use futures::{StreamExt, stream};
use spokesync_proto::wire::{
    Node,
    item::Item,
    node::{Health, Standing},
};
use spokesync_runtime::{
    Name, ResourceType, View,
    discovery::{Discovery, Served},
    watch::{Query, list_each},
};

use super::{
    Context,
    sight::{Masks, key_of, owners_of},
};
use crate::{
    object::Live,
    state::{Entry, health_of},
};

/// The kinds that Kubernetes' own workloads make.
const OFFSPRING: [(&str, &str); 4] =
    [("apps", "ReplicaSet"), ("batch", "Job"), ("", "Pod"), ("", "PersistentVolumeClaim")];
/// The kinds that only record something about their owners.
const RECORDS: [&str; 4] = ["Event", "ControllerRevision", "EndpointSlice", "Lease"];
/// The most owned objects that are looked at, and the most descendants that are shown.
const MAX_OWNED: usize = 100_000;
const MAX_DESCENDANTS: usize = 5000;
const CALLS_AT_A_TIME: usize = 8;

#[derive(Clone)]
struct Child<'a> {
    resource: &'a ResourceType,
    name: Name,
    uid: String,
}

enum Line<'a> {
    Own(Node),
    Descendant(u32, Child<'a>),
}

fn is_custom(group: &str) -> bool {
    group.contains('.') && !group.ends_with(".k8s.io")
}

/// The kinds among which the descendants of these objects may be, each with a namespace to look in. An operator can make
/// objects of any kind, and in any namespace for a cluster-scoped resource.
fn places<'a>(entries: &[Entry], discovery: &'a Discovery) -> BTreeSet<(&'a ResourceType, String)> {
    let present = entries.iter().filter(|entry| entry.uid.is_some());
    let parents = BTreeSet::from_iter(present.filter_map(|Entry { key, .. }| match key.kind.parts() {
        ("apps" | "batch", _) | ("", "ReplicationController") => Some((&*key.namespace, false)),
        (group, _) => is_custom(group).then_some((&*key.namespace, true)),
    }));
    let is_everywhere = parents.contains(&("", true));
    let mut places = BTreeSet::new();
    for (namespace, is_any_kind) in
        parents.into_iter().filter(|(namespace, _)| !is_everywhere || namespace.is_empty())
    {
        let may_descend = |Served { resource, namespaced, watchable, .. }: &&Served| {
            let is_possible =
                *watchable && (*namespaced || namespace.is_empty()) && !RECORDS.contains(&&*resource.kind);
            is_possible && (is_any_kind || OFFSPRING.contains(&(&resource.group, &resource.kind)))
        };
        places.extend(
            discovery.resources.iter().filter(may_descend).map(|served| (&served.resource, namespace.into())),
        );
    }
    places
}

/// The objects in these places, by the UIDs of their owners.
async fn children<'a>(
    context: &Context<'_>,
    places: BTreeSet<(&'a ResourceType, String)>,
) -> HashMap<String, Vec<Child<'a>>> {
    let list = async |(resource, namespace): (&'a ResourceType, String)| {
        let query = Query { namespace, view: View::Metadata, ..Query::all(resource.clone()) };
        let mut owned = Vec::new();
        let result = list_each(&context.kube, &query, |object| {
            for owner in owners_of(&object).into_iter().take(MAX_OWNED.saturating_sub(owned.len())) {
                owned.push((
                    owner.uid,
                    Child { resource, name: object.name.clone(), uid: object.uid.clone() },
                ));
            }
        });
        (resource, result.await.map(|()| owned))
    };
    let lists = Vec::from_iter(places.into_iter().map(list));
    let mut lists = stream::iter(lists).buffered(CALLS_AT_A_TIME);
    let mut children = HashMap::<_, Vec<_>>::new();
    let mut room = MAX_OWNED;
    let mut unread = BTreeSet::new();
    while let Some((resource, listed)) = lists.next().await {
        match listed {
            Ok(owned) if owned.len() < room => {
                room -= owned.len();
                owned.into_iter().for_each(|(owner, child)| children.entry(owner).or_default().push(child));
            }
            _ => drop(unread.insert(resource.to_string())),
        }
    }
    if !unread.is_empty() {
        let some = Vec::from_iter(unread.iter().take(5).map(String::as_str)).join(", ");
        let more =
            if unread.len() > 5 { format!(" and {} more kinds", unread.len() - 5) } else { String::new() };
        context
            .items
            .send(Item::Note(format!("descendants may be missing, as {some}{more} cannot be listed")))
            .await;
    }
    children
}

pub async fn answer(context: &Context<'_>, owner: String) -> anyhow::Result<()> {
    let entries = context.glance(move |agent| agent.inventory(&owner)).await?;
    let discovery = context.discovery().await?;
    let mut children = children(context, places(&entries, &discovery)).await;
    // An object is shown once, even if it has several owners, or is both delivered and owned.
    let mut seen = HashSet::<String>::from_iter(entries.iter().filter_map(|entry| entry.uid.clone()));
    let room = seen.len() + MAX_DESCENDANTS;
    let mut lines = Vec::new();
    for Entry { node, uid, .. } in entries {
        lines.push(Line::Own(node));
        let mut below = |uid: &str, depth| {
            children.remove(uid).into_iter().flatten().rev().map(move |child| (depth, child))
        };
        let mut open = Vec::from_iter(below(&uid.unwrap_or_default(), 1));
        while let Some((depth, child)) = open.pop() {
            if seen.len() < room && seen.insert(child.uid.clone()) {
                open.extend(below(&child.uid, depth + 1));
                lines.push(Line::Descendant(depth, child));
            }
        }
    }
    if seen.len() >= room {
        context
            .items
            .send(Item::Note(format!("only the first {MAX_DESCENDANTS} descendants are shown")))
            .await;
    }
    let nodes = Vec::from_iter(lines.into_iter().map(|line| describe(context, line)));
    let mut nodes = stream::iter(nodes).buffered(CALLS_AT_A_TIME);
    let mut masks = Masks::default();
    while let Some(node) = nodes.next().await {
        let mask = masks.of(context, node.object.as_ref().map_or("", |key| &key.namespace)).await?;
        context.items.send(Item::Node(Node { message: mask.text(&node.message), ..node })).await;
    }
    Ok(())
}

async fn describe(context: &Context<'_>, line: Line<'_>) -> Node {
    let (depth, Child { resource, name, .. }) = match line {
        Line::Own(node) => return node,
        Line::Descendant(depth, child) => (depth, child),
    };
    let key = key_of(resource, &name);
    let view =
        if matches!(key.kind.parts(), ("", "Secret" | "ConfigMap")) { View::Metadata } else { View::Full };
    let (health, message) = match context.kube.get_as(resource, &name, view).await {
        Ok(Some(object)) => health_of(&Live::read(&key, &object, &context.shared.hub_id)),
        Ok(None) => (Health::Missing, "it has just been deleted".into()),
        Err(error) => (Health::Unknown, error.to_string()),
    };
    Node {
        object: Some(key.to_wire()),
        depth,
        health: health.into(),
        message: spokesync_runtime::abbreviate(&message, 1000),
        standing: Standing::Descendant.into(),
        ..Node::default()
    }
}
