//! The hub's end of a stream: turns the newest picture into what one agent has yet to hear.
//!
//! There is no queue of changes. A slow agent is simply compared with a later picture.

use std::{collections::BTreeMap, sync::Arc};

use crate::{
    Digest, Directive, Frames, ObjectKey, Picture, Reserved, Unit, UnitId,
    wire::{self, change::Change},
};

/// What an agent has been told.
pub struct Sender {
    units: BTreeMap<UnitId, Told>,
    /// `None` until the first picture is complete.
    orders: Option<wire::Orders>,
}

#[derive(Clone, Debug, Default)]
struct Told {
    /// Of the content that the agent has, by its own word or ours.
    digest: Option<Digest>,
    /// That content, if this stream has seen it.
    content: Option<Unit>,
    /// The last statement on this stream: whether it was a hold, and what it reserved.
    statement: Option<(bool, Arc<Reserved>)>,
    terms: Option<Arc<wire::Terms>>,
}

/// One batch. It has no frames if the agent is up to date.
#[derive(Debug, Default)]
pub struct Update {
    pub frames: Frames,
    pub clauses: usize,
    pub withdrawn: Vec<UnitId>,
    /// What the agent had been told before.
    earlier_units: Vec<(UnitId, Option<Told>)>,
    earlier_orders: Option<wire::Orders>,
}

impl Sender {
    pub fn new(hello: &wire::Hello) -> Self {
        let told =
            |known: &wire::KnownUnit| Told { digest: Digest::from_wire(&known.digest), ..Told::default() };
        let units = hello.units.iter().map(|known| (known.unit.as_str().into(), told(known))).collect();
        Self { units, orders: None }
    }

    pub fn update(&mut self, picture: &Picture, orders: &wire::Orders) -> Update {
        let mut batch = Update::default();
        for (id, told) in self.units.extract_if(.., |id, _| !picture.contains_key(id)) {
            batch.frames.push(Change::Withdraw(id.to_string()));
            batch.withdrawn.push(id.clone());
            batch.earlier_units.push((id, Some(told)));
        }
        for (id, directive) in picture {
            let earlier = self.units.get(id);
            let nothing_to_hold =
                directive.unit.is_none() && directive.reserved.is_empty() && directive.terms.is_none();
            if earlier.map_or(!nothing_to_hold, |told| !told.covers(directive)) {
                batch.earlier_units.push((id.clone(), earlier.cloned()));
                self.units.entry(id.clone()).or_default().tell(id, directive, &mut batch);
            }
        }
        batch.earlier_orders = self.orders.replace(orders.clone());
        batch.frames.orders = (batch.earlier_orders.as_ref() != Some(orders)).then(|| orders.clone());
        batch
    }

    /// Undoes the last update, of which no frame may have gone out.
    pub fn take_back(&mut self, update: Update) {
        self.orders = update.earlier_orders;
        for (id, earlier) in update.earlier_units {
            match earlier {
                Some(told) => self.units.insert(id, told),
                None => self.units.remove(&id),
            };
        }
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
    fn has_content(&self, unit: &Unit) -> bool {
        self.digest == Some(unit.digest())
    }

    fn covers(&self, Directive { unit, reserved, terms }: &Directive) -> bool {
        unit.as_ref().is_none_or(|unit| self.has_content(unit))
            && self.terms == *terms
            && self.statement.as_ref().is_some_and(|told| (told.0, &told.1) == (unit.is_none(), reserved))
    }

    fn tell(&mut self, id: &UnitId, directive: &Directive, batch: &mut Update) {
        self.statement = Some((directive.unit.is_none(), directive.reserved.clone()));
        match &directive.unit {
            None => batch.frames.push(Change::Hold(id.to_string())),
            Some(unit) => {
                let base = if self.has_content(unit) { Some(unit) } else { self.content.as_ref() };
                let (digest, delta) = (unit.digest().to_wire(), base.is_some());
                batch.frames.push(Change::Set(wire::SetUnit { unit: id.to_string(), digest, delta }));
                for (key, clause) in unit.changes_since(base.unwrap_or(&Unit::default())) {
                    batch.clauses += usize::from(clause.is_some());
                    match clause {
                        Some(clause) => batch.frames.put(clause.clone()),
                        None => batch.frames.push(Change::Remove(key.to_wire())),
                    }
                }
                self.digest = Some(unit.digest());
                self.content = Some(unit.clone());
            }
        }
        self.terms = directive.terms.clone();
        self.terms.iter().for_each(|terms| batch.frames.push(Change::Terms(wire::Terms::clone(terms))));
        for key in &directive.reserved.objects {
            batch.frames.push(Change::ReserveObject(key.to_wire()));
        }
        for pattern in &directive.reserved.resources {
            batch.frames.push(Change::ReserveResources(pattern.clone()));
        }
    }
}
