//! Reads YAML and JSON files as kubectl does. An error names the file, the line and the cause. It never quotes the
//! line, which may be part of a Secret.

mod builder;
mod scalar;

use std::{borrow::Cow, path::Path};

use anyhow::{Context, anyhow, bail, ensure};
use serde_json::Value;
use spokesync_api::{marks::ARGO_HOOK, names::annotation};
use spokesync_proto::Digest;

use self::builder::{Builder, Filter};
pub use self::scalar::Dialect;
use crate::budget::{self, Metered};

pub const MAX_FILE_BYTES: usize = 64 * 1024 * 1024;

#[derive(Clone, Debug)]
pub struct Object {
    /// Where the object comes from, for messages, as `file:line`.
    pub place: String,
    pub object: Value,
}

pub fn is_manifest(path: impl AsRef<Path>) -> bool {
    path.as_ref()
        .extension()
        .is_some_and(|end| ["yaml", "yml", "json"].iter().any(|known| end.eq_ignore_ascii_case(known)))
}

/// Reads the Kubernetes objects in a file. Lists are flattened, and empty documents are skipped.
pub fn objects(name: &str, bytes: &[u8]) -> anyhow::Result<Vec<Object>> {
    let mut objects = Vec::new();
    for (line, document) in documents(name, bytes)? {
        add(&mut objects, format!("{name}:{line}"), document)?;
    }
    Ok(objects)
}

/// Reads the documents in a file, each with the number of its first line.
pub fn documents(name: &str, bytes: &[u8]) -> anyhow::Result<Vec<(u64, Value)>> {
    documents_in(Dialect::Kubectl, name, bytes)
}

pub fn documents_in(dialect: Dialect, name: &str, bytes: &[u8]) -> anyhow::Result<Vec<(u64, Value)>> {
    let text = text(name, bytes)?;
    let before = budget::mark();
    if let Some(documents) = json_documents(&text) {
        return Ok(documents.into_iter().map(|(line, Metered(document))| (line, document)).collect());
    }
    // The text is not JSON, but part of it may have been parsed, as YAML in flow style starts with a brace too.
    budget::rewind(before);
    yaml_documents(name, &text, dialect, &|_, _| true)
}

/// Reads a file that has at most one document. Returns null if it has none.
pub fn document(name: &str, bytes: &[u8]) -> anyhow::Result<Value> {
    only(name, yaml_documents(name, &text(name, bytes)?, Dialect::Kubectl, &|_, _| true)?)
}

/// Reads one document with all scalars but null as text, so that the version `1.10` does not become a number. The
/// result has only the members that `is_wanted` accepts.
pub fn texts(name: &str, bytes: &[u8], is_wanted: Filter<'_>) -> anyhow::Result<Value> {
    only(name, yaml_documents(name, &text(name, bytes)?, Dialect::Text, is_wanted)?)
}

fn only(name: &str, documents: Vec<(u64, Value)>) -> anyhow::Result<Value> {
    let mut documents = documents.into_iter().map(|(_, document)| document);
    let first = documents.next().unwrap_or_default();
    ensure!(documents.next().is_none(), "{name}: it has more than one document");
    Ok(first)
}

pub fn text<'a>(name: &str, bytes: &'a [u8]) -> anyhow::Result<Cow<'a, str>> {
    ensure!(bytes.len() <= MAX_FILE_BYTES, "{name} is larger than 64 MiB; split it");
    let (text, _, is_garbled) = encoding_rs::UTF_8.decode(bytes);
    if is_garbled {
        bail!(
            "{name}:{}: it is not UTF-8",
            line_at(&text, text.find(char::REPLACEMENT_CHARACTER).unwrap_or_default())
        );
    }
    Ok(text)
}

fn line_at(text: &str, offset: usize) -> u64 {
    text[..offset].matches('\n').count() as u64 + 1
}

/// Reads JSON objects that follow one another, as `jq` prints them. Returns `None` if the text is anything else.
fn json_documents(text: &str) -> Option<Vec<(u64, Metered)>> {
    let mut values = serde_json::Deserializer::from_str(text).into_iter::<Metered>();
    let mut documents = Vec::new();
    let mut line = 1;
    loop {
        let start = values.byte_offset();
        let Some(value) = values.next() else { return Some(documents) };
        let source = &text[start..values.byte_offset()];
        documents.push((line + line_at(source, source.find('{')?) - 1, value.ok()?));
        line += line_at(source, source.len()) - 1;
    }
}

fn yaml_documents(
    name: &str,
    text: &str,
    dialect: Dialect,
    is_wanted: Filter<'_>,
) -> anyhow::Result<Vec<(u64, Value)>> {
    let mut builder = Builder::new(text, dialect, is_wanted);
    builder.documents().map_err(|error| anyhow!("{name}:{}: {error}", builder.line))
}

pub(crate) fn add(manifests: &mut Vec<Object>, place: String, mut object: Value) -> anyhow::Result<()> {
    if object.is_null() {
        return Ok(());
    }
    ensure!(object.is_object(), "{place}: it is not a Kubernetes object");
    if object["kind"].as_str().is_some_and(|kind| kind.ends_with("List"))
        && let Some(items) = object.get_mut("items")
    {
        ensure!(items.is_array() || items.is_null(), "{place}: items is not a list");
        let items = items.as_array_mut().map(std::mem::take).unwrap_or_default();
        for (index, item) in items.into_iter().enumerate() {
            add(manifests, format!("{place}, item {}", index + 1), item)?;
        }
        return Ok(());
    }
    name_generated(&mut object).with_context(|| place.clone())?;
    for (field, pointer) in
        [("apiVersion", "/apiVersion"), ("kind", "/kind"), ("metadata.name", "/metadata/name")]
    {
        let is_set = object.pointer(pointer).and_then(Value::as_str).is_some_and(|text| !text.is_empty());
        ensure!(is_set, "{place}: {field} is missing, or is not text");
    }
    manifests.push(Object { place, object });
    Ok(())
}

/// Names a hook that has a `generateName` and no name. The name depends only on the hook's content, so that an agent
/// which restarts finds the hook again and does not run it twice.
fn name_generated(object: &mut Value) -> anyhow::Result<()> {
    let metadata = &object["metadata"];
    if !metadata["name"].is_null() {
        return Ok(());
    }
    let Some(prefix) = metadata["generateName"].as_str() else { return Ok(()) };
    let is_hook =
        [ARGO_HOOK, annotation::HELM_HOOK].iter().any(|key| metadata["annotations"][key].is_string());
    ensure!(is_hook, "it has metadata.generateName and no name, which only a hook may have");
    let name = format!("{prefix:.55}{:.8}", Digest::of(object.to_string()).to_string());
    object["metadata"]["name"] = name.into();
    Ok(())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    const HEAD: &str = "apiVersion: v1\nkind: A\nmetadata: {name: a}\n";

    fn objects(bytes: impl AsRef<[u8]>) -> Vec<Value> {
        super::objects("f", bytes.as_ref()).unwrap().into_iter().map(|manifest| manifest.object).collect()
    }

    #[test]
    fn every_way_of_saving_the_same_objects_gives_the_same() {
        let object = json!({"apiVersion": "v1", "kind": "A", "metadata": {"name": "a"}, "spec": {"mode": 420, "on1": true, "text": "é\n"}});
        let yaml = format!(
            "# one\n---\n{HEAD}spec:\n  <<: &base {{mode: 0644}}\n  on1: yes # why\n  text: |\n    é\n"
        );
        let yaml = format!("{yaml}---\n---\n{yaml}---\n");
        let utf16 = Vec::from_iter(format!("\u{feff}{yaml}").encode_utf16().flat_map(u16::to_le_bytes));
        let list = json!({"apiVersion": "v1", "kind": "List", "items": [object, object]});
        let saved = [
            format!("\u{feff}{}", yaml.replace('\n', "\r\n")).into_bytes(),
            yaml.into_bytes(),
            utf16,
            format!("{object:#}\n{object}").replace("  ", "\t").into_bytes(),
            format!("{object}\n---\n{object}").into_bytes(),
            list.to_string().into_bytes(),
        ];
        for bytes in &saved {
            assert_eq!(objects(bytes), [object.clone(), object.clone()]);
        }
        assert!(objects("# nothing\n").is_empty() && objects("").is_empty());
    }

    #[test]
    fn an_error_names_the_line_and_quotes_no_value() {
        let error = |bytes: &[u8]| super::objects("f", bytes).err().unwrap().to_string();
        assert_eq!(
            error(format!("{HEAD}---\n\nkind: A\n").as_bytes()),
            "f:6: apiVersion is missing, or is not text"
        );
        assert_eq!(
            error(b"\n{\"kind\": \"List\", \"items\": [7]}"),
            "f:2, item 1: it is not a Kubernetes object"
        );
        assert_eq!(error(b"a: b\nc: \xe9\n"), "f:2: it is not UTF-8");
        let broken = error(format!("{HEAD}stringData:\n  password: hunter2: x\n").as_bytes());
        assert!(broken.starts_with("f:5: ") && !broken.contains("hunter2"), "{broken}");
    }

    #[test]
    fn kustomize_and_charts_have_their_own_rules_for_words() {
        let file = b"on: yes\nversion: 1.10\na: 1\n<<: {a: 2}\nnone:\n";
        let read = |dialect| documents_in(dialect, "f", file).unwrap().remove(0).1;
        assert_eq!(read(Dialect::Kubectl), json!({"true": true, "version": 1.1, "a": 2, "none": null}));
        assert_eq!(read(Dialect::Kustomize), json!({"on": "yes", "version": 1.1, "a": 1, "none": null}));
        assert_eq!(texts("f", file, &|_, key| key == "version").unwrap(), json!({"version": "1.10"}));
    }

    #[test]
    fn nesting_has_a_limit_that_aliases_cannot_get_around() {
        let nested = |inner: &str| format!("{}{inner}{}", "[".repeat(100), "]".repeat(100));
        assert!(document("f", nested("1").as_bytes()).is_ok());
        for text in [nested(&nested("1")), format!("a: &a {}\nb: {}", nested("1"), nested("*a"))] {
            assert!(document("f", text.as_bytes()).unwrap_err().to_string().contains("nested"));
        }
    }

    #[test]
    fn aliases_cannot_blow_a_small_file_up() {
        let level = |n: u32| format!("l{n}: &l{n} [{}]\n", format!("*l{},", n - 1).repeat(10));
        let bomb = format!("{HEAD}l0: &l0 x\n{}", String::from_iter((1..12).map(level)));
        assert!(super::objects("f", bomb.as_bytes()).is_err());
    }
}
