//! Follows the clues of objects that are not ready. The agent polls for this, because a watch would cost one connection
//! for each object.

use std::{
    collections::{BTreeSet, HashMap},
    time::{Duration, Instant},
};

use spokesync_proto::ObjectKey;
use spokesync_runtime::{Backoff, Identity};

use crate::{
    object::{Clue, Finding, Problem},
    state::{
        Agent,
        model::{io::Action, tracked::ObjectState},
    },
};

const AT_A_TIME: usize = 4;
/// The delay before a workload's pods are first read. Most pods have started by then.
const FIRST_PAUSE: Duration = Duration::from_secs(3);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);

#[derive(Default)]
pub struct Diagnoses {
    cases: HashMap<ObjectKey, Case>,
    due: BTreeSet<(Instant, ObjectKey)>,
    running: HashMap<ObjectKey, Subject>,
}

/// What a diagnosis is about. It includes the generation, because a finding for one generation says nothing about the
/// next.
#[derive(Clone, PartialEq)]
struct Subject {
    clue: Clue,
    generation: i64,
    identity: Identity,
}

struct Case {
    subject: Subject,
    /// The latest answer, which may be that nothing was found. The outer `Option` is `None` before the first answer.
    finding: Option<Option<Finding>>,
    next: Instant,
    backoff: Backoff,
}

impl Diagnoses {
    pub fn next_timer(&self) -> Option<Instant> {
        if self.running.len() < AT_A_TIME { self.due.first().map(|(at, _)| *at) } else { None }
    }

    pub fn close(&mut self, key: &ObjectKey) {
        if let Some(case) = self.cases.remove(key) {
            self.due.remove(&(case.next, key.clone()));
        }
    }

    fn open(&mut self, key: &ObjectKey, subject: Subject, now: Instant) {
        self.close(key);
        // A StorageClass is read at once, because the claim's readiness depends on the answer.
        let next = if matches!(subject.clue, Clue::StorageClass(_)) { now } else { now + FIRST_PAUSE };
        let backoff = Backoff::exact(FIRST_PAUSE / 3, LONGEST_PAUSE);
        self.due.insert((next, key.clone()));
        self.cases.insert(key.clone(), Case { subject, finding: None, next, backoff });
    }
}

impl Agent {
    /// Returns the object's state, refined by what its clue has shown.
    pub(crate) fn diagnosed(&mut self, key: &ObjectKey, standing: ObjectState, now: Instant) -> ObjectState {
        let subject = self.live(key).and_then(|live| {
            let clue = *live.clue.clone()?;
            // A tenant must not learn of pods that it may not read. A StorageClass is no secret.
            let identity = if matches!(clue, Clue::Pods { .. }) { live.applied_as.clone() } else { None };
            Some(Subject { clue, generation: live.generation, identity })
        });
        let (ObjectState::Ailing(problem), Some(subject)) = (&standing, subject) else {
            self.diagnoses.close(key);
            return standing;
        };
        if self.diagnoses.cases.get(key).is_none_or(|case| case.subject != subject) {
            self.diagnoses.open(key, subject.clone(), now);
        }
        match self.diagnoses.cases.get(key).and_then(|case| case.finding.as_ref()) {
            Some(Some(Finding::AwaitsConsumer)) => ObjectState::Applied,
            Some(Some(Finding::Cause(cause))) => ObjectState::Ailing(Problem::new(
                problem.reason.clone(),
                format!("{}; {cause}", problem.message),
            )),
            None if matches!(subject.clue, Clue::StorageClass(_)) => ObjectState::Unknown,
            _ => standing,
        }
    }

    pub(crate) fn start_diagnoses(&mut self, now: Instant) {
        let diagnoses = &mut self.diagnoses;
        while diagnoses.next_timer().is_some_and(|at| at <= now)
            && let Some((_, key)) = diagnoses.due.pop_first()
        {
            let Some(Case { subject, .. }) = diagnoses.cases.get(&key) else { continue };
            if !diagnoses.running.contains_key(&key) {
                diagnoses.running.insert(key.clone(), subject.clone());
                self.actions.push(Action::Diagnose(key, subject.clue.clone(), subject.identity.clone()));
            }
        }
    }

    pub(crate) fn record_diagnosis(&mut self, key: ObjectKey, finding: Option<Finding>, now: Instant) {
        let Diagnoses { cases, due, running } = &mut self.diagnoses;
        let (asked, Some(case)) = (running.remove(&key), cases.get_mut(&key)) else { return };
        due.remove(&(case.next, key.clone()));
        if asked.as_ref() == Some(&case.subject) {
            case.finding = Some(finding);
            case.next = now + case.backoff.next_delay();
        }
        // A StorageClass's binding mode cannot change, so that finding is final.
        if case.finding != Some(Some(Finding::AwaitsConsumer)) {
            due.insert((case.next, key.clone()));
        }
        self.dirty.insert(key);
    }
}
