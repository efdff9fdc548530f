//! The FleetReport. It sums up stored status, so a hub that starts finds it as it would write it.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

use serde_json::json;
use spokesync_api::{
    ClusterCounts, ClusterInfo, Compliance, Component, Condition, Finding, FleetReport, FleetReportSpec,
    FleetReportStatus, HubInfo, Reason, Reconciler, Stats, Verdict, WorkloadClusterStatus,
};
use spokesync_runtime::{
    Name, ResourceType,
    survey::{Survey, platform},
};

use super::{Action, Control, Hub, Step, Write, WriteKey, records::Table};
use crate::status::{cluster::CONNECTED, report::subject};

const INTERVAL: Duration = Duration::from_secs(30);
const PROBE_INTERVAL: Duration = Duration::from_secs(60);
/// What stands before its name among the components.
const EXPANDER: &str = "expander/";
const MAX_PROBLEMS: usize = 50;
/// Agents choose these texts, so there could be as many as there are clusters.
const MAX_VERSIONS: usize = 50;

#[derive(Default)]
pub struct Overview {
    pub stored: Table<FleetReportSpec, FleetReportStatus>,
    pub survey: Option<Survey>,
    pub has_asked_for_programs: bool,
    /// helm and kustomize, which are looked for once there is a Delivery.
    pub programs: Option<Vec<Component>>,
    expanders: Option<Vec<Component>>,
    pub next_probe: Option<Instant>,
    written_at: Option<Instant>,
}

impl Hub {
    /// Something that it sums up has changed.
    pub(super) fn mark_fleet_report(&mut self) {
        let exists =
            self.overview.stored.get(FleetReport::NAME).is_some_and(|record| record.status.is_some());
        let next = self.overview.written_at.filter(|_| exists).map(|at| at + INTERVAL);
        // Summing up a large fleet takes milliseconds, so it is not done for each change.
        let soon = self.now.instant + Duration::from_secs(exists.into());
        self.pacer.mark(WriteKey::FleetReport, next.map_or(soon, |next| next.max(soon)));
    }

    pub(super) fn probe_expanders(&mut self) {
        if self.overview.next_probe.take_if(|at| *at <= self.now.instant).is_some() {
            let expanders = self.configs.of(&self.settings.namespace).expanders();
            self.actions.push(Action::ProbeExpanders(
                expanders
                    .map(|(name, _, settings)| (format!("{EXPANDER}{name}"), settings.clone()))
                    .collect(),
            ));
        }
    }

    pub(super) fn record_expanders(&mut self, expanders: Vec<Component>) {
        let again = (!expanders.is_empty()).then(|| self.now.instant + PROBE_INTERVAL);
        (self.overview.next_probe, self.overview.expanders) =
            (self.overview.next_probe.or(again), Some(expanders));
        self.mark_fleet_report();
    }

    pub(super) fn fleet_report_write(&mut self) -> Option<Write> {
        // The end of the list leads here again.
        self.overview.stored.is_listed().then_some(())?;
        let record = self.overview.stored.get(FleetReport::NAME);
        let stored = record.and_then(|record| record.status.as_ref());
        if stored.is_some() && self.overview.written_at.is_some_and(|at| self.now.instant < at + INTERVAL) {
            self.mark_fleet_report();
            return None;
        }
        let surveyed = self.overview.survey.clone().map(|Survey { server_version, platform, nodes }| {
            ClusterInfo { server_version, platform, nodes: nodes.map(i64::from) }
        });
        let status = FleetReportStatus {
            observed_generation: record.map_or(1, |record| record.generation),
            last_handled_reconcile_at: record.map(|record| record.reconcile_at()).unwrap_or_default(),
            cluster: surveyed.or_else(|| stored?.cluster.clone()),
            ..self.fleet_status(stored.unwrap_or(&FleetReportStatus::default()))
        };
        let write = match record {
            Some(record) => record.write::<FleetReport>([record.set_status(status)?]),
            None => {
                let resource = ResourceType::of::<FleetReport>();
                let metadata = json!({"name": FleetReport::NAME});
                let object = json!({"apiVersion": resource.api_version(), "kind": resource.kind, "metadata": metadata});
                let steps =
                    vec![Step::Create(object), Step::Status { status: json!(status), subresource: true }];
                Write::create(resource, Name::global(FleetReport::NAME), steps)
            }
        };
        self.overview.written_at = Some(self.now.instant);
        Some(write)
    }

    fn fleet_status(&self, stored: &FleetReportStatus) -> FleetReportStatus {
        let hand_made = self.bindings.keys().filter(|name| self.is_hand_made(name));
        let kinds = [
            (Control::Policies, Vec::from_iter(self.policies.keys())),
            (Control::Bindings, hand_made.collect()),
            (Control::Transforms, self.transforms.keys().collect()),
            (Control::Collectors, self.collectors.keys().collect()),
            (Control::Sources, self.sources.keys().collect()),
            (Control::Deliveries, self.delivery_records.keys().collect()),
            (Control::Packages, self.package_records.keys().collect()),
            (Control::Facades, self.facades.records.keys().collect()),
            (Control::Grants, self.tenants.records.keys().collect()),
        ];
        let instances = self.facades.all.values().filter_map(|facade| {
            let keys = facade.served_instances().map(|(key, _)| key).collect();
            Some((Control::Deliveries, facade.blueprint.resource.clone()?, keys))
        });
        let kinds =
            kinds.into_iter().map(|(control, names)| (control, control.resource(), names)).chain(instances);
        let (mut problems, mut reconcilers) = (Vec::new(), Vec::new());
        for (control, resource, names) in kinds {
            let (suspended, names): (Vec<_>, Vec<_>) = names.into_iter().partition(|name| match control {
                Control::Sources => self
                    .sources
                    .get(*name)
                    .is_some_and(|record| record.spec.as_ref().is_ok_and(|spec| spec.suspend)),
                Control::Deliveries => self.deliveries.plans.get(*name).is_some_and(|plan| plan.spec.suspend),
                _ => false,
            });
            let findings = self.findings(control, names.iter().copied());
            let sizes = self
                .sources
                .values()
                .filter_map(|record| Some(record.status.as_ref()?.artifact.as_ref()?.size.unsigned_abs()));
            let stats = Stats {
                running: (names.len() - findings.len()) as i64,
                failing: findings.len() as i64,
                suspended: suspended.len() as i64,
                total_size: if control == Control::Sources {
                    quantity(sizes.fold(0, u64::saturating_add))
                } else {
                    String::new()
                },
            };
            reconcilers.push(Reconciler { api_version: resource.api_version(), kind: resource.kind, stats });
            problems.extend(findings);
        }
        problems.extend(self.findings(Control::Clusters, self.clusters.keys()));
        problems.sort_by_key(|problem| problem.reason != Reason::DeletionsHeld);
        let ready = match problems.first() {
            None => Verdict::new("Ready", true, Reason::NoProblems, ""),
            Some(Finding { subject, reason, .. }) => {
                let more = (problems.len() > 1).then(|| format!(", and {} more", problems.len() - 1));
                let message =
                    format!("{} {}: {reason}{}", subject.kind, subject.name, more.unwrap_or_default());
                Verdict::new("Ready", false, Reason::Problems, message)
            }
        };
        problems.truncate(MAX_PROBLEMS);

        let stored_components = |are_expanders| {
            let all = stored.components.iter().skip(1);
            Vec::from_iter(
                all.filter(|component| component.name.starts_with(EXPANDER) == are_expanders).cloned(),
            )
        };
        let (version, packaging) = (env!("CARGO_PKG_VERSION"), self.settings.packaging.clone());
        FleetReportStatus {
            conditions: vec![ready.into_condition(&stored.conditions, self.now.wall)],
            hub: HubInfo {
                api_version: ResourceType::of::<FleetReport>().api_version(),
                version: version.into(),
                platform: platform(),
                managed_by: packaging.managed_by,
            },
            components: [
                vec![Component {
                    name: "hub".into(),
                    image: packaging.image,
                    version: version.into(),
                    ready: true,
                    message: String::new(),
                }],
                self.overview.programs.clone().unwrap_or_else(|| stored_components(false)),
                self.overview.expanders.clone().unwrap_or_else(|| stored_components(true)),
            ]
            .concat(),
            clusters: count(self.clusters.values().map(|record| record.status.as_ref())),
            reconcilers,
            problems,
            ..FleetReportStatus::default()
        }
    }

    fn findings<'a>(&self, control: Control, names: impl Iterator<Item = &'a Arc<str>>) -> Vec<Finding> {
        let finding = |name: &Arc<str>| {
            let (object, _, headline) = self.headline(control, name)?;
            let headline = headline.filter(|headline| headline.is_warning)?;
            Some(Finding {
                subject: subject(&self.resource_of(control, name), object),
                reason: headline.reason,
                message: headline.message,
            })
        };
        names.filter_map(finding).collect()
    }
}

/// Rounded up.
fn quantity(bytes: u64) -> String {
    if bytes < 1 << 20 {
        format!("{}Ki", bytes.div_ceil(1 << 10))
    } else {
        format!("{}Mi", bytes.div_ceil(1 << 20))
    }
}

fn count<'a>(clusters: impl Iterator<Item = Option<&'a WorkloadClusterStatus>>) -> ClusterCounts {
    let (mut counts, none) = (ClusterCounts::default(), WorkloadClusterStatus::default());
    for WorkloadClusterStatus { conditions, report, .. } in clusters.map(|status| status.unwrap_or(&none)) {
        counts.total += 1;
        counts.connected += i64::from(Condition::holds(conditions, CONNECTED));
        *match report.compliance_state {
            Some(Compliance::Compliant) => &mut counts.compliant,
            Some(Compliance::NonCompliant) => &mut counts.non_compliant,
            Some(Compliance::Pending) => &mut counts.pending,
            Some(Compliance::Suspended) => &mut counts.suspended,
            Some(Compliance::Unknown) | None => &mut counts.unknown,
        } += 1;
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
