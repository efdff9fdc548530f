//! Compiles a policy and the Binding of the same name into the rule and options for what is delivered under that name.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use spokesync_api::{
    Adoption, BindingPolicySpec, BindingSpec, BindingStatus, RolloutStatus, names::annotation,
};

use super::{
    binding_spec::WantedSpec,
    resolve::Rule,
    unit::{BindingMode, BindingOptions},
};
use crate::{
    model::Record,
    rollout::{RolloutGate, Strategy},
};

/// KubeStellar's finalizers, which nobody else would take off once its controllers have stopped.
pub const POLICY_FINALIZER: &str = "bindingpolicy.kubestellar.io/kscontroller";
pub const TRANSPORT_FINALIZER: &str = "transport.kubestellar.io/object-cleanup";

pub type PolicyRecord = Record<BindingPolicySpec, BindingStatus>;
pub type BindingRecord = Record<BindingSpec, BindingStatus>;

/// The policy and the Binding of one name.
#[derive(Clone, Copy)]
pub struct Records<'a> {
    pub policy: Option<&'a PolicyRecord>,
    pub binding: Option<&'a BindingRecord>,
}

pub struct CompiledBinding {
    pub options: BindingOptions,
    /// Why the spec cannot be used.
    pub errors: Vec<String>,
    /// The policy's rollout strategy, if the policy has one and is valid.
    pub strategy: Option<Strategy>,
}

fn compile_policy(policy: &PolicyRecord) -> Result<(Rule, Option<Strategy>), Vec<String>> {
    let spec = policy.spec.as_ref().map_err(|error| vec![error.clone()])?;
    match (Rule::of_policy(spec), spec.rollout.as_ref().map(Strategy::compile).transpose()) {
        (_, Ok(Some(strategy))) if strategy.steps.iter().any(|step| !step.tests.is_empty()) => {
            Err(vec!["spec.rollout: a helmTest check needs a chart, which only a Delivery has".into()])
        }
        (Ok(rule), Ok(strategy)) => Ok((rule, strategy)),
        (rule, strategy) => Err(rule.err().into_iter().chain(strategy.err()).flatten().collect()),
    }
}

pub fn owning_policy(binding: &BindingRecord) -> Option<&OwnerReference> {
    binding.owners.iter().find(|owner| owner.kind == "BindingPolicy")
}

/// Why a Binding that has no policy cannot be delivered as written, or `None` if it can.
fn binding_fault(binding: &BindingRecord) -> Option<String> {
    if let Err(error) = &binding.spec {
        return Some(error.clone());
    }
    let mark = annotation::TRUNCATED;
    let is_cut = binding.annotations.contains_key(mark);
    is_cut.then(|| format!("its lists were cut; restore its policy, or complete them and remove {mark}"))
}

impl<'a> Records<'a> {
    /// Decides what is delivered under this name, or returns `None` if nothing is. `orphaned` is the last selection of
    /// a policy that was deleted without its Binding.
    pub fn compile(self, orphaned: Option<&WantedSpec>) -> Option<(Rule, CompiledBinding)> {
        let binding = self.binding.filter(|binding| !binding.deleting);
        let as_stored = || {
            let spec = binding.and_then(|binding| binding.spec.as_ref().ok());
            Rule::of_binding(spec.unwrap_or(&BindingSpec::default()))
        };
        let mut strategy = None;
        let mut errors = Vec::new();
        if self.policy.is_none()
            && let Some(fault) = self.binding.and_then(binding_fault)
        {
            errors.push(fault);
        }
        let (rule, mode) = match (self.policy.map(compile_policy), orphaned, binding) {
            (Some(Ok((rule, policy_strategy))), ..) => {
                strategy = policy_strategy;
                (rule, BindingMode::Live)
            }
            (Some(Err(policy_errors)), ..) => {
                errors = policy_errors;
                (as_stored(), BindingMode::Unusable)
            }
            (None, Some(orphaned), _) => (Rule::of_binding(&orphaned.spec), BindingMode::Frozen),
            (None, None, Some(_)) if !errors.is_empty() => (as_stored(), BindingMode::Unusable),
            // The policy is gone, but the unit is withdrawn only when the Binding has gone too. Until then this may be
            // a `kubectl delete --cascade=orphan` whose events have arrived in the wrong order.
            (None, None, Some(binding)) if owning_policy(binding).is_some() => {
                (as_stored(), BindingMode::Frozen)
            }
            (None, None, Some(_)) => (as_stored(), BindingMode::Live),
            (None, None, None) => return None,
        };

        let (owner_uid, annotations) = match (self.policy, binding) {
            (Some(policy), _) => (policy.uid.as_str(), Some(&policy.annotations)),
            (None, Some(binding)) => {
                (owning_policy(binding).map_or(&*binding.uid, |owner| &owner.uid), Some(&binding.annotations))
            }
            (None, None) => ("", None),
        };
        let error_scope = annotations.and_then(|annotations| annotations.get(annotation::TEMPLATE_ERRORS));
        let options = BindingOptions {
            mode,
            isolates_errors: error_scope.is_some_and(|scope| scope == "cluster"),
            owns: self.spec().is_some_and(|spec| spec.adoption == Adoption::Own),
            owner_uid: owner_uid.into(),
        };
        Some((rule, CompiledBinding { options, errors, strategy }))
    }

    fn spec(self) -> Option<&'a BindingPolicySpec> {
        self.policy?.spec.as_ref().ok()
    }

    pub fn stored_rollout(self) -> Option<&'a RolloutStatus> {
        self.policy?.status.as_ref()?.rollout.as_ref()
    }

    /// The gate that the policy's stored `status.rollout` defines, or `None` if the policy has no `spec.rollout`.
    pub fn gate(self, salt: &str) -> Option<RolloutGate> {
        self.spec()?.rollout.as_ref()?;
        Some(RolloutGate { stored: self.stored_rollout().cloned(), salt: salt.into() })
    }

    /// Whether KubeStellar's transport controller still manages the Binding, and so would act on any edit that this hub
    /// makes to it.
    pub fn is_kubestellars(self) -> bool {
        self.binding.is_some_and(|binding| !binding.deleting && binding.has_finalizer(TRANSPORT_FINALIZER))
    }
}
