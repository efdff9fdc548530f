//! The user's edits on the hub, and what they mean each cluster to have.

use std::collections::{BTreeMap, BTreeSet};

use fastrand::Rng;
use serde_json::{Value, json};

use super::{CLUSTERS, NAMES, hub::Side};

pub const POLICIES: [&str; 2] = ["p", "q"];
const COLOURS: [&str; 3] = ["red", "green", "blue"];

/// A cluster's name, and an object's.
pub type Placed = (&'static str, &'static str);

#[derive(Default)]
pub struct User {
    version: u64,
    /// What each policy has selected without a break since the fleet last settled. That much, at
    /// least, it keeps while it is invalid.
    steady: BTreeMap<&'static str, BTreeSet<Placed>>,
}

fn selector(random: &mut Rng) -> Value {
    let colours = [(); 3].map(|()| random.choice(COLOURS));
    json!([{"matchExpressions": [{"key": "colour", "operator": "In", "values": colours}]}])
}

fn is_invalid(policy: &Value) -> bool {
    policy["spec"]["downsync"][0]["objectSelectors"][0]["matchExpressions"][0]["operator"] != "In"
}

impl User {
    pub fn edit(&mut self, hub: &mut Side, random: &mut Rng) {
        let name = random.choice(NAMES).unwrap();
        let policy = random.choice(POLICIES).unwrap();
        let labels = json!({"colour": random.choice(COLOURS)});
        match random.u32(..20) {
            choice @ 0..11 => {
                self.version += 1;
                let mut patch = json!({"metadata": {"namespace": "shop"}, "data": {"version": self.version.to_string(), "fixed": "yes"}});
                if choice < 5 || hub.store.get("configmaps", name).is_none() {
                    patch["metadata"]["labels"] = labels;
                }
                hub.write("configmaps", name, Some(patch));
            }
            11..13 => hub.write("configmaps", name, None),
            13 => hub.write(
                "workloadclusters",
                random.choice(CLUSTERS).unwrap(),
                Some(json!({"metadata": {"labels": labels}})),
            ),
            14..18 => self.set_policy(hub, policy, random),
            18 if hub.store.get("bindingpolicies", policy).is_some() => {
                let clause = json!({"objectSelectors": [{"matchExpressions": [{"key": "colour", "operator": "Near"}]}]});
                hub.write("bindingpolicies", policy, Some(json!({"spec": {"downsync": [clause]}})));
            }
            _ => hub.write("bindingpolicies", policy, None),
        }
    }

    pub fn set_policy(&mut self, hub: &mut Side, name: &str, random: &mut Rng) {
        let clause = json!({"resources": ["configmaps"], "objectSelectors": selector(random)});
        hub.write(
            "bindingpolicies",
            name,
            Some(json!({"spec": {"clusterSelectors": selector(random), "downsync": [clause]}})),
        );
    }

    pub fn invalid_policy(hub: &Side) -> Option<&'static str> {
        POLICIES.into_iter().find(|name| hub.store.get("bindingpolicies", name).is_some_and(is_invalid))
    }

    pub fn settled(&mut self, hub: &Side) {
        self.steady = POLICIES.map(|name| (name, selected(hub, name))).into();
    }

    pub fn wanted(&mut self, hub: &Side) -> BTreeSet<Placed> {
        let mut wanted = BTreeSet::new();
        for name in POLICIES {
            let steady = self.steady.entry(name).or_default();
            if !hub.store.get("bindingpolicies", name).is_some_and(is_invalid) {
                let selected = selected(hub, name);
                steady.retain(|placed| selected.contains(placed));
                wanted.extend(selected);
            }
            wanted.extend(steady.iter());
        }
        wanted
    }
}

fn selected(hub: &Side, policy: &str) -> BTreeSet<Placed> {
    let Some(spec) = hub.store.get("bindingpolicies", policy).map(|policy| &policy["spec"]) else {
        return BTreeSet::new();
    };
    let matches = |selectors: &Value, resource, name| {
        let colours = selectors[0]["matchExpressions"][0]["values"].as_array().unwrap();
        hub.store
            .get(resource, name)
            .is_some_and(|object| colours.contains(&object["metadata"]["labels"]["colour"]))
    };
    let clusters =
        CLUSTERS.into_iter().filter(|name| matches(&spec["clusterSelectors"], "workloadclusters", name));
    let objects =
        NAMES.into_iter().filter(|name| matches(&spec["downsync"][0]["objectSelectors"], "configmaps", name));
    clusters.flat_map(|cluster| objects.clone().map(move |object| (cluster, object))).collect()
}
