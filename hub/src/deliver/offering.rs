//! What a cluster is offered of a Delivery that selects it: each component's render, or a hold and its reason.

use std::{collections::BTreeMap, sync::Arc};

use prost::Message;
use serde_json::{Value, json};
use spokesync_api::{UnitState, names::annotation};
use spokesync_proto::{
    DELIVERY_PROTOCOL_VERSION, Digest, Directive, PLATFORM_PROTOCOL_VERSION, Reserved,
    wire::{Answer, Holding, Terms, unit_report::Reversion},
};
use spokesync_render::render::{History, Question, Rendered, Request, Wait};

use super::{
    Line, Lookups, Origin, Part, Renders, Site, Situation, Target,
    gate::{self, Candidate, Decision},
    key,
    part::Choice,
    route::Platform,
    site::hold,
};
use crate::{
    fleet::Link,
    rollout::joint_digest,
    status::outlook::{Outlook, REMOVAL_WAITS},
};

/// A `get` stage has yet to hear whether its object is there.
pub const READING: &str = "Reading";
pub const WAITING_FOR_VALUES: &str = "WaitingForValues";

/// The work that sites ask for, and share.
#[derive(Default)]
pub struct Workbench {
    pub renders: Renders,
    pub lookups: Lookups,
}

/// Stands for the inputs of a render, and for that render.
type Slot = (Digest, Digest);

/// One component on the cluster.
struct Draft<'a> {
    choice: Result<Choice<'a>, Outlook>,
    slot: Option<Slot>,
    result: Result<&'a Rendered, Outlook>,
    questions: Vec<Arc<Question>>,
}

fn waiting(rendered: &Rendered) -> Option<Outlook> {
    rendered.wait.as_ref().map(|(stage, wait)| match wait {
        Wait::Unread => Outlook::pending(READING, format!("stage {stage}: its object has yet to be read")),
        Wait::Absent(cause) | Wait::Later(cause) => {
            Outlook::pending(WAITING_FOR_VALUES, format!("stage {stage}: {cause}"))
        }
    })
}

impl Situation<'_> {
    fn draft<'a>(
        &self,
        part: &Part,
        choice: Result<Choice<'a>, Outlook>,
        slot: Option<Slot>,
        renders: &'a Renders,
    ) -> Draft<'a> {
        let rendered = choice.as_ref().map_err(Outlook::clone).and_then(|_| {
            let result = slot.and_then(|(_, slot)| renders.result(slot));
            let result = result.ok_or_else(|| Outlook::pending("Rendering", "it is being rendered"))?;
            result.as_ref().map_err(|failure| Outlook::failed(failure.reason, &failure.message))
        });
        // A failure can come from an answer, and end with the next.
        let earlier =
            || self.earlier_line(&part.id).filter(|_| slot.is_some()).map(|line| line.questions.clone());
        let questions = rendered.as_ref().ok().map(|rendered| rendered.questions.clone()).or_else(earlier);
        // With nothing to add, a hold is better than a part: the agent goes on repairing all that it has.
        let result = rendered.and_then(|rendered| {
            let obstacle =
                waiting(rendered).filter(|wait| wait.reason == READING || rendered.unit.object_count() == 0);
            obstacle.map_or(Ok(rendered), Err)
        });
        Draft { choice, slot, result, questions: questions.unwrap_or_default() }
    }

    pub(super) fn deliver(&self, site: &mut Site, bench: &mut Workbench) {
        let (plan, member) = (self.plan, self.member);
        let components = || plan.parts.iter().zip(&plan.spec.components);
        let claims = Vec::from_iter(components().map(|(part, component)| {
            let choice = self.choose(part);
            let slot = (!component.suspend).then(|| self.claim(part, &choice, bench)).flatten();
            (part, choice, slot)
        }));
        let drafts = Vec::from_iter(
            claims.into_iter().map(|(part, choice, slot)| self.draft(part, choice, slot, &bench.renders)),
        );
        let ids = Vec::from_iter(
            plan.parts
                .iter()
                .map(|part| if plan.spec.dry_run { part.id.rehearsal() } else { part.id.clone() }),
        );
        let candidates =
            Vec::from_iter(components().zip(&drafts).zip(&ids).map(|(((_, spec), draft), id)| Candidate {
                spec,
                target: draft.result.clone().map(|rendered| rendered.unit.digest()),
                report: member.units.get(id),
                is_en_route: draft.choice.as_ref().is_ok_and(|choice| choice.is_en_route)
                    || draft.result.as_ref().is_ok_and(|rendered| rendered.wait.is_some()),
            }));
        let decisions = gate::decide(&plan.spec, &candidates, self.unmet, site.is_connected);
        site.is_ready = decisions.iter().all(|decision| decision.is_ready);
        site.is_en_route = candidates.iter().any(|candidate| candidate.is_en_route)
            || drafts.iter().any(|draft| !draft.questions.is_empty());
        site.target = self.target(&candidates, &decisions);
        let passage = self.clearance.map(|clearance| clearance.passage(self.cluster, site.target.digest()));

        for (index, ((part, component), Decision { is_released, outlook, .. })) in
            components().zip(decisions).enumerate()
        {
            let (draft, candidate) = (&drafts[index], &candidates[index]);
            let ask = |question: &Arc<Question>| {
                bench.lookups.ask((plan.key.clone(), self.cluster.clone()), question)
            };
            let lookups = draft.questions.iter().filter_map(ask).collect();
            let terms =
                Terms { rehearsal: plan.spec.dry_run, lookups, ..plan.terms(&self.pass, component.suspend) };
            let directive = if component.suspend {
                hold().on(plan.awaiting(part, true, terms))
            } else {
                self.directive(part, draft, is_released, terms)
            };
            let (report, target) = (candidate.report, candidate.target.as_ref().ok());
            let (passage, confirmation) = (
                passage.filter(|_| !component.suspend),
                report.filter(|report| Some(&report.digest) == target),
            );
            let directive =
                Directive { staging: passage.map(|passage| passage.staging(confirmation)), ..directive };
            let in_rollout = passage.filter(|_| target.is_some() && self.unmet.is_none());
            let outlook = in_rollout
                .and_then(|passage| passage.outlook(report, confirmation.is_some()))
                .unwrap_or(outlook);
            // An agent that has been downgraded must keep what its successor applied.
            let (id, directive) = if self.speaks(self.least_protocol()) {
                (&ids[index], directive)
            } else {
                (&part.id, hold())
            };
            site.directives.insert(id.clone(), directive);
            let wait = draft.result.as_ref().ok().and_then(|rendered| waiting(rendered));
            let outlook = match (outlook.state, &part.fetch_failure, wait) {
                (UnitState::Failed, ..) => outlook,
                (_, Some(failure), _) if !component.suspend => failure.clone(),
                (state, _, Some(wait)) if state == UnitState::Ready || outlook.reason == "Applying" => wait,
                (UnitState::Ready, ..) if plan.spec.dry_run => {
                    Outlook::pending("DryRunPassed", "the cluster would accept it")
                }
                (UnitState::Ready, ..) if candidate.is_en_route => Outlook::new(
                    UnitState::Progressing,
                    "Applying",
                    "it is ready for the next version on its way",
                ),
                (UnitState::Ready, ..) => match self.holding(part).map(|holding| &holding.obstacle) {
                    Some(obstacle) if !obstacle.is_empty() => {
                        Outlook::new(UnitState::Ready, REMOVAL_WAITS, obstacle)
                    }
                    _ => outlook,
                },
                _ => outlook,
            };
            site.lines.push(self.line(part, draft, outlook));
        }
        match plan.spec.dry_run {
            true => site.directives.extend(self.present_units().into_iter().map(|id| (id, hold()))),
            false => self.remove_the_rest(site),
        }
    }

    fn directive(&self, part: &Part, draft: &Draft<'_>, is_released: bool, terms: Terms) -> Directive {
        let awaiting = |terms, may_last| self.plan.awaiting(part, may_last, terms);
        match (&draft.result, &draft.choice) {
            (Ok(rendered), Ok(choice)) if is_released => {
                let terms =
                    Terms { content: Some(self.plan.content_terms(part, *choice, rendered)), ..terms };
                Directive::set(rendered.unit.clone()).on(if rendered.wait.is_some() {
                    awaiting(terms, true)
                } else {
                    terms
                })
            }
            // A reservation binds all owners, which a tenant's word must not.
            (Ok(rendered), _) if rendered.wait.is_some() || !terms.identity.is_empty() => {
                hold().on(awaiting(terms, true))
            }
            (Ok(rendered), _) => {
                let objects = rendered.unit.clauses().map(|clause| clause.key().clone()).collect();
                Directive::hold(Reserved { objects, resources: Vec::new() }).on(terms)
            }
            (Err(obstacle), _) => hold().on(awaiting(
                terms,
                obstacle.state == UnitState::Failed || obstacle.reason == WAITING_FOR_VALUES,
            )),
        }
    }

    fn target(&self, candidates: &[Candidate<'_>], decisions: &[Decision]) -> Target {
        let active = candidates.iter().zip(decisions).filter(|(candidate, _)| !candidate.spec.suspend);
        // What awaits a kind or a value from a sibling can be rendered only once that has had the cluster's turn.
        let targets = active.map(|(own, decision)| match &own.target {
            Err(obstacle)
                if gate::lacks_a_kind(obstacle)
                    && decision.outlook.state != UnitState::Failed
                    && !own.spec.depends_on.is_empty()
                    || obstacle.reason == WAITING_FOR_VALUES && candidates.len() > 1 =>
            {
                Ok(Digest::of("awaited"))
            }
            target => target.as_ref().copied(),
        });
        let is_away = self.member.link != Link::Connected;
        match targets.clone().filter_map(Result::err).min_by_key(|obstacle| obstacle.state) {
            None => Target::Known(joint_digest(targets.flatten())),
            Some(obstacle)
                if obstacle.state == UnitState::Failed || obstacle.reason == WAITING_FOR_VALUES =>
            {
                Target::Failed
            }
            Some(obstacle) if self.member.facts.is_none() || is_away && obstacle.reason == READING => {
                Target::AwaitsFacts
            }
            Some(_) => Target::Pending,
        }
    }

    fn line(&self, part: &Part, draft: &Draft<'_>, mut outlook: Outlook) -> Line {
        let (choice, rendered) = (draft.choice.as_ref().ok(), draft.result.as_deref().ok());
        let origin = choice.and_then(|choice| choice.release).map_or(&part.origin, |release| &release.origin);
        let digest = rendered.map(|rendered| rendered.unit.digest());
        let report = self.member.units.get(&part.id);
        let is_confirmed = report.is_some_and(|report| Some(report.digest) == digest);
        let is_reverted = report.is_some_and(|report| report.reversion == Reversion::Done);
        let salted =
            digest.map(|digest| Digest::of_parts([digest.as_bytes(), self.salt.as_bytes()]).to_string());
        if choice.is_some_and(|choice| choice.is_en_route) {
            outlook.message +=
                &format!(" (at version {}, on its way to {})", origin.revision, part.origin.revision);
        }
        Line {
            origin: Origin { digest: salted.unwrap_or_default(), ..origin.clone() },
            digest,
            objects: rendered.map_or(0, |rendered| rendered.unit.object_count()),
            running_revision: is_confirmed
                .then(|| origin.revision.clone())
                .or_else(|| Some(self.holding(part)?.package.split_once(' ')?.1.into()))
                .or_else(|| self.earlier_line(&part.id).filter(|_| !is_reverted)?.running_revision.clone()),
            slot: draft.slot,
            questions: draft.questions.clone(),
            ..Line::new(part.id.clone(), outlook)
        }
    }

    fn speaks(&self, protocol_version: u32) -> bool {
        self.member.holdings.is_none() || self.member.agent.protocol_version >= protocol_version
    }

    fn holding(&self, part: &Part) -> Option<&Holding> {
        self.member.holdings.as_ref()?.get(&part.id)
    }

    /// An older agent would write a tenant's objects with its own rights.
    fn least_protocol(&self) -> u32 {
        if self.plan.identity(&self.pass).is_empty() {
            DELIVERY_PROTOCOL_VERSION
        } else {
            PLATFORM_PROTOCOL_VERSION
        }
    }

    fn choose<'p>(&self, part: &'p Part) -> Result<Choice<'p>, Outlook> {
        let is_fed = part
            .recipe
            .iter()
            .flat_map(|(recipe, _)| &recipe.component.stages)
            .any(|stage| stage.get.is_some() || stage.grpc.is_some());
        if !self.speaks(if part.route.is_some() || is_fed {
            PLATFORM_PROTOCOL_VERSION
        } else {
            self.least_protocol()
        }) {
            return Err(Outlook::failed(
                "Incompatible",
                "the cluster's agent is too old for it; upgrade that",
            ));
        }
        part.recipe.as_ref().map_err(Outlook::clone)?;
        let unheard = || Outlook::pending("Rendering", "the cluster has yet to say which kinds it serves");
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

    fn claim(
        &self,
        part: &Part,
        choice: &Result<Choice<'_>, Outlook>,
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
            let annotations =
                BTreeMap::from_iter(self.annotations.iter().filter(|(key, _)| *key != annotation::CONFIRM));
            json!({
                "name": self.cluster, "labels": self.labels, "annotations": annotations,
                "kubernetesVersion": facts.server_version, "platform": facts.server_platform,
            })
        };
        let is_shared = !recipe.reads_the_cluster() && !self.plan.volatile.contains(recipe_digest);
        let context = if is_shared { Value::Null } else { context() };
        let questions = self.earlier_line(&part.id).into_iter().flat_map(|line| &line.questions);
        let answers = BTreeMap::from_iter(questions.filter_map(|question| {
            Some((question.digest, lookups.finding(self.cluster, question)?.clone()))
        }));
        let encoded = answers
            .iter()
            .map(|(question, finding)| Answer { id: question.to_wire(), finding: Some(finding.clone()) });
        let identity = if is_shared { String::new() } else { self.plan.identity(&self.pass) };
        let inputs = Digest::of_parts([
            &Vec::from_iter(encoded.flat_map(|answer| answer.encode_length_delimited_to_vec())),
            identity.as_bytes(),
            recipe_digest.as_bytes(),
            apis_digest.as_bytes(),
            facts.server_version.as_bytes(),
            context.to_string().as_bytes(),
        ]);
        // Its history counts only when its inputs change, so that becoming ready renders nothing.
        if let Some(kept) =
            self.earlier_line(&part.id).and_then(|line| line.slot).filter(|(earlier, _)| *earlier == inputs)
        {
            return Some(kept);
        }
        let holding = self.member.holdings.as_ref()?.get(&part.id).filter(|holding| holding.has_been_ready);
        let history = holding.map_or(History::NeverReady, |holding| {
            History::Ready(Digest::from_wire(&holding.install_inputs))
        });
        let slot = Digest::of_parts([
            inputs.as_bytes(),
            &[holding.is_some().into()],
            holding.map_or(&[], |holding| &holding.install_inputs),
        ]);
        let request = || Request {
            recipe: Arc::clone(recipe),
            cluster: context,
            kubernetes_version: facts.server_version.clone(),
            apis: apis.clone(),
            history,
            identity,
            answers,
        };
        renders.claim(&self.plan.key, self.cluster, slot, is_shared.then_some(*recipe_digest), request);
        Some((inputs, slot))
    }
}
