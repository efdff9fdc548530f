//! Policies, Deliveries and instances in the same terms, by what is stored of them.

use spokesync_api::{
    Binding, BindingPolicy, ComponentStatus, Condition, Delivery, History, Reason, RolloutSpec, RolloutState,
    RolloutStatus, names::ClusterName,
};
use spokesync_runtime::{Name, ResourceType};

use super::{
    View,
    census::{Cause, Cell},
};
use crate::{
    history::{revision_on, undo_target},
    model::OwnerId,
    standing::{OwnerState, Standings},
};

#[derive(Clone)]
pub struct OwnerEntry {
    pub id: OwnerId,
    pub resource: ResourceType,
    pub name: Name,
    pub state: OwnerState,
    /// Why the owner has failed, if it has.
    pub cause: Option<Cause>,
    /// Whether it is a policy that has delivered all that it selects, which is nothing.
    pub selects_no_object: bool,
    /// The number of the revision that is in effect.
    pub revision: Option<i64>,
    /// See `History::undo_message`.
    pub undo: Option<String>,
    /// The state and the message of a rollout that is not complete.
    pub rollout: Option<(RolloutState, String)>,
}

pub struct OwnerDetail {
    pub entry: OwnerEntry,
    pub uid: String,
    pub generation: i64,
    pub conditions: Vec<Condition>,
    /// A policy's errors on the hub.
    pub errors: Vec<String>,
    pub components: Vec<ComponentStatus>,
    pub history: History,
    pub rollout: Option<RolloutStatus>,
    pub rollout_spec: Option<RolloutSpec>,
    pub is_suspended: bool,
    pub is_a_dry_run: bool,
}

impl Cell {
    fn revision(
        &self,
        cluster: &ClusterName,
        history: &History,
        rollout: Option<&RolloutStatus>,
    ) -> Option<i64> {
        let in_effect = history.in_effect()?.number;
        let mut newcomers = rollout.iter().flat_map(|rollout| &rollout.newcomers);
        match &self.lagging_with {
            Some(reported) => revision_on(history, in_effect, reported),
            None => {
                Some(newcomers.find(|it| it.cluster == cluster.as_str()).map_or(in_effect, |it| it.revision))
            }
        }
    }
}

impl OwnerDetail {
    /// The number of the revision that a cluster runs, if that is known.
    pub fn revision_on(&self, cluster: &ClusterName, cell: &Cell) -> Option<i64> {
        cell.revision(cluster, &self.history, self.rollout.as_ref())
    }

    /// The revision that an undo would go back to, or `None` if it would go to the newest.
    pub fn undo_target(&self, to: Option<i64>) -> Result<Option<i64>, String> {
        undo_target(&self.history, to)
    }
}

impl<'a> View<'a> {
    fn standings(self) -> Standings<'a> {
        Standings { facades: self.upstream.facades, policies: self.policies, deliveries: self.deliveries }
    }

    /// The number of the revision that a cluster runs of one of its owners, if that is known.
    pub fn revision_on(self, cluster: &ClusterName, cell: &Cell) -> Option<i64> {
        let standing = self.standings().of(&cell.owner)?;
        cell.revision(cluster, standing.history, standing.rollout)
    }

    pub fn owner_entry(self, id: &OwnerId) -> Option<OwnerEntry> {
        let (resource, name) = match id {
            OwnerId::Binding(name) if self.policies.records(name).policy.is_some() => {
                (ResourceType::of::<BindingPolicy>(), Name::global(name))
            }
            OwnerId::Binding(name) => {
                self.policies.records(name).binding?;
                (ResourceType::of::<Binding>(), Name::global(name))
            }
            OwnerId::Delivery(id) => {
                let resource = match &self.deliveries.get(id)?.instance {
                    Some(_) => self.upstream.facades.instance(id)?.0.compiled.resource.clone()?,
                    None => ResourceType::of::<Delivery>(),
                };
                (resource, Name::new(id.namespace(), id.name()))
            }
        };
        let standing = self.standings().of(id);
        let standing = standing.as_ref();
        let rollout = standing.and_then(|it| it.rollout).filter(|it| it.state != RolloutState::Complete);
        let summary = id
            .as_binding()
            .and_then(|name| self.policies.records(name).policy?.status.as_ref()?.summary.as_ref());
        Some(OwnerEntry {
            id: id.clone(),
            selects_no_object: standing.is_some_and(|it| it.state == OwnerState::Delivered)
                && summary.is_some_and(|summary| summary.objects == 0),
            resource,
            name,
            state: standing.map_or(OwnerState::Progressing, |it| it.state),
            cause: standing
                .filter(|it| it.reason != Reason::None)
                .map(|it| Cause::new(&it.reason, &it.cause)),
            revision: standing.and_then(|it| it.history.in_effect()).map(|revision| revision.number),
            undo: standing.and_then(|it| it.history.undo_message()),
            rollout: rollout.map(|rollout| (rollout.state, rollout.message.clone())),
        })
    }

    pub fn owner_detail(self, id: &OwnerId) -> Option<OwnerDetail> {
        let entry = self.owner_entry(id)?;
        Some(match id {
            OwnerId::Binding(name) => {
                let records = self.policies.records(name);
                let of_policy = records.policy.map(|it| (&it.uid, it.generation, &it.status));
                let (uid, generation, status) =
                    of_policy.or(records.binding.map(|it| (&it.uid, it.generation, &it.status)))?;
                let status = status.clone().unwrap_or_default();
                OwnerDetail {
                    entry,
                    uid: uid.clone(),
                    generation,
                    conditions: status.conditions,
                    errors: status.errors,
                    components: Vec::new(),
                    history: status.history,
                    rollout: status.rollout,
                    rollout_spec: records.policy.and_then(|it| it.spec.as_ref().ok()?.rollout.clone()),
                    is_suspended: false,
                    is_a_dry_run: false,
                }
            }
            OwnerId::Delivery(id) => {
                let spec = self.delivery_spec(id)?;
                let stored = self.deliveries.stored(id, self.upstream.facades)?;
                let status = stored.status.cloned().unwrap_or_default();
                OwnerDetail {
                    entry,
                    uid: stored.uid.into(),
                    generation: stored.generation,
                    conditions: status.conditions,
                    errors: Vec::new(),
                    components: status.components,
                    history: status.history,
                    rollout: status.rollout,
                    rollout_spec: spec.rollout.clone(),
                    is_suspended: spec.suspend,
                    is_a_dry_run: spec.dry_run,
                }
            }
        })
    }
}
