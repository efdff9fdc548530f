//! Creates the short-lived objects by which a user asks something of the hub, and waits for its answer.

use std::time::Duration;

use anyhow::{Context, anyhow, bail};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::{Value, json};
use spokesync_api::UserInfo;
use spokesync_runtime::{Kube, Name, RawObject, ResourceType};

use crate::until::{WithStatus, until};

/// How long the hub may take to answer.
const PATIENCE: Duration = Duration::from_secs(45);

/// The user as the API server knows them.
pub async fn who_am_i(kube: &Kube) -> anyhow::Result<UserInfo> {
    let reviews = ResourceType::new("authentication.k8s.io", "v1", "SelfSubjectReview", "selfsubjectreviews");
    let ask = async {
        let question = json!({"apiVersion": reviews.api_version(), "kind": reviews.kind});
        let review: Value = kube.create(&reviews, "", &question).await?.decode()?;
        anyhow::Ok(UserInfo::deserialize(&review["status"]["userInfo"])?)
    };
    ask.await.context("cannot learn from the API server who you are")
}

/// Creates the object in the first of the namespaces in which the user may. `flag` is how the user names another.
pub async fn create_in_any(
    kube: &Kube,
    resource: &ResourceType,
    homes: &[&str],
    object: &Value,
    flag: &str,
) -> anyhow::Result<RawObject> {
    let ResourceType { kind, plural, .. } = resource;
    let mut refusal = None;
    for (index, home) in homes.iter().enumerate() {
        if homes[..index].contains(home) {
            continue;
        }
        match kube.create(resource, home, object).await {
            Ok(created) => return Ok(created),
            Err(error) if error.code() == Some(403) => drop(refusal.get_or_insert(error)),
            Err(error) if error.is_not_found() && !error.is_missing_namespace() => {
                bail!("this API server has no {kind}s, so it is no hub, or the hub is too old for this")
            }
            Err(error) => return Err(error).with_context(|| format!("cannot create the {kind}")),
        }
    }
    let step = format!(
        "this needs the rights to create, list and watch {plural} in the hub's namespace, or in the tenant's that \
         {flag} names"
    );
    Err(refusal.map_or_else(|| anyhow!("there is no namespace"), anyhow::Error::new).context(step))
}

/// Waits for the status by which the hub answers.
pub async fn answer_to<S: DeserializeOwned>(
    kube: &Kube,
    resource: &ResourceType,
    name: &Name,
) -> anyhow::Result<S> {
    let answer = async |WithStatus { status }| {
        Ok(status.ok_or("the hub has not answered; see whether it runs, with `spokesync status`".into()))
    };
    until(kube, (resource, name), None, PATIENCE, answer).await
}
