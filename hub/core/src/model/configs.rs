//! A cache of the ConfigMaps and Secrets in one namespace. It knows the resourceVersion of every object, but keeps the
//! data only of the objects that its user wants.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use k8s_openapi::ByteString;
use serde::Deserialize;
use spokesync_api::{Reason, ValuesKind};
use spokesync_proto::Digest;
use spokesync_render::{Data, render::Configs};
use spokesync_runtime::{RawObject, watch::WatchEvent};

use super::{recording::RecordedConfig, status::Status};

/// Turns a templated name into a pattern of the form `start*end`, which covers every name that the template can expand
/// to. Only the render knows the actual name. Returns `None` for a plain name.
pub fn name_pattern(template: &str) -> Option<String> {
    let (start, _) = template.split_once('{')?;
    let end = template.rsplit_once('}').map_or("", |(_, end)| end);
    Some(format!("{}*{}", start.trim(), end.trim()))
}

/// Whether a name matches a pattern from `name_pattern`. A pattern without a star matches only itself.
pub fn fits(pattern: &str, name: &str) -> bool {
    match pattern.split_once('*') {
        Some((start, end)) => name.starts_with(start) && name.ends_with(end),
        None => pattern == name,
    }
}

/// Computes one combined version for all the `objects` whose name matches the pattern. Each object is given as its name
/// and its resourceVersion.
pub fn joint_version<'a>(pattern: &str, objects: impl Iterator<Item = (&'a str, &'a str)>) -> String {
    let mut sum = Digest::default();
    for (name, version) in objects.filter(|(name, _)| fits(pattern, name)) {
        sum = sum.combine(Digest::of_parts([name.as_bytes(), version.as_bytes()]), u128::wrapping_add);
    }
    format!("{:.16}", sum.to_string())
}

#[derive(Default)]
pub struct ConfigCache {
    versions: BTreeMap<(ValuesKind, String), String>,
    data: Configs,
    /// The objects whose data must be read again: they are wanted, but were not yet wanted when the watch delivered
    /// them.
    awaited: BTreeSet<(ValuesKind, String)>,
    listed: BTreeSet<ValuesKind>,
    /// Why a kind cannot be read at present.
    errors: BTreeMap<ValuesKind, String>,
}

/// The objects of one kind that an event has changed.
pub enum ChangedNames {
    Some(Vec<String>),
    /// Any name may be affected. The first list has ended or failed, which also changes what is known about the names
    /// that are not in the cache.
    Any,
}

impl ConfigCache {
    /// A cache that has just these objects.
    pub fn of_recorded(configs: &[RecordedConfig]) -> Self {
        let mut cache =
            Self { listed: [ValuesKind::ConfigMap, ValuesKind::Secret].into(), ..Self::default() };
        for RecordedConfig { kind, name, data } in configs {
            let version = Digest::of(serde_json::json!(data).to_string());
            let data = data.iter().map(|(key, value)| (key.clone(), value.0.clone()));
            cache.versions.insert((*kind, name.clone()), version.to_string());
            cache.data.insert((*kind, name.clone()), Data::new(data.collect()));
        }
        cache
    }

    pub fn observe(
        &mut self,
        kind: ValuesKind,
        event: WatchEvent,
        is_wanted: impl Fn(&str) -> bool,
    ) -> ChangedNames {
        let was_listed = self.listed.contains(&kind);
        let changed = match event {
            WatchEvent::Present(object) => self.put(kind, &object, is_wanted(&object.name.name)),
            WatchEvent::Deleted(object) => self.remove(kind, vec![object.name.name]),
            WatchEvent::Listed { names, .. } => {
                self.listed.insert(kind);
                self.errors.remove(&kind);
                let names = HashSet::<_>::from_iter(names.into_iter().map(|name| name.name));
                let gone = self.fitting(kind, "*").filter(|(name, _)| !names.contains(*name));
                let gone = self.remove(kind, gone.map(|(name, _)| name.to_owned()).collect());
                if !was_listed {
                    return ChangedNames::Any;
                }
                gone
            }
            WatchEvent::Failed(error) => {
                self.errors.insert(kind, error.to_string());
                if !was_listed {
                    return ChangedNames::Any;
                }
                let awaited = self.awaited.iter().filter(|(awaited_kind, _)| *awaited_kind == kind);
                awaited.map(|(_, name)| name.clone()).collect()
            }
            WatchEvent::Resumed => {
                self.errors.remove(&kind);
                Vec::new()
            }
        };
        ChangedNames::Some(changed)
    }

    fn put(&mut self, kind: ValuesKind, object: &RawObject, is_wanted: bool) -> Vec<String> {
        let key = (kind, object.name.name.clone());
        let mut version = object.resource_version.clone();
        if is_wanted {
            let data = decode(kind, object);
            // A preview is given the result of a dry run, which has new data but still the old resourceVersion.
            let differs = self.data.get(&key).is_some_and(|known| *known != data);
            if differs && self.versions.get(&key) == Some(&version) {
                version.push('+');
            }
            self.data.insert(key.clone(), data);
        } else {
            self.data.remove(&key);
        }
        let was_awaited = self.awaited.remove(&key);
        let has_changed = self.versions.insert(key, version.clone()) != Some(version);
        if has_changed || was_awaited { vec![object.name.name.clone()] } else { Vec::new() }
    }

    fn remove(&mut self, kind: ValuesKind, mut names: Vec<String>) -> Vec<String> {
        names.retain(|name| {
            let key = (kind, name.clone());
            self.data.remove(&key);
            self.awaited.remove(&key);
            self.versions.remove(&key).is_some()
        });
        names
    }

    /// Records whether the data of an existing object is wanted. Returns whether the caller must read the object to get
    /// that data.
    pub fn set_wanted(&mut self, kind: ValuesKind, name: &str, is_wanted: bool) -> bool {
        let key = (kind, name.to_owned());
        if !is_wanted {
            self.data.remove(&key);
            self.awaited.remove(&key);
            return false;
        }
        !self.data.contains_key(&key) && self.awaited.insert(key)
    }

    /// Caches the data of an object that was read outside the watch, and returns whether it was used. An object with a
    /// different resourceVersion than the cache knows is dropped, as the watch is about to deliver that version or a
    /// newer one.
    pub fn offer(&mut self, kind: ValuesKind, object: &RawObject) -> bool {
        let key = (kind, object.name.name.clone());
        let is_of_use =
            self.versions.get(&key) == Some(&object.resource_version) && self.awaited.remove(&key);
        if is_of_use {
            self.data.insert(key, decode(kind, object));
        }
        is_of_use
    }

    /// The name and the version of each object that fits the pattern.
    pub fn fitting<'a>(
        &'a self,
        kind: ValuesKind,
        pattern: &str,
    ) -> impl Iterator<Item = (&'a str, &'a str)> {
        let start = pattern.split('*').next().unwrap_or_default();
        self.versions
            .range((kind, start.to_owned())..)
            .take_while(move |((cached_kind, name), _)| *cached_kind == kind && name.starts_with(start))
            .filter(move |((_, name), _)| fits(pattern, name))
            .map(|((_, name), version)| (name.as_str(), version.as_str()))
    }

    /// The error that has so far prevented the first list of the kind, if there is one.
    pub fn list_error(&self, kind: ValuesKind) -> Option<&str> {
        if self.listed.contains(&kind) { None } else { self.errors.get(&kind).map(String::as_str) }
    }

    pub fn is_listed(&self, kind: ValuesKind) -> bool {
        self.listed.contains(&kind)
    }

    /// Succeeds once the cache has the data of all objects that match the pattern. Until then, an object that is
    /// missing from the cache may still exist.
    pub fn check(&self, kind: ValuesKind, pattern: &str) -> Result<(), Status> {
        let lacks_data = |(name, _): (&str, &str)| !self.data.contains_key(&(kind, name.to_owned()));
        if self.is_listed(kind) && !self.fitting(kind, pattern).any(lacks_data) {
            return Ok(());
        }
        Err(match self.errors.get(&kind) {
            Some(error) => Status::failed(
                Reason::ReadFailed,
                format!("the hub cannot list the {kind:?}s of this namespace: {error}"),
            ),
            None => Status::pending(Reason::Loading, format!("the hub is listing its {kind:?}s")),
        })
    }

    /// The resourceVersion of an object, or the empty string if the object is missing.
    pub fn version(&self, kind: ValuesKind, name: &str) -> &str {
        self.versions.get(&(kind, name.into())).map_or("", String::as_str)
    }

    pub fn get(&self, kind: ValuesKind, name: &str) -> Option<&Data> {
        self.data.get(&(kind, name.to_owned()))
    }

    /// The data of all objects that are wanted. The copy shares its memory with the cache.
    pub fn snapshot(&self) -> Configs {
        self.data.clone()
    }

    pub fn require(&self, kind: ValuesKind, name: &str) -> Result<Data, Status> {
        self.check(kind, name)?;
        let missing = || format!("there is no {kind:?} {name}; create it in the same namespace");
        self.get(kind, name).cloned().ok_or_else(|| Status::failed(Reason::NotFound, missing()))
    }
}

fn decode(kind: ValuesKind, object: &RawObject) -> Data {
    #[derive(Default, Deserialize)]
    #[serde(default, rename_all = "camelCase")]
    struct Content<Text> {
        data: BTreeMap<String, Text>,
        binary_data: BTreeMap<String, ByteString>,
    }
    let (texts, binary) = match kind {
        ValuesKind::Secret => {
            (BTreeMap::new(), object.decode::<Content<ByteString>>().unwrap_or_default().data)
        }
        ValuesKind::ConfigMap => {
            let content: Content<String> = object.decode().unwrap_or_default();
            (content.data, content.binary_data)
        }
    };
    let texts = texts.into_iter().map(|(key, text)| (key, text.into_bytes()));
    Data::new(texts.chain(binary.into_iter().map(|(key, bytes)| (key, bytes.0))).collect())
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};
    use spokesync_runtime::ApiError;

    use super::*;
    use crate::model::testing::{listing, raw};

    const KIND: ValuesKind = ValuesKind::ConfigMap;

    fn config_map(name: &str, version: &str) -> Value {
        json!({"metadata": {"name": name, "resourceVersion": version}, "data": {"key": version}})
    }

    fn listed_with_nothing_wanted() -> ConfigCache {
        let mut cache = ConfigCache::default();
        for event in listing(&[config_map("values-oslo", "1"), config_map("other", "1")]) {
            cache.observe(KIND, event, |_| false);
        }
        cache
    }

    #[test]
    fn data_that_was_dropped_is_not_taken_for_a_missing_object() {
        let mut cache = listed_with_nothing_wanted();
        assert!(cache.snapshot().is_empty());
        assert_eq!(cache.require(KIND, "absent").unwrap_err().reason, Reason::NotFound);
        assert_eq!(cache.require(KIND, "other").unwrap_err().reason, Reason::Loading);
        assert_eq!(cache.check(KIND, "values-*").unwrap_err().reason, Reason::Loading);

        assert!(cache.set_wanted(KIND, "values-oslo", true));
        assert!(cache.offer(KIND, &raw(config_map("values-oslo", "1"))));
        assert_eq!(cache.check(KIND, "values-*"), Ok(()));
        assert_eq!(cache.snapshot().len(), 1);
    }

    #[test]
    fn a_read_that_is_ahead_of_the_watch_waits_for_it() {
        let mut cache = listed_with_nothing_wanted();
        cache.set_wanted(KIND, "other", true);
        assert!(!cache.offer(KIND, &raw(config_map("other", "2"))));
        cache.observe(KIND, WatchEvent::Failed(ApiError::refused(403, "forbidden")), |_| true);
        assert_eq!(cache.require(KIND, "other").unwrap_err().reason, Reason::ReadFailed);
        cache.observe(KIND, WatchEvent::Present(raw(config_map("other", "2"))), |_| true);
        assert_eq!(cache.require(KIND, "other").unwrap()["key"], b"2");
    }
}
