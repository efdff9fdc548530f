//! A fleet of simulated clusters for the demo's console. They have no API server, and only say that they apply things.

use serde_json::json;

use super::Demo;
use crate::bench::{Agents, SimulatedCluster, Trouble};

const REGIONS: [&str; 6] = ["europe", "africa", "america", "america", "asia", "asia"];
const TROUBLES: [(usize, Trouble); 2] = [
    (
        149,
        Trouble {
            object: "metrics",
            reason: "Forbidden",
            message: "exceeded quota: platform (simulated)",
            is_applied: false,
        },
    ),
    (
        97,
        Trouble {
            object: "dns",
            reason: "InProgress",
            message: "1 of 2 replicas are ready (simulated)",
            is_applied: true,
        },
    ),
];
/// One in this many goes away.
const AWAY: usize = 83;
const ROLLOUT: &str = "rollout: {steps: [{name: staging, clusterSelectors: [{matchLabels: {env: staging}}]}, \
                       {name: prod, clusterSelectors: [{}], approval: {}}]}";

fn cluster(index: usize) -> SimulatedCluster {
    let env = match index / REGIONS.len() % 10 {
        0 => "staging",
        1..=5 => "prod",
        _ => "edge",
    };
    let troubled = TROUBLES.iter().find(|(period, _)| env != "staging" && index % period == period / 2);
    SimulatedCluster {
        name: format!("simulated-{index:04}"),
        labels: json!({"simulated": "true", "env": env, "region": REGIONS[index % REGIONS.len()]}),
        trouble: troubled.map(|(_, trouble)| *trouble),
    }
}

impl Demo<'_> {
    /// Adds the clusters, and some Deliveries for them. A few clusters fail or go away, and a rollout awaits an approval.
    pub fn add_simulated_clusters(&self, count: usize) -> Agents {
        println!(
            "\n== Adding {count} simulated clusters. Their names and the label simulated=true mark them."
        );
        let hub = &self.fleet.lab.hub;
        let agents = Agents::enrol(&self.fleet, (0..count).map(cluster).collect());
        let deliver = |name: &str, labels: &str, version: u32, rollout: &str| {
            let object = format!(
                "{{apiVersion: v1, kind: ConfigMap, metadata: {{name: {name}}}, data: {{version: v{version}}}}}"
            );
            hub.apply(&format!(
                "{{apiVersion: spokesync.io/v1alpha1, kind: Delivery, metadata: {{name: {name}, namespace: {}}}, \
                 spec: {{clusterSelectors: [{{matchLabels: {{simulated: 'true', {labels}}}}}], \
                 components: [{{name: main, stages: [{{manifests: {{inline: '{object}'}}}}]}}], {rollout}}}}}",
                self.fleet.namespace
            ));
        };
        for (name, labels) in
            [("dns", ""), ("metrics", ""), ("kiosk", "env: edge"), ("ingress", "region: europe")]
        {
            deliver(name, labels, 1, "");
        }
        let ingress = format!("deliveries/{}/ingress", self.fleet.namespace);
        hub.expect(&ingress, "status: {complianceState: Compliant}");
        deliver("ingress", "region: europe", 2, ROLLOUT);
        hub.expect(&ingress, "status: {rollout: {steps: [{waiting: 0}, {}]}}");
        let away = (AWAY..count).step_by(AWAY);
        away.clone().for_each(|index| agents.stop(index));
        away.for_each(|index| self.fleet.expect_connected(&cluster(index).name, false));
        agents
    }
}
