//! The units that a cluster has of a Delivery, and is no longer to have.

use std::collections::BTreeSet;

use spokesync_api::{Reason, RolloutState, UnitState};
use spokesync_proto::{
    DEPARTURE_PROTOCOL_VERSION, Directive, Picture, Unit, UnitId,
    wire::{Holding, Terms, staging::Gate},
};

use super::{Line, Site, Situation, site::hold};
use crate::{
    fleet::Link,
    rollout::{Passage, fingerprint},
    status::outlook::Outlook,
};

fn removing(holding: Option<&Holding>) -> Outlook {
    match holding.filter(|holding| holding.departing && !holding.obstacle.is_empty()) {
        Some(holding) => Outlook::new(UnitState::Deleting, Reason::RemovalBlocked, &holding.obstacle),
        None => Outlook::new(UnitState::Deleting, Reason::Removing, "its objects are being removed"),
    }
}

impl Situation<'_> {
    /// What was on its way to the cluster, which has yet to say that it has it. To withdraw that at once would
    /// lose `Orphan`, or let a dependency go first.
    pub(super) fn in_flight(&self) -> impl Iterator<Item = (&UnitId, &Directive)> {
        let matters =
            self.plan.orphans() || !self.plan.needs.is_empty() && self.member.link == Link::Connected;
        self.earlier
            .filter(|_| matters)
            .into_iter()
            .flat_map(|site| &site.unconfirmed)
            .filter(|(id, _)| self.lacks(id))
    }

    fn lacks(&self, id: &UnitId) -> bool {
        self.member.holdings.as_ref().is_some_and(|holdings| !holdings.contains_key(id))
    }

    /// See `Site::unconfirmed`.
    pub(super) fn unconfirmed(&self, site: &Site) -> Picture {
        let installs = |directive: &&Directive| {
            site.is_connected
                && directive.terms.as_ref().is_some_and(|terms| terms.content.is_some() && !terms.rehearsal)
                && directive.staging.is_none_or(|staging| staging.gate() == Gate::Open)
        };
        let sent = site.directives.iter().filter(|(id, _)| self.lacks(id)).filter_map(|(id, directive)| {
            let sent = Some(directive).filter(installs).or_else(|| self.earlier?.unconfirmed.get(id))?;
            Some((id.clone(), sent.clone()))
        });
        sent.collect()
    }

    /// A unit is withdrawn by saying nothing of it, but only once the cluster has stored what that is to mean.
    /// `passage` is the cluster's, if it stays in a rollout.
    pub(super) fn remove_the_rest(&self, site: &mut Site, passage: Option<Passage<'_>>) {
        let plan = self.plan;
        let wanted = BTreeSet::from_iter(site.lines.iter().map(|line| line.id.clone()));
        for (id, directive) in self.in_flight().filter(|(id, _)| !wanted.contains(*id)) {
            let content = directive.terms.as_ref().and_then(|terms| terms.content.clone());
            site.directives
                .insert(id.clone(), directive.clone().on(Terms { content, ..plan.terms(&self.pass, false) }));
            site.lines.push(Line::new(id.clone(), removing(None)));
            site.is_removing = true;
        }
        for (id, holding) in self.member.holdings_of(&plan.key).filter(|(id, _)| !wanted.contains(*id)) {
            let outlook = if plan.suspends(id) && !holding.departing && !(plan.is_deleting && plan.orphans())
            {
                site.directives.insert(id.clone(), hold().on(plan.terms(&self.pass, true)));
                Some(Outlook::pending(Reason::Suspended, "it is removed once its component is resumed"))
            } else if let Some(passage) = passage.filter(|_| !plan.orphans()) {
                self.retire(site, id, holding, passage)
            } else {
                self.withdraw(site, id, holding)
            };
            site.is_removing |= outlook.is_some();
            site.lines.extend(outlook.map(|outlook| Line::new(id.clone(), outlook)));
        }
    }

    fn withdraw(&self, site: &mut Site, id: &UnitId, holding: &Holding) -> Option<Outlook> {
        if holding.departing || holding.orphans != self.plan.orphans() {
            site.directives.insert(id.clone(), hold().on(self.plan.terms(&self.pass, false)));
        }
        Some(removing(Some(holding)))
    }

    /// To remove a component is part of a revision: it waits for the cluster's turn, and can be rolled back until
    /// the rollout is complete. Returns `None` once its objects have gone.
    fn retire(
        &self,
        site: &mut Site,
        id: &UnitId,
        holding: &Holding,
        passage: Passage<'_>,
    ) -> Option<Outlook> {
        let complete =
            self.clearance.and_then(|own| own.stored).filter(|stored| stored.state == RolloutState::Complete);
        let terms = self.plan.terms(&self.pass, false);
        if !self.speaks(DEPARTURE_PROTOCOL_VERSION) {
            let revision = self.plan.revision().map(|revision| fingerprint(revision, self.salt));
            if holding.departing || complete.is_some_and(|stored| Some(&stored.revision) == revision.as_ref())
            {
                return self.withdraw(site, id, holding);
            }
            site.directives.insert(id.clone(), hold().on(terms));
            site.awaits_completion = true;
            return Some(Outlook::pending(
                Reason::RolloutWaiting,
                "this agent cannot roll a removal back, so it waits for the rollout's end",
            ));
        }
        let report = self.member.units.get(id);
        let confirmation = report.filter(|report| report.digest == Unit::default().digest());
        let has_gone = confirmation.is_some_and(|report| !report.removing) && !holding.departing;
        site.awaits_completion = true;
        if !has_gone || complete.is_none() {
            let directive = Directive::set(Unit::default()).on(Terms { departs: true, ..terms });
            site.directives
                .insert(id.clone(), Directive { staging: Some(passage.staging(confirmation)), ..directive });
            site.retiring.push(id.clone());
        }
        passage
            .outlook(report, confirmation.is_some())
            .or_else(|| removing(Some(holding)).into())
            .filter(|_| !has_gone)
    }
}
