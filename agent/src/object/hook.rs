//! What Helm's annotations say of a hook.

use serde_json::Value;
use spokesync_api::names::annotation;
use spokesync_proto::Manifest;

/// The order in which Helm installs kinds. Any other kind comes after these.
const INSTALL_ORDER: &str = "PriorityClass Namespace NetworkPolicy ResourceQuota LimitRange PodSecurityPolicy \
    PodDisruptionBudget ServiceAccount Secret ConfigMap StorageClass PersistentVolume PersistentVolumeClaim \
    CustomResourceDefinition ClusterRole ClusterRoleBinding Role RoleBinding Service DaemonSet Pod \
    ReplicationController ReplicaSet Deployment HorizontalPodAutoscaler StatefulSet Job CronJob IngressClass \
    Ingress APIService MutatingWebhookConfiguration ValidatingWebhookConfiguration";

/// The sort key of a kind in Helm's install order. It orders hooks that have the same weight and name.
pub fn install_order(kind: &str) -> (usize, &str) {
    (INSTALL_ORDER.split(' ').position(|known| known == kind).unwrap_or(usize::MAX), kind)
}

pub struct Hook {
    events: Vec<String>,
    policies: Vec<String>,
    pub weight: i64,
}

impl Hook {
    /// The event of Argo CD's `Sync` hooks.
    pub const WITH_ITS_WAVE: &str = "sync";
    /// A delete policy that Argo CD's hooks get in addition to `hook-succeeded`: the hook is deleted only when all
    /// waves are done.
    pub const AT_THE_END: &str = "at-the-end";

    pub fn of(manifest: &Manifest) -> Self {
        let object: Value = serde_json::from_slice(manifest.json()).unwrap_or_default();
        let text = |key: &str| object["metadata"]["annotations"][key].as_str();
        let words = |text: &str| text.split(',').map(|word| word.trim().to_lowercase()).collect();
        Self {
            events: words(text(annotation::HELM_HOOK).unwrap_or_default()),
            policies: words(text(annotation::HELM_HOOK_DELETE_POLICY).unwrap_or("before-hook-creation")),
            weight: text(annotation::HELM_HOOK_WEIGHT)
                .and_then(|weight| weight.trim().parse().ok())
                .unwrap_or(0),
        }
    }

    /// Whether the hook runs at this event, such as `pre-install`.
    pub fn runs_at(&self, event: &str) -> bool {
        self.events.iter().any(|listed| listed == event)
    }

    /// Whether the hook has this delete policy, such as `hook-succeeded`.
    pub fn is_deleted(&self, when: &str) -> bool {
        self.policies.iter().any(|policy| policy == when)
    }
}
