//! The hub's guards, tried with a client that speaks the protocol by hand.

use rcgen::{BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, KeyPair};
use rustls::pki_types::{CertificateDer, pem::PemObject};
use spokesync_agent::link::dial::{dial, tls_config};
use spokesync_proto::{
    GroupKind, Receiver, Token, UnitId,
    tls::{ClusterCertificate, HUB_NAME},
    wire::{AgentFrame, HubFrame, RenewRequest, StatusReport, UnitReport, link_client::LinkClient},
};
use spokesync_tests::block_on;
use tonic::{Code, transport::Channel};
use x509_parser::prelude::{FromDer, X509Certificate};

use crate::{
    peer::{Peer, Stream, connect, csr},
    scenario::Scenario,
};

#[test]
fn a_client_without_a_valid_certificate_gets_nothing() {
    let s = Scenario::hub_only(&[]);
    let peer = Peer::join(&s, "north", &CertificateParams::default());
    let renewal =
        || RenewRequest { csr: csr(&CertificateParams::default(), &peer.key).into(), ..Default::default() };
    let refusals = |connect: &dyn Fn() -> LinkClient<Channel>| {
        let sync = Stream::open(connect(), Receiver::default()).err().expect("no stream");
        [sync.code(), block_on(connect().renew(renewal())).unwrap_err().code()]
    };
    assert_eq!(refusals(&|| connect(&s, None)), [Code::Unauthenticated; 2]);

    // The very same subject and key, vouched for by another CA.
    let mut params = CertificateParams::default();
    params.distinguished_name.push(DnType::CommonName, "north");
    params.distinguished_name.push(DnType::OrganizationalUnitName, peer.read().join_id);
    params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ClientAuth];
    let other_ca = rcgen::Issuer::new(CertificateParams::default(), KeyPair::generate().unwrap());
    let forged = params.signed_by(&peer.key, &other_ca).unwrap().pem();
    let pin = s.fleet.token("").parse::<Token>().unwrap().ca_pin();
    let tls = tls_config(pin, Some((&forged, &peer.key.serialize_pem()))).unwrap();
    // In TLS 1.3 the client learns of its refusal only after its own handshake is done.
    let hub = block_on(dial(&[s.fleet.address.to_string().parse().unwrap()], tls));
    assert!(hub.ok().is_none_or(|hub| Stream::open(hub, Receiver::default()).is_err()));
    s.hub_process.wait_for_log("TLS handshake refused");

    let mut stream = Stream::open(peer.connect(&s), Receiver::default()).unwrap();
    s.hub.delete("workloadclusters/north");
    assert_eq!(stream.next_frame().unwrap_err().code(), Code::PermissionDenied);
    assert_eq!(refusals(&|| peer.connect(&s)), [Code::PermissionDenied; 2]);
    let successor = Peer::join(&s, "north", &CertificateParams::default());
    let _squatters: Vec<_> = (0..40).map(|_| peer.connect(&s)).collect();
    assert!(Stream::open(successor.connect(&s), Receiver::default()).is_ok());
    assert_eq!(refusals(&|| peer.connect(&s)), [Code::PermissionDenied; 2]);
}

#[test]
fn a_request_that_asks_for_more_gets_no_more() {
    let s = Scenario::hub_only(&[]);
    let mut greedy = CertificateParams::new([HUB_NAME.to_owned()]).unwrap();
    greedy.distinguished_name.push(DnType::CommonName, "east");
    greedy.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    greedy.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
    let peer = Peer::join(&s, "north", &greedy);
    let renewed = block_on(
        peer.connect(&s).renew(RenewRequest { csr: csr(&greedy, &peer.key).into(), ..Default::default() }),
    );

    for pem in [&peer.certificate, &renewed.unwrap().into_inner().certificate_pem] {
        let der = CertificateDer::from_pem_slice(pem.as_bytes()).unwrap();
        let (_, certificate) = X509Certificate::from_der(&der).unwrap();
        let usage = certificate.extended_key_usage().unwrap().unwrap().value;
        assert_eq!(ClusterCertificate::parse(&der).unwrap().cluster, "north");
        assert!(!certificate.is_ca() && usage.client_auth && !usage.server_auth);
        assert!(certificate.subject_alternative_name().unwrap().is_none());
        assert!(certificate.validity().time_to_expiration().unwrap().whole_hours() <= 720);
    }
}

#[test]
fn a_cluster_neither_receives_nor_reports_for_another() {
    let s = Scenario::hub_only(&[]);
    let [north, south] = ["north", "south"].map(|name| Peer::join(&s, name, &CertificateParams::default()));
    for name in ["north", "south"] {
        s.hub.deployment(name);
        s.policy(
            name,
            name,
            &format!("{{namespaces: [NS], objectNames: [{name}], wantSingletonReportedState: true}}"),
        );
        s.hub.expect(&format!("bindingpolicies/{name}"), "status: {summary: {objects: 1}}");
    }
    let south = Stream::open(south.connect(&s), Receiver::default()).unwrap();
    let north =
        Stream::open(north.connect(&s), Receiver::remembering([("Binding/south".into(), None)])).unwrap();
    let objects =
        north.receiver.units().values().flat_map(|unit| &unit.content).flat_map(|unit| unit.clauses());
    assert_eq!(Vec::from_iter(objects.map(|clause| &*clause.key().name)), ["north"]);

    // North knows all that south could say, and says it.
    let mut frame = AgentFrame::default();
    for (stream, name) in [(&south, "south"), (&north, "north")] {
        let id = UnitId::binding(name);
        let unit = &stream.receiver.units()[&id];
        let digest = unit.content.as_ref().unwrap().digest().to_wire();
        frame.units.push(UnitReport { unit: id.to_string(), digest, ..UnitReport::default() });
        let object = GroupKind::new("apps", "Deployment").object(&s.hub.namespace, name);
        let json = r#"{"replicas":7}"#.into();
        frame.statuses.push(StatusReport { object: Some(object.to_wire()), json, ..StatusReport::default() });
    }
    north.up.try_send(frame).unwrap();
    s.expect_ready("north", 1);
    s.hub.expect("deployments/NS/north", "status: {replicas: 7}");
    assert_eq!(s.hub.get("bindingpolicies/south")["status"]["summary"]["upToDate"], 0);
    assert!(s.hub.get("deployments/NS/south")["status"]["replicas"].is_null());
}

#[test]
fn a_newer_stream_replaces_an_older_one_and_a_silent_one_is_given_up() {
    let s = Scenario::hub_only(&[]);
    let peer = Peer::join(&s, "north", &CertificateParams::default());
    let [mut older, mut newer] =
        [(); 2].map(|()| Stream::open(peer.connect(&s), Receiver::default()).unwrap());
    assert_eq!(older.next_frame().unwrap_err().code(), Code::Aborted);
    s.fleet.expect_connected("north", true);

    // A real agent, just as idle, stays connected by its heartbeats.
    let agent = s.fleet.join(s.east.api, "side=east");
    let mut later = Stream::open(peer.connect(&s), Receiver::default()).unwrap();
    assert_eq!(newer.next_frame().unwrap_err().code(), Code::Aborted);
    assert_eq!(
        [later.next_frame().unwrap(), later.next_frame().unwrap()],
        [(); 2].map(|()| HubFrame::default())
    );
    assert_eq!(later.next_frame().unwrap_err().code(), Code::DeadlineExceeded);
    s.fleet.expect_connected("north", false);
    assert!(!agent.log().contains("WARN"), "{}", agent.log());
}
