//! From an object on the hub to the object that a cluster gets: built-in transforms, then
//! CustomTransforms, then templates.

mod builtin;
mod customizer;
mod properties;
mod render;
mod template;
mod transform;

pub use customizer::Customizer;
pub use properties::{Properties, Sources, Values};
pub use render::{Done, Form, Job};
use serde_json::Value;
use spokesync_proto::{Manifest, ObjectKey};
use spokesync_runtime::ResourceType;
pub use template::opts_in;
pub use transform::{Removal, compile};

/// What neither a transform nor a template may change.
const IDENTITY: [&str; 4] = ["/apiVersion", "/kind", "/metadata/namespace", "/metadata/name"];

/// The object after the built-in transforms.
pub fn manifest(key: &ObjectKey, resource: &ResourceType, mut object: Value) -> Manifest {
    builtin::strip(&key.kind, &mut object);
    if let Some(object) = object.as_object_mut() {
        // The items of a list lack these, while watch events have them.
        object.insert("apiVersion".into(), resource.api_version().into());
        object.insert("kind".into(), resource.kind.as_str().into());
    }
    Manifest::new(key.clone(), &resource.version, &resource.plural, object)
}
