//! CustomTransforms and templates.

use crate::scenario::{CONFIG_MAPS, Scenario};

const OPT_IN: &str = "annotations: {control.kubestellar.io/expand-templates: 'true'}";

#[test]
fn a_transform_takes_effect_by_itself_and_reports_what_is_wrong_with_it() {
    let s = Scenario::start();
    let (lean, transform) = ("deployments/NS/lean", "customtransforms/lean-deployments");
    s.example("transform");
    s.east.expect(
        lean,
        "{metadata: {generation: 1}, spec: {replicas: 1, template: {spec: {containers: [{name: web}]}}}}",
    );
    s.hub.expect(transform, "status: {observedGeneration: 1, errors: null, warnings: null}");
    s.east.kubectl("--namespace NS scale deployment lean --replicas 5");
    s.settle();
    s.east.expect(lean, "spec: {replicas: 5}");

    let remove = "[.spec, '$.spec.template.spec.containers[0]', $.metadata.name]";
    s.hub.control(
        "CustomTransform",
        "more",
        &format!("{{apiGroup: apps, resource: deployments, remove: {remove}}}"),
    );
    let warning = "warnings: ['~lean-deployments, more']";
    s.hub.expect("customtransforms/more", &format!("status: {{errors: ['~spec.remove[0]'], {warning}}}"));
    s.hub.expect(transform, &format!("status: {{{warning}}}"));

    s.hub.delete(transform);
    s.east.expect(lean, "spec: {replicas: 3, template: {spec: {containers: [{name: debug}]}}}");
    s.hub.expect("customtransforms/more", "status: {warnings: null}");
    s.expect_ready("lean", 1);
}

#[test]
fn templates_follow_each_source_of_properties() {
    let s = Scenario::start();
    let site = "configmaps/NS/site";
    s.example("templates");
    s.east.expect(site, "data: {url: 'https://east.prod.example.com', tier: gold}");
    s.west.expect(site, "data: {url: 'https://west.prod.example.com', tier: standard}");
    s.expect_ready("site", 1);
    let untouched = s.east.get(site);

    s.hub.kubectl("label wec east west tier=label");
    s.west.expect(site, "data: {tier: label}");
    s.hub.kubectl("annotate wec west tier=annotation");
    s.west.expect(site, "data: {tier: annotation}");
    s.properties("ConfigMap", "west", "binaryData: {tier: YmluYXJ5}");
    s.west.expect(site, "data: {tier: binary}");
    s.hub.delete("configmaps/customization-properties/west");
    s.west.expect(site, "data: {tier: annotation}");
    assert_eq!(s.east.get(site), untouched);
}

#[test]
fn only_secrets_see_a_clusters_secret() {
    let s = Scenario::start();
    s.properties("Secret", "east", "stringData: {password: hunter2}");
    s.hub.object("v1", "Secret", "db", OPT_IN, "stringData: {url: 'db://{{ .password }}'}");
    s.hub.object("v1", "ConfigMap", "a", OPT_IN, "data: {key: 'is {{ index . \"password\" }}.'}");
    s.policy("p", "east", "{resources: [secrets, configmaps], namespaces: [NS]}");
    s.east.expect("secrets/NS/db", "data: {url: ZGI6Ly9odW50ZXIy}");
    s.east.expect_value("a", "'is .'");

    s.hub.object("v1", "Secret", "db", OPT_IN, "stringData: {url: '{{ index .password .password }}'}");
    let policy = s
        .hub
        .expect("bindingpolicies/p", "status: {errors: ['~cannot expand Secret/NS/db for east: data.url']}");
    assert!(!policy.to_string().contains("hunter2") && !s.hub_process.log().contains("hunter2"));
}

#[test]
fn a_template_error_freezes_the_whole_binding_even_over_a_restart() {
    let mut s = Scenario::start();
    s.hub.kubectl("label wec east west tier=one");
    s.hub.object("v1", "ConfigMap", "templated", OPT_IN, "data: {key: '{{ .tier }}'}");
    for name in ["edited", "deleted"] {
        s.hub.config_map(name, "one");
    }
    s.hub.deployment("web");
    s.policy(
        "p",
        "both",
        &format!(
            "{CONFIG_MAPS}, {{resources: [deployments], namespaces: [NS], wantMultiWECReportedState: true}}"
        ),
    );
    s.expect_ready("p", 4);
    let everything =
        |s: &Scenario| s.both().map(|site| site.kubectl("--namespace NS get configmaps --output yaml"));
    let before = everything(&s);

    s.hub.kubectl("label wec west tier-");
    let error = "~ConfigMap/NS/templated for west: data.key: the cluster has no property tier";
    s.expect_condition("p", "Synced", &format!("{{status: 'False', message: '{error}'}}"));
    s.hub.config_map("edited", "two");
    s.hub.config_map("created", "two");
    s.hub.delete("configmaps/NS/deleted");
    s.settle();
    s.restart_hub();
    s.settle();
    assert_eq!(everything(&s), before);

    // Status still comes back, and another Binding delivers all but what the frozen one holds.
    s.east.patch_status("deployments/NS/web", "{unavailableReplicas: 2}");
    s.hub.expect("deployments/NS/web", "status: {unavailableReplicas: 2}");
    s.policy("q", "east", "{namespaces: [NS], objectNames: [edited, created]}");
    s.hub.expect("bindingpolicies/q", "status: {problems: [{object: ConfigMap/NS/edited, reason: HeldBy}]}");
    s.east.expect_value("created", "two");

    s.hub.kubectl("annotate bp p spokesync.io/template-errors=cluster");
    s.east.expect_value("edited", "two");
    s.east.expect_gone("configmaps/NS/deleted");
    s.hub.expect(
        "bindingpolicies/p",
        "status: {summary: {progress: 1/2}, errors: ['~the failing clusters are held']}",
    );
    assert_eq!(everything(&s)[1], before[1]);

    s.hub.kubectl("label wec west tier=two");
    s.west.expect_value("templated", "two");
    s.west.expect_gone("configmaps/NS/deleted");
    s.expect_ready("p", 4);
}

#[test]
fn text_that_would_hang_or_abort_the_hub_is_refused_in_its_own_status() {
    let s = Scenario::start();
    let deep = format!("{}1{}", "(".repeat(2000), ")".repeat(2000));
    s.hub.object("v1", "ConfigMap", "a", OPT_IN, &format!("data: {{key: '{{{{ {deep} }}}}'}}"));
    s.policy("p", "both", CONFIG_MAPS);
    s.hub.control("StatusCollector", "c", &format!("{{select: [{{name: a, def: '{deep}'}}]}}"));
    let path = format!("${}{}", "[?@".repeat(30), "]".repeat(30));
    s.hub.control(
        "CustomTransform",
        "t",
        &format!("{{apiGroup: '', resource: configmaps, remove: ['{path}']}}"),
    );

    s.hub.expect("bindingpolicies/p", "status: {errors: ['~data.key: its parentheses are nested']}");
    s.hub.expect("statuscollectors/c", "status: {errors: ['~spec.select[0].def']}");
    s.hub.expect("customtransforms/t", "status: {errors: ['~spec.remove[0]']}");
    s.settle();
}
