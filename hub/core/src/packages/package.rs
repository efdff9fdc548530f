//! One Package: checking its spec, and getting the content that it is pinned to.

use std::{collections::BTreeMap, sync::Arc};

use semver::Version;
use serde_json::json;
use spokesync_api::{PackageSpec, Reason, Stage, StageStatus, UnitState};
use spokesync_proto::Digest;
use spokesync_render::{
    Range,
    fetch::Snapshot,
    render::{inspect, stage_name, stage_title},
    variant::templated_fields,
};
use spokesync_runtime::{Labels, abbreviate};

use super::upgrade_path::PackageVersion;
use crate::{
    model::{Origin, Status},
    spec::{chart_of, path_of, readiness_faults, source_of, stages_faults, values_sources_of},
};

pub struct Package {
    pub uid: String,
    pub labels: Labels,
    pub spec: PackageSpec,

    /// What is wrong with the spec itself.
    fault: Option<Status>,
    /// The Package's content, once the hub has it. The hub then keeps it whatever becomes of the Sources.
    pub content: Option<Arc<PackageVersion>>,
    pub stages: Vec<StageStatus>,
    /// Why the Package cannot be used, if it cannot.
    pub obstacle: Option<Status>,
}

/// The content that one of a Package's Sources has to offer.
pub struct SourceContent<'a> {
    pub url: String,
    pub is_a_repository: bool,
    /// The Source's own snapshot, and then the snapshot from a separate fetch of the pinned revision, if there is such
    /// a fetch. Each may be pending, or have failed.
    pub snapshots: Vec<Result<&'a Snapshot, Status>>,
}

fn faults(spec: &PackageSpec) -> Vec<String> {
    let version = Version::parse(&spec.version)
        .err()
        .map(|error| format!("version: {:?} is not such as 1.2.3: {error}", spec.version));
    let ranges = [("upgradesFrom", &spec.upgrades_from), ("kubernetesVersion", &spec.kubernetes_version)];
    let ranges = ranges
        .into_iter()
        .filter_map(|(field, range)| Some(format!("{field}: {}", range.parse::<Range>().err()?)));
    let is_lower = |word: &str| !word.is_empty() && !word.contains(char::is_uppercase);
    let is_malformed = |api: &&String| match Vec::from_iter(api.split('/'))[..] {
        ["v1"] => false,
        ["v1", kind] => kind.is_empty(),
        [group, version] => !is_lower(group) || !is_lower(version),
        [group, version, kind] => !is_lower(group) || !is_lower(version) || kind.is_empty(),
        _ => true,
    };
    let apis = spec
        .required_apis
        .iter()
        .filter(is_malformed)
        .map(|api| format!("requiredAPIs: {api:?} is not group/version or group/version/Kind"));
    let mut rest =
        [readiness_faults(&spec.readiness), stages_faults(&spec.stages, "of the component")].concat();
    for field in templated_fields(&spec.stages) {
        rest.push(format!("{field}: a Package is the same for all clusters, so this can be no template"));
    }
    for (index, stage) in
        spec.stages.iter().enumerate().filter(|(_, stage)| !values_sources_of(stage).is_empty())
    {
        rest.push(format!(
            "{}: a Package takes valuesFiles only from the chart's Source",
            stage_title(stage, index)
        ));
    }
    version.into_iter().chain(ranges).chain(apis).chain(rest).collect()
}

/// The revision and the digest of what a stage takes from a snapshot.
fn content(stage: &Stage, snapshot: &Snapshot, is_a_repository: bool) -> Result<(String, String), Status> {
    let (revision, files) = if is_a_repository && let Some(name) = chart_of(stage) {
        if Version::parse(name.range.trim_start_matches('v')).is_err() {
            let message = format!("chart {} needs an exact version", name.name);
            return Err(Status::failed(Reason::InvalidSpec, message));
        }
        let Some(chart) = snapshot.charts.get(&name) else {
            return Err(Status::pending(Reason::Fetching, "its chart is being fetched"));
        };
        let chart = chart.as_ref().map_err(|error| Status::failed(error.reason.clone(), &error.message))?;
        (&chart.version, &chart.files)
    } else {
        let Some(files) = &snapshot.artifact else {
            let message =
                "its Source is a chart repository, which has no files; use a helm stage with a chart";
            return Err(Status::failed(Reason::InvalidSpec, message));
        };
        (&snapshot.revision, files)
    };
    Ok((revision.clone(), format!("sha256:{}", files.digest)))
}

impl Package {
    pub fn new(uid: &str, spec: Result<PackageSpec, String>) -> Self {
        let faults = spec.as_ref().map_or_else(|error| vec![error.clone()], faults);
        let fault = (!faults.is_empty())
            .then(|| Status::failed(Reason::InvalidSpec, faults[..faults.len().min(5)].join("; ")));
        Self {
            uid: uid.into(),
            labels: Labels::new(),

            spec: spec.unwrap_or_default(),
            obstacle: fault.clone(),
            fault,
            content: None,
            stages: Vec::new(),
        }
    }

    pub fn needs_content(&self) -> bool {
        self.content.is_none() && self.fault.is_none()
    }

    /// The names of the Sources that the Package still needs content from.
    pub fn sources(&self) -> impl Iterator<Item = &str> {
        let stages = if self.needs_content() { &self.spec.stages[..] } else { &[] };
        stages.iter().filter_map(source_of)
    }

    /// The pin for this Source, if there is one. `pins` are the Package's stages as they were stored.
    pub fn pin_of<'a>(&self, source: &str, pins: &'a [StageStatus]) -> Option<&'a StageStatus> {
        let (_, pin) =
            self.spec.stages.iter().zip(pins).find(|(stage, _)| source_of(stage) == Some(source))?;
        (!pin.digest.is_empty()).then_some(pin)
    }

    /// Whether a pin is stored for each of the Package's Sources, so that no later hub process could pin something
    /// else.
    pub fn is_pinned(&self, pins: &[StageStatus]) -> bool {
        self.spec.stages.iter().filter_map(source_of).all(|source| self.pin_of(source, pins).is_some())
    }

    /// Takes the Package's content from its Sources if it can, and updates `content`, `stages` and `obstacle`. `rival`
    /// is the name of an older Package of the same family and version. `offer` returns the content of a Source, given
    /// its name.
    pub fn examine<'a>(
        &mut self,
        name: &str,
        pins: &[StageStatus],
        rival: Option<&str>,
        offer: impl Fn(&str) -> Option<SourceContent<'a>>,
    ) {
        let duplicate = rival.map(|rival| {
            Status::failed(
                Reason::DuplicateVersion,
                format!("Package {rival} is older, and has the same family and version; delete one of them"),
            )
        });
        self.obstacle = self.fault.clone().or(duplicate);
        if self.obstacle.is_some() || self.content.is_some() {
            return;
        }
        let offers = BTreeMap::from_iter(self.sources().map(|source| (source, offer(source))));
        let chosen = BTreeMap::from_iter(
            offers.iter().map(|(source, offer)| (*source, self.choose(source, offer.as_ref(), pins))),
        );
        let results = Vec::from_iter(self.spec.stages.iter().map(|stage| {
            let chosen = source_of(stage).and_then(|source| chosen.get(source)).cloned().transpose()?;
            let pin = chosen
                .map(|(snapshot, is_a_repository)| content(stage, snapshot, is_a_repository))
                .transpose()?;
            inspect(stage, chosen.map(|(snapshot, _)| snapshot))
                .map_err(|error| Status::failed(Reason::InvalidContent, format!("{error:#}")))?;
            Ok::<_, Status>(pin.unwrap_or_default())
        }));

        let is_valid = results.iter().all(Result::is_ok);
        let mut stages = Vec::new();
        let mut obstacles = Vec::new();
        for (index, (stage, result)) in self.spec.stages.iter().zip(results).enumerate() {
            // A pin is made only of a Package that is valid as a whole, and then never changes.
            let (revision, digest) = match (pins.get(index), &result) {
                (Some(pin), _) if !pin.digest.is_empty() => (pin.revision.clone(), pin.digest.clone()),
                (_, Ok(new_pin)) if is_valid => new_pin.clone(),
                _ => (String::new(), String::new()),
            };
            let valid = result.is_ok();
            let mut message = String::new();
            if let Err(obstacle) = result {
                message = abbreviate(&obstacle.message, 600);
                let title = stage_title(stage, index);
                obstacles.push(Status { message: format!("{title}: {message}"), ..obstacle });
            }
            stages.push(StageStatus { name: stage_name(stage, index), revision, digest, valid, message });
        }
        let obstacle = obstacles.into_iter().min_by_key(|obstacle| obstacle.state);
        if is_valid {
            let sources = chosen
                .iter()
                .filter_map(|(source, chosen)| Some((source.to_string(), chosen.as_ref().ok()?.0.clone())));
            let first = self.spec.stages.iter().find_map(|stage| {
                Some((offers.get(source_of(stage)?)?.as_ref()?.url.clone(), path_of(stage)))
            });
            let (source, path) = first.unwrap_or_default();
            let origin = Origin { source, path, revision: self.spec.version.clone(), digest: String::new() };
            let digest = Digest::of(json!([self.spec, stages]).to_string());
            let version = PackageVersion::new(name, self.spec.clone(), sources.collect(), origin, digest);
            self.content = version.map(Arc::new);
        }
        self.stages = stages;
        self.obstacle = obstacle;
    }

    /// The first of the Source's snapshots that has the pinned content, and whether the Source is a chart repository.
    fn choose<'a>(
        &self,
        source: &str,
        offer: Option<&SourceContent<'a>>,
        pins: &[StageStatus],
    ) -> Result<(&'a Snapshot, bool), Status> {
        let is_pinned = self.pin_of(source, pins).is_some();
        let about = |obstacle: Status| match obstacle.state {
            UnitState::Failed if is_pinned => {
                Status::failed(Reason::ArtifactUnavailable, format!("Source {source}: {}", obstacle.message))
            }
            _ => Status { message: format!("Source {source}: {}", obstacle.message), ..obstacle },
        };
        let mut obstacle = Status::failed(Reason::SourceNotFound, "there is no such Source; create it");
        let Some(offer) = offer else { return Err(about(obstacle)) };
        let check = |snapshot: &'a Snapshot| -> Result<&'a Snapshot, Status> {
            if !is_pinned {
                return Ok(snapshot);
            }
            for (stage, pin) in self.spec.stages.iter().zip(pins) {
                if source_of(stage) != Some(source) {
                    continue;
                }
                let (_, digest) = content(stage, snapshot, offer.is_a_repository)?;
                if digest != pin.digest {
                    let message = format!(
                        "it no longer has the content that {} had; restore that, or make a new Package",
                        pin.revision
                    );
                    return Err(Status::failed(Reason::None, message));
                }
            }
            Ok(snapshot)
        };
        for snapshot in &offer.snapshots {
            match snapshot.clone().and_then(check) {
                Ok(snapshot) => return Ok((snapshot, offer.is_a_repository)),
                Err(last) => obstacle = last,
            }
        }
        Err(about(obstacle))
    }
}
