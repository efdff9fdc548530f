//! The pool of connections to one API server.
//!
//! A load balancer that forgets its connections tells neither end. Each would cost a whole deadline to find out, so the
//! first that is found dead has them all replaced, those of the watches too.

use std::sync::Arc;

use anyhow::anyhow;
use kube::{Client, Config};
use tokio::sync::watch;

use crate::client::first_line;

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

    /// Does nothing if `pool` has been replaced already.
    pub fn give_up(&self, pool: &Arc<Client>) {
        if Arc::ptr_eq(pool, &self.current())
            && let Ok(another) = self.another()
        {
            tracing::warn!("a connection to the API server is silent; opening new ones");
            self.pool.send_replace(another.current());
        }
    }

    /// Ends when the present pool is replaced.
    pub fn given_up(&self) -> impl Future<Output = ()> + use<> {
        let mut pools = self.pool.subscribe();
        async move { drop(pools.changed().await) }
    }
}
