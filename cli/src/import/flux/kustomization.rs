//! Translates one of Flux's Kustomizations.

use serde_json::{Value, json};

use super::{
    installation::PARTS_OF_FLUX,
    sources::{Translator, take_reference},
};
use crate::import::fields::{Fields, deletion, items};

/// Returns the spec of its Delivery.
pub fn translate(fields: &mut Fields, translator: &mut Translator<'_>) -> Result<Value, String> {
    let reference = take_reference(fields, "sourceRef");
    let (source_id, path) = translator.installation.locate(reference, &fields.text("path"))?;
    let mut source = translator.source_spec(&source_id)?;
    if !fields.peek("decryption").is_null() {
        fields.skip("decryption.provider", "sops");
        let mut secret = translator.secret(fields, "decryption.secretRef");
        if secret.is_null() {
            let advice = "create the Secret sops on the hub, which may be empty, and give the hub Flux's cloud identity";
            translator.plan.findings.step(&fields.title, advice);
            secret = json!({"name": "sops"});
        }
        source["decryption"] = json!({"secretRef": secret});
    }

    let mut patches = fields.patches("patches");
    let metadata = json!({"labels": fields.take("commonMetadata.labels"), "annotations": fields.take("commonMetadata.annotations")});
    patches.extend(common_metadata(metadata));
    let contents = translator.installation.contents.get(&fields.id).cloned().unwrap_or_default();
    if contents.has_flux_objects {
        patches.push(deletion(json!({"group": r".+\.fluxcd\.io|fluxcd\.controlplane\.io"})));
    }
    if contents.has_flux {
        patches.push(deletion(json!({"labelSelector": PARTS_OF_FLUX})));
    }
    let substitutes = fields.peek("postBuild").is_object();
    let stage = json!({
        "sourceRef": translator.add(&source_id, source), "kustomize": take_build(fields, &path), "patches": patches, "substitute": substitutes,
    });
    let mut values_from = Vec::new();
    for reference in fields.each("postBuild.substituteFrom") {
        let mut from = translator.values_from(fields, &reference);
        from["key"] = "*".into();
        values_from.push(from);
    }

    // A component that is missing fails the render, and so is not missed.
    fields.take("ignoreMissingComponents");
    let has_checks = !items(&fields.take("healthChecks")).is_empty();
    let waits_for_all = fields.flag("wait");
    if has_checks && !waits_for_all {
        translator
            .plan
            .findings
            .gap(&fields.title, "spec.healthChecks: it waits for all its own objects instead");
    }
    let readiness =
        Vec::from_iter(fields.each("healthCheckExprs").iter().map(|rule| readiness_rule(fields, rule)));
    let prunes = fields.flag("prune");
    let deletion_policy = fields.text("deletionPolicy");
    if !prunes && ["Delete", "WaitForTermination"].contains(&deletion_policy.as_str()) {
        translator
            .plan
            .findings
            .gap(&fields.title, "spec.deletionPolicy: without prune, nothing is ever deleted");
    }
    let component = json!({
        "name": "manifests",
        "stages": [stage],
        "targetNamespace": fields.text("targetNamespace"),
        "values": fields.take("postBuild.substitute"),
        "valuesFrom": values_from,
        "wait": waits_for_all || has_checks,
        "readiness": readiness,
        "timeout": fields.text("timeout"),
        "force": fields.flag("force"),
        "prune": prunes,
        "adoption": prunes.then_some("Own"),
    });
    Ok(
        json!({"components": [component], "deletionPolicy": (deletion_policy == "Orphan").then_some("Orphan")}),
    )
}

/// Takes what Flux sets in the kustomization at `path`, as the settings of a `kustomize` stage.
pub fn take_build(fields: &mut Fields, path: &str) -> Value {
    let mut images = Vec::new();
    for image in fields.each("images") {
        let members = ["name", "newName", "newTag", "digest"]
            .map(|name| (name, fields.text(&format!("{image}.{name}"))));
        images.push(Value::from_iter(members));
    }
    json!({
        "path": path, "components": fields.texts("components"), "images": images,
        "namePrefix": fields.text("namePrefix"), "nameSuffix": fields.text("nameSuffix"),
    })
}

/// A patch that gives all objects these labels and annotations, if there are any.
fn common_metadata(mut metadata: Value) -> Option<Value> {
    metadata.as_object_mut()?.retain(|_, map| map.is_object());
    if metadata.as_object()?.is_empty() {
        return None;
    }
    metadata["name"] = "any".into();
    let patch = json!({"apiVersion": "v1", "kind": "Any", "metadata": metadata});
    Some(json!({"patch": patch.to_string(), "target": {"kind": ".*"}}))
}

fn readiness_rule(fields: &mut Fields, path: &str) -> Value {
    let [api_version, kind, current, failed, in_progress] =
        ["apiVersion", "kind", "current", "failed", "inProgress"]
            .map(|field| fields.text(&format!("{path}.{field}")));
    // Flux looks at `inProgress` first.
    let unless_in_progress = |rule: String| {
        if in_progress.is_empty() || rule.is_empty() { rule } else { format!("!({in_progress}) && ({rule})") }
    };
    let group = api_version.split_once('/').map_or("", |(group, _)| group);
    json!({
        "target": {"group": regex::escape(group), "kind": kind},
        "readyIf": unless_in_progress(current),
        "failedIf": unless_in_progress(failed),
    })
}
