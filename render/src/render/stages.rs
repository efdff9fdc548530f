//! Runs a component's stages in their order, and makes one unit of their objects.

use anyhow::Context;
use serde_json::{Value, json};
use spokesync_api::Stage;
use spokesync_runtime::abbreviate;
use tokio::task::block_in_place;

use super::{
    Access, Content, Outcome, Rendered, Request, StageOutput, Wait, Work, ciphertext,
    clauses::{self, Staged},
    jinja, kustomize, stage_name, stage_title, substitute,
};
use crate::yaml::Object;

impl Work<'_> {
    pub(super) async fn run(&mut self) -> anyhow::Result<Rendered> {
        let Request { recipe, access, .. } = self.request;
        let lacks_a_chart = self.request.runs_tests && !recipe.has_chart();
        anyhow::ensure!(!lacks_a_chart, "a helmTest check is to test this component, which has no chart");
        let mut context = self.context();
        if let Some(variables) = context.as_object_mut() {
            variables.remove("outputs");
        }
        block_in_place(|| self.values.gather(recipe, context))?;
        let mut stages = Vec::new();
        let mut wait = None;
        for (index, stage) in recipe.component.stages.iter().enumerate() {
            let title = stage_title(stage, index);
            match self.stage(stage).await.with_context(|| title.clone())? {
                Outcome::Objects(mut staged) => {
                    self.decrypt_entries(stage.source_ref.as_ref(), &mut staged.objects)
                        .await
                        .context(title.clone())?;
                    let staged = self.finish(stage, staged).await.context(title)?;
                    stages.push(StageOutput::Objects(staged))
                }
                Outcome::Chart(chart) => stages.push(StageOutput::Chart(chart)),
                Outcome::Outputs(outputs) => {
                    self.outputs.insert(stage_name(stage, index), outputs);
                    stages.push(StageOutput::Objects(Staged::default()));
                }
                Outcome::Wait(cause) => {
                    wait = Some((title, cause.redacted(&mut self.values)));
                    break;
                }
            }
        }
        let mut rendered = match access {
            // Nothing is sent until the component has been rendered again with the lookup's answer.
            Access::Through(_) if matches!(wait, Some((_, Wait::Unread))) => Rendered::default(),
            _ if recipe.has_chart() => Box::pin(self.release_charts(&stages, wait.is_none())).await?,
            _ => {
                let plain =
                    |stage| if let StageOutput::Objects(staged) = stage { Some(staged) } else { None };
                let stages = stages.into_iter().filter_map(plain).collect();
                let built =
                    block_in_place(|| clauses::unit(self.request, stages, wait.is_none(), self.renderer))?;
                self.warnings.extend(built.warnings);
                Rendered { content: Content::Unit(built.unit), ..Rendered::default() }
            }
        };
        rendered.status = block_in_place(|| self.status());
        if let Some(unit) = rendered.unit() {
            (rendered.confidential, rendered.secret_values) =
                block_in_place(|| self.values.secrets.holders(unit))?;
        }
        if self.renderer.keeps_secrets {
            rendered.secrets = self.values.secrets.clone();
        }
        let warnings =
            self.warnings.iter().chain(rendered.rendition.iter().flat_map(|rendition| &rendition.warnings));
        Ok(Rendered {
            warnings: warnings
                .take(10)
                .map(|warning| abbreviate(&self.values.redact(warning.clone()), 300))
                .collect(),
            lookups: std::mem::take(&mut self.lookups),
            wait,
            ..rendered
        })
    }

    /// The variables that templates see.
    pub(super) fn context(&self) -> Value {
        let Request { recipe, cluster, .. } = self.request;
        let component = json!({"name": recipe.component.name, "namespace": recipe.namespace()});
        let mut context = json!({
            "values": self.values.merged, "cluster": cluster, "component": component, "owner": recipe.owner, "outputs": self.outputs,
        });
        if !recipe.plural.is_empty() && context.get(&recipe.plural).is_none() {
            context[&recipe.plural] = json!(recipe.owner);
        }
        context
    }

    async fn stage(&mut self, stage: &Stage) -> anyhow::Result<Outcome> {
        let recipe = &self.request.recipe;
        let plain = |objects| Staged { objects, ..Staged::default() };
        Ok(Outcome::Objects(match stage {
            Stage { get: Some(get), .. } => return block_in_place(|| self.get(get)),
            Stage { grpc: Some(grpc), .. } => {
                return self.expand(grpc).await.with_context(|| format!("expander {}", grpc.expander));
            }
            Stage { helm: Some(helm), .. } => {
                return Ok(Outcome::Chart(self.prepare_chart(stage, helm).await?.into()));
            }
            Stage { kustomize: Some(kustomize), .. } => plain(self.kustomize(stage, kustomize).await?),
            Stage { jinja: Some(files), .. } => {
                plain(block_in_place(|| jinja::stage(recipe, stage, files, &self.context()))?)
            }
            _ => plain(self.manifests(stage).await?),
        }))
    }

    /// Applies a stage's patches and variable substitution to its objects, and refuses any that SOPS has encrypted.
    pub(super) async fn finish(&self, stage: &Stage, mut staged: Staged) -> anyhow::Result<Staged> {
        let objects = &mut staged.objects;
        if !stage.patches.is_empty() && !objects.is_empty() {
            let patched = self.patch(objects, &stage.patches).await.context("patches")?;
            staged
                .warnings
                .extend(block_in_place(|| kustomize::idle_patches(&stage.patches, objects, &patched)));
            *objects = patched;
        }
        if stage.substitute {
            let variables = substitute::variables(&self.values.merged, &self.request.cluster["name"]);
            let expand = |Object { place, object }: &mut Object| {
                substitute::expand(object, &variables).with_context(|| place.clone())
            };
            block_in_place(|| objects.iter_mut().try_for_each(expand))?;
        }
        if !self.renderer.passes_ciphertext {
            block_in_place(|| ciphertext::refuse(objects))?;
        }
        Ok(staged)
    }
}
