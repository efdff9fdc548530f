//! What a request for an undo does to an owner's history.

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use spokesync_api::{HandledUndo, History, RevisionResult, Undo, UnitState};
use spokesync_runtime::abbreviate;

use super::plan::target_of;
use crate::model::Status;

/// Takes the next step with a request for an undo. The request is marked as handled only in the write after the one
/// that changes the course, so that the rest of the status is then about the new course.
pub(super) fn answer(
    history: &mut History,
    request: &str,
    can_replay: &dyn Fn(i64) -> Result<(), Status>,
    now: Timestamp,
) {
    let refusal = match target_of(history, request) {
        Err(refusal) => refusal,
        Ok(target) if target == history.undo.as_ref().map(|undo| undo.to) => String::new(),
        Ok(target) => match target.map_or(Ok(()), can_replay) {
            Err(obstacle) if obstacle.state == UnitState::Failed => abbreviate(&obstacle.message, 1000),
            Err(_) => return,
            Ok(()) => {
                history.undo = target.map(|to| Undo { to, time: Time(now), request: request.into() });
                mark_undone(history);
                return;
            }
        },
    };
    history.last_handled_undo = Some(HandledUndo { request: request.into(), refusal });
}

/// Marks all that the revision in effect has taken the place of, so that no later undo or new cluster gets it.
fn mark_undone(history: &mut History) {
    let in_effect = history.in_effect().map_or(0, |revision| revision.number);
    for (index, revision) in history.revisions.iter_mut().enumerate() {
        if revision.number > in_effect && (index == 0 || !revision.result.is_bad()) {
            revision.result = RevisionResult::Undone;
        } else if revision.number == in_effect && revision.result == RevisionResult::Undone {
            revision.result = RevisionResult::Progressing;
        }
    }
}
