//! What is needed to deliver a revision again, and the form in which it is stored.

use std::{
    collections::{BTreeMap, BTreeSet},
    io,
    sync::Arc,
};

use bytes::Bytes;
use k8s_openapi::ByteString;
use serde::{Deserialize, Serialize};
use serde_json::{Value, value::RawValue};
use spokesync_api::{ComponentSpec, DriftIgnore, ValuesKind};
use spokesync_proto::{Clause, Digest, GroupKind, ObjectKey, Reserved, Unit, wire};

use super::owner::OwnerId;

/// The type of the Secrets that hold recordings.
pub const REVISION_SECRET: &str = "spokesync.io/revision";

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct RevisionId {
    pub owner: OwnerId,
    pub number: i64,
    /// `Revision::digest`. It tells the revision from one of the same number that an owner of the same name once had.
    pub digest: String,
}

impl RevisionId {
    /// The value of the label `REVISION_OF` on the owner's Secrets.
    pub fn label_of(owner: &OwnerId) -> String {
        format!("{:.16}", Digest::of(owner.to_string()).to_string())
    }

    /// What the names of all the owner's Secrets start with.
    pub fn prefix_of(owner: &OwnerId) -> String {
        format!("spokesync-revision-{}-", Self::label_of(owner))
    }

    /// The name of the revision's first Secret. A further one has a dot and its number after that.
    pub fn secret(&self) -> String {
        format!("{}{}-{}", Self::prefix_of(&self.owner), self.number, self.digest)
    }
}

/// It is cheap to clone.
#[derive(Clone)]
pub enum Recording {
    Policy(Arc<PolicyRecording>),
    Delivery(Arc<DeliveryRecording>),
}

/// A policy's objects are recorded whole, as the hub's API server keeps no earlier version of them.
pub struct PolicyRecording {
    /// The objects after their transforms, with their templates unexpanded.
    pub unit: Unit,
    pub templated: BTreeSet<ObjectKey>,
    pub reserved: Arc<Reserved>,
}

/// A Delivery's inputs are recorded, and rendered again for each cluster.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct DeliveryRecording {
    /// The digest that the inputs must come to when they are gathered again.
    pub inputs: Digest,
    pub components: Vec<ComponentSpec>,
    pub ignored_drift: Vec<DriftIgnore>,
    /// What templates saw as `owner`.
    pub owner: Value,
    pub sources: BTreeMap<String, RecordedSource>,
    pub configs: Vec<RecordedConfig>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct RecordedSource {
    pub revision: String,
    /// The digest of the Source's files, as in `status.artifact`. A chart repository has none.
    pub digest: String,
    pub charts: BTreeSet<RecordedChart>,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct RecordedChart {
    pub name: String,
    pub range: String,
    pub version: String,
}

#[derive(Serialize, Deserialize)]
pub struct RecordedConfig {
    pub kind: ValuesKind,
    pub name: String,
    pub data: BTreeMap<String, ByteString>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
enum Stored<'a> {
    PolicyV1 {
        #[serde(borrow)]
        objects: Vec<StoredObject<'a>>,
        reserved: Vec<StoredKey>,
        unknown: Vec<[Option<String>; 2]>,
    },
    DeliveryV1(Arc<DeliveryRecording>),
}

/// A group, a kind, a namespace and a name.
type StoredKey = [String; 4];

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct StoredObject<'a> {
    key: StoredKey,
    version: String,
    resource: String,
    create_only: bool,
    want_status: bool,
    templated: bool,
    /// The exact text, which the object's digest is made of.
    #[serde(borrow)]
    object: &'a RawValue,
}

fn store_key(key: &ObjectKey) -> StoredKey {
    [key.kind.group(), key.kind.kind(), &key.namespace, &key.name].map(String::from)
}

fn read_key([group, kind, namespace, name]: &StoredKey) -> ObjectKey {
    GroupKind::new(group, kind).object(namespace, name)
}

impl Recording {
    pub fn encode(&self, output: impl io::Write) -> Result<(), serde_json::Error> {
        let policy = match self {
            Self::Delivery(delivery) => {
                return serde_json::to_writer(output, &Stored::DeliveryV1(delivery.clone()));
            }
            Self::Policy(policy) => policy,
        };
        let mut objects = Vec::new();
        for clause in policy.unit.clauses() {
            objects.push(StoredObject {
                key: store_key(clause.key()),
                version: clause.manifest.version.to_string(),
                resource: clause.manifest.resource.to_string(),
                create_only: clause.create_only,
                want_status: clause.want_status,
                templated: policy.templated.contains(clause.key()),
                object: serde_json::from_slice(clause.manifest.json())?,
            });
        }
        let unknown = policy.reserved.resources.iter().cloned();
        serde_json::to_writer(
            output,
            &Stored::PolicyV1 {
                objects,
                reserved: policy.reserved.objects.iter().map(store_key).collect(),
                unknown: unknown.map(|pattern| [pattern.group, pattern.resource]).collect(),
            },
        )
    }

    /// Returns `None` for anything but what `encode` makes. There is no error, as it could quote a Secret.
    pub fn decode(json: &[u8]) -> Option<Self> {
        let (objects, reserved, unknown) = match serde_json::from_slice(json).ok()? {
            Stored::DeliveryV1(delivery) => return Some(Self::Delivery(delivery)),
            Stored::PolicyV1 { objects, reserved, unknown } => (objects, reserved, unknown),
        };
        let mut unit = Unit::default();
        let mut templated = BTreeSet::new();
        for stored in objects {
            let key = read_key(&stored.key);
            let clause = wire::Clause {
                key: Some(key.to_wire()),
                version: stored.version,
                resource: stored.resource,
                json: Bytes::copy_from_slice(stored.object.get().as_bytes()),
                create_only: stored.create_only,
                want_status: stored.want_status,
                handling: None,
            };
            unit.put(Clause::from_wire(&clause).ok()?);
            if stored.templated {
                templated.insert(key);
            }
        }
        let resources =
            unknown.into_iter().map(|[group, resource]| wire::ResourcePattern { group, resource });
        let reserved =
            Reserved { objects: reserved.iter().map(read_key).collect(), resources: resources.collect() };
        Some(Self::Policy(PolicyRecording { unit, templated, reserved: reserved.into() }.into()))
    }
}
