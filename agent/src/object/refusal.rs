//! What to make of an apply that the server finds invalid. It validates the merged object, in which something that
//! we do not send can collide with what we do: a default, another member of a union, an item that was edited by hand.
//!
//! No list of such pairs could cover custom resources, so the server is asked. A part of the live object is in the way
//! if our content draws one of the same objections with that part, and not without it.

use std::{cmp::Reverse, collections::BTreeSet};

use serde_json::{Map, Value, json};
use spokesync_runtime::ApiError;

use super::fields::{self, is_named};

/// Each costs a dry run.
const MAX_SUSPECTS: usize = 24;

/// An objection's field, without the indexes that depend on how lists are merged, and its message.
pub fn objections(error: &ApiError) -> BTreeSet<(String, String)> {
    error.causes().map(|(field, message)| (outline(field), message.into())).collect()
}

/// `a[0].b[c]` is `.a.b.c`.
fn outline(field: &str) -> String {
    let steps = field.split(['.', '[', ']']).filter(|step| !step.bytes().all(|byte| byte.is_ascii_digit()));
    steps.flat_map(|step| [".", step]).collect()
}

/// Takes out each `null` that the server objects to, as it would itself in a creation. One that the schema allows has a
/// meaning, and stays. Returns whether there was any.
pub fn drop_refused_nulls(object: &mut Value, error: &ApiError) -> bool {
    fn walk(value: &mut Value, path: &str, refused: &BTreeSet<String>) -> usize {
        match value {
            Value::Object(members) => {
                let (before, path_of) = (members.len(), |name: &str| format!("{path}{}", outline(name)));
                members.retain(|name, member| !(member.is_null() && refused.contains(&path_of(name))));
                let here = before - members.len();
                members
                    .iter_mut()
                    .fold(here, |sum, (name, member)| sum + walk(member, &path_of(name), refused))
            }
            Value::Array(items) => items.iter_mut().map(|item| walk(item, path, refused)).sum(),
            _ => 0,
        }
    }
    walk(object, "", &error.fields().map(outline).collect()) > 0
}

/// A part of the live object that our content lacks, though it has the map or list that holds it.
#[derive(Clone, Debug, Default)]
pub struct Suspect<'a> {
    /// In the form of an objection's field.
    pub field: String,
    /// Its path in a `fieldsV1`.
    names: Vec<String>,
    /// Where it would be in our content.
    pointer: String,
    value: Option<&'a Value>,
}

impl<'a> Suspect<'a> {
    fn child(&self, field: &str, name: String, step: &str, value: &'a Value) -> Self {
        Self {
            field: format!("{}{}", self.field, outline(field)),
            names: [&self.names[..], &[name]].concat(),
            pointer: format!("{}/{}", self.pointer, step.replace('~', "~0").replace('/', "~1")),
            value: Some(value),
        }
    }
}

fn content(object: &Value) -> impl Iterator<Item = (&String, &Value)> {
    let members = object.as_object().into_iter().flatten();
    members.filter(|(name, _)| !["apiVersion", "kind", "metadata", "status"].contains(&name.as_str()))
}

/// Those nearest to an objection's field come first.
pub fn suspects<'a>(ours: &Value, live: &'a Value, error: &ApiError) -> Vec<Suspect<'a>> {
    let (owned, mut found) = (fields::owned_by_anyone(live), Vec::new());
    for (name, live) in content(live) {
        let (Some(ours), owned_as) = (ours.get(name), format!("f:{name}")) else { continue };
        let owned = &owned[&owned_as];
        search(ours, owned, Suspect::default().child(name, owned_as.clone(), name, live), &mut found);
    }
    let fields = Vec::from_iter(error.fields().map(outline));
    let nearness = |suspect: &Suspect<'_>| {
        let shared = |field: &String| {
            field.split('.').zip(suspect.field.split('.')).take_while(|(one, other)| one == other).count()
        };
        fields.iter().map(shared).max()
    };
    found.sort_by_cached_key(|suspect| Reverse(nearness(suspect)));
    found.truncate(MAX_SUSPECTS);
    found
}

fn search<'a>(ours: &Value, owned: &Value, at: Suspect<'a>, found: &mut Vec<Suspect<'a>>) {
    match (ours, at.value) {
        (Value::Object(ours), Some(Value::Object(live))) => {
            for (name, value) in live {
                let owned_as = format!("f:{name}");
                let child = at.child(name, owned_as.clone(), name, value);
                match ours.get(name).filter(|ours| !ours.is_null()) {
                    Some(ours) => search(ours, &owned[&owned_as], child, found),
                    None => found.push(child),
                }
            }
        }
        // A list that is replaced whole has no named items.
        (Value::Array(ours), Some(Value::Array(live))) => {
            for (name, owned) in owned.as_object().into_iter().flat_map(Map::iter) {
                let Some(Ok(key)) = name.strip_prefix("k:").map(serde_json::from_str) else { continue };
                let Some(value) = live.iter().find(|item| is_named(&key, item)) else { continue };
                match ours.iter().position(|item| is_named(&key, item)) {
                    Some(index) => search(
                        &ours[index],
                        owned,
                        at.child("", name.clone(), &index.to_string(), value),
                        found,
                    ),
                    None => found.push(at.child("", name.clone(), "-", value)),
                }
            }
        }
        _ => {}
    }
}

/// A JSON patch that puts our content in the place of the live object's, with the suspect if there is one.
pub fn trial(ours: &Value, suspect: Option<&Suspect<'_>>) -> Value {
    let add = |path: &str, value: &Value| json!({"op": "add", "path": path, "value": value});
    let own = content(ours).map(|(name, value)| add(&format!("/{name}"), value));
    own.chain(suspect.and_then(|suspect| Some(add(&suspect.pointer, suspect.value?)))).collect()
}

/// A merge patch that makes these ours alone, so that our next apply removes them in the write that brings their successors.
pub fn seizure_patch(live: &Value, culprits: &[Suspect<'_>]) -> Option<Value> {
    fields::seizure_patch(live, culprits.iter().map(|culprit| &culprit.names[..]))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn invalid(fields: &[&str]) -> ApiError {
        let causes = Value::from_iter(fields.iter().map(|field| json!({"field": field, "message": "no"})));
        let status = json!({"kind": "Status", "code": 422, "details": {"causes": causes}});
        ApiError::from_answer(422, None, status.to_string().as_bytes())
    }

    #[test]
    fn only_the_nulls_that_are_refused_go() {
        let mut object =
            json!({"spec": {"a": null, "list": [{"b": null}], "map": {"c.d": null}, "values": {"e": null}}});
        let error = invalid(&["spec.a", "spec.list[0].b", "spec.map.c.d", "spec.list"]);
        assert!(drop_refused_nulls(&mut object, &error));
        assert_eq!(object, json!({"spec": {"list": [{}], "map": {}, "values": {"e": null}}}));
        assert!(!drop_refused_nulls(&mut object, &error));
    }

    #[test]
    fn an_item_that_was_edited_by_hand_is_the_first_suspect_and_is_taken_from_its_editor() {
        let item = r#"k:{"port":81,"protocol":"TCP"}"#;
        let editors = json!({"f:spec": {"f:affinity": {}, "f:ports": {item: {".": {}, "f:port": {}}}}});
        let live = json!({
            "apiVersion": "v1",
            "metadata": {"resourceVersion": "7", "managedFields": [{"manager": "editor", "fieldsV1": editors}]},
            "spec": {"affinity": "None", "ports": [{"name": "http", "port": 81, "protocol": "TCP"}]},
        });
        let ours = json!({"spec": {"ports": [{"name": "http", "port": 80}]}});
        let found = suspects(&ours, &live, &invalid(&["spec.ports[1].name"]));
        assert_eq!(
            Vec::from_iter(found.iter().map(|one| &*one.pointer)),
            ["/spec/ports/-", "/spec/affinity"]
        );

        let managers = seizure_patch(&live, &found[..1]).unwrap()["metadata"]["managedFields"].take();
        assert_eq!(managers[0]["fieldsV1"], json!({"f:spec": {"f:affinity": {}}}));
        assert_eq!(managers[1]["fieldsV1"], json!({"f:spec": {"f:ports": {item: {}}}}));
    }
}
