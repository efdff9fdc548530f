//! Tells from the hub's Lease whether a hub is running.

use jiff::Timestamp;
use k8s_openapi::api::coordination::v1::Lease;
use spokesync_api::names::HUB_LEASE;
use spokesync_runtime::{
    Kube, Name, ResourceType,
    lease::{LEASE_DURATION, holder},
    watch::{Query, list_all},
};

/// Finds the hub's Lease in the namespace `usual`, or else in any namespace. Returns the Lease's name, and the Lease if
/// it exists. Returns `None` if it cannot be read, as when the user may not see it.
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

/// Warns if no hub is running. It is for commands that show stored status, which may then be out of date.
pub async fn warn_without_hub(kube: &Kube, namespace: &str) {
    let Some((_, lease)) = find_lease(kube, namespace).await else { return };
    if !lease.is_some_and(|lease| is_held(&lease, Timestamp::now())) {
        eprintln!("No hub is running, so states are as they were last written.");
    }
}

/// Whether the Lease has a holder and was renewed recently. The margin is wide, as this machine's clock may be off.
pub fn is_held(lease: &Lease, now: Timestamp) -> bool {
    let renewed = lease.spec.as_ref().and_then(|spec| spec.renew_time.as_ref());
    holder(lease).is_some()
        && renewed
            .is_some_and(|at| now.duration_since(at.0).as_secs_f64() < 4.0 * LEASE_DURATION.as_secs_f64())
}
