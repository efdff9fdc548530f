//! Refuses objects that SOPS has encrypted, as the ciphertext would overwrite the working value on a cluster.

use std::sync::LazyLock;

use anyhow::ensure;
use base64::{Engine, prelude::BASE64_STANDARD_NO_PAD};
use regex::bytes::Regex;
use serde_json::Value;

use crate::yaml::Object;

/// How many layers of base64 are searched. A Secret can hold a file which holds another Secret.
const BASE64_DEPTH: usize = 3;

pub const ADVICE: &str = "it is encrypted with SOPS; set the Source's spec.decryption, which decrypts whole manifests, \
                          values files and the inputs of generators, or leave it out with spec.ignore";

pub fn refuse(objects: &[Object]) -> anyhow::Result<()> {
    for Object { place, object } in objects {
        let is_encrypted = object["sops"].get("mac").is_some() || is_in_value(object);
        ensure!(!is_encrypted, "{place}: {ADVICE}");
    }
    Ok(())
}

fn is_in_value(value: &Value) -> bool {
    match value {
        Value::Object(members) => members.values().any(is_in_value),
        Value::Array(items) => items.iter().any(is_in_value),
        Value::String(text) => is_in_text(text.as_bytes(), BASE64_DEPTH),
        _ => false,
    }
}

fn is_in_text(text: &[u8], depth: usize) -> bool {
    static PATTERNS: LazyLock<[Regex; 2]> = LazyLock::new(|| {
        [r"(?-u)ENC\[AES256_GCM,data:[A-Za-z0-9+/=]*[,\]]", r"(?-u)[A-Za-z0-9+/]{28}[A-Za-z0-9+/\r\n]*"]
            .map(|pattern| Regex::new(pattern).expect("it is constant"))
    });
    let [ciphertext, base64] = &*PATTERNS;
    let is_in_run = |run: &[u8]| {
        let letters = Vec::from_iter(run.iter().copied().filter(|byte| !byte.is_ascii_whitespace()));
        let whole_groups = &letters[..letters.len() / 4 * 4];
        BASE64_STANDARD_NO_PAD.decode(whole_groups).is_ok_and(|inner| is_in_text(&inner, depth - 1))
    };
    ciphertext.is_match(text) || depth > 0 && base64.find_iter(text).any(|run| is_in_run(run.as_bytes()))
}

#[cfg(test)]
mod tests {
    use base64::prelude::BASE64_STANDARD;
    use serde_json::json;

    use super::*;

    #[test]
    fn ciphertext_is_found_wherever_it_is_nested_and_a_mention_of_it_is_not() {
        let file = "user: shop\npassword: ENC[AES256_GCM,data:q83v,iv:AAAA,tag:AAAA,type:str]\n";
        let encoded = BASE64_STANDARD.encode(file);
        let wrapped = format!("{}\n{}", &encoded[..32], &encoded[32..]);
        let twice = BASE64_STANDARD.encode(format!("kind: Secret\ndata:\n  conf: {encoded}\n"));
        for text in [file, &encoded, &wrapped, &twice] {
            assert!(is_in_value(&json!({"spec": {"env": [{"value": text}]}})), "{text}");
        }
        for text in ["values start with ENC[AES256_GCM,data:...]", &BASE64_STANDARD.encode("x".repeat(100))] {
            assert!(!is_in_value(&json!({"description": text})), "{text}");
        }
    }
}
