//! Packages: what each is given by its Sources, who uses it, and its status.

use std::{
    collections::{BTreeMap, BTreeSet},
    mem,
    sync::Arc,
};

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use spokesync_api::{
    ArtifactStatus, Condition, PackageSpec, PackageStatus, Reason, SourceSpec, StageStatus, UnitState,
    names::{PACKAGE_FINALIZER, annotation},
};
use spokesync_proto::UnitId;

use super::{Hub, Write, WriteKey, records::Record};
use crate::{
    deliver::{
        Key, Offer, Package, Plan, Release, Supply, Wishes, key, label, name_of, namespace_of, not_granted,
        title, url_of,
    },
    fleet::Link,
    status::{delivery::conditions, outlook::Outlook},
};

#[derive(Default)]
pub struct Packages {
    pub all: BTreeMap<Key, Package>,
    /// Of those that can be used: by namespace and family.
    families: BTreeMap<Key, Vec<Arc<Release>>>,
    /// The supplies that fetch a pinned revision which its Source has left behind.
    pinned_fetches: BTreeSet<Key>,
    pub is_outdated: bool,
}

impl Packages {
    fn family_of(&self, own: &str, package: &Package) -> &[Arc<Release>] {
        self.families.get(&key(namespace_of(own), &package.spec.family)).map_or(&[], Vec::as_slice)
    }

    /// With its family.
    pub fn release(&self, key: &str) -> Result<(&Arc<Release>, &[Arc<Release>]), Outlook> {
        let name = name_of(key);
        let package = self.all.get(key).ok_or_else(|| {
            Outlook::failed(
                Reason::PackageNotFound,
                format!("there is no Package {name} in namespace {}", namespace_of(key)),
            )
        })?;
        let family = self.family_of(key, package);
        let release =
            family.iter().find(|release| release.name == name).ok_or_else(|| match &package.obstacle {
                Some(obstacle) => {
                    Outlook { message: format!("Package {name}: {}", obstacle.message), ..obstacle.clone() }
                }
                None => Outlook::pending(Reason::Loading, format!("Package {name} is being pinned")),
            })?;
        match self.coming_sibling(key, package) {
            Some(other) => Err(Outlook::pending(
                Reason::Fetching,
                format!("Package {} is being fetched", name_of(other)),
            )),
            None => Ok((release, family)),
        }
    }

    /// After a restart, one that has yet to be fetched again may lie on the way.
    fn coming_sibling(&self, key: &str, package: &Package) -> Option<&Key> {
        let is_coming = |(other, sibling): &(&Key, &Package)| {
            (namespace_of(other), &sibling.spec.family) == (namespace_of(key), &package.spec.family)
                && sibling.obstacle.as_ref().is_some_and(|obstacle| obstacle.state == UnitState::Pending)
                && sibling.stages.iter().any(|stage| !stage.digest.is_empty())
        };
        self.all.iter().find(is_coming).map(|(other, _)| other)
    }
}

impl Record<PackageSpec, PackageStatus> {
    pub(super) fn pins(&self) -> Vec<StageStatus> {
        let stored = self
            .status
            .as_ref()
            .map(|status| &status.stages)
            .filter(|stages| stages.iter().any(|stage| !stage.digest.is_empty()));
        // The annotation may have been copied to another version.
        let restored = || {
            let mut pins: BTreeMap<String, _> =
                serde_json::from_str(self.annotations.get(annotation::PINS)?).ok()?;
            pins.remove(&label(self.spec.as_ref().ok()?))
        };
        stored.cloned().or_else(restored).unwrap_or_default()
    }

    /// The lowest counts. A restore makes all times new, and they are in whole seconds, so the one that is in use wins a tie.
    fn seniority(&self) -> (bool, &Option<Time>, bool, &str) {
        let is_ready =
            self.status.as_ref().is_some_and(|status| Condition::holds(&status.conditions, "Ready"));
        (self.pins().is_empty(), &self.created, !is_ready, &self.name.name)
    }
}

fn snapshot_of(supply: &Supply) -> Result<&spokesync_render::fetch::Snapshot, Outlook> {
    supply.trouble().map_or(Ok(()), Err)?;
    supply.snapshot.as_ref().ok_or_else(|| Outlook::pending(Reason::Fetching, "it is being fetched"))
}

impl Hub {
    pub(super) fn observe_package(&mut self, own: &Key) {
        let record =
            self.package_records.get(own).filter(|record| self.unserved(&record.name.namespace).is_none());
        let labels = record.map(|record| record.labels.clone());
        let mut has_news =
            record.map(|record| &record.uid) != self.packages.all.get(own).map(|package| &package.uid);
        // Its spec cannot change.
        if has_news {
            let package = record.map(|record| Package::new(&record.uid, record.spec.clone()));
            self.packages.all.remove(own);
            self.packages.all.extend(package.map(|package| (own.clone(), package)));
        }
        if let Some((package, labels)) = self.packages.all.get_mut(own).zip(labels) {
            has_news |= mem::replace(&mut package.labels, labels) != package.labels;
            self.pending.sources.extend(package.sources().map(|source| key(namespace_of(own), source)));
        }
        if has_news {
            self.mark_users_of_packages();
        }
        self.packages.is_outdated = true;
        self.pacer.mark(WriteKey::Package(own.clone()), self.now.instant);
    }

    fn mark_users_of_packages(&mut self) {
        let users = self.deliveries.plans.values().filter(|plan| !plan.packages.is_empty());
        self.pending.recipes.extend(users.map(|plan| plan.key.clone()));
        self.facades
            .all
            .keys()
            .for_each(|name| self.pacer.mark(WriteKey::Facade(name.clone()), self.now.instant));
    }

    /// With those of its family that the plan's owner may use.
    pub(super) fn package_for(
        &self,
        plan: &Plan,
        package: &Key,
    ) -> Result<(Arc<Release>, Vec<Arc<Release>>), Outlook> {
        let is_permitted = |name: &str| self.may_use(plan, &key(namespace_of(package), name));
        is_permitted(name_of(package)).then_some(()).ok_or_else(|| not_granted(name_of(package)))?;
        let (target, family) = self.packages.release(package)?;
        Ok((target.clone(), family.iter().filter(|release| is_permitted(&release.name)).cloned().collect()))
    }

    /// On some cluster.
    fn may_use(&self, plan: &Plan, package: &str) -> bool {
        let labels = self
            .packages
            .all
            .get(package)
            .filter(|_| self.is_system(namespace_of(package)))
            .map(|package| &package.labels);
        !plan.borrows(package)
            || labels.is_some_and(|labels| self.tenants.tenancy.may_use_package(plan.namespace(), labels))
    }

    /// One that is being deleted may have lost its last user.
    pub(super) fn mark_departing_packages(&mut self) {
        for (key, _) in self.package_records.iter().filter(|(_, record)| record.deleting) {
            self.pacer.mark(WriteKey::Package(key.clone()), self.now.instant);
        }
    }

    /// They are few, and bear on each other, so all are looked at.
    pub(super) fn update_packages(&mut self) {
        if !mem::take(&mut self.packages.is_outdated) {
            return;
        }
        let (mut all, mut families, mut fetches) =
            (mem::take(&mut self.packages.all), BTreeMap::<_, Vec<_>>::new(), BTreeSet::new());
        let mut eldest = BTreeMap::new();
        for (own, record) in all.iter().filter_map(|(own, package)| {
            Some((key(namespace_of(own), &label(&package.spec)), self.package_records.get(own)?))
        }) {
            let first = eldest.entry(own).or_insert(record);
            *first = std::cmp::min_by_key(*first, record, |record| record.seniority());
        }
        let eldest = BTreeMap::from_iter(
            eldest.into_iter().map(|(version, record)| (version, record.name.name.clone())),
        );

        let mut has_news = false;
        for (own, package) in &mut all {
            let Some(record) = self.package_records.get(own) else { continue };
            let (name, pins, before) =
                (record.name.clone(), record.pins(), (package.obstacle.clone(), package.stages.clone()));
            let fetch_key = |source: &str| key(&name.namespace, &format!("{source}@{}", name.name));
            for source in package.sources() {
                let pin = package.pin_of(source, &pins);
                fetches.extend(pin.and_then(|pin| self.fetch_pinned(own, source, fetch_key(source), pin)));
            }
            let offer = |source: &str| {
                let spec = self.sources.get(&key(&name.namespace, source))?.spec.as_ref().ok()?;
                let pinned = Some(fetch_key(source)).filter(|key| fetches.contains(key));
                let supplies = [key(&name.namespace, source)].into_iter().chain(pinned);
                let snapshots = supplies.filter_map(|key| self.supplies.get(&key)).map(snapshot_of).collect();
                Some(Offer { url: url_of(spec), is_a_repository: spec.helm.is_some(), snapshots })
            };
            let rival = eldest
                .get(&key(&name.namespace, &label(&package.spec)))
                .filter(|eldest| **eldest != name.name);
            package.examine(&name.name, &pins, rival.map(String::as_str), offer);
            has_news |= before != (package.obstacle.clone(), package.stages.clone());
            let is_usable =
                package.obstacle.is_none() && (package.is_pinned(&pins) || self.settings.is_preview);
            families
                .entry(key(&name.namespace, &package.spec.family))
                .or_default()
                .extend(package.release.clone().filter(|_| is_usable));
        }
        // One that has given its content is dropped here at the next change, which its Package's status is.
        self.packages.pinned_fetches.difference(&fetches).for_each(|key| self.supplies.remove(key));
        let names = |families: &BTreeMap<Key, Vec<Arc<Release>>>| {
            Vec::from_iter(families.values().flatten().map(|release| release.digest))
        };
        has_news |= names(&families) != names(&self.packages.families);
        self.packages = Packages { all, families, pinned_fetches: fetches, is_outdated: false };
        if has_news {
            self.mark_users_of_packages();
            self.packages
                .all
                .keys()
                .for_each(|key| self.pacer.mark(WriteKey::Package(key.clone()), self.now.instant));
        }
    }

    /// Returns `fetch_key` if the Source has moved on, or fails, so that the pinned revision needs a fetch of its own.
    fn fetch_pinned(
        &mut self,
        package: &Key,
        source: &str,
        fetch_key: Key,
        pin: &StageStatus,
    ) -> Option<Key> {
        let source = key(namespace_of(package), source);
        let record = self.sources.get(&source)?;
        // A chart is asked for by its exact version.
        let spec = record.spec.as_ref().ok().filter(|spec| spec.helm.is_none())?;
        let is_needed = match snapshot_of(self.supplies.get(&source)?) {
            Ok(snapshot) => snapshot
                .artifact
                .as_ref()
                .is_none_or(|files| format!("sha256:{}", files.digest) != pin.digest),
            Err(obstacle) => {
                obstacle.state == UnitState::Failed
                    || obstacle.reason == Reason::Suspended
                    || self.packages.pinned_fetches.contains(&fetch_key)
            }
        };
        is_needed.then_some(())?;
        let stored = ArtifactStatus {
            revision: pin.revision.clone(),
            digest: pin.digest.clone(),
            size: 0,
            last_update_time: Time(self.now.wall),
        };
        let wishes = Wishes {
            name: &record.name,
            uid: &record.uid,
            spec: &SourceSpec { suspend: true, ..spec.clone() },
            stored: Some(&stored),
            charts: BTreeSet::new(),
            requests: self.package_records.get(package).map(Record::reconcile_at).into_iter().collect(),
            reach: self.reach(namespace_of(package)),
        };
        self.supplies.update(
            &fetch_key,
            &wishes,
            self.configs.of(namespace_of(package)),
            self.settings.limits,
            self.now.instant,
        );
        Some(fetch_key)
    }

    /// Who keeps it from being deleted.
    fn user_of(&self, own: &Key, package: &Package) -> Option<String> {
        // One that has never been usable must be able to make way for a corrected one.
        (package.release.is_some() || !self.package_records.get(own)?.pins().is_empty()).then_some(())?;
        let (label, is_system) = (label(&package.spec), self.is_system(namespace_of(own)));
        let mut plans =
            self.deliveries.plans.values().filter(|plan| self.unserved(plan.namespace()).is_none());
        let delivery = plans.find(|plan| plan.packages.contains(own) && self.may_use(plan, own));
        let mut facades = self.facades.all.iter().filter(|_| is_system);
        let facade = facades.find(|(_, facade)| facade.blueprint.spec.package_ref.name == name_of(own));
        let is_duplicate =
            package.obstacle.as_ref().is_some_and(|obstacle| obstacle.reason == Reason::DuplicateVersion);
        let clusters = self.fleet.members.iter().filter(|(_, member)| {
            let may_be_it = |id: &UnitId| {
                is_system || id.as_component().is_some_and(|(key, _)| namespace_of(key) == namespace_of(own))
            };
            let mut holdings = member.holdings.iter().flatten().filter(|(id, _)| may_be_it(id));
            member.link == Link::Expected
                || holdings.any(|(_, holding)| [&holding.package, &holding.ready_package].contains(&&label))
        });
        let cluster = || clusters.map(|(name, _)| name).min().filter(|_| !is_duplicate);
        // A tenant learns of no cluster this way.
        let on = |cluster| {
            if is_system { format!("cluster {cluster} may have it") } else { "a cluster may have it".into() }
        };
        (facade.map(|(name, _)| format!("Facade {name} names it")))
            .or_else(|| delivery.map(|plan| format!("{} names it", title(&plan.key))))
            .or_else(|| cluster().map(on))
    }

    pub(super) fn package_write(&self, key: &Key) -> Option<Write> {
        let (record, package) = (self.package_records.get(key)?, self.packages.all.get(key));
        let user = package.filter(|_| record.deleting).and_then(|package| self.user_of(key, package));
        if record.deleting && user.is_none() {
            return Some(record.write::<spokesync_api::Package>(record.drop_finalizer(PACKAGE_FINALIZER)));
        }
        let stored = record.status.clone().unwrap_or_default();
        let obstacle = self.unserved(&record.name.namespace).or_else(|| package?.obstacle.clone());
        // A fetch that only repeats an earlier one, as after a restart, is no news until it has ended.
        if obstacle.as_ref().is_some_and(|obstacle| obstacle.state == UnitState::Pending)
            && Condition::holds(&stored.conditions, "Ready")
        {
            return None;
        }
        let is_stalled = obstacle.as_ref().is_some_and(|obstacle| {
            matches!(
                obstacle.reason,
                Reason::InvalidSpec | Reason::DuplicateVersion | Reason::NamespaceNotServed
            )
        });
        let outlook = obstacle.unwrap_or_else(|| match user {
            Some(user) => Outlook::new(
                UnitState::Ready,
                Reason::InUse,
                format!("it is deleted once it is unused; {user}"),
            ),
            None => Outlook::new(UnitState::Ready, Reason::Pinned, "its content is fixed"),
        });
        let upgrades = package.and_then(|package| match self.packages.coming_sibling(key, package) {
            Some(_) => Some(stored.available_upgrades.clone()),
            None => Some(package.release.as_ref()?.upgrades(self.packages.family_of(key, package))),
        });
        let status = PackageStatus {
            observed_generation: record.generation,
            last_handled_reconcile_at: record.reconcile_at(),
            conditions: conditions(&outlook, is_stalled, &stored.conditions, self.now.wall),
            stages: package
                .map(|package| package.stages.clone())
                .filter(|stages| !stages.is_empty())
                .unwrap_or(stored.stages),
            available_upgrades: upgrades.unwrap_or_default(),
        };
        let finalizer = package.and_then(|_| record.add_finalizer(PACKAGE_FINALIZER));
        Some(record.write::<spokesync_api::Package>(finalizer.into_iter().chain(record.set_status(status))))
    }
}
