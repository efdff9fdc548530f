//! Dry runs of whole units. A unit that is only checked by a dry run offers no objects, and is not stored.

use std::collections::BTreeMap;

use spokesync_proto::{Digest, KeptUnit, ObjectKey, UnitId};
use spokesync_runtime::identity;

use crate::{
    object::Problem,
    state::{
        Agent,
        model::{
            io::{Action, DryRunId},
            tracked::ObjectState,
        },
    },
};

pub type DryRuns = BTreeMap<UnitId, DryRun>;

/// The state of one unit's dry run. Each digest identifies a content, together with the attempt and the user.
#[derive(Default)]
pub struct DryRun {
    wanted: Option<Digest>,
    running: Option<Digest>,
    done: Option<Digest>,
}

impl DryRun {
    pub fn is_complete(&self) -> bool {
        self.done == self.wanted
    }
}

impl Agent {
    pub(crate) fn update_dry_run(&mut self, id: &UnitId) {
        let Some(KeptUnit { content: Some(content), terms, .. }) = self.receiver.units().get(id) else {
            return self.dry_runs.retain(|other, _| other != id);
        };
        let dry_run = self.dry_runs.entry(id.clone()).or_default();
        let attempt = terms.as_ref().map_or("", |terms| terms.attempt.as_str());
        let user = terms.as_ref().map_or("", |terms| terms.identity.as_str());
        let wanted = Digest::of_parts([content.digest().as_bytes(), attempt.as_bytes(), user.as_bytes()]);
        dry_run.wanted = Some(wanted);
        if !dry_run.is_complete() && dry_run.running.is_none() {
            dry_run.running = dry_run.wanted;
            dry_run.done = None;
            let content_terms = terms.iter().find_map(|terms| terms.content.clone());
            self.actions.push(Action::DryRun(
                DryRunId { unit: id.clone(), digest: wanted },
                content.clone(),
                identity(user),
                content_terms.map(Box::new),
            ));
            self.reports.drop_unit(id);
            self.reports.repeat_unit(id);
        }
    }

    pub(crate) fn record_dry_run(&mut self, finished: &DryRunId, problems: Vec<(ObjectKey, Problem)>) {
        let id = &finished.unit;
        let Some(dry_run) = self.dry_runs.get_mut(id) else { return };
        // The unit may have been withdrawn, and may have come back with other content, while this dry run was under way.
        if dry_run.running != Some(finished.digest) {
            return;
        }
        dry_run.done = dry_run.running.take();
        for (key, problem) in problems {
            self.reports.set_state(id, &key, ObjectState::Failed(problem));
        }
        self.reports.review_unit(id);
        self.update_dry_run(id);
    }
}
