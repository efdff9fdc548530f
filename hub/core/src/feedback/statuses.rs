//! The `.status` of the objects that ask for it, as each cluster last reported it. It is kept when the cluster's stream
//! ends.

use std::collections::{BTreeMap, HashMap};

use jiff::Timestamp;
use spokesync_api::names::ClusterName;
use spokesync_proto::ObjectKey;

use crate::{
    effects::Effects,
    model::{BindingName, ObjectStatus},
    placement::Fleet,
    policies::Policies,
    queue::Urgency,
};

#[derive(Default)]
pub struct ObjectStatuses {
    by_cluster: HashMap<ClusterName, BTreeMap<ObjectKey, ObjectStatus>>,
}

impl ObjectStatuses {
    pub fn get(&self, cluster: &ClusterName, key: &ObjectKey) -> Option<&ObjectStatus> {
        self.by_cluster.get(cluster)?.get(key)
    }

    /// Records an object's status on a cluster, or removes it if `status` is `None`. Returns whether that is a change.
    pub fn record(
        &mut self,
        cluster: &ClusterName,
        key: &ObjectKey,
        status: Option<ObjectStatus>,
        now: Timestamp,
    ) -> bool {
        let statuses = self.by_cluster.entry(cluster.clone()).or_default();
        let Some(mut status) = status else { return statuses.remove(key).is_some() };
        let known = statuses.get(key);
        let (json, changed_at) = known.map(|known| (&known.json[..], known.changed_at)).unwrap_or_default();
        status.changed_at = if status.json == json { changed_at } else { Some(now) };
        let is_news = known != Some(&status);
        statuses.insert(key.clone(), status);
        is_news
    }

    pub fn retain(&mut self, cluster: &ClusterName, keeps: impl Fn(&ObjectKey) -> bool) {
        if let Some(statuses) = self.by_cluster.get_mut(cluster) {
            statuses.retain(|key, _| keeps(key));
        }
    }

    /// Drops all statuses of a cluster. Returns the objects that the cluster had reported on.
    pub fn forget(&mut self, cluster: &ClusterName) -> Vec<ObjectKey> {
        self.by_cluster.remove(cluster).unwrap_or_default().into_keys().collect()
    }
}

/// What returned and combined status are derived from.
#[derive(Clone, Copy)]
pub struct FeedbackInputs<'a> {
    pub fleet: Fleet<'a>,
    pub policies: &'a Policies,
    pub statuses: &'a ObjectStatuses,
}

impl FeedbackInputs<'_> {
    /// Asks for a write of the Binding's status, because its `status.errors` may have changed.
    pub fn request_status(self, binding: &BindingName, fx: &mut Effects) {
        self.policies.request_status(binding, Urgency::Outcome, self.fleet, fx);
    }
}
