//! Gets an apply past the API server's validation, in the cases where our content is not at fault.

use serde_json::Value;
use spokesync_runtime::{ApiError, Kube, Name, Patch, RawObject, ResourceType, to_yaml};

use crate::object::refusal::{self, Objections, Suspect, objections};

/// The most suspects that are tried, and the most members of one suspect. Each try costs a dry run.
const MAX_TRIED: usize = 24;

pub struct Applier<'a> {
    pub kube: &'a Kube,
    pub resource: &'a ResourceType,
    pub name: &'a Name,
}

/// Fields that others have put into an object, and that the server does not allow together with our content.
pub struct Collision {
    pub fields: Vec<String>,
    /// The patch after which an apply gets through.
    pub patch: Patch,
    /// What the object's content then comes to. Its labels and annotations are only ours.
    pub outcome: RawObject,
}

impl Applier<'_> {
    /// Applies `object`. If the server refuses nulls that the schema does not allow, they are taken out of `object` and
    /// the apply is repeated.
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

    /// Finds the collision that has caused `error`, if the cause lies in the live object with this UID. Nothing is
    /// written.
    pub async fn collision(&self, ours: &Value, uid: Option<&str>, error: &ApiError) -> Option<Collision> {
        if error.code() != Some(422) || error.is_about_immutability() {
            return None;
        }
        let live = self.kube.get(self.resource, self.name).await.ok()??;
        if uid.is_some_and(|uid| live.uid != uid) {
            return None;
        }
        let live: Value = live.decode().ok()?;
        let raised = objections(error);
        let suspects = refusal::suspects(ours, &live, error);
        if !self.try_out(refusal::trial(ours, [], &[])).await?.is_disjoint(&raised) {
            return None;
        }
        let mut culprits = Vec::new();
        for suspect in suspects.iter().take(MAX_TRIED) {
            culprits.extend(self.culprits_in(ours, suspect, &raised).await?);
        }
        // The next apply that succeeds removes the fields that we take over. So none are taken over unless this apply
        // would then succeed.
        let staying = suspects.iter().filter(|suspect| !suspect.is_only_ours(&live));
        let outcome = Patch::Json(refusal::trial(ours, staying, &culprits));
        let outcome = self.kube.check_patch(self.resource, self.name, outcome).await.ok()?;
        if let Some(patch) = refusal::emptying_patch(ours, &live, &suspects, &raised) {
            return Some(Collision { fields: Vec::new(), patch: Patch::Json(patch), outcome });
        }
        let patch = Patch::Merge(refusal::seizure_patch(&live, &culprits)?);
        Some(Collision { fields: culprits.iter().map(Suspect::to_string).collect(), patch, outcome })
    }

    /// Returns the members of the suspect that are in the way, or the whole suspect if no single member is to blame.
    /// The list is empty if the suspect is not in the way.
    async fn culprits_in<'a>(
        &self,
        ours: &Value,
        suspect: &Suspect<'a>,
        raised: &Objections,
    ) -> Option<Vec<Suspect<'a>>> {
        let drawn = self.try_out(refusal::trial(ours, [suspect], &[])).await?;
        if !drawn.intersection(raised).any(|objection| suspect.must_yield_to(objection)) {
            return Some(Vec::new());
        }
        let mut culprits = Vec::new();
        for member in suspect.members().take(MAX_TRIED) {
            let left = self.try_out(refusal::trial(ours, [suspect], std::slice::from_ref(&member))).await?;
            if left.is_subset(&drawn) && left != drawn {
                culprits.push(member);
            }
        }
        if culprits.is_empty() {
            culprits.push(suspect.clone());
        }
        Some(culprits)
    }

    /// Makes a dry run of a JSON patch. Returns the server's objections, or `None` if the server gives no verdict.
    async fn try_out(&self, trial: Value) -> Option<Objections> {
        match self.kube.check_patch(self.resource, self.name, Patch::Json(trial)).await {
            Ok(_) => Some(Objections::new()),
            Err(error) => error.is_lasting().then(|| objections(&error)),
        }
    }
}
