//! The Kubernetes types that spokesync serves, from which its CRDs are generated.
//!
//! The doc comments on these types are what `kubectl explain` prints. The CRDs are the stable
//! interface; this Rust crate is internal to spokesync.

mod approval;
mod binding;
mod check;
mod cluster;
mod collector;
mod combined;
mod delivery;
mod facade;
mod history;
mod inspection;
pub mod marks;
pub mod names;
mod notifier;
mod package;
mod period;
mod policy;
mod reason;
mod report;
mod rollout;
mod selector;
mod sign_in;
mod source;
mod stage;
mod status;
mod steer;
mod tenant;
mod transform;

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::{
    CustomResourceDefinition, JSONSchemaProps,
};
use kube::CustomResourceExt;

pub use approval::*;
pub use binding::*;
pub use check::*;
pub use cluster::*;
pub use collector::*;
pub use combined::*;
pub use delivery::*;
pub use facade::*;
pub use history::*;
pub use inspection::*;
pub use notifier::*;
pub use package::*;
pub use period::*;
pub use policy::*;
pub use reason::*;
pub use report::*;
pub use rollout::*;
pub use selector::*;
pub use sign_in::*;
pub use source::*;
pub use stage::*;
pub use status::*;
pub use steer::*;
pub use tenant::*;
pub use transform::*;

const DNS_LABEL: &str = "^[a-z0-9]([-a-z0-9]*[a-z0-9])?$";

/// Whether a field's text is a template, to be expanded for each cluster.
pub fn is_template(text: &str) -> bool {
    text.contains("{{") || text.contains("{%")
}

/// Every CRD that the hub installs.
pub fn crds() -> Vec<CustomResourceDefinition> {
    let mut crds = vec![
        BindingPolicy::crd(),
        Binding::crd(),
        CustomTransform::crd(),
        StatusCollector::crd(),
        CombinedStatus::crd(),
        cluster::crd(),
        FleetReport::crd(),
    ];
    // The derive makes `spec` required, but in KubeStellar's API it is optional.
    for schema in crds.iter_mut().flat_map(schemas) {
        schema.required = None;
    }
    crds.extend([Source::crd(), Package::crd(), Delivery::crd(), Facade::crd(), TenantGrant::crd()]);
    crds.extend([Notifier::crd(), Approval::crd(), SignIn::crd()]);
    crds.extend([Inspection::crd(), LogInspection::crd(), ChangeInspection::crd()]);
    crds
}

fn schemas(crd: &mut CustomResourceDefinition) -> impl Iterator<Item = &mut JSONSchemaProps> {
    crd.spec.versions.iter_mut().filter_map(|version| version.schema.as_mut()?.open_api_v3_schema.as_mut())
}

fn is_zero(count: &i64) -> bool {
    *count == 0
}

fn is_false(value: &bool) -> bool {
    !value
}
