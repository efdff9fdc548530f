//! `import argocd`: what it prints is applied to the hub, and must bring the clusters what Argo CD would.

use serde_json::Value;
use spokesync_tests::{Repository, Web};

use crate::{
    gitops::config_map,
    imports::{Files, Import, URL, define_kinds, import_from_east},
    scenario::Scenario,
};

#[test]
fn applications_and_sets_are_delivered() {
    let s = Scenario::start();
    let repository = Repository::create(s.folder().join("repo"));
    let web = Web::start(&s.folder(), None, None);
    let url = format!("{}/repo", web.url);
    let content = |name: &str, cluster: &str, source: &str| {
        s.hub.fill(&format!(
            "metadata: {{name: '{name}'}}, spec: {{project: default, destination: {{name: '{cluster}', namespace: NS}},
              source: {{repoURL: '{url}', targetRevision: HEAD, {source}}}, syncPolicy: {{automated: {{prune: true, selfHeal: true}}}}}}"
        ))
    };
    let application =
        |content: String| format!("{{apiVersion: argoproj.io/v1alpha1, kind: Application, {content}}}");
    let set = |name: &str, generator: &str, template: String| {
        format!(
            "{{apiVersion: argoproj.io/v1alpha1, kind: ApplicationSet, metadata: {{name: {name}}},
              spec: {{generators: [{generator}], template: {{{template}}}}}}}"
        )
    };
    let helm = "path: chart, helm: {releaseName: web, parameters: [{name: size, value: '{{metadata.labels.side}}'}]}";
    let list = "{list: {elements: [{cluster: east}, {cluster: west}]}}";
    repository.commit(&[
        ("argo/one.yaml", &application(content("one", "east", "path: plain"))),
        ("argo/charts.yaml", &set("charts", "{clusters: {}}", content("{{name}}-web", "{{name}}", helm))),
        (
            "argo/own.yaml",
            &set("own", list, content("{{cluster}}-own", "{{cluster}}", "path: 'own/{{cluster}}'")),
        ),
        ("plain/a.yaml", &config_map("plain", "one")),
        ("plain/drafts/b.yaml", &config_map("draft", "one")),
        ("own/east/a.yaml", &config_map("own", "east")),
        ("own/west/a.yaml", &config_map("own", "west")),
        ("chart/Chart.yaml", "{apiVersion: v2, name: web, version: 1.0.0}"),
        ("chart/templates/a.yaml", &config_map("web", "{{ .Release.Name }}-{{ .Values.size }}")),
    ]);
    let line = format!("argocd -f repo/argo --url {url}");
    let import = Import::run(&s, &line);
    import.expect(0, &["Printed 1 Source and 3 Deliveries"]);
    assert_eq!(import.names("Delivery"), ["web", "own", "one"]);
    assert!(
        import
            .objects("Delivery")
            .iter()
            .all(|delivery| delivery["spec"]["components"][0]["adoption"] == "Own")
    );
    import.apply(&s);
    for site in s.both() {
        site.expect_value("own", &site.api.name);
        site.expect_value("web", &format!("web-{}", site.api.name));
    }
    s.east.expect_value("plain", "one");
    s.expect_compliant("one");
    assert_eq!(
        [s.east.get("configmaps/NS/draft"), s.west.get("configmaps/NS/plain")],
        [Value::Null, Value::Null]
    );

    let folders = format!(
        "{{git: {{repoURL: '{url}', directories: [{{path: more/*}}, {{path: more/b, exclude: true}}]}}}}"
    );
    repository.commit(&[
        ("more/a/a.yaml", &config_map("a", "one")),
        ("more/b/b.yaml", &config_map("b", "one")),
        (
            "argo/folders.yaml",
            &set("folders", &folders, content("folder-{{path.basename}}", "west", "path: '{{path}}'")),
        ),
        ("argo/previews.yaml", &set("previews", "{pullRequest: {}}", content("pr", "east", "path: plain"))),
        (
            "argo/images.yaml",
            &application(content("images", "east", "path: plain, kustomize: {commonLabels: {a: b}}")),
        ),
        ("argo/broken.yaml", "apiVersion: argoproj.io/v1alpha1\nkind: ["),
    ]);
    let import = Import::run(&s, &line);
    import.expect(
        1,
        &[
            "it was expanded once",
            "the generator pullRequest has no counterpart",
            "spec.source.kustomize",
            "argo/broken.yaml",
        ],
    );
    assert_eq!(import.names("Delivery"), ["web", "folder-a", "own", "images", "one"]);

    define_kinds(&s, "argoproj.io", "v1alpha1", &[("Application", "applications")]);
    let live = application(content("live", "in-cluster", "path: chart"))
        .replace("{name: 'live'}", "{name: live, namespace: NS}, status: {sourceType: Helm}");
    s.east.apply(&live);
    let import = import_from_east(&s, "argocd");
    import.expect(0, &[]);
    let spec = &import.objects("Delivery")[0]["spec"];
    assert_eq!(spec["components"][0]["stages"][0]["helm"]["releaseName"], "live");
    assert!(spec["clusterSelectors"].to_string().contains("east"), "{spec}");
}

#[test]
fn what_changes_the_meaning_of_an_application_is_carried_over_or_stops_its_delivery() {
    let repository = Files::new();
    let content = |name: &str, source: &str| {
        format!(
            "metadata: {{name: {name}}}, spec: {{destination: {{name: '{{{{name}}}}'}}, syncPolicy: {{automated: {{}}}}, source: {{repoURL: '{URL}', {source}}}}}"
        )
    };
    let application = |name: &str, source: &str| {
        format!(
            "{{apiVersion: argoproj.io/v1alpha1, kind: Application, {}}}",
            content(name, source).replace("{{name}}", "east")
        )
    };
    let set = |name: &str, generator: &str, source: &str| {
        let spec = format!("{{generators: [{generator}], template: {{{}}}}}", content(name, source));
        format!(
            "{{apiVersion: argoproj.io/v1alpha1, kind: ApplicationSet, metadata: {{name: {name}}}, spec: {spec}}}"
        )
    };
    let remote = "{clusters: {selector: {matchLabels: {argocd.argoproj.io/secret-type: cluster}}}}";
    let project = "{apiVersion: argoproj.io/v1alpha1, kind: AppProject, metadata: {name: default}, spec: {syncWindows: [{kind: deny}]}}";
    let skipped = application("skipped", "path: plain").replace(
        "{name: skipped}",
        "{name: skipped, annotations: {argocd.argoproj.io/skip-reconcile: 'true'}}",
    );
    let import = repository.import(
        "argocd -f argo --cluster ops",
        &[
            (
                "argo/images.yaml",
                &application(
                    "images",
                    "path: plain, kustomize: {images: ['web=r.test:5000/web:2', 'db@sha256:00']}",
                ),
            ),
            ("argo/updated.yaml", &application("updated", "path: updated")),
            ("argo/parent.yaml", &set("parent", "{list: {elements: [{name: east}]}}", "path: children")),
            ("argo/remote.yaml", &set("remote", remote, "path: plain")),
            ("argo/project.yaml", project),
            ("argo/skipped.yaml", &skipped),
            ("children/a.yaml", &application("child", "path: plain")),
            ("plain/a.yaml", &config_map("a", "one")),
            ("updated/a.yaml", &config_map("a", "one")),
            ("updated/.argocd-source.yaml", "kustomize: {images: ['web:2']}"),
        ],
    );
    import.expect(1, &["AppProject default", "an .argocd-source file"]);
    assert_eq!(import.names("Delivery"), ["remote", "child", "images", "skipped", "updated"]);
    import.expect_spec("updated", "dryRun: true");
    import.expect_spec("skipped", "suspend: true");
    import.expect_spec(
        "remote",
        "clusterSelectors: [{matchExpressions: [{key: spokesync.io/name, operator: NotIn, values: [ops]}]}]",
    );
    let images = "[{name: web, newName: 'r.test:5000/web', newTag: '2'}, {name: db, digest: 'sha256:00'}]";
    import.expect_spec("images", &format!("components: [{{stages: [{{kustomize: {{images: {images}}}}}]}}]"));
}
