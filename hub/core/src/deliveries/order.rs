//! Which components of one Delivery may start their revision on one cluster. This only delays: what
//! a cluster has already is never taken from it here.

use spokesync_api::{ComponentSpec, DeliverySpec, Reason, UnitState};
use spokesync_proto::Digest;

use crate::model::{Status, UnitReport};

pub struct OrderCandidate<'a> {
    pub spec: &'a ComponentSpec,
    /// The digest of its render, or why there is none.
    pub target: Result<Digest, Status>,
    /// The cluster's last on its unit, whatever content that is about.
    pub report: Option<&'a UnitReport>,
    /// Its target is a Package on the way to the one that it names, or lacks the stages that wait for values.
    pub is_en_route: bool,
    /// Its chart has failed, perhaps for what a lookup did not find or was not allowed to read.
    pub may_lack_an_object: bool,
}

#[derive(Debug, PartialEq)]
pub struct OrderDecision {
    /// The cluster is sent the render.
    pub is_released: bool,
    /// What depends on it may start.
    pub is_ready: bool,
    pub awaits_a_dependency: bool,
    pub status: Status,
}

impl OrderCandidate<'_> {
    pub fn confirmation(&self) -> Option<&UnitReport> {
        self.report.filter(|report| self.spec.suspend || self.target.as_ref() == Ok(&report.digest))
    }

    /// It cannot be rendered, for want of something that a dependency is likely to bring.
    pub fn may_need_its_dependency(&self) -> bool {
        self.may_lack_an_object || self.target.as_ref().is_err_and(|obstacle| obstacle.lacks_an_api)
    }

    fn faults(&self) -> impl Iterator<Item = &Reason> {
        self.confirmation().into_iter().flat_map(UnitReport::faults)
    }

    fn is_ready(&self) -> bool {
        !self.is_en_route && self.confirmation().is_some_and(UnitReport::is_healthy)
    }

    fn has_conflict(&self) -> bool {
        self.faults().any(|reason| *reason == Reason::Conflict)
    }
}

/// `unmet` names a Delivery that this one depends on, and that is not ready there.
pub fn decide_order(
    delivery: &DeliverySpec,
    candidates: &[OrderCandidate<'_>],
    unmet: Option<&str>,
    is_connected: bool,
) -> Vec<OrderDecision> {
    let dependency = |candidate: &OrderCandidate<'_>| {
        let sibling = || {
            candidates
                .iter()
                .find(|other| candidate.spec.depends_on.contains(&other.spec.name) && !other.is_ready())
        };
        let name = unmet
            .map(|name| format!("Delivery {name}"))
            .or_else(|| sibling().map(|other| format!("component {}", other.spec.name)));
        name.filter(|_| !delivery.dry_run).map(|name| {
            Status::pending(Reason::DependencyNotReady, format!("{name} is not ready on this cluster"))
        })
    };
    let render_obstacle = |candidate: &OrderCandidate<'_>| {
        let obstacle = candidate.target.as_ref().err()?;
        dependency(candidate).filter(|_| candidate.may_need_its_dependency()).or(Some(obstacle.clone()))
    };
    let has_failed = |candidate: &&OrderCandidate<'_>| {
        render_obstacle(candidate).is_some_and(|obstacle| obstacle.state == UnitState::Failed)
            || candidate.confirmation().is_some_and(|report| report.timed_out)
            || candidate.faults().any(|reason| !matches!(reason, Reason::Conflict | Reason::Suspended))
    };
    let mut active = candidates.iter().filter(|candidate| !candidate.spec.suspend && !delivery.dry_run);
    let sibling = |other: &OrderCandidate<'_>, reason, how| {
        Status::pending(reason, format!("component {} {how}", other.spec.name))
    };
    let stop = (active
        .clone()
        .find(|other| delivery.stop_on_conflict && other.has_conflict())
        .map(|other| sibling(other, Reason::StoppedByConflict, "has a conflict")))
    .or_else(|| {
        active
            .clone()
            .find(has_failed)
            .filter(|_| !delivery.continue_on_error)
            .map(|other| sibling(other, Reason::SiblingFailed, "has failed"))
    })
    // Which of them fail must be known before any starts.
    .or_else(|| {
        let is_awaited = |other: &&OrderCandidate<'_>| {
            other.target.as_ref().is_err_and(|obstacle| {
                obstacle.state == UnitState::Pending && obstacle.reason != Reason::WaitingForValues
            })
        };
        active
            .find(is_awaited)
            .filter(|_| !delivery.continue_on_error)
            .map(|other| sibling(other, Reason::Rendering, "has yet to be rendered"))
    });

    let decide = |candidate: &OrderCandidate<'_>| {
        let obstacle = match candidate.confirmation() {
            _ if candidate.spec.suspend => {
                Some(Status::pending(Reason::Suspended, "the component is suspended"))
            }
            Some(_) => None,
            None => render_obstacle(candidate).or_else(|| dependency(candidate)).or_else(|| stop.clone()),
        };
        OrderDecision {
            is_released: obstacle.is_none(),
            awaits_a_dependency: candidate.confirmation().is_none() && dependency(candidate).is_some(),
            is_ready: candidate.is_ready() && !delivery.dry_run,
            status: obstacle.unwrap_or_else(|| Status::of_report(candidate.confirmation(), is_connected)),
        }
    };
    candidates.iter().map(decide).collect()
}

#[cfg(test)]
mod tests {
    use spokesync_proto::GroupKind;

    use super::*;
    use crate::model::{ObjectProblem, testing::yaml};

    /// Takes the components `a`, `b` and `c`, of which `b` depends on `a`. Each state is `new`, `ready`, `applying`,
    /// `rendering`, `unrenderable`, `unserved`, or the reason of a problem. A `+` marks those that are released.
    fn outcome(options: &str, states: [&str; 3]) -> String {
        let components =
            "[{name: a, stages: []}, {name: b, stages: [], dependsOn: [a]}, {name: c, stages: []}]";
        let spec: DeliverySpec = serde_json::from_value(yaml(&format!(
            "{{clusterSelectors: [], components: {components}, {options}}}"
        )))
        .unwrap();
        let digest = Digest::of("target");
        let object = GroupKind::new("", "ConfigMap").object("n", "o");
        let reports = states.map(|state| {
            let problem = state.starts_with(char::is_uppercase).then(|| ObjectProblem {
                object: object.clone(),
                reason: state.into(),
                message: String::new(),
            });
            let digest = if state == "new" { Digest::of("old") } else { digest };
            UnitReport {
                digest,
                applying: state == "applying",
                failed: problem.is_some().into(),
                problems: problem.into_iter().collect(),
                ..UnitReport::default()
            }
        });
        let target = |state| match state {
            "rendering" => Err(Status::pending(Reason::Rendering, "")),
            "unrenderable" => Err(Status::failed(Reason::RenderFailed, "")),
            "unserved" => Err(Status::failed(Reason::KindNotServed, "")),
            _ => Ok(digest),
        };
        let candidates = [0, 1, 2].map(|index| OrderCandidate {
            is_en_route: false,
            may_lack_an_object: false,
            spec: &spec.components[index],
            target: target(states[index]),
            report: Some(&reports[index]),
        });
        let decisions = decide_order(&spec, &candidates, None, true).into_iter();
        Vec::from_iter(decisions.map(|decision| {
            format!("{}{}", if decision.is_released { "+" } else { "" }, decision.status.reason)
        }))
        .join(" ")
    }

    #[test]
    fn dependencies_and_failures_gate_new_revisions_and_nothing_else() {
        for (options, states, expected) in [
            ("", ["new", "new", "new"], "+Applying DependencyNotReady +Applying"),
            ("", ["ready", "new", "new"], "+ +Applying +Applying"),
            ("", ["applying", "ready", "ready"], "+Applying + +"),
            ("", ["ApplyFailed", "new", "new"], "+ApplyFailed DependencyNotReady SiblingFailed"),
            ("", ["ApplyFailed", "ready", "applying"], "+ApplyFailed + +Applying"),
            (
                "continueOnError: true",
                ["ApplyFailed", "new", "new"],
                "+ApplyFailed DependencyNotReady +Applying",
            ),
            ("", ["new", "new", "unrenderable"], "SiblingFailed DependencyNotReady RenderFailed"),
            ("", ["new", "new", "rendering"], "Rendering DependencyNotReady Rendering"),
            ("", ["new", "unserved", "ready"], "+Applying DependencyNotReady +"),
            ("", ["ready", "unserved", "ready"], "+ KindNotServed +"),
            ("", ["Drifted", "new", "new"], "+Drifted +Applying +Applying"),
            ("", ["Conflict", "new", "new"], "+Conflict DependencyNotReady +Applying"),
            (
                "stopOnConflict: true, continueOnError: true",
                ["Conflict", "ready", "new"],
                "+Conflict + StoppedByConflict",
            ),
            ("dryRun: true", ["ApplyFailed", "new", "new"], "+ApplyFailed +Applying +Applying"),
        ] {
            assert_eq!(outcome(options, states), expected, "{options} {states:?}");
        }
    }
}
