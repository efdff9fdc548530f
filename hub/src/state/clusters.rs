//! WorkloadClusters, and the state of each one's link.

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use serde_json::json;
use spokesync_api::{
    Condition, Reason, WorkloadCluster, WorkloadClusterStatus,
    names::{ClusterName, annotation, label},
};
use spokesync_proto::{ObjectKey, wire::unit_report::Reversion};
use spokesync_runtime::Labels;

use super::{Action, Control, Feed, Hub, Step, Write, WriteKey};
use crate::{
    enrolment::origin,
    fleet::{Link, Member, Report, UnitReport},
    join::former::FormerCluster,
    status::cluster::{CONNECTED, Facts},
};

impl Hub {
    /// Something changed that describes the cluster of this name.
    pub(super) fn update_cluster(&mut self, name: &str) {
        // The schema refuses any other name.
        let Ok(name) = name.parse::<ClusterName>() else { return };
        let earlier_labels = self.labels_of(&name).cloned();
        self.hub_clusters.remove(&name);
        self.mark_enrolment_of(name.as_str());
        self.mark_grants();
        let Some(record) = self.clusters.get(name.as_str()).filter(|record| !record.deleting) else {
            self.resolver.set_cluster(&name, None);
            self.customizer.set_properties(&name, None);
            self.brake.close_account(&name);
            self.reports.forget(&name);
            self.catch_up.forget_stream(&name);
            self.inventory.forget(&name);
            self.mark_departing_packages();
            self.redescribe(&name);
            // It is no member any longer when a Delivery that has gone meanwhile is looked at.
            self.pending
                .sites
                .extend(self.deliveries.sites_on(&name).map(|(key, _)| (key.clone(), name.clone())));
            let Some(member) = self.fleet.members.remove(&name) else { return };
            for clusters in self.leaving.values_mut() {
                clusters.remove(&name);
            }
            if let Some((cluster_uid, labels)) = member.cluster_uid.zip(earlier_labels) {
                let former =
                    FormerCluster { name: name.clone(), cluster_uid, labels, lent: member.lent_labels };
                self.actions.push(Action::Remember(former));
            }
            return self.actions.push(Action::Enrol(name, None));
        };
        let identity = record.spec.as_ref().ok().and_then(|spec| spec.identity.clone());

        let (labels, properties) = self.inventory.describe(&name, record);
        self.customizer.set_properties(&name, Some(properties));
        // A Binding to the hub's own API server would overwrite its originals.
        let is_hub = labels.get(label::HUB_CLUSTER).is_some_and(|value| value == "true")
            || identity
                .as_ref()
                .is_some_and(|id| Some(&id.cluster_uid) == self.settings.cluster_uid.as_ref());
        if is_hub {
            let marked = labels.clone().into_iter().chain([(label::HUB_CLUSTER.into(), "true".into())]);
            self.hub_clusters.insert(name.clone(), marked.collect());
        }
        self.resolver.set_cluster(&name, (!is_hub).then_some(labels));

        let held = self.brake.account(&name).and_then(|account| account.held.as_ref());
        let is_confirmed =
            held.is_some_and(|held| record.annotations.get(annotation::CONFIRM) == Some(&held.id));
        let join_id = identity.as_ref().map(|identity| identity.join_id.clone());
        let cluster_uid = identity.as_ref().map(|identity| identity.cluster_uid.clone());
        let lent_labels = record.annotations.get(annotation::LENT_LABELS).cloned();
        if self.fleet.members.get(&name).is_none_or(|member| member.join_id != join_id) {
            let was_connected =
                record.status.as_ref().is_some_and(|status| Condition::holds(&status.conditions, CONNECTED));
            let link = if was_connected && !self.is_warm() { Link::Expected } else { Link::Disconnected };
            let (stored, mut member) =
                (record.status.clone().unwrap_or_default(), Member::new(join_id, link));
            member.suspended_at_home = link == Link::Expected
                && stored.observed_generation == record.generation
                && !self.is_suspended(&name)
                && Condition::find(&stored.conditions, "Ready")
                    .is_some_and(|ready| ready.reason == Reason::ReconcilePaused);
            member.agent.issuer = stored.issuer;
            self.brake.open_account(&name, stored.objects.map(i64::unsigned_abs), stored.held_deletions);
            self.catch_up.forget_stream(&name);
            // Nothing that was heard under an earlier join holds for this one.
            let earlier = self.fleet.members.insert(name.clone(), member);
            if earlier.is_some() {
                self.bench.lookups.forget_answers(&name);
                self.mark_sites_on(&name);
            }
            earlier
                .iter()
                .flat_map(|member| member.statuses.keys())
                .for_each(|key| self.status_changed(key, &name));
            self.actions.push(Action::Enrol(name.clone(), identity));
            self.mark_bindings_to(&name);
        }
        if let Some(member) = self.fleet.members.get_mut(&name) {
            member.cluster_uid = cluster_uid;
            member.lent_labels = lent_labels;
        }
        if is_confirmed {
            self.review_deletions();
        }
        self.redescribe(&name);
        self.mark_rollouts_on(&name);
        // For its `spec.suspend`. A picture that says nothing new is not sent.
        self.pending.pictures.insert(name.clone());
        self.pacer.mark(WriteKey::Cluster(name), self.now.instant);
    }

    /// As Deliveries see them, for which the hub's own cluster is one like any other.
    pub(super) fn labels_of(&self, cluster: &ClusterName) -> Option<&Labels> {
        self.resolver.cluster_labels(cluster).or_else(|| self.hub_clusters.get(cluster))
    }

    pub(super) fn is_connected(&self, cluster: &ClusterName) -> bool {
        self.fleet.members.get(cluster).is_some_and(|member| member.link == Link::Connected)
    }

    pub(super) fn is_suspended(&self, cluster: &ClusterName) -> bool {
        self.clusters
            .get(cluster.as_str())
            .is_some_and(|record| record.spec.as_ref().is_ok_and(|spec| spec.suspend))
    }

    pub(super) fn update_all_clusters(&mut self) {
        self.clusters.keys().cloned().collect::<Vec<_>>().iter().for_each(|name| self.update_cluster(name));
    }

    pub(super) fn follow_managed_clusters(&mut self, follow: bool) {
        if follow != self.inventory.managed_clusters.is_some() {
            self.inventory.managed_clusters = follow.then(Default::default);
            self.actions.push(Action::Follow(
                Feed::ManagedClusters,
                follow.then(|| Control::ManagedClusters.query()),
            ));
            self.update_all_clusters();
        }
    }

    pub(super) fn set_link(&mut self, cluster: &ClusterName, link: Link) {
        let Some(member) = self.fleet.members.get_mut(cluster) else { return };
        if std::mem::replace(&mut member.link, link) == Link::Connected {
            member.lost_at = Some(self.now.wall);
            // The agent may have stored that a unit is no longer to be orphaned, and not have said so.
            for (id, directive) in self.deliveries.sites_on(cluster).flat_map(|(_, site)| &site.directives) {
                if let Some(holding) = member.holdings.as_mut().and_then(|holdings| holdings.get_mut(id)) {
                    holding.orphans &= directive.terms.as_ref().is_none_or(|terms| terms.orphans);
                }
            }
        }
        self.brake.forget_stream(cluster);
        self.catch_up.forget_stream(cluster);
        if link == Link::Connected {
            // What the agent took back as its last stream broke would otherwise stay for ever.
            let resolver = &self.resolver;
            member
                .statuses
                .retain(|key, _| resolver.uses_of(key).any(|(_, to, _)| to.destinations.contains(cluster)));
            self.pending.pictures.insert(cluster.clone());
            self.resume_leaving(cluster);
        }
        self.pacer.mark(WriteKey::Cluster(cluster.clone()), self.now.instant);
        self.mark_bindings_to(cluster);
        self.mark_sites_on(cluster);
        self.mark_departing_packages();
    }

    pub(super) fn give_up_on_expected_clusters(&mut self) {
        let expected = self.fleet.members.iter().filter(|(_, member)| member.link == Link::Expected);
        for cluster in expected.map(|(name, _)| name.clone()).collect::<Vec<_>>() {
            self.set_link(&cluster, Link::Disconnected);
        }
    }

    pub(super) fn record_report(&mut self, cluster: &ClusterName, mut report: Report) {
        for (id, unit) in &report.units {
            let time = unit.as_ref().and_then(|unit| self.delivery_time(cluster, id, unit));
            self.actions.extend(time.map(Action::Delivered));
            // See `Passage::staging`.
            let is_reverted = |unit: &UnitReport| unit.reversion != Reversion::NotAsked;
            let last = self.fleet.members.get(cluster).and_then(|member| member.units.get(id));
            self.pending.pictures.extend(unit.iter().chain(last).any(is_reverted).then(|| cluster.clone()));
        }
        for (id, finding) in std::mem::take(&mut report.answers) {
            self.record_answer(Some(cluster), &id, finding);
        }
        if let Some(holdings) = report.holdings.take() {
            self.replace_holdings(cluster, holdings);
        }
        self.change_holdings(cluster, std::mem::take(&mut report.changed_holdings));
        let apis = report.facts.as_mut().map(|facts| self.fleet.share(std::mem::take(&mut facts.apis)));
        let Some(member) = self.fleet.members.get_mut(cluster) else { return };
        let mut bears_on_all = apis.is_some();
        member.apis = apis.or(member.apis.take());
        let has_other_remains = report.remains.is_some() && report.remains != member.remains;
        member.remains = report.remains.take().or(member.remains.take());
        if !report.units.is_empty() || report.facts.is_some() || has_other_remains {
            self.reports.mark(cluster, self.now.instant);
        }
        let whole = report.cluster.take();
        let (units, objects) = member.record(report, self.now.wall);
        if let Some(whole) = whole {
            if std::mem::replace(&mut member.suspended_at_home, whole.suspended) != whole.suspended {
                bears_on_all = true;
                self.pacer.mark(WriteKey::Cluster(cluster.clone()), self.now.instant);
            }
            if self.brake.record(cluster, whole, self.now.instant) {
                self.review_deletions();
            }
        }
        if bears_on_all {
            self.mark_rollouts_on(cluster);
            self.mark_sites_on(cluster);
        }
        units.iter().for_each(|id| self.mark_site_of(id, cluster));
        for name in units.iter().filter_map(|id| id.as_binding()) {
            self.review_leaving(name, cluster);
            self.mark_progress(&name.into());
        }
        objects.iter().for_each(|key| self.status_changed(key, cluster));
    }

    fn status_changed(&mut self, key: &ObjectKey, cluster: &ClusterName) {
        self.mark_return(key);
        self.combiner.update_row(key, cluster);
    }

    /// Its labels and its suspension bear on its step and its turn.
    fn mark_rollouts_on(&mut self, cluster: &ClusterName) {
        let is_there = |owner: &&WriteKey| match owner {
            WriteKey::Policy(name) => {
                self.resolver.placement(name).is_some_and(|to| to.destinations.contains(cluster))
            }
            WriteKey::Delivery(key) => self.deliveries.site(key, cluster).is_some(),
            _ => false,
        };
        for owner in Vec::from_iter(self.clearances.keys().filter(is_there).cloned()) {
            self.pacer.mark(owner, self.now.instant + super::ROLLOUT_GAP);
        }
    }

    fn mark_bindings_to(&mut self, cluster: &ClusterName) {
        let left =
            self.leaving.iter().filter(|(_, clusters)| clusters.contains(cluster)).map(|(name, _)| name);
        let bindings: Vec<_> = self.resolver.bindings_to(cluster).chain(left).cloned().collect();
        bindings.iter().for_each(|name| self.mark_progress(name));
    }

    /// `None` if it is as stored, or differs only in a report whose turn has yet to come.
    fn cluster_status(&mut self, name: &ClusterName) -> Option<WorkloadClusterStatus> {
        let has_turn = self.reports.take_grant(name);
        let record = self.clusters.get(name.as_str())?;
        let member = self.fleet.members.get(name).filter(|member| member.link != Link::Expected)?;
        let is_duplicate = member.duplicate_until.is_some_and(|until| until > self.now.instant);
        let (account, suspended) = (self.brake.account(name)?, self.is_suspended(name));
        let enrolment =
            origin(name.as_str()).and_then(|origin| self.enrolments.news.get(&*origin.to_string()));
        let facts = Facts {
            name,
            member,
            account,
            suspended,
            is_duplicate,
            enrolment,
            lag: self.catch_up.delay(name),
        };
        let mut status = WorkloadClusterStatus {
            observed_generation: record.generation,
            last_handled_reconcile_at: record.reconcile_at(),
            ..facts.status(record.status.as_ref(), self.now.wall)
        };
        if !has_turn && record.status.as_ref() == Some(&status) {
            return None;
        }
        let report = self.report(name)?;
        if report != status.report {
            (status.report, status.last_report_time) = (report, Some(Time(self.now.wall)));
        }
        Some(status)
    }

    pub(super) fn cluster_write(&mut self, name: &ClusterName) -> Option<Write> {
        let status = self.cluster_status(name);
        let (record, member) = (self.clusters.get(name.as_str())?, self.fleet.members.get(name)?);
        let hub = self.hub_clusters.contains_key(name).then_some((label::HUB_CLUSTER, "true"));
        let labels = hub.into_iter().chain([(label::CLUSTER_NAME, name.as_str())]);
        let missing = BTreeMap::from_iter(
            labels.filter(|(key, value)| record.labels.get(*key).is_none_or(|own| own != value)),
        );
        let label = (!missing.is_empty()).then(|| Step::Merge(json!({"metadata": {"labels": missing}})));
        let duplicate_until = member.duplicate_until.filter(|until| *until > self.now.instant);
        let account = self.brake.account(name)?;
        let is_spent = account.held.is_none() && record.annotations.contains_key(annotation::CONFIRM);
        let spent =
            is_spent.then(|| Step::Merge(json!({"metadata": {"annotations": {annotation::CONFIRM: null}}})));
        let steps: Vec<_> = label
            .into_iter()
            .chain(self.inventory.lent_labels_patch(name, record).map(Step::Merge))
            .chain(spent)
            .chain(status.and_then(|status| record.set_status(status)))
            .collect();
        // A write comes back through the watch, and leads here again.
        if let Some(until) = duplicate_until.filter(|_| steps.is_empty()) {
            self.pacer.mark(WriteKey::Cluster(name.clone()), until);
        }
        Some(record.write::<WorkloadCluster>(steps))
    }
}
