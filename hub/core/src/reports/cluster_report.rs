//! The report in a WorkloadCluster's status. It changes with the cluster's state, not with each edit.

use std::collections::BTreeMap;

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use spokesync_api::{
    Binding, ClusterInfo, ClusterReport, Compliance, Component, Delivery, Finding, ObjectCounts,
    ObjectListing, Reason, Reconciler, Stats, Subject, UnitState, UnitStatus,
};
use spokesync_proto::{GroupKind, UnitId};
use spokesync_runtime::{Name, ResourceType, abbreviate};

use crate::{
    clusters::{ClusterState, Link},
    model::{Assignment, DeliveryId, Listing, ObjectProblem, Origin, Status},
};

const MAX_UNITS: usize = 200;
const MAX_PROBLEMS_OF_A_UNIT: usize = 10;
/// The most problems in a whole report. With this limit, the API server can store the report whatever an agent says.
const MAX_PROBLEMS: usize = 200;

pub struct ReportFacts<'a> {
    pub cluster: &'a ClusterState,
    pub has_held_deletions: bool,
    pub lists_ready_units: bool,
    pub units: Vec<UnitFacts<'a>>,
}

pub struct UnitFacts<'a> {
    pub assignment: Assignment<'a>,
    /// Whether the unit has been in progress for so short a time that the report keeps its stored entry.
    pub is_fresh: bool,
}

/// The unit that a line of a stored report is about.
fn id_of(UnitStatus { owner, component, .. }: &UnitStatus) -> UnitId {
    if component.is_empty() {
        UnitId::binding(&owner.name)
    } else {
        DeliveryId::of_subject(owner).unit(component)
    }
}

/// The `apiVersion` and the kind of a unit's owner.
fn owner_kind(id: &UnitId, api_version: impl Fn(&GroupKind) -> String) -> (String, String) {
    let of = |resource: ResourceType| (resource.api_version(), resource.kind);
    match DeliveryId::of_unit(id).map(|owner| owner.instance_kind()) {
        None => of(ResourceType::of::<Binding>()),
        Some(None) => of(ResourceType::of::<Delivery>()),
        Some(Some(kind)) => (api_version(&kind), kind.kind().into()),
    }
}

fn finding(
    ObjectProblem { object, reason, message }: &ObjectProblem,
    api_version: impl Fn(&GroupKind) -> String,
) -> Finding {
    let subject = Subject {
        api_version: api_version(&object.kind),
        kind: object.kind.kind().into(),
        namespace: object.namespace.to_string(),
        name: object.name.to_string(),
    };
    Finding { subject, reason: reason.clone(), message: abbreviate(message, 300) }
}

impl UnitFacts<'_> {
    fn status(
        &self,
        stored: Option<&UnitStatus>,
        api_version: impl Fn(&GroupKind) -> String,
        now: Timestamp,
    ) -> UnitStatus {
        let Assignment { unit, report, origin, reverted_to, objects, .. } = self.assignment;
        let Status { state, reason, message, .. } = self.assignment.status.clone();
        let problems = report.into_iter().flat_map(|report| report.problems.iter().chain(&report.unhealthy));
        let problems =
            problems.take(MAX_PROBLEMS_OF_A_UNIT).map(|problem| finding(problem, &api_version)).collect();
        let settled = report.filter(|report| !report.applying);
        let ready = settled.map(|report| objects.saturating_sub(report.unready as usize));
        let (api_version, kind) = owner_kind(unit, &api_version);
        let Name { namespace, name } = match DeliveryId::of_unit(unit) {
            Some(owner) => Name::new(owner.namespace(), owner.name()),
            None => Name::global(unit.as_binding().unwrap_or_default()),
        };
        let owner = Subject { api_version, kind, namespace, name };
        let (_, component) = unit.as_component().unwrap_or_default();
        let Origin { source, path, revision, digest } = origin.cloned().unwrap_or_default();
        // Only a component counts drift and pruning.
        let counts = origin.and(report);
        UnitStatus {
            owner,
            component: component.into(),
            source,
            path,
            ready_revision: match (state, reverted_to) {
                (_, Some(earlier)) => earlier.into(),
                (UnitState::Ready, _) => revision.clone(),
                _ => stored.map(|stored| stored.ready_revision.clone()).unwrap_or_default(),
            },
            revision,
            digest,
            state,
            reason,
            message,
            last_transition_time: stored
                .filter(|stored| stored.state == state)
                .map_or(Time(now), |stored| stored.last_transition_time.clone()),
            objects: ObjectCounts {
                total: objects as i64,
                ready: ready.map(|ready| ready as i64),
                drifted: counts.map(|report| report.drifted.into()),
                last_pruned: counts.map(|report| report.last_pruned.into()),
            },
            problems,
        }
    }
}

impl ReportFacts<'_> {
    pub fn report(
        &self,
        stored: &ClusterReport,
        api_version: impl Fn(&GroupKind) -> String,
        now: Timestamp,
    ) -> ClusterReport {
        let stored_units = BTreeMap::from_iter(stored.units.iter().map(|unit| (id_of(unit), unit)));
        // A report that was stored before the cluster connected may be about another cluster that had the same name.
        let is_back = self.cluster.link == Link::Connected
            && stored.compliance_state.is_none_or(|state| state == Compliance::Unknown);
        let status = |unit: &UnitFacts<'_>| {
            let stored = stored_units.get(unit.assignment.unit).copied();
            if unit.is_fresh {
                return if is_back { None } else { stored.cloned() };
            }
            if !self.lists_ready_units && unit.assignment.status.state == UnitState::Ready {
                return None;
            }
            let entry = unit.status(stored, &api_version, now);
            // The name of a unit that is left behind comes from the agent. If the entry's name does not lead back to
            // the unit, the stored entry would never be found again, and would be rewritten for ever.
            if entry.reason == Reason::LeftBehind && id_of(&entry) != *unit.assignment.unit {
                return None;
            }
            Some(entry)
        };
        let mut units = Vec::from_iter(self.units.iter().filter_map(status));
        units.sort_by_key(|unit| unit.state);
        let reconcilers = self.reconcilers(&units, &api_version);
        let compliance = self.compliance(&units, stored);
        units.truncate(MAX_UNITS);
        let mut room = MAX_PROBLEMS;
        for unit in &mut units {
            unit.problems.truncate(room);
            room -= unit.problems.len();
        }
        let listed = |Listing { count, sample }: &Listing| {
            let objects = sample.iter().map(|problem| finding(problem, &api_version)).collect();
            (*count > 0).then(|| ObjectListing { count: (*count).try_into().unwrap_or(i64::MAX), objects })
        };
        let (blocked_removals, left_in_place) = match self.cluster.remains.as_deref() {
            Some(remains) => (listed(&remains.blocked), listed(&remains.left_in_place)),
            None => (stored.blocked_removals.clone(), stored.left_in_place.clone()),
        };
        let compliance_state = Some(compliance);
        ClusterReport {
            reconcilers,
            compliance_state,
            units,
            blocked_removals,
            left_in_place,
            ..self.software(stored)
        }
    }

    fn compliance(&self, worst_first: &[UnitStatus], stored: &ClusterReport) -> Compliance {
        // A compliant cluster stays compliant during brief progress, but a cluster does not become compliant while some
        // unit is unconfirmed.
        let is_unproven = stored.compliance_state != Some(Compliance::Compliant)
            && self.units.iter().any(|unit| unit.is_fresh);
        if self.cluster.is_suspended() {
            return Compliance::Suspended;
        }
        if self.cluster.link != Link::Connected {
            return Compliance::Unknown;
        }
        match worst_first.first().map_or(UnitState::Ready, |unit| unit.state) {
            UnitState::Failed => Compliance::NonCompliant,
            UnitState::Ready if !self.has_held_deletions && !is_unproven => Compliance::Compliant,
            _ => Compliance::Pending,
        }
    }

    fn reconcilers(
        &self,
        units: &[UnitStatus],
        api_version: impl Fn(&GroupKind) -> String,
    ) -> Vec<Reconciler> {
        let mut totals = BTreeMap::<_, i64>::new();
        for unit in &self.units {
            *totals.entry(owner_kind(unit.assignment.unit, &api_version)).or_default() += 1;
        }
        let of_kind = |((api_version, kind), total): ((String, String), i64)| {
            let units_of_kind = || {
                units
                    .iter()
                    .filter(|unit| (&unit.owner.api_version, &unit.owner.kind) == (&api_version, &kind))
            };
            let count = |test: fn(&&UnitStatus) -> bool| units_of_kind().filter(test).count() as i64;
            let (failing, suspended) = if self.cluster.is_suspended() {
                (0, total)
            } else {
                (
                    count(|unit| unit.state == UnitState::Failed),
                    count(|unit| unit.reason == Reason::Suspended),
                )
            };
            let stats =
                Stats { running: total - failing - suspended, failing, suspended, ..Stats::default() };
            Reconciler { api_version, kind, stats }
        };
        totals.into_iter().map(of_kind).collect()
    }

    /// The fields of the report that describe the cluster's software and its agent. Their stored values are kept until
    /// the agent has reported to this hub process.
    fn software(&self, stored: &ClusterReport) -> ClusterReport {
        let ClusterState { facts, agent, link, .. } = self.cluster;
        let component = |image: &str| Component {
            name: "agent".into(),
            image: image.into(),
            ready: *link == Link::Connected,
            message: if *link == Link::Connected { "" } else { "it is not connected" }.into(),
            ..Component::default()
        };
        let Some(facts) = facts else {
            let components =
                stored.components.iter().take(1).map(|stored| component(&stored.image)).collect();
            let cluster = stored.cluster.clone();
            let agent = stored.agent.clone();
            return ClusterReport { cluster, agent, components, ..ClusterReport::default() };
        };
        let silent = facts.silent_apis.iter().map(|name| Component {
            name: name.clone(),
            message: "this API does not answer, so charts are rendered with the kinds that it last served"
                .into(),
            ..Component::default()
        });
        ClusterReport {
            cluster: Some(ClusterInfo {
                server_version: facts.server_version.clone(),
                platform: facts.server_platform.clone(),
                nodes: facts.nodes.map(i64::from),
            }),
            agent: Some(spokesync_api::AgentInfo {
                version: agent.version.clone(),
                platform: facts.platform.clone(),
                protocol_version: agent.protocol_version.into(),
                managed_by: facts.managed_by.clone(),
            }),
            components: [component(&facts.image)].into_iter().chain(silent).collect(),
            ..ClusterReport::default()
        }
    }
}

/// Whether two reports differ in their failed units, and not only in progress or counts.
pub fn differ_in_failures(one: &ClusterReport, other: &ClusterReport) -> bool {
    let has_failed = |unit: &&UnitStatus| unit.state == UnitState::Failed;
    !one.units.iter().filter(has_failed).eq(other.units.iter().filter(has_failed))
}
