//! Sources, their fetches, and the ConfigMaps and Secrets that Sources and Deliveries name.

mod address;
mod configs;
mod demand;
mod fetch_state;
mod fetches;
mod status;
mod warnings;

use std::{
    collections::{BTreeMap, BTreeSet},
    mem,
    sync::Arc,
    time::Instant,
};

use jiff::Timestamp;
use spokesync_api::{
    ArtifactStatus, Source, SourceSpec, SourceStatus, ValuesKind,
    names::{EXPANDER_PREFIX, annotation},
};
use spokesync_proto::Digest;
use spokesync_render::{
    Data, Keyring,
    fetch::Access,
    render::{KnownRepository, Repositories},
};
use spokesync_runtime::{RawObject, watch::WatchEvent};

pub use self::{
    address::{repository_at, repository_id, url_of},
    demand::{ConfigName, Demand, Demands, Reader},
    fetch_state::{FetchDemand, FetchState},
    fetches::Fetches,
};
use self::{configs::DemandedConfigs, status::source_status, warnings::warnings};
use crate::{
    effects::{Effects, FetchDone, FetchPurpose},
    model::{
        ChangedNames, ConfigCache, Key, Record, Settings, Status, Table, Write, WriteKey, name_of,
        namespace_of,
    },
    queue::Urgency,
    tenants::{TenantChanges, Tenants},
};

type SourceRecord = Record<SourceSpec, SourceStatus>;

pub struct Sources {
    settings: Arc<Settings>,
    records: Table<SourceSpec, SourceStatus>,
    fetches: Fetches,
    configs: DemandedConfigs,
    demands: BTreeMap<Reader, Demand>,
    /// For each Source, the readers that name it.
    readers: BTreeMap<Key, BTreeSet<Reader>>,
    /// The chart repositories of each namespace that has any. The dependencies of charts are looked for in them.
    repositories: BTreeMap<String, Arc<Repositories>>,
    /// The digest of the keyring of each Source that has `decryption`, or why it has no keyring yet.
    keyrings: BTreeMap<Key, Result<Digest, Status>>,
    /// The Sources whose fetch request may have changed.
    outdated: BTreeSet<Key>,
    /// The Sources that have changed in a way that their readers must be told of.
    changed: BTreeSet<Key>,
    have_expanders_changed: bool,
}

#[derive(Default)]
pub struct SourceChanges {
    /// The readers that have demanded a Source, a ConfigMap or a Secret which has changed.
    pub readers: BTreeSet<Reader>,
    /// The namespaces in which a chart repository or a keyring has changed. Components use those without demanding
    /// them, for the dependencies of charts and for the files of Packages.
    pub namespaces: BTreeSet<String>,
    /// Whether any Source has changed, whoever reads it.
    pub any: bool,
    /// Whether any Secret that registers an expander may have changed.
    pub expanders: bool,
}

/// A Source that can be used.
pub struct KnownSource<'a> {
    pub record: &'a Record<SourceSpec, SourceStatus>,
    pub spec: &'a SourceSpec,
    pub fetch: &'a FetchState,
}

pub struct Expander<'a> {
    pub name: &'a str,
    /// The resourceVersion of the Secret that registers the expander.
    pub version: &'a str,
    pub settings: &'a Data,
}

impl Sources {
    pub fn new(settings: Arc<Settings>) -> Self {
        Self {
            fetches: Fetches::new(settings.limits, FetchPurpose::Source),
            settings,
            records: Table::default(),
            configs: DemandedConfigs::default(),
            demands: BTreeMap::new(),
            readers: BTreeMap::new(),
            repositories: BTreeMap::new(),
            keyrings: BTreeMap::new(),
            outdated: BTreeSet::new(),
            changed: BTreeSet::new(),
            have_expanders_changed: false,
        }
    }

    pub fn get(&self, key: &str) -> Option<KnownSource<'_>> {
        let record = self.records.get(key)?;
        Some(KnownSource { record, spec: record.spec.as_ref().ok()?, fetch: self.fetches.get(key)? })
    }

    pub fn records(&self) -> impl Iterator<Item = &SourceRecord> {
        self.records.values()
    }

    pub fn readers_of(&self, key: &str) -> impl Iterator<Item = &Reader> + use<'_> {
        self.readers.get(key).into_iter().flatten()
    }

    pub fn configs(&self, namespace: &str) -> &ConfigCache {
        self.configs.of(namespace)
    }

    /// The keys of a Source that has `decryption`. A missing Secret is no obstacle, as it matters only to renders that
    /// read an encrypted file.
    pub fn keyring(&self, key: &str) -> Option<Result<Keyring, Status>> {
        let decryption = self.get(key)?.spec.decryption.as_ref()?;
        let secret = &decryption.secret_ref.name;
        let configs = self.configs(namespace_of(key));
        Some(configs.check(ValuesKind::Secret, secret).map(|()| Keyring {
            secret: secret.clone(),
            keys: configs.get(ValuesKind::Secret, secret).cloned(),
            ignores_mac: decryption.ignore_mac,
            is_a_tenants: !self.settings.is_system(namespace_of(key)),
        }))
    }

    pub fn repositories(&self, namespace: &str) -> Arc<Repositories> {
        self.repositories
            .get(namespace)
            .cloned()
            .unwrap_or_else(|| self.repositories_of(namespace, Vec::new()))
    }

    fn anonymous_access(&self, namespace: &str) -> Access {
        Access { reach: self.repositories_of(namespace, Vec::new()).reach.clone(), ..Access::default() }
    }

    fn repositories_of(&self, namespace: &str, known: Vec<KnownRepository>) -> Arc<Repositories> {
        Arc::new(Repositories { namespace: namespace.into(), known, reach: self.settings.reach(namespace) })
    }

    pub fn expanders(&self) -> Result<Vec<Expander<'_>>, Status> {
        let ConfigName { namespace, kind, pattern } = ConfigName::of_expanders(&self.settings.namespace);
        let cache = self.configs(&namespace);
        cache.check(kind, &pattern)?;
        let expander = |(secret, version)| {
            let settings = cache.get(kind, secret)?;
            Some(Expander { name: secret.strip_prefix(EXPANDER_PREFIX)?, version, settings })
        };
        Ok(cache.fitting(kind, &pattern).filter_map(expander).collect())
    }

    /// The total size, in bytes, of the artifacts that the Sources' statuses record.
    pub fn total_size(&self) -> u64 {
        let artifacts = self.records.values().filter_map(|record| record.status.as_ref()?.artifact.as_ref());
        artifacts.map(|artifact| artifact.size.unsigned_abs()).fold(0, u64::saturating_add)
    }

    pub fn next_timer(&self) -> Option<Instant> {
        self.fetches.next_timer()
    }

    pub fn observe(&mut self, event: WatchEvent) {
        for key in self.records.update(event) {
            let spec = self.records.get(&key).and_then(|record| record.spec.as_ref().ok());
            let secrets =
                spec.into_iter().flat_map(SourceSpec::secrets).map(|name| (ValuesKind::Secret, name));
            let files = spec.and_then(|spec| spec.config_map.as_ref());
            let named = secrets.chain(files.map(|files| (ValuesKind::ConfigMap, files.name.as_str())));
            let configs = named.map(|(kind, name)| ConfigName::new(namespace_of(&key), kind, name)).collect();
            self.set_demand(Reader::Source(key.clone()), Demand { configs, ..Demand::default() });
            self.outdated.insert(key);
        }
    }

    pub fn observe_configs(&mut self, kind: ValuesKind, namespace: &str, event: WatchEvent) {
        let changed = self.configs.observe(kind, namespace, event);
        self.notice_expanders(kind, namespace, &changed);
    }

    pub fn offer_config(&mut self, kind: ValuesKind, object: &RawObject) {
        let changed = self.configs.offer(kind, object);
        self.notice_expanders(kind, &object.name.namespace, &changed);
    }

    fn notice_expanders(&mut self, kind: ValuesKind, namespace: &str, changed: &ChangedNames) {
        if kind == ValuesKind::Secret && self.settings.is_system(namespace) {
            self.have_expanders_changed |= match changed {
                ChangedNames::Some(names) => names.iter().any(|name| name.starts_with(EXPANDER_PREFIX)),
                ChangedNames::Any => true,
            };
        }
    }

    pub fn finish_fetch(&mut self, done: FetchDone, fx: &mut Effects) {
        fx.request_write(WriteKey::Source(done.id.key.clone()), Urgency::Outcome);
        self.changed.extend(self.fetches.finish(done, fx.now()));
    }

    fn set_demand(&mut self, reader: Reader, demand: Demand) {
        let earlier = self.demands.remove(&reader).unwrap_or_default();
        if earlier != demand {
            self.configs.replace_demand(&reader, &earlier.configs, &demand.configs);
            for key in earlier.sources.keys() {
                let readers = self.readers.entry(key.clone()).or_default();
                readers.remove(&reader);
                if readers.is_empty() {
                    self.readers.remove(key);
                }
            }
            for key in demand.sources.keys() {
                self.readers.entry(key.clone()).or_default().insert(reader.clone());
            }
            self.outdated.extend(earlier.sources.keys().chain(demand.sources.keys()).cloned());
        }
        if demand != Demand::default() {
            self.demands.insert(reader, demand);
        }
    }

    pub fn sync(
        &mut self,
        demands: Demands,
        (tenants, tenant_changes): (&Tenants, &TenantChanges),
        fx: &mut Effects,
    ) -> SourceChanges {
        for (reader, demand) in demands {
            self.set_demand(reader, demand);
        }
        // The probes of expanders start no watch themselves, so that a hub with only policies need not watch ConfigMaps
        // and Secrets.
        if self.configs.is_watched(&self.settings.namespace) && !self.demands.contains_key(&Reader::Probes) {
            let configs = [ConfigName::of_expanders(&self.settings.namespace)].into();
            self.set_demand(Reader::Probes, Demand { configs, ..Demand::default() });
        }
        self.configs.sync(tenants, tenant_changes, fx);
        let mut readers = self.configs.take_affected();
        for reader in &readers {
            if let Reader::Source(key) = reader {
                self.outdated.insert(key.clone());
            }
        }
        if !tenant_changes.is_empty() {
            let regranted = self.records.keys().filter(|key| tenant_changes.concern(namespace_of(key)));
            self.outdated.extend(regranted.cloned());
        }
        let mut namespaces = BTreeSet::new();
        for key in mem::take(&mut self.outdated) {
            self.update(&key, tenants, fx);
            if self.update_keyring(&key) {
                namespaces.insert(namespace_of(&key).to_owned());
            }
        }
        self.fetches.start_jobs(fx);

        let changed = mem::take(&mut self.changed);
        for key in &changed {
            readers.extend(self.readers_of(key).cloned());
            fx.request_write(WriteKey::Source(key.clone()), Urgency::Outcome);
        }
        namespaces.append(&mut self.update_repositories(&changed));
        SourceChanges {
            readers,
            namespaces,
            any: !changed.is_empty(),
            expanders: mem::take(&mut self.have_expanders_changed),
        }
    }

    fn update(&mut self, key: &Key, tenants: &Tenants, fx: &mut Effects) {
        fx.request_write(WriteKey::Source(key.clone()), Urgency::Outcome);
        let namespace = namespace_of(key);
        let (record, spec) = match self.records.get(key) {
            Some(record @ Record { spec: Ok(spec), .. }) if tenants.serves(namespace) => (record, spec),
            _ => {
                self.fetches.remove(key);
                self.changed.insert(key.clone());
                return;
            }
        };
        let mut charts = BTreeSet::new();
        let mut requests = BTreeSet::from([record.reconcile_at()]);
        for demand in self.readers_of(key).filter_map(|reader| self.demands.get(reader)) {
            requests.insert(demand.request.clone());
            if spec.helm.is_some() {
                charts.extend(demand.sources.get(key).into_iter().flatten().cloned());
            }
        }
        requests.remove("");
        let restored = restored_artifact(record);
        let stored = record.status.as_ref().and_then(|status| status.artifact.as_ref()).or(restored.as_ref());
        let reach = self.settings.reach(namespace);
        let demand =
            FetchDemand { name: &record.name, uid: &record.uid, spec, stored, charts, requests, reach };
        if self.fetches.update(key, &demand, self.configs.of(namespace), fx.now()) {
            self.changed.insert(key.clone());
        }
    }

    /// Returns whether the Source's keyring has changed, or the Secret that holds it.
    fn update_keyring(&mut self, key: &Key) -> bool {
        let state = self.keyring(key).map(|keyring| {
            let keyring = keyring?;
            let version = self.configs(namespace_of(key)).version(ValuesKind::Secret, &keyring.secret);
            Ok(Digest::of_parts([keyring.digest().as_bytes(), version.as_bytes()]))
        });
        let earlier = match state.clone() {
            Some(state) => self.keyrings.insert(key.clone(), state),
            None => self.keyrings.remove(key),
        };
        earlier != state
    }

    /// Returns the namespaces in which one of these Sources is a chart repository, or was one.
    fn update_repositories(&mut self, changed: &BTreeSet<Key>) -> BTreeSet<String> {
        let is_a_repository = |key: &&Key| {
            let mut earlier = self
                .repositories
                .get(namespace_of(key))
                .into_iter()
                .flat_map(|repositories| &repositories.known);
            self.get(key).is_some_and(|source| source.spec.helm.is_some())
                || earlier.any(|repository| repository.name == name_of(key))
        };
        let namespaces = BTreeSet::from_iter(
            changed.iter().filter(is_a_repository).map(|key| namespace_of(key).to_owned()),
        );
        for namespace in &namespaces {
            let repository = |key: &Key| {
                let KnownSource { spec, fetch, .. } = self.get(key)?;
                let url = spec.helm.as_ref()?.url.clone();
                // While the keys of a Source with `verify` are not known, it trusts none.
                let trusted_keys =
                    spec.verify.as_ref().map(|_| fetch.trusted_keys().cloned().unwrap_or_default());
                let access = fetch
                    .access()
                    .cloned()
                    .or(trusted_keys.as_ref().map(|_| self.anonymous_access(namespace)))?;
                Some(KnownRepository { name: name_of(key).into(), url, access, trusted_keys })
            };
            let keys = self.records.keys().filter(|key| namespace_of(key) == namespace);
            let known = Vec::from_iter(keys.filter_map(repository));
            if known.is_empty() {
                self.repositories.remove(namespace);
            } else {
                self.repositories.insert(namespace.clone(), self.repositories_of(namespace, known));
            }
        }
        namespaces
    }

    pub fn write(&self, key: &Key, tenants: &Tenants, now: Timestamp) -> Option<Write> {
        let record = self.records.get(key)?;
        let namespace = namespace_of(key);
        let is_a_tenants = !self.settings.is_system(namespace);
        let warnings =
            record.spec.as_ref().ok().and_then(|spec| warnings(spec, self.configs(namespace), is_a_tenants));
        let status =
            source_status(record, self.fetches.get(key), tenants.unserved(namespace), warnings, now)?;
        Some(record.write::<Source>(record.set_status(status)))
    }
}

/// The artifact of a suspended Source that was restored from a backup. A backup has no status, so it keeps the artifact
/// in an annotation.
fn restored_artifact(record: &SourceRecord) -> Option<ArtifactStatus> {
    serde_json::from_str(record.annotations.get(annotation::PINS)?).ok()
}
