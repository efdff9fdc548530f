//! What a Delivery's status is about. The command line compares that with what is on the hub now, so that `wait`
//! never takes the status of earlier inputs for that of the present ones.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::json;
use spokesync_api::{GetFrom, names::ClusterName};
use spokesync_proto::{Digest, wire::answer::Finding};

use super::{Hub, WriteKey, deliveries::GATHER};
use crate::deliver::Presence;

/// So that a `get` whose name differs by cluster cannot outgrow the status.
const MAX_GETS: usize = 200;

impl Hub {
    /// Stands for all in the cluster's record that can bear on a render.
    pub(super) fn description(&self, cluster: &ClusterName) -> Option<Digest> {
        let record = self.clusters.get(cluster.as_str())?;
        let parts =
            json!([self.labels_of(cluster), record.annotations, record.spec.as_ref().ok(), record.deleting]);
        Some(Digest::of(parts.to_string()))
    }

    /// Stands for which clusters the Delivery selects, and `with_labels` also for what its templates see of them.
    pub fn selection_digest(&self, delivery: &str, with_labels: bool) -> String {
        let selected =
            self.deliveries.sites_of(delivery).filter(|(_, site)| site.presence == Presence::Selected);
        let sum = selected.fold(Digest::default(), |sum, (cluster, _)| {
            let describe = || self.descriptions.get(cluster).copied().or_else(|| self.description(cluster));
            let description = if with_labels { describe().unwrap_or_default() } else { Digest::default() };
            sum.combine(
                Digest::of_parts([cluster.as_str().as_bytes(), description.as_bytes()]),
                u128::wrapping_add,
            )
        });
        format!("{:.16}", sum.to_string())
    }

    pub(super) fn observed_inputs(&self, delivery: &str) -> BTreeMap<String, String> {
        let Some(plan) = self.deliveries.plans.get(delivery) else { return BTreeMap::new() };
        let mut inputs = plan.inputs.clone();
        let with_labels = plan.may_read_clusters();
        let name = if with_labels { "Clusters/labels" } else { "Clusters/names" };
        inputs.insert(name.into(), self.selection_digest(delivery, with_labels));

        let mut gets = BTreeSet::new();
        for (cluster, site) in self.deliveries.sites_of(delivery) {
            for question in site.questions().filter(|question| question.from == GetFrom::Hub) {
                let lookup = &question.lookup;
                let name = format!("Get/{}/{}/{}", lookup.api_version, lookup.kind, lookup.name);
                gets.insert((name, self.bench.lookups.version(cluster, question).to_owned()));
            }
        }
        inputs.extend(gets.into_iter().take(MAX_GETS));
        inputs
    }

    pub(super) fn record_own_answer(&mut self, id: &[u8], finding: Finding, version: String) {
        self.record_answer(None, id, finding);
        for (delivery, _) in self.bench.lookups.note_version(id, version) {
            self.pacer.mark(WriteKey::Delivery(delivery), self.now.instant + GATHER);
        }
    }
}
