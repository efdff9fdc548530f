//! The one thing most worth saying of an object, going by its stored status. A change of it is an
//! Event, and a warning is a problem of the fleet.

use std::collections::BTreeSet;

use spokesync_api::{
    BindingStatus, Compliance, Condition, DeliveryStatus, Reason, WorkloadClusterStatus, names::CAVEAT,
};
use spokesync_runtime::abbreviate;

use super::outlook::Outlook;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Headline {
    pub is_warning: bool,
    pub reason: Reason,
    pub message: String,
}

impl Headline {
    fn new(is_warning: bool, reason: Reason, message: &str) -> Self {
        Self { is_warning, reason, message: abbreviate(message, 1000) }
    }

    /// `None` while a change is on its way. It has no count of clusters, which would make news of each step.
    pub fn of_binding(status: &BindingStatus) -> Option<Self> {
        let (synced, summary) = (Condition::find(&status.conditions, "Synced")?, status.summary.as_ref()?);
        // A cluster that is cut off has a headline of its own.
        let mut failures =
            status.problems.iter().filter(|p| !p.object.is_empty() && p.reason != Reason::Suspended);
        if synced.status != "True" {
            Some(Self::new(true, Reason::NotSynced, &synced.message))
        } else if let Some(stopped) = status.rollout.as_ref().and_then(Outlook::of_stopped_rollout) {
            Some(Self::new(true, stopped.reason.clone(), &stopped.message))
        } else if let Some(first) = failures.next() {
            Some(Self::new(
                true,
                first.reason.clone(),
                &format!("{} on {}: {}", first.object, first.cluster, first.message),
            ))
        } else {
            let (generation, objects) = (status.observed_generation, summary.objects);
            let message = format!("generation {generation} is on all its clusters; objects: {objects}");
            Condition::holds(&status.conditions, "Ready")
                .then(|| Self::new(false, Reason::Delivered, &message))
        }
    }

    /// `None` until it has first connected.
    pub fn of_cluster(status: &WorkloadClusterStatus) -> Option<Self> {
        let condition = |name| Condition::find(&status.conditions, name);
        let (connected, ready, held) =
            (condition("Connected")?, condition("Ready")?, condition("DeletionsHeld")?);
        match &ready.reason {
            _ if held.status == "True" => Some(Self::new(true, Reason::DeletionsHeld, &held.message)),
            _ if connected.reason == Reason::NotJoined
                || connected.status != "True" && status.issuer.is_empty() =>
            {
                None
            }
            Reason::Available => Some(Self::new(false, Reason::Ready, "its agent is connected")),
            Reason::ReconcilePaused => Some(Self::new(false, Reason::Suspended, &ready.message)),
            reason => Some(Self::new(true, reason.clone(), &ready.message)),
        }
    }

    /// Also of a Package, a Facade and a TenantGrant.
    pub fn of_source(conditions: &[Condition]) -> Option<Self> {
        let ready = Condition::find(conditions, "Ready")
            .filter(|ready| !matches!(ready.reason, Reason::Fetching | Reason::Loading))?;
        Some(Self::new(
            ready.status != "True" && ready.reason != Reason::Suspended,
            ready.reason.clone(),
            &ready.message,
        ))
    }

    pub fn of_delivery(status: &DeliveryStatus) -> Option<Self> {
        let ready = Condition::find(&status.conditions, "Ready")?;
        let failing = status
            .clusters
            .first()
            .filter(|first| {
                first.reason == ready.reason && status.rollout.iter().all(|own| !own.state.has_failed())
            })
            .map(|first| format!("on {}, {}", first.name, first.message));
        match status.compliance_state? {
            Compliance::NonCompliant => {
                Some(Self::new(true, ready.reason.clone(), failing.as_ref().unwrap_or(&ready.message)))
            }
            Compliance::Suspended => Some(Self::new(false, Reason::Suspended, &ready.message)),
            Compliance::Compliant => {
                let revisions = BTreeSet::from_iter(
                    status
                        .components
                        .iter()
                        .flat_map(|component| &component.revisions)
                        .map(|count| &*count.revision),
                );
                let at = String::from_iter(revisions.iter().map(|revision| format!("; {revision}")));
                let but = Condition::find(&status.conditions, CAVEAT)
                    .map_or(String::new(), |caveat| format!(", but {}", caveat.message));
                Some(Self::new(
                    false,
                    Reason::Delivered,
                    &format!("generation {} is on all its clusters{but}{at}", status.observed_generation),
                ))
            }
            Compliance::Pending | Compliance::Unknown => None,
        }
    }

    /// For a CustomTransform or a StatusCollector.
    pub fn of_errors(errors: &[String]) -> Self {
        errors.first().map_or_else(
            || Self::new(false, Reason::Accepted, "it is valid"),
            |first| Self::new(true, Reason::Invalid, first),
        )
    }
}
