//! Reads files as kubectl does. An error names file, line and cause, and quotes no line, which may be
//! a Secret's.

use std::{
    fs::{self, File},
    io::{self, Read},
    path::Path,
};

use anyhow::{Context, anyhow, bail, ensure};
use serde_json::Value;
use serde_saphyr::{DuplicateKeyPolicy, Spanned};

const MAX_FILE_BYTES: usize = 64 * 1024 * 1024;
/// As for an object that the hub delivers.
const MAX_DEPTH: usize = 127;

pub struct Manifest {
    /// `file:line`.
    pub place: String,
    pub object: Value,
}

/// A file, the manifests directly in a folder, or `-` for stdin.
pub fn read(path: &Path) -> anyhow::Result<Vec<Manifest>> {
    let cannot_read = || format!("cannot read {}", path.display());
    if path == "-" {
        return read_from("stdin", io::stdin());
    } else if !path.is_dir() {
        return read_from(&path.to_string_lossy(), File::open(path).with_context(cannot_read)?);
    }
    let entries = fs::read_dir(path).and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
    let mut files: Vec<std::path::PathBuf> = entries.with_context(cannot_read)?;
    files.retain(|file| {
        !file.is_dir()
            && file.extension().is_some_and(|end| ["yaml", "yml", "json"].iter().any(|known| end == *known))
    });
    files.sort();
    files.iter().try_fold(Vec::new(), |mut all, file| {
        all.extend(read(file)?);
        Ok(all)
    })
}

fn read_from(name: &str, file: impl Read) -> anyhow::Result<Vec<Manifest>> {
    let mut bytes = Vec::new();
    file.take(MAX_FILE_BYTES as u64 + 1)
        .read_to_end(&mut bytes)
        .with_context(|| format!("cannot read {name}"))?;
    ensure!(bytes.len() <= MAX_FILE_BYTES, "{name} is larger than 64 MiB; split it");
    let (text, _, is_garbled) = encoding_rs::UTF_8.decode(&bytes);
    if is_garbled {
        bail!(
            "{name}:{}: it is not UTF-8",
            line_at(&text, text.find(char::REPLACEMENT_CHARACTER).unwrap_or_default())
        );
    }
    // YAML in flow style starts with a brace too.
    let documents = json_documents(&text).map_or_else(|| yaml_documents(name, &text), Ok)?;
    let mut manifests = Vec::new();
    documents
        .into_iter()
        .try_for_each(|(line, object)| add(&mut manifests, format!("{name}:{line}"), object))?;
    Ok(manifests)
}

fn line_at(text: &str, offset: usize) -> u64 {
    text[..offset].matches('\n').count() as u64 + 1
}

/// One after another, as `jq` prints them.
fn json_documents(text: &str) -> Option<Vec<(u64, Value)>> {
    let (mut values, mut documents, mut line) =
        (serde_json::Deserializer::from_str(text).into_iter::<Value>(), Vec::new(), 1);
    loop {
        let start = values.byte_offset();
        let Some(value) = values.next() else { return Some(documents) };
        let source = &text[start..values.byte_offset()];
        documents.push((line + line_at(source, source.find('{')?) - 1, value.ok()?));
        line += line_at(source, source.len()) - 1;
    }
}

fn yaml_documents(name: &str, text: &str) -> anyhow::Result<Vec<(u64, Value)>> {
    let options = serde_saphyr::options! {
        legacy_octal_numbers: true,
        duplicate_keys: DuplicateKeyPolicy::LastWins,
        with_snippet: false,
        alias_limits: serde_saphyr::alias_limits! { max_total_replayed_events: 200_000 },
        // A bundle of CRDs goes past the defaults.
        budget: serde_saphyr::budget! {
            max_documents: 100_000,
            max_depth: MAX_DEPTH,
            max_nodes: 5_000_000,
            max_events: 10_000_000,
            max_total_scalar_bytes: MAX_FILE_BYTES,
            enforce_alias_anchor_ratio: false,
        },
    };
    let documents: Vec<Spanned<Value>> =
        serde_saphyr::from_multiple_with_options(text, options).map_err(|error| {
            let line = error.location().map(|location| format!(":{}", location.line())).unwrap_or_default();
            anyhow!("{name}{line}: {}", error.without_snippet())
        })?;
    Ok(documents.into_iter().map(|document| (document.referenced.line(), document.value)).collect())
}

fn add(manifests: &mut Vec<Manifest>, place: String, mut object: Value) -> anyhow::Result<()> {
    if object.is_null() {
        return Ok(());
    }
    ensure!(object.is_object(), "{place}: it is not a Kubernetes object");
    if object["kind"].as_str().is_some_and(|kind| kind.ends_with("List"))
        && let Some(items) = object.get_mut("items")
    {
        let items = items.as_array_mut().map(std::mem::take).unwrap_or_default();
        return items
            .into_iter()
            .enumerate()
            .try_for_each(|(index, item)| add(manifests, format!("{place}, item {}", index + 1), item));
    }
    for (field, pointer) in
        [("apiVersion", "/apiVersion"), ("kind", "/kind"), ("metadata.name", "/metadata/name")]
    {
        let is_set = object.pointer(pointer).and_then(Value::as_str).is_some_and(|text| !text.is_empty());
        ensure!(is_set, "{place}: {field} is missing, or is not text");
    }
    manifests.push(Manifest { place, object });
    Ok(())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    const HEAD: &str = "apiVersion: v1\nkind: A\nmetadata: {name: a}\n";

    fn objects(bytes: impl AsRef<[u8]>) -> Vec<Value> {
        read_from("f", bytes.as_ref()).unwrap().into_iter().map(|manifest| manifest.object).collect()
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
        saved.iter().for_each(|bytes| assert_eq!(objects(bytes), [object.clone(), object.clone()]));
        assert!(objects("# nothing\n").is_empty() && objects("").is_empty());
    }

    #[test]
    fn an_error_names_the_line_and_quotes_no_value() {
        let error = |bytes: &[u8]| read_from("f", bytes).err().unwrap().to_string();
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
    fn aliases_cannot_blow_a_small_file_up() {
        let level = |n: u32| format!("l{n}: &l{n} [{}]\n", format!("*l{},", n - 1).repeat(10));
        let bomb = format!("{HEAD}l0: &l0 x\n{}", String::from_iter((1..12).map(level)));
        assert!(read_from("f", bomb.as_bytes()).is_err());
    }
}
