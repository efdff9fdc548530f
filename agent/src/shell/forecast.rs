//! Finds out what proposed units would do, by reading each object and making a server-side dry run of its write.

use std::collections::HashSet;

use futures::{Stream, StreamExt, stream};
use serde_json::Value;
use spokesync_proto::{GroupKind, ObjectKey, wire::prospect::Effect};
use spokesync_runtime::{ApiError, Kube, Name, Patch, RawObject, watch::list_each};

use super::applier::{Applier, Collision};
use crate::{
    object::{Difference, Problem, Stamps, apply_body, displaced_managers, helm_leftovers_patch, refusal},
    state::{Apply, Candidate, Cause, Outlook, Prospect, Verdict, autoscaler_query, autoscaler_target},
};

/// How many objects are checked at a time. It is low, so that real writes keep most of the API server.
const AT_A_TIME: usize = 4;
const NO_NAMESPACE: &str = "not checked, as its Namespace does not exist yet";

/// `kube` has the agent's own rights.
pub async fn foresee(kube: &Kube, hub_id: &str, outlook: Outlook) -> impl Stream<Item = Prospect> {
    let Outlook { known, candidates } = outlook;
    let mut autoscaled = HashSet::<ObjectKey>::new();
    if candidates.iter().any(|candidate| candidate.is_scalable) {
        // As for a real write, autoscalers that cannot be listed do not count.
        let note = |autoscaler: RawObject| autoscaled.extend(autoscaler_target(&autoscaler));
        let _ = list_each(kube, &autoscaler_query(), note).await;
    }
    let mut listed = HashSet::<_>::from_iter(candidates.iter().map(|candidate| candidate.key.clone()));
    // The agent makes a Namespace that no unit has.
    let with_its_namespace = move |prospect: Prospect| {
        let namespace = GroupKind::new("", "Namespace").object("", &prospect.key.namespace);
        let is_new = prospect.note == NO_NAMESPACE && listed.insert(namespace.clone());
        stream::iter(
            is_new.then(|| Prospect::new(&namespace, Effect::Create, "")).into_iter().chain([prospect]),
        )
    };
    let checks = stream::iter(candidates).map(move |candidate| {
        let is_autoscaled = autoscaled.contains(&candidate.key);
        check(kube.acting_as(&candidate.identity), hub_id, candidate, is_autoscaled)
    });
    stream::iter(known)
        .chain(checks.buffered(AT_A_TIME).filter_map(std::future::ready).flat_map(with_its_namespace))
}

async fn check(kube: Kube, hub_id: &str, mut candidate: Candidate, is_autoscaled: bool) -> Option<Prospect> {
    let name = Name::new(&candidate.key.namespace, &candidate.key.name);
    let result = async {
        let live = kube.get(&candidate.resource, &name).await?;
        match candidate.decide(live.as_ref(), is_autoscaled, hub_id) {
            Verdict::Nothing => Ok(None),
            Verdict::Stopped(effect, note) => Ok(Some(Prospect::new(&candidate.key, effect, note))),
            Verdict::Write { apply, is_made } => {
                let applier = Applier { kube: &kube, resource: &candidate.resource, name: &name };
                let live = live.map(|live| live.decode()).transpose().map_err(ApiError::unanswered)?;
                let prospect =
                    Trial { applier, candidate: &candidate, apply: &apply, hub_id }.run(live).await?;
                Ok(if is_made { prospect } else { prospect.map(left_as_it_is) })
            }
        }
    };
    let prospect = result.await.unwrap_or_else(|error: ApiError| {
        if let Some(prospect) = candidate.excuse(&error) {
            return Some(prospect);
        }
        let Problem { message, .. } = Problem::refused(&error, candidate.is_confidential);
        Some(Prospect::new(&candidate.key, Effect::Refuse, message))
    });
    Some(Prospect { is_confidential: candidate.is_confidential, ..prospect? })
}

fn left_as_it_is(prospect: Prospect) -> Prospect {
    let note = if prospect.effect == Effect::Create { "it is missing, and" } else { "it has drifted, and" };
    Prospect { effect: Effect::Drift, note: format!("{note} its owner does not repair that"), ..prospect }
}

struct Trial<'a> {
    applier: Applier<'a>,
    candidate: &'a Candidate,
    apply: &'a Apply,
    hub_id: &'a str,
}

impl Trial<'_> {
    async fn run(&self, live: Option<Value>) -> Result<Option<Prospect>, ApiError> {
        let Self { applier, candidate, apply, hub_id } = self;
        let prospect = |effect, note: &str| Prospect::new(&candidate.key, effect, note);
        let identity = candidate.identity.as_deref();
        let stamps = Stamps { hub_id, created: apply.created, identity, unit: Some(&apply.unit) };
        let kept = live.as_ref().map(|live| (apply.kept_in(live), live));
        let kept = kept.as_ref().map(|(pointers, live)| (&pointers[..], *live));
        let mut body = apply_body(&apply.manifest, &stamps, apply.uid.as_deref(), kept)
            .ok_or_else(|| ApiError::refused(400, "its metadata is malformed"))?;
        // A controller may write the object's status between the read and the dry run.
        if live.is_some() {
            body["metadata"].as_object_mut().and_then(|metadata| metadata.remove("resourceVersion"));
        }
        let result = applier.apply(&mut body, true).await;
        let Some(live) = live else {
            let note = match result {
                Ok(_) => "",
                Err(error) if error.is_missing_namespace() => NO_NAMESPACE,
                Err(error) => return Err(error),
            };
            return Ok(Some(prospect(Effect::Create, note)));
        };
        let (after, mut notes) = match result {
            Ok(applied) => (self.outcome(&applied).await?, Vec::new()),
            Err(error) if apply.replaceable && error.is_about_immutability() => {
                let namespace = &applier.name.namespace;
                applier
                    .kube
                    .check_creation(applier.resource, namespace, apply.manifest.json().to_vec())
                    .await?;
                let fields = Vec::from_iter(error.fields()).join(", ");
                return Ok(Some(prospect(Effect::Replace, &format!("{fields} cannot be changed in place"))));
            }
            Err(error) => {
                let collision = applier.collision(&body, apply.uid.as_deref(), &error).await.ok_or(error)?;
                let fields =
                    if collision.fields.is_empty() { "fields".into() } else { collision.fields.join(", ") };
                let note = format!("{fields} would be removed first, to make way for the content");
                (self.outcome_after(collision, &body, &live).await?, vec![note])
            }
        };
        let difference = Difference::between(&live, &after);
        let displaced = displaced_managers(&live, &after);
        // Each takeover from Helm removes Helm's own label and annotations.
        let is_of_substance = |it: &Difference| !(apply.succeeds_helm && it.is_only_in_metadata());
        if !displaced.is_empty() && difference.as_ref().is_some_and(is_of_substance) {
            notes.push(format!("it overwrites what {} has set", displaced.join(" and ")));
        }
        let effect = match apply.cause {
            Cause::Foreign => {
                let fate = if apply.created { "deleted" } else { "left in place" };
                notes.insert(0, format!("it is there already, and would be {fate} when it is withdrawn"));
                Effect::Adopt
            }
            _ if !notes.is_empty() => Effect::Overwrite,
            _ if difference.is_some() => Effect::Change,
            _ => return Ok(None),
        };
        Ok(Some(Prospect { difference, ..prospect(effect, &notes.join("; ")) }))
    }

    /// The object after a write that first needs a collision to be resolved.
    async fn outcome_after(
        &self,
        collision: Collision,
        ours: &Value,
        live: &Value,
    ) -> Result<Value, ApiError> {
        let Applier { kube, resource, name } = self.applier;
        let mut outcome = collision.outcome;
        // What only Helm has set would go too. It cannot be told from the fields of others here, so all are shown as going.
        if self.apply.succeeds_helm {
            outcome = kube.check_patch(resource, name, Patch::Json(refusal::trial(ours, [], &[]))).await?;
        }
        let mut outcome: Value = outcome.decode().map_err(ApiError::unanswered)?;
        for map in ["labels", "annotations"] {
            for (key, value) in live["metadata"][map].as_object().into_iter().flatten() {
                if outcome["metadata"][map][key].is_null() {
                    outcome["metadata"][map][key] = value.clone();
                }
            }
        }
        Ok(outcome)
    }

    /// The object after the write. A takeover from Helm is two writes, which a dry run cannot chain. So the fields that
    /// the second would remove are removed by a dry run of their own, in which the server sets its defaults again.
    async fn outcome(&self, applied: &RawObject) -> Result<Value, ApiError> {
        let applied: Value = applied.decode().map_err(ApiError::unanswered)?;
        let Some(patch) = helm_leftovers_patch(&applied).filter(|_| self.apply.succeeds_helm) else {
            return Ok(applied);
        };
        let Applier { kube, resource, name } = self.applier;
        kube.check_patch(resource, name, Patch::Json(patch)).await?.decode().map_err(ApiError::unanswered)
    }
}
