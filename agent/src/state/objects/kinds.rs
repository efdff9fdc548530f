//! Keeps one watch for each kind that is wanted on this cluster, or that may have objects left to prune.

use std::time::{Duration, Instant};

use spokesync_api::{Reason, names::label};
use spokesync_proto::{Clause, GroupKind, ObjectKey, UnitId};
use spokesync_runtime::{
    ApiError, Name, ResourceType, Revision, View,
    watch::{Query, WatchEvent},
};

use super::remains::Left;
use crate::{
    object::{Live, Options, Origin, Problem, Retention},
    state::{
        Agent,
        model::{
            io::{Action, WatchId},
            tracked::Tracked,
        },
    },
};

/// How long a kind is still watched after its last object has gone. This is longer than a write that got no answer can
/// take to land.
const LINGER: Duration = Duration::from_secs(120);
/// How often the watch may find a kind missing while its CRD is being delivered, before that counts as a problem. These
/// tries take about 3 s.
const PATIENT_MISSES: u32 = 5;

pub struct Kind {
    pub resource: ResourceType,
    /// The kind is watched without a label selector, because an object that is never adopted may exist without our
    /// label.
    unfiltered: bool,
    /// Some readiness rule reads objects of this kind, so their metadata is not enough.
    needs_bodies: bool,
    watch: Option<WatchId>,
    /// A list has been read to its end, so an object that was not seen does not exist.
    pub listed: bool,
    pub problem: Option<Problem>,
    misses: u32,
    idle_since: Option<Instant>,
}

impl Kind {
    pub fn new(resource: ResourceType) -> Self {
        Self {
            resource,
            unfiltered: false,
            needs_bodies: false,
            watch: None,
            listed: false,
            problem: None,
            misses: 0,
            idle_since: None,
        }
    }

    pub fn is_loading(&self) -> bool {
        !self.listed && self.problem.is_none()
    }

    pub fn crd(&self) -> ObjectKey {
        crd_of(&self.resource)
    }

    pub fn expiry(&self) -> Option<Instant> {
        self.idle_since.map(|since| since + LINGER)
    }

    fn restart(&mut self) {
        *self = Self {
            unfiltered: self.unfiltered,
            needs_bodies: self.needs_bodies,
            ..Self::new(self.resource.clone())
        };
    }

    fn query(&self, kind: &GroupKind) -> Query {
        // ConfigMaps and Secrets are most of a cluster's bytes, and have no status.
        let view = if matches!(kind.parts(), ("", "ConfigMap" | "Secret")) && !self.needs_bodies {
            View::Metadata
        } else {
            View::Full
        };
        let labels = if self.unfiltered { String::new() } else { label::MANAGED.into() };
        Query { labels, view, ..Query::all(self.resource.clone()) }
    }
}

/// The key that the resource's CRD has, if the resource is a custom one.
pub fn crd_of(resource: &ResourceType) -> ObjectKey {
    GroupKind::new("apiextensions.k8s.io", "CustomResourceDefinition").object("", &resource.to_string())
}

pub fn resource_of(clause: &Clause) -> ResourceType {
    let manifest = &clause.manifest;
    let kind = &clause.key().kind;
    ResourceType::new(kind.group(), &manifest.version, kind.kind(), &manifest.resource)
}

impl Agent {
    pub(crate) fn follow_kind_of(&mut self, id: &UnitId, clause: &Clause, options: &Options) {
        let resource = resource_of(clause);
        let must_see_all = clause.create_only || options.forbids_adoption;
        let kind = self.kinds.entry(clause.key().kind.clone()).or_insert_with(|| Kind::new(resource.clone()));
        // All owners share the watch, so a tenant may not change its version: it could name one that is not served.
        let resource = if self.runs.identity(id).is_some() { kind.resource.clone() } else { resource };
        let has_rule = clause.handling.as_ref().is_some_and(|handling| !handling.ready_if.is_empty());
        if kind.resource != resource || must_see_all && !kind.unfiltered || has_rule && !kind.needs_bodies {
            kind.needs_bodies |= has_rule;
            kind.resource = resource;
            kind.unfiltered |= must_see_all;
            kind.restart();
        }
    }

    /// Watches the kind without a label selector. That is needed when a foreign object has a label or annotation that
    /// stops a write, because only a watch can show when that is taken off.
    pub(crate) fn watch_whole(&mut self, kind: &GroupKind) {
        if let Some(kind) = self.kinds.get_mut(kind).filter(|kind| !kind.unfiltered) {
            kind.unfiltered = true;
            kind.restart();
        }
    }

    fn note_left_in_place(&mut self, key: &ObjectKey, left: Option<Left>) {
        if self.remains.set_left_in_place(key, left) {
            self.reports.review_cluster();
        }
    }

    pub(crate) fn list_again(&mut self, kind: &GroupKind) {
        if let Some(kind) = self.kinds.get_mut(kind) {
            kind.restart();
        }
    }

    /// Handles the apply of a CRD. Its kind is about to be served, so a watch that has been failing restarts without
    /// waiting for its backoff.
    pub(crate) fn crd_applied(&mut self, crd: &ObjectKey) {
        self.actions.push(Action::Survey);
        for kind in self.kinds.values_mut() {
            if kind.problem.is_some() && kind.crd() == *crd {
                kind.restart();
            }
        }
    }

    /// Takes the answer to `Action::Locate`. If only tenants want objects of the kind, or its objects are only left to
    /// prune, the watch moves to whichever version the cluster serves.
    pub(crate) fn located(&mut self, name: &GroupKind, served: Option<ResourceType>) {
        let of_kind = self.objects.range(name.object("", "")..).take_while(|(key, _)| key.kind == *name);
        let mut offers = of_kind.flat_map(|(_, tracked)| tracked.offers.values()).peekable();
        let is_wanted = offers.peek().is_some();
        let has_its_version = offers.any(|offer| offer.identity.is_none());
        let Some(kind) = self.kinds.get_mut(name) else { return };
        if has_its_version || kind.problem.is_none() {
            return;
        }
        match (served, kind.watch) {
            (Some(resource), _) if resource != kind.resource => {
                kind.resource = resource;
                kind.restart();
            }
            (None, Some(id)) if !is_wanted => self.observe(
                name,
                id,
                WatchEvent::Listed { names: Default::default(), revision: Revision::LATEST },
            ),
            _ => {}
        }
    }

    /// Starts the watches that are missing, and ends those that have nothing left to show.
    pub(crate) fn tend_kinds(&mut self, now: Instant) {
        self.kinds.retain(|name, kind| {
            let first = self.objects.range(name.object("", "")..).next();
            let is_idle = first.is_none_or(|(key, _)| key.kind != *name)
                && self.remains.left_of_kind(name).next().is_none()
                && (kind.listed || !self.ledger.may_have_kind(name));
            kind.idle_since = is_idle.then(|| kind.idle_since.unwrap_or(now));
            if kind.expiry().is_some_and(|expiry| expiry <= now) {
                self.actions.push(Action::StopWatching(name.clone()));
                self.ledger.review();
                return false;
            }
            if kind.watch.is_none() {
                self.last_watch.0 += 1;
                kind.watch = Some(self.last_watch);
                self.actions.push(Action::Watch(name.clone(), self.last_watch, kind.query(name)));
            }
            true
        });
    }

    pub(crate) fn observe(&mut self, name: &GroupKind, id: WatchId, event: WatchEvent) {
        let Some(kind) = self.kinds.get_mut(name).filter(|kind| kind.watch == Some(id)) else { return };
        match event {
            WatchEvent::Present(object) => {
                let key = name.object(&object.name.namespace, &object.name.name);
                let why = object.labels.get(label::MANAGED).and_then(|value| Retention::of_label(value));
                self.note_left_in_place(&key, why.map(|why| Left { why, unit: Live::named_unit(&object) }));
                let read = |tracked: &Tracked| tracked.read(&key, &object, &self.hub_id);
                let live =
                    self.objects.get(&key).map_or_else(|| Live::read(&key, &object, &self.hub_id), read);
                if live.origin != Origin::Foreign || self.objects.contains_key(&key) {
                    self.objects.entry(key.clone()).or_default().watched(object.revision(), Some(live));
                    self.dirty.insert(key);
                }
                return;
            }
            WatchEvent::Deleted(object) => {
                let key = name.object(&object.name.namespace, &object.name.name);
                self.note_left_in_place(&key, None);
                if let Some(tracked) = self.objects.get_mut(&key) {
                    tracked.watched(object.revision(), None);
                    if name.parts() == ("batch", "Job") {
                        self.job_deleted(&Live::read(&key, &object, &self.hub_id));
                    }
                    self.dirty.insert(key);
                }
                return;
            }
            WatchEvent::Listed { names, revision } => {
                kind.listed = true;
                kind.problem = None;
                self.ledger.review();
                self.runs.touch_pruning();
                let is_unlisted = |key: &&ObjectKey| !names.contains(&Name::new(&key.namespace, &key.name));
                for key in Vec::from_iter(self.remains.left_of_kind(name).filter(is_unlisted).cloned()) {
                    self.note_left_in_place(&key, None);
                }
                let of_kind =
                    self.objects.range_mut(name.object("", "")..).take_while(|(key, _)| key.kind == *name);
                let unlisted =
                    of_kind.filter(|(key, _)| !names.contains(&Name::new(&key.namespace, &key.name)));
                for (_, tracked) in unlisted {
                    tracked.watched(revision, None);
                }
            }
            WatchEvent::Resumed => kind.problem = None,
            WatchEvent::Failed(error) => {
                kind.misses += 1;
                if error.is_not_found() {
                    self.actions.push(Action::Locate(name.clone()));
                }
                let is_coming = self.objects.get(&kind.crd()).is_some_and(|crd| crd.is_wanted());
                let is_passing = match error.code() {
                    Some(404) => is_coming && kind.misses <= PATIENT_MISSES,
                    Some(403) => false,
                    _ => kind.listed,
                };
                let problem = Some(watch_problem(&kind.resource, &error));
                if is_passing || kind.problem == problem {
                    return;
                }
                kind.problem = problem;
            }
        }
        let of_kind = self.objects.range(name.object("", "")..).take_while(|(key, _)| key.kind == *name);
        self.dirty.extend(of_kind.map(|(key, _)| key.clone()));
        // No report on the cluster goes out while a kind is loading, even a kind without objects, so a report may be
        // due.
        self.reports.review_cluster();
    }
}

fn watch_problem(resource: &ResourceType, error: &ApiError) -> Problem {
    if error.is_not_found() {
        let message = format!(
            "the cluster does not serve {resource} in version {}; install or deliver its CRD",
            resource.version
        );
        Problem::new(Reason::KindNotServed, message)
    } else {
        Problem::new(Reason::WatchFailed, format!("cannot watch {resource}: {error}"))
    }
}
