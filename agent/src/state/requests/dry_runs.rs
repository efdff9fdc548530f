//! Dry runs of whole units. A unit that is only checked by a dry run offers no objects, and is not stored.

use std::collections::BTreeMap;

use spokesync_api::Reason;
use spokesync_proto::{Digest, KeptUnit, UnitId, wire::prospect::Effect};
use spokesync_runtime::abbreviate;

use crate::{
    object::Problem,
    state::{
        Agent,
        model::{
            io::{Action, DryRunId},
            prospect::{Proposal, Prospect},
            tracked::ObjectState,
        },
    },
};

/// How many objects a forecast names for each effect, and how many fields for each object.
const NAMED: usize = 3;

pub type DryRuns = BTreeMap<UnitId, DryRun>;

/// The state of one unit's dry run. Each digest identifies a content, together with the attempt and the user.
#[derive(Default)]
pub struct DryRun {
    wanted: Option<Digest>,
    running: Option<Digest>,
    done: Option<Digest>,
    /// See `UnitReport::forecast`.
    pub forecast: String,
}

impl DryRun {
    pub fn is_complete(&self) -> bool {
        self.done == self.wanted
    }
}

fn first_few(names: &[String]) -> String {
    let rest = names.len().saturating_sub(NAMED);
    let more = if rest > 0 { format!(" and {rest} more") } else { String::new() };
    names[..names.len() - rest].join(", ") + &more
}

/// Says in words what the prospects come to, the gravest first.
fn forecast(prospects: &[Prospect]) -> String {
    let mut by_effect = BTreeMap::<Effect, Vec<String>>::new();
    for Prospect { key, effect, difference, is_confidential, .. } in prospects {
        let fields = difference.as_ref().map(|difference| difference.fields(!is_confidential));
        let fields = fields.map(|fields| format!(" ({})", first_few(&fields))).unwrap_or_default();
        by_effect.entry(*effect).or_default().push(format!("{key}{fields}"));
    }
    let clauses = by_effect.iter().filter_map(|(effect, objects)| {
        let verb = match effect {
            Effect::Refuse | Effect::Conflict => return None,
            Effect::Delete => "delete",
            Effect::Replace => "replace",
            Effect::Overwrite => "overwrite",
            Effect::Adopt => "adopt",
            Effect::Change => "change",
            Effect::Leave => "leave in place",
            Effect::Drift => "leave drifted",
            Effect::Create => "create",
            Effect::Hook => "run",
        };
        Some(format!("{verb} {}", first_few(objects)))
    });
    match Vec::from_iter(clauses).join("; ") {
        none if none.is_empty() => "change nothing".into(),
        clauses => abbreviate(&clauses, 1000),
    }
}

impl Agent {
    /// Takes in a change to a unit that is only checked. An object can move between the components of a Delivery, so the
    /// unit's siblings are checked again too.
    pub(crate) fn update_dry_runs(&mut self, id: &UnitId) {
        let siblings = Vec::from_iter(id.siblings_in(&self.dry_runs).map(|(sibling, _)| sibling.clone()));
        for unit in siblings.iter().chain([id]) {
            self.update_dry_run(unit);
        }
    }

    fn update_dry_run(&mut self, id: &UnitId) {
        let units = self.receiver.units();
        let Some(KeptUnit { content: Some(content), terms, .. }) = units.get(id) else {
            return self.dry_runs.retain(|other, _| other != id);
        };
        let dry_run = self.dry_runs.entry(id.clone()).or_default();
        let attempt = terms.as_ref().map_or("", |terms| terms.attempt.as_str());
        let user = terms.as_ref().map_or("", |terms| terms.identity.as_str());
        // Only a unit that is on the cluster can lose objects to its siblings, or gain them.
        let is_running = id.rehearsed().is_some_and(|unit| units.contains_key(&unit));
        let siblings =
            id.siblings_in(units).take_while(|_| is_running).filter_map(|(_, unit)| unit.content.as_ref());
        let contents =
            siblings.fold(content.digest(), |sum, unit| sum.combine(unit.digest(), u128::wrapping_add));
        let wanted = Digest::of_parts([contents.as_bytes(), attempt.as_bytes(), user.as_bytes()]);
        dry_run.wanted = Some(wanted);
        if !dry_run.is_complete() && dry_run.running.is_none() {
            dry_run.running = dry_run.wanted;
            dry_run.done = None;
            self.actions
                .push(Action::DryRun(DryRunId { unit: id.clone(), digest: wanted }, self.proposals_for(id)));
            self.reports.drop_unit(id);
            self.reports.repeat_unit(id);
        }
    }

    /// What the Delivery would send without `dryRun`, seen from one of its components. The components that it no longer
    /// has are accounted to its first.
    fn proposals_for(&self, id: &UnitId) -> Vec<Proposal> {
        let units = self.receiver.units();
        let family = Vec::from_iter(id.siblings_in(units).chain(units.get_key_value(id)));
        let is_first = family.iter().all(|(other, _)| other.rehearsed().is_none() || id <= *other);
        let proposal = |(other, kept): (&UnitId, &KeptUnit)| {
            let terms = kept.terms.as_deref().cloned();
            let Some(unit) = other.rehearsed() else {
                let is_removed = !units.contains_key(&other.for_dry_run());
                let unit = other.clone();
                let is_background = !is_first;
                let withdrawal = Proposal {
                    unit,
                    content: None,
                    terms: None,
                    owns: false,
                    keeps_dropped: false,
                    is_background,
                };
                return is_removed.then_some(withdrawal);
            };
            let is_partial = terms.iter().flat_map(|terms| &terms.content).any(|content| content.partial);
            (!kept.held).then(|| Proposal {
                unit,
                content: kept.content.clone(),
                terms,
                owns: kept.owns,
                keeps_dropped: is_partial,
                is_background: other != id,
            })
        };
        family.into_iter().filter_map(proposal).collect()
    }

    pub(crate) fn record_dry_run(&mut self, finished: &DryRunId, prospects: Vec<Prospect>) {
        let id = &finished.unit;
        let Some(dry_run) = self.dry_runs.get_mut(id) else { return };
        // The unit may have been withdrawn, and may have come back with other content, while this dry run was under way.
        if dry_run.running != Some(finished.digest) {
            return;
        }
        dry_run.done = dry_run.running.take();
        dry_run.forecast = forecast(&prospects);
        for Prospect { key, effect, note, .. } in prospects {
            let reason = match effect {
                Effect::Refuse => Reason::ApplyFailed,
                Effect::Conflict => Reason::Conflict,
                _ => continue,
            };
            self.reports.set_state(id, &key, ObjectState::Failed(Problem::new(reason, note)));
        }
        self.reports.review_unit(id);
        self.update_dry_run(id);
    }
}
