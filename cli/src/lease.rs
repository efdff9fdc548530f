//! Whether a hub is running, by its Lease.

use jiff::Timestamp;
use k8s_openapi::api::coordination::v1::Lease;
use spokesync_api::names::HUB_LEASE;
use spokesync_runtime::{
    Kube, Name, ResourceType,
    lease::{LEASE_DURATION, holder},
    watch::{Query, list_all},
};

/// The hub's Lease: in `usual`, or else in any namespace. `None` for who may not see it.
pub async fn find_lease(kube: &Kube, usual: &str) -> Option<(Name, Option<Lease>)> {
    let leases = ResourceType::of::<Lease>();
    let name = Name::new(usual, HUB_LEASE);
    let found = match kube.get(&leases, &name).await.ok()? {
        Some(lease) => vec![lease],
        None => list_all(kube, &Query::one(leases, &Name::global(HUB_LEASE))).await.ok()?,
    };
    let newest = found.into_iter().max_by_key(|lease| lease.revision());
    Some(newest.map_or((name, None), |lease| (lease.name.clone(), lease.decode().ok())))
}

/// For commands that show stored status.
pub async fn warn_without_hub(kube: &Kube, namespace: &str) {
    let Some((_, lease)) = find_lease(kube, namespace).await else { return };
    if !lease.is_some_and(|lease| is_held(&lease, Timestamp::now())) {
        eprintln!("No hub is running, so states are as they were last written.");
    }
}

/// Leaves room for this machine's clock to be off.
pub fn is_held(lease: &Lease, now: Timestamp) -> bool {
    let renewed = lease.spec.as_ref().and_then(|spec| spec.renew_time.as_ref());
    holder(lease).is_some()
        && renewed
            .is_some_and(|at| now.duration_since(at.0).as_secs_f64() < 4.0 * LEASE_DURATION.as_secs_f64())
}
