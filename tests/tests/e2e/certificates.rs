//! Expiry, rotation, and moving a name to another cluster.

use rcgen::{CertificateParams, KeyPair};
use spokesync_proto::{Receiver, wire::RenewRequest};
use spokesync_tests::{block_on, eventually};
use tonic::Code;

use crate::{
    peer::{Peer, Stream, connect, csr},
    scenario::{CONFIG_MAPS, Scenario},
};

fn expect_behind(s: &Scenario, clusters: &[&str]) {
    eventually(|| {
        let status = s.fleet.cli("ca status")?;
        let behind: Vec<_> = status.lines().filter_map(|line| line.strip_prefix("  ")).collect();
        (behind == clusters).then_some(()).ok_or(status.clone())
    });
}

#[test]
fn a_stream_ends_at_expiry_and_an_agent_that_was_away_past_it_comes_back() {
    let mut s = Scenario::with_flags(&["--cert-lifetime", "6s"]);
    s.hub.config_map("a", "one");
    s.policy("p", "east", CONFIG_MAPS);
    let delivered = s.east.expect_value("a", "one");
    s.agents[0].stop();

    // It expires after the agent's own.
    let peer = Peer::join(&s, "north", &CertificateParams::default());
    let mut stream = Stream::open(peer.connect(&s), Receiver::default()).unwrap();
    assert_eq!(
        std::iter::repeat_with(|| stream.next_frame()).find_map(Result::err).unwrap().code(),
        Code::Unauthenticated
    );
    let renew = |key: &KeyPair| {
        let request = RenewRequest {
            csr: csr(&CertificateParams::default(), key).into(),
            lapsed_certificate_pem: peer.certificate.clone(),
        };
        block_on(connect(&s, None).renew(request)).map(drop).map_err(|status| status.code())
    };
    assert_eq!(
        [renew(&KeyPair::generate().unwrap()), renew(&peer.key)],
        [Err(Code::Unauthenticated), Ok(())]
    );
    s.hub.kubectl("delete wec north");
    eventually(|| {
        (renew(&peer.key) == Err(Code::PermissionDenied)).then_some(()).ok_or("it is not revoked".into())
    });

    s.agents[0] = s.fleet.start_agent(s.east.api, &[]);
    s.settle();
    assert_eq!(s.east.get("configmaps/NS/a"), delivered);
}

#[test]
fn the_ca_is_rotated_with_an_overlap_and_no_restart() {
    let mut s = Scenario::hub_only(&[]);
    let [for_west, unused] = [(); 2].map(|()| s.fleet.token(""));
    s.agents.push(s.fleet.join(s.east.api, "side=east"));
    let peer = Peer::join(&s, "north", &CertificateParams::default());

    assert!(s.fleet.cli("ca rotate").unwrap().contains("  east"));
    expect_behind(&s, &["north"]);
    assert!(!s.agents[0].log().contains("WARN"), "{}", s.agents[0].log());
    s.agents.push(s.fleet.start_agent(s.west.api, &["--token", &for_west]));
    s.fleet.expect_connected("west", true);
    let mut stream = Stream::open(peer.connect(&s), Receiver::default()).unwrap();

    // After a leak: the old CAs end at once, and a cluster that is away follows when it returns.
    s.agents[1].stop();
    s.fleet.cli("ca rotate --overlap 0s").unwrap();
    assert_eq!(
        std::iter::repeat_with(|| stream.next_frame()).find_map(Result::err).unwrap().code(),
        Code::Unauthenticated
    );
    assert_eq!(
        Stream::open(peer.connect(&s), Receiver::default()).err().unwrap().code(),
        Code::Unauthenticated
    );
    expect_behind(&s, &["north", "west"]);
    let mut late = s.fleet.agent_command(s.hub.api, "late");
    late.args(["--token", &unused]);
    s.fleet.lab.spawn("late", late).wait_for_log("from before the hub's CA was replaced");

    s.agents[1] = s.fleet.start_agent(s.west.api, &[]);
    expect_behind(&s, &["north"]);
    s.hub.delete("workloadclusters/north");
    s.settle();
}

#[test]
fn a_dead_cluster_is_replaced_under_its_name() {
    let s = Scenario::hub_only(&[]);
    let old = s.fleet.join(s.east.api, "side=east");
    s.hub.config_map("a", "one");
    s.policy("p", "east", CONFIG_MAPS);
    s.expect_ready("p", 1);

    let mut command = s.fleet.agent_command(s.west.api, "east");
    command.args(["--token", &s.fleet.token("--cluster east --replace")]);
    let _new = s.fleet.lab.spawn("successor", command);
    s.west.expect_value("a", "one");
    old.wait_for_log("revoked");
    s.hub.config_map("a", "two");
    s.west.expect_value("a", "two");
    s.east.expect_value("a", "one");
}
