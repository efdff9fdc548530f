//! WorkloadClusters, and the state of each one's link.

use serde_json::json;
use spokesync_api::{
    Verdict, WorkloadCluster, WorkloadClusterStatus,
    names::{ClusterName, label},
};
use spokesync_proto::ObjectKey;

use super::{Action, Hub, Step, Write, WriteKey};
use crate::fleet::{Link, Member, Report};

const CONNECTED: &str = "Connected";

impl Hub {
    /// Something changed that describes the cluster of this name.
    pub(super) fn update_cluster(&mut self, name: &str) {
        // The schema refuses any other name.
        let Ok(name) = name.parse::<ClusterName>() else { return };
        let Some(record) = self.clusters.get(name.as_str()).filter(|record| !record.deleting) else {
            self.resolver.set_cluster(&name, None);
            self.customizer.set_properties(&name, None);
            let was_member = self.fleet.members.remove(&name).is_some();
            return self.actions.extend(was_member.then_some(Action::Enrol(name, None)));
        };
        let identity = record.spec.as_ref().ok().and_then(|spec| spec.identity.clone());

        let (labels, properties) = self.inventory.describe(&name, record);
        self.customizer.set_properties(&name, Some(properties));
        // Delivering to the hub's own API server would overwrite the originals.
        let is_hub = labels.get(label::HUB_CLUSTER).is_some_and(|value| value == "true")
            || identity
                .as_ref()
                .is_some_and(|id| Some(&id.cluster_uid) == self.settings.cluster_uid.as_ref());
        self.resolver.set_cluster(&name, (!is_hub).then_some(labels));

        let join_id = identity.as_ref().map(|identity| identity.join_id.clone());
        if self.fleet.members.get(&name).is_none_or(|member| member.join_id != join_id) {
            let mut conditions = record.status.iter().flat_map(|status| &status.conditions);
            let was_connected = conditions.any(|c| c.r#type == CONNECTED && c.status == "True");
            let link = if was_connected && !self.is_warm() { Link::Expected } else { Link::Disconnected };
            // Nothing that was heard under an earlier join holds for this one.
            let earlier = self.fleet.members.insert(name.clone(), Member::new(join_id, link));
            earlier
                .iter()
                .flat_map(|member| member.statuses.keys())
                .for_each(|key| self.status_changed(key, &name));
            self.actions.push(Action::Enrol(name.clone(), identity));
            self.mark_bindings_to(&name);
        }
        self.pacer.mark(WriteKey::Cluster(name), self.now.instant);
    }

    pub(super) fn update_all_clusters(&mut self) {
        self.clusters.keys().cloned().collect::<Vec<_>>().iter().for_each(|name| self.update_cluster(name));
    }

    pub(super) fn follow_managed_clusters(&mut self, follow: bool) {
        if follow != self.inventory.managed_clusters.is_some() {
            self.inventory.managed_clusters = follow.then(Default::default);
            self.actions.push(Action::FollowManagedClusters(follow));
            self.update_all_clusters();
        }
    }

    pub(super) fn set_link(&mut self, cluster: &ClusterName, link: Link) {
        let Some(member) = self.fleet.members.get_mut(cluster) else { return };
        member.link = link;
        if link == Link::Connected {
            // What the agent took back as its last stream broke would otherwise stay for ever.
            let resolver = &self.resolver;
            member
                .statuses
                .retain(|key, _| resolver.uses_of(key).any(|(_, to, _)| to.destinations.contains(cluster)));
            self.pending.pictures.insert(cluster.clone());
        }
        self.pacer.mark(WriteKey::Cluster(cluster.clone()), self.now.instant);
        self.mark_bindings_to(cluster);
    }

    pub(super) fn give_up_on_expected_clusters(&mut self) {
        let expected = self.fleet.members.iter().filter(|(_, member)| member.link == Link::Expected);
        for cluster in expected.map(|(name, _)| name.clone()).collect::<Vec<_>>() {
            self.set_link(&cluster, Link::Disconnected);
        }
    }

    pub(super) fn record_report(&mut self, cluster: &ClusterName, report: Report) {
        let Some(member) = self.fleet.members.get_mut(cluster) else { return };
        let (units, objects) = member.record(report, self.now.wall);
        units.iter().filter_map(|id| id.as_binding()).for_each(|name| self.mark_status(&name.into()));
        objects.iter().for_each(|key| self.status_changed(key, cluster));
    }

    fn status_changed(&mut self, key: &ObjectKey, cluster: &ClusterName) {
        self.mark_return(key);
        self.combiner.update_row(key, cluster);
    }

    fn mark_bindings_to(&mut self, cluster: &ClusterName) {
        let bindings: Vec<_> = self.resolver.bindings_to(cluster).cloned().collect();
        bindings.iter().for_each(|name| self.mark_status(name));
    }

    pub(super) fn cluster_write(&self, name: &ClusterName) -> Option<Write> {
        let (record, member) = (self.clusters.get(name.as_str())?, self.fleet.members.get(name)?);
        let is_labelled = record.labels.get(label::CLUSTER_NAME).is_some_and(|value| value == name.as_str());
        let label =
            (!is_labelled).then(|| Step::Merge(json!({"metadata": {"labels": {label::CLUSTER_NAME: name}}})));

        let verdict = match (member.link, &member.join_id) {
            (Link::Expected, _) => None,
            (Link::Connected, _) => Some(Verdict::new(CONNECTED, true, "StreamOpen", "")),
            (Link::Disconnected, Some(_)) => Some(Verdict::new(
                CONNECTED,
                false,
                "StreamClosed",
                "its agent has no stream open to the hub",
            )),
            (Link::Disconnected, None) => {
                let message = format!(
                    "no agent has joined; make its token with `spokesync token create --cluster {name}`"
                );
                Some(Verdict::new(CONNECTED, false, "NotJoined", message))
            }
        };
        let stored = record.status.as_ref().map_or(&[][..], |status| &status.conditions);
        let status = verdict.and_then(|verdict| {
            record.set_status(WorkloadClusterStatus {
                conditions: vec![verdict.into_condition(stored, self.now.wall)],
            })
        });
        Some(record.write::<WorkloadCluster>(label.into_iter().chain(status)))
    }
}
