use jiff::Timestamp;
use proptest::{collection::vec, option, prelude::*, sample::select};
use serde_json::json;
use spokesync_api::LabelSelector;
use spokesync_runtime::watch::WatchEvent;

use super::*;
use crate::{
    effects::Effects,
    model::{
        Now,
        testing::{raw, seeded},
    },
};

#[derive(Clone, Debug)]
enum Change {
    /// A cluster gets this value of the label `env`, or is deleted.
    Cluster(&'static str, Option<&'static str>),
    /// An owner selects the clusters with this value of the label `env`, or is deleted.
    Owner(&'static str, Option<&'static str>),
}

fn change() -> impl Strategy<Value = Change> {
    let name = || select(&["a", "b", "c"][..]);
    let value = || option::of(select(&["dev", "prod"][..]));
    prop_oneof![
        (name(), value()).prop_map(|(name, value)| Change::Cluster(name, value)),
        (name(), value()).prop_map(|(name, value)| Change::Owner(name, value)),
    ]
}

fn selecting(env: &str) -> ClusterSelector {
    let selector: LabelSelector = serde_json::from_value(json!({"matchLabels": {"env": env}})).unwrap();
    ClusterSelector::Labels {
        selectors: Selector::compile_all(&[selector], "", &mut Vec::new()),
        narrowing: None,
    }
}

proptest! {
    #![proptest_config(seeded(200))]

    #[test]
    fn both_indexes_and_the_changes_agree_with_a_plain_matcher(polls in vec(vec(change(), 0..4), 1..20)) {
        let settings = Arc::new(Settings::default());
        let mut fx = Effects::new(Now { instant: Instant::now(), wall: Timestamp::UNIX_EPOCH });
        let mut clusters = Clusters::new(settings.clone());
        let tenants = Tenants::new(settings.clone());
        let mut placements = Placements::new(settings);
        let mut labels = BTreeMap::new();
        let mut owners = BTreeMap::new();
        // This set is kept up to date from the reported changes alone, as later parts do it.
        let mut followed = BTreeSet::new();
        for changes in polls {
            let mut selectors = BTreeMap::new();
            for change in changes {
                match change {
                    Change::Cluster(name, env) => {
                        let object = raw(json!({"metadata": {"name": name, "labels": {"env": env.unwrap_or_default()}}}));
                        let event = if env.is_some() { WatchEvent::Present(object) } else { WatchEvent::Deleted(object) };
                        clusters.observe(event, &mut fx);
                        labels.insert(name.parse::<ClusterName>().unwrap(), env);
                    }
                    Change::Owner(name, env) => {
                        selectors.insert(OwnerId::Binding(name.into()), env.map(selecting));
                        owners.insert(OwnerId::Binding(name.into()), env);
                    }
                }
            }
            let cluster_changes = clusters.take_changes();
            let no_change = TenantChanges::default();
            let changes = placements.sync(
                Vec::from_iter(selectors), (&clusters, &cluster_changes), (&tenants, &no_change), fx.now(),
            );
            for (owner, moved) in changes.moved {
                for cluster in moved {
                    let pair = (owner.clone(), cluster);
                    if !followed.remove(&pair) {
                        followed.insert(pair);
                    }
                }
            }

            let mut expected = BTreeSet::new();
            for (owner, wanted) in &owners {
                for (cluster, env) in &labels {
                    let is_selected = wanted.is_some() && wanted == env;
                    prop_assert_eq!(placements.of(owner).selected.contains(cluster), is_selected);
                    prop_assert_eq!(placements.on(cluster).any(|placed| placed == owner), is_selected);
                    if is_selected {
                        expected.insert((owner.clone(), cluster.clone()));
                    }
                }
            }
            prop_assert_eq!(&followed, &expected);
        }
    }
}
