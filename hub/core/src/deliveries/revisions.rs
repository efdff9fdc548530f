//! A Delivery's part in its history: its inputs, its course, and the earlier revisions that it delivers.

use std::collections::BTreeMap;

use serde_json::{Value, json};
use spokesync_api::{
    DeliverySpec, History, Reason, RolloutStatus, UnitState, UpgradePolicy, names::ClusterName,
};
use spokesync_proto::Digest;

use super::{
    Deliveries, Upstream,
    compiled::CompiledDelivery,
    component::{CompiledComponent, RenderInputs},
    provenance::Provenance,
    variants::TemplateContext,
};
use crate::{
    clusters::Clusters,
    effects::Effects,
    history::{
        Advanced, ClusterStanding, Course, Inputs, Owner, Replay, Review, conclude, has_approvals,
        unavailable,
    },
    model::{DeliveryId, DeliveryRecording, OwnerId, Recording, Status},
    spec::{DeliveryInput, StoredDelivery},
};

/// The earlier revisions that one Delivery's plan names, each compiled like a Delivery of its own.
#[derive(Default)]
pub struct Detours {
    pub course: Course,
    replays: BTreeMap<i64, Result<CompiledDelivery, Status>>,
}

impl Detours {
    pub fn replay(&self, number: i64) -> Result<&CompiledDelivery, Status> {
        match self.replays.get(&number) {
            Some(replay) => replay.as_ref().map_err(Status::clone),
            None => Err(unavailable(number, "it is not in the history")),
        }
    }
}

fn is_spokesyncs(key: &str) -> bool {
    key.starts_with("spokesync.io/")
}

/// A digest of an object's labels and annotations, without the annotations that steer spokesync.
fn digest_metadata(metadata: &Value) -> Digest {
    let annotations = metadata["annotations"].as_object().into_iter().flatten();
    let foreign = BTreeMap::from_iter(annotations.filter(|(key, _)| !is_spokesyncs(key)));
    Digest::of(json!([metadata["labels"], foreign]).to_string())
}

impl CompiledDelivery {
    /// The digest of all that the Delivery's content is made from, or `None` while some of that is not known.
    pub(super) fn digest_inputs(&self) -> Option<Digest> {
        let is_unknown = |component: &CompiledComponent| {
            let obstacle = component.recipe.as_ref().err();
            obstacle.is_some_and(|obstacle| !component.is_suspended || obstacle.state != UnitState::Failed)
                || component.provenance.lacks_values && !component.is_suspended
        };
        if self.fault().is_some() || self.components.iter().any(is_unknown) {
            return None;
        }
        let digests = Vec::from_iter(self.components.iter().map(|component| component.provenance.digest));
        Some(Digest::of(json!([digests, self.spec.drift.ignore]).to_string()))
    }

    fn provenance(&self) -> Provenance {
        let mut whole = Provenance::default();
        for component in self.components.iter().chain(self.variants()) {
            whole.absorb(&component.provenance);
        }
        whole
    }

    fn describe_inputs<'a>(
        &self,
        selected: impl Iterator<Item = &'a ClusterName>,
        clusters: &Clusters,
    ) -> Option<Inputs> {
        let components = self.components.iter().map(|component| &component.provenance);
        let mut inputs = self.provenance().describe(self.inputs_digest?, components);
        // Which labels and annotations a template reads is not known here. Behind an approval, all of them count.
        let may_read_metadata = |component: &CompiledComponent| {
            component.upgrade_path.is_some()
                || component.recipe.as_ref().is_ok_and(|it| it.recipe.reads_the_cluster())
        };
        let counts_metadata =
            has_approvals(self.spec.rollout.as_ref()) && self.components.iter().any(may_read_metadata);
        let of_the_owner = digest_metadata(&self.owner["metadata"]);
        if !self.has_variants() && !counts_metadata {
            return Some(inputs);
        }
        for cluster in selected {
            let obstacles = || self.components_for(cluster).filter_map(|it| it.recipe.as_ref().err());
            // A cluster whose templates wait for its facts may stay away for long, and counts as not selected.
            if obstacles().any(|obstacle| obstacle.reason == Reason::Rendering) {
                continue;
            }
            if obstacles().any(Status::is_brief) {
                return None;
            }
            let mut parts = Vec::from_iter(self.components_for(cluster).map(|it| it.provenance.digest));
            if counts_metadata && let Some(context) = TemplateContext::of(cluster, clusters) {
                parts.extend([of_the_owner, digest_metadata(&context.cluster)]);
            }
            inputs.choices.insert(cluster, Digest::of_parts(parts.iter().map(Digest::as_bytes)));
        }
        Some(inputs)
    }

    fn recording(&self) -> Option<Recording> {
        let (sources, configs) = self.provenance().into_recorded();
        let recording = DeliveryRecording {
            inputs: self.inputs_digest?,
            components: self.spec.components.clone(),
            ignored_drift: self.spec.drift.ignore.clone(),
            owner: (*self.owner).clone(),
            sources,
            configs,
        };
        Some(Recording::Delivery(recording.into()))
    }

    /// Compiles the Delivery with the content of an earlier revision. All that steers its delivery stays as it is now.
    fn replayed(&self, replay: &Replay, inputs: RenderInputs<'_>) -> Result<Self, Status> {
        let number = replay.id.number;
        let Recording::Delivery(recording) = &replay.recording else {
            return Err(unavailable(number, "its Secret is not that of a Delivery"));
        };
        let mut spec =
            DeliverySpec { components: recording.components.clone(), rollout: None, ..self.spec.clone() };
        spec.drift.ignore.clone_from(&recording.ignored_drift);
        for component in &mut spec.components {
            component.suspend = self.suspends(&self.id.unit(&component.name));
            // No upgrade path leads down.
            component.upgrade_policy = UpgradePolicy::Direct;
        }
        let mut owner = recording.owner.clone();
        if let Some(annotations) =
            owner.pointer_mut("/metadata/annotations").and_then(|it| it.as_object_mut())
        {
            let current = self.owner["metadata"]["annotations"].as_object().into_iter().flatten();
            annotations.retain(|key, _| !is_spokesyncs(key));
            annotations.extend(
                current
                    .filter(|(key, _)| is_spokesyncs(key))
                    .map(|(key, value)| (key.clone(), value.clone())),
            );
        }
        let input =
            DeliveryInput { spec: Ok(spec), owner, is_deleting: false, instance: self.instance.clone() };
        let mut replayed = Self::new(&self.id, input, &inputs.settings.namespace);
        replayed.spec.rollout.clone_from(&self.spec.rollout);
        replayed.refresh(RenderInputs { replay: Some(replay), ..inputs });

        let obstacles = replayed.active_components().filter_map(|it| it.recipe.as_ref().err()).cloned();
        match replayed.fault().into_iter().chain(obstacles).min_by_key(|obstacle| obstacle.state) {
            Some(obstacle) if obstacle.state == UnitState::Failed => {
                Err(unavailable(number, &obstacle.message))
            }
            Some(obstacle) => Err(obstacle),
            None if replayed.inputs_digest != Some(recording.inputs) => Err(unavailable(
                number,
                "one of its Sources or Packages has other content under the same name",
            )),
            None => Ok(replayed),
        }
    }
}

impl Deliveries {
    /// Works out a Delivery's course, and compiles its replays. It is called whenever the Delivery has been refreshed.
    pub(super) fn update_detours(&mut self, id: &DeliveryId, upstream: Upstream<'_>) {
        self.detours.remove(id);
        let Some(delivery) = self.catalog.get(id) else { return };
        let owner = OwnerId::Delivery(id.clone());
        let inputs = upstream.render_inputs(&self.settings);
        let replays = upstream.replays.of(&owner);
        let detours = Detours {
            course: upstream.replays.course(&owner, delivery.inputs_digest),
            replays: replays
                .map(|(number, it)| (number, it.and_then(|it| delivery.replayed(it, inputs))))
                .collect(),
        };
        if !detours.replays.is_empty() || detours.course != Course::default() {
            self.detours.insert(id.clone(), detours);
        }
    }

    /// Chooses the variants of the replay that a cluster gets, if it gets one that has any.
    pub(super) fn vary_replay(&mut self, id: &DeliveryId, cluster: &ClusterName, upstream: Upstream<'_>) {
        if let Some(detours) = self.detours.get_mut(id)
            && let Some(detour) = detours.course.of(cluster)
            && let Some(Ok(replayed)) = detours.replays.get_mut(&detour.number)
            && replayed.has_variants()
        {
            let mut replays = upstream.replays.of(&OwnerId::Delivery(id.clone()));
            let replay = replays.find(|(number, _)| *number == detour.number).and_then(|(_, it)| it.ok());
            replayed.choose_variants(cluster, TemplateContext::of(cluster, upstream.fleet.clusters).as_ref());
            replayed.compile_variants(RenderInputs { replay, ..upstream.render_inputs(&self.settings) });
        }
    }

    pub(super) fn course(&self, id: &DeliveryId) -> Course {
        self.detours.get(id).map(|detours| detours.course.clone()).unwrap_or_default()
    }

    pub(super) fn advance_history(
        &self,
        delivery: &CompiledDelivery,
        stored: &StoredDelivery<'_>,
        clusters: &Clusters,
        review: &mut Review<'_>,
        fx: &mut Effects,
    ) -> Advanced {
        let history = stored.status.map(|status| status.history.clone()).unwrap_or_default();
        let spec = &delivery.spec;
        if delivery.is_unreadable || delivery.is_deleting || !stored.keeps_history {
            return Advanced { history, in_effect: None, changes_course: false };
        }
        let selected = self.states.of(&delivery.id).filter(|(_, state)| state.is_selected());
        // Edits during a suspension or a dry run reach no cluster, so they are no revisions.
        let is_at_rest = spec.suspend || spec.dry_run;
        let can_replay = |number| match self.detours.get(&delivery.id) {
            _ if is_at_rest => {
                Err(Status::failed(Reason::Suspended, "it has suspend or dryRun; remove that first"))
            }
            Some(detours) if detours.replays.contains_key(&number) => detours.replay(number).map(drop),
            _ => Err(Status::pending(Reason::Loading, "")),
        };
        let owner = Owner {
            id: OwnerId::Delivery(delivery.id.clone()),
            stored: &history,
            request: stored.undo_request,
            history_limit: spec.history_limit,
            has_approvals: has_approvals(spec.rollout.as_ref()),
            inputs: if is_at_rest {
                None
            } else {
                delivery.describe_inputs(selected.map(|(name, _)| name), clusters)
            },
            course: &self.course(&delivery.id),
            record: &|| delivery.recording(),
            can_replay: &can_replay,
        };
        review.recorder.advance(owner, review.approvals, fx)
    }

    /// Adds to the history how its revisions stand on the clusters.
    pub(super) fn conclude_history(
        &self,
        delivery: &CompiledDelivery,
        Advanced { mut history, in_effect, .. }: Advanced,
        rollout: Option<&RolloutStatus>,
        clusters: &Clusters,
        fx: &Effects,
    ) -> History {
        let Some(number) = in_effect else { return history };
        let selected = self.states.of(&delivery.id).filter(|(_, state)| state.is_selected());
        let standings = selected.filter_map(|(name, state)| {
            let cluster = clusters.get(name)?;
            let is_wanted = |status: &Status| status.state != UnitState::Deleting;
            let active =
                state.components.iter().filter(|it| !delivery.suspends(&it.unit) && is_wanted(&it.status));
            Some(ClusterStanding::new(name, cluster, active.map(|it| it.assignment(cluster)), fx.in_grace()))
        });
        conclude(&mut history, number, &self.course(&delivery.id), rollout, &Vec::from_iter(standings));
        history
    }
}
