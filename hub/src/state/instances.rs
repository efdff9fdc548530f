//! The objects of Facades' kinds, and what is stored of each.

use std::sync::Arc;

use serde_json::{Map, Value, json};
use spokesync_api::{
    DeliveryStatus, Reason, UnitState,
    names::{CAVEAT, ClusterName, DELIVERY_FINALIZER},
};
use spokesync_proto::{Digest, GroupKind};
use spokesync_runtime::{ApiError, RawObject, abbreviate, watch::WatchEvent};

use super::{
    Control, Hub, Step,
    facades::{Facade, Loss},
    records::Record,
};
use crate::{
    deliver::{Brief, Key, Site, instance_key, kind_of},
    facade::{OWN_STATUS, read_status, write_status},
    status::outlook::Outlook,
};

pub struct Instance {
    pub record: Record<Value, Map<String, Value>>,
    pub status: DeliveryStatus,
    pub fields: Fields,
    /// Once it is being deleted: the round of catching up that shows whether its CRD is too.
    deletion_round: Option<u64>,
}

/// What has become of its `statusFrom`.
#[derive(Clone, Default)]
pub struct Fields {
    /// Stands for those in its last write.
    written: Option<Digest>,
    /// Those that the API server has refused, and why. They are left out, so that the rest is stored.
    refused: Option<(Digest, String)>,
    /// Of an expression.
    error: Option<String>,
}

impl Fields {
    pub fn fault(&self) -> Option<&String> {
        self.error.as_ref().or(self.refused.as_ref().map(|(_, error)| error))
    }
}

impl Instance {
    pub fn is_taken_on(&self) -> bool {
        self.record.has_finalizer(DELIVERY_FINALIZER)
    }
}

impl Facade {
    /// Its finalizer goes, and what it has sent stays.
    pub fn lets_go_of(&self, instance: &Instance) -> bool {
        self.is_losing_its_crd() && self.loss == Loss::Stored && instance.record.deleting
    }
    /// It would keep the Facade from ever going.
    pub fn turns_away(&self, instance: &Instance) -> bool {
        self.is_deleting && !instance.is_taken_on()
    }
}

impl Hub {
    pub(super) fn instance(&self, key: &str) -> Option<(&Facade, &Instance)> {
        self.facades.all.values().find_map(|facade| {
            let instance = facade.instances.as_ref()?.get(key)?;
            (instance.is_taken_on() || !facade.is_usurping()).then_some((facade, instance))
        })
    }

    fn instance_mut(&mut self, key: &str) -> Option<(&Arc<str>, &mut Instance)> {
        self.facades
            .all
            .iter_mut()
            .find_map(|(name, facade)| Some((name, facade.instances.as_mut()?.get_mut(key)?)))
    }

    pub(super) fn observe_instances(&mut self, name: &Arc<str>, event: WatchEvent) {
        let Some(facade) = self.facades.all.get_mut(name) else { return };
        let kind = facade.kind();
        let Some(instances) = &mut facade.instances else { return };
        let (is_a_list, mut earlier) = (matches!(event, WatchEvent::Listed { .. }), Fields::default());
        let mut deletion_round = None;
        match &event {
            WatchEvent::Failed(error) if error.code() == Some(403) => {
                facade.watch_error = Some(error.to_string())
            }
            WatchEvent::Failed(_) | WatchEvent::Deleted(_) => {}
            WatchEvent::Listed { .. } | WatchEvent::Resumed => facade.watch_error = None,
            WatchEvent::Present(object) => {
                let known = instances.get(&instance_key(&kind, &object.name));
                earlier = known.map_or(earlier, |known| known.fields.clone());
                if object.deleting {
                    let known = known
                        .filter(|known| known.record.uid == object.uid)
                        .and_then(|known| known.deletion_round);
                    deletion_round = Some(known.unwrap_or_else(|| self.catch_up.request()));
                }
            }
        }
        let read = |object: RawObject| {
            let record = Record::<Value, Map<String, Value>>::new(object);
            let status = record.status.as_ref().map(read_status).unwrap_or_default();
            Instance { record, status, fields: earlier, deletion_round }
        };
        for key in instances.observe(event, |name| instance_key(&kind, name), read) {
            self.announce(Control::Deliveries, &key);
            self.pending.plans.insert(key);
        }
        if is_a_list {
            self.mark_clusters_with_instances();
        }
        self.notice_loss(name);
        self.mark_facade(name);
        self.mark_fleet_report();
    }

    /// A round of catching up has ended.
    pub(super) fn mark_deleted_instances(&mut self) {
        let instances = self.facades.all.values().flat_map(Facade::served_instances);
        self.pending
            .plans
            .extend(instances.filter(|(_, instance)| instance.record.deleting).map(|(key, _)| key.clone()));
    }

    pub(super) fn is_lost_with_its_crd(&self, key: &str) -> bool {
        let kind = kind_of(key).filter(|_| !self.deliveries.plans.contains_key(key));
        kind.is_some_and(|kind| {
            self.facades.all.values().any(|facade| facade.loss != Loss::None && facade.kind() == kind)
        })
    }

    /// The cluster's word does not yet show these units of a lost instance, which would therefore be withdrawn.
    pub(super) fn keep_unconfirmed(&mut self, key: &str, cluster: &ClusterName, site: &Site) {
        for facade in self.facades.all.values_mut().filter(|facade| Some(facade.kind()) == kind_of(key)) {
            facade.unconfirmed.entry(cluster.clone()).or_default().extend(site.unconfirmed.keys().cloned());
        }
    }

    /// Whether an instance of this kind may exist although the hub has not seen it.
    pub(super) fn may_have_unseen(&self, kind: &GroupKind) -> bool {
        let facades = || self.facades.all.values();
        let mut own = facades().filter(|facade| facade.kind() == *kind).peekable();
        own.peek().is_none() && facades().any(|facade| facade.is_unreadable)
            || own.any(|facade| !facade.knows_all_instances() || facade.loss != Loss::None)
    }

    pub(super) fn mark_clusters_with_instances(&mut self) {
        let is_an_instances =
            |id: &spokesync_proto::UnitId| id.as_component().is_some_and(|(key, _)| kind_of(key).is_some());
        let members = self
            .fleet
            .members
            .iter()
            .filter(|(_, member)| member.holdings.iter().flatten().any(|(id, _)| is_an_instances(id)));
        self.pending.pictures.extend(members.map(|(name, _)| name.clone()));
        for facade in self.facades.all.values_mut().filter(|facade| facade.loss == Loss::None) {
            self.pending.pictures.extend(std::mem::take(&mut facade.unconfirmed).into_keys());
        }
    }

    pub(super) fn instance_brief(&self, key: &str) -> Option<Brief> {
        let (facade, instance @ Instance { record, .. }) = self.instance(key)?;
        let (blueprint, mut spec) = (&facade.blueprint, record.spec.clone());
        // A default that is new brings no event for the objects that get it.
        if let Some((spec, definition)) = spec.as_mut().ok().zip(facade.definition()) {
            definition.add_defaults(spec, blueprint.crd.as_ref());
        }
        let version = (facade.name.clone(), facade.generation);
        let mut terms = blueprint.terms(version, &record.name.name, spec.as_ref().unwrap_or(&Value::Null));
        // A preview changes no CRD, and so cannot wait for that.
        let counts = |hold: &Outlook| hold.state == UnitState::Failed || !self.settings.is_preview;
        terms.refusal = facade.reason_to_hold().filter(counts).or(terms.refusal);
        if facade.turns_away(instance) {
            terms.refusal = Some(Outlook::failed(
                Reason::FacadeTerminating,
                "its Facade is being deleted, and takes no new instance",
            ));
        }
        if facade.is_losing_its_crd() {
            terms.refusal = Some(Outlook::failed(
                Reason::CRDDeleted,
                "its CRD is being deleted, and its clusters keep what they have",
            ));
        }
        let is_meant = |round| {
            self.settings.is_preview || self.catch_up.has_passed(round) && !facade.is_losing_its_crd()
        };
        Some(Brief {
            owner: record.as_owner(blueprint.resource.as_ref()?, json!(spec.as_ref().ok())),
            spec: spec.and_then(|spec| blueprint.delivery(&record.name, &spec, &self.settings.namespace)),
            is_deleting: instance.deletion_round.is_some_and(is_meant),
            instance: Some(terms),
        })
    }

    /// `fields` are what `statusFrom` comes to; `None` while that is not known, and so what is stored stands.
    pub(super) fn instance_status_step(
        &mut self,
        key: &Key,
        status: &DeliveryStatus,
        fields: Option<Map<String, Value>>,
        error: Option<String>,
    ) -> Option<Step> {
        let (facade, instance) = self.instance(key)?;
        let definition = facade.definition().filter(|definition| definition.has_status)?;
        let (stored, status_from) =
            (instance.record.status.clone().unwrap_or_default(), &facade.blueprint.spec.status_from);
        let digest = fields
            .as_ref()
            .filter(|fields| !fields.is_empty())
            .map(|fields| Digest::of(json!(fields).to_string()));
        let is_refused = instance
            .fields
            .refused
            .as_ref()
            .is_some_and(|(refused, _)| fields.is_none() || Some(*refused) == digest);
        let mut wanted = stored.clone();
        wanted.retain(|name, _| match status_from.contains_key(name) {
            _ if OWN_STATUS.contains(&name.as_str()) => false,
            true => fields.is_none(),
            // A CRD that was there before may have other writers.
            false => !definition.is_generated(),
        });
        let fields = fields.into_iter().flatten().filter(|_| !is_refused);
        wanted.extend(
            fields.chain(write_status(status)).filter(|(name, _)| definition.keeps_status_field(name)),
        );

        let theirs =
            stored.get("conditions").and_then(Value::as_array).into_iter().flatten().filter(|condition| {
                !definition.is_generated()
                    && ["Ready", "Reconciling", "Stalled", CAVEAT].iter().all(|own| condition["type"] != *own)
            });
        if let Some(Value::Array(conditions)) = wanted.get_mut("conditions") {
            conditions.extend(theirs.cloned());
        }

        let (name, instance) = self.instance_mut(key)?;
        instance.fields.written = digest.filter(|_| !is_refused);
        let has_other_error = std::mem::replace(&mut instance.fields.error, error) != instance.fields.error;
        if instance.fields.refused.take_if(|_| !is_refused).is_some() || has_other_error {
            let name = name.clone();
            self.mark_facade(&name);
        }
        (wanted != stored).then(|| Step::Status { status: wanted.into(), subresource: true })
    }

    pub(super) fn record_refused_status(&mut self, key: &Key, error: &ApiError) {
        let Some((name, instance)) = self.instance_mut(key).filter(|_| error.code() == Some(422)) else {
            return;
        };
        // Its own message would quote the value, which may be from a Secret.
        let place = abbreviate(&Vec::from_iter(error.fields()).join(", "), 300);
        instance.fields.refused =
            instance.fields.written.map(|fields| (fields, format!("the API server refuses {place}")));
        let name = name.clone();
        self.mark_facade(&name);
    }
}
