//! Gets the agent's certificate by joining the hub, and renews it.

use std::time::Duration;

use anyhow::{Context, bail};
use spokesync_proto::{
    Token,
    tls::new_key,
    wire::{Credentials, JoinRequest, RenewRequest, link_client::LinkClient},
};
use spokesync_runtime::error_line;
use tokio::time::{sleep, timeout};
use tonic::{Response, Status, transport::Channel};

use super::{
    Fault, IDENTITY_SECRET, Link,
    dial::{self, DialError},
    identity::{Identity, StoredIdentity, certificate_request},
};

const CALL_DEADLINE: Duration = Duration::from_secs(35);

pub struct Membership {
    pub hub_id: String,
    /// The hub refused this cluster at their last contact.
    pub revoked: bool,
}

impl Link {
    /// Joins the hub, unless the agent has an identity for this cluster. It returns only errors that a person must fix,
    /// and retries after all others.
    pub async fn ensure_joined(&mut self) -> anyhow::Result<Membership> {
        let stored = self.stored.identity.as_ref().map(Identity::open).transpose();
        let stored = stored.with_context(|| {
            format!("Secret {IDENTITY_SECRET} is damaged; delete it, and give the agent a new token")
        })?;
        let known_as = stored.as_ref().map(|passport| passport.certificate.cluster.clone());
        self.passport = stored.filter(|passport| passport.certificate.cluster == self.cluster.as_str());
        loop {
            if let Some(passport) = &self.passport {
                return Ok(Membership {
                    hub_id: passport.identity.hub_id.clone(),
                    revoked: self.stored.revoked,
                });
            }
            let token = match (self.unspent_token().await?, &known_as) {
                (Some(token), _) => token,
                (None, None) => bail!(
                    "this cluster has not joined a hub; make a token there with `spokesync token create`, and \
                     pass it as --token or --token-file"
                ),
                (None, Some(name)) => bail!(
                    "this cluster has joined as {name}; use that as --cluster, or delete that WorkloadCluster \
                     and give the agent a new token"
                ),
            };
            match self.join(&token).await {
                Ok(()) => {}
                Err(fault @ (Fault::Refused(_) | Fault::Dial(DialError::Untrusted(_)))) => bail!(fault),
                Err(fault) => {
                    self.complaints.make(&fault);
                    sleep(self.backoff.next_delay()).await;
                }
            }
        }
    }

    /// Joins again if there is a new token. Returns whether that has given the agent a new identity.
    pub(super) async fn rejoin(&mut self) -> bool {
        let joined = match self.unspent_token().await {
            Ok(None) => return false,
            Ok(Some(token)) => self.join(&token).await,
            Err(error) => Err(passing(error)),
        };
        joined.inspect_err(|fault| self.complaints.make(fault)).is_ok()
    }

    async fn unspent_token(&self) -> anyhow::Result<Option<Token>> {
        let spent = self.stored.identity.as_ref().map(|identity| &identity.token_hash);
        Ok(self.tokens.read().await?.filter(|token| spent != Some(&token.hash().to_string())))
    }

    async fn join(&mut self, token: &Token) -> Result<(), Fault> {
        let key = match self.stored.joining_key.clone() {
            Some(key) => key,
            None => {
                let key = new_key().map_err(passing)?.serialize_pem();
                self.save(StoredIdentity { joining_key: Some(key.clone()), ..self.stored.clone() }).await?;
                key
            }
        };
        let cluster_uid = self.kube.cluster_uid().await.context("cannot read the Namespace kube-system");
        let request = JoinRequest {
            token: token.reveal(),
            cluster: self.cluster.to_string(),
            cluster_uid: cluster_uid.map_err(passing)?.unwrap_or_default(),
            csr: certificate_request(&key).map_err(passing)?,
        };
        let mut hub =
            dial::dial(&self.hubs, dial::tls_config(token.ca_pin(), None).map_err(passing)?).await?;
        let credentials = answer(hub.join(request)).await?;
        self.assume(Identity::new(key, token.hash().to_string(), credentials)).await?;
        tracing::info!(cluster = %self.cluster, "joined the hub");
        self.pause = Duration::ZERO;
        Ok(())
    }

    pub(super) async fn renew(&mut self, hub: &mut LinkClient<Channel>, old: Identity) -> Result<(), Fault> {
        let csr = certificate_request(&old.key).map_err(passing)?;
        let credentials =
            answer(hub.renew(RenewRequest { csr, lapsed_certificate_pem: old.certificate })).await?;
        self.assume(Identity::new(old.key, old.token_hash, credentials)).await?;
        tracing::info!("certificate renewed");
        Ok(())
    }

    /// Renews a certificate with which the agent cannot connect, by proving that the agent has its key.
    pub(super) async fn recover(&mut self) -> Result<(), Fault> {
        let Some(passport) = self.passport.clone() else { return Ok(()) };
        self.renew(&mut dial::dial(&self.hubs, passport.anonymous_tls).await?, passport.identity).await
    }

    /// Stores whether the agent is revoked, so that a revoked agent does not work from its stored copy after a restart.
    pub(super) async fn remember_revocation(&mut self, revoked: bool) {
        if self.stored.revoked != revoked {
            let stored = StoredIdentity { revoked, ..self.stored.clone() };
            if let Err(fault) = self.save(stored.clone()).await {
                self.complaints.make(&fault);
                self.stored = stored;
            }
        }
    }

    async fn assume(&mut self, identity: Identity) -> Result<(), Fault> {
        let passport = identity.open().context("the hub's certificate is unusable").map_err(passing)?;
        self.save(StoredIdentity { identity: Some(identity), ..StoredIdentity::default() }).await?;
        self.passport = Some(passport);
        Ok(())
    }

    async fn save(&mut self, stored: StoredIdentity) -> Result<(), Fault> {
        self.store.overwrite(&stored).await.context("cannot store the agent's identity").map_err(passing)?;
        self.stored = stored;
        Ok(())
    }
}

async fn answer(
    call: impl Future<Output = Result<Response<Credentials>, Status>>,
) -> Result<Credentials, Fault> {
    let response =
        timeout(CALL_DEADLINE, call).await.map_err(|_| Fault::Passing("the hub did not answer".into()))?;
    Ok(response?.into_inner())
}

fn passing(error: impl Into<anyhow::Error>) -> Fault {
    Fault::Passing(error_line(error.into().as_ref()))
}
