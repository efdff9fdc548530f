use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::{DNS_LABEL, LocalReference, Target, delivery::free_form};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [{
    "rule": "[has(self.manifests), has(self.kustomize), has(self.helm), has(self.jinja), has(self.get), has(self.grpc)].exists_one(x, x)",
    "message": "give exactly one of manifests, kustomize, helm, jinja, get and grpc",
}]))]
pub struct Stage {
    /// Later stages find its outputs by this, so `get` and `grpc` need one. `stage0`, `stage1` and so on if it is not given.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub name: String,
    /// The Source of its files. Not needed for `inline`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub source_ref: Option<LocalReference>,
    /// YAML and JSON files.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub manifests: Option<Files>,
    /// What `kustomize build` makes of a folder.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub kustomize: Option<Kustomize>,
    /// What `helm template` makes of a chart.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub helm: Option<Helm>,
    /// A Jinja template that gives YAML.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub jinja: Option<Files>,
    /// Fields of one object, for the templates of later stages.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub get: Option<Get>,
    /// Objects or outputs from a service of your own.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub grpc: Option<Grpc>,
    /// Expand `${name}` in its objects, from the component's values.
    #[serde(default, skip_serializing_if = "crate::is_false")]
    pub substitute: bool,
    /// Applied to its objects, in order, by kustomize.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub patches: Vec<ObjectPatch>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Files {
    /// In the Source. For `manifests` it may be a folder, and is `.` if neither field is given.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub path: String,
    /// The text itself, instead.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub inline: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Kustomize {
    /// A folder in the Source; `.` if it is not given.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub path: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Helm {
    /// A chart's name, with a helm Source. Otherwise its folder in the Source.
    pub chart: String,
    /// With a helm Source: a range, of which the highest is taken. `*` if it is not given.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub version: String,
    /// The component's name if it is not given.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    #[schemars(length(max = 53))]
    pub release_name: String,
    /// Files in the chart, which are layered over its `values.yaml`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub values_files: Vec<String>,
    /// Jinja that gives YAML. The chart gets this instead of the component's values.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub values_template: String,
    /// What to do with the chart's folder `crds/`.
    #[serde(default)]
    pub crds: CrdPolicy,
    /// Leave out all hooks.
    #[serde(default, skip_serializing_if = "crate::is_false")]
    pub skip_hooks: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum CrdPolicy {
    #[default]
    Apply,
    CreateOnly,
    Skip,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ObjectPatch {
    /// A strategic merge patch, or a JSON 6902 patch, in YAML or JSON.
    pub patch: String,
    /// Which objects. A strategic merge patch can name its own instead.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub target: Option<Target>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Get {
    /// `Cluster` is the one that is delivered to. On the `Hub`, only the owner's namespace can be read.
    #[serde(default)]
    pub from: GetFrom,
    /// Such as `apps/v1`.
    #[schemars(length(max = 317), pattern("^([-.a-z0-9]+/)?[a-z0-9]+$"))]
    pub api_version: String,
    /// Such as `Deployment`.
    #[schemars(length(min = 1, max = 63))]
    pub kind: String,
    /// Jinja. If it is not given: the component's on a cluster, and the owner's on the hub.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub namespace: String,
    /// Jinja.
    pub name: String,
    /// Each is CEL over `self`, `metadata`, `spec`, `status` and `data`, and becomes `outputs.<stage>.<field>`.
    #[schemars(extend("minProperties" = 1, "maxProperties" = 32))]
    pub fields: BTreeMap<String, String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum GetFrom {
    #[default]
    Cluster,
    Hub,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Grpc {
    /// The Secret `spokesync-expander-<this>`, in the hub's namespace, has its address.
    #[schemars(length(max = 63), pattern(DNS_LABEL))]
    pub expander: String,
    /// It is passed on as it is.
    #[serde(default, skip_serializing_if = "Map::is_empty")]
    #[schemars(schema_with = "free_form")]
    pub config: Map<String, Value>,
}
