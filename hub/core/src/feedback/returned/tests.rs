use std::sync::LazyLock;

use spokesync_runtime::ResourceType;

use super::*;
use crate::model::testing::{raw, yaml};

const MARKED: &str =
    "{managed-by.kubestellar.io/singletonstatus: 'true', kubestellar.io/executing-count: '1'}";

static WIDGET: LazyLock<GroupKind> = LazyLock::new(|| GroupKind::new("example.com", "Widget"));

fn entry(labels: &str, status: &str) -> Entry {
    let object =
        raw(yaml(&format!("{{metadata: {{name: w, generation: 7, labels: {labels}}}, status: {status}}}")));
    let mut entry = Entry::new(&object);
    let resource = ResourceType::new("example.com", "v1", "Widget", "widgets");
    entry.load_body(&WIDGET.object("", "w"), &resource, &object, false);
    entry
}

fn request(singleton: bool, multi: bool, clusters: &[&str]) -> ReturnRequest {
    ReturnRequest { singleton, multi, clusters: clusters.iter().map(|name| name.parse().unwrap()).collect() }
}

fn reported(status: &str) -> ObjectStatus {
    ObjectStatus {
        json: yaml::<Value>(status).to_string().into(),
        generation: 3,
        applied: Some(Digest::of("current")),
        changed_at: None,
    }
}

fn subject<'a>(
    entry: &'a Entry,
    request: &'a ReturnRequest,
    report: Option<&'a ObjectStatus>,
) -> ReturnSubject<'a> {
    let sources = request
        .clusters
        .iter()
        .map(|_| ReturnSource { report, current: Some(Digest::of("current")) })
        .collect();
    ReturnSubject {
        kind: &WIDGET,
        entry,
        status_subresource: true,
        request,
        sources,
        keep_stored: false,
        last_written: None,
    }
}

fn labels(changes: &str) -> Step {
    Step::Merge(yaml(&format!("metadata: {{labels: {changes}}}")))
}

fn status(status: &str) -> Step {
    Step::Status { status: yaml(status), subresource: true }
}

#[test]
fn the_mark_precedes_the_status_and_then_nothing_is_written() {
    let one = request(true, false, &["oslo"]);
    let report = reported("up: 1");
    assert_eq!(subject(&entry("{}", "{}"), &one, Some(&report)).plan(), [labels(MARKED), status("up: 1")]);
    assert_eq!(subject(&entry(MARKED, "{up: 1}"), &one, Some(&report)).plan(), []);
}

#[test]
fn clearing_empties_a_marked_status_and_leaves_any_other_alone() {
    let report = reported("up: 1");
    let unmark = labels("{managed-by.kubestellar.io/singletonstatus: null}");
    let cases = [
        (request(true, false, &["oslo"]), None, ""),
        (request(true, false, &["oslo", "lima"]), Some(&report), "kubestellar.io/executing-count: '2'"),
        (request(true, false, &[]), None, "kubestellar.io/executing-count: '0'"),
        (request(false, true, &[]), None, "kubestellar.io/executing-count: null"),
        (request(false, false, &[]), None, "kubestellar.io/executing-count: null"),
    ];
    for (request, report, count) in cases {
        let mut steps = Vec::new();
        if !count.is_empty() {
            steps.push(labels(&format!("{{{count}}}")));
        }
        steps.extend([status("{}"), unmark.clone()]);
        assert_eq!(subject(&entry(MARKED, "{up: 1}"), &request, report).plan(), steps);
    }
    assert_eq!(subject(&entry("{}", "{up: 1}"), &ReturnRequest::default(), None).plan(), []);
}

#[test]
fn several_clusters_give_an_aggregate_once_one_has_reported() {
    let both = request(true, true, &["lima", "oslo"]);
    let report = reported("{up: 1, observedGeneration: 3}");
    let marks =
        "{managed-by.kubestellar.io/singletonstatus: null, managed-by.kubestellar.io/multiwecstatus: 'true',
                  kubestellar.io/executing-count: '2'}";
    assert_eq!(both.miscount(), None);
    assert_eq!(
        subject(&entry(MARKED, "{}"), &both, Some(&report)).plan(),
        [labels(marks), status("{up: 1, observedGeneration: 7}")]
    );
    assert_eq!(subject(&entry("{}", "{}"), &request(false, true, &["lima", "oslo"]), None).plan(), []);
    // With one cluster, the object gets that cluster's status, even if multi-cluster status was asked for.
    let marked = entry("{managed-by.kubestellar.io/singletonstatus: 'true'}", "{}");
    assert_eq!(
        subject(&marked, &request(false, true, &["oslo"]), Some(&reported("a: b"))).plan(),
        [status("a: b")]
    );
}

#[test]
fn a_hub_that_has_heard_nothing_yet_clears_nothing() {
    let entry = entry(MARKED, "{up: 1}");
    let request = request(true, false, &["oslo"]);
    assert_eq!(ReturnSubject { keep_stored: true, ..subject(&entry, &request, None) }.plan(), []);
}

#[test]
fn a_generation_counts_as_observed_only_once_the_cluster_has_observed_that_content() {
    let entry = entry(MARKED, "{}");
    let request = request(true, false, &["oslo"]);
    let observed = |top, condition| {
        format!("{{observedGeneration: {top}, conditions: [{{observedGeneration: {condition}}}]}}")
    };

    let current = reported(&observed(3, 2));
    assert_eq!(subject(&entry, &request, Some(&current)).plan(), [status(&observed(7, 6))]);
    for applied in [Some(Digest::of("older")), None] {
        let behind = ObjectStatus { applied, ..reported(&observed(3, 3)) };
        assert_eq!(subject(&entry, &request, Some(&behind)).plan(), [status(&observed(6, 6))]);
    }
}

#[test]
fn without_a_subresource_the_write_anticipates_its_own_generation() {
    let request = request(true, false, &["oslo"]);
    let report = reported("observedGeneration: 3");
    let plan = |entry: &Entry| {
        ReturnSubject { status_subresource: false, ..subject(entry, &request, Some(&report)) }.plan()
    };
    assert_eq!(
        plan(&entry(MARKED, "{}")),
        [Step::Status { status: yaml("observedGeneration: 8"), subresource: false }]
    );
    assert_eq!(plan(&entry(MARKED, "{observedGeneration: 7}")), []);
}

#[test]
fn a_status_that_the_server_stored_differently_is_not_written_again() {
    let entry = entry(MARKED, "{}");
    let request = request(true, false, &["oslo"]);
    let report = reported("pruned: 1");
    let last_written = Some(status_digest(Some(&yaml("pruned: 1"))));
    assert_eq!(ReturnSubject { last_written, ..subject(&entry, &request, Some(&report)) }.plan(), []);
}
