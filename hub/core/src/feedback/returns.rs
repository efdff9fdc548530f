//! Keeps track of the workload objects whose status comes from clusters.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::{Duration, Instant},
};

use spokesync_api::names::ClusterName;
use spokesync_proto::{Digest, ObjectKey};
use spokesync_runtime::{ApiError, Name};

use super::{
    returned::{ReturnRequest, ReturnSource, ReturnSubject},
    statuses::FeedbackInputs,
};
use crate::{
    effects::{Action, Effects},
    model::{Step, Write, WriteKey, status_digest},
    policies::resolve::Workload,
    queue::Urgency,
};

/// How many rewrites of the same status, each within `TRUCE` of the last, show that a controller on the hub keeps
/// overwriting that status. This is called a fight.
const ROUNDS_OF_A_FIGHT: u32 = 3;
const TRUCE: Duration = Duration::from_secs(60);
const FIGHT: &str = "a controller on the hub keeps overwriting its returned status, and probably runs it there too; \
                     give the hub an API server without workload controllers";
const SHOWN_MISCOUNTS: usize = 4;

#[derive(Default)]
pub struct Returns {
    objects: BTreeMap<ObjectKey, Return>,
}

#[derive(Default)]
struct Return {
    /// The object's destinations when this hub process first looked at it, if it already had a returned status then.
    /// While they stay the same and have not all reported, the stored status is kept: it is their last report to an
    /// earlier hub process.
    inherited_from: Option<BTreeSet<ClusterName>>,
    /// The digest of the status in the write that is under way.
    writing: Option<Digest>,
    /// The digest of the last status written, and the resourceVersion that it led to.
    written: Option<(Digest, String)>,
    rewrites: Option<Rewrites>,
    faults: Faults,
}

/// How often in a row the same status had to be written again.
#[derive(Clone, Copy)]
struct Rewrites {
    count: u32,
    last: Instant,
}

/// What Bindings say about the object in `status.errors`.
#[derive(Clone, Default, PartialEq)]
struct Faults {
    miscount: Option<usize>,
    refusal: Option<String>,
    fight: bool,
}

impl Return {
    fn set_faults(&mut self, faults: Faults, key: &ObjectKey, inputs: FeedbackInputs<'_>, fx: &mut Effects) {
        if self.faults == faults {
            return;
        }
        if faults.fight && !self.faults.fight {
            fx.act(Action::Warn(key.clone(), FIGHT));
        }
        self.faults = faults;
        for (binding, _) in inputs.policies.resolver().uses_of(key) {
            inputs.request_status(binding, fx);
        }
    }
}

impl Returns {
    /// Puts the object on the write queue if it has a returned status or should have one. Call it after any change that
    /// may affect that status.
    pub fn review(&self, key: &ObjectKey, inputs: FeedbackInputs<'_>, fx: &mut Effects) {
        let resolver = inputs.policies.resolver();
        if self.objects.contains_key(key)
            || resolver.catalog().entry(key).is_some_and(|entry| !entry.marks.is_empty())
            || resolver.uses_of(key).any(|(_, modulation)| modulation.returns_status())
        {
            fx.request_write(WriteKey::Workload(key.clone()), Urgency::Outcome);
        }
    }

    pub fn review_all(&self, fx: &mut Effects) {
        for key in self.objects.keys() {
            fx.request_write(WriteKey::Workload(key.clone()), Urgency::Outcome);
        }
    }

    pub fn write(&mut self, key: &ObjectKey, inputs: FeedbackInputs<'_>, fx: &mut Effects) -> Option<Write> {
        let resolver = inputs.policies.resolver();
        let request = ReturnRequest::of(key, resolver, inputs.fleet.placements);
        let is_wanted = request.singleton || request.multi;
        let Some(entry) = resolver.catalog().entry(key).filter(|entry| is_wanted || !entry.marks.is_empty())
        else {
            self.objects.remove(key);
            return None;
        };
        let rendering = inputs.policies.customizer().rendering(key);
        if is_wanted && (entry.body.is_none() || rendering.is_some_and(|rendering| !rendering.is_settled())) {
            return None;
        }
        let served = &resolver.catalog().kinds.get(&key.kind)?.served;
        let current = |cluster| match rendering {
            Some(rendering) => rendering.manifest_for(cluster),
            None => entry.body.as_ref()?.manifest.as_ref().ok(),
        };
        let sources = Vec::from_iter(request.clusters.iter().map(|cluster| ReturnSource {
            report: inputs.statuses.get(cluster, key),
            current: current(cluster).map(|manifest| manifest.digest()),
        }));

        let state = self.objects.entry(key.clone()).or_insert_with(|| Return {
            inherited_from: (!entry.marks.is_empty()).then(|| request.clusters.clone()),
            ..Return::default()
        });
        let heard = sources.iter().filter(|source| source.report.is_some()).count();
        let awaits_reports =
            heard < sources.len() && (heard == 0 || fx.in_grace()) && request.miscount().is_none();
        state.inherited_from.take_if(|clusters| !awaits_reports || *clusters != request.clusters);
        let written = state.written.as_ref().filter(|(_, version)| *version == entry.resource_version);
        let subject = ReturnSubject {
            kind: &key.kind,
            entry,
            status_subresource: served.status_subresource,
            request: &request,
            sources,
            keep_stored: state.inherited_from.is_some(),
            last_written: written.map(|(digest, _)| *digest),
        };
        let steps = subject.plan();
        state.writing = steps.iter().find_map(|step| match step {
            Step::Status { status, .. } => Some(status_digest(Some(status))),
            _ => None,
        });

        state.rewrites.take_if(|rewrites| rewrites.last + TRUCE <= fx.now());
        let fight = state.rewrites.filter(|rewrites| rewrites.count >= ROUNDS_OF_A_FIGHT);
        if let Some(fight) = fight {
            fx.writes_mut().wake_at(&WriteKey::Workload(key.clone()), fight.last + TRUCE);
        }
        let refusal = if steps.is_empty() { None } else { state.faults.refusal.clone() };
        let faults = Faults { miscount: request.miscount(), refusal, fight: fight.is_some() };
        state.set_faults(faults, key, inputs, fx);
        Some(Write {
            resource: served.resource.clone(),
            name: Name::new(&key.namespace, &key.name),
            uid: entry.uid.clone(),
            resource_version: entry.resource_version.clone(),
            steps,
        })
    }

    pub fn finish_write(
        &mut self,
        key: &ObjectKey,
        result: Result<String, ApiError>,
        inputs: FeedbackInputs<'_>,
        fx: &mut Effects,
    ) {
        let Some(state) = self.objects.get_mut(key) else { return };
        let refusal = match result {
            Ok(resource_version) => {
                if state.written.as_ref().is_some_and(|(digest, _)| state.writing == Some(*digest)) {
                    let before = state.rewrites.map_or(0, |rewrites| rewrites.count);
                    state.rewrites = Some(Rewrites { count: before.saturating_add(1), last: fx.now() });
                }
                state.written = state.writing.map(|digest| (digest, resource_version));
                None
            }
            Err(error) if error.status().is_none() || error.is_conflict() || error.is_not_found() => return,
            Err(error) => Some(error.to_string()),
        };
        state.set_faults(Faults { refusal, ..state.faults.clone() }, key, inputs, fx);
    }

    /// The lines for the `status.errors` of a Binding that selects these objects.
    pub fn errors(&self, workload: &Workload) -> Vec<String> {
        let mut miscounts = Vec::new();
        let mut errors = Vec::new();
        for (key, modulation) in workload.objects.iter().filter(|(_, modulation)| modulation.returns_status())
        {
            let Some(Return { faults, .. }) = self.objects.get(key) else { continue };
            if let Some(count) = faults.miscount
                && modulation.want_singleton_reported_state
            {
                miscounts.push(format!("{key} goes to {count}"));
            }
            if let Some(cause) = &faults.refusal {
                errors.push(format!("the hub refuses the status of {key}: {cause}"));
            }
            if faults.fight {
                errors.push(format!("{key}: {FIGHT}"));
            }
        }
        if !miscounts.is_empty() {
            let hidden = miscounts.len().saturating_sub(SHOWN_MISCOUNTS);
            let more = if hidden > 0 { format!(", and {hidden} more") } else { String::new() };
            miscounts.truncate(SHOWN_MISCOUNTS);
            errors.insert(
                0,
                format!("singleton status needs exactly one cluster, but {}{more}", miscounts.join(", ")),
            );
        }
        errors
    }
}
