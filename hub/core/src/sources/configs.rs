//! The ConfigMaps and Secrets that some reader names. A namespace is watched as soon as an object in it is named, but
//! only the data of named objects is kept.

use std::{
    collections::{BTreeMap, BTreeSet, HashSet},
    mem,
};

use spokesync_api::ValuesKind;
use spokesync_runtime::{Name, RawObject, watch::WatchEvent};

use super::demand::{ConfigName, Reader};
use crate::{
    effects::{Action, BodyCache, BodyRequest, Effects},
    model::{ChangedNames, ConfigCache, OptionalWatch, fits},
    tenants::{TenantChanges, Tenants},
};

const KINDS: [ValuesKind; 2] = [ValuesKind::ConfigMap, ValuesKind::Secret];

#[derive(Default)]
pub struct DemandedConfigs {
    caches: BTreeMap<String, ConfigCache>,
    /// An empty cache that has yet to be listed. It stands in for any namespace that is not watched.
    unlisted: ConfigCache,
    readers: ConfigReaders,
    /// The names that have got their first reader, or lost their last.
    touched: BTreeSet<ConfigName>,
    /// The readers of objects that have changed.
    affected: BTreeSet<Reader>,
}

/// The readers of each ConfigMap and Secret. Patterns are kept apart from plain names, as patterns are few and must all
/// be tried for each object.
#[derive(Default)]
struct ConfigReaders {
    names: BTreeMap<ConfigName, BTreeSet<Reader>>,
    patterns: BTreeMap<ConfigName, BTreeSet<Reader>>,
}

impl ConfigReaders {
    fn index_for(&mut self, name: &ConfigName) -> &mut BTreeMap<ConfigName, BTreeSet<Reader>> {
        if name.pattern.contains('*') { &mut self.patterns } else { &mut self.names }
    }

    fn within<'a>(
        index: &'a BTreeMap<ConfigName, BTreeSet<Reader>>,
        namespace: &'a str,
        kind: ValuesKind,
    ) -> impl Iterator<Item = (&'a ConfigName, &'a BTreeSet<Reader>)> {
        let from_first = index.range(ConfigName::new(namespace, kind, "")..);
        from_first.take_while(move |(config, _)| config.namespace == namespace && config.kind == kind)
    }

    fn of_kind<'a>(
        &'a self,
        namespace: &'a str,
        kind: ValuesKind,
    ) -> impl Iterator<Item = (&'a ConfigName, &'a BTreeSet<Reader>)> {
        Self::within(&self.names, namespace, kind).chain(Self::within(&self.patterns, namespace, kind))
    }

    fn of_object<'a>(
        &'a self,
        namespace: &'a str,
        kind: ValuesKind,
        name: &'a str,
    ) -> impl Iterator<Item = &'a Reader> {
        let by_name = self.names.get(&ConfigName::new(namespace, kind, name));
        let fitting = Self::within(&self.patterns, namespace, kind)
            .filter(move |(config, _)| fits(&config.pattern, name));
        by_name.into_iter().chain(fitting.map(|(_, readers)| readers)).flatten()
    }

    fn wants(&self, namespace: &str, kind: ValuesKind, name: &str) -> bool {
        self.of_object(namespace, kind, name).next().is_some()
    }
}

impl DemandedConfigs {
    pub fn of(&self, namespace: &str) -> &ConfigCache {
        self.caches.get(namespace).unwrap_or(&self.unlisted)
    }

    pub fn is_watched(&self, namespace: &str) -> bool {
        self.caches.contains_key(namespace)
    }

    pub fn take_affected(&mut self) -> BTreeSet<Reader> {
        mem::take(&mut self.affected)
    }

    pub fn replace_demand(
        &mut self,
        reader: &Reader,
        old: &BTreeSet<ConfigName>,
        new: &BTreeSet<ConfigName>,
    ) {
        for name in old.difference(new) {
            let index = self.readers.index_for(name);
            let Some(readers) = index.get_mut(name) else { continue };
            readers.remove(reader);
            if readers.is_empty() {
                index.remove(name);
                self.touched.insert(name.clone());
            }
        }
        for name in new.difference(old) {
            let readers = self.readers.index_for(name).entry(name.clone()).or_default();
            if readers.is_empty() {
                self.touched.insert(name.clone());
            }
            readers.insert(reader.clone());
        }
    }

    /// Applies a watch event to the namespace's cache. Returns the objects that have changed.
    pub fn observe(&mut self, kind: ValuesKind, namespace: &str, event: WatchEvent) -> ChangedNames {
        let Some(cache) = self.caches.get_mut(namespace) else { return ChangedNames::Some(Vec::new()) };
        let changed = cache.observe(kind, event, |name| self.readers.wants(namespace, kind, name));
        self.tell_readers(kind, namespace, &changed);
        changed
    }

    /// Takes in an object that was read outside the watch, because the cache had dropped its data. Returns the objects
    /// that have changed.
    pub fn offer(&mut self, kind: ValuesKind, object: &RawObject) -> ChangedNames {
        let Name { namespace, name } = &object.name;
        let is_of_use = self.caches.get_mut(namespace).is_some_and(|cache| cache.offer(kind, object));
        let changed = ChangedNames::Some(if is_of_use { vec![name.clone()] } else { Vec::new() });
        self.tell_readers(kind, namespace, &changed);
        changed
    }

    fn tell_readers(&mut self, kind: ValuesKind, namespace: &str, changed: &ChangedNames) {
        match changed {
            ChangedNames::Some(names) => {
                let readers = names.iter().flat_map(|name| self.readers.of_object(namespace, kind, name));
                self.affected.extend(readers.cloned());
            }
            ChangedNames::Any => {
                let readers = self.readers.of_kind(namespace, kind).flat_map(|(_, readers)| readers);
                self.affected.extend(readers.cloned());
            }
        }
    }

    /// Starts and stops watches, drops the data of objects that have lost their last reader, and asks for the data of
    /// objects that have got their first.
    pub fn sync(&mut self, tenants: &Tenants, tenant_changes: &TenantChanges, fx: &mut Effects) {
        let touched = mem::take(&mut self.touched);
        let regranted = tenant_changes.namespaces.iter().map(|namespace| &**namespace);
        let namespaces = touched.iter().map(|name| name.namespace.as_str()).chain(regranted);
        for namespace in BTreeSet::from_iter(namespaces) {
            self.update_watches(namespace, tenants.serves(namespace), fx);
        }

        let mut missing = BTreeMap::<_, HashSet<_>>::new();
        for ConfigName { namespace, kind, pattern } in touched {
            let Some(cache) = self.caches.get_mut(&namespace) else { continue };
            for name in Vec::from_iter(cache.fitting(kind, &pattern).map(|(name, _)| name.to_owned())) {
                if cache.set_wanted(kind, &name, self.readers.wants(&namespace, kind, &name)) {
                    missing
                        .entry((kind, namespace.clone()))
                        .or_default()
                        .insert(Name::new(&namespace, &name));
                }
            }
        }
        for ((kind, namespace), names) in missing {
            let resource = OptionalWatch::configs(kind, &namespace).resource;
            let cache = BodyCache::Configs(kind, namespace);
            fx.act(Action::ReadBodies(BodyRequest { cache, resource, names, by_list: false }));
        }
    }

    fn update_watches(&mut self, namespace: &str, is_served: bool, fx: &mut Effects) {
        let is_watched = self.caches.contains_key(namespace);
        let is_read = KINDS.iter().any(|kind| self.readers.of_kind(namespace, *kind).next().is_some());
        if is_watched && !is_served {
            self.caches.remove(namespace);
        } else if !is_watched && is_served && is_read {
            self.caches.insert(namespace.into(), ConfigCache::default());
        } else {
            return;
        }
        for kind in KINDS {
            let query = is_served.then(|| OptionalWatch::configs(kind, namespace));
            fx.act(Action::Follow(OptionalWatch::Configs(kind, namespace.into()), query));
        }
    }
}
