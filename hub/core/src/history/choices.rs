//! What an owner's templates come to on each cluster. A change of that is a new revision, and a cluster that joins or
//! leaves is none.

use std::collections::BTreeMap;

use spokesync_api::{Revision, Variation, names::ClusterName};
use spokesync_proto::Digest;

use crate::rollout::fingerprint;

#[derive(Clone, Default, PartialEq)]
pub struct Choices(BTreeMap<ClusterName, Digest>);

/// The choices of all clusters that have been seen under one revision. A status has room only for their sum.
pub struct SeenChoices {
    revision: i64,
    choices: Choices,
}

impl Choices {
    pub fn insert(&mut self, cluster: &ClusterName, choice: Digest) {
        self.0.insert(cluster.clone(), choice);
    }

    pub fn variation(&self, salt: &str) -> Option<Variation> {
        let name = |cluster: &ClusterName| Digest::of(cluster.as_str());
        let clusters = self.0.keys().map(name);
        let choices =
            self.0.iter().map(|(it, choice)| Digest::of_parts([name(it).as_bytes(), choice.as_bytes()]));
        let sum = |sum: Digest, part| sum.combine(part, u128::wrapping_add);
        Some(Variation {
            clusters: fingerprint(clusters.reduce(sum)?, salt),
            choices: fingerprint(choices.reduce(sum)?, salt),
        })
    }

    /// Whether some cluster has another choice than it had under the revision. `variation` is that of `self`. If
    /// clusters have come or gone while no hub was looking, that cannot be known, and the answer is `if_unknown`.
    pub fn differ_from(
        &self,
        variation: Option<&Variation>,
        revision: &Revision,
        seen: Option<&SeenChoices>,
        if_unknown: bool,
    ) -> bool {
        let seen = seen.filter(|seen| seen.revision == revision.number);
        match (revision.variation.as_ref().zip(variation), seen) {
            (Some((old, new)), _) if old.clusters == new.clusters => old.choices != new.choices,
            (_, Some(SeenChoices { choices: Self(seen), .. })) => {
                self.0.iter().any(|(cluster, choice)| seen.get(cluster).is_some_and(|old| old != choice))
            }
            (Some(_), None) => if_unknown,
            (None, None) => false,
        }
    }
}

impl SeenChoices {
    /// Adds the choices to those that have been seen under this revision. Returns `None` if there are none.
    pub fn after(earlier: Option<Self>, revision: i64, choices: &Choices) -> Option<Self> {
        let mut all =
            earlier.filter(|seen| seen.revision == revision).map(|seen| seen.choices).unwrap_or_default();
        all.0.extend(choices.0.iter().map(|(cluster, choice)| (cluster.clone(), *choice)));
        (!all.0.is_empty()).then_some(Self { revision, choices: all })
    }
}
