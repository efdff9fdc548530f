//! One component of a Delivery: all that it is rendered from, or what is missing.

use std::{
    collections::{BTreeMap, BTreeSet},
    mem,
    sync::Arc,
};

use serde_json::{Value, json};
use spokesync_api::{
    ComponentSpec, DeliverySpec, Reason, SourceSpec, Stage, UnitState, UpgradePolicy, ValuesFrom, ValuesKind,
    names::annotation,
};
use spokesync_proto::{Digest, UnitId, wire::Holding};
use spokesync_render::{
    Keyring,
    fetch::FetchError,
    fetch::Snapshot,
    render::{Recipe, footprint},
};

use super::provenance::Provenance;
use crate::{
    history::{Replay, unavailable},
    model::{
        ConfigCache, DeliveryId, Key, Origin, Settings, Status, joint_version, key, name_of, name_pattern,
        namespace_of,
    },
    packages::{Family, PackageVersion, Packages, Platform, UpgradePath, not_granted, version_label},
    sources::{KnownSource, Sources, url_of},
    spec::{InstanceTerms, chart_of, path_of, source_of, values_sources_of},
    tenants::Tenants,
};

pub struct CompiledComponent {
    pub unit: UnitId,
    /// Whether `suspend` is set on the component itself.
    pub is_suspended: bool,
    pub recipe: Result<KnownRecipe, Status>,
    /// The upgrade path to the Package that the component names, if it names one. The stages are then not in `recipe`,
    /// but in each step of the path.
    pub upgrade_path: Option<UpgradePath>,
    /// The namespace of the component's Package, if the Package may be used only where a TenantGrant allows it.
    pub lender: Option<String>,
    /// Why the recipe is from an earlier artifact of some Source, if it is.
    pub fetch_trouble: Option<Status>,
    pub origin: Origin,
    /// The repositories that the component reads. One commit to any of them can move an object to this component.
    pub repositories: Vec<String>,
    /// See `Terms::footprint`.
    pub footprint: Digest,
    /// Whether one of the component's Sources has yet to fetch a commit that another Source of the same repository has
    /// seen.
    pub is_behind: bool,
    /// Whether some input is still being loaded, so that `footprint` is about to change.
    pub is_loading: bool,
    pub suspended_source: Option<String>,
    /// A digest of what the component is rendered from. Unlike the recipe's digest, it is the same in every hub
    /// process, and does not depend on the rest of the Delivery.
    pub revision: Digest,
    pub provenance: Provenance,
}

pub struct KnownRecipe {
    pub recipe: Arc<Recipe>,
    pub(super) digest: Digest,
}

/// What one component is rendered from, for one cluster.
#[derive(Clone, Copy)]
pub struct Choice<'a> {
    pub recipe: &'a Arc<Recipe>,
    pub digest: Digest,
    pub package: Option<&'a PackageVersion>,
    /// Whether `package` is an intermediate step on the way to the Package that the component names.
    pub is_en_route: bool,
}

/// The parts of the hub that components are compiled from.
#[derive(Clone, Copy)]
pub struct RenderInputs<'a> {
    pub settings: &'a Settings,
    pub tenants: &'a Tenants,
    pub sources: &'a Sources,
    pub packages: &'a Packages,
    /// The earlier revision whose files and values take the place of the current ones.
    pub replay: Option<&'a Replay>,
}

/// The Delivery or instance that a component belongs to.
#[derive(Clone, Copy)]
pub struct ComponentOwner<'a> {
    pub id: &'a DeliveryId,
    pub spec: &'a DeliverySpec,
    /// What templates see as `owner`.
    pub object: &'a Arc<Value>,
    pub object_digest: Digest,
    pub instance: Option<&'a InstanceTerms>,
}

/// Whether the owner needs a TenantGrant for this Package. An instance does not, as its Facade names the Package.
fn borrows(owner: &DeliveryId, is_an_instance: bool, package: &str) -> bool {
    !is_an_instance && namespace_of(package) != owner.namespace()
}

impl RenderInputs<'_> {
    /// Whether the owner may use this Package on some cluster.
    pub fn may_use(self, owner: &DeliveryId, is_an_instance: bool, package: &str) -> bool {
        if !borrows(owner, is_an_instance, package) {
            return true;
        }
        self.settings.is_system(namespace_of(package))
            && self
                .packages
                .get(package)
                .is_some_and(|package| self.tenants.may_use_package(owner.namespace(), &package.labels))
    }
}

/// What has been found while a component's inputs are gathered.
struct Gathering<'a> {
    owner: ComponentOwner<'a>,
    inputs: RenderInputs<'a>,
    /// See `DeliveryStatus::observed_inputs`.
    observed: &'a mut BTreeMap<String, String>,
    provenance: Provenance,
    obstacles: Vec<Status>,
    fetch_trouble: Option<Status>,
    snapshots: BTreeMap<String, Snapshot>,
    /// The digest of each Source's content, and the version of each object that `valuesFrom` names without a template.
    states: Vec<Value>,
    /// The state of each thing that a render can read. For a Source, that is only the files in the stage's footprint,
    /// so a commit to other files causes no render.
    reads: Vec<Value>,
    keyrings: BTreeMap<String, Keyring>,
    footprints: Vec<Value>,
    repositories: Vec<String>,
    revisions: Vec<String>,
    /// Where the component's first stage with a Source reads from.
    origin: Option<Origin>,
    suspended_source: Option<String>,
    is_behind: bool,
    is_loading: bool,
}

impl<'a> Gathering<'a> {
    fn configs(&self) -> &'a ConfigCache {
        match self.inputs.replay {
            Some(replay) => &replay.configs,
            None => self.inputs.sources.configs(self.owner.id.namespace()),
        }
    }

    /// Adds to the provenance what a stage takes from a Source.
    fn note_snapshot(&mut self, stage: &Stage, name: &str, spec: &SourceSpec, snapshot: &Snapshot) {
        if spec.helm.is_some() {
            let wanted = chart_of(stage);
            let chart = wanted.as_ref().and_then(|it| Some((it, snapshot.charts.get(it)?.as_ref().ok()?)));
            return self.provenance.add_repository(name, chart);
        }
        self.provenance.add_files(stage, name, url_of(spec), snapshot);
        if let Some(files) = &spec.config_map
            && let Some(data) = self.configs().get(ValuesKind::ConfigMap, &files.name)
        {
            self.provenance.keep(ValuesKind::ConfigMap, &files.name, data);
        }
    }

    fn add_recorded_source(&mut self, stage: &Stage, name: &str, spec: &SourceSpec, replay: &Replay) {
        let lacks = |what: String| unavailable(replay.id.number, &format!("it had no {what}"));
        let Some(snapshot) = replay.snapshots.get(name) else {
            return self.obstacles.push(lacks(format!("Source {name}")));
        };
        let chart = if spec.helm.is_some() { chart_of(stage) } else { None };
        match chart.map(|chart| (snapshot.charts.get(&chart), chart)) {
            None => self.revisions.push(snapshot.revision.clone()),
            Some((Some(Ok(chart)), _)) => self.revisions.push(chart.version.clone()),
            Some((_, chart)) => self.obstacles.push(lacks(format!("chart {} {}", chart.name, chart.range))),
        }
        let files = json!(footprint(stage, name, snapshot));
        for digests in [&mut self.footprints, &mut self.reads, &mut self.states] {
            digests.push(files.clone());
        }
        self.add_keyring(self.owner.id.namespace(), name);
        self.note_snapshot(stage, name, spec, snapshot);
        self.snapshots.insert(name.into(), snapshot.clone());
    }

    fn add_source(&mut self, stage: &Stage, name: &str) {
        let namespace = self.owner.id.namespace();
        let Some(source) = self.inputs.sources.get(&key(namespace, name)) else {
            let message = format!("there is no Source {name}; create it, or correct sourceRef");
            return self.obstacles.push(Status::failed(Reason::SourceNotFound, message));
        };
        let KnownSource { record, spec, fetch } = source;
        if spec.suspend {
            self.suspended_source.get_or_insert_with(|| name.into());
        }
        self.origin.get_or_insert_with(|| Origin {
            source: url_of(spec),
            path: path_of(stage),
            ..Origin::default()
        });
        // The namespace is part of the name, so that a tenant's broken Delivery cannot hold up removals in other
        // namespaces.
        self.repositories.extend(fetch.repository().map(|id| format!("Repository/{namespace}/{id}")));
        if let Some(replay) = self.inputs.replay {
            return self.add_recorded_source(stage, name, spec, replay);
        }
        let mut trouble = fetch.trouble().map(|trouble| trouble.about(format_args!("Source {name}")));
        let has_failed = trouble.as_ref().is_some_and(|trouble| trouble.state == UnitState::Failed);
        // A commit that the Source fails to fetch may have touched the component's files, so it counts as a change.
        let unseen = if has_failed { fetch.behind() } else { None };
        let files = fetch.snapshot().map(|snapshot| footprint(stage, name, snapshot));
        self.footprints.push(json!([files, unseen]));
        self.reads.push(json!(files));
        self.add_keyring(namespace, name);
        self.is_behind |= fetch.behind().is_some();
        self.is_loading |= fetch.behind().is_some() && !has_failed;

        let revision = fetch.snapshot().map_or("", |snapshot| &snapshot.revision);
        let state = format!("{} {revision} {}", record.generation, record.reconcile_at());
        self.observed.insert(format!("Source/{name}"), state);
        if let Some(files) = &spec.config_map {
            let version = self.configs().version(ValuesKind::ConfigMap, &files.name);
            self.observed.insert(format!("ConfigMap/{}", files.name), version.into());
        }

        if fetch.is_awaited() {
            return self.obstacles.extend(trouble);
        }
        let Some(snapshot) = fetch.snapshot() else {
            return self.obstacles.extend(trouble);
        };
        let failure =
            |error: &FetchError| Status::failed(error.reason.clone(), format!("Source {name}: {error}"));
        let mut content = fetch.content();
        let chart =
            if spec.helm.is_some() && source_of(stage) == Some(name) { chart_of(stage) } else { None };
        match chart.map(|chart| snapshot.charts.get(&chart)) {
            None => self.revisions.push(revision.into()),
            Some(Some(Ok(chart))) => {
                self.revisions.push(chart.version.clone());
                // The other charts in the repository have no bearing on the component.
                content = Some(chart.files.digest);
                trouble = trouble.or(chart.refresh_error.as_ref().map(failure));
            }
            Some(Some(Err(error))) => self.obstacles.push(failure(error)),
            Some(None) => {
                let awaited =
                    || Status::pending(Reason::Fetching, format!("Source {name} has yet to fetch the chart"));
                self.obstacles.push(trouble.clone().unwrap_or_else(awaited));
            }
        }
        self.note_snapshot(stage, name, spec, snapshot);
        self.snapshots.insert(name.into(), snapshot.clone());
        self.states.push(json!(content));
        self.fetch_trouble = self.fetch_trouble.take().or(trouble);
    }

    fn add_keyring(&mut self, namespace: &str, source: &str) {
        match self.inputs.sources.keyring(&key(namespace, source)) {
            None => {}
            Some(Err(obstacle)) => self.obstacles.push(obstacle),
            Some(Ok(keyring)) => {
                if namespace == self.owner.id.namespace() {
                    let version = self.configs().version(ValuesKind::Secret, &keyring.secret);
                    self.observed.insert(format!("Secret/{}", keyring.secret), version.into());
                }
                self.reads.push(json!([source, keyring.digest()]));
                self.keyrings.insert(source.into(), keyring);
            }
        }
    }

    /// Returns the upgrade path to the Package, through the Packages of its family that the owner may use.
    fn add_package(&mut self, package: &str, policy: UpgradePolicy) -> Option<UpgradePath> {
        let Self { owner, inputs, .. } = *self;
        let uid = inputs.packages.get(package).map(|package| package.uid.clone());
        self.observed.insert(format!("Package/{package}"), uid.unwrap_or_default());
        let may_use = |name: &str| {
            inputs.may_use(owner.id, owner.instance.is_some(), &key(namespace_of(package), name))
        };
        let name = name_of(package);
        let family = if may_use(name) { inputs.packages.family(package) } else { Err(not_granted(name)) };
        match family {
            Ok(Family { target, versions }) => {
                self.provenance.add_package(version_label(&target.spec), target.digest);
                let usable =
                    Vec::from_iter(versions.iter().filter(|version| may_use(&version.name)).cloned());
                Some(UpgradePath::new(target, &usable, policy))
            }
            Err(obstacle) => {
                self.obstacles.push(obstacle);
                None
            }
        }
    }

    fn add_values(&mut self, from: &ValuesFrom) {
        let configs = self.configs();
        let pattern = name_pattern(&from.name);
        let name = pattern.as_ref().unwrap_or(&from.name);
        if let Err(obstacle) = configs.check(from.kind, name) {
            return self.obstacles.push(obstacle);
        }
        self.provenance.lacks_values |=
            pattern.is_none() && !from.optional && configs.get(from.kind, name).is_none();
        for (name, _) in configs.fitting(from.kind, name) {
            if let Some(data) = configs.get(from.kind, name) {
                self.provenance.add_values(from.kind, name, data);
            }
        }
        let version = if pattern.is_some() {
            joint_version(name, configs.fitting(from.kind, name))
        } else {
            let version = configs.version(from.kind, name);
            self.states.push(json!(version));
            self.footprints.push(json!(version));
            version.into()
        };
        self.reads.push(json!(version));
        self.observed.insert(format!("{:?}/{name}", from.kind), version);
    }

    /// Returns the name and the version of each expander.
    fn add_expanders(&mut self) -> Vec<[&'a str; 2]> {
        match self.inputs.sources.expanders() {
            Ok(expanders) => expanders.iter().map(|expander| [expander.name, expander.version]).collect(),
            Err(obstacle) => {
                self.obstacles.push(obstacle);
                Vec::new()
            }
        }
    }

    /// Builds the recipe from what has been gathered, or returns the worst obstacle. `home` is the namespace in which
    /// the dependencies of the component's charts are looked for.
    fn recipe(
        &mut self,
        spec: &ComponentSpec,
        home: &str,
        expanders: &[[&str; 2]],
    ) -> Result<KnownRecipe, Status> {
        if let Some(obstacle) = self.obstacles.iter().min_by_key(|obstacle| obstacle.state) {
            return Err(obstacle.clone());
        }
        let ComponentOwner { id, spec: delivery, object, object_digest, instance } = self.owner;
        let RenderInputs { settings, sources, .. } = self.inputs;
        let status_from = instance.map(|instance| instance.status_from.clone()).unwrap_or_default();
        let inputs = json!([spec, object_digest, delivery.drift.ignore, status_from, self.reads, expanders]);
        let recipe = Recipe {
            component: spec.clone(),
            defaults: Default::default(),
            owner: object.clone(),
            allows_empty: object["metadata"]["annotations"][annotation::ALLOW_EMPTY] == "true",
            ignored_drift: delivery.drift.ignore.clone(),
            sources: mem::take(&mut self.snapshots),
            keyrings: mem::take(&mut self.keyrings),
            configs: self.configs().snapshot(),
            expanders: sources.configs(&settings.namespace).snapshot(),
            repositories: sources.repositories(home),
            sandbox: settings.sandbox.clone(),
            is_a_tenants: !settings.is_system(id.namespace()),
            plural: instance.map(|instance| instance.plural.clone()).unwrap_or_default(),
            status_from,
        };
        Ok(KnownRecipe { recipe: recipe.into(), digest: Digest::of(inputs.to_string()) })
    }
}

impl CompiledComponent {
    /// Compiles a component. `package` is the Package that the component names. The state of each input that is read is
    /// added to `observed`.
    pub fn new(
        spec: &ComponentSpec,
        package: Option<Key>,
        owner: ComponentOwner<'_>,
        inputs: RenderInputs<'_>,
        observed: &mut BTreeMap<String, String>,
    ) -> Self {
        let mut gathered = Gathering {
            owner,
            inputs,
            observed,
            provenance: Provenance::new(spec),
            obstacles: Vec::new(),
            fetch_trouble: None,
            snapshots: BTreeMap::new(),
            states: Vec::new(),
            reads: Vec::new(),
            keyrings: BTreeMap::new(),
            footprints: Vec::new(),
            repositories: Vec::new(),
            revisions: Vec::new(),
            origin: None,
            suspended_source: None,
            is_behind: false,
            is_loading: false,
        };
        for stage in &spec.stages {
            for name in source_of(stage).into_iter().chain(values_sources_of(stage)) {
                gathered.add_source(stage, name);
            }
        }
        let upgrade_path =
            package.as_ref().and_then(|package| gathered.add_package(package, spec.upgrade_policy));
        for from in &spec.values_from {
            gathered.add_values(from);
        }
        let of_packages =
            upgrade_path.iter().flat_map(UpgradePath::steps).flat_map(|step| &step.package.spec.stages);
        let home = package.as_deref().map_or(owner.id.namespace(), namespace_of);
        let of_packages = Vec::from_iter(of_packages);
        for source in BTreeSet::from_iter(of_packages.iter().filter_map(|stage| source_of(stage))) {
            gathered.add_keyring(home, source);
        }
        if of_packages.iter().copied().chain(&spec.stages).any(|stage| stage.helm.is_some()) {
            gathered.reads.extend(inputs.sources.repositories(home).trust().map(|trust| json!(trust)));
        }
        let needs_expanders = of_packages.into_iter().chain(&spec.stages).any(|stage| stage.grpc.is_some());
        let expanders = if needs_expanders { gathered.add_expanders() } else { Vec::new() };

        let recipe = gathered.recipe(spec, home, &expanders);
        let target = upgrade_path.as_ref().map(|path| &path.target.package);
        gathered.revisions.dedup();
        let own_origin =
            Origin { revision: gathered.revisions.join(","), ..gathered.origin.unwrap_or_default() };
        let borrowed = package.filter(|package| borrows(owner.id, owner.instance.is_some(), package));
        Self {
            unit: owner.id.unit(&spec.name),
            is_suspended: spec.suspend,
            is_loading: gathered.is_loading || gathered.obstacles.iter().any(Status::is_brief),
            recipe,
            // `revision` is stored in a rollout's status, and `footprint` by agents, so what goes into them must not
            // change.
            revision: Digest::of(
                json!([spec, gathered.states, target.map(|target| target.digest)]).to_string(),
            ),
            footprint: Digest::of(json!([spec, gathered.footprints]).to_string()),
            provenance: gathered.provenance,
            fetch_trouble: gathered.fetch_trouble,
            is_behind: gathered.is_behind,
            suspended_source: gathered.suspended_source,
            lender: borrowed.map(|package| namespace_of(&package).into()),
            origin: target.map_or(own_origin, |target| target.origin.clone()),
            repositories: gathered.repositories,
            upgrade_path,
        }
    }

    /// Chooses what the component is rendered from for one cluster. `holding` is what that cluster has of the
    /// component.
    pub fn choose(&self, holding: Option<&Holding>, platform: Platform<'_>) -> Result<Choice<'_>, Status> {
        let KnownRecipe { recipe, digest } = self.recipe.as_ref().map_err(Status::clone)?;
        let Some(path) = &self.upgrade_path else {
            return Ok(Choice { recipe, digest: *digest, package: None, is_en_route: false });
        };
        let running = holding.map_or("", |holding| holding.package.as_str());
        let last_ready = holding.map_or("", |holding| holding.ready_package.as_str());
        let step = path.next(last_ready, platform)?;
        if path.retreats(step, running) {
            let message = format!("it has {running}, whose Package cannot be used at present");
            return Err(Status::failed(Reason::ArtifactUnavailable, message));
        }
        Ok(Choice {
            recipe: step.recipe(recipe),
            digest: step.digest(*digest),
            package: Some(&step.package),
            is_en_route: step.package.digest != path.target.package.digest,
        })
    }
}
