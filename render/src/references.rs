//! Finds the paths outside its own folder that a file may make a render read. It must miss none, and may find too many.

use serde_json::Value;

use crate::{
    artifact::{parent, resolve},
    budget,
    render::jinja::may_include,
    yaml,
};

/// The files whose paths are relative to their own folder.
const WITH_PATHS: [&str; 7] = [
    "kustomization.yaml",
    "kustomization.yml",
    "Kustomization",
    "Chart.yaml",
    "Chart.lock",
    "requirements.yaml",
    "requirements.lock",
];
const MAX_REFERENCES: usize = 1000;
const MAX_PARSED_BYTES: usize = 256 << 10;
/// The path of the artifact's root, which stands for all files.
const EVERYTHING: String = String::new();

pub fn references(path: &str, content: &[u8]) -> Vec<String> {
    let Ok(text) = yaml::text(path, content) else {
        return if names_paths(path) { vec![EVERYTHING] } else { Vec::new() };
    };
    // A template can include any file. The paths of a plugin are relative to whichever kustomization uses it.
    let is_a_plugin = text.contains("builtin") && text.contains("apiVersion") && text.contains("../");
    if may_include(&text) || is_a_plugin && !names_paths(path) {
        return vec![EVERYTHING];
    }
    if !names_paths(path) {
        return Vec::new();
    }
    if content.len() > MAX_PARSED_BYTES {
        return vec![EVERYTHING];
    }
    // Words are found even in a file that is broken, and parsing finds paths with spaces or escapes.
    let mut texts =
        Vec::from_iter(text.split(|c: char| c.is_whitespace() || "\"',=[]{}".contains(c)).map(String::from));
    let documents = budget::within_now(budget::TENANT_BYTES, || yaml::documents(path, content));
    for (_, document) in documents.iter().flatten() {
        collect_texts(document, &mut texts);
    }
    let outward =
        texts.iter().filter(|text| text.contains("..")).map(|text| text.trim_start_matches("file://"));
    let mut paths = Vec::from_iter(outward.filter_map(|text| resolve(parent(path), text)));
    paths.sort();
    paths.dedup();
    if paths.len() > MAX_REFERENCES { vec![EVERYTHING] } else { paths }
}

fn names_paths(path: &str) -> bool {
    path.rsplit('/').next().is_some_and(|name| WITH_PATHS.contains(&name))
}

fn collect_texts(value: &Value, texts: &mut Vec<String>) {
    match value {
        Value::Object(members) => members.values().for_each(|member| collect_texts(member, texts)),
        Value::Array(items) => items.iter().for_each(|item| collect_texts(item, texts)),
        Value::String(text) => {
            texts.push(text.clone());
            // A generator's file can be given as `key=path`.
            texts.extend(text.rsplit_once('=').map(|(_, path)| path.to_owned()));
        }
        _ => {}
    }
}
