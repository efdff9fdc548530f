use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// A query over a table with one row per cluster. Expressions are CEL, over the variables
/// `inventory`, `obj`, `returned` and `propagation`.
#[derive(CustomResource, Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "control.kubestellar.io",
    version = "v1alpha1",
    kind = "StatusCollector",
    shortname = "sc",
    status = "StatusCollectorStatus",
    doc = "A StatusCollector is a query over the status that an object has on each of its clusters."
)]
#[serde(rename_all = "camelCase")]
pub struct StatusCollectorSpec {
    /// Keeps the rows for which it is true.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub filter: Option<String>,
    /// Columns to list for each cluster. Not together with `groupBy` or `combinedFields`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub select: Vec<NamedExpression>,
    /// Columns whose values form the groups for `combinedFields`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub group_by: Vec<NamedExpression>,
    /// Columns that aggregate over each group.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub combined_fields: Vec<NamedAggregator>,
    /// The most rows in the result; 0 means 20.
    #[serde(default = "StatusCollectorSpec::default_limit")]
    pub limit: i64,
}

impl StatusCollectorSpec {
    pub const fn default_limit() -> i64 {
        20
    }
}

/// A column.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct NamedExpression {
    /// The column's name.
    pub name: String,
    /// The expression that gives its value.
    pub def: String,
}

/// A column that aggregates.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct NamedAggregator {
    /// The column's name.
    pub name: String,
    /// `COUNT`, `SUM`, `AVG`, `MIN` or `MAX`.
    pub r#type: String,
    /// The expression to aggregate. `COUNT` takes none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub subject: Option<String>,
}

/// What is wrong with the collector.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct StatusCollectorStatus {
    /// The generation that the status describes.
    pub observed_generation: i64,
    /// Why the collector is invalid. An invalid collector is treated as missing.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub errors: Vec<String>,
}
