//! Tables of the cases in which Kubernetes does not treat all objects alike. A kind is given as its group and its name.

use serde_json::Value;

type Kind<'a> = (&'a str, &'a str);

const ADMISSION: &str = "admissionregistration.k8s.io";
const RBAC: &str = "rbac.authorization.k8s.io";

/// A field that a controller on the cluster fills.
struct Filled {
    kind: Kind<'static>,
    /// The path of the field. `*` stands for each item of a list.
    path: &'static [&'static str],
    /// Whether the field is left to the controller, given the object and the field's value.
    when: fn(&Value, &Value) -> bool,
}

const FILLED: &[Filled] = &[
    Filled { kind: (RBAC, "ClusterRole"), path: &["rules"], when: is_aggregated },
    Filled { kind: (ADMISSION, "MutatingWebhookConfiguration"), path: WEBHOOK_CA, when: is_injected },
    Filled { kind: (ADMISSION, "ValidatingWebhookConfiguration"), path: WEBHOOK_CA, when: is_injected },
    Filled { kind: ("apiregistration.k8s.io", "APIService"), path: &["spec", "caBundle"], when: is_injected },
    Filled {
        kind: ("apiextensions.k8s.io", "CustomResourceDefinition"),
        path: &["spec", "conversion", "webhook", "clientConfig", "caBundle"],
        when: is_injected,
    },
    Filled { kind: ("", "PersistentVolumeClaim"), path: &["spec", "volumeName"], when: is_empty },
    Filled { kind: ("", "Service"), path: &["spec", "clusterIP"], when: is_empty },
    Filled { kind: ("", "ServiceAccount"), path: &["secrets"], when: is_empty },
    Filled { kind: ("", "ServiceAccount"), path: &["imagePullSecrets"], when: is_empty },
];

const WEBHOOK_CA: &[&str] = &["webhooks", "*", "clientConfig", "caBundle"];

/// Annotations that ask a controller for a `caBundle`.
const CA_REQUESTS: [&str; 4] = [
    "cert-manager.io/inject-ca-from",
    "cert-manager.io/inject-ca-from-secret",
    "cert-manager.io/inject-apiserver-ca",
    "service.beta.openshift.io/inject-cabundle",
];

/// The phrases with which the API server's validations say that a field is immutable.
const IMMUTABLE: [&str; 14] = [
    "immutable",
    "may not change",
    "cannot change",
    "may not be changed",
    "cannot be changed",
    "may not be updated",
    "cannot be updated",
    "cannot update",
    "may not update",
    "may not modify",
    "may not be modified",
    "may not add or remove",
    "may not remove or update",
    "may not be removed",
];

/// The prefixes of the finalizers that Kubernetes' own controllers remove.
const BUILT_IN_FINALIZERS: [&str; 5] =
    ["kubernetes.io/", "networking.k8s.io/", "resource.kubernetes.io/", "foregroundDeletion", "orphan"];

/// The kinds of autoscaler, each with the kind that it scales if its `spec.scaleTargetRef` names none.
const AUTOSCALERS: [(Kind<'static>, Kind<'static>); 2] = [
    (("autoscaling", "HorizontalPodAutoscaler"), ("", "")),
    (("keda.sh", "ScaledObject"), ("apps", "Deployment")),
];

fn is_aggregated(role: &Value, _: &Value) -> bool {
    role["aggregationRule"].is_object()
}

fn is_empty(_: &Value, value: &Value) -> bool {
    value.is_null() || value == "" || value.as_array().is_some_and(Vec::is_empty)
}

/// Whether a `caBundle` is for a controller to inject. `Cg==`, a line break in base64, is the placeholder in
/// kubebuilder's templates.
fn is_injected(object: &Value, bundle: &Value) -> bool {
    let annotations = &object["metadata"]["annotations"];
    let asks_for_one = |key| annotations[key].as_str().is_some_and(|value| !["", "false"].contains(&value));
    is_empty(object, bundle) || bundle == "Cg==" || CA_REQUESTS.into_iter().any(asks_for_one)
}

/// Removes the fields that a controller on the cluster fills. Applying such a field would wipe what the controller has
/// written.
pub fn leave_to_controllers(kind: Kind<'_>, object: &mut Value) {
    for filled in FILLED.iter().filter(|filled| filled.kind == kind) {
        let Some((name, path)) = filled.path.split_last() else { continue };
        for parent in pointers(object, path) {
            let value = object.pointer(&parent).and_then(|parent| parent.get(name));
            if value.is_some_and(|value| (filled.when)(object, value))
                && let Some(Value::Object(members)) = object.pointer_mut(&parent)
            {
                members.remove(*name);
            }
        }
    }
}

fn pointers(object: &Value, path: &[&str]) -> Vec<String> {
    path.iter().fold(vec![String::new()], |parents, step| {
        let children = |parent: String| match object.pointer(&parent) {
            Some(Value::Array(items)) => (0..items.len()).map(|index| format!("{parent}/{index}")).collect(),
            _ => vec![format!("{parent}/{step}")],
        };
        parents.into_iter().flat_map(children).collect()
    })
}

pub(crate) fn says_immutable(message: &str) -> bool {
    // The rejected value comes first, and may hold any words.
    let verdict = message.rsplit_once("\": ").map_or(message, |(_, verdict)| verdict);
    [verdict, message.strip_prefix("Forbidden: ").unwrap_or_default()].iter().any(|text| {
        let text = text.to_lowercase();
        IMMUTABLE.iter().any(|phrase| text.contains(phrase))
            || text.contains("updates to ") && text.contains("forbidden")
    })
}

pub fn autoscaler_kinds() -> impl Iterator<Item = Kind<'static>> {
    AUTOSCALERS.into_iter().map(|(kind, _)| kind)
}

/// The kind and name of what an autoscaler scales.
pub fn scale_target<'a>(kind: Kind<'_>, object: &'a Value) -> Option<(Kind<'a>, &'a str)> {
    let (_, (usual_group, usual_kind)) =
        AUTOSCALERS.into_iter().find(|(autoscaler, _)| *autoscaler == kind)?;
    let field = |name: &str| object["spec"]["scaleTargetRef"][name].as_str();
    let group = field("apiVersion").map(|version| version.rsplit_once('/').map_or("", |(group, _)| group));
    Some(((group.unwrap_or(usual_group), field("kind").unwrap_or(usual_kind)), field("name")?))
}

/// Whether objects of this kind make the API server call a server that may run on the cluster.
pub fn calls_a_server((group, _): Kind<'_>) -> bool {
    group == ADMISSION
}

/// Whether an object of this kind keeps as many pods running as its `spec.replicas` says.
pub fn has_replicas(kind: Kind<'_>) -> bool {
    matches!(kind, ("apps", "Deployment" | "StatefulSet" | "ReplicaSet"))
}

pub fn may_run_an_operator(kind: Kind<'_>) -> bool {
    has_replicas(kind) || matches!(kind, ("apps", "DaemonSet") | ("", "Pod"))
}

pub fn may_be_part_of_an_operator((group, _): Kind<'_>) -> bool {
    !group.contains('.')
        || [ADMISSION, RBAC, "apiextensions.k8s.io", "apiregistration.k8s.io"].contains(&group)
}

/// Whether it takes an operator to remove this finalizer. A finalizer on an object that may itself be part of an
/// operator does not count, as it may be waiting for that operator's pods to end.
pub fn is_an_operators_finalizer(kind: Kind<'_>, finalizer: &str) -> bool {
    !may_be_part_of_an_operator(kind) && !BUILT_IN_FINALIZERS.iter().any(|start| finalizer.starts_with(start))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn left(kind: Kind<'_>, mut object: Value) -> Value {
        leave_to_controllers(kind, &mut object);
        object
    }

    #[test]
    fn a_bundle_is_left_out_only_if_it_is_a_placeholder_or_is_asked_for() {
        let kind = (ADMISSION, "MutatingWebhookConfiguration");
        let hooks = |bundles: &[Option<&str>]| {
            let config = |bundle: &Option<&str>| bundle.map_or(json!({}), |text| json!({"caBundle": text}));
            Value::from_iter(bundles.iter().map(|bundle| json!({"clientConfig": config(bundle)})))
        };
        let written = hooks(&[Some(""), Some("Y2E="), Some("Cg=="), None]);
        let kept = left(kind, json!({"webhooks": written}));
        assert_eq!(kept["webhooks"], hooks(&[None, Some("Y2E="), None, None]));
        let asking = json!({"metadata": {"annotations": {CA_REQUESTS[0]: "a/b"}}, "webhooks": written});
        assert_eq!(left(kind, asking)["webhooks"], hooks(&[None; 4]));
    }

    #[test]
    fn only_an_aggregated_role_loses_its_rules() {
        let role = json!({"rules": [{"verbs": ["get"]}]});
        assert_eq!(left((RBAC, "ClusterRole"), role.clone()), role);
        let aggregated = json!({"aggregationRule": {}, "rules": role["rules"]});
        assert_eq!(left((RBAC, "ClusterRole"), aggregated), json!({"aggregationRule": {}}));
    }

    #[test]
    fn a_value_that_sounds_like_a_verdict_is_none() {
        assert!(says_immutable("Forbidden: updates to parameters are forbidden."));
        assert!(says_immutable(r#"Invalid value: "a": field is immutable"#));
        assert!(says_immutable(r#"Forbidden: pod updates may not change fields other than: "Name": "c""#));
        assert!(!says_immutable(r#"Invalid value: "immutable!": must be a DNS label"#));
    }
}
