//! The agent for the hub's own API server, which the leader runs for a WorkloadCluster with `spec.builtIn`. It joins
//! and connects like any other agent, so all that holds for a cluster holds for the hub too.

use std::{convert::Infallible, net::SocketAddr, time::Duration};

use jiff::Timestamp;
use spokesync_agent::{Access, Assignment, link::TokenSource};
use spokesync_api::names::{ClusterName, label};
use spokesync_proto::HubAddress;
use spokesync_runtime::{Backoff, Kube};

use crate::{
    join::{Grant, replace_token},
    shell::EngineHandle,
};

const TOKEN_LIFETIME: Duration = Duration::from_mins(10);

pub struct BuiltInAgent<'a> {
    pub kube: &'a Kube,
    pub namespace: &'a str,
    /// The address that the hub listens on.
    pub listener: SocketAddr,
    /// See `link::standby::seat`.
    pub seat: &'a str,
    pub access: Access,
    pub engine: EngineHandle,
}

impl BuiltInAgent<'_> {
    /// Runs the agent for as long as a WorkloadCluster asks for it.
    pub async fn keep_running(self) -> Infallible {
        self.engine.warm().await;
        let mut wanted = self.engine.built_in_clusters();
        let mut backoff = Backoff::jittered(Duration::from_millis(100), Duration::from_mins(1));
        let mut has_failed = false;
        loop {
            let cluster = wanted.borrow_and_update().first().cloned();
            let attempt = async {
                let Some(cluster) = cluster else { return std::future::pending().await };
                // An agent that fails has lost its identity, as after a restore from a backup.
                let needs_a_token = has_failed || !self.engine.identities().borrow().contains_key(&cluster);
                if let Err(error) = self.run(cluster, needs_a_token).await {
                    tracing::warn!(error = %format_args!("{error:#}"), "the built-in agent has ended; restarting it");
                }
                tokio::time::sleep(backoff.next_delay()).await;
            };
            has_failed = tokio::select! {
                Ok(()) = wanted.changed() => false,
                () = attempt => true,
            };
        }
    }

    async fn run(&self, cluster: ClusterName, needs_a_token: bool) -> anyhow::Result<()> {
        let mut tokens = TokenSource { word: None, file: None };
        if needs_a_token {
            let grant = Grant {
                cluster: Some(cluster.clone()),
                replace: true,
                labels: [(label::HUB_CLUSTER.into(), "true".into())].into(),
                expires: Timestamp::now() + TOKEN_LIFETIME,
                uses: 1,
            };
            tokens.word = Some(replace_token(self.kube, self.namespace, grant).await?.reveal());
        }
        let assignment = Assignment {
            namespace: self.namespace.into(),
            hubs: vec![HubAddress::own(self.listener)],
            cluster,
            tokens,
            concurrency: spokesync_agent::DEFAULT_CONCURRENCY,
            access: self.access,
            packaging: Default::default(),
        };
        Box::pin(spokesync_agent::run_within(self.kube, &assignment, self.seat)).await
    }
}
