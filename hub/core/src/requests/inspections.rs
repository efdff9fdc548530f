//! Inspections: questions to one cluster's agent about what it has run of one owner.

use std::sync::Arc;

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use spokesync_api::{ClusterRun, Inspection, InspectionSpec, InspectionStatus, names::ClusterName};
use spokesync_proto::{
    RELEASE_PROTOCOL_VERSION, UnitId,
    wire::{Runs, runs::Entry},
};
use spokesync_runtime::{abbreviate, watch::WatchEvent};

use super::table::{Requests, owner_named};
use crate::{
    clusters::Clusters,
    effects::{Action, Effects, RequestId},
    facades::Facades,
    model::{Key, OwnerId, Settings, Write, WriteKey},
    tenants::Tenants,
};

const MAX_RUNS: usize = 200;
/// The most Inspections that wait for their clusters at once.
const MAX_OPEN: usize = 64;

pub struct Inspections {
    settings: Arc<Settings>,
    /// The work is the answer, or `None` while the cluster is being asked.
    requests: Requests<InspectionSpec, InspectionStatus, Option<InspectionStatus>>,
}

fn failure(error: &str) -> InspectionStatus {
    InspectionStatus { error: abbreviate(error, 600), ..InspectionStatus::default() }
}

impl Inspections {
    pub fn new(settings: Arc<Settings>) -> Self {
        Self { settings, requests: Requests::new(WriteKey::Inspection) }
    }

    pub fn observe(&mut self, event: WatchEvent) {
        self.requests.observe(event);
    }

    pub fn sync(&mut self, clusters: &Clusters, tenants: &Tenants, facades: &Facades, fx: &mut Effects) {
        let mut open = self.requests.open().filter(|(.., answer)| answer.is_none()).count();
        let question = |spec: &InspectionSpec, namespace: &str| {
            let units = match owner_named(&spec.owner, namespace, facades, &self.settings)? {
                OwnerId::Binding(name) => UnitId::binding(&name),
                OwnerId::Delivery(id) => id.unit(""),
            };
            // A tenant must not learn which other clusters there are.
            let unknown = || format!("there is no cluster {} that this namespace can see", spec.cluster);
            let name: ClusterName = spec.cluster.parse().map_err(|_| unknown())?;
            let cluster = clusters.get(&name).ok_or_else(unknown)?;
            tenants.access(namespace, cluster.labels()).map_err(|_| unknown())?;
            if !cluster.is_connected() {
                return Err(format!("{name} is not connected, and only its agent has this record"));
            }
            if cluster.agent.protocol_version < RELEASE_PROTOCOL_VERSION {
                return Err(format!("the agent of {name} is too old to keep a record; upgrade it"));
            }
            Ok((name, units))
        };
        self.requests.sync(fx, |key, record, fx| {
            let spec = record.spec.as_ref().map_err(String::clone);
            match spec.and_then(|spec| question(spec, &record.name.namespace)) {
                Err(error) => Some(failure(&error)),
                Ok(_) if open >= MAX_OPEN => Some(failure("too many Inspections are open; try again")),
                Ok((cluster, units)) => {
                    open += 1;
                    fx.act(Action::AskRuns(
                        RequestId { key: key.clone(), uid: record.uid.clone() },
                        cluster,
                        units,
                    ));
                    None
                }
            }
        });
    }

    pub fn finish(&mut self, id: &RequestId, result: Result<Runs, String>, fx: &mut Effects) {
        let Some(answer) = self.requests.work_mut(&id.key, &id.uid) else { return };
        let run = |Entry { unit, revision, unix_seconds, is_rollback }| ClusterRun {
            component: abbreviate(
                UnitId::from(unit.as_str()).as_component().map_or("", |(_, name)| name),
                253,
            ),
            digest: format!("{revision:016x}"),
            since: Time(Timestamp::from_second(unix_seconds.max(0)).unwrap_or_default()),
            rollback: is_rollback,
        };
        *answer = Some(match result {
            Ok(Runs { entries }) => {
                let runs = entries.into_iter().take(MAX_RUNS).map(run).collect();
                InspectionStatus { answered: true, error: String::new(), runs }
            }
            Err(error) => failure(&error),
        });
        self.requests.review(&id.key, fx);
    }

    pub fn write(&self, key: &Key, fx: &mut Effects) -> Option<Write> {
        self.requests.write::<Inspection>(key, |_, answer| answer.clone(), fx)
    }
}
