use std::fs;

use serde_json::Value;
use spokesync_tests::matches;

use super::deployment;
use crate::{
    gitops::{component, config_map, inline, maps, showing},
    scenario::{CONFIG_MAPS, Scenario},
};

impl Scenario {
    /// Writes the Delivery `d`, to both clusters, into `d.yaml`. Returns that text.
    pub fn propose(&self, components: &str, more: &str) -> String {
        let metadata = format!("{{name: d, namespace: {}}}", self.fleet.namespace);
        let spec = format!("{{clusterSelectors: [{{}}], components: [{components}], {more}}}");
        let text = format!(
            "{{apiVersion: spokesync.io/v1alpha1, kind: Delivery, metadata: {metadata}, spec: {spec}}}"
        );
        fs::write(self.folder().join("d.yaml"), self.hub.fill(&format!("---\n{text}"))).unwrap();
        text
    }
}

/// Each group as its clusters, and its effects on all but Namespaces.
fn effects(s: &Scenario, forecast: &Value) -> Vec<String> {
    let group = |group: &Value| {
        let changes = group["changes"]
            .as_array()
            .unwrap()
            .iter()
            .map(|it| format!("{} {}", it["effect"], it["object"]));
        let changes = Vec::from_iter(changes.filter(|change| !change.contains("Namespace")));
        format!("{} {}", group["clusters"], changes.join(", "))
            .replace('"', "")
            .replace(&s.hub.namespace, "NS")
    };
    forecast["groups"].as_array().unwrap().iter().map(group).collect()
}

#[test]
fn a_live_diff_foretells_a_takeover_as_it_then_happens_and_writes_nothing() {
    let s = Scenario::start();
    s.east.kubectl("create namespace NS");
    s.east.api.apply(
        &s.east.fill(&deployment("web", "replicas: 3").replace("{name: web}", "{name: web, namespace: NS}")),
    );
    let components =
        component("c", &inline(&[&deployment("web", "replicas: 1"), &config_map("a", "one")]), "wait: false");
    let delivery = s.propose(&components, "");
    let before = s.east.get("deployments/NS/web");
    let said = s.say("diff -f d.yaml --live -o json");
    let forecast = said.json();
    assert_eq!(said.code, 1);
    let wanted = [
        "[east] adopt Deployment.apps/NS/web, gain ConfigMap/NS/a",
        "[west] gain ConfigMap/NS/a, gain Deployment.apps/NS/web",
    ];
    assert_eq!(effects(&s, &forecast), wanted, "{forecast:#}");
    assert!(forecast["groups"][1].to_string().contains(&s.hub.fill("Namespace/NS")), "{forecast:#}");
    let text = s.say("diff -f d.yaml --live --cluster east").out;
    assert!(
        text.contains("-  replicas: 3\n    +  replicas: 1\n") && text.contains("it overwrites what kubectl"),
        "{text}"
    );
    assert!(!text.contains("west"), "{text}");

    s.hub.apply(&s.propose(&components, "dryRun: true"));
    s.expect_delivery("d", "DryRunPassed", "");
    let report =
        s.hub.expect("workloadclusters/east", "status: {units: [{reason: DryRunPassed, message: '~adopt'}]}");
    assert!(report.to_string().contains("spec.replicas"), "{report:#}");
    assert_eq!(s.east.get("deployments/NS/web"), before);
    s.east.expect_gone("configmaps/NS/a");

    s.hub.apply(&delivery);
    s.east.expect("deployments/NS/web", "spec: {replicas: 1}");
    s.expect_compliant("d");
    assert_eq!(s.say("diff delivery/d --live").ok(), "No cluster would change.\n");
}

#[test]
fn a_live_diff_shows_what_would_be_refused_overwritten_in_conflict_lost_or_left() {
    let mut s = Scenario::start();
    s.east.kubectl("create namespace NS");
    s.east.config_map("adopted", "theirs");
    s.hub.apply(&s.propose(&component("c", &maps("adopted dropped edited same", "one"), ""), ""));
    s.delivery("rival", &component("c", &maps("taken", "rival"), ""), "");
    ["d", "rival"].iter().for_each(|name| drop(s.expect_compliant(name)));
    s.east.patch("configmaps/NS/edited", "data: {more: theirs}");
    let edited =
        "{apiVersion: v1, kind: ConfigMap, metadata: {name: edited}, data: {key: one, more: ours}}\n";
    let bad = "{apiVersion: v1, kind: ConfigMap, metadata: {name: bad}, data: {'not a key': x}}\n";
    s.propose(
        &component("c", &inline(&[edited, bad, &config_map("same", "one"), &config_map("taken", "d")]), ""),
        "",
    );
    let forecast = s.say("diff -f d.yaml --live -o json").json();
    let wanted = [
        "[east] refuse ConfigMap/NS/bad, conflict ConfigMap/NS/taken, lose ConfigMap/NS/dropped, overwrite ConfigMap/NS/edited, leave ConfigMap/NS/adopted",
        "[west] refuse ConfigMap/NS/bad, lose ConfigMap/NS/adopted, lose ConfigMap/NS/dropped, change ConfigMap/NS/edited, gain ConfigMap/NS/taken",
    ];
    assert_eq!(effects(&s, &forecast), wanted, "{forecast:#}");
    let comment = s.say("diff -f d.yaml --live -o markdown").out;
    assert!(
        comment.contains("**2 clusters would refuse objects**") && comment.contains("- **overwrite**"),
        "{comment}"
    );

    s.agents[1].stop();
    s.fleet.expect_connected("west", false);
    let said = s.say("diff -f d.yaml --live --delete -o json");
    assert!(
        matches(&said.json(), "{unanswered: {it is not connected: [west]}, groups: [{clusters: [east]}]}"),
        "{said:#?}"
    );
    s.east.expect_value("dropped", "one");
}

#[test]
fn a_live_diff_of_a_policy_groups_the_clusters_that_are_alike() {
    let s = Scenario::start();
    s.hub.config_map("a", "one");
    s.hub.object("v1", "Secret", "db", "", "stringData: {password: first-password}");
    s.policy("p", "both", &format!("{CONFIG_MAPS}, {{resources: [secrets], namespaces: [NS]}}"));
    s.expect_ready("p", 2);
    let secret =
        "{apiVersion: v1, kind: Secret, metadata: {name: db}, stringData: {password: second-password}}";
    fs::write(s.folder().join("new.yaml"), format!("---\n{}\n---\n{secret}", config_map("a", "two")))
        .unwrap();
    let said = s.say("diff -f new.yaml -n NS --live -o json");
    assert_eq!(effects(&s, &said.json()), ["[east,west] change ConfigMap/NS/a, change Secret/NS/db"]);
    assert!(
        !said.out.contains("-password") && !said.out.contains("c2Vjb25k") && !said.out.contains("Zmlyc3Q"),
        "{said:#?}"
    );
    assert_eq!(s.say("diff policy/p --live").code, 0);
}

#[test]
fn an_object_whose_crd_comes_with_another_component_is_not_taken_as_refused() {
    let s = Scenario::start();
    let crd = "{apiVersion: apiextensions.k8s.io/v1, kind: CustomResourceDefinition, metadata: {name: policies.NS.test},
        spec: {group: NS.test, scope: Namespaced, names: {kind: Policy, plural: policies},
               versions: [{name: v1, served: true, storage: true, schema: {openAPIV3Schema: {type: object}}}]}}";
    let policy = "{apiVersion: NS.test/v1, kind: Policy, metadata: {name: p}}";
    let components =
        [component("crds", &inline(&[crd]), ""), component("c", &inline(&[policy]), "dependsOn: [crds]")];
    s.propose(&components.join(","), "");
    let forecast = s.say("diff -f d.yaml --live -o json").json();
    let wanted = "[east,west] gain CustomResourceDefinition.apiextensions.k8s.io/policies.NS.test, gain Policy.NS.test/NS/p";
    assert_eq!(effects(&s, &forecast), [wanted], "{forecast:#}");
}

#[test]
fn what_needs_another_part_of_the_change_is_not_taken_as_refused_and_a_reload_is_foretold() {
    let s = Scenario::start();
    let crd = |fields: &str| {
        format!(
            "{{apiVersion: apiextensions.k8s.io/v1, kind: CustomResourceDefinition, metadata: {{name: gadgets.NS.test}},
              spec: {{group: NS.test, scope: Namespaced, names: {{kind: Gadget, plural: gadgets}}, versions: [{{name: v1, served: true,
              storage: true, schema: {{openAPIV3Schema: {{type: object, properties: {{{fields}}}}}}}}}]}}}}\n"
        )
    };
    let gadget =
        |fields: &str| format!("{{apiVersion: NS.test/v1, kind: Gadget, metadata: {{name: g}}, {fields}}}\n");
    let web =
        deployment("web", "").replace("name: side,", "name: side, envFrom: [{configMapRef: {name: a}}],");
    let propose = |objects: &[&str]| {
        s.propose(&component("c", &inline(objects), "wait: false"), "reloadOnConfigChange: true")
    };
    s.hub.apply(&propose(&[&crd("a: {type: string}"), &gadget("a: x"), &web, &config_map("a", "one")]));
    s.expect_compliant("d");
    let account = "{apiVersion: v1, kind: ServiceAccount, metadata: {name: runner}}\n";
    let class = "{apiVersion: scheduling.k8s.io/v1, kind: PriorityClass, metadata: {name: NS}, value: 1}\n";
    let pod = |name: &str, more: &str| {
        format!(
            "{{apiVersion: v1, kind: Pod, metadata: {{name: {name}}}, spec: {{containers: [{{name: c, image: i}}], {more}}}}}\n"
        )
    };
    s.east.kubectl("-n NS create serviceaccount default");
    propose(&[
        &crd("a: {type: string}, b: {type: string}"),
        &gadget("b: x"),
        &web,
        &config_map("a", "two"),
        account,
        class,
        &pod("one", "serviceAccountName: runner"),
        &pod("two", "priorityClassName: NS"),
        &pod("lost", "serviceAccountName: nobody"),
    ]);
    let text = s.say("diff -f d.yaml --live --cluster east").out.replace(&s.hub.namespace, "NS");
    for words in [
        "REFUSE Pod/NS/lost",
        "change Deployment.apps/NS/web (its pods would restart, as ConfigMap/NS/a changes)",
        "change Gadget.NS.test/NS/g (not checked, as its CRD",
        "gain   Pod/NS/one (not checked, as it needs ServiceAccount/NS/runner",
        "gain   Pod/NS/two (not checked, as it needs PriorityClass",
    ] {
        assert!(text.contains(words), "{words}: {text}");
    }
    s.propose(&component("c", &maps("a", "two"), ""), "dryRun: true");
    assert!(s.say("diff -f d.yaml --live").err.contains("Delivery d has dryRun"));
}

#[test]
fn with_live_a_render_goes_on_past_a_get_and_knows_the_clusters_own_kinds() {
    let mut s = Scenario::start();
    s.east.kubectl("create namespace NS");
    s.east.config_map("peer", "hei");
    let get = "{name: peer, get: {apiVersion: v1, kind: ConfigMap, name: peer, fields: {word: data.key}}}";
    s.east.define_widgets(false);
    // The agent would report the new kind only within a minute.
    s.restart_east_with("--access=managed");
    let widget = "{apiVersion: NS.test/v1, kind: Widget, metadata: {name: w}}";
    let stages = [get.into(), showing("late", "outputs.peer.word"), inline(&[widget])].join(",");
    let delivery = s.propose(&component("c", &stages, "wait: false"), "");
    assert!(s.say("diff -f d.yaml").out.contains("may change or lose objects after"));
    let forecast = s.say("diff -f d.yaml --live --cluster east -o json").json();
    assert_eq!(
        effects(&s, &forecast),
        ["[east] gain ConfigMap/NS/late, gain Widget.NS.test/NS/w"],
        "{forecast:#}"
    );
    assert!(forecast["unforeseen"].is_null(), "{forecast:#}");

    s.hub.apply(&delivery);
    s.east.expect_value("late", "hei");
    let rendered = s.say("render delivery/d --cluster east --live -o json").json();
    let wanted = s.hub.fill("items: [{data: {key: hei}}, {kind: Widget, metadata: {namespace: NS}}]");
    assert!(matches(&rendered, &wanted), "{rendered:#}");
}
