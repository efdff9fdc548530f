//! Drift, read from `managedFields`: whoever changes or removes a field of ours also takes it out
//! of our entry there, while defaulting, admission and status writes leave that entry alone.

use serde_json::{Map, Value};

/// Whether `owned`, the `fieldsV1` of our entry on `live`, still has every field of `applied`.
pub fn owns_all(mut applied: Value, owned: &Value, live: &Value) -> bool {
    // Nobody owns what identifies an object.
    for (parent, member) in
        [("", "apiVersion"), ("", "kind"), ("/metadata", "name"), ("/metadata", "namespace")]
    {
        applied.pointer_mut(parent).and_then(Value::as_object_mut).map(|parent| parent.remove(member));
    }
    owns(&applied, Some(owned), live)
}

fn owns(applied: &Value, owned: Option<&Value>, live: &Value) -> bool {
    let Some(owned) = owned.and_then(Value::as_object) else { return says_nothing(applied) };
    match applied {
        // A leaf is a value that is owned whole, or a map whose members have all been taken.
        Value::Object(_) | Value::Array(_) if owned.is_empty() => says_nothing(applied) || applied == live,
        Value::Object(members) => {
            members.iter().all(|(name, member)| owns(member, owned.get(&format!("f:{name}")), &live[name]))
        }
        Value::Array(items) => owns_items(items, owned, live),
        _ => true,
    }
}

/// An item is named by its key fields (`k:`) or by its value (`v:`).
fn owns_items(items: &[Value], owned: &Map<String, Value>, live: &Value) -> bool {
    let names =
        owned.iter().filter_map(|(name, owned)| Some((serde_json::from_str(name.get(2..)?).ok()?, owned)));
    let names: Vec<(Value, &Value)> = names.collect();
    let is_named = |name: &Value, item: &Value| match name.as_object() {
        Some(key) => key.iter().all(|(field, value)| item.get(field).is_none_or(|own| own == value)),
        None => name == item,
    };
    items.iter().all(|item| {
        names.iter().filter(|(name, _)| is_named(name, item)).any(|(name, owned)| {
            let live = live.as_array().into_iter().flatten().find(|item| is_named(name, item));
            owns(item, Some(owned), live.unwrap_or(&Value::Null))
        })
    })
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

    #[test]
    fn taking_any_field_is_drift() {
        let applied = json!({"kind": "K", "metadata": {"name": "a", "labels": {"app": "a"}}, "spec": {
            "selector": {"app": "a"}, "args": ["x"], "tags": ["t"], "empty": [], "nothing": null,
            "ports": [{"port": 53, "protocol": "TCP", "name": "t"}, {"port": 53, "protocol": "UDP", "name": "u"}],
        }});
        let port = json!({".": {}, "f:port": {}, "f:protocol": {}, "f:name": {}});
        let (tcp, udp) = (r#"k:{"port":53,"protocol":"TCP"}"#, r#"k:{"port":53,"protocol":"UDP"}"#);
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
        let (applied, owned) = (json!({"spec": {"size": 1}}), json!({"f:spec": {}}));
        assert!(owns_all(applied.clone(), &owned, &applied));
        assert!(!owns_all(applied, &owned, &json!({"spec": {"size": 2}})));
    }
}
