//! Combined status: StatusCollectors as queries over one row per cluster.
//!
//! Rows are cached, so a report from a cluster causes only that cluster's row to be evaluated again. The result is put
//! together from the rows when it is written.

mod collector;
mod datum;
mod expression;
mod job;
mod table;

#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    mem,
    sync::Arc,
};

use bytes::Bytes;
use spokesync_api::{CollectorResult, StatusCollectorSpec, names::ClusterName};
use spokesync_proto::{Digest, ObjectKey};
use spokesync_runtime::WorkQueue;

pub use self::job::{CombineDone, CombineJob};
use self::{
    collector::{Collector, Row},
    job::Ticket,
};
use super::statuses::ObjectStatuses;
use crate::{
    model::{BindingName, CLUSTERS_PER_JOB},
    policies::resolve::Original,
};

/// The most bytes of result rows in one CombinedStatus. It is half of what etcd accepts by default.
const MAX_RESULT_BYTES: usize = 768 * 1024;

/// What one CombinedStatus is about.
pub type Subject = (ObjectKey, BindingName);

#[derive(Default)]
pub struct Combiner {
    collectors: BTreeMap<String, Known>,
    tables: BTreeMap<Subject, Rows>,
    /// The collectors to compile. They have a work queue of their own, because a Binding's status waits for its
    /// collectors to be compiled.
    compiling: WorkQueue<String>,
    queue: WorkQueue<Subject>,
    last_ticket: Ticket,
    changes: CombinerChanges,
}

struct Known {
    spec: StatusCollectorSpec,
    /// The compiled collector or its errors. It is `None` until the job that compiles it is done.
    compiled: Option<Result<Arc<Collector>, Vec<String>>>,
}

/// The cached rows of one `Subject`, and those that have yet to be evaluated.
#[derive(Default)]
struct Rows {
    /// The collectors that the Binding names for the object.
    named: Vec<String>,
    /// The named collectors that can be used. It is `None` while one of them is being compiled, or reads the hub object
    /// and that has yet to be fetched.
    collectors: Option<Vec<Arc<Collector>>>,
    /// The hub object, if a collector reads it, and the digest of the part that the collectors may read.
    object: Option<(Bytes, Digest)>,
    /// For each destination, one row per collector. Rows that a newer report has made outdated stay until they have
    /// been evaluated again.
    rows: BTreeMap<ClusterName, Option<Vec<Row>>>,
    /// The clusters whose rows are to be evaluated, oldest first, so that a busy cluster starves no other.
    line: VecDeque<ClusterName>,
    pending: BTreeMap<ClusterName, Ticket>,
    /// The first valid ticket. Rows with an earlier ticket were evaluated with other collectors or another version of
    /// the object.
    valid_from: Ticket,
}

#[derive(Default)]
pub struct CombinerChanges {
    /// The collectors that were compiled, changed or removed.
    pub collectors: BTreeSet<String>,
    /// The subjects that name one of `collectors`. They must be given to `Combiner::update` again.
    pub outdated: BTreeSet<Subject>,
    /// The subjects that may have a new result.
    pub evaluated: BTreeSet<Subject>,
}

/// What a Binding asks for one object.
pub struct CombineRequest<'a> {
    pub named: &'a [String],
    pub original: Option<&'a Original>,
    pub destinations: &'a BTreeSet<ClusterName>,
    /// The clusters that the Binding has gained or lost since the last request.
    pub moved: &'a BTreeSet<ClusterName>,
}

impl Rows {
    fn ask(&mut self, cluster: &ClusterName, last_ticket: &mut Ticket) {
        last_ticket.0 += 1;
        if self.pending.insert(cluster.clone(), *last_ticket).is_none() {
            self.line.push_back(cluster.clone());
        }
    }
}

impl Combiner {
    pub fn take_changes(&mut self) -> CombinerChanges {
        mem::take(&mut self.changes)
    }

    /// The errors in a collector's spec, or `None` while it is being compiled. A collector that does not exist has no
    /// errors.
    pub fn errors_of(&self, collector: &str) -> Option<&[String]> {
        let Some(known) = self.collectors.get(collector) else { return Some(&[]) };
        Some(known.compiled.as_ref()?.as_ref().err().map_or(&[], Vec::as_slice))
    }

    /// Whether the collector exists and is valid, or `None` while it is being compiled.
    pub fn is_usable(&self, collector: &str) -> Option<bool> {
        self.errors_of(collector).map(|errors| errors.is_empty() && self.collectors.contains_key(collector))
    }

    pub fn set_collector(&mut self, name: &str, spec: Option<&StatusCollectorSpec>) {
        if self.collectors.get(name).map(|known| &known.spec) == spec {
            return;
        }
        self.collectors.remove(name);
        if let Some(spec) = spec {
            self.collectors.insert(name.into(), Known { spec: spec.clone(), compiled: None });
            self.compiling.add(&name.into());
        }
        self.note_collector(name);
    }

    fn note_collector(&mut self, name: &str) {
        let naming = self.tables.iter().filter(|(_, table)| table.named.iter().any(|named| named == name));
        self.changes.outdated.extend(naming.map(|(subject, _)| subject.clone()));
        self.changes.collectors.insert(name.into());
    }

    pub fn subjects_of<'a>(&'a self, key: &'a ObjectKey) -> impl Iterator<Item = &'a Subject> {
        let from_first = self.tables.range((key.clone(), BindingName::default())..);
        from_first.map(|(subject, _)| subject).take_while(move |(object, _)| object == key)
    }

    pub fn remove(&mut self, subject: &Subject) {
        self.tables.remove(subject);
    }

    pub fn update(&mut self, subject: &Subject, request: CombineRequest<'_>) {
        let named = request.named.iter().filter_map(|name| self.collectors.get(name));
        let compiled = named.map(|known| known.compiled.clone());
        let collectors =
            compiled.collect::<Option<Vec<_>>>().map(|results| Vec::from_iter(results.into_iter().flatten()));
        let reads =
            |test: fn(&Collector) -> bool| collectors.iter().flatten().any(|collector| test(collector));
        let (collectors, object) = if !reads(Collector::reads_object) {
            (collectors, None)
        } else if let Some(original) = request.original {
            let reads_bookkeeping = reads(|collector| collector.reads_bookkeeping);
            let digest = if reads_bookkeeping { Digest::of(&original.json) } else { original.substance };
            (collectors, Some((original.json.clone(), digest)))
        } else {
            // No row can be evaluated until the hub object has been fetched.
            (None, None)
        };

        let table = self.tables.entry(subject.clone()).or_default();
        let identity = |list: &Option<Vec<Arc<Collector>>>| {
            list.as_ref().map(|l| Vec::from_iter(l.iter().map(Arc::as_ptr)))
        };
        let digest = |object: &Option<(Bytes, Digest)>| object.as_ref().map(|(_, digest)| *digest);
        let mut moved = request.moved;
        if identity(&table.collectors) != identity(&collectors) || digest(&table.object) != digest(&object) {
            *table =
                Rows { collectors, object, valid_from: Ticket(self.last_ticket.0 + 1), ..Rows::default() };
            moved = request.destinations;
        }
        table.named = request.named.to_vec();
        if table.collectors.is_some() {
            for cluster in moved {
                if request.destinations.contains(cluster) {
                    table.rows.insert(cluster.clone(), None);
                    table.ask(cluster, &mut self.last_ticket);
                } else {
                    table.rows.remove(cluster);
                }
            }
        }
        self.queue.add(subject);
    }

    /// Queues the cluster's rows for evaluation, because the object's status on that cluster has changed.
    pub fn update_row(&mut self, key: &ObjectKey, cluster: &ClusterName) {
        for subject in self.subjects_of(key).cloned().collect::<Vec<_>>() {
            if let Some(table) = self.tables.get_mut(&subject)
                && table.rows.contains_key(cluster)
            {
                table.ask(cluster, &mut self.last_ticket);
                self.queue.add(&subject);
            }
        }
    }

    pub fn next_job(&mut self, statuses: &ObjectStatuses) -> Option<CombineJob> {
        let compile = self.compiling.start(|name| {
            let known = self.collectors.get(name).filter(|known| known.compiled.is_none())?;
            Some(CombineJob::Compile(name.clone(), known.spec.clone()))
        });
        compile.or_else(|| {
            self.queue.start(|subject| {
                let table = self.tables.get(subject).filter(|table| !table.line.is_empty())?;
                let clusters = table.line.iter().take(CLUSTERS_PER_JOB).filter_map(|cluster| {
                    let status = statuses.get(cluster, &subject.0);
                    Some((cluster.clone(), *table.pending.get(cluster)?, status.cloned()))
                });
                Some(CombineJob::Evaluate {
                    subject: subject.clone(),
                    collectors: table.collectors.clone()?,
                    object: table.object.as_ref().map(|(json, _)| json.clone()).unwrap_or_default(),
                    clusters: clusters.collect(),
                })
            })
        })
    }

    pub fn finish(&mut self, done: CombineDone) {
        match done {
            CombineDone::Compiled(name, spec, compiled) => {
                self.compiling.finish_and_requeue(&name);
                if let Some(known) = self.collectors.get_mut(&name).filter(|known| known.spec == spec) {
                    known.compiled = Some(compiled.map(Arc::new));
                    self.note_collector(&name);
                }
            }
            CombineDone::Evaluated(subject, rows) => {
                self.queue.finish_and_requeue(&subject);
                let Some(table) = self.tables.get_mut(&subject) else { return };
                let valid_from = table.valid_from;
                for (cluster, ticket, row) in
                    rows.into_iter().filter(|(_, ticket, _)| ticket.0 >= valid_from.0)
                {
                    // The job took its clusters from the front of `line`, in order, so this cluster is the first.
                    table.line.pop_front();
                    if table.pending.remove(&cluster) != Some(ticket) {
                        table.ask(&cluster, &mut self.last_ticket);
                    }
                    table.rows.entry(cluster).and_modify(|known| *known = Some(row));
                }
                self.changes.evaluated.insert(subject);
            }
        }
    }

    /// Whether some row has yet to be evaluated with its cluster's last report.
    pub fn lags(&self, subject: &Subject) -> bool {
        self.tables.get(subject).is_some_and(|table| !table.pending.is_empty())
    }

    /// The result of each collector, and the lines for the Binding's `status.errors`. Returns `None` until each cluster
    /// has its row.
    pub fn results(&self, subject: &Subject) -> Option<(Vec<CollectorResult>, Vec<String>)> {
        let table = self.tables.get(subject)?;
        let rows = table
            .rows
            .iter()
            .map(|(cluster, row)| Some((cluster, row.as_ref()?)))
            .collect::<Option<Vec<_>>>()?;
        let mut results = Vec::new();
        let mut faults = Vec::new();
        let mut room = MAX_RESULT_BYTES;
        for (index, collector) in table.collectors.as_ref()?.iter().enumerate() {
            let collector_rows = rows.iter().map(|(cluster, rows)| (*cluster, &rows[index]));
            let table = table::tabulate(collector, collector_rows, &mut room);
            results.push(table.result);
            faults.extend(table.faults);
        }
        Some((results, faults))
    }
}
