//! The hub's end of a stream: turns the newest picture into what one agent has yet to hear.
//!
//! There is no queue of changes. A slow agent is simply compared with a later picture.

use std::{collections::BTreeMap, mem, sync::Arc};

use prost::Message;

use crate::{
    Digest, Directive, FRAME_TARGET_BYTES, ObjectKey, Picture, Reserved, Unit, UnitId,
    wire::{self, change::Change},
};

/// What an agent has been told.
pub struct Sender {
    units: BTreeMap<UnitId, Told>,
    /// `None` until the first picture is complete.
    orders: Option<wire::Orders>,
}

#[derive(Default)]
struct Told {
    /// Of the content that the agent has, by its own word or ours.
    digest: Option<Digest>,
    /// That content, if this stream has seen it.
    content: Option<Unit>,
    /// The last statement on this stream: whether it was a hold, and what it reserved.
    statement: Option<(bool, Arc<Reserved>)>,
}

/// One batch. It has no frames if the agent is up to date.
#[derive(Debug, Default)]
pub struct Update {
    pub frames: Vec<wire::HubFrame>,
    pub clauses: usize,
    pub withdrawn: Vec<UnitId>,
}

impl Sender {
    pub fn new(hello: &wire::Hello) -> Self {
        let told =
            |known: &wire::KnownUnit| Told { digest: Digest::from_wire(&known.digest), ..Told::default() };
        let units = hello.units.iter().map(|known| (known.unit.as_str().into(), told(known))).collect();
        Self { units, orders: None }
    }

    pub fn update(&mut self, picture: &Picture, orders: &wire::Orders) -> Update {
        let mut batch = Batch::default();
        self.units.retain(|id, _| {
            let wanted = picture.contains_key(id);
            if !wanted {
                batch.push(Change::Withdraw(id.to_string()));
                batch.update.withdrawn.push(id.clone());
            }
            wanted
        });
        for (id, directive) in picture {
            let nothing_to_hold = directive.unit.is_none() && directive.reserved.is_empty();
            if !nothing_to_hold || self.units.contains_key(id) {
                self.units.entry(id.clone()).or_default().tell(id, directive, &mut batch);
            }
        }
        let are_news = self.orders.replace(orders.clone()).as_ref() != Some(orders);
        batch.finish(are_news.then(|| orders.clone()))
    }

    /// Whether the agent has any business reporting on this unit.
    pub fn has_unit(&self, id: &UnitId) -> bool {
        self.units.contains_key(id)
    }

    /// Whether the agent has any business reporting this object's status.
    pub fn has_object(&self, key: &ObjectKey) -> bool {
        self.units.values().any(|told| {
            let sent = told.content.as_ref().and_then(|unit| unit.get(key));
            let held = matches!(&told.statement, Some((true, reserved)) if reserved.objects.contains(key));
            held || sent.is_some_and(|clause| clause.want_status)
        })
    }
}

impl Told {
    fn tell(&mut self, id: &UnitId, directive: &Directive, batch: &mut Batch) {
        let statement = Some((directive.unit.is_none(), directive.reserved.clone()));
        let same_content = directive.unit.as_ref().is_none_or(|unit| self.digest == Some(unit.digest()));
        if same_content && self.statement == statement {
            return;
        }
        self.statement = statement;
        match &directive.unit {
            None => batch.push(Change::Hold(id.to_string())),
            Some(unit) => {
                let base = if same_content { Some(unit) } else { self.content.as_ref() };
                let (digest, delta) = (unit.digest().to_wire(), base.is_some());
                batch.push(Change::Set(wire::SetUnit { unit: id.to_string(), digest, delta }));
                for (key, clause) in unit.changes_since(base.unwrap_or(&Unit::default())) {
                    batch.update.clauses += usize::from(clause.is_some());
                    batch.push(
                        clause.map_or_else(|| Change::Remove(key.to_wire()), |c| Change::Put(c.to_wire())),
                    );
                }
                self.digest = Some(unit.digest());
                self.content = Some(unit.clone());
            }
        }
        for key in &directive.reserved.objects {
            batch.push(Change::ReserveObject(key.to_wire()));
        }
        for pattern in &directive.reserved.resources {
            batch.push(Change::ReserveResources(pattern.clone()));
        }
    }
}

/// Cuts changes into frames by size.
#[derive(Default)]
struct Batch {
    update: Update,
    open: Vec<wire::Change>,
    open_bytes: usize,
}

impl Batch {
    fn push(&mut self, change: Change) {
        if self.open_bytes >= FRAME_TARGET_BYTES {
            self.close_frame(wire::HubFrame::default());
        }
        let change = wire::Change { change: Some(change) };
        self.open_bytes += change.encoded_len();
        self.open.push(change);
    }

    fn close_frame(&mut self, frame: wire::HubFrame) {
        self.open_bytes = 0;
        self.update.frames.push(wire::HubFrame { changes: mem::take(&mut self.open), ..frame });
    }

    fn finish(mut self, orders: Option<wire::Orders>) -> Update {
        if orders.is_some() || !self.open.is_empty() {
            self.close_frame(wire::HubFrame { commit: true, orders, ..wire::HubFrame::default() });
        }
        self.update
    }
}
