use std::collections::BTreeMap;

use kube::CustomResource;
use schemars::{JsonSchema, Schema, SchemaGenerator, generate::SchemaSettings};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use crate::{
    ComponentSpec, Condition, DNS_LABEL, DeliverySpec, LocalReference, ServiceAccountReference,
    delivery::free_form,
};

/// The kind that this Facade offers, and what is delivered for each object of that kind. Such an object is called an
/// instance.
#[derive(CustomResource, Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "spokesync.io",
    version = "v1alpha1",
    kind = "Facade",
    status = "FacadeStatus",
    doc = "A Facade offers a Package as a new kind. Each object of that kind acts as a Delivery, with its spec as values. The Facade's name is <plural>.<group>.",
    printcolumn = r#"{"name":"Kind","type":"string","jsonPath":".spec.names.kind"}"#,
    printcolumn = r#"{"name":"Package","type":"string","jsonPath":".spec.packageRef.name"}"#,
    printcolumn = r#"{"name":"Ready","type":"string","jsonPath":".status.conditions[?(@.type==\"Ready\")].status"}"#,
    printcolumn = r#"{"name":"Instances","type":"integer","jsonPath":".status.instances"}"#,
    printcolumn = r#"{"name":"Message","type":"string","jsonPath":".status.conditions[?(@.type==\"Ready\")].message"}"#,
    printcolumn = r#"{"name":"Age","type":"date","jsonPath":".metadata.creationTimestamp"}"#
)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [
    {
        "rule": "self.group == oldSelf.group && self.version == oldSelf.version && self.names == oldSelf.names",
        "message": "group, version and names cannot be changed",
    },
]))]
pub struct FacadeSpec {
    /// The API group of the new kind, such as `platform.example.com`. It must not be or end in `k8s.io`,
    /// `kubernetes.io`, `kubestellar.io` or `spokesync.io`, and cannot be changed.
    #[schemars(length(max = 189), pattern("^[a-z0-9][-a-z0-9]*(\\.[-a-z0-9]+)+$"))]
    pub group: String,
    /// The API version of the new kind. The default is `v1alpha1`, and it cannot be changed.
    #[serde(default = "first_version")]
    #[schemars(length(max = 63), pattern(DNS_LABEL))]
    pub version: String,
    /// The names of the new kind, as in a CRD. They cannot be changed.
    pub names: FacadeNames,
    /// The fields of the new kind in a short notation, from which the hub generates its CRD. Each field is either a map
    /// of further fields, or a type with optional markers, such as `integer | default=10 minimum=1`. Do not set it
    /// together with `openAPIV3Schema`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub simple_schema: Option<SimpleSchema>,
    /// The OpenAPI schema of the whole object, as in a CRD, from which the hub generates the CRD. Do not set it
    /// together with `simpleSchema`. If neither is set, the Facade serves an existing namespaced CRD, and never changes
    /// or deletes it.
    #[serde(default, skip_serializing_if = "Option::is_none", rename = "openAPIV3Schema")]
    #[schemars(schema_with = "free_form")]
    pub open_api_v3_schema: Option<Map<String, Value>>,
    /// The Package, in the hub's namespace, that is delivered for each instance with the instance's spec as values.
    /// Changing it upgrades every instance.
    pub package_ref: LocalReference,
    /// Settings for the one component of each instance, with the fields of a Delivery's component. Two defaults differ
    /// from a Delivery's: `namespaceMode` is `Inherit`, and `targetNamespace` is the name of the instance's namespace.
    #[serde(default, skip_serializing_if = "Map::is_empty")]
    #[schemars(schema_with = "component_fields")]
    pub component: Map<String, Value>,
    /// Settings for the delivery of each instance, with the fields of a Delivery's spec. Without `clusterSelectors`,
    /// instances go to the hub's own cluster, which has the label `spokesync.io/hub=true`.
    #[serde(default, skip_serializing_if = "Map::is_empty")]
    #[schemars(schema_with = "delivery_fields")]
    pub delivery: Map<String, Value>,
    /// The ServiceAccount that agents impersonate when they write the instances' objects. It overrides the
    /// TenantGrant's ServiceAccount, so the Package is then all that limits what a tenant can do.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub service_account: Option<ServiceAccountReference>,
    /// Fields to fill in each instance's status: at most 64 names, each with a CEL expression such as
    /// `outputs.service.ip`. An expression can use what the Package's templates can. The fields are present only while
    /// the instance selects exactly one cluster.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    #[schemars(extend("maxProperties" = 64))]
    pub status_from: BTreeMap<String, String>,
}

fn first_version() -> String {
    "v1alpha1".into()
}

/// Returns the schema of `T` without the fields in `left_out`, and with no field required or defaulted.
fn fields_of<T: JsonSchema>(left_out: &[&str]) -> Schema {
    let settings = SchemaSettings::openapi3().with(|settings| settings.inline_subschemas = true);
    let mut generator = settings.into_generator();
    let mut properties = T::json_schema(&mut generator).to_value()["properties"].take();
    if let Some(properties) = properties.as_object_mut() {
        properties.retain(|name, _| !left_out.contains(&name.as_str()));
        for field in properties.values_mut().filter_map(Value::as_object_mut) {
            field.remove("default");
        }
    }
    json!({"type": "object", "properties": properties}).try_into().unwrap_or_default()
}

fn component_fields(_: &mut SchemaGenerator) -> Schema {
    fields_of::<ComponentSpec>(&["name", "packageRef", "stages"])
}

fn delivery_fields(_: &mut SchemaGenerator) -> Schema {
    fields_of::<DeliverySpec>(&["components"])
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct FacadeNames {
    /// The name of the new kind, such as `Database`.
    #[schemars(length(max = 59), pattern("^[A-Z][A-Za-z0-9]*$"))]
    pub kind: String,
    /// The lower-case plural of the new kind, such as `databases`. The Facade's own name must be `<plural>.<group>`.
    #[schemars(length(max = 63), pattern(DNS_LABEL))]
    pub plural: String,
    /// Short names by which kubectl also finds the new kind, at most 8.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 8), inner(length(max = 63), pattern(DNS_LABEL)))]
    pub short_names: Vec<String>,
}

/// A schema in a short notation. Each field is either a map of further fields, or a type with optional markers, such as
/// `integer | default=10 minimum=1`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct SimpleSchema {
    /// The fields of an instance's spec, which users set. The types are `string`, `integer`, `float`, `boolean`,
    /// `object`, `[]T`, `map[string]T` and the names in `types`. Every instance also has `clusterSelectors`, which must
    /// not be defined here.
    #[serde(default, skip_serializing_if = "Map::is_empty")]
    #[schemars(schema_with = "free_form")]
    pub spec: Map<String, Value>,
    /// The fields of an instance's status that `statusFrom` fills in, in the same notation as `spec`. The hub adds its
    /// own fields, such as `conditions`, which must not be defined here.
    #[serde(default, skip_serializing_if = "Map::is_empty")]
    #[schemars(schema_with = "free_form")]
    pub status: Map<String, Value>,
    /// Named types, in the same notation as `spec`, which other fields can use as their type. Types must not refer to
    /// each other in a cycle.
    #[serde(default, skip_serializing_if = "Map::is_empty")]
    #[schemars(schema_with = "free_form")]
    pub types: Map<String, Value>,
}

/// Whether the Facade's kind is served, and how many instances it has.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct FacadeStatus {
    /// The `metadata.generation` that this status describes.
    pub observed_generation: i64,
    /// The value that the annotation `spokesync.io/reconcile-at` had when this status was written.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub last_handled_reconcile_at: String,
    /// The Facade's conditions. `Ready` is true if its CRD matches its spec and its Package can be used. Otherwise,
    /// `Stalled` is present if the Facade or its CRD needs correcting, and `Reconciling` if it is waiting for something
    /// else.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub conditions: Vec<Condition>,
    /// The number of objects of the Facade's kind, in all namespaces.
    pub instances: i64,
    /// The number of instances whose current spec is `Compliant`, which means ready on their clusters.
    pub ready_instances: i64,
}
