//! StatusCollectors, and the CombinedStatus objects that should exist.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::json;
use spokesync_api::{CombinedStatus, StatusCollector, StatusCollectorStatus, names::ClusterName};
use spokesync_proto::Digest;
use spokesync_runtime::{ApiError, Name, ResourceType, watch::WatchEvent};

use super::{Hub, Step, Write, WriteKey, records::Mirror};
use crate::{
    BindingName,
    combine::{Request, Subject},
    resolve::Placement,
    status::combined::{self, Stored},
};

#[derive(Default)]
pub struct Combined {
    stored: Mirror<Name, Stored>,
    wanted: BTreeMap<Name, Wanted>,
    names: BTreeMap<Subject, Name>,
    /// Stored ones that are left as they are until more is known of their Binding or its clusters.
    deferred: BTreeSet<Name>,
}

struct Wanted {
    subject: Subject,
    writing: Digest,
    /// The last content written, and the resourceVersion that it led to. The server may have stored
    /// it differently, and writing it again would not help.
    written: Option<(Digest, String)>,
    faults: Vec<String>,
    refusal: Option<String>,
}

impl Combined {
    pub fn is_listed(&self) -> bool {
        self.stored.is_listed()
    }
}

impl Hub {
    pub(super) fn update_collector(&mut self, name: &str) {
        self.combiner
            .set_collector(name, self.collectors.get(name).and_then(|record| record.spec.as_ref().ok()));
        self.pacer.mark(WriteKey::Collector(name.into()), self.now.instant);
    }

    pub(super) fn collector_errors(&self, name: &str) -> Option<Vec<String>> {
        let malformed = self.collectors.get(name)?.spec.as_ref().err();
        Some(self.combiner.errors_of(name)?.iter().chain(malformed).cloned().collect())
    }

    pub(super) fn collector_write(&self, name: &str) -> Option<Write> {
        let (record, errors) = (self.collectors.get(name)?, self.collector_errors(name)?);
        let status = StatusCollectorStatus { observed_generation: record.generation, errors };
        Some(record.write::<StatusCollector>(record.set_status(status)))
    }

    pub(super) fn observe_combined(&mut self, event: WatchEvent) {
        for name in self.combined.stored.observe(event, Name::clone, Stored::new) {
            self.pacer.mark(WriteKey::Combined(name), self.now.instant);
        }
    }

    /// Something changed about the object or the Binding; `moved` are the clusters that came or went.
    pub(super) fn update_subject(&mut self, subject: Subject, moved: &BTreeSet<ClusterName>) {
        let (key, binding) = &subject;
        let wanted = self.resolver.placement(binding).and_then(|placement| {
            let named =
                &placement.objects.get(key).filter(|m| !m.status_collectors.is_empty())?.status_collectors;
            let entry = self.resolver.catalog().entry(key)?;
            let original = entry.body.as_ref().and_then(|body| body.original.as_ref());
            let name = combined::name(key, &entry.uid, &self.terms.get(binding)?.owner_uid);
            Some((name, Request { named, original, destinations: &placement.destinations, moved }))
        });
        let (name, request) = wanted.unzip();
        match request {
            Some(request) => self.combiner.update(&subject, request),
            None => self.combiner.remove(&subject),
        }
        if self.combined.names.get(&subject) != name.as_ref() {
            if let Some(old) = self.combined.names.remove(&subject) {
                self.combined.wanted.remove(&old);
                self.pacer.mark(WriteKey::Combined(old), self.now.instant);
            }
            if let Some(name) = name {
                self.combined.names.insert(subject.clone(), name.clone());
                let (writing, written, faults, refusal) = Default::default();
                self.combined
                    .wanted
                    .insert(name, Wanted { subject: subject.clone(), writing, written, faults, refusal });
            }
        }
        self.mark_combined(&subject);
    }

    /// Follows up what the combiner's jobs have found.
    pub(super) fn update_combinations(&mut self) {
        let changes = self.combiner.take_changes();
        for name in changes.collectors {
            self.pacer.mark(WriteKey::Collector(name.into()), self.now.instant);
        }
        for subject in changes.outdated {
            self.mark_status(&subject.1);
            self.update_subject(subject, &BTreeSet::new());
        }
        changes.evaluated.iter().for_each(|subject| self.mark_combined(subject));
    }

    fn mark_combined(&mut self, subject: &Subject) {
        if let Some(name) = self.combined.names.get(subject) {
            self.pacer
                .mark(WriteKey::Combined(name.clone()), self.now.instant + self.time_for_reports(&subject.1));
        }
    }

    pub(super) fn mark_deferred(&mut self) {
        for name in std::mem::take(&mut self.combined.deferred) {
            self.pacer.mark(WriteKey::Combined(name), self.now.instant);
        }
    }

    pub(super) fn combined_write(&mut self, name: &Name) -> Option<Write> {
        let resource = ResourceType::of::<CombinedStatus>();
        let stored = self.combined.stored.get(name);
        let write = |stored: &Stored, step| Write {
            uid: stored.uid.clone(),
            resource_version: stored.resource_version.clone(),
            ..Write::create(resource.clone(), name.clone(), vec![step])
        };
        let Some(wanted) = self.combined.wanted.get(name) else {
            let (stored, binding) = stored.and_then(|stored| Some((stored, stored.binding.as_ref()?)))?;
            let gaps = self.resolver.placement(binding).map(|placement| self.resolver.gaps(placement));
            if self.is_kubestellars(binding)
                || gaps.is_some_and(|gaps| gaps.loading || !gaps.unknown.is_empty())
            {
                self.combined.deferred.insert(name.clone());
                return None;
            }
            return Some(write(stored, Step::Delete));
        };
        let subject = wanted.subject.clone();
        // What an earlier hub process stored is better than rows from before the first reports.
        let is_inherited = self.in_grace() && wanted.written.is_none();
        let is_early = is_inherited && (self.combiner.lags(&subject) || self.awaits_statuses(&subject));
        if stored.is_some() && (is_early || self.is_kubestellars(&subject.1)) {
            self.combined.deferred.insert(name.clone());
            return None;
        }

        let (results, faults) = self.combiner.results(&subject)?;
        let catalog = self.resolver.catalog();
        let of_object = &catalog.kinds.get(&subject.0.kind)?.served.resource;
        let mut content = combined::content(&subject, of_object, &catalog.entry(&subject.0)?.uid, results);
        let digest = combined::digest(&content);
        let write = match stored {
            Some(stored) if stored.digest == digest => None,
            Some(stored) if wanted.written == Some((digest, stored.resource_version.clone())) => None,
            Some(stored) => Some(write(stored, Step::Merge(content))),
            None => {
                (content["apiVersion"], content["kind"]) =
                    (json!(resource.api_version()), json!(resource.kind));
                content["metadata"]["name"] = json!(name.name);
                Some(Write::create(resource, name.clone(), vec![Step::Create(content)]))
            }
        };
        let wanted = self.combined.wanted.get_mut(name)?;
        wanted.writing = digest;
        if (std::mem::replace(&mut wanted.faults, faults) != wanted.faults)
            | wanted.refusal.take_if(|_| write.is_none()).is_some()
        {
            self.mark_status(&subject.1);
        }
        write
    }

    /// Some destination may yet repeat what it told the hub's last process.
    fn awaits_statuses(&self, (key, binding): &Subject) -> bool {
        let destinations =
            self.resolver.placement(binding).into_iter().flat_map(|placement| &placement.destinations);
        let mut members = destinations.filter_map(|cluster| self.fleet.members.get(cluster));
        members.any(|member| member.join_id.is_some() && !member.statuses.contains_key(key))
    }

    pub(super) fn record_combined(&mut self, name: &Name, result: Result<String, ApiError>) {
        let Some(wanted) = self.combined.wanted.get_mut(name) else { return };
        match result {
            Ok(resource_version) => wanted.written = Some((wanted.writing, resource_version)),
            Err(error) if error.status().is_none() || error.is_conflict() => {}
            Err(error) => {
                wanted.refusal =
                    Some(format!("the hub refuses the CombinedStatus of {}: {error}", wanted.subject.0));
                let binding = wanted.subject.1.clone();
                self.mark_status(&binding);
            }
        }
    }

    /// The named collectors that cannot be used, and the lines for `status.errors`. `None` while a
    /// collector is being compiled.
    pub(super) fn collector_facts(
        &self,
        binding: &BindingName,
        placement: &Placement,
    ) -> Option<(Vec<String>, Vec<String>)> {
        let (mut missing, mut lines) = (BTreeSet::new(), BTreeSet::new());
        for (key, modulation) in placement.objects.iter().filter(|(_, m)| !m.status_collectors.is_empty()) {
            for name in &modulation.status_collectors {
                missing.extend((!self.combiner.is_usable(name)?).then_some(name));
            }
            let name = self.combined.names.get(&(key.clone(), binding.clone()));
            let wanted = name.and_then(|name| self.combined.wanted.get(name));
            lines.extend(wanted.into_iter().flat_map(|wanted| wanted.faults.iter().chain(&wanted.refusal)));
        }
        Some((missing.into_iter().cloned().collect(), lines.into_iter().cloned().collect()))
    }
}
