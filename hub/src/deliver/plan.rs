//! One Delivery, as far as it is the same for all its clusters.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use serde_json::{Value, json};
use spokesync_api::{
    ComponentSpec, DeletionPolicy, DeliverySpec, DriftMode, SourceSpec, Stage, UpgradePolicy, ValuesKind,
    names::annotation,
};
use spokesync_proto::{
    Digest, UnitId,
    wire::{ContentTerms, Terms, terms::Drift},
};
use spokesync_render::{
    fetch::ChartName,
    render::{KnownRepository, Recipe},
};
use spokesync_runtime::{Labels, Name};

use super::{
    ConfigStore, Key, Origin, Supply,
    check::check,
    key,
    route::{Platform, Release, Route, label},
};
use crate::{resolve::Selector, rollout::Strategy, status::outlook::Outlook};

pub struct Plan {
    pub key: Key,
    pub spec: DeliverySpec,
    /// What templates see as `owner`.
    owner: Arc<Value>,
    pub is_deleting: bool,
    /// Then `spec` is only a stand-in.
    pub is_unreadable: bool,
    pub attempt: String,
    selectors: Result<Vec<Selector>, Outlook>,
    /// If it has a rollout, and that is valid.
    pub strategy: Option<Strategy>,
    /// Through other Deliveries.
    pub is_in_cycle: bool,
    /// The Deliveries that it depends on.
    pub needs: BTreeSet<Key>,
    pub sources: BTreeSet<Key>,
    pub packages: BTreeSet<Key>,
    pub parts: Vec<Part>,
    /// See `DeliveryStatus::inputs`.
    pub inputs: BTreeMap<String, String>,
    /// The digests of the recipes that have given random values.
    pub volatile: BTreeSet<Digest>,
}

/// One component.
pub struct Part {
    pub id: UnitId,
    /// With its digest.
    pub recipe: Result<(Arc<Recipe>, Digest), Outlook>,
    /// If it names a Package. The stages are then not in `recipe`, but in each hop.
    pub route: Option<Route>,
    /// The recipe is from an earlier artifact, for this reason.
    pub fetch_failure: Option<Outlook>,
    pub origin: Origin,
    sources: Vec<String>,
    /// Like its recipe's digest, but the same in every hub process, and whatever else the Delivery says.
    revision: Digest,
}

/// What one component is rendered from, for one cluster.
#[derive(Clone, Copy)]
pub struct Choice<'a> {
    pub recipe: &'a Arc<Recipe>,
    pub digest: Digest,
    pub release: Option<&'a Release>,
    /// It is a Package on the way to the one that the component names.
    pub is_en_route: bool,
}

impl Part {
    /// `last_ready` is the Package that was last ready on the cluster.
    pub fn choose(&self, last_ready: &str, platform: Platform<'_>) -> Result<Choice<'_>, Outlook> {
        let (recipe, digest) = self.recipe.as_ref().map_err(Outlook::clone)?;
        let Some(route) = &self.route else {
            return Ok(Choice { recipe, digest: *digest, release: None, is_en_route: false });
        };
        let hop = route.next(last_ready, platform)?;
        let is_en_route = hop.release.digest != route.target.release.digest;
        Ok(Choice {
            recipe: hop.recipe(recipe),
            digest: hop.digest(*digest),
            release: Some(&hop.release),
            is_en_route,
        })
    }

    /// Of all recipes that it may come to.
    fn digests(&self) -> impl Iterator<Item = Digest> {
        let hops = |base: Digest| {
            self.route.iter().flat_map(Route::hops).map(move |hop| hop.digest(base)).chain([base])
        };
        self.recipe.iter().flat_map(move |(_, base)| hops(*base))
    }
}

/// What a plan draws on.
pub struct Surroundings<'a> {
    pub configs: &'a ConfigStore,
    pub repositories: Arc<[KnownRepository]>,
    pub source: &'a dyn Fn(&str) -> Option<KnownSource<'a>>,
    pub package: &'a dyn Fn(&str) -> Result<KnownPackage<'a>, Outlook>,
}

/// With its family.
type KnownPackage<'a> = (&'a Arc<Release>, &'a [Arc<Release>]);

/// With its generation, and its `reconcile-at`.
type KnownSource<'a> = (&'a SourceSpec, (i64, String), &'a Supply);

impl Plan {
    /// `owner` is the whole object but for its status. It has no parts until `refresh`.
    pub fn new(name: &Name, spec: Result<DeliverySpec, String>, owner: Value, is_deleting: bool) -> Self {
        let selectors = spec
            .as_ref()
            .map_err(|error| Outlook::failed("InvalidSpec", error))
            .and_then(|spec| check(spec, &name.namespace));
        let is_unreadable = spec.is_err();
        // One that cannot be read may be suspended.
        let spec = spec.unwrap_or(DeliverySpec { suspend: true, ..DeliverySpec::default() });
        let stages = spec.components.iter().flat_map(|component| &component.stages);
        Self {
            key: key(&name.namespace, &name.name),
            attempt: owner["metadata"]["annotations"][annotation::RECONCILE_AT]
                .as_str()
                .map(|at| format!("{:.16}", Digest::of(at).to_string()))
                .unwrap_or_default(),
            needs: spec.depends_on.iter().map(|other| key(&name.namespace, &other.name)).collect(),
            sources: stages
                .filter_map(|stage| Some(key(&name.namespace, &stage.source_ref.as_ref()?.name)))
                .collect(),
            packages: (spec.components.iter())
                .filter_map(|component| Some(key(&name.namespace, &component.package_ref.as_ref()?.name)))
                .collect(),
            strategy: spec.rollout.as_ref().and_then(|rollout| Strategy::compile(rollout).ok()),
            spec,
            owner: owner.into(),
            is_deleting,
            is_unreadable,
            selectors,
            is_in_cycle: false,
            parts: Vec::new(),
            inputs: BTreeMap::new(),
            volatile: BTreeSet::new(),
        }
    }

    pub fn is_of(&self, owner: &Value, is_deleting: bool) -> bool {
        *self.owner == *owner && self.is_deleting == is_deleting
    }

    fn namespace(&self) -> &str {
        self.key.split('/').next().unwrap_or_default()
    }

    /// Why nothing of it may change.
    pub fn fault(&self) -> Option<Outlook> {
        let cycle = || {
            self.is_in_cycle
                .then(|| Outlook::failed("DependencyCycle", "it depends on itself, through other Deliveries"))
        };
        self.selectors.as_ref().err().cloned().or_else(cycle)
    }

    pub fn selects(&self, labels: &Labels) -> bool {
        self.selectors.iter().flatten().any(|selector| selector.matches(labels))
    }

    /// By its component's own `suspend`.
    pub fn suspends(&self, unit: &UnitId) -> bool {
        self.parts
            .iter()
            .zip(&self.spec.components)
            .any(|(part, component)| part.id == *unit && component.suspend)
    }

    /// Stands for what its components are rendered from, once all of that is there.
    pub fn revision(&self) -> Option<Digest> {
        let active = self.parts.iter().filter(|part| !self.suspends(&part.id));
        let revisions: Option<Vec<_>> =
            active.map(|part| part.recipe.is_ok().then(|| part.revision.as_bytes())).collect();
        revisions.map(Digest::of_parts)
    }

    pub fn orphans(&self) -> bool {
        self.spec.deletion_policy == DeletionPolicy::Orphan
    }

    pub fn charts_of<'a>(&'a self, source: &'a str) -> impl Iterator<Item = ChartName> + use<'a> {
        let stages = self.spec.components.iter().flat_map(|component| &component.stages);
        stages
            .filter(move |stage| stage.source_ref.as_ref().is_some_and(|own| own.name == source))
            .filter_map(chart_of)
    }

    pub fn reads(&self, kind: ValuesKind, name: &str) -> bool {
        let mut references = self.spec.components.iter().flat_map(|component| &component.values_from);
        references.any(|from| from.kind == kind && (from.name == name || from.name.contains('{')))
    }

    pub fn refresh(&mut self, around: &Surroundings<'_>) {
        let mut inputs = BTreeMap::new();
        self.parts =
            self.spec.components.iter().map(|component| self.part(component, around, &mut inputs)).collect();
        self.inputs = inputs;
        let recipes = BTreeSet::from_iter(self.parts.iter().flat_map(Part::digests));
        self.volatile.retain(|recipe| recipes.contains(recipe));
    }

    fn part(
        &self,
        component: &ComponentSpec,
        around: &Surroundings<'_>,
        inputs: &mut BTreeMap<String, String>,
    ) -> Part {
        let (mut obstacles, mut fetch_failure, mut states) = (Vec::new(), None, Vec::new());
        let (mut snapshots, mut revisions, mut origin) = (BTreeMap::new(), Vec::new(), None);
        for (stage, name) in
            component.stages.iter().filter_map(|stage| Some((stage, &stage.source_ref.as_ref()?.name)))
        {
            let Some((spec, (generation, request), supply)) = (around.source)(&key(self.namespace(), name))
            else {
                obstacles.push(Outlook::failed("SourceNotFound", format!("there is no Source {name}")));
                continue;
            };
            origin = origin.or(Some((url_of(spec), path_of(stage))));
            let revision = supply.snapshot.as_ref().map_or("", |snapshot| &snapshot.revision);
            inputs.insert(format!("Source/{name}"), format!("{generation} {revision} {request}"));
            inputs.extend(spec.config_map.iter().map(|files| {
                (
                    format!("ConfigMap/{}", files.name),
                    around.configs.version(ValuesKind::ConfigMap, &files.name).into(),
                )
            }));
            let trouble = supply
                .trouble()
                .map(|trouble| Outlook { message: format!("Source {name}: {}", trouble.message), ..trouble });
            let chart = chart_of(stage)
                .filter(|_| spec.helm.is_some())
                .map(|chart| supply.snapshot.as_ref()?.charts.get(&chart));
            match (&supply.snapshot, trouble) {
                (Some(snapshot), trouble)
                    if trouble
                        .as_ref()
                        .is_none_or(|trouble| trouble.state == spokesync_api::UnitState::Failed) =>
                {
                    match chart {
                        Some(Some(Ok(chart))) => revisions.push(chart.version.clone()),
                        Some(Some(Err(error))) => {
                            obstacles.push(Outlook::failed("FetchFailed", format!("Source {name}: {error}")))
                        }
                        Some(None) => obstacles.push(trouble.clone().unwrap_or_else(|| {
                            Outlook::pending("Fetching", format!("Source {name} lacks the chart"))
                        })),
                        None => revisions.push(revision.into()),
                    }
                    snapshots.insert(name.clone(), snapshot.clone());
                    // The rest of a chart's repository has no bearing on it.
                    let own = chart.flatten().and_then(|chart| Some(chart.as_ref().ok()?.files.digest));
                    states.push(json!(own.or_else(|| supply.content())));
                    fetch_failure = fetch_failure.or(trouble);
                }
                (_, trouble) => obstacles.extend(trouble),
            }
        }
        let route = component.package_ref.as_ref().and_then(|package| {
            let known = (around.package)(&key(self.namespace(), &package.name));
            let (target, family) = known.map_err(|obstacle| obstacles.push(obstacle)).ok()?;
            Some(Route::new(target, family, component.upgrade_policy == UpgradePolicy::Direct))
        });
        let release = route.as_ref().map(|route| route.target.release.clone());
        let mut changes = Vec::new();
        for from in &component.values_from {
            let version = around.configs.version(from.kind, &from.name);
            match around.configs.changes(from.kind) {
                Err(outlook) => obstacles.push(outlook),
                // Which of them it names is known only to the render.
                Ok(count) if from.name.contains('{') => changes.push(count),
                Ok(_) => {
                    states.push(json!(version));
                    inputs.insert(format!("{:?}/{}", from.kind, from.name), version.into());
                }
            }
        }
        let recipe = || Recipe {
            component: component.clone(),
            defaults: Default::default(),
            owner: self.owner.clone(),
            allows_empty: self.owner["metadata"]["annotations"][annotation::ALLOW_EMPTY] == "true",
            ignored_drift: self.spec.drift.ignore.clone(),
            sources: snapshots,
            configs: around.configs.all.clone(),
            repositories: around.repositories.clone(),
        };
        revisions.dedup();
        let (source, path) = origin.unwrap_or_default();
        Part {
            id: UnitId::component(&self.key, &component.name),
            recipe: match obstacles.into_iter().min_by_key(|obstacle| obstacle.state) {
                Some(obstacle) => Err(obstacle),
                None => Ok((
                    recipe().into(),
                    Digest::of(json!([component.name, self.owner, states, changes]).to_string()),
                )),
            },
            revision: Digest::of(
                json!([component, states, release.as_ref().map(|release| release.digest)]).to_string(),
            ),
            fetch_failure,
            route,
            origin: release.map_or(
                Origin { source, path, revision: revisions.join(","), digest: String::new() },
                |release| release.origin.clone(),
            ),
            sources: component
                .stages
                .iter()
                .filter_map(|stage| Some(stage.source_ref.as_ref()?.name.clone()))
                .collect(),
        }
    }

    /// Without what belongs to a content.
    pub fn terms(&self, is_suspended: bool) -> Terms {
        let drift = match self.spec.drift.mode {
            DriftMode::Correct => Drift::Correct,
            DriftMode::Report => Drift::Report,
            DriftMode::Disabled => Drift::Disabled,
        };
        Terms {
            priority: self.spec.priority,
            drift: drift.into(),
            suspended: self.spec.suspend || is_suspended,
            orphans: self.orphans(),
            stops_on_conflict: self.spec.stop_on_conflict,
            reloads: self.spec.reload_on_config_change,
            attempt: self.attempt.clone(),
            ..Terms::default()
        }
    }

    pub fn content_terms(
        &self,
        part: &Part,
        choice: Choice<'_>,
        install_inputs: Option<Digest>,
    ) -> ContentTerms {
        let component = &choice.recipe.component;
        ContentTerms {
            package: choice.release.map(|release| label(&release.spec)).unwrap_or_default(),
            waits: component.wait,
            timeout_seconds: component.timeout.0.as_secs().try_into().unwrap_or(u32::MAX),
            needs: component
                .depends_on
                .iter()
                .map(|sibling| UnitId::component(&self.key, sibling).to_string())
                .collect(),
            sources: self.scopes(part),
            has_chart: component.stages.iter().any(|stage| stage.helm.is_some()),
            install_inputs: install_inputs.map(Digest::to_wire).unwrap_or_default(),
        }
    }

    /// Where an object can move from and to by one change: its Sources, and the Delivery itself.
    pub fn scopes(&self, part: &Part) -> Vec<String> {
        let sources = part.sources.iter().map(|name| format!("Source/{}/{name}", self.namespace()));
        BTreeSet::from_iter(sources.chain([format!("Delivery/{}", self.key)])).into_iter().collect()
    }
}

pub fn chart_of(stage: &Stage) -> Option<ChartName> {
    stage.helm.as_ref().map(|helm| ChartName { name: helm.chart.clone(), range: helm.version.clone() })
}

pub fn path_of(stage: &Stage) -> String {
    let files = stage.manifests.as_ref().or(stage.jinja.as_ref()).map(|files| &files.path);
    files
        .or(stage.kustomize.as_ref().map(|kustomize| &kustomize.path))
        .or(stage.helm.as_ref().map(|helm| &helm.chart))
        .cloned()
        .unwrap_or_default()
}

/// Without a login, which a Source that is refused for it may have.
pub fn url_of(spec: &SourceSpec) -> String {
    let url = match spec {
        SourceSpec { git: Some(git), .. } => git.url.clone(),
        SourceSpec { oci: Some(oci), .. } => oci.url.clone(),
        SourceSpec { helm: Some(helm), .. } => helm.url.clone(),
        SourceSpec { s3: Some(s3), .. } => format!("{}/{}", s3.endpoint.trim_end_matches('/'), s3.bucket),
        SourceSpec { azure_blob: Some(blob), .. } => {
            format!("{}/{}", blob.endpoint.trim_end_matches('/'), blob.container)
        }
        _ => spec.config_map.iter().map(|files| format!("configmap://{}", files.name)).collect(),
    };
    match url.split_once("://").zip(url.rsplit_once('@')) {
        Some(((scheme, _), (_, rest))) => format!("{scheme}://{rest}"),
        None => url,
    }
}
