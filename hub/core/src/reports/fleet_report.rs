//! The FleetReport. It summarizes the stored status of other objects, so a hub that restarts computes the same report
//! that is already stored.

use std::{
    collections::BTreeMap,
    env,
    time::{Duration, Instant},
};

use jiff::Timestamp;
use serde_json::json;
use spokesync_api::{
    ClusterCounts, ClusterInfo, Compliance, Component, Condition, Finding, FleetReport, FleetReportSpec,
    FleetReportStatus, HubInfo, Reason, Reconciler, Stats, Verdict, WorkloadClusterStatus,
};
use spokesync_runtime::{Name, ResourceType, survey::Survey, watch::WatchEvent};

use super::{
    inputs::ReportInputs,
    notices::{Noted, Notices},
};
use crate::{
    clusters::CONNECTED,
    effects::{Action, Effects},
    model::{ControlKind, Settings, Step, Table, Write, WriteKey},
    queue::Urgency,
};

const PROBE_INTERVAL: Duration = Duration::from_secs(60);
/// The prefix of an expander's name in the list of components.
const EXPANDER: &str = "expander/";
const MAX_PROBLEMS: usize = 50;
/// The most versions that are counted separately. Agents choose the version strings, so there could be as many as there
/// are clusters.
const MAX_VERSIONS: usize = 50;

/// What the shell has found out for the FleetReport.
pub enum Probed {
    /// What the shell has learned about the hub's own API server.
    Server(Survey),
    /// Answers `Action::ProbePrograms`.
    Programs(Vec<Component>),
    /// Answers `Action::ProbeExpanders`.
    Expanders(Vec<Component>),
}

#[derive(Default)]
pub struct FleetReportState {
    stored: Table<FleetReportSpec, FleetReportStatus>,
    survey: Option<Survey>,
    has_asked_for_programs: bool,
    /// The state of helm and kustomize, which are probed once a Delivery exists.
    programs: Option<Vec<Component>>,
    expanders: Option<Vec<Component>>,
    next_probe: Option<Instant>,
}

impl FleetReportState {
    pub fn next_timer(&self) -> Option<Instant> {
        self.next_probe
    }

    /// Queues a write of the FleetReport, because something that it summarizes has changed.
    pub fn request_write(&self, fx: &mut Effects) {
        let exists = self.stored.get(FleetReport::NAME).is_some_and(|record| record.status.is_some());
        fx.request_write(WriteKey::FleetReport, if exists { Urgency::Progress } else { Urgency::Decision });
    }

    pub fn observe(&mut self, event: WatchEvent, fx: &mut Effects) {
        self.stored.update(event);
        self.request_write(fx);
    }

    pub fn learn(&mut self, finding: Probed, fx: &mut Effects) {
        match finding {
            Probed::Server(survey) => self.survey = Some(survey),
            Probed::Programs(programs) => self.programs = Some(programs),
            Probed::Expanders(expanders) => {
                if !expanders.is_empty() {
                    self.next_probe.get_or_insert(fx.now() + PROBE_INTERVAL);
                }
                self.expanders = Some(expanders);
            }
        }
        self.request_write(fx);
    }

    pub fn probe(&mut self, parts: ReportInputs<'_>, have_expanders_changed: bool, fx: &mut Effects) {
        if !self.has_asked_for_programs && parts.deliveries.iter().next().is_some() {
            self.has_asked_for_programs = true;
            fx.act(Action::ProbePrograms);
        }
        let is_due = self.next_probe.take_if(|at| *at <= fx.now() || have_expanders_changed).is_some();
        if (is_due || have_expanders_changed)
            && let Ok(expanders) = parts.sources.expanders()
        {
            let named = expanders
                .into_iter()
                .map(|expander| (format!("{EXPANDER}{}", expander.name), expander.settings.clone()));
            fx.act(Action::ProbeExpanders(named.collect()));
        }
    }

    pub fn write(
        &self,
        notices: &Notices,
        parts: ReportInputs<'_>,
        settings: &Settings,
        now: Timestamp,
    ) -> Option<Write> {
        // The end of the first list requests another write.
        if !self.stored.is_listed() {
            return None;
        }
        let record = self.stored.get(FleetReport::NAME);
        let none = FleetReportStatus::default();
        let stored = record.and_then(|record| record.status.as_ref()).unwrap_or(&none);
        let (reconcilers, mut problems) = survey_kinds(notices, parts);
        let ready = readiness(&problems).into_condition(&stored.conditions, now);
        problems.truncate(MAX_PROBLEMS);
        let surveyed = self.survey.clone().map(|Survey { server_version, platform, nodes }| ClusterInfo {
            server_version,
            platform,
            nodes: nodes.map(i64::from),
        });
        let resource = ResourceType::of::<FleetReport>();
        let status = FleetReportStatus {
            observed_generation: record.map_or(1, |record| record.generation),
            last_handled_reconcile_at: record.map(|record| record.reconcile_at()).unwrap_or_default(),
            conditions: vec![ready],
            cluster: surveyed.or_else(|| stored.cluster.clone()),
            hub: HubInfo {
                api_version: resource.api_version(),
                version: env!("CARGO_PKG_VERSION").into(),
                platform: spokesync_runtime::survey::platform(),
                managed_by: settings.packaging.managed_by.clone(),
            },
            components: self.components(stored, settings),
            clusters: count(parts.fleet.clusters.records().map(|record| record.status.as_ref())),
            reconcilers,
            problems,
        };
        if let Some(record) = record {
            return Some(record.write::<FleetReport>(record.set_status(status)));
        }
        let object = json!({"apiVersion": resource.api_version(), "kind": resource.kind, "metadata": {"name": FleetReport::NAME}});
        let steps = vec![Step::Create(object), Step::Status { status: json!(status), subresource: true }];
        Some(Write::create(resource, Name::global(FleetReport::NAME), steps))
    }

    /// Lists the hub, its programs and its expanders. The stored entries of programs and expanders are kept until this
    /// process has probed them.
    fn components(&self, stored: &FleetReportStatus, settings: &Settings) -> Vec<Component> {
        let hub = Component {
            name: "hub".into(),
            image: settings.packaging.image.clone(),
            version: env!("CARGO_PKG_VERSION").into(),
            ready: true,
            message: String::new(),
        };
        let (expanders, programs) = stored
            .components
            .iter()
            .skip(1)
            .cloned()
            .partition(|component| component.name.starts_with(EXPANDER));
        [vec![hub], self.programs.clone().unwrap_or(programs), self.expanders.clone().unwrap_or(expanders)]
            .concat()
    }
}

/// Returns the counts of each kind, and all problems, the most pressing first.
fn survey_kinds(notices: &Notices, parts: ReportInputs<'_>) -> (Vec<Reconciler>, Vec<Finding>) {
    let mut reconcilers = Vec::new();
    let mut problems = Vec::new();
    let mut add = |resource: ResourceType, objects: &mut dyn Iterator<Item = &Noted>, total_size: String| {
        let mut stats = Stats { total_size, ..Stats::default() };
        for noted in objects {
            if noted.is_suspended {
                stats.suspended += 1;
            } else if let Some(problem) = &noted.problem {
                stats.failing += 1;
                problems.push(Finding::clone(problem));
            } else {
                stats.running += 1;
            }
        }
        reconcilers.push(Reconciler { api_version: resource.api_version(), kind: resource.kind, stats });
    };
    // Clusters have counts of their own.
    for kind in ControlKind::ALL
        .iter()
        .filter(|kind| kind.row().summarize.is_some() && **kind != ControlKind::Clusters)
    {
        let size =
            if *kind == ControlKind::Sources { quantity(parts.sources.total_size()) } else { String::new() };
        add(kind.resource(), &mut notices.of_kind(*kind), size);
    }
    for facade in parts.facades.iter() {
        if let Some(resource) = facade.compiled.resource.clone() {
            add(
                resource,
                &mut facade.served_instances().filter_map(|(id, _)| notices.of_instance(id)),
                String::new(),
            );
        }
    }
    problems
        .extend(notices.of_kind(ControlKind::Clusters).filter_map(|noted| noted.problem.as_deref().cloned()));
    problems.sort_by_key(|problem| problem.reason != Reason::DeletionsHeld);
    (reconcilers, problems)
}

fn readiness(problems: &[Finding]) -> Verdict {
    let [Finding { subject, reason, .. }, others @ ..] = problems else {
        return Verdict::new("Ready", true, Reason::NoProblems, "");
    };
    let more = if others.is_empty() { String::new() } else { format!(", and {} more", others.len()) };
    Verdict::new(
        "Ready",
        false,
        Reason::Problems,
        format!("{} {}: {reason}{more}", subject.kind, subject.name),
    )
}

/// Formats a number of bytes as a Kubernetes quantity, rounded up.
fn quantity(bytes: u64) -> String {
    if bytes < 1 << 20 {
        format!("{}Ki", bytes.div_ceil(1 << 10))
    } else {
        format!("{}Mi", bytes.div_ceil(1 << 20))
    }
}

fn count<'a>(clusters: impl Iterator<Item = Option<&'a WorkloadClusterStatus>>) -> ClusterCounts {
    let mut counts = ClusterCounts::default();
    let none = WorkloadClusterStatus::default();
    for WorkloadClusterStatus { conditions, report, .. } in clusters.map(|status| status.unwrap_or(&none)) {
        counts.total += 1;
        counts.connected += i64::from(Condition::holds(conditions, CONNECTED));
        match report.compliance_state {
            Some(Compliance::Compliant) => counts.compliant += 1,
            Some(Compliance::NonCompliant) => counts.non_compliant += 1,
            Some(Compliance::Pending) => counts.pending += 1,
            Some(Compliance::Suspended) => counts.suspended += 1,
            Some(Compliance::Unknown) | None => counts.unknown += 1,
        }
        if let (Some(agent), Some(cluster)) = (&report.agent, &report.cluster) {
            let minor =
                Vec::from_iter(cluster.server_version.trim_start_matches('v').split('.').take(2)).join(".");
            tally(&mut counts.agent_versions, agent.version.clone());
            tally(&mut counts.kubernetes_versions, minor);
        }
    }
    counts
}

fn tally(versions: &mut BTreeMap<String, i64>, version: String) {
    let has_room = versions.len() < MAX_VERSIONS || versions.contains_key(&version);
    *versions.entry(if has_room { version } else { "other".into() }).or_default() += 1;
}
