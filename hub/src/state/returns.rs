//! Keeps track of the workload objects whose status comes from clusters.

use std::{
    collections::BTreeSet,
    time::{Duration, Instant},
};

use spokesync_api::names::ClusterName;
use spokesync_proto::{Digest, ObjectKey};
use spokesync_runtime::{ApiError, Name};

use super::{Action, Hub, Step, Write, WriteKey};
use crate::{
    resolve::Placement,
    status::{
        returned::{Request, Source, Subject},
        status_digest,
    },
};

/// Having to write the same status again this often, each time within `TRUCE` of the last, is a fight.
const ROUNDS_OF_A_FIGHT: u32 = 3;
const TRUCE: Duration = Duration::from_secs(60);
const FIGHT: &str = "a controller on the hub keeps overwriting its returned status, and probably runs it there too; \
                     give the hub an API server without workload controllers";

#[derive(Default)]
pub struct Return {
    /// The clusters as they were when this hub first looked. While they stay the same and have not
    /// all reported, the stored status is their last report to an earlier hub process.
    inherited_from: Option<BTreeSet<ClusterName>>,
    /// The status in the write under way.
    writing: Option<Digest>,
    /// The last status written, and the resourceVersion that it led to.
    written: Option<(Digest, String)>,
    /// How often in a row that status had to be written again, and when last.
    rewrites: Option<(u32, Instant)>,
    faults: Faults,
}

/// What Bindings say about the object in `status.errors`.
#[derive(Clone, Default, PartialEq)]
struct Faults {
    miscount: Option<usize>,
    refusal: Option<String>,
    fight: bool,
}

impl Hub {
    /// Something happened that may bear on this object's returned status.
    pub(super) fn mark_return(&mut self, key: &ObjectKey) {
        let concerned = self.returns.contains_key(key)
            || self.resolver.catalog().entry(key).is_some_and(|entry| !entry.marks.is_empty())
            || self.resolver.uses_of(key).any(|(.., modulation)| modulation.returns_status());
        if concerned {
            self.pacer.mark(WriteKey::Workload(key.clone()), self.now.instant);
        }
    }

    pub(super) fn return_write(&mut self, key: &ObjectKey) -> Option<Write> {
        let (request, in_grace) = (Request::of(key, &self.resolver), self.in_grace());
        let catalog = self.resolver.catalog();
        let is_wanted = request.singleton || request.multi;
        let Some(entry) = catalog.entry(key).filter(|entry| is_wanted || !entry.marks.is_empty()) else {
            self.returns.remove(key);
            return None;
        };
        let rendering = self.customizer.rendering(key);
        if is_wanted && (entry.body.is_none() || rendering.is_some_and(|rendering| !rendering.is_settled())) {
            return None;
        }
        let served = &catalog.kinds.get(&key.kind)?.served;
        let current = |cluster| match rendering {
            Some(rendering) => rendering.manifest_for(cluster),
            None => entry.body.as_ref()?.manifest.as_ref().ok(),
        };
        let report_of = |cluster| self.fleet.members.get(cluster).and_then(|member| member.statuses.get(key));
        let sources: Vec<_> = request
            .clusters
            .iter()
            .map(|name| Source { report: report_of(name), current: current(name).map(|m| m.digest()) })
            .collect();

        let state = self.returns.entry(key.clone()).or_insert_with(|| Return {
            inherited_from: (!entry.marks.is_empty()).then(|| request.clusters.clone()),
            ..Return::default()
        });
        let heard = sources.iter().filter(|source| source.report.is_some()).count();
        let awaits_reports =
            heard < sources.len() && (heard == 0 || in_grace) && request.miscount().is_none();
        state.inherited_from.take_if(|clusters| !awaits_reports || *clusters != request.clusters);
        let written = state.written.as_ref().filter(|(_, version)| *version == entry.resource_version);
        let steps = Subject {
            kind: &key.kind,
            entry,
            status_subresource: served.status_subresource,
            request: &request,
            sources,
            keep_stored: state.inherited_from.is_some(),
            last_written: written.map(|(digest, _)| *digest),
        }
        .plan();

        state.writing = steps.iter().find_map(|step| match step {
            Step::Status { status, .. } => Some(status_digest(Some(status))),
            _ => None,
        });
        let refusal = state.faults.refusal.clone().filter(|_| !steps.is_empty());
        state.rewrites.take_if(|(_, last)| *last + TRUCE <= self.now.instant);
        let fight_ends =
            state.rewrites.filter(|(count, _)| *count >= ROUNDS_OF_A_FIGHT).map(|(_, last)| last + TRUCE);
        // A write comes back through the watch, and leads here again.
        if let Some(end) = fight_ends.filter(|_| steps.is_empty()) {
            self.pacer.mark(WriteKey::Workload(key.clone()), end);
        }
        let write = Write {
            resource: served.resource.clone(),
            name: Name::new(&key.namespace, &key.name),
            uid: entry.uid.clone(),
            resource_version: entry.resource_version.clone(),
            steps,
        };
        self.set_faults(key, Faults { miscount: request.miscount(), refusal, fight: fight_ends.is_some() });
        self.resolver.note_marks(&key.kind);
        Some(write)
    }

    pub(super) fn record_return(&mut self, key: &ObjectKey, result: Result<String, ApiError>) {
        let Some(state) = self.returns.get_mut(key) else { return };
        let refusal = match result {
            Ok(resource_version) => {
                if state.written.as_ref().is_some_and(|(digest, _)| state.writing == Some(*digest)) {
                    let before = state.rewrites.map_or(0, |(count, _)| count);
                    state.rewrites = Some((before.saturating_add(1), self.now.instant));
                }
                state.written = state.writing.map(|digest| (digest, resource_version));
                None
            }
            Err(error) if error.status().is_none() || error.is_conflict() || error.is_not_found() => return,
            Err(error) => Some(error.to_string()),
        };
        let faults = Faults { refusal, ..state.faults.clone() };
        self.set_faults(key, faults);
    }

    fn set_faults(&mut self, key: &ObjectKey, faults: Faults) {
        let Some(state) = self.returns.get_mut(key).filter(|state| state.faults != faults) else { return };
        self.actions.extend((faults.fight && !state.faults.fight).then(|| Action::Warn(key.clone(), FIGHT)));
        state.faults = faults;
        let bindings: Vec<_> = self.resolver.uses_of(key).map(|(name, ..)| name.clone()).collect();
        bindings.iter().for_each(|name| self.mark_status(name));
    }

    pub(super) fn return_errors(&self, placement: &Placement) -> Vec<String> {
        let (mut miscounts, mut refusals) = (Vec::new(), Vec::new());
        for (key, modulation) in
            placement.objects.iter().filter(|(_, modulation)| modulation.returns_status())
        {
            let Some(Return { faults, .. }) = self.returns.get(key) else { continue };
            let miscount = faults.miscount.filter(|_| modulation.want_singleton_reported_state);
            miscounts.extend(miscount.map(|count| format!("{key} goes to {count}")));
            refusals.extend(
                faults.refusal.iter().map(|cause| format!("the hub refuses the status of {key}: {cause}")),
            );
            refusals.extend(faults.fight.then(|| format!("{key}: {FIGHT}")));
        }
        let miscounts = (!miscounts.is_empty()).then(|| {
            let more = if miscounts.len() > 4 {
                format!(", and {} more", miscounts.len() - 4)
            } else {
                String::new()
            };
            miscounts.truncate(4);
            format!("singleton status needs exactly one cluster, but {}{more}", miscounts.join(", "))
        });
        miscounts.into_iter().chain(refusals).collect()
    }
}
