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
    resolve::Rule,
    status::{
        binding_spec::WantedSpec,
        conditions::{DestinationFacts, Facts},
    },
};

type PolicyRecord = Record<BindingPolicySpec, BindingStatus>;
type BindingRecord = Record<BindingSpec, BindingStatus>;

fn compile(policy: &PolicyRecord) -> Result<Rule, Vec<String>> {
    policy.spec.as_ref().map_err(|error| vec![error.clone()]).and_then(Rule::of_policy)
}

fn is_owned_by_a_policy(binding: &BindingRecord) -> bool {
    binding.owners.iter().any(|owner| owner.kind == "BindingPolicy")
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
        let (rule, frozen) = match (self.policies.get(name).map(compile), binding) {
            (Some(Ok(rule)), _) => (Some(rule), false),
            (Some(Err(_)), _) => (as_stored(), true),
            // The unit is withdrawn when the Binding has gone too. Until then this may be
            // `kubectl delete --cascade=orphan`, seen in the wrong order.
            (None, Some(_)) => (as_stored(), true),
            (None, None) => (None, false),
        };
        self.resolver.set_rule(name, rule);
        if if frozen { self.frozen.insert(name.clone()) } else { self.frozen.remove(name) } {
            self.pending.all_pictures = true;
            self.pending.units.insert(name.clone());
        }
        self.mark_status(name);
    }

    pub(super) fn binding_write(&mut self, name: &BindingName) -> Option<Write> {
        let (policy, stored) = (self.policies.get(name), self.bindings.get(name));
        let Some(policy) = policy else {
            let orphan = stored.filter(|binding| is_owned_by_a_policy(binding) && !binding.deleting)?;
            return Some(orphan.write::<Binding>([Step::Delete]));
        };
        // While either is being deleted, the garbage collector has a say in the Binding.
        if self.units.get(name)?.loading || policy.deleting || stored.is_some_and(|binding| binding.deleting)
        {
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
        let truncated =
            self.bindings.get(name).is_some_and(|b| b.annotations.contains_key(annotation::TRUNCATED));
        let facts = self.facts(name, truncated)?;
        Some(policy.write::<BindingPolicy>(self.status_step(name, policy, policy.generation, facts)))
    }

    /// `None` while the policy is invalid: its Binding then stays as it was.
    fn wanted_spec(&self, name: &BindingName) -> Option<WantedSpec> {
        let placement = self.resolver.placement(name).filter(|_| !self.frozen.contains(name))?;
        let digest = self.units.get(name)?.unit().digest();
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

    /// `None` while the unit is loading, which is too short a state to report.
    fn facts(&self, name: &BindingName, truncated: bool) -> Option<Facts<'_>> {
        let (placement, unit) =
            (self.resolver.placement(name)?, self.units.get(name).filter(|unit| !unit.loading)?);
        let policy = self.policies.get(name);
        let (id, offered) = (UnitId::binding(name), unit.directive.unit.as_ref().map(|unit| unit.digest()));
        let destinations = placement.destinations.iter().filter_map(|cluster| {
            let member = self.fleet.members.get(cluster)?;
            Some(DestinationFacts {
                name: cluster,
                connected: member.link != Link::Disconnected,
                offered: offered.is_some(),
                report: member
                    .units
                    .get(&id)
                    .filter(|report| offered.is_none_or(|digest| digest == report.digest)),
            })
        });

        let mut errors = policy.and_then(|policy| compile(policy).err()).unwrap_or_default();
        errors.extend_from_slice(&unit.errors);
        let mut remarks = self.return_errors(placement);
        if truncated {
            remarks.push(
                "the Binding is too large to store, so its lists are cut; all of it is delivered".into(),
            );
        }
        Some(Facts {
            errors,
            remarks,
            deleting: policy.is_some_and(|policy| policy.deleting),
            objects: placement.objects.len(),
            destinations: destinations.collect(),
        })
    }
}

fn is_stored(wanted: &WantedSpec, binding: Option<&BindingRecord>) -> bool {
    binding.is_some_and(|binding| {
        binding.spec.as_ref().is_ok_and(|spec| wanted.is_stored(spec, &binding.annotations))
    })
}
