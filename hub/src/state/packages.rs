//! Packages: what each is given by its Sources, who uses it, and its status.

use std::{
    collections::{BTreeMap, BTreeSet},
    mem,
    sync::Arc,
};

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use spokesync_api::{
    ArtifactStatus, Condition, PackageSpec, PackageStatus, SourceSpec, StageStatus, UnitState,
    names::{PACKAGE_FINALIZER, annotation},
};

use super::{Hub, Write, WriteKey, records::Record};
use crate::{
    deliver::{Key, Offer, Package, Release, Supply, Wishes, key, label, url_of},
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

fn namespace_of(key: &str) -> &str {
    key.split('/').next().unwrap_or_default()
}

impl Packages {
    fn family_of(&self, own: &str, package: &Package) -> &[Arc<Release>] {
        self.families.get(&key(namespace_of(own), &package.spec.family)).map_or(&[], Vec::as_slice)
    }

    /// With its family.
    pub fn release(&self, key: &str) -> Result<(&Arc<Release>, &[Arc<Release>]), Outlook> {
        let name = key.rsplit('/').next().unwrap_or_default();
        let package = self
            .all
            .get(key)
            .ok_or_else(|| Outlook::failed("PackageNotFound", format!("there is no Package {name}")))?;
        let family = self.family_of(key, package);
        let release =
            family.iter().find(|release| release.name == name).ok_or_else(|| match &package.obstacle {
                Some(obstacle) => {
                    Outlook { message: format!("Package {name}: {}", obstacle.message), ..obstacle.clone() }
                }
                None => Outlook::pending("Loading", format!("Package {name} is being pinned")),
            })?;
        // After a restart, one that has yet to be fetched again may lie on the way.
        let is_coming = |(other, sibling): &(&Key, &Package)| {
            (namespace_of(other), &sibling.spec.family) == (namespace_of(key), &package.spec.family)
                && sibling.obstacle.as_ref().is_some_and(|obstacle| obstacle.state == UnitState::Pending)
                && sibling.stages.iter().any(|stage| !stage.digest.is_empty())
        };
        match self.all.iter().find(is_coming) {
            Some((other, _)) => {
                Err(Outlook::pending("Fetching", format!("Package {other} is being fetched")))
            }
            None => Ok((release, family)),
        }
    }
}

impl Record<PackageSpec, PackageStatus> {
    fn pins(&self) -> Vec<StageStatus> {
        let stored = self
            .status
            .as_ref()
            .map(|status| &status.stages)
            .filter(|stages| stages.iter().any(|stage| !stage.digest.is_empty()));
        let restored = || serde_json::from_str(self.annotations.get(annotation::PINS)?).ok();
        stored.cloned().or_else(restored).unwrap_or_default()
    }

    /// The lowest counts. Times are in whole seconds, so the one that is in use wins a tie.
    fn seniority(&self) -> (&Option<Time>, bool, &str) {
        let is_ready =
            self.status.as_ref().is_some_and(|status| Condition::holds(&status.conditions, "Ready"));
        (&self.created, !is_ready, &self.name.name)
    }
}

fn snapshot_of(supply: &Supply) -> Result<&spokesync_render::fetch::Snapshot, Outlook> {
    supply.trouble().map_or(Ok(()), Err)?;
    supply.snapshot.as_ref().ok_or_else(|| Outlook::pending("Fetching", "it is being fetched"))
}

impl Hub {
    pub(super) fn observe_package(&mut self, own: &Key) {
        let record =
            self.package_records.get(own).filter(|record| self.unserved(&record.name.namespace).is_none());
        // Its spec cannot change.
        if record.map(|record| &record.uid) != self.packages.all.get(own).map(|package| &package.uid) {
            let package = record.map(|record| Package::new(&record.uid, record.spec.clone()));
            let sources = package.iter().flat_map(Package::sources);
            self.pending.sources.extend(sources.map(|source| key(namespace_of(own), source)));
            self.packages.all.remove(own);
            self.packages.all.extend(package.map(|package| (own.clone(), package)));
            self.mark_users_of_packages();
        }
        self.packages.is_outdated = true;
        self.pacer.mark(WriteKey::Package(own.clone()), self.now.instant);
    }

    fn mark_users_of_packages(&mut self) {
        let users = self.deliveries.plans.values().filter(|plan| !plan.packages.is_empty());
        self.pending.recipes.extend(users.map(|plan| plan.key.clone()));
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
                obstacle.state == UnitState::Failed || self.packages.pinned_fetches.contains(&fetch_key)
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
        };
        self.supplies.update(&fetch_key, &wishes, &self.configs, self.settings.limits, self.now.instant);
        Some(fetch_key)
    }

    /// Who keeps it from being deleted.
    fn user_of(&self, key: &Key, package: &Package) -> Option<String> {
        let label = label(&package.spec);
        let is_duplicate =
            package.obstacle.as_ref().is_some_and(|obstacle| obstacle.reason == "DuplicateVersion");
        let delivery = self.deliveries.plans.values().find(|plan| plan.packages.contains(key));
        let clusters = self.fleet.members.iter().filter(|(_, member)| {
            let mut holdings = member.holdings.iter().flat_map(|holdings| holdings.values());
            member.link == Link::Expected
                || holdings.any(|holding| [&holding.package, &holding.ready_package].contains(&&label))
        });
        let cluster = || clusters.map(|(name, _)| name).min().filter(|_| !is_duplicate);
        (delivery
            .map(|plan| format!("Delivery {} names it", plan.key.rsplit('/').next().unwrap_or_default())))
        .or_else(|| cluster().map(|cluster| format!("cluster {cluster} may have it")))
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
            ["InvalidSpec", "DuplicateVersion", "NamespaceNotServed"].contains(&&*obstacle.reason)
        });
        let outlook = obstacle.unwrap_or_else(|| match user {
            Some(user) => {
                Outlook::new(UnitState::Ready, "InUse", format!("it is deleted once it is unused; {user}"))
            }
            None => Outlook::new(UnitState::Ready, "Pinned", "its content is fixed"),
        });
        let upgrades = package.and_then(|package| {
            Some(package.release.as_ref()?.upgrades(self.packages.family_of(key, package)))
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
