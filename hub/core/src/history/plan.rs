//! What an owner's stored status says about which revisions its clusters get.

use std::{collections::BTreeMap, sync::Arc};

use spokesync_api::{History, RevisionResult, RolloutStatus, UndoRequest, names::ClusterName};

use crate::model::{OwnerId, RevisionId};

/// The plans of the owners whose record has changed. An owner that is gone has none.
pub type Plans = Vec<(OwnerId, Option<Plan>)>;

#[derive(Clone, Default, PartialEq)]
pub struct Plan {
    /// The digest of each revision in the history, by its number.
    pub(super) kept: BTreeMap<i64, String>,
    pub(super) course: Course,
    /// The revision that a request for an undo would go back to. It is got ready before the request is answered.
    pub(super) candidate: Option<i64>,
}

/// The clusters that get another revision than the newest.
#[derive(Clone, Default, PartialEq)]
pub struct Course {
    pub undo: Option<i64>,
    newcomers: Arc<BTreeMap<String, i64>>,
}

#[derive(Clone, Copy)]
pub struct Detour {
    pub number: i64,
    /// A newcomer is outside the rollout until it has its revision.
    pub is_a_newcomer: bool,
}

impl Course {
    pub fn of(&self, cluster: &ClusterName) -> Option<Detour> {
        match self.newcomers.get(cluster.as_str()) {
            Some(number) => Some(Detour { number: *number, is_a_newcomer: true }),
            None => self.undo.map(|number| Detour { number, is_a_newcomer: false }),
        }
    }

    pub fn is_a_newcomer(&self, cluster: &ClusterName) -> bool {
        self.newcomers.contains_key(cluster.as_str())
    }
}

impl Plan {
    /// `request` is the value of the owner's `undo` annotation.
    pub fn new(history: &History, rollout: Option<&RolloutStatus>, request: Option<&str>) -> Self {
        let newcomers = rollout.into_iter().flat_map(|rollout| &rollout.newcomers);
        let newcomers = newcomers.map(|newcomer| (newcomer.cluster.clone(), newcomer.revision));
        let target = pending(history, request).and_then(|request| target_of(history, request).ok());
        Self {
            kept: history
                .revisions
                .iter()
                .map(|revision| (revision.number, revision.digest.clone()))
                .collect(),
            course: Course {
                undo: history.undo.as_ref().map(|undo| undo.to),
                newcomers: Arc::new(newcomers.collect()),
            },
            candidate: target.flatten(),
        }
    }

    pub(super) fn id(&self, owner: &OwnerId, number: i64) -> Option<RevisionId> {
        Some(RevisionId { owner: owner.clone(), number, digest: self.kept.get(&number)?.clone() })
    }

    /// The numbers of the earlier revisions that must be at hand.
    pub(super) fn wanted(&self) -> impl Iterator<Item = i64> {
        self.course.newcomers.values().copied().chain(self.course.undo).chain(self.candidate)
    }
}

/// The request for an undo, unless it has been answered.
pub(super) fn pending<'a>(history: &History, request: Option<&'a str>) -> Option<&'a str> {
    request.filter(|request| history.last_handled_undo.as_ref().is_none_or(|last| last.request != *request))
}

/// The revision that a request goes back to, or `None` if it goes to the newest and so ends an undo.
pub(super) fn target_of(history: &History, request: &str) -> Result<Option<i64>, String> {
    if let Some(undo) = history.undo.as_ref().filter(|undo| undo.request == request) {
        return Ok(Some(undo.to));
    }
    let UndoRequest { to, .. } = serde_json::from_str(request)
        .map_err(|_| r#"the annotation must be JSON, such as {"at": "any text", "to": 3}"#)?;
    undo_target(history, to)
}

/// Like `target_of`, for a request that names the revision `to`, or leaves the choice to the hub.
pub fn undo_target(history: &History, to: Option<i64>) -> Result<Option<i64>, String> {
    let (Some(newest), Some(in_effect)) = (history.revisions.first(), history.in_effect()) else {
        return Err("it has no history".into());
    };
    let differs = |revision: &&spokesync_api::Revision, other: &spokesync_api::Revision| {
        revision.digest != other.digest || revision.charts != other.charts
    };
    let target = match to {
        Some(number) if number == newest.number => return Ok(None),
        Some(number) => history.get(number).ok_or_else(|| {
            let numbers =
                Vec::from_iter(history.revisions.iter().map(|revision| revision.number.to_string()));
            format!("there is no revision {number}; the history has {}", numbers.join(", "))
        })?,
        None => {
            let earlier = history.revisions.iter().filter(|revision| revision.number < in_effect.number);
            let mut good = earlier
                .filter(|revision| differs(revision, in_effect) && differs(revision, newest))
                .filter(|revision| !revision.result.is_bad());
            let delivered = good.clone().find(|revision| revision.result == RevisionResult::Delivered);
            delivered.or_else(|| good.next()).ok_or_else(|| {
                format!("no revision before {} is known to be good; name one with --to", in_effect.number)
            })?
        }
    };
    if !differs(&target, newest) {
        return Err(format!(
            "revision {} has the same inputs as the newest, {}; if clusters' labels or properties have changed, change those back",
            target.number, newest.number
        ));
    }
    Ok(Some(target.number))
}
