//! Which render a component needs for one cluster, and what has come of it.

use std::{collections::BTreeMap, sync::Arc};

use prost::Message;
use serde_json::{Value, json};
use spokesync_api::{Reason, UnitState, names::annotation};
use spokesync_proto::{
    Digest, RELEASE_PROTOCOL_VERSION,
    wire::{Answer, Holding},
};
use spokesync_render::render::{Access, Content, Question, Reader, Rendered, Request, Wait};

use super::{Lookups, Part, Renders, Situation, key, part::Choice, route::Platform};
use crate::status::outlook::Outlook;

/// The work that sites ask for, and share.
#[derive(Default)]
pub struct Workbench {
    pub renders: Renders,
    pub lookups: Lookups,
}

/// Stands for the inputs of a render, and for that render.
pub type Slot = (Digest, Digest);

/// One component on the cluster.
pub struct Draft<'a> {
    pub choice: Result<Choice<'a>, Outlook>,
    pub slot: Option<Slot>,
    pub result: Result<&'a Rendered, Outlook>,
    pub questions: Vec<Arc<Question>>,
    /// See `Candidate::may_lack_an_object`.
    pub may_lack_an_object: bool,
}

pub fn waiting(rendered: &Rendered) -> Option<Outlook> {
    rendered.wait.as_ref().map(|(stage, wait)| match wait {
        Wait::Unread => Outlook::pending(Reason::Reading, format!("{stage}: its object has yet to be read")),
        Wait::Absent(cause) | Wait::Later(cause) => {
            Outlook::pending(Reason::WaitingForValues, format!("{stage}: {cause}"))
        }
    })
}

impl Situation<'_> {
    pub(super) fn draft<'a>(
        &self,
        part: &Part,
        choice: Result<Choice<'a>, Outlook>,
        slot: Option<Slot>,
        renders: &'a Renders,
    ) -> Draft<'a> {
        let rendered = choice.as_ref().map_err(Outlook::clone).and_then(|_| {
            let result = slot.and_then(|(_, slot)| renders.result(slot));
            let result = result.ok_or_else(|| Outlook::pending(Reason::Rendering, "it is being rendered"))?;
            result.as_ref().map_err(|failure| match failure.reason.clone() {
                Reason::Unreachable => Outlook::pending(Reason::Reading, &failure.message),
                reason => Outlook::failed(reason, &failure.message),
            })
        });
        // A failure can come from an answer, and end with the next.
        let earlier =
            || self.earlier_line(&part.id).filter(|_| slot.is_some()).map(|line| line.questions.clone());
        let questions = rendered.as_ref().ok().map(|rendered| rendered.questions.clone()).or_else(earlier);
        // With nothing to add, a hold is better than a part: the agent goes on repairing all that it has.
        let result = rendered.and_then(|rendered| {
            let obstacle = waiting(rendered)
                .filter(|wait| wait.reason == Reason::Reading || rendered.object_count() == 0);
            obstacle.map_or(Ok(rendered), Err)
        });
        let failure = slot.and_then(|(_, slot)| renders.result(slot)?.as_ref().err());
        let may_lack_an_object = choice.as_ref().is_ok_and(|choice| choice.recipe.has_chart())
            && failure.is_some_and(|failure| failure.is_transient && failure.reason != Reason::Unreachable);
        Draft { choice, slot, result, may_lack_an_object, questions: questions.unwrap_or_default() }
    }

    pub(super) fn speaks(&self, protocol_version: u32) -> bool {
        self.member.holdings.is_none() || self.member.agent.protocol_version >= protocol_version
    }

    pub(super) fn holding(&self, part: &Part) -> Option<&Holding> {
        self.member.holdings.as_ref()?.get(&part.id)
    }

    pub(super) fn choose<'p>(&self, part: &'p Part) -> Result<Choice<'p>, Outlook> {
        part.recipe.as_ref().map_err(Outlook::clone)?;
        let unheard =
            || Outlook::pending(Reason::Rendering, "the cluster has yet to say which kinds it serves");
        let ((_, apis), facts) =
            self.member.apis.as_ref().zip(self.member.facts.as_ref()).ok_or_else(unheard)?;
        let permits = |name: &str| {
            part.lender.as_ref().is_none_or(|lender| {
                self.packages
                    .get(&key(lender, name))
                    .is_some_and(|package| self.pass.covers_package(&package.labels))
            })
        };
        part.choose(
            self.holding(part),
            Platform { kubernetes_version: &facts.server_version, apis, permits: &permits },
        )
    }

    /// With `looks_again`, a chart is rendered anew.
    pub(super) fn claim(
        &self,
        part: &Part,
        choice: &Result<Choice<'_>, Outlook>,
        looks_again: bool,
        Workbench { renders, lookups }: &mut Workbench,
    ) -> Option<Slot> {
        // A fetch mostly brings the same again, so the render is not given up for it.
        if part.recipe.as_ref().is_err_and(|obstacle| obstacle.state == UnitState::Pending) {
            return self.earlier_line(&part.id)?.slot;
        }
        let (Choice { recipe, digest: recipe_digest, .. }, (apis_digest, apis), facts) =
            (choice.as_ref().ok()?, self.member.apis.as_ref()?, self.member.facts.as_ref()?);
        let context = || {
            // Removals wait for renders, so one that a confirmation started would undo that.
            let is_the_hubs = |key: &str| {
                [annotation::CONFIRM, annotation::LENT_LABELS, annotation::FIRST_JOIN].contains(&key)
            };
            let annotations =
                BTreeMap::from_iter(self.annotations.iter().filter(|(key, _)| !is_the_hubs(key)));
            json!({
                "name": self.cluster, "labels": self.labels, "annotations": annotations,
                "kubernetesVersion": facts.server_version, "platform": facts.server_platform,
            })
        };
        let context = if recipe.reads_the_cluster() { context() } else { Value::Null };
        let asks = recipe.has_chart() && self.speaks(RELEASE_PROTOCOL_VERSION);
        let addressee = if asks { json!([self.cluster, self.member.join_id]) } else { Value::Null };
        let questions = self.earlier_line(&part.id).into_iter().flat_map(|line| &line.questions);
        let answers = BTreeMap::from_iter(questions.filter_map(|question| {
            Some((question.digest, lookups.finding(self.cluster, question)?.clone()))
        }));
        let encoded = answers
            .iter()
            .map(|(question, finding)| Answer { id: question.to_wire(), finding: Some(finding.clone()) });
        let identity =
            if context.is_null() && !asks { String::new() } else { self.plan.identity(&self.pass) };
        let inputs = Digest::of_parts([
            &Vec::from_iter(encoded.flat_map(|answer| answer.encode_length_delimited_to_vec())),
            identity.as_bytes(),
            recipe_digest.as_bytes(),
            apis_digest.as_bytes(),
            facts.server_version.as_bytes(),
            context.to_string().as_bytes(),
            addressee.to_string().as_bytes(),
        ]);
        let holding = self
            .member
            .holdings
            .as_ref()
            .map(|holdings| holdings.get(&part.id).filter(|_| recipe.has_chart()));
        let mut holding = holding.map(|holding| holding.cloned().unwrap_or_default());
        // A dry run needs the objects themselves.
        holding.iter_mut().filter(|_| self.plan.spec.dry_run).for_each(|holding| holding.rendition = None);
        // What the cluster has counts only when the inputs change, so that becoming ready renders nothing.
        let earlier =
            self.earlier_line(&part.id).and_then(|line| line.slot).filter(|(earlier, _)| *earlier == inputs);
        let still_holds = |(_, slot): &Slot| match renders.result(*slot) {
            Some(Ok(Rendered { content: Content::OnTheCluster, rendition, .. })) => {
                holding.as_ref().is_none_or(|holding| holding.rendition == *rendition)
            }
            _ => !(looks_again && asks),
        };
        if let Some(kept) = earlier.filter(still_holds) {
            return Some(kept);
        }
        let Holding { has_been_ready, install_inputs, rendition, .. } = holding?;
        let install_inputs = if has_been_ready { install_inputs } else { Default::default() };
        let holding = Holding { has_been_ready, install_inputs, rendition, ..Holding::default() };
        let replaced = earlier.map(|(_, slot)| slot).unwrap_or_default();
        let slot = Digest::of_parts([inputs.as_bytes(), &holding.encode_to_vec(), replaced.as_bytes()]);
        let unsent = renders.result(replaced).and_then(|result| result.as_ref().ok());
        let unsent = unsent.map(|rendered| rendered.releases.clone()).unwrap_or_default();
        let request = || Request {
            unsent,
            recipe: Arc::clone(recipe),
            cluster: context,
            kubernetes_version: facts.server_version.clone(),
            apis: apis.clone(),
            identity,
            answers,
            access: if asks { Access::Through(Reader::default()) } else { Access::TooOld },
            unit: part.id.to_string(),
            holding,
            attempt: self.plan.attempt.clone(),
            regenerate_at: self.plan.regenerate_at(),
        };
        renders.claim(&self.plan.key, self.cluster, slot, request);
        Some((inputs, slot))
    }
}
