//! A decision under way: which clusters have had their turn, how that went, and who is next.

use std::{collections::BTreeMap, time::Duration};

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use spokesync_api::{
    Admission, AdmissionPhase as Phase, CheckProgress, Revision, RolloutState, RolloutStatus, StepProgress,
};
use spokesync_proto::wire::unit_report::Reversion;
use spokesync_runtime::abbreviate;

use super::{step::Verdict, strategy::Strategy, trials::Trial};

/// The most clusters that may be updating at once, and the most failures that are tolerated. There is a limit because
/// each of them is stored in the status.
pub const MAX_LISTED: usize = 1000;
const MAX_CAUSES: usize = 10;
/// How long a cluster has to reconnect if its link breaks after the progress deadline, while it is healthy and only has
/// to stay so for `minReadyDuration`.
const TIME_TO_RETURN: Duration = Duration::from_secs(30);
/// How long after the start of a turn a failed hook may still be one that failed before, and is about to run again.
const TIME_TO_RERUN: Duration = Duration::from_secs(5);

/// One of the owner's clusters, as a rollout's decision sees it. `target` and `content` are fingerprints.
#[derive(Clone)]
pub struct Candidate<'a> {
    pub name: &'a str,
    pub step: usize,
    /// The content that the cluster should have, or `None` if the hub cannot produce it.
    pub target: Option<String>,
    /// The target can change without an edit, because it is only one hop of an upgrade, or depends on what the cluster
    /// has.
    pub is_en_route: bool,
    /// The content that the cluster last reported.
    pub content: Option<String>,
    /// Since when the cluster has been connected, and healthy with `content`.
    pub healthy_since: Option<Timestamp>,
    /// When the cluster's link last broke, if its last reports were healthy and it has not renewed them since.
    pub lost_at: Option<Timestamp>,
    /// Why the cluster is not healthy.
    pub unhealthy_reason: String,
    pub eligibility: Eligibility,
    pub reversion: Reversion,
    /// The cluster is being given the last approved revision, so its `target` is not the rollout's.
    pub is_a_newcomer: bool,
    /// The cluster has nothing of the owner, or is a newcomer that is not done yet.
    pub lacks_content: bool,
    pub has_failed_hook: bool,
    /// The measurements that are under way on the cluster.
    pub trial: Option<&'a Trial>,
}

/// Whether a cluster can take its turn.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Eligibility {
    Ready,
    /// The cluster is unhealthy already, so the new revision cannot cost it any availability.
    Unhealthy,
    /// The cluster has only just connected or been selected, or is expected to reconnect. It is about to report what it
    /// has.
    Unheard,
    /// The cluster cannot take its turn, for this reason, and is skipped.
    Away(&'static str),
    /// The cluster is skipped until its maintenance window opens.
    ClosedUntil(Timestamp),
}

pub struct DecisionInput<'a> {
    pub strategy: &'a Strategy,
    /// The fingerprint of all that the targets are made from, apart from the clusters themselves. It is `None` while an
    /// error on the hub keeps that from being known.
    pub revision: Option<&'a str>,
    /// The value of the owner's `reconcile-at` annotation. A new value asks for a retry.
    pub request: &'a str,
    /// The owner's clusters, in the order of their names.
    pub clusters: &'a [Candidate<'a>],
    /// The owner's revisions, newest first.
    pub history: &'a [Revision],
    /// The revision that the targets are made from, or `None` while that is not in the history.
    pub in_effect: Option<&'a Revision>,
    pub now: Timestamp,
}

#[derive(Clone, Copy, PartialEq)]
pub enum ClusterProgress {
    Updated,
    Updating,
    Failed,
    Waiting,
    Skipped,
}

/// How one cluster's turn stands.
enum TurnResult {
    Open,
    Passed,
    Failed(String),
    /// The turn has run out, and its content is no longer wanted.
    Void,
}

/// A decision under way.
pub struct Decider<'a> {
    pub input: &'a DecisionInput<'a>,
    pub steps: Vec<Vec<&'a Candidate<'a>>>,
    pub admissions: BTreeMap<&'a str, Admission>,
    pub review_at: Option<Timestamp>,
    /// When each step that has a soak was done.
    finished_at: Vec<Option<Time>>,
    /// Until when the open step soaks, if it does.
    pub soaks_until: Option<Timestamp>,
    /// The clusters whose checks are to be measured.
    pub on_trial: Vec<&'a Candidate<'a>>,
}

fn after(start: Timestamp, duration: Duration) -> Timestamp {
    start.checked_add(duration).unwrap_or(Timestamp::MAX)
}

fn is_under_way(admission: &Admission) -> bool {
    matches!(admission.phase, Phase::Updating | Phase::Repairing)
}

impl Candidate<'_> {
    /// Whether the admission is for the content that the cluster should have at present, or `None` if that is not
    /// known.
    fn still_wants(&self, admission: &Admission) -> Option<bool> {
        let is_same = *self.target.as_ref()? == admission.content;
        // A rollback takes the cluster back to the first hop of its upgrade, which must not be taken for new content.
        let is_comparable = !(self.is_en_route && admission.phase == Phase::Failed);
        (is_same || is_comparable).then_some(is_same)
    }
}

impl<'a> Decider<'a> {
    pub fn new(input: &'a DecisionInput<'a>) -> Self {
        let mut steps = Vec::from_iter(input.strategy.step_names().map(|_| Vec::new()));
        for cluster in input.clusters {
            steps[cluster.step].push(cluster);
        }
        Self {
            input,
            finished_at: vec![None; steps.len()],
            steps,
            admissions: BTreeMap::new(),
            review_at: None,
            soaks_until: None,
            on_trial: Vec::new(),
        }
    }

    pub fn cluster(&self, name: &str) -> Option<&'a Candidate<'a>> {
        let clusters = self.input.clusters;
        clusters.get(clusters.binary_search_by_key(&name, |cluster| cluster.name).ok()?)
    }

    /// The current time in whole seconds, which is all that a status keeps. It is rounded up, so that no deadline is
    /// shortened.
    fn stamp(&self) -> Time {
        let now = self.input.now;
        Time(Timestamp::from_second(now.as_second() + i64::from(now.subsec_nanosecond() > 0)).unwrap_or(now))
    }

    /// Whether `time` has been reached. If it has not, the decision is to be reviewed by then.
    fn has_come(&mut self, time: Timestamp) -> bool {
        let is_ahead = self.input.now < time;
        if is_ahead && self.review_at.is_none_or(|review_at| time < review_at) {
            self.review_at = Some(time);
        }
        !is_ahead
    }

    /// Takes over the stored admissions that still count, and returns whether a rollback stays in force. Both depend on
    /// each cluster's content, so new inputs that change no content give a bad revision no second try.
    pub fn carry_over(&mut self, stored: &'a RolloutStatus) -> bool {
        let is_retry =
            stored.last_handled_reconcile_at != self.input.request && !self.input.request.is_empty();
        let has_same_inputs = self.input.revision.is_none_or(|revision| revision == stored.revision);
        let was_rolled_back = stored.state == RolloutState::RolledBack;
        // `decision::suspended` stores this combination. Nothing was applied during the suspension, which is no fault
        // of the revision, so the deadlines start again.
        let was_suspended = stored.undecided && stored.state == RolloutState::Paused;
        for (name, finished_at) in self.input.strategy.step_names().zip(&mut self.finished_at) {
            let step = stored.steps.iter().find(|step| step.name == name);
            *finished_at = step.and_then(|step| step.finished_at.clone());
        }
        let mut has_other_content = false;
        for admission in &stored.admissions {
            let cluster = self.cluster(&admission.cluster);
            let is_wanted = cluster.and_then(|cluster| cluster.still_wants(admission));
            let is_current = is_wanted.unwrap_or(has_same_inputs);
            let counts = match admission.phase {
                // With no known target, nothing shows that the failed content has changed. Only a retry drops the
                // failure of a cluster that stays away.
                Phase::Failed if cluster.is_some_and(|cluster| cluster.target.is_none()) => !is_retry,
                // Taking a cluster out of the selection does not make the revision good.
                Phase::Failed => is_current && (cluster.is_some() || !is_retry),
                // Other content may already have been on its way to the cluster when it succeeded.
                Phase::Succeeded => {
                    let has_moved_on = |cluster: &Candidate<'_>| {
                        cluster.content.as_ref().is_some_and(|content| *content != admission.content)
                    };
                    // A success during an undo has passed no check.
                    let is_checked = |cluster: &&Candidate<'_>| {
                        self.input.strategy.steps[cluster.step].verdict(&admission.checks) == Verdict::Passed
                    };
                    is_current
                        && cluster
                            .filter(is_checked)
                            .is_some_and(|cluster| was_rolled_back || !has_moved_on(cluster))
                }
                // A cluster whose target changes while it updates still counts against `maxUnavailable`. Otherwise each
                // edit could break one more cluster.
                Phase::Updating | Phase::Repairing => cluster.is_some(),
            };
            has_other_content |= admission.phase == Phase::Failed && is_wanted == Some(false);
            let mut carried = admission.clone();
            // A cluster that has failed a check looks healthy, and must not pass for that if its content is wanted
            // again.
            let stays_suspect = !counts && !admission.failed_check.is_empty() && cluster.is_some();
            if stays_suspect || is_retry && admission.phase == Phase::Failed {
                carried.phase = if stays_suspect { Phase::Repairing } else { Phase::Updating };
                carried.cause.clear();
                carried.checks.clear();
                carried.failed_check.clear();
                carried.since = self.stamp();
            } else if was_suspended && is_under_way(admission) {
                carried.since = self.stamp();
            }
            if counts || stays_suspect {
                self.admissions.insert(admission.cluster.as_str(), carried);
            }
        }
        let stands = was_rolled_back && !has_other_content && self.failures().next().is_some();
        if was_rolled_back && !stands {
            self.start_again();
        }
        stands
    }

    /// Starts the rollout again after a rollback. A cluster that failed or could not go back, and that still has its
    /// target content, is admitted again so that its health is judged anew.
    fn start_again(&mut self) {
        let failed = std::mem::take(&mut self.admissions);
        for cluster in self.input.clusters {
            let is_suspect = failed.contains_key(cluster.name) || cluster.reversion == Reversion::Impossible;
            if is_suspect
                && cluster.content == cluster.target
                && let Some(target) = cluster.target.as_ref()
            {
                self.record(cluster, target, Phase::Updating);
            }
        }
    }

    fn deadline(&self, cluster: &Candidate<'_>, admission: &Admission) -> Timestamp {
        let Strategy { deadline, min_ready, .. } = *self.input.strategy;
        let deadline = after(admission.since.0, deadline);
        let is_excused = |lost: &Timestamp| (deadline..after(deadline, min_ready)).contains(lost);
        cluster.lost_at.filter(is_excused).map_or(deadline, |lost| after(lost, TIME_TO_RETURN))
    }

    fn has_proved_healthy(&mut self, cluster: &Candidate<'_>, content: &str) -> Option<bool> {
        if cluster.content.as_deref() != Some(content) {
            return None;
        }
        let since = cluster.healthy_since?;
        Some(self.has_come(after(since, self.input.strategy.min_ready)))
    }

    pub fn judge(&mut self) {
        let mut causes = self.failures().filter(|failure| !failure.cause.is_empty()).count();
        let mut passed = Vec::new();
        for (name, mut admission) in std::mem::take(&mut self.admissions) {
            if admission.phase != Phase::Succeeded
                && admission.failed_check.is_empty()
                && let Some(cluster) = self.cluster(name)
            {
                match self.judge_turn(cluster, &mut admission) {
                    TurnResult::Open => {}
                    TurnResult::Void => continue,
                    TurnResult::Passed => {
                        passed.push((cluster, admission.checks));
                        continue;
                    }
                    TurnResult::Failed(cause) => {
                        admission.phase = Phase::Failed;
                        admission.cause = abbreviate(if causes < MAX_CAUSES { &cause } else { "" }, 400);
                        causes += 1;
                    }
                }
            }
            self.admissions.insert(name, admission);
        }
        // On a step with checks, only a turn that has passed them proves anything.
        let has_checks = |cluster: &Candidate<'_>| self.input.strategy.steps[cluster.step].has_checks();
        passed.retain(|(cluster, _)| has_checks(cluster));
        let unchecked = self.input.clusters.iter().filter(|cluster| !has_checks(cluster));
        passed.extend(unchecked.map(|cluster| (cluster, Vec::new())));
        let mut has_success = Vec::from_iter((0..self.steps.len()).map(|step| self.has_success(step)));
        for (cluster, checks) in passed {
            has_success[cluster.step] = has_success[cluster.step] || self.note_success(cluster, checks);
        }
    }

    fn judge_turn(&mut self, cluster: &'a Candidate<'a>, admission: &mut Admission) -> TurnResult {
        let rules = &self.input.strategy.steps[cluster.step];
        let is_overtaken = cluster.still_wants(admission) == Some(false);
        let has_it = cluster.content.as_ref() == Some(&admission.content);
        let trial = cluster.trial.filter(|trial| trial.is_of(admission));
        if let Some(trial) = trial {
            admission.checks.clone_from(&trial.progress);
        }
        let verdict = rules.verdict(&admission.checks);
        if let Verdict::Failed(check) = verdict
            && !is_overtaken
        {
            admission.failed_check = check.into();
            let cause = trial.and_then(|trial| trial.causes.get(check)).map_or("", String::as_str);
            return TurnResult::Failed(format!("check {check} has failed: {cause}"));
        }
        match self.has_proved_healthy(cluster, &admission.content) {
            Some(true) if verdict == Verdict::Passed => TurnResult::Passed,
            Some(true) if !is_overtaken => {
                self.on_trial.push(cluster);
                TurnResult::Open
            }
            Some(_) => TurnResult::Open,
            None if !is_under_way(admission) => TurnResult::Open,
            None if has_it
                && !is_overtaken
                && cluster.has_failed_hook
                && let Some((check, _)) = rules.tests.first()
                && self.has_come(after(admission.since.0, TIME_TO_RERUN)) =>
            {
                TurnResult::Failed(format!("check {check} has failed: {}", cluster.unhealthy_reason))
            }
            None if !self.has_come(self.deadline(cluster, admission)) => TurnResult::Open,
            None if is_overtaken => TurnResult::Void,
            None if has_it || matches!(cluster.eligibility, Eligibility::Away(_)) => {
                TurnResult::Failed(cluster.unhealthy_reason.clone())
            }
            None => TurnResult::Failed("it has not confirmed the revision".into()),
        }
    }

    /// Records the cluster as its step's success if it has proved healthy with its target, and returns whether it has.
    /// The success is stored because that cluster may be gone when a later decision looks for one.
    fn note_success(&mut self, cluster: &'a Candidate<'a>, checks: Vec<CheckProgress>) -> bool {
        if !self.admissions.contains_key(cluster.name)
            && let Some(target) = &cluster.target
            && self.has_proved_healthy(cluster, target) == Some(true)
        {
            self.record(cluster, target, Phase::Succeeded);
            self.admissions.entry(cluster.name).and_modify(|success| success.checks = checks);
            return true;
        }
        false
    }

    fn record(&mut self, cluster: &'a Candidate<'a>, content: &str, phase: Phase) {
        let since = self.stamp();
        let cause = String::new();
        // What a cluster has from a turn that is still under way has yet to prove itself.
        let is_proven = cluster.healthy_since.is_some() && !self.admissions.contains_key(cluster.name);
        let healthy_content =
            cluster.content.clone().filter(|own| is_proven && own != content).unwrap_or_default();
        let admission = Admission {
            cluster: cluster.name.into(),
            content: content.into(),
            since,
            phase,
            healthy_content,
            cause,
            checks: Vec::new(),
            failed_check: String::new(),
        };
        self.admissions.insert(cluster.name, admission);
    }

    fn phase(&self, cluster: &Candidate<'_>) -> Option<Phase> {
        self.admissions.get(cluster.name).map(|admission| admission.phase)
    }

    pub fn has_success(&self, step: usize) -> bool {
        self.steps[step].iter().any(|cluster| self.phase(cluster) == Some(Phase::Succeeded))
    }

    pub fn failures(&self) -> impl Iterator<Item = &Admission> {
        self.admissions.values().filter(|admission| admission.phase == Phase::Failed)
    }

    pub fn place(&self, cluster: &Candidate<'_>) -> ClusterProgress {
        let has_target = cluster.target.is_some() && cluster.content == cluster.target;
        match (self.phase(cluster), cluster.eligibility) {
            (Some(Phase::Failed), _) => ClusterProgress::Failed,
            (Some(Phase::Updating | Phase::Repairing), _) => ClusterProgress::Updating,
            (Some(Phase::Succeeded), _) => ClusterProgress::Updated,
            _ if has_target => ClusterProgress::Updated,
            (None, Eligibility::Away(_) | Eligibility::ClosedUntil(_)) => ClusterProgress::Skipped,
            (None, _) => ClusterProgress::Waiting,
        }
    }

    fn has_any(&self, step: usize, places: &[ClusterProgress]) -> bool {
        self.steps[step].iter().any(|cluster| places.contains(&self.place(cluster)))
    }

    fn is_busy(&self, step: usize) -> bool {
        self.has_any(step, &[ClusterProgress::Updating, ClusterProgress::Waiting])
    }

    fn has_too_many_failures(&self) -> bool {
        self.failures().count()
            > self.input.strategy.max_failures.of(self.input.clusters.len()).min(MAX_LISTED)
    }

    /// The index of the first step that is not done, or `None` if all are.
    pub fn open_step(&mut self) -> Option<usize> {
        for cluster in self.input.clusters {
            if let (ClusterProgress::Skipped, Eligibility::ClosedUntil(opening)) =
                (self.place(cluster), cluster.eligibility)
            {
                self.has_come(opening);
            }
        }
        let unfinished = [
            ClusterProgress::Updating,
            ClusterProgress::Failed,
            ClusterProgress::Waiting,
            ClusterProgress::Skipped,
        ];
        // Steps after the last unfinished one need no success: their clusters all have the revision already, so there
        // is none left to protect.
        let last = (0..self.steps.len()).rfind(|step| self.has_any(*step, &unfinished));
        let mut open_step = None;
        for step in 0..self.steps.len() {
            let soak = self.input.strategy.steps[step].soak;
            let is_needed = open_step.is_none() && last.is_some_and(|last| step <= last);
            let must_soak =
                is_needed && !soak.is_zero() && last != Some(step) && !self.steps[step].is_empty();
            let is_undone = self.is_busy(step) || !self.steps[step].is_empty() && !self.has_success(step);
            if is_undone || soak.is_zero() {
                self.finished_at[step] = None;
            } else if self.finished_at[step].is_none() {
                self.finished_at[step] = Some(self.stamp());
            }
            if is_needed && is_undone {
                open_step = Some(step);
            } else if must_soak && let Some(Time(finished)) = self.finished_at[step] {
                let end = after(finished, soak);
                if !self.has_come(end) {
                    self.soaks_until = Some(end);
                    open_step = Some(step);
                }
            }
        }
        let failing = || {
            (0..self.steps.len()).find(|step| self.has_any(*step, &[ClusterProgress::Failed])).unwrap_or(0)
        };
        open_step.or_else(|| self.has_too_many_failures().then(failing))
    }

    pub fn must_stop(&self, step: usize) -> bool {
        let has_only_failures = self.has_any(step, &[ClusterProgress::Failed])
            && !self.is_busy(step)
            && !self.has_any(step, &[ClusterProgress::Updated]);
        !self.input.strategy.is_undo && (self.has_too_many_failures() || has_only_failures)
    }

    pub fn admit(&mut self, step: usize) {
        let clusters = self.steps[step].clone();
        let used = clusters.iter().filter(|cluster| self.phase(cluster) == Some(Phase::Updating)).count();
        let mut budget = self.input.strategy.max_unavailable.of(clusters.len()).max(1).saturating_sub(used);
        let under_way = self.admissions.values().filter(|admission| is_under_way(admission)).count();
        let mut room = MAX_LISTED.saturating_sub(under_way);
        let is_approved = self.is_approved(step);
        let has_checks = self.input.strategy.steps[step].has_checks();
        // Without a success the step would wait for ever. During a soak, a cluster that falls ill is judged again.
        let has_success = self.has_success(step);
        let is_soaking = self.soaks_until.is_some();
        let mut needs_a_trial = has_checks && !has_success && !self.is_busy(step);
        for cluster in clusters {
            let Some(target) = &cluster.target else { continue };
            if cluster.is_a_newcomer || !is_approved && cluster.content != cluster.target {
                continue;
            }
            let overtaken =
                self.admissions.get(cluster.name).filter(|admission| admission.content != *target);
            let phase = match (overtaken, self.place(cluster), cluster.eligibility) {
                (_, _, Eligibility::Away(_) | Eligibility::ClosedUntil(_)) => continue,
                (Some(admission), ..) => {
                    room += 1;
                    admission.phase
                }
                (None, ClusterProgress::Waiting, Eligibility::Unhealthy) if room > 0 => Phase::Repairing,
                // The cluster has the revision but no admission, as after a retry that it missed.
                (None, ClusterProgress::Updated, Eligibility::Unhealthy)
                    if room > 0 && (!has_success || is_soaking) =>
                {
                    self.finished_at[step] = None;
                    self.soaks_until = None;
                    Phase::Repairing
                }
                (None, ClusterProgress::Updated, Eligibility::Ready) if room > 0 && needs_a_trial => {
                    needs_a_trial = false;
                    Phase::Repairing
                }
                (None, ClusterProgress::Waiting, Eligibility::Ready) if room > 0 && budget > 0 => {
                    budget -= 1;
                    Phase::Updating
                }
                // Until this cluster has reported, the healthy clusters after it in the order wait too.
                (None, ClusterProgress::Waiting, Eligibility::Unheard) => {
                    budget = 0;
                    continue;
                }
                _ => continue,
            };
            room -= 1;
            self.record(cluster, target, phase);
            self.has_come(after(self.stamp().0, self.input.strategy.deadline));
        }
    }

    pub fn progress(&self) -> Vec<StepProgress> {
        let progress = |(index, name): (usize, &str)| {
            let clusters = &self.steps[index];
            let mut step = StepProgress {
                name: name.into(),
                clusters: clusters.len() as i64,
                finished_at: self.finished_at[index].clone(),
                ..StepProgress::default()
            };
            for cluster in clusters {
                *match self.place(cluster) {
                    ClusterProgress::Updated => &mut step.updated,
                    ClusterProgress::Updating => &mut step.updating,
                    ClusterProgress::Failed => &mut step.failed,
                    ClusterProgress::Waiting => &mut step.waiting,
                    ClusterProgress::Skipped => &mut step.skipped,
                } += 1;
            }
            step
        };
        let mut steps = Vec::from_iter(self.input.strategy.step_names().enumerate().map(progress));
        steps.pop_if(|rest| rest.clusters == 0);
        steps
    }
}
