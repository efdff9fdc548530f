//! Which kinds are watched, and how much is known of each. A list that fails is never treated as an empty list.

use std::{
    collections::{BTreeMap, BTreeSet},
    mem,
};

use spokesync_proto::{GroupKind, wire::ResourcePattern};
use spokesync_runtime::{ApiError, Name, watch::WatchEvent};

use super::{
    Resolver, Workload,
    catalog::{Kind, Watch},
    rule::Rule,
};
use crate::{
    effects::WatchChange,
    model::{Kinds, WatchId},
};

/// The reasons why a `Workload` may lack objects that its rule selects.
#[derive(Debug, Default, PartialEq)]
pub struct Gaps {
    /// A list is under way, so the gap is about to close.
    pub loading: bool,
    /// The resources in which the rule may select objects that the hub does not know of.
    pub unknown: Vec<ResourcePattern>,
    pub errors: Vec<String>,
    /// Messages about the gaps that the rule could reach only because it names no API group. They are not errors.
    pub remarks: Vec<String>,
}

impl Resolver {
    pub fn set_kinds(&mut self, Kinds { served, unknown, .. }: Kinds) {
        let served: BTreeMap<_, _> =
            served.into_iter().map(|s| (GroupKind::new(&s.resource.group, &s.resource.kind), s)).collect();
        let is_gone = |(kind, view): &(&GroupKind, &Kind)| {
            let may_return = unknown.iter().any(|p| p.matches(kind.group(), &view.served.resource.plural));
            !may_return
                && served.get(kind).is_none_or(|now| now.resource.plural != view.served.resource.plural)
        };
        let gone: Vec<_> = self.catalog.kinds.iter().filter(is_gone).map(|(kind, _)| kind.clone()).collect();
        for kind in gone {
            self.retain_objects(&kind, |_| false);
            self.catalog.kinds.remove(&kind);
        }
        for (kind, served) in served {
            let view = self.catalog.kinds.entry(kind).or_insert_with(|| Kind::new(served.clone()));
            if view.served.resource != served.resource {
                // The objects stay until a list in the new version replaces them.
                view.watch = None;
            }
            view.served = served;
        }
        self.catalog.unknown = unknown;
        for binding in self.bindings_where(|_| true) {
            let kinds = self.kinds_reached_by(&self.workloads[&binding].rule);
            self.workloads.entry(binding.clone()).and_modify(|workload| workload.kinds = kinds);
            self.changes.bindings.insert(binding);
        }
        self.watches_outdated = true;
    }

    pub(super) fn kinds_reached_by(&self, rule: &Rule) -> BTreeSet<GroupKind> {
        let reached = |(_, view): &(_, &Kind)| rule.reaches(&view.served.resource, view.served.namespaced);
        self.catalog.kinds.iter().filter(reached).map(|(kind, _)| kind.clone()).collect()
    }

    /// Keeps the kind watched from now on, because one of its objects holds a status that was returned from a cluster.
    pub fn note_marks(&mut self, kind: &GroupKind) {
        if let Some(view) = self.catalog.kinds.get_mut(kind) {
            self.watches_outdated |= !mem::replace(&mut view.has_marks, true);
        }
    }

    /// Returns the watches to start and to stop, and updates `running` to match. A watch is needed for Namespaces, for
    /// each kind that some rule reaches, and for each kind that has had status returned to it.
    pub fn plan_watches(&mut self, running: &mut BTreeSet<GroupKind>) -> Vec<WatchChange> {
        if !mem::take(&mut self.watches_outdated) {
            return Vec::new();
        }
        let reached: BTreeSet<_> = self.workloads.values().flat_map(|workload| &workload.kinds).collect();
        let mut changes = Vec::new();
        let mut needed = BTreeSet::new();
        for (kind, view) in &mut self.catalog.kinds {
            if !(kind.is_namespace() || view.has_marks || reached.contains(kind)) {
                view.watch = None;
                view.objects.clear();
                continue;
            }
            needed.insert(kind.clone());
            if view.watch.is_none() {
                self.last_watch.0 += 1;
                let id = self.last_watch;
                let resource = view.served.resource.clone();
                view.watch = Some(Watch { id, complete: false, error: None });
                changes.push(WatchChange::Start { kind: kind.clone(), id, resource });
            }
        }
        changes.extend(running.difference(&needed).cloned().map(WatchChange::Stop));
        *running = needed;
        changes
    }

    pub(super) fn is_current(&self, kind: &GroupKind, id: WatchId) -> bool {
        self.catalog.kinds.get(kind).and_then(|view| view.watch.as_ref()).is_some_and(|watch| watch.id == id)
    }

    pub fn observe(&mut self, kind: &GroupKind, id: WatchId, event: WatchEvent) {
        if !self.is_current(kind, id) {
            return;
        }
        match event {
            WatchEvent::Present(object) => self.put_object(kind, &object),
            WatchEvent::Deleted(object) => {
                self.remove_object(&kind.object(&object.name.namespace, &object.name.name))
            }
            WatchEvent::Listed { names, .. } => {
                self.retain_objects(kind, |name| names.contains(name));
                self.update_watch(kind, |watch| {
                    watch.complete = true;
                    watch.error = None;
                });
            }
            WatchEvent::Resumed => self.update_watch(kind, |watch| watch.error = None),
            // The error is not recorded: an API server that does not answer could not store it in a status either.
            WatchEvent::Failed(ApiError::Unanswered(_)) if self.catalog.kinds[kind].is_complete() => {}
            WatchEvent::Failed(error) => {
                self.update_watch(kind, |watch| watch.error = Some(error.to_string()))
            }
        }
    }

    fn retain_objects(&mut self, kind: &GroupKind, keep: impl Fn(&Name) -> bool) {
        let keys = self.catalog.kinds.get(kind).into_iter().flat_map(|view| view.objects.keys());
        let gone: Vec<_> = keys.filter(|key| !keep(&Name::new(&key.namespace, &key.name))).cloned().collect();
        for key in &gone {
            self.remove_object(key);
        }
    }

    fn update_watch(&mut self, kind: &GroupKind, update: impl FnOnce(&mut Watch)) {
        if let Some(view) = self.catalog.kinds.get_mut(kind)
            && let Some(watch) = &mut view.watch
        {
            update(watch);
        }
        self.changes.bindings.extend(self.bindings_where(|workload| workload.kinds.contains(kind)));
    }

    /// Whether all Namespaces have been listed, and the first list of every other watched kind has ended or failed.
    pub fn has_loaded(&self) -> bool {
        self.catalog.kinds.get(&GroupKind::namespace()).is_some_and(Kind::is_complete)
            && !self.catalog.kinds.values().any(|kind| kind.watch.is_some() && kind.is_loading())
    }

    /// A message for each resource that a policy names, but that is not among those that the hub can deliver.
    pub fn unknown_resources(&self, workload: &Workload) -> Vec<String> {
        workload.rule.unknown_resources(|group, resource| {
            let fits = |known_group: &str, known_resource: Option<&str>| {
                group.is_none_or(|group| group == known_group)
                    && resource.zip(known_resource).is_none_or(|(named, known)| named == known)
            };
            let mut served = self.catalog.kinds.values().map(|kind| &kind.served.resource);
            let mut unknown = self.catalog.unknown.iter();
            served.any(|known| fits(&known.group, Some(&known.plural)))
                || unknown.any(|pattern| fits(pattern.group(), pattern.resource.as_deref()))
        })
    }

    pub fn gaps(&self, workload: &Workload) -> Gaps {
        let mut gaps = Gaps::default();
        for kind in workload.kinds.iter().filter_map(|kind| self.catalog.kinds.get(kind)) {
            let resource = &kind.served.resource;
            gaps.loading |= kind.is_loading();
            let Some(error) = kind.error() else { continue };
            gaps.errors
                .push(format!("cannot watch {resource} on the hub, so none of them is pruned: {error}"));
            if !kind.is_complete() {
                let group = Some(resource.group.clone());
                let resource = Some(resource.plural.clone());
                gaps.unknown.push(ResourcePattern { group, resource });
            }
        }
        for pattern in self.catalog.unknown.iter().filter(|pattern| workload.rule.may_reach(pattern)) {
            let what =
                pattern.resource.as_ref().map_or("API group ".into(), |resource| format!("{resource}."));
            // A dead metrics API must not make every policy on the hub unready.
            let is_meant = workload.rule.names_group(pattern.group())
                || workload.objects.keys().any(|key| key.kind.group() == pattern.group());
            let lines = if is_meant { &mut gaps.errors } else { &mut gaps.remarks };
            lines.push(format!(
                "the hub does not serve {what}{} at present, so none of it is pruned",
                pattern.group()
            ));
            gaps.unknown.push(pattern.clone());
        }
        gaps
    }
}
