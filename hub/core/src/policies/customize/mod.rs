//! From a selected object to the object that one cluster gets: CustomTransforms, and then templates.

mod customizer;
mod render;
mod template;
mod transform;

pub use self::{
    customizer::{Customizer, Removals, Selections},
    render::{CustomizeDone, CustomizeJob, Form},
    transform::{Removal, compile_removals},
};

/// JSON pointers to the fields that identify an object, which neither a transform nor a template may change.
const IDENTITY: [&str; 4] = ["/apiVersion", "/kind", "/metadata/namespace", "/metadata/name"];
