//! From policies and Bindings to rules, and from the outcome back to those objects.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use serde_json::{Value, json};
use spokesync_api::{
    Binding, BindingPolicy, BindingPolicySpec, BindingSpec, BindingStatus, names::annotation,
};
use spokesync_proto::{Digest, Unit, UnitId};
use spokesync_runtime::{Name, ResourceType};

use super::{Hub, Step, Write, records::Record};
use crate::{
    BindingName,
    fleet::Link,
    resolve::{Placement, Rule},
    rollout::Strategy,
    status::{
        binding_spec::{WantedSpec, new_binding, owners_patch, spec_patch},
        conditions::{DestinationFacts, Facts},
    },
    units::{BindingUnit, Standing, Terms},
};

/// KubeStellar's finalizers, which nobody else would take off once its controllers have stopped.
const POLICY_FINALIZER: &str = "bindingpolicy.kubestellar.io/kscontroller";
const TRANSPORT_FINALIZER: &str = "transport.kubestellar.io/object-cleanup";

type PolicyRecord = Record<BindingPolicySpec, BindingStatus>;
type BindingRecord = Record<BindingSpec, BindingStatus>;

fn compile(policy: &PolicyRecord) -> Result<(Rule, Option<Strategy>), Vec<String>> {
    let spec = policy.spec.as_ref().map_err(|error| vec![error.clone()])?;
    match (Rule::of_policy(spec), spec.rollout.as_ref().map(Strategy::compile).transpose()) {
        (Ok(rule), Ok(strategy)) => Ok((rule, strategy)),
        (rule, strategy) => Err(rule.err().into_iter().chain(strategy.err()).flatten().collect()),
    }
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
        self.update_bequest(name);
        let binding = self.bindings.get(name).filter(|binding| !binding.deleting);
        let as_stored = || {
            let spec = binding.and_then(|binding| binding.spec.as_ref().ok());
            Some(Rule::of_binding(spec.unwrap_or(&BindingSpec::default())))
        };
        let policy = self.policies.get(name);
        let compiled = policy.map(compile);
        let strategy = compiled.as_ref().and_then(|compiled| compiled.as_ref().ok()?.1.clone());
        let (rule, standing) = match (compiled, binding, self.bequest(name)) {
            (Some(Ok((rule, _))), ..) => (Some(rule), Standing::Live),
            (Some(Err(_)), ..) => (as_stored(), Standing::Unusable),
            (None, _, Some(bequest)) => (Some(Rule::of_binding(&bequest.spec)), Standing::Frozen),
            (None, Some(binding), None) if fault(binding).is_some() => (as_stored(), Standing::Unusable),
            // The unit is withdrawn when the Binding has gone too. Until then this may be
            // `kubectl delete --cascade=orphan`, seen in the wrong order.
            (None, Some(binding), None) if owning_policy(binding).is_some() => {
                (as_stored(), Standing::Frozen)
            }
            (None, Some(_), None) => (as_stored(), Standing::Live),
            (None, None, None) => (None, Standing::Live),
        };
        let owner = policy.map(|policy| (&policy.uid, &policy.annotations));
        let owner =
            owner.or(binding.map(|b| (owning_policy(b).map_or(&b.uid, |owner| &owner.uid), &b.annotations)));
        let terms = owner.map(|(uid, annotations)| Terms {
            standing,
            isolates_errors: annotations
                .get(annotation::TEMPLATE_ERRORS)
                .is_some_and(|value| value == "cluster"),
            owns: policy.is_some_and(|policy| {
                policy.spec.as_ref().is_ok_and(|spec| spec.adoption == spokesync_api::Adoption::Own)
            }),
            owner_uid: uid.clone(),
        });
        let terms = terms.or((standing != Standing::Live).then(|| Terms { standing, ..Terms::default() }));
        self.resolver.set_rule(name, rule);
        self.strategies.remove(name);
        self.strategies.extend(strategy.map(|strategy| (name.clone(), strategy)));
        self.follow_policy_rollout(name);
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
        if let Some(bequest) = self.bequest(name) {
            return Some(match stored {
                Some(stored) => stored.write::<Binding>([Step::Merge(spec_patch(bequest, Value::Null))]),
                None => create(name, vec![Step::Create(new_binding(name, Some(bequest), Value::Null))]),
            });
        }
        let Some(policy) = policy else {
            let stored = stored?;
            let step = match owning_policy(stored) {
                Some(_) => Some(Step::Delete),
                None => {
                    let status = self.binding_facts(name, false)?.status(
                        stored.generation,
                        stored.status.as_ref(),
                        self.now.wall,
                    );
                    self.status_step(name, stored, status)
                }
            };
            return Some(stored.write::<Binding>(step));
        };
        // While the policy is being deleted, the garbage collector has a say in the Binding.
        if self.units.get(name)?.loading || policy.deleting {
            return None;
        }
        let (wanted, owners) = (self.wanted_spec(name), [owner_reference(policy)]);
        let truncated = wanted.as_ref().is_some_and(|wanted| wanted.truncated);
        let Some(stored) = stored else {
            let status = json!(self.binding_facts(name, truncated)?.status(1, None, self.now.wall));
            let object = new_binding(name, wanted.as_ref(), json!(owners));
            return Some(create(
                name,
                vec![Step::Create(object), Step::Status { status, subresource: true }],
            ));
        };

        let outdated = wanted.filter(|wanted| !is_stored(wanted, Some(stored)));
        let edit = match &outdated {
            Some(wanted) => Some(spec_patch(wanted, json!(owners))),
            None => (stored.owners != owners).then(|| owners_patch(json!(owners))),
        };
        let generation = stored.generation
            + i64::from(outdated.is_some_and(|wanted| stored.spec.as_ref() != Ok(&wanted.spec)));
        let status =
            self.binding_facts(name, truncated)?.status(generation, stored.status.as_ref(), self.now.wall);
        let status = self.status_step(name, stored, status);
        Some(stored.write::<Binding>(edit.map(Step::Merge).into_iter().chain(status)))
    }

    /// Must come before each write about a policy, while the status of an earlier hub process may stand.
    pub(super) fn check_for_changes(&mut self, name: &BindingName) {
        let is_open = self.in_grace() && !self.outdated.contains(name) && self.policies.get(name).is_some();
        if is_open
            && self.units.get(name).is_some_and(|unit| !unit.loading)
            && self.wanted_spec(name).is_some_and(|wanted| !is_stored(&wanted, self.bindings.get(name)))
        {
            self.outdated.insert(name.clone());
        }
    }

    pub(super) fn policy_write(&mut self, name: &BindingName) -> Option<Write> {
        let policy = self.policies.get(name)?;
        if let Some(step) = policy.drop_finalizer(POLICY_FINALIZER) {
            return Some(policy.write::<BindingPolicy>([step]));
        }
        self.units.get(name).filter(|unit| !unit.loading)?;
        let (rollout, policy) = (self.review_policy_rollout(name), self.policies.get(name)?);
        let truncated =
            self.bindings.get(name).is_some_and(|b| b.annotations.contains_key(annotation::TRUNCATED));
        // Without a rollout it has no digest, which would cost it a write for each edit.
        let facts =
            if rollout.is_some() { self.binding_facts(name, truncated) } else { self.facts(name, truncated) };
        let status = Facts { rollout: rollout.as_ref(), ..facts? }.status(
            policy.generation,
            policy.status.as_ref(),
            self.now.wall,
        );
        Some(policy.write::<BindingPolicy>(self.status_step(
            name,
            policy,
            BindingStatus { rollout, ..status },
        )))
    }

    /// `None` while the policy is invalid: its Binding then stays as it was.
    pub(super) fn wanted_spec(&self, name: &BindingName) -> Option<WantedSpec> {
        let placement = self
            .resolver
            .placement(name)
            .filter(|_| self.terms.get(name).is_some_and(|terms| terms.standing == Standing::Live))?;
        let digest = self.units.get(name)?.digest();
        Some(WantedSpec::new(placement, self.resolver.catalog(), digest, &self.settings.hub_id))
    }

    fn status_step<Spec: serde::de::DeserializeOwned + Default>(
        &self,
        name: &BindingName,
        record: &Record<Spec, BindingStatus>,
        status: BindingStatus,
    ) -> Option<Step> {
        let is_as_good = |stored: &BindingStatus| {
            stored.observed_generation == status.observed_generation
                && (stored.rollout == status.rollout
                    || status.rollout.iter().any(|rollout| rollout.undecided))
                && stored.errors == status.errors
                && stored.content_digest == status.content_digest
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

    pub(super) fn destination_facts<'a>(
        &'a self,
        placement: &'a Placement,
        unit: &'a BindingUnit,
    ) -> impl Iterator<Item = DestinationFacts<'a>> + use<'a> {
        let clearance = unit.id.as_binding().and_then(|name| self.policy_clearance(name));
        let facts =
            move |cluster| Some(unit.destination_facts(cluster, self.fleet.members.get(cluster)?, clearance));
        placement.destinations.iter().filter_map(facts)
    }

    pub(super) fn is_hand_made(&self, name: &str) -> bool {
        self.policies.get(name).is_none()
            && self.bindings.get(name).is_some_and(|b| owning_policy(b).is_none())
    }

    /// Why the Binding is not resolved in full.
    pub fn errors(&self, name: &str) -> Vec<String> {
        let mut errors = match self.policies.get(name) {
            Some(policy) => compile(policy).err().unwrap_or_default(),
            None => {
                let skipped = self
                    .resolver
                    .placement(name)
                    .map(|placement| self.resolver.skipped_references(placement));
                self.bindings
                    .get(name)
                    .and_then(fault)
                    .into_iter()
                    .chain(skipped.into_iter().flatten())
                    .collect()
            }
        };
        errors.extend(self.units.get(name).into_iter().flat_map(|unit| unit.errors.clone()));
        errors
    }

    /// Stands for what the Binding offers to each of its clusters. It is salted with the UIDs of its
    /// Secrets, so that only who can read those can test a guess at their values.
    pub fn content_digest(&self, name: &str) -> Option<String> {
        let (placement, unit) = (self.resolver.placement(name)?, self.units.get(name)?);
        let secrets = placement.objects.keys().filter(|key| key.kind.is_secret());
        let salt = secrets.filter_map(|key| Some(self.resolver.catalog().entry(key)?.uid.as_bytes()));
        let offered = |cluster| unit.directive(cluster).unit.as_ref().map(Unit::digest).unwrap_or_default();
        let offers = Vec::from_iter(placement.destinations.iter().map(|cluster| (cluster, offered(cluster))));
        let offers =
            offers.iter().flat_map(|(cluster, digest)| [cluster.as_str().as_bytes(), digest.as_bytes()]);
        let count = (placement.objects.len() as u64).to_be_bytes();
        Some(Digest::of_parts(salt.chain(offers).chain([&count[..]])).to_string())
    }

    /// What stays on clusters although, for a tenant's sake, it is no longer sent.
    fn tenancy_remarks(&self, placement: &Placement, id: &UnitId) -> impl Iterator<Item = String> {
        let report = |cluster| self.fleet.members.get(cluster)?.units.get(id);
        let is_kept = |_: &_| placement.destinations.iter().filter_map(report).any(|report| report.removing);
        let object = placement.guarded.first().filter(is_kept).map(|key| {
        format!(
            "{key} is in a namespace that is or was a tenant's, so it is no longer delivered, and clusters keep \
             it; list {} under namespaces, or stop selecting it",
            key.namespace
        )
    });
        let cluster = placement.withheld.iter().find(|cluster| report(cluster).is_some()).map(|cluster| {
        format!(
            "a tenant has enrolled {cluster}, so it gets no change and keeps what it has; select it by {}, or exclude it",
            spokesync_api::names::label::OWNER_NAMESPACE
        )
    });
        object.into_iter().chain(cluster)
    }

    fn binding_facts(&self, name: &BindingName, truncated: bool) -> Option<Facts<'_>> {
        Some(Facts { content_digest: self.content_digest(name)?, ..self.facts(name, truncated)? })
    }

    /// `None` while the unit is loading, which is too short a state to report.
    fn facts(&self, name: &BindingName, truncated: bool) -> Option<Facts<'_>> {
        let (placement, unit) =
            (self.resolver.placement(name)?, self.units.get(name).filter(|unit| !unit.loading)?);
        let (missing_collectors, collector_errors) = self.collector_facts(name, placement)?;
        let mut remarks = [
            unit.remarks.clone(),
            self.unknown_resources(name),
            self.return_errors(placement),
            collector_errors,
        ]
        .concat();
        if self.is_kubestellars(name) {
            remarks.push(format!(
                "the Binding is still KubeStellar's, so it is not kept up to date; stop KubeStellar, then remove its \
                 finalizer {TRANSPORT_FINALIZER}"
            ));
        }
        remarks.extend(self.tenancy_remarks(placement, &unit.id));
        if truncated {
            remarks.push(
                "the Binding is too large to store, so its lists are cut; all of it is delivered".into(),
            );
        }
        Some(Facts {
            errors: self.errors(name),
            remarks,
            missing_collectors,
            deleting: self.policies.get(name).is_some_and(|policy| policy.deleting),
            objects: placement.objects.len(),
            content_digest: String::new(),
            destinations: self.destination_facts(placement, unit).collect(),
            leaving: self
                .leaving
                .get(name)
                .into_iter()
                .flatten()
                .filter(|cluster| self.is_connected(cluster))
                .count(),
            rollout: self.policy_clearance(name).and_then(|clearance| clearance.stored),
        })
    }
}

fn create(name: &str, steps: Vec<Step>) -> Write {
    Write::create(ResourceType::of::<Binding>(), Name::global(name), steps)
}

fn is_stored(wanted: &WantedSpec, binding: Option<&BindingRecord>) -> bool {
    binding.is_some_and(|binding| {
        binding.spec.as_ref().is_ok_and(|spec| wanted.is_stored(spec, &binding.annotations))
    })
}
