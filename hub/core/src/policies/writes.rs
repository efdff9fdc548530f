//! What is written to policies and Bindings, and to the Namespaces of tenants.

use std::collections::BTreeSet;

use k8s_openapi::{api::core::v1::Namespace, apimachinery::pkg::apis::meta::v1::OwnerReference};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use spokesync_api::{
    Binding, BindingPolicy, BindingStatus, Reason, RolloutStatus, Verdict,
    names::{CAVEAT, ClusterName, annotation, label},
};
use spokesync_proto::UnitId;
use spokesync_runtime::{Name, ResourceType};

use super::{
    Policies,
    binding_spec::{WantedSpec, new_binding, owners_patch, spec_patch},
    compile::{BindingRecord, POLICY_FINALIZER, PolicyRecord, TRANSPORT_FINALIZER, owning_policy},
    resolve::Workload,
    status::BindingFacts,
    unit::BindingMode,
};
use crate::{
    clusters::{Clusters, Link},
    effects::Effects,
    history::{Advanced, Review},
    model::{BindingName, OwnerId, Record, Step, Write, WriteKey},
    placement::{Fleet, Placement},
    queue::{Due, Size, Urgency},
    rollout::{RolloutDestination, RolloutInput, Target, Trials, undecided},
};

/// What returned status and combined status contribute to the status of one Binding.
pub struct StatusRemarks {
    /// The StatusCollectors that the Binding names and that cannot be used, sorted by name.
    pub missing_collectors: Vec<String>,
    pub errors: Vec<String>,
}

/// What the status of one Binding is derived from, besides the policies themselves.
#[derive(Clone, Copy)]
pub struct StatusInputs<'a> {
    pub fleet: Fleet<'a>,
    /// Gives the Binding's `StatusRemarks`, or `None` while one of its collectors is being compiled.
    pub remarks: &'a dyn Fn(&Policies) -> Option<StatusRemarks>,
}

impl Policies {
    /// Puts the policy and the Binding of this name on the write queue. Each is written only if it is out of date.
    pub fn request_status(&self, name: &BindingName, urgency: Urgency, fleet: Fleet<'_>, fx: &mut Effects) {
        let size = self.size(name, fleet, fx);
        fx.request_sized_write(WriteKey::Binding(name.clone()), urgency, size);
        fx.request_sized_write(WriteKey::Policy(name.clone()), urgency, size);
    }

    pub fn size(&self, name: &BindingName, fleet: Fleet<'_>, fx: &Effects) -> Size {
        let destinations = fleet.placements.of_binding(name).selected.len();
        let reconnecting = if fx.in_grace() { fleet.clusters.count() } else { 0 };
        let size = Size { reporters: destinations, reconnecting, ..Size::default() };
        match (self.policies.get(name), self.resolver.workload(name)) {
            (Some(_), Some(workload)) => {
                Size { listed_objects: workload.objects.len(), listed_clusters: destinations, ..size }
            }
            _ => size,
        }
    }

    pub fn write_guard(&self, namespace: &str) -> Option<Write> {
        let (entry, since) = self.resolver.unstored_guard(namespace)?;
        Some(Write {
            resource: ResourceType::of::<Namespace>(),
            name: Name::global(namespace),
            uid: entry.uid.clone(),
            resource_version: entry.resource_version.clone(),
            steps: vec![Step::Merge(
                json!({"metadata": {"labels": {label::TENANT_SINCE: since.to_string()}}}),
            )],
        })
    }

    pub fn write_policy(
        &mut self,
        name: &BindingName,
        inputs: StatusInputs<'_>,
        mut review: Review<'_>,
        fx: &mut Effects,
    ) -> Option<Write> {
        self.notice_edits(name, inputs.fleet, fx);
        let policy = self.policies.get(name)?;
        if let Some(step) = policy.drop_finalizer(POLICY_FINALIZER) {
            return Some(policy.write::<BindingPolicy>([step]));
        }
        let binding = self.bindings.get(name);
        let is_cut = binding.is_some_and(|binding| binding.annotations.contains_key(annotation::TRUNCATED));
        let mut facts = self.facts(name, is_cut, inputs)?;
        let advanced = self.advance_history(name, inputs.fleet, &mut review, fx)?;
        let rollout = self.next_rollout(name, &advanced, inputs.fleet, review.trials, fx);
        let history = self.conclude_history(name, advanced, rollout.as_ref(), inputs.fleet, fx);
        // Only a policy with a rollout has a content digest in its status, because the digest costs a write for each
        // edit.
        if rollout.is_some() {
            facts.content_digest = self.content_digest(name, inputs.fleet.placements)?;
        }
        facts.rollout = rollout.as_ref();
        let mut status = facts.status(policy.generation, policy.status.as_ref(), fx.wall());
        if let Some(message) = history.undo_message() {
            let stored = policy.status.as_ref().map_or(&[][..], |status| &status.conditions);
            status
                .conditions
                .push(Verdict::new(CAVEAT, true, Reason::Undone, message).into_condition(stored, fx.wall()));
        }
        let step =
            self.status_step(name, policy, BindingStatus { rollout, history, ..status }, inputs.fleet, fx);
        Some(policy.write::<BindingPolicy>(step))
    }

    fn next_rollout(
        &self,
        name: &BindingName,
        advanced: &Advanced,
        fleet: Fleet<'_>,
        trials: &mut Trials,
        fx: &mut Effects,
    ) -> Option<RolloutStatus> {
        let records = self.records(name);
        let policy = records.policy?;
        let unit = self.units.get(name)?;
        if policy.spec.as_ref().is_ok_and(|spec| spec.rollout.is_none()) {
            return None;
        }
        let stored = records.stored_rollout();
        let Some(strategy) = &self.compiled.get(name)?.strategy else { return stored.map(undecided) };
        if advanced.changes_course {
            return stored.map(undecided);
        }
        let is_on_its_way =
            |name| unit.detour(name).is_some_and(|it| it.is_err_and(|obstacle| obstacle.is_brief()));
        let destination = |name| RolloutDestination {
            name,
            units: vec![&unit.id],
            target: match unit.target(name) {
                Some(digest) => Target::Known(digest),
                None if is_on_its_way(name) => Target::Pending,
                None => Target::Failed,
            },
            is_a_newcomer: unit.course.is_a_newcomer(name),
            is_en_route: false,
            obstacle: None,
        };
        let input = RolloutInput {
            owner: OwnerId::Binding(name.clone()),
            strategy,
            stored,
            request: policy.reconcile_at(),
            revision: match unit.course.undo {
                Some(number) => unit.replay(number).ok().map(|replay| replay.recording.unit.digest()),
                None => (!unit.on_hold).then(|| unit.digest()),
            },
            history: &advanced.history,
            in_effect: advanced.in_effect,
            is_undo: unit.course.undo.is_some(),
            identity: &|_| Some(String::new()),
            destinations: fleet.placements.of_binding(name).selected.iter().map(destination).collect(),
        };
        input.review(fleet, &self.settings.hub_id, trials, fx)
    }

    pub fn write_binding(
        &mut self,
        name: &BindingName,
        due: Due,
        inputs: StatusInputs<'_>,
        fx: &mut Effects,
    ) -> Option<Write> {
        self.notice_edits(name, inputs.fleet, fx);
        // A large Binding is costly to store, so after an edit its write is put off while clusters apply the edit.
        let is_being_applied = || {
            due.urgency <= Urgency::Outcome
                && self.destinations(name, inputs.fleet).any(|destination| destination.is_applying())
        };
        if fx.give_way(WriteKey::Binding(name.clone()), due, is_being_applied) {
            return None;
        }
        let records = self.records(name);
        if let Some(stored) = records.binding.filter(|binding| binding.deleting) {
            return Some(stored.write::<Binding>(stored.drop_finalizer(TRANSPORT_FINALIZER)));
        }
        if records.is_kubestellars() {
            return None;
        }
        match (self.orphaned.due(name), records.policy, records.binding) {
            (Some(wanted), _, Some(stored)) => {
                Some(stored.write::<Binding>([Step::Merge(spec_patch(wanted, Value::Null))]))
            }
            (Some(wanted), _, None) => {
                Some(create(name, vec![Step::Create(new_binding(name, Some(wanted), Value::Null))]))
            }
            (None, Some(policy), _) => self.write_binding_of(policy, name, inputs, fx),
            (None, None, Some(stored)) if owning_policy(stored).is_some() => {
                Some(stored.write::<Binding>([Step::Delete]))
            }
            (None, None, Some(stored)) => {
                let status = self.binding_status(name, stored.generation, false, inputs, fx)?;
                Some(stored.write::<Binding>(self.status_step(name, stored, status, inputs.fleet, fx)))
            }
            (None, None, None) => None,
        }
    }

    fn write_binding_of(
        &self,
        policy: &PolicyRecord,
        name: &BindingName,
        inputs: StatusInputs<'_>,
        fx: &Effects,
    ) -> Option<Write> {
        // While the policy is being deleted, its Binding is left to the garbage collector.
        if self.units.get(name)?.loading || policy.deleting {
            return None;
        }
        let wanted = self.wanted_spec(name, &inputs.fleet.placements.of_binding(name).selected);
        let is_cut = wanted.as_ref().is_some_and(|wanted| wanted.truncated);
        let owners = [owner_reference(policy)];
        let Some(stored) = self.bindings.get(name) else {
            let status = json!(self.binding_status(name, 1, is_cut, inputs, fx)?);
            let object = new_binding(name, wanted.as_ref(), json!(owners));
            return Some(create(
                name,
                vec![Step::Create(object), Step::Status { status, subresource: true }],
            ));
        };

        let mut steps = Vec::new();
        let mut generation = stored.generation;
        if let Some(wanted) = wanted.filter(|wanted| !is_stored(wanted, stored)) {
            steps.push(Step::Merge(spec_patch(&wanted, json!(owners))));
            generation += i64::from(stored.spec.as_ref() != Ok(&wanted.spec));
        } else if stored.owners != owners {
            steps.push(Step::Merge(owners_patch(json!(owners))));
        }
        let status = self.binding_status(name, generation, is_cut, inputs, fx)?;
        steps.extend(self.status_step(name, stored, status, inputs.fleet, fx));
        Some(stored.write::<Binding>(steps))
    }

    /// The spec that the policy's Binding should have. Returns `None` while the policy is invalid: its Binding then
    /// stays as it was.
    pub(super) fn wanted_spec(&self, name: &str, destinations: &BTreeSet<ClusterName>) -> Option<WantedSpec> {
        if self.compiled.get(name)?.options.mode != BindingMode::Live {
            return None;
        }
        let workload = self.resolver.workload(name)?;
        let unit = self.units.get(name)?;
        Some(WantedSpec::new(
            workload,
            destinations,
            self.resolver.catalog(),
            unit.digest(),
            &self.settings.hub_id,
        ))
    }

    /// During the grace period, the status that an earlier hub process stored may be kept. This marks that status as
    /// outdated if the stored Binding differs from what the policy selects.
    fn notice_edits(&mut self, name: &BindingName, fleet: Fleet<'_>, fx: &Effects) {
        let may_stand = fx.in_grace() && !self.outdated.contains(name) && self.policies.get(name).is_some();
        if may_stand
            && self.units.get(name).is_some_and(|unit| !unit.loading)
            && let Some(wanted) = self.wanted_spec(name, &fleet.placements.of_binding(name).selected)
            && self.bindings.get(name).is_none_or(|stored| !is_stored(&wanted, stored))
        {
            self.outdated.insert(name.clone());
        }
    }

    fn status_step<Spec: DeserializeOwned + Default>(
        &self,
        name: &BindingName,
        record: &Record<Spec, BindingStatus>,
        status: BindingStatus,
        fleet: Fleet<'_>,
        fx: &Effects,
    ) -> Option<Step> {
        let is_as_good = |stored: &BindingStatus| {
            stored.observed_generation == status.observed_generation
                && (stored.rollout == status.rollout
                    || status.rollout.iter().any(|rollout| rollout.undecided))
                && stored.errors == status.errors
                && stored.content_digest == status.content_digest
                && stored.history.agrees_on_undo(&status.history)
                && fx.in_grace()
                && self.awaits_reports(name, fleet)
        };
        match record.status.as_ref().filter(|stored| is_as_good(stored)) {
            Some(stored) => record.set_status(BindingStatus { history: status.history, ..stored.clone() }),
            None => record.set_status(status),
        }
    }

    /// Whether nothing has changed for this Binding since an earlier hub process wrote its status, and some of the
    /// clusters that reported to that process have yet to report to this one.
    fn awaits_reports(&self, name: &BindingName, fleet: Fleet<'_>) -> bool {
        let unit = UnitId::binding(name);
        let mut clusters = fleet.destinations(&OwnerId::Binding(name.clone()));
        !self.outdated.contains(name)
            && clusters
                .any(|(_, cluster)| cluster.link != Link::Disconnected && !cluster.units.contains_key(&unit))
    }

    fn binding_status(
        &self,
        name: &BindingName,
        generation: i64,
        is_cut: bool,
        inputs: StatusInputs<'_>,
        fx: &Effects,
    ) -> Option<BindingStatus> {
        let content_digest = self.content_digest(name, inputs.fleet.placements)?;
        let stored = self.bindings.get(name).and_then(|binding| binding.status.as_ref());
        let facts = BindingFacts { content_digest, ..self.facts(name, is_cut, inputs)? };
        Some(facts.status(generation, stored, fx.wall()))
    }

    /// Gathers what the Binding's status is derived from. Returns `None` while the unit is loading, which is too short
    /// a state to report.
    fn facts<'a>(
        &'a self,
        name: &BindingName,
        is_cut: bool,
        inputs: StatusInputs<'a>,
    ) -> Option<BindingFacts<'a>> {
        let fleet = inputs.fleet;
        let workload = self.resolver.workload(name)?;
        let unit = self.units.get(name).filter(|unit| !unit.loading)?;
        let StatusRemarks { missing_collectors, errors } = (inputs.remarks)(self)?;
        let mut remarks = [unit.remarks.clone(), self.resolver.unknown_resources(workload), errors].concat();
        if self.records(name).is_kubestellars() {
            remarks.push(format!(
                "the Binding is still KubeStellar's, so it is not kept up to date; stop KubeStellar, then remove its \
                 finalizer {TRANSPORT_FINALIZER}"
            ));
        }
        let placement = fleet.placements.of_binding(name);
        remarks.extend(tenancy_remarks(workload, placement, &unit.id, fleet.clusters));
        if is_cut {
            remarks.push(
                "the Binding is too large to store, so its lists are cut; all of it is delivered".into(),
            );
        }
        let leaving = self.departures.leaving(name).filter(|cluster| fleet.clusters.is_connected(cluster));
        Some(BindingFacts {
            errors: self.errors(name, fleet.placements),
            remarks,
            missing_collectors,
            deleting: self.policies.get(name).is_some_and(|policy| policy.deleting),
            objects: workload.objects.len(),
            content_digest: String::new(),
            destinations: self.destinations(name, fleet).collect(),
            leaving: leaving.count(),
            rollout: unit.gate.as_ref().and_then(|gate| gate.stored.as_ref()),
        })
    }
}

/// Status lines about objects that stay on clusters but are not sent, because their namespace or the cluster is a
/// tenant's.
fn tenancy_remarks(
    workload: &Workload,
    placement: &Placement,
    unit: &UnitId,
    clusters: &Clusters,
) -> Vec<String> {
    let report = |cluster| clusters.get(cluster)?.units.get(unit);
    let mut remarks = Vec::new();
    if let Some(key) = workload.guarded.first()
        && placement.selected.iter().filter_map(report).any(|report| report.removing)
    {
        remarks.push(format!(
            "{key} is in a namespace that is or was a tenant's, so it is no longer delivered, and clusters keep \
             it; list {} under namespaces, or stop selecting it",
            key.namespace
        ));
    }
    if let Some(cluster) = placement.withheld.iter().find(|cluster| report(cluster).is_some()) {
        remarks.push(format!(
            "a tenant has enrolled {cluster}, so it gets no change and keeps what it has; select it by {}, or exclude it",
            label::OWNER_NAMESPACE
        ));
    }
    remarks
}

fn owner_reference(policy: &PolicyRecord) -> OwnerReference {
    let resource = ResourceType::of::<BindingPolicy>();
    OwnerReference {
        api_version: resource.api_version(),
        kind: resource.kind,
        name: policy.name.name.clone(),
        uid: policy.uid.clone(),
        controller: Some(true),
        block_owner_deletion: Some(false),
    }
}

fn create(name: &str, steps: Vec<Step>) -> Write {
    Write::create(ResourceType::of::<Binding>(), Name::global(name), steps)
}

fn is_stored(wanted: &WantedSpec, binding: &BindingRecord) -> bool {
    binding.spec.as_ref().is_ok_and(|spec| wanted.is_stored(spec, &binding.annotations))
}
