//! The CombinedStatus object of one object and Binding.

use serde_json::{Value, json};
use spokesync_api::{
    CollectorResult, CombinedStatus,
    names::{REPORT_NAMESPACE, is_label_value},
};
use spokesync_proto::{Digest, ObjectKey};
use spokesync_runtime::{Name, RawObject, ResourceType};

use super::combine::Subject;
use crate::model::{BindingName, status_digest};

pub fn combined_name(key: &ObjectKey, object_uid: &str, owner_uid: &str) -> Name {
    let namespace = if key.namespace.is_empty() { REPORT_NAMESPACE } else { &key.namespace };
    Name::new(namespace, &format!("{object_uid}.{owner_uid}"))
}

/// All the fields of a CombinedStatus that the hub decides, as a merge patch.
pub fn combined_content(
    (key, binding): &Subject,
    resource: &ResourceType,
    uid: &str,
    results: Vec<CollectorResult>,
) -> Value {
    let owner =
        json!({"apiVersion": resource.api_version(), "kind": resource.kind, "name": key.name, "uid": uid});
    let mut content = json!({"metadata": {"ownerReferences": [owner]}, "results": (!results.is_empty()).then_some(results)});
    let values = [&*resource.group, &resource.plural, &key.namespace, &key.name, binding];
    for ((label, _), value) in CombinedStatus::SUBJECT_LABELS.into_iter().zip(values) {
        content["metadata"][if is_label_value(value) { "labels" } else { "annotations" }][label] =
            value.into();
    }
    content
}

/// The digest of the fields that the hub decides. It is the same for the result of `combined_content` and for a stored
/// object with that content, whatever others have added to the object.
pub fn combined_digest(object: &Value) -> Digest {
    let metadata = &object["metadata"];
    let subject = CombinedStatus::SUBJECT_LABELS.map(|(label, _)| subject_value(metadata, label));
    let results = object.get("results").filter(|results| !results.is_null()).cloned().unwrap_or(json!([]));
    status_digest(Some(&json!([subject, metadata["ownerReferences"], results])))
}

fn subject_value<'a>(metadata: &'a Value, label: &str) -> Option<&'a str> {
    metadata["labels"][label].as_str().or(metadata["annotations"][label].as_str())
}

/// What the hub caches of a stored CombinedStatus.
pub struct StoredCombined {
    pub uid: String,
    pub resource_version: String,
    pub digest: Digest,
    /// The Binding that the CombinedStatus belongs to. It is `None` if no hub made the object, or if the object is
    /// being deleted.
    pub binding: Option<BindingName>,
}

impl StoredCombined {
    pub fn new(object: RawObject) -> Self {
        let json: Value = object.decode().unwrap_or_default();
        let [.., (binding_label, _)] = CombinedStatus::SUBJECT_LABELS;
        let binding = if object.deleting {
            None
        } else {
            subject_value(&json["metadata"], binding_label).map(Into::into)
        };
        Self {
            uid: object.uid,
            resource_version: object.resource_version,
            digest: combined_digest(&json),
            binding,
        }
    }
}

#[cfg(test)]
mod tests {
    use spokesync_proto::GroupKind;

    use super::*;
    use crate::model::testing::yaml;

    #[test]
    fn what_cannot_be_a_label_is_an_annotation() {
        let resource = ResourceType::new("rbac.authorization.k8s.io", "v1", "ClusterRole", "clusterroles");
        let key = GroupKind::new(&resource.group, &resource.kind).object("", "system:a");
        assert_eq!(combined_name(&key, "u", "p"), Name::new("kubestellar-report", "u.p"));
        let expected: Value = yaml(
            "{ownerReferences: [{apiVersion: rbac.authorization.k8s.io/v1, kind: ClusterRole, name: 'system:a', uid: u}],
              annotations: {status.kubestellar.io/name: 'system:a'},
              labels: {status.kubestellar.io/api-group: rbac.authorization.k8s.io, status.kubestellar.io/resource: clusterroles,
                       status.kubestellar.io/namespace: '', status.kubestellar.io/binding-policy: p}}",
        );
        assert_eq!(combined_content(&(key, "p".into()), &resource, "u", Vec::new())["metadata"], expected);
    }
}
