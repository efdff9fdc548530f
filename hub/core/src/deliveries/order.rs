//! Which components of one Delivery may start their new revision on one cluster. These rules only delay: they never
//! take from a cluster what it has already.

use spokesync_api::{ComponentSpec, DeliverySpec, Reason, UnitState};
use spokesync_proto::Digest;

use crate::model::{Status, UnitReport};

/// One component, with the facts that decide whether it may start.
pub struct OrderCandidate<'a> {
    pub spec: &'a ComponentSpec,
    /// The digest of the component's render, or why there is no render.
    pub target: Result<Digest, Status>,
    /// The cluster's last report on the component's unit, whichever content the report is about.
    pub report: Option<&'a UnitReport>,
    /// Whether the render is not the final one: it is of an intermediate Package on the upgrade path, or lacks the
    /// stages that wait for values.
    pub is_en_route: bool,
    /// Whether the component's chart has failed to render, perhaps because a lookup did not find an object or was not
    /// allowed to read it.
    pub may_lack_an_object: bool,
}

#[derive(Debug, PartialEq)]
pub struct OrderDecision {
    /// Whether the cluster is sent the render.
    pub is_released: bool,
    /// Whether the components and Deliveries that depend on this component may start.
    pub is_ready: bool,
    pub awaits_a_dependency: bool,
    pub status: Status,
}

impl OrderCandidate<'_> {
    pub fn confirmation(&self) -> Option<&UnitReport> {
        self.report.filter(|report| self.spec.suspend || self.target.as_ref() == Ok(&report.digest))
    }

    /// Whether the component cannot be rendered because it lacks something that a dependency is likely to bring.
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

/// Decides for each component whether it may start. `unmet` names a Delivery that this one depends on, and that is not
/// ready on the cluster.
pub fn decide_order(
    delivery: &DeliverySpec,
    candidates: &[OrderCandidate<'_>],
    unmet: Option<&str>,
    is_connected: bool,
) -> Vec<OrderDecision> {
    let dependency = |candidate: &OrderCandidate<'_>| {
        if delivery.dry_run {
            return None;
        }
        let name = if let Some(name) = unmet {
            format!("Delivery {name}")
        } else {
            let sibling = candidates.iter().find(|sibling| {
                candidate.spec.depends_on.contains(&sibling.spec.name) && !sibling.is_ready()
            })?;
            format!("component {}", sibling.spec.name)
        };
        Some(Status::pending(Reason::DependencyNotReady, format!("{name} is not ready on this cluster")))
    };
    let render_obstacle = |candidate: &OrderCandidate<'_>| {
        let obstacle = candidate.target.as_ref().err()?;
        if candidate.may_need_its_dependency()
            && let Some(waiting) = dependency(candidate)
        {
            return Some(waiting);
        }
        Some(obstacle.clone())
    };
    let has_failed = |candidate: &OrderCandidate<'_>| {
        render_obstacle(candidate).is_some_and(|obstacle| obstacle.state == UnitState::Failed)
            || candidate.confirmation().is_some_and(|report| report.timed_out)
            || candidate.faults().any(|reason| !matches!(reason, Reason::Conflict | Reason::Suspended))
    };
    let stop = reason_to_stop(delivery, candidates, has_failed);

    let decide = |candidate: &OrderCandidate<'_>| {
        let obstacle = if candidate.spec.suspend {
            Some(Status::pending(Reason::Suspended, "the component is suspended"))
        } else if candidate.confirmation().is_some() {
            None
        } else {
            render_obstacle(candidate).or_else(|| dependency(candidate)).or_else(|| stop.clone())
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

/// Why no component may start a new revision, if the state of some component stops them all.
fn reason_to_stop(
    delivery: &DeliverySpec,
    candidates: &[OrderCandidate<'_>],
    has_failed: impl Fn(&OrderCandidate<'_>) -> bool,
) -> Option<Status> {
    if delivery.dry_run {
        return None;
    }
    let active = || candidates.iter().filter(|candidate| !candidate.spec.suspend);
    let stopped_by = |sibling: &OrderCandidate<'_>, reason: Reason, how: &str| {
        Status::pending(reason, format!("component {} {how}", sibling.spec.name))
    };
    if delivery.stop_on_conflict
        && let Some(sibling) = active().find(|candidate| candidate.has_conflict())
    {
        return Some(stopped_by(sibling, Reason::StoppedByConflict, "has a conflict"));
    }
    if delivery.continue_on_error {
        return None;
    }
    if let Some(sibling) = active().find(|&candidate| has_failed(candidate)) {
        return Some(stopped_by(sibling, Reason::SiblingFailed, "has failed"));
    }
    // Which components fail to render must be known before any of them starts.
    let is_awaited = |obstacle: &Status| {
        obstacle.state == UnitState::Pending && obstacle.reason != Reason::WaitingForValues
    };
    let sibling = active().find(|candidate| candidate.target.as_ref().is_err_and(is_awaited))?;
    Some(stopped_by(sibling, Reason::Rendering, "has yet to be rendered"))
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
