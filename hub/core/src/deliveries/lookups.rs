//! The lookups of `get` stages. Each is watched for as long as some render asks for it.

use std::{
    collections::{BTreeSet, HashMap},
    mem,
};

use bytes::Bytes;
use spokesync_api::{GetFrom, names::ClusterName};
use spokesync_proto::{Digest, LookupResult, wire::Lookup};
use spokesync_render::render::LookupRequest;

use crate::model::DeliveryId;

/// Who asks for a lookup: a Delivery on one cluster.
pub type Asker = (DeliveryId, ClusterName);
/// The key of a lookup: the cluster that is asked (`None` for the hub), and the digest of the request.
type Topic = (Option<ClusterName>, Digest);

#[derive(Default)]
pub struct Lookups {
    all: HashMap<Topic, Entry>,
    topics: HashMap<Bytes, Topic>,
    /// A counter that goes into each lookup's ID, so that a lookup which is dropped and asked for again is new to the
    /// agent too.
    serial: u64,
    /// The lookups on the hub itself that are to start or end, by their IDs. `None` ends a lookup.
    changes: Vec<(Bytes, Option<Lookup>)>,
}

struct Entry {
    lookup: Lookup,
    result: Option<LookupResult>,
    /// For a lookup on the hub, the resourceVersion of the object that the result is from.
    version: String,
    askers: BTreeSet<Asker>,
}

fn topic(cluster: &ClusterName, request: &LookupRequest) -> Topic {
    ((request.from == GetFrom::Cluster).then(|| cluster.clone()), request.digest)
}

impl Lookups {
    pub fn take_changes(&mut self) -> Vec<(Bytes, Option<Lookup>)> {
        mem::take(&mut self.changes)
    }

    pub fn result(&self, cluster: &ClusterName, request: &LookupRequest) -> Option<&LookupResult> {
        self.all.get(&topic(cluster, request))?.result.as_ref()
    }

    pub fn version(&self, cluster: &ClusterName, request: &LookupRequest) -> &str {
        self.all.get(&topic(cluster, request)).map_or("", |entry| &entry.version)
    }

    /// Records the resourceVersion of the object that a lookup has read. Returns the lookup's askers.
    pub fn note_version(&mut self, id: &[u8], version: String) -> BTreeSet<Asker> {
        let Some(entry) = self.topics.get(id).and_then(|topic| self.all.get_mut(topic)) else {
            return BTreeSet::new();
        };
        entry.version = version;
        entry.askers.clone()
    }

    /// Registers an asker for a lookup. Returns the lookup to send to the cluster, or `None` if the hub answers it.
    pub fn ask(&mut self, asker: Asker, request: &LookupRequest) -> Option<Lookup> {
        let topic = topic(&asker.1, request);
        let entry = self.all.entry(topic.clone()).or_insert_with(|| {
            self.serial += 1;
            let id = Digest::of_parts([request.digest.as_bytes(), &self.serial.to_be_bytes()]).to_wire();
            let lookup = Lookup { id: id.clone(), ..request.lookup.clone() };
            if topic.0.is_none() {
                self.changes.push((id.clone(), Some(lookup.clone())));
            }
            self.topics.insert(id, topic.clone());
            Entry { lookup, result: None, version: String::new(), askers: BTreeSet::new() }
        });
        entry.askers.insert(asker);
        topic.0.is_some().then(|| entry.lookup.clone())
    }

    pub fn release(&mut self, asker: &Asker, request: &LookupRequest) {
        let topic = topic(&asker.1, request);
        if self.all.get_mut(&topic).is_some_and(|entry| entry.askers.remove(asker) && entry.askers.is_empty())
            && let Some(Entry { lookup, .. }) = self.all.remove(&topic)
        {
            self.topics.remove(&lookup.id);
            if topic.0.is_none() {
                self.changes.push((lookup.id, None));
            }
        }
    }

    /// Records the answer to a lookup, and returns its askers if the answer has changed. `from` is the cluster that
    /// answers, or `None` for the hub. An answer is ignored unless it comes from whoever was asked.
    pub fn record(&mut self, from: Option<&ClusterName>, id: &[u8], result: LookupResult) -> BTreeSet<Asker> {
        if let Some(topic) = self.topics.get(id)
            && topic.0.as_ref() == from
            && let Some(entry) = self.all.get_mut(topic)
            && entry.result.as_ref() != Some(&result)
        {
            entry.result = Some(result);
            return entry.askers.clone();
        }
        BTreeSet::new()
    }

    /// Forgets a cluster's answers, because its name has passed to another cluster.
    pub fn forget_answers(&mut self, cluster: &ClusterName) {
        for ((asked, _), entry) in &mut self.all {
            if asked.as_ref() == Some(cluster) {
                entry.result = None;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use spokesync_runtime::Name;

    use super::*;

    #[test]
    fn only_who_was_asked_can_answer_and_a_question_that_comes_back_is_a_new_one() {
        let [oslo, lima]: [ClusterName; 2] = ["oslo", "lima"].map(|name| name.parse().unwrap());
        let request =
            |from| LookupRequest { digest: Digest::of(format!("{from:?}")), from, lookup: Lookup::default() };
        let mut lookups = Lookups::default();
        let asker = (DeliveryId::new(&Name::new("a", "b")), oslo.clone());
        let answer = LookupResult::Fields("{}".into());
        let id = lookups.ask(asker.clone(), &request(GetFrom::Cluster)).unwrap().id;
        assert_eq!(lookups.ask(asker.clone(), &request(GetFrom::Hub)), None);
        let hubs = lookups.changes[0].0.clone();
        for (from, id, askers) in [(&lima, &id, 0), (&oslo, &hubs, 0), (&oslo, &id, 1), (&oslo, &id, 0)] {
            assert_eq!(lookups.record(Some(from), id, answer.clone()).len(), askers);
        }
        lookups.release(&asker, &request(GetFrom::Cluster));
        assert_ne!(lookups.ask(asker, &request(GetFrom::Cluster)).unwrap().id, id);
        assert_eq!(lookups.result(&oslo, &request(GetFrom::Cluster)), None);
    }
}
