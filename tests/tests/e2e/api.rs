//! The kinds that the hub serves, and the programs as processes.

use std::fs;

use spokesync_tests::{product, repository};

use crate::scenario::{CONFIG_MAPS, Scenario};

#[test]
fn the_hub_installs_its_kinds_with_descriptions_and_validation() {
    let s = Scenario::hub_only(&[]);
    for file in fs::read_dir(repository().join("deploy/crds")).unwrap().map(|entry| entry.unwrap().path()) {
        let name = file.file_stem().unwrap().to_str().unwrap();
        let installed = s.hub.get(&format!("customresourcedefinitions/{name}"));
        let applied = s.hub.api.try_kubectl(
            &["apply", "--server-side", "--dry-run=server", "-ojson", "-f", "-"],
            &fs::read_to_string(&file).unwrap(),
        );
        assert_eq!(
            serde_json::from_str::<serde_json::Value>(&applied.unwrap()).unwrap()["spec"],
            installed["spec"]
        );
    }
    let explained =
        spokesync_tests::eventually(|| s.hub.api.try_kubectl(&["explain", "bp.spec.downsync"], ""));
    assert!(explained.contains("createOnly") && !explained.contains("<no description>"), "{explained}");

    let refusal = |spec: &str| {
        let head = "apiVersion: control.kubestellar.io/v1alpha1\nkind: BindingPolicy\nmetadata: {name: p}";
        s.hub.api.try_kubectl(&["create", "--filename", "-"], &format!("{head}\nspec: {spec}")).unwrap_err()
    };
    assert!(refusal("{downsync: [{createOnly: true}]}").contains("anyOf"));
    assert!(
        refusal("{clusterSelectors: [{matchExpressions: [{key: a, operator: Near}]}]}").contains("operator")
    );
    assert!(refusal("{clusterSelectors: [{matchLabels: {a: 'b c'}}]}").contains("should match"));
}

#[test]
fn the_example_is_delivered_and_kubectl_shows_it() {
    let s = Scenario::hub_only(&[]);
    let _agents = [s.fleet.join(s.east.api, "env=prod"), s.fleet.join(s.west.api, "env=test")];
    s.hub.apply(&fs::read_to_string(repository().join("examples/shop.yaml")).unwrap());
    s.expect_ready("shop", 4);
    s.hub.kubectl("wait --for=condition=Ready bp/shop-canary binding.control.kubestellar.io/shop");
    s.east.expect("services/shop/web", "{}");
    s.west.expect("deployments/shop/canary", "{}");

    let table = s.hub.kubectl("get bp shop");
    let rows: Vec<Vec<_>> = table.lines().map(|line| line.split_whitespace().collect()).collect();
    let cell = |column| rows[1][rows[0].iter().position(|name| *name == column).unwrap()];
    assert_eq!(
        ["SYNCED", "READY", "HEALTHY", "CLUSTERS", "OBJECTS"].map(cell),
        ["True", "True", "False", "1/1", "4"]
    );
}

#[test]
fn both_daemons_serve_probes_and_metrics_and_log_each_write() {
    let s = Scenario::start();
    s.hub.config_map("a", "one");
    s.policy("p", "both", CONFIG_MAPS);
    s.expect_ready("p", 1);
    for daemon in [&s.hub_process, &s.agents[0]] {
        for path in ["/healthz", "/readyz"] {
            assert!(daemon.probe(path).starts_with("HTTP/1.0 200"), "{path}");
        }
        assert!(daemon.log().lines().all(|line| serde_json::from_str::<serde_json::Value>(line).is_ok()));
    }
    assert_eq!(s.hub_process.metric("spokesync_hub_connected_clusters"), 2.0);
    assert_eq!(s.hub_process.metric("spokesync_hub_objects_sent_total"), 2.0);
    assert_eq!(s.agents[0].metric(r#"spokesync_agent_operations_total{result="created"}"#), 1.0);
    assert_eq!(s.agents[0].wait_for_log(r#""message":"created""#)["object"], s.hub.fill("ConfigMap/NS/a"));
}

#[test]
fn an_unusable_kubeconfig_is_one_line_that_quotes_nothing() {
    let folder = tempfile::tempdir().unwrap();
    let missing = folder.path().join("missing");
    let broken = folder.path().join("broken");
    fs::write(&broken, "users:\n- name: a\n  user: {token: hunter2\nclusters: 7").unwrap();
    let programs = [
        ("spokesync-hub", "--listen 127.0.0.1:0 --metrics-listen 127.0.0.1:0"),
        ("spokesync-agent", "--hub 127.0.0.1:1 --cluster a --metrics-listen 127.0.0.1:0"),
        ("spokesync", "token create"),
    ];
    for ((program, flags), path) in programs.iter().flat_map(|p| [(p, &missing), (p, &broken)]) {
        let output = product(program).args(flags.split(' ')).arg("--kubeconfig").arg(path).output().unwrap();
        let stderr = String::from_utf8(output.stderr).unwrap();
        let lines: Vec<_> = stderr.lines().filter(|line| !line.contains(" INFO ")).collect();
        assert_eq!((output.status.code(), lines.len()), (Some(1), 1), "{stderr}");
        assert!(stderr.contains("cannot load the kubeconfig") && stderr.contains("--kubeconfig"), "{stderr}");
        assert!(!stderr.contains("hunter2"), "{stderr}");
    }
}

#[test]
fn a_hub_that_starts_writes_only_the_crd_that_differs_from_its_own() {
    let mut s = Scenario::hub_only(&[]);
    let crd = "customresourcedefinitions/sources.spokesync.io";
    let spec = s.hub.get(crd)["spec"].take();
    s.hub.api.on(
        crd,
        "patch",
        &["--type=json", r#"--patch=[{"op":"remove","path":"/spec/versions/0/additionalPrinterColumns"}]"#],
    );
    let applies = || s.hub.api.applies("customresourcedefinitions");
    let before = applies();
    s.hub_process.stop();
    s.hub_process = s.fleet.start_hub(&[]);
    assert_eq!((applies() - before, s.hub.get(crd)["spec"].take()), (1.0, spec));
}
