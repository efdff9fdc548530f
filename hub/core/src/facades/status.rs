//! What is written to a Facade: its finalizer, the annotation for a lost CRD, and its status.

use jiff::Timestamp;
use serde_json::json;
use spokesync_api::{
    FacadeStatus, Reason, UnitState,
    names::{FACADE_FINALIZER, annotation},
};

use super::{
    crd::StoredCrd,
    facade::{Facade, FacadeRecord, Loss},
};
use crate::model::{Status, Step};

/// Whether a Facade's kind is served.
enum Service {
    Served,
    Refused(Status),
    NotYetKnown,
}

/// The steps of the next write to a Facade. `package` is why the Facade's Package cannot be used, if it cannot.
pub fn facade_steps(
    record: &FacadeRecord,
    facade: &Facade,
    package: Option<Status>,
    now: Timestamp,
) -> Vec<Step> {
    if facade.loss == Loss::Seen {
        let note = json!({annotation::CRD_DELETED: format!("{now:.0}")});
        return vec![Step::Merge(json!({"metadata": {"annotations": note}}))];
    }
    let has_own_crd = !facade.crds.is_listed() || facade.crd().is_some_and(StoredCrd::is_generated);
    if facade.is_deleting && facade.has_no_instances() && facade.loss == Loss::None && !has_own_crd {
        return Vec::from_iter(record.drop_finalizer(FACADE_FINALIZER));
    }
    let mut steps = Vec::new();
    let will_generate =
        facade.compiled.crd.is_some() && facade.compiled.fault.is_none() && facade.lacks_crd();
    if will_generate || facade.instances.is_some() && !facade.is_usurping() {
        steps.extend(record.add_finalizer(FACADE_FINALIZER));
    }

    let instances = facade.served_instances().count();
    let stored = record.status.clone().unwrap_or_default();
    let (status, is_stalled) = match (service(facade), package) {
        _ if facade.is_deleting && instances > 0 => {
            let message = format!("it is deleted once its kind has no objects; there are {instances}");
            (Status::new(UnitState::Deleting, Reason::InstancesExist, message), false)
        }
        (Service::Refused(obstacle), _) => (obstacle, true),
        (Service::Served, Some(obstacle)) if obstacle.state == UnitState::Failed => (obstacle, false),
        (Service::Served, None) if facade.crd().is_some_and(|crd| !crd.can_be_waited_for()) => {
            let message = "its CRD has no status subresource with the hub's fields, so only the clusters' reports show how an instance stands";
            (Status::ready(Reason::ServedWithoutStatus, message), false)
        }
        (Service::Served, None) => {
            (Status::ready(Reason::Served, format!("{} is served", facade.name)), false)
        }
        // While the hub only loads again what an earlier hub process has found, the stored status stays.
        _ if stored.observed_generation == record.generation => return steps,
        _ => (Status::pending(Reason::Loading, "its CRD or its Package is on its way"), false),
    };
    let ready_instances = facade.served_instances().filter(|(_, instance)| instance.is_compliant()).count();
    steps.extend(record.set_status(FacadeStatus {
        observed_generation: record.generation,
        last_handled_reconcile_at: record.reconcile_at(),
        conditions: status.conditions(is_stalled, &stored.conditions, now),
        instances: instances as i64,
        ready_instances: ready_instances as i64,
    }));
    steps
}

fn service(facade: &Facade) -> Service {
    let name = &facade.name;
    let refused = |reason, message: String| Service::Refused(Status::failed(reason, message));
    if let Some(fault) = &facade.compiled.fault {
        return Service::Refused(fault.clone());
    }
    if let Some(refusal) = &facade.refusal {
        return refused(Reason::InvalidSchema, format!("the API server refuses its CRD: {refusal}"));
    }
    if let Some(error) = &facade.watch_error {
        return refused(Reason::ReadFailed, error.clone());
    }
    if facade.loss != Loss::None {
        let message = format!(
            "its CRD was deleted, and clusters keep what the lost instances sent; create them again, or remove the \
             annotation {} to have that deleted",
            annotation::CRD_DELETED
        );
        return refused(Reason::CRDDeleted, message);
    }
    let Some(crd) = facade.crd() else {
        if facade.lacks_crd() && !facade.compiled.has_schema() {
            return refused(Reason::CRDNotFound, format!("it has no schema, and there is no CRD {name}"));
        }
        return Service::NotYetKnown;
    };
    if facade.is_usurping() {
        let message = format!("the CRD {name} is not from a Facade; to serve it as it is, give no schema");
        return refused(Reason::CRDExists, message);
    }
    if let Some(misfit) = &crd.misfit {
        return refused(Reason::CRDMismatch, format!("the CRD {name} {misfit}"));
    }
    if let Some(obstacle) = &crd.obstacle {
        return refused(Reason::CRDMismatch, obstacle.clone());
    }
    if !facade.knows_all_instances() {
        return Service::NotYetKnown;
    }
    if let Some(breakage) = facade.breakage() {
        let message = format!("{breakage}, so the CRD stays as it was while it has objects");
        return refused(Reason::IncompatibleSchema, message);
    }
    if facade.is_crd_behind() {
        return Service::NotYetKnown;
    }
    if facade.compiled.spec.delivery.contains_key("rollout") && !crd.keeps_status_field("rollout") {
        return refused(
            Reason::CRDMismatch,
            "a rollout is kept in status.rollout, which the CRD lacks".into(),
        );
    }
    let steps = facade.compiled.spec.delivery.get("rollout").and_then(|rollout| rollout["steps"].as_array());
    if steps.into_iter().flatten().any(|step| step["approval"].is_object()) && !crd.keeps_history() {
        let message = "an approval is kept in status.history, for which the CRD has no room";
        return refused(Reason::CRDMismatch, message.into());
    }
    match facade.served_instances().find_map(|(id, instance)| Some((id, instance.fault()?))) {
        Some((id, error)) => refused(Reason::InvalidStatus, format!("{}: {error}", id.title())),
        None => Service::Served,
    }
}
