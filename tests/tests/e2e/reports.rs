//! The reports on each cluster and on the fleet, and the hub's Events.

use spokesync_tests::eventually;

use crate::scenario::{CONFIG_MAPS, Scenario};

const VERSION: &str = env!("CARGO_PKG_VERSION");

fn columns(s: &Scenario, line: &str) -> Vec<Vec<String>> {
    s.hub.kubectl(line).lines().map(|line| line.split_whitespace().map(String::from).collect()).collect()
}

#[test]
fn a_cluster_reports_what_it_runs_with_the_worst_first() {
    let mut s = Scenario::start();
    s.west.apply("{apiVersion: v1, kind: Node, metadata: {name: one}}\n---\n{apiVersion: v1, kind: Node, metadata: {name: two}}");
    s.agents[1].stop();
    s.agents[1] =
        s.fleet.start_agent(s.west.api, &["--own-image", "example.com/spokesync:1", "--managed-by", "hand"]);
    s.hub.config_map("a", "one");
    s.hub.deployment("web");
    s.hub.define_widgets(false);
    s.hub.object("NS.test/v1", "Widget", "w", "", "");
    s.policy("a-settings", "both", CONFIG_MAPS);
    s.policy("b-web", "east", "{resources: [deployments], namespaces: [NS]}");
    s.policy("c-widgets", "east", "{apiGroup: NS.test}");

    let west = format!(
        "status: {{
           complianceState: Compliant, lastReportTime: '~T', cluster: {{serverVersion: '~v1.', platform: '~linux/', nodes: 2}},
           agent: {{version: {VERSION}, platform: '~linux/a', protocolVersion: 4, managedBy: hand}},
           components: [{{name: agent, image: 'example.com/spokesync:1', ready: true}}],
           reconcilers: [{{kind: Binding, stats: {{running: 1, failing: 0, suspended: 0}}}}],
           units: [{{owner: {{kind: Binding, name: a-settings}}, state: Ready, objects: {{total: 1, ready: 1}}}}]}}"
    );
    s.hub.expect("workloadclusters/west", &west);
    s.west.kubectl("delete node one two");
    s.hub.expect(
        "workloadclusters/east",
        "status: {complianceState: NonCompliant, reconcilers: [{stats: {running: 2, failing: 1}}], units: [
           {owner: {name: c-widgets}, state: Failed, reason: KindNotServed, objects: {total: 1, ready: 0},
            problems: [{apiVersion: NS.test/v1, kind: Widget, namespace: NS, name: w, message: '~does not serve'}]},
           {owner: {name: b-web}, state: Progressing, reason: NotCurrent, problems: [{apiVersion: apps/v1, name: web}]},
           {owner: {name: a-settings}, state: Ready}]}",
    );
    let explanation = s.fleet.cli(&s.hub.fill("explain deploy/web -n NS")).unwrap();
    assert!(explanation.contains("on east: applied, but not current"), "{explanation}");
    let table = columns(&s, "get wec east");
    assert_eq!(table[0][3..6], ["COMPLIANCE", "KUBERNETES", "AGENT"]);
    assert_eq!([&table[1][3], &table[1][5]], ["NonCompliant", VERSION]);

    s.hub.patch(
        "workloadclusters/east",
        "{spec: {suspend: true}, metadata: {annotations: {spokesync.io/reconcile-at: now}}}",
    );
    s.hub.expect(
        "workloadclusters/east",
        "status: {complianceState: Suspended, lastHandledReconcileAt: now, reconcilers: [{stats: {running: 0, failing: 0, suspended: 3}}]}",
    );
    s.agents[1].stop();
    s.hub.config_map("a", "two");
    s.hub.expect(
        "workloadclusters/west",
        "status: {complianceState: Unknown, components: [{ready: false}], units: [{state: Pending, reason: Disconnected}]}",
    );
}

#[test]
fn the_fleet_report_sums_up_and_comes_back_when_deleted_and_events_tell_the_story() {
    let mut s = Scenario::start();
    let good = s.hub.fill("NS-good");
    let bad = s.hub.fill("NS-bad");
    s.hub.config_map("a", "one");
    s.policy(&good, "both", CONFIG_MAPS);
    s.policy(&bad, "east", "{resources: ['*']}");
    s.hub.control("CustomTransform", "NS-broken", "{apiGroup: '', resource: secrets, remove: [data]}");
    s.hub.expect_event("Delivered", "objects: 1");
    s.hub.expect_event("NotSynced", "this clause would select every object");
    s.hub.expect_event("Invalid", "customtransform/NS-broken");
    for cluster in ["east", "west"] {
        s.hub.expect(&format!("workloadclusters/{cluster}"), "status: {agent: {}}");
    }
    s.agents[1].stop();
    let uid =
        s.hub.expect("workloadclusters/west", "status: {complianceState: Unknown}")["metadata"]["uid"].take();
    eventually(|| {
        let events = s
            .hub
            .kubectl(&format!("get events --field-selector involvedObject.uid={}", uid.as_str().unwrap()));
        (events.contains("Warning") && events.contains("Disconnected")).then_some(()).ok_or(events)
    });

    s.hub.delete("fleetreports/fleet");
    let report = format!(
        "status: {{
           hub: {{apiVersion: spokesync.io/v1alpha1, version: {VERSION}}}, cluster: {{serverVersion: '~v1.', nodes: 0}},
           components: [{{name: hub, ready: true}}], conditions: [{{type: Ready, status: 'False'}}],
           clusters: {{total: 2, connected: 1, compliant: 1, unknown: 1, agentVersions: {{{VERSION}: 2}}}},
           reconcilers: [{{kind: BindingPolicy, stats: {{running: 1, failing: 1}}}}, {{kind: Binding, stats: {{running: 0}}}},
                         {{kind: CustomTransform, stats: {{failing: 1}}}}, {{kind: StatusCollector}}, {{kind: Source}}, {{kind: Delivery}}, {{kind: Package}}, {{kind: Facade}}, {{kind: TenantGrant}}, {{kind: Notifier}}],
           problems: [{{kind: BindingPolicy, name: NS-bad, reason: NotSynced}}, {{kind: CustomTransform}},
                      {{kind: WorkloadCluster, name: west, reason: Disconnected}}]}}"
    );
    s.hub.expect("fleetreports/fleet", &report);
    assert_eq!(columns(&s, "get fleetreport")[1][..5], ["fleet", "False", "2", "1", "1"]);
    let other = "---\n{apiVersion: spokesync.io/v1alpha1, kind: FleetReport, metadata: {name: other}}";
    assert!(s.hub.api.try_kubectl(&["create", "-f", "-"], other).unwrap_err().contains("is named fleet"));
}
