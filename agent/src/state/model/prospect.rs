//! Units that are only proposed, and what they would do.

use spokesync_proto::{
    Clause, ObjectKey, ProtocolError, Unit, UnitId,
    wire::{self, ContentTerms, Terms, prospect::Effect},
};

use crate::object::{Difference, Removal};

/// A unit as the hub would send it.
#[derive(Debug)]
pub struct Proposal {
    pub unit: UnitId,
    /// The content, or `None` if the unit is withdrawn.
    pub content: Option<Unit>,
    pub terms: Option<Terms>,
    pub owns: bool,
    /// The objects that the content lacks stay, as when the content is incomplete.
    pub keeps_dropped: bool,
    /// The proposal only bears on what the others would do. Its own effects are not asked for.
    pub is_background: bool,
}

/// What would happen to one object.
#[derive(Debug)]
pub struct Prospect {
    pub key: ObjectKey,
    pub effect: Effect,
    pub note: String,
    pub difference: Option<Difference>,
    pub is_confidential: bool,
}

impl Proposal {
    pub fn from_wire(proposal: wire::Proposal) -> Result<Self, ProtocolError> {
        let content: Result<Unit, _> = proposal.clauses.iter().map(Clause::from_wire).collect();
        Ok(Self {
            unit: proposal.unit.as_str().into(),
            content: if proposal.is_withdrawn { None } else { Some(content?) },
            terms: proposal.terms,
            owns: proposal.owns,
            keeps_dropped: proposal.keeps_dropped,
            is_background: false,
        })
    }

    pub fn content_terms(&self) -> Option<&ContentTerms> {
        self.terms.as_ref()?.content.as_ref()
    }

    pub fn get(&self, key: &ObjectKey) -> Option<&Clause> {
        self.content.as_ref()?.get(key)
    }

    pub fn clauses(&self) -> impl Iterator<Item = &Clause> {
        self.content.iter().flat_map(Unit::clauses)
    }
}

impl Prospect {
    pub fn new(key: &ObjectKey, effect: Effect, note: impl Into<String>) -> Self {
        Self { key: key.clone(), effect, note: note.into(), difference: None, is_confidential: false }
    }

    pub fn of_removal(key: &ObjectKey, removal: Removal, note: &str) -> Self {
        match removal {
            Removal::Delete => Self::new(key, Effect::Delete, note),
            Removal::DeleteIfEmpty => Self::new(key, Effect::Delete, "unless it holds objects of others"),
            Removal::Release(why) => Self::new(key, Effect::Leave, why.explanation()),
        }
    }
}
