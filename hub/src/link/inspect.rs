//! The service `Inspect`: viewers ask and preview, and agents come to answer.

use std::{sync::Arc, time::Duration};

use futures::{Stream, StreamExt, stream, stream::BoxStream};
use spokesync_api::Right;
use spokesync_hub_core::{
    model::{OwnerId, Viewer},
    requests::Reach,
};
use spokesync_proto::{
    chunks,
    inspect::{MAX_PREVIEW_BYTES, QUESTION_HEADER},
    wire::{Chunk, Question, Reply, inspect_server::Inspect, question::Subject},
};
use spokesync_runtime::abbreviate;
use tokio::{sync::mpsc, task::JoinSet, time::timeout};
use tonic::{Request, Response, Status, Streaming};

use super::{Service, origin};
use crate::inspect::{fan_out, reach_of};

/// How many replies may wait for a viewer's connection.
const WAITING_REPLIES: usize = 4;
const UPLOAD_DEADLINE: Duration = Duration::from_mins(1);

/// Runs `work` in a task that the returned stream owns. A stream is not polled while its reader stalls, and the work must
/// still end when its time is up or its right is revoked.
fn in_a_task<T: Send + 'static, F: Future<Output = Result<(), String>> + Send + 'static>(
    work: impl FnOnce(mpsc::Sender<T>) -> F,
) -> impl Stream<Item = Result<T, Status>> {
    let (sender, receiver) = mpsc::channel(WAITING_REPLIES);
    let mut task = JoinSet::new();
    task.spawn(work(sender));
    stream::try_unfold((receiver, task), async |(mut receiver, mut task)| {
        if let Some(item) = receiver.recv().await {
            return Ok(Some((item, (receiver, task))));
        }
        match task.join_next().await {
            Some(Ok(Ok(()))) => Ok(None),
            Some(Ok(Err(reason))) => Err(Status::aborted(abbreviate(&reason, 2000))),
            _ => Err(Status::internal("the hub has failed to answer")),
        }
    })
}

/// Checks that the viewer's right covers the question. Returns what the hub's log calls the question.
fn admit(viewer: &Viewer, reach: &Reach, question: &Question) -> Result<String, Status> {
    let right = match &question.subject {
        Some(Subject::Objects(_)) => Right::Objects,
        Some(Subject::Logs(_)) => Right::Logs,
        Some(Subject::Tree(owner) | Subject::Runs(owner)) => {
            let id = OwnerId::parse(owner).ok_or_else(|| Status::invalid_argument("it names no owner"))?;
            if reach.is_a_tenants && id.as_delivery().is_none_or(|id| id.namespace() != viewer.namespace) {
                return Err(Status::permission_denied(
                    "a tenant can ask only about the owners in its own namespace",
                ));
            }
            Right::Objects
        }
        Some(Subject::DryRun(_) | Subject::Removals(_)) | None => {
            return Err(Status::invalid_argument("the hub does not take that question"));
        }
    };
    if viewer.right != right {
        return Err(Status::permission_denied(format!("that question needs the kind {}", right.kind())));
    }
    Ok(abbreviate(&question.summary(), 300))
}

async fn read_whole(mut chunks: Streaming<Chunk>) -> Result<Vec<u8>, String> {
    let mut bytes = Vec::new();
    while let Some(chunk) = chunks.message().await.map_err(|status| status.message().to_owned())? {
        bytes.extend_from_slice(&chunk.data);
        if bytes.len() > MAX_PREVIEW_BYTES {
            return Err(format!("the request is larger than {} MiB", MAX_PREVIEW_BYTES >> 20));
        }
    }
    Ok(bytes)
}

impl Service {
    /// Identifies the calling viewer by its certificate, and finds what its Inspection lets it reach.
    async fn viewer(&self, viewer: Option<Viewer>) -> Result<(Viewer, Reach), Status> {
        let viewer =
            viewer.ok_or_else(|| Status::unauthenticated("this needs the certificate of an Inspection"))?;
        let reach = reach_of(&self.engine, &viewer).await.map_err(Status::permission_denied)?;
        Ok((viewer, reach))
    }
}

fn viewer_of<T>(request: &Request<T>) -> Option<Viewer> {
    Viewer::of(origin(request)?.certificate.as_ref()?)
}

fn log(viewer: &Viewer, reach: &Reach, question: &str) {
    let (kind, clusters) = (viewer.right.kind(), reach.targets.len());
    tracing::info!(kind, inspection = %reach.inspection, clusters, question, "looking into clusters");
}

#[tonic::async_trait]
impl Inspect for Service {
    type AskStream = BoxStream<'static, Result<Reply, Status>>;
    type PreviewStream = BoxStream<'static, Result<Chunk, Status>>;
    type ServeStream = BoxStream<'static, Result<Chunk, Status>>;

    async fn ask(&self, request: Request<Question>) -> Result<Response<Self::AskStream>, Status> {
        let (viewer, reach) = self.viewer(viewer_of(&request)).await?;
        let question = request.into_inner();
        log(&viewer, &reach, &admit(&viewer, &reach, &question)?);
        let relay = Arc::clone(&self.relay);
        let replies =
            in_a_task(async move |replies| fan_out(&relay, &viewer, reach, question, replies).await);
        Ok(Response::new(replies.boxed()))
    }

    async fn preview(
        &self,
        request: Request<Streaming<Chunk>>,
    ) -> Result<Response<Self::PreviewStream>, Status> {
        let (viewer, reach) = self.viewer(viewer_of(&request)).await?;
        log(&viewer, &reach, "preview");
        let previewer = Arc::clone(&self.previewer);
        let result = in_a_task(async move |sender: mpsc::Sender<Chunk>| {
            let upload = async {
                let upload = timeout(UPLOAD_DEADLINE, read_whole(request.into_inner()));
                upload.await.map_err(|_| "the request takes too long to arrive")?
            };
            for chunk in chunks::split(previewer.answer(viewer, reach, upload).await?.into()) {
                let _ = sender.send(chunk).await;
            }
            Ok(())
        });
        Ok(Response::new(result.boxed()))
    }

    async fn serve(&self, request: Request<Streaming<Chunk>>) -> Result<Response<Self::ServeStream>, Status> {
        let certificate = self.presented(&request).filter(|certificate| self.is_current(certificate));
        let certificate =
            certificate.ok_or_else(|| Status::unauthenticated("this needs a cluster's certificate"))?;
        let id = request.metadata().get(QUESTION_HEADER).and_then(|id| id.to_str().ok()?.parse().ok());
        let question = id.and_then(|id| self.relay.serve(&certificate, id, request.into_inner()));
        let question =
            question.ok_or_else(|| Status::not_found("no such question waits for this cluster"))?;
        Ok(Response::new(question.map(Ok).boxed()))
    }
}
