//! The manual stays true: its commands run, its YAML applies, its links lead somewhere, and its reference is that of
//! the code.

mod generated;
mod pages;
mod tutorials;

use std::fs;

use clap::error::ErrorKind;
use serde_json::Value;
use spokesync_tests::{Fleet, Lab, eventually};

use self::pages::{Page, all_pages};
use crate::charts::helm;

#[test]
fn every_link_leads_to_a_file_and_a_heading() {
    let mut broken = Vec::new();
    for page in all_pages() {
        for link in page.links().into_iter().filter(|link| !link.starts_with("https://")) {
            let (file, anchor) = link.split_once('#').unwrap_or((&link, ""));
            let target =
                if file.is_empty() { page.path.clone() } else { page.path.parent().unwrap().join(file) };
            if !target.exists() || !anchor.is_empty() && !Page::read(target).anchors().contains(anchor) {
                broken.push(format!("{}: {link}", page.path.display()));
            }
        }
    }
    assert_eq!(broken, [""; 0]);
}

#[test]
fn every_command_has_only_flags_that_exist() {
    let mut checked = 0;
    for page in all_pages() {
        for line in page.blocks().iter().flat_map(|block| block.commands()).map(|command| command.line) {
            for part in line.split(['&', '|', ';', '\n', '(', ')']).map(str::trim) {
                let Some(words) =
                    shlex::split(part).filter(|words| words.first().is_some_and(|w| w == "spokesync"))
                else {
                    continue;
                };
                let words = words.into_iter().take_while(|word| !word.starts_with(['>', '<']));
                // A placeholder such as NAME need not be a valid value.
                if let Err(error) = spokesync_cli::command().try_get_matches_from(words) {
                    let is_harmless =
                        matches!(error.kind(), ErrorKind::ValueValidation | ErrorKind::DisplayHelp);
                    assert!(is_harmless, "{}: {part}: {error}", page.path.display());
                }
                checked += 1;
            }
        }
    }
    assert!(checked > 50, "only {checked} commands were found");
}

#[test]
fn every_yaml_block_is_accepted_by_the_hub_or_by_its_chart() {
    let lab = Lab::start(&[]);
    let _hub = Fleet::new(&lab, "spokesync-system").start_hub(&[]);
    let api = &lab.hub;
    api.apply("{apiVersion: v1, kind: Namespace, metadata: {name: shop}}\n---\n{apiVersion: v1, kind: Namespace, metadata: {name: team-a}}");
    let mut applied = 0;
    for page in all_pages() {
        for block in page.blocks().into_iter().filter(|block| block.language == "yaml") {
            let place = format!("{}:{}", page.path.display(), block.line_number);
            if let Some(chart) = block.text.lines().next().unwrap().strip_prefix("# Values for the chart ") {
                let values = lab.folder().join("values.yaml");
                fs::write(&values, &block.text).unwrap();
                let required = if chart == "spokesync-hub" { "mode=host" } else { "cluster=a,hub=a:1" };
                let line = format!(
                    "helm template deploy/charts/{chart} --values {} --set {required}",
                    values.display()
                );
                helm(&api.kubeconfig, &line).unwrap_or_else(|error| panic!("{place}: {error}"));
                continue;
            }
            for object in serde_saphyr::from_multiple::<Value>(&block.text).unwrap() {
                // The hub would dial the server that a Source names.
                let dry_run = if object["kind"] == "Source" { "--dry-run=server" } else { "--dry-run=none" };
                let args =
                    ["apply", "--server-side", "--force-conflicts", dry_run, "--output=json", "--filename=-"];
                let stored = api
                    .try_kubectl(&args, &object.to_string())
                    .unwrap_or_else(|error| panic!("{place}: {error}"));
                let stored: Value = serde_json::from_str(&stored).unwrap();
                if let Some(plural) = judged_resource(&stored) {
                    let status = status_of(api, plural, &stored);
                    let is_refused = ["InvalidSpec", "InvalidSchema", "ReconcileError"]
                        .iter()
                        .any(|word| status.contains(word));
                    assert!(!is_refused, "{place}: {status}");
                }
                applied += 1;
            }
        }
    }
    assert!(applied > 50, "only {applied} objects were found");
}

/// The resource of an object whose spec the hub checks further than its schema does.
fn judged_resource(object: &Value) -> Option<&'static str> {
    match object["kind"].as_str()? {
        "BindingPolicy" => Some("bindingpolicies"),
        "Delivery" => Some("deliveries"),
        "Facade" => Some("facades"),
        "Package" => Some("packages"),
        "TenantGrant" => Some("tenantgrants"),
        _ => None,
    }
}

fn status_of(api: &spokesync_tests::Api, plural: &str, object: &Value) -> String {
    let metadata = &object["metadata"];
    let namespace = metadata["namespace"].as_str().unwrap_or_default();
    let path = format!("{plural}/{namespace}/{}", metadata["name"].as_str().unwrap());
    eventually(|| {
        let status = api.get(&path)["status"].take();
        if status["observedGeneration"] == metadata["generation"] {
            Ok(status.to_string())
        } else {
            Err(format!("{path} has no current status"))
        }
    })
}
