//! The checks of a step, against a real Prometheus and with a chart's tests. `east` is the canary.

use std::fs;

use serde_json::json;
use spokesync_tests::{Web, eventually, free_address};

use crate::{
    gitops::{component, config_map, inline},
    scenario::Scenario,
    servers::serve,
    tenants,
};

fn rollout(check: &str, more: &str) -> String {
    let canary = "name: canary, clusterSelectors: [{matchLabels: {side: east}}]";
    format!("rollout: {{steps: [{{{canary}, checks: [{{name: fine, {check}}}]}}], {more}}}")
}

fn deliver(s: &Scenario, components: &str, rollout: &str) {
    let spec = format!("spec: {{clusterSelectors: [{{}}], components: [{components}], {rollout}}}");
    s.put("spokesync.io/v1alpha1", "Delivery", "d", &spec);
}

fn map(value: &str) -> String {
    component("c", &inline(&[&config_map("a", value)]), "")
}

#[test]
fn a_query_is_compared_with_the_old_revision_and_no_data_is_no_pass() {
    let s = Scenario::start();
    let web = Web::start(&s.folder(), None, None);
    let target = web.url.trim_start_matches("http://");
    let scrape = json!({
        "job_name": "shop", "scrape_interval": "200ms", "scrape_timeout": "200ms", "static_configs": [{"targets": [target]}],
    });
    fs::write(s.folder().join("prometheus.yml"), json!({"scrape_configs": [scrape]}).to_string()).unwrap();
    let address = free_address();
    let _prometheus = serve(&s, "prometheus", address.port(), &format!("--web.listen-address={address}"));
    let set_latency = |east: u32| {
        let samples = format!("latency{{cluster=\"east\"}} {east}\nlatency{{cluster=\"west\"}} 100\n");
        fs::write(s.folder().join("next"), samples).unwrap();
        fs::rename(s.folder().join("next"), s.folder().join("metrics")).unwrap();
        eventually(|| {
            let answer =
                crate::monitoring::promtool(&["query", "instant", &format!("http://{address}"), "latency"])?;
            answer.contains(&format!("=> {east} ")).then_some(()).ok_or(answer)
        });
    };
    let checked = |metric: &str| {
        let query = json!({
            "url": format!("http://{address}"), "query": format!("last_over_time({metric}{{cluster=\"{{{{ cluster.name }}}}\"}}[5m])"),
            "passIf": "baseline == null || result <= baseline * 1.2", "interval": "1s", "count": 2,
        });
        rollout(&format!("prometheus: {query}"), "onFailure: Rollback")
    };
    set_latency(110);
    for value in ["one", "two"] {
        deliver(&s, &map(value), &checked("latency"));
        s.west.expect_value("a", value);
        s.expect_compliant("d");
    }

    set_latency(130);
    deliver(&s, &map("slow"), &checked("latency"));
    s.expect_delivery("d", "RolledBack", "check fine has failed");
    s.east.expect_value("a", "two");
    deliver(&s, &map("unmeasured"), &checked("typo"));
    s.expect_delivery("d", "RolledBack", "no data");
    s.both().iter().for_each(|site| drop(site.expect_value("a", "two")));
}

#[test]
fn a_tenants_check_has_only_the_tenants_reach() {
    let s = tenants::start(&[]);
    let checked = |server: &str| {
        rollout(&format!("prometheus: {{{server}, query: up, passIf: 'true', interval: 1s}}"), "")
    };
    tenants::deliver(&s, "d", &map("one"), &checked("url: 'http://127.0.0.1:1'"));
    s.hub.expect_reason("deliveries/NS/d", "InvalidSpec", "service");
    tenants::deliver(&s, "d", &map("one"), &checked("service: {namespace: monitoring, name: prometheus}"));
    s.hub.expect_reason(
        "deliveries/NS/d",
        "RolloutHalted",
        "spokesync-tenant\" cannot get resource \"services/proxy",
    );
}

#[test]
fn a_charts_tests_run_on_the_step_that_asks_for_them_and_a_failure_halts() {
    let s = Scenario::start();
    s.east.kubectl("create namespace NS");
    s.east.kubectl("--namespace NS create serviceaccount default");
    let test = "{apiVersion: v1, kind: Pod, metadata: {name: probe, annotations: {helm.sh/hook: test}},
                 spec: {restartPolicy: Never, containers: [{name: c, image: i}]}}";
    let (repository, _web) = s.repository(&[
        ("Chart.yaml", "{apiVersion: v2, name: c, version: 1.0.0}"),
        ("templates/a.yaml", &config_map("a", "one")),
    ]);
    deliver(
        &s,
        &component("c", "{sourceRef: {name: git}, helm: {chart: .}}", ""),
        &rollout("helmTest: {}", ""),
    );
    s.hub.expect(&s.own("deliveries", "d"), "status: {clusters: [{message: '~it has none'}, {}]}");

    s.push(&repository, &[("templates/test.yaml", test)]);
    let first = s.east.expect("pods/NS/probe", "{}")["metadata"]["uid"].take();
    s.west.expect_gone("configmaps/NS/a");
    s.east.patch_status("pods/NS/probe", "{phase: Succeeded}");
    s.west.expect_value("a", "one");
    s.expect_compliant("d");
    s.west.expect_gone("pods/NS/probe");

    s.push(&repository, &[("templates/a.yaml", &config_map("a", "two"))]);
    eventually(|| {
        let uid = s.east.get("pods/NS/probe")["metadata"]["uid"].take();
        (uid.is_string() && uid != first).then_some(()).ok_or("the test has not run again".into())
    });
    s.east.patch_status("pods/NS/probe", "{phase: Failed}");
    s.expect_delivery("d", "RolloutHalted", "check fine has failed");
    s.west.expect_value("a", "one");
}
