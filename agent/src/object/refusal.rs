//! How to handle an apply that the API server rejects as invalid. The server validates the merged object, in which a
//! field that we do not send can collide with one that we do. Examples are a default, another member of a union, and a
//! list item that was edited by hand.
//!
//! No list of such collisions could cover custom resources, so the agent asks the server with dry runs. A part of the
//! live object is in the way if our content gets one of the original objections with that part, and not without it.

use std::{cmp::Reverse, collections::BTreeSet, fmt};

use serde_json::{Map, Value, json};
use spokesync_runtime::ApiError;

use super::{drift::is_named, ownership};

/// The server's objections to a write, each as a field and a message. The field has no list indexes, because those
/// depend on how lists are merged.
pub type Objections = BTreeSet<(String, String)>;

/// The starts of messages that do not count as collisions. They say that our content leaves no room for another part of
/// the object, or drops something that the part refers to. Only a person can choose between the two.
const NO_COLLISIONS: [&str; 3] = ["Too long", "Too many", "Not found"];

pub fn objections(error: &ApiError) -> Objections {
    error.causes().map(|(field, message)| (outline(field), message.into())).collect()
}

/// Normalizes the path of a field, and drops its list indexes: `a[0].b[c]` becomes `.a.b.c`.
fn outline(field: &str) -> String {
    let steps = field.split(['.', '[', ']']).filter(|step| !step.bytes().all(|byte| byte.is_ascii_digit()));
    steps.flat_map(|step| [".", step]).collect()
}

/// Takes out each `null` that the server objects to, as the server itself would when it creates an object. A `null`
/// that the schema allows has a meaning, and stays. Returns whether any was taken out.
pub fn drop_refused_nulls(object: &mut Value, error: &ApiError) -> bool {
    fn walk(value: &mut Value, path: &str, refused: &BTreeSet<String>) -> usize {
        match value {
            Value::Object(members) => {
                let before = members.len();
                let path_of = |name: &str| format!("{path}{}", outline(name));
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

/// A part of the live object that our content lacks, although our content has the map or list that holds the part.
#[derive(Clone, Debug, Default)]
pub struct Suspect<'a> {
    /// The part's path, in the form of an objection's field.
    field: String,
    /// The part's path in a `fieldsV1`.
    names: Vec<String>,
    /// A JSON pointer to where the part would be in our content.
    pointer: String,
    live_pointer: String,
    value: Option<&'a Value>,
}

impl<'a> Suspect<'a> {
    fn member(&self, name: &str, value: &'a Value) -> Self {
        let step = name.replace('~', "~0").replace('/', "~1");
        Self {
            field: format!("{}{}", self.field, outline(name)),
            names: [&self.names[..], &[format!("f:{name}")]].concat(),
            pointer: format!("{}/{step}", self.pointer),
            live_pointer: format!("{}/{step}", self.live_pointer),
            value: Some(value),
        }
    }

    /// The suspect for an item of this list. `own_index` is the index of the item with the same key in our list, if
    /// there is one.
    fn item(&self, key: &str, own_index: Option<usize>, live_index: usize, value: &'a Value) -> Self {
        Self {
            field: self.field.clone(),
            names: [&self.names[..], &[key.into()]].concat(),
            pointer: format!("{}/{}", self.pointer, own_index.map_or("-".into(), |index| index.to_string())),
            live_pointer: format!("{}/{live_index}", self.live_pointer),
            value: Some(value),
        }
    }

    fn is_an_item(&self) -> bool {
        self.names.last().is_some_and(|name| name.starts_with("k:"))
    }

    /// The suspect's members, each as a suspect. A list item yields none, because it is removed whole or not at all.
    pub fn members(&self) -> impl Iterator<Item = Self> {
        let members = match self.value {
            Some(Value::Object(members)) if !self.is_an_item() => Some(members),
            _ => None,
        };
        members.into_iter().flatten().map(|(name, value)| self.member(name, value))
    }

    /// Whether this objection is a reason to remove the suspect. A fault deep inside the suspect, as in a container
    /// that someone has added, is no reason to remove all of it.
    pub fn must_yield_to(&self, (field, message): &(String, String)) -> bool {
        let below = field.strip_prefix(&self.field).filter(|below| below.starts_with('.'));
        let depth = below.map_or(0, |below| below.matches('.').count());
        let deepest = usize::from(self.value.is_some_and(Value::is_object));
        depth <= deepest && !NO_COLLISIONS.iter().any(|start| message.starts_with(start))
    }

    /// Whether we alone own this part, so that our next apply removes it anyway.
    pub fn is_only_ours(&self, live: &Value) -> bool {
        ownership::is_only_ours(live, &self.names)
    }
}

impl fmt::Display for Suspect<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.names.iter().try_for_each(|name| match name.split_once(':') {
            Some(("k", key)) => write!(f, "[{key}]"),
            other => write!(f, ".{}", other.unwrap_or_default().1),
        })
    }
}

fn content(object: &Value) -> impl Iterator<Item = (&String, &Value)> {
    let members = object.as_object().into_iter().flatten();
    members.filter(|(name, _)| !["apiVersion", "kind", "metadata", "status"].contains(&name.as_str()))
}

/// Finds the parts of `live` that `ours` lacks. The parts that are nearest to an objection's field come first.
pub fn suspects<'a>(ours: &Value, live: &'a Value, error: &ApiError) -> Vec<Suspect<'a>> {
    let owned = ownership::owned_by_anyone(live);
    let mut found = Vec::new();
    for (name, live) in content(live) {
        let Some(ours) = ours.get(name) else { continue };
        search(ours, &owned[format!("f:{name}")], Suspect::default().member(name, live), &mut found);
    }
    let fields = Vec::from_iter(error.fields().map(outline));
    let nearness = |suspect: &Suspect<'_>| {
        let shared = |field: &String| {
            field.split('.').zip(suspect.field.split('.')).take_while(|(left, right)| left == right).count()
        };
        fields.iter().map(shared).max()
    };
    found.sort_by_cached_key(|suspect| Reverse(nearness(suspect)));
    found
}

fn search<'a>(ours: &Value, owned: &Value, at: Suspect<'a>, found: &mut Vec<Suspect<'a>>) {
    match (ours, at.value) {
        (Value::Object(ours), Some(Value::Object(live))) => {
            for (name, value) in live {
                let member = at.member(name, value);
                match ours.get(name).filter(|ours| !ours.is_null()) {
                    Some(ours) => search(ours, &owned[format!("f:{name}")], member, found),
                    None => found.push(member),
                }
            }
        }
        // A list that is replaced whole has no named items.
        (Value::Array(ours), Some(Value::Array(live))) => {
            for (name, owned) in owned.as_object().into_iter().flat_map(Map::iter) {
                let Some(Ok(key)) = name.strip_prefix("k:").map(serde_json::from_str) else { continue };
                let Some(live_index) = live.iter().position(|item| is_named(&key, item)) else { continue };
                let own_index = ours.iter().position(|item| is_named(&key, item));
                let item = at.item(name, own_index, live_index, &live[live_index]);
                match own_index {
                    Some(index) => search(&ours[index], owned, item, found),
                    None => found.push(item),
                }
            }
        }
        _ => {}
    }
}

/// A JSON patch for a dry run. It replaces the live object's content with ours, and adds the suspects in `with`. It
/// leaves out those suspects, and those members of suspects, that are in `without`.
pub fn trial<'a>(
    ours: &Value,
    with: impl IntoIterator<Item = &'a Suspect<'a>>,
    without: &[Suspect<'_>],
) -> Value {
    let add = |path: &str, value: &Value| json!({"op": "add", "path": path, "value": value});
    let mut steps = Vec::from_iter(content(ours).map(|(name, value)| add(&format!("/{name}"), value)));
    // Admission control may depend on labels and annotations.
    for map in ["labels", "annotations"] {
        if let Some(value) = ours["metadata"].get(map) {
            steps.push(add(&format!("/metadata/{map}"), value));
        }
    }
    for suspect in with.into_iter().filter(|suspect| without.iter().all(|gone| gone.names != suspect.names)) {
        if let Some(value) = suspect.value {
            steps.push(add(&suspect.pointer, value));
        }
        let members = without.iter().filter(|gone| gone.names.starts_with(&suspect.names));
        steps.extend(members.map(|member| json!({"op": "remove", "path": member.pointer})));
    }
    steps.into()
}

/// An apply that takes the last member out of a custom resource's map or list leaves a `null` there, which the server
/// then refuses. This JSON patch sets such maps and lists to empty ones. Returns `None` if there are none.
pub fn emptying_patch(
    ours: &Value,
    live: &Value,
    suspects: &[Suspect<'_>],
    raised: &Objections,
) -> Option<Value> {
    let parent = |pointer: &str| pointer.rsplit_once('/').unwrap_or_default().0.to_owned();
    let is_a_null = |(_, message): &(String, String)| message.starts_with(r#"Invalid value: "null""#);
    let emptied = suspects.iter().filter_map(|suspect| {
        let empty =
            ours.pointer(&parent(&suspect.pointer)).filter(|value| [json!({}), json!([])].contains(value))?;
        let place = parent(&suspect.live_pointer);
        let field = outline(&place.replace('/', "."));
        let is_refused = raised.iter().any(|objection| is_a_null(objection) && objection.0 == field);
        is_refused.then(|| json!({"op": "replace", "path": place, "value": empty}))
    });
    let mut steps = Vec::from_iter(emptied);
    if steps.is_empty() {
        return None;
    }
    let version = &live["metadata"]["resourceVersion"];
    steps.push(json!({"op": "replace", "path": "/metadata/resourceVersion", "value": version}));
    Some(steps.into())
}

/// A merge patch that makes us the only owner of the culprits. Our next apply then removes them, in the same write that
/// brings the fields that replace them.
pub fn seizure_patch(live: &Value, culprits: &[Suspect<'_>]) -> Option<Value> {
    ownership::seizure_patch(live, culprits.iter().map(|culprit| &culprit.names[..]))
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
            Vec::from_iter(found.iter().map(|suspect| &*suspect.pointer)),
            ["/spec/ports/-", "/spec/affinity"]
        );

        let managers = seizure_patch(&live, &found[..1]).unwrap()["metadata"]["managedFields"].take();
        assert_eq!(managers[0]["fieldsV1"], json!({"f:spec": {"f:affinity": {}}}));
        assert_eq!(managers[1]["fieldsV1"], json!({"f:spec": {"f:ports": {item: {}}}}));
    }
}
