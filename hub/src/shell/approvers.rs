//! Has the API server vouch for the approver of each Approval. An admission policy refuses an Approval unless it names
//! the user who creates it, and that user has the verb `approve` on the owner.

use std::time::Duration;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use serde_json::{Value, json};
use spokesync_api::Approval;
use spokesync_runtime::{ApiError, Kube, Name, Patch, ResourceType};
use tokio::time::sleep;

const NAME: &str = "approvals.spokesync.io";
const WRONG_APPROVER: &str = "spec.approver must be the name of the user who creates the Approval";

fn resources() -> [ResourceType; 2] {
    [
        ("ValidatingAdmissionPolicy", "validatingadmissionpolicies"),
        ("ValidatingAdmissionPolicyBinding", "validatingadmissionpolicybindings"),
    ]
    .map(|(kind, plural)| ResourceType::new("admissionregistration.k8s.io", "v1", kind, plural))
}

fn specs() -> [Value; 2] {
    let may_approve = "authorizer.group(object.spec.owner.group).resource(object.spec.owner.resource)\
        .namespace(object.spec.owner.resource == 'bindingpolicies' && object.spec.owner.group == 'control.kubestellar.io' \
        ? '' : request.namespace).name(object.spec.owner.name).check('approve').allowed()";
    let rule = json!({"apiGroups": ["spokesync.io"], "apiVersions": ["*"], "operations": ["CREATE"], "resources": ["approvals"]});
    let policy = json!({
        "failurePolicy": "Fail",
        "matchConstraints": {"resourceRules": [rule]},
        "validations": [
            {"expression": "object.spec.approver == request.userInfo.username", "message": WRONG_APPROVER},
            {"expression": may_approve, "reason": "Forbidden", "message": "you lack the verb approve on the owner"},
        ],
    });
    [policy, json!({"policyName": NAME, "validationActions": ["Deny"]})]
}

/// Installs the policy and its binding. The hub works without them, but then no Approval counts.
pub async fn install(kube: &Kube) -> Result<(), ApiError> {
    for (resource, spec) in resources().into_iter().zip(specs()) {
        let object = json!({"apiVersion": resource.api_version(), "kind": resource.kind, "metadata": {"name": NAME}, "spec": spec});
        match kube.patch(&resource, &Name::global(NAME), Patch::Apply(object.to_string().into())).await {
            Err(error) if error.is_lasting() || error.is_not_found() => {
                tracing::warn!(%error, "cannot install the admission policy {NAME}, without which no approval counts");
                break;
            }
            result => drop(result?),
        }
    }
    Ok(())
}

/// Finds out whether an Approval that was created at this time has been checked. Returns why not, if it has not.
pub async fn vouch(kube: &Kube, namespace: &str, created: Option<Time>) -> Result<(), String> {
    let mut result = probe(kube, namespace, created.as_ref()).await;
    for _ in 0..10 {
        if result.is_ok() {
            break;
        }
        sleep(Duration::from_secs(1)).await;
        result = probe(kube, namespace, created.as_ref()).await;
    }
    let is_vouched = result.map_err(|error| format!("the hub cannot tell who has made it: {error}"))?;
    if is_vouched {
        return Ok(());
    }
    Err(format!(
        "the API server has not checked who made it, for want of the ValidatingAdmissionPolicy {NAME}; \
         the hub installs that when it starts, on Kubernetes 1.30 or later"
    ))
}

async fn probe(kube: &Kube, namespace: &str, created: Option<&Time>) -> Result<bool, ApiError> {
    for resource in resources() {
        let installed = kube.get(&resource, &Name::global(NAME)).await?.and_then(|object| object.created);
        if installed.as_ref().zip(created).is_none_or(|(installed, created)| created <= installed) {
            return Ok(false);
        }
    }
    let approvals = ResourceType::of::<Approval>();
    let forged = json!({
        "apiVersion": approvals.api_version(), "kind": approvals.kind, "metadata": {"generateName": "probe-"},
        "spec": {"owner": {"group": "", "resource": "", "name": "probe"}, "revision": 0, "digest": "", "step": "", "approver": ""},
    });
    match kube.check_creation(&approvals, namespace, forged.to_string().into()).await {
        Ok(()) => Ok(false),
        Err(error) if error.to_string().contains(WRONG_APPROVER) => Ok(true),
        Err(error) => Err(error),
    }
}
