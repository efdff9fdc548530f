//! What later parts read of policies and Bindings.

use std::collections::BTreeSet;

use spokesync_api::names::ClusterName;
use spokesync_proto::{Clause, DesiredState, Digest, GroupKind, UnitId};

use super::{
    Policies, compile::Records, customize::Customizer, resolve::Resolver, status::DestinationFacts,
    transforms::Transforms, unit::BindingUnit,
};
use crate::{
    clusters::ClusterState,
    history::Course,
    model::{Assignment, BindingName, Edit, OwnerId, hold},
    placement::{Fleet, Placements},
    rollout::RolloutGate,
};

impl Policies {
    /// Whether all Namespaces have been listed, and the first list of every other watched kind has ended or failed.
    pub fn has_loaded(&self) -> bool {
        self.resolver.has_loaded()
    }

    pub fn resolver(&self) -> &Resolver {
        &self.resolver
    }

    pub fn customizer(&self) -> &Customizer {
        &self.customizer
    }

    pub fn transforms(&self) -> &Transforms {
        &self.transforms
    }

    pub fn watched_kinds(&self) -> impl Iterator<Item = &GroupKind> {
        self.watched.iter()
    }

    pub fn names(&self) -> impl Iterator<Item = &BindingName> {
        self.units.keys()
    }

    pub fn records(&self, name: &str) -> Records<'_> {
        Records { policy: self.policies.get(name), binding: self.bindings.get(name) }
    }

    pub fn unit(&self, name: &str) -> Option<&BindingUnit> {
        self.units.get(name)
    }

    /// The UID of the Binding's policy, or of the Binding itself if it is hand-made.
    pub fn owner_uid(&self, name: &str) -> Option<&str> {
        self.compiled.get(name).map(|compiled| compiled.options.owner_uid.as_str())
    }

    pub fn gate(&self, name: &str) -> Option<&RolloutGate> {
        self.units.get(name)?.gate.as_ref()
    }

    /// Why the Binding is not resolved in full.
    pub fn errors(&self, name: &BindingName, placements: &Placements) -> Vec<String> {
        let mut errors = self.compiled.get(name).map(|compiled| compiled.errors.clone()).unwrap_or_default();
        if self.policies.get(name).is_none()
            && let Some(workload) = self.resolver.workload(name)
        {
            errors.extend(self.resolver.skipped_references(workload, &placements.of_binding(name).selected));
        }
        if let Some(unit) = self.units.get(name) {
            errors.extend_from_slice(&unit.errors);
            if unit.course != Course::default() {
                let selected = placements.of_binding(name).selected.iter();
                let mut obstacles = selected.filter_map(|cluster| unit.detour(cluster)?.err());
                errors
                    .extend(obstacles.find(|obstacle| !obstacle.is_brief()).map(|obstacle| obstacle.message));
            }
        }
        errors
    }

    /// A digest of what the Binding offers to each of its clusters. It is salted with the UIDs of its Secrets, so that
    /// only someone who can read those Secrets can test a guess at their values.
    pub fn content_digest(&self, name: &BindingName, placements: &Placements) -> Option<String> {
        let workload = self.resolver.workload(name)?;
        let unit = self.units.get(name)?;
        let secrets = workload.objects.keys().filter(|key| key.kind.is_secret());
        let salt = secrets.filter_map(|key| Some(self.resolver.catalog().entry(key)?.uid.as_bytes()));
        let destinations = placements.of_binding(name).selected.iter();
        let offers = Vec::from_iter(
            destinations.map(|cluster| (cluster, unit.newest(cluster).digest().unwrap_or_default())),
        );
        let offers =
            offers.iter().flat_map(|(cluster, digest)| [cluster.as_str().as_bytes(), digest.as_bytes()]);
        let count = (workload.objects.len() as u64).to_be_bytes();
        Some(Digest::of_parts(salt.chain(offers).chain([&count[..]])).to_string())
    }

    /// The state of the Binding on each of its clusters.
    pub fn destinations<'a>(
        &'a self,
        name: &BindingName,
        fleet: Fleet<'a>,
    ) -> impl Iterator<Item = DestinationFacts<'a>> + use<'a> {
        let unit = self.units.get(name);
        let clusters = fleet.destinations(&OwnerId::Binding(name.clone()));
        clusters.map_while(move |(name, cluster)| Some(unit?.destination_facts(name, cluster)))
    }

    fn units_on<'a>(
        &'a self,
        name: &ClusterName,
        fleet: Fleet<'a>,
    ) -> impl Iterator<Item = &'a BindingUnit> + use<'a> {
        fleet.placements.bindings_on(name).filter_map(|binding| self.units.get(binding))
    }

    pub fn assignments_on<'a>(
        &'a self,
        name: &'a ClusterName,
        cluster: &'a ClusterState,
        fleet: Fleet<'a>,
    ) -> impl Iterator<Item = Assignment<'a>> {
        self.units_on(name, fleet).map(move |unit| unit.assignment(name, cluster))
    }

    pub fn desired_state(
        &self,
        name: &ClusterName,
        cluster: &ClusterState,
        fleet: Fleet<'_>,
    ) -> DesiredState {
        let units = self.units_on(name, fleet);
        let mut desired = DesiredState::from_iter(
            units.map(|unit| (unit.id.clone(), unit.staged_directive(name, cluster))),
        );
        // A tenant's cluster is told to hold a withheld unit only if it has that unit. Otherwise it does not even learn
        // the unit's name.
        for binding in fleet.placements.withheld_from(name).filter_map(OwnerId::as_binding) {
            let unit = UnitId::binding(binding);
            if cluster.agent.bindings.contains(&unit) || cluster.units.contains_key(&unit) {
                desired.insert(unit, hold().into());
            }
        }
        for (unit, directive) in self.departures.directives_on(name) {
            desired.entry(unit).or_insert_with(|| directive.into());
        }
        desired
    }

    /// How many objects the Bindings want on the cluster. Counting may stop early once the count has reached `enough`.
    /// Returns `None` while the number is not known.
    pub fn wanted_objects(
        &self,
        cluster: &ClusterName,
        enough: usize,
        placements: &Placements,
    ) -> Option<usize> {
        let mut wanted = BTreeSet::new();
        for name in placements.bindings_on(cluster) {
            let unit = self.units.get(name)?;
            if let Some(detour) = unit.course.of(cluster) {
                wanted.extend(unit.replay(detour.number).ok()?.recording.unit.clauses().map(Clause::key));
                continue;
            }
            if unit.loading {
                return None;
            }
            let objects = &self.resolver.workload(name)?.objects;
            // For most clusters one Binding alone has enough objects.
            if objects.len() >= enough {
                return Some(objects.len());
            }
            wanted.extend(objects.keys());
        }
        Some(wanted.len())
    }

    pub fn last_edit(&self, name: &str, cluster: &ClusterName) -> Option<Edit> {
        let unit = self.units.get(name).filter(|unit| unit.course.of(cluster).is_none())?;
        Some(Edit { digest: unit.target(cluster)?, seen_at: unit.changed_at? })
    }
}
