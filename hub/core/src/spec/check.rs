//! What is wrong with a Delivery that its schema cannot tell.

use std::collections::BTreeSet;

use spokesync_api::{ComponentSpec, DeliverySpec, ReadinessRule, Reason, Stage, Target};
use spokesync_expression::{lookup::compile_field, readiness::Rule};
use spokesync_render::{
    Range,
    render::{Matcher, release_name, stage_name, stage_title},
};

use crate::{
    model::{Selector, Status},
    rollout::Strategy,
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

/// `system` is the hub's namespace.
pub fn check(spec: &DeliverySpec, namespace: &str, system: &str) -> Result<Vec<Selector>, Status> {
    let mut errors = Vec::new();
    let within_reach = ["", namespace, system];
    let selectors = Selector::compile_all(&spec.cluster_selectors, "spec.clusterSelectors", &mut errors);
    for (index, dependency) in
        spec.depends_on.iter().enumerate().filter(|(_, other)| !within_reach.contains(&&*other.namespace))
    {
        errors.push(format!(
            "spec.dependsOn[{index}]: namespace {} is neither its own nor the hub's",
            dependency.namespace
        ));
    }
    for (index, rule) in spec.drift.ignore.iter().enumerate() {
        let pointers = rule.paths.iter().filter(|path| !path.starts_with('/') || path.contains(','));
        let faults = pointers
            .map(|path| format!("{path:?} is not a JSON pointer without a comma"))
            .chain(target_fault(&rule.target));
        errors.extend(faults.map(|fault| format!("spec.drift.ignore[{index}]: {fault}")));
    }
    for component in &spec.components {
        errors.extend(
            component_faults(component, spec, &within_reach)
                .into_iter()
                .map(|fault| format!("component {}: {fault}", component.name)),
        );
    }
    errors.extend(spec.rollout.iter().filter_map(|rollout| Strategy::compile(rollout).err()).flatten());
    let needs = |name| {
        spec.components
            .iter()
            .filter(move |component| component.name == name)
            .flat_map(|component| component.depends_on.iter().map(String::as_str))
    };
    match spec.components.iter().find(|component| is_in_cycle(&component.name, needs)) {
        _ if !errors.is_empty() => {
            Err(Status::failed(Reason::InvalidSpec, errors[..errors.len().min(5)].join("; ")))
        }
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
    let unknown = component
        .depends_on
        .iter()
        .filter(|name| spec.components.iter().all(|sibling| sibling.name != **name));
    let mut faults = Vec::from_iter(
        unknown.map(|name| format!("it depends on {name}, which is no component of this Delivery")),
    );
    faults.extend(
        [readiness_faults(&component.readiness), stages_faults(&component.stages, &component.name)].concat(),
    );
    let foreign = component.package_ref.iter().filter(|package| !within_reach.contains(&&*package.namespace));
    faults.extend(foreign.map(|package| {
        format!("packageRef: namespace {} is neither its own nor the hub's", package.namespace)
    }));
    faults
}

pub fn readiness_faults(rules: &[ReadinessRule]) -> Vec<String> {
    let faults = |(index, rule): (usize, &ReadinessRule)| {
        let own = Rule::compile(&rule.ready_if, &rule.failed_if)
            .err()
            .into_iter()
            .chain(target_fault(&rule.target));
        own.map(move |fault| format!("readiness[{index}]: {fault}"))
    };
    rules.iter().enumerate().flat_map(faults).collect()
}

/// `component` is the release name of a chart that has none.
pub fn stages_faults(stages: &[Stage], component: &str) -> Vec<String> {
    let mut faults = Vec::new();
    let mut names = BTreeSet::new();
    let mut releases = BTreeSet::new();
    for (index, stage) in stages.iter().enumerate() {
        let name = stage_name(stage, index);
        let mut own = stage_faults(stage);
        if !names.insert(name) {
            own.push("another stage has this name".into());
        }
        let release = stage.helm.as_ref().map(|helm| release_name(component, helm));
        own.extend(
            release
                .filter(|release| !releases.insert(*release))
                .map(|release| format!("another stage has the releaseName {release}")),
        );
        faults.extend(own.into_iter().map(|fault| format!("{}: {fault}", stage_title(stage, index))));
    }
    faults
}

fn stage_faults(stage: &Stage) -> Vec<String> {
    let files = stage.manifests.as_ref().or(stage.jinja.as_ref());
    let (has_path, is_inline) =
        files.map_or((false, false), |files| (!files.path.is_empty(), !files.inline.is_empty()));
    let is_fed = stage.get.is_some() || stage.grpc.is_some();
    let rules = [
        (has_path && is_inline, "give either path or inline"),
        (stage.jinja.is_some() && !has_path && !is_inline, "give path or inline"),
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
        .and_then(|helm| helm.version.parse::<Range>().err())
        .map(|error| error.to_string());
    let targets = stage.patches.iter().filter_map(|patch| target_fault(patch.target.as_ref()?));
    rules
        .into_iter()
        .filter(|(is_broken, _)| *is_broken)
        .map(|(_, fault)| fault.into())
        .chain(fields)
        .chain(range)
        .chain(targets)
        .collect()
}
