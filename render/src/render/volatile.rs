//! What differs between two renders of the same inputs. It must not count as a change.

use serde_json::Value;

/// JSON pointers to where they differ.
pub fn differences(one: &Value, other: &Value) -> Vec<String> {
    let mut found = Vec::new();
    compare(one, other, String::new(), &mut found);
    found
}

fn compare(one: &Value, other: &Value, pointer: String, found: &mut Vec<String>) {
    match (one, other) {
        _ if one == other => {}
        (Value::Object(ones), Value::Object(others)) if ones.keys().eq(others.keys()) => {
            for ((name, one), other) in ones.iter().zip(others.values()) {
                compare(
                    one,
                    other,
                    format!("{pointer}/{}", name.replace('~', "~0").replace('/', "~1")),
                    found,
                );
            }
        }
        (Value::Array(ones), Value::Array(others)) if ones.len() == others.len() => {
            ones.iter()
                .zip(others)
                .enumerate()
                .for_each(|(index, (one, other))| compare(one, other, format!("{pointer}/{index}"), found));
        }
        _ => found.push(pointer),
    }
}

/// The object with null in those places.
pub fn blanked(object: &Value, pointers: &[String]) -> Value {
    let mut object = object.clone();
    pointers.iter().for_each(|pointer| drop(object.pointer_mut(pointer).map(Value::take)));
    object
}
