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
    /// The result of each StatusCollector that is named for the object, sorted by the collector's name. A collector
    /// that is missing or invalid has no entry.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub results: Vec<CollectorResult>,
}

/// The table that one StatusCollector produces.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct CollectorResult {
    /// The name of the StatusCollector that produced this result.
    pub name: String,
    /// The names of the result's columns, in the order of the values in each row.
    pub column_names: Vec<String>,
    /// The rows of the result, sorted by cluster name or by the `groupBy` values. There are at most as many as the
    /// collector's `limit`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub rows: Vec<Row>,
    /// The errors in evaluating the collector's expressions. The filter and each column have at most one entry, for the
    /// first cluster on which they failed.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub row_errors: Vec<RowError>,
    /// The errors in aggregating, such as a `subject` that is not a number. Each column has at most one entry, with the
    /// first cause.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub aggregation_errors: Vec<AggregationError>,
}

/// One row of a result.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Row {
    /// The row's values, one for each entry of `columnNames` and in the same order.
    pub columns: Vec<Cell>,
}

/// One value of a row. Its `type` says which of the other fields holds it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Cell {
    /// The type of the value, which says where to find it: `String` in `string`, `Number` in `float`, `Bool` in `bool`,
    /// `Object` in `object` and `Array` in `array`. `Null` has no value.
    pub r#type: String,
    /// The value, if `type` is `String`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub string: Option<String>,
    /// The value, if `type` is `Number`. It is written as a string, such as `42` or `1e+06`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub float: Option<String>,
    /// The value, if `type` is `Bool`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub bool: Option<bool>,
    /// The value, if `type` is `Object`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(schema_with = "any_json")]
    pub object: Option<Value>,
    /// The value, if `type` is `Array`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(schema_with = "any_json")]
    pub array: Option<Value>,
}

/// An expression that failed for one cluster.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct RowError {
    /// The cluster for which the expression failed.
    pub wec: Destination,
    /// The name of the column whose expression failed. It is empty if the filter failed.
    pub column_name: String,
    /// Why the expression failed.
    pub error: String,
}

/// A column that could not be aggregated in full.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct AggregationError {
    /// The name of the column that could not be aggregated in full.
    pub column_name: String,
    /// Why the column could not be aggregated in full.
    pub error: String,
}

fn any_json(_: &mut SchemaGenerator) -> Schema {
    schemars::json_schema!({"x-kubernetes-preserve-unknown-fields": true})
}

impl CombinedStatus {
    /// The labels that say which object and policy a CombinedStatus is about, each with the name of its `kubectl get`
    /// column.
    pub const SUBJECT_LABELS: [(&str, &str); 5] = [
        ("status.kubestellar.io/api-group", "SUBJECT_GROUP"),
        ("status.kubestellar.io/resource", "SUBJECT_RSC"),
        ("status.kubestellar.io/namespace", "SUBJECT_NS"),
        ("status.kubestellar.io/name", "SUBJECT_NAME"),
        ("status.kubestellar.io/binding-policy", "BINDINGPOLICY"),
    ];

    pub(crate) fn crd() -> CustomResourceDefinition {
        let settings = SchemaSettings::openapi3().with(|settings| {
            settings.inline_subschemas = true;
            settings.meta_schema = None;
        });
        let generator = settings.with_transform(StructuralSchemaRewriter).into_generator();
        let schema = generator.into_root_schema_for::<Self>();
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
