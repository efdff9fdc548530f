//! A problem as `status` shows it: once for all the clusters that have it.

use std::{collections::BTreeMap, fmt};

use serde::Serialize;

#[derive(Serialize)]
pub struct Problem {
    pub reason: String,
    /// What has the problem. It is empty if the problem is with the clusters themselves.
    pub subject: String,
    pub clusters: Vec<String>,
    pub message: String,
}

impl Problem {
    pub fn new(reason: impl fmt::Display, subject: &str, clusters: Vec<String>, message: &str) -> Self {
        Self { reason: reason.to_string(), subject: subject.into(), clusters, message: message.into() }
    }
}

/// Gathers the names of the clusters that have the same key.
pub fn group<'a, K: Ord>(clusters: impl Iterator<Item = (K, &'a String)>) -> BTreeMap<K, Vec<String>> {
    let mut groups = BTreeMap::<K, Vec<String>>::new();
    for (key, name) in clusters {
        groups.entry(key).or_default().push(name.clone());
    }
    groups
}
