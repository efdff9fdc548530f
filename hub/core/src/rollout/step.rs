//! One step of a rollout, with its approval, its soak and its checks.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use spokesync_api::{Check, CheckProgress, ComponentSpec, HelmTest, PrometheusCheck, RolloutStep};
use spokesync_expression::check::PassIf;

use crate::model::Selector;

const LEAST_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Clone, Default)]
pub struct StepRules {
    pub name: String,
    pub selectors: Vec<Selector>,
    pub needs_approval: bool,
    pub soak: Duration,
    pub queries: Vec<Arc<Query>>,
    /// The `helmTest` checks, each with its name.
    pub tests: Vec<(String, HelmTest)>,
}

/// A Prometheus check that is known to be valid.
pub struct Query {
    pub name: String,
    pub spec: PrometheusCheck,
    pub pass_if: Arc<PassIf>,
}

/// What a cluster's measurements so far come to.
#[derive(PartialEq)]
pub enum Verdict<'a> {
    Passed,
    Open,
    /// The check of this name has failed.
    Failed(&'a str),
}

impl Query {
    fn compile(name: &str, spec: &PrometheusCheck) -> Result<Self, String> {
        if spec.url.is_empty() == spec.service.is_none() {
            return Err("give either url or service".into());
        }
        if spec.service.is_some() && spec.secret_ref.is_some() {
            return Err("secretRef is for url, as the API server passes no login on to a service".into());
        }
        if spec.interval.0 < LEAST_INTERVAL || spec.count < 1 {
            return Err("interval must be at least 1s, and count at least 1".into());
        }
        let pass_if = PassIf::compile(&spec.pass_if).map_err(|error| format!("passIf: {error}"))?;
        Ok(Self { name: name.into(), spec: spec.clone(), pass_if: pass_if.into() })
    }

    pub fn verdict(&self, progress: &[CheckProgress]) -> Verdict<'_> {
        match progress.iter().find(|check| check.name == self.name) {
            Some(check) if check.failed > self.spec.failure_limit => Verdict::Failed(&self.name),
            Some(check) if check.passed >= self.spec.count => Verdict::Passed,
            _ => Verdict::Open,
        }
    }
}

impl StepRules {
    /// Compiles a step. Each fault goes to `errors`, named by its path below `field`.
    pub fn compile(spec: &RolloutStep, field: &str, errors: &mut Vec<String>) -> Self {
        let mut step = Self {
            name: spec.name.clone(),
            selectors: Selector::compile_all(
                &spec.cluster_selectors,
                &format!("{field}.clusterSelectors"),
                errors,
            ),
            needs_approval: spec.approval.is_some(),
            soak: spec.soak.unwrap_or_default().0,
            ..Self::default()
        };
        let mut names = BTreeSet::new();
        for (index, Check { name, prometheus, helm_test }) in spec.checks.iter().enumerate() {
            let field = format!("{field}.checks[{index}]");
            match (prometheus, helm_test) {
                _ if !names.insert(name) => errors.push(format!("{field}: another check is named {name}")),
                (Some(query), None) => match Query::compile(name, query) {
                    Ok(query) => step.queries.push(query.into()),
                    Err(fault) => errors.push(format!("{field}.prometheus: {fault}")),
                },
                (None, Some(test)) => step.tests.push((name.clone(), test.clone())),
                _ => errors.push(format!("{field}: give either prometheus or helmTest")),
            }
        }
        step
    }

    pub fn has_checks(&self) -> bool {
        !self.queries.is_empty() || !self.tests.is_empty()
    }

    /// What the measurements of all the step's queries come to.
    pub fn verdict(&self, progress: &[CheckProgress]) -> Verdict<'_> {
        let mut verdict = Verdict::Passed;
        for query in &self.queries {
            match query.verdict(progress) {
                Verdict::Passed => {}
                Verdict::Open => verdict = Verdict::Open,
                failure => return failure,
            }
        }
        verdict
    }

    /// Whether the step's clusters run the tests of this component's charts.
    pub fn tests(&self, component: &ComponentSpec) -> bool {
        self.tests.iter().any(|(_, test)| covers(test, component))
    }
}

pub fn covers(test: &HelmTest, component: &ComponentSpec) -> bool {
    if test.components.is_empty() {
        component.package_ref.is_some() || component.stages.iter().any(|stage| stage.helm.is_some())
    } else {
        test.components.contains(&component.name)
    }
}
