//! Carries out operations on workload objects. Each write that happens is one line in the log.

use std::sync::Arc;

use futures::StreamExt;
use serde_json::{Value, json};
use spokesync_api::names::annotation;
use spokesync_proto::Clause;
use spokesync_runtime::{ApiError, Event, Identity, Kube, Name, Patch, RawObject};
use tokio::sync::Mutex;

use super::{applier::Applier, forecast::foresee, occupants::first_occupant};
use crate::{
    metrics::METRICS,
    object::{
        Options, Problem, Removal, Retention, Stamps, apply_body, content, helm_succession_patch,
        release_patch, sole_ownership_patch, version_patch,
    },
    state::{Apply, Cause, Operation, Outcome, Outlook, Prospect, Remove, Task, resource_of},
};

#[derive(Clone)]
pub struct Writer {
    kube: Kube,
    /// A client with the agent's own rights, whoever `kube` acts as. It records Events, and checks that a Namespace is
    /// empty.
    own: Kube,
    hub_id: Arc<str>,
    /// Held while a namespace is created, so that of many applies which miss the same namespace only one creates it.
    creating_namespace: Arc<Mutex<()>>,
    dry_run_turn: Arc<Mutex<()>>,
}

fn name_of(operation: &Operation) -> Name {
    Name::new(&operation.key.namespace, &operation.key.name)
}

fn record(operation: &Operation, result: &'static str, reason: Option<&str>) {
    METRICS.operations.with_label_values(&[result]).inc();
    tracing::info!(object = %operation.key, reason, "{result}");
}

impl Writer {
    pub fn new(kube: Kube, hub_id: &str) -> Self {
        Self {
            own: kube.clone(),
            kube,
            hub_id: hub_id.into(),
            creating_namespace: Arc::default(),
            dry_run_turn: Arc::default(),
        }
    }

    pub fn acting_as(&self, identity: &Identity) -> Self {
        Self { kube: self.own.acting_as(identity), ..self.clone() }
    }

    pub async fn run(&self, operation: &Operation) -> Outcome {
        let result = match &operation.task {
            Task::Apply(apply) => self.apply(operation, apply).await,
            Task::Remove(remove) => self.remove_and_look(operation, remove).await,
            Task::Disown { resource_version, owners } => {
                // The annotation is set in the same write, so that no crash can lose the fact that the object was
                // OCM's.
                let annotations = json!({annotation::INHERITED_FROM: "open-cluster-management"});
                let patch = json!({"metadata": {
                    "resourceVersion": resource_version, "ownerReferences": owners, "annotations": annotations,
                }});
                let result =
                    self.kube.patch(&operation.resource, &name_of(operation), Patch::Merge(patch)).await;
                result.inspect(|_| record(operation, "disowned", Some("it was OCM's"))).map(Outcome::Disowned)
            }
        };
        let error = match result {
            Ok(outcome) => return outcome,
            Err(error) => error,
        };
        if let Some(found) = self.surprise(operation, &error).await {
            return Outcome::Found(found);
        }
        METRICS.operations.with_label_values(&["failed"]).inc();
        let Problem { message, .. } = Problem::refused(&error, operation.is_confidential);
        let verb = if matches!(operation.task, Task::Remove(_)) { "remove" } else { "apply" };
        tracing::warn!(object = %operation.key, error = message, "cannot {verb}; retrying");
        Outcome::Failed(error)
    }

    /// Reads the object again after a failure. Returns what was found, if the operation failed because it presumed
    /// another state of the object.
    async fn surprise(&self, operation: &Operation, error: &ApiError) -> Option<Option<RawObject>> {
        if !(error.is_conflict()
            || error.is_not_found()
            || error.fields().any(|field| field == "metadata.uid"))
        {
            return None;
        }
        let found = self.kube.get(&operation.resource, &name_of(operation)).await.ok()?;
        let as_presumed = match &operation.task {
            Task::Apply(apply) => found.as_ref().map(|object| &object.uid) == apply.uid.as_ref(),
            Task::Remove(Remove { resource_version, .. }) | Task::Disown { resource_version, .. } => {
                found.as_ref().is_some_and(|object| object.resource_version == *resource_version)
            }
        };
        (!as_presumed).then_some(found)
    }

    async fn apply(&self, operation: &Operation, apply: &Apply) -> Result<Outcome, ApiError> {
        let resource = &operation.resource;
        let name = name_of(operation);
        let stamps = Stamps {
            hub_id: &self.hub_id,
            created: apply.created,
            identity: operation.identity.as_deref(),
            unit: Some(&apply.unit),
        };
        if apply.succeeds_helm && !self.succeed_helm(operation, apply).await? {
            return Ok(Outcome::Found(self.kube.get(resource, &name).await?));
        }
        let keeps = !apply.kept.is_empty() || !apply.preserved.is_empty();
        let must_read = apply.replaceable || keeps;
        let live = if must_read { self.kube.get(resource, &name).await? } else { None };
        if must_read && live.as_ref().map(|live| &live.uid) != apply.uid.as_ref() {
            return Ok(Outcome::Found(live));
        }
        let malformed = || ApiError::refused(400, "its metadata is malformed");
        let body = if keeps && let Some(live) = &live {
            let json: Value = live.decode().map_err(|_| malformed())?;
            let pointers = apply.kept_in(&json);
            apply_body(&apply.manifest, &stamps, apply.uid.as_deref(), Some((&pointers[..], &json)))
        } else {
            apply_body(&apply.manifest, &stamps, apply.uid.as_deref(), None)
        };
        let mut body = body.ok_or_else(malformed)?;
        let applier = Applier { kube: &self.kube, resource, name: &name };
        let mut object = match (applier.apply(&mut body, false).await, &live) {
            (Err(error), _) if apply.bare_namespace && error.is_missing_namespace() => {
                let turn = self.creating_namespace.lock().await;
                self.kube.ensure_namespace(&name.namespace).await?;
                drop(turn);
                applier.apply(&mut body, false).await?
            }
            (Err(error), _) if error.to_string().contains("convert CR to an invalid group/version") => {
                let Some(found) = self.kube.get(resource, &name).await? else {
                    return Ok(Outcome::Found(None));
                };
                let patch = found.decode().ok().and_then(|object| version_patch(&object)).ok_or(error)?;
                return Ok(Outcome::Found(Some(
                    self.kube.patch(resource, &name, Patch::Merge(patch)).await?,
                )));
            }
            (Err(error), Some(live)) if apply.replaceable && error.is_about_immutability() => {
                // A working object must not make way for one that the cluster would refuse.
                self.kube.check_creation(resource, &name.namespace, apply.manifest.json().to_vec()).await?;
                self.kube.delete(resource, &name, &live.uid, &live.resource_version).await?;
                record(operation, "deleted", Some("an immutable field has changed, so it is replaced"));
                return Ok(Outcome::Removed);
            }
            (Err(error), _) if apply.uid.is_some() => {
                let collision = applier.collision(&body, apply.uid.as_deref(), &error).await.ok_or(error)?;
                let object = self.kube.patch(resource, &name, collision.patch).await?;
                if !collision.fields.is_empty() {
                    let fields = collision.fields.join(", ");
                    tracing::info!(object = %operation.key, fields, "removing fields that block its content");
                    let message = format!(
                        "spokesync removes {fields}, which the server does not allow beside what it delivers"
                    );
                    self.announce(operation, &object.uid, "FieldsRemoved", &message).await;
                }
                return Ok(Outcome::Found(Some(object)));
            }
            (result, _) => result?,
        };
        let result = match apply.cause {
            Cause::Missing => "created",
            Cause::Changed => "updated",
            Cause::Drifted => "repaired",
            Cause::Foreign => "adopted",
        };
        record(operation, result, None);
        if apply.cause == Cause::Foreign {
            let fate = if apply.created { "delete it" } else { "leave it in place" };
            let message =
                format!("spokesync manages this object from now on, and will {fate} when it is withdrawn");
            self.announce(operation, &object.uid, "Adopted", &message).await;
            object = self.take_over_fields(operation, object).await;
        }
        Ok(Outcome::Applied(object))
    }

    /// Makes the fields that Helm has written ours. Returns whether the object still has the UID that the apply
    /// expects.
    async fn succeed_helm(&self, operation: &Operation, apply: &Apply) -> Result<bool, ApiError> {
        let resource = &operation.resource;
        let name = name_of(operation);
        let live = self.kube.get(resource, &name).await?;
        let Some(live) = live.filter(|live| Some(&live.uid) == apply.uid.as_ref()) else { return Ok(false) };
        if let Some(patch) = live.decode().ok().as_ref().and_then(helm_succession_patch) {
            self.kube.patch(resource, &name, Patch::Merge(patch)).await?;
        }
        Ok(true)
    }

    async fn take_over_fields(&self, operation: &Operation, mut object: RawObject) -> RawObject {
        let resource = &operation.resource;
        let name = name_of(operation);
        // The object's controller is likely to be writing its status just now, so the patch may need several tries.
        for _ in 0..5 {
            let Some(patch) = object.decode().ok().as_ref().and_then(sole_ownership_patch) else {
                return object;
            };
            if let Ok(patched) = self.kube.patch(resource, &name, Patch::Merge(patch)).await {
                return patched;
            }
            match self.kube.get(resource, &name).await {
                Ok(Some(newer)) if newer.uid == object.uid => object = newer,
                _ => break,
            }
        }
        tracing::warn!(object = %operation.key, "cannot take its fields from their earlier managers");
        object
    }

    /// Checks with a dry run whether the clause can be applied.
    pub async fn check(&self, clause: &Clause) -> Result<(), ApiError> {
        let name = Name::new(&clause.key().namespace, &clause.key().name);
        let mut body = content(&clause.manifest).unwrap_or_default();
        let applier = Applier { kube: &self.kube, resource: &resource_of(clause), name: &name };
        let is_replaced =
            Options::of(&clause.manifest).allows_replacement || clause.create_only || clause.is_hook();
        match applier.apply(&mut body, true).await {
            Err(error) if is_replaced && error.is_about_immutability() => Ok(()),
            Err(error) => applier.collision(&body, None, &error).await.map(drop).ok_or(error),
            Ok(_) => Ok(()),
        }
    }

    /// Makes the dry runs of one unit. Units take turns, so that real writes keep most of the API server.
    pub async fn dry_run(&self, outlook: Outlook) -> Vec<Prospect> {
        let _turn = self.dry_run_turn.lock().await;
        foresee(&self.own, &self.hub_id, outlook).await.collect().await
    }

    async fn remove_and_look(&self, operation: &Operation, remove: &Remove) -> Result<Outcome, ApiError> {
        self.remove(operation, remove).await?;
        if remove.is_awaited {
            self.kube.get(&operation.resource, &name_of(operation)).await.map(Outcome::Found)
        } else {
            Ok(Outcome::Removed)
        }
    }

    async fn remove(&self, operation: &Operation, remove: &Remove) -> Result<(), ApiError> {
        let resource = &operation.resource;
        let name = name_of(operation);
        let kept_because = match remove.how {
            Removal::Delete => None,
            Removal::Release(reason) => Some((reason, reason.explanation().to_owned())),
            Removal::DeleteIfEmpty => first_occupant(&self.own, &operation.key)
                .await?
                .map(|occupant| (Retention::Occupied, format!("it still holds {occupant}"))),
        };
        let Some((retention, reason)) = kept_because else {
            self.kube.delete(resource, &name, &remove.uid, &remove.resource_version).await?;
            record(operation, "deleted", None);
            return Ok(());
        };
        self.kube
            .patch(resource, &name, Patch::Merge(release_patch(&remove.resource_version, retention)))
            .await?;
        record(operation, "released", Some(&reason));
        let message =
            format!("spokesync no longer manages this object, and leaves it in place because {reason}");
        self.announce(operation, &remove.uid, "Released", &message).await;
        Ok(())
    }

    async fn announce(&self, operation: &Operation, uid: &str, reason: &str, message: &str) {
        let resource = operation.resource.clone();
        let name = name_of(operation);
        let event = Event {
            resource,
            name,
            uid: uid.into(),
            is_warning: false,
            reason: reason.into(),
            message: message.into(),
        };
        event.record(&self.own).await;
    }
}
