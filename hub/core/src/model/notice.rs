//! The one thing most worth saying of an object, going by its stored status. A change of it is an
//! Event, and a warning is a problem of the fleet.

use std::{collections::BTreeSet, hash::Hash};

use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde::{Deserialize, de::DeserializeOwned};
use spokesync_api::{BindingStatus, Compliance, Condition, DeliveryStatus, Reason, names::CAVEAT};
use spokesync_runtime::{RawObject, abbreviate};

use super::status::Status;

/// What Events and the FleetReport know of an object.
pub struct Synopsis {
    /// `None` while there is nothing to say.
    pub notice: Option<Notice>,
    pub is_suspended: bool,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Conditions {
    conditions: Vec<Condition>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Errors {
    errors: Vec<String>,
}

/// What a notice needs of a cluster's status, which leaves out its large report.
#[derive(Default, Deserialize)]
#[serde(default)]
struct LinkStatus {
    conditions: Vec<Condition>,
    issuer: String,
}

impl Synopsis {
    fn read<S: DeserializeOwned>(object: &RawObject, notice: impl Fn(&S) -> Option<Notice>) -> Self {
        #[derive(Deserialize)]
        struct Parts<S> {
            spec: Option<Spec>,
            status: Option<S>,
        }
        #[derive(Deserialize)]
        struct Spec {
            #[serde(default)]
            suspend: bool,
        }
        let Parts { spec, status } = object.decode().unwrap_or(Parts { spec: None, status: None });
        Self { notice: status.as_ref().and_then(notice), is_suspended: spec.is_some_and(|spec| spec.suspend) }
    }

    pub fn of_policy(object: &RawObject) -> Option<Self> {
        Some(Self::read(object, Notice::of_binding))
    }

    /// A policy speaks for its Binding, so only a hand-made one has a summary.
    pub fn of_binding(object: &RawObject) -> Option<Self> {
        #[derive(Deserialize)]
        struct Head {
            metadata: ObjectMeta,
        }
        let owners = object.decode::<Head>().ok()?.metadata.owner_references.unwrap_or_default();
        if owners.iter().any(|owner| owner.kind == "BindingPolicy") { None } else { Self::of_policy(object) }
    }

    pub fn of_cluster(object: &RawObject) -> Option<Self> {
        // A cluster that is suspended can have problems all the same.
        Some(Self { is_suspended: false, ..Self::read(object, Notice::of_cluster) })
    }

    pub fn of_delivery(object: &RawObject) -> Option<Self> {
        Some(Self::read(object, Notice::of_delivery))
    }

    pub fn by_conditions(object: &RawObject) -> Option<Self> {
        Some(Self::read(object, |status: &Conditions| Notice::of_conditions(&status.conditions)))
    }

    pub fn by_errors(object: &RawObject) -> Option<Self> {
        Some(Self::read(object, |status: &Errors| Some(Notice::of_errors(&status.errors))))
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Notice {
    pub is_warning: bool,
    pub reason: Reason,
    pub message: String,
}

impl Notice {
    fn new(is_warning: bool, reason: Reason, message: &str) -> Self {
        Self { is_warning, reason, message: abbreviate(message, 1000) }
    }

    /// `None` while a change is on its way. It has no count of clusters, which would make news of each step.
    pub fn of_binding(status: &BindingStatus) -> Option<Self> {
        let synced = Condition::find(&status.conditions, "Synced")?;
        let summary = status.summary.as_ref()?;
        // A cluster that is cut off has a notice of its own.
        let mut failures =
            status.problems.iter().filter(|p| !p.object.is_empty() && p.reason != Reason::Suspended);
        if synced.status != "True" {
            Some(Self::new(true, Reason::NotSynced, &synced.message))
        } else if let Some(stopped) = status.rollout.as_ref().and_then(Status::of_stopped_rollout) {
            Some(Self::new(true, stopped.reason.clone(), &stopped.message))
        } else if let Some(first) = failures.next() {
            Some(Self::new(
                true,
                first.reason.clone(),
                &format!("{} on {}: {}", first.object, first.cluster, first.message),
            ))
        } else {
            let generation = status.observed_generation;
            let objects = summary.objects;
            let message = format!("generation {generation} is on all its clusters; objects: {objects}");
            Condition::holds(&status.conditions, "Ready")
                .then(|| Self::new(false, Reason::Delivered, &message))
        }
    }

    /// `None` until it has first connected.
    fn of_cluster(status: &LinkStatus) -> Option<Self> {
        let condition = |name| Condition::find(&status.conditions, name);
        let connected = condition("Connected")?;
        let ready = condition("Ready")?;
        let held = condition("DeletionsHeld")?;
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

    /// For a Source, a Package, a Facade or a TenantGrant.
    fn of_conditions(conditions: &[Condition]) -> Option<Self> {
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
