//! Posts a notification, within the same limits on addresses as a fetch.

use std::time::Duration;

use anyhow::Context;
use reqwest::header::{AUTHORIZATION, CONTENT_TYPE};
use spokesync_runtime::abbreviate;

use super::{
    Access,
    http::{client, header_of},
};

const DEADLINE: Duration = Duration::from_secs(20);

#[derive(Clone)]
pub struct Post {
    /// The receiver's URL. A webhook's URL is a credential, so no error repeats it.
    pub url: String,
    /// The value of the `Authorization` header, if there is to be one.
    pub authorization: Option<String>,
    pub content_type: &'static str,
    pub body: String,
    pub access: Access,
}

#[derive(Clone, Debug, PartialEq)]
pub struct PostError {
    pub message: String,
    /// The receiver's HTTP status, if it has answered.
    pub code: Option<u16>,
    pub retry_after: Option<Duration>,
}

impl Post {
    pub async fn send(self) -> Result<(), PostError> {
        let response = self.request().await.map_err(|error| PostError {
            message: abbreviate(&format!("{error:#}"), 300),
            code: None,
            retry_after: None,
        })?;
        let status = response.status();
        if status.is_success() {
            return Ok(());
        }
        // The body is not quoted, as a tenant could read any server within the hub's reach by it.
        Err(PostError {
            message: format!("the receiver answers {status}"),
            code: Some(status.as_u16()),
            retry_after: header_of(&response, "retry-after")
                .and_then(|seconds| seconds.parse().ok())
                .map(Duration::from_secs),
        })
    }

    async fn request(self) -> anyhow::Result<reqwest::Response> {
        let url = Access { insecure: true, ..self.access.clone() }.url(&self.url)?;
        let is_allowed = url.scheme() == "https" || url.scheme() == "http" && self.access.insecure;
        anyhow::ensure!(is_allowed, "the address must be HTTPS, or plain HTTP with insecure: true");
        let mut request = client(&self.access)?.post(url).timeout(DEADLINE);
        if let Some(value) = self.authorization {
            request = request.header(AUTHORIZATION, value);
        }
        let sent = request.header(CONTENT_TYPE, self.content_type).body(self.body).send().await;
        sent.map_err(reqwest::Error::without_url).context("cannot reach the receiver")
    }
}
