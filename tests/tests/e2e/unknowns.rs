//! What is not known is not taken for absent.

use std::{
    io::{BufRead, BufReader, Write},
    net::TcpListener,
};

use serde_json::json;
use spokesync_tests::{block_on, eventually, product, run};

use crate::{
    gitops::{component, config_map},
    scenario::{CONFIG_MAPS, Scenario},
};

const FROM_GIT: &str = "{sourceRef: {name: git}, manifests: {}}";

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
fn a_backup_fails_if_a_list_answers_404() {
    let s = Scenario::hub_only(&[]);
    s.hub.config_map("a", "one");
    s.policy("p", "both", CONFIG_MAPS);
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let kube = s.hub.api.kube.clone();
    let server = format!("http://{}", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        for mut socket in listener.incoming().flatten().take(1000) {
            let lines = BufReader::new(&socket).lines().map_while(Result::ok);
            let head = Vec::from_iter(lines.take_while(|line| !line.is_empty()));
            let Some(path) = head.first().and_then(|line| line.split(' ').nth(1)) else { continue };
            let accept = head.iter().find_map(|line| line.strip_prefix("accept: ")).unwrap_or("*/*");
            let body = if path.starts_with("/api/v1/configmaps") {
                None
            } else {
                block_on(kube.read(path, accept)).ok()
            };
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
