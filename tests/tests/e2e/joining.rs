//! Tokens, names and revocation, as an operator meets them.

use std::{
    fs,
    io::{self, BufRead, BufReader, Write},
    net::{TcpListener, TcpStream},
    thread,
};

use spokesync_tests::{Api, free_address};

use crate::scenario::{CONFIG_MAPS, Scenario};

/// Expects the agent to end with one line that has all of `parts`, and not the token.
#[track_caller]
fn expect_refusal(s: &Scenario, api: &Api, name: &str, token: &str, parts: [&str; 2]) {
    let mut command = s.fleet.agent_command(api, name);
    command.env("SPOKESYNC_TOKEN", token);
    let mut agent = s.fleet.lab.spawn("refused-agent", command);
    assert_eq!(agent.wait_for_exit().code(), Some(1));
    let log = agent.log();
    let complaints: Vec<_> = log.lines().filter(|line| !line.contains(r#""level":"INFO""#)).collect();
    assert!(complaints.len() == 1 && parts.iter().all(|part| complaints[0].contains(part)), "{log}");
    if let Some(secret) = token.split('.').nth(1) {
        assert!(!log.contains(secret) && !s.hub_process.log().contains(secret));
    }
}

#[test]
fn a_bad_token_is_one_line_with_the_cause_and_the_next_step() {
    const MAKE_ONE: &str = "spokesync token create";
    let s = Scenario::hub_only(&[]);
    let refused = |token: &str, parts| expect_refusal(&s, s.west.api, "west", token, parts);
    let expired = s.fleet.token("--ttl 1ms");
    let token = s.fleet.token("");
    let [prefix, secret, pin] = token.split('.').collect::<Vec<_>>()[..] else { panic!("{token}") };

    refused("", ["has not joined", MAKE_ONE]);
    refused(&token[..50], ["cut short", MAKE_ONE]);
    refused(&format!("{prefix}.{}.{pin}", "0".repeat(32)), ["does not know this token", MAKE_ONE]);
    refused(&expired, ["expired", MAKE_ONE]);
    refused(&s.fleet.token("--cluster north"), ["is for cluster north", "--cluster"]);
    expect_refusal(&s, s.hub.api, "itself", &token, ["the hub's own API server", "--kubeconfig"]);

    let attempts = s.hub_process.metric("spokesync_hub_joins_total");
    refused(
        &format!("{prefix}.{secret}.{}", "0".repeat(64)),
        ["does not have the expected CA", "check --hub"],
    );
    assert_eq!(s.hub_process.metric("spokesync_hub_joins_total"), attempts, "the token was sent");

    // None of those refusals has spent it.
    let _east = s.fleet.start_agent(s.east.api, &["--token", &token]);
    s.fleet.expect_connected("east", true);
    refused(&token, ["used up", MAKE_ONE]);
    let decoded = "go-template={{range.items}}{{range.data}}{{.|base64decode}}{{end}}{{end}}";
    let stored = s.hub.kubectl(&format!("--namespace {} get secrets --output {decoded}", s.fleet.namespace));
    assert!(stored.contains("expires") && !stored.contains(secret));
}

#[test]
fn a_name_that_means_something_needs_a_token_made_for_it() {
    let s = Scenario::hub_only(&[]);
    s.hub.object("spokesync.io/v1alpha1", "WorkloadCluster", "east", "labels: {env: prod}", "");
    let unnamed = s.fleet.token("--uses 5");
    expect_refusal(&s, s.east.api, "east", &unnamed, ["the name east is taken", "--cluster east"]);

    let mut east =
        s.fleet.start_agent(s.east.api, &["--token", &s.fleet.token("--cluster east --label env=dev")]);
    s.fleet.expect_connected("east", true);
    s.hub.expect("workloadclusters/east", "metadata: {labels: {env: prod, spokesync.io/name: east}}");
    for token in [unnamed.clone(), s.fleet.token("--cluster east")] {
        expect_refusal(&s, s.west.api, "east", &token, ["belongs to another cluster", "--replace"]);
    }
    east.stop();
    expect_refusal(&s, s.east.api, "north", &unnamed, ["has joined as east", "delete that WorkloadCluster"]);
}

#[test]
fn a_revoked_cluster_keeps_its_workloads_stops_writing_and_can_join_anew() {
    let mut s = Scenario::hub_only(&[]);
    let file = s.fleet.lab.folder().join(s.hub.fill("NS.token"));
    // As Windows PowerShell saves it.
    let text = format!("\u{feff}{}\r\n", s.fleet.token("--uses 2"));
    fs::write(&file, text.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>()).unwrap();
    s.agents.push(s.fleet.start_agent(s.east.api, &["--token-file", file.to_str().unwrap()]));
    for name in ["a", "b"] {
        s.hub.config_map(name, "one");
    }
    s.policy("p", "both", CONFIG_MAPS);
    s.expect_ready("p", 2);

    s.hub.delete("workloadclusters/east");
    s.agents[0].wait_for_log("revoked");
    s.east.patch("configmaps/NS/a", "data: {key: local}");
    s.hub.delete("configmaps/NS/b");
    let refusals = || s.hub_process.log().matches("call refused").count();
    let so_far = refusals();
    spokesync_tests::eventually(|| (refusals() > so_far).then_some(()).ok_or("no further attempt".into()));
    assert_eq!(s.east.get("configmaps/NS/a")["data"]["key"], "local");
    assert!(s.east.get("configmaps/NS/b").is_object() && s.hub.get("workloadclusters/east").is_null());

    fs::write(&file, s.fleet.token("")).unwrap();
    s.east.expect_value("a", "one");
    s.hub.expect("workloadclusters/east", "status: {heldDeletions: {count: 1}}");
    s.fleet.cli("confirm east --yes").unwrap();
    s.east.expect_gone("configmaps/NS/b");
}

#[test]
fn an_agent_waits_for_an_unreachable_hub_and_says_so_once() {
    let mut s = Scenario::hub_only(&[]);
    let token = s.fleet.token("");
    s.hub_process.stop();
    let agent = s.fleet.start_agent(s.east.api, &["--token", &token]);
    let complaint = agent.wait_for_log("cannot reach the hub")["message"].to_string();
    assert!(complaint.contains("refused") && complaint.contains("check --hub"), "{complaint}");

    s.hub_process = s.fleet.start_hub(&[]);
    s.fleet.expect_connected("east", true);
    assert_eq!(agent.log().matches("cannot reach the hub").count(), 1);
}

#[test]
fn an_agent_finds_the_hub_through_a_proxy_and_past_a_dead_address() {
    let s = Scenario::hub_only(&[]);
    let proxy = TcpListener::bind("127.0.0.1:0").unwrap();
    let hub = s.fleet.address;
    let proxy_address = proxy.local_addr().unwrap();
    let dead = free_address();
    let served = thread::spawn(move || {
        // Each of the join and the stream tries both addresses.
        let tunnel = |client: io::Result<TcpStream>| {
            let mut client = client.unwrap();
            let head =
                BufReader::new(&client).lines().map(Result::unwrap).take_while(|line| !line.is_empty());
            let request = head.collect::<Vec<_>>().remove(0);
            if request.contains(&hub.to_string()) {
                client.write_all(b"HTTP/1.1 200 OK\r\n\r\n").unwrap();
                let server = TcpStream::connect(hub).unwrap();
                for (from, to) in [(&client, &server), (&server, &client)] {
                    let mut from = from.try_clone().unwrap();
                    let mut to = to.try_clone().unwrap();
                    thread::spawn(move || io::copy(&mut from, &mut to));
                }
            }
            request
        };
        proxy.incoming().take(4).map(tunnel).collect::<Vec<_>>()
    });
    let mut command = s.fleet.agent_dialling(&[dead, hub], s.east.api, "east");
    command.args(["--token", &s.fleet.token("")]);
    command.env("HTTPS_PROXY", format!("http://{proxy_address}"));
    let _agent = s.fleet.lab.spawn("agent", command);
    s.fleet.expect_connected("east", true);
    spokesync_tests::eventually(|| {
        served.is_finished().then_some(()).ok_or("the proxy was passed by".into())
    });
    assert_eq!(served.join().unwrap()[3], format!("CONNECT {hub} HTTP/1.1"));
}

#[test]
fn a_certificate_is_renewed_without_a_break() {
    let s = Scenario::hub_only(&["--cert-lifetime", "6s"]);
    let agent = s.fleet.join(s.east.api, "side=east");
    let standing = || {
        let mut cluster = s.hub.get("workloadclusters/east");
        [cluster["spec"].take(), cluster["status"]["conditions"].take()]
    };
    let connected = standing();
    let renewals = || agent.log().matches("certificate renewed").count();
    spokesync_tests::eventually(|| (renewals() >= 2).then_some(()).ok_or("it has not renewed twice".into()));

    s.hub.config_map("a", "one");
    s.policy("p", "east", CONFIG_MAPS);
    s.expect_ready("p", 1);
    assert_eq!(standing(), connected);
}
