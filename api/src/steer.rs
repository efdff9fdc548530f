//! The edits by which the command line and the console steer what the hub does.

use serde_json::{Value, json};

use crate::names::annotation;

#[derive(Clone, Debug, PartialEq)]
pub enum Steer {
    /// Pauses or resumes a rollout.
    Pause(bool),
    /// Suspends or resumes a Source, a Delivery or a cluster.
    Suspend(bool),
    /// Asks for a new fetch and render, and retries a rollout. The text must differ from that of the last request.
    Reconcile(String),
    /// Sets an `UndoRequest` in JSON, or takes it back.
    Undo(Option<String>),
    /// Confirms the held deletions with this ID.
    Confirm(String),
}

impl Steer {
    /// The edit as a merge patch.
    pub fn patch(&self) -> Value {
        let annotate = |key: &str, value: Option<&String>| json!({"metadata": {"annotations": {key: value}}});
        match self {
            Self::Pause(is_paused) => json!({"spec": {"rollout": {"paused": is_paused.then_some(true)}}}),
            Self::Suspend(is_suspended) => json!({"spec": {"suspend": is_suspended.then_some(true)}}),
            Self::Reconcile(request) => annotate(annotation::RECONCILE_AT, Some(request)),
            Self::Undo(request) => annotate(annotation::UNDO, request.as_ref()),
            Self::Confirm(id) => annotate(annotation::CONFIRM, Some(id)),
        }
    }
}
