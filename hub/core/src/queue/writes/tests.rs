use serde_json::json;
use spokesync_runtime::{Name, ResourceType};

use super::*;
use crate::model::Step;

fn source(number: usize) -> WriteKey {
    WriteKey::Source(format!("system/{number}").into())
}

fn write_of(content: u64) -> Write {
    let resource = ResourceType::new("", "v1", "ConfigMap", "configmaps");
    Write::create(resource, Name::global("a"), vec![Step::Create(json!(content))])
}

/// Returns the milliseconds at which one key is written, if each write takes no time. `changes` says whether the key
/// changes at a given millisecond, and `content` what would be written then. `code` is the HTTP status with which the
/// server fails every write.
fn writes(
    changes: impl Fn(u64) -> bool,
    content: impl Fn(u64) -> u64,
    code: Option<u16>,
    until: u64,
) -> Vec<u64> {
    let start = Instant::now();
    let mut queue = WriteQueue::new(start);
    let error = code.map(|code| ApiError::refused(code, "no"));
    let mut times = Vec::new();
    for ms in 0..until {
        let now = start + Duration::from_millis(ms);
        if changes(ms) {
            queue.changed(&source(0), Urgency::Outcome, Size::default(), now);
        }
        if let Some((key, due)) = queue.pop(now)
            && queue.start(&key, due, &write_of(content(ms)), false, now)
        {
            queue.finish(&key, error.as_ref(), now);
            times.push(ms);
        }
    }
    times
}

/// Starts all writes that may run, and returns their keys.
fn start_all(queue: &mut WriteQueue, now: Instant) -> Vec<WriteKey> {
    let mut started = Vec::new();
    while let Some((key, due)) = queue.pop(now) {
        assert!(queue.start(&key, due, &write_of(0), false, now));
        started.push(key);
    }
    started
}

#[test]
fn a_burst_is_spaced_out_and_its_last_change_lands() {
    assert_eq!(writes(|ms| ms < 3000, |ms| ms, None, 9000), [0, 50, 150, 350, 750, 1550, 2550, 3550]);
}

#[test]
fn changes_that_are_far_apart_go_out_at_once() {
    assert_eq!(writes(|ms| ms % 200 == 0, |ms| ms, None, 700), [0, 200, 400, 600]);
}

#[test]
fn a_failed_write_is_retried_with_backoff() {
    assert_eq!(writes(|ms| ms == 0, |_| 0, Some(500), 4000), [0, 250, 750, 1750, 3750]);
}

#[test]
fn a_refused_write_keeps_its_backoff_however_often_it_is_asked_for_until_it_differs() {
    let times = writes(|_| true, |ms| u64::from(ms >= 40_000), Some(422), 41_000);
    assert_eq!(times, [0, 50, 550, 1550, 3550, 7550, 15_550, 31_550, 40_000]);
}

#[test]
fn an_urgent_change_shortens_the_wait_of_its_key() {
    let now = Instant::now();
    let mut queue = WriteQueue::new(now);
    queue.changed(&source(0), Urgency::Progress, Size::default(), now);
    assert_eq!(start_all(&mut queue, now), []);
    queue.changed(&source(0), Urgency::Decision, Size::default(), now);
    assert_eq!(start_all(&mut queue, now), [source(0)]);
}

#[test]
fn writes_are_bounded_and_a_decision_overtakes_those_that_wait() {
    let now = Instant::now();
    let mut queue = WriteQueue::new(now);
    for number in 0..100 {
        queue.changed(&source(number), Urgency::Outcome, Size::default(), now);
    }
    assert_eq!(start_all(&mut queue, now).len(), MAX_WRITES_IN_FLIGHT);
    queue.changed(&source(100), Urgency::Decision, Size::default(), now);
    queue.finish(&source(0), None, now);
    assert_eq!(start_all(&mut queue, now), [source(100)]);
}

#[test]
fn neither_a_change_nor_an_alarm_during_a_write_is_lost() {
    let now = Instant::now();
    let seconds = |count| now + Duration::from_secs(count);
    let mut queue = WriteQueue::new(now);
    queue.changed(&source(0), Urgency::Outcome, Size::default(), now);
    queue.wake_at(&source(0), seconds(60));
    start_all(&mut queue, now);
    queue.changed(&source(0), Urgency::Outcome, Size::default(), now);
    for (at, expected) in [(1, 1), (30, 0), (60, 1)] {
        queue.finish(&source(0), None, seconds(at - 1));
        assert_eq!(start_all(&mut queue, seconds(at)).len(), expected, "after {at} s");
    }
}

#[test]
fn a_key_that_has_settled_is_forgotten() {
    let now = Instant::now();
    let mut queue = WriteQueue::new(now);
    queue.changed(&source(0), Urgency::Outcome, Size::default(), now);
    start_all(&mut queue, now);
    queue.finish(&source(0), None, now);
    start_all(&mut queue, now + Duration::from_secs(1));
    assert!(queue.entries.is_empty() && queue.next_timer(now).is_none());
}

#[test]
fn the_retry_of_a_write_that_took_a_report_along_may_write_that_report() {
    let now = Instant::now();
    let mut queue = WriteQueue::new(now);
    let cluster = WriteKey::Cluster("oslo".parse().unwrap());
    queue.changed(&cluster, Urgency::Decision, Size::default(), now);
    let (_, due) = queue.pop(now).unwrap();
    assert!(!due.has_budget);
    queue.await_budget(&cluster, Urgency::Progress, now);
    assert!(queue.start(&cluster, due, &write_of(0), false, now));
    queue.finish(&cluster, Some(&ApiError::refused(500, "no")), now);
    assert!(queue.pop(now + Duration::from_secs(1)).unwrap().1.has_budget);
}
