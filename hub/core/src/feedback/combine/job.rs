//! The jobs that compile a collector, and that evaluate some clusters' rows for one object.

use std::sync::Arc;

use bytes::Bytes;
use spokesync_api::{StatusCollectorSpec, names::ClusterName};

use super::{
    Subject,
    collector::{Collector, Row},
    expression::Scope,
};
use crate::model::{ObjectStatus, sliced};

pub enum CombineJob {
    Compile(String, StatusCollectorSpec),
    Evaluate {
        subject: Subject,
        collectors: Vec<Arc<Collector>>,
        object: Bytes,
        clusters: Vec<(ClusterName, Ticket, Option<ObjectStatus>)>,
    },
}

/// The serial number of a request to evaluate a row. It shows whether a result answers the latest request or an earlier
/// one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Ticket(pub u64);

pub enum CombineDone {
    Compiled(String, StatusCollectorSpec, Result<Collector, Vec<String>>),
    /// One row per collector, for as many of the clusters as there was time for.
    Evaluated(Subject, Vec<(ClusterName, Ticket, Vec<Row>)>),
}

impl CombineJob {
    pub fn run(self) -> CombineDone {
        match self {
            Self::Compile(name, spec) => {
                let compiled = Collector::compile(&name, &spec);
                CombineDone::Compiled(name, spec, compiled)
            }
            Self::Evaluate { subject, collectors, object, clusters } => {
                let mut scope = Scope::new(&object);
                let evaluate = |(cluster, ticket, status): (ClusterName, _, Option<ObjectStatus>)| {
                    let (json, changed_at) =
                        status.map(|status| (status.json, status.changed_at)).unwrap_or_default();
                    scope.enter_cluster(cluster.as_str(), &json, changed_at);
                    (cluster, ticket, collectors.iter().map(|collector| collector.row(&scope)).collect())
                };
                CombineDone::Evaluated(subject, sliced(clusters).map(evaluate).collect())
            }
        }
    }
}
