//! The agent's end of a stream. It stages the changes of incoming frames, and applies them to its units only when the
//! whole batch has arrived.

use std::{
    collections::{BTreeMap, BTreeSet},
    mem,
    sync::Arc,
};

use crate::{
    Clause, Digest, MAX_OBJECT_BYTES, ObjectKey, PROTOCOL_VERSION, ProtocolError, Reserved, Unit, UnitId,
    wire::{self, change::Change},
};

/// The units that an agent has.
#[derive(Default)]
pub struct Receiver {
    units: BTreeMap<UnitId, KeptUnit>,
    /// The units whose content did not match the digest that the hub stated. The next `Hello` asks for their whole
    /// content.
    doubted: BTreeSet<UnitId>,
    staged: Vec<Statement>,
    /// The parts of a large object that have arrived so far.
    staged_json: Vec<u8>,
    orders: wire::Orders,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct KeptUnit {
    /// The unit's content, or `None` if the agent has had this unit but no longer knows its content.
    pub content: Option<Unit>,
    /// The content comes from the agent's store, which may be out of date, and the hub has not set it since.
    pub remembered: bool,
    pub held: bool,
    pub reserved: Reserved,
    /// The `SetUnit::owns` of the last `set`.
    pub owns: bool,
    /// The `SetUnit::revision` of the last `set`.
    pub revision: u64,
    /// `terms` and `staging` come from the hub's last statement about the unit, and are `None` if that statement had
    /// none.
    pub terms: Option<Arc<wire::Terms>>,
    pub staging: Option<wire::Staging>,
}

struct Statement {
    id: UnitId,
    /// The unit as it will be after the commit, or `None` if the statement withdraws it.
    unit: Option<KeptUnit>,
    promised: Option<Digest>,
}

/// What a batch changed.
pub type Commit = Vec<UnitChange>;

#[derive(Debug)]
pub struct UnitChange {
    pub id: UnitId,
    pub before: Option<KeptUnit>,
}

impl Receiver {
    /// Starts from units that the agent had before it restarted.
    pub fn remembering(units: impl IntoIterator<Item = (UnitId, Option<Unit>)>) -> Self {
        let kept = |content| KeptUnit { content, remembered: true, held: true, ..KeptUnit::default() };
        Self {
            units: units.into_iter().map(|(id, content)| (id, kept(content))).collect(),
            ..Self::default()
        }
    }

    pub fn orders(&self) -> &wire::Orders {
        &self.orders
    }

    pub fn units(&self) -> &BTreeMap<UnitId, KeptUnit> {
        &self.units
    }

    /// Replaces a unit's content as if the hub had set it. This carries out the hub's `Gate::Revert`.
    pub fn revert(&mut self, id: &UnitId, content: Unit, revision: u64) {
        if let Some(unit) = self.units.get_mut(id) {
            let terms = unit.terms.take();
            let staging = unit.staging;
            let reserved =
                Reserved { objects: std::mem::take(&mut unit.reserved.objects), resources: Vec::new() };
            *unit = KeptUnit {
                content: Some(content),
                terms,
                staging,
                reserved,
                revision,
                ..KeptUnit::default()
            };
        }
    }

    /// Makes the `Hello` that opens a new stream. A batch that the old stream left unfinished is dropped.
    pub fn hello(&mut self) -> wire::Hello {
        self.staged = Vec::new();
        self.staged_json = Vec::new();
        let known = |(id, kept): (&UnitId, &KeptUnit)| {
            let content = if self.doubted.contains(id) { None } else { kept.content.as_ref() };
            let digest = content.map(|unit| unit.digest().to_wire()).unwrap_or_default();
            wire::KnownUnit { unit: id.to_string(), digest }
        };
        wire::Hello {
            protocol_version: PROTOCOL_VERSION,
            agent_version: env!("CARGO_PKG_VERSION").into(),
            units: self.units.iter().map(known).collect(),
            ..wire::Hello::default()
        }
    }

    /// Takes in one frame, and returns what changed if the frame commits a batch. After an error the stream must be
    /// closed.
    pub fn accept(&mut self, frame: wire::HubFrame) -> Result<Option<Commit>, ProtocolError> {
        for change in frame.changes {
            self.stage(change.change.ok_or(ProtocolError::Malformed("change"))?)?;
        }
        if !frame.commit {
            return Ok(None);
        }
        let commit = self.commit()?;
        if let Some(orders) = frame.orders {
            self.orders = orders;
        }
        Ok(Some(commit))
    }

    fn stage(&mut self, change: Change) -> Result<(), ProtocolError> {
        match change {
            Change::Set(set) => {
                let id = set.unit.as_str().into();
                let base = if set.delta { self.content(&id).unwrap_or_default() } else { Unit::default() };
                let promised = Digest::from_wire(&set.digest).ok_or(ProtocolError::Malformed("digest"))?;
                let unit = KeptUnit {
                    content: Some(base),
                    owns: set.owns,
                    revision: set.revision,
                    ..KeptUnit::default()
                };
                self.staged.push(Statement { id, unit: Some(unit), promised: Some(promised) });
            }
            Change::Hold(id) => {
                let id = id.as_str().into();
                // A unit that was never here is known to be empty.
                let empty = || KeptUnit { content: Some(Unit::default()), ..KeptUnit::default() };
                let kept = self.units.get(&id).cloned().unwrap_or_else(empty);
                let unit = KeptUnit {
                    held: true,
                    reserved: Reserved::default(),
                    terms: None,
                    staging: None,
                    ..kept
                };
                self.staged.push(Statement { id, unit: Some(unit), promised: None });
            }
            Change::Withdraw(id) => {
                self.staged.push(Statement { id: id.as_str().into(), unit: None, promised: None });
            }
            Change::JsonPart(part) if self.staged_json.len() + part.len() > MAX_OBJECT_BYTES => {
                return Err(ProtocolError::ObjectTooLarge);
            }
            Change::JsonPart(part) => self.staged_json.extend_from_slice(&part),
            Change::Put(mut clause) => {
                if !self.staged_json.is_empty() {
                    self.staged_json.extend_from_slice(&clause.json);
                    clause.json = mem::take(&mut self.staged_json).into();
                }
                self.open_content()?.put(Clause::from_wire(&clause)?);
            }
            Change::Remove(key) => self.open_content()?.remove(&ObjectKey::from_wire(Some(&key))?),
            Change::ReserveObject(key) => {
                self.open_unit()?.reserved.objects.insert(ObjectKey::from_wire(Some(&key))?);
            }
            Change::Terms(terms) => self.open_unit()?.terms = Some(terms.into()),
            Change::Staging(staging) => self.open_unit()?.staging = Some(staging),
            Change::ReserveResources(pattern) => self.open_unit()?.reserved.resources.push(pattern),
        }
        Ok(())
    }

    fn content(&self, id: &UnitId) -> Option<Unit> {
        self.units.get(id)?.content.clone()
    }

    fn open_unit(&mut self) -> Result<&mut KeptUnit, ProtocolError> {
        self.staged.last_mut().and_then(|statement| statement.unit.as_mut()).ok_or(ProtocolError::StrayDetail)
    }

    fn open_content(&mut self) -> Result<&mut Unit, ProtocolError> {
        let unit = self.open_unit()?;
        if unit.held {
            return Err(ProtocolError::StrayDetail);
        }
        unit.content.as_mut().ok_or(ProtocolError::StrayDetail)
    }

    fn commit(&mut self) -> Result<Commit, ProtocolError> {
        let staged = mem::take(&mut self.staged);
        if let Some(wrong) = staged.iter().find(|statement| !statement.keeps_its_promise()) {
            self.doubted.insert(wrong.id.clone());
            return Err(ProtocolError::DigestMismatch(wrong.id.clone()));
        }
        let enact = |Statement { id, unit, promised }| {
            if promised.is_some() || unit.is_none() {
                self.doubted.remove(&id);
            }
            let before = match unit {
                Some(unit) => self.units.insert(id.clone(), unit),
                None => self.units.remove(&id),
            };
            UnitChange { id, before }
        };
        Ok(staged.into_iter().map(enact).collect())
    }
}

impl Statement {
    fn keeps_its_promise(&self) -> bool {
        let content = self.unit.as_ref().and_then(|unit| unit.content.as_ref());
        self.promised.is_none_or(|promised| content.map(Unit::digest) == Some(promised))
    }
}
