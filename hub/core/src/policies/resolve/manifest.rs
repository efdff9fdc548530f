//! From an object on the hub to the manifest that is delivered, before any CustomTransform or template.

use serde_json::Value;
use spokesync_api::names::annotation;
use spokesync_proto::{Manifest, ObjectKey};
use spokesync_runtime::ResourceType;

/// The object after the built-in transforms.
pub fn manifest(key: &ObjectKey, resource: &ResourceType, mut object: Value) -> Manifest {
    super::builtin::strip(&key.kind, &mut object);
    if let Some(object) = object.as_object_mut() {
        // The items of a list lack these, while watch events have them.
        object.insert("apiVersion".into(), resource.api_version().into());
        object.insert("kind".into(), resource.kind.as_str().into());
    }
    Manifest::new(key.clone(), &resource.version, &resource.plural, object)
}

/// Whether the object asks to have its templates expanded.
pub fn opts_in(object: &Value) -> bool {
    object["metadata"]["annotations"][annotation::EXPAND_TEMPLATES] == "true"
}
