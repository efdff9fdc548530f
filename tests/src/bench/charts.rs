//! One chart to many simulated clusters: what it costs in runs of helm.

use std::time::Instant;

use serde_json::json;

use super::{
    Agents,
    git::{Renderer::Helm, delivery, publish, time_runs},
    in_turns,
    objects::{NAMESPACE, config_map, create},
    observe::{milliseconds, peak_mebibytes},
    report::{Section, Target},
    size::Size,
};
use crate::{Fleet, Lab};

const CLUSTERS: Size<usize> = Size::new(1000, 3);
const CLUSTERS_WITH_SECRETS: Size<usize> = Size::new(200, 2);
const DESCRIPTION: &str = "{apiVersion: v2, name: c, version: 1.0.0}";

const WITH_SECRETS: &str = r#"{{- $stored := lookup "v1" "Secret" .Release.Namespace "db" | dig "data" dict }}
apiVersion: v1
kind: Secret
metadata: {name: db}
data:
  password: {{ $stored.password | default (randAlphaNum 20 | b64enc) }}
  token: {{ randAlphaNum 40 | b64enc }}
---
{apiVersion: v1, kind: ConfigMap, metadata: {name: settings}, data: {key: "{{ .Values.key }}"}}
"#;

pub fn measure(rounds: u32) -> Section {
    let mut section = Section::new("Charts");
    for round in 0..rounds {
        eprintln!("charts: round {} of {rounds}", round + 1);
        measure_a_plain_one(&mut section);
        measure_one_with_secrets(round, &mut section);
    }
    section
}

fn measure_a_plain_one(section: &mut Section) {
    let lab = Lab::start(&[]);
    let fleet = Fleet::new(&lab, NAMESPACE);
    let hub = fleet.start_hub(&[]);
    let agents = Agents::start(&fleet, CLUSTERS.get());
    let template = config_map("ours", 0, "").to_string();
    let _git =
        publish(&lab, &[("Chart.yaml".into(), DESCRIPTION.into()), ("templates/a.yaml".into(), template)]);
    let started = Instant::now();
    create(&lab.hub, [delivery("chart", json!({"helm": {"chart": "."}}))]);
    let arrived = agents.until(|tally| tally.objects >= CLUSTERS.get());
    section.add(
        "A plain chart, to 1,000 simulated clusters",
        "ms",
        Target::None,
        milliseconds(started, arrived),
    );
    section.add("Runs of helm for that", "", Target::AtMost(1.0), Helm.runs(&hub));
}

fn measure_one_with_secrets(round: u32, section: &mut Section) {
    let lab = Lab::start(&[]);
    let fleet = Fleet::new(&lab, NAMESPACE);
    let mut hub = fleet.start_hub(&[]);
    let agents = Agents::start(&fleet, CLUSTERS_WITH_SECRETS.get());
    let files = [("Chart.yaml".into(), DESCRIPTION.into()), ("templates/a.yaml".into(), WITH_SECRETS.into())];
    let (repository, _web) = publish(&lab, &files);
    let bare = || time_runs(CLUSTERS_WITH_SECRETS.get(), |_| Helm.command(&repository, "."));
    let time_until = |objects_each: usize, start: &dyn Fn()| {
        let started = Instant::now();
        start();
        milliseconds(
            started,
            agents.until(|tally| tally.objects >= objects_each * CLUSTERS_WITH_SECRETS.get()),
        )
    };
    let install = || create(&lab.hub, [delivery("chart", json!({"helm": {"chart": "."}}))]);
    let times = in_turns(round, || time_until(2, &install), bare);
    section.compare(
        "A chart with secrets, installed on 200, against 200 runs of helm",
        "ms",
        Target::None,
        times,
    );

    let component = json!({"name": "c", "values": {"key": "new"}, "stages": [{"sourceRef": {"name": "git"}, "helm": {"chart": "."}}]});
    let upgrade = || {
        lab.hub.patch(
            &format!("deliveries/{NAMESPACE}/chart"),
            &json!({"spec": {"components": [component]}}).to_string(),
        )
    };
    let times = in_turns(round, || time_until(3, &upgrade), bare);
    section.compare("The same, upgraded", "ms", Target::None, times);
    fleet.cli("wait delivery/chart").unwrap();
    assert_eq!(agents.tally().objects, 3 * CLUSTERS_WITH_SECRETS.get(), "only the ConfigMap has changed");
    section.add(
        "Runs of helm for both",
        "",
        Target::AtMost(2.0 * CLUSTERS_WITH_SECRETS.get() as f64),
        Helm.runs(&hub),
    );
    section.add("Hub's peak memory, without helm's", "MiB", Target::None, peak_mebibytes(&hub));

    hub.kill();
    let confirmed = agents.tally().confirmations;
    let hub = fleet.start_hub(&[]);
    agents.until(|tally| tally.confirmations >= confirmed + CLUSTERS_WITH_SECRETS.get());
    section.add("Runs of helm after a restart of the hub", "", Target::AtMost(0.0), Helm.runs(&hub));
}
