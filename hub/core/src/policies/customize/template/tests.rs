use serde_json::json;
use spokesync_api::names::annotation;

use super::*;
use crate::model::testing::{with_deep_stack, yaml};

fn expand(mut object: Value, is_secret: bool) -> Result<Value, String> {
    object["metadata"]["annotations"][annotation::EXPAND_TEMPLATES] = json!("true");
    let mut properties: Values =
        yaml("{clusterName: oslo, tier: gold, password: hunter2, again: '{{ .tier }}'}");
    properties.insert("large".into(), "x".repeat(100_000));
    let expanded = with_deep_stack(|| match Templates::find(object, is_secret) {
        Ok(templates) => templates.expand(properties),
        Err(untouched) => Ok(untouched),
    });
    expanded.map_err(|errors| errors.join("; "))
}

fn text(template: &str) -> Result<String, String> {
    expand(json!({"text": template}), false).map(|object| object["text"].as_str().unwrap().into())
}

#[test]
fn the_language_is_gos() {
    let chain: String = (0..50).map(|n| format!("{{{{ else if eq .tier \"{n}\" }}}}")).collect();
    for (template, output) in [
        ("{{.clusterName}}-{{ .tier }}", "oslo-gold"),
        ("{{ .again }}", "{{ .tier }}"),
        ("[{{ index . \"missing\" }}] {{ index . \"tier\" }} {{ index .tier 0 }}", "[] gold 103"),
        ("{{ or (index . \"missing\") \"fallback\" }}", "fallback"),
        ("a {{- /* note */ -}} b", "ab"),
        ("{{ if and (eq .tier \"gold\") (not false) }}y{{ else }}n{{ end }}", "y"),
        (
            "{{ with $t := .tier }}{{ . }} {{ $t | len | printf \"%03d\" }} {{ $.tier | printf \"%q\" }}{{ end }}",
            "gold 004 \"gold\"",
        ),
        ("{{ range $key, $_ := . }}{{ slice $key 0 1 }}{{ end }}", "aclpt"),
        ("{{ define \"t\" }}<{{ .tier }}>{{ end }}{{ template \"t\" . }}", "<gold>"),
        ("{{ \"{{\" }} }}", "{{ }}"),
        (&format!("{{{{ if false }}}}{chain}{{{{ else }}}}last{{{{ end }}}}"), "last"),
    ] {
        assert_eq!(text(template).as_deref(), Ok(output), "{template}");
    }
}

#[test]
fn every_string_value_is_expanded_and_no_key() {
    let object = yaml("{metadata: {labels: {a/b~: '{{.tier}}'}}, spec: {'{{.tier}}': [[1, '{{.tier}}']]}}");
    let expanded = expand(object, false).unwrap();
    assert_eq!(expanded["metadata"]["labels"], json!({"a/b~": "gold"}));
    assert_eq!(expanded["spec"], json!({"{{.tier}}": [[1, "gold"]]}));
}

#[test]
fn only_the_exact_annotation_opts_in() {
    for (value, expands) in [("true", true), ("True", false), ("yes", false)] {
        let object =
            json!({"metadata": {"annotations": {annotation::EXPAND_TEMPLATES: value}}, "a": "{{ .x }}"});
        assert_eq!(Templates::find(object, false).is_ok(), expands);
    }
}

#[test]
fn a_secrets_data_is_decoded_expanded_and_encoded() {
    let encode = |bytes: &[u8]| BASE64_STANDARD.encode(bytes);
    let data = |first| json!({"a": encode(first), "binary": encode(b"\xff{{"), "plain": encode(b"p")});
    assert_eq!(
        expand(json!({"data": data(b"pw={{ .password }}")}), true).unwrap()["data"],
        data(b"pw=hunter2")
    );
    assert_eq!(
        expand(json!({"data": data(b"{{ .password }}")}), false).unwrap()["data"],
        data(b"{{ .password }}")
    );
}

#[test]
fn an_error_names_its_field_and_quotes_no_value() {
    let object =
        yaml("{metadata: {name: '{{.tier}}'}, spec: {a.b: [x, '{{ .missing }}'], c: '{{ upper .tier }}'}}");
    let error = expand(object, false).unwrap_err();
    assert!(error.starts_with("metadata.name: a template may not change"), "{error}");
    assert!(error.contains("spec[\"a.b\"][1]: the cluster has no property missing;"), "{error}");
    assert!(error.contains("spec.c: syntax error in line 1") && error.contains("upper"), "{error}");

    for template in [
        "{{ range .password }}{{ end }}",
        "{{ index .password \"a\" }}",
        "{{ slice .password 99 }}",
        "{{ lt .password 1 }}",
        "{{ .password.more }}",
        "{{ if .missing }}{{ end }}",
        "{{ call .password }}",
        "{{ eq .password 3 }}",
    ] {
        assert!(text(template).is_err_and(|error| !error.contains("hunter2")), "{template}");
    }
    let secret = json!({"data": {"a": BASE64_STANDARD.encode("{{ hunter2 }}")}});
    assert_eq!(expand(secret, true).unwrap_err(), "data.a: syntax error in line 1");
    for template in ["{{ .hunter2 }}", "{{ template \"hunter2\" }}"] {
        let secret = json!({"data": {"a": BASE64_STANDARD.encode(template)}});
        assert!(!expand(secret, true).unwrap_err().contains("hunter2"));
    }
}

#[test]
fn a_template_that_would_hang_or_abort_is_refused() {
    let action = |inner: String| format!("{{{{ {inner} }}}}");
    for (template, cause) in [
        (action(format!("{}1{}", "(".repeat(5000), ")".repeat(5000))), "nested"),
        ("{{ if 1 }}".repeat(5000) + &"{{ end }}".repeat(5000), "nested"),
        ("{{ define \"r\" }}{{ template \"r\" . }}{{ end }}{{ template \"r\" . }}".into(), "depth"),
        ("{{ range 9999 }}".repeat(3) + &"{{ end }}".repeat(3), "iterations"),
        (format!("{{{{if 0}}}}{}{{{{end}}}}", "{{else if 0}}".repeat(50_000)), "branches"),
        (format!("{{{{if 0}}}}{}{{{{end}}}}", "{{else if 0}}".repeat(1000)), "depth"),
        ("{{ range 1000000000 }}{{ end }}".into(), "too long"),
        ("{{ range 9999 }}{{ $.large }}{{ end }}".into(), "bytes"),
        (action(format!("printf \"{}\" 1", "%999999[1]d".repeat(5000))), "too much"),
        (action(format!("printf \"{}\" .large", "%[1]s".repeat(50_000))), "too much"),
        (action(format!("print {}", ".large ".repeat(50_000))), "too many variables or arguments"),
        ("{{ $a := .large }}".repeat(50_000), "too many variables or arguments"),
        ("{{ $a := .tier }}{{ range 99 }}{{ $a = print $a $a }}{{ end }}".into(), "larger than"),
    ] {
        let result = text(&template).map(|output| output.len());
        assert!(result.as_ref().is_err_and(|error| error.contains(cause)), "{template:.60}: {result:?}");
    }
    let error = expand(json!({"many": vec!["{{ .large }}"; 100]}), false).unwrap_err();
    assert!(error.contains("together give too much"), "{error}");
}
