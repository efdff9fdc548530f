use std::collections::BTreeMap;

use kube::CustomResource;
use schemars::{JsonSchema, Schema, SchemaGenerator, generate::SchemaSettings};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use crate::{
    ComponentSpec, Condition, DNS_LABEL, DeliverySpec, LocalReference, ServiceAccountReference,
    delivery::free_form,
};

/// A new kind, and what each object of it stands for.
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
    /// Such as `platform.example.com`. None of Kubernetes' or spokesync's.
    #[schemars(length(max = 189), pattern("^[a-z0-9][-a-z0-9]*(\\.[-a-z0-9]+)+$"))]
    pub group: String,
    /// The one that instances have.
    #[serde(default = "first_version")]
    #[schemars(length(max = 63), pattern(DNS_LABEL))]
    pub version: String,
    /// The names of the kind that the Facade offers.
    pub names: FacadeNames,
    /// The kind's fields, in short.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub simple_schema: Option<SimpleSchema>,
    /// Or the schema of the whole object, as in a CRD. With neither, the Facade serves a CRD that exists.
    #[serde(default, skip_serializing_if = "Option::is_none", rename = "openAPIV3Schema")]
    #[schemars(schema_with = "free_form")]
    pub open_api_v3_schema: Option<Map<String, Value>>,
    /// In the hub's namespace. Changing it upgrades every instance.
    pub package_ref: LocalReference,
    /// As in a Delivery. By default, all objects go into the namespace that has the name of the instance's.
    #[serde(default, skip_serializing_if = "Map::is_empty")]
    #[schemars(schema_with = "component_fields")]
    pub component: Map<String, Value>,
    /// As a Delivery's spec. Without `clusterSelectors`, instances go to the hub's own cluster.
    #[serde(default, skip_serializing_if = "Map::is_empty")]
    #[schemars(schema_with = "delivery_fields")]
    pub delivery: Map<String, Value>,
    /// Whom the agent acts as, in place of what a TenantGrant says.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub service_account: Option<ServiceAccountReference>,
    /// Fields of an instance's status: CEL over what templates see. Only while it selects exactly one cluster.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    #[schemars(extend("maxProperties" = 64))]
    pub status_from: BTreeMap<String, String>,
}

fn first_version() -> String {
    "v1alpha1".into()
}

/// The schema of `T`, with none of its fields required or defaulted, and without some.
fn fields_of<T: JsonSchema>(left_out: &[&str]) -> Schema {
    let mut generator = SchemaSettings::openapi3().with(|own| own.inline_subschemas = true).into_generator();
    let mut properties = T::json_schema(&mut generator).to_value()["properties"].take();
    if let Some(properties) = properties.as_object_mut() {
        properties.retain(|name, _| !left_out.contains(&name.as_str()));
        properties
            .values_mut()
            .filter_map(Value::as_object_mut)
            .for_each(|field| drop(field.remove("default")));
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
    /// Such as `Database`.
    #[schemars(length(max = 59), pattern("^[A-Z][A-Za-z0-9]*$"))]
    pub kind: String,
    /// Such as `databases`.
    #[schemars(length(max = 63), pattern(DNS_LABEL))]
    pub plural: String,
    /// For kubectl.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 8), inner(length(max = 63), pattern(DNS_LABEL)))]
    pub short_names: Vec<String>,
}

/// A field is a map of fields, or a text such as `integer | default=10 minimum=1`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct SimpleSchema {
    /// What users set.
    #[serde(default, skip_serializing_if = "Map::is_empty")]
    #[schemars(schema_with = "free_form")]
    pub spec: Map<String, Value>,
    /// What `statusFrom` fills in.
    #[serde(default, skip_serializing_if = "Map::is_empty")]
    #[schemars(schema_with = "free_form")]
    pub status: Map<String, Value>,
    /// Names that fields can have as their type.
    #[serde(default, skip_serializing_if = "Map::is_empty")]
    #[schemars(schema_with = "free_form")]
    pub types: Map<String, Value>,
}

/// Whether its kind is served.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct FacadeStatus {
    /// The generation that the status describes.
    pub observed_generation: i64,
    /// The value of the annotation `spokesync.io/reconcile-at` that the status is about.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub last_handled_reconcile_at: String,
    /// `Ready`: its CRD is as it says, and its Package can be used. `Reconciling` and `Stalled` are there while they are true.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub conditions: Vec<Condition>,
    /// In all namespaces.
    pub instances: i64,
    /// Those that are ready on all their clusters.
    pub ready_instances: i64,
}
