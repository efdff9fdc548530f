//! A problem as `status` shows it: once for all the clusters that have it.

use std::{collections::BTreeMap, fmt};

use serde::Serialize;
use spokesync_api::{RolloutStatus, names::LAST_STEP};

#[derive(Serialize)]
pub struct Problem {
    pub reason: String,
    /// Empty if it is the clusters' own.
    pub subject: String,
    pub clusters: Vec<String>,
    pub message: String,
}

impl Problem {
    pub fn new(reason: impl fmt::Display, subject: &str, clusters: Vec<String>, message: &str) -> Self {
        Self { reason: reason.to_string(), subject: subject.into(), clusters, message: message.into() }
    }
}

/// A mistyped selector would otherwise skip the canary unnoticed.
pub fn empty_steps(rollout: &Option<RolloutStatus>) -> impl Iterator<Item = String> {
    let steps = rollout.iter().filter(|rollout| !rollout.undecided).flat_map(|rollout| &rollout.steps);
    let has_others = steps.clone().any(|step| step.clusters > 0);
    let empty = steps.filter(move |step| has_others && step.clusters == 0 && step.name != LAST_STEP);
    empty.map(|step| format!("the step {} of its rollout has no cluster, and so tests nothing", step.name))
}

pub fn group<'a, K: Ord>(clusters: impl Iterator<Item = (K, &'a String)>) -> BTreeMap<K, Vec<String>> {
    let mut groups = BTreeMap::<K, Vec<String>>::new();
    clusters.for_each(|(key, name)| groups.entry(key).or_default().push(name.clone()));
    groups
}
