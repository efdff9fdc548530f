//! Today's programs on what the release fd46f25 has stored and said.

use std::{collections::BTreeMap, fs};

use spokesync_agent::link::dial::dial;
use spokesync_proto::{
    Digest, Receiver, UnitId,
    wire::{AgentFrame, HubFrame},
};
use spokesync_tests::{
    Api, Fleet, Lab, block_on, eventually,
    release::{CLUSTER, NAMESPACE, Recording, identity},
};

use crate::peer::Stream;

const RELEASE: &str = "fd46f25";
const SETTLED: [&str; 6] = [
    "bp/shop",
    "bdg/notice",
    "delivery/chart",
    "delivery/packaged",
    "box/box -n spokesync-system",
    "delivery/own -n team",
];

fn workloads(cluster: &Api) -> String {
    let columns = "custom-columns=:.metadata.name,:.metadata.uid,:.metadata.resourceVersion";
    cluster.kubectl(&format!("get cm,secret,svc,job --all-namespaces --selector spokesync.io/managed --no-headers --output {columns}"))
}

#[track_caller]
fn wait_for_all(fleet: &Fleet<'_>) {
    fleet.expect_connected(CLUSTER, true);
    for owner in SETTLED {
        fleet.cli(&format!("wait {owner} --timeout 60s")).unwrap();
    }
}

fn digests(receiver: &Receiver) -> BTreeMap<UnitId, Option<Digest>> {
    receiver
        .units()
        .iter()
        .map(|(id, unit)| (id.clone(), unit.content.as_ref().map(|content| content.digest())))
        .collect()
}

#[test]
fn what_a_release_has_stored_is_taken_over_with_no_write_to_a_workload() {
    let recording = Recording::of(RELEASE);
    let scratch = tempfile::tempdir().unwrap();
    let (lab, _web) = recording.restore(scratch.path());
    let fleet = Fleet::new(&lab, NAMESPACE);
    let oslo = &lab.clusters[0];
    let before = workloads(oslo);
    assert_eq!(before.lines().count(), 13, "{before}");
    let kinds = "bp,bdg,ct,statuscollectors,wec,sources,packages,deliveries,facades,tenantgrants,boxes";
    let specs =
        || lab.hub.kubectl(&format!("get {kinds} --all-namespaces --output=jsonpath={{.items[*].spec}}"));
    let stored_specs = eventually(|| lab.hub.try_kubectl(&["get", kinds], "").map(|_| specs()));

    let _hub = fleet.start_hub(&[]);
    let _agent = fleet.start_agent(oslo, &[]);
    wait_for_all(&fleet);
    let staged = &format!("deliveries/{NAMESPACE}/staged");
    lab.hub.expect(staged, "status: {rollout: {state: Progressing}}");
    // So neither a hook nor the Job that had finished has run again.
    assert_eq!(workloads(oslo), before);
    assert_eq!(["configmaps", "services", "jobs"].map(|resource| oslo.writes(resource)), [0.0; 3]);
    assert_eq!(specs(), stored_specs);
    assert!(lab.hub.kubectl("get combinedstatuses --namespace shop --output=yaml").contains("float: \"1\""));

    lab.hub.patch(staged, "spec: {rollout: {progressDeadline: 1s}}");
    oslo.expect("configmaps/shop/staged", "data: {key: good}");
    lab.hub.kubectl(&format!("delete --namespace {NAMESPACE} bp/shop delivery/chart delivery/packaged"));
    for object in
        ["configmaps/shop/site", "services/shop/web", "secrets/shop/password", "configmaps/shop/plain"]
    {
        oslo.expect_gone(object);
    }
    let left = "[{name: adopted, reason: Adopted}, {name: packaged, reason: Orphaned}]";
    lab.hub.expect(
        &format!("workloadclusters/{CLUSTER}"),
        &format!("status: {{leftInPlace: {{objects: {left}}}}}"),
    );

    let other = Lab::start(&[]);
    let token = fs::read_to_string(recording.folder.join("token")).unwrap();
    let _newcomer = fleet.start_agent(&other.hub, &["--token", &token]);
    lab.hub.expect("workloadclusters/hub", "metadata: {labels: {env: test}}");
}

#[test]
fn an_agent_of_a_release_is_told_what_its_own_hub_told_it_and_is_understood() {
    let recording = Recording::of(RELEASE);
    let scratch = tempfile::tempdir().unwrap();
    let (lab, _web) = recording.restore(scratch.path());
    let fleet = Fleet::new(&lab, NAMESPACE);
    let mut receiver = Receiver::default();
    for frame in recording.frames::<HubFrame>("first-hub") {
        receiver.accept(frame).unwrap();
    }
    let told_then = digests(&receiver);
    assert_eq!(told_then.len(), 8);

    let hub = fleet.start_hub(&[]);
    let tls = identity(&lab.clusters[0]).open().unwrap().tls;
    let client = block_on(dial(&[fleet.address.to_string().parse().unwrap()], tls)).unwrap();
    let frames = recording.frames::<AgentFrame>("again-agent");
    assert_eq!(frames[0].hello.as_ref().unwrap().protocol_version, 3);
    let mut stream = Stream::open_with(client, receiver, frames[0].clone()).unwrap();
    let say_all = |stream: &Stream| {
        frames[1..].iter().for_each(|frame| block_on(stream.up.send(frame.clone())).unwrap())
    };
    say_all(&stream);
    // That agent cannot keep the password that the chart generates.
    let chart = UnitId::component(&format!("{NAMESPACE}/chart"), "db");
    while stream.receiver.units().iter().any(|(id, unit)| unit.held && *id != chart) {
        let frame = stream.next_frame().unwrap();
        stream.receiver.accept(frame).unwrap();
    }
    assert_eq!(digests(&stream.receiver), told_then);
    assert_eq!(hub.metric("spokesync_hub_objects_sent_total"), 0.0);
    // An agent repeats its report of each unit that the hub has spoken of.
    say_all(&stream);
    lab.hub.expect(
        &format!("deliveries/{NAMESPACE}/chart"),
        "status: {clusters: [{message: '~agent is too old'}]}",
    );
    for owner in SETTLED.into_iter().filter(|owner| *owner != "delivery/chart") {
        fleet.cli(&format!("wait {owner} --timeout 60s")).unwrap();
    }
}

#[test]
fn a_backup_of_a_release_is_restored_with_no_write_to_a_workload() {
    let recording = Recording::of(RELEASE);
    let scratch = tempfile::tempdir().unwrap();
    let (lab, web) = recording.restore(scratch.path());
    let empty = Lab::start(&[]);
    let fleet = Fleet::new(&empty, NAMESPACE);
    let oslo = &lab.clusters[0];
    let before = workloads(oslo);
    fleet.cli(&format!("restore {}", recording.folder.join("fleet.backup").display())).unwrap();
    empty
        .hub
        .patch(&format!("sources/{NAMESPACE}/git"), &format!("spec: {{git: {{url: '{}/repo'}}}}", web.url));

    let _hub = fleet.start_hub(&[]);
    let _agent = fleet.start_agent(oslo, &[]);
    wait_for_all(&fleet);
    assert_eq!(workloads(oslo), before);
}
