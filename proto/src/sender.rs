//! The hub's end of a stream: turns the newest desired state into what one agent has yet to hear.
//!
//! There is no queue of changes. A slow agent is simply compared with a later desired state.

use std::{borrow::Cow, collections::BTreeMap, sync::Arc};

use crate::{
    Clause, DesiredState, Digest, Directive, Frames, ObjectKey, Unit, UnitId,
    wire::{self, change::Change, staging::Gate},
};

/// What an agent has been told.
pub struct Sender {
    units: BTreeMap<UnitId, Told>,
    /// The orders that were last sent, or `None` until the first desired state is complete.
    orders: Option<wire::Orders>,
}

#[derive(Clone, Debug, Default)]
struct Told {
    /// The digest of the content that the agent has, as its `Hello` reported it or as this stream last set it.
    digest: Option<Digest>,
    /// Whether this stream has told the agent to revert. If not, an agent without a `digest` has no content.
    has_reverted: bool,
    /// The directive that has set the content which the agent has, if this stream has seen that content.
    last_set: Option<Arc<Directive>>,
    /// The last statement about the unit that was sent on this stream.
    statement: Option<Arc<Directive>>,
}

/// One batch of changes for an agent. It has no frames if the agent is up to date.
#[derive(Debug, Default)]
pub struct Update {
    pub frames: Frames,
    pub clauses: usize,
    pub withdrawn: Vec<UnitId>,
    /// What the agent had been told before this batch, so that `take_back` can restore it.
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

    pub fn update(&mut self, desired: &DesiredState, orders: &wire::Orders) -> Update {
        let mut batch = Update::default();
        let mut news = Vec::new();
        let mut known = self.units.iter().peekable();
        for (id, directive) in desired {
            while let Some((unwanted, _)) = known.next_if(|(other, _)| *other < id) {
                batch.withdrawn.push(unwanted.clone());
            }
            let is_news = match known.next_if(|(other, _)| *other == id) {
                Some((_, told)) => told.statement.as_ref() != Some(&*told.narrow(directive)),
                None => !has_nothing_to_hold(directive),
            };
            if is_news {
                news.push((id, directive));
            }
        }
        batch.withdrawn.extend(known.map(|(unwanted, _)| unwanted.clone()));

        for id in &batch.withdrawn {
            batch.frames.push(Change::Withdraw(id.to_string()));
            batch.earlier_units.push((id.clone(), self.units.remove(id)));
        }
        for (id, directive) in news {
            // The key is replaced too, so that all streams share the desired state's copy of the ID.
            let earlier = self.units.remove(id);
            let mut told = earlier.clone().unwrap_or_default();
            told.tell(id, directive, &mut batch);
            self.units.insert(id.clone(), told);
            batch.earlier_units.push((id.clone(), earlier));
        }
        batch.earlier_orders = self.orders.replace(orders.clone());
        if batch.earlier_orders.as_ref() != Some(orders) {
            batch.frames.orders = Some(orders.clone());
        }
        batch
    }

    /// Undoes the last update. None of its frames may have been sent.
    pub fn take_back(&mut self, update: Update) {
        self.orders = update.earlier_orders;
        for (id, earlier) in update.earlier_units {
            match earlier {
                Some(told) => self.units.insert(id, told),
                None => self.units.remove(&id),
            };
        }
    }

    /// The shared copy of a unit's ID, if the agent is entitled to report on that unit.
    pub fn unit_id(&self, id: &str) -> Option<&UnitId> {
        self.units.get_key_value(id).map(|(id, _)| id)
    }

    /// Whether the agent is entitled to report this object's status.
    pub fn has_object(&self, key: &ObjectKey) -> bool {
        self.units.values().any(|told| {
            let sent = told.content().and_then(|unit| unit.get(key));
            let hold = told.statement.as_ref().filter(|directive| content_to_set(directive).is_none());
            let is_held = hold.is_some_and(|directive| {
                directive.reserved.objects.contains(key)
                    || directive.unit.as_ref().is_some_and(|unit| unit.get(key).is_some())
            });
            is_held || sent.is_some_and(|clause| clause.want_status)
        })
    }
}

fn set_unit(id: &UnitId, digest: Digest, delta: bool, directive: &Directive) -> Change {
    let Directive { owns, revision, .. } = *directive;
    Change::Set(wire::SetUnit { unit: id.to_string(), digest: digest.to_wire(), delta, owns, revision })
}

fn has_nothing_to_hold(directive: &Directive) -> bool {
    directive.digest().is_none()
        && directive.reserved.is_empty()
        && directive.terms.is_none()
        && directive.staging.is_none()
}

fn is_open(directive: &Directive) -> bool {
    directive.staging.is_none_or(|staging| staging.gate() == Gate::Open)
}

fn content_to_set(directive: &Directive) -> Option<&Unit> {
    if is_open(directive) { directive.unit.as_ref() } else { None }
}

impl Told {
    fn content(&self) -> Option<&Unit> {
        self.last_set.as_ref()?.unit.as_ref()
    }

    fn has_content(&self, unit: &Unit) -> bool {
        self.digest == Some(unit.digest())
    }

    /// Opens a closed gate if the agent already has the content behind it, since there is then nothing to withhold.
    /// Only the stream knows for certain what the agent has, as a report may be older than what has been sent since.
    fn narrow<'a>(&self, directive: &'a Arc<Directive>) -> Cow<'a, Arc<Directive>> {
        let agent_has_content = self.digest.is_some() && self.digest == directive.digest();
        match directive.staging {
            Some(staging) if agent_has_content && staging.gate() == Gate::Closed => {
                let opened = wire::Staging { gate: Gate::Open.into(), ..staging };
                Cow::Owned(Directive { staging: Some(opened), ..Directive::clone(directive) }.into())
            }
            _ => Cow::Borrowed(directive),
        }
    }

    fn tell(&mut self, id: &UnitId, directive: &Arc<Directive>, batch: &mut Update) {
        let directive = self.narrow(directive).into_owned();
        let staging = directive.staging;
        if staging.is_some_and(|staging| staging.gate() == Gate::Revert) {
            self.digest = None;
            self.last_set = None;
            self.has_reverted = true;
        }
        let mut terms = directive.terms.as_deref().cloned();
        // After an order to revert, only the agent's own report says which content it has.
        let may_have = |digest: &Digest| self.digest.map_or(self.has_reverted, |told| told == *digest);
        let confirmed = directive.confirmed.filter(|digest| is_open(&directive) && may_have(digest));
        match (content_to_set(&directive), confirmed) {
            (Some(unit), _) => self.set(id, unit, &directive, batch),
            (None, Some(digest)) => {
                batch.frames.push(set_unit(id, digest, true, &directive));
                self.digest = Some(digest);
            }
            (None, None) => {
                batch.frames.push(Change::Hold(id.to_string()));
                if let Some(terms) = &mut terms {
                    terms.content = None;
                    terms.departs = false;
                }
                // The new objects behind the gate are reserved, because they may be moving to this unit from another.
                let is_new = |key: &&ObjectKey| self.content().is_none_or(|had| had.get(key).is_none());
                // A reservation binds all owners, and a tenant must not be able to do that.
                let is_a_tenants = terms.as_ref().is_some_and(|terms| !terms.identity.is_empty());
                if !is_a_tenants && let Some(withheld) = &directive.unit {
                    for key in withheld.clauses().map(Clause::key).filter(is_new) {
                        batch.frames.push(Change::ReserveObject(key.to_wire()));
                    }
                }
            }
        }
        if let Some(terms) = terms {
            batch.frames.push(Change::Terms(terms));
        }
        if let Some(staging) = staging {
            batch.frames.push(Change::Staging(staging));
        }
        for key in &directive.reserved.objects {
            batch.frames.push(Change::ReserveObject(key.to_wire()));
        }
        for pattern in &directive.reserved.resources {
            batch.frames.push(Change::ReserveResources(pattern.clone()));
        }
        self.statement = Some(directive);
    }

    fn set(&mut self, id: &UnitId, unit: &Unit, directive: &Arc<Directive>, batch: &mut Update) {
        let base = if self.has_content(unit) { Some(unit) } else { self.content() };
        batch.frames.push(set_unit(id, unit.digest(), base.is_some(), directive));
        for (key, clause) in unit.changes_since(base.unwrap_or(&Unit::default())) {
            batch.clauses += usize::from(clause.is_some());
            match clause {
                Some(clause) => batch.frames.put(clause.clone()),
                None => batch.frames.push(Change::Remove(key.to_wire())),
            }
        }
        self.digest = Some(unit.digest());
        self.last_set = Some(directive.clone());
    }
}
