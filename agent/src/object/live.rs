//! An object on the cluster, reduced to the facts that the agent's decisions depend on.

use std::collections::BTreeMap;

use bytes::Bytes;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use serde::Deserialize;
use serde_json::{Value, json, value::RawValue};
use spokesync_api::{
    marks::Marks,
    names::{FIELD_MANAGER, annotation},
};
use spokesync_expression::readiness::{Readiness, Rule};
use spokesync_proto::{Digest, Manifest, ObjectKey, UnitId};
use spokesync_runtime::{Identity, RawObject, identity, special::is_an_operators_finalizer};

use super::{Clue, Stamps, drift, health};

#[derive(Debug)]
pub struct Live {
    pub uid: String,
    pub resource_version: String,
    pub generation: i64,
    pub deleting: bool,
    pub finalizers: Vec<String>,
    /// Someone on the cluster has asked the agent to leave the object alone, with spokesync's suspend annotation.
    pub suspended: bool,
    /// The key of the Flux label or annotation with which someone on the cluster has asked that the object be left
    /// alone.
    pub excluded_by: Option<&'static str>,
    /// A label or annotation on the object, such as another tool's, allows it to be deleted and created again.
    pub allows_replacement: bool,
    /// The object's `spec.replicas` is not the usual default of one.
    pub is_scaled: bool,
    /// Whether the object has run successfully, or `None` for a Job or Pod that has yet to end.
    pub outcome: Option<bool>,
    pub origin: Origin,
    /// The digest of the content that was last applied for this hub.
    pub stamp: Option<Digest>,
    /// The tenant as whom the object was last applied.
    pub applied_as: Identity,
    /// The unit whose content was last written to the object.
    pub unit: Option<UnitId>,
    /// The object was made by a tool that spokesync has replaced.
    pub is_inherited: bool,
    /// The Helm release that the object belongs to, as `namespace/name`.
    pub helm_release: Option<String>,
    /// Whether the object's labels and annotations allow pruning, or `None` if they do not say.
    pub prune: Option<bool>,
    /// A digest that stays the same for as long as nobody touches a field of ours.
    pub fingerprint: Digest,
    /// The object's `status` as JSON. It is empty if the object has no status.
    pub status: Bytes,
    /// Why the object is not ready, or `None` if it is ready.
    pub ailment: Option<String>,
    /// The object will not become ready.
    pub has_failed: bool,
    /// Where more may be learned about the `ailment`.
    pub clue: Option<Box<Clue>>,
    /// The object's other owners, if the work agent of Open Cluster Management (OCM) is among its owners.
    pub owners_but_ocm: Option<Vec<OwnerReference>>,
    /// The whole object, which is kept only until it has been checked for drift.
    json: Option<Bytes>,
}

/// What can be proved about who created an object. Anyone can copy a label or an annotation, so a stamp counts only if
/// the API server records it as applied by our field manager.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Origin {
    Foreign,
    Adopted,
    Created,
}

#[derive(Default, Deserialize)]
struct Parts<'a> {
    #[serde(borrow)]
    metadata: Metadata<'a>,
    spec: Option<&'a RawValue>,
    status: Option<&'a RawValue>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Metadata<'a> {
    annotations: Option<BTreeMap<String, String>>,
    finalizers: Option<Vec<String>>,
    owner_references: Option<Vec<OwnerReference>>,
    #[serde(borrow)]
    managed_fields: Option<Vec<Manager<'a>>>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Manager<'a> {
    manager: String,
    operation: String,
    subresource: String,
    time: Option<String>,
    #[serde(borrow)]
    fields_v1: Option<&'a RawValue>,
}

impl<'a> Parts<'a> {
    /// Parses an object. If that fails, the result is empty: it proves nothing, and so the object counts as foreign.
    fn read(json: &'a [u8]) -> Self {
        serde_json::from_slice(json).unwrap_or_default()
    }

    fn our_fields(&self) -> &'a str {
        let mut managers = self.metadata.managed_fields.iter().flatten();
        let ours = managers
            .find(|m| m.manager == FIELD_MANAGER && m.operation == "Apply" && m.subresource.is_empty());
        ours.and_then(|ours| ours.fields_v1).map_or("{}", RawValue::get)
    }

    fn ailment(&self, key: &ObjectKey, generation: i64) -> Option<(String, Option<Clue>)> {
        // A CRD's spec is large, and says nothing of its health.
        let spec = if key.kind.is_crd() { None } else { parse(self.spec) };
        let metadata = json!({"generation": (generation > 0).then_some(generation)});
        let mut object = json!({"metadata": metadata, "spec": spec, "status": parse(self.status)});
        let is_authored = |field: &str| {
            let fields: Value = serde_json::from_str(self.our_fields()).unwrap_or_default();
            fields["f:spec"].get(format!("f:{field}")).is_some()
        };
        let ailment = health::judge(&key.kind, &object, is_authored).err()?;
        object["metadata"]["annotations"] = json!(self.metadata.annotations);
        Some((ailment, Clue::of(key, &object)))
    }

    fn replicas(&self) -> Option<i64> {
        #[derive(Deserialize)]
        struct Spec {
            replicas: i64,
        }
        serde_json::from_str::<Spec>(self.spec?.get()).ok().map(|spec| spec.replicas)
    }

    fn owners_but_ocm(&self) -> Option<Vec<OwnerReference>> {
        let is_ocm = |owner: &OwnerReference| {
            owner.kind == "AppliedManifestWork"
                && owner.api_version.starts_with("work.open-cluster-management.io/")
        };
        let owners = self.metadata.owner_references.as_ref().filter(|owners| owners.iter().any(is_ocm))?;
        Some(owners.iter().filter(|owner| !is_ocm(owner)).cloned().collect())
    }

    /// Whether the object's labels and annotations allow pruning, if they say. Any value of the prune annotation but
    /// `enabled` forbids it, so that a misspelt value allows no deletion.
    fn prune(&self, marks: &Marks) -> Option<bool> {
        if marks.forbid_deletion() {
            return Some(false);
        }
        self.annotation(annotation::PRUNE).map(|word| word == "enabled")
    }

    fn annotation(&self, key: &str) -> Option<&str> {
        self.metadata.annotations.as_ref()?.get(key).map(String::as_str)
    }
}

fn parse(part: Option<&RawValue>) -> Option<Value> {
    serde_json::from_str(part?.get()).ok()
}

/// The metadata fields in a `fieldsV1`. Each member is named `f:<key>`.
fn owned_metadata(fields: &str) -> Value {
    #[derive(Deserialize)]
    struct Fields {
        #[serde(rename = "f:metadata")]
        metadata: Value,
    }
    serde_json::from_str::<Fields>(fields).map(|fields| fields.metadata).unwrap_or_default()
}

impl Live {
    pub fn read(key: &ObjectKey, object: &RawObject, hub_id: &str) -> Self {
        let parts = Parts::read(&object.json);
        let fields = parts.our_fields();
        let owned = owned_metadata(fields);
        let is_ours = |map: &str, key: &str| owned[map].get(format!("f:{key}")).is_some();
        let stamp = |key: &str| if is_ours("f:annotations", key) { parts.annotation(key) } else { None };
        // kubectl's last-applied copy of the whole object can be large, and `Marks` has no use for it.
        let annotations =
            parts.metadata.annotations.iter().flatten().filter(|(key, _)| *key != annotation::LAST_APPLIED);
        let annotations = annotations.map(|(key, value)| (key.clone(), value.clone())).collect();
        let marks = Marks { labels: object.labels.clone(), annotations };
        let origin = match stamp(annotation::CREATED_AS) {
            _ if stamp(annotation::HUB_ID) != Some(hub_id) => Origin::Foreign,
            None => Origin::Adopted,
            Some(created_as) if created_as == key.to_string() => Origin::Created,
            // This is a copy of one of our objects, made together with its `managedFields`.
            Some(_) => Origin::Foreign,
        };
        let digest = if origin == Origin::Foreign { None } else { stamp(annotation::DIGEST) };
        let (ailment, clue) = parts.ailment(key, object.generation).unzip();
        let outcome = health::outcome(&key.kind, || parse(parts.status).unwrap_or_default());
        Self {
            uid: object.uid.clone(),
            resource_version: object.resource_version.clone(),
            generation: object.generation,
            deleting: object.deleting,
            finalizers: parts.metadata.finalizers.clone().unwrap_or_default(),
            // A suspend annotation that we applied does not count. The hub could never take it back, as it stops all
            // writes.
            suspended: parts.annotation(annotation::SUSPEND) == Some("true")
                && stamp(annotation::SUSPEND).is_none(),
            excluded_by: marks
                .exclusion()
                .filter(|key| !is_ours("f:annotations", key) && !is_ours("f:labels", key)),
            allows_replacement: marks.allow_replacement() && stamp(annotation::REPLACE).is_none(),
            is_scaled: parts.replicas().is_some_and(|count| count != 1),
            outcome,
            origin,
            stamp: digest.and_then(|digest| digest.parse().ok()),
            applied_as: digest.and(stamp(annotation::APPLIED_AS)).and_then(identity),
            unit: digest.and(stamp(annotation::UNIT)).map(UnitId::from),
            is_inherited: parts.annotation(annotation::INHERITED_FROM).is_some(),
            helm_release: (parts.annotation(annotation::HELM_RELEASE_NAMESPACE))
                .zip(parts.annotation(annotation::HELM_RELEASE_NAME))
                .map(|(namespace, name)| format!("{namespace}/{name}")),
            prune: parts.prune(&marks),
            fingerprint: Digest::of_parts(
                [&*object.uid, digest.unwrap_or_default(), fields].map(str::as_bytes),
            ),
            // The bytes are copied, because a slice would keep a whole page of a list alive.
            status: parts
                .status
                .map(|status| Bytes::copy_from_slice(status.get().as_bytes()))
                .unwrap_or_default(),
            has_failed: ailment.is_some() && outcome == Some(false),
            ailment,
            clue: clue.flatten().map(Box::new),
            owners_but_ocm: parts.owners_but_ocm(),
            json: digest.map(|_| Bytes::copy_from_slice(&object.json)),
        }
    }

    /// The unit that an object names, whether or not that proves anything.
    pub fn named_unit(object: &RawObject) -> Option<UnitId> {
        Parts::read(&object.json).annotation(annotation::UNIT).map(UnitId::from)
    }

    pub fn needs_an_operator(&self, key: &ObjectKey) -> bool {
        self.finalizers.iter().any(|finalizer| is_an_operators_finalizer(key.kind.parts(), finalizer))
    }

    /// Judges the object's readiness by a user's rule, in place of the built-in rules.
    pub fn judged_by(self, rule: &Result<Rule, String>, key: &ObjectKey, object: &RawObject) -> Self {
        let readiness =
            rule.as_ref().map(|rule| rule.judge(&object.decode().unwrap_or_default(), key.kind.is_secret()));
        let (ailment, has_failed) = match readiness {
            Ok(Readiness::Ready) => (None, false),
            Ok(Readiness::NotYet(cause)) => (Some(cause), false),
            Ok(Readiness::Failed) => (Some("failedIf holds".into()), true),
            Err(error) => (Some(error.clone()), true),
        };
        let clue = self.clue.filter(|clue| matches!(**clue, Clue::Pods { .. }));
        Self { ailment, has_failed, clue, ..self }
    }

    /// Describes the drift, if some field of `manifest` has passed out of our ownership. It can check only once,
    /// because it then drops the object's body.
    pub fn take_drift(
        &mut self,
        manifest: &Manifest,
        stamps: &Stamps<'_>,
        ignored: &[String],
    ) -> Option<String> {
        let check = |json: Bytes| {
            let parts = Parts::read(&json);
            let owned = serde_json::from_str(parts.our_fields()).ok()?;
            let live = serde_json::from_slice(&json).ok()?;
            let others = parts.metadata.managed_fields.iter().flatten();
            let others =
                others.filter(|other| other.manager != FIELD_MANAGER && other.subresource != "status");
            let manager = others.max_by_key(|other| &other.time).map_or("someone", |other| &other.manager);
            let field = drift::first_lost(stamps.put_on(manifest)?, ignored, &owned, &live);
            Some(field.map(|field| format!("{manager} changes {field}")))
        };
        self.json.take().and_then(check).unwrap_or(Some("someone changes it".into()))
    }

    pub fn has_body(&self) -> bool {
        self.json.is_some()
    }

    pub fn forget_body(&mut self) {
        self.json = None;
    }
}

#[cfg(test)]
mod tests {
    use spokesync_proto::GroupKind;

    use super::*;

    fn origin(name: &str, hub_id: &str, manager: Value, created: bool) -> Origin {
        let mut annotations = json!({annotation::HUB_ID: hub_id});
        if created {
            annotations[annotation::CREATED_AS] = json!("ConfigMap/shop/a");
        }
        let object =
            json!({"metadata": {"name": name, "annotations": annotations, "managedFields": [manager]}});
        let key = GroupKind::new("", "ConfigMap").object("shop", name);
        Live::read(&key, &RawObject::parse(object.to_string()).unwrap(), "hub").origin
    }

    #[test]
    fn a_stamp_proves_something_only_where_we_applied_it() {
        let entry = |manager, operation| {
            let stamps = json!({"f:spokesync.io/hub-id": {}, "f:spokesync.io/created-as": {}});
            json!({"manager": manager, "operation": operation, "fieldsV1": {"f:metadata": {"f:annotations": stamps}}})
        };
        let ours = || entry("spokesync", "Apply");
        assert_eq!(origin("a", "hub", ours(), true), Origin::Created);
        assert_eq!(origin("a", "hub", ours(), false), Origin::Adopted);
        assert_eq!(origin("a", "another hub", ours(), true), Origin::Foreign);
        assert_eq!(origin("copy", "hub", ours(), true), Origin::Foreign);
        assert_eq!(origin("a", "hub", entry("kubectl", "Apply"), true), Origin::Foreign);
        assert_eq!(origin("a", "hub", entry("spokesync", "Update"), true), Origin::Foreign);
    }
}
