//! From what has changed to the units that it bears on, and from units to each cluster's picture.

use std::{
    collections::{BTreeMap, BTreeSet},
    mem,
};

use spokesync_api::names::{ClusterName, annotation};
use spokesync_proto::{Directive, ObjectKey, Picture, Reserved, Unit, UnitId, wire::Orders};
use spokesync_runtime::Name;

use super::{Action, Fetch, Hub, WriteKey, deletions::Review};
use crate::{
    BindingName,
    deliver::kind_of,
    units::{BindingUnit, Sources, Standing},
};

/// What one Binding has to catch up with.
#[derive(Default)]
struct News {
    objects: BTreeSet<ObjectKey>,
    /// Clusters that it gained or lost.
    moved: BTreeSet<ClusterName>,
    /// Clusters for which one of its objects has another expansion.
    expanded: BTreeSet<ClusterName>,
    /// Its rule or its terms changed, or how much is known of its kinds.
    general: bool,
}

/// Where a Binding that is on hold stays although it is not bound there.
pub struct Hold {
    /// Which clusters have it, or should, is not known: its spec is unusable, or it was on hold when the
    /// hub started.
    everywhere: bool,
    /// Those that it has lost meanwhile, or that have been told for the reason above.
    clusters: BTreeSet<ClusterName>,
}

impl Hub {
    pub(super) fn update_units(&mut self) {
        let news = self.gather_news();
        let may_remove = |news: &News| news.general || !news.objects.is_empty() || !news.moved.is_empty();
        if self.review == Review::Idle && news.values().any(may_remove) && self.brake.has_absentees() {
            self.review_deletions();
        }
        for (name, news) in news {
            self.update_unit(&name, &news);
            self.update_leaving(&name, &news.moved);
            self.update_status_requests(&name, news);
            self.mark_status(&name);
        }
    }

    fn gather_news(&mut self) -> BTreeMap<BindingName, News> {
        let changes = self.resolver.take_changes();
        self.fetch_bodies(changes.bodies_needed);
        for namespace in changes.unstored_guards {
            self.pacer.mark(WriteKey::Guard(namespace), self.now.instant);
        }
        if mem::take(&mut self.pending.transforms) {
            self.apply_transforms();
        }
        let mut news = BTreeMap::<_, News>::new();
        for name in mem::take(&mut self.pending.units).into_iter().chain(changes.bindings) {
            news.entry(name).or_default().general = true;
        }
        for (name, objects) in changes.objects {
            objects.iter().for_each(|key| self.customizer.update_object(key, &self.resolver));
            news.entry(name).or_default().objects = objects;
        }
        for (name, moved) in changes.destinations {
            self.customizer.update_clusters(&moved, &self.resolver);
            news.entry(name).or_default().moved = moved;
        }

        let rendered = self.customizer.take_changes();
        for key in &rendered.forms {
            for (name, ..) in self.resolver.uses_of(key) {
                news.entry(name.clone()).or_default().objects.insert(key.clone());
            }
        }
        for (key, clusters) in &rendered.expansions {
            for (name, ..) in self.resolver.uses_of(key) {
                news.entry(name.clone()).or_default().expanded.extend(clusters.iter().cloned());
            }
            self.mark_return(key);
        }
        for key in &changes.observed {
            self.mark_return(key);
            for subject in self.combiner.subjects_of(key).cloned().collect::<Vec<_>>() {
                self.update_subject(subject, &BTreeSet::new());
            }
        }
        news
    }

    fn update_unit(&mut self, name: &BindingName, news: &News) {
        self.pending.pictures.extend(news.moved.iter().cloned());
        let (is_warm, now) = (self.is_warm(), Some(self.now.instant));
        for cluster in &news.moved {
            self.fleet.members.entry(cluster.clone()).and_modify(|member| member.moved_at = now);
        }
        if let (Some(placement), Some(terms)) = (self.resolver.placement(name), self.terms.get(name)) {
            let sources = Sources { placement, resolver: &self.resolver, customizer: &self.customizer };
            let unit = self.units.entry(name.clone()).or_insert_with(|| BindingUnit::new(name));
            let is_edited = news.general || !news.objects.is_empty() || !news.expanded.is_empty();
            // What comes in while it is loading belongs to the edit that started that.
            if is_warm && is_edited && (!unit.loading || unit.changed_at.is_none()) {
                unit.changed_at = now;
            }
            news.objects.iter().for_each(|key| unit.update_object(key, &sources));
            unit.update_clusters(news.moved.iter().chain(&news.expanded));
            if news.general {
                unit.update_all_clusters();
            }
            let shortfall = |unit: &BindingUnit| [true, false].map(|is_offered| unit.falls_short(is_offered));
            let before = shortfall(unit);
            self.pending.pictures.extend(unit.conclude(&sources, terms));
            if shortfall(unit) != before {
                placement
                    .destinations
                    .iter()
                    .for_each(|cluster| self.reports.mark(cluster, self.now.instant));
            }
            if unit.on_hold {
                let hold = self
                    .holds
                    .entry(name.clone())
                    .or_insert(Hold { everywhere: !is_warm, clusters: BTreeSet::new() });
                hold.everywhere |= terms.standing == Standing::Unusable;
                return hold.clusters.extend(news.moved.difference(&placement.destinations).cloned());
            }
        } else {
            self.units.remove(name);
        }
        self.pending.pictures.extend(self.holds.remove(name).into_iter().flat_map(|hold| hold.clusters));
    }

    /// A cluster that a Binding has lost is sent an empty unit first, so that it can report when all has gone.
    fn update_leaving(&mut self, name: &BindingName, moved: &BTreeSet<ClusterName>) {
        let mut leaving = self.leaving.remove(name).unwrap_or_default();
        let Some(placement) = self.resolver.placement(name) else {
            return self.pending.pictures.extend(leaving);
        };
        let id = UnitId::binding(name);
        for cluster in moved {
            let stays = placement.destinations.contains(cluster) || placement.withheld.contains(cluster);
            if !stays && self.fleet.members.get(cluster).is_some_and(|member| member.units.contains_key(&id))
            {
                leaving.insert(cluster.clone());
            } else {
                leaving.remove(cluster);
            }
        }
        if !leaving.is_empty() {
            self.leaving.insert(name.clone(), leaving);
        }
    }

    /// The agent that has just connected may have units of Bindings that lost the cluster under another hub process.
    pub(super) fn resume_leaving(&mut self, cluster: &ClusterName) {
        let Some(member) = self.fleet.members.get(cluster) else { return };
        for name in member.agent.bindings.iter().filter_map(UnitId::as_binding) {
            let Some(to) = self.resolver.placement(name) else { continue };
            if !to.destinations.contains(cluster) && !to.withheld.contains(cluster) {
                self.leaving.entry(name.into()).or_default().insert(cluster.clone());
            }
        }
    }

    /// The cluster has reported on this Binding's unit.
    pub(super) fn review_leaving(&mut self, name: &str, cluster: &ClusterName) {
        let Some(leaving) = self.leaving.get_mut(name) else { return };
        let report =
            self.fleet.members.get(cluster).and_then(|member| member.units.get(&UnitId::binding(name)));
        if report.is_none_or(|report| report.digest == Unit::default().digest() && !report.removing)
            && leaving.remove(cluster)
        {
            self.pending.pictures.insert(cluster.clone());
        }
    }

    fn update_status_requests(&mut self, name: &BindingName, News { mut objects, moved, general, .. }: News) {
        if let Some(placement) = self.resolver.placement(name).filter(|_| general || !moved.is_empty()) {
            let asking = placement
                .objects
                .iter()
                .filter(|(_, m)| m.returns_status() || !m.status_collectors.is_empty());
            objects.extend(asking.map(|(key, _)| key.clone()));
        }
        for key in objects {
            self.mark_return(&key);
            self.update_subject((key, name.clone()), &moved);
        }
        if general {
            self.mark_deferred();
        }
    }

    fn fetch_bodies(&mut self, keys: BTreeSet<ObjectKey>) {
        let keys = Vec::from_iter(keys);
        for keys in keys.chunk_by(|a, b| a.kind == b.kind) {
            let kind = &keys[0].kind;
            let Some(view) = self.resolver.catalog().kinds.get(kind) else { continue };
            let Some(watch) = &view.watch else { continue };
            self.actions.push(Action::Fetch(Fetch {
                kind: kind.clone(),
                watch: watch.id,
                resource: view.served.resource.clone(),
                names: keys.iter().map(|key| Name::new(&key.namespace, &key.name)).collect(),
                by_list: keys.len() > 16 && keys.len() > view.objects.len() / 10,
            }));
        }
    }

    pub(super) fn publish(&mut self) {
        for cluster in mem::take(&mut self.pending.pictures) {
            self.reports.mark(&cluster, self.now.instant);
            if self.is_connected(&cluster) {
                // A cluster that has joined again may lack some labels, so the brake doubts its removals as it would a new hub's.
                let record = self.clusters.get(cluster.as_str());
                let first_join = record.and_then(|record| record.annotations.get(annotation::FIRST_JOIN));
                let installation =
                    format!("{}{}", self.settings.installation, first_join.map_or("", String::as_str));
                let picture = self.picture(&cluster);
                let orders = Orders {
                    suspended: self.is_suspended(&cluster),
                    permit: self.brake.account(&cluster).map_or(0, |account| account.permit),
                    installation,
                };
                self.actions.push(Action::Publish(cluster, picture, orders));
            }
        }
    }

    pub fn picture(&mut self, cluster: &ClusterName) -> Picture {
        let member = self.fleet.members.get(cluster);
        let mut picture = Picture::from_iter(self.resolver.bindings_to(cluster).filter_map(|name| {
            let unit = self.units.get(name)?;
            Some((unit.id.clone(), unit.staged_directive(cluster, member, self.policy_clearance(name))))
        }));
        picture.extend(
            self.deliveries
                .sites_on(cluster)
                .flat_map(|(_, site)| &site.directives)
                .map(|(id, directive)| (id.clone(), directive.clone())),
        );
        for (id, _) in member.into_iter().flat_map(|member| member.holdings.iter().flatten()) {
            let is_unseen = |(key, _): (&str, &str)| {
                !self.deliveries.plans.contains_key(key)
                    && kind_of(key).is_some_and(|kind| self.may_have_unseen(&kind))
            };
            picture.extend(
                id.as_component()
                    .is_some_and(is_unseen)
                    .then(|| (id.clone(), Directive::hold(Reserved::default()))),
            );
        }
        for id in self.facades.all.values().filter_map(|facade| facade.unconfirmed.get(cluster)).flatten() {
            picture.entry(id.clone()).or_insert_with(|| Directive::hold(Reserved::default()));
        }
        for (name, hold) in &mut self.holds {
            if hold.everywhere || hold.clusters.contains(cluster) {
                picture.entry(UnitId::binding(name)).or_insert_with(|| {
                    hold.clusters.insert(cluster.clone());
                    Directive::hold(Reserved::default())
                });
            }
        }
        // A tenant's cluster is not even told the name of what it has never had.
        let has = |id: &UnitId| {
            member.is_some_and(|member| member.agent.bindings.contains(id) || member.units.contains_key(id))
        };
        for id in self.resolver.bindings_withheld_from(cluster).map(|name| UnitId::binding(name)).filter(has)
        {
            picture.insert(id, Directive::hold(Reserved::default()));
        }
        for (name, _) in self.leaving.iter().filter(|(_, clusters)| clusters.contains(cluster)) {
            picture.entry(UnitId::binding(name)).or_insert_with(|| Directive::set(Unit::default()));
        }
        picture
    }
}
