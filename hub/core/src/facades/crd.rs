//! A Facade's CRD: the generated CRD, the stored CRD, and whether the generated one may replace the stored one.

use std::sync::LazyLock;

use kube::CustomResourceExt;
use serde_json::{Map, Value, json};
use spokesync_api::{Delivery, FacadeSpec, History, names::annotation};
use spokesync_proto::Digest;
use spokesync_runtime::RawObject;

use super::simple_schema;

/// The only field of an instance's spec that is not passed to the Package as a value. It narrows down the instance's
/// clusters.
pub const NARROWING: &str = "clusterSelectors";
/// The fields of a Delivery's status that an instance has too.
pub const OWN_STATUS: [&str; 8] = [
    "observedGeneration",
    "lastHandledReconcileAt",
    "conditions",
    "complianceState",
    "summary",
    "clusters",
    "observedInputs",
    "rollout",
];
const SCHEMA: &str = "/spec/versions/0/schema/openAPIV3Schema";
const FREE_FORM: &str = "x-kubernetes-preserve-unknown-fields";

/// The version entry of the Delivery CRD. An instance's CRD copies the printer columns and some fields from it.
static DELIVERY: LazyLock<Value> = LazyLock::new(|| json!(Delivery::crd())["spec"]["versions"][0].take());

/// Generates a Facade's CRD. Returns `None` if the Facade has no schema, and so serves a CRD that exists already.
pub fn generate_crd(spec: &FacadeSpec) -> Result<Option<Value>, String> {
    let mut schema = match (&spec.simple_schema, &spec.open_api_v3_schema) {
        (None, None) => return Ok(None),
        (Some(_), Some(_)) => return Err("give either simpleSchema or openAPIV3Schema".into()),
        (Some(simple), _) => {
            simple_schema::to_open_api(simple).map_err(|error| format!("simpleSchema.{error}"))?
        }
        (_, Some(open_api)) => open_api.clone().into(),
    };
    for (part, names) in [("spec", &[NARROWING][..]), ("status", &OWN_STATUS)] {
        let fields = properties(properties(&mut schema)?.entry(part).or_insert(json!({})))?;
        for name in names {
            let field = &DELIVERY["schema"]["openAPIV3Schema"]["properties"][part]["properties"][name];
            if fields.insert(name.to_string(), field.clone()).is_some() {
                return Err(format!("the schema has {part}.{name}, which every instance has already"));
            }
        }
    }
    let parts = &mut schema["properties"];
    // A schema may use these names for fields of its own. Its instances then have no history.
    if History::FIELDS.iter().all(|name| parts["status"]["properties"].get(name).is_none()) {
        for name in History::FIELDS {
            parts["status"]["properties"][name] = status_schema(name).clone();
        }
    }
    parts["spec"]["properties"][NARROWING]["description"] =
        "Of the clusters that it would go to, only those that match any of these.".into();
    // Nothing in status can be required, as the hub writes status before it knows the values of `statusFrom`.
    if let Some(status) = parts["status"].as_object_mut() {
        status.remove("required");
        status.remove("default");
    }
    if parts["spec"].get("required").is_some() {
        schema["required"] = json!(["spec"]);
    }
    let version = json!({
        "name": spec.version, "served": true, "storage": true, "subresources": {"status": {}},
        "schema": {"openAPIV3Schema": schema}, "additionalPrinterColumns": DELIVERY["additionalPrinterColumns"],
    });
    let crd_spec =
        json!({"group": spec.group, "scope": "Namespaced", "names": spec.names, "versions": [version]});
    let annotations = json!({annotation::FACADE_DIGEST: Digest::of(crd_spec.to_string()).to_string()});
    Ok(Some(json!({
        "apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition",
        "metadata": {"name": format!("{}.{}", spec.names.plural, spec.group), "annotations": annotations},
        "spec": crd_spec,
    })))
}

fn status_schema(name: &str) -> &'static Value {
    &DELIVERY["schema"]["openAPIV3Schema"]["properties"]["status"]["properties"][name]
}

/// Whether this is the schema of the hub's own field of this name in a history.
fn is_of_a_history(name: &str, schema: &Value) -> bool {
    let has = |path: &str| schema.pointer(path).is_some();
    match name {
        "history" => has("/items/properties/number") && has("/items/properties/approvals"),
        "undo" | "lastHandledUndo" => has("/properties/request"),
        _ => false,
    }
}

fn properties(schema: &mut Value) -> Result<&mut Map<String, Value>, String> {
    const FAULT: &str = "openAPIV3Schema, its spec and its status must each be of type object";
    let schema = schema.as_object_mut().ok_or(FAULT)?;
    if *schema.entry("type").or_insert("object".into()) != "object" {
        return Err(FAULT.into());
    }
    Ok(schema.entry("properties").or_insert(json!({})).as_object_mut().ok_or(FAULT)?)
}

/// Whether a CRD that `generate_crd` has made lets status have this field.
pub fn has_status_field(crd: &Value, name: &str) -> bool {
    crd.pointer(SCHEMA).is_some_and(|schema| keeps_status_field(schema, name))
}

fn keeps_status_field(schema: &Value, name: &str) -> bool {
    match schema["properties"].get("status") {
        Some(status) => status[FREE_FORM] == true || status["properties"].get(name).is_some(),
        None => schema[FREE_FORM] == true,
    }
}

/// A CRD as it is stored.
pub struct StoredCrd {
    pub uid: String,
    pub resource_version: String,
    pub is_deleting: bool,
    pub is_established: bool,
    /// Why the CRD is not established, if the API server says.
    pub obstacle: Option<String>,
    /// The digest in the CRD's annotation, if a Facade has generated the CRD.
    digest: Option<String>,
    /// Why the CRD's objects cannot be the Facade's instances, if they cannot.
    pub misfit: Option<String>,
    pub has_status: bool,
    schema: Value,
}

impl StoredCrd {
    pub fn read(object: &RawObject, facade: &FacadeSpec) -> Self {
        let crd = object.decode::<Value>().unwrap_or_default();
        let list = |pointer| crd.pointer(pointer).and_then(Value::as_array).into_iter().flatten();
        let condition = |name: &str, status: &str| {
            list("/status/conditions")
                .find(|condition| condition["type"] == name && condition["status"] == status)
        };
        let version = list("/spec/versions")
            .find(|version| version["name"] == *facade.version && version["served"] == true);
        let misfit = if crd["spec"]["scope"] != "Namespaced" {
            Some("is not namespaced".into())
        } else if crd["spec"]["names"]["kind"] != *facade.names.kind {
            Some(format!("has the kind {}", crd["spec"]["names"]["kind"]))
        } else if version.is_none() {
            Some(format!("does not serve version {}", facade.version))
        } else {
            None
        };
        let text = |value: &Value| value.as_str().map(String::from);
        Self {
            uid: object.uid.clone(),
            resource_version: object.resource_version.clone(),
            is_deleting: object.deleting,
            is_established: condition("Established", "True").is_some(),
            obstacle: condition("NamesAccepted", "False").and_then(|refusal| text(&refusal["message"])),
            digest: text(&crd["metadata"]["annotations"][annotation::FACADE_DIGEST]),
            misfit,
            has_status: version.is_some_and(|version| version["subresources"]["status"].is_object()),
            schema: version.map(|version| version["schema"]["openAPIV3Schema"].clone()).unwrap_or_default(),
        }
    }

    pub fn is_generated(&self) -> bool {
        self.digest.is_some()
    }

    /// Whether the stored CRD has the same digest as this generated CRD.
    pub fn is(&self, crd: &Value) -> bool {
        self.digest.as_deref() == crd["metadata"]["annotations"][annotation::FACADE_DIGEST].as_str()
    }

    pub fn keeps_status_field(&self, name: &str) -> bool {
        self.has_status && keeps_status_field(&self.schema, name)
    }

    /// Whether the status keeps the fields of a history, and has not given their names another meaning.
    pub fn keeps_history(&self) -> bool {
        History::FIELDS.iter().all(|name| {
            let declared = self.schema["properties"]["status"]["properties"].get(name);
            self.keeps_status_field(name) && declared.is_none_or(|schema| is_of_a_history(name, schema))
        })
    }

    pub fn can_be_waited_for(&self) -> bool {
        OWN_STATUS.iter().all(|name| ["clusters", "rollout"].contains(name) || self.keeps_status_field(name))
    }

    /// Adds the schema's defaults to an instance's spec, as the API server does whenever it reads an object. If
    /// `coming` is given, the defaults are from that CRD, which the API server may not have yet.
    pub fn add_defaults(&self, spec: &mut Value, coming: Option<&Value>) {
        let schema = coming.and_then(|crd| crd.pointer(SCHEMA)).unwrap_or(&self.schema);
        let schema = &schema["properties"]["spec"];
        if spec.is_null() {
            *spec = schema["default"].clone();
        }
        add_defaults(schema, spec);
    }

    /// The first change in `crd` by which a stored object would lose a field, or stop being valid.
    pub fn breakage(&self, crd: &Value) -> Option<String> {
        breakage(&self.schema, crd.pointer(SCHEMA)?, "")
    }
}

fn add_defaults(schema: &Value, value: &mut Value) {
    match value {
        Value::Array(items) if schema.is_object() => {
            for item in items {
                add_defaults(&schema["items"], item);
            }
        }
        Value::Object(members) if schema.is_object() => {
            let fields = schema["properties"].as_object().into_iter().flatten();
            for (name, default) in fields.filter_map(|(name, field)| Some((name, field.get("default")?))) {
                members.entry(name).or_insert_with(|| default.clone());
            }
            for (name, member) in members {
                add_defaults(
                    schema["properties"].get(name).unwrap_or(&schema["additionalProperties"]),
                    member,
                );
            }
        }
        _ => {}
    }
}

fn breakage(old: &Value, new: &Value, path: &str) -> Option<String> {
    let required = |schema: &Value| schema["required"].as_array().cloned().unwrap_or_default();
    let child = |name: &str| format!("{path}.{name}").trim_start_matches('.').to_owned();
    let is_hubs =
        |name: &str| path == "spec" && name == NARROWING || path == "status" && OWN_STATUS.contains(&name);
    if old["type"] != new["type"] {
        return Some(format!("{path} would change from {} to {}", old["type"], new["type"]).replace('"', ""));
    } else if old[FREE_FORM] == true && new[FREE_FORM] != true {
        return Some(format!("{path} would no longer keep any field"));
    }
    let inner = ["items", "additionalProperties"].into_iter().filter(|name| old[name].is_object());
    let inner = inner.map(|name| (format!("{path}[]"), &old[name], new.get(name)));
    let fields = old["properties"]
        .as_object()
        .into_iter()
        .flatten()
        .filter(|(name, field)| !(is_hubs(name) || path == "status" && is_of_a_history(name, field)));
    let fields = fields.map(|(name, field)| (child(name), field, new["properties"].get(name)));
    let changed = inner.chain(fields).find_map(|(path, old, new)| match new {
        Some(new) => breakage(old, new, &path),
        None => Some(format!("{path} would be removed")),
    });
    changed.or_else(|| {
        let newly = required(new).into_iter().filter(|name| !required(old).contains(name));
        let mut names = newly.filter_map(|name| name.as_str().map(String::from));
        // A `spec` that could be left out is required once any of its fields is.
        let name =
            names.find(|name| new["properties"][name].get("default").is_none() && child(name) != "spec")?;
        Some(format!("{} would be required, and has no default", child(&name)))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn crd(fields: &str) -> Result<Value, String> {
        let spec =
            format!("{{group: a.test, names: {{kind: A, plural: as}}, packageRef: {{name: p}}, {fields}}}");
        generate_crd(&serde_saphyr::from_str(&spec).unwrap()).map(Option::unwrap)
    }

    #[test]
    fn removing_retyping_and_requiring_break_stored_objects_and_adding_does_not() {
        let schema = |spec| {
            crd(&format!("simpleSchema: {{spec: {{{spec}}}}}")).unwrap().pointer(SCHEMA).unwrap().clone()
        };
        let old = schema("a: integer, b: {c: '[]string'}, d: object");
        for (spec, verdict) in [
            (
                "a: 'integer | maximum=3', b: {c: '[]string', x: string}, d: object, y: 'string | required default=y'",
                None,
            ),
            ("a: string, b: {c: '[]string'}, d: object", Some("spec.a would change from integer to string")),
            (
                "a: integer, b: {c: '[]float'}, d: object",
                Some("spec.b.c[] would change from string to number"),
            ),
            ("a: integer, b: {}, d: object", Some("spec.b.c would be removed")),
            ("a: integer, b: {c: '[]string'}, d: {}", Some("spec.d would no longer keep any field")),
            (
                "a: 'integer | required', b: {c: '[]string'}, d: object",
                Some("spec.a would be required, and has no default"),
            ),
        ] {
            assert_eq!(breakage(&old, &schema(spec), "").as_deref(), verdict);
        }
    }

    #[test]
    fn a_schema_cannot_redefine_what_every_instance_has_or_be_no_object() {
        for (fields, commands) in [
            ("simpleSchema: {status: {conditions: string}}", "has status.conditions"),
            ("simpleSchema: {spec: {clusterSelectors: string}}", "has spec.clusterSelectors"),
            ("openAPIV3Schema: {properties: {spec: {type: string}}}", "must each be of type object"),
            ("openAPIV3Schema: {properties: []}", "must each be of type object"),
            ("openAPIV3Schema: {}, simpleSchema: {}", "give either"),
        ] {
            assert!(crd(fields).unwrap_err().contains(commands), "{fields}");
        }
    }
}
