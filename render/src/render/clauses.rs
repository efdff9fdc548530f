//! From the stages' objects to a unit. What a component says of pruning, replacing and drift goes onto
//! each object as the annotation that a Binding's object would have, so that it outlasts any record.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::{Arc, Mutex, PoisonError, Weak},
};

use anyhow::{Context, ensure};
use base64::{Engine, prelude::BASE64_STANDARD};
use serde::Deserialize;
use serde_json::Value;
use spokesync_api::{
    marks::Marks,
    names::{annotation, label},
};
use spokesync_proto::{Clause, Digest, Manifest, ObjectKey, Unit, wire::Handling};

use super::{
    Failure, MAX_OUTPUT_BYTES, Matcher, Recipe, Renderer, Request,
    phases::{self, Timing},
    scope::Kinds,
};
use crate::yaml::Object;

/// What an API server takes in one request.
pub const MAX_OBJECT_BYTES: usize = 3 << 20;
/// They travel in one frame.
const MAX_NAMESAKE_BYTES: usize = spokesync_proto::MAX_FRAME_BYTES / 2;
const SERVER_METADATA: [&str; 6] =
    ["creationTimestamp", "generation", "managedFields", "resourceVersion", "selfLink", "uid"];

/// One stage's output.
#[derive(Clone, Default)]
pub struct Staged {
    pub objects: Vec<Object>,
    /// The `identity` of those from a chart's `crds/`, which have a wave of their own.
    pub crds: BTreeSet<String>,
    pub are_crds_create_only: bool,
    /// Helm says what is a hook in it. In any other stage, Argo CD's rules do.
    pub is_chart: bool,
    pub warnings: Vec<String>,
}

impl Staged {
    pub fn has_in_crds(&self, object: &Value) -> bool {
        !self.crds.is_empty() && self.crds.contains(&identity(object))
    }
}

pub fn identity(object: &Value) -> String {
    format!("{} {}", object["kind"], object["metadata"]["name"])
}

/// One copy of each manifest, however many clusters' renders have made it.
#[derive(Default)]
pub struct Manifests(Mutex<HashMap<Digest, Weak<Manifest>>>);

impl Manifests {
    fn share(&self, manifest: Manifest) -> Arc<Manifest> {
        let mut known = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if known.len() == known.capacity() {
            known.retain(|_, manifest| manifest.strong_count() > 0);
        }
        // The resource is by a cluster's own word, and so no cluster's may stand for another's.
        known
            .get(&manifest.digest())
            .and_then(Weak::upgrade)
            .filter(|shared| **shared == manifest)
            .unwrap_or_else(|| {
                let manifest = Arc::new(manifest);
                known.insert(manifest.digest(), Arc::downgrade(&manifest));
                manifest
            })
    }
}

struct Draft {
    place: String,
    manifest: Manifest,
    create_only: bool,
    handling: Handling,
    is_a_job: bool,
}

impl Draft {
    /// Helm lets a hook have the name of another hook, or of an object that stays.
    fn with_namesake(self, other: Self, is_of_a_chart: bool) -> anyhow::Result<Self> {
        let is_allowed = is_of_a_chart
            && (self.handling.wave, &self.manifest.version) == (other.handling.wave, &other.manifest.version)
            && (self.handling.hook && other.handling.hook
                || self.handling.hook != other.handling.hook && !self.is_a_job);
        ensure!(
            is_allowed,
            "{}: {} is there twice; the first is at {}",
            other.place,
            self.manifest.key,
            self.place
        );
        let (mut main, mut hook) = if other.handling.hook { (self, other) } else { (other, self) };
        main.handling.namesakes.push(hook.manifest.json().clone());
        main.handling.namesakes.append(&mut hook.handling.namesakes);
        let bytes: usize = main.handling.namesakes.iter().map(|json| json.len()).sum();
        ensure!(
            bytes <= MAX_NAMESAKE_BYTES,
            "{}: the hooks of this name are larger than {} KiB",
            hook.place,
            MAX_NAMESAKE_BYTES >> 10
        );
        Ok(main)
    }
}

#[derive(Clone)]
pub struct Built {
    pub unit: Unit,
    /// For each stage, the first wave after that of its CRDs.
    pub waves: Vec<u32>,
    pub warnings: Vec<String>,
}

/// `is_whole` is whether no stage is missing.
pub fn unit(
    request: &Request,
    stages: Vec<Staged>,
    is_whole: bool,
    renderer: &Renderer,
) -> anyhow::Result<Built> {
    let recipe = &request.recipe;
    let kinds = Kinds::new(
        &request.apis,
        renderer.guesses_kinds,
        stages.iter().flat_map(|stage| &stage.objects).map(|object| &object.object),
    );
    let drafter = Drafter::new(recipe, kinds)?;
    let mut drafts = BTreeMap::<ObjectKey, Draft>::new();
    let mut first_wave = 0;
    let mut waves_of_stages = Vec::new();
    let mut warnings = Vec::new();
    for mut stage in stages {
        warnings.append(&mut stage.warnings);
        waves_of_stages.push(u32::try_from(first_wave + 1)?);
        let read = |object: Object| {
            let place = object.place.clone();
            Marked::read(object, stage.is_chart).with_context(|| place)
        };
        let objects =
            std::mem::take(&mut stage.objects).into_iter().map(read).collect::<anyhow::Result<Vec<_>>>()?;
        let sync_waves = BTreeSet::from_iter(objects.iter().filter_map(|object| object.timing.sync_wave()));
        let is_ordered = sync_waves.len() > 1 || objects.iter().any(|object| object.timing.is_hook());
        let waves = Waves { first: first_wave, sync_waves, is_ordered };
        first_wave += 1 + waves.sync_waves.len().max(1);
        for object in objects {
            let place = object.place.clone();
            let is_skipped = object.is_skipped();
            let draft = match drafter.draft(object, &waves, &stage) {
                // Nothing of a kind that the cluster lacks can be there to be spared.
                Err(error) if is_skipped && error.is::<Failure>() => continue,
                draft => draft.with_context(|| place.clone())?,
            };
            let draft = match drafts.remove(&draft.manifest.key) {
                Some(first) => first.with_namesake(draft, stage.is_chart)?,
                None => draft,
            };
            drafts.insert(draft.manifest.key.clone(), draft);
        }
    }
    let advice = format!("annotate the Delivery {}: \"true\" if that is meant", annotation::ALLOW_EMPTY);
    ensure!(!drafts.is_empty() || recipe.allows_empty || !is_whole, "it renders to no object; {advice}");

    let clause = |Draft { manifest, create_only, handling, .. }| Clause {
        manifest: renderer.manifests.share(manifest),
        create_only,
        want_status: false,
        handling: Some(handling.into()),
    };
    let unit = Unit::from_iter(drafts.into_values().map(clause));
    ensure!(
        unit.bytes() <= MAX_OUTPUT_BYTES,
        "its objects are larger than {} MiB; split the component",
        MAX_OUTPUT_BYTES >> 20
    );
    Ok(Built { unit, waves: waves_of_stages, warnings })
}

/// The waves of one stage: the first for a chart's CRDs, and then one for each sync wave.
struct Waves {
    first: usize,
    sync_waves: BTreeSet<i32>,
    /// Some object may come before its Namespace, which therefore goes in the first wave too.
    is_ordered: bool,
}

/// A clean object, and what other tools' marks say of it.
struct Marked {
    place: String,
    object: Value,
    marks: Marks,
    timing: Timing,
}

impl Marked {
    fn read(Object { place, mut object }: Object, is_of_a_chart: bool) -> anyhow::Result<Self> {
        clean(&mut object)?;
        let marks = Marks::deserialize(&object["metadata"])?;
        marks.check().map_err(anyhow::Error::msg)?;
        let timing = if is_of_a_chart { Timing::in_a_chart(&marks)? } else { Timing::of(&marks)? };
        Ok(Self { place, object, marks, timing })
    }

    fn is_skipped(&self) -> bool {
        self.timing.is_skipped
            || self.marks.exclusion().is_some()
            || self.marks.annotation(annotation::SKIP) == Some("true")
    }
}

struct Drafter<'a> {
    recipe: &'a Recipe,
    kinds: Kinds<'a>,
    readiness: Vec<Matcher<'a>>,
    ignored: Vec<Matcher<'a>>,
}

impl<'a> Drafter<'a> {
    fn new(recipe: &'a Recipe, kinds: Kinds<'a>) -> anyhow::Result<Self> {
        let readiness = recipe
            .component
            .readiness
            .iter()
            .map(|rule| Matcher::new(&rule.target))
            .collect::<Result<_, _>>()?;
        let ignored =
            recipe.ignored_drift.iter().map(|rule| Matcher::new(&rule.target)).collect::<Result<_, _>>()?;
        Ok(Self { recipe, kinds, readiness, ignored })
    }

    fn draft(&self, marked: Marked, waves: &Waves, stage: &Staged) -> anyhow::Result<Draft> {
        let is_skipped = marked.is_skipped();
        let Marked { place, mut object, marks, timing } = marked;
        let component = &self.recipe.component;
        let is_crd = stage.has_in_crds(&object);
        let is_charts_hook = stage.is_chart && !is_crd && marks.annotation(annotation::HELM_HOOK).is_some();
        let is_hook = (is_charts_hook || timing.is_hook()) && !is_skipped;
        if timing.is_hook() {
            timing.annotate(&marks, &mut object)?;
        }
        let (key, api) = self.kinds.place(&mut object, self.recipe)?;
        // One that vanished before its end was seen would be run again.
        if is_hook && let Some(spec) = object.get_mut("spec").and_then(Value::as_object_mut) {
            spec.remove("ttlSecondsAfterFinished");
        }

        let ignored = self
            .ignored
            .iter()
            .zip(&self.recipe.ignored_drift)
            .filter(|(matcher, _)| matcher.matches(&key, &object));
        let ignored = Vec::from_iter(ignored.map(|(_, rule)| &rule.paths));
        let rule = self
            .readiness
            .iter()
            .zip(&component.readiness)
            .find(|(matcher, _)| matcher.matches(&key, &object))
            .map(|(_, rule)| rule);
        let is_kept = !component.prune && !is_hook || marks.forbid_deletion() || is_skipped;
        let own_pointers = object["metadata"]["annotations"][annotation::IGNORE_DRIFT].as_str();
        let pointers = Vec::from_iter(
            own_pointers.into_iter().chain(ignored.iter().copied().flatten().map(String::as_str)),
        )
        .join(",");
        let may_replace =
            (component.force || marks.allow_replacement()) && marks.annotation(annotation::REPLACE).is_none();
        for (name, value, is_due) in [
            (annotation::PRUNE, "disabled", is_kept),
            (annotation::REPLACE, "enabled", may_replace),
            (annotation::SKIP, "true", is_skipped),
            (annotation::IGNORE_DRIFT, &pointers, !pointers.is_empty()),
        ] {
            if is_due {
                object["metadata"]["annotations"][name] = value.into();
            }
        }

        let goes_first = is_crd || waves.is_ordered && key.kind.is_namespace() && !is_hook;
        let is_a_job = phases::runs(&object);
        let may_be_create_only = !is_hook || !is_a_job;
        let wave = waves.first + if goes_first { 0 } else { 1 + timing.position(&waves.sync_waves)? };
        let handling = Handling {
            wave: wave.try_into()?,
            hook: is_hook,
            ready_if: rule.map(|rule| rule.ready_if.clone()).unwrap_or_default(),
            failed_if: rule.map(|rule| rule.failed_if.clone()).unwrap_or_default(),

            ..Handling::default()
        };
        let manifest = Manifest::new(key, &api.version, &api.resource, object);
        ensure!(
            manifest.json().len() <= MAX_OBJECT_BYTES,
            "{} is larger than the 3 MiB that an API server takes",
            manifest.key
        );
        let create_only = may_be_create_only
            && (component.create_only
                || marks.create_only()
                || is_skipped
                || is_crd && stage.are_crds_create_only
                || ignored.iter().any(|paths| paths.is_empty()));
        Ok(Draft { place, manifest, create_only, handling, is_a_job })
    }
}

/// Takes out what only a server sets, as an exported object has it, and what a template left empty.
pub fn clean(object: &mut Value) -> anyhow::Result<()> {
    let is_secret = object["kind"] == "Secret" && object["apiVersion"] == "v1";
    let members = object.as_object_mut().context("it is not a Kubernetes object")?;
    members.remove("status");
    let metadata =
        members.get_mut("metadata").and_then(Value::as_object_mut).context("metadata is not a map")?;
    metadata.retain(|name, value| !value.is_null() && !SERVER_METADATA.contains(&name.as_str()));
    for map in ["labels", "annotations"] {
        let Some(entries) = metadata.get_mut(map) else { continue };
        let entries = entries.as_object_mut().with_context(|| format!("metadata.{map} is not a map"))?;
        entries.retain(|name, value| {
            !value.is_null()
                && name != label::MANAGED
                && name != annotation::LAST_APPLIED
                && !annotation::STAMPS.contains(&name.as_str())
        });
        entries.iter().try_for_each(|(name, value)| {
            value
                .is_string()
                .then_some(())
                .with_context(|| format!("metadata.{map}.{name} is not text; quote it"))
        })?;
    }
    // The server stores only `data`, where a key could otherwise be neither kept nor removed.
    if is_secret && let Some(Value::Object(texts)) = members.remove("stringData") {
        ensure!(matches!(object["data"], Value::Null | Value::Object(_)), "data is not a map");
        for (name, text) in texts {
            let text = if text.is_null() { Some("") } else { text.as_str() };
            object["data"][name] = BASE64_STANDARD
                .encode(text.with_context(|| format!("stringData.{name} is not text; quote it"))?)
                .into();
        }
    }
    Ok(())
}
