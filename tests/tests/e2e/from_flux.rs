//! `import flux`: what it prints is applied to the hub, and must bring the clusters what Flux would.

use spokesync_tests::{Repository, Web};

use crate::{
    gitops::config_map,
    imports::{Import, define_kinds, import_from_east},
    scenario::Scenario,
};

fn kustomization(name: &str, path: &str, more: &str) -> String {
    format!(
        "{{apiVersion: kustomize.toolkit.fluxcd.io/v1, kind: Kustomization, metadata: {{name: {name}, namespace: flux-system}},
          spec: {{interval: 10m, path: ./{path}, prune: true, sourceRef: {{kind: GitRepository, name: flux-system}}, {more}}}}}\n"
    )
}

#[test]
fn a_repository_is_followed_into_its_tree_and_delivered() {
    let s = Scenario::start();
    let repository = Repository::create(s.folder().join("repo"));
    let web = Web::start(&s.folder(), None, None);
    let release = "{apiVersion: helm.toolkit.fluxcd.io/v2, kind: HelmRelease, metadata: {name: web, namespace: NS}, spec: {
        values: {size: '${size}'}, chart: {spec: {chart: ./chart, reconcileStrategy: Revision,
        sourceRef: {kind: GitRepository, name: flux-system, namespace: flux-system}}}}}";
    for cluster in ["east", "west"] {
        let shared = kustomization("shared", "shared", "wait: true, postBuild: {substitute: {size: large}}");
        let own = kustomization(
            "apps",
            &format!("apps/{cluster}"),
            "targetNamespace: NS, dependsOn: [{name: shared}]",
        );
        repository.write(&[
            (&format!("clusters/{cluster}/all.yaml"), &s.hub.fill(&format!("{shared}---\n{own}"))),
            (&format!("apps/{cluster}/a.yaml"), &config_map("a", cluster)),
        ]);
    }
    repository.commit(&[
        ("shared/release.yaml", &s.hub.fill(release)),
        ("shared/namespace.yaml", &s.hub.fill("{apiVersion: v1, kind: Namespace, metadata: {name: NS}}")),
        ("chart/Chart.yaml", "{apiVersion: v2, name: web, version: 1.0.0}"),
        ("chart/templates/a.yaml", &config_map("web", "{{ .Release.Name }}-{{ .Values.size }}")),
    ]);
    // Flux has applied this one.
    s.east.kubectl("create namespace NS");
    s.east.config_map("a", "east");

    let line = format!("flux -f repo --url {}/repo", web.url);
    let import = Import::run(&s, &line);
    import.expect(0, &["Printed 1 Source and 3 Deliveries"]);
    assert_eq!(import.names("Delivery"), ["web", "apps", "shared"]);
    assert_eq!(
        (repository.git("status --short"), s.hub.kubectl("get deliveries --all-namespaces")),
        Default::default()
    );
    import.apply(&s);
    for site in s.both() {
        site.expect_value("a", &site.api.name);
        site.expect_value("web", "web-large");
    }
    s.expect_compliant("apps");
    repository.commit(&[("apps/east/a.yaml", &config_map("b", "east"))]);
    s.reconcile("sources", "fleet");
    s.east.expect_gone("configmaps/NS/a");

    let alert = "{apiVersion: notification.toolkit.fluxcd.io/v1beta3, kind: Alert, metadata: {name: all, namespace: flux-system}}";
    repository.commit(&[
        (
            "clusters/east/more.yaml",
            &format!("{}---\n{alert}", kustomization("prefixed", "apps/east", "namePrefix: x-")),
        ),
        ("clusters/west/more.yaml", &kustomization("lost", "nowhere", "")),
    ]);
    let import = Import::run(&s, &line);
    import.expect(
        1,
        &[
            "spec.namePrefix: it has no counterpart",
            "Alert flux-system/all",
            "Kustomization flux-system/lost",
        ],
    );
    let prefixed =
        import.objects("Delivery").into_iter().find(|delivery| delivery["metadata"]["name"] == "prefixed");
    assert_eq!(prefixed.unwrap()["spec"]["dryRun"], true);
    Import::run(&s, "flux -f repo/chart --cluster east").expect(2, &["there is no Kustomization"]);
    Import::run(&s, "flux -f typo").expect(2, &["cannot read typo"]);

    define_kinds(&s, "kustomize.toolkit.fluxcd.io", "v1", &[("Kustomization", "kustomizations")]);
    define_kinds(&s, "source.toolkit.fluxcd.io", "v1", &[("GitRepository", "gitrepositories")]);
    s.east.apply(
        &kustomization("live", "apps/east", "targetNamespace: NS")
            .replace("namespace: flux-system", "namespace: NS"),
    );
    let source = format!("spec: {{url: '{}/repo', ref: {{branch: trunk}}}}", web.url);
    s.east.object("source.toolkit.fluxcd.io/v1", "GitRepository", "flux-system", "", &source);
    let import = import_from_east(&s, "flux");
    import.expect(0, &[]);
    assert_eq!(
        import.objects("Delivery")[0]["spec"]["components"][0]["stages"][0]["kustomize"]["path"],
        "apps/east"
    );
}
