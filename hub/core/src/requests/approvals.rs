//! Approvals on their way into their owners' histories. One counts only if the API server has checked who made it.

use std::sync::Arc;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use spokesync_api::{
    Approval, ApprovalSpec, ApprovalStatus, BindingPolicy, Delivery, GivenApproval, History, OwnerName,
};
use spokesync_runtime::{Name, ResourceType, watch::WatchEvent};

use super::table::Requests;
use crate::{
    effects::{Action, Effects, RequestId},
    facades::Facades,
    model::{DeliveryId, Key, OwnerId, Record, Settings, Write, WriteKey},
    queue::Urgency,
};

enum Progress {
    Vouching(OwnerId),
    Vouched(OwnerId),
    Refused(String),
}

pub struct Approvals {
    settings: Arc<Settings>,
    requests: Requests<ApprovalSpec, ApprovalStatus, Progress>,
}

impl Approvals {
    pub fn new(settings: Arc<Settings>) -> Self {
        Self { settings, requests: Requests::new(WriteKey::Approval) }
    }

    pub fn observe(&mut self, event: WatchEvent) {
        self.requests.observe(event);
    }

    pub fn sync(&mut self, facades: &Facades, fx: &mut Effects) {
        self.requests.sync(fx, |key, record, fx| {
            let spec = record.spec.as_ref().map_err(String::clone);
            match spec
                .and_then(|spec| owner_named(&spec.owner, &record.name.namespace, facades, &self.settings))
            {
                Ok(owner) => {
                    let id = RequestId { key: key.clone(), uid: record.uid.clone() };
                    fx.act(Action::Vouch(id, record.created.clone()));
                    Progress::Vouching(owner)
                }
                Err(refusal) => Progress::Refused(refusal),
            }
        });
    }

    /// Asks for the answers to the approvals of the owners whose record has changed.
    pub fn follow_owners(&self, has_changed: impl Fn(&OwnerId) -> bool, fx: &mut Effects) {
        for (key, _, progress) in self.requests.open() {
            if matches!(progress, Progress::Vouched(owner) if has_changed(owner)) {
                self.requests.review(key, fx);
            }
        }
    }

    pub fn finish_vouching(&mut self, id: &RequestId, result: Result<(), String>, fx: &mut Effects) {
        let Some(progress) = self.requests.work_mut(&id.key, &id.uid) else { return };
        if let Progress::Vouching(owner) = progress {
            fx.request_write(WriteKey::of_owner(owner), Urgency::Rollout);
            *progress = result.map_or_else(Progress::Refused, |()| Progress::Vouched(owner.clone()));
        }
        self.requests.review(&id.key, fx);
    }

    /// The approvals for this owner that count, each with its entry for the history.
    pub fn vouched_for(&self, owner: &OwnerId) -> impl Iterator<Item = (&ApprovalSpec, GivenApproval)> {
        self.requests.open().filter_map(move |(_, record, progress)| {
            let spec = record.spec.as_ref().ok()?;
            let time: &Time = record.created.as_ref()?;
            let given = || GivenApproval {
                step: spec.step.clone(),
                approver: spec.approver.clone(),
                time: time.clone(),
                lapsed: false,
            };
            matches!(progress, Progress::Vouched(vouched) if vouched == owner).then(|| (spec, given()))
        })
    }

    /// `history_of` gives an owner's stored history.
    pub fn write<'a>(
        &self,
        key: &Key,
        history_of: impl Fn(&OwnerId) -> Option<&'a History>,
        fx: &mut Effects,
    ) -> Option<Write> {
        let refused = |refusal: String| Some(ApprovalStatus { recorded: false, refusal });
        let answer = |record: &Record<ApprovalSpec, ApprovalStatus>, progress: &Progress| {
            let owner = match progress {
                Progress::Vouching(_) => return None,
                Progress::Refused(refusal) => return refused(refusal.clone()),
                Progress::Vouched(owner) => owner,
            };
            let ApprovalSpec { revision: number, digest, step, .. } = record.spec.as_ref().ok()?;
            let named = history_of(owner).and_then(|history| history.get(*number));
            match named.filter(|revision| revision.digest == *digest) {
                None => refused(format!("the owner has no revision {number} with the digest {digest}")),
                Some(revision) if revision.is_approved_for(step) => {
                    Some(ApprovalStatus { recorded: true, refusal: String::new() })
                }
                Some(_) => None,
            }
        };
        self.requests.write::<Approval>(key, answer, fx)
    }
}

/// The owner that a request in `namespace` names.
fn owner_named(
    owner: &OwnerName,
    namespace: &str,
    facades: &Facades,
    settings: &Settings,
) -> Result<OwnerId, String> {
    let resource = format!("{}.{}", owner.resource, owner.group);
    let name = Name::new(namespace, &owner.name);
    if !spokesync_api::names::is_dns_subdomain(&owner.name) {
        Err(format!("no owner can be named {:?}", owner.name))
    } else if resource == ResourceType::of::<Delivery>().to_string() {
        Ok(OwnerId::Delivery(DeliveryId::new(&name)))
    } else if resource != ResourceType::of::<BindingPolicy>().to_string() {
        let facade = facades.iter().find(|facade| *facade.name == resource);
        let facade = facade.ok_or_else(|| format!("{resource} is no kind of owner"))?;
        Ok(OwnerId::Delivery(DeliveryId::of_instance(&facade.kind(), &name)))
    } else if settings.is_system(namespace) {
        Ok(OwnerId::Binding(owner.name.as_str().into()))
    } else {
        Err(format!("a request about a BindingPolicy must be in the namespace {}", settings.namespace))
    }
}
