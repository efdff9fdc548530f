//! Cluster API's Clusters that ask to be enrolled: each gets a WorkloadCluster, and then an agent.

use std::{
    collections::{BTreeMap, HashSet},
    time::{Duration, Instant},
};

use serde::de::IgnoredAny;
use serde_json::json;
use spokesync_api::{
    Reason, ValuesKind, WorkloadCluster,
    names::{ClusterName, ENROLMENT_VALUES, annotation, label},
};
use spokesync_proto::GroupKind;
use spokesync_render::{fetch::Reach, render::Configs};
use spokesync_runtime::{
    Backoff, Event, Labels, Name, ResourceType, View, abbreviate,
    watch::{Query, WatchEvent},
};

use super::{Action, Feed, Hub, Step, Write, WriteKey, records::Table};
use crate::{
    deliver::{Key, namespace_of},
    enrolment::{cluster_name, is_enrolled, metadata_patch, origin},
};

/// An agent that has not joined by then is installed again, before its token runs out.
const REINSTALL: Duration = Duration::from_hours(12);
/// In each namespace.
const INSTALLS_AT_A_TIME: usize = 2;

pub struct InstallJob {
    pub key: Key,
    /// Of the Cluster.
    pub origin: Name,
    pub cluster: ClusterName,
    pub reach: Reach,
    /// The UIDs of the clusters that have joined.
    pub joined: HashSet<String>,
    /// Of the hub's namespace.
    pub configs: Configs,
    pub image: String,
    pub token_lifetime: Duration,
}

#[derive(Default)]
pub struct Enrolments {
    /// `None` while the hub has no such kind.
    clusters: Option<(ResourceType, Table<IgnoredAny, IgnoredAny>)>,
    attempts: BTreeMap<Key, Attempt>,
    /// The last that was said of each, in an Event.
    pub news: BTreeMap<Key, String>,
}

struct Attempt {
    /// `None` while it is under way.
    next: Option<Instant>,
    backoff: Backoff,
}

impl Hub {
    pub(super) fn follow_cluster_api(&mut self) {
        let kind = self.resolver.catalog().kinds.get(&GroupKind::new("cluster.x-k8s.io", "Cluster"));
        let resource = kind.filter(|kind| kind.served.namespaced).map(|kind| kind.served.resource.clone());
        if resource.as_ref() != self.enrolments.clusters.as_ref().map(|(followed, _)| followed) {
            let query =
                resource.clone().map(|resource| Query { view: View::Metadata, ..Query::all(resource) });
            self.enrolments.clusters = resource.map(|resource| (resource, Table::default()));
            self.actions.push(Action::Follow(Feed::ClusterApi, query));
        }
    }

    pub(super) fn observe_cluster_api(&mut self, event: WatchEvent) {
        let is_a_list = matches!(event, WatchEvent::Listed { .. });
        for key in self.enrolments.clusters.as_mut().map(|(_, table)| table.update(event)).unwrap_or_default()
        {
            self.pacer.mark(WriteKey::Enrolment(key), self.now.instant);
        }
        if is_a_list {
            Vec::from_iter(self.clusters.keys().cloned())
                .iter()
                .for_each(|name| self.mark_enrolment_of(name));
        }
    }

    /// That WorkloadCluster has changed.
    pub(super) fn mark_enrolment_of(&mut self, cluster: &str) {
        if let Some(origin) = origin(cluster).filter(|_| self.enrolments.clusters.is_some()) {
            self.pacer.mark(WriteKey::Enrolment(origin.to_string().into()), self.now.instant);
        }
    }

    pub(super) fn mark_enrolments(&mut self) {
        for key in self.enrolments.clusters.iter().flat_map(|(_, table)| table.keys()) {
            self.pacer.mark(WriteKey::Enrolment(key.clone()), self.now.instant);
        }
    }

    pub(super) fn enrolment_write(&mut self, key: &Key) -> Option<Write> {
        self.decide_enrolment(key).unwrap_or_else(|refusal| {
            self.tell_of_enrolment(key, Err(refusal));
            None
        })
    }

    fn decide_enrolment(&mut self, key: &Key) -> Result<Option<Write>, String> {
        let Some((_, table)) = &self.enrolments.clusters else { return Ok(None) };
        let origin = key
            .split_once('/')
            .map(|(namespace, name)| Name::new(namespace, name))
            .ok_or("it has no namespace")?;
        let (name, is_system) = (cluster_name(&origin), self.is_system(&origin.namespace));
        let record = name.as_ref().ok().and_then(|name| self.clusters.get(name.as_str()));
        let own = record.filter(|record| is_enrolled(&origin, &record.labels, &record.annotations));
        let Some(cluster) = table.get(key) else {
            let write = own
                .filter(|own| table.is_listed() && !own.deleting)
                .map(|own| own.write::<WorkloadCluster>([Step::Delete]));
            self.enrolments.attempts.retain(|other, attempt| other != key || attempt.next.is_none());
            self.enrolments.news.remove(key);
            return Ok(write);
        };
        if cluster.deleting || cluster.annotations.get(annotation::ENROLL).is_none_or(|word| word != "true") {
            return Ok(None);
        } else if !is_system && !self.tenants.tenancy.may_enrol(&origin.namespace) {
            return Err("no TenantGrant with enroll selects its namespace".into());
        }
        let (name, none) = (name?, Labels::new());
        let patch = |labels, annotations| {
            metadata_patch((&origin, &cluster.labels), !is_system, (labels, annotations))
        };
        let Some(own) = own else {
            record.map_or(Ok(()), |_| {
                Err(format!("a WorkloadCluster {name} is there already, and is not from this Cluster; delete it if it is left over"))
            })?;
            let (resource, mut metadata) =
                (ResourceType::of::<WorkloadCluster>(), patch(&none, &none).unwrap_or_default());
            (metadata["name"], metadata["labels"][label::CLUSTER_NAME]) = (json!(name), json!(name));
            let object = json!({"apiVersion": resource.api_version(), "kind": resource.kind, "metadata": metadata, "spec": {}});
            return Ok(Some(Write::create(
                resource,
                Name::global(name.as_str()),
                vec![Step::Create(object)],
            )));
        };
        let write = own.write::<WorkloadCluster>(
            patch(&own.labels, &own.annotations).map(|patch| Step::Merge(json!({"metadata": patch}))),
        );
        match own.spec.as_ref().is_ok_and(|spec| spec.identity.is_none()) {
            true => self.install_agent(key, origin, name)?,
            false => self.enrolments.attempts.retain(|other, attempt| other != key || attempt.next.is_none()),
        }
        Ok(Some(write))
    }

    fn install_agent(&mut self, key: &Key, origin: Name, cluster: ClusterName) -> Result<(), String> {
        let (now, system) = (self.now.instant, self.settings.namespace.clone());
        self.follow_configs(&system);
        let attempts = &self.enrolments.attempts;
        let running = attempts
            .iter()
            .filter(|(other, attempt)| attempt.next.is_none() && namespace_of(other) == origin.namespace);
        let is_crowded = running.count() >= INSTALLS_AT_A_TIME;
        let Some(next) = attempts.get(key).map_or(Some(now), |attempt| attempt.next) else { return Ok(()) };
        if now < next || is_crowded {
            self.pacer.mark(WriteKey::Enrolment(key.clone()), next.max(now + Duration::from_secs(1)));
            return Ok(());
        }
        let configs = self.configs.of(&system);
        match configs.require(ValuesKind::ConfigMap, ENROLMENT_VALUES) {
            Err(obstacle) if obstacle.reason == Reason::Loading => return Ok(()),
            values => {
                values.map_err(|obstacle| format!("the hub is not set up to enrol: {}", obstacle.message))?
            }
        };
        let (reach, image) = (self.reach(&origin.namespace), self.settings.packaging.image.clone());
        let job = InstallJob {
            key: key.clone(),
            origin,
            cluster,
            reach,
            joined: self
                .clusters
                .iter()
                .filter_map(|(_, own)| Some(own.spec.as_ref().ok()?.identity.as_ref()?.cluster_uid.clone()))
                .collect(),
            configs: configs.all.clone(),
            image,
            token_lifetime: 2 * REINSTALL,
        };
        self.actions.push(Action::InstallAgent(job.into()));
        let backoff = Backoff::exact(Duration::from_secs(1), Duration::from_secs(60));
        self.enrolments.attempts.entry(key.clone()).or_insert(Attempt { next: None, backoff }).next = None;
        Ok(())
    }

    /// The agents' values have changed, which may be what one that has not joined was lacking.
    pub(super) fn reinstall_agents(&mut self) {
        let waiting = self.enrolments.attempts.values_mut().filter_map(|attempt| attempt.next.as_mut());
        waiting.for_each(|next| *next = self.now.instant);
        self.mark_enrolments();
    }

    pub(super) fn record_install(&mut self, key: &Key, result: Result<(), String>) {
        let Some(attempt) = self.enrolments.attempts.get_mut(key) else { return };
        attempt.next =
            Some(self.now.instant + if result.is_ok() { REINSTALL } else { attempt.backoff.next_delay() });
        self.pacer.mark(WriteKey::Enrolment(key.clone()), self.now.instant);
        self.tell_of_enrolment(key, result);
    }

    fn tell_of_enrolment(&mut self, key: &Key, result: Result<(), String>) {
        let Some((resource, cluster)) =
            self.enrolments.clusters.as_ref().and_then(|(resource, table)| Some((resource, table.get(key)?)))
        else {
            return;
        };
        let (is_warning, reason, message) = match result {
            Ok(()) => (false, "AgentInstalled", "its agent is installed, and joins once it runs".into()),
            Err(error) => (
                true,
                "EnrolmentFailed",
                format!("its agent cannot be installed yet: {}", abbreviate(&error, 600)),
            ),
        };
        if self.enrolments.news.insert(key.clone(), message.clone()).as_ref() != Some(&message) {
            let (resource, name, uid) = (resource.clone(), cluster.name.clone(), cluster.uid.clone());
            cluster_name(&name)
                .into_iter()
                .for_each(|name| self.pacer.mark(WriteKey::Cluster(name), self.now.instant));
            self.actions.push(Action::Announce(Event {
                resource,
                name,
                uid,
                is_warning,
                reason: reason.into(),
                message,
            }));
        }
    }
}
