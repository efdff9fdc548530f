//! Hides secret values in the two versions of an object, so that a diff shows only whether they differ.

use std::collections::HashSet;

use serde_json::Value;
use spokesync_render::render::SecretFinder;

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

/// Hides the scalars of an object that hold a secret value. Of a text with several lines, it hides those lines.
pub fn values(versions: [&mut Value; 2], secrets: &SecretFinder) {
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

fn replace(value: &mut Value, secrets: &SecretFinder, with: &mut impl FnMut(&str) -> String) {
    match value {
        Value::Object(members) => members.values_mut().for_each(|member| replace(member, secrets, with)),
        Value::Array(items) => items.iter_mut().for_each(|item| replace(item, secrets, with)),
        Value::String(text) => {
            let lines =
                text.split('\n').map(|line| if secrets.are_in(line) { with(line) } else { line.into() });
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
}
