//! Takes secret values out of what is shown to people on the hub.
//!
//! A Secret loses all its values. So does an object that the hub has marked as confidential, but for the fields that
//! only name other things. In all other text, the values of the Secrets that were delivered beside it are replaced.

use std::{collections::HashSet, sync::Arc};

use aho_corasick::{AhoCorasick, MatchKind};
use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::Value;
use spokesync_api::names::annotation;
use spokesync_proto::{GroupKind, Manifest};

pub const MASKED: &str = "(masked)";
/// The shortest value that is looked for in other text. Replacing shorter ones, such as `admin`, would garble it.
const SHORTEST_VALUE: usize = 8;
/// The same for one line of a value that has several, where short lines are mostly syntax.
const SHORTEST_LINE: usize = 20;
/// The fields of Kubernetes' own kinds that only name or classify something, and how the names of others end.
const NAMING_FIELDS: [&str; 15] = [
    "apiVersion",
    "effect",
    "fieldPath",
    "image",
    "imageID",
    "key",
    "kind",
    "labels",
    "matchLabels",
    "mountPath",
    "name",
    "namespace",
    "operator",
    "protocol",
    "type",
];
const NAMING_ENDINGS: [&str; 2] = ["Name", "Policy"];
/// The maps whose keys are the author's, and so say nothing about their values.
const FREE_MAPS: [&str; 4] = ["annotations", "binaryData", "data", "stringData"];
/// How the annotations start that only controllers write, and that copy no content.
const PLAIN_ANNOTATIONS: [&str; 4] =
    ["spokesync.io/", "meta.helm.sh/", "kubernetes.io/service-account.", "deployment.kubernetes.io/"];
/// The columns of a table that hold counts, states, times or names.
const PLAIN_COLUMNS: [&str; 14] = [
    "Age",
    "Available",
    "Completions",
    "Current",
    "Data",
    "Desired",
    "Duration",
    "Name",
    "Node",
    "Ready",
    "Restarts",
    "Status",
    "Type",
    "Up-to-date",
];

/// The values of some Secrets.
#[derive(Default)]
pub struct Mask(Option<AhoCorasick>);

/// What is done to a value.
#[derive(Clone, Copy, PartialEq)]
enum Care {
    /// Known secret values in it are replaced.
    Search,
    Hide,
}

fn values_of(secret: &Manifest) -> Vec<Vec<u8>> {
    let object: Value = serde_json::from_slice(secret.json()).unwrap_or_default();
    let texts =
        |field: &str| object[field].as_object().into_iter().flatten().filter_map(|(_, text)| text.as_str());
    let decoded = texts("data").filter_map(|text| BASE64_STANDARD.decode(text).ok());
    let mut values = Vec::new();
    for value in decoded.chain(texts("stringData").map(Vec::from)) {
        let trimmed = value.trim_ascii();
        let shortest = if trimmed.contains(&b'\n') { SHORTEST_LINE } else { SHORTEST_VALUE };
        let lines = trimmed.split(|byte| *byte == b'\n').map(<[u8]>::trim_ascii);
        values.extend(lines.filter(|line| line.len() >= shortest).map(Vec::from));
        if trimmed.len() >= SHORTEST_VALUE {
            values.push(BASE64_STANDARD.encode(&value).into());
        }
    }
    values
}

impl Mask {
    pub fn of(secrets: &[Arc<Manifest>]) -> anyhow::Result<Self> {
        if secrets.is_empty() {
            return Ok(Self::default());
        }
        let values = secrets.iter().flat_map(|secret| values_of(secret));
        Ok(Self(Some(AhoCorasick::builder().match_kind(MatchKind::LeftmostLongest).build(values)?)))
    }

    pub fn bytes(&self, text: Vec<u8>) -> Vec<u8> {
        let Some(values) = self.0.as_ref().filter(|values| values.is_match(&text)) else { return text };
        let mut masked = Vec::new();
        values.replace_all_with_bytes(&text, &mut masked, |_, _, out| {
            out.extend_from_slice(MASKED.as_bytes());
            true
        });
        masked
    }

    pub fn text(&self, text: &str) -> String {
        String::from_utf8_lossy(&self.bytes(text.into())).into_owned()
    }

    pub fn cell(&self, column: &str, text: &str, is_confidential: bool) -> String {
        if PLAIN_COLUMNS.iter().any(|plain| plain.eq_ignore_ascii_case(column)) {
            text.into()
        } else if is_confidential {
            MASKED.into()
        } else {
            self.text(text)
        }
    }

    pub fn object(&self, kind: &GroupKind, object: &mut Value, is_confidential: bool) {
        visit(kind, object, is_confidential, &mut |value, care| self.replace(value, care, MASKED));
    }

    /// Masks two versions of an object, so that hidden values which differ still do.
    pub fn versions(&self, kind: &GroupKind, mut versions: [&mut Value; 2], is_confidential: bool) {
        let [old, new] = versions.each_mut().map(|object| {
            let mut values = HashSet::new();
            visit(kind, object, is_confidential, &mut |value, _| values.extend([value.to_string()]));
            values
        });
        for (object, mark) in versions.into_iter().zip(["(masked, old)", "(masked, new)"]) {
            visit(kind, object, is_confidential, &mut |value, care| {
                let is_in_both = old.contains(&value.to_string()) && new.contains(&value.to_string());
                self.replace(value, care, if is_in_both { MASKED } else { mark });
            });
        }
    }

    fn replace(&self, value: &mut Value, care: Care, mark: &str) {
        match value {
            Value::String(text) if care == Care::Search && !has_a_secret(text) => {
                if self.0.as_ref().is_some_and(|values| values.is_match(text.as_str())) {
                    *text = self.text(text).replace(MASKED, mark);
                }
            }
            Value::Number(_) if care == Care::Search => {}
            _ => *value = mark.into(),
        }
    }
}

/// Whether a text is the JSON of a Secret or has one in it, as a tool's copy of what it last applied may.
fn has_a_secret(text: &str) -> bool {
    fn search(value: &Value) -> bool {
        match value {
            Value::Object(members) => is_a_secret(value) || members.values().any(search),
            Value::Array(items) => items.iter().any(search),
            _ => false,
        }
    }
    text.contains("\"Secret\"") && serde_json::from_str(text).is_ok_and(|value| search(&value))
}

fn is_a_secret(value: &Value) -> bool {
    value["kind"] == "Secret" && (value["data"].is_object() || value["stringData"].is_object())
}

/// Calls `treat` with each text and number of the object that might be or hold a secret.
fn visit(
    kind: &GroupKind,
    object: &mut Value,
    is_confidential: bool,
    treat: &mut impl FnMut(&mut Value, Care),
) {
    // Helm can keep a release, with all its Secrets, in a ConfigMap.
    let is_a_release = kind.parts() == ("", "ConfigMap") && object["metadata"]["labels"]["owner"] == "helm";
    let care = if is_confidential || kind.is_secret() || is_a_release { Care::Hide } else { Care::Search };
    let is_built_in = !kind.group().contains('.') || kind.group().ends_with(".k8s.io");
    for (name, member) in object.as_object_mut().into_iter().flatten() {
        match name.as_str() {
            "apiVersion" | "kind" => {}
            "metadata" => {
                for (key, value) in
                    member.get_mut("annotations").and_then(Value::as_object_mut).into_iter().flatten()
                {
                    // The digest is of the content, so it would let someone test guesses.
                    if key == annotation::DIGEST
                        || !PLAIN_ANNOTATIONS.iter().any(|start| key.starts_with(start))
                    {
                        treat(value, care);
                    }
                }
            }
            "status" => visit_member(name, member, Care::Search, is_built_in, treat),
            _ => visit_member(name, member, care, is_built_in, treat),
        }
    }
}

/// `has_known_fields` is whether the names of fields are Kubernetes' own.
fn visit_member(
    name: &str,
    value: &mut Value,
    care: Care,
    has_known_fields: bool,
    treat: &mut impl FnMut(&mut Value, Care),
) {
    let only_names = NAMING_FIELDS.contains(&name) || NAMING_ENDINGS.iter().any(|end| name.ends_with(end));
    let is_a_label_map = matches!(name, "labels" | "matchLabels");
    if has_known_fields && only_names && (value.is_string() || is_a_label_map) {
        return;
    }
    let care = if is_a_secret(value) { Care::Hide } else { care };
    let has_known_fields = has_known_fields && !FREE_MAPS.contains(&name);
    match value {
        Value::Object(members) => {
            for (name, member) in members {
                visit_member(name, member, care, has_known_fields, treat);
            }
        }
        Value::Array(items) => {
            items.iter_mut().for_each(|item| visit_member("", item, care, has_known_fields, treat));
        }
        // The numbers of Kubernetes' own kinds are counts, ports and times.
        Value::Number(_) if has_known_fields => {}
        Value::String(_) | Value::Number(_) => treat(value, care),
        Value::Null | Value::Bool(_) => {}
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn mask() -> Mask {
        let key = GroupKind::new("", "Secret").object("shop", "db");
        let file = "a:\n  token: 0123456789abcdef0123\n";
        let secret =
            json!({"data": {"password": "aHVudGVyMjI="}, "stringData": {"user": "admin", "file": file}});
        Mask::of(&[Manifest::new(key, "v1", "secrets", secret).into()]).unwrap()
    }

    fn masked(group: &str, kind: &str, mut object: Value, is_confidential: bool) -> Value {
        mask().object(&GroupKind::new(group, kind), &mut object, is_confidential);
        object
    }

    #[test]
    fn a_secret_keeps_its_keys_and_loses_its_values_and_their_copies() {
        let secret = |value: &str| {
            let annotations =
                json!({annotation::LAST_APPLIED: value, annotation::DIGEST: value, annotation::UNIT: "u"});
            json!({"type": "Opaque", "data": {"name": value, "key": value}, "metadata": {"name": "a", "annotations": annotations}})
        };
        assert_eq!(masked("", "Secret", secret("c2hvcnQ="), false), secret(MASKED));
    }

    #[test]
    fn a_secret_inside_another_object_is_masked() {
        let inner = json!({"kind": "Secret", "data": {"a": "Yg=="}});
        let outer = json!({"metadata": {"annotations": {"copy": inner.to_string()}}, "spec": {"items": [inner], "b": "c"}});
        let text = masked("example.com", "Bundle", outer, false).to_string();
        assert!(!text.contains("Yg==") && text.contains(r#""b":"c""#), "{text}");
        let release = json!({"metadata": {"labels": {"owner": "helm"}}, "data": {"release": "H4sI"}});
        assert_eq!(masked("", "ConfigMap", release, false)["data"]["release"], MASKED);
    }

    #[test]
    fn a_confidential_workload_keeps_what_is_needed_to_debug_it() {
        let pod = |value: &str| {
            let container =
                json!({"name": "c", "image": "i", "args": [value], "env": [{"name": "PW", "value": value}]});
            json!({"spec": {"priority": 1, "nodeName": "n", "containers": [container]}, "status": {"message": "m"}})
        };
        assert_eq!(masked("", "Pod", pod("x"), true), pod(MASKED));
        let custom = masked("example.com", "Login", json!({"spec": {"key": "x", "pin": 1234}}), true);
        assert_eq!(custom["spec"], json!({"key": MASKED, "pin": MASKED}));
    }

    #[test]
    fn delivered_values_are_replaced_in_text_unless_they_are_short_or_a_name() {
        let text = mask().text("admin:hunter22 aHVudGVyMjI= a: token: 0123456789abcdef0123");
        assert_eq!(text, "admin:(masked) (masked) a: (masked)");
        let pod =
            json!({"metadata": {"name": "hunter22-0"}, "spec": {"containers": [{"args": ["-p=hunter22"]}]}});
        let pod = masked("", "Pod", pod, false);
        assert_eq!(pod["metadata"]["name"], "hunter22-0");
        assert_eq!(pod["spec"]["containers"][0]["args"][0], "-p=(masked)");
    }

    #[test]
    fn hidden_values_that_differ_still_differ() {
        let [mut old, mut new] = ["b", "c"].map(|value| json!({"data": {"same": "a", "other": value}}));
        Mask::default().versions(&GroupKind::new("", "Secret"), [&mut old, &mut new], false);
        assert_eq!(old["data"], json!({"same": MASKED, "other": "(masked, old)"}));
        assert_eq!(new["data"], json!({"same": MASKED, "other": "(masked, new)"}));
    }
}
