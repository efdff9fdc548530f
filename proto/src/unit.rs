//! Units and their parts, in which the hub tells a cluster what to run. Policies, Bindings and Deliveries all produce
//! units.

use std::{
    borrow::Borrow,
    collections::{BTreeMap, BTreeSet},
    fmt,
    sync::Arc,
};

use bytes::Bytes;
use imbl::{OrdMap, ordmap::DiffItem};
use prost::Message;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{Digest, ObjectKey, ProtocolError, wire};

const DRY_RUN_SUFFIX: &str = "?dry-run";

/// Names a unit by its owner, as in `Binding/shop`. It is not a UID, because restoring a hub would change UIDs.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct UnitId(Arc<str>);

impl UnitId {
    pub fn binding(name: &str) -> Self {
        Self(format!("Binding/{name}").into())
    }

    pub fn as_binding(&self) -> Option<&str> {
        self.0.strip_prefix("Binding/")
    }

    /// The ID of the unit of a Delivery's component. `delivery` is `namespace/name`.
    pub fn component(delivery: &str, component: &str) -> Self {
        Self(format!("Delivery/{delivery}/{component}").into())
    }

    /// The Delivery's `namespace/name` and the component's name, if this is the unit of a component.
    pub fn as_component(&self) -> Option<(&str, &str)> {
        self.0.strip_prefix("Delivery/")?.rsplit_once('/')
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// Whether the two units are different components of the same Delivery.
    pub fn is_sibling_of(&self, other: &Self) -> bool {
        let owners = self.as_component().zip(other.as_component());
        self != other && owners.is_some_and(|((delivery, _), (other_delivery, _))| delivery == other_delivery)
    }

    /// The entries of `all` that are other components of this unit's Delivery.
    pub fn siblings_in<'a, T>(
        &'a self,
        all: &'a BTreeMap<Self, T>,
    ) -> impl Iterator<Item = (&'a Self, &'a T)> {
        let delivery = self.as_component().map(|(delivery, _)| delivery);
        let from_first = delivery.into_iter().flat_map(|delivery| all.range(Self::component(delivery, "")..));
        from_first
            .take_while(move |(other, _)| other.as_component().map(|(owner, _)| owner) == delivery)
            .filter(move |(other, _)| *other != self)
    }

    /// The ID of the unit that carries a dry run of a change to this unit.
    pub fn for_dry_run(&self) -> Self {
        Self(format!("{self}{DRY_RUN_SUFFIX}").into())
    }

    /// The unit that this unit is a dry run of, if it is one.
    pub fn rehearsed(&self) -> Option<Self> {
        self.0.strip_suffix(DRY_RUN_SUFFIX).map(Self::from)
    }

    /// Whether the unit belongs to this owner, which is `Binding/NAME` or `Delivery/NAMESPACE/NAME`.
    pub fn is_of(&self, owner: &str) -> bool {
        match self.as_component() {
            Some((delivery, _)) => owner.strip_prefix("Delivery/") == Some(delivery),
            None => self.as_str() == owner,
        }
    }
}

impl Borrow<str> for UnitId {
    fn borrow(&self) -> &str {
        &self.0
    }
}

impl From<&str> for UnitId {
    fn from(id: &str) -> Self {
        Self(id.into())
    }
}

impl fmt::Display for UnitId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// An object as it is delivered. One copy serves every unit and cluster that gets it.
#[derive(Clone)]
pub struct Manifest {
    pub key: ObjectKey,
    pub version: Box<str>,
    /// The lower-case plural name of the object's kind.
    pub resource: Box<str>,
    json: Bytes,
    digest: Digest,
}

impl Manifest {
    pub fn new(key: ObjectKey, version: &str, resource: &str, mut object: Value) -> Self {
        // The digest must depend on content alone.
        object.sort_all_objects();
        Self::from_json(key, version, resource, object.to_string().as_bytes())
    }

    /// Copies `json`, so that a small object never keeps a large buffer alive.
    fn from_json(key: ObjectKey, version: &str, resource: &str, json: &[u8]) -> Self {
        let digest = Digest::of(json);
        let json = Bytes::copy_from_slice(json);
        Self { key, version: version.into(), resource: resource.into(), json, digest }
    }

    /// Overrides the digest, for an object in which some part must not count as a change.
    pub fn with_digest(self, digest: Digest) -> Self {
        Self { digest, ..self }
    }

    pub fn json(&self) -> &Bytes {
        &self.json
    }

    pub fn digest(&self) -> Digest {
        self.digest
    }
}

impl PartialEq for Manifest {
    fn eq(&self, other: &Self) -> bool {
        (self.digest, &self.key, &self.resource) == (other.digest, &other.key, &other.resource)
    }
}

impl Eq for Manifest {}

/// Leaves out the content, which may be a Secret's.
impl fmt::Debug for Manifest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}@{:?}", self.key, self.digest)
    }
}

/// One object as delivered, and how to treat it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Clause {
    pub manifest: Arc<Manifest>,
    pub create_only: bool,
    pub want_status: bool,
    pub handling: Option<Arc<wire::Handling>>,
}

impl Clause {
    pub fn new(manifest: impl Into<Arc<Manifest>>) -> Self {
        Self { manifest: manifest.into(), create_only: false, want_status: false, handling: None }
    }

    pub fn wave(&self) -> u32 {
        self.handling.as_ref().map_or(0, |handling| handling.wave)
    }

    pub fn is_hook(&self) -> bool {
        self.handling.as_ref().is_some_and(|handling| handling.hook)
    }

    pub fn key(&self) -> &ObjectKey {
        &self.manifest.key
    }

    /// The hooks that this clause carries: the clause itself if it is a hook, and any other hooks that have the same
    /// key.
    pub fn hooks(&self) -> impl Iterator<Item = Self> {
        let namesake = |json: &Bytes| {
            let Manifest { key, version, resource, .. } = &*self.manifest;
            let handling = wire::Handling { wave: self.wave(), hook: true, ..wire::Handling::default() };
            Self {
                manifest: Manifest::from_json(key.clone(), version, resource, json).into(),
                handling: Some(handling.into()),
                ..self.clone()
            }
        };
        let namesakes = self.handling.iter().flat_map(|handling| &handling.namesakes);
        let itself = if self.is_hook() { Some(self.clone()) } else { None };
        itself.into_iter().chain(namesakes.map(namesake))
    }

    pub fn digest(&self) -> Digest {
        let flags = [u8::from(self.create_only) | u8::from(self.want_status) << 1];
        let handling = self.handling.as_ref().map(|handling| handling.encode_to_vec());
        let parts = [self.manifest.digest.as_bytes(), self.manifest.resource.as_bytes(), &flags];
        Digest::of_parts(parts.into_iter().chain(handling.as_deref()))
    }

    pub fn to_wire(&self) -> wire::Clause {
        wire::Clause {
            key: Some(self.key().to_wire()),
            version: self.manifest.version.as_ref().into(),
            resource: self.manifest.resource.as_ref().into(),
            json: self.manifest.json.clone(),
            create_only: self.create_only,
            want_status: self.want_status,
            handling: self.handling.as_deref().cloned(),
        }
    }

    pub fn from_wire(clause: &wire::Clause) -> Result<Self, ProtocolError> {
        let key = ObjectKey::from_wire(clause.key.as_ref())?;
        if clause.version.is_empty() || clause.resource.is_empty() {
            return Err(ProtocolError::Malformed("clause"));
        }
        let mut manifest = Manifest::from_json(key, &clause.version, &clause.resource, &clause.json);
        // The bytes are copied, as a slice would keep the whole frame alive.
        let handling = clause.handling.clone().map(|handling| wire::Handling {
            stable_digest: Bytes::copy_from_slice(&handling.stable_digest),
            namesakes: handling.namesakes.iter().map(|json| Bytes::copy_from_slice(json)).collect(),
            ..handling
        });
        if let Some(stable) =
            handling.as_ref().and_then(|handling| Digest::from_wire(&handling.stable_digest))
        {
            manifest.digest = stable;
        }
        Ok(Self {
            manifest: Arc::new(manifest),
            handling: handling.map(Arc::new),
            create_only: clause.create_only,
            want_status: clause.want_status,
        })
    }
}

/// What one owner wants on one cluster.
///
/// Clones share their structure. So a connection can keep the version that it last sent for the
/// price of a pointer, and an edit, its digest and its delta cost the same in a unit of any size.
#[derive(Clone, Debug, Default)]
pub struct Unit {
    clauses: OrdMap<ObjectKey, Clause>,
    bytes: usize,
    digest: Digest,
}

impl Unit {
    pub fn put(&mut self, clause: Clause) {
        self.remove(clause.key());
        self.digest = self.digest.combine(clause.digest(), u128::wrapping_add);
        self.bytes += clause.manifest.json.len();
        self.clauses.insert(clause.key().clone(), clause);
    }

    pub fn remove(&mut self, key: &ObjectKey) {
        if let Some(old) = self.clauses.remove(key) {
            self.digest = self.digest.combine(old.digest(), u128::wrapping_sub);
            self.bytes -= old.manifest.json.len();
        }
    }

    pub fn get(&self, key: &ObjectKey) -> Option<&Clause> {
        self.clauses.get(key)
    }

    pub fn clauses(&self) -> impl Iterator<Item = &Clause> {
        self.clauses.values()
    }

    pub fn object_count(&self) -> usize {
        self.clauses.len()
    }

    /// The total size of the JSON of the unit's objects.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// The unit's digest. It depends on the clauses alone, not on the order in which they were added.
    pub fn digest(&self) -> Digest {
        self.digest
    }

    /// The keys whose clauses differ from those in `older`, each with its new clause, or with `None` if it was removed.
    pub fn changes_since<'a>(
        &'a self,
        older: &'a Self,
    ) -> impl Iterator<Item = (&'a ObjectKey, Option<&'a Clause>)> {
        older.clauses.diff(&self.clauses).map(|item| match item {
            DiffItem::Add(key, clause) | DiffItem::Update { new: (key, clause), .. } => (key, Some(clause)),
            DiffItem::Remove(key, _) => (key, None),
        })
    }
}

impl PartialEq for Unit {
    fn eq(&self, other: &Self) -> bool {
        self.digest == other.digest
    }
}

impl FromIterator<Clause> for Unit {
    fn from_iter<I: IntoIterator<Item = Clause>>(clauses: I) -> Self {
        let mut unit = Self::default();
        for clause in clauses {
            unit.put(clause);
        }
        unit
    }
}

/// The objects that an owner may want but cannot send at present. An unknown object must not be taken for an unwanted
/// one, so nothing that is reserved is pruned.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Reserved {
    pub objects: BTreeSet<ObjectKey>,
    pub resources: Vec<wire::ResourcePattern>,
}

impl Reserved {
    pub fn everything() -> Self {
        Self { objects: BTreeSet::new(), resources: vec![wire::ResourcePattern::default()] }
    }

    pub fn is_empty(&self) -> bool {
        self.objects.is_empty() && self.resources.is_empty()
    }

    pub fn covers(&self, key: &ObjectKey, resource: &str) -> bool {
        self.objects.contains(key)
            || self.resources.iter().any(|pattern| pattern.matches(key.kind.group(), resource))
    }
}

impl wire::ResourcePattern {
    pub fn matches(&self, group: &str, resource: &str) -> bool {
        self.group.as_ref().is_none_or(|wanted| wanted == group)
            && self.resource.as_ref().is_none_or(|wanted| wanted == resource)
    }
}

/// What the hub says of one unit.
#[derive(Clone, Debug)]
pub struct Directive {
    /// The content to run (*set*), or `None` to keep what is there (*hold*).
    pub unit: Option<Unit>,
    /// Set in place of `unit` when the agent has reported that it has the right content, and the hub knows that content
    /// only by this digest.
    pub confirmed: Option<Digest>,
    pub reserved: Arc<Reserved>,
    pub terms: Option<Arc<wire::Terms>>,
    /// The state of the owner's rollout. While the gate is not open, `unit` is set only on an agent that already has
    /// that content.
    pub staging: Option<wire::Staging>,
    /// See `SetUnit::owns`.
    pub owns: bool,
    /// See `SetUnit::revision`.
    pub revision: u64,
}

/// Leaves out `revision`, so that a revision which changes nothing for a cluster costs that cluster nothing.
impl PartialEq for Directive {
    fn eq(&self, other: &Self) -> bool {
        let Self { unit, confirmed, reserved, terms, staging, owns, revision: _ } = self;
        (unit, confirmed, reserved, terms, staging, owns)
            == (&other.unit, &other.confirmed, &other.reserved, &other.terms, &other.staging, &other.owns)
    }
}

/// With this, comparing an `Arc<Directive>` with its clone compares only their addresses.
impl Eq for Directive {}

impl Directive {
    pub fn set(unit: Unit) -> Self {
        Self { unit: Some(unit), ..Self::hold(Reserved::default()) }
    }

    pub fn confirm(digest: Digest) -> Self {
        Self { confirmed: Some(digest), ..Self::hold(Reserved::default()) }
    }

    pub fn hold(reserved: Reserved) -> Self {
        Self {
            unit: None,
            confirmed: None,
            reserved: Arc::new(reserved),
            terms: None,
            staging: None,
            owns: false,
            revision: 0,
        }
    }

    /// The digest of the content to run.
    pub fn digest(&self) -> Option<Digest> {
        self.unit.as_ref().map(Unit::digest).or(self.confirmed)
    }

    pub fn on(self, terms: wire::Terms) -> Self {
        Self { terms: Some(terms.into()), ..self }
    }
}

/// All that the hub wants of one cluster. A unit that is not in it is withdrawn. Clusters that are told the same share
/// one directive.
pub type DesiredState = BTreeMap<UnitId, Arc<Directive>>;
