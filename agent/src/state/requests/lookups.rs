//! Lookups: the fields of objects on this cluster that the hub's renders need.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use spokesync_proto::{
    KeptUnit, UnitId,
    wire::{Answer, Lookup, answer::Finding},
};

use crate::state::model::io::Action;

#[derive(Default)]
pub struct Lookups {
    all: BTreeMap<Bytes, Followed>,
    /// The lookups whose findings have yet to be sent to the hub.
    due: BTreeSet<Bytes>,
}

#[derive(Default)]
struct Followed {
    units: BTreeSet<UnitId>,
    finding: Option<Finding>,
}

fn lookups_of(unit: Option<&KeptUnit>) -> &[Lookup] {
    unit.and_then(|unit| unit.terms.as_deref()).map_or(&[], |terms| &terms.lookups)
}

impl Lookups {
    pub fn update_unit(&mut self, id: &UnitId, before: &KeptUnit, after: Option<&KeptUnit>) -> Vec<Action> {
        let before = lookups_of(Some(before));
        let after = lookups_of(after);
        let mut actions = Vec::new();
        for lookup in after {
            let followed = self.all.entry(lookup.id.clone()).or_insert_with(|| {
                actions.push(Action::LookUp(lookup.id.clone(), Some(lookup.clone())));
                Followed::default()
            });
            followed.units.insert(id.clone());
        }
        for Lookup { id: ended, .. } in before.iter().filter(|lookup| !after.contains(lookup)) {
            if self
                .all
                .get_mut(ended)
                .is_some_and(|followed| followed.units.remove(id) && followed.units.is_empty())
            {
                self.all.remove(ended);
                actions.push(Action::LookUp(ended.clone(), None));
            }
        }
        actions
    }

    pub fn record(&mut self, id: Bytes, finding: Finding) {
        if let Some(followed) =
            self.all.get_mut(&id).filter(|followed| followed.finding.as_ref() != Some(&finding))
        {
            followed.finding = Some(finding);
            self.due.insert(id);
        }
    }

    pub fn repeat_all(&mut self) {
        self.due.extend(self.all.keys().cloned());
    }

    pub fn has_news(&self) -> bool {
        !self.due.is_empty()
    }

    pub fn next_answer(&mut self) -> Option<Answer> {
        std::iter::from_fn(|| self.due.pop_first())
            .find_map(|id| Some(Answer { finding: Some(self.all.get(&id)?.finding.clone()?), id }))
    }
}
