//! Finds the objects that a change would write to the hub itself, as a root Delivery does. Those objects go on to
//! change what other clusters get.

use std::{collections::BTreeMap, sync::Arc};

use serde_json::Value;
use spokesync_hub_core::view::View;
use spokesync_proto::{Clause, DesiredState, ObjectKey, Unit};

use spokesync_render::yaml::Object as Manifest;

use super::retention::{is_retained, orphaned};

/// What the hub delivers to its own API server.
#[derive(Default)]
pub struct HubObjects {
    clauses: BTreeMap<ObjectKey, Clause>,
    desired: DesiredState,
}

#[derive(Default)]
pub struct Writes {
    pub applied: Vec<Manifest>,
    pub deleted: Vec<Manifest>,
}

impl HubObjects {
    /// Takes in the hub's present desired state, and returns what its agent would write to get there.
    pub fn advance(&mut self, view: View<'_>) -> Writes {
        let mut desired = DesiredState::new();
        for cluster in view.hub_clusters() {
            desired.extend(view.outcome(cluster));
        }
        // A unit that is held keeps what it has.
        for (id, directive) in &mut desired {
            if directive.unit.is_none() {
                Arc::make_mut(directive).unit = self.desired.get(id).and_then(|earlier| earlier.unit.clone());
            }
        }
        let clauses = desired.values().flat_map(|directive| &directive.unit).flat_map(Unit::clauses);
        let clauses = clauses.filter(|clause| !clause.is_hook());
        let clauses = BTreeMap::from_iter(clauses.map(|clause| (clause.key().clone(), clause.clone())));

        let is_written = |clause: &&Clause| match self.clauses.get(clause.key()) {
            Some(earlier) => !clause.create_only && earlier.manifest.digest() != clause.manifest.digest(),
            None => true,
        };
        let applied = clauses.values().filter(is_written).map(manifest).collect();
        let orphaned = orphaned(&self.desired, &desired);
        let deleted = self.clauses.values().filter(|clause| {
            let key = clause.key();
            !clauses.contains_key(key) && !orphaned.contains(key) && !is_retained(key, clause.manifest.json())
        });
        let deleted = deleted.map(manifest).collect();
        *self = Self { clauses, desired };
        Writes { applied, deleted }
    }
}

fn manifest(clause: &Clause) -> Manifest {
    let object = serde_json::from_slice::<Value>(clause.manifest.json()).unwrap_or_default();
    Manifest { place: clause.key().to_string(), object }
}
