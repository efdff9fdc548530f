//! What Helm's annotations say of a hook.

use serde_json::Value;
use spokesync_api::names::annotation;
use spokesync_proto::Manifest;

pub struct Hook {
    events: Vec<String>,
    policies: Vec<String>,
    pub weight: i64,
}

impl Hook {
    pub fn of(manifest: &Manifest) -> Self {
        let object: Value = serde_json::from_slice(manifest.json()).unwrap_or_default();
        let text = |key: &str| object["metadata"]["annotations"][key].as_str();
        let words = |text: &str| text.split(',').map(|word| word.trim().to_lowercase()).collect();
        Self {
            events: words(text(annotation::HELM_HOOK).unwrap_or_default()),
            policies: words(text("helm.sh/hook-delete-policy").unwrap_or("before-hook-creation")),
            weight: text("helm.sh/hook-weight").and_then(|weight| weight.trim().parse().ok()).unwrap_or(0),
        }
    }

    /// Such as `pre-install`.
    pub fn runs_at(&self, event: &str) -> bool {
        self.events.iter().any(|own| own == event)
    }

    /// Such as `hook-succeeded`.
    pub fn is_deleted(&self, when: &str) -> bool {
        self.policies.iter().any(|own| own == when)
    }
}
