//! Sources: what is asked of each, and its status.

use std::collections::BTreeSet;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use spokesync_api::{ArtifactStatus, Reason, Source, SourceStatus, UnitState, names::annotation};

use super::{Hub, Write, WriteKey};
use crate::{
    deliver::{FetchDone, Key, Plan, Wishes, namespace_of},
    status::{delivery::conditions, outlook::Outlook},
};

impl Hub {
    pub(super) fn update_source(&mut self, key: &Key) {
        let namespace = namespace_of(key);
        self.follow_configs(namespace);
        let record = self.sources.get(key).filter(|record| self.unserved(&record.name.namespace).is_none());
        let has_news = match record.and_then(|record| Some((record, record.spec.as_ref().ok()?))) {
            Some((record, spec)) => {
                let users = || {
                    self.deliveries
                        .plans
                        .values()
                        .filter(|plan| plan.sources.contains(key) && !plan.is_deleting)
                };
                let packages = || self.packages.all.iter().filter(|(own, _)| namespace_of(own) == namespace);
                // What was fetched before a Package was made may be an earlier version's.
                let unpinned = packages()
                    .filter(|(_, package)| package.sources().any(|source| source == record.name.name));
                let unpinned = unpinned
                    .filter_map(|(own, _)| self.package_records.get(own))
                    .filter(|own| own.pins().is_empty());
                let charts = (users().flat_map(|plan| plan.charts_of(&record.name.name)))
                    .chain(packages().flat_map(|(_, package)| package.charts_of(&record.name.name)));
                let restored =
                    record.annotations.get(annotation::PINS).and_then(|pin| serde_json::from_str(pin).ok());
                let wishes = Wishes {
                    name: &record.name,
                    uid: &record.uid,
                    spec,
                    stored: record
                        .status
                        .as_ref()
                        .and_then(|status| status.artifact.as_ref())
                        .or(restored.as_ref()),
                    charts: charts.filter(|_| spec.helm.is_some()).collect(),
                    requests: users()
                        .map(|plan| plan.attempt.clone())
                        .chain(unpinned.map(|own| own.uid.clone() + &own.reconcile_at()))
                        .chain([record.reconcile_at()])
                        .filter(|at| !at.is_empty())
                        .collect::<BTreeSet<_>>(),
                    reach: self.reach(namespace),
                };
                self.supplies.update(
                    key,
                    &wishes,
                    self.configs.of(namespace),
                    self.settings.limits,
                    self.now.instant,
                )
            }
            None => {
                self.supplies.remove(key);
                true
            }
        };
        self.source_changed(key, has_news);
    }

    pub(super) fn record_fetch(&mut self, done: FetchDone) {
        let key = done.key.clone();
        for changed in self.supplies.finish(done, self.now.instant) {
            self.source_changed(&changed, true);
        }
        self.source_changed(&key, false);
    }

    fn source_changed(&mut self, key: &Key, has_news: bool) {
        self.packages.is_outdated |= has_news;
        // Any chart may have a dependency in a chart repository.
        let is_a_repository = self
            .sources
            .get(key)
            .is_some_and(|record| record.spec.as_ref().is_ok_and(|spec| spec.helm.is_some()));
        let is_near = |plan: &Plan| {
            plan.packages.iter().chain([&plan.key]).any(|own| namespace_of(own) == namespace_of(key))
        };
        let users = self
            .deliveries
            .plans
            .values()
            .filter(|plan| has_news && (is_a_repository && is_near(plan) || plan.sources.contains(key)));
        self.pending.recipes.extend(users.map(|plan| plan.key.clone()));
        self.pacer.mark(WriteKey::Source(key.clone()), self.now.instant);
    }

    pub(super) fn source_write(&self, key: &Key) -> Option<Write> {
        let record = self.sources.get(key)?;
        let (stored, supply) = (record.status.clone().unwrap_or_default(), self.supplies.get(key));
        let fault = self
            .unserved(&record.name.namespace)
            .or_else(|| Some(Outlook::failed(Reason::InvalidSpec, record.spec.as_ref().err()?)));
        let snapshot = supply.and_then(|supply| supply.snapshot.as_ref());
        let outlook = fault.clone().or_else(|| supply?.trouble()).unwrap_or_else(|| {
            match record.spec.as_ref().is_ok_and(|spec| spec.suspend) {
                true => Outlook::new(UnitState::Ready, Reason::Suspended, "it stays on its artifact"),
                false => Outlook::new(
                    UnitState::Ready,
                    Reason::Fetched,
                    snapshot.map_or("", |snapshot| &snapshot.revision),
                ),
            }
        });
        // A fetch that only repeats the last, as after a restart, is no news until it has ended.
        let is_fetching = outlook.state == UnitState::Pending && outlook.reason != Reason::Suspended;
        let is_awaited = supply.is_none_or(|supply| supply.is_awaited());
        if is_fetching && is_awaited && stored.observed_generation == record.generation {
            return None;
        }
        let fetched = snapshot.and_then(|snapshot| {
            let files = snapshot.artifact.as_ref()?;
            let (revision, digest) = (snapshot.revision.clone(), format!("sha256:{}", files.digest));
            let unchanged = stored
                .artifact
                .clone()
                .filter(|stored| (&stored.revision, &stored.digest) == (&revision, &digest));
            Some(unchanged.unwrap_or(ArtifactStatus {
                revision,
                digest,
                size: files.size as i64,
                last_update_time: Time(self.now.wall),
            }))
        });
        let status = SourceStatus {
            observed_generation: record.generation,
            last_handled_reconcile_at: if is_fetching {
                stored.last_handled_reconcile_at
            } else {
                record.reconcile_at()
            },
            conditions: conditions(&outlook, fault.is_some(), &stored.conditions, self.now.wall),
            artifact: if snapshot.is_some() { fetched } else { stored.artifact },
            public_key: supply.and_then(|supply| supply.public_key.clone()).unwrap_or_default(),
        };
        Some(record.write::<Source>(record.set_status(status)))
    }
}
