//! A short chaos run, and the proof that its judge can convict.

use std::time::Duration;

use serde_json::json;
use spokesync_tests::chaos::{Verdict, run, withdrawals};

#[test]
fn a_short_chaos_run_loses_nothing() {
    let verdict = run(Duration::from_secs(30), 1);
    assert!(verdict.violations.is_empty() && verdict.applies > 50 && verdict.hooks > 0, "{verdict}");
}

#[test]
fn the_judge_sees_each_sort_of_violation() {
    let entries = |time: u32, verb: &str, name: &str, counter: u32| {
        let asked = json!({"verb": verb, "user": {"username": "spokesync"}, "objectRef": {"name": name}, "requestReceivedTimestamp": time.to_string()});
        let mut answered = asked.clone();
        answered["responseStatus"] = json!({"code": if name.starts_with("hook") { 201 } else { 200 }});
        answered["responseObject"] = json!({"metadata": {"resourceVersion": time.to_string()}, "data": {"counter": counter.to_string()}});
        [asked.to_string(), answered.to_string()]
    };
    let withdrawn =
        withdrawals([entries(2, "delete", "gone", 0), entries(8, "delete", "early", 0)].concat().into_iter());
    let log = [
        entries(1, "patch", "foreign", 0),
        entries(3, "delete", "gone", 0),
        entries(4, "patch", "gone", 0),
        entries(5, "delete", "early", 0),
        entries(6, "patch", "edited", 2),
        entries(7, "patch", "edited", 1),
        entries(8, "patch", "tenants", 1),
        entries(9, "patch", "hook-after", 1),
        entries(10, "patch", "second", 1),
        entries(11, "patch", "packaged", 1),
        entries(12, "patch", "packaged", 3),
        entries(13, "patch", "hook-before", 1),
        entries(14, "patch", "hook-before", 1),
        entries(15, "patch", "first", 1),
    ];
    let mut verdict = Verdict::default();
    verdict.judge("east", log.concat().into_iter(), &withdrawn);
    let culprits: Vec<_> = verdict.violations.iter().map(|line| line.split(' ').nth(1).unwrap()).collect();
    assert_eq!(
        culprits,
        ["foreign", "gone", "early", "tenants", "edited", "second", "packaged", "hook-after", "hook-before"]
    );
}
