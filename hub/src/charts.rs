//! The project's own Helm charts, built into the programs so that nothing needs a checkout to install them.

/// The files of a chart, each by its path in the chart's folder.
pub type ChartFiles = &'static [(&'static str, &'static str)];

macro_rules! chart_files {
    ($chart:literal: $($path:literal),* $(,)?) => {
        &[$(($path, include_str!(concat!("../../deploy/charts/", $chart, "/", $path)))),*]
    };
}

pub const AGENT_CHART: ChartFiles = chart_files![
    "spokesync-agent":
    "Chart.yaml",
    "values.schema.json",
    "values.yaml",
    "templates/NOTES.txt",
    "templates/_helpers.tpl",
    "templates/daemonset.yaml",
    "templates/monitoring.yaml",
    "templates/rbac.yaml",
];

pub const HUB_CHART: ChartFiles = chart_files![
    "spokesync-hub":
    "Chart.yaml",
    "values.schema.json",
    "values.yaml",
    "monitoring/alerts.yaml",
    "monitoring/dashboard.json",
    "templates/NOTES.txt",
    "templates/_helpers.tpl",
    "templates/_mode.tpl",
    "templates/deployment.yaml",
    "templates/monitoring.yaml",
    "templates/rbac.yaml",
    "templates/service.yaml",
    "templates/store-keys.yaml",
    "templates/store.yaml",
];
