//! Hides secret values in the two versions of an object, so that a diff shows only whether they differ.

use std::collections::HashSet;

use serde_json::Value;
use spokesync_render::render::SecretFinder;

/// The hexadecimal digits of an MD5 sum, which is the shortest digest in use.
const SHORTEST_DIGEST: usize = 32;

/// Hides the secret values of an object that has no other version.
pub fn one(object: &mut Value, is_a_secret: bool, secrets: &SecretFinder) {
    let mut same = object.clone();
    if is_a_secret {
        secret([object, &mut same]);
    }
    values([object, &mut same], secrets);
}

/// Hides all values of a Secret.
pub fn secret([before, after]: [&mut Value; 2]) {
    // Templates can put a cluster's secret properties into any of these.
    for pointer in ["/data", "/stringData", "/metadata/labels", "/metadata/annotations"] {
        let maps = [before.pointer_mut(pointer), after.pointer_mut(pointer)];
        let [old, new] = [0, 1].map(|side| maps[side].as_deref().cloned().unwrap_or_default());
        for (map, when) in maps.into_iter().zip(["old", "new"]) {
            for (key, value) in map.and_then(Value::as_object_mut).into_iter().flatten() {
                *value = mark(old.get(key) == new.get(key), when).into();
            }
        }
    }
}

/// Hides the scalars of an object that hold a secret value. Of a text with several lines, it hides those lines. Where
/// there are secrets, it also hides digests, such as a chart's checksum of its Secret, by which guesses could be tested.
pub fn values(versions: [&mut Value; 2], secrets: &SecretFinder) {
    if secrets.is_empty() {
        return;
    }
    let [old, new] = [0, 1].map(|side| {
        let mut found = HashSet::new();
        replace(&mut versions[side].clone(), secrets, &mut |text| {
            found.insert(text.to_owned());
            String::new()
        });
        found
    });
    for (object, when) in versions.into_iter().zip(["old", "new"]) {
        replace(object, secrets, &mut |text| mark(old.contains(text) && new.contains(text), when));
    }
}

fn mark(is_unchanged: bool, when: &str) -> String {
    if is_unchanged { "(masked)".into() } else { format!("(masked, {when})") }
}

/// A digest after `sha256:` or `sha1:` names an image or a commit, and does not count.
fn has_a_digest(line: &str) -> bool {
    let is_a_digest =
        |word: &str| word.len() >= SHORTEST_DIGEST && word.bytes().all(|byte| byte.is_ascii_hexdigit());
    let words = Vec::from_iter(line.split(|letter: char| !letter.is_ascii_alphanumeric()));
    let is_named = |index: usize| index > 0 && ["sha256", "sha1"].contains(&words[index - 1]);
    words.iter().enumerate().any(|(index, word)| is_a_digest(word) && !is_named(index))
}

fn replace(value: &mut Value, secrets: &SecretFinder, with: &mut impl FnMut(&str) -> String) {
    match value {
        Value::Object(members) => {
            for (key, member) in members {
                match member {
                    // Charts often cut a checksum short.
                    Value::String(text) if key.contains("checksum") => *text = with(text),
                    _ => replace(member, secrets, with),
                }
            }
        }
        Value::Array(items) => items.iter_mut().for_each(|item| replace(item, secrets, with)),
        Value::String(text) => {
            let lines = text.split('\n').map(|line| {
                if secrets.are_in(line) || has_a_digest(line) { with(line) } else { line.into() }
            });
            *text = Vec::from_iter(lines).join("\n");
        }
        Value::Number(number) if secrets.are_in(&number.to_string()) => {
            *value = with(&number.to_string()).into()
        }
        _ => {}
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;
    use spokesync_render::render::Secrets;

    use super::*;

    #[test]
    fn secret_values_are_hidden_wherever_they_are_and_the_rest_is_shown() {
        let mut secrets = Secrets::default();
        secrets.add(&json!(["hunter2", "hunter3", "first line\nsecond line", 5432]));
        let object = |password: &str| {
            json!({
                "file": format!("user: shop\nkey: |\n  first line\n  second line\ndsn: pg://shop:{password}@db\n"),
                // This is "shop:hunter2" in base64.
                "env": [{"name": "BASIC", "value": "c2hvcDpodW50ZXIy"}],
                "port": 5432,
            })
        };
        let (mut before, mut after) = (object("hunter2"), object("hunter3"));
        values([&mut before, &mut after], &secrets.finder().unwrap());
        let masked = |when: &str| {
            json!({
                "file": format!("user: shop\nkey: |\n(masked)\n(masked)\n(masked, {when})\n"),
                "env": [{"name": "BASIC", "value": "(masked)"}],
                "port": "(masked)",
            })
        };
        assert_eq!((before, after), (masked("old"), masked("new")));
    }

    #[test]
    fn a_digest_that_may_be_of_a_secret_is_hidden() {
        let digest = "7ecf3970".repeat(8);
        let object =
            json!({"checksum/secret": "7ecf3970", "env": [digest], "image": format!("a@sha256:{digest}")});
        let mut secrets = Secrets::default();
        let mut shown = object.clone();
        one(&mut shown, false, &Secrets::default().finder().unwrap());
        assert_eq!(shown, object);
        secrets.add(&json!("hunter2"));
        one(&mut shown, false, &secrets.finder().unwrap());
        assert_eq!(
            shown,
            json!({"checksum/secret": "(masked)", "env": ["(masked)"], "image": object["image"]})
        );
    }
}
