//! Side effects that must delete nothing, and what must go in the end. The stories of `simulation` have the rules
//! that need no real API server.

use std::{
    io::{BufRead, BufReader, Write},
    net::TcpListener,
};

use serde_json::json;
use spokesync_tests::{block_on, eventually, product, run};

use crate::{
    gitops::{component, config_map, inline, showing},
    kubestellar::define_managed_clusters,
    scenario::{CONFIG_MAPS, Scenario},
};

const FROM_GIT: &str = "{sourceRef: {name: git}, manifests: {}}";

fn annotated(name: &str, annotations: &str) -> String {
    config_map(name, "ours").replace("}\ndata", &format!(", annotations: {{{annotations}}}}}\ndata"))
}

#[track_caller]
fn expect_left(s: &Scenario, name: &str, reason: &str) {
    s.east.expect(
        &format!("configmaps/NS/{name}"),
        &format!("metadata: {{labels: {{spokesync.io/managed: left-{reason}}}}}"),
    );
}

#[test]
fn settling_waits_for_a_fetch_and_its_render() {
    let s = Scenario::start();
    let (repository, web) = s.repository(&[("a.yaml", &config_map("a", "one"))]);
    s.delivery("d", &component("c", FROM_GIT, ""), "");
    s.expect_compliant("d");
    repository.commit(&[("a.yaml", &config_map("a", "two"))]);
    web.slow_down(std::time::Duration::from_secs(4));
    s.hub.patch(&s.own("sources", "git"), "metadata: {annotations: {spokesync.io/reconcile-at: now}}");
    s.settle();
    assert_eq!(s.east.get("configmaps/NS/a")["data"]["key"], "two");
}

#[test]
fn a_folder_that_becomes_a_submodule_keeps_its_objects_until_it_is_ignored() {
    let s = Scenario::start();
    let (repository, web) =
        s.repository(&[("a.yaml", &config_map("a", "one")), ("team/b.yaml", &config_map("b", "one"))]);
    s.delivery("d", &component("c", FROM_GIT, ""), "");
    s.expect_compliant("d");
    repository.git("rm -r team");
    repository
        .git(&format!("update-index --add --cacheinfo 160000,{},team", repository.git("rev-parse HEAD")));
    repository.git("commit --message submodule");
    s.reconcile("sources", "git");
    s.expect_delivery("d", "RenderFailed", "submodule");
    s.settle();
    s.east.expect_value("b", "one");
    s.source("git", &format!("git: {{url: '{}/repo'}}, insecure: true, ignore: team/", web.url));
    s.east.expect_gone("configmaps/NS/b");
}

#[test]
fn a_chart_keeps_what_it_renders_for_an_api_that_is_silent_when_the_agent_starts() {
    let mut s = Scenario::start();
    s.east.define_widgets(false);
    let optional = format!(
        "{{{{ if .Capabilities.APIVersions.Has \"NS.test/v1/Widget\" }}}}\n{}{{{{ end }}}}",
        config_map("optional", "one")
    );
    let _git = s.repository(&[
        ("Chart.yaml", "{apiVersion: v2, name: c, version: 1.0.0}"),
        ("templates/a.yaml", &config_map("a", "one")),
        ("templates/optional.yaml", &s.hub.fill(&optional)),
    ]);
    s.restart_agent(0);
    s.delivery("d", &component("c", "{sourceRef: {name: git}, helm: {chart: .}}", ""), "");
    s.east.expect_value("optional", "one");

    s.agents[0].stop();
    s.east.kubectl("delete crd widgets.NS.test");
    s.east.expect_gone("apiservices/v1.NS.test");
    let spec = "spec: {group: NS.test, version: v1, groupPriorityMinimum: 1, versionPriority: 1, service: {namespace: NS, name: missing}}";
    s.east.object("apiregistration.k8s.io/v1", "APIService", "v1.NS.test", "", spec);
    eventually(|| {
        s.east
            .api
            .try_kubectl(&["get", "--raw=/apis"], "")?
            .contains(&s.east.namespace)
            .then_some(())
            .ok_or(String::new())
    });
    s.agents[0] = s.fleet.start_agent(s.east.api, &[]);
    // An agent looks when it starts, and a kind is gone when it has been missing twice.
    let look_again = |s: &mut Scenario| {
        s.settle();
        s.restart_agent(0);
    };
    look_again(&mut s);
    s.restart_hub();
    s.settle();
    s.east.expect_value("optional", "one");
    s.east.delete("apiservices/v1.NS.test");
    look_again(&mut s);
    look_again(&mut s);
    s.east.expect_gone("configmaps/NS/optional");
}

#[test]
fn labels_outlast_ocm_and_a_second_join() {
    let mut s = Scenario::start();
    let crd = define_managed_clusters(s.hub.api);
    s.hub.object(
        "cluster.open-cluster-management.io/v1",
        "ManagedCluster",
        "east",
        "labels: {lent: 'yes'}",
        "",
    );
    s.hub.kubectl("label wec east own=yes");
    s.hub.config_map("a", "one");
    let clusters = "[{matchLabels: {lent: 'yes', own: 'yes'}}]";
    s.hub.control(
        "BindingPolicy",
        "p",
        &format!("{{clusterSelectors: {clusters}, downsync: [{CONFIG_MAPS}]}}"),
    );
    let delivered = s.east.expect_value("a", "one");
    let listed = s.fleet.cli("clusters --selector lent=yes").unwrap();
    assert!(listed.contains("lent=yes") && !listed.contains("west"), "{listed}");

    s.hub.kubectl(&format!("delete crd {crd}"));
    s.settle();
    s.restart_hub();
    s.settle();
    assert_eq!(s.east.get("configmaps/NS/a"), delivered);

    s.agents[0].stop();
    s.hub.kubectl("delete wec east");
    s.hub.expect(&s.own("secrets", "spokesync-former-clusters"), "{}");
    s.agents[0] = s.fleet.start_agent(s.east.api, &["--token", &s.fleet.token("--cluster east")]);
    s.fleet.expect_connected("east", true);
    s.expect_ready("p", 1);
    s.hub.expect("bindingpolicies/p", "status: {summary: {progress: 1/1}}");
    assert_eq!(s.east.get("configmaps/NS/a"), delivered);
}

#[test]
fn other_tools_marks_hold_on_the_cluster_and_what_they_leave_is_listed() {
    let s = Scenario::start();
    s.east.kubectl("create namespace NS");
    s.east.config_map("once", "theirs");
    let objects = [
        annotated("argo", "argocd.argoproj.io/sync-options: Prune=false"),
        annotated("flux", ""),
        annotated("once", "kustomize.toolkit.fluxcd.io/ssa: IfNotPresent"),
        annotated("plain", ""),
        annotated("last", "argocd.argoproj.io/hook: PostDelete"),
    ];
    s.delivery("d", &component("c", &inline(&objects.each_ref().map(String::as_str)), ""), "");
    s.expect_compliant("d");
    assert!(s.east.get("configmaps/NS/last").is_null());
    s.east.expect_value("once", "theirs");
    s.east.patch("configmaps/NS/flux", "metadata: {labels: {kustomize.toolkit.fluxcd.io/prune: Disabled}}");
    s.settle();

    s.hub.kubectl(&format!("--namespace {} delete delivery d", s.fleet.namespace));
    s.east.expect_gone("configmaps/NS/plain");
    assert!(s.deeds().contains(&"created last".into()));
    ["argo", "flux"].into_iter().for_each(|name| expect_left(&s, name, "marked"));
    eventually(|| {
        let status = s.fleet.cli("status")?;
        status.contains("Left in place").then_some(()).ok_or(status)
    });
    s.east.expect_value("once", "theirs");
}

#[test]
fn what_ocm_owned_or_an_owner_asks_for_becomes_ours_and_the_rest_is_left() {
    let s = Scenario::start();
    s.east.kubectl("create namespace NS");
    let ocm = "ownerReferences: [{apiVersion: work.open-cluster-management.io/v1, kind: AppliedManifestWork, name: w, uid: '1'}]";
    for (name, metadata) in
        [("inherited", ocm), ("adopted", ""), ("owned", ""), ("once", ""), ("component", "")]
    {
        s.east.object("v1", "ConfigMap", name, metadata, "data: {key: theirs}");
        s.hub.config_map(name, "ours");
    }
    s.policy("keeping", "east", "{namespaces: [NS], objectNames: [inherited, adopted]}");
    let clauses = "[{namespaces: [NS], objectNames: [owned]}, {namespaces: [NS], objectNames: [once], createOnly: true}]";
    s.hub.control(
        "BindingPolicy",
        "owning",
        &format!("{{clusterSelectors: [{{}}], adoption: Own, downsync: {clauses}}}"),
    );
    s.delivery("d", &component("c", &inline(&[&config_map("component", "ours")]), "adoption: Own"), "");
    ["keeping", "owning"].into_iter().for_each(|policy| s.expect_ready(policy, 2));
    s.expect_compliant("d");
    s.east.expect_value("once", "theirs");

    s.hub.kubectl(&format!("--namespace {} delete bp/keeping bp/owning delivery/d", s.fleet.namespace));
    for name in ["inherited", "owned", "once", "component"] {
        s.east.expect_gone(&format!("configmaps/NS/{name}"));
    }
    expect_left(&s, "adopted", "adopted");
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

#[test]
fn a_backup_fails_if_a_list_answers_404() {
    let s = Scenario::hub_only(&[]);
    s.hub.config_map("a", "one");
    s.policy("p", "both", CONFIG_MAPS);
    let (listener, kube) = (TcpListener::bind("127.0.0.1:0").unwrap(), s.hub.api.kube.clone());
    let server = format!("http://{}", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        for mut socket in listener.incoming().flatten().take(1000) {
            let lines = BufReader::new(&socket).lines().map_while(Result::ok);
            let head = Vec::from_iter(lines.take_while(|line| !line.is_empty()));
            let Some(path) = head.first().and_then(|line| line.split(' ').nth(1)) else { continue };
            let accept = head.iter().find_map(|line| line.strip_prefix("accept: ")).unwrap_or("*/*");
            let body =
                block_on(kube.read(path, accept)).ok().filter(|_| !path.starts_with("/api/v1/configmaps"));
            let code = if body.is_some() { 200 } else { 404 };
            let _ = socket.write_all(format!("HTTP/1.0 {code} Lab\r\n\r\n").as_bytes());
            let _ = socket.write_all(&body.unwrap_or_default());
        }
    });
    let kubeconfig = json!({
        "current-context": "p", "clusters": [{"name": "p", "cluster": {"server": server}}],
        "users": [{"name": "p", "user": {}}], "contexts": [{"name": "p", "context": {"cluster": "p", "user": "p"}}],
    });
    let [config, backup] = ["kubeconfig", "backup"].map(|name| s.folder().join(name));
    std::fs::write(&config, kubeconfig.to_string()).unwrap();
    let mut command = product("spokesync");
    command.arg("--kubeconfig").arg(config).args(["--namespace", &s.fleet.namespace, "backup"]).arg(&backup);
    let error = run(&mut command).unwrap_err();
    assert!(error.to_lowercase().contains("configmap") && !backup.exists(), "{error}");
}

#[test]
fn a_ledger_in_pages_survives_a_restart_and_a_full_store_blocks_no_removal() {
    let mut s = Scenario::start();
    let long = "x".repeat(50);
    let name = |team: usize| format!("{long}-{long}-{long}-{team}");
    let count = |s: &Scenario, wanted: usize| {
        eventually(|| {
            let found = s.east.kubectl("--namespace NS get configmaps --output=name").lines().count();
            (found == wanted).then_some(()).ok_or(found.to_string())
        })
    };
    for team in 0..4 {
        let part = |index| {
            component(
                &format!("{long}-{index}"),
                &inline(&[&config_map(&format!("m-{team}-{index}"), "one")]),
                "",
            )
        };
        s.delivery(&name(team), &Vec::from_iter((0..50).map(part)).join(", "), "");
    }
    count(&s, 200);
    let template = r#"--output=go-template={{index .data "record.json" | base64decode}}"#;
    eventually(|| {
        let ledger = s.east.api.on(&s.own("secrets", "spokesync-agent-ledger"), "get", &[template]);
        ledger.contains("\"pages\"").then_some(()).ok_or(ledger)
    });

    let quota = &s.own("resourcequotas", "full");
    s.east.kubectl(&format!("--namespace {} create quota full --hard=secrets=1", s.fleet.namespace));
    s.east.patch_status(quota, "{hard: {secrets: '1'}, used: {secrets: '1'}}");
    s.restart_agent(0);
    s.hub.delete(&s.own("deliveries", &name(0)));
    count(&s, 150);
    s.east.delete(quota);
    s.restart_agent(0);
    s.settle();
    count(&s, 150);
    s.expect_deeds(&[]);
}

#[test]
fn argo_cds_hooks_last_through_the_sync_spare_what_is_protected_and_leave_no_namespace_behind() {
    let s = Scenario::start();
    let revise = |value: &str| {
        let objects = [
            "{apiVersion: v1, kind: Namespace, metadata: {name: NS}}\n".to_owned(),
            annotated(
                "once",
                "argocd.argoproj.io/hook: PreSync, kustomize.toolkit.fluxcd.io/ssa: IfNotPresent",
            ),
            annotated(
                "conf",
                "argocd.argoproj.io/hook: Sync, argocd.argoproj.io/hook-delete-policy: HookSucceeded, argocd.argoproj.io/sync-wave: '-1'",
            ),
            config_map("main", value),
            annotated("post", "argocd.argoproj.io/hook: PostSync"),
        ];
        s.delivery("d", &component("c", &inline(&objects.each_ref().map(String::as_str)), ""), "");
    };
    revise("one");
    s.expect_deeds(&[
        &s.hub.fill("created NS"),
        "created once",
        "created conf",
        "created main",
        "created post",
        "deleted conf",
    ]);
    s.east.patch("configmaps/NS/once", "data: {key: rotated}");
    s.east.patch(
        "configmaps/NS/post",
        "{metadata: {annotations: {kustomize.toolkit.fluxcd.io/reconcile: disabled}}, data: {key: rotated}}",
    );
    s.settle();
    revise("two");
    s.hub.expect(&s.own("deliveries", "d"), "status: {clusters: [{message: '~fluxcd.io/reconcile'}]}");
    assert_eq!(
        ["once", "post"].map(|name| s.east.get(&format!("configmaps/NS/{name}"))["data"]["key"].take()),
        ["rotated"; 2]
    );

    s.east.delete("configmaps/NS/post");
    s.expect_compliant("d");
    s.hub.delete(&s.own("deliveries", "d"));
    s.east.expect("namespaces/NS", "status: {phase: Terminating}");
}
