//! From what has changed to the Deliveries' plans and sites that it bears on, and back to their objects.

use std::{collections::BTreeSet, iter, mem, time::Duration};

use serde_json::json;
use spokesync_api::{
    Compliance, Delivery, DeliveryStatus, UnitState,
    names::{ClusterName, DELIVERY_FINALIZER, annotation},
};
use spokesync_proto::{Digest, UnitId};
use spokesync_render::render::KnownRepository;
use spokesync_runtime::ResourceType;

use super::{Action, Hub, Write, WriteKey};
use crate::{
    deliver::{Key, Plan, RenderDone, Site, Situation, Surroundings, is_in_cycle},
    fleet::{Holdings, Link},
    status::delivery::{Facts, conditions},
};

/// Progress that lasts less than this is not written. Arrival is, at once.
const GATHER: Duration = Duration::from_secs(1);
const PROMPT: Duration = Duration::from_millis(25);

impl Hub {
    /// Each step marks work only for a later one.
    pub(super) fn update_deliveries(&mut self) {
        let mut has_other_dependencies = false;
        for key in mem::take(&mut self.pending.plans) {
            has_other_dependencies |= self.update_plan(&key);
            self.follow_delivery_rollout(&key);
        }
        if has_other_dependencies {
            self.find_cycles();
        }
        mem::take(&mut self.pending.sources).iter().for_each(|key| self.update_source(key));
        self.update_packages();
        self.refresh_recipes();
        while let Some((key, cluster)) = self.pending.sites.pop_first() {
            self.update_site(&key, &cluster);
        }
        let now = self.now.instant;
        self.actions
            .extend(iter::from_fn(|| self.supplies.next_job(now)).map(|job| Action::FetchSource(job.into())));
        self.actions
            .extend(iter::from_fn(|| self.renders.next_job(now)).map(|job| Action::Render(job.into())));
        self.release_batch();
    }

    /// Returns whether what depends on what may have changed.
    fn update_plan(&mut self, key: &Key) -> bool {
        self.pacer.mark(WriteKey::Delivery(key.clone()), self.now.instant + GATHER);
        let record =
            self.delivery_records.get(key).filter(|record| self.unserved(&record.name.namespace).is_none());
        let owner = record.map(|record| {
            let resource = ResourceType::of::<Delivery>();
            let mut annotations = record.annotations.clone();
            annotations.remove(annotation::LAST_APPLIED);
            let metadata = json!({"namespace": record.name.namespace, "name": record.name.name, "labels": record.labels, "annotations": annotations});
            (record, json!({"apiVersion": resource.api_version(), "kind": resource.kind, "metadata": metadata, "spec": record.spec.as_ref().ok()}))
        });
        // Mostly this is the echo of a write.
        if owner
            .as_ref()
            .zip(self.deliveries.plans.get(key))
            .is_some_and(|((record, owner), plan)| plan.is_of(owner, record.deleting))
        {
            return false;
        }
        let plan =
            owner.map(|(record, owner)| Plan::new(&record.name, record.spec.clone(), owner, record.deleting));
        let earlier = self.deliveries.plans.remove(key);
        let mut has_dependencies = false;
        for plan in plan.iter().chain(&earlier) {
            self.pending.sources.extend(plan.sources.iter().cloned());
            // One that is being deleted may have waited for this.
            let is_deleting =
                |need: &&Key| self.deliveries.plans.get(*need).is_some_and(|other| other.is_deleting);
            self.pending.recipes.extend(plan.needs.iter().filter(is_deleting).cloned());
            has_dependencies |= !plan.needs.is_empty();
        }
        if plan.is_some() && !mem::replace(&mut self.overview.has_asked_for_programs, true) {
            self.actions.push(Action::ProbePrograms);
        }
        self.mark_departing_packages();
        self.catching_up.remove(key);
        self.catching_up.extend((earlier.is_none() && self.in_grace()).then(|| key.clone()));
        self.deliveries.plans.extend(plan.map(|plan| (key.clone(), plan)));
        self.pending.recipes.insert(key.clone());
        has_dependencies
    }

    fn find_cycles(&mut self) {
        let plans = &self.deliveries.plans;
        let needs =
            |key: &str| plans.get(key).into_iter().flat_map(|plan| plan.needs.iter().map(|need| &**need));
        let changed = Vec::from_iter(
            plans
                .values()
                .filter(|plan| plan.is_in_cycle != is_in_cycle(&plan.key, needs))
                .map(|plan| plan.key.clone()),
        );
        for key in changed {
            self.deliveries.plans.entry(key.clone()).and_modify(|plan| plan.is_in_cycle ^= true);
            self.pending.recipes.insert(key);
        }
    }

    fn refresh_recipes(&mut self) {
        if self.pending.recipes.is_empty() {
            return;
        }
        let source = |key: &str| {
            let record = self.sources.get(key)?;
            Some((
                record.spec.as_ref().ok()?,
                (record.generation, record.reconcile_at()),
                self.supplies.get(key)?,
            ))
        };
        let repository = |key: &Key| {
            let (spec, _, supply) = source(key)?;
            Some(KnownRepository {
                name: key.rsplit('/').next()?.into(),
                url: spec.helm.as_ref()?.url.clone(),
                access: supply.access()?.clone(),
            })
        };
        let around = Surroundings {
            configs: &self.configs,
            repositories: self.sources.keys().filter_map(repository).collect(),
            source: &source,
            package: &|key| self.packages.release(key),
        };
        for key in mem::take(&mut self.pending.recipes) {
            self.deliveries.plans.entry(key.clone()).and_modify(|plan| plan.refresh(&around));
            self.pending
                .sites
                .extend(self.fleet.members.keys().map(|cluster| (key.clone(), cluster.clone())));
            self.pacer.mark(WriteKey::Delivery(key), self.now.instant + GATHER);
        }
    }

    /// Its record has changed, or has come back from a write.
    pub(super) fn redescribe(&mut self, cluster: &ClusterName) {
        let record = self.clusters.get(cluster.as_str()).filter(|_| !self.deliveries.plans.is_empty());
        let description = record.map(|record| {
            let spec = record.spec.as_ref().ok();
            Digest::of(
                json!([self.resolver.cluster_labels(cluster), record.annotations, spec, record.deleting])
                    .to_string(),
            )
        });
        let earlier = match description {
            Some(description) => self.descriptions.insert(cluster.clone(), description),
            None => self.descriptions.remove(cluster),
        };
        if description.is_none() || earlier != description {
            self.mark_sites_on(cluster);
        }
    }

    pub(super) fn mark_sites_on(&mut self, cluster: &ClusterName) {
        self.pending.sites.extend(self.deliveries.plans.keys().map(|key| (key.clone(), cluster.clone())));
    }

    pub(super) fn mark_site_of(&mut self, unit: &UnitId, cluster: &ClusterName) {
        let plan = unit.as_component().and_then(|(key, _)| self.deliveries.plans.get(key));
        self.pending.sites.extend(plan.map(|plan| (plan.key.clone(), cluster.clone())));
        // A rollout reads more of a report than a site shows.
        if let Some(plan) = plan.filter(|plan| plan.strategy.is_some()) {
            self.pacer.mark(WriteKey::Delivery(plan.key.clone()), self.now.instant + GATHER);
        }
    }

    pub(super) fn record_holdings(&mut self, cluster: &ClusterName, holdings: Holdings) {
        let Some(member) = self.fleet.members.get_mut(cluster) else { return };
        let earlier = member.holdings.take().unwrap_or_default();
        let differs = |(id, _): &(&UnitId, _)| earlier.get(*id) != holdings.get(*id);
        let changed =
            BTreeSet::from_iter(earlier.iter().chain(&holdings).filter(differs).map(|(id, _)| id.clone()));
        member.holdings = Some(holdings);
        changed.iter().for_each(|id| self.mark_site_of(id, cluster));
        self.mark_departing_packages();
    }

    pub(super) fn record_render(&mut self, done: RenderDone) {
        let key = done.delivery.clone();
        let (clusters, volatile) = self.renders.finish(done, self.now.instant);
        self.deliveries.plans.entry(key.clone()).and_modify(|plan| plan.volatile.extend(volatile));
        self.pending.sites.extend(clusters.into_iter().map(|cluster| (key.clone(), cluster)));
    }

    /// Those in a cycle would wait for each other.
    fn dependant(&self, plan: &Plan) -> Option<&str> {
        let waits = plan.is_deleting && !plan.is_in_cycle;
        self.deliveries
            .plans
            .values()
            .take_while(|_| waits)
            .find(|other| other.needs.contains(&plan.key))?
            .key
            .rsplit('/')
            .next()
    }

    fn update_site(&mut self, key: &Key, cluster: &ClusterName) {
        let mut renders = mem::take(&mut self.renders);
        let site = self.situation(key, cluster).and_then(|situation| situation.site(&mut renders));
        self.renders = renders;
        if site.as_ref() == self.deliveries.site(key, cluster) {
            return;
        }
        let earlier = self.deliveries.put_site(key, cluster, site);
        let (earlier, site) = (earlier.as_ref(), self.deliveries.site(key, cluster));
        let slots = BTreeSet::from_iter(site.into_iter().flat_map(Site::slots));
        earlier
            .into_iter()
            .flat_map(Site::slots)
            .filter(|slot| !slots.contains(slot))
            .for_each(|slot| self.renders.release(slot, cluster));
        if earlier.map(|site| &site.directives) != site.map(|site| &site.directives) {
            self.rush.tell(cluster, self.now.instant);
        }
        if earlier.is_some_and(|site| site.is_ready) != site.is_some_and(|site| site.is_ready) {
            let dependants = self.deliveries.plans.values().filter(|plan| plan.needs.contains(key));
            self.pending.sites.extend(dependants.map(|plan| (plan.key.clone(), cluster.clone())));
        }
        let has_arrived = site.is_none_or(|site| site.is_ready);
        self.pacer.mark(
            WriteKey::Delivery(key.clone()),
            self.now.instant + if has_arrived { PROMPT } else { GATHER },
        );
        self.reports.mark(cluster, self.now.instant);
    }

    fn situation<'a>(&'a self, key: &Key, cluster: &'a ClusterName) -> Option<Situation<'a>> {
        let plan = self.deliveries.plans.get(key)?;
        let is_unmet = |need: &&Key| self.deliveries.site(need, cluster).is_none_or(|site| !site.is_ready);
        Some(Situation {
            plan,
            cluster,
            member: self.fleet.members.get(cluster)?,
            labels: self.resolver.cluster_labels(cluster),
            annotations: &self.clusters.get(cluster.as_str())?.annotations,
            is_suspended: self.is_suspended(cluster),
            earlier: self.deliveries.site(key, cluster),
            unmet: plan.needs.iter().find(is_unmet).and_then(|need| need.rsplit('/').next()),
            dependant: self.dependant(plan),
            salt: &self.settings.hub_id,
            clearance: self.delivery_clearance(key),
        })
    }

    pub(super) fn delivery_write(&mut self, key: &Key) -> Option<Write> {
        let (rollout, record) = (self.review_delivery_rollout(key), self.delivery_records.get(key)?);
        let stored = record.status.clone().unwrap_or_default();
        let (generation, request) = (record.generation, record.reconcile_at());
        let stamped = |status| DeliveryStatus {
            observed_generation: generation,
            last_handled_reconcile_at: request.clone(),
            ..status
        };
        let Some(plan) = self.deliveries.plans.get(key) else {
            let conditions =
                conditions(&self.unserved(&record.name.namespace)?, true, &stored.conditions, self.now.wall);
            let status = DeliveryStatus {
                conditions,
                compliance_state: Some(Compliance::NonCompliant),
                ..DeliveryStatus::default()
            };
            return Some(record.write::<Delivery>(record.set_status(stamped(status))));
        };
        let facts = Facts {
            plan,
            sites: self.deliveries.sites_of(key).collect(),
            renders: &self.renders,
            dependant: self.dependant(plan),
            rollout: rollout.as_ref(),
        };
        let is_held = facts.dependant.is_some()
            || plan.spec.suspend && !plan.orphans()
            || facts.sites.iter().any(|(_, site)| site.holds_finalizer);
        if plan.is_deleting && !is_held {
            return Some(record.write::<Delivery>(record.drop_finalizer(DELIVERY_FINALIZER)));
        }
        // A hub that has just started has yet to fetch, render and hear what its stored status says.
        let is_unheard = |(cluster, site): &(&ClusterName, &Site)| {
            self.fleet.members.get(*cluster).is_some_and(|member| member.link != Link::Disconnected)
                && site.lines.iter().any(|line| {
                    line.outlook.state != UnitState::Failed
                        && ["Loading", "Fetching", "Rendering", "Applying"].contains(&&*line.outlook.reason)
                })
        };
        // Only a cluster itself knows what it keeps.
        let may_have_more_sites = || {
            (plan.spec.suspend || plan.spec.keep_on_selector_mismatch || plan.fault().is_some())
                && self.fleet.members.values().any(|member| member.link == Link::Expected)
        };
        let is_about_this =
            stored.observed_generation == generation && stored.last_handled_reconcile_at == request;
        if self.in_grace()
            && self.catching_up.contains(key)
            && is_about_this
            && (stored.rollout == rollout || rollout.iter().any(|rollout| rollout.undecided))
            && (facts.sites.iter().any(is_unheard) || may_have_more_sites())
        {
            return None;
        }
        let finalizer = record.add_finalizer(DELIVERY_FINALIZER);
        let write = record.write::<Delivery>(
            finalizer.into_iter().chain(record.set_status(stamped(facts.status(&stored, self.now.wall)))),
        );
        self.catching_up.remove(key);
        Some(write)
    }
}
