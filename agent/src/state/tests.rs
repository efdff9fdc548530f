//! Tests of orders of events that a real server seldom produces. The end-to-end scenarios cover the rest.

use std::{collections::BTreeMap, time::Duration};

use serde_json::json;
use spokesync_proto::{Clause, DesiredState, Directive, Manifest, Reserved, Sender, Unit};
use spokesync_runtime::{ApiError, Name, RawObject, Revision, watch::WatchEvent};

use super::*;
use crate::object::{Stamps, apply_body};

fn key(text: &str) -> ObjectKey {
    let (kind, rest) = text.split_once('/').unwrap();
    let (kind, group) = kind.split_once('.').unwrap_or((kind, ""));
    let (namespace, name) = rest.split_once('/').unwrap_or(("", rest));
    GroupKind::new(group, kind).object(namespace, name)
}

fn clause(object: &str, content: u32) -> Clause {
    let plural = format!("{}s", key(object).kind.kind().to_lowercase());
    let manifest = Manifest::new(key(object), "v1", &plural, json!({"metadata": {}, "content": content}));
    Clause::new(manifest)
}

fn set(clauses: impl IntoIterator<Item = Clause>) -> Directive {
    Directive::set(Unit::from_iter(clauses))
}

/// The object that the API server returns after it was created from `manifest`.
fn stored(manifest: &Manifest, revision: u32) -> RawObject {
    let mut object = apply_body(
        manifest,
        &Stamps { hub_id: "hub", created: true, identity: None, unit: None },
        Some("uid"),
        None,
    )
    .unwrap();
    let owned = |map: &str| {
        let keys = object["metadata"][map].as_object().unwrap().keys();
        BTreeMap::from_iter(keys.map(|key| (format!("f:{key}"), json!({}))))
    };
    let fields = json!({"f:content": {}, "f:metadata": {"f:labels": owned("labels"), "f:annotations": owned("annotations")}});
    let metadata = &mut object["metadata"];
    metadata["managedFields"] = json!([{"manager": "spokesync", "operation": "Apply", "fieldsV1": fields}]);
    metadata["namespace"] = json!(manifest.key.namespace);
    metadata["name"] = json!(manifest.key.name);
    metadata["resourceVersion"] = json!(revision.to_string());
    RawObject::parse(object.to_string()).unwrap()
}

fn ledger_of(stored: Vec<Clause>) -> Ledger {
    let kinds = stored.iter().map(resource_of).collect();
    Ledger {
        kinds,
        units: imbl::OrdMap::unit("a".into(), Some(Unit::from_iter(stored))),
        ..Ledger::default()
    }
}

struct Rig {
    agent: Agent,
    hub: Sender,
    orders: wire::Orders,
    desired: DesiredState,
    now: Instant,
    /// The objects that each list finds.
    existing: Vec<Clause>,
    watches: BTreeMap<GroupKind, WatchId>,
    ledger: Ledger,
    store_works: bool,
    running: Vec<Operation>,
}

impl Rig {
    fn new(ledger: Ledger, existing: Vec<Clause>) -> Self {
        let now = Instant::now();
        let settings =
            Settings { hub_id: "hub".into(), instance: "1".into(), revoked: false, concurrency: 16 };
        let mut agent = Agent::new(settings, ledger.clone(), now);
        agent.handle(Input::Home(WatchEvent::Resumed), now);
        let hub = Sender::new(&agent.open_stream(Instant::now(), 0).hello.unwrap());
        Self {
            agent,
            hub,
            orders: wire::Orders::default(),
            desired: DesiredState::default(),
            now,
            existing,
            watches: BTreeMap::new(),
            ledger,
            store_works: true,
            running: Vec::new(),
        }
    }

    /// An agent that delivered these clauses as unit `a`, and has just restarted.
    fn restarted(delivered: Vec<Clause>) -> Self {
        Self::new(ledger_of(delivered.clone()), delivered)
    }

    /// Lets the second pass in which changes to the ledger gather, and permits all that the agent has asked to remove.
    fn permit(&mut self) -> String {
        let before = self.wait(1000);
        self.orders.permit = self.agent.cluster_report().unwrap().removals.unwrap().serial;
        before + &self.tell()
    }

    fn tell(&mut self) -> String {
        let frames = self.hub.update(&self.desired, &self.orders).frames;
        frames.into_iter().for_each(|frame| self.agent.receive(frame, self.now).unwrap());
        self.poll()
    }

    fn say(&mut self, desired: impl IntoIterator<Item = (&'static str, Directive)>) -> String {
        self.desired = desired.into_iter().map(|(id, directive)| (id.into(), directive.into())).collect();
        self.tell()
    }

    fn watch(&mut self, kind: &GroupKind, event: WatchEvent) {
        self.agent.handle(Input::Watched(kind.clone(), self.watches[kind], event), self.now);
    }

    /// Answers lists and ledger writes, and returns the operations that have started.
    fn poll(&mut self) -> String {
        let mut started = Vec::new();
        for action in (0..5).flat_map(|_| self.answer_once()).collect::<Vec<_>>() {
            let verb = match &action.task {
                Task::Apply(apply) => format!("{:?}", apply.cause),
                Task::Remove(remove) => format!("{:?}", remove.how),
                Task::Disown { .. } => "Disown".into(),
            };
            started.push(format!("{verb} {}", action.key.name));
            self.running.push(action);
        }
        started.join(", ")
    }

    fn answer_once(&mut self) -> Vec<Operation> {
        let mut operations = Vec::new();
        for action in self.agent.poll(self.now) {
            match action {
                Action::Watch(kind, id, _) => {
                    self.watches.insert(kind.clone(), id);
                    let found: Vec<_> = self
                        .existing
                        .iter()
                        .filter(|c| c.key().kind == kind)
                        .map(|c| stored(&c.manifest, 1))
                        .collect();
                    let names = found.iter().map(|object| object.name.clone()).collect();
                    found.into_iter().for_each(|object| self.watch(&kind, WatchEvent::Present(object)));
                    self.watch(&kind, WatchEvent::Listed { names, revision: Revision::of("1") });
                }
                Action::StopWatching(kind) => drop(self.watches.remove(&kind)),
                Action::Store(ledger) if self.store_works => {
                    self.ledger = ledger;
                    self.agent.handle(Input::Stored(Ok(())), self.now);
                }
                Action::Store(_) => self.agent.handle(Input::Stored(Err("forbidden".into())), self.now),
                Action::Run(operation) => operations.push(operation),
                _ => {}
            }
        }
        operations
    }

    fn finish(&mut self, name: &str, outcome: impl FnOnce(&Task) -> Outcome) -> String {
        let operation = self.running.extract_if(.., |operation| &*operation.key.name == name).next().unwrap();
        self.agent.handle(Input::Finished(operation.key, outcome(&operation.task)), self.now);
        self.poll()
    }

    fn succeed(&mut self, name: &str) -> String {
        self.finish(name, |task| match task {
            Task::Apply(apply) => Outcome::Applied(stored(&apply.manifest, 10)),
            _ => Outcome::Removed,
        })
    }

    fn fail(&mut self, name: &str) -> String {
        self.finish(name, |_| Outcome::Failed(ApiError::refused(422, "no")))
    }

    fn wait(&mut self, milliseconds: u64) -> String {
        self.now += Duration::from_millis(milliseconds);
        self.poll()
    }

    fn report(&mut self) -> String {
        let summary = |unit: wire::UnitReport| match unit.problems.first() {
            Some(problem) => format!("{} {}", unit.unit, problem.reason),
            None => format!("{} {}", unit.unit, if unit.applying { "applying" } else { "applied" }),
        };
        self.agent
            .take_report()
            .into_iter()
            .flat_map(|frame| frame.units)
            .map(summary)
            .collect::<Vec<_>>()
            .join(", ")
    }
}

#[test]
fn objects_wait_for_their_namespace_webhooks_for_all_objects_and_removals_for_those() {
    let mut rig = Rig::restarted(vec![clause("ConfigMap/x/old", 1)]);
    let webhook = "ValidatingWebhookConfiguration.admissionregistration.k8s.io/hook";
    let objects = ["Namespace/shop", "ConfigMap/shop/inside", "ConfigMap/x/outside", webhook];
    assert_eq!(
        rig.say([("a", set(objects.map(|object| clause(object, 1))))]),
        "Missing outside, Missing shop"
    );
    assert_eq!(rig.succeed("shop"), "Missing inside");
    assert_eq!(rig.succeed("inside"), "");
    assert_eq!(rig.fail("outside"), "Missing hook");
    // The second attempt at a bad object holds up nothing.
    assert_eq!(rig.wait(250), "Missing outside");
    assert_eq!([rig.permit(), rig.succeed("hook")], ["", "Delete old"]);
}

#[test]
fn applies_are_bounded_and_a_slow_one_skips_to_the_newest_content() {
    let mut rig = Rig::new(Ledger::default(), Vec::new());
    let unit = |content| set((10..40).map(|index| clause(&format!("ConfigMap/x/{index}"), content)));
    rig.say([("a", unit(1))]);
    assert_eq!(rig.running.len(), 16);
    assert_eq!([rig.say([("a", unit(2))]), rig.say([("a", unit(3))])], ["", ""]);
    assert_eq!(rig.succeed("10"), "Changed 10");
    assert_eq!(rig.succeed("10"), "Missing 26");
}

#[test]
fn nothing_is_applied_before_the_ledger_has_its_kind_and_unit() {
    let mut rig = Rig { store_works: false, ..Rig::new(Ledger::default(), Vec::new()) };
    assert_eq!(rig.say([("a", set([clause("ConfigMap/x/one", 1)]))]), "");
    assert_eq!(rig.report(), "a StoreFailed");
    rig.store_works = true;
    rig.agent.handle(Input::Stored(Ok(())), rig.now);
    assert_eq!(rig.poll(), "Missing one");
    assert!(
        rig.ledger.has_kind(&key("ConfigMap/x/one").kind)
            && rig.ledger.units.contains_key(&spokesync_proto::UnitId::from("a"))
    );
}

#[test]
fn a_ledger_that_is_too_large_stops_nothing_once_the_hub_asks_for_less() {
    let mut rig = Rig { store_works: false, ..Rig::new(Ledger::default(), Vec::new()) };
    let unit = |name| (name, set([clause(&format!("ConfigMap/x/{name}"), 1)]));
    assert_eq!(rig.say([unit("a"), unit("b")]), "");
    rig.store_works = true;
    assert_eq!(rig.say([unit("a")]), "");
    rig.agent.handle(Input::StoreGivenUp, rig.now);
    assert_eq!(rig.poll(), "Missing a");
    assert_eq!(Vec::from_iter(rig.ledger.units.keys().cloned()), ["a".into()]);
}

#[test]
fn nothing_is_pruned_without_the_hubs_word_or_while_anything_may_want_it() {
    let mut rig = Rig::restarted(vec![clause("ConfigMap/x/one", 1)]);
    // This object was applied after the unit was last stored.
    rig.existing.push(clause("ConfigMap/x/two", 1));
    assert_eq!(rig.wait(86_400_000), "");
    let reserved =
        Reserved { objects: [key("ConfigMap/x/one"), key("ConfigMap/x/two")].into(), ..Reserved::default() };
    for (unit, reserved) in [("a", Reserved::default()), ("b", Reserved::everything()), ("b", reserved)] {
        assert_eq!([rig.say([(unit, Directive::hold(reserved))]), rig.permit()], ["", ""]);
    }
    assert_eq!([rig.say([]), rig.wait(86_400_000), rig.permit()], ["", "", "Delete one, Delete two"]);
}

#[test]
fn a_removal_is_stored_before_it_is_acted_on() {
    let mut rig = Rig { store_works: false, ..Rig::restarted(vec![clause("ConfigMap/x/one", 1)]) };
    assert_eq!([rig.say([("a", set([]))]), rig.permit()], ["", ""]);
    rig.agent.handle(Input::Stored(Ok(())), rig.now);
    assert_eq!(rig.poll(), "Delete one");
}

#[test]
fn a_permit_covers_only_what_was_asked_for_by_then() {
    let [one, two] = ["one", "two"].map(|name| clause(&format!("ConfigMap/x/{name}"), 1));
    let mut rig = Rig::restarted(vec![one, two.clone()]);
    rig.say([("a", set([two]))]);
    let asked = rig.agent.cluster_report().unwrap().removals.unwrap();
    assert_eq!((asked.count, &asked.sample[..]), (1, &["ConfigMap/x/one".to_owned()][..]));
    rig.say([]);
    rig.orders.permit = asked.serial;
    assert_eq!([rig.wait(1000), rig.tell()], ["", "Delete one"]);
}

#[test]
fn a_stored_copy_restores_what_is_missing_and_rolls_nothing_back() {
    let stored_copy = ["missing", "newer"].map(|name| clause(&format!("ConfigMap/x/{name}"), 1));
    let newer = clause("ConfigMap/x/newer", 2);
    let mut rig = Rig::new(ledger_of(stored_copy.into()), vec![newer.clone()]);
    assert_eq!([rig.wait(4999), rig.wait(1)], ["", "Missing missing"]);
    rig.watch(&newer.key().kind, WatchEvent::Deleted(stored(&newer.manifest, 2)));
    assert_eq!([rig.poll(), rig.say([("a", Directive::hold(Reserved::default()))])], ["", ""]);
    assert_eq!(rig.say([("a", set([clause("ConfigMap/x/missing", 1), newer]))]), "Missing newer");
}

#[test]
fn repairs_slow_down_in_a_fight() {
    let one = clause("ConfigMap/x/one", 1);
    let mut rig = Rig::restarted(vec![one.clone()]);
    rig.say([("a", set([one.clone()]))]);
    let delete = |rig: &mut Rig| {
        rig.watch(&one.key().kind, WatchEvent::Deleted(stored(&one.manifest, 10)));
        rig.poll()
    };
    for _ in 0..10 {
        assert_eq!([delete(&mut rig), rig.succeed("one")], ["Missing one", ""]);
    }
    for pause in [1000, 2000] {
        assert_eq!(
            [delete(&mut rig), rig.report(), rig.wait(pause - 1), rig.wait(1)],
            ["", "a Contested", "", "Missing one"]
        );
        assert_eq!([rig.succeed("one"), rig.report()], ["", "a applied"]);
    }
    assert_eq!([rig.wait(60_000), delete(&mut rig)], ["", "Missing one"]);
}

#[test]
fn an_object_that_two_units_send_changes_only_when_they_agree() {
    let offer = |content| set([clause("ConfigMap/x/one", content)]);
    let mut rig = Rig::restarted(vec![clause("ConfigMap/x/one", 1)]);
    assert_eq!(rig.say([("a", offer(1)), ("b", offer(2))]), "");
    assert_eq!(rig.report(), "a applied, b HeldBy");
    assert_eq!(rig.say([("a", offer(2)), ("b", offer(2))]), "Changed one");

    // The held unit delivered the object after the unit was last stored.
    let mut rig = Rig::new(ledger_of(Vec::new()), vec![clause("ConfigMap/x/one", 1)]);
    let reserved = Reserved { objects: [key("ConfigMap/x/one")].into(), ..Reserved::default() };
    assert_eq!(rig.say([("a", Directive::hold(reserved)), ("b", offer(2))]), "");
    assert_eq!(rig.report(), "a applied, b HeldBy");
    assert_eq!(rig.say([("b", offer(2))]), "Changed one");
}

#[test]
fn a_watch_that_lags_behind_an_answer_causes_no_write() {
    let old = clause("ConfigMap/x/one", 1);
    let new = clause("ConfigMap/x/one", 2);
    let kind = old.key().kind.clone();
    let mut rig = Rig::restarted(vec![old.clone()]);
    rig.say([("a", set([new.clone()]))]);
    rig.succeed("one");
    assert_eq!(rig.report(), "a applied");
    rig.watch(&kind, WatchEvent::Present(stored(&old.manifest, 5)));
    rig.watch(
        &kind,
        WatchEvent::Listed { names: [Name::new("x", "other")].into(), revision: Revision::of("6") },
    );
    assert_eq!(rig.poll(), "");

    rig.watch(&kind, WatchEvent::Deleted(stored(&new.manifest, 11)));
    assert_eq!(rig.poll(), "Missing one");
    assert_eq!(rig.report(), "a applied", "a repair takes back no confirmation unless it fails");
}

#[test]
fn a_failing_object_backs_off_until_its_content_changes() {
    let mut rig = Rig::new(Ledger::default(), Vec::new());
    rig.say([("a", set([clause("ConfigMap/x/one", 1)]))]);
    for delay in [250, 500, 1000] {
        assert_eq!([rig.fail("one"), rig.wait(delay - 1), rig.wait(1)], ["", "", "Missing one"]);
    }
    rig.fail("one");
    assert_eq!(rig.report(), "a ApplyFailed");
    assert_eq!(rig.say([("a", set([clause("ConfigMap/x/one", 2)]))]), "Missing one");
}

#[test]
fn a_create_that_landed_unanswered_is_still_pruned_and_then_its_kind_is_let_go() {
    let one = clause("ConfigMap/x/one", 1);
    let mut rig = Rig::new(Ledger::default(), Vec::new());
    rig.say([("a", set([one.clone()]))]);
    rig.finish("one", |_| Outcome::Failed(ApiError::Unanswered("timeout".into())));
    assert_eq!([rig.say([]), rig.wait(60_000)], ["", ""]);
    rig.watch(&one.key().kind, WatchEvent::Present(stored(&one.manifest, 2)));
    assert_eq!(rig.permit(), "Delete one");
    rig.succeed("one");
    rig.wait(120_000);
    assert_eq!((rig.ledger, rig.watches.len()), (Ledger::default(), 0));
}

#[test]
fn a_removal_that_is_refused_is_reported_until_it_works() {
    let mut rig = Rig::restarted(vec![clause("ConfigMap/x/one", 1)]);
    rig.say([("a", set([clause("ConfigMap/x/one", 1)]))]);
    assert_eq!([rig.say([("a", set([]))]), rig.permit()], ["", "Delete one"]);
    rig.fail("one");
    assert_eq!([rig.report(), rig.wait(250)], ["a RemoveFailed", "Delete one"]);
    rig.succeed("one");
    assert_eq!(rig.report(), "a applied");
}

#[test]
fn an_overloaded_server_gets_its_pause_and_half_the_load() {
    let mut rig = Rig::new(Ledger::default(), Vec::new());
    rig.say([("a", set((100..300).map(|index| clause(&format!("ConfigMap/shop/{index}"), 1))))]);
    assert_eq!(rig.running.len(), 16);
    let first = |rig: &Rig| rig.running[0].key.name.to_string();
    for _ in 0..16 {
        let refusal = ApiError::from_answer(429, Some("3"), b"Too many requests, please try again later.");
        assert_eq!(rig.finish(&first(&rig), |_| Outcome::Failed(refusal)), "");
    }
    assert_eq!(rig.wait(2999), "");
    assert!(rig.agent.next_timer().is_some_and(|at| at <= rig.now + Duration::from_millis(1)));
    rig.wait(1);
    assert_eq!(rig.running.len(), 8);

    let mut after = |successes| {
        (0..successes).for_each(|_| drop(rig.succeed(&first(&rig))));
        rig.running.len()
    };
    assert_eq!([after(8), after(9), after(150)], [9, 10, 16]);
}

#[test]
fn objects_that_always_get_429_stop_neither_another_kind_nor_their_own() {
    let mut rig = Rig::new(Ledger::default(), Vec::new());
    let refused = || (100..116).map(|index| clause(&format!("ConfigMap/a/{index}"), 1));
    let refuse_all = |rig: &mut Rig| {
        while let Some(name) = rig.running.first().map(|operation| operation.key.name.to_string()) {
            rig.finish(&name, |_| Outcome::Failed(ApiError::from_answer(429, Some("60"), b"")));
        }
    };
    rig.say([("a", set(refused()))]);
    refuse_all(&mut rig);
    let others = || [clause("Secret/b/secret", 1), clause("ConfigMap/b/map", 1)];
    assert_eq!(rig.say([("a", set(refused().chain(others().into_iter().take(1))))]), "Missing secret");
    rig.succeed("secret");

    rig.wait(60_000);
    refuse_all(&mut rig);
    assert_eq!(rig.say([("a", set(refused().chain(others())))]), "Missing map");
}

#[test]
fn a_later_phase_does_not_overtake_applies_that_a_429_has_paused() {
    let mut rig = Rig::new(Ledger::default(), Vec::new());
    let maps = (100..117).map(|index| clause(&format!("ConfigMap/a/{index}"), 1));
    rig.say([("a", set(maps.chain([clause("Webhook.admissionregistration.k8s.io/hook", 1)])))]);
    rig.finish("100", |_| Outcome::Failed(ApiError::from_answer(429, Some("5"), b"")));
    assert_eq!(String::from_iter((101..116).map(|index| rig.succeed(&index.to_string()))), "");
    assert_eq!(rig.wait(5000), "Missing 100, Missing 116");
}

#[test]
fn no_removal_is_even_asked_for_before_the_hub_has_spoken() {
    let left_over = vec![clause("ConfigMap/shop/a", 1)];
    let mut rig = Rig::new(Ledger { units: imbl::OrdMap::new(), ..ledger_of(left_over.clone()) }, left_over);
    let asked_for = |rig: &Rig| rig.agent.cluster_report().unwrap().removals.unwrap().count;
    assert_eq!((rig.wait(60_000).as_str(), asked_for(&rig)), ("", 0));
    assert_eq!((rig.say([]).as_str(), asked_for(&rig)), ("", 1));
}
