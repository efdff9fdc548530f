//! What Deliveries and Facades' instances have in common: each is the owner of a plan, and shows how that stands.

use serde_json::json;
use spokesync_api::{
    Compliance, Delivery, DeliveryStatus, UnitState,
    names::{ClusterName, DELIVERY_FINALIZER},
};
use spokesync_runtime::ResourceType;

use super::{Hub, Step, Write};
use crate::{
    deliver::{Brief, Key, READING, Site, namespace_of},
    fleet::Link,
    status::{
        delivery::{Facts, conditions},
        outlook::APPLYING,
    },
};

/// An owner's object.
pub struct Stored<'a> {
    pub generation: i64,
    /// Its `reconcile-at`.
    pub request: String,
    pub status: Option<&'a DeliveryStatus>,
    pub has_finalizer: bool,
}

enum Verdict {
    /// Its finalizer goes.
    Release,
    Report {
        status: Box<DeliveryStatus>,
        needs_finalizer: bool,
    },
}

impl Hub {
    pub(super) fn stored(&self, key: &str) -> Option<Stored<'_>> {
        let delivery = self.delivery_records.get(key).map(|record| Stored {
            generation: record.generation,
            request: record.reconcile_at(),
            status: record.status.as_ref(),
            has_finalizer: record.has_finalizer(DELIVERY_FINALIZER),
        });
        delivery.or_else(|| {
            self.instance(key).map(|(_, instance)| Stored {
                generation: instance.record.generation,
                request: instance.record.reconcile_at(),
                status: Some(&instance.status),
                has_finalizer: instance.is_taken_on(),
            })
        })
    }

    pub(super) fn brief(&self, key: &str) -> Option<Brief> {
        let delivery = self.delivery_records.get(key).map(|record| Brief {
            owner: record.as_owner(&ResourceType::of::<Delivery>(), json!(record.spec.as_ref().ok())),
            spec: record.spec.clone(),
            is_deleting: record.deleting,
            instance: None,
        });
        delivery.or_else(|| self.instance_brief(key))
    }

    pub(super) fn delivery_write(&mut self, key: &Key) -> Option<Write> {
        let (status, needs_finalizer) = match self.verdict(key)? {
            Verdict::Release => (None, false),
            Verdict::Report { status, needs_finalizer } => (Some(*status), needs_finalizer),
        };
        self.catching_up.remove(key);
        if let Some(record) = self.delivery_records.get(key) {
            let finalizer = record.finalizer_step(DELIVERY_FINALIZER, status.is_none(), needs_finalizer);
            return Some(record.write::<Delivery>(
                finalizer.into_iter().chain(status.and_then(|status| record.set_status(status))),
            ));
        }
        let fields = self.delivery_facts(key, None)?.status_fields();
        let step: Option<Step> =
            status.as_ref().and_then(|status| self.instance_status_step(key, status, fields));
        let (facade, instance) = self.instance(key)?;
        let needs_finalizer = needs_finalizer && !facade.turns_away(instance);
        let finalizer = instance.record.finalizer_step(DELIVERY_FINALIZER, status.is_none(), needs_finalizer);
        Some(instance.record.write_as(facade.blueprint.resource.clone()?, finalizer.into_iter().chain(step)))
    }

    fn delivery_facts<'a>(
        &'a self,
        key: &'a Key,
        rollout: Option<&'a spokesync_api::RolloutStatus>,
    ) -> Option<Facts<'a>> {
        let plan = self.deliveries.plans.get(key)?;
        let sites = self.deliveries.sites_of(key).collect();
        Some(Facts { plan, sites, renders: &self.bench.renders, dependant: self.dependant(plan), rollout })
    }

    fn verdict(&mut self, key: &Key) -> Option<Verdict> {
        let rollout = self.review_delivery_rollout(key);
        let (Stored { generation, request, status, .. }, facts) =
            (self.stored(key)?, self.delivery_facts(key, rollout.as_ref())?);
        let (plan, stored) = (facts.plan, status.cloned().unwrap_or_default());
        let is_about_this =
            stored.observed_generation == generation && stored.last_handled_reconcile_at == request;
        let report = |status, needs_finalizer| {
            let status = DeliveryStatus {
                observed_generation: generation,
                last_handled_reconcile_at: request,
                ..status
            };
            Some(Verdict::Report { status: status.into(), needs_finalizer })
        };
        let unserved = self.unserved(namespace_of(key));
        let is_held = facts.dependant.is_some()
            || plan.spec.suspend && !plan.orphans()
            || facts.sites.iter().any(|(_, site)| site.holds_finalizer);
        if plan.is_deleting && (!is_held || unserved.is_some()) {
            return Some(Verdict::Release);
        } else if let Some(outlook) = unserved {
            let conditions = conditions(&outlook, true, &stored.conditions, self.now.wall);
            return report(
                DeliveryStatus {
                    conditions,
                    compliance_state: Some(Compliance::NonCompliant),
                    // Or a revision that has failed would get another try when the grant returns.
                    rollout: stored.rollout,
                    ..Default::default()
                },
                false,
            );
        }
        // A hub that has just started has yet to fetch, render and hear what its stored status says.
        let is_unheard = |(cluster, site): &(&ClusterName, &Site)| {
            self.fleet.members.get(*cluster).is_some_and(|member| member.link != Link::Disconnected)
                && site.lines.iter().any(|line| {
                    line.outlook.state != UnitState::Failed
                        && ["Loading", "Fetching", "Rendering", READING, APPLYING]
                            .contains(&&*line.outlook.reason)
                })
        };
        // Only a cluster itself knows what it keeps.
        let may_have_more_sites = || {
            (plan.spec.suspend || plan.spec.keep_on_selector_mismatch || plan.fault().is_some())
                && self.fleet.members.values().any(|member| member.link == Link::Expected)
        };
        let is_catching_up = self.in_grace()
            && self.catching_up.contains(key)
            && is_about_this
            && (stored.rollout == rollout || rollout.iter().any(|rollout| rollout.undecided))
            && (facts.sites.iter().any(is_unheard) || may_have_more_sites());
        if is_catching_up { None } else { report(facts.status(&stored, self.now.wall), true) }
    }
}
