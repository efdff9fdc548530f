//! The hub's end of the link: one TLS port that serves `Join`, `Renew` and `Sync`, and on other connections `Inspect`.

mod bulk;
mod inspect;
mod limits;
mod listener;
mod reads;
mod session;
pub mod standby;

use std::{
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::{Duration, SystemTime},
};

use futures::{StreamExt, stream::BoxStream};
pub use listener::{next_socket, serve};
use spokesync_api::names::ClusterName;
use spokesync_proto::{
    tls::ClusterCertificate,
    wire::{AgentFrame, Credentials, HubFrame, JoinRequest, RenewRequest, link_server::Link},
};
use spokesync_runtime::{abbreviate, lease::LeaderTerm};
use tokio::sync::watch;
use tonic::{Request, Response, Status, Streaming};

use self::{limits::Attempts, session::Session};
use crate::{
    inspect::Relay,
    join::{Authority, JoinError, PublicKey, Registrar, is_on_record},
    metrics::METRICS,
    preview::Previewer,
    shell::EngineHandle,
};

const REVOKED: &str = "this cluster's certificate is revoked: its WorkloadCluster was deleted or has joined anew; \
                       to join again, give the agent a new token with the cluster's labels (--label), as it loses all \
                       that no policy then selects it for";

pub struct Service {
    pub authority: watch::Receiver<Arc<Authority>>,
    pub registrar: Registrar,
    pub engine: EngineHandle,
    pub cert_lifetime: Duration,
    pub term: LeaderTerm,
    /// The rate limit on refused joins, for each address.
    pub refusals: Attempts<Option<IpAddr>>,
    /// The rate limit on new streams and certificate renewals, for each cluster.
    pub calls: Attempts<ClusterName>,
    pub bulk: bulk::Bulk,
    pub relay: Arc<Relay>,
    pub previewer: Arc<Previewer>,
}

/// Who is at the other end of a connection. Each request carries it.
struct Origin {
    address: SocketAddr,
    /// The client certificate, which TLS verified when the connection was opened.
    certificate: Option<ClusterCertificate>,
}

fn origin<T>(request: &Request<T>) -> Option<&Origin> {
    request.extensions().get::<Arc<Origin>>().map(Arc::as_ref)
}

fn too_many(limit: &'static str, what: &str) -> Status {
    METRICS.limited.with_label_values(&[limit]).inc();
    Status::resource_exhausted(format!("too many {what}; try again in a few seconds"))
}

impl Service {
    fn authority(&self) -> Arc<Authority> {
        self.authority.borrow().clone()
    }

    /// The certificate that the connection was opened with, unless that has lapsed since.
    fn presented<T>(&self, request: &Request<T>) -> Option<ClusterCertificate> {
        origin(request)?.certificate.clone().filter(|certificate| !self.has_lapsed(certificate))
    }

    fn has_lapsed(&self, certificate: &ClusterCertificate) -> bool {
        self.authority().lapse(certificate) <= SystemTime::now()
    }

    fn is_current(&self, certificate: &ClusterCertificate) -> bool {
        is_on_record(&self.engine.identities().borrow(), certificate) && !self.has_lapsed(certificate)
    }

    /// Identifies the calling cluster, by its certificate and nothing else.
    fn caller(
        &self,
        certificate: Option<ClusterCertificate>,
    ) -> Result<(ClusterName, ClusterCertificate), Status> {
        let unknown = || {
            Status::unauthenticated(
                "the hub does not accept this cluster's certificate; if it cannot be renewed, give the agent a new token",
            )
        };
        let certificate = certificate.ok_or_else(unknown)?;
        let cluster: ClusterName = certificate.cluster.parse().map_err(|_| unknown())?;
        if !is_on_record(&self.engine.identities().borrow(), &certificate) {
            tracing::warn!(%cluster, "call refused: the certificate is revoked");
            return Err(Status::permission_denied(REVOKED));
        }
        if self.calls.has_exhausted(&cluster) {
            return Err(too_many("calls", "streams and renewals of this cluster"));
        }
        self.calls.count(cluster.clone());
        Ok((cluster, certificate))
    }

    fn credentials(
        &self,
        cluster: &ClusterName,
        join_id: &str,
        key: &PublicKey,
    ) -> Result<Response<Credentials>, Status> {
        let credentials = self.authority().certify(cluster, join_id, key, self.cert_lifetime);
        credentials
            .map(Response::new)
            .map_err(|error| Status::internal(format!("cannot sign a certificate: {error}")))
    }
}

#[tonic::async_trait]
impl Link for Service {
    async fn join(&self, request: Request<JoinRequest>) -> Result<Response<Credentials>, Status> {
        let peer = origin(&request).map(|origin| origin.address.to_string());
        let cluster = abbreviate(&request.get_ref().cluster, 63);
        let address = origin(&request).map(|origin| origin.address.ip());
        if self.refusals.has_exhausted(&address) {
            return Err(too_many("joins", "refused joins from this address"));
        }
        match self.registrar.join(request.get_ref(), &self.authority()).await {
            Ok(joined) => {
                METRICS.joins.with_label_values(&["joined"]).inc();
                tracing::info!(cluster, peer, "cluster joined");
                self.credentials(&joined.cluster, &joined.join_id, &joined.key)
            }
            Err(JoinError::Refused(refusal)) => {
                self.refusals.count(address);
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
        let RenewRequest { csr, lapsed_certificate_pem } = request.get_ref();
        let certificate =
            self.presented(&request).or_else(|| self.authority().verify_lapsed(lapsed_certificate_pem));
        // A certificate is no secret, so the request's signature is what shows who is calling.
        let key =
            PublicKey::from_csr(csr).ok_or_else(|| Status::invalid_argument("the request is malformed"))?;
        let (cluster, certificate) =
            self.caller(certificate.filter(|known| known.public_key == key.digest()))?;
        tracing::info!(%cluster, "certificate renewed");
        self.credentials(&cluster, &certificate.join_id, &key)
    }

    type SyncStream = BoxStream<'static, Result<HubFrame, Status>>;

    async fn sync(
        &self,
        request: Request<Streaming<AgentFrame>>,
    ) -> Result<Response<Self::SyncStream>, Status> {
        let (cluster, certificate) = self.caller(self.presented(&request))?;
        let session = Box::pin(Session::open(self, cluster, certificate, request.into_inner())).await?;
        // The stream's own task drives the session, and drops it when the connection ends.
        let frames = futures::stream::try_unfold(Box::new(session), async |mut session| {
            session.next_frame().await.map(|frame| Some((frame, session)))
        });
        Ok(Response::new(frames.boxed()))
    }
}
