//! Calls to an API server, on any resource, each with a deadline and none retried.
//!
//! `kube` provides the connection and its authentication. Its typed API is not used, because it
//! does not escape names in paths, and logs the whole body of an answer that it cannot decode.

use std::{
    io,
    sync::{Arc, LazyLock},
    time::Duration,
};

use bytes::Bytes;
use futures::{AsyncBufRead, TryStreamExt};
use http::{Method, Request, header};
use http_body_util::{BodyExt, LengthLimitError, Limited};
use k8s_openapi::api::core::v1::{Namespace, Pod};
use kube::{client::Body, config::Config};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use prometheus::IntCounterVec;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json, value::RawValue};

use crate::{
    ApiError, Name, RawObject, ResourceType, connections::Connections, lease::LeaderTerm, metrics, table,
};

/// The deadline of each call. It is longer than an admission webhook may take, so that a slow webhook's own error is
/// reported instead of our timeout.
const CALL_DEADLINE: Duration = Duration::from_secs(35);
/// The size limit of any answer but a list. A limit is needed because a server that is being enrolled may be a
/// tenant's.
const MAX_ANSWER_BYTES: usize = 64 << 20;
const WRITE_QUERY: &str = "fieldManager=spokesync";
/// The query of a dry run. It has the options that kubectl would send.
const DRY_RUN_QUERY: &str = "fieldManager=kubectl&fieldValidation=Strict&dryRun=All";
const MERGE_PATCH: &str = "application/merge-patch+json";
const APPLY_PATCH: &str = "application/apply-patch+yaml";
const JSON: &str = "application/json";

static REQUESTS: LazyLock<IntCounterVec> = LazyLock::new(|| {
    metrics::counters("spokesync_api_requests_total", "Calls to the API server.", &["method", "code"])
});

/// How much of each object a list or watch returns.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum View {
    #[default]
    Full,
    Metadata,
    /// The metadata, and the object's `table::Row`.
    Table,
}

impl View {
    /// The `Accept` header that asks for one object in this view.
    fn accept(self) -> &'static str {
        match self {
            Self::Full => JSON,
            Self::Metadata => "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1,application/json",
            Self::Table => table::ACCEPT,
        }
    }

    /// Reads one object that the server has sent in this view.
    pub(crate) fn parse(self, json: Bytes) -> Result<RawObject, ApiError> {
        let row = match self {
            Self::Table => table::rows(&json).map_err(ApiError::unreadable)?.pop(),
            Self::Full | Self::Metadata => None,
        };
        // A watch's bookmark is a table without rows.
        row.map_or_else(|| RawObject::parse(json).map_err(ApiError::unreadable), Ok)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Patch {
    /// Server-side apply, forced. The text is parsed as YAML.
    Apply(Vec<u8>),
    Merge(Value),
    Json(Value),
}

/// One page of a list.
pub struct Page {
    pub objects: Vec<RawObject>,
    pub resource_version: String,
    /// The `continue` token for the next page, if there is a next page.
    pub next: Option<String>,
    /// The number of objects in this page and all later pages, if the server reports it.
    pub total: Option<i64>,
    pub bytes: usize,
}

impl Page {
    fn parse(body: &Bytes, view: View) -> Result<Self, serde_json::Error> {
        #[derive(Deserialize)]
        struct List<'a> {
            metadata: k8s_openapi::apimachinery::pkg::apis::meta::v1::ListMeta,
            #[serde(borrow)]
            items: Option<Vec<&'a RawValue>>,
        }
        let list: List<'_> = serde_json::from_slice(body)?;
        let items =
            list.items.iter().flatten().map(|item| RawObject::parse(body.slice_ref(item.get().as_bytes())));
        let objects =
            if view == View::Table { table::rows(body)? } else { items.collect::<Result<_, _>>()? };
        let next = list.metadata.continue_.filter(|token| !token.is_empty());
        let remaining = if next.is_some() { list.metadata.remaining_item_count } else { Some(0) };
        Ok(Self {
            total: remaining.map(|remaining| remaining.saturating_add(objects.len() as i64)),
            objects,
            resource_version: list.metadata.resource_version.unwrap_or_default(),
            next,
            bytes: body.len(),
        })
    }
}

#[derive(Clone)]
pub struct Kube {
    connections: Arc<Connections>,
    term: Option<LeaderTerm>,
    identity: Identity,
}

/// The user that a client impersonates. With `None`, the client acts as itself.
pub type Identity = Option<Arc<str>>;

/// Parses an identity as the link and annotations spell it, where the empty string means no impersonation.
pub fn identity(user: &str) -> Identity {
    (!user.is_empty()).then(|| user.into())
}

impl Kube {
    pub(crate) fn new(mut config: Config) -> anyhow::Result<Self> {
        // The callers' queues retry, with their own backoff and the newest content.
        config.default_retry = false;
        config.connect_timeout = Some(Duration::from_secs(10));
        config.headers.push((header::USER_AGENT, http::HeaderValue::from_static("spokesync")));
        Ok(Self { connections: Connections::new(config)?.into(), term: None, identity: None })
    }

    pub(crate) fn connections(&self) -> &Connections {
        &self.connections
    }

    /// Makes a call that is safe to repeat. If `patience` passes without an answer, the call is also made on a new
    /// connection, and the first answer counts. So neither a dead connection nor a slow server makes the call fail.
    pub(crate) async fn hedged<T, F: Future<Output = T>>(
        &self,
        patience: Duration,
        call: impl Fn(Self) -> F,
    ) -> T {
        let pool = self.connections.current();
        let second = async {
            tokio::time::sleep(patience).await;
            let Ok(connections) = self.connections.another() else { return std::future::pending().await };
            let answer = call(Self { connections: connections.into(), ..self.clone() }).await;
            self.connections.give_up(&pool);
            answer
        };
        tokio::select! {
            answer = call(self.clone()) => answer,
            answer = second => answer,
        }
    }

    pub fn acting_as(&self, identity: &Identity) -> Self {
        Self { identity: identity.clone(), ..self.clone() }
    }

    /// Returns a client with connections of its own. A call that hangs on it then breaks no watch of this client.
    pub fn apart(&self) -> anyhow::Result<Self> {
        Ok(Self { connections: self.connections.another()?.into(), ..self.clone() })
    }

    /// Returns a client that starts no write after `term` has ended. A process that was frozen wakes up with writes
    /// still queued, before it can notice that another process has become the leader.
    pub fn during(&self, term: LeaderTerm) -> Self {
        Self { term: Some(term), ..self.clone() }
    }

    /// The API server's host and port.
    pub fn server(&self) -> (&str, u16) {
        let url = &self.connections.config.cluster_url;
        (url.host().unwrap_or_default().trim_matches(['[', ']']), url.port_u16().unwrap_or(443))
    }

    /// The namespace of the kubeconfig's context.
    pub fn default_namespace(&self) -> &str {
        &self.connections.config.default_namespace
    }

    pub async fn get(&self, resource: &ResourceType, name: &Name) -> Result<Option<RawObject>, ApiError> {
        self.get_as(resource, name, View::Full).await
    }

    pub async fn get_as(
        &self,
        resource: &ResourceType,
        name: &Name,
        view: View,
    ) -> Result<Option<RawObject>, ApiError> {
        match self.read(&object_path(resource, name), view.accept()).await {
            Ok(json) => view.parse(json).map(Some),
            Err(error) if error.is_not_found() => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// Lists one page. An empty `namespace` means all namespaces. `query` holds list options, such as `limit`. Returns
    /// `None` if the page is larger than `max_bytes`.
    pub(crate) async fn list(
        &self,
        resource: &ResourceType,
        namespace: &str,
        view: View,
        query: &[(&str, &str)],
        max_bytes: usize,
    ) -> Result<Option<Page>, ApiError> {
        let accept = match view {
            View::Full | View::Table => view.accept(),
            View::Metadata => {
                "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1,application/json"
            }
        };
        let path = collection_path(resource, namespace, query);
        self.within_deadline(async {
            let body = self.send(Method::GET, &path, (header::ACCEPT, accept), Vec::new()).await?;
            match Limited::new(body, max_bytes).collect().await {
                Ok(body) => Page::parse(&body.to_bytes(), view).map(Some).map_err(ApiError::unreadable),
                Err(error) if error.is::<LengthLimitError>() => Ok(None),
                Err(error) => Err(ApiError::unanswered(io::Error::other(error))),
            }
        })
        .await
    }

    pub(crate) async fn open_watch(
        &self,
        resource: &ResourceType,
        namespace: &str,
        view: View,
        query: &[(&str, &str)],
    ) -> Result<impl AsyncBufRead + Unpin + use<>, ApiError> {
        self.open(&collection_path(resource, namespace, query), view.accept()).await
    }

    /// Opens a pod's log. `options` are those of the subresource, such as `container`.
    pub async fn open_log(
        &self,
        pod: &Name,
        options: &[(&str, &str)],
    ) -> Result<impl AsyncBufRead + Unpin + use<>, ApiError> {
        let path = object_path(&ResourceType::of::<Pod>(), pod) + "/log" + &query_string(options);
        self.open(&path, "*/*").await
    }

    /// A GET whose answer may go on for ever. The deadline covers only its start.
    async fn open(&self, path: &str, accept: &str) -> Result<impl AsyncBufRead + Unpin + use<>, ApiError> {
        let body = self.within_deadline(self.send(Method::GET, path, (header::ACCEPT, accept), Vec::new()));
        Ok(body.await?.into_data_stream().map_err(io::Error::other).into_async_read())
    }

    pub async fn create(
        &self,
        resource: &ResourceType,
        namespace: &str,
        object: &impl Serialize,
    ) -> Result<RawObject, ApiError> {
        let path = collection_path(resource, namespace, &[]) + "?" + WRITE_QUERY;
        self.write(Method::POST, &path, JSON, encode(object)?).await
    }

    /// Checks by a dry run whether the server would create this JSON object. A conflict with an existing object of the
    /// same name counts as success.
    pub async fn check_creation(
        &self,
        resource: &ResourceType,
        namespace: &str,
        object: Vec<u8>,
    ) -> Result<(), ApiError> {
        let path = collection_path(resource, namespace, &[("dryRun", "All")]);
        match self.write(Method::POST, &path, JSON, object).await {
            Err(error) if !error.is_conflict() => Err(error),
            _ => Ok(()),
        }
    }

    /// Checks by a dry run whether the server would accept this patch.
    pub async fn check_patch(
        &self,
        resource: &ResourceType,
        name: &Name,
        patch: Patch,
    ) -> Result<RawObject, ApiError> {
        self.patch_at(object_path(resource, name), "&dryRun=All", patch).await
    }

    /// The object as the server would store it, if kubectl created it.
    pub async fn dry_run_creation(
        &self,
        resource: &ResourceType,
        namespace: &str,
        object: &Value,
    ) -> Result<RawObject, ApiError> {
        let path = format!("{}?{DRY_RUN_QUERY}", collection_path(resource, namespace, &[]));
        self.write(Method::POST, &path, JSON, encode(object)?).await
    }

    /// The object as the server would store it, if kubectl sent this merge patch.
    pub async fn dry_run_merge(
        &self,
        resource: &ResourceType,
        name: &Name,
        patch: &Value,
    ) -> Result<RawObject, ApiError> {
        let path = format!("{}?{DRY_RUN_QUERY}", object_path(resource, name));
        self.write(Method::PATCH, &path, MERGE_PATCH, encode(patch)?).await
    }

    /// Replaces an object. Fails with a conflict unless `object` carries the current resourceVersion.
    pub async fn replace(
        &self,
        resource: &ResourceType,
        name: &Name,
        object: &impl Serialize,
    ) -> Result<RawObject, ApiError> {
        let path = format!("{}?{WRITE_QUERY}", object_path(resource, name));
        self.write(Method::PUT, &path, JSON, encode(object)?).await
    }

    pub async fn patch(
        &self,
        resource: &ResourceType,
        name: &Name,
        patch: Patch,
    ) -> Result<RawObject, ApiError> {
        self.patch_at(object_path(resource, name), "", patch).await
    }

    pub async fn patch_status(
        &self,
        resource: &ResourceType,
        name: &Name,
        patch: Patch,
    ) -> Result<RawObject, ApiError> {
        self.patch_at(object_path(resource, name) + "/status", "", patch).await
    }

    async fn patch_at(&self, path: String, mode: &str, patch: Patch) -> Result<RawObject, ApiError> {
        let (content_type, options, body) = match patch {
            Patch::Apply(body) => (APPLY_PATCH, "&force=true", body),
            Patch::Merge(patch) => (MERGE_PATCH, "", encode(&patch)?),
            Patch::Json(patch) => ("application/json-patch+json", "", encode(&patch)?),
        };
        self.write(Method::PATCH, &format!("{path}?{WRITE_QUERY}{options}{mode}"), content_type, body).await
    }

    /// Deletes an object, if it still has this UID and resourceVersion. There is no way to delete by name alone,
    /// because the object must be the same object, in the same state, that the decision was based on.
    pub async fn delete(
        &self,
        resource: &ResourceType,
        name: &Name,
        uid: &str,
        resource_version: &str,
    ) -> Result<(), ApiError> {
        self.delete_if(resource, name, json!({"uid": uid, "resourceVersion": resource_version})).await
    }

    pub(crate) async fn delete_if(
        &self,
        resource: &ResourceType,
        name: &Name,
        preconditions: Value,
    ) -> Result<(), ApiError> {
        let options = json!({
            "preconditions": preconditions,
            // The default for a Job would orphan its Pods.
            "propagationPolicy": "Background",
        });
        let path = object_path(resource, name);
        let content_type = (header::CONTENT_TYPE, JSON);
        self.call(Method::DELETE, &path, content_type, encode(&options)?).await.map(drop)
    }

    /// Creates a bare Namespace if there is none of this name.
    pub async fn ensure_namespace(&self, name: &str) -> Result<(), ApiError> {
        let namespaces = ResourceType::of::<Namespace>();
        if self.get(&namespaces, &Name::global(name)).await?.is_some() {
            return Ok(());
        }
        match self.create(&namespaces, "", &json!({"metadata": {"name": name}})).await {
            Err(error) if !error.is_conflict() => Err(error),
            _ => Ok(()),
        }
    }

    /// The UID of the `kube-system` Namespace, which identifies a cluster. Some hubs, such as kcp, have no such
    /// Namespace.
    pub async fn cluster_uid(&self) -> Result<Option<String>, ApiError> {
        let namespace = self.get(&ResourceType::of::<Namespace>(), &Name::global("kube-system")).await?;
        Ok(namespace.map(|namespace| namespace.uid))
    }

    /// A GET of any path.
    pub async fn read(&self, path: &str, accept: &str) -> Result<Bytes, ApiError> {
        self.call(Method::GET, path, (header::ACCEPT, accept), Vec::new()).await
    }

    async fn write(
        &self,
        method: Method,
        path: &str,
        content_type: &str,
        body: Vec<u8>,
    ) -> Result<RawObject, ApiError> {
        let answer = self.call(method, path, (header::CONTENT_TYPE, content_type), body).await?;
        RawObject::parse(answer).map_err(ApiError::unreadable)
    }

    async fn call(
        &self,
        method: Method,
        path: &str,
        header: Header<'_>,
        body: Vec<u8>,
    ) -> Result<Bytes, ApiError> {
        self.within_deadline(async { collect(self.send(method, path, header, body).await?).await }).await
    }

    async fn within_deadline<T>(
        &self,
        call: impl Future<Output = Result<T, ApiError>>,
    ) -> Result<T, ApiError> {
        let pool = self.connections.current();
        let answer = tokio::time::timeout(CALL_DEADLINE, call).await;
        answer.inspect_err(|_| self.connections.give_up(&pool)).map_err(ApiError::unanswered)?
    }

    async fn send(
        &self,
        method: Method,
        path: &str,
        header: Header<'_>,
        body: Vec<u8>,
    ) -> Result<Body, ApiError> {
        if method != Method::GET && self.term.as_ref().is_some_and(LeaderTerm::has_ended) {
            return Err(ApiError::Unanswered("this process no longer leads".into()));
        }
        if strays(path) {
            return Err(ApiError::refused(400, "no name can be . or .., or have a slash"));
        }
        let mut request = Request::builder().method(&method).uri(path).header(header.0, header.1);
        if let Some(user) = &self.identity {
            request = request.header("Impersonate-User", &**user);
        }
        let request = request.body(body.into()).map_err(ApiError::unanswered)?;
        let response = self.connections.current().send(request).await;
        let code = response.as_ref().map(http::Response::status).ok();
        REQUESTS
            .with_label_values(&[method.as_str(), code.as_ref().map_or("none", |code| code.as_str())])
            .inc();

        let (head, body) = response.map_err(ApiError::unanswered)?.into_parts();
        if head.status.is_success() {
            return Ok(body);
        }
        let retry_after = head.headers.get(header::RETRY_AFTER).and_then(|value| value.to_str().ok());
        Err(ApiError::from_answer(head.status.as_u16(), retry_after, &collect(body).await?))
    }
}

type Header<'a> = (header::HeaderName, &'a str);

async fn collect(body: Body) -> Result<Bytes, ApiError> {
    let body = Limited::new(body, MAX_ANSWER_BYTES).collect().await;
    Ok(body.map_err(|error| ApiError::unanswered(io::Error::other(error)))?.to_bytes())
}

fn encode(object: &impl Serialize) -> Result<Vec<u8>, ApiError> {
    serde_json::to_vec(object).map_err(ApiError::unanswered)
}

/// Percent-encodes text for a URL. RBAC objects may have `?`, `#` or spaces in their names.
fn escape(text: &str) -> impl std::fmt::Display {
    const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_');
    utf8_percent_encode(text, RESERVED)
}

/// Whether a name in the path would lead somewhere else, such as to a `proxy` subresource. Escaping does not prevent
/// that, as the API server decodes a path before it splits it.
fn strays(path: &str) -> bool {
    let (path, _) = path.split_once('?').unwrap_or((path, ""));
    path.split('/').any(|part| matches!(part, "." | "..") || part.contains("%2F"))
}

pub(crate) fn version_path(group: &str, version: &str) -> String {
    match group {
        "" => format!("/api/{}", escape(version)),
        group => format!("/apis/{}/{}", escape(group), escape(version)),
    }
}

fn collection_path(resource: &ResourceType, namespace: &str, query: &[(&str, &str)]) -> String {
    let mut path = version_path(&resource.group, &resource.version);
    if !namespace.is_empty() {
        path += &format!("/namespaces/{}", escape(namespace));
    }
    format!("{path}/{}{}", escape(&resource.plural), query_string(query))
}

/// Options without a value are left out.
fn query_string(options: &[(&str, &str)]) -> String {
    let given = options.iter().filter(|(_, value)| !value.is_empty()).enumerate();
    given
        .map(|(index, (key, value))| format!("{}{key}={}", if index == 0 { '?' } else { '&' }, escape(value)))
        .collect()
}

fn object_path(resource: &ResourceType, name: &Name) -> String {
    format!("{}/{}", collection_path(resource, &name.namespace, &[]), escape(&name.name))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_and_options_stay_text_in_a_path() {
        let roles = ResourceType::new("rbac.authorization.k8s.io", "v1", "Role", "roles");
        assert_eq!(
            object_path(&roles, &Name::new("shop", "a b?dryRun=All#é")),
            "/apis/rbac.authorization.k8s.io/v1/namespaces/shop/roles/a%20b%3FdryRun%3DAll%23%C3%A9"
        );
        let query = [("continue", ""), ("labelSelector", "a/b=c&d"), ("limit", "5")];
        assert_eq!(
            collection_path(&ResourceType::of::<Namespace>(), "", &query),
            "/api/v1/namespaces?labelSelector=a%2Fb%3Dc%26d&limit=5"
        );
    }

    #[test]
    fn no_name_leads_to_another_path() {
        let path = |namespace, name| object_path(&ResourceType::of::<Pod>(), &Name::new(namespace, name));
        for (namespace, name) in [("a", "web/proxy/x"), ("a", ".."), ("a/pods/web/proxy", "b"), (".", "b")] {
            assert!(strays(&path(namespace, name)), "{namespace} {name}");
        }
        assert!(!strays(&(path("a", "..b%2F") + &query_string(&[("labelSelector", "a/b")]))));
    }
}
