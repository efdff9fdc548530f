//! How each owner stands, by its stored status and in the same words for every kind. Metrics and notifications are
//! made from this, so they say what `kubectl get` says.

use spokesync_api::{Compliance, History, RolloutState, RolloutStatus};
use spokesync_runtime::Labels;

use crate::{
    deliveries::Deliveries,
    facades::Facades,
    model::{Notice, OwnerId},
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
fn judge(notice: Option<Notice>, rollout: Option<&RolloutStatus>, is_done: bool) -> (OwnerState, String) {
    let rollout = rollout.map(|rollout| rollout.state);
    match (notice.filter(|notice| notice.is_warning), rollout) {
        (Some(failure), Some(RolloutState::RolledBack)) => (OwnerState::RolledBack, failure.message),
        (Some(failure), _) => (OwnerState::Failed, failure.message),
        (None, Some(RolloutState::AwaitingApproval)) => (OwnerState::AwaitingApproval, String::new()),
        (None, None | Some(RolloutState::Complete)) if is_done => (OwnerState::Delivered, String::new()),
        (None, _) => (OwnerState::Progressing, String::new()),
    }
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
        let of_policies = self.policies.names().filter_map(move |name| {
            let policy = self.policies.records(name).policy?;
            let status = policy.status.as_ref()?;
            let summary = status.summary.as_ref()?;
            let is_done = status.waiting_for.is_empty() && summary.up_to_date > 0;
            let (state, cause) = judge(Notice::of_binding(status), status.rollout.as_ref(), is_done);
            Some(Standing {
                kind: "BindingPolicy".into(),
                namespace: "",
                name,
                labels: &policy.labels,
                state,
                cause,
                history: &status.history,
                rollout: status.rollout.as_ref(),
                clusters: summary.clusters,
                updated: summary.up_to_date,
                failed: summary.failed,
            })
        });
        let of_deliveries = self.deliveries.iter().filter_map(move |delivery| {
            let stored = self.deliveries.stored(&delivery.id, self.facades)?;
            let status = stored.status?;
            let summary = &status.summary;
            let is_done = summary.pending == 0 && summary.compliant > 0;
            let (state, cause) = match status.compliance_state? {
                Compliance::Suspended => (OwnerState::Suspended, String::new()),
                _ => judge(Notice::of_delivery(status), status.rollout.as_ref(), is_done),
            };
            Some(Standing {
                kind: delivery.id.instance_kind().map_or("Delivery".into(), |kind| kind.kind().into()),
                namespace: delivery.id.namespace(),
                name: delivery.id.name(),
                labels: stored.labels,
                state,
                cause,
                history: &status.history,
                rollout: status.rollout.as_ref(),
                clusters: summary.selected,
                updated: summary.compliant,
                failed: summary.non_compliant,
            })
        });
        of_policies.chain(of_deliveries)
    }
}
