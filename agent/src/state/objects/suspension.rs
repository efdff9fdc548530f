//! The two switches that stop all writes to workload objects.

use std::mem;

use serde_json::Value;
use spokesync_api::{Reason, names::annotation};
use spokesync_runtime::watch::WatchEvent;

use crate::{
    object::{Live, Problem},
    state::{Agent, model::queue::Blocker},
};

pub struct Suspension {
    /// Whether the WorkloadCluster's `spec.suspend` suspends the agent.
    pub by_hub: bool,
    /// Whether the annotation on the agent's Namespace suspends the agent, or `None` until that Namespace has been
    /// read.
    pub at_home: Option<bool>,
}

impl Suspension {
    pub fn new(by_hub: bool) -> Self {
        Self { by_hub, at_home: None }
    }

    /// Returns `Some` if a write to this object must wait. Inside is the problem to report, which is `None` while the
    /// agent's Namespace has yet to be read.
    pub fn stops(&self, live: Option<&Live>) -> Option<Option<Problem>> {
        let place = match self.at_home {
            _ if self.by_hub => "spec.suspend on its WorkloadCluster".into(),
            None => return Some(None),
            Some(true) => format!("{} on the agent's namespace", annotation::SUSPEND),
            Some(false) if live?.suspended => format!("{} on the cluster's object", annotation::SUSPEND),
            Some(false) => return None,
        };
        Some(Some(Problem::new(Reason::Suspended, format!("a change to it waits because of {place}"))))
    }
}

impl Agent {
    pub(crate) fn suspend_for_hub(&mut self, suspended: bool) {
        if mem::replace(&mut self.suspension.by_hub, suspended) != suspended {
            self.dirty.extend(self.queue.blocked_by(Blocker::Resumption));
        }
    }

    pub(crate) fn observe_home(&mut self, event: WatchEvent) {
        self.suspension.at_home = Some(match event {
            WatchEvent::Present(namespace) => namespace
                .decode()
                .is_ok_and(|json: Value| json["metadata"]["annotations"][annotation::SUSPEND] == "true"),
            // An agent that may not read its Namespace cannot be suspended this way.
            WatchEvent::Failed(error) if error.code() != Some(403) => return,
            _ => self.suspension.at_home.unwrap_or(false),
        });
        self.dirty.extend(self.queue.blocked_by(Blocker::Resumption));
        self.reports.review_cluster();
    }
}
