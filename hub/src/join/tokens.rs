//! What the hub stores of a join token: its hash, what it allows, and who has used it.

use std::collections::BTreeSet;

use anyhow::Context;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use spokesync_api::names::ClusterName;
use spokesync_proto::Token;
use spokesync_runtime::{
    Kube, Labels,
    stored::{Record, Store},
};

use super::Authority;

/// Each use is recorded in the token's Secret, which must stay under a megabyte.
pub const MAX_USES: u32 = 10_000;

/// What a token allows.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Grant {
    /// The one name that it can claim. Without it, any name that means nothing yet.
    pub cluster: Option<ClusterName>,
    /// That name may be taken from the cluster that holds it.
    pub replace: bool,
    /// For a WorkloadCluster that the join creates.
    pub labels: Labels,
    pub expires: Timestamp,
    pub uses: u32,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct StoredToken {
    pub hash: String,
    /// Of the CA that it was made under.
    pub ca_pin: String,
    #[serde(flatten)]
    pub grant: Grant,
    /// One entry per use.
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

pub(super) fn store(kube: &Kube, namespace: &str, token: &Token) -> Store {
    Store::new(kube, namespace, &format!("spokesync-token-{}", &token.hash().to_string()[..16]))
}

/// Makes a token for the hub in `namespace`. This is the only time that it can be read.
pub async fn create_token(kube: &Kube, namespace: &str, grant: Grant) -> anyhow::Result<Token> {
    let authority = Authority::load(kube, namespace).await?;
    let token = Token::generate(authority.pin());
    store(kube, namespace, &token)
        .save(&StoredToken::new(&token, grant))
        .await
        .context("cannot store the token")?;
    Ok(token)
}
