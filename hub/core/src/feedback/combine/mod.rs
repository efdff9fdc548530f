//! Combined status: StatusCollectors as queries over one row per cluster.
//!
//! Rows are kept, so a cluster's report has only its own row evaluated again. The result is put
//! together from them when it is written.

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

/// Half of what etcd accepts by default.
const MAX_RESULT_BYTES: usize = 768 * 1024;

/// What one CombinedStatus is about.
pub type Subject = (ObjectKey, BindingName);

#[derive(Default)]
pub struct Combiner {
    collectors: BTreeMap<String, Known>,
    tables: BTreeMap<Subject, Rows>,
    /// A lane of its own, as a Binding's status waits for its collectors to be compiled.
    compiling: WorkQueue<String>,
    queue: WorkQueue<Subject>,
    last_ticket: Ticket,
    changes: CombinerChanges,
}

struct Known {
    spec: StatusCollectorSpec,
    /// `None` until its job is done.
    compiled: Option<Result<Arc<Collector>, Vec<String>>>,
}

#[derive(Default)]
struct Rows {
    named: Vec<String>,
    /// Those of them that can be used; `None` while one is being compiled.
    collectors: Option<Vec<Arc<Collector>>>,
    /// The hub object, if a collector reads it, and the digest of what they may read.
    object: Option<(Bytes, Digest)>,
    /// One entry per destination. A row that a report has overtaken stands until the next is there.
    rows: BTreeMap<ClusterName, Option<Vec<Row>>>,
    /// Oldest first, so that a busy cluster starves no other.
    line: VecDeque<ClusterName>,
    pending: BTreeMap<ClusterName, Ticket>,
    /// Rows asked for before this are of other collectors or another object.
    valid_from: Ticket,
}

#[derive(Default)]
pub struct CombinerChanges {
    /// These were compiled, changed or removed.
    pub collectors: BTreeSet<String>,
    /// These name one of those, and must be given to `update` again.
    pub outdated: BTreeSet<Subject>,
    /// These may have a new result.
    pub evaluated: BTreeSet<Subject>,
}

/// What a Binding asks for one object.
pub struct CombineRequest<'a> {
    pub named: &'a [String],
    pub original: Option<&'a Original>,
    pub destinations: &'a BTreeSet<ClusterName>,
    /// Those that came or went since the last request.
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

    /// `None` while it is being compiled. A collector that does not exist has no errors.
    pub fn errors_of(&self, collector: &str) -> Option<&[String]> {
        let Some(known) = self.collectors.get(collector) else { return Some(&[]) };
        Some(known.compiled.as_ref()?.as_ref().err().map_or(&[], Vec::as_slice))
    }

    /// `None` while it is being compiled.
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
        from_first.map(|(subject, _)| subject).take_while(move |(other, _)| other == key)
    }

    pub fn remove(&mut self, subject: &Subject) {
        self.tables.remove(subject);
    }

    pub fn update(&mut self, subject: &Subject, request: CombineRequest<'_>) {
        let compiled =
            request.named.iter().filter_map(|name| self.collectors.get(name)).map(|k| k.compiled.clone());
        let collectors =
            compiled.collect::<Option<Vec<_>>>().map(|all| Vec::from_iter(all.into_iter().flatten()));
        let reads =
            |test: fn(&Collector) -> bool| collectors.iter().flatten().any(|collector| test(collector));
        let object = request.original.filter(|_| reads(Collector::reads_object)).map(|original| {
            let digest =
                if reads(|c| c.reads_bookkeeping) { Digest::of(&original.json) } else { original.substance };
            (original.json.clone(), digest)
        });
        let is_complete = object.is_some() || !reads(Collector::reads_object);
        let collectors = if is_complete { collectors } else { None };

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
        for cluster in moved.iter().filter(|_| table.collectors.is_some()).collect::<Vec<_>>() {
            if request.destinations.contains(cluster) {
                table.rows.insert(cluster.clone(), None);
                table.ask(cluster, &mut self.last_ticket);
            } else {
                table.rows.remove(cluster);
            }
        }
        self.queue.add(subject);
    }

    /// What is known of the object on this cluster has changed.
    pub fn update_row(&mut self, key: &ObjectKey, cluster: &ClusterName) {
        for subject in self.subjects_of(key).cloned().collect::<Vec<_>>() {
            if let Some(table) =
                self.tables.get_mut(&subject).filter(|table| table.rows.contains_key(cluster))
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
                    // The job took the front of the line, in order.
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

    /// Some row is from before its cluster's last report.
    pub fn lags(&self, subject: &Subject) -> bool {
        self.tables.get(subject).is_some_and(|table| !table.pending.is_empty())
    }

    /// The results, and what the Binding is to say of them. `None` until each cluster has its row.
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
            let table = table::tabulate(
                collector,
                rows.iter().map(|(cluster, rows)| (*cluster, &rows[index])),
                &mut room,
            );
            results.push(table.result);
            faults.extend(table.faults);
        }
        Some((results, faults))
    }
}
