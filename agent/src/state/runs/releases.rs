//! A release is a chart that is installed under a name and a namespace. The unit that has a release keeps the release's
//! record for the hub, and another unit can take the release over.

use std::sync::Arc;

use bytes::Bytes;
use serde_json::Value;
use spokesync_proto::{
    Clause, ObjectKey, UnitId,
    wire::{self, Release, ReleaseQuery, ReleaseState},
};

use crate::{
    object::Origin,
    state::{
        Agent,
        model::{
            io::{Apply, Cause, Task},
            run::Run,
            terms::{is_confidential, is_named, release_in},
        },
    },
};

fn has_random_parts(clause: &Clause) -> bool {
    clause.handling.as_ref().is_some_and(|handling| !handling.stable_digest.is_empty())
}

/// The UID of the object that the hub has seen.
fn uid_of(clause: &Clause) -> String {
    let object: Value = serde_json::from_slice(clause.manifest.json()).unwrap_or_default();
    object["metadata"]["uid"].as_str().unwrap_or_default().into()
}

impl Run {
    pub fn releases(&self) -> impl Iterator<Item = &Release> {
        self.content_terms().into_iter().flat_map(|content| &content.releases)
    }

    pub fn note_installed(&mut self) {
        if self.departure.is_some() || !self.progress.digest_is_of(self.content_terms()) {
            return;
        }
        let is_done =
            Vec::from_iter(self.releases().map(|release| !release.is_dropped && self.is_past(release.wave)));
        let releases = self.terms.content.iter_mut().flat_map(|content| &mut content.releases);
        for (release, is_done) in releases.zip(is_done) {
            release.is_installed |= is_done;
        }
    }

    pub fn note_uninstalled(&mut self) {
        let releases = self.terms.content.iter_mut().flat_map(|content| &mut content.releases);
        for release in releases {
            release.is_installed = false;
        }
    }

    pub fn forget_dropped_releases(&mut self) {
        if let Some(content) = self.terms.content.as_mut().filter(|content| !content.partial) {
            content.releases.retain(|release| !release.is_dropped);
        }
    }
}

impl Agent {
    pub(crate) fn is_confidential(&self, key: &ObjectKey) -> bool {
        let offering = self.objects.get(key).into_iter().flat_map(|tracked| tracked.offers.keys());
        let runs =
            offering.filter_map(|id| self.runs.all.get(id)).chain(self.runs.leaving(key).map(|(_, run)| run));
        is_confidential(key, runs.filter_map(Run::content_terms))
    }

    /// Whether the tenant's unit has written an object in this namespace. A tenant can name any namespace for its
    /// release, and only such an object shows that the tenant has rights there.
    fn has_written_to(&self, id: &UnitId, run: &Run, namespace: &str) -> bool {
        let content = self.receiver.units().get(id).and_then(|unit| unit.content.as_ref());
        content.into_iter().chain([&run.to_prune]).flat_map(|unit| unit.clauses()).any(|clause| {
            *clause.key().namespace == *namespace
                && self
                    .live(clause.key())
                    .is_some_and(|live| live.applied_as.as_deref() == Some(&run.terms.identity))
        })
    }

    /// Answers the hub's query for a release. `user` is the identity that the asking unit acts as. A release's record
    /// holds passwords, so it is shown only to the unit or the identity that has made it.
    pub(crate) fn release_state(&self, query: &ReleaseQuery, user: &str) -> ReleaseState {
        let asker = UnitId::from(query.unit.as_str());
        let is_its_own = |id: &UnitId, run: &Run| *id == asker || run.terms.identity == user;
        let visible = self.runs.all.iter().filter(|(id, run)| {
            is_its_own(id, run)
                || user.is_empty()
                    && run.releases().next().is_some()
                    && self.has_written_to(id, run, &query.namespace)
        });
        let named = visible.flat_map(|(id, run)| {
            let releases = run.releases().filter(|release| is_named(release, &query.namespace, &query.name));
            releases.map(move |release| (id, run, release))
        });
        let candidates = named.filter(|(id, run, release)| {
            let is_its_only = **id == asker && run.releases().count() == 1;
            release.chart == query.chart || run.departure.is_some() || release.is_dropped || is_its_only
        });
        let best = candidates.max_by_key(|(id, run, release)| {
            let is_running = run.departure.is_none() && !release.is_dropped;
            (is_its_own(id, run), release.chart == query.chart, is_running, **id == asker)
        });
        let lacks_its_release = |run: &&Run| {
            run.content_terms().is_some_and(|content| {
                content.has_chart && content.rendition.is_none() && content.releases.is_empty()
            })
        };
        match (self.runs.all.get(&asker).filter(lacks_its_release), best) {
            (Some(run), _) => self.describe(&asker, run, None),
            (None, Some((id, run, release))) if is_its_own(id, run) => self.describe(id, run, Some(release)),
            (None, Some((id, _, release))) => {
                let release = Release { is_installed: release.is_installed, ..Release::default() };
                ReleaseState { unit: id.to_string(), release: Some(release), objects: Vec::new() }
            }
            (None, None) => ReleaseState::default(),
        }
    }

    fn describe(&self, id: &UnitId, run: &Run, release: Option<&Release>) -> ReleaseState {
        let content = self.receiver.units().get(id).and_then(|unit| unit.content.as_ref());
        let has_left = run.departure.is_some() || release.is_some_and(|release| release.is_dropped);
        let clauses =
            if has_left { Some(&run.to_prune) } else { content }.into_iter().flat_map(|unit| unit.clauses());
        let may_exist = |clause: &Clause| {
            self.live(clause.key()).is_some()
                || self.queue.is_running(clause.key())
                || self.kinds.get(&clause.key().kind).is_none_or(|kind| !kind.listed)
                || run.is_inheriting()
        };
        let to_wire = |clause: &Clause| {
            if has_random_parts(clause) {
                return clause.to_wire();
            }
            wire::Clause {
                json: Bytes::new(),
                handling: Some(wire::Handling { hook: clause.is_hook(), ..wire::Handling::default() }),
                ..clause.to_wire()
            }
        };
        let objects = clauses
            .filter(|clause| release.is_none_or(|release| release.wave == clause.wave()))
            .filter(|clause| !clause.is_hook() || may_exist(clause) || has_random_parts(clause))
            .map(to_wire);
        ReleaseState { unit: id.to_string(), release: release.cloned(), objects: objects.collect() }
    }

    /// Whether another unit has taken over the release that this hook belongs to.
    pub(crate) fn has_passed_on(&self, id: &UnitId, run: &Run, hook: &Clause) -> bool {
        let Some(release) = release_in(&run.terms, hook) else { return false };
        let is_entitled = |other: &&Run| {
            other.departure.is_none()
                && (other.terms.identity.is_empty() || other.terms.identity == run.terms.identity)
        };
        self.runs.all.values().filter(is_entitled).flat_map(Run::releases).any(|other| {
            is_named(other, &release.namespace, &release.name)
                && !other.is_dropped
                && (other.chart == release.chart || other.predecessor == id.as_str())
        })
    }

    /// Whether nothing is left to do for this object of `ContentTerms::inheritance`.
    pub(crate) fn is_inherited(&self, clause: &Clause) -> bool {
        self.objects.get(clause.key()).is_some_and(|tracked| match &tracked.live {
            _ if tracked.is_wanted_to_stay() => true,
            Some(live) => live.origin != Origin::Foreign || live.uid != uid_of(clause),
            None => tracked.was_found_missing,
        })
    }

    pub(crate) fn inheritance_task(&self, id: &UnitId, clause: &Clause) -> Option<Task> {
        if self.is_inherited(clause) {
            return None;
        }
        Some(Task::Apply(Apply {
            manifest: Arc::clone(&clause.manifest),
            unit: id.clone(),
            cause: Cause::Changed,
            uid: Some(uid_of(clause)),
            created: true,
            kept: Vec::new(),
            preserved: Vec::new(),
            succeeds_helm: false,
            replaceable: false,
            bare_namespace: false,
        }))
    }
}
