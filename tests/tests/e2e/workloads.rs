//! Ordinary manifests, which the scenarios of fields, operators and readiness share.

use serde_json::Value;

use crate::{
    gitops::{component, inline},
    scenario::Scenario,
};

pub const RBAC: &str = "rbac.authorization.k8s.io/v1";

pub const WEB: &str = "deployments/NS/web";

pub fn object(api_version: &str, kind: &str, name: &str, rest: &str) -> String {
    format!("{{apiVersion: {api_version}, kind: {kind}, metadata: {{name: {name}}}, {rest}}}\n")
}

/// Further members of its spec, and of its container.
pub fn web(spec: &str, container: &str) -> String {
    let pod = format!(
        "{{metadata: {{labels: {{app: a}}}}, spec: {{containers: [{{name: c, image: i, {container}}}]}}}}"
    );
    object(
        "apps/v1",
        "Deployment",
        "web",
        &format!("spec: {{selector: {{matchLabels: {{app: a}}}}, template: {pod}, {spec}}}"),
    )
}

pub fn job(name: &str, spec: &str) -> String {
    let pod = "{spec: {restartPolicy: Never, containers: [{name: c, image: i}]}}";
    object("batch/v1", "Job", name, &format!("spec: {{template: {pod}, {spec}}}"))
}

pub fn things(spec_schema: &str) -> String {
    let schema = format!("{{openAPIV3Schema: {{type: object, properties: {{spec: {spec_schema}}}}}}}");
    let spec = format!(
        "spec: {{group: NS.test, scope: Namespaced, names: {{kind: Thing, plural: things}},
           versions: [{{name: v1, served: true, storage: true, schema: {schema}}}]}}"
    );
    object("apiextensions.k8s.io/v1", "CustomResourceDefinition", "things.NS.test", &spec)
}

pub fn thing(spec: &str) -> String {
    object("NS.test/v1", "Thing", "t", &format!("spec: {spec}"))
}

/// It selects nothing, so the API server never calls it.
pub fn webhook(seconds: u32) -> String {
    let hook = format!(
        "webhooks: [{{name: a.example.test, admissionReviewVersions: [v1], sideEffects: None, timeoutSeconds: {seconds},
           clientConfig: {{service: {{namespace: NS, name: web}}, caBundle: ''}}, rules: []}}]"
    );
    object("admissionregistration.k8s.io/v1", "ValidatingWebhookConfiguration", "NS", &hook)
}

/// In one stage, and returns when they are applied.
#[track_caller]
pub fn send(s: &Scenario, objects: &[&str]) {
    s.delivery("d", &component("c", &inline(objects), "wait: false, force: true"), "");
    s.expect_compliant("d");
}

pub fn edit(s: &Scenario, object: &str, steps: Value) {
    s.east.api.on(&s.east.fill(object), "patch", &["--type=json", "--patch", &steps.to_string()]);
}
