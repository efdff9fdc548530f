//! The watches that feed the core, and the proof that they have caught up with the API server.

use std::{collections::HashMap, time::Duration};

use futures::{FutureExt, StreamExt, stream};
use spokesync_hub_core::{
    Input,
    effects::{CatchUpFor, Probe},
    model::Watched,
};
use spokesync_runtime::{
    Kube,
    watch::{Progress, Query, WatchEvent, follow_with_progress, newest_revision},
};
use tokio::{
    sync::{mpsc, watch},
    task::{AbortHandle, JoinSet},
    time::timeout,
};

const PROBES_AT_A_TIME: usize = 8;
/// How long to wait for a watch to catch up. A watch that takes longer is named in status, and is waited for again.
const PATIENCE: Duration = Duration::from_secs(10);

struct Watch {
    task: AbortHandle,
    query: Query,
    progress: watch::Receiver<Progress>,
}

pub struct Watches {
    kube: Kube,
    inputs: mpsc::Sender<Input>,
    running: HashMap<Watched, Watch>,
}

impl Watches {
    pub fn new(kube: Kube, inputs: mpsc::Sender<Input>) -> Self {
        Self { kube, inputs, running: HashMap::new() }
    }

    /// Starts the watch that `watched` names, in place of any existing one.
    pub fn start(
        &mut self,
        tasks: &mut JoinSet<()>,
        watched: Watched,
        query: Query,
        wrap: impl Fn(WatchEvent) -> Input + Send + Sync + 'static,
    ) {
        self.stop(&watched);
        let (sender, progress) = watch::channel(Progress::default());
        let follow =
            follow_with_progress(self.kube.clone(), query.clone(), self.inputs.clone(), wrap, sender);
        self.running.insert(watched, Watch { task: tasks.spawn(follow.map(drop)), query, progress });
    }

    pub fn stop(&mut self, watched: &Watched) {
        if let Some(watch) = self.running.remove(watched) {
            watch.task.abort();
        }
    }

    pub fn workload_count(&self) -> usize {
        self.running.keys().filter(|watched| matches!(watched, Watched::Workload(_))).count()
    }

    /// Returns a future that waits for the watches in `probes` to catch up, and then tells the core. The answer goes
    /// through the same channel as the watches' events, so the core gets it after them.
    pub fn catch_up(&self, purpose: CatchUpFor, probes: Vec<Probe>) -> impl Future<Output = ()> + use<> {
        let checks = Vec::from_iter(probes.into_iter().filter_map(|Probe { watched, only }| {
            let Watch { query, progress, .. } = self.running.get(&watched)?;
            let query = only.map_or_else(|| query.clone(), |name| Query::one(query.resource.clone(), &name));
            let is_vital = matches!(watched, Watched::Control(_));
            Some(check(self.kube.clone(), query, progress.clone(), is_vital).boxed())
        }));
        let inputs = self.inputs.clone();
        async move {
            let mut results = stream::iter(checks).buffer_unordered(PROBES_AT_A_TIME);
            let mut verdict = Ok(());
            while let Some(result) = results.next().await {
                if result.is_err() {
                    verdict = result;
                    break;
                }
            }
            let _ = inputs.send(Input::CaughtUp(purpose, verdict)).await;
        }
    }
}

/// Waits until one watch has caught up with the API server. A watch that the server refuses counts as caught up, as it
/// holds up only the owners that use it, and their status says so. The exception is a vital watch, on which the whole
/// hub depends.
async fn check(
    kube: Kube,
    query: Query,
    mut progress: watch::Receiver<Progress>,
    is_vital: bool,
) -> Result<(), String> {
    let resource = query.resource.clone();
    let newest = match newest_revision(&kube, query).await {
        Ok(newest) => newest,
        Err(error) if error.is_lasting() && !is_vital => return Ok(()),
        Err(error) => return Err(format!("the hub cannot list {resource}: {error}")),
    };
    // A watch that is stopped meanwhile has no more events to deliver, so it counts as caught up.
    let caught_up =
        progress.wait_for(|progress| progress.revision >= newest || progress.is_refused && !is_vital);
    timeout(PATIENCE, caught_up.map(drop))
        .await
        .map_err(|_| format!("the hub's watch of {resource} is behind"))
}
