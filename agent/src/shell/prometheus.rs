//! Sends one query to a Prometheus server, for a check of a rollout.

use std::time::Duration;

use anyhow::{Context, anyhow, bail, ensure};
use bytes::Bytes;
use http_body_util::{BodyExt, Limited};
use k8s_openapi::api::core::v1::Secret;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use reqwest::{Certificate, Client, redirect::Policy};
use serde::Deserialize;
use spokesync_proto::{
    MAX_SAMPLES,
    wire::{MetricQuery, Samples, reading},
};
use spokesync_runtime::{Identity, Kube, Name, ResourceType, abbreviate};

/// It is shorter than the hub's deadline, so that the hub learns the cause.
const DEADLINE: Duration = Duration::from_secs(20);
const MAX_ANSWER_BYTES: usize = 4 << 20;

pub async fn measure(kube: &Kube, identity: &Identity, query: MetricQuery) -> reading::Result {
    let answer = tokio::time::timeout(DEADLINE, ask(kube, identity, &query)).await;
    let answer = answer.unwrap_or_else(|_| Err(anyhow!("no answer within {} s", DEADLINE.as_secs())));
    match answer.and_then(|body| values(&body)) {
        Ok(values) => reading::Result::Samples(Samples { values }),
        Err(error) => reading::Result::Failure(abbreviate(&format!("{error:#}"), 400)),
    }
}

async fn ask(kube: &Kube, identity: &Identity, query: &MetricQuery) -> anyhow::Result<Bytes> {
    let call = format!("/api/v1/query?query={}", utf8_percent_encode(&query.query, NON_ALPHANUMERIC));
    if query.url.is_empty() {
        let path = format!("{}{call}", query.proxy_path);
        return Ok(kube.acting_as(identity).read(&path, "application/json").await?);
    }
    ensure!(identity.is_none(), "a tenant's check can name only a service");

    let secret = read_secret(kube, query).await?.data.unwrap_or_default();
    let text = |key: &str| Some(String::from_utf8_lossy(&secret.get(key)?.0).trim().to_owned());
    // The agent's image has no CAs of its own.
    let roots = Certificate::from_pem_bundle(secret.get("ca.crt").map_or(&[], |pem| &pem.0))?;
    ensure!(!roots.is_empty() || query.url.starts_with("http:"), "HTTPS needs a secretRef with ca.crt");
    let client = Client::builder().no_proxy().redirect(Policy::none()).tls_certs_only(roots).build()?;
    let mut request = client.get(format!("{}{call}", query.url.trim_end_matches('/')));
    if let Some(token) = text("bearerToken") {
        request = request.bearer_auth(token);
    } else if let Some(username) = text("username") {
        request = request.basic_auth(username, text("password"));
    }
    let response = request.send().await.map_err(reqwest::Error::without_url)?;
    let status = response.status();
    // Prometheus explains these two in the body.
    ensure!(status.is_success() || matches!(status.as_u16(), 400 | 422), "the server answers {status}");
    let body = Limited::new(reqwest::Body::from(response), MAX_ANSWER_BYTES).collect().await;
    Ok(body.map_err(|error| anyhow!("cannot read the answer: {error}"))?.to_bytes())
}

async fn read_secret(kube: &Kube, query: &MetricQuery) -> anyhow::Result<Secret> {
    if query.secret_name.is_empty() {
        return Ok(Secret::default());
    }
    let name = Name::new(&query.secret_namespace, &query.secret_name);
    let secret = kube.get(&ResourceType::of::<Secret>(), &name).await?;
    secret.and_then(|secret| secret.decode().ok()).with_context(|| format!("there is no Secret {name}"))
}

/// The value of each series in an answer of Prometheus.
fn values(body: &[u8]) -> anyhow::Result<Vec<f64>> {
    #[derive(Deserialize)]
    #[serde(tag = "status", rename_all = "lowercase")]
    enum Answer {
        Success { data: Data },
        Error { error: String },
    }
    #[derive(Deserialize)]
    #[serde(tag = "resultType", content = "result", rename_all = "lowercase")]
    enum Data {
        Vector(Vec<Series>),
        Scalar(Sample),
        Matrix(serde::de::IgnoredAny),
        String(serde::de::IgnoredAny),
    }
    #[derive(Deserialize)]
    struct Series {
        value: Option<Sample>,
    }
    type Sample = (f64, String);

    let answer =
        serde_json::from_slice(body).ok().context("the answer is not that of a Prometheus server")?;
    let samples = match answer {
        Answer::Error { error } => bail!("Prometheus refuses the query: {error}"),
        Answer::Success { data: Data::Scalar(sample) } => vec![Some(sample)],
        Answer::Success { data: Data::Vector(series) } => {
            series.into_iter().map(|series| series.value).collect()
        }
        Answer::Success { .. } => bail!("the query must give an instant vector or a scalar"),
    };
    ensure!(samples.len() <= MAX_SAMPLES, "the query gives more than {MAX_SAMPLES} series; aggregate them");
    let number = |sample: Option<Sample>| sample?.1.parse().ok();
    samples.into_iter().map(|sample| number(sample).context("a series has no number as its value")).collect()
}
