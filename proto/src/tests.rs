//! Tests of a `Sender` and a `Receiver` that are joined directly, without a network.

use std::sync::Arc;

use proptest::{prelude::*, test_runner::RngSeed};
use prost::Message;
use serde_json::json;

use crate::{wire::change::Change, *};

fn key(name: impl ToString) -> ObjectKey {
    GroupKind::new("", "ConfigMap").object("shop", &name.to_string())
}

fn clause(name: impl ToString, value: impl serde::Serialize) -> Clause {
    let object = json!({"metadata": {"name": name.to_string()}, "data": value});
    let manifest = Arc::new(Manifest::new(key(name), "v1", "configmaps", object));
    Clause::new(manifest)
}

fn desired(unit: &Unit) -> DesiredState {
    [(UnitId::binding("shop"), Directive::set(unit.clone()).into())].into()
}

fn deliver(update: Update, receiver: &mut Receiver) {
    for frame in update.frames {
        receiver.accept(frame).unwrap();
    }
}

fn connect(receiver: &mut Receiver, desired: &DesiredState) -> Sender {
    let mut sender = Sender::new(&receiver.hello());
    deliver(sender.update(desired, &wire::Orders::default()), receiver);
    sender
}

fn content(receiver: &Receiver) -> Option<&Unit> {
    receiver.units().get(&UnitId::binding("shop"))?.content.as_ref()
}

#[test]
fn an_edit_sends_one_clause_and_a_reconnect_sends_none() {
    let mut unit: Unit = (0..500).map(|name| clause(name, 1)).collect();
    let mut receiver = Receiver::default();
    let mut sender = connect(&mut receiver, &desired(&unit));
    assert!(sender.update(&desired(&unit), &wire::Orders::default()).frames.next().is_none());

    unit.put(clause(7, 2));
    let update = sender.update(&desired(&unit), &wire::Orders::default());
    assert_eq!(update.clauses, 1);
    deliver(update, &mut receiver);
    assert_eq!(content(&receiver), Some(&unit));

    let update = Sender::new(&receiver.hello()).update(&desired(&unit), &wire::Orders::default());
    assert_eq!((update.frames.count(), update.clauses), (1, 0));
}

#[test]
fn content_is_confirmed_only_to_an_agent_that_may_have_it() {
    let unit = Unit::from_iter([clause("a", 1)]);
    let id = UnitId::binding("shop");
    let staged = |gate: wire::staging::Gate| {
        let staging = Some(wire::Staging { gate: gate.into(), ..Default::default() });
        Some(Directive { staging, ..Directive::hold(Reserved::default()) })
    };
    let (hold, revert) = (staged(wire::staging::Gate::Closed), staged(wire::staging::Gate::Revert));
    for (history, is_confirmed) in
        [(vec![hold.clone()], true), (vec![revert], true), (vec![None], false), (vec![None, hold], false)]
    {
        let mut receiver = Receiver::default();
        let mut sender = connect(&mut receiver, &desired(&unit));
        for directive in history.into_iter().chain([Some(Directive::confirm(unit.digest()))]) {
            let desired = DesiredState::from_iter(directive.map(|directive| (id.clone(), directive.into())));
            deliver(sender.update(&desired, &wire::Orders::default()), &mut receiver);
        }
        assert_eq!(!receiver.units()[&id].held, is_confirmed);
    }
}

#[test]
fn a_batch_that_is_taken_back_leaves_no_trace() {
    let old = Unit::from_iter([clause("a", 1)]);
    let new = Unit::from_iter([clause("a", 2), clause("b", 1)]);
    let mut receiver = Receiver::default();
    let suspended = wire::Orders { suspended: true, ..Default::default() };
    let mut sender = connect(&mut receiver, &desired(&old));
    for unsent in [desired(&new), [("other".into(), Directive::set(new.clone()).into())].into()] {
        let update = sender.update(&unsent, &suspended);
        sender.take_back(update);
        assert!(sender.update(&desired(&old), &wire::Orders::default()).frames.next().is_none());
    }
    deliver(sender.update(&desired(&new), &suspended), &mut receiver);
    assert_eq!((content(&receiver), receiver.orders()), (Some(&new), &suspended));
}

#[test]
fn a_closed_gate_holds_all_but_what_the_agent_has_and_reserves_the_rest() {
    use wire::staging::Gate;
    let old = Unit::from_iter([clause("a", 1)]);
    let new = Unit::from_iter([clause("a", 2), clause("b", 1)]);
    let behind = |gate: Gate, unit: &Unit| {
        let staging = Some(wire::Staging { gate: gate.into(), ..Default::default() });
        DesiredState::from([(
            UnitId::binding("shop"),
            Directive { staging, ..Directive::set(unit.clone()) }.into(),
        )])
    };
    let mut receiver = Receiver::default();
    connect(&mut receiver, &desired(&old));
    let mut sender = Sender::new(&receiver.hello());
    for (gate, unit, is_held, has, reserved) in [
        (Gate::Closed, &old, false, &old, 0),
        (Gate::Closed, &new, true, &old, 1),
        (Gate::Open, &new, false, &new, 0),
        (Gate::Closed, &new, false, &new, 0),
        (Gate::Revert, &new, true, &new, 2),
        // The agent may have reverted the content meanwhile.
        (Gate::Closed, &new, true, &new, 2),
    ] {
        deliver(sender.update(&behind(gate, unit), &wire::Orders::default()), &mut receiver);
        let kept = &receiver.units()[&UnitId::binding("shop")];
        assert_eq!(
            (kept.held, kept.content.as_ref(), kept.reserved.objects.len()),
            (is_held, Some(has), reserved),
            "{gate:?}"
        );
        assert!(sender.update(&behind(gate, unit), &wire::Orders::default()).frames.next().is_none());
    }
}

#[test]
fn a_large_unit_is_split_and_takes_effect_whole() {
    let unit: Unit = (0..40).map(|name| clause(name, "x".repeat(100_000))).collect();
    let mut receiver = Receiver::default();
    let mut frames = Vec::from_iter(
        Sender::new(&receiver.hello()).update(&desired(&unit), &wire::Orders::default()).frames,
    );
    assert!(frames.iter().all(|frame| frame.encoded_len() < 2 * frames::FRAME_BYTES + 200));

    let last = frames.pop().unwrap();
    for frame in frames {
        assert!(receiver.accept(frame).unwrap().is_none());
    }
    assert!(receiver.units().is_empty());
    receiver.accept(last).unwrap();
    assert_eq!(content(&receiver), Some(&unit));
}

#[test]
fn the_parts_of_an_object_are_bounded_and_go_with_their_stream() {
    let part = |bytes: usize| {
        let change = Some(Change::JsonPart(vec![b' '; bytes].into()));
        wire::HubFrame { changes: vec![wire::Change { change }], ..Default::default() }
    };
    let mut receiver = Receiver::default();
    receiver.accept(part(MAX_OBJECT_BYTES)).unwrap();
    assert_eq!(receiver.accept(part(1)).unwrap_err(), ProtocolError::ObjectTooLarge);

    let unit = Unit::from_iter([clause("a", 1)]);
    connect(&mut receiver, &desired(&unit));
    assert_eq!(content(&receiver), Some(&unit));
}

#[test]
fn a_batch_with_a_wrong_digest_changes_nothing_and_the_unit_is_asked_for_whole() {
    let unit: Unit = [clause("a", 1), clause("b", 1)].into_iter().collect();
    let mut receiver = Receiver::default();
    let mut sender = connect(&mut receiver, &desired(&unit));

    let mut frame =
        sender.update(&desired(&Unit::default()), &wire::Orders::default()).frames.next().unwrap();
    frame.changes.pop();
    assert_eq!(receiver.accept(frame).unwrap_err(), ProtocolError::DigestMismatch(UnitId::binding("shop")));
    assert_eq!(content(&receiver), Some(&unit));
    assert!(receiver.hello().units[0].digest.is_empty());
}

#[test]
fn details_that_no_statement_allows_are_refused() {
    let put = Change::Put(clause("a", 1).to_wire());
    for opening in [None, Some(Change::Hold("u".into())), Some(Change::Withdraw("u".into()))] {
        let changes = opening.into_iter().chain([put.clone()]).map(|c| wire::Change { change: Some(c) });
        let frame = wire::HubFrame { changes: changes.collect(), commit: true, ..Default::default() };
        assert_eq!(Receiver::default().accept(frame).unwrap_err(), ProtocolError::StrayDetail);
    }
}

#[test]
fn a_key_must_name_one_object() {
    for name in ["", ".", ".."] {
        assert!(ObjectKey::from_wire(Some(&key(name).to_wire())).is_err());
    }
}

#[test]
fn a_hold_with_nothing_to_reserve_goes_only_to_agents_that_have_the_unit() {
    let hold: DesiredState = [(UnitId::binding("shop"), Directive::hold(Reserved::default()).into())].into();

    let mut stranger = Receiver::default();
    connect(&mut stranger, &hold);
    assert!(stranger.units().is_empty());

    let mut restarted = Receiver::remembering([(UnitId::binding("shop"), None)]);
    connect(&mut restarted, &hold);
    assert_eq!(
        restarted.units()[&UnitId::binding("shop")],
        KeptUnit { held: true, remembered: true, ..KeptUnit::default() }
    );
}

/// Agents stamp objects with these digests, and compare the stamps with the digests from newer hubs.
#[test]
fn digests_are_stable() {
    let clause = clause("a", json!({"z": 1, "b": "é"}));
    assert_eq!(clause.manifest.json(), r#"{"data":{"b":"é","z":1},"metadata":{"name":"a"}}"#);
    assert_eq!(
        clause.manifest.digest().to_string(),
        "8d7f15829f0b266c1a0626bf5a971fc4fb15ac6618983ee622bf4da64857e88f"
    );
    assert_eq!(
        Unit::from_iter([clause]).digest().to_string(),
        "1f09562c64099cd632fb4d9f806d8c6958bd1b23d8a6e2c53be0d195cfab6eb5"
    );
}

#[derive(Clone, Debug)]
enum Step {
    Put {
        unit: usize,
        names: std::ops::Range<u16>,
        value: u8,
    },
    Remove {
        unit: usize,
        names: std::ops::Range<u16>,
    },
    Hold(usize),
    Withdraw(usize),
    Send,
    /// The link breaks before the batch's end arrives.
    Cut,
}

fn step() -> impl Strategy<Value = Step> {
    let names = || (0..300u16, 1..120u16).prop_map(|(start, count)| start..start + count);
    prop_oneof![
        4 => (0..2usize, names(), 0..2u8).prop_map(|(unit, names, value)| Step::Put { unit, names, value }),
        2 => (0..2usize, names()).prop_map(|(unit, names)| Step::Remove { unit, names }),
        1 => (0..2usize).prop_map(Step::Hold),
        1 => (0..2usize).prop_map(Step::Withdraw),
        4 => Just(Step::Send),
        1 => Just(Step::Cut),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 64, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn the_receiver_ends_up_with_the_senders_desired_state(steps in prop::collection::vec(step(), 1..30)) {
        let id = |unit: usize| UnitId::binding(&unit.to_string());
        let mut units = <[Unit; 2]>::default();
        let mut desired = DesiredState::new();
        let mut receiver = Receiver::default();
        let mut sender = Sender::new(&receiver.hello());
        for step in steps.into_iter().chain([Step::Send]) {
            let before = receiver.units().clone();
            match step {
                Step::Put { unit, names, value } => {
                    names.for_each(|name| units[unit].put(clause(name, value)));
                    desired.insert(id(unit), Directive::set(units[unit].clone()).into());
                }
                Step::Remove { unit, names } => {
                    names.for_each(|name| units[unit].remove(&key(name)));
                    desired.insert(id(unit), Directive::set(units[unit].clone()).into());
                }
                Step::Hold(unit) => drop(desired.insert(id(unit), Directive::hold(Reserved::everything()).into())),
                Step::Withdraw(unit) => drop(desired.remove(&id(unit))),
                Step::Cut => {
                    for frame in sender.update(&desired, &wire::Orders::default()).frames {
                        receiver.accept(wire::HubFrame { commit: false, ..frame }).unwrap();
                    }
                    prop_assert_eq!(receiver.units(), &before);
                    sender = Sender::new(&receiver.hello());
                }
                Step::Send => {
                    deliver(sender.update(&desired, &wire::Orders::default()), &mut receiver);
                    prop_assert!(receiver.units().keys().eq(desired.keys()));
                    for (id, directive) in &desired {
                        let kept = &receiver.units()[id];
                        let earlier = before.get(id).and_then(|kept| kept.content.clone());
                        let expected = directive.unit.clone().or(earlier).unwrap_or_default();
                        prop_assert!(kept.content.as_ref().unwrap().clauses().eq(expected.clauses()));
                        prop_assert_eq!(&kept.reserved, &*directive.reserved);
                    }
                }
            }
        }
    }
}
