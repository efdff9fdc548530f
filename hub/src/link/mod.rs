//! The hub's end of the link: one TLS port that serves `Join`, `Renew` and `Sync`.

mod listener;
mod reports;
mod session;

use std::{sync::Arc, time::Duration};

use futures::{StreamExt, stream::BoxStream};
use spokesync_api::names::ClusterName;
use spokesync_proto::{
    MAX_FRAME_BYTES,
    tls::ClusterCertificate,
    wire::{
        AgentFrame, Credentials, HubFrame, JoinRequest, RenewRequest,
        link_server::{Link, LinkServer},
    },
};
use spokesync_runtime::abbreviate;
use tokio::net::TcpListener;
use tonic::{Request, Response, Status, Streaming, transport::Server};

use self::session::Session;
use crate::{
    join::{Authority, JoinError, PublicKey, Registrar},
    metrics::METRICS,
    shell::EngineHandle,
};

const REVOKED: &str = "this cluster's certificate is revoked: its WorkloadCluster was deleted or has joined anew; \
                       to join again, give the agent a new token with the cluster's labels (--label), as it loses all \
                       that no policy then selects it for";

pub struct Service {
    pub authority: Arc<Authority>,
    pub registrar: Registrar,
    pub engine: EngineHandle,
    pub cert_lifetime: Duration,
}

/// Returns only with an error.
pub async fn serve(listener: TcpListener, service: Service) -> anyhow::Result<()> {
    let connections = listener::accept(listener, service.authority.server_config()?);
    let server = Server::builder()
        // Heartbeats notice a silent stream. Pings notice a dead connection that has none, or
        // whose stream is stuck in a write.
        .http2_keepalive_interval(Some(Duration::from_secs(15)))
        .http2_keepalive_timeout(Some(Duration::from_secs(15)))
        .max_concurrent_streams(4)
        .timeout(Duration::from_secs(30))
        .add_service(LinkServer::new(service).max_decoding_message_size(MAX_FRAME_BYTES));
    Ok(server.serve_with_incoming(connections).await?)
}

/// The cluster that is calling, by its certificate and nothing else.
fn caller<T>(request: &Request<T>) -> Result<(ClusterName, ClusterCertificate), Status> {
    let certificate = request.peer_certs().and_then(|chain| ClusterCertificate::parse(chain.first()?));
    certificate
        .and_then(|certificate| Some((certificate.cluster.parse().ok()?, certificate)))
        .ok_or_else(|| Status::unauthenticated("this call needs the certificate that Join gives"))
}

impl Service {
    fn credentials(
        &self,
        cluster: &ClusterName,
        join_id: &str,
        key: &PublicKey,
    ) -> Result<Response<Credentials>, Status> {
        let credentials = self.authority.certify(cluster, join_id, key, self.cert_lifetime);
        credentials
            .map(Response::new)
            .map_err(|error| Status::internal(format!("cannot sign a certificate: {error}")))
    }
}

#[tonic::async_trait]
impl Link for Service {
    async fn join(&self, request: Request<JoinRequest>) -> Result<Response<Credentials>, Status> {
        let peer = request.remote_addr().map(|address| address.to_string());
        let cluster = abbreviate(&request.get_ref().cluster, 63);
        match self.registrar.join(request.get_ref()).await {
            Ok(joined) => {
                METRICS.joins.with_label_values(&["joined"]).inc();
                tracing::info!(cluster, peer, "cluster joined");
                self.credentials(&joined.cluster, &joined.join_id, &joined.key)
            }
            Err(JoinError::Refused(refusal)) => {
                METRICS.joins.with_label_values(&["refused"]).inc();
                tracing::warn!(cluster, peer, reason = %refusal, "join refused");
                Err(Status::permission_denied(refusal.to_string()))
            }
            Err(error) => {
                METRICS.joins.with_label_values(&["failed"]).inc();
                tracing::warn!(cluster, peer, %error, "join failed");
                Err(Status::unavailable("the hub cannot record the join at present; its log says why"))
            }
        }
    }

    async fn renew(&self, request: Request<RenewRequest>) -> Result<Response<Credentials>, Status> {
        let (cluster, certificate) = caller(&request)?;
        if self
            .engine
            .roster()
            .borrow()
            .get(&cluster)
            .is_none_or(|known| known.join_id != certificate.join_id)
        {
            return Err(Status::permission_denied(REVOKED));
        }
        let key =
            PublicKey::from_csr(&request.get_ref().csr).filter(|key| key.digest() == certificate.public_key);
        let key = key.ok_or_else(|| {
            Status::invalid_argument("the request must be signed with the certificate's own key")
        })?;
        tracing::info!(%cluster, "certificate renewed");
        self.credentials(&cluster, &certificate.join_id, &key)
    }

    type SyncStream = BoxStream<'static, Result<HubFrame, Status>>;

    async fn sync(
        &self,
        request: Request<Streaming<AgentFrame>>,
    ) -> Result<Response<Self::SyncStream>, Status> {
        let (cluster, certificate) = caller(&request)?;
        let session = Session::open(self.engine.clone(), cluster, certificate, request.into_inner()).await?;
        // The connection's own task drives the session, and drops it when the connection ends.
        let frames = futures::stream::try_unfold(session, async |mut session| {
            session.next_frame().await.map(|frame| Some((frame, session)))
        });
        Ok(Response::new(frames.boxed()))
    }
}
