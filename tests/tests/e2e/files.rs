//! Files as they really are, with kubectl and kustomize as the judges.

use std::fs;

use serde_json::Value;
use spokesync_render::yaml;
use spokesync_tests::{Api, isolated, run};

use crate::{
    gitops::{component, config_map},
    scenario::Scenario,
};

/// Something near a number, a boolean or null.
fn word(random: &mut fastrand::Rng) -> String {
    const PARTS: [&str; 36] = [
        "0",
        "1",
        "7",
        "8",
        "12",
        "00",
        "3456",
        "9223372036854775807",
        "18446744073709551615",
        "e",
        "E",
        "e3",
        "e-2",
        ".",
        ".5",
        "_",
        "+",
        "-",
        "0x",
        "0X",
        "0o",
        "0b",
        "a",
        "f",
        "y",
        "Yes",
        "yES",
        "NO",
        "on",
        "Off",
        "true",
        "tRUE",
        "null",
        "Null",
        "~",
        "2001-01-01",
    ];
    match random.u8(..4) {
        0 => format!("{:07x}", random.u32(..1 << 28)).replace(['a', 'b', 'c', 'd'], "1"),
        length => (0..length + random.u8(..2)).map(|_| PARTS[random.usize(..PARTS.len())]).collect(),
    }
}

/// Above this, kubectl's own output has lost digits.
fn is_same(ours: &Value, theirs: &Value) -> bool {
    ours == theirs
        || ours
            .as_f64()
            .is_some_and(|number| number.abs() >= 2f64.powi(63) && theirs.as_f64() == Some(number))
}

#[test]
fn scalars_and_keys_are_read_as_kubectl_reads_them() {
    let mut random = fastrand::Rng::with_seed(15);
    let words = Vec::from_iter((0..6000).map(|_| word(&mut random)).filter(|word| word != "-"));
    let mut lines = Vec::from_iter(words.iter().map(|word| format!("v: {word}")));
    // kubectl refuses a key that is null, or beyond 63 bits.
    let is_a_key = |word: &&String| {
        let value = yaml::document("word", format!("v: {word}").as_bytes()).unwrap()["v"].take();
        !value.is_null() && (value.is_i64() || !value.is_u64())
    };
    lines.extend(words.iter().filter(is_a_key).map(|word| format!("{word}: v")));
    lines.extend(
        [
            "v: !!str 12",
            "v: !!int '3'",
            "v: !own 12",
            "v: !!binary YQ==",
            "v: 1:30",
            "'<<': a",
            "{a: 1, <<: [{a: 2, b: 1}, {b: 2}]}",
        ]
        .map(String::from),
    );
    let items = String::from_iter(lines.iter().map(|line| format!("- {line}\n")));
    let text = format!("apiVersion: a.test/v1\nkind: A\nmetadata: {{name: a}}\nspec:\n{items}");
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("a.yaml");
    let config = folder.path().join("kubeconfig");
    fs::write(&file, &text).unwrap();
    fs::write(&config, "").unwrap();
    let mut kubectl = isolated(&Api::kubectl_path());
    kubectl
        .args(["label", "--local", "a=b", "--output=json", "--kubeconfig"])
        .arg(config)
        .arg("--filename")
        .arg(file);
    let theirs: Value = serde_json::from_str(&run(&mut kubectl).unwrap()).unwrap();
    let ours = yaml::document("a.yaml", text.as_bytes()).unwrap();
    for (index, line) in lines.iter().enumerate() {
        let ours = &ours["spec"][index];
        let theirs = &theirs["spec"][index];
        assert!(
            ours == theirs || line.starts_with("v:") && is_same(&ours["v"], &theirs["v"]),
            "{line}: {ours}, not {theirs}"
        );
    }
}

#[test]
fn a_repository_is_taken_as_it_is_and_a_patch_that_matches_nothing_is_named() {
    let s = Scenario::start();
    let _served = s.repository(&[
        ("web-1.yaml", &config_map("web-1", "one")),
        (
            "words.yaml",
            "apiVersion: v1\nkind: ConfigMap\nmetadata: {name: words}\ndata: {on: yes, commit: '12e3456'}\n",
        ),
        (".github/fixture.yaml", &config_map("fixture", "one")),
        ("rbac/kustomization.yaml", "resources: ['system:reader.yaml']"),
        ("rbac/system:reader.yaml", &config_map("reader", "one")),
    ]);
    let patch = |name: &str| {
        format!(
            "{{target: {{version: v1, name: '{name}'}}, patch: '[{{op: replace, path: /data/key, value: patched}}]'}}"
        )
    };
    let stage = format!(
        "{{sourceRef: {{name: git}}, kustomize: {{}}, patches: [{}, {}]}}",
        patch("web-.*"),
        patch("wbe")
    );
    s.delivery("d", &component("c", &stage, ""), "");
    s.fleet.cli("wait delivery/d").unwrap();
    s.east.expect_value("web-1", "patched");
    s.east.expect_value("reader", "one");
    s.east.expect("configmaps/NS/words", "data: {'on': 'yes', commit: '12e3456'}");
    assert!(s.east.get("configmaps/NS/fixture").is_null());
    let status = s.fleet.cli("status").unwrap();
    assert!(status.contains("patches[1] matches no object") && !status.contains("patches[0]"), "{status}");
}
