//! The human-readable `message` in a rollout's status.

use std::collections::BTreeSet;

use spokesync_api::{AwaitedApproval, RolloutState};
use spokesync_proto::wire::unit_report::Reversion;

use super::decider::{Candidate, ClusterProgress, Decider, Eligibility};

pub fn message(
    decider: &Decider<'_>,
    state: RolloutState,
    open_step: Option<usize>,
    awaiting: Option<&AwaitedApproval>,
) -> String {
    let clusters = decider.input.clusters;
    let step = open_step.map_or(&[][..], |step| &decider.steps[step]);
    let in_step = |place| step.iter().copied().filter(move |cluster| decider.place(cluster) == place);
    let with = |reversion| names(clusters.iter().filter(|cluster| cluster.reversion == reversion));
    let skipped = clusters.iter().filter(|cluster| decider.place(cluster) == ClusterProgress::Skipped);
    let parts = match state {
        RolloutState::Halted => vec![failure(decider)],
        RolloutState::RolledBack => {
            let has_not_heard = |cluster: &&Candidate<'_>| {
                cluster.reversion == Reversion::NotAsked && decider.place(cluster) != ClusterProgress::Waiting
            };
            vec![
                failure(decider),
                with(Reversion::Done).map(|names| format!("rolled back: {names}")),
                with(Reversion::Impossible)
                    .map(|names| format!("keeping the revision, for want of an earlier one: {names}")),
                names(clusters.iter().filter(has_not_heard))
                    .map(|names| format!("yet to confirm the rollback: {names}")),
            ]
        }
        RolloutState::Paused => vec![Some("it has spec.rollout.paused".into())],
        RolloutState::Complete => vec![failure(decider), absence(skipped)],
        RolloutState::AwaitingApproval => {
            let need = |AwaitedApproval { step, revision }: &AwaitedApproval| {
                format!("revision {revision} needs an approval for step {step}")
            };
            vec![awaiting.map(need), failure(decider)]
        }
        RolloutState::Progressing if let Some(end) = decider.soaks_until => {
            vec![Some(format!("the step is done, and soaks until {end}")), failure(decider)]
        }
        RolloutState::Progressing
            if let Some(step) = open_step.and_then(|it| decider.missing_approval(it)) =>
        {
            vec![Some(format!("step {step} can be approved once the inputs are complete and at rest"))]
        }
        RolloutState::Progressing => {
            let on_trial = BTreeSet::from_iter(decider.on_trial.iter().map(|cluster| cluster.name));
            let is_checked = |cluster: &&Candidate<'_>| on_trial.contains(cluster.name);
            let updating = names(in_step(ClusterProgress::Updating).filter(|cluster| !is_checked(cluster)));
            let checking = names(in_step(ClusterProgress::Updating).filter(is_checked));
            let updating = match (updating, checking) {
                (Some(updating), Some(checking)) => Some(format!("updating {updating}; checking {checking}")),
                (Some(updating), None) => Some(format!("updating {updating}")),
                (None, checking) => checking.map(|checking| format!("checking {checking}")),
            };
            let waiting =
                || names(in_step(ClusterProgress::Waiting)).map(|names| format!("waiting for {names}"));
            let stuck = || {
                let why = absence(in_step(ClusterProgress::Skipped))
                    .map(|why| format!("; {why}"))
                    .unwrap_or_default();
                format!("it waits for one of the step's clusters to prove healthy{why}")
            };
            vec![updating.or_else(waiting).or_else(|| Some(stuck())), failure(decider)]
        }
    };
    Vec::from_iter(parts.into_iter().flatten()).join("; ")
}

fn names<'a>(clusters: impl Iterator<Item = &'a Candidate<'a>>) -> Option<String> {
    const SHOWN: usize = 3;
    let names = Vec::from_iter(clusters.map(|cluster| cluster.name));
    let more = if names.len() > SHOWN { format!(" and {} more", names.len() - SHOWN) } else { String::new() };
    (!names.is_empty()).then(|| names[..names.len().min(SHOWN)].join(", ") + &more)
}

fn failure(decider: &Decider<'_>) -> Option<String> {
    let first = decider.failures().min_by_key(|failure| failure.cause.is_empty())?;
    let others = match decider.failures().count() - 1 {
        0 => " has".into(),
        count => format!(" and {count} more have"),
    };
    let cause = if first.cause.is_empty() { String::new() } else { format!(": {}", first.cause) };
    Some(format!("{}{others} failed{cause}", first.cluster))
}

fn absence<'a>(skipped: impl Iterator<Item = &'a Candidate<'a>> + Clone) -> Option<String> {
    let first = skipped.clone().next()?;
    let why = match first.eligibility {
        Eligibility::ClosedUntil(opening) => format!("waits for its window at {opening}"),
        Eligibility::Away(why) => why.into(),
        _ => return None,
    };
    Some(format!("skipped for now: {} ({} {why})", names(skipped)?, first.name))
}
