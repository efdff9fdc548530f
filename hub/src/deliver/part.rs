//! One component of a Delivery: all that it is rendered from, or what is missing.

use std::{collections::BTreeMap, sync::Arc};

use serde_json::json;
use spokesync_api::{
    ComponentSpec, Reason, SourceSpec, Stage, UnitState, UpgradePolicy, ValuesKind, names::annotation,
};
use spokesync_proto::{Digest, UnitId, wire::Holding};
use spokesync_render::{
    fetch::ChartName,
    render::{Recipe, Repositories, Sandbox, footprint},
};

use super::{
    ConfigStore, Key, Origin, Plan, Supply,
    configs::name_pattern,
    key, namespace_of,
    route::{Platform, Release, Route},
};
use crate::status::outlook::Outlook;

/// One component.
pub struct Part {
    pub id: UnitId,
    /// With its digest.
    pub recipe: Result<(Arc<Recipe>, Digest), Outlook>,
    /// If it names a Package. The stages are then not in `recipe`, but in each hop.
    pub route: Option<Route>,
    /// The namespace of that Package, if it may be used only where a TenantGrant says so.
    pub lender: Option<String>,
    /// The recipe is from an earlier artifact, for this reason.
    pub fetch_trouble: Option<Outlook>,
    pub origin: Origin,
    /// The repositories from which one commit can move an object to it.
    pub repositories: Vec<String>,
    /// See `Terms::footprint`.
    pub footprint: Digest,
    /// Another Source of one of those repositories has seen a commit that its own has yet to.
    pub is_behind: bool,
    /// Some input is on its way, so `footprint` is about to change.
    pub is_loading: bool,
    pub suspended_source: Option<String>,
    /// Like its recipe's digest, but the same in every hub process, and whatever else the Delivery says.
    pub revision: Digest,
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
    pub fn choose(&self, holding: Option<&Holding>, platform: Platform<'_>) -> Result<Choice<'_>, Outlook> {
        let (recipe, digest) = self.recipe.as_ref().map_err(Outlook::clone)?;
        let Some(route) = &self.route else {
            return Ok(Choice { recipe, digest: *digest, release: None, is_en_route: false });
        };
        let (running, last_ready) =
            holding.map_or(("", ""), |holding| (&holding.package, &holding.ready_package));
        let hop = route.next(last_ready, platform)?;
        if route.retreats(hop, running) {
            return Err(Outlook::failed(
                Reason::ArtifactUnavailable,
                format!("it has {running}, whose Package cannot be used at present"),
            ));
        }
        let is_en_route = hop.release.digest != route.target.release.digest;
        Ok(Choice {
            recipe: hop.recipe(recipe),
            digest: hop.digest(*digest),
            release: Some(&hop.release),
            is_en_route,
        })
    }
}

/// What a plan draws on.
pub struct Surroundings<'a> {
    pub configs: &'a ConfigStore,
    /// Of the hub's namespace.
    pub system_configs: &'a ConfigStore,
    /// By namespace.
    pub repositories: &'a dyn Fn(&str) -> Arc<Repositories>,
    pub source: &'a dyn Fn(&str) -> Option<KnownSource<'a>>,
    /// Those that the plan names.
    pub packages: BTreeMap<Key, Result<KnownPackage, Outlook>>,
    /// Empty for one that is missing.
    pub package_uid: &'a dyn Fn(&str) -> String,
    pub sandbox: Option<&'a Arc<Sandbox>>,
    pub is_a_tenants: bool,
}

/// With those of its family that the owner may use.
type KnownPackage = (Arc<Release>, Vec<Arc<Release>>);

/// With its generation, and its `reconcile-at`.
type KnownSource<'a> = (&'a SourceSpec, (i64, String), &'a Supply);

impl Plan {
    pub(super) fn part(
        &self,
        component: &ComponentSpec,
        around: &Surroundings<'_>,
        inputs: &mut BTreeMap<String, String>,
    ) -> Part {
        let (mut obstacles, mut fetch_trouble, mut states) = (Vec::new(), None, Vec::new());
        let (mut repositories, mut footprints, mut is_behind) = (Vec::new(), Vec::new(), false);
        let (mut snapshots, mut revisions) = (BTreeMap::new(), Vec::new());
        let mut is_loading = false;
        let (mut origin, mut suspended_source) = (None, None);
        for (stage, name) in
            component.stages.iter().filter_map(|stage| Some((stage, &stage.source_ref.as_ref()?.name)))
        {
            let Some((spec, (generation, request), supply)) = (around.source)(&key(self.namespace(), name))
            else {
                obstacles.push(Outlook::failed(
                    Reason::SourceNotFound,
                    format!("there is no Source {name}; create it, or correct sourceRef"),
                ));
                continue;
            };
            suspended_source = suspended_source.or(spec.suspend.then(|| name.clone()));
            origin = origin.or(Some((url_of(spec), path_of(stage))));
            // With the namespace, so that a tenant's broken Delivery holds no removal of others.
            repositories
                .extend(supply.repository().map(|id| format!("Repository/{}/{id}", self.namespace())));
            let has_failed = supply.trouble().is_some_and(|trouble| trouble.state == UnitState::Failed);
            // A commit that it cannot get may have touched it.
            let unseen = supply.behind().filter(|_| has_failed);
            footprints
                .push(json!([supply.snapshot.as_ref().map(|snapshot| footprint(stage, snapshot)), unseen]));
            is_behind |= supply.behind().is_some();
            is_loading |= supply.behind().is_some() && !has_failed;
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
                (Some(snapshot), trouble) if !supply.is_awaited() => {
                    match chart {
                        Some(Some(Ok(chart))) => revisions.push(chart.version.clone()),
                        Some(Some(Err(error))) => obstacles
                            .push(Outlook::failed(Reason::FetchFailed, format!("Source {name}: {error}"))),
                        Some(None) => obstacles.push(trouble.clone().unwrap_or_else(|| {
                            Outlook::pending(
                                Reason::Fetching,
                                format!("Source {name} has yet to fetch the chart"),
                            )
                        })),
                        None => revisions.push(revision.into()),
                    }
                    snapshots.insert(name.clone(), snapshot.clone());
                    // The rest of a chart's repository has no bearing on it.
                    let own = chart.flatten().and_then(|chart| Some(chart.as_ref().ok()?.files.digest));
                    states.push(json!(own.or_else(|| supply.content())));
                    fetch_trouble = fetch_trouble.or(trouble);
                }
                (_, trouble) => obstacles.extend(trouble),
            }
        }
        let package =
            component.package_ref.as_ref().map(|package| self.reference(&package.namespace, &package.name));
        let route = package.as_ref().and_then(|package| {
            let (target, family) = around
                .packages
                .get(package)?
                .as_ref()
                .map_err(|obstacle| obstacles.push(obstacle.clone()))
                .ok()?;
            Some(Route::new(target, family, component.upgrade_policy == UpgradePolicy::Direct))
        });
        let release = route.as_ref().map(|route| route.target.release.clone());
        if let Some(key) = &package {
            inputs.insert(format!("Package/{key}"), (around.package_uid)(key));
        }
        let mut changes = Vec::new();
        for from in &component.values_from {
            if let Err(outlook) = around.configs.check_listed(from.kind) {
                obstacles.push(outlook);
            } else if let Some(pattern) = name_pattern(&from.name) {
                let version = around.configs.joint_version(from.kind, &pattern);
                inputs.insert(format!("{:?}/{pattern}", from.kind), version.clone());
                changes.push(version);
            } else {
                let version = around.configs.version(from.kind, &from.name);
                states.push(json!(version));
                footprints.push(json!(version));
                inputs.insert(format!("{:?}/{}", from.kind, from.name), version.into());
            }
        }
        let stages = route.iter().flat_map(Route::hops).flat_map(|hop| &hop.release.spec.stages);
        let mut expanders = Vec::new();
        if stages.chain(&component.stages).any(|stage| stage.grpc.is_some()) {
            obstacles.extend(around.system_configs.check_listed(ValuesKind::Secret).err());
            expanders.extend(around.system_configs.expanders().map(|(name, version, _)| [name, version]));
        }
        let (plural, status_from) = self
            .instance
            .as_ref()
            .map(|terms| (terms.plural.clone(), terms.status_from.clone()))
            .unwrap_or_default();
        let inputs =
            json!([component, self.owner, self.spec.drift.ignore, status_from, states, changes, expanders]);
        let recipe = || Recipe {
            component: component.clone(),
            defaults: Default::default(),
            owner: self.owner.clone(),
            allows_empty: self.owner["metadata"]["annotations"][annotation::ALLOW_EMPTY] == "true",
            ignored_drift: self.spec.drift.ignore.clone(),
            sources: snapshots,
            configs: around.configs.all.clone(),
            expanders: around.system_configs.all.clone(),
            repositories: (around.repositories)(namespace_of(package.as_ref().unwrap_or(&self.key))),
            sandbox: around.sandbox.cloned(),
            is_a_tenants: around.is_a_tenants,
            plural,
            status_from,
        };
        revisions.dedup();
        let (source, path) = origin.unwrap_or_default();
        Part {
            id: UnitId::component(&self.key, &component.name),
            is_loading: is_loading || obstacles.iter().any(Outlook::is_brief),
            recipe: match obstacles.into_iter().min_by_key(|obstacle| obstacle.state) {
                Some(obstacle) => Err(obstacle),
                None => Ok((recipe().into(), Digest::of(inputs.to_string()))),
            },
            revision: Digest::of(
                json!([component, states, release.as_ref().map(|release| release.digest)]).to_string(),
            ),
            footprint: Digest::of(json!([component, footprints]).to_string()),
            fetch_trouble,
            is_behind,
            suspended_source,
            route,
            lender: package
                .filter(|package| self.borrows(package))
                .map(|package| namespace_of(&package).into()),
            origin: release.map_or(
                Origin { source, path, revision: revisions.join(","), digest: String::new() },
                |release| release.origin.clone(),
            ),
            repositories,
        }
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
