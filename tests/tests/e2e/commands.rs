//! What the commands print. Each test's transcript is a file in `tests/golden/`.

use std::fs;

use serde_json::Value;
use spokesync_tests::{eventually, repository};

use crate::{
    gitops::{component, config_map, inline, showing},
    scenario::{CONFIG_MAPS, Scenario},
};

const OPT_IN: &str = "annotations: {control.kubestellar.io/expand-templates: 'true'}";

#[derive(Default)]
pub struct Transcript(String);

impl Transcript {
    pub fn run(&mut self, s: &Scenario, line: &str) {
        let output =
            s.fleet.cli_command(&s.hub.fill(line)).current_dir(s.fleet.lab.folder()).output().unwrap();
        let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        let text = text.replace(&s.hub.namespace, "NS");
        self.0 += &format!("$ spokesync {line}\n{text}[exit {}]\n\n", output.status.code().unwrap());
    }

    fn diff(&mut self, s: &Scenario, name: &str, yaml: &str) {
        fs::write(s.fleet.lab.folder().join(name), s.hub.fill(yaml)).unwrap();
        self.run(s, &format!("diff -n NS -f {name}"));
    }

    pub fn replace(&mut self, word: &str, placeholder: &str) {
        self.0 = self.0.replace(word, placeholder);
    }

    /// Hides a word that differs between runs, and keeps the columns after it in place.
    fn mask(&mut self, word: &str) {
        let width = word.len();
        self.0 = self.0.replace(&format!("{word} "), &format!("{:width$} ", "*")).replace(word, "*");
    }

    #[track_caller]
    pub fn check(self, name: &str) {
        let path = repository().join(format!("tests/golden/{name}.txt"));
        if std::env::var_os("WRITE_GOLDEN").is_some() {
            fs::write(&path, &self.0).unwrap();
        }
        assert!(
            fs::read_to_string(&path).is_ok_and(|golden| golden == self.0),
            "if this is meant, run `make golden`:\n{}",
            self.0
        );
    }
}

fn policy(name: &str, spec: &str) -> String {
    format!(
        "{{apiVersion: control.kubestellar.io/v1alpha1, kind: BindingPolicy, metadata: {{name: {name}}}, spec: {spec}}}"
    )
}

#[test]
fn status_puts_problems_first() {
    let mut s = Scenario::start();
    let mut transcript = Transcript::default();
    s.hub.config_map("a", "one");
    s.policy("settings", "both", CONFIG_MAPS);
    s.expect_condition("settings", "Healthy", "status: 'True'");
    transcript.run(&s, "status");

    s.hub.define_widgets(false);
    s.hub.object("NS.test/v1", "Widget", "w", "", "");
    s.policy("widgets", "east", "{apiGroup: NS.test}");
    s.policy("invalid", "east", "{resources: ['*']}");
    s.hub.expect("workloadclusters/east", "status: {complianceState: NonCompliant}");
    let west = s.hub.expect("workloadclusters/west", "status: {agent: {}}");
    s.agents[1].stop();
    s.hub.expect("bindingpolicies/widgets", "status: {problems: [{reason: KindNotServed}]}");
    s.expect_condition("invalid", "Synced", "status: 'False'");
    s.expect_condition("settings", "Healthy", "status: Unknown");
    s.fleet.expect_connected("west", false);
    for line in ["status", "clusters", "clusters -l side=west -o yaml", "confirm esat"] {
        transcript.run(&s, line);
    }
    transcript.mask(west["status"]["cluster"]["serverVersion"].as_str().unwrap());
    transcript.mask(env!("CARGO_PKG_VERSION"));
    transcript.check("status");

    let watcher = s.fleet.lab.spawn("status", s.fleet.cli_command("status --watch"));
    let shows = |text: &str| eventually(|| watcher.log().contains(text).then_some(()).ok_or(watcher.log()));
    shows("1 of 2 connected");
    s.hub_process.stop();
    shows("NoHub");
    let colours = |setting: &str| {
        s.fleet
            .cli_command("status")
            .env("CLICOLOR_FORCE", "1")
            .env(setting, "1")
            .output()
            .unwrap()
            .stdout
            .contains(&0x1b)
    };
    assert_eq!([colours("OTHER"), colours("NO_COLOR")], [true, false]);
}

#[test]
fn the_commands_know_deliveries() {
    let s = Scenario::start();
    let mut transcript = Transcript::default();
    let (repository, _web) = s.repository(&[
        ("app/a.yaml", &config_map("a", "${CLUSTER_NAME}")),
        ("app/b.yaml", &config_map("b", "one")),
    ]);
    let stage = |path: &str| {
        component(
            "web",
            &format!("{{sourceRef: {{name: git}}, manifests: {{path: {path}}}, substitute: true}}"),
            "",
        )
    };
    s.delivery("shop", &stage("app"), "");
    transcript.run(&s, "wait delivery/shop");
    let commit = repository.commit(&[("app/b.yaml", &config_map("b", "two"))]);
    transcript.run(&s, "reconcile source/git");
    transcript.run(&s, "wait delivery/shop");
    assert_eq!(s.east.get("configmaps/NS/b")["data"]["key"], "two");
    s.hub.expect("workloadclusters/east", &format!("status: {{units: [{{readyRevision: '~{commit}'}}]}}"));
    for line in [
        "status",
        "explain delivery/shop --cluster east",
        "explain delivery/shop --cluster west",
        "render delivery/shop --cluster east",
        "render delivery/shop --cluster west",
        "suspend delivery/shop --component wbe",
        "suspend delivery/shop --component web",
        "reconcile delivery/shop",
        "resume delivery/shop --component web",
        "reconcile wec/east",
    ] {
        transcript.run(&s, line);
    }
    for (file, path) in [("narrower.yaml", "app/a.yaml"), ("typo.yaml", "ap")] {
        let metadata = format!("{{name: shop, namespace: {}}}", s.fleet.namespace);
        let spec = format!("{{clusterSelectors: [{{}}], components: [{}]}}", stage(path));
        let delivery = format!(
            "{{apiVersion: spokesync.io/v1alpha1, kind: Delivery, metadata: {metadata}, spec: {spec}}}"
        );
        fs::write(s.fleet.lab.folder().join(file), s.hub.fill(&delivery)).unwrap();
        transcript.run(&s, &format!("diff -f {file}"));
    }
    s.expect_compliant("shop");
    repository.commit(&[("app/b.yaml", "a: [")]);
    for line in ["reconcile delivery/shop", "wait delivery/shop --timeout 0s", "status"] {
        transcript.run(&s, line);
    }
    transcript.0 = transcript
        .0
        .replace(&commit, "COMMIT")
        .replace(&commit[..7], "COMMIT7")
        .replace(&s.fleet.namespace, "SYSTEM");
    transcript.check("deliveries");
}

#[test]
fn diff_sees_an_edit_of_what_a_delivery_reads_and_does_not_take_a_failure_for_no_change() {
    let s = Scenario::start();
    let files = |names: &[&str], word: &str| {
        let files = names.iter().map(|name| (format!("{name}.yaml"), config_map(name, "one").into()));
        let data = serde_json::Map::from_iter(files.chain([("word".into(), word.into())]));
        format!("data: {}", Value::from(data))
    };
    let diff = |api_version: &str, kind: &str, name: &str, rest: &str| {
        let head = format!(
            "apiVersion: {api_version}, kind: {kind}, metadata: {{name: {name}, namespace: {}}}",
            s.fleet.namespace
        );
        fs::write(s.folder().join("edit.yaml"), s.hub.fill(&format!("---\n{{{head}, {rest}}}"))).unwrap();
        let output =
            s.fleet.cli_command(&format!("diff -f {}/edit.yaml", s.folder().display())).output().unwrap();
        (output.status.code(), String::from_utf8(output.stdout).unwrap())
    };
    s.put("v1", "ConfigMap", "files", &files(&["a", "b"], "old"));
    s.source("files", "configMap: {name: files}");
    let get = "{name: it, get: {from: Hub, apiVersion: v1, kind: ConfigMap, name: files, fields: {word: data.word}}}";
    let components = [
        component("source", "{sourceRef: {name: files}, manifests: {}}", ""),
        component(
            "values",
            &showing("v", "values.word"),
            "valuesFrom: [{kind: ConfigMap, name: files, key: word, targetPath: word}]",
        ),
        component("get", &format!("{get}, {}", showing("g", "outputs.it.word")), ""),
    ];
    s.delivery("d", &components.join(", "), "");
    s.expect_compliant("d");
    assert_eq!(diff("v1", "ConfigMap", "files", &files(&["a", "b"], "old")).0, Some(0));
    let (_, text) = diff("v1", "ConfigMap", "files", &files(&["a"], "new"));
    for line in ["LOSE   ConfigMap/NS/b", "change ConfigMap/NS/v", "change ConfigMap/NS/g"] {
        assert!(text.contains(&s.hub.fill(line)), "{text}");
    }

    let edit = |component: &str, more: &str| {
        let spec = format!(
            "spec: {{clusterSelectors: [{{matchLabels: {{side: east}}}}], components: [{component}], {more}}}"
        );
        diff("spokesync.io/v1alpha1", "Delivery", "d", &spec)
    };
    assert_eq!(edit(&components[0].replace("name: source", "name: renamed"), "dryRun: true").0, Some(0));
    s.delivery("d", &components[0], "");
    s.hub.delete(&s.own("configmaps", "files"));
    let (code, text) = edit(&components[0], "priority: 1");
    assert!(code == Some(1) && text.contains("there is no ConfigMap files"), "{text}");
}

#[test]
fn no_command_hides_a_problem_or_an_idle_flag() {
    let s = Scenario::start();
    let mut transcript = Transcript::default();
    s.hub.control("CustomTransform", "t", "{apiGroup: '', resource: configmaps, remove: [.data.a]}");
    s.hub.control("StatusCollector", "c", "{limit: 1}");
    s.hub.config_map("a", "one");
    s.policy("typo", "west", "{resources: [configmaps, deployment], namespaces: [NS]}");
    s.delivery("d", &component("c", &crate::gitops::inline(&[&config_map("sent", "one")]), ""), "");
    s.hub.object(
        "spokesync.io/v1alpha1",
        "Delivery",
        "stray",
        "",
        &format!(
            "spec: {{clusterSelectors: [{{}}], components: [{}]}}",
            component("c", &showing("x", "1"), "")
        ),
    );
    for line in ["wait delivery/d --for healthy", "wait policy/typo"] {
        transcript.run(&s, line);
    }
    s.hub.expect_reason("deliveries/NS/stray", "NamespaceNotServed", "");
    for object in ["customtransforms/t", "statuscollectors/c"] {
        s.hub.expect(object, "status: {errors: ['~']}");
    }
    s.both().iter().for_each(|site| {
        drop(
            s.hub.expect(&format!("workloadclusters/{}", site.api.name), "status: {units: [{state: Ready}]}"),
        )
    });
    for line in [
        "status -n NS",
        "explain policy/typo",
        "explain policy/typo --cluster east",
        "explain transform/t",
        "explain cluster/east",
        "explain cm/sent -n NS",
        "explain delivery/stray -n NS",
        "suspend cluster/west",
    ] {
        transcript.run(&s, line);
    }
    let token = s.fleet.cli_command("token create --cluster east --label a=b --image i").output().unwrap();
    transcript.0 += &String::from_utf8(token.stderr).unwrap();
    let mut elsewhere = spokesync_tests::product("spokesync");
    elsewhere.arg("clusters").arg("--kubeconfig").arg(&s.east.api.kubeconfig);
    transcript.0 += &spokesync_tests::run(&mut elsewhere).unwrap_err();
    transcript.0 = transcript.0.replace(&s.fleet.namespace, "SYSTEM");
    transcript.check("problems");
}

#[test]
fn explain_says_why_an_object_of_a_delivery_is_not_on_a_cluster() {
    let s = Scenario::start();
    let sends = |name| component("c", &crate::gitops::inline(&[&config_map(name, "one")]), "");
    s.delivery("d", &sends("sent"), "");
    s.expect_compliant("d");
    let explain = |flags: &str| s.fleet.cli(&s.hub.fill(&format!("explain cm/sent -n NS {flags}")));
    let assert_says = |text: String, words: &str| assert!(text.contains(words), "{text}");

    let elsewhere = explain("--cluster west").unwrap();
    assert_says(elsewhere.clone(), "Delivery d sends it, but not to this cluster");
    assert_says(elsewhere, "wants side=east, and the cluster has side=west");
    assert_says(explain("--cluster eats").unwrap_err(), "there is no cluster eats; did you mean east?");

    s.fleet.cli("suspend delivery/d").unwrap();
    assert_says(explain("").unwrap_err(), "Delivery d may be meant to send it, but is suspended");
    let typo = "spec: {suspend: false, clusterSelectors: [{matchLabels: {side: eats}}]}";
    s.hub.patch(&s.own("deliveries", "d"), typo);
    assert_says(explain("").unwrap_err(), "Delivery d may be meant to send it, but selects no cluster");
}

#[test]
fn tokens_are_listed_and_revoked_by_their_id() {
    let s = Scenario::hub_only(&[]);
    let mut transcript = Transcript::default();
    transcript.run(&s, "token list");
    s.fleet.token("--cluster oslo --label env=prod --ttl 2h");
    let listed: Value = serde_json::from_str(&s.fleet.cli("token list -o json").unwrap()).unwrap();
    let id = listed[0]["id"].as_str().unwrap();
    for line in ["token list", "token revoke 0", &format!("token revoke {id}"), "token list"] {
        transcript.run(&s, line);
    }
    transcript.mask(id);
    transcript
        .mask(&format!("{:.0}", listed[0]["expires"].as_str().unwrap().parse::<jiff::Timestamp>().unwrap()));
    transcript.check("tokens");
}

#[test]
fn explain_and_render_say_what_goes_where_and_why() {
    let s = Scenario::start();
    let mut transcript = Transcript::default();
    s.hub.object(
        "v1",
        "ConfigMap",
        "site",
        &format!("labels: {{app: shop}}, {OPT_IN}"),
        "data: {key: '{{ .side }}', debug: 'yes', mode: '0644', flag: 'no'}",
    );
    s.hub.config_map("kube-root-ca.crt", "x");
    s.hub.control("CustomTransform", "quiet", "{apiGroup: '', resource: configmaps, remove: [$.data.debug]}");
    s.policy("shop", "east", "{resources: [secrets], namespaces: [NS]}, {resources: [configmaps], namespaces: [NS], createOnly: true}");
    let misses = "{apiGroup: apps, namespaces: [NS]}, {resources: [configmaps], namespaces: [elsewhere]}, {objectNames: [other], namespaces: [NS]},
        {namespaces: [NS], objectSelectors: [{matchLabels: {app: blog}}, {matchExpressions: [{key: tier, operator: In, values: [a, b]}]}]},
        {namespaceSelectors: [{matchLabels: {team: none}}]}";
    s.policy("other", "both", misses);
    s.fleet.cli("wait bp/shop").unwrap();
    for line in [
        "explain cm/site -n NS",
        "explain ConfigMap/site -n NS --cluster west",
        "explain cm/kube-root-ca.crt -n NS",
        "explain bp/shop",
        "explain configmpa/site -n NS",
        "explain cm/sit -n NS",
        "render cm/site -n NS --cluster east",
        "render cm/site -n NS --cluster west",
        "render cm/site -n NS --cluster eats",
    ] {
        transcript.run(&s, line);
    }
    transcript.check("explain");

    let rendered = s.fleet.cli(&s.hub.fill("render cm/site -n NS --cluster east -o json")).unwrap();
    let rendered = serde_json::from_str::<Value>(&rendered).unwrap();
    let delivered = s.east.get("configmaps/NS/site");
    assert_eq!(
        delivered["metadata"]["annotations"]["spokesync.io/digest"],
        spokesync_proto::Digest::of(rendered.to_string()).to_string()
    );
}

#[test]
fn diff_foretells_gains_changes_and_losses_and_writes_nothing() {
    let s = Scenario::start();
    let mut transcript = Transcript::default();
    let config_map = |name, metadata, value| {
        format!(
            "{{apiVersion: v1, kind: ConfigMap, metadata: {{name: {name}, {metadata}}}, data: {{key: '{value}'}}}}"
        )
    };
    let secret = |value| {
        format!(
            "{{apiVersion: v1, kind: Secret, metadata: {{name: s, namespace: NS, {SHOP}}}, stringData: {{a: hunter1, b: {value}}}}}"
        )
    };
    let shop = |clusters| {
        policy(
            "shop",
            &format!(
                "{{clusterSelectors: [{clusters}], downsync: [{{namespaces: [NS], objectSelectors: [{{matchLabels: {{app: shop}}}}]}}]}}"
            ),
        )
    };
    const SHOP: &str = "labels: {app: shop}";
    let service = format!(
        "{{apiVersion: v1, kind: Service, metadata: {{name: web, namespace: NS, {SHOP}}}, spec: {{ports: [{{port: 80}}]}}}}"
    );
    let applied =
        [config_map("a", format!("namespace: NS, {SHOP}"), "one"), secret("hunter2"), service, shop("{}")]
            .join("\n---\n");
    s.hub.apply(&applied);
    s.expect_ready("shop", 3);

    transcript.diff(&s, "same.yaml", &applied);
    transcript.diff(
        &s,
        "edits.yaml",
        &[config_map("a", SHOP.into(), "two"), config_map("b", SHOP.into(), "new"), secret("hunter3")]
            .join("\n---\n"),
    );
    transcript.diff(&s, "unlabelled.yaml", &config_map("a", String::new(), "one"));
    transcript.diff(&s, "template.yaml", &config_map("a", format!("{SHOP}, {OPT_IN}"), "{{ .side }}"));
    transcript.diff(&s, "bad-template.yaml", &config_map("a", format!("{SHOP}, {OPT_IN}"), "{{ .missing }}"));
    transcript.diff(&s, "narrower.yaml", &shop("{matchLabels: {side: east}}"));
    let transform = "{apiVersion: control.kubestellar.io/v1alpha1, kind: CustomTransform, metadata: {name: t}, spec: {apiGroup: '', resource: services, remove: [$.spec.type]}}";
    transcript.diff(&s, "transform.yaml", transform);
    transcript.diff(
        &s,
        "typo.yaml",
        &format!("{applied}\n---\n{}", config_map("a", String::new(), "").replace("ConfigMap", "Configmap")),
    );
    transcript.diff(&s, "refused.yaml", &config_map("a", String::new(), "").replace(" data", " dat"));
    let new_kind = format!(
        "{{apiVersion: apiextensions.k8s.io/v1, kind: CustomResourceDefinition, metadata: {{name: gears.example.com}}, spec: {{
          group: example.com, scope: Namespaced, names: {{kind: Gear, plural: gears}},
          versions: [{{name: v1, served: true, storage: true, schema: {{openAPIV3Schema: {{type: object}}}}}}]}}}}
---
{{apiVersion: example.com/v1, kind: Gear, metadata: {{name: g, {SHOP}}}}}"
    );
    transcript.diff(&s, "new-kind.yaml", &new_kind);
    transcript.diff(&s, "bad-transform.yaml", &transform.replace("$.spec.type", ".spec.type"));
    let collector = "{apiVersion: control.kubestellar.io/v1alpha1, kind: StatusCollector, metadata: {name: c}, spec: {limit: 1}}";
    transcript.diff(&s, "bad-collector.yaml", collector);
    transcript.diff(&s, "bad-resource.yaml", &policy("new", "{downsync: [{resources: [deployment]}]}"));
    let nested = s.fleet.lab.folder().join("tree/base");
    fs::create_dir_all(&nested).unwrap();
    fs::write(nested.join("a.yaml"), config_map("a", SHOP.into(), "one")).unwrap();
    fs::write(nested.join("Kustomization"), "{resources: [a.yaml], nameSuffix: -copy}").unwrap();
    fs::write(nested.with_file_name("policy.yaml"), s.hub.fill(&shop("{}"))).unwrap();
    for line in [
        "-k tree/base",
        "--delete -k tree/base",
        "--delete -f tree",
        "--delete -R -f tree/base",
        "-R -f tree",
    ] {
        transcript.run(&s, &format!("diff -n NS {line}"));
    }
    transcript.check("diff");
    s.hub.expect_value("a", "one");
    assert!(s.hub.get("configmaps/NS/b").is_null());
}

#[test]
fn wait_returns_only_for_the_content_that_is_on_the_hub_now() {
    let mut s = Scenario::start();
    let mut transcript = Transcript::default();
    s.hub.object("v1", "Secret", "a", "", "stringData: {key: one}");
    s.policy("p", "both", "{resources: [secrets, deployments], namespaces: [NS]}");
    transcript.run(&s, "wait bindingpolicy/p --for healthy");

    s.hub_process.stop();
    s.hub.object("v1", "Secret", "a", "", "stringData: {key: two}");
    s.expect_ready("p", 1);
    transcript.run(&s, "wait bp/p --timeout 0s");
    s.hub_process = s.fleet.start_hub(&[]);
    transcript.run(&s, "wait bp/p -n NS --for condition=Ready");
    assert!(s.both().iter().all(|site| site.get("secrets/NS/a")["data"]["key"] == "dHdv"));

    s.agents[1].stop();
    s.fleet.expect_connected("west", false);
    s.hub.deployment("web");
    transcript.run(&s, "wait bp/p --tolerate-disconnected");
    s.hub.expect("bindingpolicies/p", "status: {summary: {objects: 2, progress: 1/2}}");
    transcript.run(&s, "wait bp/p --timeout 0s");
    transcript.run(&s, "wait bp/p --for healthy --tolerate-disconnected --timeout 0s");
    transcript.run(&s, "wait bp/pp");
    s.agents[0].stop();
    for owner in ["bindingpolicies/p", "bindings.control.kubestellar.io/p"] {
        s.hub.expect(owner, "status: {summary: {disconnected: 2}}");
    }
    transcript.run(&s, "wait bp/p --tolerate-disconnected --timeout 0s");
    transcript.diff(
        &s,
        "port.yaml",
        "{apiVersion: v1, kind: Secret, metadata: {name: a}, stringData: {port: 5432}}",
    );
    transcript.check("wait");
}

#[test]
fn a_token_is_listed_and_can_be_revoked() {
    let s = Scenario::hub_only(&[]);
    let _agent = s.fleet.join(s.east.api, "env=prod");
    let token = s.fleet.token("--cluster west --ttl 48h");
    let listing = s.fleet.cli("token list").unwrap();
    let rows = Vec::from_iter(listing.lines().map(|line| Vec::from_iter(line.split_whitespace())));
    assert_eq!((&rows[1][1..4], rows[1][5]), (&["UsedUp", "<any>", "1/1"][..], "env=prod"));
    assert_eq!(rows[2][1..4], ["Usable", "west", "0/1"]);

    assert!(
        s.fleet
            .cli(&format!("token revoke {} nonsense", rows[1][0]))
            .unwrap_err()
            .contains("no token nonsense")
    );
    s.fleet.cli(&format!("token revoke {} {token}", rows[1][0])).unwrap();
    assert_eq!(s.fleet.cli("token list -o json").unwrap(), "[]\n");
    s.fleet.start_agent(s.west.api, &["--token", &token]).wait_for_log("does not know this token");
    assert!(s.fleet.cli("completion bash").unwrap().contains("--tolerate-disconnected"));
}

#[test]
fn wait_succeeds_only_for_the_values_and_clusters_of_now_and_once_what_was_dropped_has_gone() {
    let s = Scenario::start();
    let values =
        |value: &str| s.put("v1", "ConfigMap", "of-east", &format!("data: {{values.yaml: 'v: {value}'}}"));
    let revise = |more: &str| {
        let from = "valuesFrom: [{kind: ConfigMap, name: 'of-{{ cluster.name }}', optional: true}]";
        s.delivery(
            "d",
            &component("c", &format!("{}, {more}", showing("a", "values.v | default(0)")), from),
            "",
        );
    };
    let wait = |seconds: u32| s.fleet.cli(&format!("wait delivery/d --timeout {seconds}s"));
    values("1");
    revise(&inline(&[&config_map("dropped", "one")]));
    wait(60).unwrap();
    let edits: [&dyn Fn(); 2] =
        [&|| values("2"), &|| drop(s.hub.kubectl("label --overwrite wec west side=east"))];
    for edit in edits {
        s.hub_process.signal("STOP");
        edit();
        let early = wait(2);
        s.hub_process.signal("CONT");
        assert!(early.is_err(), "{early:?}");
        wait(60).unwrap();
    }
    assert_eq!(s.both().map(|site| site.get("configmaps/NS/a")["data"]["key"].take()), ["2", "0"]);

    s.east.patch("configmaps/NS/dropped", "metadata: {finalizers: [example.com/hold]}");
    revise("");
    s.west.expect_gone("configmaps/NS/dropped");
    assert!(wait(3).is_err());
    s.east.patch("configmaps/NS/dropped", "metadata: {finalizers: null}");
    wait(60).unwrap();
}
