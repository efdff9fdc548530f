//! Follows a resource for ever: a list in pages, a watch, and a new list whenever the watch expires.
//!
//! This does not use `kube`'s watcher, for two reasons. Pages here are sized in bytes, so that memory does not depend
//! on how large the objects are. And a list here ends by naming all the objects that it found, which is the only ground
//! for concluding that any other object is gone.

use std::{collections::HashSet, convert::Infallible, pin::pin, time::Duration};

use futures::AsyncBufReadExt;
use serde::Deserialize;
use serde_json::value::RawValue;
use tokio::{
    sync::{mpsc, watch},
    time::{Instant, sleep, timeout},
};

use crate::{ApiError, Backoff, Kube, Name, RawObject, ResourceType, Revision, View, client::Page};

const PAGE_TARGET_BYTES: usize = 1024 * 1024;
/// A page that grows beyond this size is abandoned, and requested again with a smaller limit. That happens where large
/// objects follow small ones.
const MAX_PAGE_BYTES: usize = 3 * PAGE_TARGET_BYTES;
const FIRST_PAGE_OBJECTS: usize = 16;
const MAX_PAGE_OBJECTS: usize = 500;
/// How often a page is asked for again, while the server says that it is busy.
const PAGE_RETRIES: usize = 3;
/// How long a watch may be silent before it is reopened. Bookmarks come about once a minute, so a watch that is silent
/// for longer may be half open, and reopening it costs little.
const SILENCE_LIMIT: Duration = Duration::from_secs(90);

/// Which objects to follow.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Query {
    pub resource: ResourceType,
    /// The namespace to follow, or empty for all namespaces.
    pub namespace: String,
    pub labels: String,
    pub fields: String,
    pub view: View,
}

impl Query {
    pub fn all(resource: ResourceType) -> Self {
        Self {
            resource,
            namespace: String::new(),
            labels: String::new(),
            fields: String::new(),
            view: View::Full,
        }
    }

    pub fn one(resource: ResourceType, name: &Name) -> Self {
        Self {
            namespace: name.namespace.clone(),
            fields: format!(
                "metadata.name={}",
                name.name.replace('\\', r"\\").replace(',', r"\,").replace('=', r"\=")
            ),
            ..Self::all(resource)
        }
    }

    fn options<'a>(&'a self, more: &[(&'a str, &'a str)]) -> Vec<(&'a str, &'a str)> {
        [&[("labelSelector", &*self.labels), ("fieldSelector", &*self.fields)], more].concat()
    }
}

#[derive(Debug)]
pub enum WatchEvent {
    /// The object exists, in this state.
    Present(RawObject),
    /// The object is gone, or no longer matches the query.
    Deleted(RawObject),
    /// A list is complete: at `revision`, these objects existed and no others.
    Listed { names: HashSet<Name>, revision: Revision },
    /// The list or the watch has failed, and will be retried. The earlier events still stand, but may be out of date.
    Failed(ApiError),
    /// The watch goes on after a failure, with nothing missed.
    Resumed,
}

/// Reads a list page by page.
pub struct Pages<'a> {
    kube: &'a Kube,
    query: &'a Query,
    limit: usize,
    /// The `continue` token for the next page, or `None` after the last page.
    token: Option<String>,
}

impl<'a> Pages<'a> {
    pub fn new(kube: &'a Kube, query: &'a Query) -> Self {
        Self { kube, query, limit: FIRST_PAGE_OBJECTS, token: Some(String::new()) }
    }

    pub async fn next(&mut self) -> Result<Option<Page>, ApiError> {
        let Some(token) = &self.token else { return Ok(None) };
        let query = self.query;
        let mut retries = 0..PAGE_RETRIES;
        loop {
            // At a limit of one, a page may have any size. So a server that ignores `limit` is read whole in the end.
            let max_bytes = if self.limit > 1 { MAX_PAGE_BYTES } else { usize::MAX };
            let limit = self.limit.to_string();
            let options = query.options(&[("limit", &limit), ("continue", token)]);
            match self.kube.list(&query.resource, &query.namespace, query.view, &options, max_bytes).await {
                Err(error) => sleep(retries.next().and(error.retry_after()).ok_or(error)?).await,
                Ok(None) => self.limit = self.limit.div_ceil(16),
                Ok(Some(page)) => {
                    self.limit = next_limit(self.limit, page.objects.len(), page.bytes);
                    self.token = page.next.clone();
                    return Ok(Some(page));
                }
            }
        }
    }
}

/// Lists the objects and passes them to `take` one by one, holding no more than a page in memory.
pub async fn list_each(kube: &Kube, query: &Query, mut take: impl FnMut(RawObject)) -> Result<(), ApiError> {
    let mut pages = Pages::new(kube, query);
    while let Some(page) = pages.next().await? {
        page.objects.into_iter().for_each(&mut take);
    }
    Ok(())
}

/// Returns the whole list. Use it for a list that is known to be small, or that is needed whole.
pub async fn list_all(kube: &Kube, query: &Query) -> Result<Vec<RawObject>, ApiError> {
    let mut objects = Vec::new();
    list_each(kube, query, |object| objects.push(object)).await.map(|()| objects)
}

/// The `limit` for the next page. It at most doubles, because small objects at the start of a list say little about the
/// rest.
fn next_limit(limit: usize, objects: usize, bytes: usize) -> usize {
    let fitting = PAGE_TARGET_BYTES * objects.max(1) / bytes.max(1);
    fitting.clamp(1, MAX_PAGE_OBJECTS.min(limit * 2))
}

/// The revision of the newest object. A follower that has reached this revision has sent every object that exists now.
pub async fn newest_revision(kube: &Kube, query: Query) -> Result<Revision, ApiError> {
    let mut newest = Revision::default();
    list_each(kube, &Query { view: View::Metadata, ..query }, |object| {
        newest = newest.max(object.revision())
    })
    .await?;
    Ok(newest)
}

/// How far a follower has come.
#[derive(Clone, Copy, Debug, Default)]
pub struct Progress {
    /// All events up to this revision have been sent.
    pub revision: Revision,
    /// The server has refused the follower's last attempt to list or watch.
    pub is_refused: bool,
}

/// Sends what happens to the objects of `query`, each event wrapped by `wrap`, until the future is dropped.
pub async fn follow<T>(
    kube: Kube,
    query: Query,
    events: mpsc::Sender<T>,
    wrap: impl Fn(WatchEvent) -> T,
) -> Infallible {
    follow_with_progress(kube, query, events, wrap, watch::Sender::default()).await
}

pub async fn follow_with_progress<T>(
    kube: Kube,
    query: Query,
    events: mpsc::Sender<T>,
    wrap: impl Fn(WatchEvent) -> T,
    progress: watch::Sender<Progress>,
) -> Infallible {
    let mut follower = Follower { kube, query, events, wrap, position: None, progress, failing: false };
    let mut backoff = Backoff::jittered(Duration::from_millis(100), Duration::from_secs(10));
    loop {
        let started = Instant::now();
        let result = follower.catch_up_and_watch().await;
        if started.elapsed() > Duration::from_secs(10) {
            backoff.reset();
        }
        let mut pause = backoff.next_delay();
        if let Err(error) = result {
            pause += error.retry_after().unwrap_or_default();
            follower.fail(error).await;
        }
        sleep(pause).await;
    }
}

struct Follower<T, F> {
    kube: Kube,
    query: Query,
    events: mpsc::Sender<T>,
    wrap: F,
    /// The resourceVersion up to which everything has been sent. `None` means that a new list is needed.
    position: Option<String>,
    progress: watch::Sender<Progress>,
    failing: bool,
}

impl<T, F: Fn(WatchEvent) -> T> Follower<T, F> {
    async fn send(&self, event: WatchEvent) {
        // A receiver that is gone belongs to an owner that is about to drop this task too.
        let _ = self.events.send((self.wrap)(event)).await;
    }

    fn advance(&mut self, position: String) {
        self.progress.send_replace(Progress { revision: Revision::of(&position), is_refused: false });
        self.position = Some(position);
    }

    async fn catch_up_and_watch(&mut self) -> Result<(), ApiError> {
        if self.position.is_some() && self.is_ahead_of_the_server().await? {
            tracing::warn!(resource = %self.query.resource, "the API server has gone back in time; listing again");
            self.position = None;
        }
        if self.position.is_none() {
            self.list().await?;
        }
        self.watch(&self.position.clone().unwrap_or_default()).await
    }

    /// Whether the follower's position is newer than the server's state, as after a restore of etcd. The server would
    /// accept a watch from that position, and send nothing on it.
    async fn is_ahead_of_the_server(&self) -> Result<bool, ApiError> {
        // The label selector is left out, so that the server need not search for a match. The field selector stays,
        // because this user may be allowed to list nothing else.
        let Query { resource, namespace, fields, .. } = &self.query;
        let options = [("fieldSelector", &**fields), ("limit", "1")];
        let page = self.kube.list(resource, namespace, View::Metadata, &options, MAX_PAGE_BYTES).await?;
        Ok(page.is_none_or(|page| Revision::of(&page.resource_version) < self.progress.borrow().revision))
    }

    async fn list(&mut self) -> Result<(), ApiError> {
        let mut pages = Pages::new(&self.kube, &self.query);
        let mut names = HashSet::new();
        let mut position = String::new();
        while let Some(page) = pages.next().await? {
            position = page.resource_version;
            for object in page.objects {
                names.insert(object.name.clone());
                self.send(WatchEvent::Present(object)).await;
            }
        }
        self.send(WatchEvent::Listed { names, revision: Revision::of(&position) }).await;
        self.advance(position);
        Ok(())
    }

    async fn watch(&mut self, position: &str) -> Result<(), ApiError> {
        let query = &self.query;
        let options = query.options(&[
            ("watch", "true"),
            ("allowWatchBookmarks", "true"),
            ("resourceVersion", position),
        ]);
        let mut given_up = pin!(self.kube.connections().given_up());
        let mut lines = self.kube.open_watch(&query.resource, &query.namespace, query.view, &options).await?;
        if std::mem::take(&mut self.failing) {
            tracing::info!(resource = %self.query.resource, "watch is working again");
            self.send(WatchEvent::Resumed).await;
            self.progress.send_modify(|progress| progress.is_refused = false);
        }
        loop {
            let mut line = Vec::new();
            let read = tokio::select! {
                read = timeout(SILENCE_LIMIT, lines.read_until(b'\n', &mut line)) => read,
                () = &mut given_up => return Ok(()),
            };
            match read {
                Ok(Ok(_)) if line.ends_with(b"\n") => self.handle_line(line.into()).await?,
                // However the stream ended, it can go on from `position`.
                _ => return Ok(()),
            }
        }
    }

    async fn handle_line(&mut self, line: bytes::Bytes) -> Result<(), ApiError> {
        #[derive(Deserialize)]
        struct Line<'a> {
            r#type: &'a str,
            #[serde(borrow)]
            object: &'a RawValue,
        }
        let Line { r#type, object } = serde_json::from_slice(&line).map_err(ApiError::unreadable)?;
        if r#type == "ERROR" {
            return Err(ApiError::Refused(serde_json::from_str(object.get()).map_err(ApiError::unreadable)?));
        }
        let object = self.query.view.parse(line.slice_ref(object.get().as_bytes()))?;
        let position = object.resource_version.clone();
        match r#type {
            "ADDED" | "MODIFIED" => self.send(WatchEvent::Present(object)).await,
            "DELETED" => self.send(WatchEvent::Deleted(object)).await,
            _ => {}
        }
        self.advance(position);
        Ok(())
    }

    async fn fail(&mut self, error: ApiError) {
        // These errors call for a new list. With 410 the position is too old, and with 504 it is too new. With 404 the
        // resource is gone, and would come back as a different resource.
        if matches!(error.code(), Some(404 | 410 | 504)) {
            self.position = None;
        }
        if error.code() == Some(410) {
            return;
        }
        if !std::mem::replace(&mut self.failing, true) {
            tracing::warn!(resource = %self.query.resource, %error, "cannot watch; retrying");
        }
        let is_refused = error.is_lasting();
        self.send(WatchEvent::Failed(error)).await;
        self.progress.send_modify(|progress| progress.is_refused = is_refused);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pages_shrink_at_once_and_grow_by_steps() {
        assert_eq!(next_limit(16, 16, 16 * 200), 32);
        assert_eq!(next_limit(400, 400, 400 * 200), 500);
        assert_eq!(next_limit(500, 500, 500 * 128 * 1024), 8);
        assert_eq!(next_limit(16, 16, 16 * 1_500_000), 1);
    }
}
