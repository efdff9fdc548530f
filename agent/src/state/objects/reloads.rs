//! Implements `reloadOnConfigChange`. A workload's content includes a hash of the live ConfigMaps and Secrets that it
//! uses, so a change to one of them changes the workload too.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use spokesync_proto::{Digest, ObjectKey, wire::terms::Drift};
use spokesync_runtime::{
    Name, ResourceType, Revision,
    watch::{Query, WatchEvent},
};

use crate::{
    object::configs::content_hash,
    state::{
        Agent,
        model::{
            io::Action,
            tracked::{ConfigId, Offer},
        },
    },
};

#[derive(Default)]
pub struct Reloads(BTreeMap<ConfigId, Config>);

#[derive(Default)]
struct Config {
    /// The hash of the ConfigMap's or Secret's data, or `None` until the agent has tried to read it.
    hash: Option<Digest>,
    revision: Revision,
    users: BTreeSet<ObjectKey>,
}

impl Reloads {
    pub fn users<'a>(&'a self, config: &'a ObjectKey) -> impl Iterator<Item = ObjectKey> {
        let readings = self.0.range((config.clone(), None)..).take_while(move |((key, _), _)| key == config);
        readings.flat_map(|(_, config)| config.users.iter().cloned())
    }

    pub fn hash(&self, configs: &BTreeSet<ConfigId>) -> Option<Digest> {
        let hashes: Vec<_> = configs.iter().map(|key| self.0.get(key)?.hash).collect::<Option<_>>()?;
        Some(Digest::of_parts(hashes.iter().map(Digest::as_bytes)))
    }

    pub fn update_user(
        &mut self,
        user: &ObjectKey,
        before: &BTreeSet<ConfigId>,
        after: &BTreeSet<ConfigId>,
    ) -> Vec<Action> {
        let mut actions = Vec::new();
        for key in after.difference(before) {
            let resource = if key.0.kind.is_secret() {
                ResourceType::of::<Secret>()
            } else {
                ResourceType::of::<ConfigMap>()
            };
            let query = Query::one(resource, &Name::new(&key.0.namespace, &key.0.name));
            if !self.0.contains_key(key) {
                actions.push(Action::WatchConfig(key.clone(), Some(query)));
            }
            self.0.entry(key.clone()).or_default().users.insert(user.clone());
        }
        for key in before.difference(after) {
            if self.0.get_mut(key).is_some_and(|config| config.users.remove(user) && config.users.is_empty())
            {
                self.0.remove(key);
                actions.push(Action::WatchConfig(key.clone(), None));
            }
        }
        actions
    }
}

impl Agent {
    pub(crate) fn observe_config(&mut self, key: &ConfigId, event: &WatchEvent) {
        let Some(config) = self.reloads.0.get_mut(key) else { return };
        let (revision, hash) = match event {
            WatchEvent::Present(object) => (object.revision(), content_hash(object)),
            WatchEvent::Deleted(object) => (object.revision(), Digest::default()),
            WatchEvent::Listed { names, revision } if names.is_empty() => (*revision, Digest::default()),
            // A ConfigMap or Secret that may not be read causes no reloads.
            WatchEvent::Failed(error) if error.code() == Some(403) && config.hash.is_none() => {
                Default::default()
            }
            _ => return,
        };
        if revision >= config.revision {
            config.revision = revision;
            if config.hash.replace(hash) != Some(hash) {
                let users = Vec::from_iter(self.reloads.users(&key.0));
                for user in &users {
                    self.renew_offers(user);
                }
            }
        }
    }

    /// Whether one of the workload's ConfigMaps or Secrets is about to be written. The workload waits for that write,
    /// which would otherwise restart it a second time.
    pub(crate) fn awaits_configs(&self, offer: &Offer) -> bool {
        let is_coming = |key| {
            let tracked = self.objects.get(key).filter(|tracked| tracked.failure.is_none())?;
            let offer =
                tracked.choice().filter(|offer| !offer.clause.is_hook() && !offer.options.is_skipped)?;
            let is_left = self.runs.drift_mode(tracked, offer) != Drift::Correct
                || self.runs.suspension(tracked, offer).or(tracked.forbidden_adoption(offer)).is_some();
            Some(tracked.confirmed != Some(offer.digest()) && self.runs.is_due(tracked, offer) && !is_left)
        };
        offer.configs.iter().any(|(key, _)| is_coming(key) == Some(true))
    }
}
