//! What the hub stores of a join token: its hash, what it allows, and who has used it.

use std::collections::BTreeSet;

use anyhow::Context;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Secret;
use serde::{Deserialize, Serialize};
use spokesync_api::names::ClusterName;
use spokesync_proto::Token;
use spokesync_runtime::{
    ApiError, Kube, Labels, RawObject, ResourceType,
    stored::{self, Record, Store},
    watch::{Query, list_all},
};

use super::Authority;

const SECRET_PREFIX: &str = "spokesync-token-";
/// The most uses that one token may allow. Each use is recorded in the token's Secret, which must stay under a
/// megabyte.
pub const MAX_USES: u32 = 10_000;

/// What a token allows.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Grant {
    /// The only cluster name that the token can claim. If it is `None`, the token can claim any name that is not yet in
    /// use on the hub.
    pub cluster: Option<ClusterName>,
    /// Whether the name in `cluster` may be taken over from another cluster that holds it.
    pub replace: bool,
    /// The labels of the WorkloadCluster, if the join creates it.
    pub labels: Labels,
    pub expires: Timestamp,
    pub uses: u32,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct StoredToken {
    pub hash: String,
    /// The pin of the CA under which the token was made.
    pub ca_pin: String,
    #[serde(flatten)]
    pub grant: Grant,
    /// The `Applicant::claim` of each applicant that has used the token.
    pub claims: BTreeSet<String>,
    /// The claims whose WorkloadCluster may not have been written yet.
    pub unfinished: BTreeSet<String>,
}

impl Record for StoredToken {
    const TYPE: &'static str = "spokesync.io/join-token";
    const VERSION: u32 = 1;
}

impl StoredToken {
    pub fn new(token: &Token, grant: Grant) -> Self {
        Self {
            hash: token.hash().to_string(),
            ca_pin: token.ca_pin().to_string(),
            grant,
            claims: BTreeSet::new(),
            unfinished: BTreeSet::new(),
        }
    }
}

/// The public ID of a token, which is the start of its hash.
pub fn token_id(token: &Token) -> String {
    format!("{:.16}", token.hash().to_string())
}

pub(super) fn store(kube: &Kube, namespace: &str, token: &Token) -> Store {
    Store::new(kube, namespace, &format!("{SECRET_PREFIX}{}", token_id(token)))
}

#[derive(Serialize)]
pub struct TokenRecord {
    pub id: String,
    #[serde(flatten)]
    pub grant: Grant,
    pub used: usize,
    /// Whether the token's CA has been replaced, and its overlap period has ended.
    pub retired: bool,
    #[serde(skip)]
    secret: RawObject,
}

impl TokenRecord {
    pub async fn revoke(&self, kube: &Kube) -> Result<(), ApiError> {
        let RawObject { name, uid, resource_version, .. } = &self.secret;
        kube.delete(&ResourceType::of::<Secret>(), name, uid, resource_version).await
    }
}

pub async fn list_tokens(kube: &Kube, namespace: &str) -> anyhow::Result<Vec<TokenRecord>> {
    let authority = Authority::load(kube, namespace).await?;
    let fields = format!("type={}", StoredToken::TYPE);
    let query = Query { namespace: namespace.into(), fields, ..Query::all(ResourceType::of::<Secret>()) };
    let read = |secret: RawObject| {
        let StoredToken { ca_pin, grant, claims, .. } = stored::read(&secret)?;
        let id = secret.name.name.trim_start_matches(SECRET_PREFIX).into();
        Ok(TokenRecord {
            id,
            grant,
            used: claims.len(),
            retired: !authority.honours(&ca_pin, Timestamp::now()),
            secret,
        })
    };
    list_all(kube, &query).await.context("cannot list the tokens")?.into_iter().map(read).collect()
}

/// Makes a token, and revokes the earlier ones for the same cluster and labels, so that retries leave at most one.
pub async fn replace_token(kube: &Kube, namespace: &str, grant: Grant) -> anyhow::Result<Token> {
    for earlier in list_tokens(kube, namespace).await? {
        if earlier.grant.cluster == grant.cluster && earlier.grant.labels == grant.labels {
            earlier.revoke(kube).await.context("cannot revoke an earlier token")?;
        }
    }
    create_token(kube, namespace, grant).await
}

/// Makes a token for the hub in `namespace`. Only its hash is stored, so the token cannot be read again later.
pub async fn create_token(kube: &Kube, namespace: &str, grant: Grant) -> anyhow::Result<Token> {
    let authority = Authority::load(kube, namespace).await?;
    let token = Token::generate(authority.pin());
    store(kube, namespace, &token)
        .save(&StoredToken::new(&token, grant))
        .await
        .context("cannot store the token")?;
    Ok(token)
}
