//! Translates Argo CD's hooks and sync waves, in stages other than charts, into what an agent runs: waves, and Helm's
//! hook annotations. In those stages, a Helm hook means what it means to Argo CD.

use std::collections::BTreeSet;

use anyhow::{Context, bail};
use serde_json::Value;
use spokesync_api::{
    marks::{ARGO_HOOK, ARGO_HOOK_DELETE_POLICY, ARGO_WAVE, Marks},
    names::annotation,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Phase {
    PreSync,
    Sync,
    PostSync,
    PreDelete,
    PostDelete,
}

/// When an object is applied.
#[derive(Debug, Default)]
pub struct Timing {
    /// The phases in which the hook runs. Empty for an object that is not a hook.
    phases: BTreeSet<Phase>,
    wave: i32,
    pub is_skipped: bool,
}

/// Whether the object is a piece of work, such as a Job, and not something that other objects use.
pub fn runs(object: &Value) -> bool {
    ["Job", "Pod", "Workflow"].iter().any(|kind| object["kind"] == *kind)
}

impl Timing {
    pub fn of(marks: &Marks) -> anyhow::Result<Self> {
        let mut timing = Self::default();
        let argo = Vec::from_iter(marks.items(ARGO_HOOK));
        let helm = Vec::from_iter(marks.items(annotation::HELM_HOOK));
        for word in &argo {
            timing.phases.insert(match *word {
                "PreSync" => Phase::PreSync,
                "Sync" => Phase::Sync,
                "PostSync" => Phase::PostSync,
                "PreDelete" => Phase::PreDelete,
                "PostDelete" => Phase::PostDelete,
                "Skip" => continue,
                _ => bail!("{ARGO_HOOK}: {word:.40} cannot be honoured; use PreSync, Sync, PostSync, PreDelete, PostDelete or Skip"),
            });
        }
        if argo.is_empty() {
            timing.phases.extend(helm.iter().filter_map(|event| match *event {
                "pre-install" | "pre-upgrade" => Some(Phase::PreSync),
                "post-install" | "post-upgrade" => Some(Phase::PostSync),
                "pre-delete" => Some(Phase::PreDelete),
                "post-delete" => Some(Phase::PostDelete),
                _ => None,
            }));
        }
        // A hook without a phase is either `Skip`, or one of Helm's hooks for tests and rollbacks.
        timing.is_skipped =
            timing.phases.is_empty() && (!argo.is_empty() || !helm.is_empty() && helm != ["crd-install"]);
        let during_sync = timing.phases.iter().filter(|phase| **phase <= Phase::PostSync);
        if during_sync.count() > 1 && timing.phases.contains(&Phase::Sync) {
            bail!(
                "{ARGO_HOOK}: Sync cannot be honoured together with PreSync or PostSync; make two hooks of it"
            );
        }
        timing.wave = match marks.annotation(ARGO_WAVE) {
            Some(wave) => wave
                .trim()
                .parse()
                .ok()
                .with_context(|| format!("{ARGO_WAVE} is {wave:.40?}, not a whole number"))?,
            None if timing.is_hook() => marks
                .annotation(annotation::HELM_HOOK_WEIGHT)
                .and_then(|weight| weight.trim().parse().ok())
                .unwrap_or(0),
            None => 0,
        };
        Ok(timing)
    }

    /// Returns the timing of an object in a chart. A chart is installed as by Helm, which ignores Argo CD's
    /// annotations. But an Argo CD hook for a deletion is refused, as it must not run at an install.
    pub fn in_a_chart(marks: &Marks) -> anyhow::Result<Self> {
        let deletion = marks.items(ARGO_HOOK).find(|word| ["PreDelete", "PostDelete"].contains(word));
        if let Some(word) = deletion
            && marks.annotation(annotation::HELM_HOOK).is_none()
        {
            bail!("{ARGO_HOOK}: {word} cannot be honoured in a chart; add {}", annotation::HELM_HOOK);
        }
        Ok(Self::default())
    }

    pub fn is_hook(&self) -> bool {
        !self.phases.is_empty()
    }

    /// The object's sync wave, or `None` for a hook that runs before or after all sync waves.
    pub fn sync_wave(&self) -> Option<i32> {
        (!self.is_hook() || self.phases.contains(&Phase::Sync)).then_some(self.wave)
    }

    /// The index of the object's wave among the sync `waves` of its stage.
    pub fn position(&self, waves: &BTreeSet<i32>) -> anyhow::Result<usize> {
        let [is_first, is_last] = [Phase::PreSync, Phase::PostSync].map(|phase| self.phases.contains(&phase));
        if is_first && is_last && waves.len() > 1 {
            bail!(
                "{ARGO_HOOK}: PreSync with PostSync cannot be honoured among several sync waves; make two hooks of it"
            );
        }
        Ok(match self.sync_wave() {
            Some(wave) => waves.range(..wave).count(),
            None if is_last => waves.len().saturating_sub(1),
            None => 0,
        })
    }

    /// Gives a hook the annotations that an agent reads.
    pub fn annotate(&self, marks: &Marks, object: &mut Value) -> anyhow::Result<()> {
        let events = self.phases.iter().map(|phase| match phase {
            Phase::PreSync => "pre-install,pre-upgrade",
            // An agent that knows `sync` starts the hook with its wave. An older one runs it after that.
            Phase::Sync => "sync,post-install,post-upgrade",
            Phase::PostSync => "post-install,post-upgrade",
            Phase::PreDelete => "pre-delete",
            Phase::PostDelete => "post-delete",
        });
        let mut policies = BTreeSet::from_iter(marks.items(annotation::HELM_HOOK_DELETE_POLICY));
        for word in marks.items(ARGO_HOOK_DELETE_POLICY) {
            policies.insert(match word {
                "HookSucceeded" => "hook-succeeded",
                "HookFailed" => "hook-failed",
                "BeforeHookCreation" => "before-hook-creation",
                _ => bail!("{ARGO_HOOK_DELETE_POLICY}: {word:.40} is not HookSucceeded, HookFailed or BeforeHookCreation"),
            });
        }
        // Argo CD deletes a hook when the whole sync has succeeded, as later waves may use it.
        if policies.contains("hook-succeeded") && self.phases.iter().any(|phase| *phase <= Phase::PostSync) {
            policies.insert("at-the-end");
        }
        // Hooks of one wave run in turn here, so a Job must come after its ServiceAccount and its ConfigMap.
        let runs = runs(object);
        let annotations = &mut object["metadata"]["annotations"];
        annotations[annotation::HELM_HOOK] = Vec::from_iter(events).join(",").into();
        annotations[annotation::HELM_HOOK_WEIGHT] =
            (2 * i64::from(self.wave) + i64::from(runs)).to_string().into();
        if !policies.is_empty() {
            annotations[annotation::HELM_HOOK_DELETE_POLICY] = Vec::from_iter(policies).join(",").into();
        }
        Ok(())
    }
}
