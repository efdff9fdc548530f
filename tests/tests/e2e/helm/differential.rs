//! One chart goes through its life on `west` by Helm, and on `east` by spokesync.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};
use spokesync_runtime::{
    ResourceType,
    watch::{Query, WatchEvent, follow},
};
use spokesync_tests::{block_on, eventually};
use tokio::{sync::mpsc, task::JoinSet};

use super::{
    DEMANDED_PASSWORD, UNRELATED, chart, deployment, helm, helm_upgrade, hook, offer, pods, secret, wait,
};
use crate::{
    rendering::WIDGETS,
    scenario::{Scenario, Site},
};

const FACTS: &str = r#"apiVersion: v1
kind: ConfigMap
metadata: {name: facts}
data:
  release: {{ toJson .Release | quote }}
  version: {{ .Capabilities.KubeVersion | quote }}
  {{- range list "policy/v1beta1" "policy/v1" "batch/v1/Job" "authorization.k8s.io/v1" "NS.test/v1/Widget" "render.spokesync.io/v1" }}
  has.{{ replace "/" "." . }}: {{ $.Capabilities.APIVersions.Has . | quote }}
  {{- end }}
  theirs: {{ (lookup "v1" "ConfigMap" .Release.Namespace "theirs").data.key }}
  missing: {{ lookup "v1" "ConfigMap" .Release.Namespace "missing" | toJson | quote }}
  listed: "{{ range (lookup "v1" "LimitRange" .Release.Namespace "").items }}{{ .kind }}/{{ .metadata.name }} {{ end }}"
  global: {{ (lookup "v1" "Namespace" "ignored" .Release.Namespace).metadata.name }}
  owner: {{ lookup "v1" "ConfigMap" .Release.Namespace "unrelated" | dig "metadata" "annotations" "meta.helm.sh/release-name" "nobody" }}
  text: {{ tpl .Values.text . | quote }}
  verbatim: {{ .Values.verbatim | quote }}
"#;

const OPTIONAL: &str = r#"{{- if .Values.debug }}
apiVersion: v1
kind: ConfigMap
metadata: {name: debug}
---
apiVersion: v1
kind: ConfigMap
metadata: {name: kept, annotations: {helm.sh/resource-policy: keep}}
{{- end }}
{{- if not (lookup "v1" "ConfigMap" .Release.Namespace "theirs") }}
---
apiVersion: v1
kind: ConfigMap
metadata: {name: theirs}
data: {key: placeholder}
{{- end }}
"#;

fn hooks() -> String {
    let account = |annotations: &str| {
        format!(
            "---\napiVersion: v1\nkind: ServiceAccount\nmetadata: {{name: both, annotations: {{{annotations}}}}}\n"
        )
    };
    let of_kind = |kind: &str| {
        hook("alike", "pre-install,pre-upgrade", "helm.sh/hook-weight: '1'").replace("ConfigMap", kind)
    };
    [
        format!("{{{{ if .Release.IsInstall }}}}\n{}{{{{ end }}}}\n", hook("first", "pre-install", "")),
        hook(
            "late",
            "pre-install,pre-upgrade",
            "helm.sh/hook-weight: '5', helm.sh/hook-delete-policy: hook-succeeded",
        ),
        hook("early", "pre-upgrade", "helm.sh/hook-weight: '-5'"),
        hook("'migrate-{{ .Release.Revision }}'", "post-upgrade", ""),
        hook("twice", "post-install", "phase: install"),
        hook("twice", "post-upgrade", "phase: upgrade"),
        of_kind("ConfigMap"),
        of_kind("Secret"),
        of_kind("ServiceAccount"),
        account("helm.sh/hook: pre-install, helm.sh/hook-delete-policy: hook-succeeded"),
        account(""),
        hook("drain", "pre-delete", ""),
        hook("farewell", "post-delete", ""),
        hook("never", "test,pre-rollback", ""),
    ]
    .concat()
}

/// Sees each hook that is created on one cluster.
struct Witness {
    events: mpsc::Receiver<(&'static str, WatchEvent)>,
    seen: BTreeSet<String>,
    hooks: BTreeMap<u64, String>,
    _watches: JoinSet<()>,
}

impl Witness {
    fn start(site: &Site<'_>) -> Self {
        let (sender, mut events) = mpsc::channel(10_000);
        let mut watches = JoinSet::new();
        for (kind, plural) in
            [("ConfigMap", "configmaps"), ("Secret", "secrets"), ("ServiceAccount", "serviceaccounts")]
        {
            let query = Query {
                namespace: site.namespace.clone(),
                ..Query::all(ResourceType::new("", "v1", kind, plural))
            };
            let watch = follow(site.api.kube.clone(), query, sender.clone(), move |event| (kind, event));
            block_on(async { drop(watches.spawn(async { match watch.await {} })) });
            while !matches!(block_on(events.recv()).unwrap().1, WatchEvent::Listed { .. }) {}
        }
        Self { events, seen: BTreeSet::new(), hooks: BTreeMap::new(), _watches: watches }
    }

    /// In their order, which one etcd gives across kinds.
    fn hooks(&mut self) -> Vec<String> {
        while let Ok((kind, event)) = self.events.try_recv() {
            let WatchEvent::Present(object) = event else { continue };
            let annotations = &object.decode::<Value>().unwrap()["metadata"]["annotations"];
            if annotations["helm.sh/hook"].is_string() && self.seen.insert(object.uid.clone()) {
                self.hooks
                    .insert(object.resource_version.parse().unwrap(), format!("{kind} {}", object.name.name));
            }
        }
        self.hooks.values().cloned().collect()
    }
}

/// Without what a server, either tool or chance has put there.
fn objects(site: &Site<'_>) -> BTreeMap<String, Value> {
    let listed = site.kubectl(
        "--namespace NS get configmaps,secrets,serviceaccounts,deployments,widgets.NS.test --output=json",
    );
    let is_the_tools = |key: &str| {
        ["spokesync.io/", "meta.helm.sh/", "app.kubernetes.io/managed-by"]
            .iter()
            .any(|own| key.starts_with(own))
    };
    let mut all = BTreeMap::new();
    for mut object in serde_json::from_str::<Value>(&listed).unwrap()["items"].as_array().unwrap().clone() {
        let metadata = object["metadata"].take();
        let marks = ["labels", "annotations"]
            .into_iter()
            .flat_map(|map| metadata[map].as_object().cloned().unwrap_or_default());
        object["metadata"] = marks.filter(|(key, _)| !is_the_tools(key)).collect();
        for random in ["/data/password", "/spec/template/metadata/annotations/sum"] {
            object
                .pointer_mut(random)
                .into_iter()
                .for_each(|value| *value = json!(value.as_str().map(str::len)));
        }
        if object["type"] != "helm.sh/release.v1" {
            all.insert(
                format!("{} {}", object["kind"].as_str().unwrap(), metadata["name"].as_str().unwrap()),
                object,
            );
        }
    }
    all
}

#[test]
fn a_chart_has_the_objects_and_runs_the_hooks_that_it_has_under_helm() {
    let mut s = Scenario::start();
    let _git = chart(
        &s,
        &[
            ("values.yaml", "{text: '{{ .Release.Name }}-{{ randAlpha 7 | len }}', verbatim: '{{ now }}'}"),
            ("crds/widgets.yaml", WIDGETS),
            ("templates/widget.yaml", "{apiVersion: NS.test/v1, kind: Widget, metadata: {name: w}}"),
            ("templates/facts.yaml", FACTS),
            ("templates/optional.yaml", OPTIONAL),
            ("templates/db.yaml", DEMANDED_PASSWORD),
            ("templates/web.yaml", &deployment("db.yaml")),
            ("templates/unrelated.yaml", UNRELATED),
            ("templates/hooks.yaml", &hooks()),
            (
                "requirements.yaml",
                "dependencies: [{name: sub, version: 1.0.0, alias: one}, {name: sub, version: 1.0.0, alias: two}]",
            ),
            ("charts/sub/Chart.yaml", "{apiVersion: v2, name: sub, version: 1.0.0}"),
            (
                "charts/sub/templates/a.yaml",
                "apiVersion: v1\nkind: ConfigMap\nmetadata: {name: {{ .Chart.Name }}}\ndata: {revision: '{{ .Release.Revision }}'}",
            ),
        ],
    );
    for site in s.both() {
        site.kubectl("create namespace NS");
        site.config_map("theirs", "real");
        site.object("v1", "LimitRange", "limits", "", "");
    }
    // Helm goes on before a CRD that it has created is served.
    s.west.apply(WIDGETS);
    eventually(|| s.west.api.try_kubectl(&["get", &s.west.fill("widgets.NS.test")], ""));
    let mut witnesses = s.both().map(Witness::start);
    let mut expect_the_same_hooks = |step: &str, count: usize| {
        eventually(|| {
            let [ours, helms] = witnesses.each_mut().map(Witness::hooks);
            (ours == helms && ours.len() == count)
                .then_some(())
                .ok_or(format!("{step}: {ours:?} should be {helms:?}"))
        });
        witnesses.iter_mut().for_each(|witness| witness.hooks.clear());
    };
    let mut first = None;
    for (step, owner, values, hooks) in [
        ("install", "d", "v: 1", 7),
        ("upgrade", "d", "v: 2, debug: true", 7),
        ("revert", "d", "v: 1", 7),
        ("move", "e", "v: 1", 7),
    ] {
        helm_upgrade(&s, &s.west, values);
        if step == "move" {
            s.restart_hub();
            s.restart_agent(0);
            s.hub.patch(&s.own("deliveries", "d"), "spec: {clusterSelectors: [{matchLabels: {channel: null}, matchExpressions: [{key: channel, operator: DoesNotExist}, {key: side, operator: In, values: [east]}]}]}");
            let mut next = s.hub.get(&s.own("deliveries", "d"))["spec"].take();
            next["clusterSelectors"] = json!([{"matchLabels": {"channel": "new"}}]);
            s.put("spokesync.io/v1alpha1", "Delivery", owner, &format!("spec: {next}"));
            s.expect_delivery(owner, "NoClustersSelected", "");
            s.hub.kubectl("label wec east channel=new");
        } else {
            offer(&s, owner, values);
        }
        wait(&s, owner);
        s.settle();
        expect_the_same_hooks(step, hooks);
        let [ours, helms] = s.both().map(objects);
        for name in ours.keys().chain(helms.keys()) {
            assert_eq!(ours.get(name), helms.get(name), "{step}: {name}");
        }
        let kept = (secret(&s, "db"), pods(&s)["metadata"].take());
        assert_eq!(*first.get_or_insert(kept.clone()), kept, "{step}");
    }

    helm(&s, &s.west, "uninstall shop", "");
    s.hub.delete(&s.own("deliveries", "e"));
    s.hub.expect_gone(&s.own("deliveries", "e"));
    expect_the_same_hooks("uninstall", 2);
    // Helm leaves its hooks behind.
    let mut helms = objects(&s.west);
    helms.retain(|_, object| object["metadata"]["helm.sh/hook"].is_null());
    assert_eq!(objects(&s.east), helms);
    assert_eq!(Vec::from_iter(helms.keys()), ["ConfigMap kept", "ConfigMap theirs"]);
}
