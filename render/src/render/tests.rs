//! Tests of the stages that need neither helm nor kustomize. The end-to-end scenarios cover those.

use super::*;
use crate::{block_on, tree::tests::artifact, yaml};

const MAP: &str = "apiVersion: v1\nkind: ConfigMap\nmetadata: {name: a}\n";
const SOURCE: &str = "sourceRef: {name: s}";

fn parse<T: serde::de::DeserializeOwned>(text: &str) -> T {
    serde_json::from_value(yaml::document("test", text.as_bytes()).unwrap()).unwrap()
}

fn rendered(component: &str, files: &[(&str, &str)]) -> Result<Rendered, String> {
    rendered_by(&Renderer::default(), component, files)
}

fn rendered_by(renderer: &Renderer, component: &str, files: &[(&str, &str)]) -> Result<Rendered, String> {
    let data = |keys: &[(&str, &str)]| {
        Data::new(keys.iter().map(|(key, text)| (key.to_string(), text.as_bytes().into())).collect())
    };
    let configs = [
        (
            (ValuesKind::ConfigMap, "oslo".to_owned()),
            data(&[("values.yaml", "{a: from, b: from, c: from, list: [1], map: {x: 1}}"), ("bad", "[")]),
        ),
        ((ValuesKind::Secret, "db".to_owned()), data(&[("password", "hunter2: x")])),
    ];
    let recipe = Recipe {
        component: parse(&format!("{{name: c, {component}}}")),
        owner: json!({"metadata": {"name": "d"}}).into(),
        ignored_drift: parse(
            "[{target: {labelSelector: 'tier in (db, cache), !live'}, paths: [/data/a]}, {target: {group: '', name: whole}}]",
        ),
        sources: [("s".into(), Snapshot::new(String::new(), artifact(files)))].into(),
        configs: configs.into_iter().collect(),
        ..Recipe::default()
    };
    let api = |kind: &str, namespaced| wire::Api {
        version: "v1".into(),
        kind: kind.into(),
        resource: format!("{kind}s"),
        namespaced,
        group: String::new(),
    };
    let request = Request {
        recipe: recipe.into(),
        cluster: json!({"name": "oslo"}),
        apis: [api("ConfigMap", true), api("Secret", true), api("Namespace", false)].into(),
        ..Request::default()
    };
    block_on(renderer.render(&request)).map_err(|failure| failure.message)
}

fn objects(component: &str, files: &[(&str, &str)]) -> Result<Vec<Value>, String> {
    Ok(rendered(component, files)?
        .unit()
        .unwrap()
        .clone()
        .clauses()
        .map(|clause| serde_json::from_slice(clause.manifest.json()).unwrap())
        .collect())
}

fn manifests(more: &str, files: &[(&str, &str)]) -> Result<Vec<Value>, String> {
    objects(&format!("stages: [{{{SOURCE}, manifests: {{}}}}], {more}"), files)
}

/// Renders an object whose `spec` is this template, and returns that `spec`.
fn jinja(template: &str, more: &str) -> Result<Value, String> {
    let files = [
        ("t.j2", &*format!("{MAP}spec: {template}")),
        ("parts/name.j2", "{{ component.name }}-{{ owner.metadata.name }}"),
    ];
    Ok(objects(&format!("stages: [{{{SOURCE}, jinja: {{path: t.j2}}}}], {more}"), &files)?[0]["spec"].take())
}

#[track_caller]
fn assert_fails<T: std::fmt::Debug>(result: Result<T, String>, cause: &str) {
    assert!(result.as_ref().is_err_and(|error| error.contains(cause)), "{cause:?}: {result:?}");
}

/// Renders a ConfigMap for each name and its annotations. Describes each as `name role wave`, followed by any special
/// treatment that it gets.
fn treatment(annotations: &[(&str, &str)]) -> Result<Vec<String>, String> {
    let object =
        |(name, marks): &(&str, &str)| MAP.replace("name: a", &format!("{name}, annotations: {{{marks}}}"));
    let text = Vec::from_iter(annotations.iter().map(object)).join("---\n");
    let unit = rendered(&format!("stages: [{{{SOURCE}, manifests: {{}}}}]"), &[("a.yaml", &text)])?
        .unit()
        .unwrap()
        .clone();
    let describe = |clause: &spokesync_proto::Clause| {
        let object: Value = serde_json::from_slice(clause.manifest.json()).unwrap();
        let keys =
            ["helm.sh/hook", "helm.sh/hook-delete-policy", "spokesync.io/prune", "spokesync.io/replace"];
        let words = keys.iter().filter_map(|key| object["metadata"]["annotations"][key].as_str());
        let skipped = object["metadata"]["annotations"]["spokesync.io/skip"].as_str().map(|_| "skipped");
        let words = words.chain(skipped).chain(clause.create_only.then_some("once"));
        let role = if clause.is_hook() { "hook" } else { "object" };
        format!("{:.2} {role} {} {}", clause.key().name, clause.wave(), Vec::from_iter(words).join(" "))
            .trim()
            .to_owned()
    };
    Ok(unit.clauses().map(describe).collect())
}

#[test]
fn argo_cds_hooks_and_sync_waves_become_hooks_and_waves() {
    let found = treatment(&[
        ("name: a", "argocd.argoproj.io/sync-wave: '-5'"),
        ("name: b", ""),
        ("name: c", "argocd.argoproj.io/sync-wave: '10', argocd.argoproj.io/hook: PreSync"),
        (
            "name: d",
            "argocd.argoproj.io/hook: PostSync, argocd.argoproj.io/hook-delete-policy: HookSucceeded",
        ),
        ("generateName: e-", "argocd.argoproj.io/hook: Sync, argocd.argoproj.io/sync-wave: '-1'"),
        ("name: f", "argocd.argoproj.io/hook: PostDelete"),
        ("name: g", "helm.sh/hook: pre-delete"),
    ]);
    let expected = [
        "a object 1",
        "b object 3",
        "c hook 1 pre-install,pre-upgrade",
        "d hook 3 post-install,post-upgrade at-the-end,hook-succeeded",
        "e- hook 2 sync,post-install,post-upgrade",
        "f hook 1 post-delete",
        "g hook 1 pre-delete",
    ];
    assert_eq!(found.unwrap(), expected);
}

#[test]
fn other_tools_marks_protect_an_object_and_one_that_cannot_be_honoured_fails_by_name() {
    for (mark, expected) in [
        ("kustomize.toolkit.fluxcd.io/ssa: IfNotPresent", "a object 1 once"),
        ("kustomize.toolkit.fluxcd.io/prune: Disabled", "a object 1 disabled"),
        ("kustomize.toolkit.fluxcd.io/force: Enabled", "a object 1 enabled"),
        ("kustomize.toolkit.fluxcd.io/reconcile: disabled", "a object 1 disabled skipped once"),
        ("argocd.argoproj.io/sync-options: Prune=false", "a object 1 disabled"),
        ("argocd.argoproj.io/hook: Skip", "a object 1 disabled skipped once"),
        ("helm.sh/hook: test", "a object 1 test disabled skipped once"),
    ] {
        assert_eq!(treatment(&[("name: a", mark)]).unwrap(), [expected], "{mark}");
    }
    for (name, mark, cause) in [
        (
            "name: a",
            "argocd.argoproj.io/hook: SyncFail",
            "argocd.argoproj.io/hook: SyncFail cannot be honoured",
        ),
        ("name: a", "argocd.argoproj.io/sync-wave: first", "argocd.argoproj.io/sync-wave is \"first\""),
        ("name: a", "kustomize.toolkit.fluxcd.io/ssa: Never", "kustomize.toolkit.fluxcd.io/ssa is \"Never\""),
        ("generateName: a", "", "which only a hook may have"),
    ] {
        assert_fails(treatment(&[(name, mark)]), cause);
    }
}

#[test]
fn files_as_people_save_them_give_the_digest_of_clean_ones() {
    let digest = |files: &[(&str, &str)]| {
        rendered(&format!("stages: [{{{SOURCE}, manifests: {{}}}}]"), files)
            .unwrap()
            .unit()
            .unwrap()
            .clone()
            .digest()
    };
    let exported = "kind: List\nitems:\n- apiVersion: v1\n  kind: ConfigMap\n  metadata: {name: &n a, uid: u, creationTimestamp: null, labels: null}\n  status: {}";
    for saved in [format!("\u{feff}# note\r\n---\r\n{}---\r\n", MAP.replace('\n', "\r\n")), exported.into()] {
        assert_eq!(
            digest(&[
                ("deep/er/A.YML", &saved),
                ("empty.yaml", ""),
                ("note.yaml", "# only"),
                ("README.md", "{")
            ]),
            digest(&[("a.yaml", MAP)])
        );
    }
}

#[test]
fn a_render_that_cannot_be_meant_fails_with_its_place() {
    for (files, cause) in [
        (
            &[("a.yaml", MAP), ("b.yaml", &format!("\n\n{MAP}"))][..],
            "b.yaml:3: ConfigMap/default/a is there twice; the first is at a.yaml:1",
        ),
        (&[("a.txt", MAP)], "it renders to no object"),
        (&[("a.yaml", &format!("{MAP}sops: {{mac: x}}"))], "a.yaml:1: it is encrypted with SOPS"),
        (&[("a.yaml", &MAP.replace("ConfigMap", "Widget"))], "does not serve Widget in v1"),
        (&[("a.yaml", &MAP.replace("name: a", "name: '..'"))], "not the name of an object"),
        (
            &[("a.yaml", &MAP.replace("name: a", "name: a, labels: {on1: true}"))],
            "metadata.labels.on1 is not text",
        ),
        (&[("a.yaml", &format!("{MAP}data: {{a: {}}}", "x".repeat(3 << 20)))], "larger than the 3 MiB"),
    ] {
        assert_fails(manifests("", files), cause);
    }
    for (path, cause) in [
        ("gone", "stages[0]: there is no gone"),
        ("../x", "outside the Source"),
        ("/etc", "outside the Source"),
    ] {
        assert_fails(
            objects(&format!("stages: [{{{SOURCE}, manifests: {{path: {path}}}}}]"), &[("a.yaml", MAP)]),
            cause,
        );
    }
}

#[test]
fn the_namespace_mode_says_where_objects_go() {
    let named = MAP.replace("name: a", "name: b, namespace: own");
    let global = MAP.replace("ConfigMap", "Namespace").replace("name: a", "name: n1, namespace: x");
    let places = |mode: &str, texts: &[&str]| {
        let objects = manifests(mode, &[("a.yaml", &texts.join("---\n"))])?;
        Ok(Vec::from_iter(
            objects.iter().map(|object| object["metadata"]["namespace"].as_str().unwrap_or("-")),
        )
        .join(" "))
    };
    assert_eq!(places("", &[MAP, &named, &global]), Ok("default own -".into()));
    assert_eq!(places("targetNamespace: web", &[MAP, &named]), Ok("own web".into()));
    assert_eq!(places("targetNamespace: web, namespaceMode: Inherit", &[MAP, &named]), Ok("web web".into()));
    assert_fails(places("namespaceMode: Inherit", &[&global]), "is cluster-scoped");
    assert_fails(places("targetNamespace: web, namespaceMode: Explicit", &[MAP]), "names no namespace");
}

#[test]
fn values_are_layered_and_those_from_a_secret_stay_out_of_errors() {
    let layers = "valuesFrom: [{kind: ConfigMap, name: '{{ cluster.name }}'}, {kind: Secret, name: db, key: password, targetPath: 'db.a\\.b'},
                               {kind: Secret, name: none, optional: true}, {kind: Secret, name: db, key: none, optional: true}],
                  valuesTemplate: '{b: {{ values.a }}-template, c: template}', values: {c: values, list: [2], map: {z: 2}, gone: null}";
    let expected = "{a: from, b: from-template, c: values, list: [2], map: {x: 1, z: 2}, gone: null, db: {a.b: 'hunter2: x'}}";
    assert_eq!(jinja("{{ values | tojson }}", layers), Ok(parse(expected)));
    assert_fails(
        jinja("1", "valuesFrom: [{kind: ConfigMap, name: oslo, key: bad, optional: true}]"),
        "ConfigMap oslo, key bad:1",
    );
    assert_fails(jinja("1", "valuesFrom: [{kind: Secret, name: db}]"), "Secret db has no key values.yaml");
    assert_fails(
        jinja("{% include values.password %}", "valuesFrom: [{kind: Secret, name: db, key: '*'}]"),
        "there is no *** in the Source",
    );
}

#[test]
fn jinja_is_strict_bounded_and_stays_in_the_source() {
    let template = "[{% include 'parts/name.j2' %}, {{ true }}, {{ none }}, {{ '<a>' | b64encode | b64decode | tojson }}, '{{ ('' | sha256)[:4] }}', {{ 'no' | toyaml }}]";
    assert_eq!(jinja(template, ""), Ok(json!(["c-d", true, null, "<a>", "e3b0", "no"])));
    for (template, cause) in [
        ("\n{{ values.typo }}", "t.j2:5: undefined"),
        ("{{ values.typo | tojson }}", "undefined"),
        ("{% include '../../etc/passwd' %}", "outside the Source"),
        ("{% include 't.j2' %}", "recursion"),
        ("{% for a in range(99999) %}{{ 'x' * 999999 }}{% endfor %}", "larger than 64 MiB"),
        (&format!("{{{{ {} }}}}", "(".repeat(9999)), "recursion"),
    ] {
        assert_fails(jinja(template, ""), cause);
    }
}

#[test]
fn substitution_has_all_its_forms_and_a_value_stays_a_value() {
    let expand = |body: &str| {
        let component = format!(
            "stages: [{{{SOURCE}, manifests: {{}}, substitute: true}}], values: {{v: abcabc, count: 3, quote: '\"', quoted: '\"1\"', odd: \"x\\nkind: Secret\", map: {{}}}}"
        );
        Ok(objects(&component, &[("a.yaml", &format!("{MAP}{body}"))])?.remove(0))
    };
    let forms = "spec: ['${v}', '${u:=d}', '${u:-}', '${v:-d}', '${v:1:2}', '${v:4}', '${v/b/X}', '$${v}', '$v', '${CLUSTER_NAME}', '${odd}', '${count}']";
    assert_eq!(
        expand(forms).unwrap()["spec"],
        json!([
            "abcabc",
            "d",
            "",
            "abcabc",
            "bc",
            "bc",
            "aXcabc",
            "${v}",
            "$v",
            "oslo",
            "x\nkind: Secret",
            3
        ])
    );
    assert_eq!(expand("data: {'${v}': '${count}'}").unwrap()["data"], json!({"abcabc": "3"}));
    assert_fails(expand("spec: ${map}"), "a.yaml:1: the variable map has no value");
    assert_fails(expand("spec: ${v!c}"), "not a known form");
    assert_fails(expand(&format!("spec: {}{}", "${u:=".repeat(20), "}".repeat(20))), "nested");
    for (form, result) in [
        ("${#v}", json!(6)),
        ("${v^} ${v^^} ${CLUSTER_NAME,,}", json!("Abcabc ABCABC oslo")),
        ("${v#*b} ${v##*b} ${v%b*} ${v%%b*} ${v#[a-c]?} ${v%x}", json!("cabc c abca a cabc abcabc")),
        (r"${v//b/\/} ${v/#a/X} ${v/%c/${count}} ${v/b/}", json!("a/ca/c Xbcabc abcab3 acabc")),
        ("${u:=${w:-${count}}} ${u=d} ${v:=${missing}}", json!("3 d abcabc")),
        ("${quote}${count}${quote}", json!("3")),
        (r#"${u:="1"}"#, json!("1")),
        ("${quoted}", json!("\"1\"")),
        ("$$HOME $$$$ $$${count} $", json!("$HOME $$ $3 $")),
        ("$$2y$$10", json!("$2y$10")),
        ("a: ${quote}${count}${quote}", json!("a: \"3\"")),
    ] {
        assert_eq!(expand(&format!("spec: '{form}'")).unwrap()["spec"], result, "{form}");
    }
    assert_eq!(
        expand("metadata: {name: a, labels: {spokesync.io/substitute: disabled}}\nspec: ${u}").unwrap()["spec"],
        "${u}"
    );
}

#[test]
fn options_and_the_marks_of_flux_and_helm_become_annotations() {
    let annotations = |more: &str, metadata: &str| {
        manifests(more, &[("a.yaml", &MAP.replace("name: a", metadata))]).unwrap()[0]["metadata"]["annotations"].take()
    };
    for (more, metadata, name, value) in [
        ("prune: false", "name: a", "prune", json!("disabled")),
        ("", "name: a, annotations: {helm.sh/resource-policy: keep}", "prune", json!("disabled")),
        ("", "name: a, labels: {kustomize.toolkit.fluxcd.io/prune: disabled}", "prune", json!("disabled")),
        ("force: true", "name: a", "replace", json!("enabled")),
        (
            "",
            "name: a, labels: {tier: db}, annotations: {spokesync.io/ignore-drift: /b}",
            "ignore-drift",
            json!("/b,/data/a"),
        ),
        ("", "name: a, labels: {tier: db, live: x}", "ignore-drift", Value::Null),
    ] {
        assert_eq!(annotations(more, metadata)[format!("spokesync.io/{name}")], value, "{more} {metadata}");
    }
    let whole = rendered(
        &format!("stages: [{{{SOURCE}, manifests: {{}}}}]"),
        &[("a.yaml", &MAP.replace("name: a", "name: whole"))],
    );
    assert!(whole.unwrap().unit().unwrap().clauses().all(|clause| clause.create_only));
}

#[test]
fn a_template_has_pythons_methods_and_jinjas_filters_and_names_what_is_undefined() {
    let expand =
        |template: &str| jinja::expand_here("t", template, &json!({"values": {"m": {"K": "a b"}}}), None);
    for (template, result) in [
        (
            "{% for k, v in values.m.items() %}{{ k.lower() }}{{ v.split(' ')[1] }}{% break %}{% endfor %}",
            "kb",
        ),
        ("{{ values.m.get('x', 1) }} {{ 'ab'.startswith('a') }}", "1 true"),
        ("{{ values.m.K | urlencode }}|{{ 'a' | center(3) }}|{{ values.m.K | wordcount }}", "a%20b| a |2"),
        ("{{ '<' | forceescape }}{{ values.m | xmlattr }}", "&lt; K=\"a b\""),
        ("{{ [1] | tojson(indent=1) }}", "[\n 1\n]"),
        (
            "{{ 'one two three' | truncate(7, true, '', leeway=0) }}|{{ 'ab cd' | wordwrap(2) }}",
            "one two|ab\ncd",
        ),
        ("{{ [1, 2] | sort(true) | join('-') }} {{ [2, 1] | sort | first }} {{ x | default(1) }}", "2-1 1 1"),
    ] {
        assert_eq!(expand(template).unwrap(), result);
    }
    let filters = "abs attr('a') b64decode b64encode batch(2) capitalize center dictsort e escape filesizeformat first float \
        forceescape format groupby('a') indent int items join last length list lower map('upper') max min pprint reject \
        replace('a','b') reverse round safe select sha256 slice(2) sort string striptags sum title tojson toyaml trim truncate \
        unique upper urlencode wordcount wordwrap xmlattr";
    let passes = |filter: &&str| expand(&format!("{{{{ values.titel | {filter} }}}}")).is_ok();
    assert_eq!(Vec::from_iter(filters.split(' ').filter(passes)), [""; 0]);
    assert!(expand("{{ [values.m] | map(attribute='typo') | join }}").is_err());
    for template in [
        "{{ values.titel }}",
        "{{ values.titel.x }}",
        "{{ [values.titel] }}",
        "{{ {'a': [values.titel]} | tojson }}",
        "{{ '%s' | format(titel) }}",
        "{{ titel | b64encode }}",
        "{{ titel | upper }}",
    ] {
        let error = expand(template).unwrap_err().to_string();
        assert!(error.contains("titel"), "{template}: {error}");
    }
}

#[test]
fn a_listed_folder_leaves_out_its_dot_folders_but_may_be_one() {
    let files =
        [(".k8s/a.yaml", MAP), (".k8s/.github/ci.yaml", "on: push"), (".sops.yaml", "a: b"), ("b.yaml", MAP)];
    for path in [".k8s", "."] {
        assert_eq!(
            objects(&format!("stages: [{{{SOURCE}, manifests: {{path: {path}}}}}]"), &files).unwrap().len(),
            1
        );
    }
}

#[test]
fn no_template_overflows_the_stack_of_its_check_or_swells_its_error() {
    for depth in [1990, 1_000_000] {
        assert!(jinja::check("t", &format!("{{{{ {}1 }}}}", "-".repeat(depth))).is_ok());
    }
    assert!(jinja::check("t", "{{ 1 + }}").is_err());
    let error = jinja::expand_here("t", "{% include 'x' * 1000000 %}", &json!({}), None).unwrap_err();
    assert!(error.to_string().len() < 20_000);
}

#[test]
fn what_argo_cd_would_run_at_a_deletion_is_refused_in_a_chart() {
    let timing = |annotations| phases::Timing::in_a_chart(&parse(&format!("annotations: {{{annotations}}}")));
    assert!(timing("argocd.argoproj.io/hook: PostDelete").unwrap_err().to_string().contains("PostDelete"));
    assert!(timing("argocd.argoproj.io/hook: PostDelete, helm.sh/hook: post-delete").is_ok());
    assert!(!timing("argocd.argoproj.io/hook: Sync").unwrap().is_hook());
}

#[test]
fn a_file_that_argo_cd_is_told_to_skip_is_not_read() {
    let found =
        manifests("", &[("a.yaml", MAP), ("values.yaml", "# +argocd:skip-file-rendering\r\nkind: [")]);
    assert_eq!(found.unwrap().len(), 1);
}

#[test]
fn a_helm_that_does_not_ask_for_the_clusters_kinds_is_refused() {
    let renderer = Renderer::with_helm(which::which("true").unwrap());
    let component = format!("targetNamespace: a, stages: [{{{SOURCE}, helm: {{chart: c}}}}]");
    let files = [("c/Chart.yaml", "{apiVersion: v2, name: c, version: 1.0.0}"), ("c/templates/a.yaml", MAP)];
    assert_fails(rendered_by(&renderer, &component, &files).map(drop), "put Helm 4.2 or later on PATH");
}
