//! A peer that goes past a limit is refused, and no other notices.

use std::{io::Read, net::TcpStream, time::Duration};

use rcgen::CertificateParams;
use spokesync_proto::{
    GroupKind, MAX_AGENT_FRAME_BYTES, MAX_STATUS_BYTES, Receiver,
    wire::{AgentFrame, JoinRequest, StatusReport},
};
use spokesync_tests::{block_on, eventually};
use tonic::Code;

use crate::{
    peer::{Peer, Stream, connect},
    scenario::{CONFIG_MAPS, Scenario},
};

fn status_of(bytes: usize) -> AgentFrame {
    let object = Some(GroupKind::new("", "Pod").object("a", "b").to_wire());
    AgentFrame {
        statuses: vec![StatusReport { object, json: vec![b' '; bytes].into(), ..Default::default() }],
        ..Default::default()
    }
}

#[test]
fn an_agent_that_floods_or_never_reads_delays_no_other() {
    let s = Scenario::start();
    let peer = Peer::join(&s, "north", &CertificateParams::default());
    for (bytes, code) in
        [(MAX_STATUS_BYTES + 1, Code::InvalidArgument), (MAX_AGENT_FRAME_BYTES, Code::OutOfRange)]
    {
        let mut stream = Stream::open(peer.connect(&s), Receiver::default()).unwrap();
        stream.up.try_send(status_of(bytes)).unwrap();
        assert_eq!(stream.next_frame().unwrap_err().code(), code);
    }

    let stream = Stream::open(peer.connect(&s), Receiver::default()).unwrap();
    eventually(|| {
        (0..200).for_each(|_| drop(stream.up.try_send(status_of(MAX_STATUS_BYTES))));
        (s.hub_process.metric(r#"spokesync_hub_limited_total{limit="reports"}"#) > 0.0)
            .then_some(())
            .ok_or("not slowed".into())
    });
    s.policy("p", "both", CONFIG_MAPS);
    let config_maps = spokesync_runtime::ResourceType::new("", "v1", "ConfigMap", "configmaps");
    for index in 0..6 {
        let object = serde_json::json!({"metadata": {"name": format!("c{index}")}, "data": {"key": "x".repeat(1_000_000)}});
        block_on(s.hub.api.kube.create(&config_maps, &s.hub.namespace, &object)).unwrap();
    }
    s.hub.expect("bindingpolicies/p", "status: {summary: {objects: 6, progress: 2/3}}");
    s.hub.kubectl("--namespace NS delete configmaps --all --wait=false");
    s.east.expect_gone("configmaps/NS/c5");
}

#[test]
fn idle_connections_and_refused_joins_are_limited_and_connected_clusters_go_on() {
    let s = Scenario::start();
    let mut hub = connect(&s, None);
    let mut attempts = (0..1000).map(|_| block_on(hub.join(JoinRequest::default())).unwrap_err().code());
    assert_eq!(
        attempts.position(|code| code == Code::ResourceExhausted).map(|refused| refused >= 100),
        Some(true)
    );

    let mut idle: Vec<_> = (0..140).map(|_| TcpStream::connect(s.fleet.address).unwrap()).collect();
    idle[139].set_read_timeout(Some(Duration::from_secs(60))).unwrap();
    assert_eq!(idle[139].read(&mut [0]).unwrap(), 0);
    assert!(s.hub_process.metric(r#"spokesync_hub_limited_total{limit="connections"}"#) >= 12.0);
    s.settle();
}

#[test]
fn a_status_too_large_to_return_is_named() {
    let s = Scenario::start();
    [&s.hub, &s.east].iter().for_each(|site| site.define_widgets(false));
    s.hub.object("NS.test/v1", "Widget", "w", "", "");
    s.policy("p", "east", "{apiGroup: NS.test, wantSingletonReportedState: true}");
    s.expect_ready("p", 1);
    let widgets = spokesync_runtime::ResourceType::new(&s.hub.fill("NS.test"), "v1", "Widget", "widgets");
    let patch =
        spokesync_runtime::Patch::Merge(serde_json::json!({"status": {"log": "x".repeat(MAX_STATUS_BYTES)}}));
    block_on(s.east.api.kube.patch(&widgets, &spokesync_runtime::Name::new(&s.east.namespace, "w"), patch))
        .unwrap();
    s.hub.expect(
        "bindingpolicies/p",
        "status: {summary: {disconnected: 0}, problems: [{reason: StatusTooLarge}]}",
    );
}
