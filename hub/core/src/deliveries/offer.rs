//! What a Delivery offers a cluster that it selects: for each component, the render, or a hold and the reason for it.

use std::{collections::BTreeSet, sync::Arc};

use jiff::Timestamp;
use spokesync_api::{Adoption, Reason, UnitState};
use spokesync_proto::{
    DEPARTURE_PROTOCOL_VERSION, Digest, Directive, Reserved, UnitId,
    wire::{Expiry, Terms},
};
use spokesync_render::render::{LookupRequest, Rendered};

use super::{
    component::CompiledComponent,
    context::ClusterContext,
    lookups::Lookups,
    on_cluster::{ClusterDelivery, ComponentState, RenderKey, Timing},
    order::{OrderCandidate, OrderDecision, decide_order},
    rendering::{Draft, waiting},
    renders::Renders,
};
use crate::{
    model::{Origin, Status, UnitReport, hold},
    rollout::{ClusterGate, Target, fingerprint, joint_digest, number_of},
};

/// One component on its way to the cluster.
struct Offer<'a> {
    draft: &'a Draft<'a>,
    candidate: &'a OrderCandidate<'a>,
    decision: &'a OrderDecision,
    /// The cluster's gate, if the Delivery has a rollout and the component is not suspended.
    gate: Option<ClusterGate<'a>>,
}

impl Offer<'_> {
    /// The cluster's report on the unit, if the report is about the current render.
    fn confirmation(&self) -> Option<&UnitReport> {
        self.candidate.report.filter(|report| self.candidate.target.as_ref() == Ok(&report.digest))
    }
}

impl ClusterContext<'_> {
    pub fn deliver(&self, state: &mut ClusterDelivery, renders: &mut Renders, lookups: &mut Lookups) {
        let mut again = state.clone();
        self.offer(state, renders, lookups, &[]);
        // A chart that was rendered before its turn reads from the cluster again when its turn has come.
        let has_waited = |component: &&ComponentState| {
            component.timing == Timing::Repeated
                && self
                    .earlier_component(&component.unit)
                    .is_some_and(|earlier| earlier.timing == Timing::Early)
        };
        let due = Vec::from_iter(
            state.components.iter().filter(has_waited).map(|component| component.unit.clone()),
        );
        if due.is_empty() {
            return;
        }
        self.offer(&mut again, renders, lookups, &due);
        let earlier_renders = self.earlier.into_iter().flat_map(ClusterDelivery::renders);
        let kept = BTreeSet::from_iter(again.renders().chain(earlier_renders));
        for render in state.renders().filter(|render| !kept.contains(render)) {
            renders.release(render, self.name);
        }
        *state = again;
    }

    /// Fills `state` with a directive and a status for each component. `due` lists the units whose charts must read
    /// from the cluster again.
    fn offer(
        &self,
        state: &mut ClusterDelivery,
        renders: &mut Renders,
        lookups: &mut Lookups,
        due: &[UnitId],
    ) {
        let delivery = self.delivery;
        let is_dry_run = delivery.spec.dry_run;
        let mut needs = Vec::new();
        for component in delivery.components_for(self.name) {
            needs.push(self.need(component, due.contains(&component.unit), renders, lookups));
        }
        let drafts = Vec::from_iter(needs.into_iter().map(|need| self.draft(need, renders)));
        let sent_as = |draft: &Draft<'_>| {
            if is_dry_run { draft.component.unit.for_dry_run() } else { draft.component.unit.clone() }
        };
        let candidates = Vec::from_iter(drafts.iter().zip(&delivery.spec.components).map(|(draft, spec)| {
            OrderCandidate {
                spec,
                target: draft.result.clone().map(Rendered::digest),
                report: self.cluster.units.get(&sent_as(draft)),
                may_lack_an_object: draft.may_lack_an_object,
                is_en_route: draft.choice.is_some_and(|choice| choice.is_en_route)
                    || draft.result.as_ref().is_ok_and(|rendered| rendered.wait.is_some()),
            }
        }));
        let decisions = self.decide(&candidates);

        let is_being_rendered = |draft: &Draft<'_>| {
            !draft.component.is_suspended
                && (draft.component.is_loading || draft.result.as_ref().is_err_and(Status::is_brief))
        };
        let reads_early = |(draft, decision): (&Draft<'_>, &OrderDecision)| {
            decision.awaits_a_dependency
                && draft.result.as_ref().is_ok_and(|rendered| rendered.is_of_its_cluster)
        };
        state.is_being_rendered = !is_dry_run && drafts.iter().any(is_being_rendered);
        state.is_removing =
            candidates.iter().filter_map(OrderCandidate::confirmation).any(|report| report.removing);
        state.is_ready = decisions.iter().all(|decision| decision.is_ready);
        state.is_en_route = candidates.iter().any(|candidate| candidate.is_en_route)
            || drafts.iter().any(|draft| !draft.gets.is_empty())
            || drafts.iter().zip(&decisions).any(reads_early);
        state.target = self.target(&candidates, &decisions);
        let gate = self.gate.map(|gate| gate.for_cluster(self.name, state.target.digest()));

        for ((draft, candidate), decision) in drafts.iter().zip(&candidates).zip(&decisions) {
            let offer = Offer {
                draft,
                candidate,
                decision,
                gate: if draft.component.is_suspended { None } else { gate },
            };
            let ask = |get: &Arc<LookupRequest>| lookups.ask((delivery.id.clone(), self.name.clone()), get);
            let lookups = draft.gets.iter().filter_map(ask).collect();
            let terms = Terms { rehearsal: is_dry_run, lookups, ..self.terms(draft.component.is_suspended) };
            let staging = offer.gate.map(|gate| gate.staging(offer.confirmation()));
            state.tell(sent_as(draft), Directive { staging, ..self.directive(&offer, terms) });

            let times = self.expiry(draft.component).into_iter().flat_map(|expiry| [expiry.due, expiry.end]);
            state.next_expiry =
                times.filter(|time| *time > self.now.wall.as_second()).chain(state.next_expiry).min();
            state.components.push(self.component_state(&offer, state.target));
        }
        if is_dry_run {
            state.directives.extend(self.present_units().into_iter().map(|unit| (unit, hold().into())));
        } else {
            self.remove_the_rest(state, gate);
        }
    }

    fn decide(&self, candidates: &[OrderCandidate<'_>]) -> Vec<OrderDecision> {
        let mut decisions =
            decide_order(&self.delivery.spec, candidates, self.unmet.as_deref(), self.cluster.is_connected());
        for (decision, candidate) in decisions.iter_mut().zip(candidates) {
            if !self.has_finalizer && decision.is_released && candidate.confirmation().is_none() {
                decision.is_released = false;
                decision.status = Status::pending(Reason::Loading, "the hub has yet to store its finalizer");
            }
        }
        decisions
    }

    fn directive(&self, Offer { draft, decision, .. }: &Offer<'_>, terms: Terms) -> Directive {
        let component = draft.component;
        let awaiting = |terms, may_last| self.delivery.awaiting(component, may_last, terms);
        if component.is_suspended {
            return hold().on(awaiting(terms, true));
        }
        let rendered = match &draft.result {
            Err(obstacle) => return hold().on(awaiting(terms, !obstacle.is_brief())),
            Ok(rendered) => rendered,
        };
        let terms =
            if rendered.wait.is_some() || component.is_behind { awaiting(terms, true) } else { terms };
        if let Some(choice) = draft.choice
            && decision.is_released
        {
            let terms =
                Terms { content: Some(self.delivery.content_terms(component, choice, rendered)), ..terms };
            let directive = match rendered.unit() {
                Some(unit) => Directive::set(unit.clone()),
                None => Directive::confirm(rendered.digest()),
            };
            return Directive {
                revision: self.revision_number(),
                owns: choice.recipe.component.adoption == Adoption::Own,
                ..directive.on(terms)
            };
        }
        // A reservation binds all other owners, which a tenant must not be able to do. Only a newer agent keeps a
        // tenant's reservation from binding them.
        let is_a_tenants = !terms.identity.is_empty();
        let terms = if is_a_tenants { awaiting(terms, true) } else { terms };
        let may_reserve =
            rendered.wait.is_none() && (!is_a_tenants || self.speaks(DEPARTURE_PROTOCOL_VERSION));
        match rendered.unit() {
            Some(unit) if may_reserve => {
                let objects = unit.clauses().map(|clause| clause.key().clone()).collect();
                Directive::hold(Reserved { objects, resources: Vec::new() })
                    .on(Terms { reserves_next: true, ..terms })
            }
            _ => hold().on(terms),
        }
    }

    /// See `SetUnit::revision`.
    pub fn revision_number(&self) -> u64 {
        self.delivery.inputs_digest.map_or(0, |digest| number_of(&fingerprint(digest, self.salt)))
    }

    fn target(&self, candidates: &[OrderCandidate<'_>], decisions: &[OrderDecision]) -> Target {
        let mut digests = Vec::new();
        let mut obstacles = Vec::new();
        for (candidate, decision) in candidates.iter().zip(decisions) {
            if candidate.spec.suspend {
                continue;
            }
            // A component that waits for a kind or a value from a sibling can be rendered only after the rollout has
            // brought that sibling to the cluster.
            let awaits_a_kind = candidate.may_need_its_dependency()
                && decision.status.state != UnitState::Failed
                && !candidate.spec.depends_on.is_empty();
            match &candidate.target {
                Ok(digest) => digests.push(*digest),
                Err(obstacle)
                    if awaits_a_kind
                        || obstacle.reason == Reason::WaitingForValues && candidates.len() > 1 =>
                {
                    digests.push(Digest::of("awaited"));
                }
                Err(obstacle) => obstacles.push(obstacle),
            }
        }
        let Some(worst) = obstacles.into_iter().min_by_key(|obstacle| obstacle.state) else {
            return Target::Known(joint_digest(digests));
        };
        if worst.state == UnitState::Failed || worst.reason == Reason::WaitingForValues {
            Target::Failed
        } else if self.cluster.facts.is_none()
            || !self.cluster.is_connected() && worst.reason == Reason::Reading
        {
            Target::AwaitsFacts
        } else {
            Target::Pending
        }
    }

    fn status(&self, offer: &Offer<'_>) -> Status {
        let Offer { draft, candidate, decision, gate } = offer;
        let in_rollout = match gate {
            Some(gate) if candidate.target.is_ok() && self.unmet.is_none() => {
                gate.status(candidate.report, offer.confirmation().is_some())
            }
            _ => None,
        };
        let status = in_rollout.unwrap_or_else(|| decision.status.clone());
        let is_ready = status.state == UnitState::Ready;
        if status.state == UnitState::Failed {
            return status;
        }
        if let Some(trouble) = &draft.component.fetch_trouble
            && !draft.component.is_suspended
        {
            return trouble.clone();
        }
        if let Some(wait) = draft.result.as_ref().ok().and_then(|rendered| waiting(rendered))
            && (is_ready || status.reason == Reason::Applying)
        {
            return wait;
        }
        if !is_ready {
            return status;
        }
        if self.delivery.spec.dry_run {
            // An older agent makes no forecast.
            let message = match offer.confirmation().map_or("", |report| &report.forecast) {
                "" => "the cluster would accept it".into(),
                forecast => format!("the cluster would accept it, and {forecast}"),
            };
            return Status::pending(Reason::DryRunPassed, message);
        }
        if candidate.is_en_route {
            return Status::new(
                UnitState::Progressing,
                Reason::Applying,
                "it is ready for the next version on its way",
            );
        }
        if let Some(warning) = self.expiry(draft.component).and_then(|expiry| self.warn_of(expiry)) {
            return warning;
        }
        match self.cluster.holding(&draft.component.unit) {
            Some(holding) if !holding.obstacle.is_empty() => {
                Status::ready(Reason::RemovalWaits, &holding.obstacle)
            }
            _ => status,
        }
    }

    /// The first of the component's generated certificates to expire.
    fn expiry(&self, component: &CompiledComponent) -> Option<&Expiry> {
        self.cluster.holding(&component.unit)?.rendition.as_ref()?.expiry.as_ref()
    }

    fn warn_of(&self, Expiry { place, due, end }: &Expiry) -> Option<Status> {
        let now = self.now.wall.as_second();
        let time = Timestamp::from_second(*end).ok()?;
        let message = |verb| {
            format!(
                "the certificate in {place} {verb} at {time}; `spokesync reconcile` has the chart make a new one"
            )
        };
        if *end <= now {
            Some(Status::failed(Reason::CertificateExpired, message("has expired")))
        } else {
            (*due <= now).then(|| Status::ready(Reason::CertificateExpires, message("expires")))
        }
    }

    /// Decides whether a chart's render was made too early. `earlier` is the timing so far, if the render's inputs are
    /// the same. `target` is the rollout target of the whole Delivery.
    fn timing(offer: &Offer<'_>, earlier: Option<Timing>, target: Target) -> Timing {
        if !offer.draft.choice.is_some_and(|choice| choice.recipe.has_chart()) {
            return Timing::Timely;
        }
        let is_gated = offer.gate.is_some_and(|gate| !gate.is_open()) && offer.confirmation().is_none();
        // A gate is closed too while some render is under way, which says nothing of the cluster's turn.
        let is_undecided = offer.gate.is_some() && target.digest().is_none();
        match earlier {
            Some(Timing::Repeated) => Timing::Repeated,
            _ if offer.decision.awaits_a_dependency || is_gated && !is_undecided => Timing::Early,
            Some(Timing::Early) if is_undecided && offer.draft.result.is_ok() => Timing::Early,
            Some(Timing::Early) => Timing::Repeated,
            Some(Timing::Timely) | None => Timing::Timely,
        }
    }

    fn component_state(&self, offer: &Offer<'_>, target: Target) -> ComponentState {
        let Draft { component, choice, key, result, gets, .. } = offer.draft;
        let earlier = self.earlier_component(&component.unit);
        let inputs_of = |key: Option<RenderKey>| key.map(|key| key.inputs);
        let with_same_inputs = earlier.filter(|earlier| inputs_of(earlier.render) == inputs_of(*key));
        let changed_at = match with_same_inputs {
            _ if offer.decision.awaits_a_dependency => None,
            Some(earlier) => earlier.changed_at,
            // A first render does not count as an edit: there is one for each new cluster, and after each restart of
            // the hub.
            None => earlier.and_then(|earlier| earlier.render).map(|_| self.now.instant),
        };

        let origin =
            choice.and_then(|choice| choice.package).map_or(&component.origin, |package| &package.origin);
        let mut status = self.status(offer);
        if choice.is_some_and(|choice| choice.is_en_route) {
            status.message +=
                &format!(" (at version {}, on its way to {})", origin.revision, component.origin.revision);
        }
        let digest = result.as_deref().ok().map(Rendered::digest);
        let salted =
            digest.map(|digest| Digest::of_parts([digest.as_bytes(), self.salt.as_bytes()]).to_string());
        let report = self.cluster.units.get(&component.unit);
        let running_revision =
            if report.is_some_and(|report| Some(report.digest) == digest && !report.is_deferred) {
                Some(origin.revision.as_str())
            } else {
                let package =
                    self.cluster.holding(&component.unit).and_then(|holding| holding.package.split_once(' '));
                package
                    .map(|(_, version)| version)
                    .or_else(|| report?.reverted_to())
                    .or_else(|| earlier?.running_revision.as_deref())
            };
        ComponentState {
            unit: component.unit.clone(),
            status,
            origin: Origin { digest: salted.unwrap_or_default(), ..origin.clone() },
            digest,
            objects: result.as_deref().map_or(0, Rendered::object_count),
            running_revision: running_revision.map(String::from),
            render: *key,
            changed_at,
            timing: Self::timing(offer, with_same_inputs.map(|earlier| earlier.timing), target),
            gets: gets.clone(),
        }
    }
}
