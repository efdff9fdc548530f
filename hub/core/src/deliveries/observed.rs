//! The inputs that a Delivery's status was worked out from. The command line compares them with what is on the hub, so
//! that `wait` never mistakes the status of earlier inputs for the status of the present ones.

use std::collections::{BTreeMap, BTreeSet};

use spokesync_api::GetFrom;
use spokesync_proto::Digest;

use super::{Deliveries, compiled::CompiledDelivery};
use crate::{clusters::Clusters, model::DeliveryId, rollout::joint_digest};

/// How many `get` lookups a status lists. Without a limit, a `get` whose name differs by cluster could make the status
/// too large.
const MAX_GETS: usize = 200;

impl Deliveries {
    /// A digest of which clusters the Delivery selects. If `with_labels` is set, it also covers what templates see of
    /// those clusters.
    pub fn selection_digest(&self, id: &DeliveryId, with_labels: bool, clusters: &Clusters) -> String {
        let digests = self.states.of(id).filter(|(_, state)| state.is_selected()).map(|(name, _)| {
            let cluster = if with_labels { clusters.get(name) } else { None };
            let description = cluster.map(|cluster| cluster.description.digest).unwrap_or_default();
            Digest::of_parts([name.as_str().as_bytes(), description.as_bytes()])
        });
        format!("{:.16}", joint_digest(digests).to_string())
    }

    pub(super) fn observed_inputs(
        &self,
        delivery: &CompiledDelivery,
        clusters: &Clusters,
    ) -> BTreeMap<String, String> {
        let mut inputs = delivery.inputs.clone();
        let with_labels = delivery.may_read_clusters();
        let name = if with_labels { "Clusters/labels" } else { "Clusters/names" };
        inputs.insert(name.into(), self.selection_digest(&delivery.id, with_labels, clusters));

        let mut gets = BTreeSet::new();
        for (cluster, state) in self.states.of(&delivery.id) {
            for get in state.gets().filter(|get| get.from == GetFrom::Hub) {
                let lookup = &get.lookup;
                let name = format!("Get/{}/{}/{}", lookup.api_version, lookup.kind, lookup.name);
                gets.insert((name, self.lookups.version(cluster, get).to_owned()));
            }
        }
        inputs.extend(gets.into_iter().take(MAX_GETS));
        inputs
    }
}
