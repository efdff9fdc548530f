//! Tests of behavior that depends on time, or on an order of events that a real API server seldom produces.

mod deliveries;
mod reports;

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

use jiff::Timestamp;
use serde_json::{Value, json};
use spokesync_api::names::ClusterName;
use spokesync_proto::{DesiredState, Directive, GroupKind, Reserved, Unit, UnitId};
use spokesync_runtime::{ResourceType, watch::WatchEvent};

use crate::{
    effects::{Action, RenderJob, WatchChange},
    hub::{Hub, Input},
    job::{Done, Job},
    model::{
        AgentInfo, ControlKind, Kinds, Now, Settings, Step, WatchId,
        testing::{listing, raw, served, yaml},
    },
};

const POLICY: &str = "{metadata: {name: p, generation: 1}, spec: {clusterSelectors: [{}], downsync: [{resources: [configmaps]}]}}";
const CLUSTER: &str = "
    metadata: {name: oslo, labels: {spokesync.io/name: oslo}}
    spec: {identity: {clusterUID: u, joinID: j, publicKeySHA256: k}}
    status: {conditions: [{type: Connected, status: 'True', reason: StreamOpen, message: '', lastTransitionTime: '2020-01-01T00:00:00Z'}]}";

struct Rig {
    hub: Hub,
    now: Now,
    watches: BTreeMap<String, (GroupKind, WatchId)>,
    desired: Option<DesiredState>,
    jobs: Vec<Job>,
    renders: Vec<RenderJob>,
    writes: Vec<(ResourceType, Step)>,
    /// How many expanders the hub has asked to probe, in all.
    probed: usize,
}

impl Rig {
    /// Starts a hub that has listed everything but its ConfigMaps.
    fn start(policies: &[Value]) -> Self {
        let now = Now { instant: Instant::now(), wall: Timestamp::UNIX_EPOCH };
        let settings = Settings {
            namespace: "system".into(),
            hub_id: "hub".into(),
            cluster_uid: None,
            installation: "1".into(),
            deletion_brake: 200,
            ..Settings::default()
        };
        let mut rig = Self {
            hub: Hub::new(settings, now),
            now,
            watches: BTreeMap::new(),
            desired: None,
            jobs: Vec::new(),
            renders: Vec::new(),
            writes: Vec::new(),
            probed: 0,
        };
        let served = vec![served("", "Namespace", false), served("", "ConfigMap", true)];
        rig.feed(Input::Kinds(Kinds { served, ..Kinds::default() }));
        for &control in ControlKind::ALL {
            let objects = match control {
                ControlKind::Policies => policies.to_vec(),
                ControlKind::Clusters => vec![yaml(CLUSTER)],
                _ => Vec::new(),
            };
            for event in listing(&objects) {
                rig.feed(Input::Control(control, event));
            }
        }
        rig.list("Namespace", &[]);
        rig
    }

    fn list(&mut self, kind: &str, objects: &[Value]) {
        let (kind, id) = self.watches[kind].clone();
        for event in listing(objects) {
            self.hub.handle(Input::Workload(kind.clone(), id, event), self.now);
        }
        self.wait(0);
    }

    fn feed(&mut self, input: Input) {
        self.hub.handle(input, self.now);
        self.wait(0);
    }

    fn wait(&mut self, milliseconds: u64) {
        self.now.instant += Duration::from_millis(milliseconds);
        for action in self.hub.poll(self.now) {
            match action {
                Action::Watch(WatchChange::Start { kind, id, .. }) => {
                    drop(self.watches.insert(kind.to_string(), (kind, id)))
                }
                Action::Publish(cluster, desired, _) if cluster.as_str() == "oslo" => {
                    self.desired = Some(desired)
                }
                Action::Write(key, write) => {
                    self.writes.extend(write.steps.into_iter().map(|step| (write.resource.clone(), step)));
                    self.hub.handle(Input::Written(key, Ok("1".into())), self.now);
                }
                Action::Render(job) => self.renders.push(*job),
                Action::ProbeExpanders(expanders) => self.probed += expanders.len(),
                _ => {}
            }
        }
        self.jobs.extend(std::iter::from_fn(|| self.hub.next_job()));
    }

    /// Runs jobs until there are none, and returns the expansions that they made.
    fn work(&mut self) -> Vec<String> {
        let mut expansions = Vec::new();
        while let Some(job) = self.jobs.pop() {
            let done = job.run();
            if let Done::Customized(_, done) = &done {
                expansions.extend(
                    done.expansions
                        .iter()
                        .map(|(cluster, ..)| format!("{} {cluster}", done.recipe.source.key.name)),
                );
            }
            self.feed(Input::Done(done));
        }
        expansions.sort();
        expansions
    }

    fn put(&mut self, control: ControlKind, object: &str) {
        self.feed(Input::Control(control, WatchEvent::Present(raw(yaml(object)))));
    }

    fn written(&self, kind: &str) -> Vec<&Value> {
        let steps = self.writes.iter().filter(|(resource, _)| resource.kind == kind);
        let bodies = steps.filter_map(|(_, step)| match step {
            Step::Create(body) | Step::Merge(body) | Step::Status { status: body, .. } => Some(body),
            Step::Delete => None,
        });
        bodies.collect()
    }

    /// The unit of the policy `p` that the hub wants a cluster to have, connected or not.
    fn unit_for(&self, cluster: &ClusterName) -> Unit {
        self.hub.view().desired_state(cluster)[&UnitId::binding("p")].unit.clone().unwrap()
    }

    fn directive(&self) -> &Directive {
        &self.desired.as_ref().unwrap()[&UnitId::binding("p")]
    }
}

fn config_map(name: &str) -> Value {
    json!({"metadata": {"namespace": "shop", "name": name, "resourceVersion": "1"}})
}

#[test]
fn a_starting_hub_says_and_writes_nothing_until_its_view_is_complete() {
    let mut rig = Rig::start(&[yaml(POLICY)]);
    rig.feed(Input::Connected("oslo".parse().unwrap(), AgentInfo::default()));
    rig.wait(600_000);
    assert!(rig.desired.is_none() && rig.writes.is_empty());
    rig.list("ConfigMap", &[config_map("a")]);
    assert_eq!(rig.directive().unit.as_ref().unwrap().clauses().count(), 1);
}

#[test]
fn a_policy_whose_kind_is_being_listed_is_held_and_reserves_everything() {
    let mut rig = Rig::start(&[]);
    rig.feed(Input::Connected("oslo".parse().unwrap(), AgentInfo::default()));
    rig.feed(Input::Control(ControlKind::Policies, WatchEvent::Present(raw(yaml(POLICY)))));
    assert_eq!(*rig.directive(), Directive::hold(Reserved::everything()));
}

#[test]
fn a_cluster_that_has_not_come_back_counts_as_disconnected_only_after_a_minute() {
    let mut rig = Rig::start(&[]);
    rig.wait(59_999);
    assert!(rig.written("WorkloadCluster").is_empty());
    rig.wait(1);
    assert_eq!(rig.written("WorkloadCluster")[0]["conditions"][0]["reason"], "StreamClosed");
}

/// What is delivered before a Notifier's first look counts as older than the Notifier, and is never said.
#[test]
fn a_new_notifier_takes_its_first_look_ahead_of_a_backlog_of_writes() {
    let mut rig = Rig::start(&[]);
    for name in (0..200).map(|number| format!("c{number}")) {
        let cluster = raw(yaml(&CLUSTER.replace("oslo", &name)));
        rig.hub.handle(Input::Control(ControlKind::Clusters, WatchEvent::Present(cluster)), rig.now);
    }
    rig.wait(60_000);
    rig.wait(1);
    let notifier = "{metadata: {namespace: system, name: all, generation: 1}, spec: {type: Slack, secretRef: {name: hook}}}";
    rig.put(ControlKind::Notifiers, notifier);
    assert!((1..100).contains(&rig.written("WorkloadCluster").len()), "there must be a backlog");
    assert_eq!(rig.written("Notifier").first().map(|status| &status["reported"]), Some(&json!({})));
}

#[test]
fn a_binding_too_large_to_store_is_cut_and_still_delivered_in_full() {
    let mut rig = Rig::start(&[yaml(POLICY)]);
    rig.list("ConfigMap", &Vec::from_iter((0..3000).map(|index| config_map(&format!("{index:0>250}")))));
    rig.feed(Input::Connected("oslo".parse().unwrap(), AgentInfo::default()));
    assert_eq!(rig.directive().unit.as_ref().unwrap().clauses().count(), 3000);
    // The Binding's write is postponed while a cluster is applying, but not for ever.
    rig.wait(14_999);
    assert!(rig.written("Binding").is_empty() && !rig.written("BindingPolicy").is_empty());
    rig.wait(1);
    let [binding, status] = rig.written("Binding")[..] else { panic!("one creation and one status") };
    assert!(binding.to_string().len() < 1 << 20);
    assert_eq!(binding["metadata"]["annotations"]["spokesync.io/truncated"], "true");
    assert!(
        status["errors"][0].as_str().unwrap().contains("too large")
            && status["conditions"][0]["status"] == "True"
    );
}

fn templated(name: &str, template: &str) -> Value {
    let mut object = config_map(name);
    object["metadata"]["annotations"] = json!({"control.kubestellar.io/expand-templates": "true"});
    object["data"] = json!({"key": template});
    object
}

/// Starts a hub with the clusters `oslo`, which is connected, and `lima`. Both have the properties `a` and `b`.
fn with_templates(objects: &[Value]) -> Rig {
    let mut rig = Rig::start(&[yaml(POLICY)]);
    rig.put(ControlKind::Clusters, "metadata: {name: lima, labels: {a: '1', b: '1'}}");
    rig.put(ControlKind::PropertyConfigMaps, "{metadata: {name: oslo}, data: {a: '1', b: '1'}}");
    rig.list("ConfigMap", objects);
    rig.feed(Input::Connected("oslo".parse().unwrap(), AgentInfo::default()));
    rig
}

#[test]
fn a_property_change_expands_only_what_reads_it_and_plain_objects_stay_shared() {
    let mut rig = with_templates(&[
        templated("a", "{{ .a }}"),
        templated("b", "{{ .b }}"),
        templated("none", "x"),
        config_map("plain"),
    ]);
    assert_eq!(rig.work(), ["a lima", "a oslo", "b lima", "b oslo"]);
    let manifests = |cluster: &str| {
        let unit = rig.unit_for(&cluster.parse().unwrap());
        Vec::from_iter(unit.clauses().skip(2).map(|clause| Arc::as_ptr(&clause.manifest)))
    };
    assert_eq!(manifests("oslo"), manifests("lima"));

    rig.put(ControlKind::PropertyConfigMaps, "{metadata: {name: oslo}, data: {a: '2', b: '1', unread: x}}");
    assert_eq!(rig.work(), ["a oslo"]);
    rig.put(ControlKind::PropertySecrets, "{metadata: {name: oslo}, data: {a: eA==}}");
    rig.put(ControlKind::Clusters, "metadata: {name: pune, labels: {a: '1', b: '1'}}");
    assert_eq!(rig.work(), ["a pune", "b pune"]);
}

#[test]
fn an_expansion_that_a_property_change_has_overtaken_is_never_delivered() {
    let mut rig = with_templates(&[templated("a", "{{ .a }}")]);
    let done = rig.jobs.pop().unwrap().run();
    rig.put(ControlKind::PropertyConfigMaps, "{metadata: {name: oslo}, data: {a: newer}}");
    rig.feed(Input::Done(done));
    assert_eq!(*rig.directive(), Directive::hold(Reserved::everything()));
    assert_eq!(rig.work(), ["a oslo"]);
    let clause = rig.directive().unit.as_ref().unwrap().clauses().next().unwrap();
    assert!(String::from_utf8_lossy(clause.manifest.json()).contains("newer"));
}

#[test]
fn a_frozen_binding_is_not_withdrawn_from_a_cluster_that_it_stops_selecting() {
    let mut rig = with_templates(&[templated("a", "{{ .a }}")]);
    rig.work();
    rig.put(ControlKind::Clusters, "metadata: {name: lima}");
    rig.put(ControlKind::Policies, &POLICY.replace("[{}]", "[{matchLabels: {spokesync.io/name: lima}}]"));
    assert_eq!(rig.directive().unit, None, "while it is not known whether there is an error");
    rig.work();
    assert_eq!(rig.directive().unit, None);

    rig.put(ControlKind::Clusters, "metadata: {name: lima, labels: {a: '1'}}");
    rig.work();
    assert_eq!(rig.desired, Some(DesiredState::new()));
}

#[test]
fn a_cluster_that_is_not_selected_hears_of_a_hold_only_if_it_may_be_meant() {
    let desired_with = |policy: &str| {
        let mut rig = Rig::start(&[]);
        rig.put(ControlKind::Policies, policy);
        rig.feed(Input::Connected("oslo".parse().unwrap(), AgentInfo::default()));
        Vec::from_iter(rig.desired.unwrap().into_values())
    };
    let loading = POLICY.replace("[{}]", "[]");
    let invalid = POLICY.replace("[configmaps]", "['*']");
    assert_eq!(desired_with(&loading), []);
    assert_eq!(desired_with(&invalid), [Directive::hold(Reserved::default()).into()]);
}

/// Starts a hub whose policy sends `a` to `oslo`, and whose stored Binding says so. Returns that Binding too.
fn with_stored_binding(policy: Value) -> (Rig, Value) {
    let mut rig = Rig::start(&[policy]);
    rig.list("ConfigMap", &[config_map("a")]);
    rig.wait(15_000);
    rig.wait(15_000);
    let binding = rig.written("Binding")[0].clone();
    rig.put(ControlKind::Bindings, &binding.to_string());
    rig.writes.clear();
    (rig, binding)
}

#[test]
fn an_orphaned_binding_that_is_behind_is_brought_up_to_date_before_it_counts() {
    let (mut rig, mut binding) = with_stored_binding(yaml(POLICY));
    rig.feed(Input::Connected("oslo".parse().unwrap(), AgentInfo::default()));
    // The job that expands `b` has not been run, so the policy is still loading when it is deleted.
    rig.list("ConfigMap", &[config_map("a"), templated("b", "x")]);
    let orphaning = POLICY.replace("name: p,", "name: p, deletionTimestamp: now, finalizers: [orphan],");
    rig.put(ControlKind::Policies, &orphaning);
    binding["metadata"].as_object_mut().unwrap().remove("ownerReferences");
    rig.put(ControlKind::Bindings, &binding.to_string());
    rig.feed(Input::Control(ControlKind::Policies, WatchEvent::Deleted(raw(yaml(&orphaning)))));
    rig.work();
    assert_eq!(rig.directive().unit, None);

    rig.wait(1000);
    binding["spec"] = rig.written("Binding")[0]["spec"].clone();
    binding["spec"]["workload"].as_object_mut().unwrap().retain(|_, list| !list.is_null());
    rig.put(ControlKind::Bindings, &binding.to_string());
    assert_eq!(rig.directive().unit.as_ref().unwrap().clauses().count(), 2);
}

#[test]
fn an_edit_ends_the_status_that_an_earlier_hub_left_although_its_binding_waits() {
    let mut policy: Value = yaml(POLICY);
    policy["status"] = json!({"observedGeneration": 1});
    let (_, binding) = with_stored_binding(policy.clone());
    let mut rig = Rig::start(&[policy]);
    rig.put(ControlKind::Bindings, &binding.to_string());
    rig.list("ConfigMap", &[config_map("a")]);
    rig.wait(1000);
    assert!(rig.written("BindingPolicy").is_empty());
    rig.list("ConfigMap", &Vec::from_iter((0..1000).map(|index| config_map(&index.to_string()))));
    rig.wait(100);
    assert_eq!(rig.written("BindingPolicy")[0]["summary"]["progress"], "0/1");
}
