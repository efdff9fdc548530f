//! Gets an apply past the server's validation, where our content is not what is wrong.

use std::collections::BTreeSet;

use serde_json::Value;
use spokesync_runtime::{ApiError, Kube, Name, Patch, RawObject, ResourceType, to_yaml};

use crate::object::refusal::{self, Suspect, objections};

pub struct Applier<'a> {
    pub kube: &'a Kube,
    pub resource: &'a ResourceType,
    pub name: &'a Name,
}

/// What others have put into an object, and the server does not allow beside our content.
pub struct Collision {
    pub fields: Vec<String>,
    /// After this, an apply removes them.
    pub patch: Patch,
}

impl Applier<'_> {
    /// `object` loses the nulls that its schema does not allow.
    pub async fn apply(&self, object: &mut Value, is_a_dry_run: bool) -> Result<RawObject, ApiError> {
        loop {
            let patch = Patch::Apply(to_yaml(object).into_bytes());
            let result = if is_a_dry_run {
                self.kube.check_patch(self.resource, self.name, patch).await
            } else {
                self.kube.patch(self.resource, self.name, patch).await
            };
            if !result.as_ref().is_err_and(|error| refusal::drop_refused_nulls(object, error)) {
                return result;
            }
        }
    }

    /// The cause of `error`, if it lies in the object with this UID. Nothing is written.
    pub async fn collision(&self, ours: &Value, uid: Option<&str>, error: &ApiError) -> Option<Collision> {
        if error.code() != Some(422) || error.is_about_immutability() {
            return None;
        }
        let live = self.kube.get(self.resource, self.name).await.ok()??;
        let live: Value = Some(&live).filter(|live| uid.is_none_or(|uid| live.uid == uid))?.decode().ok()?;
        let (raised, mut culprits) = (objections(error), Vec::new());
        // What is taken goes with the next apply that succeeds, so nothing is taken for content that is itself refused.
        if !self.try_out(ours, None).await?.is_disjoint(&raised) {
            return None;
        }
        for suspect in refusal::suspects(ours, &live, error) {
            if !self.try_out(ours, Some(&suspect)).await?.is_disjoint(&raised) {
                culprits.push(suspect);
            }
        }
        let patch = Patch::Merge(refusal::seizure_patch(&live, &culprits)?);
        Some(Collision { fields: culprits.into_iter().map(|culprit| culprit.field).collect(), patch })
    }

    /// `None` if the server gives no verdict.
    async fn try_out(
        &self,
        ours: &Value,
        suspect: Option<&Suspect<'_>>,
    ) -> Option<BTreeSet<(String, String)>> {
        let patch = Patch::Json(refusal::trial(ours, suspect));
        match self.kube.check_patch(self.resource, self.name, patch).await {
            Ok(_) => Some(BTreeSet::new()),
            Err(error) => error.is_lasting().then(|| objections(&error)),
        }
    }
}
