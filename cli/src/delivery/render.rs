use anyhow::{Context, anyhow, ensure};
use serde_json::{Value, json};
use spokesync_api::names::ClusterName;
use spokesync_hub::Preview;
use spokesync_hub_core::model::{DeliveryId, OwnerId};
use spokesync_proto::Clause;
use spokesync_runtime::Name;

use crate::output::Format;

/// Prints the objects that a Delivery sends to a cluster as a List, in the order of components and waves.
pub async fn run(
    mut preview: Preview,
    (key, name): (&DeliveryId, &Name),
    cluster: &ClusterName,
    format: Format,
) -> anyhow::Result<()> {
    preview.render_deliveries(Some(name)).await?;
    let components = preview.view().rendered(key, cluster);
    let errors = preview.view().errors(&OwnerId::Delivery(key.clone()));
    let has_components = components.as_ref().is_some_and(|components| !components.is_empty());
    ensure!(has_components || errors.is_empty(), "{}", errors.join("; "));
    let components = components
        .with_context(|| format!("{} does not go to {cluster}; `spokesync explain` says why", name.name))?;
    ensure!(!components.is_empty(), "{} is suspended, so it is not rendered", name.name);
    let mut items = Vec::new();
    for (id, render) in components {
        let (_, component) = id.as_component().unwrap_or_default();
        let render = render.map_err(|error| anyhow!("component {component}: {error}"))?;
        if let Some(stage) = render.unread {
            eprintln!("Component {component} is shown only up to {stage}, which reads from the cluster.");
        }
        if render.is_supposed {
            eprintln!(
                "Component {component} is shown as an install on an empty cluster. The cluster has its own generated values, and its lookups may find more."
            );
        }
        let mut clauses = Vec::from_iter(render.unit.clauses());
        clauses.sort_by_key(|clause| clause.wave());
        let with_namesakes = |clause: &Clause| {
            let mut namesakes = Vec::from_iter(clause.hooks());
            if !clause.is_hook() {
                namesakes.push(clause.clone());
            }
            namesakes
        };
        for Clause { manifest, .. } in clauses.into_iter().flat_map(with_namesakes) {
            items.push(serde_json::from_slice::<Value>(manifest.json())?);
        }
    }
    format.print(&json!({"apiVersion": "v1", "kind": "List", "items": items}))
}
