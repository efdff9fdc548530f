//! Builds a unit from the stages' objects. The component's settings for pruning, replacing and drift are put on each
//! object, as the annotations that a Binding's object would have, so that they outlast any stored record.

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

/// The size of the largest request that an API server takes.
pub const MAX_OBJECT_BYTES: usize = 3 << 20;
/// The limit on the total size of the hooks that share one name, as they are sent in one frame.
const MAX_NAMESAKE_BYTES: usize = spokesync_proto::MAX_FRAME_BYTES / 2;
const SERVER_METADATA: [&str; 6] =
    ["creationTimestamp", "generation", "managedFields", "resourceVersion", "selfLink", "uid"];

/// One stage's output.
#[derive(Clone, Default)]
pub struct Staged {
    pub objects: Vec<Object>,
    /// The `identity` of each object from a chart's `crds/`. These objects have a wave of their own.
    pub crds: BTreeSet<String>,
    pub are_crds_create_only: bool,
    /// Whether the stage is a chart, in which Helm's rules say what is a hook. In any other stage, Argo CD's rules do.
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
        // The digest is not enough. A manifest's resource name is what its cluster has reported, and one cluster's
        // report must not affect another cluster.
        if let Some(shared) = known.get(&manifest.digest()).and_then(Weak::upgrade)
            && *shared == manifest
        {
            return shared;
        }
        let manifest = Arc::new(manifest);
        known.insert(manifest.digest(), Arc::downgrade(&manifest));
        manifest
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
    /// Combines two drafts that have the same key. Helm lets a hook have the name of another hook, or of an ordinary
    /// object. Any other duplicate is an error.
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
    /// For each stage, the first wave after the wave of its CRDs.
    pub waves: Vec<u32>,
    pub warnings: Vec<String>,
}

/// Builds the unit from the output of the stages. `is_whole` is false if later stages are missing because one waits.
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
                // A skipped object is listed only to spare it on the cluster, and a kind that is not served has no
                // objects to spare.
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
    /// Whether the stage has hooks or several sync waves. An object might then come before its Namespace, so Namespaces
    /// go in the first wave too.
    is_ordered: bool,
}

/// An object after `clean`, and what other tools' labels and annotations say about it.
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
        // A hook that was deleted before the agent saw it finish would be run again.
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

/// Removes the fields that only an API server sets, which an exported object has, and the metadata that a template left
/// null.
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
        for (name, value) in entries.iter() {
            ensure!(value.is_string(), "metadata.{map}.{name} is not text; quote it");
        }
    }
    // `stringData` is moved into `data`. The server stores only `data`, where a key could otherwise be neither kept nor
    // removed.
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
