//! Metrics, alerts and the dashboard, against a real Prometheus.

use std::fs;

use serde_json::{Value, json};
use spokesync_tests::{eventually, free_address, isolated, kubernetes_path, matches, repository, run};

use crate::{
    charts::helm,
    scenario::{CONFIG_MAPS, Scenario},
};

pub fn promtool(args: &[&str]) -> Result<String, String> {
    run(isolated(&kubernetes_path("promtool")).args(args).current_dir(repository()))
}

fn rendered(chart: &str, values: &str) -> Vec<Value> {
    let line = format!("helm template deploy/charts/spokesync-{chart} --set monitoring.enabled=true{values}");
    serde_saphyr::from_multiple(&helm("/nonexistent".as_ref(), &line).unwrap()).unwrap()
}

fn of_kind<'a>(objects: &'a [Value], kind: &'a str) -> impl Iterator<Item = &'a Value> {
    objects.iter().filter(move |object| object["kind"] == kind)
}

fn queries(value: &Value) -> Vec<String> {
    match value {
        Value::Object(members) if members.contains_key("expr") => {
            vec![value["expr"].as_str().unwrap().replace("$__rate_interval", "1m")]
        }
        Value::Object(members) => members.values().flat_map(queries).collect(),
        Value::Array(items) => items.iter().flat_map(queries).collect(),
        _ => Vec::new(),
    }
}

#[test]
fn the_alerts_pass_their_unit_tests() {
    promtool(&["test", "rules", "tests/monitoring/alerts.test.yaml"]).unwrap();
}

#[test]
fn each_monitor_selects_a_port_that_its_chart_has() {
    let (hub, agent) = (rendered("hub", ",mode=host"), rendered("agent", ",cluster=a,hub=b:1"));
    let monitor = &of_kind(&hub, "ServiceMonitor").next().unwrap()["spec"];
    let service = of_kind(&hub, "Service")
        .find(|service| service["metadata"]["labels"] == monitor["selector"]["matchLabels"]);
    assert_eq!(service.unwrap()["spec"]["ports"][0]["name"], monitor["endpoints"][0]["port"]);
    let monitor = &of_kind(&agent, "PodMonitor").next().unwrap()["spec"];
    let pod = &of_kind(&agent, "DaemonSet").next().unwrap()["spec"]["template"];
    assert_eq!(pod["metadata"]["labels"], monitor["selector"]["matchLabels"]);
    assert_eq!(pod["spec"]["containers"][0]["ports"][0]["name"], monitor["podMetricsEndpoints"][0]["port"]);
}

#[test]
fn prometheus_has_every_series_that_alerts_and_dashboard_name_and_they_tell_the_truth() {
    let mut s = Scenario::start();
    let targets =
        [&s.hub_process, &s.agents[0]].map(|daemon| daemon.wait_for_log("serving metrics")["address"].take());
    let config = json!({"scrape_configs": [{"job_name": "spokesync", "scrape_interval": "1s", "static_configs": [{"targets": targets}]}]});
    let folder = tempfile::tempdir().unwrap();
    let address = free_address();
    fs::write(folder.path().join("prometheus.yml"), config.to_string()).unwrap();
    let mut command = isolated(&kubernetes_path("prometheus"));
    command.current_dir(folder.path()).arg(format!("--web.listen-address={address}"));
    let _prometheus = s.fleet.lab.spawn("prometheus", command);
    let ask =
        |query: &str| promtool(&["query", "instant", "--format=json", &format!("http://{address}"), query]);
    let expect = |query: &str, value: &str| {
        eventually(|| {
            let answer: Value = serde_json::from_str(&ask(query)?).unwrap();
            matches(&answer[0]["value"][1], &format!("'{value}'"))
                .then_some(())
                .ok_or(format!("{query} is {answer}"))
        })
    };

    s.hub.config_map("a", "one");
    s.policy("p", "both", CONFIG_MAPS);
    s.expect_ready("p", 1);
    expect("spokesync_hub_delivery_duration_seconds_count", "2");
    s.east.patch("configmaps/NS/a", "data: {key: drifted}");
    expect(r#"spokesync_agent_operations_total{result="repaired"}"#, "1");
    s.agents[1].stop();
    s.hub.config_map("a", "two");
    expect("spokesync_hub_delivery_duration_seconds_count", "3");
    s.hub.define_widgets(false);
    s.hub.object("NS.test/v1", "Widget", "w", "", "");
    s.policy("widgets", "east", "{apiGroup: NS.test}");
    for (query, value) in [
        (r#"spokesync_cluster_connected{cluster="west"}"#, "0"),
        (r#"spokesync_cluster_units_behind{cluster="west"}"#, "1"),
        (r#"spokesync_cluster_failed_objects{cluster="east"}"#, "1"),
        (r#"spokesync_hub_problems{reason="KindNotServed"}"#, "1"),
        (r#"spokesync_hub_bindings{state="behind"}"#, "2"),
        ("round((spokesync_agent_certificate_expiry_timestamp_seconds - time()) / 86400)", "30"),
        ("round((min(spokesync_cluster_certificate_expiry_timestamp_seconds) - time()) / 86400)", "30"),
    ] {
        expect(query, value);
    }

    let chart = rendered("hub", ",mode=host");
    let dashboard = of_kind(&chart, "ConfigMap").next().unwrap()["data"]["spokesync.json"].as_str().unwrap();
    let all = [
        queries(of_kind(&chart, "PrometheusRule").next().unwrap()),
        queries(&serde_json::from_str(dashboard).unwrap()),
    ];
    assert!(all.iter().all(|queries| queries.len() > 5));
    for query in all.concat() {
        ask(&query).unwrap();
        let words = query.split(|c: char| !c.is_alphanumeric() && c != '_');
        for series in words.filter(|word| word.starts_with("spokesync_") || word.starts_with("process_")) {
            expect(&format!("count({series}) > bool 0"), "1");
        }
    }
}
