//! Each Binding's placement as a unit, and what the hub may therefore say of it.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use spokesync_proto::{Clause, Directive, ObjectKey, Reserved, Unit};

use crate::resolve::{Placement, Resolver};

/// One Binding's unit, shared by all its destinations.
pub struct BindingUnit {
    unit: Unit,
    /// Selected objects whose body is being fetched.
    awaited: BTreeSet<ObjectKey>,
    /// Selected objects that cannot be delivered, and why.
    undeliverable: BTreeMap<ObjectKey, String>,
    pub directive: Directive,
    /// The unit is held for the moment that it takes to read what it needs.
    pub loading: bool,
    /// What keeps the unit from being all that the Binding asks for.
    pub errors: Vec<String>,
}

impl Default for BindingUnit {
    fn default() -> Self {
        Self {
            unit: Unit::default(),
            awaited: BTreeSet::new(),
            undeliverable: BTreeMap::new(),
            directive: Directive::hold(Reserved::everything()),
            loading: true,
            errors: Vec::new(),
        }
    }
}

impl BindingUnit {
    pub fn unit(&self) -> &Unit {
        &self.unit
    }

    pub fn update_object(&mut self, key: &ObjectKey, placement: &Placement, resolver: &Resolver) {
        self.awaited.remove(key);
        self.undeliverable.remove(key);
        self.unit.remove(key);
        let Some(modulation) = placement.objects.get(key) else { return };
        match resolver.catalog().body(key).map(|body| &body.manifest) {
            Some(Ok(manifest)) => self.unit.put(Clause {
                manifest: manifest.clone(),
                create_only: modulation.create_only,
                want_status: modulation.returns_status() && !key.kind.is_namespace() && !key.kind.is_crd(),
            }),
            Some(Err(cause)) => drop(self.undeliverable.insert(key.clone(), cause.clone())),
            None => drop(self.awaited.insert(key.clone())),
        }
    }

    /// Decides between set and hold, after any number of updates. Returns whether that changed
    /// what clusters are told.
    pub fn conclude(&mut self, placement: &Placement, resolver: &Resolver, frozen: bool) -> bool {
        let gaps = resolver.gaps(placement);
        let kinds = &resolver.catalog().kinds;
        let is_on_its_way = |key: &ObjectKey| kinds.get(&key.kind).is_some_and(|kind| kind.error().is_none());
        self.loading = gaps.loading || self.awaited.iter().any(is_on_its_way);

        let directive = if self.loading {
            // Half a unit could arrive without the Namespace or CRD that must precede it.
            Directive::hold(Reserved::everything())
        } else if frozen {
            Directive::hold(Reserved {
                objects: placement.objects.keys().cloned().collect(),
                resources: gaps.unknown,
            })
        } else {
            let objects = self.awaited.iter().chain(self.undeliverable.keys()).cloned().collect();
            Directive {
                unit: Some(self.unit.clone()),
                reserved: Arc::new(Reserved { objects, resources: gaps.unknown }),
            }
        };
        self.errors = gaps.errors;
        self.errors
            .extend(self.undeliverable.iter().map(|(key, cause)| format!("{key} is not delivered: {cause}")));

        let changed = directive != self.directive;
        if changed {
            self.directive = directive;
        }
        changed
    }
}
