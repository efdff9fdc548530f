//! What is sent to the API server for an object.

use serde_json::{Map, Value, json};
use spokesync_api::names::{annotation, label};
use spokesync_proto::{Manifest, UnitId};
use spokesync_runtime::special::leave_to_controllers;

use super::Retention;

/// No object has this resourceVersion. An apply that names it creates a missing object and
/// conflicts with an existing one, so the agent never takes another's object for its own creation.
const ONLY_IF_MISSING: &str = "9223372036854775807";

/// The annotations that the agent adds to each object, so that it needs no other record of which objects are ours.
pub struct Stamps<'a> {
    pub hub_id: &'a str,
    pub created: bool,
    pub identity: Option<&'a str>,
    pub unit: Option<&'a UnitId>,
}

/// The part of the manifest that the agent writes, which is all but the fields that are left to controllers.
pub fn content(manifest: &Manifest) -> Option<Value> {
    let mut object = serde_json::from_slice(manifest.json()).ok()?;
    leave_to_controllers(manifest.key.kind.parts(), &mut object);
    Some(object)
}

impl Stamps<'_> {
    /// Returns the manifest's content with our label and stamps, or `None` if the manifest is not an object with
    /// metadata.
    pub(super) fn put_on(&self, manifest: &Manifest) -> Option<Value> {
        let mut object = content(manifest)?;
        let metadata = object.get_mut("metadata")?.as_object_mut()?;
        let mut add = |map: &str, key: &str, value: String| {
            metadata.entry(map).or_insert(json!({})).as_object_mut()?.insert(key.into(), value.into());
            Some(())
        };
        add("labels", label::MANAGED, "true".into())?;
        add("annotations", annotation::DIGEST, manifest.digest().to_string())?;
        add("annotations", annotation::HUB_ID, self.hub_id.into())?;
        if self.created {
            add("annotations", annotation::CREATED_AS, manifest.key.to_string())?;
        }
        if let Some(user) = self.identity {
            add("annotations", annotation::APPLIED_AS, user.into())?;
        }
        if let Some(unit) = self.unit {
            add("annotations", annotation::UNIT, unit.to_string())?;
        }
        Some(object)
    }
}

/// The body of a server-side apply. With a `uid` it changes only the object with that UID, and without one it only
/// creates.
///
/// `kept` has JSON pointers to the fields that must stay as they are, and the live object to read them from. These
/// fields are sent with their present value, because an apply removes each field that its manager alone owned and
/// leaves out.
pub fn apply_body(
    manifest: &Manifest,
    stamps: &Stamps<'_>,
    uid: Option<&str>,
    kept: Option<(&[String], &Value)>,
) -> Option<Value> {
    let mut object = stamps.put_on(manifest)?;
    if let Some((pointers, live)) = kept {
        for pointer in pointers {
            copy_field(live, pointer, &mut object);
        }
        object["metadata"]["resourceVersion"] = live["metadata"]["resourceVersion"].clone();
    }
    match uid {
        Some(uid) => object["metadata"]["uid"] = uid.into(),
        None => object["metadata"]["resourceVersion"] = ONLY_IF_MISSING.into(),
    }
    Some(object)
}

fn copy_field(from: &Value, pointer: &str, to: &mut Value) {
    let Some((parent, name)) = pointer.rsplit_once('/') else { return };
    let name = name.replace("~1", "/").replace("~0", "~");
    match (to.pointer_mut(parent), from.pointer(pointer)) {
        (Some(Value::Object(members)), Some(value)) => drop(members.insert(name, value.clone())),
        (Some(Value::Object(members)), None) => drop(members.remove(&name)),
        (Some(list), Some(value)) => {
            if let Some(item) = list.pointer_mut(&format!("/{name}")) {
                *item = value.clone();
            }
        }
        _ => {}
    }
}

/// A merge patch that takes the stamps off the object, and labels it with the reason why it stays. The name of its unit
/// stays too, so that its owner's tree can show it. The patch applies only at this resourceVersion.
pub fn release_patch(resource_version: &str, why: Retention) -> Value {
    let stamps = annotation::STAMPS.iter().filter(|stamp| **stamp != annotation::UNIT);
    let stamps: Map<_, _> = stamps.map(|stamp| (stamp.to_string(), Value::Null)).collect();
    json!({"metadata": {"resourceVersion": resource_version, "labels": {label::MANAGED: why.label()}, "annotations": stamps}})
}

#[cfg(test)]
mod tests {
    use spokesync_proto::GroupKind;

    use super::*;

    fn body(object: Value, created: bool, uid: Option<&str>) -> Option<String> {
        let manifest =
            Manifest::new(GroupKind::new("", "ConfigMap").object("shop", "a"), "v1", "configmaps", object);
        apply_body(&manifest, &Stamps { hub_id: "hub", created, identity: None, unit: None }, uid, None)
            .map(|body| spokesync_runtime::to_yaml(&body))
    }

    #[test]
    fn an_apply_names_the_object_that_it_means_or_only_creates() {
        let metadata = |created, uid| {
            serde_json::from_str::<Value>(&body(json!({"metadata": {}}), created, uid).unwrap()).unwrap()["metadata"].take()
        };
        let creation = metadata(true, None);
        let adoption = metadata(false, Some("u"));
        assert_eq!(creation["resourceVersion"], ONLY_IF_MISSING);
        assert_eq!(creation["annotations"][annotation::CREATED_AS], "ConfigMap/shop/a");
        assert_eq!(adoption["uid"], "u");
        assert_eq!(adoption["annotations"].get(annotation::CREATED_AS), None);
    }

    #[test]
    fn a_manifest_of_the_wrong_shape_is_refused() {
        for object in [json!([]), json!({}), json!({"metadata": 1}), json!({"metadata": {"labels": []}})] {
            assert_eq!(body(object, true, None), None);
        }
    }

    #[test]
    fn every_character_survives_and_none_that_yaml_mistakes_is_left_raw() {
        let text: String = ('\0'..='\u{10100}').collect();
        let body = body(json!({"metadata": {}, "data": [text, 1.5, -7, null]}), true, None).unwrap();
        assert!(!body.contains(['\u{7f}', '\u{85}', '\u{2028}', '\u{ffff}']));
        assert_eq!(serde_json::from_str::<Value>(&body).unwrap()["data"], json!([text, 1.5, -7, null]));
    }
}
