//! An object's notice is the single most important fact in its stored status. When the notice changes, the hub records
//! an Event. A notice that is a warning is also listed as a problem in the FleetReport.

use std::{collections::BTreeSet, hash::Hash};

use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde::{Deserialize, de::DeserializeOwned};
use spokesync_api::{BindingStatus, Compliance, Condition, DeliveryStatus, Reason, names::CAVEAT};
use spokesync_runtime::{RawObject, abbreviate};

use super::status::Status;

/// What Events and the FleetReport know of an object.
pub struct Synopsis {
    /// The object's notice, or `None` while its status has nothing to report.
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

/// The fields of a WorkloadCluster's status that a notice needs. The large report is left out.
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

    /// Summarizes a hand-made Binding. Returns `None` for the Binding of a policy, as the policy's synopsis covers it.
    pub fn of_binding(object: &RawObject) -> Option<Self> {
        #[derive(Deserialize)]
        struct Head {
            metadata: ObjectMeta,
        }
        let owners = object.decode::<Head>().ok()?.metadata.owner_references.unwrap_or_default();
        if owners.iter().any(|owner| owner.kind == "BindingPolicy") { None } else { Self::of_policy(object) }
    }

    pub fn of_cluster(object: &RawObject) -> Option<Self> {
        // A suspended cluster can still have problems, so it is not counted as suspended here.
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

    /// The notice of a policy or a Binding, or `None` while a change is still being delivered. The message leaves out
    /// the number of clusters, as every change of that number would cause an Event.
    pub fn of_binding(status: &BindingStatus) -> Option<Self> {
        let synced = Condition::find(&status.conditions, "Synced")?;
        let summary = status.summary.as_ref()?;
        // A problem without an object is skipped, as a disconnected cluster has a notice of its own.
        let mut failures =
            status.problems.iter().filter(|p| !p.object.is_empty() && p.reason != Reason::Suspended);
        if synced.status != "True" {
            Some(Self::new(true, Reason::NotSynced, &synced.message))
        } else if let Some(stopped) = status.rollout.as_ref().and_then(Status::of_stopped_rollout) {
            Some(Self::new(true, stopped.reason.clone(), &stopped.message))
        } else if let Some(first) = failures.next() {
            let message = format!("{} on {}: {}", first.object, first.cluster, first.message);
            Some(Self::new(true, first.reason.clone(), &message))
        } else {
            let generation = status.observed_generation;
            let objects = summary.objects;
            let message = format!("generation {generation} is on all its clusters; objects: {objects}");
            Condition::holds(&status.conditions, "Ready")
                .then(|| Self::new(false, Reason::Delivered, &message))
        }
    }

    /// The notice of a WorkloadCluster, or `None` until its agent has connected for the first time.
    fn of_cluster(status: &LinkStatus) -> Option<Self> {
        let condition = |name| Condition::find(&status.conditions, name);
        let connected = condition("Connected")?;
        let ready = condition("Ready")?;
        let held = condition("DeletionsHeld")?;
        if held.status == "True" {
            return Some(Self::new(true, Reason::DeletionsHeld, &held.message));
        }
        if connected.reason == Reason::NotJoined || connected.status != "True" && status.issuer.is_empty() {
            return None;
        }
        match &ready.reason {
            Reason::Available => Some(Self::new(false, Reason::Ready, "its agent is connected")),
            Reason::ReconcilePaused => Some(Self::new(false, Reason::Suspended, &ready.message)),
            reason => Some(Self::new(true, reason.clone(), &ready.message)),
        }
    }

    /// The notice of a Source, a Package, a Facade or a TenantGrant, which comes from its `Ready` condition.
    fn of_conditions(conditions: &[Condition]) -> Option<Self> {
        let ready = Condition::find(conditions, "Ready")
            .filter(|ready| !matches!(ready.reason, Reason::Fetching | Reason::Loading))?;
        let is_warning = ready.status != "True" && ready.reason != Reason::Suspended;
        Some(Self::new(is_warning, ready.reason.clone(), &ready.message))
    }

    pub fn of_delivery(status: &DeliveryStatus) -> Option<Self> {
        let ready = Condition::find(&status.conditions, "Ready")?;
        let has_rollout_failed = status.rollout.iter().any(|rollout| rollout.state.has_failed());
        let failing = status
            .clusters
            .first()
            .filter(|first| first.reason == ready.reason && !has_rollout_failed)
            .map(|first| format!("on {}, {}", first.name, first.message));
        match status.compliance_state? {
            Compliance::NonCompliant => {
                Some(Self::new(true, ready.reason.clone(), failing.as_ref().unwrap_or(&ready.message)))
            }
            Compliance::Suspended => Some(Self::new(false, Reason::Suspended, &ready.message)),
            Compliance::Compliant => {
                let counts = status.components.iter().flat_map(|component| &component.revisions);
                let revisions = BTreeSet::from_iter(counts.map(|count| &*count.revision));
                let revisions = String::from_iter(revisions.iter().map(|revision| format!("; {revision}")));
                let caveat = Condition::find(&status.conditions, CAVEAT)
                    .map_or(String::new(), |caveat| format!(", but {}", caveat.message));
                let generation = status.observed_generation;
                let message = format!("generation {generation} is on all its clusters{caveat}{revisions}");
                Some(Self::new(false, Reason::Delivered, &message))
            }
            Compliance::Pending | Compliance::Unknown => None,
        }
    }

    /// The notice of a CustomTransform or a StatusCollector, which comes from the errors in its status.
    pub fn of_errors(errors: &[String]) -> Self {
        errors.first().map_or_else(
            || Self::new(false, Reason::Accepted, "it is valid"),
            |first| Self::new(true, Reason::Invalid, first),
        )
    }
}
