//! The short-lived object by which a user approves a step of a rollout.

use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// A BindingPolicy, or a Delivery or an instance in the namespace of the object that names it. An object that names a
/// BindingPolicy must be in the hub's namespace.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct OwnerName {
    /// The owner's API group, such as `spokesync.io`.
    #[schemars(length(max = 253))]
    pub group: String,
    /// The lower-case plural of the owner's kind, such as `deliveries`.
    #[schemars(length(max = 63))]
    pub resource: String,
    /// The owner's name.
    #[schemars(length(min = 1, max = 253))]
    pub name: String,
}

/// What is approved, and by whom. It cannot be changed.
#[derive(CustomResource, Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "spokesync.io",
    version = "v1alpha1",
    kind = "Approval",
    namespaced,
    status = "ApprovalStatus",
    doc = "An Approval lets one revision into one step of a rollout. `spokesync rollout approve` creates it. The hub copies it into the owner's history, and deletes it a minute later.",
    printcolumn = r#"{"name":"Owner","type":"string","jsonPath":".spec.owner.name"}"#,
    printcolumn = r#"{"name":"Revision","type":"integer","jsonPath":".spec.revision"}"#,
    printcolumn = r#"{"name":"Step","type":"string","jsonPath":".spec.step"}"#,
    printcolumn = r#"{"name":"Approver","type":"string","jsonPath":".spec.approver"}"#
)]
#[schemars(extend("x-kubernetes-validations" = [{"rule": "self == oldSelf", "message": "an Approval cannot be changed"}]))]
pub struct ApprovalSpec {
    /// The owner whose rollout waits. The creator of the Approval needs the verb `approve` on it.
    pub owner: OwnerName,
    /// The `number` of the revision in the owner's `status.history`.
    pub revision: i64,
    /// The `digest` of that revision.
    #[schemars(length(max = 64))]
    pub digest: String,
    /// The name of the step.
    #[schemars(length(max = 63))]
    pub step: String,
    /// The user name of whoever creates the Approval. The API server refuses any other, unless the hub itself relays an
    /// approval from its console.
    #[schemars(length(max = 1024))]
    pub approver: String,
}

impl ApprovalSpec {
    /// The Approval to create, which gets a name that starts with its owner's.
    pub fn into_object(self) -> Approval {
        let prefix = format!("{:.40}", self.owner.name).trim_end_matches(['.', '-']).to_owned() + "-";
        let metadata = kube::core::ObjectMeta { generate_name: Some(prefix), ..Default::default() };
        Approval { metadata, spec: self, status: None }
    }
}

/// What the hub has made of the Approval.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ApprovalStatus {
    /// Whether the approval is in the owner's history.
    pub recorded: bool,
    /// Why the approval does not count, if it does not.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub refusal: String,
}
