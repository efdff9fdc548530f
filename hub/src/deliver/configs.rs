//! The ConfigMaps and Secrets of each namespace that needs them, for credentials, values and files.

use std::collections::BTreeMap;

use k8s_openapi::ByteString;
use serde::Deserialize;
use spokesync_api::{Reason, ValuesKind, names::EXPANDER_PREFIX};
use spokesync_proto::Digest;
use spokesync_render::{Data, render::Configs};
use spokesync_runtime::{RawObject, watch::WatchEvent};

use crate::status::outlook::Outlook;

/// The names that a template may come to, as `start*end`. Which one it does is known only to the render.
pub fn name_pattern(template: &str) -> Option<String> {
    let (start, _) = template.split_once('{')?;
    let end = template.rsplit_once('}').map_or("", |(_, end)| end);
    Some(format!("{}*{}", start.trim(), end.trim()))
}

pub fn fits(pattern: &str, name: &str) -> bool {
    pattern.split_once('*').is_some_and(|(start, end)| name.starts_with(start) && name.ends_with(end))
}

/// Stands for those of these objects, given by name and resourceVersion, that fit the pattern.
pub fn joint_version<'a>(pattern: &str, objects: impl Iterator<Item = (&'a str, &'a str)>) -> String {
    let fitting = objects.filter(|(name, _)| fits(pattern, name));
    let digests = fitting.map(|(name, version)| Digest::of_parts([name.as_bytes(), version.as_bytes()]));
    format!(
        "{:.16}",
        digests.fold(Digest::default(), |sum, own| sum.combine(own, u128::wrapping_add)).to_string()
    )
}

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
    /// Of the kinds that have been listed or have failed to be, and then why.
    lists: BTreeMap<ValuesKind, Result<(), String>>,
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
                self.lists.insert(kind, Ok(()));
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

        Some(changed)
    }

    fn remove(&mut self, kind: ValuesKind, is_gone: impl Fn(&String) -> bool) -> Vec<String> {
        let gone = Vec::from_iter(
            self.versions.extract_if(.., |(own, name), _| *own == kind && is_gone(name)).map(|(key, _)| key),
        );
        gone.into_iter().inspect(|key| drop(self.all.remove(key))).map(|(_, name)| name).collect()
    }

    /// Until they are listed, one that is missing may yet be there.
    pub fn check_listed(&self, kind: ValuesKind) -> Result<(), Outlook> {
        let list = self
            .lists
            .get(&kind)
            .ok_or_else(|| Outlook::pending(Reason::Loading, format!("the hub is listing its {kind:?}s")))?;
        list.clone().map_err(|error| Outlook::failed(Reason::ReadFailed, error))
    }

    /// Empty if it is missing.
    pub fn version(&self, kind: ValuesKind, name: &str) -> &str {
        self.versions.get(&(kind, name.into())).map_or("", String::as_str)
    }

    pub fn joint_version(&self, kind: ValuesKind, pattern: &str) -> String {
        let of_kind = self.versions.iter().filter(|((own, _), _)| *own == kind);
        joint_version(pattern, of_kind.map(|((_, name), version)| (name.as_str(), version.as_str())))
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
        self.check_listed(kind)?;
        self.all.get(&(kind, name.to_owned())).cloned().ok_or_else(|| {
            Outlook::failed(
                Reason::NotFound,
                format!("there is no {kind:?} {name}; create it in the same namespace"),
            )
        })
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
