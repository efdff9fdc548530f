//! The agent's real core, over a simulated API server that checks each write as it lands.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    time::Instant,
};

use serde_json::{Value, json};
use spokesync_agent::{
    object::{Removal, Stamps, apply_body},
    state::{Action, Agent, Input, Ledger, Operation, Outcome, Settings, Task, WatchId},
};
use spokesync_proto::{
    GroupKind,
    wire::{Api, Facts},
};
use spokesync_runtime::{ApiError, watch::WatchEvent};

use super::{ADOPTED, listing, raw};

/// What the user's edits entitle the agent to do to one object.
#[derive(Default)]
pub struct Allowance {
    /// One for each time that it stopped being wanted.
    pub removals: u32,
    /// One for each time that it became wanted, or was deleted by hand.
    pub creations: u32,
    pub is_wanted: bool,
    /// It has become wanted, or was deleted by hand, since the fleet last settled.
    pub is_new: bool,
    newest_version: u64,
    deleted_by_hand: bool,
}

pub struct Process {
    pub core: Agent,
    pub events: VecDeque<Input>,
    /// Writes that have yet to land, and answers that have yet to arrive, in any order.
    pub calls: Vec<Action>,
    pub answers: Vec<Input>,
    /// And whether it shows only labelled objects.
    watch: Option<(GroupKind, WatchId, bool)>,
}

#[derive(Default)]
pub struct Cluster {
    pub objects: BTreeMap<String, Value>,
    pub allowances: BTreeMap<String, Allowance>,
    pub process: Option<Process>,
    pub writes: u64,
    /// The versions that have been offered to it.
    pub tried: BTreeSet<u64>,
    /// So `allowances` and the order of versions do not bind it.
    pub may_roll_back: bool,
    /// With watches that overtake each other, the hub can want something for a moment that nobody ever did. So only
    /// removals are counted.
    pub has_deliveries: bool,
    /// A tenant may write this object, and must write `tenants`.
    pub shared_with_tenants: Option<&'static str>,
    /// Each hook that has run, with its version and the life of its Delivery.
    pub hooks: BTreeSet<(String, u64, String)>,
    /// The names of the objects that have been applied, in order.
    pub applied: Vec<String>,
    ledger: Ledger,
    revision: u64,
}

fn is_labelled(object: &Value) -> bool {
    object["metadata"]["labels"]["spokesync.io/managed"].is_string()
}

/// The `fieldsV1` of an apply.
fn fields_of(value: &Value) -> Value {
    value
        .as_object()
        .into_iter()
        .flatten()
        .map(|(name, member)| (format!("f:{name}"), fields_of(member)))
        .collect()
}

impl Cluster {
    pub fn start(&mut self, instance: u64, now: Instant) {
        let settings = Settings {
            hub_id: "hub".into(),
            instance: instance.to_string(),
            revoked: false,
            concurrency: 16,
        };
        let api = Api {
            version: "v1".into(),
            kind: "ConfigMap".into(),
            resource: "configmaps".into(),
            namespaced: true,
            ..Api::default()
        };
        let facts = Facts { server_version: "v1.34.0".into(), apis: vec![api], ..Facts::default() };
        let core = Agent::new(settings, self.ledger.clone(), now);
        let events = [Input::Home(WatchEvent::Resumed), Input::Surveyed(facts)].into();
        self.process = Some(Process { core, events, calls: Vec::new(), answers: Vec::new(), watch: None });
    }

    pub fn put(&mut self, name: &str, mut object: Option<Value>) {
        self.revision += 1;
        let old = self.objects.remove(name);
        let stamp = |object: &mut Value| {
            let metadata = &mut object["metadata"];
            (metadata["namespace"], metadata["name"]) = (json!("shop"), json!(name));
            metadata["resourceVersion"] = json!(self.revision.to_string());
            metadata["uid"] =
                old.as_ref().map_or(json!(self.revision.to_string()), |old| old["metadata"]["uid"].clone());
        };
        let mut last = old.clone();
        object.iter_mut().chain(&mut last).for_each(stamp);
        if let Some(Process { events, watch: Some((kind, id, filtered)), .. }) = &mut self.process {
            let shown = |object: &&Value| !*filtered || is_labelled(object);
            let present = object.iter().find(shown).map(|object| WatchEvent::Present(raw(object)));
            let event = present.or(last.iter().find(shown).map(|last| WatchEvent::Deleted(raw(last))));
            events.extend(event.map(|event| Input::Watched(kind.clone(), *id, event)));
        }
        self.objects.extend(object.map(|object| (name.to_owned(), object)));
    }

    pub fn edit_by_hand(&mut self, name: &str) {
        let Some(mut object) = self.objects.get(name).cloned() else { return };
        object["data"]["fixed"] = json!("drifted");
        object
            .pointer_mut("/metadata/managedFields/0/fieldsV1/f:data")
            .and_then(Value::as_object_mut)
            .map(|owned| owned.remove("f:fixed"));
        self.put(name, Some(object));
    }

    pub fn delete_by_hand(&mut self, name: &str) {
        if self.objects.contains_key(name) && name != ADOPTED {
            let allowance = self.allowances.entry(name.into()).or_default();
            allowance.creations += 1;
            allowance.deleted_by_hand = true;
            allowance.is_new = true;
            self.put(name, None);
        }
    }

    pub fn poll(&mut self, now: Instant) {
        let Some(process) = &mut self.process else { return };
        for action in process.core.poll(now) {
            match action {
                Action::Watch(kind, id, query) => {
                    let filtered = !query.labels.is_empty();
                    let events = listing(
                        self.objects.values().filter(|object| !filtered || is_labelled(object)),
                        self.revision,
                    );
                    process
                        .events
                        .extend(events.into_iter().map(|event| Input::Watched(kind.clone(), id, event)));
                    if process.watch.replace((kind, id, filtered)).is_none() {
                        // This process cannot know what was there, so its stored copy is the best that there is.
                        self.allowances
                            .values_mut()
                            .filter(|a| a.deleted_by_hand)
                            .for_each(|a| a.newest_version = 0);
                    }
                }
                Action::StopWatching(_) => process.watch = None,
                call => process.calls.push(call),
            }
        }
    }

    /// Carries out a write. Its answer may be `lost`.
    pub fn land(&mut self, call: Action, lost: bool) -> Option<Input> {
        match call {
            Action::Store(ledger) => {
                self.ledger = ledger;
                Some(Input::Stored(Ok(())))
            }
            Action::Check(unit, clause, identity) => Some(Input::Checked((unit, clause, identity), Ok(()))),
            Action::Run(operation) => {
                let outcome = self.run(&operation);
                Some(Input::Finished(
                    operation.key,
                    if lost { Outcome::Failed(ApiError::Unanswered("lost".into())) } else { outcome },
                ))
            }
            _ => None,
        }
    }

    fn run(&mut self, Operation { key, task, identity, .. }: &Operation) -> Outcome {
        let name = &*key.name;
        assert!(!name.starts_with("foreign"), "{name} is foreign, and was written to");
        self.writes += 1;
        let has_its_rights =
            identity.is_some() == (name == "tenants") || self.shared_with_tenants == Some(name);
        assert!(has_its_rights, "{name} was written with the wrong rights");
        let found = self.objects.get(name).map(raw);
        let allowance = self.allowances.entry(name.into()).or_default();
        let may_roll_back = self.may_roll_back;
        let spend = |credit: &mut u32, complaint: &str| {
            assert!(*credit > 0 || may_roll_back, "{name} {complaint}");
            *credit = credit.saturating_sub(1);
        };
        match task {
            Task::Apply(apply) if found.as_ref().map(|found| &found.uid) == apply.uid.as_ref() => {
                let body = apply_body(
                    &apply.manifest,
                    &Stamps {
                        hub_id: "hub",
                        created: apply.created,
                        identity: identity.as_deref(),
                        unit: Some(&apply.unit),
                    },
                    None,
                    None,
                );
                let mut object = body.unwrap();
                let version = object["data"]["version"].as_str().unwrap().parse().unwrap();
                self.tried.insert(version);
                self.applied.push(name.into());
                if object["data"]["bad"].is_string() {
                    return Outcome::Failed(ApiError::refused(422, "it is bad"));
                }
                assert!(
                    version >= allowance.newest_version || self.may_roll_back || self.has_deliveries,
                    "{name} went back to older content"
                );
                allowance.newest_version = version;
                allowance.deleted_by_hand = false;
                if self.has_deliveries {
                    self.check_order(name, &object);
                } else if found.is_none() {
                    spend(&mut allowance.creations, "was withdrawn, and was revived");
                }
                object["metadata"]["managedFields"] =
                    json!([{"manager": "spokesync", "operation": "Apply", "fieldsV1": fields_of(&object)}]);
                self.put(name, Some(object));
                Outcome::Applied(raw(&self.objects[name]))
            }
            Task::Remove(remove)
                if found.as_ref().is_some_and(|found| found.resource_version == remove.resource_version) =>
            {
                if !name.starts_with("hook") && (!self.has_deliveries || allowance.is_wanted) {
                    spend(&mut allowance.removals, "was still wanted, and was removed");
                }
                let left = match remove.how {
                    Removal::Release(why) => Some(json!({
                        "metadata": {"labels": {"spokesync.io/managed": why.label()}}, "data": self.objects[name]["data"],
                    })),
                    _ => None,
                };
                assert_eq!(
                    left.is_some(),
                    [ADOPTED, "orphan"].contains(&name),
                    "{name} was deleted although it is to stay, or left although ours"
                );
                self.put(name, left);
                if remove.is_awaited {
                    Outcome::Found(self.objects.get(name).map(raw))
                } else {
                    Outcome::Removed
                }
            }
            _ => Outcome::Found(found),
        }
    }
}
