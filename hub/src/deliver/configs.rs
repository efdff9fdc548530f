//! The ConfigMaps and Secrets of each namespace that needs them, for credentials, values and files.

use std::collections::BTreeMap;

use k8s_openapi::ByteString;
use serde::Deserialize;
use spokesync_api::{ValuesKind, names::EXPANDER_PREFIX};
use spokesync_render::{Data, render::Configs};
use spokesync_runtime::{RawObject, watch::WatchEvent};

use crate::status::outlook::Outlook;

#[derive(Default)]
pub struct ConfigStores {
    pub followed: BTreeMap<String, ConfigStore>,
    /// What stands for any other namespace: one that is yet to be listed.
    unknown: ConfigStore,
}

impl ConfigStores {
    pub fn of(&self, namespace: &str) -> &ConfigStore {
        self.followed.get(namespace).unwrap_or(&self.unknown)
    }
}

#[derive(Default)]
pub struct ConfigStore {
    pub all: Configs,
    versions: BTreeMap<(ValuesKind, String), String>,
    /// Of the kinds that have been listed or have failed to be: how often one has changed, or why.
    lists: BTreeMap<ValuesKind, Result<u64, String>>,
}

impl ConfigStore {
    /// Returns the names that have changed; `None` if any may have.
    pub fn observe(&mut self, kind: ValuesKind, event: WatchEvent) -> Option<Vec<String>> {
        let is_listed = matches!(self.lists.get(&kind), Some(Ok(_)));
        let changed = match event {
            WatchEvent::Present(object) => {
                let key = (kind, object.name.name.clone());
                let (mut version, data) = (object.resource_version.clone(), data(kind, &object));
                // The dry run that a preview is shown has the resourceVersion from before it.
                if self.versions.get(&key) == Some(&version) && self.all.get(&key) != Some(&data) {
                    version.push('+');
                }
                let is_news = self.versions.insert(key.clone(), version.clone()) != Some(version);
                self.all.insert(key.clone(), data);
                Vec::from_iter(is_news.then_some(key.1))
            }
            WatchEvent::Deleted(object) => self.remove(kind, |name| *name == object.name.name),
            WatchEvent::Listed { names, .. } => {
                let names =
                    std::collections::HashSet::<_>::from_iter(names.into_iter().map(|name| name.name));
                self.lists.extend((!is_listed).then_some((kind, Ok(0))));
                let gone = self.remove(kind, |name| !names.contains(name));
                is_listed.then_some(gone)?
            }
            WatchEvent::Failed(error) if !is_listed => {
                self.lists.insert(
                    kind,
                    Err(format!("the hub cannot list the {kind:?}s of this namespace: {error}")),
                );
                return None;
            }
            WatchEvent::Failed(_) | WatchEvent::Resumed => Vec::new(),
        };
        self.lists
            .entry(kind)
            .and_modify(|list| list.iter_mut().for_each(|changes| *changes += changed.len() as u64));
        Some(changed)
    }

    fn remove(&mut self, kind: ValuesKind, is_gone: impl Fn(&String) -> bool) -> Vec<String> {
        let gone = Vec::from_iter(
            self.versions.extract_if(.., |(own, name), _| *own == kind && is_gone(name)).map(|(key, _)| key),
        );
        gone.into_iter().inspect(|key| drop(self.all.remove(key))).map(|(_, name)| name).collect()
    }

    /// How often one of this kind has changed. Until they are listed, one that is missing may yet be there.
    pub fn changes(&self, kind: ValuesKind) -> Result<u64, Outlook> {
        let list = self
            .lists
            .get(&kind)
            .ok_or_else(|| Outlook::pending("Loading", format!("the hub is listing its {kind:?}s")))?;
        list.clone().map_err(|error| Outlook::failed("ReadFailed", error))
    }

    /// Empty if it is missing.
    pub fn version(&self, kind: ValuesKind, name: &str) -> &str {
        self.versions.get(&(kind, name.into())).map_or("", String::as_str)
    }

    /// The name, the Secret's version and its keys.
    pub fn expanders(&self) -> impl Iterator<Item = (&str, &str, &Data)> {
        self.all.range((ValuesKind::Secret, EXPANDER_PREFIX.to_owned())..).map_while(
            |((kind, secret), data)| {
                Some((secret.strip_prefix(EXPANDER_PREFIX)?, self.version(*kind, secret), data))
            },
        )
    }

    pub fn require(&self, kind: ValuesKind, name: &str) -> Result<Data, Outlook> {
        self.changes(kind)?;
        self.all
            .get(&(kind, name.to_owned()))
            .cloned()
            .ok_or_else(|| Outlook::failed("NotFound", format!("there is no {kind:?} {name}")))
    }
}

fn data(kind: ValuesKind, object: &RawObject) -> Data {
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
        ValuesKind::ConfigMap => object
            .decode()
            .map(|content: Content<String>| (content.data, content.binary_data))
            .unwrap_or_default(),
    };
    let texts = texts.into_iter().map(|(key, text)| (key, text.into_bytes()));
    Data::new(texts.chain(binary.into_iter().map(|(key, bytes)| (key, bytes.0))).collect())
}
