//! Has the API server vouch for the user that an Approval or a SignIn names. For each kind, an admission policy refuses
//! an object that names anyone but its creator.

use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use serde_json::{Value, json};
use spokesync_api::{Approval, SignIn, names::annotation};
use spokesync_runtime::{ApiError, Kube, Name, Patch, ResourceType};
use tokio::time::sleep;

const WRONG_USER: &str = "must be the name of the user who creates the";
/// How long an API server may take to act on a new policy.
const LAG: Duration = Duration::from_secs(2);

/// A kind whose objects claim to come from a certain user.
#[derive(Clone, Copy)]
pub enum Claim {
    Approval,
    SignIn,
}

fn policy_resources() -> [ResourceType; 2] {
    [
        ("ValidatingAdmissionPolicy", "validatingadmissionpolicies"),
        ("ValidatingAdmissionPolicyBinding", "validatingadmissionpolicybindings"),
    ]
    .map(|(kind, plural)| ResourceType::new("admissionregistration.k8s.io", "v1", kind, plural))
}

/// The CEL for whether the creator of an Approval has a verb on its owner, or on a subresource of that.
fn may_on_owner(verb: &str, subresource: &str) -> String {
    format!(
        "authorizer.group(object.spec.owner.group).resource(object.spec.owner.resource).subresource('{subresource}')\
         .namespace(object.spec.owner.resource == 'bindingpolicies' && object.spec.owner.group == 'control.kubestellar.io' \
         ? '' : request.namespace).name(object.spec.owner.name).check('{verb}').allowed()"
    )
}

impl Claim {
    fn resource(self) -> ResourceType {
        match self {
            Self::Approval => ResourceType::of::<Approval>(),
            Self::SignIn => ResourceType::of::<SignIn>(),
        }
    }

    /// The name of the policy, and of its binding.
    fn policy_name(self) -> Name {
        Name::global(&self.resource().to_string())
    }

    fn validations(self) -> Value {
        match self {
            Self::Approval => {
                // The console approves for its users. Whoever may write the owner's status, as the hub does, could put
                // any approval there anyway.
                let is_relayed = format!(
                    "has(object.metadata.annotations) && '{}' in object.metadata.annotations && {}",
                    annotation::RELAYED_BY,
                    may_on_owner("patch", "status")
                );
                json!([
                    {
                        "expression": format!("object.spec.approver == request.userInfo.username || {is_relayed}"),
                        "message": format!("spec.approver {WRONG_USER} Approval"),
                    },
                    {
                        "expression": format!("{} || {is_relayed}", may_on_owner("approve", "")),
                        "reason": "Forbidden",
                        "message": "you lack the verb approve on the owner",
                    },
                ])
            }
            Self::SignIn => {
                let is_equal = |field: &str| {
                    format!(
                        "has(request.userInfo.{field}) ? has(object.spec.{field}) && object.spec.{field} == request.userInfo.{field} \
                         : !has(object.spec.{field}) || size(object.spec.{field}) == 0"
                    )
                };
                json!([
                    {
                        "expression": "object.spec.username == request.userInfo.username",
                        "message": format!("spec.username {WRONG_USER} SignIn"),
                    },
                    {"expression": is_equal("groups"), "message": "spec.groups must be those of the user"},
                    {"expression": is_equal("extra"), "message": "spec.extra must be that of the user"},
                ])
            }
        }
    }

    /// A spec that the policy must refuse.
    fn forgery(self) -> Value {
        match self {
            Self::Approval => json!({
                "owner": {"group": "", "resource": "", "name": "probe"}, "revision": 0, "digest": "", "step": "", "approver": "",
            }),
            Self::SignIn => json!({"username": ""}),
        }
    }

    /// Returns when the policy and its binding were created.
    async fn install(self, kube: &Kube) -> Result<Vec<Time>, ApiError> {
        let name = self.policy_name();
        let mut created = Vec::new();
        let rule = json!({
            "apiGroups": ["spokesync.io"], "apiVersions": ["*"], "operations": ["CREATE"], "resources": [self.resource().plural],
        });
        let specs = [
            json!({"failurePolicy": "Fail", "matchConstraints": {"resourceRules": [rule]}, "validations": self.validations()}),
            json!({"policyName": name.name, "validationActions": ["Deny"]}),
        ];
        for (resource, spec) in policy_resources().into_iter().zip(specs) {
            let object = json!({
                "apiVersion": resource.api_version(), "kind": resource.kind, "metadata": {"name": name.name}, "spec": spec,
            });
            match kube.patch(&resource, &name, Patch::Apply(object.to_string().into())).await {
                Err(error) if error.is_lasting() || error.is_not_found() => {
                    let kind = self.resource().kind;
                    tracing::warn!(%error, "cannot install the admission policy {name}, without which no {kind} counts");
                    break;
                }
                result => created.extend(result?.created),
            }
        }
        Ok(created)
    }

    /// Finds out whether an object that was created at this time has been checked. Returns why not, if it has not.
    pub async fn vouch(self, kube: &Kube, namespace: &str, created: Option<Time>) -> Result<(), String> {
        let mut result = self.probe(kube, namespace, created.as_ref()).await;
        for _ in 0..10 {
            if result.is_ok() {
                break;
            }
            sleep(Duration::from_secs(1)).await;
            result = self.probe(kube, namespace, created.as_ref()).await;
        }
        let is_vouched = result.map_err(|error| format!("the hub cannot tell who has made it: {error}"))?;
        if is_vouched {
            return Ok(());
        }
        Err(format!(
            "the API server has not checked who made it, for want of the ValidatingAdmissionPolicy {}; \
             the hub installs that when it starts, on Kubernetes 1.30 or later",
            self.policy_name()
        ))
    }

    async fn probe(self, kube: &Kube, namespace: &str, created: Option<&Time>) -> Result<bool, ApiError> {
        for resource in policy_resources() {
            let installed = kube.get(&resource, &self.policy_name()).await?.and_then(|object| object.created);
            if installed.zip(created).is_none_or(|(installed, created)| created.0 < installed.0 + LAG) {
                return Ok(false);
            }
        }
        let resource = self.resource();
        let forged = json!({
            "apiVersion": resource.api_version(), "kind": resource.kind, "metadata": {"generateName": "probe-"},
            "spec": self.forgery(),
        });
        match kube.check_creation(&resource, namespace, forged.to_string().into()).await {
            Ok(()) => Ok(false),
            Err(error) if error.to_string().contains(WRONG_USER) => Ok(true),
            Err(error) => Err(error),
        }
    }
}

/// Installs the policies and their bindings, and returns once they are old enough to count. The hub works without them,
/// but then no Approval or SignIn counts.
pub async fn install(kube: &Kube) -> Result<(), ApiError> {
    let created = [Claim::Approval.install(kube).await?, Claim::SignIn.install(kube).await?].concat();
    if let Some(newest) = created.into_iter().max() {
        let age = Duration::try_from(Timestamp::now().duration_since(newest.0)).unwrap_or_default();
        sleep(LAG.saturating_sub(age)).await;
    }
    Ok(())
}
