//! Clusters in groups, by the value of one label.

use std::{cmp::Reverse, collections::BTreeMap};

use schemars::JsonSchema;
use serde::Serialize;
use spokesync_hub_core::view::State;

use super::{Fleet, Tally};

/// With more values of the label than this, the smallest groups are shown as one.
const MAX_GROUPS: usize = 15;
/// A fleet of up to this many clusters is shown with their names.
const SMALL_FLEET: usize = 60;

pub struct Grouping {
    pub groups: Vec<ClusterGroup>,
    /// The position of each cluster's group, by the cluster's slot.
    pub positions: Vec<usize>,
}

#[derive(Clone, Default, Serialize, JsonSchema)]
pub struct ClusterGroup {
    name: String,
    /// The parameter `selector` of `/clusters` that lists the group.
    selector: String,
    pub counts: Tally,
    /// Empty in a fleet of more than 60 clusters.
    clusters: Vec<NamedCluster>,
}

#[derive(Clone, Serialize, JsonSchema)]
struct NamedCluster {
    name: String,
    state: State,
}

impl Grouping {
    /// Groups the clusters in these slots. An empty key makes one group of all.
    pub fn new(fleet: &Fleet, key: &str, clusters: impl Iterator<Item = (usize, State)>) -> Self {
        let mut members = BTreeMap::<_, Vec<_>>::new();
        for (slot, state) in clusters {
            let value = fleet.clusters[slot].labels.get(key).map(String::as_str);
            members.entry(value).or_default().push((slot, state));
        }
        let unlabelled = members.remove(&None);
        let mut values =
            Vec::from_iter(members.into_iter().filter_map(|(value, members)| Some((value?, members))));
        let mut smallest = Vec::new();
        if values.len() > MAX_GROUPS {
            values.sort_by_key(|(_, members)| Reverse(members.len()));
            smallest = values.split_off(MAX_GROUPS - 1);
            values.sort_by_key(|(value, _)| *value);
        }
        let shown = Vec::from_iter(values.iter().map(|(value, _)| *value)).join(",");
        let name = |value: &str| if value.is_empty() { "(empty)".into() } else { value.to_owned() };
        let mut all = Vec::from_iter(
            values.into_iter().map(|(value, members)| (name(value), format!("{key}={value}"), members)),
        );
        if !smallest.is_empty() {
            let name = format!("{} other values", smallest.len());
            let members = smallest.into_iter().flat_map(|(_, members)| members).collect();
            all.push((name, format!("{key},{key} notin ({shown})"), members));
        }
        all.extend(unlabelled.map(|members| match key {
            "" => ("All clusters".into(), String::new(), members),
            _ => (format!("No {key}"), format!("!{key}"), members),
        }));

        let is_small = all.iter().map(|(.., members)| members.len()).sum::<usize>() <= SMALL_FLEET;
        let mut positions = vec![0; fleet.clusters.len()];
        let mut groups = Vec::new();
        for (name, selector, members) in all {
            let mut group = ClusterGroup { name, selector, ..ClusterGroup::default() };
            for (slot, state) in members {
                positions[slot] = groups.len();
                group.counts.add(state);
                if is_small {
                    group.clusters.push(NamedCluster { name: fleet.clusters[slot].name.to_string(), state });
                }
            }
            groups.push(group);
        }
        Self { groups, positions }
    }
}
