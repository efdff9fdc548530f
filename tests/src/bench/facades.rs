//! Instances of a Facade with one Jinja stage, in a tenant's namespace, to one real cluster.

use std::{collections::HashSet, time::Instant};

use futures::{StreamExt, stream};
use serde_json::{Value, json};
use spokesync_runtime::{Name, Patch};

use super::{
    in_turns,
    objects::{CONCURRENCY, apply, config_map, create, namespace, own, resource, stamped},
    observe::{Watcher, milliseconds, peak_mebibytes, wait_for_quiet, writes},
    report::{Section, Target},
    size::Size,
};
use crate::{Api, Fleet, Lab, block_on, eventually};

const INSTANCES: Size<usize> = Size::new(1000, 3);
const OBJECTS_EACH: usize = 4;
const GROUP: &str = "benchmark.example.com";

pub fn measure(rounds: u32) -> Section {
    let mut section = Section::new("Instances of a Facade");
    for round in 0..rounds {
        eprintln!("facades: round {} of {rounds}", round + 1);
        measure_once(round, &mut section);
    }
    section
}

fn instance(kind: &str, namespace: &str, index: usize) -> Value {
    json!({"apiVersion": format!("{GROUP}/v1"), "kind": kind, "metadata": {"namespace": namespace, "name": format!("i{index}")}, "spec": {"size": index}})
}

/// The Facade's kind is `Widget`. `Plain` has the same schema, and no hub looks at it.
fn set_up(hub: &Api, cluster: &Api) {
    let mut object = config_map("", 0, "{{ values.size }}");
    object["metadata"] = json!({"name": "{{ component.name }}-{{ index }}"});
    let template = format!("{{% for index in range({OBJECTS_EACH}) %}}\n---\n{object:#}\n{{% endfor %}}");
    let facade = json!({
        "group": GROUP, "version": "v1", "names": {"kind": "Widget", "plural": "widgets"}, "packageRef": {"name": "p"},
        "simpleSchema": {"spec": {"size": "integer"}}, "delivery": {"clusterSelectors": [{}]},
    });
    [hub, cluster].iter().for_each(|api| create(api, ["ours", "floor"].map(namespace)));
    cluster.kubectl("--namespace ours create rolebinding tenant --clusterrole cluster-admin --serviceaccount ours:spokesync-tenant");
    create(
        hub,
        [
            own(
                "Package",
                "p",
                json!({"family": "p", "version": "1.0.0", "stages": [{"jinja": {"inline": template}}]}),
            ),
            own("TenantGrant", "g", json!({"namespaceSelectors": [{}], "clusterSelectors": [{}]})),
            own("Facade", &format!("widgets.{GROUP}"), facade),
        ],
    );
    hub.kubectl(&format!("wait --for=condition=Ready facade/widgets.{GROUP}"));
    let mut crd = hub.get(&format!("customresourcedefinitions/widgets.{GROUP}"));
    (crd["metadata"], crd["spec"]["names"]) =
        (json!({"name": format!("plains.{GROUP}")}), json!({"kind": "Plain", "plural": "plains"}));
    create(hub, [crd]);
    // An API server delays the first writes to a new kind.
    for kind in ["Widget", "Plain"] {
        eventually(|| {
            hub.try_kubectl(
                &["create", "--dry-run=server", "--filename=-"],
                &instance(kind, "ours", 0).to_string(),
            )
        });
    }
}

/// From the first instance's creation until the last is `Compliant`, which it is only with its objects.
fn time_until_compliant(hub: &Api, kind: &str, namespace: &str, start: impl FnOnce()) -> f64 {
    let mut watcher = Watcher::start(hub, resource(&format!("{GROUP}/v1"), kind), namespace);
    let started = Instant::now();
    start();
    let mut done = HashSet::new();
    let ended = watcher.until(|object| {
        let is_compliant = String::from_utf8_lossy(&object.json).contains(r#""complianceState":"Compliant""#);
        is_compliant && done.insert(object.name) && done.len() == INSTANCES.get()
    });
    milliseconds(started, ended)
}

/// Each instance, its objects, and one status of the size of the hub's.
async fn write_plainly(hub: &Api, cluster: &Api) {
    let ready = json!({"type": "Ready", "status": "True", "reason": "Compliant", "message": "it is ready on 1 of 1 clusters", "lastTransitionTime": "2026-01-01T00:00:00Z"});
    let summary = json!({"selected": 1, "compliant": 1, "nonCompliant": 0, "pending": 0, "suspended": 0, "unknown": 0, "retained": 0});
    let status = json!({"status": {"observedGeneration": 1, "complianceState": "Compliant", "conditions": [ready], "summary": summary, "observedInputs": {"Facade/plains": "1"}}});
    let one = async |index: usize| {
        apply(hub, &instance("Plain", "floor", index)).await;
        for part in 0..OBJECTS_EACH {
            apply(cluster, &stamped(config_map("floor", index * OBJECTS_EACH + part, ""))).await;
        }
        let kind = resource(&format!("{GROUP}/v1"), "Plain");
        let name = Name::new("floor", &format!("i{index}"));
        hub.kube.patch_status(&kind, &name, Patch::Merge(status.clone())).await.unwrap();
    };
    stream::iter(0..INSTANCES.get()).for_each_concurrent(2 * CONCURRENCY, one).await;
}

fn measure_once(round: u32, section: &mut Section) {
    let lab = Lab::start(&["east"]);
    let fleet = Fleet::new(&lab, "spokesync-system");
    let east = &lab.clusters[0];
    let hub = fleet.start_hub(&[]);
    let _agent = fleet.join(east, "env=prod");
    set_up(&lab.hub, east);
    let ours = || {
        let before = writes(&lab.hub);
        let instances = (0..INSTANCES.get()).map(|index| instance("Widget", "ours", index));
        let time = time_until_compliant(&lab.hub, "Widget", "ours", || create(&lab.hub, instances));
        wait_for_quiet(lab.apis(), 2.0);
        (time, (writes(&lab.hub) - before) / INSTANCES.get() as f64 - 1.0)
    };
    let floor =
        || time_until_compliant(&lab.hub, "Plain", "floor", || block_on(write_plainly(&lab.hub, east)));
    let ((ours, hub_writes), floor) = in_turns(round, ours, floor);
    section.compare("1,000 instances of four objects each", "ms", Target::Times(1.7), (ours, floor));
    section.add("The hub's writes for each", "", Target::None, hub_writes);
    section.add("Hub's peak memory", "MiB", Target::AtMost(150.0), peak_mebibytes(&hub));
}
