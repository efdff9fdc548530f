use std::fs;

use rcgen::CertificateParams;
use spokesync_api::{InspectionTerms, Right};
use spokesync_cli::inspect::Session;
use spokesync_proto::{
    Receiver,
    wire::{AgentFrame, Hello, LogQuestion, Proposals, Question, question::Subject},
};
use spokesync_tests::{block_on, eventually, matches};

use super::{deliver_shop, expect_printed, expect_readers, serve_logs};
use crate::{
    gitops::{component, config_map, inline, maps},
    peer::{Peer, Stream},
    scenario::Scenario,
    tenants,
};

#[test]
fn objects_logs_and_changes_are_three_rights_and_the_audit_log_shows_who_used_one() {
    let s = Scenario::start();
    let _logs = serve_logs(&s);
    deliver_shop(&s);
    let system = &s.fleet.namespace;
    let (get, logs) = ("get pods -n NS --cluster east", "logs deploy/web -n NS --cluster east");
    let viewer = s.user("viewer");
    viewer.say(get).fails_with("this needs the rights to create, list and watch inspections");
    // A namespace that no grant selects reaches nothing.
    viewer.allow("NS", "inspections");
    viewer.say(get).fails_with("no TenantGrant selects it");
    viewer.allow(system, "inspections,deliveries");
    assert!(viewer.say(get).ok().contains("web-"));
    viewer.say(logs).fails_with("loginspections");
    fs::write(s.folder().join("d.yaml"), s.hub.kubectl(&format!("-n {system} get delivery d -o yaml")))
        .unwrap();
    viewer.say("diff -f d.yaml --live").fails_with("changeinspections");
    viewer.say("diff delivery/d --live").ok();

    let reader = s.user("reader");
    reader.allow(system, "loginspections");
    assert!(reader.say(logs).ok().contains("login"));
    reader.say(get).fails_with("inspections");
    eventually(|| {
        let is_theirs = |line: String| line.contains(&reader.name) && line.contains(r#""cluster":"east""#);
        s.fleet.lab.audit_log(s.hub.api).any(is_theirs).then_some(()).ok_or("no line in the audit log".into())
    });

    // The hub holds a client of its own making to the right that it has proved.
    let open = |right| {
        block_on(Session::open(&s.hub.api.kube, &[system], right, InspectionTerms::default(), &[])).unwrap()
    };
    let refusal = |session: &Session, subject| {
        block_on(session.ask(Question { subject: Some(subject), ..Question::default() }))
            .err()
            .unwrap()
            .to_string()
    };
    assert!(
        refusal(&open(Right::Objects), Subject::Logs(LogQuestion::default()))
            .contains("needs the kind LogInspection")
    );
    assert!(
        refusal(&open(Right::Logs), Subject::Tree("Binding/p".into())).contains("needs the kind Inspection")
    );
    assert!(refusal(&open(Right::Changes), Subject::DryRun(Proposals::default())).contains("does not take"));
}

#[test]
fn an_open_read_ends_when_its_inspection_goes_or_its_cluster_is_relabelled() {
    let s = Scenario::start();
    let logs = serve_logs(&s);
    deliver_shop(&s);
    let reader = s.user("reader");
    reader.allow(&s.fleet.namespace, "loginspections");
    let mut follower =
        s.fleet.lab.spawn("follower", reader.command("logs deploy/web -n NS --cluster east -f"));
    expect_readers(&logs, 2);
    s.hub.kubectl(&format!("-n {} delete --all rolebindings,loginspections", s.fleet.namespace));
    assert!(!follower.wait_for_exit().success());
    expect_printed(&follower, "the LogInspection has ended or was deleted");
    expect_readers(&logs, 0);

    let mut follower = s.follow("logs deploy/web -n NS --clusters side=east -f");
    expect_readers(&logs, 2);
    s.hub.kubectl("label wec east side=north --overwrite");
    assert!(!follower.wait_for_exit().success());
    expect_printed(&follower, "no longer in reach");
    expect_readers(&logs, 0);
}

#[test]
fn a_tenant_sees_its_granted_clusters_with_the_rights_of_its_own_service_account() {
    let mut s = tenants::start(&[]);
    s.restart_east_with("--access=read");
    tenants::deliver(&s, "d", &component("c", &maps("a", "one"), ""), "");
    s.hub.expect_reason("deliveries/NS/d", "Compliant", "");
    s.delivery("system", &component("c", &maps("b", "one"), ""), "");
    let tenant = s.user("tenant");
    tenant.allow("NS", "inspections,changeinspections,deliveries,configmaps");
    assert_eq!(tenant.say("get cm a -n NS --clusters= -o name").ok(), "east configmap/a\n");
    assert!(tenant.say("tree delivery/d -n NS --cluster east").ok().contains("ConfigMap/a"));
    let [other, unknown] = ["west", "wost"].map(|name| tenant.say(&format!("get cm -n NS --cluster {name}")));
    other.fails_with("there is no cluster west");
    assert_eq!(other.err.replace("west", "wost"), unknown.err);
    for line in ["get secrets -n NS", "get cm -n kube-system --tenant NS"] {
        let refusal = s.hub.fill("system:serviceaccount:NS:spokesync-tenant");
        tenant.say(&format!("{line} --cluster east")).fails_with(&refusal);
    }

    // The dry run is made as the tenant, who may write ConfigMaps and nothing else.
    let account = "{apiVersion: v1, kind: ServiceAccount, metadata: {name: more}}";
    let spec = format!(
        "{{clusterSelectors: [{{}}], components: [{}]}}",
        component("c", &inline(&[&config_map("a", "two"), account]), "")
    );
    let delivery = format!(
        "---\n{{apiVersion: spokesync.io/v1alpha1, kind: Delivery, metadata: {{name: d}}, spec: {spec}}}"
    );
    fs::write(s.folder().join("d.yaml"), s.hub.fill(&delivery)).unwrap();
    let forecast = tenant.say("diff -f d.yaml -n NS --live -o json").json();
    let wanted = "groups: [{clusters: [east], changes: [{effect: refuse, note: '~forbidden'}, {effect: change, diff: '~+  key: two'}]}]";
    assert!(matches(&forecast, wanted), "{forecast:#}");

    let session = block_on(Session::open(
        &s.hub.api.kube,
        &[&s.hub.namespace],
        Right::Objects,
        InspectionTerms::default(),
        &[],
    ));
    let subject = Some(Subject::Tree(format!("Delivery/{}/system", s.fleet.namespace)));
    let asked = block_on(session.unwrap().ask(Question { subject, ..Question::default() }));
    assert!(asked.err().unwrap().to_string().contains("only about the owners in its own namespace"));

    let mut follower = s.fleet.lab.spawn("follower", tenant.command("get cm -n NS --cluster east -f"));
    expect_printed(&follower, "NAME");
    s.hub.delete("tenantgrants/g");
    assert!(!follower.wait_for_exit().success());
    expect_printed(&follower, "no TenantGrant selects it");
}

#[test]
fn an_agent_of_the_last_release_is_reported_as_too_old() {
    let s = Scenario::hub_only(&[]);
    let peer = Peer::join(&s, "old", &CertificateParams::default());
    let hello = Some(Hello { protocol_version: 3, ..Receiver::default().hello() });
    let _stream = Stream::open_with(
        peer.connect(&s),
        Receiver::default(),
        AgentFrame { hello, ..AgentFrame::default() },
    );
    s.fleet.expect_connected("old", true);
    s.say("get pods --cluster old")
        .fails_with("old did not answer: its agent is too old for this; upgrade it");
}
