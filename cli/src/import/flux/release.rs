//! Translates one of Flux's HelmReleases.

use serde_json::{Value, json};
use spokesync_proto::Digest;

use spokesync_render::{prefix, resolve};

use super::{
    installation::{Installation, referent},
    sources::{Translator, take_reference},
};
use crate::import::{
    fields::{Fields, ObjectId, items, text},
    findings::Findings,
};

/// Whether a HelmRelease installs Flux itself, or its operator.
pub fn installs_flux(fields: &Fields, installation: &Installation) -> bool {
    let source = installation.objects.get(&referent(fields.peek("chartRef"), "", &fields.id.namespace));
    let place = source.map_or(fields.peek("chart.spec.chart"), |source| &source["spec"]["url"]);
    matches!(text(place).rsplit('/').next(), Some("flux2" | "flux2-sync" | "flux-operator" | "flux-instance"))
}

/// Returns the spec of its Delivery.
pub fn translate(fields: &mut Fields, translator: &mut Translator<'_>) -> Result<Value, String> {
    let mut stage = if fields.peek("chartRef").is_null() {
        own_chart(fields, "chart.spec", translator)?
    } else {
        referred_chart(fields, translator)?
    };
    let target = fields.text("targetNamespace");
    stage["helm"]["releaseName"] = release_name(fields, &target).into();
    stage["helm"]["crds"] = crd_policy(fields).into();
    stage["helm"]["skipHooks"] = in_both_phases(fields, "disableHooks", &mut translator.plan.findings).into();
    let renderers = fields.each("postRenderers");
    stage["patches"] =
        renderers.iter().flat_map(|path| fields.patches(&format!("{path}.kustomize.patches"))).collect();

    let mut values = fields.take("values");
    let mut values_from = Vec::new();
    for reference in fields.each("valuesFrom") {
        let holder = referent(fields.peek(&reference), "", &fields.id.namespace);
        let mut from = translator.values_from(fields, &reference);
        fields.skip(&format!("{reference}.valuesKey"), "values.yaml");
        from["key"] = fields.text(&format!("{reference}.valuesKey")).into();
        let target_path = fields.text(&format!("{reference}.targetPath"));
        if target_path.contains('[') {
            fields.spoil(
                "spec.valuesFrom.targetPath: it cannot name an item of a list",
                &mut translator.plan.findings,
            );
        }
        if !target_path.is_empty() {
            // Under Flux, such a value overrides even the inline values.
            remove_value(&mut values, &target_path);
            let key = from["key"].as_str().filter(|key| !key.is_empty()).unwrap_or("values.yaml");
            let value = translator.installation.data_of(&holder).and_then(|data| data[key].as_str());
            check_single_value(value, fields, &mut translator.plan.findings);
        }
        from["targetPath"] = target_path.into();
        values_from.push(from);
    }
    let findings = &mut translator.plan.findings;
    let timeouts = ["upgrade.timeout", "install.timeout", "timeout"].map(|path| fields.text(path));
    let component = json!({
        "name": "chart",
        "stages": [stage],
        "targetNamespace": if target.is_empty() { fields.id.namespace.clone() } else { target },
        "values": values,
        "valuesFrom": values_from,
        "wait": !in_both_phases(fields, "disableWait", findings),
        "timeout": timeouts.into_iter().find(|timeout| !timeout.is_empty()),
        "force": fields.flag("upgrade.force"),
        "adoption": "Own",
    });
    fields.needless(&["install.createNamespace"], "a missing namespace is always created", findings);
    fields.needless(
        &["maxHistory", "storageNamespace", "persistentClient"],
        "the agent keeps the release's record",
        findings,
    );
    let retries = ["install.strategy", "upgrade.strategy", "install.remediation"];
    fields.needless(&retries, "the agent keeps trying until the release is ready", findings);
    let remediation = ["upgrade.remediation", "upgrade.cleanupOnFail", "rollback"];
    fields.lost(
        &remediation,
        "for a rollback, give the Delivery a rollout with onFailure: Rollback",
        findings,
    );
    if fields.peek("test.enable") == true {
        fields.lost(
            &["test"],
            "to run Helm's tests, give a step of the Delivery's rollout the check helmTest",
            findings,
        );
    }
    fields.take("test");
    fields.lost(&["uninstall"], "a release is removed as helm uninstall would remove it", findings);
    Ok(json!({"components": [component], "drift": drift(fields)}))
}

/// Removes the value at a dotted path, in which `\.` is a dot within a name.
fn remove_value(values: &mut Value, path: &str) {
    let path = path.replace("\\.", "\0");
    let mut names = Vec::from_iter(path.split('.').map(|name| name.replace('\0', ".")));
    let last = names.pop().unwrap_or_default();
    if let Some(Value::Object(members)) = names.iter().try_fold(values, |inner, name| inner.get_mut(name)) {
        members.remove(&last);
    }
}

/// Flux reads the value for a `targetPath` as `helm --set` would, and here it stays text. `value` is `None` if it is not
/// known.
fn check_single_value(value: Option<&str>, fields: &mut Fields, findings: &mut Findings) {
    let is_plain = |text: &str| {
        !["true", "false", "null"].contains(&text.to_lowercase().as_str())
            && text.parse::<i64>().is_err()
            && !text.starts_with(['{', '"', '\''])
            && !text.contains([',', '\\'])
    };
    match value {
        Some(text) if is_plain(text) => {}
        Some(_) => fields.spoil("spec.valuesFrom.targetPath: its value would stay text; write it into values", findings),
        None => findings.step(
            &fields.title,
            "spec.valuesFrom.targetPath: the value is taken as it is; if it is a number, true, false, a list or in quotes, give it as YAML in values.yaml",
        ),
    }
}

/// The stage for a chart that the fields below `path` describe.
fn own_chart(fields: &mut Fields, path: &str, translator: &mut Translator<'_>) -> Result<Value, String> {
    let field = |name: &str| if path.is_empty() { name.to_owned() } else { format!("{path}.{name}") };
    let reference = take_reference(fields, &field("sourceRef"));
    let is_in_a_repository = reference.kind == "HelmRepository";
    let (source_id, chart) = translator.installation.locate(reference, &fields.text(&field("chart")))?;
    let mut source = translator.source_spec(&source_id)?;
    let verification = translator.verification(fields, &field("verify"));
    if !verification.is_null() {
        source["verify"] = verification;
    }
    let source = translator.add(&source_id, source);
    let findings = &mut translator.plan.findings;
    let version = fields.text(&field("version"));
    fields.needless(&[&field("interval")], "its Source has the interval", findings);
    if fields.text(&field("reconcileStrategy")) != "Revision" && !is_in_a_repository {
        findings.gap(&fields.title, "spec.chart.spec.reconcileStrategy: each change to the chart is delivered, also without a new version");
    }

    let is_optional = fields.flag(&field("ignoreMissingValuesFiles"));
    let paths = fields.take(&field("valuesFiles"));
    let paths = Vec::from_iter(items(&paths).iter().map(text));
    let defaults = if is_in_a_repository { "values.yaml".into() } else { prefix(&chart) + "values.yaml" };
    if !paths.is_empty() && !paths.iter().any(|path| resolve("", path).as_ref() == Some(&defaults)) {
        fields.spoil(
            "spec.chart.spec.valuesFiles: here they add to the chart's values.yaml, and do not replace it",
            findings,
        );
    }
    // Flux finds the files of a chart in git from the repository's root.
    let file = |path| json!({"path": path, "optional": is_optional, "sourceRef": (!is_in_a_repository).then_some(&source)});
    let helm = json!({
        "chart": if chart.is_empty() { "." } else { &chart },
        "version": (is_in_a_repository && version != "*").then_some(version),
        "valuesFiles": Vec::from_iter(paths.into_iter().map(file)),
    });
    Ok(json!({"sourceRef": source, "helm": helm}))
}

/// The stage for `spec.chartRef`.
fn referred_chart(fields: &mut Fields, translator: &mut Translator<'_>) -> Result<Value, String> {
    let id = take_reference(fields, "chartRef");
    if id.kind == "HelmChart" {
        let chart = translator
            .installation
            .objects
            .get(&id)
            .ok_or_else(|| format!("{} was not found", id.title()))?;
        let mut chart = Fields::of(chart);
        let stage = own_chart(&mut chart, "", translator)?;
        if !chart.finish(&mut translator.plan.findings) {
            fields.spoil("its HelmChart lacks something", &mut translator.plan.findings);
        }
        return Ok(stage);
    }
    let (id, folder): (ObjectId, _) = translator.installation.locate(id, "")?;
    let source = translator.source_spec(&id)?;
    // A packaged chart is in a folder of its own name, which is also the end of its URL.
    let name =
        text(&source["oci"]["url"]).trim_end_matches('/').rsplit('/').next().unwrap_or_default().to_owned();
    let chart = [name, folder, ".".into()].into_iter().find(|path| !path.is_empty());
    Ok(json!({"sourceRef": translator.add(&id, source), "helm": {"chart": chart}}))
}

/// The name that Flux gives the release. A takeover needs exactly that.
fn release_name(fields: &mut Fields, target_namespace: &str) -> String {
    let mut name = fields.text("releaseName");
    if name.is_empty() {
        name = [target_namespace, &fields.id.name].join("-").trim_start_matches('-').into();
    }
    if name.len() > 53 { format!("{name:.40}-{:.12}", Digest::of(&name).to_string()) } else { name }
}

/// Flux creates a chart's CRDs at the install, and leaves them alone at an upgrade.
fn crd_policy(fields: &mut Fields) -> &'static str {
    let is_skipped = fields.flag("install.skipCRDs");
    match (fields.text("install.crds").as_str(), fields.text("upgrade.crds").as_str()) {
        (_, "CreateReplace") => "",
        ("Skip", "" | "Skip") => "Skip",
        ("", "" | "Skip") if is_skipped => "Skip",
        _ => "CreateOnly",
    }
}

/// Takes a flag that Flux has once for installs and once for upgrades. It counts only if both are set.
fn in_both_phases(fields: &mut Fields, name: &str, findings: &mut Findings) -> bool {
    let [install, upgrade] = ["install", "upgrade"].map(|phase| fields.flag(&format!("{phase}.{name}")));
    if install != upgrade {
        fields.spoil(&format!("{name}: it cannot differ between an install and an upgrade"), findings);
    }
    install && upgrade
}

fn drift(fields: &mut Fields) -> Value {
    let mode = match fields.text("driftDetection.mode").as_str() {
        "enabled" => "",
        "warn" => "Report",
        _ => "Disabled",
    };
    let mut ignored = Vec::new();
    for rule in fields.each("driftDetection.ignore") {
        let target = fields.target(&format!("{rule}.target"));
        let mut paths = items(&fields.take(&format!("{rule}.paths"))).to_vec();
        // The empty pointer is the whole object.
        if paths.contains(&json!("")) {
            paths.clear();
        }
        ignored.push(json!({"target": if target.is_null() { json!({}) } else { target }, "paths": paths}));
    }
    json!({"mode": mode, "ignore": ignored})
}
