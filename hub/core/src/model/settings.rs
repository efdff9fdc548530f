//! What the core is told from outside, besides its inputs.

use std::{sync::Arc, time::Instant};

use ipnet::IpNet;
use jiff::Timestamp;
use spokesync_render::{Limits, fetch::Reach, render::Sandbox};
use spokesync_runtime::survey::Packaging;

#[derive(Default)]
pub struct Settings {
    /// The hub's own namespace.
    pub namespace: String,
    /// Salts the digests in status, so that they give away nothing of a Secret.
    pub hub_id: String,
    /// The UID of the cluster whose API server the hub uses.
    pub cluster_uid: Option<String>,
    /// Changes when the hub's CRDs are created anew.
    pub installation: String,
    pub deletion_brake: u64,
    pub packaging: Packaging,
    pub limits: Limits,
    /// The loopback and link-local addresses that tenants may reach all the same.
    pub tenant_networks: Arc<[IpNet]>,
    /// See `Recipe::sandbox`.
    pub sandbox: Option<Arc<Sandbox>>,
    /// The core goes on as if its writes were stored. A preview needs this, as its writes are dropped.
    pub assumes_writes: bool,
}

impl Settings {
    pub fn is_system(&self, namespace: &str) -> bool {
        namespace == self.namespace
    }

    /// Which addresses the Sources and Clusters of this namespace may lead to.
    pub fn reach(&self, namespace: &str) -> Reach {
        if self.is_system(namespace) { Reach::Anywhere } else { Reach::Tenant(self.tenant_networks.clone()) }
    }
}

/// Durations are measured on `instant`. `wall` only goes into timestamps.
#[derive(Clone, Copy, Debug)]
pub struct Now {
    pub instant: Instant,
    pub wall: Timestamp,
}
