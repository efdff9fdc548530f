//! The short-lived object behind a one-time link to the console.

use std::{collections::BTreeMap, time::Duration};

use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// Who signs in, as `kubectl auth whoami` shows them. The API server refuses any other user than the one who creates
/// the SignIn. It cannot be changed.
#[derive(CustomResource, Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "spokesync.io",
    version = "v1alpha1",
    kind = "SignIn",
    namespaced,
    status = "SignInStatus",
    doc = "A SignIn lets its creator into the console once, by a link. Its name is a digest of the link's code. `spokesync console` creates it, and the hub deletes it when the link is used, or after ten minutes.",
    printcolumn = r#"{"name":"User","type":"string","jsonPath":".spec.username"}"#,
    printcolumn = r#"{"name":"Age","type":"date","jsonPath":".metadata.creationTimestamp"}"#
)]
#[schemars(extend("x-kubernetes-validations" = [{"rule": "self == oldSelf", "message": "a SignIn cannot be changed"}]))]
pub struct UserInfo {
    /// The user's name.
    #[schemars(length(max = 1024))]
    pub username: String,
    /// The groups that the user is in.
    #[serde(default)]
    pub groups: Vec<String>,
    /// What else the authenticator says of the user, such as the scopes of a token.
    #[serde(default)]
    pub extra: BTreeMap<String, Vec<String>>,
}

impl SignIn {
    /// How long a link can be used.
    pub const LIFETIME: Duration = Duration::from_mins(10);
}

/// Where the console is, or why there is none.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct SignInStatus {
    /// The console's address, from the hub's flag `--console-url`.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub url: String,
    /// Why the hub refuses, if it does.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub refusal: String,
}
