//! Translates Flux's sources, and the references to ConfigMaps and Secrets.

use serde_json::{Value, json};

use super::installation::{DEFAULT_BRANCH, FLUX_SYSTEM, Installation};
use crate::import::{
    fields::{Fields, ObjectId, text},
    plan::Plan,
};

pub const KINDS: [&str; 4] = ["GitRepository", "OCIRepository", "HelmRepository", "Bucket"];

/// Translates what one Kustomization or HelmRelease refers to.
pub struct Translator<'a> {
    pub installation: &'a Installation,
    pub plan: &'a mut Plan,
    /// The namespace of its Delivery on the hub.
    pub namespace: &'a str,
}

impl Translator<'_> {
    /// The name on the hub for a ConfigMap or a Secret. Those of many namespaces come together there.
    fn name_on_the_hub(&self, id: &ObjectId) -> String {
        if ["", FLUX_SYSTEM, self.namespace].contains(&id.namespace.as_str()) {
            id.name.clone()
        } else {
            format!("{}-{}", id.namespace, id.name)
        }
    }

    /// Takes a reference to a Secret that a Source needs on the hub. Returns null if there is none.
    pub fn secret(&mut self, fields: &mut Fields, path: &str) -> Value {
        let id = ObjectId::new("Secret", &fields.id.namespace.clone(), &fields.text(&format!("{path}.name")));
        if id.name.is_empty() {
            return Value::Null;
        }
        let name = self.name_on_the_hub(&id);
        self.plan.findings.step(&id.title(), format!("copy it to the hub as {}/{name}", self.namespace));
        json!({"name": name})
    }

    /// Takes a reference to a ConfigMap or a Secret with values, and returns an entry for `valuesFrom`.
    pub fn values_from(&mut self, fields: &mut Fields, path: &str) -> Value {
        let [kind, name] = ["kind", "name"].map(|field| fields.text(&format!("{path}.{field}")));
        let id = ObjectId::new(&kind, &fields.id.namespace, &name);
        let name = self.name_on_the_hub(&id);
        let data = self.installation.data_of(&id).cloned();
        self.plan.config(ObjectId::new(&kind, self.namespace, &name), &id, &self.installation.cluster, data);
        json!({"kind": kind, "name": name, "optional": fields.flag(&format!("{path}.optional"))})
    }

    /// Takes the settings of a signature check. Returns null if there are none.
    pub fn verification(&mut self, fields: &mut Fields, path: &str) -> Value {
        if fields.peek(path).is_null() {
            return Value::Null;
        }
        let secret = self.secret(fields, &format!("{path}.secretRef"));
        fields.skip(&format!("{path}.provider"), "cosign");
        if secret.is_null() {
            fields.take(path);
            fields.spoil(
                "spec.verify: only signatures by a key can be checked, not keyless ones",
                &mut self.plan.findings,
            );
            return Value::Null;
        }
        let mode = fields.text(&format!("{path}.mode"));
        json!({"secretRef": secret, "mode": if mode.eq_ignore_ascii_case("head") { "" } else { &mode }})
    }

    /// The spec of the Source for one of Flux's sources.
    pub fn source_spec(&mut self, id: &ObjectId) -> Result<Value, String> {
        let object =
            self.installation.objects.get(id).ok_or_else(|| format!("{} was not found", id.title()))?;
        let mut fields = Fields::of(object);
        let url = fields.text("url");
        let mut is_insecure = fields.flag("insecure") || url.starts_with("http://");
        let provider = fields.text("provider");
        let mut spec = match id.kind.as_str() {
            "GitRepository" => {
                let reference = if fields.peek("ref").is_null() {
                    json!({"branch": DEFAULT_BRANCH})
                } else {
                    take_all(&mut fields, "ref", &["branch", "tag", "semver", "name", "commit"])
                };
                fields.needless(
                    &["sparseCheckout"],
                    "a commit renders only the folders that it touches",
                    &mut self.plan.findings,
                );
                json!({"git": {"url": url, "ref": reference, "submodules": fields.flag("recurseSubmodules")}})
            }
            "OCIRepository" => {
                let reference = take_all(&mut fields, "ref", &["digest", "semver", "tag"]);
                fields.take("layerSelector.operation");
                json!({"oci": {"url": url, "ref": reference, "mediaType": fields.text("layerSelector.mediaType")}})
            }
            "HelmRepository" => {
                fields.take("type");
                let advice = "a login goes only to the repository's own host";
                fields.lost(&["passCredentials"], advice, &mut self.plan.findings);
                json!({"helm": {"url": url}})
            }
            "Bucket" => {
                let endpoint = fields.text("endpoint");
                let scheme = if is_insecure { "http" } else { "https" };
                let endpoint =
                    if endpoint.contains("://") { endpoint } else { format!("{scheme}://{endpoint}") };
                is_insecure = endpoint.starts_with("http://");
                let [name, prefix, region] =
                    ["bucketName", "prefix", "region"].map(|field| fields.text(field));
                if provider == "azure" {
                    json!({"azureBlob": {"endpoint": endpoint, "container": name, "prefix": prefix}})
                } else {
                    json!({"s3": {"endpoint": endpoint, "bucket": name, "prefix": prefix, "region": region}})
                }
            }
            _ => return Err(format!("{} is of a kind that has no counterpart", id.title())),
        };
        let has_provider = ["", "generic", "github"].contains(&provider.as_str())
            || id.kind == "Bucket" && provider != "gcp";
        if !has_provider {
            self.plan.findings.gap(&fields.title, "spec.provider: give the Source a login in secretRef");
        }
        spec["insecure"] = is_insecure.into();
        spec["secretRef"] = self.secret(&mut fields, "secretRef");
        spec["certSecretRef"] = self.secret(&mut fields, "certSecretRef");
        spec["verify"] = self.verification(&mut fields, "verify");
        for field in ["ignore", "interval", "timeout"] {
            spec[field] = fields.text(field).into();
        }
        if ["60s", "1m", "1m0s"].contains(&text(&spec["timeout"])) {
            spec["timeout"] = Value::Null;
        }
        fields.lost(&["proxySecretRef"], "set HTTPS_PROXY for the hub", &mut self.plan.findings);
        fields.lost(&["serviceAccountName"], "give the Source a login in secretRef", &mut self.plan.findings);
        let is_suspended = fields.flag("suspend");
        if !fields.finish(&mut self.plan.findings) {
            let advice = "its Source lacks something above, so it has suspend; complete it, and remove that";
            self.plan.findings.step(&id.title(), advice);
            spec["suspend"] = true.into();
        } else if is_suspended {
            self.plan.findings.step(
                &id.title(),
                "it is suspended, and so is its Source, which fetches nothing until it is resumed",
            );
            spec["suspend"] = true.into();
        }
        Ok(spec)
    }

    /// Adds a Source, and returns the reference to it.
    pub fn add(&mut self, id: &ObjectId, spec: Value) -> Value {
        let name = if id.name == FLUX_SYSTEM { "fleet" } else { &id.name };
        self.plan.source(self.namespace, name, spec)
    }
}

/// Takes these members of a field.
fn take_all(fields: &mut Fields, path: &str, names: &[&str]) -> Value {
    Value::Object(
        names.iter().map(|name| (name.to_string(), fields.text(&format!("{path}.{name}")).into())).collect(),
    )
}

/// Takes one of Flux's references to another object.
pub fn take_reference(fields: &mut Fields, path: &str) -> ObjectId {
    let reference = take_all(fields, path, &["apiVersion", "kind", "name", "namespace"]);
    super::installation::referent(&reference, "", &fields.id.namespace)
}
