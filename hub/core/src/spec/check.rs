//! The checks of a Delivery's spec that the CRD's schema cannot make.

use std::collections::BTreeSet;

use spokesync_api::{ComponentSpec, DeliverySpec, ReadinessRule, Reason, Stage, Target, is_template};
use spokesync_expression::{lookup::compile_field, readiness::Rule};
use spokesync_render::{
    Range,
    render::{Matcher, release_name, stage_name, stage_title},
    variant::template_faults,
};

use crate::{
    model::{Selector, Status},
    rollout::{Strategy, covers},
};

pub fn is_in_cycle<'a, Next: IntoIterator<Item = &'a str>>(
    start: &'a str,
    next: impl Fn(&'a str) -> Next,
) -> bool {
    let mut open = vec![start];
    let mut seen = BTreeSet::new();
    while let Some(node) = open.pop() {
        open.extend(next(node).into_iter().filter(|node| seen.insert(*node)));
    }
    seen.contains(start)
}

/// What is wrong with the checks of the Delivery's rollout, given its components.
fn check_faults(spec: &DeliverySpec) -> Vec<String> {
    let mut faults = Vec::new();
    let checks = spec.rollout.iter().flat_map(|rollout| &rollout.steps).flat_map(|step| &step.checks);
    for (name, test) in checks.filter_map(|check| Some((&check.name, check.helm_test.as_ref()?))) {
        let is_missing = |name: &&String| spec.components.iter().all(|component| component.name != **name);
        if let Some(missing) = test.components.iter().find(is_missing) {
            faults.push(format!("check {name}: there is no component {missing}"));
        } else if !spec.components.iter().any(|component| covers(test, component)) {
            faults.push(format!("check {name}: no component has a chart to test"));
        }
    }
    faults
}

/// Checks a Delivery's spec, and returns its compiled cluster selectors. `namespace` is the Delivery's namespace, and
/// `system` is the hub's.
pub fn check(spec: &DeliverySpec, namespace: &str, system: &str) -> Result<Vec<Selector>, Status> {
    let mut errors = Vec::new();
    let within_reach = ["", namespace, system];
    let selectors = Selector::compile_all(&spec.cluster_selectors, "spec.clusterSelectors", &mut errors);
    for (index, dependency) in spec.depends_on.iter().enumerate() {
        if !within_reach.contains(&&*dependency.namespace) {
            errors.push(format!(
                "spec.dependsOn[{index}]: namespace {} is neither its own nor the hub's",
                dependency.namespace
            ));
        }
    }
    for (index, rule) in spec.drift.ignore.iter().enumerate() {
        let pointers = rule.paths.iter().filter(|path| !path.starts_with('/') || path.contains(','));
        let faults = pointers
            .map(|path| format!("{path:?} is not a JSON pointer without a comma"))
            .chain(target_fault(&rule.target));
        errors.extend(faults.map(|fault| format!("spec.drift.ignore[{index}]: {fault}")));
    }
    for component in &spec.components {
        for fault in component_faults(component, spec, &within_reach) {
            errors.push(format!("component {}: {fault}", component.name));
        }
    }
    if let Some(rollout) = &spec.rollout
        && let Err(faults) = Strategy::compile(rollout)
    {
        errors.extend(faults);
    }
    errors.extend(check_faults(spec));
    if !errors.is_empty() {
        return Err(Status::failed(Reason::InvalidSpec, errors[..errors.len().min(5)].join("; ")));
    }
    let needs = |name| {
        spec.components
            .iter()
            .filter(move |component| component.name == name)
            .flat_map(|component| component.depends_on.iter().map(String::as_str))
    };
    match spec.components.iter().find(|component| is_in_cycle(&component.name, needs)) {
        Some(component) => Err(Status::failed(
            Reason::DependencyCycle,
            format!("component {} depends on itself, through dependsOn", component.name),
        )),
        None => Ok(selectors),
    }
}

fn target_fault(target: &Target) -> Option<String> {
    Matcher::new(target).err().map(|error| error.to_string())
}

fn component_faults(component: &ComponentSpec, spec: &DeliverySpec, within_reach: &[&str]) -> Vec<String> {
    let mut faults = Vec::new();
    for name in &component.depends_on {
        if spec.components.iter().all(|sibling| sibling.name != *name) {
            faults.push(format!("it depends on {name}, which is no component of this Delivery"));
        }
    }
    faults.extend(readiness_faults(&component.readiness));
    faults.extend(stages_faults(&component.stages, &component.name));
    faults.extend(template_faults(component));
    if let Some(package) = &component.package_ref
        && !within_reach.contains(&&*package.namespace)
    {
        faults.push(format!("packageRef: namespace {} is neither its own nor the hub's", package.namespace));
    }
    faults
}

pub fn readiness_faults(rules: &[ReadinessRule]) -> Vec<String> {
    let faults = |(index, rule): (usize, &ReadinessRule)| {
        let expression_fault = Rule::compile(&rule.ready_if, &rule.failed_if).err();
        let rule_faults = expression_fault.into_iter().chain(target_fault(&rule.target));
        rule_faults.map(move |fault| format!("readiness[{index}]: {fault}"))
    };
    rules.iter().enumerate().flat_map(faults).collect()
}

/// What is wrong with a list of stages. `component` is the release name for a chart that sets no `releaseName`.
pub fn stages_faults(stages: &[Stage], component: &str) -> Vec<String> {
    let mut faults = Vec::new();
    let mut names = BTreeSet::new();
    let mut releases = BTreeSet::new();
    for (index, stage) in stages.iter().enumerate() {
        let name = stage_name(stage, index);
        let mut of_this_stage = stage_faults(stage);
        if !names.insert(name) {
            of_this_stage.push("another stage has this name".into());
        }
        if let Some(helm) = &stage.helm {
            let release = release_name(component, helm);
            if !releases.insert(release) {
                of_this_stage.push(format!("another stage has the releaseName {release}"));
            }
        }
        for fault in of_this_stage {
            faults.push(format!("{}: {fault}", stage_title(stage, index)));
        }
    }
    faults
}

fn stage_faults(stage: &Stage) -> Vec<String> {
    let files = stage.manifests.as_ref().or(stage.jinja.as_ref());
    let has_path = files.is_some_and(|files| !files.path.is_empty());
    let is_inline = files.is_some_and(|files| !files.inline.is_empty());
    let is_fed = stage.get.is_some() || stage.grpc.is_some();
    let rules = [
        (has_path && is_inline, "give either path or inline"),
        (stage.jinja.is_some() && !has_path && !is_inline, "give path or inline"),
        (
            stage.jinja.as_ref().is_some_and(|jinja| jinja.skip_subfolders),
            "skipSubfolders is only for manifests",
        ),
        (!is_inline && !is_fed && stage.source_ref.is_none(), "it needs a sourceRef"),
        (is_fed && stage.source_ref.is_some(), "a stage of this type reads no Source; remove its sourceRef"),
        (is_fed && stage.name.is_empty(), "it needs a name, by which later stages read its result"),
        (
            stage.get.is_some() && (stage.substitute || !stage.patches.is_empty()),
            "it has no objects to patch or substitute in",
        ),
    ];
    let fields = stage.get.iter().flat_map(|get| &get.fields);
    let fields =
        fields.filter_map(|(name, source)| Some(format!("fields.{name}: {}", compile_field(source).err()?)));
    let range = stage
        .helm
        .as_ref()
        .filter(|helm| !is_template(&helm.version))
        .and_then(|helm| helm.version.parse::<Range>().err())
        .map(|error| error.to_string());
    let targets = stage.patches.iter().filter_map(|patch| target_fault(patch.target.as_ref()?));
    let broken_rules =
        rules.into_iter().filter(|(is_broken, _)| *is_broken).map(|(_, fault)| String::from(fault));
    broken_rules.chain(fields).chain(range).chain(targets).collect()
}
