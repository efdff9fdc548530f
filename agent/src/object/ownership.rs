//! Reads which manager owns which field in `managedFields`, and makes the patches that change that.

use serde_json::{Value, json};
use spokesync_api::names::{FIELD_MANAGER, annotation};

use super::drift::is_named;

fn managers(object: &Value) -> &[Value] {
    object["metadata"]["managedFields"].as_array().map_or(&[], Vec::as_slice)
}

/// A merge patch that sets the object's `managedFields`, and applies only at its present resourceVersion. Returns
/// `None` if nothing would change.
fn managers_patch(object: &Value, new: Vec<Value>) -> Option<Value> {
    let version = &object["metadata"]["resourceVersion"];
    (new != managers(object)).then(|| json!({"metadata": {"resourceVersion": version, "managedFields": new}}))
}

pub(super) fn owned_by_anyone(object: &Value) -> Value {
    let mut owned = json!({});
    for entry in managers(object) {
        add(&mut owned, &entry["fieldsV1"]);
    }
    owned
}

pub(super) fn is_only_ours(object: &Value, path: &[String]) -> bool {
    let owns = |entry: &&Value| path.iter().try_fold(&entry["fieldsV1"], |set, name| set.get(name)).is_some();
    let mut owners = managers(object).iter().filter(owns).peekable();
    owners.peek().is_some() && owners.all(is_ours)
}

/// A merge patch that makes us the only owner of each of these paths, and of all that is below them.
pub(super) fn seizure_patch<'a>(object: &Value, paths: impl Iterator<Item = &'a [String]>) -> Option<Value> {
    /// Removes `path` from the field set. Returns whether the set is left empty.
    fn take(set: &mut Value, path: &[String]) -> bool {
        let (Some((name, below)), Some(members)) = (path.split_first(), set.as_object_mut()) else {
            return path.is_empty();
        };
        members.get_mut(name).is_some_and(|member| take(member, below))
            && members.remove(name).is_some()
            && members.is_empty()
    }
    let mut entries = managers(object).to_vec();
    let mut paths = paths.peekable();
    if paths.peek().is_some() && !entries.iter().any(is_ours) {
        entries.push(json!({
            "manager": FIELD_MANAGER, "operation": "Apply", "apiVersion": object["apiVersion"],
            "fieldsType": "FieldsV1", "fieldsV1": {},
        }));
    }
    for path in paths {
        for entry in &mut entries {
            let is_ours = is_ours(entry);
            let Some(set) = entry.get_mut("fieldsV1") else { continue };
            take(set, path);
            if is_ours {
                add(set, &path.iter().rfold(json!({}), |below, name| json!({name: below})));
            }
        }
    }
    managers_patch(object, entries)
}

/// A merge patch that takes the fields which we have applied away from all other managers that share them. A field that
/// another manager still owned would stay when the hub stops sending it.
pub fn sole_ownership_patch(object: &Value) -> Option<Value> {
    let ours = &managers(object).iter().find(|entry| is_ours(entry))?["fieldsV1"];
    let mut rest = managers(object).to_vec();
    rest.retain_mut(|entry| {
        is_ours(entry) || entry.get_mut("fieldsV1").is_none_or(|theirs| subtract(theirs, ours))
    });
    managers_patch(object, rest)
}

/// A merge patch that makes Helm's fields ours. Our next apply then removes the fields that it lacks, as an upgrade by
/// Helm would.
pub fn helm_succession_patch(object: &Value) -> Option<Value> {
    let managers = managers(object);
    if !managers.iter().any(is_helms) {
        return None;
    }
    let (taken, mut rest): (Vec<Value>, _) =
        managers.iter().cloned().partition(|entry| is_helms(entry) || is_ours(entry));
    let mut ours = taken.first()?.clone();
    ours["manager"] = FIELD_MANAGER.into();
    ours["operation"] = "Apply".into();
    for entry in &taken {
        add(&mut ours["fieldsV1"], &entry["fieldsV1"]);
    }
    rest.push(ours);
    managers_patch(object, rest)
}

/// A JSON patch that sets an object's content to that of `applied`, less the fields that only Helm owns there. That is
/// what the apply gives once `helm_succession_patch` has been made. Returns `None` if there are no such fields.
pub fn helm_leftovers_patch(applied: &Value) -> Option<Value> {
    let (mut helms, mut others) = (json!({}), json!({}));
    for entry in managers(applied) {
        add(if is_helms(entry) && !is_ours(entry) { &mut helms } else { &mut others }, &entry["fieldsV1"]);
    }
    let mut rest = applied.clone();
    remove_unshared(&mut rest, &helms, &others);
    if rest == *applied {
        return None;
    }
    let content = applied.as_object()?.keys().filter(|name| !["metadata", "status"].contains(&name.as_str()));
    let paths = content
        .map(|name| format!("/{name}"))
        .chain(["labels", "annotations"].map(|map| format!("/metadata/{map}")));
    // A null counts as absent, and unlike `remove` it does not fail where the field is absent already.
    Some(paths.map(|path| json!({"op": "add", "value": rest.pointer(&path), "path": path})).collect())
}

/// Removes from `value` what the field set `theirs` has and the field set `others` lacks.
fn remove_unshared(value: &mut Value, theirs: &Value, others: &Value) {
    for (name, below) in theirs.as_object().into_iter().flatten() {
        let is_owned_whole =
            below.as_object().is_some_and(|below| below.is_empty() || below.contains_key("."));
        let goes = is_owned_whole && others.get(name).is_none();
        match (name.split_once(':'), &mut *value) {
            (Some(("f", field)), Value::Object(members)) if goes => drop(members.remove(field)),
            (Some(("f", field)), Value::Object(members)) => {
                if let Some(member) = members.get_mut(field) {
                    remove_unshared(member, below, &others[name]);
                }
            }
            (Some(("k" | "v", key)), Value::Array(items)) if let Ok(key) = serde_json::from_str(key) => {
                items.retain(|item| !(goes && is_named(&key, item)));
                for item in items.iter_mut().filter(|item| is_named(&key, item)) {
                    remove_unshared(item, below, &others[name]);
                }
            }
            _ => {}
        }
    }
}

/// The field managers, other than ours, that own less in `after` than in `before`.
pub fn displaced_managers(before: &Value, after: &Value) -> Vec<String> {
    let has_lost = |entry: &&Value| {
        let is_same = |other: &&Value| {
            ["manager", "operation", "subresource"].iter().all(|key| other[key] == entry[key])
        };
        let later = managers(after).iter().find(is_same);
        !is_ours(entry)
            && entry["subresource"] != "status"
            && later.is_none_or(|later| later["fieldsV1"] != entry["fieldsV1"])
    };
    let names = managers(before).iter().filter(has_lost).filter_map(|entry| entry["manager"].as_str());
    Vec::from_iter(std::collections::BTreeSet::from_iter(names.map(String::from)))
}

/// A program that embeds Helm writes under its own name, so an entry also counts if it has written Helm's annotation.
fn is_helms(entry: &Value) -> bool {
    let annotations = &entry["fieldsV1"]["f:metadata"]["f:annotations"];
    let has_marked = annotations.get(format!("f:{}", annotation::HELM_RELEASE_NAME)).is_some();
    entry["subresource"].is_null()
        && (entry["manager"] == "helm" || entry["manager"] == "helm-controller" || has_marked)
}

fn is_ours(entry: &Value) -> bool {
    entry["manager"] == FIELD_MANAGER && entry["operation"] == "Apply"
}

fn add(ours: &mut Value, theirs: &Value) {
    let (Some(ours), Some(theirs)) = (ours.as_object_mut(), theirs.as_object()) else { return };
    for (name, member) in theirs {
        add(ours.entry(name).or_insert(json!({})), member);
    }
}

/// A merge patch that sets the `apiVersion` of every entry in `managedFields` to that of the object. While an entry
/// names a version that the CRD has dropped, the server refuses every apply.
pub fn version_patch(object: &Value) -> Option<Value> {
    let mut restated = managers(object).to_vec();
    for entry in restated.iter_mut().filter_map(Value::as_object_mut) {
        entry.insert("apiVersion".into(), object["apiVersion"].clone());
    }
    managers_patch(object, restated)
}

/// Removes the fields in `ours` from `theirs`. Returns whether anything is left of `theirs`.
fn subtract(theirs: &mut Value, ours: &Value) -> bool {
    let Some(members) = theirs.as_object_mut() else { return false };
    members.retain(|name, member| name == "." || ours.get(name).is_none_or(|ours| subtract(member, ours)));
    members.keys().any(|name| name != ".")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn adoption_takes_from_other_managers_only_what_we_apply() {
        let entry = |manager, operation, fields| json!({"manager": manager, "operation": operation, "fieldsV1": {"f:data": fields}});
        let ours = entry("spokesync", "Apply", json!({"f:a": {}}));
        let object = |managers| json!({"metadata": {"resourceVersion": "7", "managedFields": managers}});
        let before = json!([
            ours,
            entry("helm", "Update", json!({".": {}, "f:a": {}})),
            entry("other", "Apply", json!({"f:a": {}, "f:b": {}}))
        ]);
        let after = object(json!([ours, entry("other", "Apply", json!({"f:b": {}}))]));
        assert_eq!(sole_ownership_patch(&object(before)), Some(after.clone()));
        assert_eq!(sole_ownership_patch(&after), None);
    }
}
