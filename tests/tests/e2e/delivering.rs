//! What an agent does with a Delivery's units.

use spokesync_tests::matches;

use crate::{
    gitops::{component, config_map, inline},
    scenario::{CONFIG_MAPS, Scenario},
};

const DEPLOYMENT: &str = "apiVersion: apps/v1\nkind: Deployment\nmetadata: {name: web}\nspec: {selector: {matchLabels: {app: a}}, template: \
                          {metadata: {labels: {app: a}}, spec: {containers: [{name: c, image: i, envFrom: [{configMapRef: {name: a}}, {secretRef: {name: local}}]}]}}}\n";
/// A ConfigMap named `gate` is ready once someone on the cluster has given it the key `open`.
const GATE: &str = "readiness: [{target: {name: gate}, readyIf: \"data.open == 'yes'\", failedIf: \"data.open == 'never'\"}]";

fn maps(names: &str, value: &str) -> String {
    let objects = Vec::from_iter(names.split(' ').map(|name| config_map(name, value)));
    inline(&Vec::from_iter(objects.iter().map(String::as_str)))
}

#[track_caller]
fn open(s: &Scenario, answer: &str) {
    s.east.expect("configmaps/NS/gate", "{}");
    s.east.patch("configmaps/NS/gate", &format!("data: {{open: '{answer}'}}"));
}

#[test]
fn stages_go_in_order_pruning_waits_for_readiness_and_removal_goes_in_reverse() {
    let mut s = Scenario::start();
    let stages = |last: &str| {
        component(
            "c",
            &format!("{}, {}", maps("gate", last), maps(last, "one")),
            &format!("{GATE}, timeout: 2s"),
        )
    };
    s.delivery("d", &stages("old"), "");
    s.expect_delivery("d", "Timeout", "ConfigMap/NS/gate: readyIf does not hold: no such key: open");
    open(&s, "never");
    s.expect_delivery("d", "Unhealthy", "failedIf holds");
    s.expect_deeds(&["created gate"]);
    open(&s, "yes");
    s.expect_compliant("d");
    s.east.expect_value("old", "one");

    open(&s, "no");
    s.delivery("d", &stages("new"), "");
    s.east.expect_value("gate", "new");
    s.hub.expect("workloadclusters/east", "status: {units: [{reason: Timeout}]}");
    s.restart_agent(0);
    s.settle();
    s.expect_deeds(&[]);
    open(&s, "yes");
    s.east.expect_gone("configmaps/NS/old");
    s.hub.expect(
        "workloadclusters/east",
        "status: {units: [{state: Ready, objects: {total: 2, ready: 2, lastPruned: 1}}]}",
    );

    s.east.patch("configmaps/NS/new", "metadata: {finalizers: [example.com/hold]}");
    s.hub.delete(&s.own("deliveries", "d"));
    s.expect_delivery("d", "Deleting", "waits for example.com/hold");
    s.east.expect_value("gate", "new");
    s.east.patch("configmaps/NS/new", "metadata: {finalizers: null}");
    s.hub.expect_gone(&s.own("deliveries", "d"));
    s.expect_deeds(&["created new", "deleted old", "deleted new", "deleted gate"]);
}

#[test]
fn dependants_start_after_their_dependencies_and_go_before_them() {
    let s = Scenario::start();
    s.delivery("app", &component("c", &maps("app", "one"), ""), "dependsOn: [{name: base}]");
    s.expect_delivery("app", "DependencyNotReady", "Delivery base, which does not exist, is not ready");
    let base = [
        component("first", &maps("gate", "one"), GATE),
        component("second", &maps("second", "one"), "dependsOn: [first]"),
    ]
    .join(", ");
    s.delivery("base", &base, "dependsOn: [{name: app}]");
    let status = s.expect_delivery("app", "DependencyCycle", "");
    assert!(matches(&status, "conditions: [{}, {type: Stalled, status: 'True'}]"), "{status}");
    s.delivery("base", &base, "");
    open(&s, "yes");
    s.expect_compliant("app");

    s.delivery("base", &base.replace("[first]", "[frist]"), "");
    s.expect_delivery("base", "InvalidSpec", "it depends on frist");
    s.delivery("base", &base, "");
    s.expect_compliant("base");
    s.hub.delete(&s.own("deliveries", "base"));
    s.expect_delivery("base", "Deleting", "Delivery app depends on it");
    s.hub.delete(&s.own("deliveries", "app"));
    s.hub.expect_gone(&s.own("deliveries", "base"));
    s.expect_deeds(&[
        "created gate",
        "created second",
        "created app",
        "deleted app",
        "deleted second",
        "deleted gate",
    ]);
}

#[test]
fn a_failed_component_stops_its_siblings_or_with_continue_on_error_only_its_dependants() {
    let s = Scenario::start();
    let components = [
        component("broken", "{jinja: {inline: '{{ nothing }}'}}", ""),
        component("sibling", &maps("sibling", "one"), ""),
        component("dependant", &maps("dependant", "one"), "dependsOn: [broken]"),
    ]
    .join(", ");
    s.delivery("d", &components, "");
    s.expect_delivery("d", "RenderFailed", "inline:1");
    s.settle();
    assert!(s.east.get("configmaps/NS/sibling").is_null());
    s.delivery("d", &components, "continueOnError: true");
    s.east.expect_value("sibling", "one");
    s.settle();
    s.expect_deeds(&["created sibling"]);
}

#[test]
fn a_conflict_goes_by_priority_and_then_to_the_holder_and_the_next_takes_over_in_place() {
    let s = Scenario::start();
    s.delivery("z", &component("c", &maps("a", "z"), ""), "");
    let uid = s.east.expect_value("a", "z")["metadata"]["uid"].take();
    s.delivery("b", &component("c", &maps("a b", "b"), ""), "");
    s.expect_delivery("b", "Conflict", "/z/c sends this object with other content, and holds it");
    s.east.expect_value("b", "b");
    s.delivery("z", &component("c", &maps("a", "z2"), ""), "");
    s.east.expect_value("a", "z2");
    s.delivery("stop", &component("c", &maps("a stop", "stop"), ""), "stopOnConflict: true, priority: 1");
    s.expect_delivery("stop", "Conflict", "has a higher priority");

    s.hub.config_map("a", "binding");
    s.policy("p", "east", CONFIG_MAPS);
    s.hub.expect("bindingpolicies/p", "status: {problems: [{reason: Conflict}]}");
    for name in ["z", "b"] {
        s.hub.patch(&s.own("deliveries", name), "spec: {priority: 99}");
    }
    s.east.expect_value("a", "binding");
    assert!(s.east.get("configmaps/NS/stop").is_null());
    s.hub.kubectl(&format!(
        "delete --wait=false --namespace {} delivery/z delivery/b bp/p",
        s.fleet.namespace
    ));
    s.east.expect_value("stop", "stop");
    assert_eq!(s.east.expect_value("a", "stop")["metadata"]["uid"], uid);
}

#[test]
fn an_object_that_one_commit_moves_between_deliveries_is_never_deleted() {
    let s = Scenario::start();
    let (repository, _web) = s.repository(&[
        ("x/a.yaml", &config_map("a", "one")),
        ("x/x.yaml", &config_map("x", "one")),
        ("y/y.yaml", &config_map("y1", "one")),
    ]);
    for name in ["x", "y"] {
        s.delivery(
            &format!("d{name}"),
            &component("c", &format!("{{sourceRef: {{name: git}}, manifests: {{path: '{name}'}}}}"), ""),
            "",
        );
        s.expect_compliant(&format!("d{name}"));
    }
    s.push(
        &repository,
        &[
            ("x/a.yaml", ""),
            ("x/x.yaml", &config_map("x", "two")),
            ("y/a.yaml", &config_map("a", "two")),
            ("y/bad.yaml", "a: ["),
        ],
    );
    s.expect_delivery("dy", "RenderFailed", "y/bad.yaml:1");
    s.east.expect_value("x", "two");
    s.expect_delivery("dx", "Compliant", "/a is not removed yet: Delivery/");
    s.settle();
    s.push(&repository, &[("y/bad.yaml", "")]);
    s.east.expect_value("a", "two");

    s.fleet.cli("suspend delivery/dx").unwrap();
    s.expect_delivery("dx", "Suspended", "");
    s.push(&repository, &[("x/a.yaml", &config_map("a", "three")), ("y/a.yaml", "")]);
    s.expect_delivery("dy", "Compliant", "/dx/c is suspended, and may want its objects");
    assert!(s.fleet.cli("status").unwrap().starts_with("Warning: delivery dy"));
    s.settle();
    s.fleet.cli("resume delivery/dx").unwrap();
    s.east.expect_value("a", "three");
    s.hub.expect(&s.own("deliveries", "dy"), "status: {clusters: [{name: east, reason: null}]}");

    let newcomer = component("c", "{sourceRef: {name: git}, manifests: {path: z}}", "");
    s.delivery("dz", &newcomer, "suspend: true");
    s.expect_delivery("dz", "Suspended", "");
    s.push(&repository, &[("x/a.yaml", ""), ("z/a.yaml", &config_map("a", "four"))]);
    s.expect_delivery("dx", "Compliant", "/dz/c is suspended");
    s.delivery("dz", &newcomer, "");
    s.east.expect_value("a", "four");
    s.push(&repository, &[("x/x.yaml", "# nothing")]);
    s.expect_delivery("dx", "RenderFailed", "it renders to no object");
    assert!(s.deeds().iter().all(|deed| !deed.starts_with("deleted")), "{:?}", s.deeds());
    s.hub.patch(&s.own("deliveries", "dx"), "metadata: {annotations: {spokesync.io/allow-empty: 'true'}}");
    s.east.expect_gone("configmaps/NS/x");
}

#[test]
fn drift_is_corrected_reported_or_left_and_a_suspension_stops_everything() {
    let mut s = Scenario::start();
    let (objects, meddle) = (component("c", &maps("a b", "one"), ""), |s: &Scenario, name: &str| {
        s.east.patch(&format!("configmaps/NS/{name}"), "data: {key: mine}")
    });
    s.delivery("d", &objects, "drift: {ignore: [{target: {name: b}, paths: [/data/key]}]}");
    s.expect_compliant("d");
    for name in ["b", "a"] {
        meddle(&s, name);
    }
    s.east.expect_value("a", "one");
    s.delivery("d", &objects, "drift: {mode: Report, ignore: [{target: {name: b}, paths: [/data/key]}]}");
    s.expect_compliant("d");
    s.settle();
    s.east.delete("configmaps/NS/a");
    s.expect_delivery("d", "Drifted", "ConfigMap/NS/a: someone deletes it");
    s.hub.expect(
        "workloadclusters/east",
        "status: {complianceState: NonCompliant, units: [{objects: {drifted: 1}}]}",
    );
    s.expect_stored(1);
    s.restart_agent(0);
    s.hub.patch(&s.own("deliveries", "d"), "spec: {drift: {mode: Disabled}}");
    s.expect_compliant("d");
    s.settle();
    s.expect_deeds(&[]);
    s.east.expect_value("b", "mine");
    s.hub.patch(&s.own("deliveries", "d"), "spec: {drift: {mode: Correct}}");
    s.east.expect_value("a", "one");

    s.delivery("d", &component("c", &maps("a", "two"), ""), "suspend: true");
    assert_eq!(s.expect_delivery("d", "Suspended", "")["complianceState"], "Suspended");
    s.settle();
    meddle(&s, "a");
    s.hub.delete(&s.own("deliveries", "d"));
    s.expect_delivery("d", "Suspended", "once it is resumed");
    s.settle();
    s.hub.patch(&s.own("deliveries", "d"), "spec: {deletionPolicy: Orphan}");
    s.hub.expect_gone(&s.own("deliveries", "d"));
    for name in ["a", "b"] {
        s.east.expect(
            &format!("configmaps/NS/{name}"),
            "{data: {key: mine}, metadata: {labels: {spokesync.io/managed: left-orphaned}}}",
        );
    }
}

#[test]
fn a_cluster_that_is_away_holds_the_finalizer_only_until_it_has_learnt_to_orphan() {
    let mut s = Scenario::start();
    for (name, more) in [
        ("goes", ""),
        ("stays", ""),
        ("told", "deletionPolicy: Orphan"),
        ("kept", "keepOnSelectorMismatch: true"),
    ] {
        s.delivery(name, &component("c", &maps(name, "one"), ""), more);
        s.expect_compliant(name);
    }
    s.hub.patch(&s.own("deliveries", "kept"), "spec: {clusterSelectors: []}");
    let status = s.expect_delivery("kept", "NoClustersSelected", "");
    assert!(matches(&status, "{complianceState: Pending, summary: {selected: 0, retained: 1}}"), "{status}");
    s.expect_stored(4);
    s.agents[0].stop();
    s.hub.patch(&s.own("deliveries", "stays"), "spec: {deletionPolicy: Orphan}");
    assert_eq!(s.expect_delivery("stays", "Disconnected", "")["complianceState"], "Unknown");
    for name in ["goes", "stays", "told"] {
        s.hub.delete(&s.own("deliveries", name));
    }
    for name in ["goes", "told"] {
        s.hub.expect_gone(&s.own("deliveries", name));
    }
    s.expect_delivery("stays", "Deleting", "on east, its agent is not connected");

    s.agents[0] = s.fleet.start_agent(s.east.api, &[]);
    s.hub.expect_gone(&s.own("deliveries", "stays"));
    s.east.expect_gone("configmaps/NS/goes");
    for name in ["stays", "told"] {
        s.east.expect(
            &format!("configmaps/NS/{name}"),
            "metadata: {labels: {spokesync.io/managed: left-orphaned}}",
        );
    }
    s.east.expect("configmaps/NS/kept", "metadata: {labels: {spokesync.io/managed: 'true'}}");
    s.hub.delete(&s.own("deliveries", "kept"));
    s.east.expect_gone("configmaps/NS/kept");
}

#[test]
fn a_dry_run_changes_nothing_and_options_decide_what_is_replaced_kept_or_left() {
    let s = Scenario::start();
    let sealed = |value: &str| inline(&[&format!("{}immutable: true\n", config_map("sealed", value))]);
    let all = |value: &str, force: bool| {
        let parts = [
            component("a", &sealed(value), &format!("force: {force}")),
            component("b", &maps("once", value), "createOnly: true"),
            component("c", &maps("kept", value), "prune: false"),
        ];
        parts.join(", ")
    };
    s.delivery("d", &all("one", false), "");
    s.expect_compliant("d");
    s.delivery("d", &all("two", false), "dryRun: true");
    s.expect_delivery("d", "ApplyFailed", "immutable");
    s.delivery("d", &all("two", true), "dryRun: true");
    s.expect_delivery("d", "DryRunPassed", "");
    s.settle();
    assert_eq!(s.deeds().len(), 3, "{:?}", s.deeds());
    s.delivery("d", &all("two", true), "");
    s.expect_compliant("d");
    for (name, value) in [("sealed", "two"), ("once", "one"), ("kept", "two")] {
        s.east.expect_value(name, value);
    }
    s.hub.delete(&s.own("deliveries", "d"));
    s.hub.expect_gone(&s.own("deliveries", "d"));
    s.settle();
    assert!(s.east.get("configmaps/NS/sealed").is_null() && s.deeds().contains(&"released kept".into()));
}

#[test]
fn a_workload_is_stamped_anew_when_a_config_map_or_secret_that_it_uses_changes() {
    let mut s = Scenario::start();
    let deliver = |s: &Scenario, value: &str| {
        s.delivery(
            "d",
            &component("c", &inline(&[DEPLOYMENT, &config_map("a", value)]), "wait: false"),
            "reloadOnConfigChange: true",
        )
    };
    let generation = |s: &Scenario, number: u32| {
        s.east.expect("deployments/NS/web", &format!("metadata: {{generation: {number}}}"))
    };
    deliver(&s, "one");
    s.expect_compliant("d");
    generation(&s, 1);
    deliver(&s, "two");
    generation(&s, 2);
    s.east.object("v1", "Secret", "local", "", "stringData: {a: b}");
    generation(&s, 3);
    s.east.patch("secrets/NS/local", "metadata: {labels: {no: change}}");
    s.restart_agent(0);
    s.settle();
    s.expect_deeds(&[]);
    generation(&s, 3);
}

#[test]
fn the_brake_holds_a_deliverys_removal_and_its_delete_hook() {
    let s = Scenario::with_flags(&["--deletion-brake=1"]);
    let hook = "apiVersion: v1\nkind: ConfigMap\nmetadata: {name: hook, annotations: {helm.sh/hook: 'pre-delete,pre-upgrade'}}";
    let _git = s.repository(&[
        ("Chart.yaml", "{apiVersion: v2, name: c, version: 1.0.0}"),
        ("templates/hook.yaml", hook),
    ]);
    s.delivery(
        "d",
        &component(
            "c",
            &format!(
                "{}, {}, {{sourceRef: {{name: git}}, helm: {{chart: .}}}}",
                maps("a b", "one"),
                maps("c", "one")
            ),
            "",
        ),
        "",
    );
    s.expect_compliant("d");
    s.hub.patch(&s.own("deliveries", "d"), "spec: {clusterSelectors: []}");
    s.hub.expect("workloadclusters/east", "status: {heldDeletions: {count: 3}}");
    s.hub.patch(&s.own("deliveries", "d"), "spec: {clusterSelectors: [{}]}");
    s.expect_compliant("d");
    s.hub.expect("workloadclusters/east", "status: {heldDeletions: null}");
    assert_eq!(s.deeds().len(), 3, "{:?}", s.deeds());
}

#[test]
fn what_a_component_loses_stays_while_a_sibling_cannot_be_rendered_or_it_is_suspended() {
    let s = Scenario::start();
    s.delivery("d", &component("old", &maps("a", "one"), ""), "");
    s.expect_compliant("d");
    s.delivery("d", &component("new", &inline(&["a: ["]), ""), "");
    s.expect_delivery("d", "RenderFailed", "");
    s.settle();
    s.delivery("d", &component("new", &maps("a", "two"), ""), "");
    s.expect_compliant("d");

    let other = component("other", &maps("b", "one"), "");
    s.delivery("d", &format!("{}, {other}", component("new", &maps("a", "two"), "")), "");
    s.expect_compliant("d");
    let moved =
        [component("new", &maps("a b", "two"), "suspend: true"), component("other", &maps("c", "one"), "")];
    s.delivery("d", &moved.join(", "), "");
    s.hub.expect("workloadclusters/east", "status: {blockedRemovals: {objects: [{name: b}]}}");
    assert!(s.fleet.cli("wait delivery/d --timeout 1s").is_err());
    s.settle();
    s.delivery("d", &moved[0], "");
    s.expect_delivery("d", "RemovalBlocked", "/d/new is suspended, and may want its objects");
    s.delivery("d", &component("new", &maps("a b c", "two"), ""), "");
    s.expect_compliant("d");

    s.delivery("d", &component("new", &maps("a", "two"), "suspend: true"), "");
    s.hub.delete(&s.own("deliveries", "d"));
    s.expect_delivery("d", "Deleting", "all components are suspended");
    s.settle();
    assert!(s.deeds().iter().all(|deed| !deed.starts_with("deleted")), "{:?}", s.deeds());
    s.delivery("d", &component("new", &maps("a", "two"), ""), "");
    s.hub.expect_gone(&s.own("deliveries", "d"));
    assert!(s.east.get("configmaps/NS/a").is_null());
}

#[test]
fn an_object_that_a_dependant_shares_goes_with_its_dependency() {
    let s = Scenario::start();
    let components = [
        component("db", &maps("db shared", "one"), ""),
        component("app", &maps("app shared", "one"), "dependsOn: [db]"),
    ];
    s.delivery("d", &components.join(", "), "");
    s.expect_compliant("d");
    s.hub.delete(&s.own("deliveries", "d"));
    s.hub.expect_gone(&s.own("deliveries", "d"));
    let deleted = Vec::from_iter(s.deeds().into_iter().filter(|deed| deed.starts_with("deleted")));
    assert_eq!((deleted.len(), deleted[0].as_str()), (3, "deleted app"), "{deleted:?}");
}
