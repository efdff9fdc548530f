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
    /// The event of Argo CD's `Sync` hooks.
    pub const WITH_ITS_WAVE: &str = "sync";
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

    /// Such as `pre-install`. A hook that runs with its wave names later events only for agents that cannot do that.
    pub fn runs_at(&self, event: &str) -> bool {
        let names = |event| self.events.iter().any(|own| own == event);
        names(event) && !(names(Self::WITH_ITS_WAVE) && ["post-install", "post-upgrade"].contains(&event))
    }

    /// Such as `hook-succeeded`.
    pub fn is_deleted(&self, when: &str) -> bool {
        self.policies.iter().any(|own| own == when)
    }
}
