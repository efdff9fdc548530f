//! The fields in which two versions of an object differ. Leaving out the rest makes clusters that change alike look
//! alike, and shows nothing of an object that a change does not touch.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Map, Value};
use spokesync_api::names::{annotation, label};

/// Two versions of an object, each with only the fields that differ. `Null` stands for a field that is absent.
#[derive(Debug, PartialEq)]
pub struct Difference {
    pub before: Value,
    pub after: Value,
}

/// Stands for the fields or items that are left out, where a map or a list would otherwise seem to be empty.
const THE_REST: &str = "…";

/// The object without what the server and the agent keep on it for themselves.
fn authored(object: &Value) -> Value {
    let mut object = object.clone();
    let mut remove = |pointer: &str, names: &[&str]| {
        if let Some(members) = object.pointer_mut(pointer).and_then(Value::as_object_mut) {
            members
                .retain(|name, value| !names.contains(&name.as_str()) && *value != Value::Object(Map::new()));
        }
    };
    remove("/metadata/annotations", &annotation::STAMPS);
    remove("/metadata/labels", &[label::MANAGED]);
    remove("/metadata", &["managedFields", "resourceVersion", "generation"]);
    remove("", &["status"]);
    object
}

/// The items of a list by their names, if each has a name of its own.
fn by_name(items: &[Value]) -> Option<BTreeMap<&str, &Value>> {
    let named: BTreeMap<_, _> =
        items.iter().map(|item| Some((item["name"].as_str()?, item))).collect::<Option<_>>()?;
    (named.len() == items.len()).then_some(named)
}

fn narrow(old: &Value, new: &Value) -> [Value; 2] {
    match (old, new) {
        (Value::Object(old_members), Value::Object(new_members)) => {
            let mut sides = [Map::new(), Map::new()];
            let names = BTreeSet::from_iter(old_members.keys().chain(new_members.keys()));
            for name in names.into_iter().filter(|name| old[name] != new[name]) {
                for (side, value) in sides.iter_mut().zip(narrow(&old[name], &new[name])) {
                    if !value.is_null() {
                        side.insert(name.clone(), value);
                    }
                }
            }
            if sides
                .iter()
                .zip([old_members, new_members])
                .any(|(side, all)| side.is_empty() && !all.is_empty())
            {
                sides.iter_mut().for_each(|side| drop(side.insert(THE_REST.into(), THE_REST.into())));
            }
            sides.map(Value::Object)
        }
        (Value::Array(old_items), Value::Array(new_items))
            if let Some((old_items, new_items)) = by_name(old_items).zip(by_name(new_items))
                && old_items != new_items =>
        {
            let mut sides = [Vec::new(), Vec::new()];
            for name in BTreeSet::from_iter(old_items.keys().chain(new_items.keys())) {
                let [old, new] =
                    [&old_items, &new_items].map(|items| *items.get(name).unwrap_or(&&Value::Null));
                if old == new {
                    continue;
                }
                for (side, mut item) in
                    sides.iter_mut().zip(narrow(old, new)).filter(|(_, item)| item.is_object())
                {
                    item["name"] = (*name).into();
                    side.push(item);
                }
            }
            if sides.iter().zip([old_items, new_items]).any(|(side, all)| side.is_empty() && !all.is_empty())
            {
                sides.iter_mut().for_each(|side| side.push(THE_REST.into()));
            }
            sides.map(Value::Array)
        }
        _ => [old.clone(), new.clone()],
    }
}

fn describe(path: &str, old: &Value, new: &Value, shows_numbers: bool, lines: &mut Vec<String>) {
    let is_countable = |value: &Value| value.is_number() || value.is_boolean();
    match (old, new) {
        _ if old == new => {}
        (Value::Object(old_members), Value::Object(new_members)) => {
            for name in BTreeSet::from_iter(old_members.keys().chain(new_members.keys())) {
                describe(&format!("{path}.{name}"), &old[name], &new[name], shows_numbers, lines);
            }
        }
        _ if shows_numbers && is_countable(old) && is_countable(new) => {
            lines.push(format!("{path} from {old} to {new}"));
        }
        _ => lines.push(path.into()),
    }
}

impl Difference {
    /// Returns `None` if the versions differ in nothing that an author writes.
    pub fn between(old: &Value, new: &Value) -> Option<Self> {
        let (old, new) = (authored(old), authored(new));
        let [before, after] = narrow(&old, &new);
        (old != new).then_some(Self { before, after })
    }

    pub fn is_only_in_metadata(&self) -> bool {
        self.fields(false).iter().all(|path| path.starts_with(".metadata"))
    }

    /// The paths of the fields. No text is quoted, as it might be a secret.
    pub fn fields(&self, shows_numbers: bool) -> Vec<String> {
        let mut lines = Vec::new();
        describe("", &self.before, &self.after, shows_numbers, &mut lines);
        lines
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_what_differs_is_left_with_the_names_of_the_items_that_it_is_in() {
        let object = |replicas: u32, image: &str, metadata: Value| {
            let containers =
                json!([{"name": "a", "image": image, "tty": true}, {"name": "b", "image": "same"}]);
            json!({"metadata": metadata, "spec": {"replicas": replicas, "containers": containers}, "status": replicas})
        };
        let stamped = json!({"name": "n", "generation": 2, "annotations": {annotation::DIGEST: "d"}});
        let old = object(3, "old", json!({"name": "n"}));
        assert_eq!(Difference::between(&old, &object(3, "old", stamped.clone())), None);
        let difference = Difference::between(&old, &object(1, "new", stamped)).unwrap();
        let left = |replicas: u32, image| json!({"spec": {"replicas": replicas, "containers": [{"name": "a", "image": image}]}});
        assert_eq!((&difference.before, &difference.after), (&left(3, "old"), &left(1, "new")));
        assert_eq!(difference.fields(true), [".spec.containers", ".spec.replicas from 3 to 1"]);
    }

    #[test]
    fn a_list_or_a_map_that_only_loses_something_does_not_seem_to_end_up_empty() {
        let old = json!({"env": [{"name": "a"}, {"name": "b"}], "data": {"a": 1, "b": 2}, "all": {"a": 1}});
        let new = json!({"env": [{"name": "a"}], "data": {"a": 1}, "all": {"b": 1}});
        let difference = Difference::between(&old, &new).unwrap();
        assert_eq!(difference.after, json!({"env": ["…"], "data": {"…": "…"}, "all": {"b": 1}}));
        assert_eq!(difference.fields(true), [".all.a", ".all.b", ".data.b", ".env"]);
    }

    #[test]
    fn a_list_that_only_changes_its_order_is_shown_whole() {
        let [old, new] =
            [["a", "b"], ["b", "a"]].map(|names| json!({"env": names.map(|name| json!({"name": name}))}));
        assert_eq!(
            Difference::between(&old, &new),
            Some(Difference { before: old.clone(), after: new.clone() })
        );
    }
}
