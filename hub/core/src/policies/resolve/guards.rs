//! Policies do not select objects in a tenant's namespace unless they name that namespace. This guard is stored as a
//! label on the Namespace, so it outlasts the TenantGrant, and stays until an operator removes the label.

use spokesync_api::names::label::TENANT_SINCE;
use spokesync_proto::{GroupKind, ObjectKey};

use super::{Resolver, catalog::Entry};

/// How far the hub's clock may be behind the clock of its API server.
const SKEW_SECONDS: i64 = 300;

/// The guard of a namespace that is a tenant's, or whose label has yet to be stored.
pub struct Guard {
    since: i64,
    is_a_tenant: bool,
}

impl Resolver {
    fn stored_guard(&self, namespace: &str) -> Option<i64> {
        let since = self.catalog.namespace_labels(namespace)?.get(TENANT_SINCE)?;
        Some(since.parse().unwrap_or(i64::MAX))
    }

    /// Since when the namespace has been guarded, in Unix seconds, or `None` if it is not guarded.
    fn guard(&self, namespace: &str) -> Option<i64> {
        self.stored_guard(namespace).or_else(|| Some(self.guards.get(namespace)?.since))
    }

    pub fn is_guarded(&self, namespace: &str) -> bool {
        self.guard(namespace).is_some()
    }

    /// Whether some policy may have delivered the object before its namespace was guarded. If the object is younger
    /// than the guard, not even its name may reach a cluster.
    pub(super) fn predates_guard(&self, key: &ObjectKey) -> bool {
        let times = self.guard(&key.namespace).zip(self.catalog.entry(key));
        times.is_some_and(|(since, entry)| entry.created <= since.saturating_add(SKEW_SECONDS))
    }

    /// The Namespace and the value for its guard label, if that label has yet to be stored.
    pub fn unstored_guard(&self, namespace: &str) -> Option<(&Entry, i64)> {
        if self.stored_guard(namespace).is_some() {
            return None;
        }
        let guard = self.guards.get(namespace)?;
        Some((self.catalog.entry(&GroupKind::namespace().object("", namespace))?, guard.since))
    }

    pub fn set_tenant(&mut self, namespace: &str, is_a_tenant: bool, now: i64) {
        let before = self.guard(namespace);
        if let Some(guard) = self.guards.get_mut(namespace) {
            guard.is_a_tenant = is_a_tenant;
        } else if is_a_tenant {
            self.guards.insert(namespace.into(), Guard { since: before.unwrap_or(now), is_a_tenant });
        }
        self.review_guard(namespace, before.is_some());
    }

    /// Follows a change to the Namespace or its TenantGrants. It asks for the guard label if that is missing, and
    /// matches the namespace's objects again if the guard has begun or ended.
    pub(super) fn review_guard(&mut self, namespace: &str, was_guarded: bool) {
        let is_unstored = self.unstored_guard(namespace).is_some();
        if is_unstored {
            self.changes.unstored_guards.insert(namespace.into());
        } else if self.guards.get(namespace).is_some_and(|guard| !guard.is_a_tenant) {
            self.guards.remove(namespace);
        }
        if self.is_guarded(namespace) != was_guarded {
            self.rematch_inside(namespace, |_| true);
        }
    }
}
