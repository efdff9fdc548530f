//! One object of a Facade's kind, and what is stored in its status.

use std::collections::BTreeMap;

use serde_json::{Map, Value, json};
use spokesync_api::{
    Compliance, DeliveryStatus,
    names::{CAVEAT, DELIVERY_FINALIZER},
};
use spokesync_proto::Digest;
use spokesync_runtime::{ApiError, RawObject, abbreviate};

use super::{
    compiled::{read_status, write_status},
    crd::{OWN_STATUS, StoredCrd},
};
use crate::{
    model::{Record, Step},
    spec::InstanceFields,
};

pub struct Instance {
    pub record: Record<Value, Map<String, Value>>,
    /// What its stored status has of a Delivery's.
    pub status: DeliveryStatus,
    /// Once it is being deleted, the round of catching up that shows whether its CRD is too.
    pub deletion_round: Option<u64>,
    fields: FieldState,
}

/// What has become of the fields of `statusFrom`.
#[derive(Clone, Default)]
struct FieldState {
    /// The digest of those in the last write.
    written: Option<Digest>,
    /// The digest of those that the API server has refused, and why. They are left out, so that the rest is stored.
    refused: Option<(Digest, String)>,
    /// Why an expression cannot be evaluated.
    error: Option<String>,
}

impl Instance {
    /// `earlier` is what was known under its name. `next_round` asks for a round of catching up.
    pub fn new(object: RawObject, earlier: Option<&Self>, next_round: impl FnOnce() -> u64) -> Self {
        let record = Record::<Value, Map<String, Value>>::new(object);
        let known_round =
            earlier.filter(|own| own.record.uid == record.uid).and_then(|own| own.deletion_round);
        Self {
            status: record.status.as_ref().map(read_status).unwrap_or_default(),
            deletion_round: record.deleting.then(|| known_round.unwrap_or_else(next_round)),
            fields: earlier.map(|earlier| earlier.fields.clone()).unwrap_or_default(),
            record,
        }
    }

    pub fn is_taken_on(&self) -> bool {
        self.record.has_finalizer(DELIVERY_FINALIZER)
    }

    pub fn is_compliant(&self) -> bool {
        self.status.compliance_state == Some(Compliance::Compliant)
            && self.status.observed_generation == self.record.generation
    }

    /// Why its status lacks some field of `statusFrom`.
    pub fn fault(&self) -> Option<&String> {
        self.fields.error.as_ref().or(self.fields.refused.as_ref().map(|(_, error)| error))
    }

    /// The step that stores this status, unless it is stored already.
    pub fn status_step(
        &mut self,
        status: &DeliveryStatus,
        InstanceFields { values, error }: InstanceFields,
        crd: &StoredCrd,
        status_from: &BTreeMap<String, String>,
    ) -> Option<Step> {
        let stored = self.record.status.clone().unwrap_or_default();
        let digest = values
            .as_ref()
            .filter(|values| !values.is_empty())
            .map(|values| Digest::of(json!(values).to_string()));
        self.fields.error = error;
        self.fields.refused.take_if(|(refused, _)| values.is_some() && Some(*refused) != digest);
        let is_refused = self.fields.refused.is_some();
        self.fields.written = if is_refused { None } else { digest };

        let mut wanted = stored.clone();
        wanted.retain(|name, _| {
            if OWN_STATUS.contains(&name.as_str()) {
                false
            } else if status_from.contains_key(name) {
                values.is_none()
            } else {
                // A CRD that was there before may have other writers.
                !crd.is_generated()
            }
        });
        let values = if is_refused { Map::new() } else { values.unwrap_or_default() };
        wanted.extend(
            values.into_iter().chain(write_status(status)).filter(|(name, _)| crd.keeps_status_field(name)),
        );
        if !crd.is_generated()
            && let Some(Value::Array(earlier)) = stored.get("conditions")
            && let Some(Value::Array(conditions)) = wanted.get_mut("conditions")
        {
            let is_ours = |condition: &Value| {
                ["Ready", "Reconciling", "Stalled", CAVEAT].iter().any(|own| condition["type"] == *own)
            };
            conditions.extend(earlier.iter().filter(|condition| !is_ours(condition)).cloned());
        }
        (wanted != stored).then(|| Step::Status { status: wanted.into(), subresource: true })
    }

    /// The API server has found the last status invalid.
    pub fn note_refusal(&mut self, error: &ApiError) {
        // Its own message would quote the value, which may be from a Secret.
        let place = abbreviate(&Vec::from_iter(error.fields()).join(", "), 300);
        self.fields.refused =
            self.fields.written.map(|fields| (fields, format!("the API server refuses {place}")));
    }
}
