//! From what has changed to the Deliveries' plans and sites that it bears on.

use std::{
    cell::RefCell,
    collections::{BTreeMap, BTreeSet},
    iter, mem,
    sync::Arc,
    time::{Duration, Instant},
};

use spokesync_api::names::ClusterName;
use spokesync_proto::{
    UnitId,
    wire::{Holding, answer::Finding},
};
use spokesync_render::render::{KnownRepository, Question, Repositories};

use super::{Action, Hub, WriteKey};
use crate::{
    deliver::{
        Key, Plan, RenderDone, Site, Situation, Surroundings, Workbench, is_in_cycle, name_of, namespace_of,
    },
    fleet::Holdings,
    tenancy::Refusal,
};

/// Progress that lasts less than this is not written. Arrival is, at once.
pub(super) const GATHER: Duration = Duration::from_secs(1);
const PROMPT: Duration = Duration::from_millis(25);
/// Of one cluster. They are its agent's word, and must not fill the hub's memory.
const MAX_HOLDINGS: usize = 50_000;

impl Hub {
    /// Each step marks work only for a later one.
    pub(super) fn update_deliveries(&mut self) {
        let mut has_other_dependencies = false;
        for key in mem::take(&mut self.pending.plans) {
            has_other_dependencies |= self.update_plan(&key);
            self.follow_finalizer(&key);
            self.follow_delivery_rollout(&key);
        }
        if has_other_dependencies {
            self.find_cycles();
        }
        mem::take(&mut self.pending.sources).iter().for_each(|key| self.update_source(key));
        self.update_packages();
        self.refresh_recipes();
        self.pending.sites.extend(self.deliveries.take_expired(self.now.wall.as_second()));
        while let Some((key, cluster)) = self.pending.sites.pop_first() {
            self.update_site(&key, &cluster);
        }
        let now = self.now.instant;
        self.actions
            .extend(iter::from_fn(|| self.supplies.next_job(now)).map(|job| Action::FetchSource(job.into())));
        self.actions
            .extend(iter::from_fn(|| self.bench.renders.next_job(now)).map(|job| Action::Render(job.into())));
        self.actions
            .extend(self.bench.lookups.changes.drain(..).map(|(id, lookup)| Action::LookUp(id, lookup)));
        self.release_batch();
    }

    /// Returns whether what depends on what may have changed.
    fn update_plan(&mut self, key: &Key) -> bool {
        self.pacer.mark(WriteKey::Delivery(key.clone()), self.now.instant + GATHER);
        let brief = self.brief(key);
        // Mostly this is the echo of a write.
        if brief.as_ref().zip(self.deliveries.plans.get(key)).is_some_and(|(brief, plan)| plan.is_of(brief)) {
            return false;
        }
        let plan = brief.map(|brief| Plan::new(key, brief, &self.settings.namespace));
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

    fn follow_finalizer(&mut self, key: &Key) {
        let is_stored =
            self.settings.is_preview || self.stored(key).is_some_and(|stored| stored.has_finalizer);
        if self.lacks_finalizer(key) {
            self.pacer.mark(WriteKey::Delivery(key.clone()), self.now.instant);
        }
        let Some(plan) = self.deliveries.plans.get_mut(key) else { return };
        if mem::replace(&mut plan.has_finalizer, is_stored) != is_stored {
            self.pending
                .sites
                .extend(self.deliveries.sites_of(key).map(|(cluster, _)| (key.clone(), cluster.clone())));
        }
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
        let repositories = RefCell::default();
        self.follow_configs(&self.settings.namespace.clone());
        for key in mem::take(&mut self.pending.recipes) {
            if let Some(mut plan) = self.deliveries.plans.remove(&key) {
                if plan.spec.components.iter().any(|component| !component.values_from.is_empty()) {
                    self.follow_configs(plan.namespace());
                }
                self.refresh(&mut plan, &repositories);
                self.deliveries.plans.insert(key.clone(), plan);
            }
            self.pending
                .sites
                .extend(self.fleet.members.keys().map(|cluster| (key.clone(), cluster.clone())));
            self.pacer.mark(WriteKey::Delivery(key), self.now.instant + GATHER);
        }
    }

    /// `repositories` are those of the namespaces that earlier plans have needed.
    fn refresh(&self, plan: &mut Plan, repositories: &RefCell<BTreeMap<String, Arc<Repositories>>>) {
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
                name: name_of(key).into(),
                url: spec.helm.as_ref()?.url.clone(),
                access: supply.access()?.clone(),
            })
        };
        let gather = |namespace: &str| {
            let known = self
                .sources
                .keys()
                .filter(|key| namespace_of(key) == namespace)
                .filter_map(repository)
                .collect();
            Arc::new(Repositories { namespace: namespace.into(), known, reach: self.reach(namespace) })
        };

        let packages =
            BTreeMap::from_iter(plan.packages.iter().map(|key| (key.clone(), self.package_for(plan, key))));
        plan.refresh(&Surroundings {
            configs: self.configs.of(plan.namespace()),
            system_configs: self.configs.of(&self.settings.namespace),
            repositories: &|namespace| {
                repositories.borrow_mut().entry(namespace.into()).or_insert_with(|| gather(namespace)).clone()
            },
            source: &source,
            packages,
            package_uid: &|key| {
                self.packages.all.get(key).map(|package| package.uid.clone()).unwrap_or_default()
            },
            sandbox: self.settings.sandbox.as_ref(),
            is_a_tenants: !self.is_system(plan.namespace()),
        });
    }

    /// Its record has changed, or has come back from a write.
    pub(super) fn redescribe(&mut self, cluster: &ClusterName) {
        let description = if self.deliveries.plans.is_empty() { None } else { self.description(cluster) };
        let earlier = match description {
            Some(description) => self.descriptions.insert(cluster.clone(), description),
            None => self.descriptions.remove(cluster),
        };
        if description.is_none() || earlier != description {
            self.mark_sites_on(cluster);
            // Their status says which state of the cluster it is about.
            for (key, _) in self.deliveries.sites_on(cluster) {
                self.pacer.mark(WriteKey::Delivery(key.clone()), self.now.instant + GATHER);
            }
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

    pub(super) fn replace_holdings(&mut self, cluster: &ClusterName, holdings: Holdings) {
        let Some(member) = self.fleet.members.get_mut(cluster) else { return };
        let earlier = member.holdings.get_or_insert_default();
        let ended = earlier.keys().filter(|id| !holdings.contains_key(*id)).map(|id| (id.clone(), None));
        let changed = holdings.iter().filter(|(id, holding)| earlier.get(*id) != Some(holding));
        let changes = ended.chain(changed.map(|(id, holding)| (id.clone(), Some(holding.clone())))).collect();
        self.change_holdings(cluster, changes);
    }

    pub(super) fn change_holdings(&mut self, cluster: &ClusterName, changes: Vec<(UnitId, Option<Holding>)>) {
        if changes.is_empty() {
            return;
        }
        for (id, holding) in changes {
            self.mark_site_of(&id, cluster);
            let Some(member) = self.fleet.members.get_mut(cluster) else { return };
            let holdings = member.holdings.get_or_insert_default();
            match holding {
                Some(holding) if holdings.len() < MAX_HOLDINGS || holdings.contains_key(&id) => {
                    holdings.insert(id, holding)
                }
                _ => holdings.remove(&id),
            };
        }
        self.reports.mark(cluster, self.now.instant);
        self.mark_departing_packages();
    }

    pub(super) fn record_render(&mut self, done: RenderDone) {
        let key = done.delivery.clone();
        let clusters = self.bench.renders.finish(done, self.now.instant);
        self.pending.sites.extend(clusters.into_iter().map(|cluster| (key.clone(), cluster)));
    }

    /// The cluster has connected.
    pub(super) fn resume_renders(&mut self, cluster: &ClusterName) {
        for (key, site) in self.deliveries.sites_on(cluster) {
            site.slots().for_each(|slot| self.bench.renders.resume(key, slot));
            self.pending.sites.insert((key.clone(), cluster.clone()));
        }
    }

    /// The two clocks can drift apart, so it is never far ahead.
    pub(super) fn next_expiry(&self) -> Option<Instant> {
        let seconds = self.deliveries.next_expiry()?.saturating_sub(self.now.wall.as_second());
        Some(self.now.instant + Duration::from_secs(seconds.clamp(0, 3600).unsigned_abs()))
    }

    pub(super) fn record_answer(&mut self, from: Option<&ClusterName>, id: &[u8], finding: Finding) {
        self.pending.sites.append(&mut self.bench.lookups.record(from, id, finding));
    }

    /// Those in a cycle would wait for each other, and no tenant may keep the hub's own from going.
    pub(super) fn dependant(&self, plan: &Plan) -> Option<&str> {
        let waits = plan.is_deleting && !plan.is_in_cycle;
        let mut others = self.deliveries.plans.values().take_while(|_| waits);
        others
            .find(|other| other.needs.contains(&plan.key) && other.namespace() == plan.namespace())
            .map(|other| &*other.key)
    }

    fn update_site(&mut self, key: &Key, cluster: &ClusterName) {
        let mut bench = mem::take(&mut self.bench);
        let site = self.site(key, cluster, &mut bench);
        self.bench = bench;
        if site.as_ref().is_none_or(|site| !site.is_being_rendered) {
            self.taker_has_arrived(key, cluster);
        }
        if site.as_ref() == self.deliveries.site(key, cluster) {
            return;
        }
        let earlier = self.deliveries.put_site(key, cluster, site);
        if let Some(earlier) = earlier.as_ref().filter(|_| self.is_lost_with_its_crd(key)) {
            self.keep_unconfirmed(key, cluster, earlier);
        }
        let (earlier, site) = (earlier.as_ref(), self.deliveries.site(key, cluster));
        let slots = BTreeSet::from_iter(site.into_iter().flat_map(Site::slots));
        earlier
            .into_iter()
            .flat_map(Site::slots)
            .filter(|slot| !slots.contains(slot))
            .for_each(|slot| self.bench.renders.release(slot, cluster));
        let [before, after] = [earlier, site]
            .map(|site| Vec::<&Arc<Question>>::from_iter(site.into_iter().flat_map(Site::questions)));
        if before != after {
            let asker = (key.clone(), cluster.clone());
            before
                .iter()
                .filter(|question| !after.contains(question))
                .for_each(|question| self.bench.lookups.release(&asker, question));
            // Another may have asked the same, and have the answer.
            self.pending.sites.insert(asker);
        }
        if earlier.map(|site| &site.directives) != site.map(|site| &site.directives) {
            self.rush.tell(key, cluster, self.now.instant);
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

    /// A cluster that is not granted has no site: its units are withdrawn, and no status names it.
    fn site(&self, key: &Key, cluster: &ClusterName, bench: &mut Workbench) -> Option<Site> {
        let (plan, member, labels) =
            (self.deliveries.plans.get(key)?, self.fleet.members.get(cluster)?, self.labels_of(cluster)?);
        let pass = match self.pass(plan.namespace(), labels) {
            Err(Refusal::InDoubt) if !plan.is_deleting => return Site::unspoken(key, member),
            pass => pass.ok()?,
        };
        let is_unmet = |need: &&Key| self.deliveries.site(need, cluster).is_none_or(|site| !site.is_ready);
        // A tenant must not learn what the hub's namespace has.
        let is_missing =
            |need: &Key| namespace_of(need) == plan.namespace() && !self.deliveries.plans.contains_key(need);
        let unmet = plan.needs.iter().find(is_unmet).map(|need| {
            format!("{}{}", name_of(need), if is_missing(need) { ", which does not exist," } else { "" })
        });
        let situation = Situation {
            plan,
            cluster,
            member,
            pass,
            packages: &self.packages.all,
            labels,
            annotations: &self.clusters.get(cluster.as_str())?.annotations,
            is_suspended: self.is_suspended(cluster),
            earlier: self.deliveries.site(key, cluster),
            unmet: unmet.as_deref(),
            dependant: self.dependant(plan),
            system: &self.settings.namespace,
            salt: &self.settings.hub_id,
            now: self.now.wall,
            clearance: self.delivery_clearance(key),
        };
        situation.site(bench)
    }
}
