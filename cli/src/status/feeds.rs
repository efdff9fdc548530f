//! Local caches of whole kinds, each kept up to date by a watch.

use std::{collections::BTreeMap, time::Duration};

use futures::FutureExt;
use serde::de::DeserializeOwned;
use spokesync_runtime::{
    ApiError, Kube, Name, RawObject,
    watch::{Query, WatchEvent, follow},
};
use tokio::{sync::mpsc, task::JoinSet, time::timeout};

pub struct Feeds {
    pub mirrors: Vec<Mirror>,
    kube: Kube,
    sender: mpsc::Sender<(usize, WatchEvent)>,
    events: mpsc::Receiver<(usize, WatchEvent)>,
    watches: JoinSet<()>,
}

impl Feeds {
    pub fn new(kube: Kube) -> Self {
        let (sender, events) = mpsc::channel(32);
        Self { mirrors: Vec::new(), kube, sender, events, watches: JoinSet::new() }
    }

    /// Starts to watch the query's objects. Returns the index of their cache in `mirrors`.
    pub fn follow(&mut self, query: Query) -> usize {
        let index = self.mirrors.len();
        self.watches.spawn(
            follow(self.kube.clone(), query, self.sender.clone(), move |event| (index, event)).map(drop),
        );
        self.mirrors.push(Mirror::default());
        index
    }

    /// Waits until each query has been listed, or has failed.
    pub async fn load(&mut self) {
        while self.mirrors.iter().any(|mirror| !mirror.is_listed && mirror.error.is_none())
            && let Some((index, event)) = self.events.recv().await
        {
            self.mirrors[index].observe(event);
        }
    }

    pub async fn run_for(&mut self, time: Duration) {
        let run = async {
            while let Some((index, event)) = self.events.recv().await {
                self.mirrors[index].observe(event);
            }
        };
        let _ = timeout(time, run).await;
    }
}

#[derive(Default)]
pub struct Mirror {
    objects: BTreeMap<Name, RawObject>,
    pub is_listed: bool,
    pub error: Option<ApiError>,
}

impl Mirror {
    fn observe(&mut self, event: WatchEvent) {
        match event {
            WatchEvent::Present(object) => drop(self.objects.insert(object.name.clone(), object)),
            WatchEvent::Deleted(object) => drop(self.objects.remove(&object.name)),
            WatchEvent::Listed { names, .. } => {
                self.objects.retain(|name, _| names.contains(name));
                self.is_listed = true;
                self.error = None;
            }
            WatchEvent::Resumed => self.error = None,
            WatchEvent::Failed(error) => self.error = Some(error),
        }
    }

    pub fn decode<T: DeserializeOwned>(&self) -> Vec<T> {
        self.objects.values().filter_map(|object| object.decode().ok()).collect()
    }
}
