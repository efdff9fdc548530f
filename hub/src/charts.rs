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
    "templates/console.yaml",
    "templates/deployment.yaml",
    "templates/monitoring.yaml",
    "templates/rbac.yaml",
    "templates/service.yaml",
    "templates/store-keys.yaml",
    "templates/store.yaml",
];

/// Splits an image's name into the charts' values `image.repository` and `image.tag`. A digest goes with the tag.
pub fn split_image(image: &str) -> (&str, Option<String>) {
    let (name, digest) = image.split_at(image.find('@').unwrap_or(image.len()));
    match name.rsplit_once(':') {
        // A colon that comes before a slash belongs to the registry's port.
        Some((repository, tag)) if !tag.contains('/') => (repository, Some(format!("{tag}{digest}"))),
        _ if digest.is_empty() => (name, None),
        // The charts need a tag, and container runtimes ignore one that stands beside a digest.
        _ => (name, Some(format!("latest{digest}"))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_image_is_split_with_or_without_a_port_a_tag_and_a_digest() {
        for (image, repository, tag) in [
            ("agent", "agent", None),
            ("host:5000/agent", "host:5000/agent", None),
            ("host:5000/agent:1", "host:5000/agent", Some("1")),
            ("host:5000/agent:1@sha256:0f", "host:5000/agent", Some("1@sha256:0f")),
            ("host:5000/agent@sha256:0f", "host:5000/agent", Some("latest@sha256:0f")),
        ] {
            assert_eq!(split_image(image), (repository, tag.map(str::to_owned)));
        }
    }
}
