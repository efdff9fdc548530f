//! Which objects an agent leaves in place when they are no longer sent, as far as the hub can tell.

use std::collections::BTreeSet;

use serde::Deserialize;
use spokesync_agent::object::holds_data;
use spokesync_api::{marks::Marks, names::annotation};
use spokesync_proto::{Clause, DesiredState, ObjectKey, Unit};

/// Whether the labels and annotations of an object, in JSON, demand or forbid its deletion.
pub fn prune_mark(object: &[u8]) -> Option<bool> {
    #[derive(Deserialize)]
    struct Head {
        metadata: Marks,
    }
    let marks = serde_json::from_slice::<Head>(object).ok()?.metadata;
    if marks.forbid_deletion() {
        Some(false)
    } else {
        Some(marks.annotation(annotation::PRUNE)? == "enabled")
    }
}

pub fn is_retained(key: &ObjectKey, object: &[u8]) -> bool {
    prune_mark(object).map_or(holds_data(&key.kind), |is_pruned| !is_pruned)
}

/// The objects of the units that are withdrawn and have `deletionPolicy: Orphan`.
pub fn orphaned<'a>(old: &'a DesiredState, new: &DesiredState) -> BTreeSet<&'a ObjectKey> {
    let withdrawn = old.iter().filter(|(id, _)| !new.contains_key(*id)).map(|(_, directive)| directive);
    let orphaning = withdrawn.filter(|directive| directive.terms.as_ref().is_some_and(|terms| terms.orphans));
    orphaning.flat_map(|directive| &directive.unit).flat_map(Unit::clauses).map(Clause::key).collect()
}
