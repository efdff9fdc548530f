//! One Delivery on one cluster: what the hub says of each of its units there, and how they stand.

use std::{collections::BTreeSet, sync::Arc};

use serde_json::{Value, json};
use spokesync_api::{UnitState, names::ClusterName};
use spokesync_proto::{
    DELIVERY_PROTOCOL_VERSION, Digest, Directive, PACKAGE_PROTOCOL_VERSION, Picture, Reserved, UnitId,
    wire::{Holding, Terms},
};
use spokesync_render::render::{History, Rendered, Request};
use spokesync_runtime::Labels;

use super::{
    Plan, Renders,
    gate::{self, Candidate, Decision},
    plan::{Choice, Part},
    route::Platform,
};
use crate::{
    fleet::{Link, Member},
    rollout::{Clearance, joint_digest},
    status::outlook::{Outlook, SUSPENDED},
};

#[derive(Clone, Debug, PartialEq)]
pub struct Site {
    pub presence: Presence,
    pub lines: Vec<Line>,
    pub directives: Picture,
    /// What depends on the Delivery may start there.
    pub is_ready: bool,
    pub is_connected: bool,
    pub is_suspended: bool,
    /// The Delivery's finalizer must wait for this cluster.
    pub holds_finalizer: bool,
    pub target: Target,
    pub lacks_a_dependency: bool,
    /// Some component is at a Package on the way to the one that it names.
    pub is_en_route: bool,
}

/// All that an owner wants on one cluster, as a rollout sees it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Target {
    Known(Digest),
    /// It is being fetched or rendered.
    Pending,
    /// It cannot be rendered until the cluster has spoken.
    AwaitsFacts,
    Failed,
}

impl Target {
    pub fn digest(self) -> Option<Digest> {
        if let Self::Known(digest) = self { Some(digest) } else { None }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Presence {
    Selected,
    /// It is not selected, and keeps what it has.
    Retained,
    Leaving,
}

/// One unit.
#[derive(Clone, Debug, PartialEq)]
pub struct Line {
    pub id: UnitId,
    pub outlook: Outlook,
    pub origin: Origin,
    /// Of its render.
    pub digest: Option<Digest>,
    pub objects: usize,
    /// The last that the cluster has confirmed to this process.
    pub running_revision: Option<String>,
    /// Stands for the inputs of its render, and for that render.
    pub slot: Option<(Digest, Digest)>,
}

/// What a cluster's report says of where a unit comes from.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Origin {
    pub source: String,
    pub path: String,
    pub revision: String,
    pub digest: String,
}

pub struct Situation<'a> {
    pub plan: &'a Plan,
    pub cluster: &'a ClusterName,
    pub member: &'a Member,
    /// `None` if it is the hub's own cluster.
    pub labels: Option<&'a Labels>,
    pub annotations: &'a Labels,
    pub is_suspended: bool,
    pub earlier: Option<&'a Site>,
    /// A Delivery that this one depends on, and that is not ready there.
    pub unmet: Option<&'a str>,
    /// A Delivery that depends on this one, while that is being deleted.
    pub dependant: Option<&'a str>,
    /// So that a digest gives away nothing of a Secret.
    pub salt: &'a str,
    /// If it has a rollout.
    pub clearance: Option<Clearance<'a>>,
}

impl Site {
    pub fn slots(&self) -> impl Iterator<Item = Digest> {
        self.lines.iter().filter_map(|line| Some(line.slot?.1))
    }
}

fn hold() -> Directive {
    Directive::hold(Reserved::default())
}

fn result<'a>(
    choice: &Result<Choice<'_>, Outlook>,
    slot: Option<(Digest, Digest)>,
    renders: &'a Renders,
) -> Result<&'a Rendered, Outlook> {
    choice.as_ref().map_err(Outlook::clone)?;
    let result = slot.and_then(|(_, slot)| renders.result(slot));
    let result = result.ok_or_else(|| Outlook::pending("Rendering", "it is being rendered"))?;
    result.as_ref().map_err(|failure| Outlook::failed(failure.reason, &failure.message))
}

impl Line {
    fn new(id: UnitId, outlook: Outlook) -> Self {
        Self {
            id,
            outlook,
            origin: Origin::default(),
            digest: None,
            objects: 0,
            running_revision: None,
            slot: None,
        }
    }
}

impl Situation<'_> {
    /// `None` if the Delivery has nothing to do with the cluster.
    pub fn site(&self, renders: &mut Renders) -> Option<Site> {
        let (plan, member) = (self.plan, self.member);
        let (is_selected, freeze) = (self.labels.is_some_and(|labels| plan.selects(labels)), self.freeze());
        let is_kept = !plan.is_deleting && (plan.spec.keep_on_selector_mismatch || plan.spec.dry_run);
        let presence = match () {
            () if plan.is_deleting && freeze.is_none() => Presence::Leaving,
            () if is_selected => Presence::Selected,
            () if is_kept || freeze.is_some() => Presence::Retained,
            () => Presence::Leaving,
        };
        let mut site = Site {
            presence,
            lines: Vec::new(),
            directives: Picture::new(),
            is_ready: false,
            is_connected: member.link == Link::Connected,
            is_suspended: self.is_suspended || member.suspended_at_home,
            holds_finalizer: self.holds_finalizer(),
            target: Target::Failed,
            is_en_route: false,
            lacks_a_dependency: self.unmet.is_some(),
        };
        match (presence, freeze) {
            (Presence::Leaving, _) => self.remove_the_rest(&mut site),
            (_, Some(outlook)) => self.keep(&mut site, &outlook),
            (Presence::Retained, _) => self.keep(
                &mut site,
                &Outlook::new(
                    UnitState::Ready,
                    "Retained",
                    "it is no longer selected, and keeps what it has",
                ),
            ),
            (Presence::Selected, None) => self.deliver(&mut site, renders),
        }
        (presence == Presence::Selected || !site.lines.is_empty() || site.holds_finalizer).then_some(site)
    }

    /// Why nothing of the Delivery may change, on any cluster.
    fn freeze(&self) -> Option<Outlook> {
        let plan = self.plan;
        match self.dependant {
            _ if plan.is_unreadable => plan.fault(),
            _ if plan.spec.suspend && !(plan.is_deleting && plan.orphans()) => {
                Some(Outlook::pending(SUSPENDED, "the Delivery is suspended"))
            }
            Some(name) => Some(Outlook::new(
                UnitState::Deleting,
                "DependantsExist",
                format!("Delivery {name} depends on it"),
            )),
            None => plan.fault().filter(|_| !plan.is_deleting),
        }
    }

    /// A cluster that is away removes its units when it returns, unless it has yet to learn not to.
    fn holds_finalizer(&self) -> bool {
        let (Plan { key, is_deleting, .. }, member) = (self.plan, self.member);
        *is_deleting
            && match (member.link, &member.holdings) {
                (Link::Connected, _) => member.holdings_of(key).next().is_some(),
                (Link::Expected, _) => true,
                (Link::Disconnected, Some(_)) => {
                    self.plan.orphans() && member.holdings_of(key).any(|(_, holding)| !holding.orphans)
                }
                (Link::Disconnected, None) => self.plan.orphans() && member.join_id.is_some(),
            }
    }

    /// What it has reported, and what is on its way there.
    fn present_units(&self) -> BTreeSet<UnitId> {
        let lines = self.earlier.iter().flat_map(|site| {
            site.lines.iter().filter(|line| {
                site.directives.contains_key(&line.id) && line.outlook.state != UnitState::Deleting
            })
        });
        self.member
            .holdings_of(&self.plan.key)
            .map(|(id, _)| id.clone())
            .chain(lines.map(|line| line.id.clone()))
            .collect()
    }

    fn earlier_line(&self, id: &UnitId) -> Option<&Line> {
        self.earlier?.lines.iter().find(|line| line.id == *id)
    }

    fn keep(&self, site: &mut Site, outlook: &Outlook) {
        let plan = self.plan;
        // A rollout that is frozen half-way goes on keeping other owners from its objects.
        let is_half_way =
            |clearance: &Clearance<'_>| clearance.stored.is_some_and(|stored| !stored.step.is_empty());
        let clearance = self.clearance.filter(is_half_way).filter(|_| site.presence == Presence::Selected);
        let staging = clearance.map(|clearance| clearance.passage(self.cluster, None).staging(None));
        for id in self.present_units() {
            let is_untouched =
                plan.is_unreadable || plan.fault().is_some() && !plan.spec.suspend || plan.spec.dry_run;
            let directive = if is_untouched { hold() } else { hold().on(plan.terms(plan.suspends(&id))) };
            site.directives.insert(id.clone(), Directive { staging, ..directive });
            let earlier = self.earlier_line(&id).cloned().unwrap_or_else(|| Line::new(id, outlook.clone()));
            site.lines.push(Line { outlook: outlook.clone(), slot: None, ..earlier });
        }
        // A suspended dependency that runs well blocks nothing.
        let is_ready =
            |line: &Line| Outlook::of_report(self.member.units.get(&line.id), true).state == UnitState::Ready;
        site.is_ready =
            outlook.reason == SUSPENDED && !site.lines.is_empty() && site.lines.iter().all(is_ready);
    }

    /// A unit is withdrawn by saying nothing of it, but only once the cluster has stored what that is to mean.
    fn remove_the_rest(&self, site: &mut Site) {
        let plan = self.plan;
        for (id, holding) in self
            .member
            .holdings_of(&plan.key)
            .filter(|(id, _)| site.lines.iter().all(|line| line.id != **id))
            .collect::<Vec<_>>()
        {
            if plan.suspends(id) && !holding.departing && !(plan.is_deleting && plan.orphans()) {
                site.directives.insert(id.clone(), hold().on(plan.terms(true)));
                site.lines.push(Line::new(
                    id.clone(),
                    Outlook::pending(SUSPENDED, "it is removed once its component is resumed"),
                ));
                continue;
            }
            if holding.departing || holding.orphans != plan.orphans() {
                site.directives.insert(id.clone(), hold().on(plan.terms(false)));
            }
            let outlook = match holding.obstacle.as_str() {
                "" => Outlook::new(UnitState::Deleting, "Removing", "its objects are being removed"),
                obstacle => Outlook::new(UnitState::Deleting, "RemovalBlocked", obstacle),
            };
            site.lines.push(Line::new(id.clone(), outlook));
        }
    }

    fn deliver(&self, site: &mut Site, renders: &mut Renders) {
        let (plan, member) = (self.plan, self.member);
        let components = || plan.parts.iter().zip(&plan.spec.components);
        let choices = Vec::from_iter(plan.parts.iter().map(|part| self.choose(part)));
        let slots = Vec::from_iter(components().zip(&choices).map(|((part, component), choice)| {
            (!component.suspend).then(|| self.claim(part, choice, renders)).flatten()
        }));
        let results =
            Vec::from_iter(choices.iter().zip(&slots).map(|(choice, slot)| result(choice, *slot, renders)));
        let ids = Vec::from_iter(
            plan.parts
                .iter()
                .map(|part| if plan.spec.dry_run { part.id.rehearsal() } else { part.id.clone() }),
        );
        let candidates = Vec::from_iter(components().enumerate().map(|(index, (_, spec))| Candidate {
            spec,
            target: results[index].clone().map(|rendered| rendered.unit.digest()),
            report: member.units.get(&ids[index]),
            is_en_route: choices[index].as_ref().is_ok_and(|choice| choice.is_en_route),
        }));
        let decisions = gate::decide(&plan.spec, &candidates, self.unmet, site.is_connected);
        site.is_ready = decisions.iter().all(|decision| decision.is_ready);
        site.is_en_route = candidates.iter().any(|candidate| candidate.is_en_route);
        site.target = self.target(&candidates);
        let passage = self.clearance.map(|clearance| clearance.passage(self.cluster, site.target.digest()));

        for (index, ((part, component), Decision { is_released, outlook, .. })) in
            components().zip(decisions).enumerate()
        {
            let terms = Terms { rehearsal: plan.spec.dry_run, ..plan.terms(component.suspend) };
            let directive = match &results[index] {
                Ok(rendered) if is_released => {
                    let content = choices[index]
                        .iter()
                        .next()
                        .map(|choice| plan.content_terms(part, *choice, rendered.install_inputs));
                    Directive::set(rendered.unit.clone()).on(Terms { content, ..terms })
                }
                Ok(rendered) => {
                    let objects = rendered.unit.clauses().map(|clause| clause.key().clone()).collect();
                    Directive::hold(Reserved { objects, resources: Vec::new() }).on(terms)
                }
                Err(_) if component.suspend => hold().on(terms),
                Err(obstacle) => hold().on(Terms {
                    awaited_sources: plan.scopes(part),
                    render_failed: obstacle.state == UnitState::Failed,
                    ..terms
                }),
            };
            let (report, target) = (candidates[index].report, candidates[index].target.as_ref().ok());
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
            let (id, directive) = if self.speaks(DELIVERY_PROTOCOL_VERSION) {
                (&ids[index], directive)
            } else {
                (&part.id, hold())
            };
            site.directives.insert(id.clone(), directive);
            let outlook = match (outlook.state, &part.fetch_failure) {
                (UnitState::Failed, _) => outlook,
                (_, Some(failure)) if !component.suspend => failure.clone(),
                (UnitState::Ready, _) if candidates[index].is_en_route && !plan.spec.dry_run => Outlook::new(
                    UnitState::Progressing,
                    "Applying",
                    "it is ready for the next version on its way",
                ),
                (UnitState::Ready, _) if plan.spec.dry_run => {
                    Outlook::pending("DryRunPassed", "the cluster would accept it")
                }
                _ => outlook,
            };
            site.lines.push(Line {
                slot: slots[index],
                ..self.line(part, choices[index].as_ref().ok(), results[index].as_deref().ok(), outlook)
            });
        }
        match plan.spec.dry_run {
            true => site.directives.extend(self.present_units().into_iter().map(|id| (id, hold()))),
            false => self.remove_the_rest(site),
        }
    }

    fn target(&self, candidates: &[Candidate<'_>]) -> Target {
        // What awaits a kind from its dependency can be rendered only once that has had the cluster's turn.
        let targets =
            candidates.iter().filter(|candidate| !candidate.spec.suspend).map(|own| match &own.target {
                Err(obstacle) if gate::lacks_a_kind(obstacle) && !own.spec.depends_on.is_empty() => {
                    Ok(Digest::of("awaited"))
                }
                target => target.as_ref().copied(),
            });
        match targets.clone().filter_map(Result::err).map(|obstacle| obstacle.state).min() {
            None => Target::Known(joint_digest(targets.flatten())),
            Some(UnitState::Failed) => Target::Failed,
            Some(_) if self.member.facts.is_none() => Target::AwaitsFacts,
            Some(_) => Target::Pending,
        }
    }

    fn line(
        &self,
        part: &Part,
        choice: Option<&Choice<'_>>,
        rendered: Option<&Rendered>,
        outlook: Outlook,
    ) -> Line {
        let origin = choice.and_then(|choice| choice.release).map_or(&part.origin, |release| &release.origin);
        let digest = rendered.map(|rendered| rendered.unit.digest());
        let is_confirmed =
            self.member.units.get(&part.id).is_some_and(|report| Some(report.digest) == digest);
        let salted =
            digest.map(|digest| Digest::of_parts([digest.as_bytes(), self.salt.as_bytes()]).to_string());
        Line {
            origin: Origin { digest: salted.unwrap_or_default(), ..origin.clone() },
            digest,
            objects: rendered.map_or(0, |rendered| rendered.unit.object_count()),
            running_revision: is_confirmed
                .then(|| origin.revision.clone())
                .or_else(|| Some(self.holding(part)?.package.split_once(' ')?.1.into()))
                .or_else(|| self.earlier_line(&part.id)?.running_revision.clone()),
            ..Line::new(part.id.clone(), outlook)
        }
    }

    fn speaks(&self, protocol_version: u32) -> bool {
        self.member.holdings.is_none() || self.member.agent.protocol_version >= protocol_version
    }

    fn holding(&self, part: &Part) -> Option<&Holding> {
        self.member.holdings.as_ref()?.get(&part.id)
    }

    fn choose<'p>(&self, part: &'p Part) -> Result<Choice<'p>, Outlook> {
        if !self.speaks(if part.route.is_some() {
            PACKAGE_PROTOCOL_VERSION
        } else {
            DELIVERY_PROTOCOL_VERSION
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
        let last_ready = self.holding(part).map_or("", |holding| &holding.ready_package);
        part.choose(last_ready, Platform { kubernetes_version: &facts.server_version, apis })
    }

    fn claim(
        &self,
        part: &Part,
        choice: &Result<Choice<'_>, Outlook>,
        renders: &mut Renders,
    ) -> Option<(Digest, Digest)> {
        // A fetch mostly brings the same again, so the render is not given up for it.
        if part.recipe.as_ref().is_err_and(|obstacle| obstacle.state == UnitState::Pending) {
            return self.earlier_line(&part.id)?.slot;
        }
        let (Choice { recipe, digest: recipe_digest, .. }, (apis_digest, apis), facts) =
            (choice.as_ref().ok()?, self.member.apis.as_ref()?, self.member.facts.as_ref()?);
        let context = || {
            json!({
                "name": self.cluster, "labels": self.labels, "annotations": self.annotations,
                "kubernetesVersion": facts.server_version, "platform": facts.server_platform,
            })
        };
        let is_shared = !recipe.reads_the_cluster() && !self.plan.volatile.contains(recipe_digest);
        let context = if is_shared { Value::Null } else { context() };
        let inputs = Digest::of_parts([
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
        };
        renders.claim(&self.plan.key, self.cluster, slot, is_shared.then_some(*recipe_digest), request);
        Some((inputs, slot))
    }
}
