//! Gets an apply past the server's validation, where our content is not what is wrong.

use serde_json::Value;
use spokesync_runtime::{ApiError, Kube, Name, Patch, RawObject, ResourceType, to_yaml};

use crate::object::refusal::{self, Objections, Suspect, objections};

/// How many suspects are tried, and how many members of one. Each costs a dry run.
const MAX_TRIED: usize = 24;

pub struct Applier<'a> {
    pub kube: &'a Kube,
    pub resource: &'a ResourceType,
    pub name: &'a Name,
}

/// What others have put into an object, and the server does not allow beside our content.
pub struct Collision {
    pub fields: Vec<String>,
    /// After this, an apply gets through.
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
        let raised = objections(error);
        let suspects = refusal::suspects(ours, &live, error);
        if !self.try_out(refusal::trial(ours, [], &[])).await?.is_disjoint(&raised) {
            return None;
        }
        let mut culprits = Vec::new();
        for suspect in suspects.iter().take(MAX_TRIED) {
            culprits.extend(self.culprits_in(ours, suspect, &raised).await?);
        }
        // What is taken goes with the next apply that succeeds, so nothing is taken unless this one would.
        let staying = suspects.iter().filter(|suspect| !suspect.is_only_ours(&live));
        let outcome = Patch::Json(refusal::trial(ours, staying, &culprits));
        self.kube.check_patch(self.resource, self.name, outcome).await.ok()?;
        if let Some(patch) = refusal::emptying_patch(ours, &live, &suspects, &raised) {
            return Some(Collision { fields: Vec::new(), patch: Patch::Json(patch) });
        }
        let patch = Patch::Merge(refusal::seizure_patch(&live, &culprits)?);
        Some(Collision { fields: culprits.iter().map(Suspect::to_string).collect(), patch })
    }

    /// The members of the suspect that are in the way, or else all of it, or nothing.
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

    /// `None` if the server gives no verdict.
    async fn try_out(&self, trial: Value) -> Option<Objections> {
        match self.kube.check_patch(self.resource, self.name, Patch::Json(trial)).await {
            Ok(_) => Some(Objections::new()),
            Err(error) => error.is_lasting().then(|| objections(&error)),
        }
    }
}
