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
    /// The destinations of the Bindings that ask for the object's status.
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

    /// The number of clusters, if singleton status alone is wanted and that number is not 1.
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
    /// The cluster's status, with each `observedGeneration` translated into a generation of the hub's object.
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
        if let Some(Value::Array(conditions)) = status.get_mut("conditions") {
            for condition in conditions {
                translate(condition);
            }
        }
        Some(status)
    }
}

/// The state of one object, and what is known of it on its clusters.
pub struct ReturnSubject<'a> {
    pub kind: &'a GroupKind,
    pub entry: &'a Entry,
    pub status_subresource: bool,
    pub request: &'a ReturnRequest,
    /// One source for each cluster of `request`, in the same order.
    pub sources: Vec<ReturnSource<'a>>,
    /// The stored status is left as it is, because it may be better than what clusters have reported since the hub
    /// started.
    pub keep_stored: bool,
    /// The digest of the status that this hub process last wrote, if that write produced the object's current
    /// resourceVersion. The API server may have stored the status differently, and writing it again would not help.
    pub last_written: Option<Digest>,
}

impl ReturnSubject<'_> {
    /// The status for the hub object at `generation`, with the label that marks it.
    fn wanted(&self, generation: i64) -> Option<(&'static str, Value)> {
        match self.sources.as_slice() {
            [only] => Some((SINGLETON_STATUS, only.translated(generation)?)),
            several if self.request.multi => {
                let statuses: Vec<_> = several.iter().map(|source| source.translated(generation)).collect();
                if statuses.iter().all(Option::is_none) {
                    return None;
                }
                let statuses: Vec<_> =
                    statuses.into_iter().map(|status| status.unwrap_or(json!({}))).collect();
                Some((MULTI_STATUS, aggregate(self.kind, &statuses)))
            }
            _ => None,
        }
    }

    /// The steps that bring the hub object's status and labels up to date. The label that marks a returned status is
    /// set before the status is written, and removed after the status is cleared. So after any crash, a status that the
    /// hub wrote is marked, and a status without the mark is left alone.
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
            // The count is written first, because the API server may refuse the other steps.
            let mut steps = Vec::from_iter(recount);
            if is_ours {
                steps.push(write(json!({})));
            }
            steps.extend(relabel(markers(None).collect()));
            return steps;
        };
        let digest = Some(status_digest(Some(&status)));
        let is_stored =
            digest == self.entry.body.as_ref().map(|body| body.status) || digest == self.last_written;
        let status = if is_stored {
            None
        } else if self.status_subresource {
            Some(status)
        } else {
            // Without the status subresource, this write itself increments the generation.
            self.wanted(self.entry.generation + 1).map(|(_, status)| status)
        };
        relabel(markers(Some(marker)).chain(count).collect()).into_iter().chain(status.map(write)).collect()
    }
}

#[cfg(test)]
mod tests;
