//! Detects drift from `managedFields`. Whoever changes or removes a field of ours also takes it out of our entry there,
//! while defaulting, admission and status writes leave that entry alone.

use serde_json::{Map, Value};

/// The path of a field of `applied` that is missing from `owned`, the `fieldsV1` of our entry on `live`.
pub fn first_lost(mut applied: Value, ignored: &[String], owned: &Value, live: &Value) -> Option<String> {
    // No field manager owns the fields that identify an object.
    let identity = ["/apiVersion", "/kind", "/metadata/name", "/metadata/namespace"];
    for pointer in identity.into_iter().chain(ignored.iter().map(String::as_str)) {
        if let Some(field) = applied.pointer_mut(pointer) {
            *field = Value::Null;
        }
    }
    lost(&applied, Some(owned), live)
}

fn lost(applied: &Value, owned: Option<&Value>, live: &Value) -> Option<String> {
    let owned = owned.and_then(Value::as_object);
    match (applied, owned) {
        _ if says_nothing(applied) => None,
        // An empty set in `fieldsV1` stands either for a value that is owned whole, or for a map whose members have all
        // been taken by others.
        (Value::Object(_) | Value::Array(_), Some(owned)) if owned.is_empty() && applied == live => None,
        (Value::Object(members), _) => members.iter().find_map(|(name, member)| {
            let owned = owned.and_then(|owned| owned.get(&format!("f:{name}")));
            Some(format!(".{name}{}", lost(member, owned, &live[name])?))
        }),
        (Value::Array(items), Some(owned)) => lost_item(items, owned, live),
        (_, owned) => owned.is_none().then(String::new),
    }
}

/// Like `lost`, for the items of a list. `fieldsV1` names an item by its key fields (`k:`) or by its value (`v:`).
fn lost_item(items: &[Value], owned: &Map<String, Value>, live: &Value) -> Option<String> {
    let names =
        owned.iter().filter_map(|(name, owned)| Some((serde_json::from_str(name.get(2..)?).ok()?, owned)));
    let names: Vec<(Value, &Value)> = names.collect();
    items.iter().enumerate().filter(|(_, item)| !item.is_null()).find_map(|(index, item)| {
        let verdicts = names.iter().filter(|(name, _)| is_named(name, item)).map(|(name, owned)| {
            let live = live.as_array().into_iter().flatten().find(|item| is_named(name, item));
            lost(item, Some(owned), live.unwrap_or(&Value::Null))
        });
        Some(format!("[{index}]{}", verdicts.min().unwrap_or(Some(String::new()))?))
    })
}

/// Whether `name`, from a `fieldsV1`, refers to this list item. A key field that the item leaves out matches any value,
/// because it may be defaulted to anything.
pub(super) fn is_named(name: &Value, item: &Value) -> bool {
    match name.as_object() {
        Some(key) => key.iter().all(|(field, value)| item.get(field).is_none_or(|actual| actual == value)),
        None => name == item,
    }
}

fn says_nothing(value: &Value) -> bool {
    match value {
        Value::Null => true,
        Value::Object(members) => members.values().all(says_nothing),
        Value::Array(items) => items.is_empty(),
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn owns_all(applied: Value, owned: &Value, live: &Value) -> bool {
        first_lost(applied, &[], owned, live).is_none()
    }

    #[test]
    fn a_lost_field_is_named_unless_it_is_ignored() {
        let applied = json!({"spec": {"a": 1, "b": [{"name": "c", "x": 1}]}});
        let owned = json!({"f:spec": {"f:b": {r#"k:{"name":"c"}"#: {"f:name": {}}}}});
        let lost = |ignored: &[&str]| {
            first_lost(
                applied.clone(),
                &Vec::from_iter(ignored.iter().map(|p| p.to_string())),
                &owned,
                &applied,
            )
        };
        assert_eq!(lost(&[]).unwrap(), ".spec.a");
        assert_eq!(lost(&["/spec/a"]).unwrap(), ".spec.b[0].x");
        assert_eq!(lost(&["/spec/a", "/spec/b/0/x", "/absent"]), None);
    }

    #[test]
    fn taking_any_field_is_drift() {
        let applied = json!({"kind": "K", "metadata": {"name": "a", "labels": {"app": "a"}}, "spec": {
            "selector": {"app": "a"}, "args": ["x"], "tags": ["t"], "empty": [], "nothing": null,
            "ports": [{"port": 53, "protocol": "TCP", "name": "t"}, {"port": 53, "protocol": "UDP", "name": "u"}],
        }});
        let port = json!({".": {}, "f:port": {}, "f:protocol": {}, "f:name": {}});
        let tcp = r#"k:{"port":53,"protocol":"TCP"}"#;
        let udp = r#"k:{"port":53,"protocol":"UDP"}"#;
        let owned = json!({"f:metadata": {"f:labels": {"f:app": {}}}, "f:spec": {
            "f:selector": {}, "f:args": {}, "f:tags": {"v:\"t\"": {}}, "f:ports": {tcp: port, udp: port},
        }});
        assert!(owns_all(applied.clone(), &owned, &applied));

        let in_udp = format!("/f:spec/f:ports/{udp}");
        let taken =
            [("", "f:metadata"), ("/f:spec", "f:selector"), ("/f:spec", "f:tags"), ("/f:spec/f:ports", tcp)];
        for (parent, field) in taken.into_iter().chain([(in_udp.as_str(), "f:name")]) {
            let mut less = owned.clone();
            less.pointer_mut(parent).unwrap().as_object_mut().unwrap().remove(field).unwrap();
            assert!(!owns_all(applied.clone(), &less, &applied), "{parent}/{field}");
        }
    }

    #[test]
    fn a_map_that_lost_its_last_member_is_not_taken_for_one_that_is_owned_whole() {
        let applied = json!({"spec": {"size": 1}});
        let owned = json!({"f:spec": {}});
        assert!(owns_all(applied.clone(), &owned, &applied));
        assert!(!owns_all(applied, &owned, &json!({"spec": {"size": 2}})));
    }
}
