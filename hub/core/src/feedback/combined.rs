//! StatusCollectors, and the CombinedStatus objects that should exist.

use std::{
    collections::{BTreeMap, BTreeSet},
    mem,
    sync::Arc,
};

use serde_json::json;
use spokesync_api::{
    CombinedStatus, StatusCollector, StatusCollectorSpec, StatusCollectorStatus, names::ClusterName,
};
use spokesync_proto::{Digest, ObjectKey};
use spokesync_runtime::{ApiError, Name, ResourceType, watch::WatchEvent};

use super::{
    combine::{CombineDone, CombineJob, CombineRequest, Combiner, Subject},
    combined_status::{StoredCombined, combined_content, combined_digest, combined_name},
    statuses::{FeedbackInputs, ObjectStatuses},
};
use crate::{
    effects::Effects,
    model::{BindingName, OwnerId, Step, Store, Table, Write, WriteKey},
    policies::{StatusRemarks, resolve::Workload},
    queue::Urgency,
};

#[derive(Default)]
pub struct Combined {
    collectors: Table<StatusCollectorSpec, StatusCollectorStatus>,
    combiner: Combiner,
    stored: Store<Name, StoredCombined>,
    wanted: BTreeMap<Name, Wanted>,
    names: BTreeMap<Subject, Name>,
    /// The stored CombinedStatus objects that are left as they are until more is known of their Binding or its
    /// clusters.
    deferred: BTreeSet<Name>,
}

struct Wanted {
    subject: Subject,
    /// The digest of the content in the write that is under way.
    writing: Digest,
    /// The digest of the last content written, and the resourceVersion that it led to. The API server may have stored
    /// it differently, and writing it again would not help.
    written: Option<(Digest, String)>,
    faults: Vec<String>,
    refusal: Option<String>,
}

impl Combined {
    pub fn collector_names(&self) -> impl Iterator<Item = &Arc<str>> {
        self.collectors.keys()
    }

    pub fn collector_errors(&self, name: &str) -> Option<Vec<String>> {
        let malformed = self.collectors.get(name)?.spec.as_ref().err();
        Some(self.combiner.errors_of(name)?.iter().chain(malformed).cloned().collect())
    }

    /// What combined status contributes to the Binding's status. Returns `None` while one of the Binding's collectors
    /// is being compiled.
    pub fn remarks(&self, binding: &BindingName, workload: &Workload) -> Option<StatusRemarks> {
        let mut missing = BTreeSet::new();
        let mut errors = BTreeSet::new();
        for (key, modulation) in &workload.objects {
            if modulation.status_collectors.is_empty() {
                continue;
            }
            for name in &modulation.status_collectors {
                if !self.combiner.is_usable(name)? {
                    missing.insert(name.clone());
                }
            }
            if let Some(name) = self.names.get(&(key.clone(), binding.clone()))
                && let Some(wanted) = self.wanted.get(name)
            {
                errors.extend(wanted.faults.iter().chain(&wanted.refusal).cloned());
            }
        }
        Some(StatusRemarks { missing_collectors: Vec::from_iter(missing), errors: Vec::from_iter(errors) })
    }

    pub fn observe_collectors(&mut self, event: WatchEvent, fx: &mut Effects) {
        for name in self.collectors.update(event) {
            let spec = self.collectors.get(&name).and_then(|record| record.spec.as_ref().ok());
            self.combiner.set_collector(&name, spec);
            fx.request_write(WriteKey::Collector(name), Urgency::Outcome);
        }
    }

    pub fn observe(&mut self, event: WatchEvent, fx: &mut Effects) {
        for name in self.stored.observe(event, Name::clone, StoredCombined::new) {
            fx.request_write(WriteKey::Combined(name), Urgency::Outcome);
        }
    }

    pub fn next_job(&mut self, statuses: &ObjectStatuses) -> Option<CombineJob> {
        self.combiner.next_job(statuses)
    }

    pub fn finish_job(&mut self, done: CombineDone) {
        self.combiner.finish(done);
    }

    /// Follows a change to the subject's object or Binding. `moved` are the clusters that the Binding has gained or
    /// lost.
    pub fn update(
        &mut self,
        subject: Subject,
        moved: &BTreeSet<ClusterName>,
        inputs: FeedbackInputs<'_>,
        fx: &mut Effects,
    ) {
        let (key, binding) = &subject;
        let resolver = inputs.policies.resolver();
        let wanted = resolver.workload(binding).and_then(|workload| {
            let named = &workload.objects.get(key)?.status_collectors;
            if named.is_empty() {
                return None;
            }
            let entry = resolver.catalog().entry(key)?;
            let original = entry.body.as_ref().and_then(|body| body.original.as_ref());
            let destinations = &inputs.fleet.placements.of_binding(binding).selected;
            let name = combined_name(key, &entry.uid, inputs.policies.owner_uid(binding)?);
            Some((name, CombineRequest { named, original, destinations, moved }))
        });
        let (name, request) = wanted.unzip();
        match request {
            Some(request) => self.combiner.update(&subject, request),
            None => self.combiner.remove(&subject),
        }
        if self.names.get(&subject) != name.as_ref() {
            if let Some(old) = self.names.remove(&subject) {
                self.wanted.remove(&old);
                fx.request_write(WriteKey::Combined(old), Urgency::Outcome);
            }
            if let Some(name) = name {
                self.names.insert(subject.clone(), name.clone());
                let subject = subject.clone();
                let wanted = Wanted {
                    subject,
                    writing: Digest::default(),
                    written: None,
                    faults: Vec::new(),
                    refusal: None,
                };
                self.wanted.insert(name, wanted);
            }
        }
        self.request_write(&subject, inputs, fx);
    }

    /// Follows a change to the object on the hub, which collectors may read.
    pub fn update_object(&mut self, key: &ObjectKey, inputs: FeedbackInputs<'_>, fx: &mut Effects) {
        for subject in Vec::from_iter(self.combiner.subjects_of(key).cloned()) {
            self.update(subject, &BTreeSet::new(), inputs, fx);
        }
    }

    pub fn update_row(&mut self, key: &ObjectKey, cluster: &ClusterName) {
        self.combiner.update_row(key, cluster);
    }

    /// Takes the combiner's changes, such as the results of its jobs, and asks for the writes that follow from them.
    pub fn follow_jobs(&mut self, inputs: FeedbackInputs<'_>, fx: &mut Effects) {
        let changes = self.combiner.take_changes();
        for name in changes.collectors {
            fx.request_write(WriteKey::Collector(name.into()), Urgency::Outcome);
        }
        for subject in changes.outdated {
            inputs.request_status(&subject.1, fx);
            self.update(subject, &BTreeSet::new(), inputs, fx);
        }
        for subject in &changes.evaluated {
            self.request_write(subject, inputs, fx);
        }
    }

    fn request_write(&self, subject: &Subject, inputs: FeedbackInputs<'_>, fx: &mut Effects) {
        if let Some(name) = self.names.get(subject) {
            let size = inputs.policies.size(&subject.1, inputs.fleet, fx);
            fx.request_sized_write(WriteKey::Combined(name.clone()), Urgency::Progress, size);
        }
    }

    pub fn resume_deferred(&mut self, fx: &mut Effects) {
        for name in mem::take(&mut self.deferred) {
            fx.request_write(WriteKey::Combined(name), Urgency::Outcome);
        }
    }

    pub fn write_collector(&self, name: &str) -> Option<Write> {
        let record = self.collectors.get(name)?;
        let status = StatusCollectorStatus {
            observed_generation: record.generation,
            errors: self.collector_errors(name)?,
        };
        Some(record.write::<StatusCollector>(record.set_status(status)))
    }

    pub fn write(&mut self, name: &Name, inputs: FeedbackInputs<'_>, fx: &mut Effects) -> Option<Write> {
        let resolver = inputs.policies.resolver();
        let resource = ResourceType::of::<CombinedStatus>();
        let stored = self.stored.get(name);
        let change = |stored: &StoredCombined, step| Write {
            uid: stored.uid.clone(),
            resource_version: stored.resource_version.clone(),
            ..Write::create(resource.clone(), name.clone(), vec![step])
        };
        let Some(wanted) = self.wanted.get_mut(name) else {
            let stored = stored?;
            let binding = stored.binding.as_ref()?;
            let gaps = resolver.workload(binding).map(|workload| resolver.gaps(workload)).unwrap_or_default();
            if inputs.policies.records(binding).is_kubestellars() || gaps.loading || !gaps.unknown.is_empty()
            {
                self.deferred.insert(name.clone());
                return None;
            }
            return Some(change(stored, Step::Delete));
        };
        let subject @ (key, binding) = &wanted.subject;
        // What an earlier hub process stored is better than rows that were evaluated before the clusters' first reports
        // to this process.
        let is_inherited = fx.in_grace() && wanted.written.is_none();
        let is_early = is_inherited && (self.combiner.lags(subject) || awaits_statuses(subject, inputs));
        if stored.is_some() && (is_early || inputs.policies.records(binding).is_kubestellars()) {
            self.deferred.insert(name.clone());
            return None;
        }

        let (results, faults) = self.combiner.results(subject)?;
        let catalog = resolver.catalog();
        let of_object = &catalog.kinds.get(&key.kind)?.served.resource;
        let mut content = combined_content(subject, of_object, &catalog.entry(key)?.uid, results);
        let digest = combined_digest(&content);
        let write = match stored {
            Some(stored) if stored.digest == digest => None,
            Some(stored) if wanted.written == Some((digest, stored.resource_version.clone())) => None,
            Some(stored) => Some(change(stored, Step::Merge(content))),
            None => {
                content["apiVersion"] = json!(resource.api_version());
                content["kind"] = json!(resource.kind);
                content["metadata"]["name"] = json!(name.name);
                Some(Write::create(resource, name.clone(), vec![Step::Create(content)]))
            }
        };
        let has_refusal_ended = write.is_none() && wanted.refusal.take().is_some();
        if has_refusal_ended || wanted.faults != faults {
            inputs.request_status(binding, fx);
        }
        wanted.faults = faults;
        wanted.writing = digest;
        write
    }

    pub fn finish_write(
        &mut self,
        name: &Name,
        result: Result<String, ApiError>,
        inputs: FeedbackInputs<'_>,
        fx: &mut Effects,
    ) {
        let Some(wanted) = self.wanted.get_mut(name) else { return };
        let (key, binding) = &wanted.subject;
        match result {
            Ok(resource_version) => wanted.written = Some((wanted.writing, resource_version)),
            Err(error) if error.status().is_none() || error.is_conflict() => {}
            Err(error) => {
                wanted.refusal = Some(format!("the hub refuses the CombinedStatus of {key}: {error}"));
                inputs.request_status(binding, fx);
            }
        }
    }
}

/// Whether some destination has joined but has not reported the object's status, and so may yet repeat what it told the
/// previous hub process.
fn awaits_statuses((key, binding): &Subject, inputs: FeedbackInputs<'_>) -> bool {
    let mut clusters = inputs.fleet.destinations(&OwnerId::Binding(binding.clone()));
    clusters.any(|(name, cluster)| cluster.join_id().is_some() && inputs.statuses.get(name, key).is_none())
}
