//! What a Notifier has yet to say, given how the fleet stands and what it has said.

use std::{collections::BTreeMap, time::Duration};

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use spokesync_api::{
    CommitPhase, CommitState, Condition, Notification, NotificationEvent as Event, NotifierSpec,
    NotifierStatus, NotifierType, OwnerFilter, Reason, Reported, RevisionResult,
};
use spokesync_runtime::abbreviate;

use crate::{
    clusters::{CONNECTED, ClusterRecord},
    sources::repository_at,
    standing::{OwnerState, Standing},
};

const MAX_OUTBOX: usize = 100;
const MAX_SUBJECTS: usize = 20;
/// The most causes of one event that get a notification each at one time. The rest share one.
const MAX_CAUSES: usize = 5;
/// The most owners and clusters that a Notifier keeps track of, so that its status fits into the API server.
const MAX_REPORTED: usize = 10_000;
/// How long a cluster must be away to be worth a notification.
const AWAY: Duration = Duration::from_secs(60);

pub struct Gathering<'a> {
    pub spec: &'a NotifierSpec,
    /// The only namespace that the Notifier sees, if it is a tenant's.
    pub namespace: Option<&'a str>,
    /// For a commit status: the ID of the repository at the Notifier's address, if that is known.
    pub repository: Option<String>,
    /// Whether the hub knows all owners, so that one which is missing is gone.
    pub is_complete: bool,
    pub now: Timestamp,
}

/// One thing to say of one owner or cluster.
struct Item {
    subject: String,
    event: Option<Event>,
    message: String,
    commit: Option<CommitState>,
}

impl Gathering<'_> {
    /// Adds the news to the outbox, and records it as said. Returns whether more will be due even if nothing changes.
    pub fn update<'a>(
        &self,
        status: &mut NotifierStatus,
        owners: impl Iterator<Item = Standing<'a>>,
        clusters: impl Iterator<Item = &'a ClusterRecord>,
    ) -> bool {
        let sets_commits = self.spec.r#type == NotifierType::CommitStatus;
        if sets_commits && self.repository.is_none() {
            return false;
        }
        let is_first_look = status.reported.is_none();
        let earlier = status.reported.clone().unwrap_or_default();
        let mut reported = if self.is_complete { BTreeMap::new() } else { earlier.clone() };
        let mut items = Vec::new();
        let mut has_more = false;
        let mut look_at = |subject: String, news: &mut dyn FnMut(&str, &mut Reported) -> Vec<Item>| {
            let mut said = earlier.get(&subject).cloned().unwrap_or_default();
            // What finds no room stays unsaid, and is found again by the next look.
            let is_full = if sets_commits {
                status.outbox.len() + items.len() >= MAX_OUTBOX
            } else {
                status.outbox.len() >= MAX_OUTBOX - 7 * (MAX_CAUSES + 1)
            };
            has_more |= is_full;
            if !is_full && (earlier.contains_key(&subject) || reported.len() < MAX_REPORTED) {
                items.extend(news(&subject, &mut said));
            }
            if said == Reported::default() {
                reported.remove(&subject)
            } else {
                reported.insert(subject, said)
            };
        };
        for owner in owners.filter(|owner| self.covers(owner)) {
            look_at(owner.title(), &mut |subject, said| {
                if sets_commits {
                    self.commit_news(subject, &owner, said)
                } else {
                    // A rollout that is rolled back has failed, for whoever listens only for failures.
                    let rollback =
                        if self.wants(Event::RolledBack) { Event::RolledBack } else { Event::Failed };
                    owner_news(subject, &owner, rollback, said)
                }
            });
        }
        let mut is_a_cluster_leaving = false;
        for cluster in clusters.filter(|_| self.namespace.is_none() && !sets_commits) {
            let conditions = cluster.status.as_ref().map_or(&[][..], |status| &status.conditions);
            look_at(format!("WorkloadCluster/{}", cluster.name.name), &mut |subject, said| {
                let (item, is_leaving) = self.cluster_news(subject, conditions, said);
                is_a_cluster_leaving |= is_leaving;
                Vec::from_iter(item)
            });
        }

        // A new Notifier says what needs someone now, and not what has happened before it.
        let is_past = |event| matches!(event, Event::Delivered | Event::Recovered);
        items.retain(|item| {
            item.event.is_none_or(|event| self.wants(event) && !(is_first_look && is_past(event)))
        });
        for mut notification in self.group(items) {
            status.serial += 1;
            notification.id = status.serial;
            if let Some(commit) = &notification.commit {
                let is_outdated = |older: &Notification| {
                    older.subjects == notification.subjects
                        && older.commit.iter().any(|it| it.sha == commit.sha)
                };
                status.outbox.retain(|older| !is_outdated(older));
            }
            status.outbox.push(notification);
        }
        status.reported = Some(reported);
        has_more || is_a_cluster_leaving
    }

    fn covers(&self, owner: &Standing<'_>) -> bool {
        let matches = |OwnerFilter { kind, namespace, name, match_labels }: &OwnerFilter| {
            [(kind, &*owner.kind), (namespace, owner.namespace), (name, owner.name)]
                .iter()
                .all(|(wanted, actual)| wanted.is_empty() || wanted == actual)
                && match_labels.iter().all(|(key, value)| owner.labels.get(key) == Some(value))
        };
        self.namespace.is_none_or(|namespace| owner.namespace == namespace)
            && (self.spec.owners.is_empty() || self.spec.owners.iter().any(matches))
    }

    fn wants(&self, event: Event) -> bool {
        if self.spec.events.is_empty() {
            self.spec.owners.is_empty() || !matches!(event, Event::DeletionsHeld | Event::ClusterDisconnected)
        } else {
            self.spec.events.contains(&event)
        }
    }

    /// Returns the news of a cluster, and whether it has been away for too short a time to be news yet.
    fn cluster_news(
        &self,
        subject: &str,
        conditions: &[Condition],
        said: &mut Reported,
    ) -> (Option<Item>, bool) {
        let with_reason = |name, reason| Condition::find(conditions, name).filter(|it| it.reason == reason);
        let away =
            with_reason(CONNECTED, Reason::StreamClosed).filter(|_| self.wants(Event::ClusterDisconnected));
        let held = with_reason("DeletionsHeld", Reason::AwaitingConfirmation);
        let (event, message) = match away {
            Some(away) if self.now.duration_since(away.last_transition_time.0).unsigned_abs() < AWAY => {
                return (None, true);
            }
            Some(_) => (Event::ClusterDisconnected, "no agent has been connected for a minute"),
            None if held.is_some() && self.wants(Event::DeletionsHeld) => {
                (Event::DeletionsHeld, "the deletion brake holds deletions; see `spokesync confirm`")
            }
            None if said.failure == "DeletionsHeld" => (Event::Recovered, "no deletions are held any more"),
            None => (Event::Recovered, "the agent is connected again"),
        };
        let failure = if event == Event::Recovered { String::new() } else { format!("{event:?}") };
        let is_news = std::mem::replace(&mut said.failure, failure) != said.failure;
        (is_news.then(|| item(subject, event, message.into())), false)
    }

    fn commit_news(&self, subject: &str, owner: &Standing<'_>, said: &mut Reported) -> Vec<Item> {
        let Some(newest) = owner.history.revisions.first() else { return Vec::new() };
        let source = newest.sources.iter().find(|source| Some(repository_at(&source.url)) == self.repository);
        let Some((_, sha)) = source.and_then(|source| source.revision.rsplit_once("sha1:")) else {
            return Vec::new();
        };
        let step = owner.rollout.map_or("", |rollout| &rollout.step);
        let progress = format!("{} of {}", newest.clusters, owner.clusters);
        // The status is renewed for each quarter of the fleet, so that their number does not grow with it.
        let quarter = newest.clusters * 4 / owner.clusters.max(1);
        let (phase, stage, message) = match newest.result {
            RevisionResult::Delivered => {
                (CommitPhase::Succeeded, String::new(), format!("{progress}, delivered"))
            }
            RevisionResult::Undone => (CommitPhase::Failed, "undone".into(), "undone".into()),
            RevisionResult::Failed | RevisionResult::RolledBack => {
                (CommitPhase::Failed, format!("{:?}", newest.result), format!("{progress}, {}", owner.cause))
            }
            _ if step.is_empty() => (CommitPhase::Pending, quarter.to_string(), progress),
            _ if owner.state == OwnerState::AwaitingApproval => (
                CommitPhase::Pending,
                format!("{step}?"),
                format!("{progress}, step {step} awaits an approval"),
            ),
            _ => (CommitPhase::Pending, format!("{step} {quarter}"), format!("{progress}, at step {step}")),
        };
        let commit = CommitState { sha: sha.into(), phase };
        if said.commit.as_ref() == Some(&commit) && said.stage == stage {
            return Vec::new();
        }
        let item =
            |commit, message| Item { subject: subject.into(), event: None, message, commit: Some(commit) };
        let mut items = Vec::new();
        if let Some(CommitState { sha, phase: CommitPhase::Pending }) = said.commit.replace(commit.clone())
            && sha != commit.sha
        {
            let superseded = CommitState { sha, phase: CommitPhase::Superseded };
            items.push(item(superseded, format!("superseded by {:.8}", commit.sha)));
        }
        said.stage = stage;
        items.push(item(commit, message));
        items
    }

    /// Makes one notification of all items that say the same. They have no IDs yet.
    fn group(&self, items: Vec<Item>) -> Vec<Notification> {
        let mut notifications = Vec::<Notification>::new();
        for Item { subject, event, message, commit } in items {
            let mut message = abbreviate(&message, 1000);
            let mut alike = notifications.iter().filter(|it| event.is_some() && it.event == event);
            if alike.clone().count() >= MAX_CAUSES && alike.all(|other| other.message != message) {
                message = "see the status of each for the details".into();
            }
            let is_same = |other: &&mut Notification| {
                event.is_some() && other.event == event && other.message == message
            };
            match notifications.iter_mut().find(is_same) {
                Some(same) => {
                    same.count += 1;
                    if same.subjects.len() < MAX_SUBJECTS {
                        same.subjects.push(subject);
                    }
                }
                None => {
                    let time = Time(self.now);
                    notifications.push(Notification {
                        id: 0,
                        time,
                        event,
                        subjects: vec![subject],
                        count: 1,
                        message,
                        commit,
                    });
                }
            }
        }
        notifications
    }
}

fn item(subject: &str, event: Event, message: String) -> Item {
    Item { subject: subject.into(), event: Some(event), message, commit: None }
}

fn owner_news(subject: &str, owner: &Standing<'_>, rollback: Event, said: &mut Reported) -> Vec<Item> {
    let mut items = Vec::new();
    let revision = owner.history.in_effect();
    let undo = owner.history.undo.as_ref().map_or(0, |undo| undo.to);
    if std::mem::replace(&mut said.undo, undo) != undo {
        items.extend(owner.history.undo_message().map(|message| item(subject, Event::RolledBack, message)));
    }
    if let Some(awaiting) = owner.rollout.and_then(|rollout| rollout.awaiting.as_ref()) {
        let stage = format!("{} {}", awaiting.revision, awaiting.step);
        if std::mem::replace(&mut said.stage, stage) != said.stage {
            let message =
                format!("revision {} needs an approval for step {}", awaiting.revision, awaiting.step);
            items.push(item(subject, Event::ApprovalNeeded, message));
        }
    }
    match owner.state {
        OwnerState::Failed | OwnerState::RolledBack => {
            let event = if owner.state == OwnerState::Failed { Event::Failed } else { rollback };
            // A failure is said once for each revision. It can show before its revision is in the history, and is then
            // named after the revision before, which has not failed.
            let failing = revision.filter(|revision| revision.result.is_bad()).map_or(0, |it| it.number);
            let (earlier_event, earlier) = said.failure.split_once(' ').unwrap_or_default();
            let is_said = earlier_event == format!("{event:?}")
                && (failing == 0 || ["0", &failing.to_string()].contains(&earlier));
            if !is_said {
                let mut message = owner.cause.clone();
                if owner.failed > 1 {
                    message += &format!(" ({} of {} clusters have failed)", owner.failed, owner.clusters);
                }
                items.push(item(subject, event, message));
            }
            if !is_said || failing != 0 {
                said.failure = format!("{event:?} {failing}");
            }
        }
        OwnerState::Delivered => {
            let progress = format!("{} of {} clusters", owner.updated, owner.clusters);
            if !std::mem::take(&mut said.failure).is_empty() {
                items.push(item(subject, Event::Recovered, format!("it is ready on {progress}")));
            }
            let delivered = match revision {
                Some(revision) if undo != 0 || revision.result == RevisionResult::Delivered => {
                    revision.number
                }
                _ => said.delivered,
            };
            if std::mem::replace(&mut said.delivered, delivered) != delivered {
                let sources = revision.iter().flat_map(|revision| &revision.sources);
                let subject_line = sources.map(|source| &source.subject).find(|line| !line.is_empty());
                let about = subject_line.map(|line| format!(" ({line})")).unwrap_or_default();
                items.push(item(
                    subject,
                    Event::Delivered,
                    format!("revision {delivered}{about} is on {progress}"),
                ));
            }
        }
        OwnerState::Suspended | OwnerState::AwaitingApproval | OwnerState::Progressing => {}
    }
    items
}
