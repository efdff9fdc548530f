use std::collections::BTreeMap;

use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de::Error};
use serde_json::{Map, Value};

use crate::{DNS_LABEL, LocalReference, Target, delivery::free_form};

/// One step in rendering a component. Set exactly one of `manifests`, `kustomize`, `helm`, `jinja`, `get` and `grpc`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [{
    "rule": "[has(self.manifests), has(self.kustomize), has(self.helm), has(self.jinja), has(self.get), has(self.grpc)].exists_one(x, x)",
    "message": "give exactly one of manifests, kustomize, helm, jinja, get and grpc",
}]))]
pub struct Stage {
    /// The stage's name, which must be unique among the stages. Later stages read its outputs as `outputs.<name>`, so a
    /// `get` or `grpc` stage must have one. The default is `stage0`, `stage1` and so on, by position.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub name: String,
    /// The Source that holds the stage's files or chart, in the namespace of the Delivery or Package. It is required
    /// unless the stage has `inline` text, and not allowed for `get` and `grpc`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub source_ref: Option<LocalReference>,
    /// Delivers the objects in plain YAML or JSON: either the `.yaml`, `.yml` and `.json` files under `path`, or the
    /// `inline` text.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub manifests: Option<Files>,
    /// Delivers the output of `kustomize build` for a folder of the Source. Remote bases, plugins, functions and
    /// `helmCharts` are refused.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub kustomize: Option<Kustomize>,
    /// Delivers a Helm chart, rendered for each cluster as `helm install` or `helm upgrade` would render it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub helm: Option<Helm>,
    /// Delivers the YAML that a Jinja template produces. The template can use `values`, `cluster`, `component`, `owner`
    /// and the `outputs` of earlier stages. An undefined name is an error.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub jinja: Option<Files>,
    /// Reads fields of one object on the cluster or the hub, for the templates of later stages. Those stages wait while
    /// the object or a field is missing, and are rendered again when a field changes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub get: Option<Get>,
    /// Calls an expander, which is a gRPC service that you run. It returns objects to deliver, or outputs for later
    /// stages.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub grpc: Option<Grpc>,
    /// If true, `${name}` in the stage's objects is replaced, as in Flux, by the component's top-level value of that
    /// name. `${CLUSTER_NAME}` gives the cluster's name. A variable that has no value and no default fails the render.
    #[serde(default, skip_serializing_if = "crate::is_false")]
    pub substitute: bool,
    /// Kustomize patches for the stage's objects. They are applied in order, before `substitute`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub patches: Vec<ObjectPatch>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Files {
    /// The path of a file in the Source. For `manifests` it can also be a folder, and the default is the Source's root.
    /// It can be a template that uses `cluster`. Do not set it together with `inline`.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub path: String,
    /// The text of the manifests or of the template, written here instead of in a Source. Do not set it together with
    /// `path`.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub inline: String,
    /// If true, a `manifests` stage reads only the files directly in its folder, as Argo CD does by default.
    #[serde(default, skip_serializing_if = "crate::is_false")]
    pub skip_subfolders: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Kustomize {
    /// The folder in the Source to build. The default is the Source's root. If the folder has no kustomization, one is
    /// generated that lists its files. It can be a template that uses `cluster`, such as `clusters/{{ cluster.name }}`.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub path: String,
    /// If true, `targetNamespace` is only for the objects that name no namespace, as in Argo CD. By default it replaces
    /// the namespace of all objects, as in Flux.
    #[serde(default, skip_serializing_if = "crate::is_false")]
    pub keep_namespaces: bool,
    /// Folders with kustomize components, relative to `path`. They are added to the kustomization's own.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub components: Vec<String>,
    /// Changes to container images. Each takes the place of the kustomization's own entry of the same name.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub images: Vec<ImageChange>,
    /// A prefix for the objects' names, in place of the kustomization's own.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub name_prefix: String,
    /// A suffix for the objects' names, in place of the kustomization's own.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub name_suffix: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ImageChange {
    /// The image to change, without its tag.
    pub name: String,
    /// The image's new name.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub new_name: String,
    /// The image's new tag.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub new_tag: String,
    /// A digest to pin the image to.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub digest: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Helm {
    /// The chart to render: its name if the Source is a Helm repository, and otherwise the path of its folder in the
    /// Source. It can be a template that uses `cluster`.
    pub chart: String,
    /// The chart's version or a range of versions, such as `^16`, if the Source is a Helm repository. The highest match
    /// is used, and the default is `*`. It can be a template that uses `cluster`. In a Package it must be an exact
    /// version.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub version: String,
    /// The name of the Helm release, of at most 53 characters. The default is the component's name. An existing release
    /// with this name in the same namespace is taken over. It can be a template that uses `cluster`.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    #[schemars(length(max = 512), pattern(r"^.{0,53}$|\{[{%]"))]
    pub release_name: String,
    /// Values files, each given as its path or as an object. They are merged in order over the chart's `values.yaml`,
    /// and the component's values override them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(schema_with = "paths_or_objects")]
    pub values_files: Vec<ValuesFile>,
    /// A Jinja template that produces this chart's values as YAML. If it is set, the chart gets its output instead of
    /// the component's values, which the template can read as `values`.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub values_template: String,
    /// What to do with the CRDs in the chart's `crds/` folder. `Apply`, the default, creates and updates them.
    /// `CreateOnly` creates them and never updates them, as Helm does. `Skip` leaves them out.
    #[serde(default)]
    pub crds: CrdPolicy,
    /// If true, none of the chart's hooks is run.
    #[serde(default, skip_serializing_if = "crate::is_false")]
    pub skip_hooks: bool,
}

/// A values file. A plain string stands for an object with only `path`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields, remote = "Self")]
pub struct ValuesFile {
    /// The file's path from the chart's folder, or from the root of the Source in `sourceRef`. It can be a template
    /// that uses `cluster`.
    pub path: String,
    /// The Source that has the file, in the Delivery's namespace. By default, the file is beside the chart.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub source_ref: Option<LocalReference>,
    /// If true, the file is skipped where it does not exist. By default, the render then fails.
    #[serde(default, skip_serializing_if = "crate::is_false")]
    pub optional: bool,
}

/// A file with only a path is written as that path, as clusters have stored digests of that form.
impl Serialize for ValuesFile {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if self.source_ref.is_none() && !self.optional {
            serializer.serialize_str(&self.path)
        } else {
            Self::serialize(self, serializer)
        }
    }
}

impl<'de> Deserialize<'de> for ValuesFile {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        match Value::deserialize(deserializer)? {
            Value::String(path) => Ok(Self { path, ..Self::default() }),
            object => {
                Self::deserialize(object).map_err(|error| D::Error::custom(format!("valuesFiles: {error}")))
            }
        }
    }
}

/// A CRD's schema can allow both a string and an object only by naming no type.
fn paths_or_objects(generator: &mut SchemaGenerator) -> Schema {
    let mut item = ValuesFile::json_schema(generator);
    item.remove("type");
    item.remove("additionalProperties");
    item.insert("x-kubernetes-preserve-unknown-fields".into(), true.into());
    schemars::json_schema!({"type": "array", "items": item})
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum CrdPolicy {
    #[default]
    Apply,
    CreateOnly,
    Skip,
}

/// A kustomize patch, and the objects that it applies to.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ObjectPatch {
    /// The text of a strategic merge patch or a JSON 6902 patch, in YAML or JSON.
    pub patch: String,
    /// Selects the objects to patch. It can be left out for a strategic merge patch that names its object. A target
    /// that matches nothing gives the warning `PatchUnused`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub target: Option<Target>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Get {
    /// Where to read the object. `Cluster`, the default, reads it on each cluster that is delivered to. `Hub` reads it
    /// on the hub, and only in the namespace of the Delivery or Facade instance.
    #[serde(default)]
    pub from: GetFrom,
    /// The API version of the object to read, such as `apps/v1`.
    #[schemars(length(max = 317), pattern("^([-.a-z0-9]+/)?[a-z0-9]+$"))]
    pub api_version: String,
    /// The kind of the object to read, such as `Deployment`.
    #[schemars(length(min = 1, max = 63))]
    pub kind: String,
    /// The namespace of the object to read, which can be a Jinja template. On a cluster, the default is the component's
    /// `targetNamespace`, or else `default`. On the hub, it is always the namespace of the Delivery or Facade instance.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub namespace: String,
    /// The name of the object to read, which can be a Jinja template such as `{{ values.name }}`.
    pub name: String,
    /// The outputs to take from the object: 1 to 32 names, each with a CEL expression such as `spec.clusterIP`. An
    /// expression can use `self`, `metadata`, `spec`, `status` and `data`. Later stages read the result as
    /// `outputs.<stage>.<name>`.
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
    /// The name of the expander to call. The Secret `spokesync-expander-<name>` in the hub's namespace must hold its
    /// `address` and `ca.crt`. The expander is sent the component's values, including those from Secrets.
    #[schemars(length(max = 63), pattern(DNS_LABEL))]
    pub expander: String,
    /// Settings for the expander, in any form that it accepts. They are passed to it unchanged.
    #[serde(default, skip_serializing_if = "Map::is_empty")]
    #[schemars(schema_with = "free_form")]
    pub config: Map<String, Value>,
}
