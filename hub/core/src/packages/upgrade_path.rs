//! The upgrade path from the version that was last ready on a cluster to the version that a component names.

use std::{
    cmp::Reverse,
    collections::BTreeMap,
    sync::{Arc, OnceLock},
};

use semver::Version;
use spokesync_api::{ComponentSpec, PackageSpec, Reason, UpgradePolicy};
use spokesync_proto::{Digest, wire::Api};
use spokesync_render::{Range, fetch::Snapshot, render::Recipe};

use crate::model::{Origin, Status};

/// A Package with its content.
pub struct PackageVersion {
    pub name: String,
    pub spec: PackageSpec,
    pub origin: Origin,
    pub digest: Digest,
    version: Version,
    upgrades_from: Option<Range>,
    kubernetes: Option<Range>,
    sources: BTreeMap<String, Snapshot>,
}

/// The facts about a cluster that decide whether a Package can be used there.
#[derive(Clone, Copy)]
pub struct Platform<'a> {
    pub kubernetes_version: &'a str,
    pub apis: &'a [Api],
    /// Whether the owner may use the Package of this name on the cluster.
    pub permits: &'a dyn Fn(&str) -> bool,
}

/// The label by which agents remember a Package: its family and its version.
pub fn version_label(spec: &PackageSpec) -> String {
    format!("{} {}", spec.family, spec.version)
}

/// The status for a Package that no TenantGrant allows. It is the same whether or not the Package exists.
pub fn not_granted(name: &str) -> Status {
    Status::failed(
        Reason::PackageNotGranted,
        format!("no TenantGrant lets this namespace use a Package {name} here"),
    )
}

impl PackageVersion {
    /// Returns the Package with its content, or `None` if the spec is not valid.
    pub fn new(
        name: &str,
        spec: PackageSpec,
        sources: BTreeMap<String, Snapshot>,
        origin: Origin,
        digest: Digest,
    ) -> Option<Self> {
        // An empty range becomes `None`, which admits every version. The range `*` would leave out pre-releases.
        let range = |text: &str| (!text.is_empty()).then(|| text.parse()).transpose().ok();
        let upgrades_from = range(&spec.upgrades_from)?;
        let kubernetes = range(&spec.kubernetes_version)?;
        Some(Self {
            name: name.into(),
            version: spec.version.parse().ok()?,
            upgrades_from,
            kubernetes,
            spec,
            origin,
            digest,
            sources,
        })
    }

    fn follows(&self, version: &Version) -> bool {
        self.upgrades_from.as_ref().is_none_or(|range| range.admits(&version.to_string()))
    }

    /// The names of the Packages in `family` that this one can be upgraded to in one step.
    pub fn upgrades(&self, family: &[Arc<Self>]) -> Vec<String> {
        let mut higher = Vec::from_iter(
            family.iter().filter(|other| other.version > self.version && other.follows(&self.version)),
        );
        higher.sort_by_key(|other| &other.version);
        higher.into_iter().map(|other| other.name.clone()).collect()
    }

    /// Why the Package cannot run on this cluster, if it cannot.
    fn misfit(&self, Platform { kubernetes_version, apis, .. }: Platform<'_>) -> Option<Status> {
        // A vendor's suffix is cut off, as it would make the version count as a pre-release.
        let plain = kubernetes_version.split(['-', '+']).next().unwrap_or_default();
        if self.kubernetes.as_ref().is_some_and(|range| !range.admits(plain)) {
            let wanted = &self.spec.kubernetes_version;
            let message = format!(
                "Package {} needs Kubernetes {wanted}, and the cluster has {kubernetes_version}",
                self.name
            );
            return Some(Status::failed(Reason::Incompatible, message));
        }
        let is_served = |required: &&String| {
            apis.iter().any(|api| {
                let rest = if api.group.is_empty() {
                    Some(required.as_str())
                } else {
                    required.strip_prefix(&api.group).and_then(|rest| rest.strip_prefix('/'))
                };
                rest.is_some_and(|rest| {
                    rest == api.version || rest.split_once('/') == Some((&api.version, &api.kind))
                })
            })
        };
        let missing = self.spec.required_apis.iter().find(|required| !is_served(required))?;
        let message = format!("Package {} needs {missing}, which the cluster does not serve", self.name);
        Some(Status { lacks_an_api: true, ..Status::failed(Reason::Incompatible, message) })
    }
}

/// The ready Packages of one family through which a cluster can reach the Package that one component names.
pub struct UpgradePath {
    pub target: UpgradeStep,
    others: Vec<UpgradeStep>,
    policy: UpgradePolicy,
    pub available_upgrades: Vec<String>,
}

pub struct UpgradeStep {
    pub package: Arc<PackageVersion>,
    /// The recipe for this step. It is built on first use, as most steps are never on any cluster's path.
    recipe: OnceLock<Arc<Recipe>>,
}

impl UpgradeStep {
    /// The recipe for this step's Package. `base` is the component's recipe, which has no stages.
    pub fn recipe(&self, base: &Recipe) -> &Arc<Recipe> {
        self.recipe.get_or_init(|| {
            let PackageVersion { spec, sources, .. } = &*self.package;
            let readiness = [base.component.readiness.clone(), spec.readiness.clone()].concat();
            let component =
                ComponentSpec { stages: spec.stages.clone(), readiness, ..base.component.clone() };
            Recipe { component, defaults: spec.values.clone(), sources: sources.clone(), ..base.clone() }
                .into()
        })
    }

    pub fn digest(&self, base: Digest) -> Digest {
        Digest::of_parts([base.as_bytes(), self.package.digest.as_bytes()])
    }
}

impl UpgradePath {
    pub fn new(target: &Arc<PackageVersion>, family: &[Arc<PackageVersion>], policy: UpgradePolicy) -> Self {
        let step =
            |package: &Arc<PackageVersion>| UpgradeStep { package: package.clone(), recipe: OnceLock::new() };
        let others = family.iter().filter(|other| other.version < target.version).map(step).collect();
        Self { target: step(target), others, policy, available_upgrades: target.upgrades(family) }
    }

    pub fn steps(&self) -> impl Iterator<Item = &UpgradeStep> {
        self.others.iter().chain([&self.target])
    }

    /// Whether taking `step` would downgrade the cluster from the version that it is `running`, whose Package cannot be
    /// used at present.
    pub fn retreats(&self, step: &UpgradeStep, running: &str) -> bool {
        let version = running
            .strip_prefix(&format!("{} ", step.package.spec.family))
            .and_then(|rest| Version::parse(rest).ok());
        version.is_some_and(|version| {
            (&step.package.version..&self.target.package.version).contains(&&version)
                && self.steps().all(|other| other.package.version != version)
        })
    }

    /// The next step for a cluster. `last_ready` is the `version_label` that was last ready there, or empty.
    pub fn next(&self, last_ready: &str, platform: Platform<'_>) -> Result<&UpgradeStep, Status> {
        let target = &self.target.package;
        if !(platform.permits)(&target.name) {
            return Err(not_granted(&target.name));
        }
        if let Some(misfit) = target.misfit(platform) {
            return Err(misfit);
        }
        if self.policy == UpgradePolicy::Direct
            || last_ready.is_empty()
            || last_ready == version_label(&target.spec)
        {
            return Ok(&self.target);
        }
        let no_way = |why: &str| {
            let message =
                format!("it has {last_ready}, and {why}; upgradePolicy Direct goes there all the same");
            Status::failed(Reason::NoUpgradePath, message)
        };
        let of_this_family = last_ready.split_once(' ').filter(|(family, _)| *family == target.spec.family);
        let from: Version = of_this_family
            .and_then(|(_, version)| version.parse().ok())
            .ok_or_else(|| no_way(&format!("Package {} is of another family", target.name)))?;

        let mut between = Vec::from_iter(self.others.iter().filter(|step| {
            step.package.version > from
                && (platform.permits)(&step.package.name)
                && step.package.misfit(platform).is_none()
        }));
        between.sort_by_key(|step| Reverse(&step.package.version));

        // The steps that lead to the target, the highest first, each with the hops that its best path has left.
        let mut leading = vec![(&self.target, 0)];
        for step in between {
            if let Some((_, hops)) = self.best_hop(&step.package.version, &leading) {
                leading.push((step, hops + 1));
            }
        }
        let first_hop = self.best_hop(&from, &leading).map(|(step, _)| step);
        first_hop.ok_or_else(|| {
            no_way(&format!("no ready Packages that fit the cluster lead from there to {}", target.version))
        })
    }

    /// Chooses among the `leading` steps that may follow `from`. `Longest` takes the most hops, and then the lowest
    /// version. `Stepwise` takes the fewest hops, and then the highest version.
    fn best_hop<'a>(
        &self,
        from: &Version,
        leading: &[(&'a UpgradeStep, usize)],
    ) -> Option<(&'a UpgradeStep, usize)> {
        let allowed = leading.iter().copied().filter(|(step, _)| step.package.follows(from));
        let rank = |(step, hops): &(&'a UpgradeStep, usize)| (*hops, Reverse(&step.package.version));
        if self.policy == UpgradePolicy::Longest {
            allowed.max_by_key(rank)
        } else {
            allowed.min_by_key(rank)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::testing::yaml;

    fn package(version: &str, more: &str) -> Arc<PackageVersion> {
        let spec = serde_json::from_value(yaml(&format!(
            "{{family: db, version: '{version}', stages: [], {more}}}"
        )))
        .unwrap();
        PackageVersion::new(version, spec, BTreeMap::new(), Origin::default(), Digest::default())
            .unwrap()
            .into()
    }

    fn next(route: &UpgradePath, last_ready: &str, kubernetes_version: &str) -> String {
        let api = |group: &str, kind: &str| Api {
            group: group.into(),
            version: "v1".into(),
            kind: kind.into(),
            ..Api::default()
        };
        let platform =
            Platform { kubernetes_version, apis: &[api("", "Pod"), api("batch", "Job")], permits: &|_| true };
        route
            .next(last_ready, platform)
            .map_or_else(|obstacle| obstacle.reason.to_string(), |step| step.package.name.clone())
    }

    #[test]
    fn a_cluster_takes_the_fewest_hops_that_fit_it_and_of_those_the_highest() {
        let family = [
            package("1.5.0", "upgradesFrom: 1.x"),
            package("2.0.0", "upgradesFrom: 1.x"),
            package("2.1.0", "upgradesFrom: 1.x, kubernetesVersion: '>=1.33'"),
            package("2.9.0", "upgradesFrom: '2.x || 1.0.0', kubernetesVersion: '>=1.40'"),
            package("3.0.0", "upgradesFrom: 2.x"),
            package("4.0.0", "upgradesFrom: 3.x"),
            package("5.0.0", ""),
        ];
        let route = UpgradePath::new(&family[5], &family, UpgradePolicy::Stepwise);
        for (last_ready, kubernetes, expected) in [
            ("", "v1.33.0", "4.0.0"),
            ("db 4.0.0", "v1.33.0", "4.0.0"),
            ("db 1.0.0", "v1.33.1-eks-abc", "2.1.0"),
            ("db 1.0.0", "v1.32.9+k0s", "2.0.0"),
            ("db 2.0.0", "v1.40.0", "3.0.0"),
            ("db 3.0.0", "v1.33.0", "4.0.0"),
            ("db 0.9.0", "v1.33.0", "NoUpgradePath"),
            ("db 5.0.0", "v1.33.0", "NoUpgradePath"),
            ("cache 3.0.0", "v1.33.0", "NoUpgradePath"),
            ("nonsense", "", "NoUpgradePath"),
        ] {
            assert_eq!(next(&route, last_ready, kubernetes), expected, "from {last_ready}");
        }
        assert_eq!(
            next(&UpgradePath::new(&family[5], &family, UpgradePolicy::Direct), "cache 1.0.0", ""),
            "4.0.0"
        );
        assert_eq!(
            next(&UpgradePath::new(&family[6], &family, UpgradePolicy::Stepwise), "db 6.0.0-rc.1", ""),
            "5.0.0"
        );
        assert_eq!(family[0].upgrades(&family), ["2.0.0", "2.1.0", "5.0.0"]);
    }

    #[test]
    fn the_longest_path_visits_every_version_that_leads_to_the_target() {
        let family = [
            package("1.1.0", "upgradesFrom: 1.0.0"),
            // Nothing follows this one.
            package("1.0.5", "upgradesFrom: 1.0.0"),
            package("1.2.0", "upgradesFrom: 1.0.0 || 1.1.0"),
            package("1.3.0", "upgradesFrom: 1.0.0 || 1.1.0"),
            package("2.0.0", "upgradesFrom: 1.0.0 || 1.2.0 || 1.3.0"),
        ];
        let longest = UpgradePath::new(&family[4], &family, UpgradePolicy::Longest);
        for (last_ready, expected) in [
            ("", "2.0.0"),
            ("db 1.0.0", "1.1.0"),
            ("db 1.1.0", "1.2.0"),
            ("db 1.2.0", "2.0.0"),
            ("db 1.0.5", "NoUpgradePath"),
        ] {
            assert_eq!(next(&longest, last_ready, "v1.33.0"), expected, "from {last_ready}");
        }
        let shortest = UpgradePath::new(&family[4], &family, UpgradePolicy::Stepwise);
        assert_eq!(next(&shortest, "db 1.0.0", "v1.33.0"), "2.0.0");
    }

    #[test]
    fn a_cluster_that_lacks_the_version_or_an_api_is_incompatible_even_for_a_direct_upgrade() {
        for (needs, expected) in [
            ("requiredAPIs: [v1, v1/Pod, batch/v1, batch/v1/Job], kubernetesVersion: ^1.30", "1.0.0"),
            ("requiredAPIs: [batch/v1/CronJob]", "Incompatible"),
            ("requiredAPIs: [batch/v2]", "Incompatible"),
            ("requiredAPIs: [v1/Job]", "Incompatible"),
            ("kubernetesVersion: '<1.33'", "Incompatible"),
        ] {
            assert_eq!(
                next(&UpgradePath::new(&package("1.0.0", needs), &[], UpgradePolicy::Direct), "", "v1.33.0"),
                expected,
                "{needs}"
            );
        }
    }
}
