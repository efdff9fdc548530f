//! Kubernetes' rules for names and labels, and the well-known keys that spokesync uses.

use std::{borrow::Borrow, fmt, str::FromStr, sync::Arc};

use serde::{Deserialize, Serialize};

/// The field manager of every write that spokesync makes.
pub const FIELD_MANAGER: &str = "spokesync";
/// The name of the Lease, in the hub's namespace, that the leading hub replica holds.
pub const HUB_LEASE: &str = "spokesync-hub";
/// The finalizer that keeps a Delivery until its clusters have removed its objects.
pub const DELIVERY_FINALIZER: &str = "spokesync.io/removal";
/// The finalizer that keeps a Package while a Delivery or Facade names it, or a cluster runs it.
pub const PACKAGE_FINALIZER: &str = "spokesync.io/in-use";
/// The finalizer that keeps a Facade while there are objects of its kind.
pub const FACADE_FINALIZER: &str = "spokesync.io/instances";

/// The name of a rollout's last step, which has all the clusters that no other step selects.
pub const LAST_STEP: &str = "(rest)";

/// The type of the condition which says that a Delivery is ready, but something about it needs attention.
pub const CAVEAT: &str = "Caveat";

/// The prefix of the name of an expander's Secret. The expander's name follows it.
pub const EXPANDER_PREFIX: &str = "spokesync-expander-";

/// The key of a webhook's Secret.
pub const WEBHOOK_TOKEN: &str = "token";

/// The path to which a Source's webhook is posted.
pub fn webhook_path(namespace: &str, source: &str) -> String {
    format!("/hooks/{namespace}/{source}")
}

/// The name of the ConfigMap, in the hub's namespace, with the chart values for the agents that the hub installs.
pub const ENROLMENT_VALUES: &str = "spokesync-enrolment";

/// The hub namespace that holds per-cluster template properties.
pub const PROPERTIES_NAMESPACE: &str = "customization-properties";
/// The hub namespace for the CombinedStatus of cluster-scoped objects.
pub const REPORT_NAMESPACE: &str = "kubestellar-report";

pub mod label {
    /// On a WorkloadCluster: its own name, so that policies can select by it.
    pub const CLUSTER_NAME: &str = "spokesync.io/name";
    /// On a WorkloadCluster: `true` if the cluster's API server is also the hub's.
    pub const HUB_CLUSTER: &str = "spokesync.io/hub";
    /// On a WorkloadCluster that the hub has enrolled: the namespace of its Cluster API Cluster.
    pub const OWNER_NAMESPACE: &str = "spokesync.io/owner-namespace";
    /// The prefix of the only labels that are copied from a tenant's Cluster API Cluster to its WorkloadCluster.
    pub const TENANT_PREFIX: &str = "tenant.spokesync.io/";
    /// On a hub Namespace that is or was a tenant's: when it became one, in Unix seconds. A policy selects objects in
    /// such a namespace only if it lists the namespace by name.
    pub const TENANT_SINCE: &str = "spokesync.io/tenant-since";
    /// On a delivered object: `true`. On an object that the agent has left in place: the reason, such as
    /// `left-adopted`.
    pub const MANAGED: &str = "spokesync.io/managed";
    /// On a Secret that holds a revision: a digest of the name of the revision's owner.
    pub const REVISION_OF: &str = "spokesync.io/revision-of";
    /// On a hub object: how many clusters its singleton status could come from.
    pub const EXECUTING_COUNT: &str = "kubestellar.io/executing-count";
    /// On a hub object: its status is a copy of one cluster's.
    pub const SINGLETON_STATUS: &str = "managed-by.kubestellar.io/singletonstatus";
    /// On a hub object: its status is an aggregate of several clusters'.
    pub const MULTI_STATUS: &str = "managed-by.kubestellar.io/multiwecstatus";
    /// The labels that the hub puts on its objects when it returns their status from the clusters.
    pub const STATUS_MARKS: [&str; 3] = [EXECUTING_COUNT, SINGLETON_STATUS, MULTI_STATUS];
}

pub mod annotation {
    /// On a delivered object: the digest of the content that was applied.
    pub const DIGEST: &str = "spokesync.io/digest";
    /// On a delivered object: the ID of the hub that sent it.
    pub const HUB_ID: &str = "spokesync.io/hub-id";
    /// On a delivered object that the agent created: the object's key. A copy under another name does not match the
    /// key, and so does not count as created by the agent.
    pub const CREATED_AS: &str = "spokesync.io/created-as";
    /// On a tenant's delivered object: the user that the agent acted as.
    pub const APPLIED_AS: &str = "spokesync.io/applied-as";
    /// On a delivered object, also after it is left in place: the unit whose content was last written to it.
    pub const UNIT: &str = "spokesync.io/unit";
    /// On a delivered object: the tool that created the object, and from which spokesync has taken it over.
    pub const INHERITED_FROM: &str = "spokesync.io/inherited-from";
    /// The annotations that an agent adds to what it applies.
    pub const STAMPS: [&str; 6] = [DIGEST, HUB_ID, CREATED_AS, APPLIED_AS, UNIT, INHERITED_FROM];
    /// On a rendered object: with `true`, the agent neither writes nor deletes the object.
    pub const SKIP: &str = "spokesync.io/skip";
    /// On a workload object: `disabled` forbids deleting it from clusters. `enabled` allows that even if it was adopted
    /// or holds data.
    pub const PRUNE: &str = "spokesync.io/prune";
    /// On a workload object: `true` makes its strings Go templates.
    pub const EXPAND_TEMPLATES: &str = "control.kubestellar.io/expand-templates";
    /// On a policy: with `cluster`, a template error freezes only the clusters for which it occurs.
    pub const TEMPLATE_ERRORS: &str = "spokesync.io/template-errors";
    /// On a workload object: with `disabled`, the agent reports a conflict instead of adopting an existing object.
    pub const ADOPT: &str = "spokesync.io/adopt";
    /// On a workload object: with `enabled`, the agent deletes and recreates it when an immutable field changes.
    pub const REPLACE: &str = "spokesync.io/replace";
    /// On a workload object: comma-separated JSON pointers to the fields that are left to the cluster once the object
    /// is created.
    pub const IGNORE_DRIFT: &str = "spokesync.io/ignore-drift";
    /// On a delivered object or on the agent's namespace, set on the cluster itself: `true` stops the agent's writes to
    /// that object, or to the whole cluster.
    pub const SUSPEND: &str = "spokesync.io/suspend";
    /// On a WorkloadCluster: the `id` of the held deletions that may go ahead.
    pub const CONFIRM: &str = "spokesync.io/confirm-deletions";
    /// On one of spokesync's own objects: a new value makes the hub reconcile the object at once. The object's status
    /// echoes the value.
    pub const RECONCILE_AT: &str = "spokesync.io/reconcile-at";
    /// On a policy, a Delivery or an instance: a new value asks for an undo. It is JSON with any text in `at`, and
    /// optionally the number of a revision in `to`.
    pub const UNDO: &str = "spokesync.io/undo";
    /// On an Approval that its creator makes for another user: `console`.
    pub const RELAYED_BY: &str = "spokesync.io/relayed-by";
    /// On a Secret that holds a revision: the revision's owner.
    pub const OWNER: &str = "spokesync.io/owner";
    /// On a Delivery or an instance: a later time than before makes its charts generate all their passwords, keys and
    /// other generated values again.
    pub const REGENERATE_AT: &str = "spokesync.io/regenerate-at";
    /// Helm puts this annotation and `HELM_RELEASE_NAMESPACE` on each object of a release, except for hooks.
    pub const HELM_RELEASE_NAME: &str = "meta.helm.sh/release-name";
    pub const HELM_RELEASE_NAMESPACE: &str = "meta.helm.sh/release-namespace";
    /// On a Delivery: `true` lets a component render to no object.
    pub const ALLOW_EMPTY: &str = "spokesync.io/allow-empty";
    /// On a CRD that a Facade has generated: a digest of the spec that the hub last wrote.
    pub const FACADE_DIGEST: &str = "spokesync.io/facade-digest";
    /// On a Cluster API Cluster: `true` makes the hub install an agent on that cluster.
    pub const ENROLL: &str = "spokesync.io/enroll";
    /// On an enrolled Cluster: what is deleted from its cluster before the Cluster itself goes. It is `LoadBalancers`
    /// (the default), `Volumes` for those and the volumes, or `None`.
    pub const CLEANUP: &str = "spokesync.io/cleanup";
    /// On an enrolled Cluster that is being deleted: `Running` while the hub has it paused for the cleanup, then `Done`.
    pub const CLEANUP_STATE: &str = "spokesync.io/cleanup-state";
    /// On such a Cluster: what the cleanup waits for.
    pub const CLEANUP_MESSAGE: &str = "spokesync.io/cleanup-message";
    /// On a WorkloadCluster that the hub has enrolled: the comma-separated keys of the labels that were copied from its
    /// Cluster API Cluster.
    pub const COPIED_LABELS: &str = "spokesync.io/copied-labels";
    /// On a WorkloadCluster: the labels that were copied from its OCM ManagedCluster, as JSON.
    pub const LENT_LABELS: &str = "spokesync.io/lent-labels";
    /// On a WorkloadCluster that a join has created: the ID of that join.
    pub const FIRST_JOIN: &str = "spokesync.io/first-join";
    /// On a Facade: when its CRD was deleted, and all instances with it. Clusters keep the objects of those instances
    /// until this annotation is removed.
    pub const CRD_DELETED: &str = "spokesync.io/crd-deleted";
    /// On a Package that was restored from a backup: its earlier `status.stages` as JSON, keyed by its family and
    /// version. On a suspended Source that was restored: its earlier `status.artifact`.
    pub const PINS: &str = "spokesync.io/pins";
    /// On a rendered object, also as a label: `disabled` exempts it from substitution.
    pub const SUBSTITUTE: &str = "spokesync.io/substitute";
    /// On a pod template: a hash of the ConfigMaps and Secrets that the pods use, so that a change to them restarts the
    /// pods.
    pub const CONFIG_HASH: &str = "spokesync.io/config-hash";
    /// On a chart's object: makes it a hook, and lists the events at which it runs.
    pub const HELM_HOOK: &str = "helm.sh/hook";
    pub const HELM_HOOK_WEIGHT: &str = "helm.sh/hook-weight";
    pub const HELM_HOOK_DELETE_POLICY: &str = "helm.sh/hook-delete-policy";
    /// The annotation in which `kubectl apply` keeps a copy of the whole object.
    pub const LAST_APPLIED: &str = "kubectl.kubernetes.io/last-applied-configuration";
    /// On a Service: `nodeport` keeps the node ports that the hub allocated.
    pub const PRESERVE: &str = "control.kubestellar.io/preserve";
    /// On a Binding: its lists of objects and clusters were cut short to fit into the API server.
    pub const TRUNCATED: &str = "spokesync.io/truncated";
    /// On a Binding: a digest by which a hub that has just started tells whether the stored `spec` is still current.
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
        if name.len() <= Self::MAX_LENGTH && is_dns_subdomain(name) {
            Ok(Self(name.into()))
        } else {
            Err(InvalidClusterName)
        }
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

pub fn is_dns_label(name: &str) -> bool {
    name.len() <= 63 && !name.contains('.') && is_dns_subdomain(name)
}

pub fn is_dns_subdomain(name: &str) -> bool {
    let is_letter = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
    name.len() <= 253 && name.split('.').all(|part| is_word(part, is_letter, "-"))
}

/// Returns whether `text` starts and ends with a letter, and has only letters and `punctuation` in between.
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
