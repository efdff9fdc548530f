//! An earlier revision of a policy, for the clusters that get it in place of the newest.

use std::sync::Arc;

use spokesync_api::{Reason, names::ClusterName};
use spokesync_proto::{Clause, Directive};

use super::customize::Customizer;
use crate::{
    history::{Replay, unavailable},
    model::{PolicyRecording, Recording, RevisionId, Status},
    rollout::number_of,
};

pub struct ReplayedUnit {
    pub id: RevisionId,
    pub recording: Arc<PolicyRecording>,
    /// Expands the recorded templates, with the properties that the clusters have now.
    pub customizer: Customizer,
}

impl ReplayedUnit {
    pub fn new(replay: &Replay) -> Result<Self, Status> {
        let Recording::Policy(recording) = &replay.recording else {
            return Err(unavailable(replay.id.number, "its Secret is not that of a policy"));
        };
        let templated = recording.templated.iter().filter_map(|key| recording.unit.get(key));
        Ok(Self {
            id: replay.id.clone(),
            recording: recording.clone(),
            customizer: Customizer::of_templates(templated.map(|clause| clause.manifest.clone())),
        })
    }

    /// The directive for one cluster, or why there is none.
    pub fn directive(&self, cluster: &ClusterName, owns: bool) -> Result<Directive, Status> {
        let mut unit = self.recording.unit.clone();
        for key in &self.recording.templated {
            let (Some(clause), Some(rendering)) = (unit.get(key), self.customizer.rendering(key)) else {
                continue;
            };
            if let Some(error) = rendering.failed.get(cluster).and_then(|errors| errors.first()) {
                return Err(unavailable(
                    self.id.number,
                    &format!("cannot expand {key} for {cluster}: {error}"),
                ));
            }
            let awaited = || Status::pending(Reason::Rendering, "its templates are being expanded");
            let manifest = rendering.manifest_for(cluster).ok_or_else(awaited)?.clone();
            unit.put(Clause { manifest, ..clause.clone() });
        }
        Ok(Directive {
            reserved: self.recording.reserved.clone(),
            owns,
            revision: number_of(&self.id.digest),
            ..Directive::set(unit)
        })
    }
}
