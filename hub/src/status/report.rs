//! The report in a WorkloadCluster's status. It changes with the cluster's state, not with each edit.

use std::collections::BTreeMap;

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use spokesync_api::{
    AgentInfo, Binding, ClusterInfo, ClusterReport, Compliance, Component, Finding, ObjectCounts, Reconciler,
    Stats, Subject, UnitState, UnitStatus,
};
use spokesync_proto::GroupKind;
use spokesync_runtime::{Name, ResourceType, abbreviate};

use super::conditions::DestinationFacts;
use crate::fleet::{Link, Member, ObjectProblem};

const MAX_UNITS: usize = 200;
const MAX_PROBLEMS_OF_A_UNIT: usize = 10;
/// With this many in all, the report fits into the API server whatever an agent says.
const MAX_PROBLEMS: usize = 200;
const SUSPENDED: &str = "Suspended";

pub struct Facts<'a> {
    pub member: &'a Member,
    pub suspended: bool,
    pub has_held_deletions: bool,
    pub lists_ready_units: bool,
    pub units: Vec<UnitFacts<'a>>,
}

pub struct UnitFacts<'a> {
    pub binding: &'a str,
    pub objects: usize,
    pub has_errors: bool,
    pub destination: DestinationFacts<'a>,
    /// It has been under way for so short a time that what is stored of it stands.
    pub is_fresh: bool,
}

pub fn subject(resource: &ResourceType, name: &Name) -> Subject {
    let Name { namespace, name } = name.clone();
    Subject { api_version: resource.api_version(), kind: resource.kind.clone(), namespace, name }
}

impl UnitFacts<'_> {
    /// It has neither arrived nor failed.
    pub fn is_under_way(&self) -> bool {
        !self.destination.offered
            || self
                .destination
                .report
                .is_none_or(|r| r.failed == 0 && (r.applying || !r.unhealthy.is_empty()))
    }

    fn verdict(&self) -> (UnitState, &str, String) {
        let DestinationFacts { connected, offered, report, .. } = self.destination;
        let about =
            |problem: &ObjectProblem| format!("{}: {}", problem.object, abbreviate(&problem.message, 300));
        let problems = report.map_or(&[][..], |report| &report.problems);
        let failure = problems.iter().find(|problem| problem.reason != SUSPENDED);
        match (report, failure, problems.first()) {
            _ if !offered && self.has_errors => (
                UnitState::Failed,
                "NotSynced",
                "the cluster keeps what it has; see the owner's status.errors".into(),
            ),
            _ if !offered => (UnitState::Pending, "Held", "the hub is still reading what it selects".into()),
            (_, None, _) if self.has_errors => (
                UnitState::Failed,
                "NotSynced",
                "not all that is selected is sent; see the owner's status.errors".into(),
            ),
            (_, Some(failure), _) => (UnitState::Failed, &failure.reason, about(failure)),
            (_, _, Some(suspended)) => (UnitState::Pending, SUSPENDED, about(suspended)),
            (Some(report), ..) if self.destination.is_up_to_date() => match report.unhealthy.first() {
                Some(first) => (UnitState::Progressing, &first.reason, about(first)),
                None => (UnitState::Ready, "", String::new()),
            },
            _ if connected => {
                (UnitState::Progressing, "Applying", "the cluster has yet to confirm it".into())
            }
            _ => (
                UnitState::Pending,
                "Disconnected",
                "the cluster has not confirmed the current content".into(),
            ),
        }
    }

    fn status(
        &self,
        stored: Option<&UnitStatus>,
        api_version: impl Fn(&GroupKind) -> String,
        now: Timestamp,
    ) -> UnitStatus {
        let (state, reason, message) = self.verdict();
        let report = self.destination.report.filter(|_| self.destination.offered);
        let finding = |ObjectProblem { object, reason, message }: &ObjectProblem| Finding {
            subject: Subject {
                api_version: api_version(&object.kind),
                kind: object.kind.kind().into(),
                namespace: object.namespace.to_string(),
                name: object.name.to_string(),
            },
            reason: reason.clone(),
            message: abbreviate(message, 300),
        };
        let problems = report.into_iter().flat_map(|report| report.problems.iter().chain(&report.unhealthy));
        let ready = report
            .filter(|report| !report.applying)
            .map(|report| self.objects.saturating_sub(report.unready as usize));
        UnitStatus {
            owner: subject(&ResourceType::of::<Binding>(), &Name::global(self.binding)),
            state,
            reason: reason.into(),
            message,
            last_transition_time: stored
                .filter(|stored| stored.state == state)
                .map_or(Time(now), |stored| stored.last_transition_time.clone()),
            objects: ObjectCounts { total: self.objects as i64, ready: ready.map(|ready| ready as i64) },
            problems: problems.take(MAX_PROBLEMS_OF_A_UNIT).map(finding).collect(),
        }
    }
}

impl Facts<'_> {
    pub fn report(
        &self,
        stored: &ClusterReport,
        api_version: impl Fn(&GroupKind) -> String,
        now: Timestamp,
    ) -> ClusterReport {
        let stored_units =
            BTreeMap::from_iter(stored.units.iter().map(|unit| (unit.owner.name.as_str(), unit)));
        // What was stored before it connected may be of another cluster that had its name.
        let is_back = self.member.link == Link::Connected
            && stored.compliance_state.is_none_or(|state| state == Compliance::Unknown);
        let status = |unit: &UnitFacts<'_>| match stored_units.get(unit.binding).copied() {
            stored if unit.is_fresh => stored.filter(|_| !is_back).cloned(),
            _ if !self.lists_ready_units && unit.verdict().0 == UnitState::Ready => None,
            stored => Some(unit.status(stored, &api_version, now)),
        };
        let mut units = Vec::from_iter(self.units.iter().filter_map(status));
        units.sort_by_key(|unit| unit.state);
        let (reconcilers, compliance) = (self.reconcilers(&units), self.compliance(&units, stored));
        units.truncate(MAX_UNITS);
        let mut room = MAX_PROBLEMS;
        for unit in &mut units {
            unit.problems.truncate(room);
            room -= unit.problems.len();
        }
        ClusterReport { reconcilers, compliance_state: Some(compliance), units, ..self.software(stored) }
    }

    fn is_suspended(&self) -> bool {
        self.suspended || self.member.suspended_at_home
    }

    fn compliance(&self, worst_first: &[UnitStatus], stored: &ClusterReport) -> Compliance {
        // Brief progress does not end compliance, but neither may it begin with some unconfirmed.
        let is_unproven = stored.compliance_state != Some(Compliance::Compliant)
            && self.units.iter().any(|unit| unit.is_fresh);
        match worst_first.first().map_or(UnitState::Ready, |unit| unit.state) {
            _ if self.is_suspended() => Compliance::Suspended,
            _ if self.member.link != Link::Connected => Compliance::Unknown,
            UnitState::Failed => Compliance::NonCompliant,
            UnitState::Ready if !self.has_held_deletions && !is_unproven => Compliance::Compliant,
            _ => Compliance::Pending,
        }
    }

    fn reconcilers(&self, units: &[UnitStatus]) -> Vec<Reconciler> {
        let (all, count) = (self.units.len() as i64, |test: fn(&&UnitStatus) -> bool| {
            units.iter().filter(test).count() as i64
        });
        let (failing, suspended) = match self.is_suspended() {
            true => (0, all),
            false => (count(|unit| unit.state == UnitState::Failed), count(|unit| unit.reason == SUSPENDED)),
        };
        let (resource, stats) =
            (ResourceType::of::<Binding>(), Stats { running: all - failing - suspended, failing, suspended });
        Vec::from_iter((all > 0).then(|| Reconciler {
            api_version: resource.api_version(),
            kind: resource.kind,
            stats,
        }))
    }

    /// What is stored stands until this hub process has heard otherwise.
    fn software(&self, stored: &ClusterReport) -> ClusterReport {
        let Member { facts, agent, link, .. } = self.member;
        let component = |image: &str| Component {
            name: "agent".into(),
            image: image.into(),
            ready: *link == Link::Connected,
            message: if *link == Link::Connected { "" } else { "it is not connected" }.into(),
            ..Component::default()
        };
        let Some(facts) = facts else {
            let components = stored.components.iter().map(|stored| component(&stored.image)).collect();
            let (cluster, agent) = (stored.cluster.clone(), stored.agent.clone());
            return ClusterReport { cluster, agent, components, ..ClusterReport::default() };
        };
        ClusterReport {
            cluster: Some(ClusterInfo {
                server_version: facts.server_version.clone(),
                platform: facts.server_platform.clone(),
                nodes: facts.nodes.map(i64::from),
            }),
            agent: Some(AgentInfo {
                version: agent.version.clone(),
                platform: facts.platform.clone(),
                protocol_version: agent.protocol_version.into(),
                managed_by: facts.managed_by.clone(),
            }),
            components: vec![component(&facts.image)],
            ..ClusterReport::default()
        }
    }
}

/// Whether the two differ in what has failed, and not only in progress or counts.
pub fn differ_in_failures(one: &ClusterReport, other: &ClusterReport) -> bool {
    let has_failed = |unit: &&UnitStatus| unit.state == UnitState::Failed;
    !one.units.iter().filter(has_failed).eq(other.units.iter().filter(has_failed))
}
