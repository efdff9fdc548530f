//! One run of `helm template`, and what it has printed.

use std::collections::BTreeSet;

use anyhow::ensure;
use spokesync_api::{CrdPolicy, names::annotation};
use spokesync_proto::wire::Api;
use tokio::task::block_in_place;

use super::{Prepared, server::Server, session::Session};
use crate::{
    process::Program,
    render::{
        MAX_OUTPUT_BYTES,
        clauses::{Staged, clean, identity},
        within_deadline,
    },
    workspace::scratch,
    yaml::{self, Object},
};

const SMALL_CHART_BYTES: u64 = 1 << 20;
const EVENTS: [&str; 6] =
    ["pre-install", "post-install", "pre-upgrade", "post-upgrade", "pre-delete", "post-delete"];

pub struct Invocation<'a> {
    pub stage: &'a Prepared,
    pub kubernetes_version: &'a str,
    pub apis: &'a [Api],
    pub is_upgrade: bool,
    pub is_traced: bool,
}

impl Invocation<'_> {
    /// Runs helm, and returns its output. The outer error is the session's, and the inner error is helm's own.
    pub async fn run(&self, session: &mut Session<'_, '_>) -> anyhow::Result<anyhow::Result<String>> {
        let Prepared { chart, values, namespace, name, .. } = self.stage;
        let files = if self.is_traced { block_in_place(|| chart.traced())? } else { &chart.files };
        let mut server = Server::bind(self.kubernetes_version, self.apis.to_vec()).await?;
        let folder = scratch()?;
        let outlets = chart.outlets.path().to_string_lossy();
        let mut program = match &self.stage.program {
            Some(path) => Program::at(path, "helm", folder.path()),
            None => Program::new("helm", folder.path())?,
        }
        .reading(format!("---\n{values}"));
        // Each value is joined to its flag, so none can be taken for an option.
        program
            .command
            .envs([
                ("HELM_KUBEAPISERVER", &*server.url),
                ("KUBECONFIG", "/dev/null"),
                ("KUBECACHEDIR", "/dev/null"),
            ])
            .args([
                "template",
                "--dry-run=server",
                "--include-crds",
                "--values=-",
                "--qps=100000",
                "--burst-limit=100000",
            ])
            .args([format!("--output-dir={outlets}"), format!("--namespace={namespace}")]);
        // With a small chart, a fifth of helm's time goes into collecting the garbage of its own start.
        if files.size <= SMALL_CHART_BYTES {
            program.command.envs([("GOGC", "400"), ("GOMEMLIMIT", "256MiB")]);
        }
        if self.is_upgrade {
            program.command.arg("--is-upgrade");
        }
        program.command.args(["--", name]).arg(files.root());
        let output = tokio::select! {
            Err(error) = server.serve(session) => return Err(error),
            output = within_deadline("helm", program.output(MAX_OUTPUT_BYTES as u64)) => output,
        };
        // Helm 3 goes by a version and kinds of its own, and would quietly render something else.
        ensure!(
            output.is_err() || server.has_told_kinds,
            "this helm does not ask for the cluster's version and kinds; put Helm 4.2 or later on PATH"
        );
        Ok(output.and_then(|output| without_receipts(&yaml::text("the output of helm", &output)?, &outlets)))
    }
}

/// Removes the line `wrote FILE` that helm prints after each document. If such a line follows no document, helm has
/// written to a real file, which is an error.
fn without_receipts(output: &str, outlets: &str) -> anyhow::Result<String> {
    let receipt = format!("wrote {outlets}/");
    let mut text = String::new();
    let mut document_start = 0;
    for line in output.split_inclusive('\n') {
        match line.strip_prefix(&receipt) {
            Some(file) => {
                ensure!(
                    text.len() > document_start,
                    "helm has written {}, which is none of the chart's files",
                    file.trim()
                );
                document_start = text.len();
            }
            None => text += line,
        }
    }
    Ok(text)
}

/// Whether `source`, helm's name for a file, is in the `crds/` of the chart or of a subchart.
fn is_in_crds(source: &str) -> bool {
    let mut parts = source.split('/').skip(1);
    loop {
        match parts.next() {
            Some("charts") => drop(parts.next()),
            folder => return folder == Some("crds"),
        }
    }
}

/// If the object is one of the chart's tests, makes it a hook that runs last in an install or an upgrade, and returns
/// true.
fn schedule_test(object: &mut serde_json::Value) -> bool {
    const AFTER_ALL_HOOKS: i64 = 1_000_000_000;
    let annotations = &object["metadata"]["annotations"];
    let mut events = annotations[annotation::HELM_HOOK].as_str().unwrap_or_default().split(',');
    if !events.any(|event| ["test", "test-success"].contains(&event.trim().to_lowercase().as_str())) {
        return false;
    }
    let weight = annotations[annotation::HELM_HOOK_WEIGHT].as_str().and_then(|text| text.trim().parse().ok());
    let weight = AFTER_ALL_HOOKS.saturating_add(weight.unwrap_or(0));
    let annotations = &mut object["metadata"]["annotations"];
    annotations[annotation::HELM_HOOK] = "post-install,post-upgrade,test".into();
    annotations[annotation::HELM_HOOK_WEIGHT] = weight.to_string().into();
    true
}

/// Parses helm's output into the stage's objects. This blocks the thread.
pub fn parse(output: &str, Prepared { helm, runs_tests, .. }: &Prepared) -> anyhow::Result<Staged> {
    let sources = Vec::from_iter(
        output.lines().zip(1..).filter_map(|(line, number)| Some((number, line.strip_prefix("# Source: ")?))),
    );
    let mut objects = Vec::new();
    for (line, document) in yaml::documents("the output of helm", output.as_bytes())? {
        let source = sources[..sources.partition_point(|(number, _)| *number <= line)].last();
        yaml::add(&mut objects, source.map_or(&*helm.chart, |(_, path)| path).into(), document)?;
    }
    let runs = |events: &str| {
        !helm.skip_hooks
            && events.split(',').any(|event| EVENTS.contains(&event.trim().to_lowercase().as_str()))
    };
    let mut crds = BTreeSet::new();
    let mut has_tests = false;
    objects.retain_mut(|Object { place, object }| {
        if *runs_tests && schedule_test(object) {
            has_tests = true;
            return true;
        }
        if is_in_crds(place) {
            // Several subcharts may bring the same CRD.
            return helm.crds != CrdPolicy::Skip && crds.insert(identity(object));
        }
        object["metadata"]["annotations"][annotation::HELM_HOOK].as_str().is_none_or(runs)
    });
    ensure!(has_tests || !runs_tests, "a helmTest check is to run the chart's tests, and it has none");
    for Object { place, object } in &mut objects {
        anyhow::Context::with_context(clean(object), || place.clone())?;
    }
    Ok(Staged {
        objects,
        crds,
        are_crds_create_only: helm.crds == CrdPolicy::CreateOnly,
        is_chart: true,
        warnings: Vec::new(),
    })
}
