//! A `spec.rollout` that is known to be valid.

use std::{collections::BTreeSet, time::Duration};

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use spokesync_api::{FailurePolicy, RolloutSpec, names::LAST_STEP};
use spokesync_runtime::Labels;

use super::{step::StepRules, window::Window};

#[derive(Clone)]
pub struct Strategy {
    /// The steps of the spec, and then the step for all other clusters.
    pub steps: Vec<StepRules>,
    windows: Vec<Window>,
    pub max_unavailable: Amount,
    pub max_failures: Amount,
    pub min_ready: Duration,
    pub deadline: Duration,
    pub rolls_back: bool,
    pub is_paused: bool,
    /// See `for_undo`.
    pub is_undo: bool,
}

#[derive(Clone, Copy, Debug)]
pub enum Amount {
    Count(usize),
    Percent(usize),
}

impl Amount {
    fn compile(amount: &IntOrString, field: &str, errors: &mut Vec<String>) -> Self {
        let compiled = match amount {
            IntOrString::Int(count) => usize::try_from(*count).ok().map(Self::Count),
            IntOrString::String(text) => text
                .strip_suffix('%')
                .and_then(|share| share.parse().ok())
                .filter(|share| *share <= 100)
                .map(Self::Percent),
        };
        if compiled.is_none() {
            errors.push(format!(
                "spec.rollout.{field}: {} is neither a count nor a share from 0% to 100%",
                serde_json::json!(amount)
            ));
        }
        compiled.unwrap_or(Self::Count(0))
    }

    pub fn of(self, whole: usize) -> usize {
        match self {
            Self::Count(count) => count,
            Self::Percent(share) => whole * share / 100,
        }
    }
}

impl Strategy {
    pub fn compile(spec: &RolloutSpec) -> Result<Self, Vec<String>> {
        let mut errors = Vec::new();
        let mut names = BTreeSet::new();
        let mut steps = Vec::new();
        for (index, step) in spec.steps.iter().enumerate() {
            let field = format!("spec.rollout.steps[{index}]");
            if !names.insert(&step.name) {
                errors.push(format!("{field}: another step is named {}", step.name));
            }
            steps.push(StepRules::compile(step, &field, &mut errors));
        }
        steps.push(StepRules { name: LAST_STEP.into(), ..StepRules::default() });
        let windows = spec.windows.iter().enumerate().filter_map(|(index, window)| {
            Window::compile(window, &format!("spec.rollout.windows[{index}]"), &mut errors)
        });
        let strategy = Self {
            steps,
            windows: windows.collect(),
            max_unavailable: Amount::compile(&spec.max_unavailable, "maxUnavailable", &mut errors),
            max_failures: Amount::compile(&spec.max_failures, "maxFailures", &mut errors),
            min_ready: spec.min_ready_duration.0,
            deadline: spec.progress_deadline.0,
            rolls_back: spec.on_failure == FailurePolicy::Rollback,
            is_paused: spec.paused,
            is_undo: false,
        };
        if strategy.deadline.is_zero() {
            errors.push(
                "spec.rollout.progressDeadline: it must be more than zero, or every cluster would fail"
                    .into(),
            );
        }
        if errors.is_empty() { Ok(strategy) } else { Err(errors) }
    }

    /// The strategy while an undo is in force. An undo is what someone does in an emergency, so it goes to all steps at
    /// once and waits for nothing but approvals.
    pub fn for_undo(&self) -> Self {
        let bare = |step: &StepRules| StepRules {
            name: step.name.clone(),
            selectors: step.selectors.clone(),
            needs_approval: step.needs_approval,
            ..StepRules::default()
        };
        Self {
            steps: self.steps.iter().map(bare).collect(),
            windows: Vec::new(),
            max_unavailable: Amount::Percent(100),
            max_failures: Amount::Percent(100),
            min_ready: Duration::ZERO,
            deadline: self.deadline,
            rolls_back: false,
            is_paused: false,
            is_undo: true,
        }
    }

    pub fn step_names(&self) -> impl Iterator<Item = &str> {
        self.steps.iter().map(|step| step.name.as_str())
    }

    pub fn step_of(&self, labels: &Labels) -> usize {
        let selects = |step: &StepRules| step.selectors.iter().any(|selector| selector.matches(labels));
        self.steps.iter().position(selects).unwrap_or(self.steps.len() - 1)
    }

    /// Returns a function that takes a cluster's labels and tells when the cluster's next maintenance window opens. The
    /// function gives `None` if the cluster has no windows, or if one of them is open.
    pub fn closed_until(&self, now: Timestamp) -> impl Fn(&Labels) -> Option<Timestamp> {
        let openings = Vec::from_iter(self.windows.iter().map(|window| (window, window.opening(now))));
        move |labels| {
            let applicable = openings.iter().filter(|(window, _)| window.is_for(labels));
            applicable.map(|(_, opening)| *opening).min().filter(|first| now < *first)
        }
    }
}
