use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{BindingStatus, LabelSelector, RolloutSpec, is_false, selector::checked_selectors};

/// Which objects go to which clusters.
#[derive(CustomResource, Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "control.kubestellar.io",
    version = "v1alpha1",
    kind = "BindingPolicy",
    plural = "bindingpolicies",
    shortname = "bp",
    status = "BindingStatus",
    doc = "A BindingPolicy selects objects on the hub and clusters, and keeps each of those objects on each of those clusters.",
    printcolumn = r#"{"name":"Synced","type":"string","jsonPath":".status.conditions[?(@.type==\"Synced\")].status"}"#,
    printcolumn = r#"{"name":"Ready","type":"string","jsonPath":".status.conditions[?(@.type==\"Ready\")].status"}"#,
    printcolumn = r#"{"name":"Healthy","type":"string","jsonPath":".status.conditions[?(@.type==\"Healthy\")].status"}"#,
    printcolumn = r#"{"name":"Clusters","type":"string","jsonPath":".status.summary.progress"}"#,
    printcolumn = r#"{"name":"Objects","type":"integer","jsonPath":".status.summary.objects"}"#,
    printcolumn = r#"{"name":"Rollout","type":"string","jsonPath":".status.rollout.state","priority":1}"#,
    printcolumn = r#"{"name":"Age","type":"date","jsonPath":".metadata.creationTimestamp"}"#
)]
#[serde(rename_all = "camelCase")]
pub struct BindingPolicySpec {
    /// A WorkloadCluster is selected if any of these matches its labels. No selector selects no
    /// cluster; `[{}]` selects all.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(schema_with = "checked_selectors")]
    pub cluster_selectors: Vec<LabelSelector>,
    /// An object is selected if any of these clauses matches it.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub downsync: Vec<DownsyncClause>,
    /// Gives a change to a few clusters at a time, and stops if it fails there. Without it, all get it at once.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rollout: Option<RolloutSpec>,
    /// What becomes of an object that was on a cluster before.
    #[serde(default, skip_serializing_if = "Adoption::is_default")]
    pub adoption: Adoption,
}

/// With `Keep` it is managed, and left in place when it is no longer wanted. With `Own` it is then deleted, like
/// one that spokesync has created.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Adoption {
    #[default]
    Keep,
    Own,
}

impl Adoption {
    pub(crate) fn is_default(&self) -> bool {
        *self == Self::default()
    }
}

/// Matches an object that passes every field given. At least one field must rule something out.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("anyOf" = [
    {"required": ["apiGroup"]},
    {"required": ["resources"]},
    {"required": ["namespaces"]},
    {"required": ["namespaceSelectors"]},
    {"required": ["objectSelectors"]},
    {"required": ["objectNames"]},
]))]
pub struct DownsyncClause {
    /// The object's API group; `""` is the core group. Leave it out for any group.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub api_group: Option<String>,
    /// Lower-case plural resource names, such as `deployments`, or `"*"`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub resources: Vec<String>,
    /// The namespaces that the object may be in, or `"*"`. This does not select the Namespace itself.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub namespaces: Vec<String>,
    /// One of these must match the labels of the Namespace that the object is in.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub namespace_selectors: Vec<LabelSelector>,
    /// One of these must match the object's labels.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub object_selectors: Vec<LabelSelector>,
    /// The names that the object may have, or `"*"`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub object_names: Vec<String>,
    #[serde(flatten)]
    pub modulation: Modulation,
}

// How a selected object is treated. Not a doc comment: flattening would make it the description
// of each type that holds it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Modulation {
    /// Create the object where it is missing, and never modify it where it exists.
    #[serde(default, skip_serializing_if = "is_false")]
    pub create_only: bool,
    /// The names of StatusCollectors whose results go into a CombinedStatus for the object.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub status_collectors: Vec<String>,
    /// Copy the object's `.status` to the hub, while the object goes to exactly one cluster.
    #[serde(default, skip_serializing_if = "is_false")]
    pub want_singleton_reported_state: bool,
    /// Write an aggregate of the object's `.status` on all its clusters to the hub.
    #[serde(default, skip_serializing_if = "is_false", rename = "wantMultiWECReportedState")]
    pub want_multi_wec_reported_state: bool,
}

impl Modulation {
    /// Adds what another matching clause asks for.
    pub fn merge(&mut self, other: &Self) {
        self.create_only |= other.create_only;
        self.want_singleton_reported_state |= other.want_singleton_reported_state;
        self.want_multi_wec_reported_state |= other.want_multi_wec_reported_state;
        self.status_collectors.extend_from_slice(&other.status_collectors);
        self.status_collectors.sort();
        self.status_collectors.dedup();
    }

    /// Whether the hub object's `.status` is to come from the clusters.
    pub fn returns_status(&self) -> bool {
        self.want_singleton_reported_state || self.want_multi_wec_reported_state
    }
}
