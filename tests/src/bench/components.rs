//! What an agent spends on very many components, as they come and as they go.

use serde_json::{Value, json};

use super::{
    in_turns,
    objects::{NAMESPACE, config_map, create, namespace, own, resource},
    observe::{Watcher, cpu_seconds, peak_mebibytes, wait_for_quiet},
    report::{Section, Target},
    size::Size,
};
use crate::{Fleet, Lab};

/// In the smaller of the two runs.
const DELIVERIES: Size<usize> = Size::new(20, 1);
const COMPONENTS_EACH: Size<usize> = Size::new(50, 2);

pub fn measure(rounds: u32) -> Section {
    let mut section = Section::new("10,000 components on one cluster, against 1,000");
    for round in 0..rounds {
        eprintln!("components: round {} of {rounds}", round + 1);
        let (small, large) = in_turns(round, || cost(DELIVERIES.get()), || cost(10 * DELIVERIES.get()));
        let figures = [
            ("Agent's CPU, to create", "s", Target::Times(12.0)),
            ("Agent's CPU, to remove", "s", Target::Times(12.0)),
            ("Hub's CPU, for both", "s", Target::None),
            ("Agent's peak memory", "MiB", Target::None),
        ];
        for ((name, unit, target), values) in figures.into_iter().zip(large.into_iter().zip(small)) {
            section.compare(name, unit, target, values);
        }
    }
    section
}

/// Each component has one ConfigMap.
fn delivery(number: usize) -> Value {
    let component = |index| {
        let object = config_map("ours", number * COMPONENTS_EACH.get() + index, "").to_string();
        json!({"name": format!("c{index}"), "stages": [{"manifests": {"inline": object}}]})
    };
    let components = Vec::from_iter((0..COMPONENTS_EACH.get()).map(component));
    own("Delivery", &format!("d{number}"), json!({"clusterSelectors": [{}], "components": components}))
}

fn cost(deliveries: usize) -> [f64; 4] {
    let lab = Lab::start(&["east"]);
    let fleet = Fleet::new(&lab, NAMESPACE);
    let east = &lab.clusters[0];
    let hub = fleet.start_hub(&["--deletion-brake=0"]);
    let agent = fleet.join(east, "env=prod");
    create(east, [namespace("ours")]);
    let mut watcher = Watcher::start(east, resource("v1", "ConfigMap"), "ours");
    let objects = deliveries * COMPONENTS_EACH.get();

    let at_first = [&agent, &hub].map(cpu_seconds);
    create(&lab.hub, (0..deliveries).map(delivery));
    watcher.sees_objects(objects);
    wait_for_quiet(lab.apis(), 2.0);
    let created = cpu_seconds(&agent);
    lab.hub.kubectl(&format!("delete --raw /apis/spokesync.io/v1alpha1/namespaces/{NAMESPACE}/deliveries"));
    watcher.sees_removals(objects);
    wait_for_quiet(lab.apis(), 2.0);
    [
        created - at_first[0],
        cpu_seconds(&agent) - created,
        cpu_seconds(&hub) - at_first[1],
        peak_mebibytes(&agent),
    ]
}
