//! The three kinds of Inspection. Each gets a certificate for its key, and then says which clusters the holder of that
//! key may look into. The certificate alone allows nothing.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use spokesync_api::{
    ChangeInspection, Inspection, InspectionStatus, InspectionTerms, LogInspection, Right, names::ClusterName,
};
use spokesync_proto::{RELEASE_PROTOCOL_VERSION, wire::Ceiling};
use spokesync_runtime::{Name, watch::WatchEvent};

use super::table::Requests;
use crate::{
    clusters::{ClusterState, Clusters},
    effects::{Action, Certified, CertifyJob, Effects, RequestId},
    model::{Key, Record, Selector, Settings, Viewer, Write, WriteKey, namespace_of},
    tenants::Tenants,
};

/// How long an Inspection counts. Whoever loses the right to create one can go on looking for this long.
const LIFETIME: Duration = Duration::from_secs(60);
/// How many of the addresses that agents dial are passed on.
const DIALLED_ADDRESSES: usize = 2;

/// The work is the answer, or `None` while the certificate is being signed.
type Table = Requests<InspectionTerms, InspectionStatus, Option<InspectionStatus>>;

pub struct Inspections {
    settings: Arc<Settings>,
    tables: [Table; 3],
}

/// The clusters that a viewer may look into.
#[derive(Clone, Debug, PartialEq)]
pub struct Reach {
    /// The object that gives the right.
    pub inspection: Name,
    pub is_a_tenants: bool,
    pub targets: BTreeMap<ClusterName, Target>,
}

impl Reach {
    /// The viewer's namespace, unless that is the hub's.
    pub fn tenant(&self) -> Option<&str> {
        self.is_a_tenants.then_some(&self.inspection.namespace)
    }
}

/// One cluster within a viewer's reach.
#[derive(Clone, Debug, PartialEq)]
pub struct Target {
    /// The user that the agent acts as. See `Terms::identity`.
    pub identity: String,
    pub join_id: Option<String>,
    /// Why the cluster cannot be asked at present.
    pub obstacle: Option<&'static str>,
}

impl Target {
    /// Whether a read that began for `self` may go on. It does not depend on the cluster's stream.
    pub fn still_holds(&self, now: &Self) -> bool {
        (&self.identity, &self.join_id) == (&now.identity, &now.join_id)
    }
}

fn obstacle(cluster: &ClusterState) -> Option<&'static str> {
    if !cluster.is_connected() {
        Some("it is not connected")
    } else if cluster.agent.protocol_version < RELEASE_PROTOCOL_VERSION {
        Some("its agent is too old for this; upgrade it")
    } else {
        (cluster.agent.ceiling == Ceiling::Off).then_some("its agent has --access=off")
    }
}

fn refusal(refusal: String) -> InspectionStatus {
    InspectionStatus { refusal, ..InspectionStatus::default() }
}

/// The addresses that most of the connected agents dial. A hostile agent can name any, but the client sends nothing to a
/// server that lacks the hub's CA.
fn dialled_addresses(clusters: &Clusters) -> Vec<String> {
    let mut counts = BTreeMap::<&str, usize>::new();
    for (_, cluster) in clusters.iter().filter(|(_, it)| it.is_connected() && !it.description.is_built_in) {
        if let Some(address) = &cluster.agent.hub_address {
            *counts.entry(address).or_default() += 1;
        }
    }
    let mut counts = Vec::from_iter(counts);
    counts.sort_by_key(|(_, count)| std::cmp::Reverse(*count));
    counts.into_iter().take(DIALLED_ADDRESSES).map(|(address, _)| address.into()).collect()
}

fn targets(
    terms: &InspectionTerms,
    namespace: &str,
    clusters: &Clusters,
    tenants: &Tenants,
) -> Result<BTreeMap<ClusterName, Target>, String> {
    if !tenants.serves(namespace) {
        return Err(format!("the namespace {namespace} is not the hub's, and no TenantGrant selects it"));
    }
    let mut errors = Vec::new();
    let selectors =
        Selector::compile_all(terms.cluster_selector.as_slice(), "spec.clusterSelector", &mut errors);
    if let Some(error) = errors.pop() {
        return Err(error);
    }
    let target = |(name, cluster): (&ClusterName, &ClusterState)| {
        if !selectors.iter().all(|selector| selector.matches(cluster.labels())) {
            return None;
        }
        let identity = tenants.access(namespace, cluster.labels()).ok()?.identity;
        let join_id = cluster.join_id().map(String::from);
        Some((name.clone(), Target { identity, join_id, obstacle: obstacle(cluster) }))
    };
    if terms.cluster.is_empty() {
        return Ok(clusters.iter().filter_map(target).collect());
    }
    let named = terms.cluster.parse().ok().and_then(|name| target((&name, clusters.get(&name)?)));
    // A tenant must not learn which other clusters there are.
    let unknown = || format!("there is no cluster {} that the namespace {namespace} can see", terms.cluster);
    Ok([named.ok_or_else(unknown)?].into())
}

impl Inspections {
    pub fn new(settings: Arc<Settings>) -> Self {
        let keys: [fn(Key) -> WriteKey; 3] = [
            |key| WriteKey::Inspection(Right::Objects, key),
            |key| WriteKey::Inspection(Right::Logs, key),
            |key| WriteKey::Inspection(Right::Changes, key),
        ];
        Self { settings, tables: keys.map(Requests::new) }
    }

    pub fn observe(&mut self, right: Right, event: WatchEvent) {
        self.tables[right as usize].observe(event);
    }

    pub fn sync(&mut self, clusters: &Clusters, tenants: &Tenants, fx: &mut Effects) {
        for right in Right::ALL {
            self.tables[right as usize].sync(fx, |key, record, fx| {
                let namespace = &record.name.namespace;
                let checked =
                    |terms: &InspectionTerms| targets(terms, namespace, clusters, tenants).map(drop);
                let terms =
                    match record.spec.as_ref().map_err(String::clone).and_then(|it| checked(it).map(|()| it))
                    {
                        Ok(terms) => terms,
                        Err(error) => return Some(refusal(error)),
                    };
                let id = RequestId { key: key.clone(), uid: record.uid.clone() };
                fx.act(Action::Certify(CertifyJob { id, right, request: terms.request.0.clone() }));
                None
            });
        }
    }

    pub fn finish(
        &mut self,
        CertifyJob { id, right, .. }: CertifyJob,
        result: Result<Certified, String>,
        clusters: &Clusters,
        fx: &mut Effects,
    ) {
        let table = &mut self.tables[right as usize];
        let Some(answer) = table.work_mut(&id.key, &id.uid) else { return };
        let accept = |Certified { certificate, public_key, ca }| {
            let mut addresses = dialled_addresses(clusters);
            if !addresses.contains(&self.settings.address) {
                addresses.push(self.settings.address.clone());
            }
            InspectionStatus {
                refusal: String::new(),
                certificate,
                public_key_sha256: public_key.to_string(),
                ca_sha256: ca.to_string(),
                addresses,
                expires: Timestamp::from_second((fx.wall() + LIFETIME).as_second()).ok().map(Time),
            }
        };
        *answer = Some(result.map_or_else(refusal, accept));
        table.review(&id.key, fx);
    }

    pub fn write(&self, right: Right, key: &Key, fx: &mut Effects) -> Option<Write> {
        let table = &self.tables[right as usize];
        let answer = |_: &_, answer: &Option<InspectionStatus>| answer.clone();
        match right {
            Right::Objects => table.write::<Inspection>(key, answer, fx),
            Right::Logs => table.write::<LogInspection>(key, answer, fx),
            Right::Changes => table.write::<ChangeInspection>(key, answer, fx),
        }
    }

    /// What the viewer may look into now, by the newest Inspection for its key.
    pub fn reach(
        &self,
        viewer: &Viewer,
        clusters: &Clusters,
        tenants: &Tenants,
        now: Timestamp,
    ) -> Result<Reach, String> {
        let table = &self.tables[viewer.right as usize];
        let key = viewer.public_key.to_string();
        // The client can see the answer before the hub's own watch shows it.
        let unstored = table.open().filter_map(|(key, record, answer)| Some((key, record, answer.as_ref()?)));
        let counts = |(name, record, answer): &(&Key, &Record<_, _>, &InspectionStatus)| {
            namespace_of(name) == viewer.namespace
                && answer.public_key_sha256 == key
                && answer.expires.as_ref().is_some_and(|expires| now < expires.0)
                && !record.deleting
        };
        let newest =
            table.answered().chain(unstored).filter(counts).max_by_key(|(.., answer)| &answer.expires);
        let (_, record, _) =
            newest.ok_or_else(|| format!("the {} has ended or was deleted", viewer.right.kind()))?;
        let terms = record.spec.as_ref().map_err(String::clone)?;
        self.reach_of(record.name.clone(), terms, clusters, tenants)
    }

    /// What an Inspection of this name and with these terms would reach.
    pub fn reach_of(
        &self,
        inspection: Name,
        terms: &InspectionTerms,
        clusters: &Clusters,
        tenants: &Tenants,
    ) -> Result<Reach, String> {
        Ok(Reach {
            is_a_tenants: !self.settings.is_system(&inspection.namespace),
            targets: targets(terms, &inspection.namespace, clusters, tenants)?,
            inspection,
        })
    }
}
