//! How each owner stands, by its stored status and in the same words for every kind. Metrics and notifications are
//! made from this, so they say what `kubectl get` says.

use spokesync_api::{Compliance, History, Reason, RolloutState, RolloutStatus};
use spokesync_runtime::Labels;

use crate::{
    deliveries::Deliveries,
    facades::Facades,
    model::{DeliveryId, Notice, OwnerId},
    policies::Policies,
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum OwnerState {
    Failed,
    RolledBack,
    Suspended,
    AwaitingApproval,
    Progressing,
    /// Every cluster that is connected has what it should.
    Delivered,
}

pub struct Standing<'a> {
    pub kind: String,
    pub namespace: &'a str,
    pub name: &'a str,
    pub labels: &'a Labels,
    pub state: OwnerState,
    /// Why the owner has failed, if it has.
    pub reason: Reason,
    pub cause: String,
    pub history: &'a History,
    pub rollout: Option<&'a RolloutStatus>,
    pub clusters: i64,
    pub updated: i64,
    pub failed: i64,
}

#[derive(Clone, Copy)]
pub struct Standings<'a> {
    pub facades: &'a Facades,
    pub policies: &'a Policies,
    pub deliveries: &'a Deliveries,
}

/// `is_done` says that no connected cluster has yet to get something.
fn judge(
    notice: Option<Notice>,
    rollout: Option<&RolloutStatus>,
    is_done: bool,
) -> (OwnerState, Reason, String) {
    let rollout = rollout.map(|rollout| rollout.state);
    let failure = notice.filter(|notice| notice.is_warning);
    let state = match (&failure, rollout) {
        (Some(_), Some(RolloutState::RolledBack)) => OwnerState::RolledBack,
        (Some(_), _) => OwnerState::Failed,
        (None, Some(RolloutState::AwaitingApproval)) => OwnerState::AwaitingApproval,
        (None, None | Some(RolloutState::Complete)) if is_done => OwnerState::Delivered,
        (None, _) => OwnerState::Progressing,
    };
    failure.map_or((state, Reason::None, String::new()), |failure| (state, failure.reason, failure.message))
}

impl Standing<'_> {
    /// As in `Delivery/team-a/shop` or `BindingPolicy/shop`.
    pub fn title(&self) -> String {
        let Self { kind, namespace, name, .. } = self;
        if namespace.is_empty() { format!("{kind}/{name}") } else { format!("{kind}/{namespace}/{name}") }
    }
}

impl<'a> Standings<'a> {
    pub fn history(self, owner: &OwnerId) -> Option<&'a History> {
        match owner {
            OwnerId::Binding(name) => Some(&self.policies.records(name).policy?.status.as_ref()?.history),
            OwnerId::Delivery(id) => Some(&self.deliveries.stored(id, self.facades)?.status?.history),
        }
    }

    /// The policies, Deliveries and instances that have a status.
    pub fn all(self) -> impl Iterator<Item = Standing<'a>> {
        let policies = self.policies.names().filter(move |name| self.policies.records(name).policy.is_some());
        let of_deliveries = self.deliveries.iter().filter_map(move |delivery| self.of_delivery(&delivery.id));
        policies.filter_map(move |name| self.of_binding(name)).chain(of_deliveries)
    }

    /// Returns `None` for an owner that has no status yet.
    pub fn of(self, owner: &'a OwnerId) -> Option<Standing<'a>> {
        match owner {
            OwnerId::Binding(name) => self.of_binding(name),
            OwnerId::Delivery(id) => self.of_delivery(id),
        }
    }

    fn of_binding(self, name: &'a str) -> Option<Standing<'a>> {
        let records = self.policies.records(name);
        let of_policy = records.policy.map(|policy| ("BindingPolicy", &policy.labels, &policy.status));
        let (kind, labels, status) =
            of_policy.or(records.binding.map(|it| ("Binding", &it.labels, &it.status)))?;
        let status = status.as_ref()?;
        let summary = status.summary.as_ref()?;
        let is_done = status.waiting_for.is_empty() && summary.up_to_date > 0;
        let (state, reason, cause) = judge(Notice::of_binding(status), status.rollout.as_ref(), is_done);
        Some(Standing {
            kind: kind.into(),
            namespace: "",
            name,
            labels,
            state,
            reason,
            cause,
            history: &status.history,
            rollout: status.rollout.as_ref(),
            clusters: summary.clusters,
            updated: summary.up_to_date,
            failed: summary.failed,
        })
    }

    fn of_delivery(self, id: &'a DeliveryId) -> Option<Standing<'a>> {
        let stored = self.deliveries.stored(id, self.facades)?;
        let status = stored.status?;
        let summary = &status.summary;
        let is_done = summary.pending == 0 && summary.compliant > 0;
        let (state, reason, cause) = match status.compliance_state? {
            Compliance::Suspended => (OwnerState::Suspended, Reason::None, String::new()),
            _ => judge(Notice::of_delivery(status), status.rollout.as_ref(), is_done),
        };
        Some(Standing {
            kind: id.instance_kind().map_or("Delivery".into(), |kind| kind.kind().into()),
            namespace: id.namespace(),
            name: id.name(),
            labels: stored.labels,
            state,
            reason,
            cause,
            history: &status.history,
            rollout: status.rollout.as_ref(),
            clusters: summary.selected,
            updated: summary.compliant,
            failed: summary.non_compliant,
        })
    }
}
