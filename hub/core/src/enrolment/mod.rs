//! Cluster API's Clusters that ask to be enrolled: each gets a WorkloadCluster, and then an agent. When a Cluster is
//! deleted, its cluster is cleaned up first.

mod cleanup;
mod metadata;

use std::{
    collections::{BTreeMap, BTreeSet},
    mem,
    sync::Arc,
    time::{Duration, Instant},
};

use serde_json::json;
use spokesync_api::{
    Reason, ValuesKind, WorkloadCluster,
    names::{ClusterName, ENROLMENT_VALUES, annotation, label},
};
use spokesync_runtime::{
    Backoff, Event, Labels, Lanes, Name, ResourceType, abbreviate,
    watch::{Query, WatchEvent},
};

use self::{
    cleanup::{Cleanups, ClusterSpec, ClusterStatus, Joined},
    metadata::{cluster_name, is_enrolled, metadata_patch, origin},
};
use crate::{
    clusters::{ClusterChanges, Clusters},
    effects::{Action, Effects, InstallJob, SweepJob, SweepResult},
    model::{Key, Kinds, OptionalWatch, Settings, Step, Table, Write, WriteKey, name_of, namespace_of},
    queue::Urgency,
    sources::{ConfigName, Demand, Demands, Reader, SourceChanges, Sources},
    tenants::{TenantChanges, Tenants},
};

/// How long after its install an agent that has not joined is installed again. That is before its token runs out.
const REINSTALL: Duration = Duration::from_hours(12);
const INSTALLS_IN_EACH_NAMESPACE: usize = 2;

pub struct Enrolments {
    settings: Arc<Settings>,
    /// The resource of Cluster API's Clusters, if the hub has it.
    resource: Option<ResourceType>,
    records: Table<ClusterSpec, ClusterStatus>,
    /// The Clusters whose agent has yet to join, each with the backoff for its installs.
    installing: BTreeMap<Key, Backoff>,
    /// The schedule of installs, with a lane for each namespace.
    installs: Lanes<String, Key>,
    cleanups: Cleanups,
    /// The message of the last Event about each Cluster.
    news: BTreeMap<Key, String>,
    /// The clusters whose entry in `news` has changed since the last poll.
    changed: BTreeSet<ClusterName>,
    has_demanded_values: bool,
}

pub struct EnrolmentChanges {
    /// The clusters for which the result of `news_of` has changed.
    pub clusters: BTreeSet<ClusterName>,
}

/// What is to be done for one Cluster.
#[derive(Default)]
struct Plan {
    write: Option<Write>,
    /// The name of the Cluster's WorkloadCluster, if that exists and no agent has joined under the name.
    lacks_agent: Option<ClusterName>,
}

impl Enrolments {
    pub fn new(settings: Arc<Settings>) -> Self {
        Self {
            settings,
            resource: None,
            records: Table::default(),
            installing: BTreeMap::new(),
            installs: Lanes::new(|key| namespace_of(key).into()),
            cleanups: Cleanups::default(),
            news: BTreeMap::new(),
            changed: BTreeSet::new(),
            has_demanded_values: false,
        }
    }

    /// How the cluster's enrolment stands, if the hub is to install its agent.
    pub fn news_of(&self, cluster: &ClusterName) -> Option<&String> {
        self.news.get(&origin(cluster.as_str())?)
    }

    pub fn next_timer(&self) -> Option<Instant> {
        self.installs.next_timer().into_iter().chain(self.cleanups.next_timer()).min()
    }

    pub fn set_kinds(&mut self, kinds: &Kinds, fx: &mut Effects) {
        const GROUP: &str = "cluster.x-k8s.io";
        let served = kinds
            .served
            .iter()
            .find(|kind| kind.namespaced && kind.resource.group == GROUP && kind.resource.kind == "Cluster");
        let resource = served.map(|served| served.resource.clone());
        let may_return =
            resource.is_none() && kinds.unknown.iter().any(|pattern| pattern.matches(GROUP, "clusters"));
        if resource != self.resource && !may_return {
            fx.act(Action::Follow(OptionalWatch::ClusterApi, resource.clone().map(Query::all)));
            self.resource = resource;
            self.records = Table::default();
        }
    }

    pub fn observe(&mut self, event: WatchEvent, clusters: &Clusters, fx: &mut Effects) {
        // A Cluster may have been deleted while no hub ran.
        if matches!(event, WatchEvent::Listed { .. }) {
            for key in clusters.records().filter_map(|record| origin(&record.name.name)) {
                fx.request_write(WriteKey::Enrolment(key), Urgency::Outcome);
            }
        }
        for key in self.records.update(event) {
            // Cluster API is already at work on a Cluster that is being deleted, so its pause cannot wait.
            let is_deleting = self.records.get(&key).is_some_and(|cluster| cluster.deleting);
            let urgency = if is_deleting { Urgency::Decision } else { Urgency::Outcome };
            fx.request_write(WriteKey::Enrolment(key), urgency);
        }
    }

    /// Demands the ConfigMap with the agents' values, the first time that there is an agent to install.
    pub fn take_demands(&mut self) -> Demands {
        if self.installing.is_empty() || mem::replace(&mut self.has_demanded_values, true) {
            return Demands::new();
        }
        let values = ConfigName::new(&self.settings.namespace, ValuesKind::ConfigMap, ENROLMENT_VALUES);
        vec![(Reader::Enrolment, Demand { configs: [values].into(), ..Demand::default() })]
    }

    pub fn sync(
        &mut self,
        (clusters, cluster_changes): (&Clusters, &ClusterChanges),
        (tenants, tenant_changes): (&Tenants, &TenantChanges),
        (sources, source_changes): (&Sources, &SourceChanges),
        fx: &mut Effects,
    ) -> EnrolmentChanges {
        if self.resource.is_some() {
            for key in cluster_changes.observed.iter().filter_map(|name| origin(name.as_str())) {
                fx.request_write(WriteKey::Enrolment(key), Urgency::Outcome);
            }
        }
        if !tenant_changes.is_empty() {
            for key in self.records.keys() {
                fx.request_write(WriteKey::Enrolment(key.clone()), Urgency::Outcome);
            }
        }
        // The agents' values have changed. An agent that has not joined may have lacked just that change.
        if source_changes.readers.contains(&Reader::Enrolment) {
            for key in self.installing.keys() {
                self.installs.schedule(key, fx.now(), INSTALLS_IN_EACH_NAMESPACE);
            }
        }
        while let Some(key) = self.installs.start(fx.now()) {
            match self.install_job(&key, clusters, tenants, sources) {
                Ok(Some(job)) => {
                    fx.act(Action::InstallAgent(job.into()));
                    continue;
                }
                Ok(None) => {}
                Err(obstacle) => self.announce(&key, Err(obstacle), fx),
            }
            self.installs.finish(&key);
        }
        while let Some(job) = self.cleanups.next_job(fx.now()) {
            fx.act(Action::Sweep(job.into()));
        }
        EnrolmentChanges { clusters: mem::take(&mut self.changed) }
    }

    pub fn write(
        &mut self,
        key: &Key,
        clusters: &Clusters,
        tenants: &Tenants,
        fx: &mut Effects,
    ) -> Option<Write> {
        let plan = self.plan(key, clusters, tenants).unwrap_or_else(|refusal| {
            self.announce(key, Err(refusal), fx);
            Plan::default()
        });
        if self.records.get(key).is_none() {
            self.news.remove(key);
        }
        if plan.lacks_agent.is_none() {
            self.installing.remove(key);
            self.installs.cancel(key);
        } else if !self.installing.contains_key(key) {
            self.installing
                .insert(key.clone(), Backoff::exact(Duration::from_secs(1), Duration::from_secs(60)));
            self.installs.schedule(key, fx.now(), INSTALLS_IN_EACH_NAMESPACE);
        }
        self.clean_up(key, clusters, tenants, fx.now()).or(plan.write)
    }

    /// The next write to a Cluster that is being deleted.
    fn clean_up(&mut self, key: &Key, clusters: &Clusters, tenants: &Tenants, now: Instant) -> Option<Write> {
        let (Some(resource), Some(cluster)) = (&self.resource, self.records.get(key)) else {
            self.cleanups.forget(key);
            return None;
        };
        let joined = || {
            let is_asked = cluster.annotations.get(annotation::ENROLL).is_some_and(|word| word == "true");
            let record = clusters.record(&cluster_name(&cluster.name).ok()?)?;
            if !is_asked
                || !tenants.may_enrol(&cluster.name.namespace)
                || !is_enrolled(&cluster.name, &record.labels, &record.annotations)
            {
                return None;
            }
            let cluster_uid = record.spec.as_ref().ok()?.identity.as_ref()?.cluster_uid.clone();
            Some(Joined { cluster_uid, reach: self.settings.reach(&cluster.name.namespace) })
        };
        let step = self.cleanups.review(key, cluster, joined(), now)?;
        Some(cluster.write_as(resource.clone(), [step]))
    }

    pub fn finish_sweep(&mut self, job: &SweepJob, result: SweepResult, fx: &mut Effects) {
        let Some(result) = self.cleanups.finish(job, result, fx.now()) else { return };
        fx.request_write(WriteKey::Enrolment(job.key.clone()), Urgency::Decision);
        let (reason, message) = match result {
            SweepResult::Waiting(_) => return,
            SweepResult::Clean => (Reason::CleanedUp, "it is cleaned up, and its deletion goes on".into()),
            SweepResult::Failed(cause) => (Reason::CleanupFailed, format!("its deletion waits: {cause}")),
            SweepResult::Impossible(cause) => {
                (Reason::CleanupFailed, format!("it is deleted without a cleanup, as {cause}"))
            }
        };
        self.tell(&job.key, reason, abbreviate(&message, 600), fx);
    }

    /// Decides what is to be done for one Cluster. An error says why the Cluster is not enrolled.
    fn plan(&self, key: &Key, clusters: &Clusters, tenants: &Tenants) -> Result<Plan, String> {
        let origin = Name::new(namespace_of(key), name_of(key));
        let name = cluster_name(&origin);
        let record = name.as_ref().ok().and_then(|name| clusters.record(name));
        let enrolled = record.filter(|record| is_enrolled(&origin, &record.labels, &record.annotations));
        let Some(cluster) = self.records.get(key) else {
            if self.records.is_listed()
                && let Some(orphan) = enrolled
                && !orphan.deleting
            {
                return Ok(Plan {
                    write: Some(orphan.write::<WorkloadCluster>([Step::Delete])),
                    lacks_agent: None,
                });
            }
            return Ok(Plan::default());
        };
        if cluster.deleting || cluster.annotations.get(annotation::ENROLL).is_none_or(|word| word != "true") {
            return Ok(Plan::default());
        }
        if !tenants.may_enrol(&origin.namespace) {
            return Err("no TenantGrant with enroll selects its namespace".into());
        }
        let name = name?;
        let is_a_tenants = !self.settings.is_system(&origin.namespace);
        let patch = |labels, annotations| {
            metadata_patch((&origin, &cluster.labels), is_a_tenants, (labels, annotations))
        };
        if let Some(enrolled) = enrolled {
            let step = patch(&enrolled.labels, &enrolled.annotations)
                .map(|patch| Step::Merge(json!({"metadata": patch})));
            let lacks_agent =
                enrolled.spec.as_ref().is_ok_and(|spec| spec.identity.is_none()).then_some(name);
            return Ok(Plan { write: Some(enrolled.write::<WorkloadCluster>(step)), lacks_agent });
        }
        if record.is_some() {
            return Err(format!(
                "a WorkloadCluster {name} is there already, and is not from this Cluster; delete it if it is left over"
            ));
        }
        let none = Labels::new();
        let mut metadata = patch(&none, &none).unwrap_or_default();
        metadata["name"] = json!(name);
        metadata["labels"][label::CLUSTER_NAME] = json!(name);
        let resource = ResourceType::of::<WorkloadCluster>();
        let object = json!({"apiVersion": resource.api_version(), "kind": resource.kind, "metadata": metadata, "spec": {}});
        let write = Write::create(resource, Name::global(name.as_str()), vec![Step::Create(object)]);
        Ok(Plan { write: Some(write), lacks_agent: None })
    }

    /// The job that installs a Cluster's agent. Returns `None` if no agent is needed after all, or while the agents'
    /// values are being read.
    fn install_job(
        &self,
        key: &Key,
        clusters: &Clusters,
        tenants: &Tenants,
        sources: &Sources,
    ) -> Result<Option<InstallJob>, String> {
        let Some(cluster) = self.plan(key, clusters, tenants)?.lacks_agent else { return Ok(None) };
        let configs = sources.configs(&self.settings.namespace);
        match configs.require(ValuesKind::ConfigMap, ENROLMENT_VALUES) {
            Ok(_) => {}
            Err(obstacle) if obstacle.reason == Reason::Loading => return Ok(None),
            Err(obstacle) => return Err(format!("the hub is not set up to enrol: {}", obstacle.message)),
        }
        let identities = clusters.records().filter_map(|record| record.spec.as_ref().ok()?.identity.as_ref());
        Ok(Some(InstallJob {
            key: key.clone(),
            origin: Name::new(namespace_of(key), name_of(key)),
            cluster,
            reach: self.settings.reach(namespace_of(key)),
            joined: identities.map(|identity| identity.cluster_uid.clone()).collect(),
            configs: configs.snapshot(),
            image: self.settings.packaging.image.clone(),
            token_lifetime: 2 * REINSTALL,
        }))
    }

    pub fn finish_install(&mut self, key: &Key, result: Result<(), String>, fx: &mut Effects) {
        self.installs.finish(key);
        if let Some(backoff) = self.installing.get_mut(key) {
            let pause = if result.is_ok() { REINSTALL } else { backoff.next_delay() };
            self.installs.schedule(key, fx.now() + pause, INSTALLS_IN_EACH_NAMESPACE);
        }
        self.announce(key, result, fx);
    }

    fn announce(&mut self, key: &Key, result: Result<(), String>, fx: &mut Effects) {
        let (reason, message) = match result {
            Ok(()) => (Reason::AgentInstalled, "its agent is installed, and joins once it runs".into()),
            Err(error) => (
                Reason::EnrolmentFailed,
                format!("its agent cannot be installed yet: {}", abbreviate(&error, 600)),
            ),
        };
        self.tell(key, reason, message, fx);
    }

    /// Records an Event on the Cluster, unless the last one said the same.
    fn tell(&mut self, key: &Key, reason: Reason, message: String, fx: &mut Effects) {
        let (Some(resource), Some(cluster)) = (&self.resource, self.records.get(key)) else { return };
        let is_warning = matches!(reason, Reason::EnrolmentFailed | Reason::CleanupFailed);
        if self.news.insert(key.clone(), message.clone()).as_ref() == Some(&message) {
            return;
        }
        self.changed.extend(cluster_name(&cluster.name));
        fx.act(Action::Announce(Event {
            resource: resource.clone(),
            name: cluster.name.clone(),
            uid: cluster.uid.clone(),
            is_warning,
            reason: reason.to_string(),
            message,
        }));
    }
}
