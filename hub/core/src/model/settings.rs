//! What the core is given besides its inputs: its settings, and the current time.

use std::{sync::Arc, time::Instant};

use ipnet::IpNet;
use jiff::Timestamp;
use spokesync_render::{Limits, fetch::Reach, render::Sandbox};
use spokesync_runtime::survey::Packaging;

#[derive(Clone, Default)]
pub struct Settings {
    /// The hub's own namespace.
    pub namespace: String,
    /// Where this process listens, as others reach it.
    pub address: String,
    /// Where users reach the console, if the hub serves one.
    pub console_url: Option<String>,
    /// The hub's ID. It salts the digests in status, so that they reveal nothing about a Secret.
    pub hub_id: String,
    /// The UID of the cluster whose API server the hub uses.
    pub cluster_uid: Option<String>,
    /// Identifies this installation of the hub. It changes when the hub's CRDs are recreated.
    pub installation: String,
    pub deletion_brake: u64,
    pub packaging: Packaging,
    pub limits: Limits,
    /// The loopback and link-local networks that tenants may reach, as exceptions to the ban on such addresses.
    pub tenant_networks: Arc<[IpNet]>,
    /// Where the templates of a render run. See `Recipe::sandbox`.
    pub sandbox: Option<Arc<Sandbox>>,
    /// Whether the core proceeds as if its writes had been stored. A preview needs this, as its writes are dropped.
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

/// The current time. Durations are measured on `instant`, and `wall` is used only for timestamps.
#[derive(Clone, Copy, Debug)]
pub struct Now {
    pub instant: Instant,
    pub wall: Timestamp,
}
