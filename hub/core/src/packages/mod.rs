//! Packages: the content that each gets from its Sources, the families that they form, and their status.

mod package;
mod pins;
mod status;
mod upgrade_path;

use std::{
    collections::{BTreeMap, BTreeSet},
    mem,
    sync::Arc,
    time::Instant,
};

use jiff::Timestamp;
use spokesync_api::{PackageSpec, PackageStatus, Reason, SourceSpec, UnitState, names::PACKAGE_FINALIZER};
use spokesync_runtime::{Name, watch::WatchEvent};

pub use self::upgrade_path::{PackageVersion, Platform, UpgradePath, not_granted, version_label};
use self::{
    package::{Package, SourceContent},
    pins::{eldest_of_each_version, needs_own_fetch, pinned_artifact, stored_pins},
    status::{PackageFacts, holder_of},
};
use crate::{
    clusters::Clusters,
    effects::{Effects, FetchDone, FetchPurpose},
    model::{Key, Record, Settings, Status, Table, Write, WriteKey, key, name_of, namespace_of},
    queue::Urgency,
    sources::{Demand, Demands, FetchDemand, FetchState, Fetches, Reader, SourceChanges, Sources, url_of},
    spec::sources_of,
    tenants::{TenantChanges, Tenants},
};

pub struct Packages {
    settings: Arc<Settings>,
    records: Table<PackageSpec, PackageStatus>,
    /// The Packages of the namespaces that are served.
    all: BTreeMap<Key, Package>,
    /// The versions that can be used, by namespace and family.
    families: BTreeMap<Key, Vec<Arc<PackageVersion>>>,
    /// The fetches of pinned revisions that their Sources have moved on from.
    pinned: Fetches,
    /// The Packages whose record has changed, or whose demand on their Sources has.
    observed: BTreeSet<Key>,
    is_outdated: bool,
    has_changed: bool,
}

/// Whether any Package has changed. Packages are few and affect each other, so changes are not tracked for each
/// Package.
pub struct PackageChanges {
    pub any: bool,
}

/// A Package that can be used, with the usable versions of its family.
pub struct Family<'a> {
    pub target: &'a Arc<PackageVersion>,
    pub versions: &'a [Arc<PackageVersion>],
}

impl Packages {
    pub fn new(settings: Arc<Settings>) -> Self {
        Self {
            pinned: Fetches::new(settings.limits, FetchPurpose::Package),
            settings,
            records: Table::default(),
            all: BTreeMap::new(),
            families: BTreeMap::new(),
            observed: BTreeSet::new(),
            is_outdated: false,
            has_changed: false,
        }
    }

    pub fn get(&self, key: &str) -> Option<&Package> {
        self.all.get(key)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&Key, &Package)> {
        self.all.iter()
    }

    /// All Packages, those of namespaces that are not served too.
    pub fn records(&self) -> impl Iterator<Item = &Record<PackageSpec, PackageStatus>> {
        self.records.values()
    }

    /// The Package with its family, or why the Package cannot be used.
    pub fn family(&self, key: &str) -> Result<Family<'_>, Status> {
        let name = name_of(key);
        let Some(package) = self.all.get(key) else {
            let message = format!("there is no Package {name} in namespace {}", namespace_of(key));
            return Err(Status::failed(Reason::PackageNotFound, message));
        };
        let versions = self.versions_beside(key, package);
        let Some(target) = versions.iter().find(|version| version.name == name) else {
            return Err(match &package.obstacle {
                Some(obstacle) => obstacle.about(format_args!("Package {name}")),
                None => Status::pending(Reason::Loading, format!("Package {name} is being pinned")),
            });
        };
        if let Some(sibling) = self.coming_sibling(key, package) {
            let message = format!("Package {} is being fetched", name_of(sibling));
            return Err(Status::pending(Reason::Fetching, message));
        }
        Ok(Family { target, versions })
    }

    fn versions_beside(&self, package_key: &str, package: &Package) -> &[Arc<PackageVersion>] {
        self.families.get(&key(namespace_of(package_key), &package.spec.family)).map_or(&[], Vec::as_slice)
    }

    /// A pinned Package of the same family that has yet to be fetched again after a restart. It may lie on the upgrade
    /// path to this Package.
    fn coming_sibling(&self, key: &str, package: &Package) -> Option<&Key> {
        let is_coming = |(sibling_key, sibling): &(&Key, &Package)| {
            namespace_of(sibling_key) == namespace_of(key)
                && sibling.spec.family == package.spec.family
                && sibling.obstacle.as_ref().is_some_and(|obstacle| obstacle.state == UnitState::Pending)
                && sibling.stages.iter().any(|stage| !stage.digest.is_empty())
        };
        self.all.iter().find(is_coming).map(|(sibling_key, _)| sibling_key)
    }

    pub fn next_timer(&self) -> Option<Instant> {
        self.pinned.next_timer()
    }

    pub fn observe(&mut self, event: WatchEvent) {
        self.observed.extend(self.records.update(event));
    }

    pub fn finish_fetch(&mut self, done: FetchDone, now: Instant) {
        self.is_outdated |= !self.pinned.finish(done, now).is_empty();
    }

    /// Takes in the Packages whose record has changed, and returns what they need of their Sources.
    pub fn compile(
        &mut self,
        (tenants, tenant_changes): (&Tenants, &TenantChanges),
        fx: &mut Effects,
    ) -> Demands {
        if !tenant_changes.is_empty() {
            let regranted = self.records.keys().filter(|key| tenant_changes.concern(namespace_of(key)));
            self.observed.extend(regranted.cloned());
        }
        let mut demands = Demands::new();
        for key in mem::take(&mut self.observed) {
            fx.request_write(WriteKey::Package(key.clone()), Urgency::Outcome);
            self.is_outdated = true;
            let record = match self.records.get(&key) {
                Some(record) if tenants.serves(namespace_of(&key)) => record,
                _ => {
                    self.has_changed |= self.all.remove(&key).is_some();
                    demands.push((Reader::Package(key), Demand::default()));
                    continue;
                }
            };
            // A Package's spec is immutable, so it is read only once for each UID.
            if self.all.get(&key).is_none_or(|package| package.uid != record.uid) {
                self.all.insert(key.clone(), Package::new(&record.uid, record.spec.clone()));
                self.has_changed = true;
            }
            let Some(package) = self.all.get_mut(&key) else { continue };
            self.has_changed |= mem::replace(&mut package.labels, record.labels.clone()) != record.labels;
            let mut demand = Demand::default();
            if package.needs_content() {
                demand.sources = sources_of(&package.spec.stages, namespace_of(&key));
                // Ask for a new fetch, as what was fetched before the Package was created may belong to an earlier
                // version.
                if stored_pins(record).is_empty() {
                    demand.request = record.uid.clone() + &record.reconcile_at();
                }
            }
            demands.push((Reader::Package(key), demand));
        }
        demands
    }

    pub fn sync(
        &mut self,
        (sources, source_changes): (&Sources, &SourceChanges),
        fx: &mut Effects,
    ) -> PackageChanges {
        if mem::take(&mut self.is_outdated) || source_changes.any {
            self.examine_all(sources, fx);
        }
        self.pinned.start_jobs(fx);
        let any = mem::take(&mut self.has_changed);
        if any {
            for key in self.all.keys() {
                fx.request_write(WriteKey::Package(key.clone()), Urgency::Outcome);
            }
        }
        PackageChanges { any }
    }

    fn examine_all(&mut self, sources: &Sources, fx: &Effects) {
        let eldest = eldest_of_each_version(self.all.keys().filter_map(|key| self.records.get(key)));
        let mut families = BTreeMap::<_, Vec<_>>::new();
        let mut needed_fetches = BTreeSet::new();
        for (package_key, package) in &mut self.all {
            let Some(record) = self.records.get(package_key) else { continue };
            let Name { namespace, name } = &record.name;
            let pins = stored_pins(record);
            let fetch_key = |source: &str| key(namespace, &format!("{source}@{name}"));
            for source_name in package.sources() {
                let Some(pin) = package.pin_of(source_name, &pins) else { continue };
                let Some(source) = sources.get(&key(namespace, source_name)) else { continue };
                let fetch_key = fetch_key(source_name);
                if needs_own_fetch(&source, pin, self.pinned.get(&fetch_key).is_some()) {
                    let spec = SourceSpec { suspend: true, ..source.spec.clone() };
                    let demand = FetchDemand {
                        name: &source.record.name,
                        uid: &source.record.uid,
                        spec: &spec,
                        stored: Some(&pinned_artifact(pin, fx.wall())),
                        charts: BTreeSet::new(),
                        requests: [record.reconcile_at()].into(),
                        reach: self.settings.reach(namespace),
                    };
                    self.pinned.update(&fetch_key, &demand, sources.configs(namespace), fx.now());
                    needed_fetches.insert(fetch_key);
                }
            }
            let content_of = |source_name: &str| {
                let source = sources.get(&key(namespace, source_name))?;
                let own_fetch =
                    needed_fetches.get(&fetch_key(source_name)).and_then(|key| self.pinned.get(key));
                Some(SourceContent {
                    url: url_of(source.spec),
                    is_a_repository: source.spec.helm.is_some(),
                    snapshots: [source.fetch].into_iter().chain(own_fetch).map(FetchState::result).collect(),
                })
            };
            let rival = eldest
                .get(&key(namespace, &version_label(&package.spec)))
                .copied()
                .filter(|eldest| eldest != name);
            let needed_content = package.needs_content();
            let before = (package.obstacle.clone(), package.stages.clone());
            package.examine(name, &pins, rival, content_of);
            self.has_changed |= before != (package.obstacle.clone(), package.stages.clone());
            if needed_content && !package.needs_content() {
                self.observed.insert(package_key.clone());
            }
            if package.obstacle.is_none() && (package.is_pinned(&pins) || self.settings.assumes_writes) {
                families
                    .entry(key(namespace, &package.spec.family))
                    .or_default()
                    .extend(package.content.clone());
            }
        }
        for key in Vec::from_iter(self.pinned.keys().filter(|key| !needed_fetches.contains(*key)).cloned()) {
            self.pinned.remove(&key);
        }
        let digests = |families: &BTreeMap<Key, Vec<Arc<PackageVersion>>>| {
            Vec::from_iter(families.values().flatten().map(|version| version.digest))
        };
        self.has_changed |= digests(&families) != digests(&self.families);
        self.families = families;
    }

    /// Requests a write for each Package that is being deleted, as it may have lost its last user.
    pub fn recheck_deletions(&self, fx: &mut Effects) {
        for (key, _) in self.records.iter().filter(|(_, record)| record.deleting) {
            fx.request_write(WriteKey::Package(key.clone()), Urgency::Outcome);
        }
    }

    /// The next write to a Package: its finalizer and its status. `named_by` returns the title of a Facade or a
    /// Delivery that names the Package.
    pub fn write(
        &self,
        key: &Key,
        named_by: impl FnOnce() -> Option<String>,
        clusters: &Clusters,
        tenants: &Tenants,
        now: Timestamp,
    ) -> Option<Write> {
        let record = self.records.get(key)?;
        let package = self.all.get(key);
        let mut user = None;
        if record.deleting {
            // Nothing blocks the deletion of a Package that has never been usable, as it must be able to make way for a
            // corrected one.
            if let Some(package) = package
                && (package.content.is_some() || !stored_pins(record).is_empty())
            {
                let is_system = self.settings.is_system(namespace_of(key));
                user = named_by()
                    .map(|title| format!("{title} names it"))
                    .or_else(|| holder_of(package, namespace_of(key), is_system, clusters));
            }
            if user.is_none() {
                return Some(
                    record.write::<spokesync_api::Package>(record.drop_finalizer(PACKAGE_FINALIZER)),
                );
            }
        }
        let upgrades = match package {
            Some(package) if self.coming_sibling(key, package).is_some() => None,
            Some(package @ Package { content: Some(version), .. }) => {
                Some(version.upgrades(self.versions_beside(key, package)))
            }
            _ => Some(Vec::new()),
        };
        let facts = PackageFacts { package, unserved: tenants.unserved(namespace_of(key)), user, upgrades };
        let status = record.set_status(facts.status(record, now)?);
        let finalizer = if package.is_some() { record.add_finalizer(PACKAGE_FINALIZER) } else { None };
        Some(record.write::<spokesync_api::Package>(finalizer.into_iter().chain(status)))
    }
}
