//! What a change would do to clusters.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use similar::TextDiff;
use spokesync_api::names::ClusterName;
use spokesync_render::render::SecretFinder;

use super::mask;

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Forecast {
    /// The errors that the change would introduce, by the title of the object that would have them.
    pub errors: BTreeMap<String, Vec<String>>,
    pub groups: Vec<Group>,
    /// The owners whose changes cannot all be previewed, each with the stage that reads from a cluster. What comes
    /// after that stage may change too.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub unforeseen: BTreeMap<String, String>,
    /// The clusters that would be sent something else and have made no dry run of it, by the reason.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub unanswered: BTreeMap<String, Vec<ClusterName>>,
    /// What else the reader should know.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub notes: Vec<String>,
}

/// Clusters that would all get the same changes.
#[derive(Serialize, Deserialize)]
pub struct Group {
    pub clusters: Vec<ClusterName>,
    pub changes: Vec<ObjectChange>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct ObjectChange {
    pub effect: Effect,
    pub object: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub note: Option<String>,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub diff: String,
}

/// The gravest comes first. Without a dry run on the cluster, there are only `Lose`, `Change` and `Gain`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Effect {
    Refuse,
    Conflict,
    Lose,
    Replace,
    Overwrite,
    Adopt,
    Change,
    Leave,
    Drift,
    Gain,
    Hook,
}

#[derive(Clone, Copy, PartialEq, Serialize, JsonSchema)]
pub enum Gravity {
    /// Something is lost, or does not arrive.
    Grave,
    Notable,
    Harmless,
}

impl Effect {
    /// The word that stands before the object.
    pub fn verb(self) -> (&'static str, Gravity) {
        match self {
            Self::Refuse => ("refuse", Gravity::Grave),
            Self::Conflict => ("conflict", Gravity::Grave),
            Self::Lose => ("lose", Gravity::Grave),
            Self::Replace => ("replace", Gravity::Grave),
            Self::Overwrite => ("overwrite", Gravity::Grave),
            Self::Adopt => ("adopt", Gravity::Notable),
            Self::Change => ("change", Gravity::Notable),
            Self::Leave => ("leave", Gravity::Notable),
            Self::Drift => ("drift", Gravity::Notable),
            Self::Gain => ("gain", Gravity::Harmless),
            Self::Hook => ("run", Gravity::Harmless),
        }
    }
}

impl Forecast {
    pub fn is_empty(&self) -> bool {
        self.errors.is_empty()
            && self.groups.is_empty()
            && self.unforeseen.is_empty()
            && self.unanswered.is_empty()
    }
}

/// Makes a group of each set of changes but the empty one. The groups with the gravest changes come first.
pub fn groups(clusters: BTreeMap<Vec<ObjectChange>, BTreeSet<ClusterName>>) -> Vec<Group> {
    let changing = clusters.into_iter().filter(|(changes, _)| !changes.is_empty());
    changing.map(|(changes, clusters)| Group { clusters: clusters.into_iter().collect(), changes }).collect()
}

/// A unified diff of two versions of an object as YAML, with the secret values masked.
pub fn text_diff(
    [mut before, mut after]: [Value; 2],
    secrets: &SecretFinder,
    context_lines: usize,
) -> String {
    mask::values([&mut before, &mut after], secrets);
    let [before, after] = [before, after].map(|object| serde_saphyr::to_string(&object).unwrap_or_default());
    let diff = TextDiff::configure().timeout(Duration::from_secs(1)).diff_lines(&before, &after);
    diff.unified_diff().context_radius(context_lines).to_string()
}
