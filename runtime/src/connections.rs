//! The pool of connections to one API server.
//!
//! A load balancer that forgets its connections tells neither end. Finding out that a connection is dead takes a whole
//! deadline, so the first dead connection causes all connections to be replaced, including those of the watches.

use std::sync::Arc;

use anyhow::anyhow;
use kube::{Client, Config};
use tokio::sync::watch;

use crate::kubeconfig::first_line;

pub struct Connections {
    pub config: Config,
    pool: watch::Sender<Arc<Client>>,
}

impl Connections {
    pub fn new(config: Config) -> anyhow::Result<Self> {
        let pool = Client::try_from(config.clone()).map_err(|error| anyhow!(first_line(&error.into())))?;
        Ok(Self { config, pool: watch::Sender::new(pool.into()) })
    }

    pub fn another(&self) -> anyhow::Result<Self> {
        Self::new(self.config.clone())
    }

    pub fn current(&self) -> Arc<Client> {
        self.pool.borrow().clone()
    }

    /// Replaces `pool` by a new pool. Does nothing if `pool` has been replaced already.
    pub fn give_up(&self, pool: &Arc<Client>) {
        if Arc::ptr_eq(pool, &self.current())
            && let Ok(another) = self.another()
        {
            tracing::warn!("a connection to the API server is silent; opening new ones");
            self.pool.send_replace(another.current());
        }
    }

    /// Returns a future that completes when the current pool is replaced.
    pub fn given_up(&self) -> impl Future<Output = ()> + use<> {
        let mut pools = self.pool.subscribe();
        async move { drop(pools.changed().await) }
    }
}
