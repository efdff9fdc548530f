//! The human-readable `message` in a rollout's status.

use spokesync_api::RolloutState;
use spokesync_proto::wire::unit_report::Reversion;

use super::decider::{Candidate, ClusterProgress, Decider, Eligibility};

pub fn message(decider: &Decider<'_>, state: RolloutState, open_step: Option<usize>) -> String {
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
        RolloutState::Progressing => {
            let updating = names(in_step(ClusterProgress::Updating)).map(|names| format!("updating {names}"));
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
