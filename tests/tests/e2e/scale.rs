//! What only shows with many clusters or objects. Nothing here is timed: the benchmark does that.

use serde_json::json;
use spokesync_runtime::ResourceType;
use spokesync_tests::{bench::Agents, block_on};

use crate::scenario::{CONFIG_MAPS, Scenario};

fn create_config_map(s: &Scenario, name: &str, bytes: usize) {
    let object = json!({"metadata": {"name": name}, "data": {"key": "x".repeat(bytes)}});
    let config_maps = ResourceType::new("", "v1", "ConfigMap", "configmaps");
    block_on(s.hub.api.kube.create(&config_maps, &s.hub.namespace, &object)).unwrap();
}

#[test]
fn a_fleet_behind_one_address_gets_its_objects_once_and_follows_a_killed_hub() {
    // More than may shake hands at once, and together more bytes than may be in flight.
    const CLUSTERS: usize = 200;
    let mut s = Scenario::hub_only(&[]);
    let agents = Agents::start(&s.fleet, CLUSTERS);
    create_config_map(&s, "large", 200_000);
    s.policy("p", "both", CONFIG_MAPS);
    s.hub.expect("bindingpolicies/p", &format!("status: {{summary: {{upToDate: {CLUSTERS}}}}}"));
    let before = agents.tally();
    assert_eq!(before.objects, CLUSTERS);

    s.hub_process.kill();
    s.hub_process = s.fleet.start_hub(&[]);
    assert!(!s.hub_process.log().contains("standing by"), "it waited for its own lease");
    agents.until(|tally| tally.completed >= before.completed + CLUSTERS);
    assert_eq!(agents.tally().objects, CLUSTERS);
    assert_eq!(s.hub_process.metric(r#"spokesync_hub_limited_total{limit="connections"}"#), 0.0);
}

#[test]
fn a_list_in_which_large_objects_follow_small_ones_is_read_whole() {
    let s = Scenario::start();
    (0..40).for_each(|index| create_config_map(&s, &format!("a{index}"), 1));
    (0..16).for_each(|index| create_config_map(&s, &format!("b{index}"), 900_000));
    s.hub.config_map("c", "last");
    s.policy("p", "east", "{resources: [configmaps], namespaces: [NS], objectNames: [a0, b7, c]}");
    s.expect_ready("p", 3);
    s.east.expect_value("c", "last");
    s.hub.kubectl("--namespace NS delete configmaps --all --wait=false");
}
