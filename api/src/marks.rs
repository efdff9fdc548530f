//! The labels and annotations by which Flux, Argo CD and Helm protect an object, in the spellings that
//! each of them accepts. The hub reads them in what it renders, and the agent on the live object.

use std::collections::BTreeMap;

use serde::Deserialize;

use crate::names::annotation;

const FLUX_PRUNE: &str = "kustomize.toolkit.fluxcd.io/prune";
const FLUX_RECONCILE: &str = "kustomize.toolkit.fluxcd.io/reconcile";
const FLUX_APPLY: &str = "kustomize.toolkit.fluxcd.io/ssa";
const FLUX_FORCE: &str = "kustomize.toolkit.fluxcd.io/force";
const FLUX_DRIFT: &str = "helm.toolkit.fluxcd.io/driftDetection";
const HELM_POLICY: &str = "helm.sh/resource-policy";
const ARGO_OPTIONS: &str = "argocd.argoproj.io/sync-options";
pub const ARGO_HOOK: &str = "argocd.argoproj.io/hook";
pub const ARGO_HOOK_DELETE_POLICY: &str = "argocd.argoproj.io/hook-delete-policy";
pub const ARGO_WAVE: &str = "argocd.argoproj.io/sync-wave";

/// The labels and annotations of an object's `metadata`, in which marks are looked for.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Marks {
    pub labels: BTreeMap<String, String>,
    pub annotations: BTreeMap<String, String>,
}

impl Marks {
    pub fn annotation(&self, key: &str) -> Option<&str> {
        self.annotations.get(key).map(String::as_str)
    }

    /// Returns the items of an annotation whose value is a comma-separated list.
    pub fn items(&self, key: &str) -> impl Iterator<Item = &str> {
        self.annotation(key).unwrap_or_default().split(',').map(str::trim).filter(|item| !item.is_empty())
    }

    /// Returns whether the Flux mark `key` has the value `word`. Flux accepts a mark as a label or as an annotation,
    /// and ignores the case of its value.
    fn flux_says(&self, key: &str, word: &str) -> bool {
        self.flux_words(key).any(|value| value.eq_ignore_ascii_case(word))
    }

    fn flux_words(&self, key: &str) -> impl Iterator<Item = &String> {
        self.labels.get(key).into_iter().chain(self.annotations.get(key))
    }

    /// Returns whether a mark forbids deleting the object. Argo CD's `confirm` asks for a person's decision, so the
    /// object is left for that person to delete.
    pub fn forbid_deletion(&self) -> bool {
        const ARGO_KEEPS: [&str; 4] = ["Prune=false", "Prune=confirm", "Delete=false", "Delete=confirm"];
        self.flux_says(FLUX_PRUNE, "disabled")
            || self.exclusion().is_some()
            || self.items(ARGO_OPTIONS).any(|option| ARGO_KEEPS.contains(&option))
            || self.items(HELM_POLICY).any(|policy| policy.eq_ignore_ascii_case("keep"))
    }

    /// Returns the key of the mark that forbids every write to the object, if there is one.
    pub fn exclusion(&self) -> Option<&'static str> {
        let marks = [(FLUX_RECONCILE, "disabled"), (FLUX_APPLY, "Ignore")];
        marks.into_iter().find(|(key, word)| self.flux_says(key, word)).map(|(key, _)| key)
    }

    pub fn create_only(&self) -> bool {
        self.flux_says(FLUX_APPLY, "IfNotPresent")
    }

    /// Returns whether the object may be deleted and created again when an immutable field changes.
    pub fn allow_replacement(&self) -> bool {
        match self.annotation(annotation::REPLACE) {
            Some(word) => word == "enabled",
            None => {
                self.flux_says(FLUX_FORCE, "enabled")
                    || self.items(ARGO_OPTIONS).any(|option| option == "Force=true")
            }
        }
    }

    /// Returns whether changes to the object on the cluster are left alone. Changes to its source are still applied.
    pub fn tolerate_drift(&self) -> bool {
        self.flux_says(FLUX_DRIFT, "disabled")
    }

    /// Fails if a Flux mark has a value that Flux does not know, as the mark was probably meant to protect the object.
    pub fn check(&self) -> Result<(), String> {
        let choices: [(&str, &[&str]); 3] = [
            (FLUX_APPLY, &["Override", "Merge", "IfNotPresent", "Ignore"]),
            (FLUX_PRUNE, &["enabled", "disabled"]),
            (FLUX_RECONCILE, &["enabled", "disabled"]),
        ];
        for (key, known) in choices {
            let is_known = |word: &&String| known.iter().any(|choice| choice.eq_ignore_ascii_case(word));
            if let Some(word) = self.flux_words(key).find(|word| !word.is_empty() && !is_known(word)) {
                return Err(format!("{key} is {word:.40?}, which is not one of {}", known.join(", ")));
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn annotated(key: &str, value: &str) -> Marks {
        Marks { annotations: [(key.into(), value.into())].into(), ..Marks::default() }
    }

    fn labelled(key: &str, value: &str) -> Marks {
        Marks { labels: [(key.into(), value.into())].into(), ..Marks::default() }
    }

    #[test]
    fn each_tool_is_read_where_it_looks_and_as_it_spells() {
        for (marks, is_kept) in [
            (annotated(FLUX_PRUNE, "Disabled"), true),
            (labelled(FLUX_PRUNE, "disabled"), true),
            (labelled(FLUX_RECONCILE, "DISABLED"), true),
            (annotated(FLUX_APPLY, "ignore"), true),
            (annotated(FLUX_APPLY, "IfNotPresent"), false),
            (annotated(FLUX_PRUNE, "enabled"), false),
            (annotated(ARGO_OPTIONS, "Validate=false , Prune=false"), true),
            (annotated(ARGO_OPTIONS, "Delete=confirm"), true),
            (annotated(ARGO_OPTIONS, "PruneLast=true"), false),
            (annotated(HELM_POLICY, " Keep\n"), true),
            (labelled(HELM_POLICY, "keep"), false),
        ] {
            assert_eq!(marks.forbid_deletion(), is_kept, "{marks:?}");
        }
        assert!(labelled(FLUX_APPLY, "ifnotpresent").create_only());
        assert!(annotated(ARGO_OPTIONS, "Force=true,Replace=true").allow_replacement());
        assert!(!annotated(ARGO_OPTIONS, "Replace=true").allow_replacement());
    }

    #[test]
    fn a_misspelt_value_is_refused_by_name() {
        let error = annotated(FLUX_APPLY, "IfNotExists").check().unwrap_err();
        assert!(error.contains(FLUX_APPLY) && error.contains("IfNotExists"), "{error}");
        assert_eq!(labelled(FLUX_APPLY, "merge").check(), Ok(()));
    }
}
