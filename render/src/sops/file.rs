//! The files that SOPS writes: their formats, and which of their values were encrypted.

use std::{collections::HashSet, sync::LazyLock};

use regex::bytes::Regex;
use serde_json::Value;
use spokesync_proto::Digest;

use crate::yaml;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Format {
    Yaml,
    Json,
    Dotenv,
    Ini,
    /// Any other file, which sops stores as one value in a JSON document.
    Binary,
}

impl Format {
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Yaml => "yaml",
            Self::Json => "json",
            Self::Dotenv => "dotenv",
            Self::Ini => "ini",
            Self::Binary => "binary",
        }
    }
}

/// A file that SOPS has encrypted.
pub struct Ciphertext {
    text: String,
    pub(super) format: Format,
}

/// A decrypted file.
#[derive(Default)]
pub struct Plaintext {
    pub content: Vec<u8>,
    /// The values that were encrypted.
    pub secrets: Vec<String>,
    /// The lines that the file does not show in the clear. They have those values as they are written, and comments.
    pub secret_lines: Vec<String>,
}

impl Plaintext {
    pub(super) fn append(&mut self, other: Self) {
        self.content.extend(other.content);
        self.secrets.extend(other.secrets);
        self.secret_lines.extend(other.secret_lines);
    }
}

impl Ciphertext {
    /// Returns `None` if the file is not encrypted. As in Flux, the format is told by how the MAC is written, because
    /// such files often have an ending like `.encrypted`.
    pub fn of(path: &str, bytes: &[u8]) -> Option<Self> {
        static MAC: LazyLock<Regex> = LazyLock::new(|| {
            Regex::new(r#"(?m)(^sops_mac=|^mac *= *|"mac": *"|\bmac: +["']?)ENC\[AES256_GCM,"#)
                .expect("it is constant")
        });
        let text = yaml::text(path, bytes).ok()?;
        let format = match &MAC.captures(text.as_bytes())?[1] {
            b"sops_mac=" => Format::Dotenv,
            [b'"', ..] if is_one_value(&text) && !path.ends_with(".json") => Format::Binary,
            [b'"', ..] => Format::Json,
            start if start.contains(&b'=') => Format::Ini,
            _ => Format::Yaml,
        };
        Some(Self { text: text.replace("\r\n", "\n"), format })
    }

    pub fn digest(&self) -> Digest {
        Digest::of_parts([self.format.name().as_bytes(), self.as_bytes()])
    }

    pub(super) fn as_bytes(&self) -> &[u8] {
        self.text.as_bytes()
    }

    /// Splits a YAML file into the runs of documents that have one MAC, or none. People join files that were encrypted
    /// apart, and sops takes a file only as it has written it.
    pub(super) fn parts(&self) -> Vec<&str> {
        static PATTERNS: LazyLock<[regex::Regex; 2]> = LazyLock::new(|| {
            [r"(?m)^---(?:[ \t]+#.*|[ \t]*)$", r"\bmac: +.?ENC\[.*"]
                .map(|pattern| regex::Regex::new(pattern).expect("it is constant"))
        });
        let [separator, mac] = &*PATTERNS;
        if self.format != Format::Yaml {
            return vec![&self.text];
        }
        let mut parts = Vec::new();
        let (mut part_start, mut document_start, mut part_mac) = (0, 0, None);
        for end in separator.find_iter(&self.text).map(|found| found.start()).chain([self.text.len()]) {
            let own_mac = mac.find(&self.text[document_start..end]).map(|found| found.as_str());
            if own_mac != part_mac && document_start > 0 {
                parts.push(&self.text[part_start..document_start]);
                part_start = document_start;
            }
            (document_start, part_mac) = (end, own_mac);
        }
        parts.push(&self.text[part_start..]);
        parts
    }

    /// The lines of `content` that this file does not show in the clear.
    pub(super) fn secret_lines_in(&self, content: &[u8]) -> Vec<String> {
        fn bare(line: &str) -> &str {
            line.trim().trim_end_matches(',')
        }
        let shown = HashSet::<_>::from_iter(self.text.lines().map(bare));
        let text = String::from_utf8_lossy(content);
        text.lines()
            .map(bare)
            .filter(|line| !line.is_empty() && !shown.contains(line))
            .map(String::from)
            .collect()
    }

    /// The values in `content` that this file does not show in the clear.
    pub(super) fn secrets_in(&self, content: &[u8]) -> Vec<String> {
        let text = String::from_utf8_lossy(content);
        let mut secrets = Vec::new();
        match self.format {
            Format::Yaml | Format::Json => {
                let [hidden, shown] =
                    [self.as_bytes(), content].map(|file| yaml::documents("", file).unwrap_or_default());
                for ((_, hidden), (_, shown)) in hidden.iter().zip(&shown) {
                    collect_secrets(hidden, shown, &mut secrets);
                }
            }
            Format::Dotenv | Format::Ini | Format::Binary => {
                for line in self.secret_lines_in(content) {
                    let value = line.split_once(['=', ':']).map_or(&*line, |(_, value)| value);
                    secrets.push(value.trim().trim_matches(['"', '\'']).to_owned());
                }
            }
        }
        if self.format == Format::Binary {
            secrets.push(text.into());
        }
        secrets
    }
}

fn is_one_value(json: &str) -> bool {
    let document: Value = serde_json::from_str(json).unwrap_or_default();
    document["data"].is_string() && document.as_object().is_some_and(|members| members.len() == 2)
}

fn collect_secrets(hidden: &Value, shown: &Value, secrets: &mut Vec<String>) {
    match shown {
        Value::Object(members) => {
            for (name, member) in members {
                collect_secrets(&hidden[name], member, secrets);
            }
        }
        Value::Array(items) => {
            for (index, item) in items.iter().enumerate() {
                // An encrypted comment is stored as an item, so the positions can differ.
                let is_aligned = hidden.as_array().is_some_and(|hidden| hidden.len() == items.len());
                collect_secrets(if is_aligned { &hidden[index] } else { &Value::Null }, item, secrets);
            }
        }
        _ if hidden == shown => {}
        Value::String(text) => secrets.push(text.clone()),
        Value::Number(number) => secrets.push(number.to_string()),
        Value::Null | Value::Bool(_) => {}
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MAC: &str = "ENC[AES256_GCM,data:AA==,iv:AA==,tag:AA==,type:str]";

    #[test]
    fn the_format_is_told_by_the_mac_and_not_by_the_name() {
        for (path, text, format) in [
            ("a.enc", format!("a: 1\nsops:\n    mac: {MAC}\n"), Some(Format::Yaml)),
            ("a.enc", format!("\u{feff}A=1\r\nsops_mac={MAC}\r\n"), Some(Format::Dotenv)),
            ("a.enc", format!("[sops]\nmac      = {MAC}\n"), Some(Format::Ini)),
            ("a.enc", format!(r#"{{"data": "x", "sops": {{"mac": "{MAC}"}}}}"#), Some(Format::Binary)),
            ("a.json", format!(r#"{{"data": "x", "sops": {{"mac": "{MAC}"}}}}"#), Some(Format::Json)),
            ("a.enc", format!(r#"{{"auths": {{}}, "sops": {{"mac": "{MAC}"}}}}"#), Some(Format::Json)),
            ("a.yaml", "mac: 00:11:22:33:44:55\nsops: a tool\n".into(), None),
        ] {
            assert_eq!(Ciphertext::of(path, text.as_bytes()).map(|file| file.format), format, "{text}");
        }
    }

    #[test]
    fn only_what_was_encrypted_counts_as_a_secret() {
        let secrets = |hidden: String, shown: &str| {
            Ciphertext::of("a", hidden.as_bytes()).unwrap().secrets_in(shown.as_bytes())
        };
        assert_eq!(
            secrets(
                format!("kind: Secret\ndata:\n  a: {MAC}\n  b:\n  - {MAC}\n  - {MAC}\nsops:\n  mac: {MAC}\n"),
                "kind: Secret\ndata:\n  a: hunter2\n  b:\n  # note\n  - 1234\n"
            ),
            ["hunter2", "1234"]
        );
        assert_eq!(secrets(format!("A={MAC}\nB=plain\nsops_mac={MAC}\n"), "A='x=y'\nB=plain\n"), ["x=y"]);
    }
}
