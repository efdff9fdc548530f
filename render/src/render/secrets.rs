//! The secret values that went into a render, and where they have come out.

use std::{collections::BTreeSet, fmt};

use aho_corasick::AhoCorasick;
use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::{Value, json};
use spokesync_proto::Unit;
use spokesync_runtime::escaped_forms;

/// The length of the shortest secret that is looked for inside other text. Hiding anything shorter would garble that
/// text, and protect little.
pub const SHORTEST_SECRET: usize = 4;
/// The most objects that are listed as confidential one by one.
const MAX_HOLDERS: usize = 1000;
/// The most bytes of values that are listed.
const MAX_HELD_BYTES: usize = 64 * 1024;

#[derive(Clone, Default)]
pub struct Secrets(BTreeSet<String>);

impl fmt::Debug for Secrets {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} secrets", self.0.len())
    }
}

/// The ways in which templates commonly print a text or a number.
pub fn spellings(scalar: &Value) -> Vec<String> {
    match scalar {
        Value::String(text) => {
            escaped_forms(text).into_iter().chain([BASE64_STANDARD.encode(text)]).collect()
        }
        Value::Number(number) => {
            // Helm reads each number as a float, and prints a large one with an exponent.
            let float = format!("{:e}", number.as_f64().unwrap_or_default());
            let (digits, exponent) = float.split_once('e').unwrap_or_default();
            vec![number.to_string(), format!("{digits}e+{exponent:0>2}")]
        }
        _ => Vec::new(),
    }
}

impl Secrets {
    /// Adds the texts and numbers in `value`. A text also counts line by line, as templates indent it.
    pub fn add(&mut self, value: &Value) {
        match value {
            Value::Object(members) => members.values().for_each(|member| self.add(member)),
            Value::Array(items) => items.iter().for_each(|item| self.add(item)),
            Value::String(text) if !text.trim().is_empty() => {
                self.0.extend(text.lines().map(str::trim).filter(|line| !line.is_empty()).map(String::from));
                self.0.extend(spellings(value));
            }
            Value::Number(_) => self.0.extend(spellings(value)),
            _ => {}
        }
    }

    pub fn extend(&mut self, other: &Self) {
        self.0.extend(other.0.iter().cloned());
    }

    /// The keys of the objects, other than Secrets, that hold one of the values, and the values that they hold. See
    /// `ContentTerms::confidential` and `ContentTerms::secret_values`.
    pub(super) fn holders(&self, unit: &Unit) -> anyhow::Result<(Vec<String>, Vec<String>)> {
        if self.0.is_empty() {
            return Ok(Default::default());
        }
        let as_in_json = |secret: &String| {
            let quoted = json!(secret).to_string();
            if secret.len() < SHORTEST_SECRET { quoted } else { quoted[1..quoted.len() - 1].to_owned() }
        };
        let finder = AhoCorasick::new(self.0.iter().map(as_in_json))?;
        let mut holders = Vec::new();
        let mut is_held = vec![false; self.0.len()];
        for clause in unit.clauses().filter(|clause| !clause.key().kind.is_secret()) {
            let mut holds_any = false;
            for manifest in clause.hooks().map(|hook| hook.manifest).chain([clause.manifest.clone()]) {
                for found in finder.find_overlapping_iter(&manifest.json()[..]) {
                    (holds_any, is_held[found.pattern()]) = (true, true);
                }
            }
            holders.extend(holds_any.then(|| clause.key().to_string()));
        }
        let mut held =
            Vec::from_iter(self.0.iter().zip(is_held).filter(|(_, is_held)| *is_held).map(|(it, _)| it));
        // Passwords are short, and must not lose their room to certificates.
        held.sort_by_key(|value| value.len());
        let mut room = MAX_HELD_BYTES;
        let held = held
            .into_iter()
            .take_while(|value| room.checked_sub(value.len()).map(|left| room = left).is_some());
        Ok((if holders.len() > MAX_HOLDERS { vec!["*".into()] } else { holders }, held.cloned().collect()))
    }

    pub fn finder(self) -> anyhow::Result<SecretFinder> {
        let long = AhoCorasick::new(self.0.iter().filter(|secret| secret.len() >= SHORTEST_SECRET))?;
        Ok(SecretFinder { all: self, long })
    }
}

pub struct SecretFinder {
    all: Secrets,
    long: AhoCorasick,
}

impl SecretFinder {
    pub fn is_empty(&self) -> bool {
        self.all.0.is_empty()
    }

    /// Whether a text holds one of the values, as it is or under base64.
    pub fn are_in(&self, text: &str) -> bool {
        let holds = |text: &str| self.all.0.contains(text.trim()) || self.long.is_match(text);
        holds(text)
            || BASE64_STANDARD.decode(text.trim()).is_ok_and(|bytes| holds(&String::from_utf8_lossy(&bytes)))
    }
}
