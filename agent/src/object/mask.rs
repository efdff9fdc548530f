//! Takes secret values out of what is shown to people on the hub.
//!
//! A Secret loses all its values. An object that the hub has marked as confidential loses its free text, into which a
//! template may have put a secret in any form. In all other text, the known secret values are replaced.

use std::{
    collections::{BTreeSet, HashSet},
    sync::Arc,
};

use aho_corasick::{AhoCorasick, MatchKind};
use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::Value;
use spokesync_api::names::annotation;
use spokesync_proto::{GroupKind, Manifest};
use spokesync_runtime::escaped_forms;

pub const MASKED: &str = "(masked)";
/// The shortest value that is looked for in other text. Replacing shorter ones, such as `admin`, would garble it.
const SHORTEST_VALUE: usize = 8;
/// The same for one line of a value that has several, where short lines are mostly syntax.
const SHORTEST_LINE: usize = 20;
/// The shortest value that is looked for inside the fields of a confidential object.
const SHORTEST_IN_A_FIELD: usize = 4;
/// The words by which the key of a short line in a Secret's file says that its value is secret.
const TELLING_WORDS: [&str; 4] = ["pass", "secret", "token", "key"];
/// The fields of Kubernetes' own kinds whose text, or whose keys and values, are the author's.
const FREE_FIELDS: [&str; 12] = [
    "annotations",
    "args",
    "binaryData",
    "command",
    "data",
    "options",
    "parameters",
    "repository",
    "stringData",
    "url",
    "value",
    "volumeAttributes",
];
/// How the annotations start that only controllers write, and that copy no content.
const PLAIN_ANNOTATIONS: [&str; 4] =
    ["spokesync.io/", "meta.helm.sh/", "kubernetes.io/service-account.", "deployment.kubernetes.io/"];
/// The columns of a table that hold counts, states, times or names in any kind.
const PLAIN_COLUMNS: [&str; 6] = ["Age", "Data", "Name", "Ready", "Status", "Type"];

/// What a mask is made from.
#[derive(Clone, Default, PartialEq)]
pub struct KnownSecrets {
    pub secrets: Vec<Arc<Manifest>>,
    /// See `ContentTerms::secret_values`.
    pub values: Vec<String>,
}

#[derive(Default)]
pub struct Mask {
    long: Option<AhoCorasick>,
    /// The values that are too short to be replaced in any text.
    short: Vec<String>,
}

/// What is done to a value.
#[derive(Clone, Copy, PartialEq)]
enum Care {
    /// Known secret values in it are replaced.
    Search,
    /// The same, and it is hidden if it holds even a short one.
    Suspect,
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
        if trimmed.len() >= SHORTEST_VALUE {
            values.push(BASE64_STANDARD.encode(&value).into());
        }
        if !trimmed.contains(&b'\n') {
            values.push(trimmed.into());
            continue;
        }
        for line in String::from_utf8_lossy(trimmed).lines().map(str::trim) {
            let is_telling = |key: &str| TELLING_WORDS.iter().any(|word| key.to_lowercase().contains(word));
            let setting = line.split_once([':', '=']).filter(|(key, _)| is_telling(key));
            values.extend(setting.map(|(_, value)| value.trim_matches([' ', '"', '\'', ',']).into()));
            values.extend((line.len() >= SHORTEST_LINE).then(|| line.into()));
        }
    }
    values
}

fn is_built_in(kind: &GroupKind) -> bool {
    !kind.group().contains('.') || kind.group().ends_with(".k8s.io")
}

impl KnownSecrets {
    pub fn extend(&mut self, other: &Self) {
        self.secrets.extend_from_slice(&other.secrets);
        self.values.extend_from_slice(&other.values);
    }
}

impl Mask {
    pub fn of(KnownSecrets { secrets, values }: &KnownSecrets) -> anyhow::Result<Self> {
        let all = secrets
            .iter()
            .flat_map(|secret| values_of(secret))
            .chain(values.iter().map(|it| it.clone().into()));
        let mut long = BTreeSet::from_iter(all.filter(|value| value.len() >= SHORTEST_VALUE));
        // Names are shown, so a word of a Secret's own name, such as `postgres`, is no secret.
        for word in secrets.iter().flat_map(|secret| secret.key.name.split(['-', '.'])) {
            long.remove(word.as_bytes());
        }
        let forms =
            Vec::from_iter(long.iter().flat_map(|value| str::from_utf8(value)).flat_map(escaped_forms));
        long.extend(forms.into_iter().map(Vec::from));
        let build = || AhoCorasick::builder().match_kind(MatchKind::LeftmostLongest).build(&long);
        Ok(Self {
            long: (!long.is_empty()).then(build).transpose()?,
            short: values.iter().filter(|value| value.len() < SHORTEST_VALUE).cloned().collect(),
        })
    }

    pub fn bytes(&self, text: Vec<u8>) -> Vec<u8> {
        let Some(values) = self.long.as_ref().filter(|values| values.is_match(&text)) else { return text };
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

    pub fn cell(&self, kind: &GroupKind, column: &str, text: &str, is_confidential: bool) -> String {
        let care = match (is_confidential, is_built_in(kind)) {
            _ if PLAIN_COLUMNS.iter().any(|plain| plain.eq_ignore_ascii_case(column)) => return text.into(),
            (false, _) => Care::Search,
            (true, true) => Care::Suspect,
            (true, false) => Care::Hide,
        };
        let mut cell = Value::from(text);
        self.replace(&mut cell, care, MASKED);
        cell.as_str().unwrap_or_default().into()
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
        let has_a_short_one = |text: &String| {
            self.short
                .iter()
                .any(|short| text == short || short.len() >= SHORTEST_IN_A_FIELD && text.contains(short))
        };
        match value {
            Value::String(text) if care == Care::Suspect && has_a_short_one(text) => *value = mark.into(),
            Value::String(text) if care != Care::Hide && !has_a_secret(text) => {
                if self.long.as_ref().is_some_and(|values| values.is_match(text.as_str())) {
                    *text = self.text(text).replace(MASKED, mark);
                }
            }
            Value::Number(_) if care != Care::Hide => {}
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
    let is_built_in = is_built_in(kind);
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
                if let Some(labels) = member.get_mut("labels") {
                    visit_member("labels", labels, care, true, treat);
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
    // Such a field names an object, or a part of one.
    if has_known_fields && value.is_string() && (name == "name" || name.ends_with("Name")) {
        return;
    }
    let care = if is_a_secret(value) { Care::Hide } else { care };
    let has_known_fields = has_known_fields && !FREE_FIELDS.contains(&name);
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
        Value::String(_) if has_known_fields && care == Care::Hide => treat(value, Care::Suspect),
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
        let file = "a:\n  other: 0123456789abcdef0123\n  pass: \"a b/c+d!e\"\n  host: localhost\n";
        let secret =
            json!({"data": {"password": "aHVudGVyMjI="}, "stringData": {"user": "admin", "file": file}});
        let secrets = vec![Manifest::new(key, "v1", "secrets", secret).into()];
        Mask::of(&KnownSecrets { secrets, values: vec!["from-the-hub".into(), "pin7".into()] }).unwrap()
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
            let container = json!({"name": "c", "image": "i", "args": [value], "env": [{"name": "PW", "value": value}], "probe": {"path": "/ok"}});
            json!({"spec": {"priority": 1, "nodeName": "n", "containers": [container]}, "status": {"message": "m"}})
        };
        assert_eq!(masked("", "Pod", pod("x"), true), pod(MASKED));
        let copies = |a: &str, b: &str| json!({"metadata": {"labels": {"a": a}}, "spec": {"host": b}, "status": {"message": a}});
        assert_eq!(masked("", "Pod", copies("from-the-hub", "a-pin7-b"), true), copies(MASKED, MASKED));
        let custom = masked("example.com", "Login", json!({"spec": {"key": "x", "pin": 1234}}), true);
        assert_eq!(custom["spec"], json!({"key": MASKED, "pin": MASKED}));
    }

    #[test]
    fn delivered_values_are_replaced_in_text_unless_they_are_short_or_a_name() {
        let text = mask().text("admin:hunter22 aHVudGVyMjI= a: other: 0123456789abcdef0123");
        assert_eq!(text, "admin:(masked) (masked) a: (masked)");
        assert_eq!(mask().text("//u:a+b%2Fc%2Bd%21e@localhost"), "//u:(masked)@localhost");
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
