//! Returning `.status` from the clusters to the object on the hub.

use std::collections::BTreeSet;

use serde_json::{Map, Value, json};
use spokesync_api::names::{
    ClusterName,
    label::{EXECUTING_COUNT, MULTI_STATUS, SINGLETON_STATUS},
};
use spokesync_proto::{Digest, GroupKind, ObjectKey};

use super::aggregate::aggregate;
use crate::{
    model::{ObjectStatus, Step, status_digest},
    placement::Placements,
    policies::resolve::{Entry, Resolver},
};

/// What all Bindings together ask for one object.
#[derive(Debug, Default, PartialEq)]
pub struct ReturnRequest {
    pub singleton: bool,
    pub multi: bool,
    /// The destinations of the Bindings that ask.
    pub clusters: BTreeSet<ClusterName>,
}

impl ReturnRequest {
    pub fn of(key: &ObjectKey, resolver: &Resolver, placements: &Placements) -> Self {
        let mut request = Self::default();
        if key.kind.is_namespace() || key.kind.is_crd() {
            return request;
        }
        for (binding, modulation) in
            resolver.uses_of(key).filter(|(.., modulation)| modulation.returns_status())
        {
            request.singleton |= modulation.want_singleton_reported_state;
            request.multi |= modulation.want_multi_wec_reported_state;
            request.clusters.extend(placements.of_binding(binding).selected.iter().cloned());
        }
        request
    }

    /// The number of clusters, if singleton status is wanted and there is no single one to ask.
    pub fn miscount(&self) -> Option<usize> {
        (self.singleton && !self.multi && self.clusters.len() != 1).then_some(self.clusters.len())
    }
}

/// One cluster's part in an object's status.
pub struct ReturnSource<'a> {
    pub report: Option<&'a ObjectStatus>,
    /// The content that the cluster should have.
    pub current: Option<Digest>,
}

impl ReturnSource<'_> {
    /// The cluster's status, with its generations in the hub's terms.
    fn translated(&self, hub_generation: i64) -> Option<Value> {
        let report = self.report?;
        let mut status: Value = serde_json::from_slice(&report.json).ok().filter(Value::is_object)?;
        let has_current_content = report.applied.is_some() && report.applied == self.current;
        let translate = |holder: &mut Value| {
            if let Some(observed) = holder.get_mut("observedGeneration").filter(|value| value.is_i64()) {
                let caught_up = has_current_content && observed.as_i64() >= Some(report.generation);
                *observed = json!(if caught_up { hub_generation } else { (hub_generation - 1).max(0) });
            }
        };
        translate(&mut status);
        status.get_mut("conditions").and_then(Value::as_array_mut).into_iter().flatten().for_each(translate);
        Some(status)
    }
}

/// The state of one object, and what is known of it on its clusters.
pub struct ReturnSubject<'a> {
    pub kind: &'a GroupKind,
    pub entry: &'a Entry,
    pub status_subresource: bool,
    pub request: &'a ReturnRequest,
    /// One per cluster of the request, in order.
    pub sources: Vec<ReturnSource<'a>>,
    /// The stored status may be better than what has been heard since the hub started.
    pub keep_stored: bool,
    /// The status that the object's current resourceVersion was written with, if by this hub. The
    /// server may have stored it differently, and writing it again would not help.
    pub last_written: Option<Digest>,
}

impl ReturnSubject<'_> {
    /// The status for the hub object at `generation`, with the label that marks it.
    fn wanted(&self, generation: i64) -> Option<(&'static str, Value)> {
        match self.sources.as_slice() {
            [only] => Some((SINGLETON_STATUS, only.translated(generation)?)),
            several if self.request.multi => {
                let statuses: Vec<_> = several.iter().map(|source| source.translated(generation)).collect();
                statuses.iter().any(Option::is_some).then_some(())?;
                let statuses: Vec<_> =
                    statuses.into_iter().map(|status| status.unwrap_or(json!({}))).collect();
                Some((MULTI_STATUS, aggregate(self.kind, &statuses)))
            }
            _ => None,
        }
    }

    /// A mark goes on before a status is written and comes off after it is cleared. So after any
    /// crash, a status that is ours is marked, and one that is not marked is left alone.
    pub fn plan(&self) -> Vec<Step> {
        let marks = &self.entry.marks;
        let change = |label: &str, value: Option<String>| {
            (marks.get(label) != value.as_ref()).then(|| (label.to_owned(), json!(value)))
        };
        let count =
            change(EXECUTING_COUNT, self.request.singleton.then(|| self.request.clusters.len().to_string()));
        let relabel = |changes: Map<_, _>| {
            (!changes.is_empty()).then(|| Step::Merge(json!({"metadata": {"labels": changes}})))
        };
        let markers = |wanted: Option<&'static str>| {
            let markers = [SINGLETON_STATUS, MULTI_STATUS].into_iter();
            markers.filter_map(move |marker| change(marker, (wanted == Some(marker)).then(|| "true".into())))
        };
        let write = |status| Step::Status { status, subresource: self.status_subresource };

        let recount = relabel(count.clone().into_iter().collect());
        if self.keep_stored {
            return recount.into_iter().collect();
        }
        let Some((marker, status)) = self.wanted(self.entry.generation) else {
            let is_ours = marks.contains_key(SINGLETON_STATUS) || marks.contains_key(MULTI_STATUS);
            // The count goes first, as the hub may refuse the rest.
            let clear = is_ours.then(|| write(json!({})));
            return recount.into_iter().chain(clear).chain(relabel(markers(None).collect())).collect();
        };
        let digest = Some(status_digest(Some(&status)));
        let is_stored =
            digest == self.entry.body.as_ref().map(|body| body.status) || digest == self.last_written;
        let status = match (is_stored, self.status_subresource) {
            (true, _) => None,
            (false, true) => Some(status),
            // Without the subresource, this very write moves the generation.
            (false, false) => self.wanted(self.entry.generation + 1).map(|(_, status)| status),
        };
        relabel(markers(Some(marker)).chain(count).collect()).into_iter().chain(status.map(write)).collect()
    }
}

#[cfg(test)]
mod tests;
