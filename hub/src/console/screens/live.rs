//! The screens that ask a cluster's agent, each time that they are loaded. All that the agent sends is untrusted.

use k8s_openapi::api::core::v1::Event;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use spokesync_api::Right;
use spokesync_proto::wire::{LogQuestion, ObjectQuestion, item::Item, question::Subject};
use spokesync_runtime::abbreviate;

use super::{
    Screen,
    parts::{ClusterRow, OwnerRef, Paged},
};
use crate::{
    console::{refusal::Refusal, visit::Visit},
    inspect::{EventRow, Node, events_about},
};

const REFRESH_SECONDS: u32 = 5;
const NODES: usize = 300;
const MAX_REMARKS: usize = 10;
const MAX_EVENTS: usize = 50;
const MAX_MANIFEST_BYTES: usize = 1 << 20;
const MAX_LOGS: usize = 20;
const MAX_LOG_BYTES: usize = 512 << 10;
const USUAL_LINES: u64 = 200;
const MAX_LINES: u64 = 5000;

/// Where a look has gone, and what the agent has to say besides its answer.
#[derive(Serialize, JsonSchema)]
struct Look {
    cluster: ClusterRow,
    owner: Option<OwnerRef>,
    /// Why the cluster has not answered, if it has not.
    failure: Option<String>,
    /// The agent's notes, and its errors about a part of the question.
    remarks: Vec<String>,
}

async fn look(
    visit: &Visit,
    right: Right,
    (cluster, owner): (&str, Option<&str>),
    subject: Subject,
) -> Result<(Look, Vec<Item>), Refusal> {
    let cluster = visit.cluster(cluster)?;
    let owner = owner.map(|id| visit.owner(id)).transpose()?;
    let answer = visit.look(visit.home(right, owner).await?, &cluster.name, subject).await?;
    let failure = answer.as_ref().err().cloned();
    let items = answer.unwrap_or_default();
    let remarks = items.iter().filter_map(|item| match item {
        Item::Note(text) | Item::Error(text) => Some(abbreviate(text, 1000)),
        _ => None,
    });
    let remarks = remarks.take(MAX_REMARKS).collect();
    Ok((
        Look { cluster: ClusterRow::of(visit, cluster), owner: owner.map(OwnerRef::of), failure, remarks },
        items,
    ))
}

/// All that an owner has on a cluster, down to pods. It needs the right to create Inspections.
#[derive(Deserialize, JsonSchema)]
pub struct Tree {
    /// The cluster's name.
    cluster: String,
    /// The owner's ID.
    owner: String,
    page: Option<usize>,
}

#[derive(Serialize, JsonSchema)]
pub struct TreePage {
    #[serde(flatten)]
    look: Look,
    objects: Paged<Node>,
}

pub fn nodes(items: Vec<Item>) -> impl Iterator<Item = Node> {
    items.into_iter().filter_map(|item| if let Item::Node(node) = item { Some(node.into()) } else { None })
}

impl Screen for Tree {
    const PATH: &str = "/clusters/{cluster}/tree";
    const TEMPLATE: &str = "tree.html";
    const SECTION: &str = "Clusters";
    const REFRESH_SECONDS: u32 = REFRESH_SECONDS;
    type Page = TreePage;

    async fn load(self, visit: &Visit) -> Result<TreePage, Refusal> {
        let subject = Subject::Tree(self.owner.clone());
        let (look, items) = look(visit, Right::Objects, (&self.cluster, Some(&self.owner)), subject).await?;
        Ok(TreePage { look, objects: Paged::of(nodes(items).collect(), self.page, NODES) })
    }
}

/// One object on a cluster, with its Events. Secret values are masked. It needs the right to create Inspections.
#[derive(Deserialize, JsonSchema)]
pub struct Object {
    /// The cluster's name.
    cluster: String,
    /// The object's API group. It is absent for the core group.
    #[serde(default)]
    group: String,
    kind: String,
    #[serde(default)]
    namespace: String,
    name: String,
    /// The ID of an owner. A tenant needs it, as the right to look is in that owner's namespace.
    owner: Option<String>,
}

#[derive(Serialize, JsonSchema)]
pub struct ObjectPage {
    #[serde(flatten)]
    look: Look,
    /// The object as YAML.
    manifest: Option<String>,
    /// The newest first.
    events: Vec<EventRow>,
}

fn objects<T: serde::de::DeserializeOwned>(items: Vec<Item>) -> impl Iterator<Item = T> {
    items.into_iter().filter_map(|item| match item {
        Item::Object(found) => serde_json::from_slice(&found.json).ok(),
        _ => None,
    })
}

fn as_yaml(mut object: Value) -> String {
    if let Some(metadata) = object.get_mut("metadata").and_then(Value::as_object_mut) {
        metadata.remove("managedFields");
    }
    abbreviate(&serde_saphyr::to_string(&object).unwrap_or_default(), MAX_MANIFEST_BYTES)
}

impl Screen for Object {
    const PATH: &str = "/clusters/{cluster}/object";
    const TEMPLATE: &str = "object.html";
    const SECTION: &str = "Clusters";
    const REFRESH_SECONDS: u32 = REFRESH_SECONDS;
    type Page = ObjectPage;

    async fn load(self, visit: &Visit) -> Result<ObjectPage, Refusal> {
        let Self { cluster, group, kind, namespace, name, owner } = self;
        let place = (cluster.as_str(), owner.as_deref());
        let kind = format!("{kind}.{group}");
        let events = ObjectQuestion {
            types: vec!["events".into()],
            namespace: namespace.clone(),
            field_selector: events_about(&name),
            about_type: kind.clone(),
            ..ObjectQuestion::default()
        };
        let object =
            ObjectQuestion { types: vec![kind], namespace, names: vec![name], ..ObjectQuestion::default() };
        let [object, events] =
            [object, events].map(|it| look(visit, Right::Objects, place, Subject::Objects(it)));
        let ((mut look, object), (of_events, events)) = futures::future::try_join(object, events).await?;
        if look.failure.is_none() {
            look.remarks.extend(of_events.failure.map(|cause| format!("its Events cannot be read: {cause}")));
        }
        let mut events = Vec::from_iter(objects::<Event>(events).map(EventRow::from));
        events.sort_by_key(|event| std::cmp::Reverse(event.last_seen));
        events.truncate(MAX_EVENTS);
        Ok(ObjectPage { look, manifest: objects(object).next().map(as_yaml), events })
    }
}

/// The end of a pod's logs. Secret values are masked. It needs the right to create LogInspections.
#[derive(Deserialize, JsonSchema)]
pub struct Logs {
    /// The cluster's name.
    cluster: String,
    namespace: String,
    pod: String,
    /// Without it, all containers are read.
    container: Option<String>,
    /// Reads the log of the container's last run, as after a crash.
    #[serde(default)]
    previous: bool,
    /// How many lines of each container. The default is 200, and the most 5,000.
    lines: Option<u64>,
    /// The ID of an owner. A tenant needs it, as the right to look is in that owner's namespace.
    owner: Option<String>,
}

#[derive(Serialize, JsonSchema)]
pub struct LogsPage {
    #[serde(flatten)]
    look: Look,
    logs: Vec<Log>,
}

#[derive(Serialize, JsonSchema)]
struct Log {
    container: String,
    text: String,
}

impl Screen for Logs {
    const PATH: &str = "/clusters/{cluster}/logs";
    const TEMPLATE: &str = "logs.html";
    const SECTION: &str = "Clusters";
    const REFRESH_SECONDS: u32 = REFRESH_SECONDS;
    type Page = LogsPage;

    async fn load(self, visit: &Visit) -> Result<LogsPage, Refusal> {
        let subject = Subject::Logs(LogQuestion {
            namespace: self.namespace,
            r#type: "pods".into(),
            name: self.pod,
            all_containers: self.container.is_none(),
            container: self.container.unwrap_or_default(),
            previous: self.previous,
            tail_lines: Some(self.lines.unwrap_or(USUAL_LINES).min(MAX_LINES)),
            ..LogQuestion::default()
        });
        let (look, items) = look(visit, Right::Logs, (&self.cluster, self.owner.as_deref()), subject).await?;
        let mut texts = std::collections::BTreeMap::<_, Vec<u8>>::new();
        for item in items {
            if let Item::Log(lines) = item {
                texts.entry(lines.source).or_default().extend_from_slice(&lines.text);
            }
        }
        let log = |(source, text): (String, Vec<u8>)| Log {
            container: abbreviate(source.rsplit('/').next().unwrap_or_default(), 253),
            text: String::from_utf8_lossy(&text[text.len().saturating_sub(MAX_LOG_BYTES)..]).into(),
        };
        Ok(LogsPage { look, logs: texts.into_iter().take(MAX_LOGS).map(log).collect() })
    }
}
