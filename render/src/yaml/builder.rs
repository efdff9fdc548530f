//! Builds JSON values from the YAML parser's events, and charges each value to the render's memory budget.

use std::collections::HashMap;

use anyhow::{Context, anyhow, bail, ensure};
use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::{Map, Value};
use serde_saphyr::granit_parser::{self, Event, Parser, ScalarStyle, StrInput, Tag};

use super::scalar::{Dialect, Scalar};
use crate::budget::{self, MAP_BYTES, MEMBER_BYTES, VALUE_BYTES, spend};

/// The limit on nesting. It is the same as for an object that the hub delivers.
const MAX_DEPTH: usize = 127;
const MAX_NODES: usize = 5_000_000;
/// The limit on how many values a file's anchors and aliases may copy in total.
const MAX_COPIED_NODES: usize = 400_000;
const MAX_COPIED_BYTES: usize = 2 * super::MAX_FILE_BYTES;

/// Whether to keep the member with this key, in a map at this depth.
pub type Filter<'a> = &'a dyn Fn(usize, &str) -> bool;

pub struct Builder<'a> {
    parser: Parser<'a, StrInput<'a>>,
    dialect: Dialect,
    is_wanted: Filter<'a>,
    anchors: HashMap<usize, Value>,
    nodes: usize,
    copied_nodes: usize,
    copied_bytes: usize,
    /// The line of the last event.
    pub line: usize,
}

impl<'a> Builder<'a> {
    pub fn new(text: &'a str, dialect: Dialect, is_wanted: Filter<'a>) -> Self {
        let options = granit_parser::options! { emit_comments: false, bom_inside_document_as_content: true };
        let parser = Parser::new_from_str_with_options(text, options);
        Self {
            parser,
            dialect,
            is_wanted,
            anchors: HashMap::new(),
            nodes: 0,
            copied_nodes: 0,
            copied_bytes: 0,
            line: 1,
        }
    }

    /// Returns each document that is not empty, with the number of its first line.
    pub fn documents(&mut self) -> anyhow::Result<Vec<(u64, Value)>> {
        let mut documents = Vec::new();
        loop {
            match self.next()? {
                Event::StreamEnd { .. } => return Ok(documents),
                event if event.is_node() => {
                    let line = self.line as u64;
                    let document = self.value(event, 0)?;
                    if !document.is_null() {
                        documents.push((line, document));
                    }
                }
                _ => {}
            }
        }
    }

    fn next(&mut self) -> anyhow::Result<Event<'a>> {
        match self.parser.next_event().context("it ends too early")? {
            Ok((event, span)) => {
                self.line = span.start.line();
                Ok(event)
            }
            Err(error) => {
                self.line = error.marker().line();
                Err(anyhow!("{} in column {}", error.kind(), error.marker().col() + 1))
            }
        }
    }

    fn value(&mut self, event: Event<'a>, depth: usize) -> anyhow::Result<Value> {
        self.nodes += 1;
        ensure!(self.nodes <= MAX_NODES, "it has more than {MAX_NODES} values");
        ensure!(depth <= MAX_DEPTH, "it is nested more than {MAX_DEPTH} deep");
        spend(VALUE_BYTES)?;
        let anchor = event.anchor_id();
        let value = match event {
            Event::Scalar { value, style, tag, .. } => {
                spend(value.len())?;
                let scalar = scalar(self.dialect, &value, style, tag.as_deref())?;
                scalar.into_value().context("Kubernetes has no infinite numbers; put it in quotes")?
            }
            Event::SequenceStart { .. } => self.list(depth + 1)?,
            Event::MappingStart { .. } => self.map(depth + 1)?,
            Event::Alias { anchor_id, .. } => {
                let original =
                    self.anchors.remove(&anchor_id).context("an alias is inside its own anchor")?;
                self.pay_for_copy(&original, depth)?;
                self.anchors.entry(anchor_id).or_insert(original).clone()
            }
            _ => bail!("a value is missing"),
        };
        if let Some(anchor) = anchor {
            self.pay_for_copy(&value, depth)?;
            self.anchors.insert(anchor, value.clone());
        }
        Ok(value)
    }

    fn pay_for_copy(&mut self, value: &Value, depth: usize) -> anyhow::Result<()> {
        let bytes = match value {
            Value::String(text) => text.len(),
            Value::Object(members) => {
                MAP_BYTES + members.keys().map(|key| MEMBER_BYTES + key.len()).sum::<usize>()
            }
            _ => 0,
        };
        self.copied_nodes += 1;
        self.copied_bytes += bytes;
        ensure!(
            self.copied_nodes <= MAX_COPIED_NODES && self.copied_bytes <= MAX_COPIED_BYTES,
            "its aliases repeat too much"
        );
        ensure!(depth <= MAX_DEPTH, "it is nested more than {MAX_DEPTH} deep");
        spend(VALUE_BYTES + bytes)?;
        let members = value.as_object().into_iter().flat_map(Map::values);
        members
            .chain(value.as_array().into_iter().flatten())
            .try_for_each(|inner| self.pay_for_copy(inner, depth + 1))
    }

    fn list(&mut self, depth: usize) -> anyhow::Result<Value> {
        let mut items = Vec::new();
        loop {
            match self.next()? {
                Event::SequenceEnd { .. } => break,
                event => items.push(self.value(event, depth)?),
            }
        }
        items.shrink_to_fit();
        Ok(items.into())
    }

    fn map(&mut self, depth: usize) -> anyhow::Result<Value> {
        spend(MAP_BYTES)?;
        let mut members = Map::new();
        loop {
            let key = match self.next()? {
                Event::MappingEnd { .. } => return Ok(members.into()),
                Event::Scalar { value, style: ScalarStyle::Plain { .. }, .. } if value == "<<" => None,
                event => Some(self.key(event, depth)?),
            };
            let before = budget::mark();
            let event = self.next()?;
            let value = self.value(event, depth)?;
            match key {
                None => self.merge(&mut members, value)?,
                Some(key) if (self.is_wanted)(depth, &key) => {
                    spend(MEMBER_BYTES + key.len())?;
                    members.insert(key, value);
                }
                Some(_) => budget::rewind(before),
            }
        }
    }

    fn key(&mut self, event: Event<'a>, depth: usize) -> anyhow::Result<String> {
        let key = match &event {
            Event::Scalar { value, style, tag, anchor_id: 0, .. } => {
                let dialect = if self.dialect == Dialect::Kubectl { self.dialect } else { Dialect::Text };
                scalar(dialect, value, *style, tag.as_deref())?.into_key()
            }
            _ => {
                let key = Some(self.value(event, depth)?).filter(|key| !key.is_object() && !key.is_array());
                key.and_then(|key| Scalar::Value(key).into_key())
            }
        };
        key.context("a key is empty, or is a map or a list")
    }

    /// Applies the merge key `<<`. If it names several maps, the first wins. For kubectl, the merged keys also override
    /// the keys that come before the `<<`.
    fn merge(&self, members: &mut Map<String, Value>, source: Value) -> anyhow::Result<()> {
        let mut merged = Map::new();
        let maps = if let Value::Array(maps) = source { maps } else { vec![source] };
        for map in maps.into_iter().rev() {
            let Value::Object(map) = map else { bail!("<< takes a map, or a list of maps") };
            merged.extend(map);
        }
        if self.dialect == Dialect::Kustomize {
            merged.retain(|key, _| !members.contains_key(key));
        }
        members.extend(merged);
        Ok(())
    }
}

fn scalar(dialect: Dialect, text: &str, style: ScalarStyle, tag: Option<&Tag>) -> anyhow::Result<Scalar> {
    let Some(tag) = tag else {
        return Ok(if matches!(style, ScalarStyle::Plain { .. }) {
            dialect.resolve(text)
        } else {
            Scalar::Value(text.into())
        });
    };
    Ok(match tag.suffix_in_namespace("tag:yaml.org,2002:").as_deref() {
        Some("binary") => {
            let bytes = BASE64_STANDARD.decode(String::from_iter(text.split_whitespace())).ok();
            Scalar::Value(
                String::from_utf8_lossy(&bytes.context("what follows !!binary is not base64")?).into(),
            )
        }
        Some("int" | "float" | "bool" | "null") => dialect.resolve(text),
        _ => Scalar::Value(text.into()),
    })
}
