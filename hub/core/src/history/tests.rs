use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use jiff::Timestamp;
use spokesync_api::{History, RevisionResult};
use spokesync_proto::Digest;

use super::{Inputs, Owner, Plan, Recorder, unavailable};
use crate::{
    effects::Effects,
    model::{Now, OwnerId, Settings, Status, testing::yaml},
    requests::Approvals,
};

/// One owner, whose every write of the status is stored.
struct World {
    recorder: Recorder,
    approvals: Approvals,
    now: Now,
    history: History,
    limit: u32,
    /// What the templates come to on each cluster, as in `a1 b2`.
    choices: &'static str,
    request: Option<String>,
    /// The revision that cannot be had again.
    lost: i64,
}

impl World {
    fn new(limit: u32) -> Self {
        let settings = Arc::new(Settings::default());
        Self {
            recorder: Recorder::new(settings.clone()),
            approvals: Approvals::new(settings),
            now: Now { instant: Instant::now(), wall: Timestamp::UNIX_EPOCH },
            history: History::default(),
            limit,
            choices: "",
            request: None,
            lost: 0,
        }
    }

    fn write(&mut self, inputs: &str, milliseconds_later: u64) {
        self.now.instant += Duration::from_millis(milliseconds_later);
        let can_replay = |number| -> Result<(), Status> {
            if number == self.lost { Err(unavailable(number, "it is lost")) } else { Ok(()) }
        };
        let mut inputs = Inputs { digest: Digest::of(inputs), ..Inputs::default() };
        for (cluster, choice) in self.choices.split_whitespace().map(|word| word.split_at(1)) {
            inputs.choices.insert(&cluster.parse().unwrap(), Digest::of(choice));
        }
        let owner = Owner {
            id: OwnerId::Binding("shop".into()),
            stored: &self.history,
            request: self.request.as_deref(),
            history_limit: Some(self.limit),
            has_approvals: true,
            inputs: Some(inputs),
            course: &Plan::new(&self.history, None, None).course,
            record: &|| None,
            can_replay: &can_replay,
        };
        self.history = self.recorder.advance(owner, &self.approvals, &mut Effects::new(self.now)).history;
    }

    fn deliver(&mut self, inputs: &str, result: RevisionResult) {
        self.write(inputs, 0);
        self.write(inputs, 2000);
        self.history.revisions[0].result = result;
    }

    /// Returns the revision that is in effect afterwards, or the refusal.
    fn undo(&mut self, inputs: &str, request: &str) -> Result<i64, String> {
        self.request = Some(request.into());
        for _ in 0..3 {
            self.write(inputs, 0);
        }
        let handled = self.history.last_handled_undo.clone().filter(|it| it.request == request).unwrap();
        if handled.refusal.is_empty() {
            Ok(self.history.in_effect().unwrap().number)
        } else {
            Err(handled.refusal)
        }
    }

    fn numbers(&self) -> Vec<i64> {
        self.history.revisions.iter().map(|revision| revision.number).collect()
    }
}

#[test]
fn close_edits_are_one_revision_and_endless_ones_become_one_after_half_a_minute() {
    let mut world = World::new(2);
    for edit in 0..20 {
        world.write(&edit.to_string(), 1000);
    }
    world.write("19", 1999);
    assert_eq!(world.numbers(), [0; 0]);
    world.write("19", 1);
    assert_eq!(world.numbers(), [1]);
    for edit in 20..82 {
        world.write(&edit.to_string(), 1000);
    }
    assert_eq!(world.numbers(), [3, 2]);
    assert_eq!(world.history.revisions[1].result, RevisionResult::Superseded);

    let settled = world.history.clone();
    world.write("a slip", 1000);
    world.write("81", 1000);
    world.write("81", 60_000);
    assert_eq!(world.history, settled);
}

#[test]
fn an_undo_goes_to_the_last_good_revision_and_a_second_one_further() {
    let mut world = World::new(4);
    world.deliver("a", RevisionResult::Delivered);
    world.deliver("b", RevisionResult::Delivered);
    world.deliver("c", RevisionResult::RolledBack);
    world.deliver("d", RevisionResult::Delivered);
    assert_eq!(world.undo("d", r#"{"at": "1"}"#), Ok(2));
    assert_eq!(world.history.revisions[0].result, RevisionResult::Undone);
    assert_eq!(world.undo("d", r#"{"at": "2"}"#), Ok(1));
    let results = world.history.revisions.iter().map(|revision| revision.result.is_bad());
    assert_eq!(Vec::from_iter(results), [true, true, true, false]);
    world.limit = 1;
    world.write("d", 0);
    assert_eq!(world.numbers(), [4, 1], "the revision in effect must outlast the limit");
    assert_eq!(world.undo("d", r#"{"at": "3", "to": 4}"#), Ok(4));
}

#[test]
fn an_undo_right_after_an_edit_takes_back_that_edit() {
    let mut world = World::new(10);
    world.deliver("a", RevisionResult::Delivered);
    world.deliver("b", RevisionResult::Delivered);
    assert_eq!(world.undo("c", r#"{"at": "1"}"#), Ok(2));
}

#[test]
fn an_undo_that_cannot_be_done_is_refused_with_its_cause() {
    let mut world = World::new(10);
    for inputs in ["a", "b", "a"] {
        world.deliver(inputs, RevisionResult::Failed);
    }
    world.lost = 2;
    for (request, refusal) in [
        ("now", "must be JSON"),
        (r#"{"at": "1"}"#, "no revision before 3 is known to be good"),
        (r#"{"at": "1", "to": 9}"#, "there is no revision 9; the history has 3, 2, 1"),
        (r#"{"at": "1", "to": 2}"#, "revision 2 can no longer be had"),
        (r#"{"at": "1", "to": 1}"#, "revision 1 has the same inputs as the newest"),
    ] {
        let result = world.undo("a", request);
        assert!(result.as_ref().is_err_and(|error| error.contains(refusal)), "{request}: {result:?}");
        assert_eq!(world.history.undo, None);
    }
}

#[test]
fn a_relabelled_cluster_makes_a_revision_whoever_comes_or_goes_meanwhile() {
    let mut world = World::new(10);
    for (choices, is_after_a_restart, newest) in [
        ("a1", false, 1),
        ("a1 b1", false, 1),
        ("a2 b1 c1", false, 2),
        ("a2 c1", false, 2),
        ("a2 b2 c1", false, 3),
        ("a2 b2 c1", true, 3),
        ("a3 b2", true, 4),
    ] {
        if is_after_a_restart {
            world.recorder = Recorder::new(Arc::default());
        }
        world.choices = choices;
        world.deliver("x", RevisionResult::Delivered);
        assert_eq!(world.numbers()[0], newest, "{choices}");
    }
}

#[test]
fn a_cluster_that_is_relabelled_during_an_undo_needs_a_new_approval() {
    let mut world = World { choices: "a1", ..World::new(10) };
    world.deliver("x", RevisionResult::Delivered);
    world.history.revisions[0]
        .approvals
        .push(yaml("{step: prod, approver: someone, time: '2026-01-01T00:00:00Z'}"));
    world.deliver("y", RevisionResult::Delivered);
    world.undo("y", r#"{"at": "1"}"#).unwrap();
    for (choices, is_approved) in [("a1 b1", true), ("a2 b1", false)] {
        world.choices = choices;
        world.write("y", 5000);
        let in_effect = world.history.in_effect().unwrap();
        assert_eq!((in_effect.number, in_effect.is_approved_for("prod")), (1, is_approved));
    }
}
