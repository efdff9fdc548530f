//! What a cluster is offered of a Delivery that selects it: each component's render, or a hold and its reason.

use std::sync::Arc;

use jiff::Timestamp;
use spokesync_api::{Adoption, Reason, UnitState};
use spokesync_proto::{
    DEPARTURE_PROTOCOL_VERSION, Digest, Directive, Reserved, UnitId,
    wire::{Expiry, Terms},
};
use spokesync_render::render::{Question, Rendered};

use super::{
    Line, Origin, Part, Site, Situation, Target,
    drafting::{Draft, Slot, Workbench, waiting},
    order::{self, Candidate, Decision},
    site::{Timing, hold},
};
use crate::{
    fleet::{Link, UnitReport},
    rollout::joint_digest,
    status::outlook::Outlook,
};

fn inputs_of(slot: Option<Slot>) -> Option<Digest> {
    slot.map(|(inputs, _)| inputs)
}

impl Situation<'_> {
    pub(super) fn deliver(&self, site: &mut Site, bench: &mut Workbench) {
        let mut again = site.clone();
        self.offer(site, bench, &[]);
        let was_early = |line: &&Line| {
            line.timing == Timing::Repeated
                && self.earlier_line(&line.id).is_some_and(|earlier| earlier.timing == Timing::Early)
        };
        let due = Vec::from_iter(site.lines.iter().filter(was_early).map(|line| line.id.clone()));
        if !due.is_empty() {
            self.offer(&mut again, bench, &due);
            let known = |slot: &Digest| {
                again.slots().chain(self.earlier.into_iter().flat_map(Site::slots)).any(|own| own == *slot)
            };
            site.slots()
                .filter(|slot| !known(slot))
                .for_each(|slot| bench.renders.release(slot, self.cluster));
            *site = again;
        }
    }

    /// `due` are the units whose charts must read from the cluster again.
    fn offer(&self, site: &mut Site, bench: &mut Workbench, due: &[UnitId]) {
        let (plan, member) = (self.plan, self.member);
        let components = || plan.parts.iter().zip(&plan.spec.components);
        let claims = Vec::from_iter(components().map(|(part, component)| {
            let choice = self.choose(part);
            let slot = (!component.suspend)
                .then(|| self.claim(part, &choice, due.contains(&part.id), bench))
                .flatten();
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
                target: draft.result.clone().map(Rendered::digest),
                report: member.units.get(id),
                may_lack_an_object: draft.may_lack_an_object,
                is_en_route: draft.choice.as_ref().is_ok_and(|choice| choice.is_en_route)
                    || draft.result.as_ref().is_ok_and(|rendered| rendered.wait.is_some()),
            }));
        let mut decisions = order::decide(&plan.spec, &candidates, self.unmet, site.is_connected);
        for (decision, candidate) in decisions.iter_mut().zip(&candidates).filter(|_| !plan.has_finalizer) {
            if decision.is_released && candidate.confirmation().is_none() {
                decision.is_released = false;
                decision.outlook =
                    Outlook::pending(Reason::Loading, "the hub has yet to store its finalizer");
            }
        }
        let mut active = candidates
            .iter()
            .zip(&plan.parts)
            .filter(|(candidate, _)| !candidate.spec.suspend && !plan.spec.dry_run);
        site.is_being_rendered = active.any(|(candidate, part)| {
            part.is_loading || candidate.target.as_ref().is_err_and(Outlook::is_brief)
        });
        site.is_removing =
            candidates.iter().filter_map(Candidate::confirmation).any(|report| report.removing);
        site.is_ready = decisions.iter().all(|decision| decision.is_ready);
        site.is_en_route = candidates.iter().any(|candidate| candidate.is_en_route)
            || drafts.iter().any(|draft| !draft.questions.is_empty())
            || drafts.iter().zip(&decisions).any(|(draft, decision)| {
                decision.awaits_a_dependency
                    && draft.result.as_ref().is_ok_and(|rendered| rendered.is_of_its_cluster)
            });
        site.target = self.target(&candidates, &decisions);
        let passage = self.clearance.map(|clearance| clearance.passage(self.cluster, site.target.digest()));

        for (index, ((part, component), Decision { is_released, outlook, awaits_a_dependency, .. })) in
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
            site.directives.insert(ids[index].clone(), directive);
            let wait = draft.result.as_ref().ok().and_then(|rendered| waiting(rendered));
            let outlook = match (outlook.state, &part.fetch_trouble, wait) {
                (UnitState::Failed, ..) => outlook,
                (_, Some(trouble), _) if !component.suspend => trouble.clone(),
                (state, _, Some(wait)) if state == UnitState::Ready || outlook.reason == Reason::Applying => {
                    wait
                }
                (UnitState::Ready, ..) if plan.spec.dry_run => {
                    Outlook::pending(Reason::DryRunPassed, "the cluster would accept it")
                }
                (UnitState::Ready, ..) if candidate.is_en_route => Outlook::new(
                    UnitState::Progressing,
                    Reason::Applying,
                    "it is ready for the next version on its way",
                ),
                (UnitState::Ready, ..) => match self.holding(part).map(|holding| &holding.obstacle) {
                    Some(obstacle) if !obstacle.is_empty() => {
                        Outlook::new(UnitState::Ready, Reason::RemovalWaits, obstacle)
                    }
                    _ => outlook,
                },
                _ => outlook,
            };
            let expiry = self.holding(part).and_then(|holding| holding.rendition.as_ref()?.expiry.as_ref());
            let outlook = expiry
                .filter(|_| outlook.state == UnitState::Ready)
                .and_then(|expiry| self.warn_of(expiry))
                .unwrap_or(outlook);
            let times = expiry.into_iter().flat_map(|expiry| [expiry.due, expiry.end]);
            site.next_expiry =
                times.filter(|time| *time > self.now.as_second()).chain(site.next_expiry).min();
            // A gate is closed too while some render is under way, which says nothing of the cluster's turn.
            let is_gated = passage.is_some_and(|passage| !passage.is_open()) && confirmation.is_none();
            let is_undecided = passage.is_some() && site.target.digest().is_none();
            let timing = match self
                .earlier_line(&part.id)
                .filter(|earlier| inputs_of(earlier.slot) == inputs_of(draft.slot))
            {
                _ if !draft.choice.as_ref().is_ok_and(|choice| choice.recipe.has_chart()) => Timing::Timely,
                Some(Line { timing: Timing::Repeated, .. }) => Timing::Repeated,
                _ if awaits_a_dependency || is_gated && !is_undecided => Timing::Early,
                Some(Line { timing: Timing::Early, .. }) if is_undecided && draft.result.is_ok() => {
                    Timing::Early
                }
                Some(Line { timing: Timing::Early, .. }) => Timing::Repeated,
                _ => Timing::Timely,
            };
            site.lines.push(Line { timing, ..self.line(part, draft, outlook) });
        }
        match plan.spec.dry_run {
            true => site.directives.extend(self.present_units().into_iter().map(|id| (id, hold()))),
            false => self.remove_the_rest(site, passage),
        }
    }

    fn warn_of(&self, Expiry { place, due, end }: &Expiry) -> Option<Outlook> {
        let (now, time) = (self.now.as_second(), Timestamp::from_second(*end).ok()?);
        let message = |verb| {
            format!(
                "the certificate in {place} {verb} at {time}; `spokesync reconcile` has the chart make a new one"
            )
        };
        if *end <= now {
            Some(Outlook::failed(Reason::CertificateExpired, message("has expired")))
        } else {
            (*due <= now)
                .then(|| Outlook::new(UnitState::Ready, Reason::CertificateExpires, message("expires")))
        }
    }

    fn directive(&self, part: &Part, draft: &Draft<'_>, is_released: bool, terms: Terms) -> Directive {
        let awaiting = |terms, may_last| self.plan.awaiting(part, may_last, terms);
        let rendered = match &draft.result {
            Ok(rendered) => rendered,
            Err(obstacle) => return hold().on(awaiting(terms, !obstacle.is_brief())),
        };
        let terms = if rendered.wait.is_some() || part.is_behind { awaiting(terms, true) } else { terms };
        if let Some(choice) = draft.choice.as_ref().ok().filter(|_| is_released) {
            let terms = Terms { content: Some(self.plan.content_terms(part, *choice, rendered)), ..terms };
            let owns = choice.recipe.component.adoption == Adoption::Own;
            let directive = rendered
                .unit()
                .cloned()
                .map_or_else(|| Directive::confirm(rendered.digest()), Directive::set);
            return Directive { owns, ..directive.on(terms) };
        }
        // A reservation binds all owners, which a tenant's word must not. An older agent would let it.
        let is_a_tenants = !terms.identity.is_empty();
        let terms = if is_a_tenants { awaiting(terms, true) } else { terms };
        let may_reserve =
            rendered.wait.is_none() && (!is_a_tenants || self.speaks(DEPARTURE_PROTOCOL_VERSION));
        let Some(unit) = rendered.unit().filter(|_| may_reserve) else { return hold().on(terms) };
        let objects = unit.clauses().map(|clause| clause.key().clone()).collect();
        Directive::hold(Reserved { objects, resources: Vec::new() })
            .on(Terms { reserves_next: true, ..terms })
    }

    fn target(&self, candidates: &[Candidate<'_>], decisions: &[Decision]) -> Target {
        let active = candidates.iter().zip(decisions).filter(|(candidate, _)| !candidate.spec.suspend);
        // What awaits a kind or a value from a sibling can be rendered only once that has had the cluster's turn.
        let targets = active.map(|(own, decision)| match &own.target {
            Err(obstacle)
                if own.may_need_its_dependency()
                    && decision.outlook.state != UnitState::Failed
                    && !own.spec.depends_on.is_empty()
                    || obstacle.reason == Reason::WaitingForValues && candidates.len() > 1 =>
            {
                Ok(Digest::of("awaited"))
            }
            target => target.as_ref().copied(),
        });
        let is_away = self.member.link != Link::Connected;
        match targets.clone().filter_map(Result::err).min_by_key(|obstacle| obstacle.state) {
            None => Target::Known(joint_digest(targets.flatten())),
            Some(obstacle)
                if obstacle.state == UnitState::Failed || obstacle.reason == Reason::WaitingForValues =>
            {
                Target::Failed
            }
            Some(obstacle)
                if self.member.facts.is_none() || is_away && obstacle.reason == Reason::Reading =>
            {
                Target::AwaitsFacts
            }
            Some(_) => Target::Pending,
        }
    }

    fn line(&self, part: &Part, draft: &Draft<'_>, mut outlook: Outlook) -> Line {
        let (choice, rendered) = (draft.choice.as_ref().ok(), draft.result.as_deref().ok());
        let origin = choice.and_then(|choice| choice.release).map_or(&part.origin, |release| &release.origin);
        let digest = rendered.map(Rendered::digest);
        let report = self.member.units.get(&part.id);
        let is_confirmed = report.is_some_and(|report| Some(report.digest) == digest);
        let reverted_to = report.and_then(UnitReport::reverted_to);
        let salted =
            digest.map(|digest| Digest::of_parts([digest.as_bytes(), self.salt.as_bytes()]).to_string());
        if choice.is_some_and(|choice| choice.is_en_route) {
            outlook.message +=
                &format!(" (at version {}, on its way to {})", origin.revision, part.origin.revision);
        }
        Line {
            origin: Origin { digest: salted.unwrap_or_default(), ..origin.clone() },
            digest,
            objects: rendered.map_or(0, Rendered::object_count),
            running_revision: is_confirmed
                .then(|| origin.revision.clone())
                .or_else(|| Some(self.holding(part)?.package.split_once(' ')?.1.into()))
                .or_else(|| reverted_to.map(String::from))
                .or_else(|| self.earlier_line(&part.id)?.running_revision.clone()),
            slot: draft.slot,
            questions: draft.questions.clone(),
            ..Line::new(part.id.clone(), outlook)
        }
    }
}
