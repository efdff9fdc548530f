//! Substitutes variables: `${name}` and its other forms. They are expanded within each string of an object, so a value
//! can never add a field or an object.

use std::collections::BTreeMap;

use anyhow::{Context, bail, ensure};
use regex::RegexBuilder;
use serde_json::{Map, Value};
use spokesync_api::names::annotation;

use super::clauses::MAX_OBJECT_BYTES;
use crate::budget;

/// The operators that Flux supports. The first match counts, so each comes before any operator that is a prefix of it.
const OPERATORS: [&str; 16] =
    [":=", ":-", "=", ":", "^^", "^", ",,", ",", "##", "#", "%%", "%", "//", "/#", "/%", "/"];
const QUOTES: [&str; 2] = ["\"", "'"];
const MAX_DEPTH: usize = 10;
const PATTERN_BYTES: usize = 32 << 10;
const FLUX_SWITCH: &str = "kustomize.toolkit.fluxcd.io/substitute";
/// The fields below which Kubernetes wants text, however much a value looks like a number.
const TEXT_FIELDS: [&str; 14] = [
    "annotations",
    "args",
    "command",
    "data",
    "env",
    "labels",
    "matchExpressions",
    "matchLabels",
    "name",
    "namespace",
    "nodeSelector",
    "parameters",
    "selector",
    "stringData",
];

pub type Variables = BTreeMap<String, String>;

pub fn variables(values: &Map<String, Value>, cluster: &Value) -> Variables {
    let scalar = |(name, value): (&str, &Value)| match value {
        Value::String(text) => Some((name.into(), text.clone())),
        Value::Number(_) | Value::Bool(_) => Some((name.into(), value.to_string())),
        _ => None,
    };
    values
        .iter()
        .map(|(name, value)| (name.as_str(), value))
        .chain([("CLUSTER_NAME", cluster)])
        .filter_map(scalar)
        .collect()
}

pub fn expand(object: &mut Value, variables: &Variables) -> anyhow::Result<()> {
    let is_off = |map: &str| {
        [annotation::SUBSTITUTE, FLUX_SWITCH]
            .iter()
            .filter_map(|key| object["metadata"][map][key].as_str())
            .any(|word| word.eq_ignore_ascii_case("disabled"))
    };
    if is_off("labels") || is_off("annotations") {
        Ok(())
    } else {
        Expansion { variables, room: MAX_OBJECT_BYTES }.value(object, false)
    }
}

struct Expansion<'a> {
    variables: &'a Variables,
    /// How many more bytes variables may add to the object.
    room: usize,
}

impl Expansion<'_> {
    fn value(&mut self, value: &mut Value, wants_text: bool) -> anyhow::Result<()> {
        match value {
            Value::Object(members) => {
                for (name, mut member) in std::mem::take(members) {
                    let wants_text = wants_text || TEXT_FIELDS.contains(&name.as_str());
                    self.value(&mut member, wants_text)?;
                    members.insert(self.scalar(&name)?.0, member);
                }
            }
            Value::Array(items) => items.iter_mut().try_for_each(|item| self.value(item, wants_text))?,
            Value::String(text) if text.contains('$') => {
                let (expanded, was_quoted) = self.scalar(text)?;
                if !wants_text
                    && !was_quoted
                    && let Some(typed) = as_number_or_boolean(&expanded)
                {
                    *value = typed;
                } else {
                    *value = expanded.into();
                }
            }
            _ => {}
        }
        Ok(())
    }

    /// Expands the variables in one string. Flux reads the result as YAML, so its users write `${quote}${v}${quote}` or
    /// `${v:="1"}` to keep a number as text. Such quotes are removed. Returns the text, and whether it had them.
    fn scalar(&mut self, text: &str) -> anyhow::Result<(String, bool)> {
        let pieces = self.pieces(text, 0)?;
        let whole = joined(&pieces);
        let has_marks =
            [pieces.first(), pieces.last()].iter().all(|end| end.is_some_and(|end| end.may_quote));
        let inside = QUOTES.iter().find_map(|quote| whole.strip_prefix(quote)?.strip_suffix(quote));
        if has_marks && let Some(inside) = inside {
            return Ok((inside.into(), true));
        }
        Ok((whole, false))
    }

    fn pieces(&mut self, mut rest: &str, depth: usize) -> anyhow::Result<Vec<Piece>> {
        ensure!(depth <= MAX_DEPTH, "variables are nested more than {MAX_DEPTH} deep");
        let plain = |text: &str| (!text.is_empty()).then(|| Piece { text: text.into(), may_quote: false });
        let mut pieces = Vec::new();
        while let Some((before, after)) = rest.split_once('$') {
            pieces.extend(plain(before));
            let Some(after) = after.strip_prefix('{') else {
                pieces.extend(plain("$"));
                rest = after.strip_prefix('$').unwrap_or(after);
                continue;
            };
            let end = end_of_form(after).context("a ${ is not closed; write $${ to leave it alone")?;
            let piece = self.form(&after[..end], depth + 1)?;
            self.room =
                self.room.checked_sub(piece.text.len()).context("it expands to too large an object")?;
            budget::spend(piece.text.len())?;
            pieces.push(piece);
            rest = &after[end + 1..];
        }
        pieces.extend(plain(rest));
        Ok(pieces)
    }

    fn form(&mut self, form: &str, depth: usize) -> anyhow::Result<Piece> {
        let unknown = || format!("${{{form:.60}}} is not a known form; write $${{ to leave it alone");
        let counted = form.strip_prefix('#');
        let body = counted.unwrap_or(form);
        let (name, operation) =
            body.split_at(body.find(|c: char| !c.is_ascii_alphanumeric() && c != '_').unwrap_or(body.len()));
        ensure!(!name.is_empty() && (counted.is_none() || operation.is_empty()), unknown());
        let operator =
            OPERATORS.into_iter().find(|operator| operation.starts_with(operator)).unwrap_or_default();
        let value = self.variables.get(name);
        let argument = &operation[operator.len()..];
        let is_a_default = matches!(operator, ":=" | ":-" | "=");
        let mut expand = |text| self.pieces(text, depth).map(|pieces| joined(&pieces));
        if is_a_default && value.is_none_or(String::is_empty) {
            return Ok(Piece { text: expand(argument)?, may_quote: !argument.starts_with("${") });
        }
        let value = value.with_context(|| format!("the variable {name} has no value and no default; give it one, or write $${{ to leave it alone"))?;
        let (first, others) = value.split_at(value.ceil_char_boundary(1.min(value.len())));
        let text = match (operator, argument) {
            _ if counted.is_some() => value.len().to_string(),
            _ if is_a_default => value.clone(),
            ("", "") => value.clone(),
            ("^^", "") => value.to_uppercase(),
            (",,", "") => value.to_lowercase(),
            ("^", "") => first.to_uppercase() + others,
            (",", "") => first.to_lowercase() + others,
            (":", _) => slice(value, &expand(argument)?).with_context(unknown)?,
            ("#" | "##" | "%" | "%%", _) => trim(value, operator, &expand(argument)?)?,
            ("/" | "//" | "/#" | "/%", _) => {
                let (old, new) = split_at_slash(argument).with_context(unknown)?;
                let old = expand(&old)?;
                let new = expand(&new)?;
                let growth = value.matches(&old).count().saturating_mul(new.len());
                ensure!(operator != "//" || growth <= MAX_OBJECT_BYTES, "it expands to too large an object");
                match operator {
                    "/#" => value.strip_prefix(&old).map_or(value.clone(), |rest| new + rest),
                    "/%" => value.strip_suffix(&old).map_or(value.clone(), |rest| format!("{rest}{new}")),
                    "//" => value.replace(&old, &new),
                    _ => value.replacen(&old, &new, 1),
                }
            }
            _ => bail!(unknown()),
        };
        // An operator may have read the whole value, which is charged to the budget.
        budget::spend(if operator.is_empty() { 0 } else { value.len() })?;
        Ok(Piece { may_quote: QUOTES.contains(&&*text), text })
    }
}

struct Piece {
    text: String,
    /// Whether a quotation mark in this piece may be YAML's quoting. That holds for a default and for a lone quotation
    /// mark, as neither is part of a value.
    may_quote: bool,
}

/// Reads `text` as a number or a boolean, but only if that prints as `text` again. The version 1.20 would otherwise
/// become 1.2.
fn as_number_or_boolean(text: &str) -> Option<Value> {
    let typed: Value = serde_json::from_str(text).ok()?;
    let prints_the_same = || serde_json::to_string(&typed).is_ok_and(|printed| printed == text);
    if (typed.is_number() || typed.is_boolean()) && prints_the_same() { Some(typed) } else { None }
}

fn joined(pieces: &[Piece]) -> String {
    pieces.iter().map(|piece| &*piece.text).collect()
}

/// The position of the brace that closes a form which has begun before `text`.
fn end_of_form(text: &str) -> Option<usize> {
    let mut open = 1;
    text.match_indices(['{', '}']).find_map(|(at, brace)| {
        open += if brace == "}" { -1 } else { i32::from(text[..at].ends_with('$')) };
        (open == 0).then_some(at)
    })
}

fn slice(value: &str, range: &str) -> Option<String> {
    let (start, length) = match range.split_once(':') {
        Some((start, length)) => (start, length.parse().ok()?),
        None => (range, usize::MAX),
    };
    Some(value.chars().skip(start.parse().ok()?).take(length).collect())
}

/// Splits `old/new` at the slash. `\/` stands for a slash within either part.
fn split_at_slash(text: &str) -> Option<(String, String)> {
    let at = text.match_indices('/').map(|(at, _)| at).find(|at| !text[..*at].ends_with('\\'))?;
    Some((text[..at].replace(r"\/", "/"), text[at + 1..].replace(r"\/", "/")))
}

/// Removes a shell pattern from the start (`#`) or the end (`%`) of `value`. `##` and `%%` remove the longest match.
fn trim(value: &str, operator: &str, pattern: &str) -> anyhow::Result<String> {
    budget::spend(PATTERN_BYTES)?;
    let piece = |c| match c {
        '*' if operator == "#" => ".*?".into(),
        '*' => ".*".into(),
        '?' => ".".into(),
        '[' | ']' | '-' => c.to_string(),
        _ => regex::escape(&c.to_string()),
    };
    let pattern = String::from_iter(pattern.chars().map(piece));
    let whole = match operator {
        "%" => format!("(?s)^(.*){pattern}$"),
        "%%" => format!("(?s)^(.*?){pattern}$"),
        _ => format!("(?s)^{pattern}(.*)$"),
    };
    let regex = RegexBuilder::new(&whole).size_limit(PATTERN_BYTES).build().ok();
    let rest =
        regex.context("a pattern is malformed, or too long")?.captures(value).and_then(|found| found.get(1));
    Ok(rest.map_or(value, |rest| rest.as_str()).into())
}
