//! `import flux`: what it prints is applied to the hub, and must bring the clusters what Flux would.

use spokesync_tests::{Repository, Web};

use crate::{
    gitops::config_map,
    imports::{Files, Import, define_kinds, import_from_east},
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
            &format!("{}---\n{alert}", kustomization("newer", "apps/east", "futureField: x")),
        ),
        ("clusters/west/more.yaml", &kustomization("lost", "nowhere", "")),
    ]);
    let import = Import::run(&s, &line);
    import.expect(
        1,
        &[
            "spec.futureField: it has no counterpart",
            "Alert flux-system/all",
            "Kustomization flux-system/lost",
        ],
    );
    let newer =
        import.objects("Delivery").into_iter().find(|delivery| delivery["metadata"]["name"] == "newer");
    assert_eq!(newer.unwrap()["spec"]["dryRun"], true);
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

fn release(name: &str, more: &str) -> String {
    format!(
        "{{apiVersion: helm.toolkit.fluxcd.io/v2, kind: HelmRelease, metadata: {{name: {name}}}, spec: {{{more} chart: {{spec: {{
          chart: charts/{name}, reconcileStrategy: Revision, sourceRef: {{kind: GitRepository, name: flux-system, namespace: flux-system}}}}}}}}}}\n"
    )
}

/// The layout is that of the Flux Operator: no folder stands for a cluster, and a HelmRelease has no namespace of its own.
#[test]
fn a_release_is_imported_as_its_kustomization_applies_it_or_is_stopped() {
    let parent =
        |name: &str, more: &str| kustomization(name, name, &format!("targetNamespace: shop, {more}"));
    let parents = [
        parent(
            "patched",
            "components: [../backup], healthChecks: [{kind: Deployment, name: web, namespace: shop}]",
        ),
        parent("later", "dependsOn: [{name: patched}]"),
        parent("paused", "suspend: true"),
        parent("remote", "kubeConfig: {secretRef: {name: other}}"),
        parent("flux-operator", ""),
    ];
    let component = "{apiVersion: kustomize.config.k8s.io/v1alpha1, kind: Component, patches: [{target: {kind: HelmRelease},
        patch: '[{\"op\": \"add\", \"path\": \"/spec/values\", \"value\": {\"backup\": true}}]'}]}";
    let password = "values: {db: {password: placeholder, user: shop}}, valuesFrom: [{kind: Secret, name: db, targetPath: db.password}],";
    let import = Files::new().import(
        "flux -f . --cluster home",
        &[
            ("flux/all.yaml", &parents.join("---\n")),
            ("backup/kustomization.yaml", component),
            ("patched/a.yaml", &release("patched", "")),
            ("later/a.yaml", &release("later", password)),
            ("paused/a.yaml", &release("paused", "")),
            ("remote/a.yaml", &release("remote", "")),
            ("flux-operator/a.yaml", &release("flux-operator", "")),
            ("stray/a.yaml", &release("stray", "")),
        ],
    );
    import.expect(
        1,
        &[
            "whose spec.suspend is not",
            "whose spec.kubeConfig is not",
            "HelmRelease stray",
            "the value is taken as it is",
        ],
    );
    assert_eq!(import.names("Delivery"), ["later", "patched", "paused", "remote"]);
    import.expect_spec("patched", "components: [{targetNamespace: shop, values: {backup: true}}]");
    import.expect_spec("later", "dependsOn: [{name: patched}]");
    assert!(!import.yaml.contains("placeholder") && import.yaml.contains("user: shop"), "{}", import.yaml);
    for name in ["paused", "remote"] {
        import.expect_spec(name, "dryRun: true");
    }
}

#[test]
fn a_lockdown_for_tenants_and_the_defaults_of_flux_are_carried_over() {
    let controller = "{apiVersion: apps/v1, kind: Deployment, metadata: {name: kustomize-controller, namespace: flux-system,
        labels: {app.kubernetes.io/part-of: flux, app.kubernetes.io/instance: flux-system}},
        spec: {template: {spec: {containers: [{name: c, args: [--default-service-account=default]}]}}}}";
    let source = "{apiVersion: source.toolkit.fluxcd.io/v1, kind: GitRepository, metadata: {name: flux-system, namespace: team},
        spec: {url: 'https://git.example.com/team.git'}}";
    let import = Files::new().import(
        "flux -f .",
        &[
            ("clusters/oslo/flux.yaml", controller),
            ("clusters/oslo/source.yaml", source),
            (
                "clusters/oslo/team.yaml",
                &kustomization("team", "apps", "").replace("namespace: flux-system", "namespace: team"),
            ),
        ],
    );
    import.expect(1, &["its files are in another source"]);
    import.expect_spec("team", "dryRun: true");
    assert_eq!(import.objects("Delivery")[0]["metadata"]["namespace"], "team");
    assert_eq!(import.objects("TenantGrant")[0]["spec"]["serviceAccount"]["name"], "default");
    assert_eq!(import.objects("Source")[0]["spec"]["git"]["ref"]["branch"], "master");
}
