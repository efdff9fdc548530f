//! Whether a Delivery is delivered to a cluster, frozen there, or removed from it.

use std::collections::{BTreeMap, BTreeSet};

use spokesync_api::{Reason, UnitState, names::ClusterName};
use spokesync_proto::{Directive, UnitId};
use spokesync_runtime::Labels;

use super::{Key, Line, Package, Plan, Presence, Site, Workbench, site::hold, title};
use crate::{
    fleet::{Link, Member},
    resolve::Selection,
    rollout::Clearance,
    status::outlook::Outlook,
    tenancy::Pass,
};

pub struct Situation<'a> {
    pub plan: &'a Plan,
    pub cluster: &'a ClusterName,
    pub member: &'a Member,
    pub pass: Pass<'a>,
    pub packages: &'a BTreeMap<Key, Package>,
    pub labels: &'a Labels,
    pub annotations: &'a Labels,
    pub is_suspended: bool,
    pub earlier: Option<&'a Site>,
    /// A Delivery that this one depends on, and that is not ready there.
    pub unmet: Option<&'a str>,
    /// The key of what depends on this one, while that is being deleted.
    pub dependant: Option<&'a str>,
    /// The hub's namespace.
    pub system: &'a str,
    /// So that a digest gives away nothing of a Secret.
    pub salt: &'a str,
    pub now: jiff::Timestamp,
    /// If it has a rollout.
    pub clearance: Option<Clearance<'a>>,
}

impl Situation<'_> {
    /// `None` if the Delivery has nothing to do with the cluster.
    pub fn site(&self, bench: &mut Workbench) -> Option<Site> {
        let (plan, member) = (self.plan, self.member);
        let (selection, freeze) = (plan.selects(self.labels, self.system), self.freeze());
        let (is_selected, is_withheld) = (selection == Selection::Yes, selection == Selection::Withheld);
        let is_kept =
            !plan.is_deleting && (plan.spec.keep_on_selector_mismatch || plan.spec.dry_run || is_withheld);
        let presence = match () {
            () if plan.is_deleting && freeze.is_none() => Presence::Leaving,
            () if is_selected => Presence::Selected,
            () if is_kept || freeze.is_some() => Presence::Retained,
            () => Presence::Leaving,
        };
        let mut site = Site {
            is_suspended: self.is_suspended || member.suspended_at_home,
            holds_finalizer: self.holds_finalizer(),
            lacks_a_dependency: self.unmet.is_some(),
            ..Site::new(presence, member)
        };
        match (presence, freeze) {
            (Presence::Leaving, _) => self.remove_the_rest(&mut site, None),
            (_, Some(outlook)) => self.keep(&mut site, &outlook),
            (Presence::Retained, _) if is_withheld => {
                let message = "a tenant has enrolled the cluster, and clusterSelectors does not ask for such; it keeps what it has";
                self.keep(&mut site, &Outlook::new(UnitState::Ready, Reason::TenantsCluster, message))
            }
            (Presence::Retained, _) => self.keep(
                &mut site,
                &Outlook::new(
                    UnitState::Ready,
                    Reason::Retained,
                    "it is no longer selected, and keeps what it has",
                ),
            ),
            (Presence::Selected, None) => self.deliver(&mut site, bench),
        }
        site.unconfirmed = self.unconfirmed(&site);
        site.holds_finalizer |= plan.is_deleting && self.in_flight().next().is_some();
        (presence == Presence::Selected || !site.lines.is_empty() || site.holds_finalizer).then_some(site)
    }

    /// Why nothing of the Delivery may change, on any cluster.
    fn freeze(&self) -> Option<Outlook> {
        let plan = self.plan;
        match self.dependant {
            _ if plan.is_unreadable => plan.fault(),
            _ if plan.spec.suspend && !(plan.is_deleting && plan.orphans()) => {
                Some(Outlook::pending(Reason::Suspended, "the Delivery is suspended"))
            }
            Some(key) => Some(Outlook::new(
                UnitState::Deleting,
                Reason::DependantsExist,
                format!("{} depends on it", title(key)),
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
    pub(super) fn present_units(&self) -> BTreeSet<UnitId> {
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

    pub(super) fn earlier_line(&self, id: &UnitId) -> Option<&Line> {
        self.earlier?.lines.iter().find(|line| line.id == *id)
    }

    fn keep(&self, site: &mut Site, outlook: &Outlook) {
        let plan = self.plan;
        // A rollout that is frozen half-way goes on keeping other owners from its objects.
        let is_half_way =
            |clearance: &Clearance<'_>| clearance.stored.is_some_and(|stored| !stored.step.is_empty());
        let clearance = self.clearance.filter(is_half_way).filter(|_| site.presence == Presence::Selected);
        let staging = clearance.map(|clearance| clearance.passage(self.cluster, None).staging(None));
        let is_untouched =
            plan.is_unreadable || plan.fault().is_some() && !plan.spec.suspend || plan.spec.dry_run;
        for id in self.present_units() {
            let directive =
                if is_untouched { hold() } else { hold().on(plan.terms(&self.pass, plan.suspends(&id))) };
            site.directives.insert(id.clone(), Directive { staging, ..directive });
            let earlier = self.earlier_line(&id).cloned().unwrap_or_else(|| Line::new(id, outlook.clone()));
            site.lines.push(Line { outlook: outlook.clone(), slot: None, questions: Vec::new(), ..earlier });
        }
        // Any of its components may want what others drop meanwhile, also one that the cluster has yet to get.
        let is_asleep =
            plan.spec.suspend && !is_untouched && !plan.is_deleting && site.presence == Presence::Selected;
        for part in plan.parts.iter().filter(|_| is_asleep) {
            let terms = plan.awaiting(part, true, plan.terms(&self.pass, true));
            site.directives.insert(part.id.clone(), Directive { staging, ..hold().on(terms) });
        }
        // A suspended dependency that runs well blocks nothing.
        let is_ready =
            |line: &Line| Outlook::of_report(self.member.units.get(&line.id), true).state == UnitState::Ready;
        site.is_ready =
            outlook.reason == Reason::Suspended && !site.lines.is_empty() && site.lines.iter().all(is_ready);
    }
}
