//! Keeps the hub's CA and the hub's server certificate current, without a restart.

use std::{convert::Infallible, sync::Arc, time::Duration};

use k8s_openapi::api::core::v1::Secret;
use rustls::ServerConfig;
use spokesync_runtime::{
    Kube, Name, ResourceType,
    watch::{Query, WatchEvent, follow},
};
use tokio::{
    sync::{mpsc, watch},
    time::timeout,
};

use super::authority::{Authority, SECRET};

pub struct Keeper {
    pub authority: watch::Sender<Arc<Authority>>,
    pub tls: watch::Sender<Arc<ServerConfig>>,
    lifetime: Duration,
}

impl Keeper {
    pub fn new(authority: Authority, lifetime: Duration) -> anyhow::Result<Self> {
        let tls = watch::Sender::new(authority.server_config(lifetime)?);
        Ok(Self { authority: watch::Sender::new(Arc::new(authority)), tls, lifetime })
    }

    /// Watches the CA's Secret, and renews the server certificate. Returns only with an error.
    pub async fn run(&self, kube: &Kube, namespace: &str) -> anyhow::Result<Infallible> {
        let (sender, events) = mpsc::channel(1);
        let query = Query::one(ResourceType::of::<Secret>(), &Name::new(namespace, SECRET));
        tokio::select! {
            never = follow(kube.clone(), query, sender, |event| event) => Ok(never),
            result = self.renew(events) => result,
        }
    }

    async fn renew(&self, mut events: mpsc::Receiver<WatchEvent>) -> anyhow::Result<Infallible> {
        loop {
            if let Ok(Some(WatchEvent::Present(secret))) = timeout(self.lifetime / 3, events.recv()).await {
                match Authority::from_secret(&secret) {
                    Ok(new) if new.hub_id() != self.authority.borrow().hub_id() => {
                        anyhow::bail!(
                            "Secret {SECRET} is now another hub's; start the hub again to become that one"
                        )
                    }
                    Ok(new) => drop(self.authority.send_replace(Arc::new(new))),
                    Err(error) => tracing::warn!(%error, "keeping the CA that is in use"),
                }
            }
            let tls = self.authority.borrow().server_config(self.lifetime)?;
            self.tls.send_replace(tls);
        }
    }
}
