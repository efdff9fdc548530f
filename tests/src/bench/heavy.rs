//! A chart as heavy as kube-prometheus-stack, from a repository with an index as large as Bitnami's.

use std::{fmt::Write, fs, path::Path, time::Instant};

use serde_json::{Value, json};
use spokesync_proto::Digest;

use super::{
    objects::{NAMESPACE, config_map, create, filler, namespace, own, resource},
    observe::{Watcher, milliseconds, peak_mebibytes, resident_mebibytes, wait_for_quiet},
    report::{Section, Target},
    size::Size,
};
use crate::{Fleet, Lab, Web, isolated, kubernetes_path, run};

const CRDS: usize = 10;
const CRD_BYTES: Size<usize> = Size::new(450_000, 2000);
const INDEX_BYTES: Size<usize> = Size::new(26 << 20, 10_000);
const OTHER_OBJECTS: usize = 100;
const VERSIONS_OF_A_CHART: usize = 150;

pub fn measure(rounds: u32) -> Section {
    let mut section = Section::new("A chart with 4.5 MB of CRDs, from an index of 26 MiB");
    for round in 0..rounds {
        eprintln!("heavy: round {} of {rounds}", round + 1);
        measure_once(&mut section);
    }
    section
}

/// Its schema is a tree of small objects with descriptions, as one that embeds a pod's spec is.
fn crd(number: usize) -> Value {
    const BYTES_OF_A_GROUP: usize = 2000;
    let text = |seed| Vec::from_iter((0..10).map(|word| filler(7, seed * 10 + word))).join(" ");
    let object = |description: String, properties: Value| json!({"type": "object", "description": description, "properties": properties});
    let group = |group: usize| {
        let field = |field| {
            (format!("field{field}"), json!({"type": "string", "description": text(group * 10 + field)}))
        };
        (format!("group{group}"), object(text(group), (0..9).map(field).collect()))
    };
    let spec = object(text(number), (0..CRD_BYTES.get() / BYTES_OF_A_GROUP).map(group).collect());
    let version = json!({"name": "v1", "served": true, "storage": true, "schema": {"openAPIV3Schema": object(text(0), json!({"spec": spec}))}});
    json!({
        "apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition",
        "metadata": {"name": format!("k{number}s.heavy.example.com")},
        "spec": {
            "group": "heavy.example.com", "scope": "Namespaced", "versions": [version],
            "names": {"kind": format!("K{number}"), "plural": format!("k{number}s")},
        },
    })
}

/// Writes the chart's archive and the index into the folder.
fn publish(folder: &Path) {
    let chart = folder.join("heavy");
    ["crds", "templates"].iter().for_each(|name| fs::create_dir_all(chart.join(name)).unwrap());
    fs::write(chart.join("Chart.yaml"), "{apiVersion: v2, name: heavy, version: 1.0.0}").unwrap();
    let write = |path: String, object| {
        fs::write(chart.join(path), serde_saphyr::to_string(&object).unwrap()).unwrap()
    };
    (0..CRDS).for_each(|number| write(format!("crds/{number}.yaml"), crd(number)));
    (0..OTHER_OBJECTS)
        .for_each(|index| write(format!("templates/{index}.yaml"), config_map("ours", index, "")));
    run(isolated(&kubernetes_path("helm")).current_dir(folder).args(["package", "heavy"])).unwrap();

    let digest = Digest::of(fs::read(folder.join("heavy-1.0.0.tgz")).unwrap());
    let mut index = format!(
        "apiVersion: v1\nentries:\n  heavy:\n  - {{version: 1.0.0, digest: '{digest}', urls: [heavy-1.0.0.tgz]}}\n"
    );
    for number in 0.. {
        if index.len() >= INDEX_BYTES.get() {
            break;
        }
        let (name, version) =
            (format!("chart-{}", number / VERSIONS_OF_A_CHART), number % VERSIONS_OF_A_CHART);
        if version == 0 {
            writeln!(index, "  {name}:").unwrap();
        }
        let (images, digest, description) = (filler(400, number), filler(64, number), filler(200, number));
        writeln!(
            index,
            "  - annotations:\n      category: Infrastructure\n      images: |\n        {images}\n    apiVersion: v2\n    \
             created: \"2026-01-01T00:00:00Z\"\n    dependencies:\n    - name: common\n      tags:\n      - common\n      \
             version: 2.x.x\n    description: {description}\n    digest: {digest}\n    keywords:\n    - one\n    - two\n    \
             maintainers:\n    - name: Example\n      url: https://example.com\n    name: {name}\n    urls:\n    \
             - {name}-1.{version}.0.tgz\n    version: 1.{version}.0"
        )
        .unwrap();
    }
    fs::write(folder.join("index.yaml"), index).unwrap();
}

fn measure_once(section: &mut Section) {
    let lab = Lab::start(&["east"]);
    let fleet = Fleet::new(&lab, NAMESPACE);
    let east = &lab.clusters[0];
    let folder = lab.folder().join("charts");
    publish(&folder);
    let web = Web::start(&folder, None, None);
    let hub = fleet.start_hub(&[]);
    let agent = fleet.join(east, "env=prod");
    create(east, [namespace("ours")]);
    let mut watcher = Watcher::start(east, resource("v1", "ConfigMap"), "ours");

    let started = Instant::now();
    create(
        &lab.hub,
        [own("Source", "charts", json!({"helm": {"url": web.url}, "insecure": true, "interval": "1h"}))],
    );
    lab.hub.expect(&format!("sources/{NAMESPACE}/charts"), "status: {artifact: {}}");
    section.add("The index, until it is fetched", "ms", Target::None, milliseconds(started, Instant::now()));
    section.add("Hub's peak memory with the index", "MiB", Target::AtMost(80.0), peak_mebibytes(&hub));

    let started = Instant::now();
    let component =
        json!({"name": "c", "stages": [{"sourceRef": {"name": "charts"}, "helm": {"chart": "heavy"}}]});
    create(
        &lab.hub,
        [own("Delivery", "heavy", json!({"clusterSelectors": [{}], "components": [component]}))],
    );
    let time = milliseconds(started, watcher.sees_objects(OTHER_OBJECTS).1);
    lab.hub.expect(&format!("deliveries/{NAMESPACE}/heavy"), "status: {complianceState: Compliant}");
    wait_for_quiet(lab.apis(), 2.0);
    section.add("The chart, until all is on the cluster", "ms", Target::None, time);
    section.add("Hub's peak memory with the chart", "MiB", Target::AtMost(150.0), peak_mebibytes(&hub));
    section.add("Hub's memory afterwards", "MiB", Target::None, resident_mebibytes(&hub));
    section.add("Agent's peak memory", "MiB", Target::None, peak_mebibytes(&agent));
}
