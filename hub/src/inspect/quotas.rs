//! How many questions may be open at once. The hub's namespace has room of its own, which tenants cannot take.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, PoisonError},
};

use spokesync_api::names::ClusterName;
use spokesync_proto::inspect::MAX_OPEN_QUESTIONS;

#[derive(Clone, PartialEq, Eq, Hash)]
enum Asker {
    System,
    AllTenants,
    Tenant(String),
}

/// An asker's questions to one cluster, or to all.
type Pool = (Asker, Option<ClusterName>);

#[derive(Clone, Default)]
pub struct Quotas(Arc<Mutex<HashMap<Pool, usize>>>);

/// Counts one question for as long as it is kept.
pub struct Share {
    quotas: Quotas,
    pools: Vec<Pool>,
}

fn limit((asker, cluster): &Pool) -> usize {
    match (asker, cluster) {
        (Asker::System | Asker::AllTenants, Some(_)) => MAX_OPEN_QUESTIONS / 2,
        (Asker::System | Asker::AllTenants, None) => 1024,
        (Asker::Tenant(_), Some(_)) => 16,
        (Asker::Tenant(_), None) => 256,
    }
}

impl Quotas {
    /// Returns `None` if one more question would be too many.
    pub fn take(&self, tenant: Option<&str>, cluster: &ClusterName) -> Option<Share> {
        let askers = match tenant {
            Some(namespace) => vec![Asker::AllTenants, Asker::Tenant(namespace.into())],
            None => vec![Asker::System],
        };
        let both = |asker: Asker| [(asker.clone(), None), (asker, Some(cluster.clone()))];
        let pools = Vec::from_iter(askers.into_iter().flat_map(both));
        let mut counts = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if pools.iter().any(|pool| counts.get(pool).is_some_and(|count| *count >= limit(pool))) {
            return None;
        }
        for pool in &pools {
            *counts.entry(pool.clone()).or_default() += 1;
        }
        Some(Share { quotas: self.clone(), pools })
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        let mut counts = self.quotas.0.lock().unwrap_or_else(PoisonError::into_inner);
        for pool in self.pools.drain(..) {
            if let Some(count @ 2..) = counts.remove(&pool) {
                counts.insert(pool, count - 1);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tenants_that_take_all_they_can_leave_the_hubs_namespace_its_room() {
        let (quotas, oslo) = (Quotas::default(), "oslo".parse().unwrap());
        let take_all = |tenant| Vec::from_iter(std::iter::from_fn(|| quotas.take(tenant, &oslo)).take(1000));
        let taken = ["a", "b", "c", "d", "e"].map(|tenant| take_all(Some(tenant)));
        assert_eq!(taken.each_ref().map(Vec::len), [16, 16, 16, 16, 0]);
        assert_eq!(take_all(None).len(), 64);
        drop(taken);
        assert!(quotas.0.lock().unwrap().is_empty());
    }
}
