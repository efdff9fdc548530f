//! Pins are the last resort for a field that is computed from an unknown generated value, such as a password's hash. A
//! pin keeps the computed word as the cluster has it, for as long as the chart goes on computing the same word.

use base64::{Engine, prelude::BASE64_STANDARD};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use spokesync_proto::Digest;

use super::fields::Field;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Pin {
    pub object: String,
    pub path: String,
    pub layer: usize,
    /// The index of the pinned word among the field's words. `None` if the whole field is pinned.
    pub index: Option<usize>,
    /// The digest of what the chart computes.
    pub rendered: Digest,
    pub live: String,
}

/// Splits a text into words and their separators, so that the pieces join up to the text again.
fn words(text: &str) -> Vec<&str> {
    let is_separator = |c: char| c.is_whitespace() || "\"':@,;&?".contains(c);
    let pieces = text.split_inclusive(is_separator);
    pieces
        .flat_map(|piece| <[&str; 2]>::from(piece.split_at(piece.trim_end_matches(is_separator).len())))
        .collect()
}

pub fn is_checksum(path: &str, field: &Field) -> bool {
    let text = &field.layers[0];
    is_pod_annotation(path) && text.len() >= 32 && text.chars().all(|c| c.is_ascii_hexdigit())
}

pub fn is_pod_annotation(path: &str) -> bool {
    path.contains("/template/metadata/annotations/")
}

impl Pin {
    pub fn whole(object: &str, path: &str, rendered: &Field, live: &Field) -> Self {
        let rendered = Digest::of(&rendered.layers[0]);
        let live = live.layers[0].clone();
        Self { object: object.into(), path: path.into(), layer: 0, index: None, rendered, live }
    }

    /// Pins each word of a field that is computed from a random value. `other` is the field as it comes out with other
    /// random values. Returns `None` if the computed words cannot be told from an edit.
    pub fn of_words(object: &str, path: &str, [rendered, other, live]: [&Field; 3]) -> Option<Vec<Self>> {
        let is_encoded = object.starts_with("Secret/")
            && [rendered, other, live].iter().all(|field| field.layers.len() > 1);
        let layer = usize::from(is_encoded);
        let [ours, others, theirs] = [rendered, other, live].map(|field| words(&field.layers[layer]));
        if ours.len() != others.len() || ours.len() <= 2 {
            return Some(vec![Self::whole(object, path, rendered, live)]);
        }
        let computed = (0..ours.len()).filter(|index| ours[*index] != others[*index]);
        let pin = |index: usize| {
            // If the live text has a different number of words, take the only word that follows the same few words.
            let start = index.saturating_sub(4);
            let mut alike = theirs
                .windows(index - start + 1)
                .filter(|window| index > 0 && window[..index - start] == ours[start..index]);
            let live = if ours.len() == theirs.len() {
                theirs[index]
            } else {
                let window = alike.next()?;
                if alike.next().is_some() {
                    return None;
                }
                window[index - start]
            };
            Some(Self {
                object: object.into(),
                path: path.into(),
                layer,
                index: Some(index),
                rendered: Digest::of(ours[index]),
                live: live.into(),
            })
        };
        computed.map(pin).collect()
    }

    /// Puts the live word into `field`. Returns whether the pin still holds, which it does while the chart computes the
    /// same word.
    pub fn apply(&self, field: &mut Value) -> bool {
        let text = match (&*field, self.layer) {
            (Value::String(text), 0) => Some(text.clone()),
            (Value::String(text), _) => super::fields::decoded(text),
            (other, _) => Some(other.to_string()),
        };
        let Some(text) = text else { return false };
        let mut words = if self.index.is_some() { words(&text) } else { vec![text.as_str()] };
        let places = self.index.into_iter().chain(0..words.len());
        let Some(index) = places
            .into_iter()
            .find(|index| words.get(*index).is_some_and(|word| Digest::of(word) == self.rendered))
        else {
            return false;
        };
        words[index] = &self.live;
        let text = words.concat();
        *field = match (&*field, self.layer) {
            (Value::Number(_), _) => {
                text.parse::<serde_json::Number>().map_or(Value::String(text), Value::Number)
            }
            (_, 0) => text.into(),
            _ => BASE64_STANDARD.encode(text).into(),
        };
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pinned(texts: [&str; 3], later: &str) -> Option<Value> {
        let fields = texts.map(|text| Field { pointer: String::new(), layers: vec![text.into()] });
        let mut field = Value::from(later);
        for pin in Pin::of_words("ConfigMap/a/b", "/data/c", fields.each_ref())? {
            pin.apply(&mut field);
        }
        Some(field)
    }

    #[test]
    fn only_the_computed_word_stays_and_every_edit_arrives() {
        let texts = ["host: new\nkey: aaa\n", "host: new\nkey: bbb\n", "host: old\nkey: live\n"];
        assert_eq!(pinned(texts, texts[0]).unwrap(), "host: new\nkey: live\n");
        assert_eq!(pinned(texts, "more: 1\nhost: x\nkey: aaa\n").unwrap(), "more: 1\nhost: x\nkey: live\n");
        assert_eq!(pinned(texts, "host: new\nkey: given\n").unwrap(), "host: new\nkey: given\n");
        assert_eq!(pinned([texts[0], texts[1], "key: live\n"], texts[0]).unwrap(), "host: new\nkey: live\n");
        assert_eq!(pinned([texts[0], texts[1], "other: live\n"], texts[0]), None);
    }
}
