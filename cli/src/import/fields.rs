//! Another tool's object, from which each field is taken as it is translated. What is left at the end has no
//! counterpart, so no field can be dropped in silence, not even one that a later version of that tool adds.

use serde_json::{Value, json};

use super::findings::Findings;

/// Identifies an object on one cluster.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ObjectId {
    pub kind: String,
    pub namespace: String,
    pub name: String,
}

pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

pub fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

pub fn group_of(object: &Value) -> &str {
    text(&object["apiVersion"]).split_once('/').map_or("", |(group, _)| group)
}

impl ObjectId {
    pub fn of(object: &Value) -> Self {
        let metadata = &object["metadata"];
        Self::new(text(&object["kind"]), text(&metadata["namespace"]), text(&metadata["name"]))
    }

    pub fn new(kind: &str, namespace: &str, name: &str) -> Self {
        Self { kind: kind.into(), namespace: namespace.into(), name: name.into() }
    }

    pub fn title(&self) -> String {
        let slash = if self.namespace.is_empty() { "" } else { "/" };
        format!("{} {}{slash}{}", self.kind, self.namespace, self.name)
    }
}

pub struct Fields {
    pub id: ObjectId,
    pub title: String,
    spec: Value,
    /// Whether something that decides what is delivered, or with which rights, could not be carried over.
    is_unsafe: bool,
}

impl Fields {
    pub fn of(object: &Value) -> Self {
        let id = ObjectId::of(object);
        Self { title: id.title(), id, spec: object["spec"].clone(), is_unsafe: false }
    }

    /// Looks at a field, which is named by its path below `spec`, such as `chart.spec.version` or `dependsOn.0.name`.
    pub fn peek(&self, path: &str) -> &Value {
        self.spec.pointer(&pointer(path)).unwrap_or(&Value::Null)
    }

    pub fn take(&mut self, path: &str) -> Value {
        self.spec.pointer_mut(&pointer(path)).map(Value::take).unwrap_or_default()
    }

    /// Takes a field that is text. One of another type is left, and so is reported.
    pub fn text(&mut self, path: &str) -> String {
        if self.peek(path).is_string() { text(&self.take(path)).into() } else { String::new() }
    }

    pub fn flag(&mut self, path: &str) -> bool {
        self.peek(path).is_boolean() && self.take(path) == true
    }

    /// The paths of a list's items.
    pub fn each(&self, path: &str) -> Vec<String> {
        (0..items(self.peek(path)).len()).map(|index| format!("{path}.{index}")).collect()
    }

    /// Takes a selector of objects as kustomize has it. Returns null if there is none.
    pub fn target(&mut self, path: &str) -> Value {
        if self.peek(path).is_null() {
            return Value::Null;
        }
        let names = ["group", "version", "kind", "name", "namespace", "labelSelector", "annotationSelector"];
        let members = names.map(|name| (name.to_owned(), self.text(&format!("{path}.{name}"))));
        // An empty group is any group to kustomize, and would be the core group here.
        Value::from_iter(members.into_iter().filter(|(_, pattern)| !pattern.is_empty()))
    }

    /// Takes a list of kustomize's patches.
    pub fn patches(&mut self, path: &str) -> Vec<Value> {
        let paths = self.each(path);
        let take = |path: &String| json!({"patch": self.text(&format!("{path}.patch")), "target": self.target(&format!("{path}.target"))});
        paths.iter().map(take).collect()
    }

    /// Takes a list of texts.
    pub fn texts(&mut self, path: &str) -> Vec<String> {
        self.each(path).iter().map(|item| self.text(item)).collect()
    }

    /// Takes a field if it has this value, which asks for nothing.
    pub fn skip(&mut self, path: &str, value: &str) {
        if self.peek(path) == value {
            self.take(path);
        }
    }

    /// Takes fields whose purpose is served without them.
    pub fn needless(&mut self, paths: &[&str], why: &str, findings: &mut Findings) {
        for path in paths {
            if !is_blank(&self.take(path)) {
                findings.needless(&self.title, format!("{}: {why}", shown(path)));
            }
        }
    }

    /// Takes fields that have no counterpart, and whose loss changes no object.
    pub fn lost(&mut self, paths: &[&str], advice: &str, findings: &mut Findings) {
        for path in paths {
            if !is_blank(&self.take(path)) {
                findings.gap(&self.title, format!("{}: {advice}", shown(path)));
            }
        }
    }

    /// Reports a gap that makes the result unfit to use as it is.
    pub fn spoil(&mut self, message: &str, findings: &mut Findings) {
        findings.gap(&self.title, message);
        self.is_unsafe = true;
    }

    /// Reports the fields that are left. Returns whether the result is fit to use as it is.
    pub fn finish(mut self, findings: &mut Findings) -> bool {
        let mut left = Vec::new();
        collect_leaves(&self.spec, String::new(), &mut left);
        for path in left {
            self.spoil(&format!("{}: it has no counterpart", shown(&path)), findings);
        }
        !self.is_unsafe
    }
}

/// A patch that takes the objects which `target` selects out of a stage.
pub fn deletion(target: Value) -> Value {
    json!({"target": target, "patch": "$patch: delete\napiVersion: v1\nkind: Any\nmetadata:\n  name: any\n"})
}

fn pointer(path: &str) -> String {
    format!("/{}", path.replace('.', "/"))
}

/// A path as a message names it, without the positions in lists.
fn shown(path: &str) -> String {
    let names = path.split('.').filter(|name| !name.is_empty() && name.parse::<usize>().is_err());
    Vec::from_iter(["spec"].into_iter().chain(names)).join(".")
}

fn is_blank(value: &Value) -> bool {
    match value {
        Value::Null | Value::Bool(false) => true,
        Value::String(text) => text.is_empty(),
        Value::Array(items) => items.iter().all(is_blank),
        Value::Object(members) => members.values().all(is_blank),
        _ => false,
    }
}

/// Collects the paths of what is left. A field from which nothing was taken is named as a whole.
fn collect_leaves(value: &Value, path: String, leaves: &mut Vec<String>) {
    match value {
        _ if is_blank(value) => {}
        Value::Object(members) if path.is_empty() || has_been_taken_from(value) => {
            for (name, member) in members {
                collect_leaves(member, format!("{path}.{name}"), leaves);
            }
        }
        Value::Array(items) if has_been_taken_from(value) => {
            items.iter().for_each(|item| collect_leaves(item, path.clone(), leaves));
        }
        _ => leaves.push(path),
    }
}

fn has_been_taken_from(value: &Value) -> bool {
    match value {
        Value::Null => true,
        Value::Array(items) => items.iter().any(has_been_taken_from),
        Value::Object(members) => members.values().any(has_been_taken_from),
        _ => false,
    }
}

/// Removes the members that say nothing: null, false and empty ones. Free-form values are left as they are.
pub fn tidy(value: &mut Value) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(tidy),
        Value::Object(members) => members.retain(|name, member| match name.as_str() {
            "values" | "data" => member.as_object().map_or(member.is_array(), |members| !members.is_empty()),
            // These mean something when they are false or empty.
            "wait" | "prune" => *member != true,
            "group" => !member.is_null(),
            "clusterSelectors" => true,
            "manifests" | "kustomize" | "target" if member.is_object() => {
                tidy(member);
                true
            }
            _ => {
                tidy(member);
                !matches!(member, Value::Null | Value::Bool(false))
                    && *member != ""
                    && member.as_array().is_none_or(|items| !items.is_empty())
                    && member.as_object().is_none_or(|members| !members.is_empty())
            }
        }),
        _ => {}
    }
}
