//! The checks of a rollout's step.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{DNS_LABEL, Period, is_zero};

/// A test that each cluster of a step must pass with the new revision, once it is healthy.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Check {
    /// The check's name, which status shows. It must be a DNS label, and unique within the step.
    #[schemars(length(max = 63), pattern(DNS_LABEL))]
    pub name: String,
    /// A query that the cluster's agent sends to a Prometheus server. Set either this or `helmTest`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub prometheus: Option<PrometheusCheck>,
    /// Runs the tests of the Delivery's charts, as `helm test` does, after each install or upgrade. A chart without
    /// tests is an error. Set either this or `prometheus`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub helm_test: Option<HelmTest>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct HelmTest {
    /// The components whose charts are tested. The default is every component that has a chart or names a Package.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 64))]
    pub components: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct PrometheusCheck {
    /// The server's URL as the agent reaches it, such as `http://prometheus.monitoring:9090`. A tenant cannot use it.
    /// Set either this or `service`.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    #[schemars(length(max = 2048), pattern(r"^https?://[^@\s]+$"))]
    pub url: String,
    /// The server's Service, which the agent reaches through the cluster's API server. A tenant's ServiceAccount needs
    /// the right to get `services/proxy` for it. Set either this or `url`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub service: Option<ServiceReference>,
    /// A Secret on the cluster with the login for `url`: `bearerToken`, or `username` and `password`. For HTTPS it must
    /// have the server's CA in `ca.crt`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub secret_ref: Option<ClusterSecretReference>,
    /// An instant query in PromQL. `{{ cluster.name }}` in it stands for the cluster's name. A result without data
    /// fails.
    #[schemars(length(min = 1, max = 4096))]
    pub query: String,
    /// A CEL expression that must be true for each series of the result, such as `result < 0.01`. `baseline` is the
    /// median of the same query on up to three clusters that still run the old revision, or null if there is none.
    #[schemars(length(min = 1, max = 4096))]
    pub pass_if: String,
    /// The time before the first measurement and between two, at least `1s`. The default is `30s`.
    #[serde(default = "half_a_minute")]
    pub interval: Period,
    /// How many measurements must pass. The default is 3.
    #[serde(default = "three")]
    #[schemars(range(min = 1, max = 1000))]
    pub count: i64,
    /// How many measurements may fail. One more fails the cluster. The default is 0.
    #[serde(default)]
    #[schemars(range(min = 0, max = 1000))]
    pub failure_limit: i64,
}

fn half_a_minute() -> Period {
    Period(std::time::Duration::from_secs(30))
}

fn three() -> i64 {
    3
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ServiceReference {
    /// The Service's namespace on the cluster.
    #[schemars(length(max = 63), pattern(DNS_LABEL))]
    pub namespace: String,
    /// The Service's name.
    #[schemars(length(max = 63), pattern(DNS_LABEL))]
    pub name: String,
    /// The Service's port, which must speak plain HTTP. The default is 9090.
    #[serde(default = "port_of_prometheus")]
    #[schemars(range(min = 1, max = 65535))]
    pub port: i32,
    /// The path under which the server has its API, such as `/prometheus`.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    #[schemars(length(max = 256), pattern("^(/[-_:A-Za-z0-9]+)*$"))]
    pub path: String,
}

fn port_of_prometheus() -> i32 {
    9090
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ClusterSecretReference {
    /// The Secret's namespace on the cluster.
    #[schemars(length(max = 63), pattern(DNS_LABEL))]
    pub namespace: String,
    /// The Secret's name.
    #[schemars(length(min = 1, max = 253))]
    pub name: String,
}

/// The measurements of one check on one cluster so far.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct CheckProgress {
    /// The check's name.
    pub name: String,
    /// The number of measurements that have passed.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub passed: i64,
    /// The number of measurements that have failed.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub failed: i64,
}
