//! From policies, Deliveries and their clusters' reports to the gate, and from what it has stored back to the
//! clusters.

use std::time::Duration;

use spokesync_api::{BindingPolicySpec, BindingStatus, RolloutStatus, names::ClusterName};
use spokesync_proto::{Digest, Unit, UnitId, wire::unit_report::Reversion};
use spokesync_runtime::Labels;

use super::{Hub, WriteKey, records::Record};
use crate::{
    BindingName,
    deliver::{Key, Presence, Target},
    fleet::{Link, Member, UnitReport},
    rollout::{
        Candidate, Clearance, Occasion, Strategy, Turn, decide, differences, fingerprint, joint_digest,
        suspended, undecided,
    },
    status::outlook::Outlook,
};

/// How long a cluster that has just come, or has just been selected, may take to say what it has.
const TIME_TO_REPORT: Duration = Duration::from_secs(30);
/// Timers count elapsed time, and the gate reads the clock, which can be set.
const LONGEST_SLEEP: Duration = Duration::from_secs(300);

/// An owner with a rollout.
struct Subject<'a> {
    strategy: &'a Strategy,
    stored: Option<&'a RolloutStatus>,
    request: String,
    /// `None` while they cannot be had.
    inputs: Option<Digest>,
    /// In the order of their names.
    clusters: Vec<Destination<'a>>,
}

struct Destination<'a> {
    name: &'a ClusterName,
    units: Vec<&'a UnitId>,
    target: Target,
    is_en_route: bool,
    /// What else keeps the owner from changing there.
    obstacle: Option<&'static str>,
}

/// The next status, and when to look again.
type Review = (Option<RolloutStatus>, Option<Duration>);

impl Record<BindingPolicySpec, BindingStatus> {
    /// `None` if it has no rollout.
    pub(super) fn clearance<'a>(&'a self, salt: &'a str) -> Option<Clearance<'a>> {
        self.spec.as_ref().ok()?.rollout.as_ref()?;
        Some(Clearance { stored: self.stored_rollout(), salt })
    }

    fn stored_rollout(&self) -> Option<&RolloutStatus> {
        self.status.as_ref()?.rollout.as_ref()
    }
}

impl Hub {
    pub(super) fn policy_clearance(&self, name: &str) -> Option<Clearance<'_>> {
        self.policies.get(name)?.clearance(&self.settings.hub_id)
    }

    pub(super) fn delivery_clearance(&self, key: &str) -> Option<Clearance<'_>> {
        self.deliveries.plans.get(key).filter(|plan| !plan.spec.dry_run)?.spec.rollout.as_ref()?;
        Some(Clearance { stored: self.stored_delivery_rollout(key), salt: &self.settings.hub_id })
    }

    fn stored_delivery_rollout(&self, key: &str) -> Option<&RolloutStatus> {
        self.stored(key)?.status?.rollout.as_ref()
    }

    pub(super) fn has_rollout(&self, key: &WriteKey) -> bool {
        match key {
            WriteKey::Policy(name) => self.policy_clearance(name).is_some(),
            WriteKey::Delivery(key) => self.delivery_clearance(key).is_some(),
            _ => false,
        }
    }

    /// Returns the clusters for which the owner's gate may have moved; `None` if that can be any.
    fn follow_clearance(
        &mut self,
        owner: WriteKey,
        clearance: Option<Option<RolloutStatus>>,
    ) -> Option<Vec<ClusterName>> {
        let earlier = self.clearances.remove(&owner);
        let changed = match (&earlier, &clearance) {
            (Some(earlier), Some(stored)) => differences(earlier.as_ref(), stored.as_ref()),
            (None, None) => Some(Vec::new()),
            _ => None,
        };
        self.clearances.extend(clearance.map(|stored| (owner, stored)));
        changed
    }

    pub(super) fn follow_policy_rollout(&mut self, name: &BindingName) {
        let clearance = self.policy_clearance(name).map(|clearance| clearance.stored.cloned());
        let changed = self.follow_clearance(WriteKey::Policy(name.clone()), clearance);
        let all =
            || self.resolver.placement(name).into_iter().flat_map(|placement| placement.destinations.clone());
        self.pending.pictures.extend(changed.unwrap_or_else(|| all().collect()));
    }

    pub(super) fn follow_delivery_rollout(&mut self, key: &Key) {
        let clearance = self.delivery_clearance(key).map(|clearance| clearance.stored.cloned());
        let changed = self.follow_clearance(WriteKey::Delivery(key.clone()), clearance);
        let awaiting = self.deliveries.sites_of(key).filter(|(_, site)| site.awaits_completion);
        self.pending.sites.extend(awaiting.map(|(cluster, _)| (key.clone(), cluster.clone())));
        let all = || self.deliveries.sites_of(key).map(|(cluster, _)| cluster.clone()).collect();
        self.pending
            .sites
            .extend(changed.unwrap_or_else(all).into_iter().map(|cluster| (key.clone(), cluster)));
    }

    /// What the policy's `status.rollout` is to be.
    pub(super) fn review_policy_rollout(&mut self, name: &BindingName) -> Option<RolloutStatus> {
        let policy = self.policies.get(name)?;
        let stored = policy.stored_rollout();
        if policy.spec.as_ref().is_ok_and(|spec| spec.rollout.is_none()) {
            return None;
        }
        let subject = || {
            let unit = self.units.get(name)?;
            let destination = |cluster| Destination {
                name: cluster,
                units: vec![&unit.id],
                target: (unit.directive(cluster).unit.as_ref().map(Unit::digest))
                    .map_or(Target::Failed, Target::Known),
                is_en_route: false,
                obstacle: None,
            };
            Some(Subject {
                strategy: self.strategies.get(name)?,
                stored,
                request: policy.reconcile_at(),
                inputs: (!unit.on_hold).then(|| unit.digest()),
                clusters: self.resolver.placement(name)?.destinations.iter().map(destination).collect(),
            })
        };
        let review = subject().map_or_else(|| (stored.map(undecided), None), |subject| self.review(subject));
        self.conclude(WriteKey::Policy(name.clone()), review)
    }

    /// What the Delivery's `status.rollout` is to be.
    pub(super) fn review_delivery_rollout(&mut self, key: &Key) -> Option<RolloutStatus> {
        let (plan, request) = (self.deliveries.plans.get(key)?, self.stored(key)?.request);
        let stored = self.stored_delivery_rollout(key);
        if plan.spec.rollout.is_none() && !plan.is_unreadable {
            return None;
        }
        let strategy = match &plan.strategy {
            _ if plan.fault().is_some() || plan.spec.dry_run || plan.is_deleting => {
                return stored.map(undecided);
            }
            _ if plan.spec.suspend => return stored.map(suspended),
            strategy => strategy.as_ref()?,
        };
        let sites = self.deliveries.sites_of(key).filter(|(_, site)| site.presence == Presence::Selected);
        let active = Vec::from_iter(plan.parts.iter().map(|part| &part.id).filter(|id| !plan.suspends(id)));
        let clusters = sites.map(|(name, site)| Destination {
            name,
            units: active.iter().copied().chain(&site.retiring).collect(),
            target: site.target,
            is_en_route: site.is_en_route,
            obstacle: site.lacks_a_dependency.then_some("waits for a Delivery that this one depends on"),
        });
        let review = self.review(Subject {
            strategy,
            stored,
            request,
            inputs: plan.revision(),
            clusters: clusters.collect(),
        });
        self.conclude(WriteKey::Delivery(key.clone()), review)
    }

    fn conclude(&mut self, owner: WriteKey, (status, pause): Review) -> Option<RolloutStatus> {
        if let Some(pause) = pause {
            self.pacer.mark(owner, self.now.instant + pause.min(LONGEST_SLEEP));
        }
        status
    }

    fn review(&self, Subject { strategy, stored, request, inputs, clusters }: Subject<'_>) -> Review {
        let (now, salt) = (self.now.wall, &self.settings.hub_id);
        let closed_until = strategy.closed_until(now);
        let mut candidates = Vec::with_capacity(clusters.len());
        for destination in &clusters {
            let Some((member, labels)) =
                self.fleet.members.get(destination.name).zip(self.labels_of(destination.name))
            else {
                continue;
            };
            let candidate = self.candidate(destination, member, strategy, labels, closed_until(labels));
            // After a restart, a cluster that is about to come back must be neither skipped nor failed.
            if destination.target == Target::Pending || self.in_grace() && candidate.turn == Turn::Unheard {
                return (stored.map(undecided), Some(Duration::from_secs(1)));
            }
            candidates.push(candidate);
        }
        let revision = inputs.map(|inputs| fingerprint(inputs, salt));
        let (revision, clusters) = (revision.as_deref(), &candidates);
        let decision = decide(stored, &Occasion { strategy, revision, request: &request, clusters, now });
        let pause = decision.review_at.map(|at| at.duration_since(now).unsigned_abs());
        let unheard =
            clusters.iter().any(|cluster| cluster.turn == Turn::Unheard).then_some(Duration::from_secs(1));
        (Some(decision.status), pause.into_iter().chain(unheard).min())
    }

    fn candidate<'a>(
        &self,
        Destination { name, units, target, is_en_route, obstacle }: &Destination<'a>,
        member: &Member,
        strategy: &Strategy,
        labels: &Labels,
        closed_until: Option<jiff::Timestamp>,
    ) -> Candidate<'a> {
        let salt = &self.settings.hub_id;
        let reports: Option<Vec<&UnitReport>> = units.iter().map(|id| member.units.get(*id)).collect();
        let is_connected = member.link == Link::Connected;
        let fresh =
            reports.as_ref().filter(|reports| is_connected && reports.iter().all(|report| report.is_fresh));
        let ailing = fresh.and_then(|reports| reports.iter().copied().find(|report| !report.is_well()));
        let content =
            reports.as_ref().map(|reports| joint_digest(reports.iter().map(|report| report.digest)));
        let is_new = member.moved_at.is_some_and(|moved| self.now.instant < moved + TIME_TO_REPORT);
        let away = match target {
            _ if !is_connected => Some("is not connected"),
            _ if self.is_suspended(name) || member.suspended_at_home => Some("is suspended"),
            Target::Known(_) => *obstacle,
            _ => Some("has no content, for an error on the hub"),
        };
        let turn = match (away, closed_until) {
            _ if member.link == Link::Expected || is_connected && is_new && fresh.is_none() => Turn::Unheard,
            _ if is_connected && is_new && *target == Target::AwaitsFacts => Turn::Unheard,
            (Some(why), _) => Turn::Away(why),
            // A cluster that has nothing yet has nothing to disturb.
            (_, Some(opening)) if content != Some(Digest::default()) => Turn::ClosedUntil(opening),
            _ if ailing.is_some_and(UnitReport::is_unhealthy) => Turn::Unhealthy,
            _ => Turn::Ready,
        };
        let times = fresh
            .and_then(|reports| reports.iter().map(|report| report.well_since).collect::<Option<Vec<_>>>());
        Candidate {
            name: name.as_str(),
            step: strategy.step_of(labels),
            lost_at: member
                .lost_at
                .filter(|_| fresh.is_none() && reports.iter().flatten().all(|report| report.is_well())),
            is_en_route: *is_en_route,
            target: target.digest().map(|target| fingerprint(target, salt)),
            content: content.map(|content| fingerprint(content, salt)),
            well_since: times.map(|times| times.into_iter().max().unwrap_or_default()),
            ailment: match ailing {
                Some(report) => Outlook::of_report(Some(report), true).message,
                None if is_connected => "it has not confirmed the revision".into(),
                None => "it is not connected".into(),
            },
            turn,
            reversion: reports
                .iter()
                .flatten()
                .map(|report| report.reversion)
                .max()
                .unwrap_or(Reversion::NotAsked),
        }
    }
}
