//! Proves the right to look with an Inspection, and connects to the hub's port with the certificate from its status.

use std::{sync::Arc, time::Duration};

use anyhow::{Context, anyhow, bail, ensure};
use futures::{FutureExt, StreamExt, stream, stream::FuturesUnordered};
use k8s_openapi::ByteString;
use rcgen::CertificateParams;
use rustls::ClientConfig;
use serde::de::DeserializeOwned;
use serde_json::json;
use spokesync_agent::link::dial::{DialError, connect_to_any, speaking, tls_config};
use spokesync_api::{Inspection, InspectionStatus, InspectionTerms, Right};
use spokesync_hub::preview::LiveRequest;
use spokesync_proto::{
    HubAddress,
    chunks::{self, MAX_CHUNK_BYTES},
    inspect::{ALPN, MAX_PREVIEW_BYTES},
    tls::new_key,
    wire::{Question, inspect_client::InspectClient},
};
use spokesync_runtime::{Kube, ResourceType};
use tokio::{
    task::JoinSet,
    time::{sleep, timeout},
};
use tonic::transport::Channel;

use super::answers::{Answers, reason};
use crate::requests::{answer_to, create_in_any};

/// An Inspection counts for a minute, so one renewal in a row can fail.
const RENEWAL: Duration = Duration::from_secs(20);
/// How long the hub may take to take up a question.
const CALL_DEADLINE: Duration = Duration::from_secs(30);
/// A minute more than the hub gives a preview.
const PREVIEW_DEADLINE: Duration = Duration::from_mins(11);

/// A connection to the hub, whose right is renewed for as long as this is kept.
pub struct Session {
    client: InspectClient<Channel>,
    _renewal: JoinSet<()>,
}

/// Dials all addresses at once, as those that agents use may lead nowhere from here.
async fn dial(hubs: &[HubAddress], tls: &Arc<ClientConfig>) -> anyhow::Result<Channel> {
    let attempt = |hub| connect_to_any(std::slice::from_ref(hub), tls.clone()).boxed();
    let mut attempts = FuturesUnordered::from_iter(hubs.iter().map(attempt));
    let mut causes = Vec::new();
    while let Some(result) = attempts.next().await {
        causes.push(match result {
            Ok((channel, _)) => return Ok(channel),
            Err(DialError::Unreachable(cause)) => cause,
            Err(DialError::Untrusted(hub)) => format!("{hub} (the server there is not this hub)"),
        });
    }
    bail!(
        "cannot reach the hub's port at {}; give an address that leads to it with --hub, such as that of `kubectl \
         port-forward`",
        causes.join(" or ")
    )
}

impl Session {
    /// `homes` are the namespaces in which the user may have the right. Without `hubs`, the hub says where it is.
    pub async fn open(
        kube: &Kube,
        homes: &[&str],
        right: Right,
        terms: InspectionTerms,
        hubs: &[HubAddress],
    ) -> anyhow::Result<Self> {
        let key = new_key()?;
        let request = ByteString(CertificateParams::default().serialize_request(&key)?.der().to_vec());
        let resource = ResourceType {
            kind: right.kind().into(),
            plural: right.plural(),
            ..ResourceType::of::<Inspection>()
        };
        let object = json!({
            "apiVersion": resource.api_version(), "kind": resource.kind, "metadata": {"generateName": "look-"},
            "spec": InspectionTerms { request, ..terms },
        });
        let created = create_in_any(kube, &resource, homes, &object, "--tenant").await?;
        let InspectionStatus { refusal, certificate, ca_sha256, addresses, .. } =
            answer_to(kube, &resource, &created.name).await?;
        ensure!(refusal.is_empty(), "{refusal}");

        let pin = ca_sha256.parse().ok().context("the hub's answer has no CA; upgrade the hub")?;
        let tls = speaking(&*tls_config(pin, Some((&certificate, &key.serialize_pem())))?, ALPN);
        let found = Vec::from_iter(addresses.iter().filter_map(|address| address.parse().ok()));
        let channel = dial(if hubs.is_empty() { &found } else { hubs }, &tls).await?;
        let mut renewal = JoinSet::new();
        let kube = kube.clone();
        renewal.spawn(async move {
            loop {
                sleep(RENEWAL).await;
                // The hub says so when the right has run out.
                let _ = kube.create(&resource, &created.name.namespace, &object).await;
            }
        });
        let client = InspectClient::new(channel).max_decoding_message_size(MAX_CHUNK_BYTES);
        Ok(Self { client, _renewal: renewal })
    }

    /// The answers stay open only for as long as the session is kept.
    pub async fn ask(&self, question: Question) -> anyhow::Result<Answers> {
        let (follows, time_limit) = (question.follows(), question.time_limit() + CALL_DEADLINE);
        let response = timeout(CALL_DEADLINE, self.client.clone().ask(question)).await;
        let replies =
            response.context("the hub does not answer")?.map_err(|status| anyhow!(reason(&status)))?;
        Ok(Answers::new(replies.into_inner(), follows, time_limit))
    }

    /// Has the hub make a preview.
    pub async fn preview<T: DeserializeOwned>(&self, request: &LiveRequest) -> anyhow::Result<T> {
        let request = serde_json::to_vec(request)?;
        ensure!(
            request.len() <= MAX_PREVIEW_BYTES,
            "the files hold more than {} MiB",
            MAX_PREVIEW_BYTES >> 20
        );
        let call = async {
            let upload = stream::iter(chunks::split(request.into()));
            let mut chunks = self.client.clone().preview(upload).await?.into_inner();
            let mut result = Vec::new();
            while let Some(chunk) = chunks.message().await? {
                result.extend_from_slice(&chunk.data);
            }
            Ok(result)
        };
        let result = timeout(PREVIEW_DEADLINE, call).await.context("the hub does not answer")?;
        serde_json::from_slice(&result.map_err(|status| anyhow!(reason(&status)))?)
            .context("cannot read the hub's answer; use the version of spokesync that the hub has")
    }
}
