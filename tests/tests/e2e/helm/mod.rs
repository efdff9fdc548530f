//! Charts: against real Helm, with what they generate, and from one owner to the next.

mod differential;
mod generated;
mod live;
mod releases;

use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::Value;
use spokesync_tests::{Repository, Web};

use crate::{
    gitops::component,
    scenario::{Scenario, Site},
};

const STAGE: &str = "{sourceRef: {name: git}, helm: {chart: chart, releaseName: shop}}";

/// The chart `shop`, with one file for each template.
fn chart(s: &Scenario, templates: &[(&str, &str)]) -> (Repository, Web) {
    let paths = Vec::from_iter(templates.iter().map(|(name, _)| format!("chart/{name}")));
    let texts = Vec::from_iter(templates.iter().map(|(_, text)| s.hub.fill(text)));
    let files = paths.iter().zip(&texts).map(|(path, text)| (path.as_str(), text.as_str()));
    s.repository(&Vec::from_iter(
        [("chart/Chart.yaml", "{apiVersion: v2, name: shop, version: 1.0.0}")].into_iter().chain(files),
    ))
}

/// As the Delivery `name`, to `east`. `values` are in YAML's flow style.
#[track_caller]
fn offer(s: &Scenario, name: &str, values: &str) {
    s.delivery(name, &component("c", STAGE, &format!("wait: false, values: {{{values}}}")), "");
}

#[track_caller]
fn deliver(s: &Scenario, values: &str) {
    offer(s, "d", values);
    wait(s, "d");
}

#[track_caller]
fn wait(s: &Scenario, name: &str) {
    s.fleet.cli(&format!("wait delivery/{name} --timeout 90s")).unwrap();
}

#[track_caller]
fn helm(s: &Scenario, site: &Site<'_>, line: &str, values: &str) -> String {
    std::fs::write(s.folder().join("values.yaml"), s.hub.fill(&format!("---\n{{{values}}}"))).unwrap();
    s.tool("helm", &format!("--kubeconfig {} --namespace NS {line}", site.api.kubeconfig.display()))
}

#[track_caller]
fn helm_upgrade(s: &Scenario, site: &Site<'_>, values: &str) {
    helm(s, site, "upgrade --install --create-namespace --values values.yaml shop repo/chart", values);
}

/// The data of one of east's Secrets, decoded.
#[track_caller]
fn secret(s: &Scenario, name: &str) -> Value {
    let secret = s.east.get(&format!("secrets/NS/{name}"));
    let decode =
        |value: &Value| String::from_utf8(BASE64_STANDARD.decode(value.as_str().unwrap()).unwrap()).unwrap();
    secret["data"].as_object().unwrap().iter().map(|(key, value)| (key.clone(), decode(value))).collect()
}

/// The Deployment `web`, whose pods restart when what `summed` gives changes.
fn deployment(summed: &str) -> String {
    format!(
        r#"apiVersion: apps/v1
kind: Deployment
metadata: {{name: web}}
spec:
  selector: {{matchLabels: {{app: web}}}}
  template:
    metadata:
      labels: {{app: web}}
      annotations:
        sum: {{{{ include (print .Template.BasePath "/{summed}") . | sha256sum | quote }}}}
    spec:
      containers:
        - name: web
          image: web
          env:
            - {{name: ALWAYS, value: "1"}}
            {{{{- if .Values.debug }}}}
            - {{name: DEBUG, value: "1"}}
            {{{{- end }}}}
"#
    )
}

fn pods(s: &Scenario) -> Value {
    s.east.get("deployments/NS/web")["spec"]["template"].take()
}

const UNRELATED: &str =
    "apiVersion: v1\nkind: ConfigMap\nmetadata: {name: unrelated}\ndata: {key: '{{ .Values.v }}'}";

/// As the charts of a well-known library do it.
const DEMANDED_PASSWORD: &str = r#"{{- $stored := lookup "v1" "Secret" .Release.Namespace "db" | dig "data" "password" "" }}
{{- if and .Release.IsUpgrade (not $stored) }}{{ fail "an upgrade needs the present password" }}{{ end }}
apiVersion: v1
kind: Secret
metadata: {name: db}
data:
  password: {{ $stored | default (randAlphaNum 20 | b64enc) }}
"#;

/// A ConfigMap. `annotations` go on after the events.
fn hook(name: &str, events: &str, annotations: &str) -> String {
    format!(
        "---\napiVersion: v1\nkind: ConfigMap\nmetadata:\n  name: {name}\n  annotations: {{helm.sh/hook: '{events}', {annotations}}}\n"
    )
}
