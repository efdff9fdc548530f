//! What Deliveries and Facades' instances have in common: each is the owner of a plan, and shows how that stands.

use serde_json::json;
use spokesync_api::{
    Compliance, Delivery, DeliveryStatus, Reason,
    names::{ClusterName, DELIVERY_FINALIZER},
};
use spokesync_runtime::ResourceType;

use super::{Hub, Step, Write};
use crate::{
    deliver::{Brief, Key, Site, namespace_of},
    fleet::Link,
    status::delivery::{Facts, conditions},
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
    Report(Box<DeliveryStatus>),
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

    /// It is to be delivered, and so needs one.
    pub(super) fn lacks_finalizer(&self, key: &Key) -> bool {
        self.unserved(namespace_of(key)).is_none() && self.finalizer_write(key).is_some()
    }

    /// It goes out by itself and at once, as nothing is sent before it is stored.
    pub(super) fn finalizer_write(&self, key: &Key) -> Option<Write> {
        if let Some(record) = self.delivery_records.get(key) {
            return Some(record.write::<Delivery>([record.add_finalizer(DELIVERY_FINALIZER)?]));
        }
        let (facade, instance) =
            self.instance(key).filter(|(facade, instance)| !facade.turns_away(instance))?;
        let step = instance.record.add_finalizer(DELIVERY_FINALIZER)?;
        Some(instance.record.write_as(facade.blueprint.resource.clone()?, [step]))
    }

    pub(super) fn delivery_write(&mut self, key: &Key) -> Option<Write> {
        let verdict = self.verdict(key)?;
        self.catching_up.remove(key);
        if let Some(record) = self.delivery_records.get(key) {
            return Some(record.write::<Delivery>(match verdict {
                Verdict::Release => record.drop_finalizer(DELIVERY_FINALIZER),
                Verdict::Report(status) => record.set_status(*status),
            }));
        }
        let step: Option<Step> = match verdict {
            Verdict::Release => self.instance(key)?.1.record.drop_finalizer(DELIVERY_FINALIZER),
            Verdict::Report(status) => {
                let facts = self.delivery_facts(key, None)?;
                self.instance_status_step(key, &status, facts.status_fields(), facts.status_error())
            }
        };
        let (facade, instance) = self.instance(key)?;
        Some(instance.record.write_as(facade.blueprint.resource.clone()?, step))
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
        let report = |status| {
            let status = DeliveryStatus {
                observed_generation: generation,
                last_handled_reconcile_at: request,
                ..status
            };
            Some(Verdict::Report(status.into()))
        };
        let unserved = self.unserved(namespace_of(key));
        let is_held = facts.dependant.is_some()
            || plan.spec.suspend && !plan.orphans()
            || facts.sites.iter().any(|(_, site)| site.holds_finalizer);
        let goes_with_its_crd =
            self.instance(key).is_some_and(|(facade, instance)| facade.lets_go_of(instance));
        if goes_with_its_crd || plan.is_deleting && (!is_held || unserved.is_some()) {
            return Some(Verdict::Release);
        } else if let Some(outlook) = unserved {
            let conditions = conditions(&outlook, true, &stored.conditions, self.now.wall);
            return report(DeliveryStatus {
                conditions,
                compliance_state: Some(Compliance::NonCompliant),
                // Or a revision that has failed would get another try when the grant returns.
                rollout: stored.rollout,
                ..Default::default()
            });
        }
        // A hub that has just started has yet to fetch, render and hear what its stored status says.
        let is_unheard = |(cluster, site): &(&ClusterName, &Site)| {
            self.fleet.members.get(*cluster).is_some_and(|member| member.link != Link::Disconnected)
                && site
                    .lines
                    .iter()
                    .any(|line| line.outlook.is_brief() || line.outlook.reason == Reason::Applying)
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
        if is_catching_up {
            return None;
        }
        report(DeliveryStatus {
            observed_inputs: self.observed_inputs(key),
            ..facts.status(&stored, self.now.wall)
        })
    }
}
