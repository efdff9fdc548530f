//! The ConfigMaps and Secrets of the namespaces that need them, and what each change bears on.

use spokesync_api::{
    ValuesKind,
    names::{ENROLMENT_VALUES, EXPANDER_PREFIX},
};
use spokesync_runtime::watch::WatchEvent;

use super::{Action, Feed, Hub};
use crate::deliver::namespace_of;

const KINDS: [ValuesKind; 2] = [ValuesKind::ConfigMap, ValuesKind::Secret];

impl Hub {
    pub(super) fn follow_configs(&mut self, namespace: &str) {
        if !self.configs.followed.contains_key(namespace) && self.unserved(namespace).is_none() {
            self.configs.followed.insert(namespace.into(), Default::default());
            let follow = |kind| {
                Action::Follow(Feed::Configs(kind, namespace.into()), Some(Feed::configs(kind, namespace)))
            };
            self.actions.extend(KINDS.map(follow));
        }
    }

    pub(super) fn drop_configs(&mut self, namespace: &str) {
        if self.configs.followed.remove(namespace).is_some() {
            self.actions
                .extend(KINDS.map(|kind| Action::Follow(Feed::Configs(kind, namespace.into()), None)));
        }
    }

    pub(super) fn observe_config(&mut self, kind: ValuesKind, namespace: &str, event: WatchEvent) {
        let Some(store) = self.configs.followed.get_mut(namespace) else { return };
        let (changed, is_system) = (store.observe(kind, event), self.is_system(namespace));
        let is_any = |reads: &dyn Fn(&str) -> bool| {
            changed.as_ref().is_none_or(|names| names.iter().any(|name| reads(name)))
        };
        for (key, record) in self.sources.iter().filter(|(key, _)| namespace_of(key) == namespace) {
            let Ok(spec) = &record.spec else { continue };
            let references = if kind == ValuesKind::Secret {
                [&spec.secret_ref, &spec.cert_secret_ref]
            } else {
                [&spec.config_map, &None]
            };
            let reads =
                |name: &str| references.iter().copied().flatten().any(|reference| reference.name == name);
            self.pending.sources.extend(is_any(&reads).then(|| key.clone()));
        }
        let is_of_expanders =
            is_system && kind == ValuesKind::Secret && is_any(&|name| name.starts_with(EXPANDER_PREFIX));
        let readers = self.deliveries.plans.values().filter(|plan| {
            is_of_expanders || plan.namespace() == namespace && is_any(&|name| plan.reads(kind, name))
        });
        self.pending.recipes.extend(readers.map(|plan| plan.key.clone()));
        if is_of_expanders {
            self.overview.next_probe = Some(self.now.instant);
        }
        if is_system && kind == ValuesKind::ConfigMap && is_any(&|name| name == ENROLMENT_VALUES) {
            self.reinstall_agents();
        }
    }
}
