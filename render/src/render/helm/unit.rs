//! The unit of a component that has charts.

use anyhow::{Context, bail, ensure};
use prost::Message;
use serde_json::{Value, json};
use spokesync_api::names::annotation;
use spokesync_proto::{
    Clause, Digest, MAX_FRAME_BYTES, Unit,
    wire::{Handling, Release, Rendition},
};
use spokesync_runtime::abbreviate;
use tokio::task::block_in_place;

use super::{
    Prepared, install_inputs,
    output::{Output, Placement},
    record::{Origin, Past},
    release::{Objects, Releaser, Revision},
    session::Lens,
    settle::Runner,
    too_old,
    view::View,
};
use crate::render::{
    Access, Content, Rendered, StageOutput, Work,
    clauses::{self, Built, Staged},
    stage_title, substitute,
    values::Values,
};

/// The limit on the size of a component's releases and inheritance, as they are sent in one frame with the rest of the
/// terms.
const MAX_RECORD_BYTES: usize = MAX_FRAME_BYTES / 4 * 3;
const MAX_WARNINGS: usize = 10;

enum Released<'a> {
    Plain(&'a Staged),
    Chart { stage: &'a Prepared, past: Box<Past>, revision: Box<Revision> },
}

impl<'w> Work<'w> {
    /// Renders the charts among the stages, and builds the unit from all stages. `is_whole` is false if later stages
    /// are missing because one waits.
    pub(in crate::render) async fn release_charts(
        &mut self,
        stages: &[StageOutput],
        is_whole: bool,
    ) -> anyhow::Result<Rendered> {
        let request = self.request;
        let content = block_in_place(|| self.digest_of(stages, is_whole));
        let requests = json!([request.identity, request.attempt, request.regenerate_at]).to_string();
        let inputs = Digest::of_parts([content.as_bytes(), requests.as_bytes()]);
        if let Some(rendition) =
            request.holding.rendition.clone().filter(|known| known.inputs == inputs.as_bytes())
        {
            return Ok(Rendered {
                content: Content::OnTheCluster,
                rendition: Some(rendition),
                ..Rendered::default()
            });
        }

        let mut released = Vec::new();
        for (index, stage) in stages.iter().enumerate() {
            let next = match stage {
                StageOutput::Objects(staged) => Released::Plain(staged),
                StageOutput::Chart(stage) => {
                    let title = stage_title(&request.recipe.component.stages[index], index);
                    self.release(stage, &released).await.context(title)?
                }
            };
            released.push(next);
        }
        let Built { mut unit, waves, warnings } = self.build_unit(content, &released, is_whole).await?;
        let mut rendered = Rendered::default();
        let warnings = warnings.iter().take(MAX_WARNINGS).map(|warning| abbreviate(warning, 300)).collect();
        let mut rendition = Rendition { inputs: inputs.to_wire(), warnings, ..Rendition::default() };
        let mut estates = Vec::new();
        for (released, wave) in released.into_iter().zip(waves) {
            let Released::Chart { stage, past, mut revision } = released else { continue };
            revision.record.migrate(&mut unit);
            revision.record.retained.retain(|address| unit.get(&address.key()).is_none());
            for address in &revision.record.retained {
                // A hook for no event is never written, and is deleted when its unit is.
                let members = json!({"metadata": {"annotations": {annotation::HELM_HOOK: "", annotation::SKIP: "true"}}});
                unit.put(address.clause(members, Some(Handling { wave, hook: true, ..Handling::default() })));
            }
            rendition
                .warnings
                .extend(revision.warnings().take(MAX_WARNINGS).map(|warning| abbreviate(&warning, 300)));
            rendition.expiry =
                rendition.expiry.into_iter().chain(revision.expiry).min_by_key(|expiry| expiry.due);
            rendered.is_of_its_cluster |= matches!(revision.objects, Objects::Own(_));
            if matches!(request.access, Access::TooOld) && !revision.is_upgrade {
                rendered.install_inputs = install_inputs(&request.recipe, &self.values.merged);
            }
            rendered.releases.push(Release {
                namespace: stage.namespace.clone(),
                name: stage.name.clone(),
                chart: stage.chart_id.clone(),
                wave,
                is_upgrade: revision.is_upgrade,
                is_installed: past.is_installed,
                predecessor: past.predecessor,
                record: serde_json::to_vec(&revision.record)?.into(),
                is_dropped: false,
                confidential: revision.confidential,
            });
            if let Origin::Helm(estate) = past.origin {
                estates.push((stage, estate));
            }
        }
        for (stage, estate) in estates {
            let inheritance =
                estate.inheritance(&unit, stage, request.recipe.component.prune, &mut self.view()).await?;
            rendered.inheritance.extend(inheritance.iter().map(Clause::to_wire));
        }
        let sizes = rendered
            .releases
            .iter()
            .map(Release::encoded_len)
            .chain(rendered.inheritance.iter().map(Message::encoded_len));
        ensure!(
            sizes.sum::<usize>() <= MAX_RECORD_BYTES,
            "what its charts generate takes more than {} KiB",
            MAX_RECORD_BYTES >> 10
        );
        rendition.digest = unit.digest().to_wire();
        rendition.objects = unit.object_count().try_into()?;
        match request.access {
            // No stage with a chart has been reached yet. The unit gets no rendition, so that a release that it has
            // without a record is still known to be such a release.
            Access::Through(_) if rendered.releases.is_empty() && request.holding.has_been_ready => {}
            Access::Through(_) => rendered.rendition = Some(rendition),
            Access::TooOld if has_namesakes(&unit) => bail!(too_old("a hook has the name of another object")),
            Access::TooOld | Access::None => rendered.releases.clear(),
        }
        Ok(Rendered { content: Content::Unit(unit), ..rendered })
    }

    /// A digest of all that the unit is made from, except the history of its releases and what its charts look up. It
    /// is the same in every hub process.
    fn digest_of(&self, stages: &[StageOutput], is_whole: bool) -> Digest {
        let recipe = &self.request.recipe;
        let stage = |stage: &StageOutput| match stage {
            StageOutput::Objects(staged) => Value::from_iter(
                staged.objects.iter().map(|manifest| Digest::of(manifest.object.to_string()).to_string()),
            ),
            StageOutput::Chart(chart) => json!(chart.inputs),
        };
        let substitutes = recipe.component.stages.iter().any(|stage| stage.substitute);
        let variables =
            substitutes.then(|| substitute::variables(&self.values.merged, &self.request.cluster["name"]));
        let stages = Vec::from_iter(stages.iter().map(stage));
        let inputs = json!([
            recipe.component,
            recipe.ignored_drift,
            recipe.allows_empty,
            is_whole,
            self.request.platform(),
            variables,
            stages
        ]);
        Digest::of(inputs.to_string())
    }

    fn view(&self) -> View<'w> {
        let reader = if let Access::Through(reader) = &self.request.access { Some(reader) } else { None };
        View::new(reader, &self.request.identity)
    }

    async fn release<'a>(
        &mut self,
        stage: &'a Prepared,
        earlier: &[Released<'_>],
    ) -> anyhow::Result<Released<'a>> {
        let request = self.request;
        let merged = self.values.merged.clone();
        let mut runner = Runner {
            stage,
            request,
            view: self.view(),
            apis: request.apis.to_vec(),
            pool: Default::default(),
            is_another_chart: false,
            recovers: false,
            renews_until: None,
        };
        runner.add_kinds(stage.chart.kinds.iter().cloned());
        let lens = block_in_place(|| lens_of(earlier, runner.placement()))?;
        let install_inputs = || install_inputs(&request.recipe, &merged);
        let mut releaser =
            Releaser { runner, renderer: self.renderer, lens, install_inputs: &install_inputs };
        let result = Box::pin(releaser.run()).await;
        // Messages may quote what the chart has looked up or generated, so both are remembered for redaction.
        for object in
            releaser.runner.view.everything().filter(|object| result.is_err() || object["kind"] == "Secret")
        {
            self.values.remember_content(object);
            if self.renderer.keeps_secrets && object["kind"] == "Secret" {
                self.values.remember_secret(&object["data"]);
            }
        }
        // A preview shows what the cluster has generated, so it must mask that too.
        let is_from_a_cluster = self.renderer.keeps_secrets && matches!(request.access, Access::Through(_));
        let remember = if is_from_a_cluster { Values::remember_secret } else { Values::remember };
        for text in releaser.runner.pool.values.iter().flat_map(|value| value.texts()) {
            remember(&mut self.values, &text.into());
        }
        result.map(|(past, revision)| Released::Chart { stage, past: past.into(), revision: revision.into() })
    }

    /// Builds the unit. Clusters whose charts have all come out alike share one cached result.
    async fn build_unit(
        &self,
        content: Digest,
        released: &[Released<'_>],
        is_whole: bool,
    ) -> anyhow::Result<Built> {
        let build = async {
            let mut stages = Vec::new();
            for (index, (released, stage)) in
                released.iter().zip(&self.request.recipe.component.stages).enumerate()
            {
                let mut staged = block_in_place(|| released.staged())?;
                if let Released::Chart { .. } = released {
                    staged = self.finish(stage, staged).await.with_context(|| stage_title(stage, index))?;
                }
                stages.push(staged);
            }
            let built = block_in_place(|| clauses::unit(self.request, stages, is_whole, self.renderer))?;
            let bytes = built.unit.bytes();
            Ok((built, bytes))
        };
        let mut key = content;
        for released in released {
            match released {
                Released::Plain(_) => {}
                Released::Chart { revision, .. } if matches!(revision.objects, Objects::Shared(_)) => {
                    key = Digest::of_parts([key.as_bytes(), revision.record.output.as_bytes()]);
                }
                Released::Chart { .. } => return build.await.map(|(built, _)| built),
            }
        }
        Ok(Built::clone(&*self.renderer.units.get(key, build).await?))
    }
}

impl Released<'_> {
    fn staged(&self) -> anyhow::Result<Staged> {
        match self {
            Self::Plain(staged) => Ok(Staged::clone(staged)),
            Self::Chart { stage, revision, .. } => revision.objects.staged(stage),
        }
    }
}

/// Makes a lens that shows the objects of earlier stages to a chart's lookups, as those stages are applied before the
/// chart is.
fn lens_of(earlier: &[Released<'_>], placement: Placement<'_>) -> anyhow::Result<Lens> {
    let mut lens = Lens::default();
    for stage in earlier {
        let mut staged = stage.staged()?;
        for manifest in &mut staged.objects {
            clauses::clean(&mut manifest.object)?;
        }
        let output = Output::new(staged, placement);
        lens.coming.extend(output.objects().map(|(_, address, object)| (address.key(), object.clone())));
    }
    Ok(lens)
}

fn has_namesakes(unit: &Unit) -> bool {
    unit.clauses().flat_map(|clause| &clause.handling).any(|handling| !handling.namesakes.is_empty())
}
