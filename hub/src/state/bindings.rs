//! From policies and Bindings to rules, and from the outcome back to those objects.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use serde_json::json;
use spokesync_api::{
    Binding, BindingPolicy, BindingPolicySpec, BindingSpec, BindingStatus, names::annotation,
};
use spokesync_proto::UnitId;
use spokesync_runtime::{Name, ResourceType};

use super::{Hub, Step, Write, records::Record};
use crate::{
    BindingName,
    fleet::Link,
    resolve::{Placement, Rule},
    status::{
        binding_spec::WantedSpec,
        conditions::{DestinationFacts, Facts},
    },
    units::{BindingUnit, Terms},
};

/// KubeStellar's finalizers, which nobody else would take off once its controllers have stopped.
const POLICY_FINALIZER: &str = "bindingpolicy.kubestellar.io/kscontroller";
const TRANSPORT_FINALIZER: &str = "transport.kubestellar.io/object-cleanup";

type PolicyRecord = Record<BindingPolicySpec, BindingStatus>;
type BindingRecord = Record<BindingSpec, BindingStatus>;

fn compile(policy: &PolicyRecord) -> Result<Rule, Vec<String>> {
    policy.spec.as_ref().map_err(|error| vec![error.clone()]).and_then(Rule::of_policy)
}

fn owning_policy(binding: &BindingRecord) -> Option<&OwnerReference> {
    binding.owners.iter().find(|owner| owner.kind == "BindingPolicy")
}

/// Why a Binding that has no policy cannot be taken at its word.
fn fault(binding: &BindingRecord) -> Option<String> {
    let is_cut = binding.annotations.contains_key(annotation::TRUNCATED);
    let cut = || {
        format!(
            "its lists were cut; restore its policy, or complete them and remove {}",
            annotation::TRUNCATED
        )
    };
    binding.spec.as_ref().err().cloned().or(is_cut.then(cut))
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

impl Hub {
    /// The policy or the Binding of this name changed.
    pub(super) fn update_rule(&mut self, name: &BindingName) {
        let binding = self.bindings.get(name).filter(|binding| !binding.deleting);
        let as_stored = || {
            let spec = binding.and_then(|binding| binding.spec.as_ref().ok());
            Some(Rule::of_binding(spec.unwrap_or(&BindingSpec::default())))
        };
        let policy = self.policies.get(name);
        let (rule, frozen) = match (policy.map(compile), binding) {
            (Some(Ok(rule)), _) => (Some(rule), false),
            (Some(Err(_)), _) => (as_stored(), true),
            // The unit is withdrawn when the Binding has gone too. Until then this may be
            // `kubectl delete --cascade=orphan`, seen in the wrong order.
            (None, Some(binding)) => {
                (as_stored(), owning_policy(binding).is_some() || fault(binding).is_some())
            }
            (None, None) => (None, false),
        };
        let owner = policy.map(|policy| (&policy.uid, &policy.annotations));
        let owner =
            owner.or(binding.map(|b| (owning_policy(b).map_or(&b.uid, |owner| &owner.uid), &b.annotations)));
        let terms = owner.map(|(uid, annotations)| Terms {
            frozen,
            isolates_errors: annotations
                .get(annotation::TEMPLATE_ERRORS)
                .is_some_and(|value| value == "cluster"),
            owner_uid: uid.clone(),
        });
        self.resolver.set_rule(name, rule);
        if self.terms.get(name) != terms.as_ref() {
            self.terms.remove(name);
            self.terms.extend(terms.map(|terms| (name.clone(), terms)));
            self.pending.units.insert(name.clone());
        }
        self.mark_deferred();
        // Mostly this is the echo of a write. A rule that did change is marked with its unit.
        self.mark_progress(name);
    }

    /// KubeStellar's transport still acts on this Binding, and would on any edit of ours.
    pub(super) fn is_kubestellars(&self, name: &str) -> bool {
        self.bindings
            .get(name)
            .is_some_and(|b| !b.deleting && b.finalizers.iter().any(|f| f == TRANSPORT_FINALIZER))
    }

    pub(super) fn binding_write(&mut self, name: &BindingName) -> Option<Write> {
        let (policy, stored) = (self.policies.get(name), self.bindings.get(name));
        if let Some(stored) = stored.filter(|binding| binding.deleting) {
            return Some(stored.write::<Binding>(stored.drop_finalizer(TRANSPORT_FINALIZER)));
        }
        if self.is_kubestellars(name) {
            return None;
        }
        let Some(policy) = policy else {
            let stored = stored?;
            let step = match owning_policy(stored) {
                Some(_) => Some(Step::Delete),
                None => self.status_step(name, stored, stored.generation, self.facts(name, false)?),
            };
            return Some(stored.write::<Binding>(step));
        };
        // While the policy is being deleted, the garbage collector has a say in the Binding.
        if self.units.get(name)?.loading || policy.deleting {
            return None;
        }
        let wanted = self.wanted_spec(name);
        let outdated = wanted.as_ref().is_some_and(|wanted| !is_stored(wanted, stored));
        if outdated && self.in_grace() {
            self.outdated.insert(name.clone());
        }
        let (policy, stored) = (self.policies.get(name)?, self.bindings.get(name));
        let owners = [owner_reference(policy)];
        let annotations = wanted.as_ref().map_or(json!({}), |wanted| {
            json!({annotation::SPEC_DIGEST: wanted.seal(), annotation::TRUNCATED: wanted.truncated.then_some("true")})
        });
        let truncated = wanted.as_ref().is_some_and(|wanted| wanted.truncated);

        let Some(stored) = stored else {
            let mut object = json!(Binding::new(name, wanted.map(|wanted| wanted.spec).unwrap_or_default()));
            object["metadata"]["ownerReferences"] = json!(owners);
            object["metadata"]["annotations"] = annotations;
            object["metadata"]["annotations"].as_object_mut()?.retain(|_, value| !value.is_null());
            let status = json!(self.facts(name, truncated)?.status(1, None, self.now.wall));
            let steps = vec![Step::Create(object), Step::Status { status, subresource: true }];
            return Some(Write::create(ResourceType::of::<Binding>(), Name::global(name), steps));
        };

        let mut generation = stored.generation;
        let edit = (outdated || stored.owners != owners).then(|| {
            // Tracking who owns each reference would double the object's size.
            let mut patch = json!({"metadata": {"ownerReferences": owners, "managedFields": [{}]}});
            if let Some(WantedSpec { spec, .. }) = wanted.as_ref().filter(|_| outdated) {
                generation += i64::from(stored.spec.as_ref() != Ok(spec));
                let (mut full, workload) = (json!(spec), json!(spec.workload));
                // A merge patch removes a list only by naming it as null.
                let lists = json!({"clusterScope": workload["clusterScope"], "namespaceScope": workload["namespaceScope"]});
                let workload = (!spec.workload.is_empty()).then_some(lists);
                patch["spec"] = json!({"workload": workload, "destinations": full["destinations"].take()});
                patch["metadata"]["annotations"] = annotations;
            }
            Step::Merge(patch)
        });
        let status = self.status_step(name, stored, generation, self.facts(name, truncated)?);
        Some(stored.write::<Binding>(edit.into_iter().chain(status)))
    }

    pub(super) fn policy_write(&self, name: &BindingName) -> Option<Write> {
        let policy = self.policies.get(name)?;
        if let Some(step) = policy.drop_finalizer(POLICY_FINALIZER) {
            return Some(policy.write::<BindingPolicy>([step]));
        }
        let truncated =
            self.bindings.get(name).is_some_and(|b| b.annotations.contains_key(annotation::TRUNCATED));
        let facts = self.facts(name, truncated)?;
        Some(policy.write::<BindingPolicy>(self.status_step(name, policy, policy.generation, facts)))
    }

    /// `None` while the policy is invalid: its Binding then stays as it was.
    fn wanted_spec(&self, name: &BindingName) -> Option<WantedSpec> {
        let placement = self
            .resolver
            .placement(name)
            .filter(|_| self.terms.get(name).is_some_and(|terms| !terms.frozen))?;
        let digest = self.units.get(name)?.digest();
        Some(WantedSpec::new(placement, self.resolver.catalog(), digest, &self.settings.hub_id))
    }

    fn status_step<Spec: serde::de::DeserializeOwned + Default>(
        &self,
        name: &BindingName,
        record: &Record<Spec, BindingStatus>,
        generation: i64,
        facts: Facts<'_>,
    ) -> Option<Step> {
        let status = facts.status(generation, record.status.as_ref(), self.now.wall);
        let is_as_good = |stored: &BindingStatus| {
            stored.observed_generation == generation
                && stored.errors == status.errors
                && self.awaits_reports(name)
        };
        if record.status.as_ref().is_some_and(is_as_good) { None } else { record.set_status(status) }
    }

    /// Nothing has changed for this Binding since an earlier hub process wrote its status, and
    /// some of the clusters which that process had heard have yet to speak to this one.
    fn awaits_reports(&self, name: &BindingName) -> bool {
        let id = UnitId::binding(name);
        let destinations =
            self.resolver.placement(name).into_iter().flat_map(|placement| &placement.destinations);
        let mut members = destinations.filter_map(|cluster| self.fleet.members.get(cluster));
        self.in_grace()
            && !self.outdated.contains(name)
            && members.any(|member| member.link != Link::Disconnected && !member.units.contains_key(&id))
    }

    pub(super) fn is_being_applied(&self, name: &BindingName) -> bool {
        self.resolver.placement(name).zip(self.units.get(name)).is_some_and(|(placement, unit)| {
            self.destination_facts(placement, unit).any(|destination| destination.is_applying())
        })
    }

    fn destination_facts<'a>(
        &'a self,
        placement: &'a Placement,
        unit: &'a BindingUnit,
    ) -> impl Iterator<Item = DestinationFacts<'a>> + use<'a> {
        placement.destinations.iter().filter_map(move |cluster| {
            let member = self.fleet.members.get(cluster)?;
            let offered = unit.directive(cluster).unit.as_ref().map(|unit| unit.digest());
            Some(DestinationFacts {
                name: cluster,
                connected: member.link != Link::Disconnected,
                offered: offered.is_some(),
                report: member
                    .units
                    .get(&unit.id)
                    .filter(|report| offered.is_none_or(|digest| digest == report.digest)),
            })
        })
    }

    /// `None` while the unit is loading, which is too short a state to report.
    fn facts(&self, name: &BindingName, truncated: bool) -> Option<Facts<'_>> {
        let (placement, unit) =
            (self.resolver.placement(name)?, self.units.get(name).filter(|unit| !unit.loading)?);
        let policy = self.policies.get(name);
        let mut errors = match policy {
            Some(policy) => compile(policy).err().unwrap_or_default(),
            None => self
                .bindings
                .get(name)
                .and_then(fault)
                .into_iter()
                .chain(self.resolver.skipped_references(placement))
                .collect(),
        };
        errors.extend_from_slice(&unit.errors);
        let (missing_collectors, collector_errors) = self.collector_facts(name, placement)?;
        let mut remarks = [unit.remarks.clone(), self.return_errors(placement), collector_errors].concat();
        if self.is_kubestellars(name) {
            remarks.push(format!(
                "the Binding is still KubeStellar's, so it is not kept up to date; stop KubeStellar, then remove its \
                 finalizer {TRANSPORT_FINALIZER}"
            ));
        }
        if truncated {
            remarks.push(
                "the Binding is too large to store, so its lists are cut; all of it is delivered".into(),
            );
        }
        Some(Facts {
            errors,
            remarks,
            missing_collectors,
            deleting: policy.is_some_and(|policy| policy.deleting),
            objects: placement.objects.len(),
            destinations: self.destination_facts(placement, unit).collect(),
        })
    }
}

fn is_stored(wanted: &WantedSpec, binding: Option<&BindingRecord>) -> bool {
    binding.is_some_and(|binding| {
        binding.spec.as_ref().is_ok_and(|spec| wanted.is_stored(spec, &binding.annotations))
    })
}
