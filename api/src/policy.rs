use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{BindingStatus, LabelSelector, RolloutSpec, is_false, selector::checked_selectors};

/// Which objects on the hub are delivered to which clusters. Every selected object goes to every selected cluster.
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
    /// Label selectors for the clusters to deliver to. A WorkloadCluster is selected if any selector matches its
    /// labels. Without selectors no cluster is selected, and `[{}]` selects all. The hub's own cluster is never
    /// selected.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(schema_with = "checked_selectors")]
    pub cluster_selectors: Vec<LabelSelector>,
    /// Clauses that select the objects on the hub to deliver. An object is selected if any clause matches it. If
    /// several match, an option such as `createOnly` applies if any of them sets it.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub downsync: Vec<DownsyncClause>,
    /// Gives each change to a few clusters at a time, and stops if it fails there. By default, all clusters get a
    /// change at once.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rollout: Option<RolloutSpec>,
    /// How many revisions `status.history` keeps, from 0 to 50. The default is 10. With 0 there is nothing to undo to,
    /// and only a rollout with approvals keeps the revisions that it needs.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(range(max = 50))]
    pub history_limit: Option<u32>,
    /// What happens to an object that already existed on a cluster when the policy first delivered it. It is managed in
    /// either case. When it is no longer wanted, `Keep`, the default, leaves it in place, and `Own` deletes it like an
    /// object that spokesync created.
    #[serde(default, skip_serializing_if = "Adoption::is_default")]
    pub adoption: Adoption,
}

/// What happens to an object that already existed on a cluster, once it is no longer wanted. `Keep` leaves it in place,
/// and `Own` deletes it like an object that spokesync created.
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

/// A clause matches an object that passes all the tests that it sets. At least one test must rule something out, so
/// `resources: ["*"]` alone is invalid.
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
    /// The API group that the object must be in, such as `apps`. `""` is the core group, and `"*"` is not a wildcard
    /// here. By default, any group matches.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub api_group: Option<String>,
    /// Matches an object whose resource is in this list, as a lower-case plural such as `deployments`. Any resource
    /// matches if the list is empty or has `"*"`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub resources: Vec<String>,
    /// Matches an object whose namespace is in this list, which selects neither the Namespace itself nor other
    /// cluster-scoped objects. Any object matches if the list is empty or has `"*"`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub namespaces: Vec<String>,
    /// Matches an object if any of these label selectors matches the hub Namespace that the object is in. Any object,
    /// even a cluster-scoped one, matches if the list is empty or has `{}`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub namespace_selectors: Vec<LabelSelector>,
    /// Matches an object if any of these label selectors matches the object's own labels. Any object matches if the
    /// list is empty.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub object_selectors: Vec<LabelSelector>,
    /// Matches an object whose exact name is in this list. Any name matches if the list is empty or has `"*"`.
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
    /// If true, the object is created on a cluster where it is missing, and never changed where it exists.
    #[serde(default, skip_serializing_if = "is_false")]
    pub create_only: bool,
    /// The names of StatusCollectors to run over the object's status on its clusters. The hub writes their results to a
    /// CombinedStatus for the object.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub status_collectors: Vec<String>,
    /// If true, the object's `.status` on its cluster is copied to the object on the hub. This works only while the
    /// object goes to exactly one cluster; otherwise the copied status is cleared.
    #[serde(default, skip_serializing_if = "is_false")]
    pub want_singleton_reported_state: bool,
    /// If true, the object on the hub gets a `.status` that aggregates its status on all its clusters, for example with
    /// the lowest of each replica count. With only one cluster, that cluster's status is copied.
    #[serde(default, skip_serializing_if = "is_false", rename = "wantMultiWECReportedState")]
    pub want_multi_wec_reported_state: bool,
}

impl Modulation {
    /// Adds the options of another clause that matches the same object.
    pub fn merge(&mut self, other: &Self) {
        self.create_only |= other.create_only;
        self.want_singleton_reported_state |= other.want_singleton_reported_state;
        self.want_multi_wec_reported_state |= other.want_multi_wec_reported_state;
        self.status_collectors.extend_from_slice(&other.status_collectors);
        self.status_collectors.sort();
        self.status_collectors.dedup();
    }

    /// Returns whether the hub object's `.status` is to come from the clusters.
    pub fn returns_status(&self) -> bool {
        self.want_singleton_reported_state || self.want_multi_wec_reported_state
    }
}
