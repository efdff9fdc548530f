//! Translates a source of an Application that is a Helm chart.

use std::collections::BTreeMap;

use serde_json::{Map, Value, json};
use spokesync_render::{render::merge, yaml};

use super::placeholder;
use crate::import::{
    fields::{Fields, items, text},
    plan::Plan,
};

/// Where a chart and its values files are.
pub struct Place<'a> {
    /// The chart's folder, or its name in a repository.
    pub folder: String,
    pub version: String,
    /// The reference to the chart's Source.
    pub source: &'a Value,
    /// A name and a spec for the Source of each `ref` in the Application.
    pub named: &'a BTreeMap<String, (String, Value)>,
}

pub fn component(
    fields: &mut Fields,
    path: &str,
    place: Place<'_>,
    plan: &mut Plan,
) -> Result<Value, String> {
    let field = |name: &str| format!("{path}.helm.{name}");
    let is_optional = fields.flag(&field("ignoreMissingValueFiles"));
    let mut files = Vec::new();
    for file in items(&fields.take(&field("valueFiles"))).iter().map(text) {
        let (source, file) = if let Some(rest) = file.strip_prefix('$') {
            let (reference, file) = rest.split_once('/').unwrap_or((rest, ""));
            let (name, spec) =
                place.named.get(reference).ok_or_else(|| format!("no source has the ref {reference}"))?;
            (plan.source(&plan.system.clone(), name, spec.clone()), file)
        } else if let Some(from_the_root) = file.strip_prefix('/') {
            (place.source.clone(), from_the_root)
        } else {
            (Value::Null, file)
        };
        if file.contains("://") || file.contains(['*', '$']) {
            fields
                .spoil("spec.source.helm.valueFiles: each must be one file in a Source", &mut plan.findings);
            continue;
        }
        let is_plain = source.is_null() && !is_optional;
        files.push(if is_plain {
            json!(file)
        } else {
            json!({"path": file, "sourceRef": source, "optional": is_optional})
        });
    }

    let as_text = fields.text(&field("values"));
    let mut values = match fields.take(&field("valuesObject")) {
        Value::Object(values) => values,
        _ => match yaml::document("spec.source.helm.values", as_text.as_bytes())
            .map_err(|error| format!("{error:#}"))?
        {
            Value::Object(values) => values,
            Value::Null => Map::new(),
            _ => return Err("spec.source.helm.values is not a map".into()),
        },
    };
    for parameter in fields.each(&field("parameters")) {
        let [name, value] = ["name", "value"].map(|part| fields.text(&format!("{parameter}.{part}")));
        let is_text = fields.flag(&format!("{parameter}.forceString"));
        if name.contains('[') || value.contains(['$', '\\']) || value.starts_with('{') {
            fields.spoil(
                &format!("spec.source.helm.parameters: write {name} into values by hand"),
                &mut plan.findings,
            );
        } else {
            merge(&mut values, as_values(&name, if is_text { value.into() } else { typed(value) }));
        }
    }
    let mut values = Value::from(values);
    let template = placeholder::split_values(&mut values)
        .ok_or("a value has the cluster's URL, which the hub does not know")?;

    fields.needless(&[&field("version")], "the hub has one Helm, which takes all charts", &mut plan.findings);
    fields.lost(
        &[&field("passCredentials")],
        "a login goes only to the repository's own host",
        &mut plan.findings,
    );
    fields.take(&field("skipTests"));
    let mut release_name = fields.text(&field("releaseName"));
    if release_name.is_empty() {
        release_name = fields.id.name.clone();
    }
    let helm = json!({
        "chart": if place.folder.is_empty() { "." } else { &place.folder },
        "version": place.version,
        "releaseName": release_name,
        "valuesFiles": files,
        "crds": fields.flag(&field("skipCrds")).then_some("Skip"),
    });
    Ok(json!({"stages": [{"helm": helm}], "values": values, "valuesTemplate": template}))
}

/// Types a value as `helm --set` does.
fn typed(value: String) -> Value {
    match (value.to_lowercase().as_str(), value.parse::<i64>()) {
        ("true", _) => true.into(),
        ("false", _) => false.into(),
        ("null", _) => Value::Null,
        (_, Ok(number)) if value == "0" || !value.starts_with('0') => number.into(),
        _ => value.into(),
    }
}

/// The values that have `value` at this dotted path, in which `\.` is a dot within a name.
fn as_values(path: &str, value: Value) -> Map<String, Value> {
    let path = path.replace("\\.", "\0");
    let nested = path.rsplit('.').fold(value, |inner, name| json!({name.replace('\0', "."): inner}));
    nested.as_object().cloned().unwrap_or_default()
}
