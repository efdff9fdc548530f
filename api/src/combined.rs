//! CombinedStatus has neither `spec` nor `status`, which `kube`'s derive cannot express, so its CRD
//! is put together here around the generated schema.

use std::borrow::Cow;

use k8s_openapi::{
    NamespaceResourceScope, apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition,
    apimachinery::pkg::apis::meta::v1::ObjectMeta,
};
use kube::{Resource, core::schema::StructuralSchemaRewriter};
use schemars::{JsonSchema, Schema, SchemaGenerator, generate::SchemaSettings};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::Destination;

/// A CombinedStatus holds the results of the StatusCollectors that one Binding names for one object.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct CombinedStatus {
    #[serde(default)]
    #[schemars(skip)]
    pub metadata: ObjectMeta,
    /// One entry per usable collector, sorted by name.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub results: Vec<CollectorResult>,
}

/// The table that one collector gives.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct CollectorResult {
    /// The name of the StatusCollector.
    pub name: String,
    /// The names of the columns, in order.
    pub column_names: Vec<String>,
    /// The rows, sorted, up to the collector's limit.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub rows: Vec<Row>,
    /// For each column whose expression failed, the first cluster on which it did.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub row_errors: Vec<RowError>,
    /// For each column that could not be aggregated in full, the first cause.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub aggregation_errors: Vec<AggregationError>,
}

/// One row of a result.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Row {
    /// One value per column.
    pub columns: Vec<Cell>,
}

/// A value, in the field that its `type` names.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Cell {
    /// `String`, `Number`, `Bool`, `Null`, `Object` or `Array`.
    pub r#type: String,
    /// A String.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub string: Option<String>,
    /// A Number, as decimal text.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub float: Option<String>,
    /// A Bool.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub bool: Option<bool>,
    /// An Object.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(schema_with = "any_json")]
    pub object: Option<Value>,
    /// An Array.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(schema_with = "any_json")]
    pub array: Option<Value>,
}

/// An expression that failed for one cluster.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct RowError {
    /// The cluster.
    pub wec: Destination,
    /// The column; empty for the filter.
    pub column_name: String,
    /// The cause.
    pub error: String,
}

/// A column that could not be aggregated in full.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct AggregationError {
    /// The column.
    pub column_name: String,
    /// The cause.
    pub error: String,
}

fn any_json(_: &mut SchemaGenerator) -> Schema {
    schemars::json_schema!({"x-kubernetes-preserve-unknown-fields": true})
}

impl CombinedStatus {
    /// The labels that say what a CombinedStatus is about, each with its `kubectl get` column.
    pub const SUBJECT_LABELS: [(&str, &str); 5] = [
        ("status.kubestellar.io/api-group", "SUBJECT_GROUP"),
        ("status.kubestellar.io/resource", "SUBJECT_RSC"),
        ("status.kubestellar.io/namespace", "SUBJECT_NS"),
        ("status.kubestellar.io/name", "SUBJECT_NAME"),
        ("status.kubestellar.io/binding-policy", "BINDINGPOLICY"),
    ];

    pub(crate) fn crd() -> CustomResourceDefinition {
        let schema = SchemaSettings::openapi3()
            .with(|settings| {
                settings.inline_subschemas = true;
                settings.meta_schema = None;
            })
            .with_transform(StructuralSchemaRewriter)
            .into_generator()
            .into_root_schema_for::<Self>();
        let columns = Self::SUBJECT_LABELS.map(|(label, column)| {
            let path = format!(".metadata.labels['{}']", label.replace('.', r"\."));
            json!({"name": column, "type": "string", "jsonPath": path})
        });
        let group = Self::group(&());
        let plural = Self::plural(&());
        serde_json::from_value(json!({
            "metadata": {"name": format!("{plural}.{group}")},
            "spec": {
                "group": group,
                "scope": "Namespaced",
                "names": {"kind": Self::kind(&()), "plural": plural, "singular": "combinedstatus", "shortNames": ["cs"]},
                "versions": [{
                    "name": Self::version(&()),
                    "served": true,
                    "storage": true,
                    "additionalPrinterColumns": columns,
                    "schema": {"openAPIV3Schema": schema},
                }],
            },
        }))
        .expect("the definition above is a valid CRD")
    }
}

impl Resource for CombinedStatus {
    type DynamicType = ();
    type Scope = NamespaceResourceScope;

    fn kind(_: &()) -> Cow<'_, str> {
        "CombinedStatus".into()
    }

    fn group(_: &()) -> Cow<'_, str> {
        "control.kubestellar.io".into()
    }

    fn version(_: &()) -> Cow<'_, str> {
        "v1alpha1".into()
    }

    fn plural(_: &()) -> Cow<'_, str> {
        "combinedstatuses".into()
    }

    fn meta(&self) -> &ObjectMeta {
        &self.metadata
    }

    fn meta_mut(&mut self) -> &mut ObjectMeta {
        &mut self.metadata
    }
}
