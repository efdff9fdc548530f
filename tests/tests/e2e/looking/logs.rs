use std::{io::Write, process::Stdio};

use spokesync_tests::{LogServer, free_address};

use super::{deliver_shop, expect_printed, expect_readers, pods, serve_logs};
use crate::scenario::{CONFIG_MAPS, Scenario};

#[test]
fn logs_asks_the_kubelet_what_kubectl_would_and_shows_no_secret() {
    let s = Scenario::start();
    let logs = serve_logs(&s);
    deliver_shop(&s);
    let [first, second] = &pods(&s.east)[..] else { panic!() };
    let asked = |text: String| {
        let mut lines =
            Vec::from_iter(text.lines().filter_map(|line| Some(line.split_once("asked for ")?.1.to_owned())));
        lines.sort();
        lines
    };
    for flags in [
        first.clone(),
        format!("pod/{second} -c side --previous --tail 5 --timestamps"),
        format!("{first} --all-containers --since 90s"),
        "-l app=web".into(),
        "-l app=web --tail -1".into(),
    ] {
        let ours = asked(s.say(&format!("logs {flags} -n NS --cluster east")).ok());
        assert!(!ours.is_empty());
        assert_eq!(ours, asked(s.east.kubectl(&format!("logs {flags} -n NS"))), "{flags}");
    }
    let one = s.say(&format!("logs {first} -n NS --cluster east")).ok();
    assert_eq!(one, format!("asked for {first}/main\nlogin with (masked)\\u{{1b}}[2J\n"));
    let all = s.say("logs deploy/web -n NS --clusters side=east").ok();
    assert!([first, second].iter().all(|pod| all.contains(&format!("[east/{pod}/main] login"))), "{all}");
    s.say("logs stranger -n NS --cluster east").fails_with("--access=managed");
    s.say("logs -l app=other -n NS --cluster east").fails_with("no pod");
    s.say(&format!("logs {first} -c third -n NS --cluster east")).fails_with("container third is not valid");

    let follower = s.follow("logs deploy/web -n NS --cluster east -f");
    expect_printed(&follower, &format!("[{second}/main] tick 3"));
    expect_readers(&logs, 2);
    drop(follower);
    expect_readers(&logs, 0);
}

#[test]
fn a_standby_hub_passes_questions_and_answers_on() {
    let mut s = Scenario::start();
    let _logs = serve_logs(&s);
    deliver_shop(&s);
    let address = free_address();
    let standby = s.fleet.start_replica(address, &[]);
    standby.wait_for_log("standing by");
    s.agents[0].stop();
    s.fleet.expect_connected("east", false);
    s.agents[0] = s.fleet.lab.spawn("agent", s.fleet.agent_dialling(&[address], s.east.api, "east"));
    s.fleet.expect_connected("east", true);
    for (line, words) in [
        ("get pods -n NS", "web-"),
        ("events -n NS", "ScalingReplicaSet"),
        ("logs deploy/web -n NS", "login"),
        ("tree delivery/d", "ReplicaSet/web-"),
        ("render delivery/d --live", "kind: Deployment"),
        ("diff delivery/d --live", "No cluster would change"),
    ] {
        let text = s.say(&format!("{line} --cluster east --hub {address}")).ok();
        assert!(text.contains(words), "{line}: {text}");
    }
    s.say(&format!("get pods --cluster east --hub {}", free_address()))
        .fails_with("cannot reach the hub's port");
}

#[test]
fn readers_that_have_stalled_hold_up_neither_deliveries_nor_other_readers() {
    let s = Scenario::start();
    let logs = LogServer::start(s.east.api, |asked: &str, log: &mut dyn Write| {
        let line = "x".repeat(999) + "\n";
        let lines = if asked.contains("follow=true") { 1_000_000 } else { 1 };
        (0..lines).try_for_each(|_| log.write_all(line.as_bytes()))
    });
    deliver_shop(&s);
    let line = format!("logs {} -n NS --cluster east", pods(&s.east)[0]);
    let stall =
        |_| s.fleet.cli_command(&s.hub.fill(&format!("{line} -f"))).stdout(Stdio::piped()).spawn().unwrap();
    let mut readers = [(); 6].map(stall);
    expect_readers(&logs, readers.len());
    s.policy("p", "east", CONFIG_MAPS);
    for value in ["one", "two", "three"] {
        assert_eq!(s.say(&line).ok().len(), 1000);
        s.hub.config_map("a", value);
        s.east.expect_value("a", value);
    }
    assert_eq!(logs.readers(), readers.len());

    // Nothing polls a stalled reader's stream, and its read must end all the same.
    readers.iter_mut().skip(1).for_each(|reader| reader.kill().unwrap());
    expect_readers(&logs, 1);
    s.hub.delete("workloadclusters/east");
    expect_readers(&logs, 0);
    readers[0].kill().unwrap();
    readers.iter_mut().for_each(|reader| drop(reader.wait()));
}
