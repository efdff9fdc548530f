//! `kubectl delete --cascade=orphan` leaves a policy's Binding to be delivered as written. That Binding
//! may be behind, and taking it at its word would delete what it has yet to list. So the policy's last
//! selection is written to it first, and is frozen until then.

use super::Hub;
use crate::{BindingName, status::binding_spec::WantedSpec};

/// What the API server puts on an object that is deleted without its dependents.
const ORPHAN_FINALIZER: &str = "orphan";

pub enum Bequest {
    /// The policy is being deleted in that way.
    Announced,
    /// With the UID of its Binding, if it had one yet.
    Due(WantedSpec, Option<String>),
}

impl Hub {
    pub(super) fn bequest(&self, name: &str) -> Option<&WantedSpec> {
        match self.bequests.get(name)? {
            Bequest::Due(wanted, _) => Some(wanted),
            Bequest::Announced => None,
        }
    }

    /// One that may lack something counts as cut, and so stays frozen.
    fn last_selection(&self, name: &BindingName) -> Option<WantedSpec> {
        let (mut wanted, gaps) =
            (self.wanted_spec(name)?, self.resolver.gaps(self.resolver.placement(name)?));
        wanted.truncated |= gaps.loading || !gaps.errors.is_empty();
        Some(wanted)
    }

    /// Must come before the rule changes.
    pub(super) fn update_bequest(&mut self, name: &BindingName) {
        let (earlier, stored) = (self.bequests.remove(name), self.bindings.get(name));
        let uid = stored.map(|binding| binding.uid.clone());
        let bequest = match (self.policies.get(name), earlier) {
            (Some(policy), earlier) => {
                let is_orphaning =
                    earlier.is_some() || policy.finalizers.iter().any(|f| f == ORPHAN_FINALIZER);
                (policy.deleting && is_orphaning).then_some(Bequest::Announced)
            }
            (None, Some(Bequest::Announced)) => {
                self.last_selection(name).map(|wanted| Bequest::Due(wanted, uid.clone()))
            }
            (None, due) => due,
        };
        let is_open = |bequest: &Bequest| match bequest {
            Bequest::Announced => true,
            Bequest::Due(wanted, heir) => {
                *heir == uid && stored.is_none_or(|stored| stored.spec.as_ref() != Ok(&wanted.spec))
            }
        };
        self.bequests.extend(bequest.filter(is_open).map(|bequest| (name.clone(), bequest)));
    }
}
