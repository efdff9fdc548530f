//! Kubernetes' rules for names and labels, and the well-known keys that spokesync uses.

use std::{borrow::Borrow, fmt, str::FromStr, sync::Arc};

use serde::{Deserialize, Serialize};

/// The field manager of every write.
pub const FIELD_MANAGER: &str = "spokesync";
/// The Lease, in the hub's namespace, of the hub that leads.
pub const HUB_LEASE: &str = "spokesync-hub";
/// Keeps a Delivery until its clusters have removed what it sent.
pub const DELIVERY_FINALIZER: &str = "spokesync.io/removal";
/// Keeps a Package while a Delivery names it, or a cluster has it.
pub const PACKAGE_FINALIZER: &str = "spokesync.io/in-use";
/// Keeps a Facade while its kind has objects.
pub const FACADE_FINALIZER: &str = "spokesync.io/instances";

/// The step of a rollout that has all clusters which no other has.
pub const LAST_STEP: &str = "(rest)";

/// The condition of a Delivery that is ready, and of which a person should know more.
pub const CAVEAT: &str = "Caveat";

/// What stands before an expander's name in that of its Secret.
pub const EXPANDER_PREFIX: &str = "spokesync-expander-";

/// The ConfigMap, in the hub's namespace, with the values of the agents that the hub installs.
pub const ENROLMENT_VALUES: &str = "spokesync-enrolment";

/// The hub namespace that holds per-cluster template properties.
pub const PROPERTIES_NAMESPACE: &str = "customization-properties";
/// The hub namespace for the CombinedStatus of cluster-scoped objects.
pub const REPORT_NAMESPACE: &str = "kubestellar-report";

pub mod label {
    /// On a WorkloadCluster: its own name, so that policies can select by it.
    pub const CLUSTER_NAME: &str = "spokesync.io/name";
    /// On a WorkloadCluster: its API server is the hub's own.
    pub const HUB_CLUSTER: &str = "spokesync.io/hub";
    /// On a WorkloadCluster that the hub has enrolled: the namespace of its Cluster.
    pub const OWNER_NAMESPACE: &str = "spokesync.io/owner-namespace";
    /// The only labels that a tenant's Cluster passes on start with this.
    pub const TENANT_PREFIX: &str = "tenant.spokesync.io/";
    /// On a hub Namespace that is or was a tenant's: since when, in Unix seconds. Policies do not select what
    /// is in it unless they name it.
    pub const TENANT_SINCE: &str = "spokesync.io/tenant-since";
    /// `true` on every object that an agent applies. On one that it has left in place, a word for why.
    pub const MANAGED: &str = "spokesync.io/managed";
    /// On a hub object: how many clusters its singleton status could come from.
    pub const EXECUTING_COUNT: &str = "kubestellar.io/executing-count";
    /// On a hub object: its status is a copy of one cluster's.
    pub const SINGLETON_STATUS: &str = "managed-by.kubestellar.io/singletonstatus";
    /// On a hub object: its status is an aggregate of several clusters'.
    pub const MULTI_STATUS: &str = "managed-by.kubestellar.io/multiwecstatus";
    /// The labels that status return puts on hub objects.
    pub const STATUS_MARKS: [&str; 3] = [EXECUTING_COUNT, SINGLETON_STATUS, MULTI_STATUS];
}

pub mod annotation {
    /// On a delivered object: the digest of the content that was applied.
    pub const DIGEST: &str = "spokesync.io/digest";
    /// On a delivered object: the ID of the hub that sent it.
    pub const HUB_ID: &str = "spokesync.io/hub-id";
    /// On a delivered object that the agent created: the object's own key, so that a copy under
    /// another name proves nothing.
    pub const CREATED_AS: &str = "spokesync.io/created-as";
    /// On a tenant's delivered object: the user that the agent acted as.
    pub const APPLIED_AS: &str = "spokesync.io/applied-as";
    /// On a delivered object: the unit whose content was last written to it.
    pub const UNIT: &str = "spokesync.io/unit";
    /// On a delivered object: the tool that had made it, and that spokesync has replaced.
    pub const INHERITED_FROM: &str = "spokesync.io/inherited-from";
    /// The annotations that an agent adds to what it applies.
    pub const STAMPS: [&str; 6] = [DIGEST, HUB_ID, CREATED_AS, APPLIED_AS, UNIT, INHERITED_FROM];
    /// On a rendered object: `true` has it neither written nor deleted.
    pub const SKIP: &str = "spokesync.io/skip";
    /// On a workload object: `disabled` or `enabled`.
    pub const PRUNE: &str = "spokesync.io/prune";
    /// On a workload object: `true` makes its strings Go templates.
    pub const EXPAND_TEMPLATES: &str = "control.kubestellar.io/expand-templates";
    /// On a policy: `cluster` lets a template error hold only the clusters that it occurs for.
    pub const TEMPLATE_ERRORS: &str = "spokesync.io/template-errors";
    /// On a workload object: `disabled` reports a conflict where it would be adopted.
    pub const ADOPT: &str = "spokesync.io/adopt";
    /// On a workload object: `enabled` deletes and creates it when an immutable field changes.
    pub const REPLACE: &str = "spokesync.io/replace";
    /// On a workload object: JSON pointers to what is left to the cluster once it is created.
    pub const IGNORE_DRIFT: &str = "spokesync.io/ignore-drift";
    /// On a cluster, on an object or on the agent's namespace: `true` stops the agent's writes.
    pub const SUSPEND: &str = "spokesync.io/suspend";
    /// On a WorkloadCluster: the `id` of the held deletions that may go ahead.
    pub const CONFIRM: &str = "spokesync.io/confirm-deletions";
    /// A new value has the object looked at now. Its status echoes the value.
    pub const RECONCILE_AT: &str = "spokesync.io/reconcile-at";
    /// A later time than before has the owner's charts make all their generated values anew.
    pub const REGENERATE_AT: &str = "spokesync.io/regenerate-at";
    /// Helm puts these two on each object of a release that is no hook.
    pub const HELM_RELEASE_NAME: &str = "meta.helm.sh/release-name";
    pub const HELM_RELEASE_NAMESPACE: &str = "meta.helm.sh/release-namespace";
    /// On a Delivery: `true` lets a component render to no object.
    pub const ALLOW_EMPTY: &str = "spokesync.io/allow-empty";
    /// On a CRD that a Facade has made: stands for the spec that the hub last wrote.
    pub const FACADE_DIGEST: &str = "spokesync.io/facade-digest";
    /// On a Cluster API Cluster: `true` has the hub install an agent there.
    pub const ENROLL: &str = "spokesync.io/enroll";
    /// On a WorkloadCluster that the hub has enrolled: the keys of the labels that it has copied, with commas between.
    pub const COPIED_LABELS: &str = "spokesync.io/copied-labels";
    /// On a WorkloadCluster: the labels that it has from its OCM ManagedCluster, as JSON.
    pub const LENT_LABELS: &str = "spokesync.io/lent-labels";
    /// On a WorkloadCluster that a join has created: the ID of that join.
    pub const FIRST_JOIN: &str = "spokesync.io/first-join";
    /// On a Facade: when its CRD was deleted. Clusters keep what the lost instances sent until this is removed.
    pub const CRD_DELETED: &str = "spokesync.io/crd-deleted";
    /// On a Package from a backup: the `status.stages` that it had, as JSON, under its family and version.
    /// On a suspended Source from one: its `status.artifact`.
    pub const PINS: &str = "spokesync.io/pins";
    /// On a rendered object, also as a label: `disabled` exempts it from substitution.
    pub const SUBSTITUTE: &str = "spokesync.io/substitute";
    /// On a pod template: stands for the ConfigMaps and Secrets that the pods use.
    pub const CONFIG_HASH: &str = "spokesync.io/config-hash";
    /// On a chart's object: the events at which it runs.
    pub const HELM_HOOK: &str = "helm.sh/hook";
    pub const HELM_HOOK_WEIGHT: &str = "helm.sh/hook-weight";
    pub const HELM_HOOK_DELETE_POLICY: &str = "helm.sh/hook-delete-policy";
    /// kubectl's copy of the whole object.
    pub const LAST_APPLIED: &str = "kubectl.kubernetes.io/last-applied-configuration";
    /// On a Service: `nodeport` keeps the node ports that the hub allocated.
    pub const PRESERVE: &str = "control.kubestellar.io/preserve";
    /// On a Binding: its lists were cut to fit into the API server.
    pub const TRUNCATED: &str = "spokesync.io/truncated";
    /// On a Binding: tells a hub that starts whether the stored `spec` is still current.
    pub const SPEC_DIGEST: &str = "spokesync.io/spec-digest";
}

/// The name of a WorkloadCluster. It is also a label value, hence the limit of 63 characters.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct ClusterName(Arc<str>);

#[derive(Debug, thiserror::Error)]
#[error(
    "a cluster name has 1 to 63 lower-case letters, digits, '-' and '.', and starts and ends with a letter \
     or digit"
)]
pub struct InvalidClusterName;

impl ClusterName {
    pub const MAX_LENGTH: usize = 63;

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl FromStr for ClusterName {
    type Err = InvalidClusterName;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        (name.len() <= Self::MAX_LENGTH && is_dns_subdomain(name))
            .then(|| Self(name.into()))
            .ok_or(InvalidClusterName)
    }
}

impl TryFrom<String> for ClusterName {
    type Error = InvalidClusterName;

    fn try_from(name: String) -> Result<Self, Self::Error> {
        name.parse()
    }
}

impl Borrow<str> for ClusterName {
    fn borrow(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for ClusterName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

pub fn is_label_key(key: &str) -> bool {
    let (prefix, name) = key.split_once('/').map_or((None, key), |(prefix, name)| (Some(prefix), name));
    prefix.is_none_or(is_dns_subdomain) && !name.is_empty() && is_label_value(name)
}

pub fn is_label_value(value: &str) -> bool {
    value.is_empty() || (value.len() <= 63 && is_word(value, |c| c.is_ascii_alphanumeric(), "-_."))
}

fn is_dns_subdomain(name: &str) -> bool {
    let is_letter = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
    name.len() <= 253 && name.split('.').all(|part| is_word(part, is_letter, "-"))
}

/// Letters at both ends, and letters or `punctuation` between them.
fn is_word(text: &str, is_letter: impl Fn(char) -> bool + Copy, punctuation: &str) -> bool {
    text.starts_with(is_letter)
        && text.ends_with(is_letter)
        && text.chars().all(|c| is_letter(c) || punctuation.contains(c))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn label_syntax_is_that_of_kubernetes() {
        for key in ["a", "A_b.c-d", "example.com/Name", &"k".repeat(63)] {
            assert!(is_label_key(key), "{key}");
        }
        for key in ["", "-a", "a b", "/a", "a/", "a/b/c", "Example.com/a", "a..b/c", "é", &"k".repeat(64)] {
            assert!(!is_label_key(key), "{key}");
        }
        assert!(is_label_value(""));
        assert!(!is_label_value("system:admin"));
    }

    #[test]
    fn a_cluster_name_is_both_an_object_name_and_a_label_value() {
        for name in ["oslo", "team-a.edge-1", "1"] {
            assert_eq!(name.parse::<ClusterName>().unwrap().as_str(), name);
        }
        for name in ["", "Oslo", "a_b", "a.", "a/b", &"c".repeat(64)] {
            assert!(name.parse::<ClusterName>().is_err(), "{name}");
        }
    }
}
