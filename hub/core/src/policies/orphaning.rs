//! `kubectl delete --cascade=orphan` leaves a policy's Binding to be delivered as written. That Binding may lag behind
//! the policy, and delivering it would then delete the objects that it does not list yet. So the policy's last
//! selection is written to the Binding first, and the unit is frozen until then.

use std::collections::BTreeMap;

use super::{binding_spec::WantedSpec, compile::Records};
use crate::model::BindingName;

/// The finalizer that the API server puts on an object that is deleted without its dependents.
const ORPHAN_FINALIZER: &str = "orphan";

#[derive(Default)]
pub struct OrphanedSelections {
    all: BTreeMap<BindingName, OrphanedSelection>,
}

enum OrphanedSelection {
    /// The policy is being deleted without its Binding.
    Announced,
    /// The policy has gone, and its Binding has yet to be written.
    Due { wanted: WantedSpec, binding_uid: Option<String> },
}

impl OrphanedSelections {
    /// The spec that has yet to be written to the Binding, if its policy has gone and left it behind.
    pub fn due(&self, name: &str) -> Option<&WantedSpec> {
        match self.all.get(name)? {
            OrphanedSelection::Due { wanted, .. } => Some(wanted),
            OrphanedSelection::Announced => None,
        }
    }

    pub fn is_announced(&self, name: &str) -> bool {
        matches!(self.all.get(name), Some(OrphanedSelection::Announced))
    }

    /// Follows a change to the policy or the Binding of this name. `last_selection` is what the policy selected. It is
    /// given only when the policy has just gone and `is_announced` was true.
    pub fn update(&mut self, name: &BindingName, records: Records<'_>, last_selection: Option<WantedSpec>) {
        let uid = records.binding.map(|binding| binding.uid.clone());
        let earlier = self.all.remove(name);
        if let Some(policy) = records.policy {
            if policy.deleting && (earlier.is_some() || policy.has_finalizer(ORPHAN_FINALIZER)) {
                self.all.insert(name.clone(), OrphanedSelection::Announced);
            }
            return;
        }
        let wanted = match earlier {
            Some(OrphanedSelection::Announced) => last_selection,
            Some(OrphanedSelection::Due { wanted, binding_uid }) if binding_uid == uid => Some(wanted),
            _ => None,
        };
        if let Some(wanted) = wanted
            && records.binding.is_none_or(|binding| binding.spec.as_ref() != Ok(&wanted.spec))
        {
            self.all.insert(name.clone(), OrphanedSelection::Due { wanted, binding_uid: uid });
        }
    }
}
