//! The objects that held units may want, although the agent has no offer for them. They are not pruned, because unknown
//! is not the same as absent.

use std::collections::BTreeSet;

use spokesync_api::Reason;
use spokesync_proto::{KeptUnit, ObjectKey, UnitId};

use crate::{
    object::Problem,
    state::{Agent, model::tracked::Restraint},
};

/// An index of the units, so that no question about one object has to look at them all.
#[derive(Default)]
pub struct Reservations {
    objects: BTreeSet<(ObjectKey, UnitId)>,
    /// The units that reserve whole resources.
    by_pattern: BTreeSet<UnitId>,
    /// The units whose content is lost.
    lost: BTreeSet<UnitId>,
    /// The units whose content is a stored copy.
    remembered: BTreeSet<UnitId>,
}

fn mark<T: Ord>(set: &mut BTreeSet<T>, member: T, is_in: bool) {
    if is_in {
        set.insert(member);
    } else {
        set.remove(&member);
    }
}

impl Reservations {
    pub fn update(&mut self, id: &UnitId, before: &KeptUnit, after: Option<&KeptUnit>) {
        for key in &before.reserved.objects {
            self.objects.remove(&(key.clone(), id.clone()));
        }
        // A reservation binds all owners, and a tenant must not be able to do that. So a tenant's reservations are
        // ignored.
        let reserving =
            after.filter(|unit| unit.terms.as_ref().is_none_or(|terms| terms.identity.is_empty()));
        let keys = reserving.iter().flat_map(|unit| &unit.reserved.objects);
        self.objects.extend(keys.map(|key| (key.clone(), id.clone())));
        mark(
            &mut self.by_pattern,
            id.clone(),
            reserving.is_some_and(|unit| !unit.reserved.resources.is_empty()),
        );
        mark(&mut self.lost, id.clone(), after.is_some_and(|unit| unit.content.is_none()));
        mark(&mut self.remembered, id.clone(), after.is_some_and(|unit| unit.remembered));
    }

    /// The units that reserve this object by name.
    pub fn of<'a>(&'a self, key: &'a ObjectKey) -> impl Iterator<Item = &'a UnitId> {
        let from_first = self.objects.range((key.clone(), UnitId::from(""))..);
        from_first.take_while(move |(other, _)| other == key).map(|(_, id)| id)
    }
}

impl Agent {
    /// Whether the unit's rollback removes the object. A rollback removes what the unit's own revision has added. An
    /// object that another owner has dropped in favour of that revision stays.
    fn is_undone_by(&self, id: &UnitId, key: &ObjectKey) -> bool {
        let is_reverted =
            self.receiver.units().get(id).is_some_and(|unit| Restraint::of(unit) == Restraint::Reverted);
        let withdrawal = self.objects.get(key).and_then(|tracked| tracked.withdrawal.as_ref());
        let last = (self.runs.leaving(key).map(|(other, _)| other))
            .chain(withdrawal.map(|last| &last.unit))
            .chain(self.live(key).and_then(|live| live.unit.as_ref()));
        let mut last = last.peekable();
        is_reverted && (last.peek().is_none() || last.any(|other| other == id || other.is_sibling_of(id)))
    }

    pub(crate) fn is_reserved_by_name(&self, key: &ObjectKey) -> bool {
        self.reservations.of(key).any(|id| !self.is_undone_by(id, key))
    }

    /// Why an object that no unit offers may be wanted all the same.
    pub(crate) fn reservation(&self, key: &ObjectKey) -> Option<Problem> {
        let index = &self.reservations;
        let units = self.receiver.units();
        let resource = &self.kinds.get(&key.kind)?.resource.plural;
        let covers = |id: &&UnitId| units.get(*id).is_some_and(|unit| unit.reserved.covers(key, resource));
        let binds = |id: &&UnitId| !self.is_undone_by(id, key);
        if let Some(id) = index.of(key).filter(binds).chain(index.by_pattern.iter().filter(covers)).next() {
            return Some(Problem::new(
                Reason::Reserved,
                format!("{id} may want it, and cannot send it at present"),
            ));
        }
        // A stored copy can lack an object that its unit has gained since, but the object's stamp says which unit wrote
        // it.
        let writer = self.live(key).and_then(|live| live.unit.as_ref());
        let may_have_had_it = match (writer, self.is_accounted_for(key)) {
            (Some(writer), true) => index.lost.get(writer),
            (None, true) => index.lost.first(),
            (Some(writer), false) => {
                units.get(writer).is_some_and(|unit| unit.held).then_some(writer).or(index.lost.first())
            }
            (None, false) => index.remembered.first(),
        };
        may_have_had_it.map(|id| {
            Problem::new(Reason::Reserved, format!("it may belong to {id}, which the hub is holding"))
        })
    }
}
