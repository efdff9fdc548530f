//! The status of a Delivery.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use serde_json::{Map, Value};
use spokesync_api::{
    ClusterCompliance, Compliance, ComponentStatus, Condition, DeliveryStatus, DeliverySummary, Reason,
    RevisionCount, RolloutStatus, UnitState,
    names::{CAVEAT, ClusterName},
};
use spokesync_render::render::Wait;
use spokesync_runtime::abbreviate;

use super::outlook::Outlook;
use crate::deliver::{Line, Part, Plan, Presence, Renders, Site, title};

const MAX_CLUSTERS: usize = 100;
const MAX_REVISIONS: usize = 10;

/// `Ready`, and `Reconciling` or `Stalled` if that holds, as kstatus reads them.
pub fn conditions(
    outlook: &Outlook,
    is_stalled: bool,
    stored: &[Condition],
    now: Timestamp,
) -> Vec<Condition> {
    let is_ready = outlook.state == UnitState::Ready;
    let condition = |name, holds| Condition {
        reason: outlook.reason.clone(),
        ..spokesync_api::Verdict::new(name, holds, Reason::None, abbreviate(&outlook.message, 1200))
            .into_condition(stored, now)
    };
    let is_at_rest = is_ready || matches!(outlook.reason, Reason::Suspended | Reason::DryRunPassed);
    let more = (!is_at_rest).then(|| condition(if is_stalled { "Stalled" } else { "Reconciling" }, true));
    [condition("Ready", is_ready)].into_iter().chain(more).collect()
}

pub struct Facts<'a> {
    pub plan: &'a Plan,
    pub sites: Vec<(&'a ClusterName, &'a Site)>,
    pub renders: &'a Renders,
    /// The key of what depends on this one, while that is being deleted.
    pub dependant: Option<&'a str>,
    pub rollout: Option<&'a RolloutStatus>,
}

impl Facts<'_> {
    fn compliance(&self, site: &Site) -> (Compliance, Outlook) {
        // What waits for another component says less than that one does.
        let is_secondary = |line: &Line| {
            matches!(
                line.outlook.reason,
                Reason::DependencyNotReady | Reason::SiblingFailed | Reason::StoppedByConflict
            )
        };
        let is_suspended = |line: &Line| {
            self.plan
                .parts
                .iter()
                .zip(&self.plan.spec.components)
                .any(|(part, spec)| part.id == line.id && spec.suspend)
        };
        let active = site.lines.iter().filter(|line| !is_suspended(line));
        let worst = active
            .min_by_key(|line| {
                (line.outlook.state == UnitState::Ready, is_secondary(line), line.outlook.state)
            })
            .map(|line| {
                let name = line.id.as_component().map_or("", |(_, name)| name);
                Outlook { message: format!("{name}: {}", line.outlook.message), ..line.outlook.clone() }
            });
        match worst {
            _ if site.is_suspended => {
                (Compliance::Suspended, Outlook::pending(Reason::Suspended, "the cluster is suspended"))
            }
            _ if self.plan.spec.suspend => {
                (Compliance::Suspended, Outlook::pending(Reason::Suspended, "the Delivery is suspended"))
            }
            None if !site.lines.is_empty() => {
                (Compliance::Suspended, Outlook::pending(Reason::Suspended, "all components are suspended"))
            }
            _ if !site.is_connected => {
                (Compliance::Unknown, Outlook::pending(Reason::Disconnected, "its agent is not connected"))
            }
            Some(worst) if worst.state == UnitState::Ready => {
                let remark = site
                    .lines
                    .iter()
                    .map(|line| &line.outlook)
                    .find(|own| own.reason == Reason::RemovalWaits);
                (
                    Compliance::Compliant,
                    remark.cloned().unwrap_or(Outlook::new(UnitState::Ready, Reason::None, "")),
                )
            }
            Some(worst) if worst.state == UnitState::Failed => (Compliance::NonCompliant, worst),
            worst => (
                Compliance::Pending,
                worst.or(self.plan.fault()).unwrap_or(Outlook::pending(Reason::Pending, "")),
            ),
        }
    }

    /// Without its generation, its inputs and `lastHandledReconcileAt`.
    pub fn status(&self, stored: &DeliveryStatus, now: Timestamp) -> DeliveryStatus {
        let (mut summary, mut clusters) = (DeliverySummary::default(), Vec::new());
        for (name, site) in &self.sites {
            let (state, outlook) = self.compliance(site);
            let counter = match (site.presence, state) {
                (Presence::Retained, _) => &mut summary.retained,
                (_, Compliance::Compliant) => &mut summary.compliant,
                (_, Compliance::NonCompliant) => &mut summary.non_compliant,
                (_, Compliance::Pending) => &mut summary.pending,
                (_, Compliance::Suspended) => &mut summary.suspended,
                (_, Compliance::Unknown) => &mut summary.unknown,
            };
            *counter += i64::from(site.presence != Presence::Leaving);
            summary.selected += i64::from(site.presence == Presence::Selected);
            summary.removing += i64::from(site.is_connected && site.is_removing);
            let counts = if self.plan.is_deleting {
                site.holds_finalizer
            } else {
                site.presence == Presence::Selected
            };
            clusters.extend(counts.then_some((name.as_str(), state, outlook)));
        }
        clusters.sort_by_key(|(_, state, outlook)| (state.rank(), outlook.reason.is_none()));
        let (compliance, mut outlook) = self.total(&summary, clusters.first());
        let caveat = self.caveats().filter(|_| compliance == Compliance::Compliant).map(|caveats| {
            outlook.message += &format!(", but {caveats}");
            let verdict = spokesync_api::Verdict::new(CAVEAT, true, Reason::MayDiffer, caveats);
            verdict.into_condition(&stored.conditions, now)
        });
        let earlier =
            BTreeMap::from_iter(stored.clusters.iter().map(|cluster| (cluster.name.as_str(), cluster)));
        let listed = |(name, state, outlook): (&str, Compliance, Outlook)| ClusterCompliance {
            name: name.into(),
            compliance_state: state,
            reason: outlook.reason,
            message: abbreviate(&outlook.message, 600),
            last_transition_time: earlier
                .get(name)
                .filter(|earlier| earlier.compliance_state == state)
                .map_or(Time(now), |earlier| earlier.last_transition_time.clone()),
        };
        DeliveryStatus {
            conditions: conditions(
                &outlook,
                self.plan.fault().is_some_and(|fault| fault.state == UnitState::Failed)
                    || self.stopped_rollout().is_some(),
                &stored.conditions,
                now,
            )
            .into_iter()
            .chain(caveat)
            .collect(),
            compliance_state: Some(compliance),
            summary,
            components: self.plan.parts.iter().map(|part| self.component(part)).collect(),
            clusters: clusters.into_iter().take(MAX_CLUSTERS).map(listed).collect(),

            rollout: self.rollout.cloned(),
            ..DeliveryStatus::default()
        }
    }

    /// What an instance's `statusFrom` comes to. `None` while that is not known.
    pub fn status_fields(&self) -> Option<Map<String, Value>> {
        let mut selected = self.sites.iter().filter(|(_, site)| site.presence == Presence::Selected);
        let (Some((_, site)), None) = (selected.next(), selected.next()) else { return Some(Map::new()) };
        let rendered = self.renders.result(site.lines.first()?.slot?.1)?.as_ref().ok()?;
        (!matches!(rendered.wait, Some((_, Wait::Unread)))).then(|| rendered.status.values.clone())
    }

    /// Why some field of `statusFrom` cannot be evaluated, on any cluster.
    pub fn status_error(&self) -> Option<String> {
        let slots = self.sites.iter().flat_map(|(_, site)| site.slots());
        slots
            .filter_map(|slot| self.renders.result(slot)?.as_ref().ok()?.status.error.as_ref())
            .min()
            .cloned()
    }

    /// One that is undecided may be about to start again.
    fn stopped_rollout(&self) -> Option<Outlook> {
        self.rollout.filter(|rollout| !rollout.undecided).and_then(Outlook::of_stopped_rollout)
    }

    /// Why clusters that are compliant may yet differ from what is in the repository.
    fn caveats(&self) -> Option<String> {
        let components = self.plan.spec.components.iter().filter(|component| component.suspend);
        let sources = self.plan.parts.iter().flat_map(|part| &part.suspended_source);
        let lines = self
            .sites
            .iter()
            .filter(|(_, site)| site.presence == Presence::Selected)
            .flat_map(|(name, site)| site.lines.iter().map(move |line| (name, &line.outlook)));
        let remarks = lines.filter(|(_, outlook)| {
            matches!(outlook.reason, Reason::RemovalWaits | Reason::CertificateExpires)
        });
        let withheld = self
            .sites
            .iter()
            .find(|(_, site)| site.lines.iter().any(|line| line.outlook.reason == Reason::TenantsCluster));
        let caveats = [
            withheld.map(|(cluster, _)| {
                format!("a tenant has enrolled {cluster}, which gets no change and keeps what it has")
            }),
            components.map(|component| format!("component {} is suspended", component.name)).next(),
            sources.map(|name| format!("Source {name} is suspended")).next(),
            remarks
                .map(|(cluster, outlook)| format!("on {cluster}, {}", abbreviate(&outlook.message, 600)))
                .next(),
        ];
        caveats.into_iter().flatten().reduce(|all, next| format!("{all}; {next}"))
    }

    fn total(
        &self,
        summary: &DeliverySummary,
        worst: Option<&(&str, Compliance, Outlook)>,
    ) -> (Compliance, Outlook) {
        let plan = self.plan;
        let progress = format!("{} of {} clusters are compliant", summary.compliant, summary.selected);
        let on = |(cluster, _, outlook): &(&str, Compliance, Outlook)| {
            format!("on {cluster}, {}", outlook.message)
        };
        // It fails for every cluster, whether or not one is connected to show it.
        let active = plan.parts.iter().zip(&plan.spec.components).filter(|(_, component)| !component.suspend);
        let mut failures =
            active.filter_map(|(part, _)| part.recipe.as_ref().err().or(part.fetch_trouble.as_ref()));
        match (
            plan.fault()
                .or_else(|| failures.find(|outlook| outlook.state == UnitState::Failed).cloned())
                .or_else(|| self.stopped_rollout()),
            worst,
        ) {
            (Some(failure), _) if plan.is_unreadable => (Compliance::NonCompliant, failure),
            _ if plan.spec.suspend && !(plan.is_deleting && plan.orphans()) => {
                let message = if plan.is_deleting {
                    "it is deleted once it is resumed, or has deletionPolicy Orphan"
                } else {
                    "it has spec.suspend"
                };
                (Compliance::Suspended, Outlook::pending(Reason::Suspended, message))
            }
            _ if plan.is_deleting => {
                let cause =
                    self.dependant.map(|key| format!("{} depends on it", title(key))).or(worst.map(on));
                (
                    Compliance::Pending,
                    Outlook::new(UnitState::Deleting, Reason::Deleting, cause.unwrap_or_default()),
                )
            }
            (Some(failure), _) => (Compliance::NonCompliant, failure),
            (_, None) => {
                (Compliance::Pending, Outlook::pending(Reason::NoClustersSelected, "it selects no cluster"))
            }
            (_, Some((_, Compliance::Compliant | Compliance::Suspended, _))) if summary.compliant > 0 => {
                (Compliance::Compliant, Outlook::new(UnitState::Ready, Reason::Compliant, progress))
            }
            (_, Some(worst @ (_, state, outlook))) => {
                let state = if *state == Compliance::Suspended { Compliance::Pending } else { *state };
                (state, Outlook { message: format!("{progress}; {}", on(worst)), ..outlook.clone() })
            }
        }
    }

    fn component(&self, Part { id, route, .. }: &Part) -> ComponentStatus {
        let lines = self
            .sites
            .iter()
            .filter_map(|(_, site)| Some((site, site.lines.iter().find(|line| line.id == *id)?)));
        let (mut ready_clusters, mut revisions, mut slots) = (0, BTreeMap::<_, i64>::new(), BTreeSet::new());
        for (site, line) in lines {
            ready_clusters +=
                i64::from(site.presence == Presence::Selected && line.outlook.state == UnitState::Ready);
            line.running_revision
                .iter()
                .filter(|revision| !revision.is_empty())
                .for_each(|revision| *revisions.entry(revision).or_default() += 1);
            slots.extend(line.slot.map(|(_, slot)| slot));
        }
        let warnings = slots
            .into_iter()
            .filter_map(|slot| self.renders.result(slot)?.as_ref().ok())
            .flat_map(|rendered| &rendered.warnings);
        let revisions = revisions
            .into_iter()
            .map(|(revision, clusters)| RevisionCount { revision: revision.clone(), clusters });
        ComponentStatus {
            name: id.as_component().map_or("", |(_, name)| name).into(),
            ready_clusters,
            available_upgrades: route.iter().flat_map(|route| route.available_upgrades.clone()).collect(),
            revisions: revisions.take(MAX_REVISIONS).collect(),
            warnings: BTreeSet::from_iter(warnings).into_iter().take(10).cloned().collect(),
        }
    }
}
