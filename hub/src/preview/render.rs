//! The objects that one Delivery sends to one cluster.

use anyhow::{Context, anyhow, ensure};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use spokesync_agent::{
    object::{KnownSecrets, Mask},
    state::is_confidential,
};
use spokesync_api::names::ClusterName;
use spokesync_hub_core::model::{DeliveryId, OwnerId};
use spokesync_proto::Clause;
use spokesync_runtime::Name;

use super::{Preview, mask};

#[derive(Default, Serialize, Deserialize)]
pub struct Rendering {
    /// The objects in the order of components and waves.
    pub objects: Vec<Value>,
    /// What the reader should know about them.
    pub notes: Vec<String>,
}

fn with_namesakes(clause: &Clause) -> Vec<Clause> {
    let mut namesakes = Vec::from_iter(clause.hooks());
    if !clause.is_hook() {
        namesakes.push(clause.clone());
    }
    namesakes
}

impl Preview {
    /// Renders the Delivery. A live preview masks all secret values, as some may be the cluster's.
    pub async fn render(&mut self, id: &DeliveryId, cluster: &ClusterName) -> anyhow::Result<Rendering> {
        let name = id.name();
        self.render_deliveries(Some(&Name::new(id.namespace(), name))).await?;
        let view = self.view();
        let components = view.rendered(id, cluster);
        let errors = view.errors(&OwnerId::Delivery(id.clone()));
        let has_components = components.as_ref().is_some_and(|components| !components.is_empty());
        ensure!(has_components || errors.is_empty(), "{}", errors.join("; "));
        let components = components
            .with_context(|| format!("{name} does not go to {cluster}; `spokesync explain` says why"))?;
        ensure!(!components.is_empty(), "{name} is suspended, so it is not rendered");
        let is_live = self.live.is_some();
        let secrets = view.secrets().finder()?;
        let renders = || components.iter().flat_map(|(_, render)| render);
        let clauses =
            renders().flat_map(|render| render.unit).flat_map(|unit| unit.clauses()).flat_map(with_namesakes);
        let known = KnownSecrets {
            secrets: clauses.map(|clause| clause.manifest).filter(|it| it.key.kind.is_secret()).collect(),
            values: renders().flat_map(|render| render.content_terms().secret_values).collect(),
        };
        let agents_mask = Mask::of(&known)?;
        let mut rendering = Rendering::default();
        for (unit, render) in components {
            let (_, component) = unit.as_component().unwrap_or_default();
            let render = render.map_err(|error| anyhow!("component {component}: {error}"))?;
            let mut note = |text: String| rendering.notes.push(format!("Component {component} {text}."));
            if let Some(stage) = render.unread {
                let cause =
                    if is_live { "finds nothing on the cluster yet" } else { "reads from the cluster" };
                note(format!("is shown only up to {stage}, which {cause}"));
            }
            if render.is_of_its_cluster && !is_live {
                note("is shown as an install on an empty cluster. The cluster has its own generated values, and its lookups may find more".into());
            }
            if let Some(goal) = view.final_revision(unit, cluster).filter(|goal| *goal != render.revision) {
                note(format!("is shown at version {}, on its way to {goal}", render.revision));
            }
            let terms = render.content_terms();
            let mut clauses = Vec::from_iter(render.unit.into_iter().flat_map(|unit| unit.clauses()));
            clauses.sort_by_key(|clause| clause.wave());
            for Clause { manifest, .. } in clauses.into_iter().flat_map(with_namesakes) {
                let mut object = serde_json::from_slice(manifest.json())?;
                if is_live {
                    agents_mask.object(
                        &manifest.key.kind,
                        &mut object,
                        is_confidential(&manifest.key, [&terms]),
                    );
                    mask::one(&mut object, manifest.key.kind.is_secret(), &secrets);
                }
                rendering.objects.push(object);
            }
        }
        Ok(rendering)
    }
}
