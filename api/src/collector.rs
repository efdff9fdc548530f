use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// A query, like an SQL SELECT, over a table with one row for each cluster that an object is delivered to. Set either
/// `select` or `combinedFields`, with at most 64 columns in all. Expressions are CEL, and can use `inventory.name` (the
/// cluster's name), `obj` (the object on the hub), `returned.status` (its status on the cluster) and
/// `propagation.lastReturnedUpdateTimestamp`.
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
    /// A CEL expression that decides which clusters count, like SQL's WHERE. `true` keeps the cluster's row, and
    /// `false` or `null` drops it. By default, all rows are kept.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub filter: Option<String>,
    /// The columns of a result that has one row for each cluster, sorted by the cluster's name. It cannot be used
    /// together with `groupBy` or `combinedFields`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub select: Vec<NamedExpression>,
    /// The columns by which clusters are grouped, like SQL's GROUP BY. The result has one row for each distinct
    /// combination of their values. It requires `combinedFields`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub group_by: Vec<NamedExpression>,
    /// The columns that aggregate over the clusters of each group. Without `groupBy`, they aggregate over all clusters
    /// and the result has one row.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub combined_fields: Vec<NamedAggregator>,
    /// The maximum number of rows in the result. It must not be negative. The default is 20, and 0 also means 20.
    #[serde(default = "StatusCollectorSpec::default_limit")]
    pub limit: i64,
}

impl StatusCollectorSpec {
    pub const fn default_limit() -> i64 {
        20
    }
}

/// A column whose value is computed for each cluster.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct NamedExpression {
    /// The column's name in the result. It must be unique among the collector's columns.
    pub name: String,
    /// The CEL expression that gives the column's value for one cluster, such as `returned.status.availableReplicas`.
    /// Reading a missing field is an error, so guard it with `has()`.
    pub def: String,
}

/// A column whose value is aggregated over clusters.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct NamedAggregator {
    /// The column's name in the result. It must be unique among the collector's columns.
    pub name: String,
    /// The aggregate function. `COUNT` counts the clusters. `SUM`, `AVG`, `MIN` and `MAX` give the sum, the average,
    /// the least and the greatest of `subject`.
    pub r#type: String,
    /// The CEL expression to aggregate, which must give a number or a string that reads as one. It is required for
    /// every `type` but `COUNT`, which takes none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub subject: Option<String>,
}

/// The errors that the hub has found in this collector.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct StatusCollectorStatus {
    /// The `metadata.generation` that this status describes.
    pub observed_generation: i64,
    /// Why the collector is invalid. An invalid collector is treated as missing: it has no results, and the policies
    /// that name it have `StatusCollectorsAvailable` false.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub errors: Vec<String>,
}
