//! The texts in objects, and where in them a generated value has landed.

use std::collections::BTreeMap;

use base64::{Engine, prelude::BASE64_STANDARD};
use serde::{Deserialize, Serialize};
use serde_json::Value;

/// How much of the text before a value tells it from others in the same field.
const CONTEXT_CHARS: usize = 128;
const SHORTEST_VALUE: usize = 4;
const MAX_BASE64_LAYERS: usize = 3;

pub struct Field {
    pub pointer: String,
    /// The field's text, followed by the result of each further decoding as base64.
    pub layers: Vec<String>,
}

/// An object's fields, by path. In these paths a list's items go by their names, which an insertion does not change.
pub type Fields = BTreeMap<String, Field>;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Place {
    pub object: String,
    pub path: String,
    /// The text before the value, as far as that is not itself generated.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub before: String,
}

/// A place in the present output.
#[derive(Clone, Debug)]
pub struct Landing {
    pub place: Place,
    /// Which of the value's texts has landed, as an index into `Generated::texts`.
    pub part: usize,
    pub layer: usize,
    pub range: std::ops::Range<usize>,
}

pub fn decoded(text: &str) -> Option<String> {
    String::from_utf8(BASE64_STANDARD.decode(text).ok()?).ok().filter(|text| !text.is_empty())
}

pub fn fields(object: &Value) -> Fields {
    let mut fields = Fields::new();
    collect(object, String::new(), String::new(), &mut fields);
    fields
}

fn collect(value: &Value, path: String, pointer: String, fields: &mut Fields) {
    match value {
        Value::Object(members) => {
            for (name, member) in members {
                let step = name.replace('~', "~0").replace('/', "~1");
                collect(member, format!("{path}/{step}"), format!("{pointer}/{step}"), fields);
            }
        }
        Value::Array(items) => {
            for (index, item) in items.iter().enumerate() {
                let step = item["name"].as_str().map_or(index.to_string(), String::from);
                collect(item, format!("{path}/{step}"), format!("{pointer}/{index}"), fields);
            }
        }
        Value::String(text) => {
            let layers = std::iter::successors(Some(text.clone()), |text| decoded(text));
            fields.insert(path, Field { pointer, layers: layers.take(MAX_BASE64_LAYERS + 1).collect() });
        }
        Value::Number(number) => {
            drop(fields.insert(path, Field { pointer, layers: vec![number.to_string()] }))
        }
        Value::Null | Value::Bool(_) => {}
    }
}

/// Iterates over all fields of all objects, each with its object's key and its path.
pub fn each_field(objects: &BTreeMap<String, Fields>) -> impl Iterator<Item = (&String, &String, &Field)> {
    objects.iter().flat_map(|(object, fields)| fields.iter().map(move |(path, field)| (object, path, field)))
}

/// Finds where each value, given as its texts, occurs in the objects. The search ignores case, which charts often
/// change.
pub fn landings(values: &[Vec<String>], objects: &BTreeMap<String, Fields>) -> Vec<Vec<Landing>> {
    let mut needles = Vec::new();
    for (value, texts) in values.iter().enumerate() {
        needles.extend(
            texts.iter().enumerate().map(|(part, text)| (value, part, text.trim().to_ascii_lowercase())),
        );
    }
    needles.retain(|(.., text)| text.len() >= SHORTEST_VALUE);
    let mut by_value = vec![Vec::new(); values.len()];
    let Ok(searcher) = aho_corasick::AhoCorasick::builder()
        .ascii_case_insensitive(true)
        .build(needles.iter().map(|(.., text)| text))
    else {
        return by_value;
    };
    for (object, path, field) in each_field(objects) {
        for (layer, text) in field.layers.iter().enumerate() {
            let hits = Vec::from_iter(
                searcher.find_overlapping_iter(text).filter(|hit| stands_out(text, hit.range())),
            );
            for (index, hit) in hits.iter().enumerate() {
                let earlier =
                    hits[..index].iter().rev().map(|other| other.end()).find(|end| *end <= hit.start());
                let before = &text[earlier.unwrap_or(0)..hit.start()];
                let start = before.char_indices().rev().nth(CONTEXT_CHARS - 1).map_or(0, |(at, _)| at);
                let place =
                    Place { object: object.clone(), path: path.clone(), before: before[start..].into() };
                let (value, part, _) = needles[hit.pattern()];
                by_value[value].push(Landing { place, part, layer, range: hit.range() });
            }
        }
    }
    by_value
}

/// Whether the match at `range` counts. A short value must be a word by itself, as it can turn up by chance in a longer
/// word or as a port.
fn stands_out(text: &str, range: std::ops::Range<usize>) -> bool {
    let is_of_a_word = |c: Option<char>| c.is_some_and(char::is_alphanumeric);
    range.len() >= 8
        || range.len() >= SHORTEST_VALUE
            && !is_of_a_word(text[..range.start].chars().next_back())
            && !is_of_a_word(text[range.end..].chars().next())
}

/// Names a field for messages, such as `Secret/shop/db data.password`.
pub fn title(object: &str, path: &str) -> String {
    format!(
        "{object} {}",
        path.trim_start_matches('/').replace('/', ".").replace("~1", "/").replace("~0", "~")
    )
}

/// Returns the object, path and text of each data field of the Secrets among `objects`.
pub fn data_of(objects: &BTreeMap<String, Fields>) -> impl Iterator<Item = (&String, &String, &String)> {
    let data = each_field(objects)
        .filter(|(object, path, _)| object.starts_with("Secret/") && path.starts_with("/data/"));
    data.map(|(object, path, field)| (object, path, &field.layers[0]))
}
