//! Asks the hub's API server what a user may do, by SubjectAccessReviews.

use std::{fmt, time::Duration};

use futures::{FutureExt, StreamExt, TryStreamExt, stream};
use serde::Serialize;
use serde_json::{Value, json};
use spokesync_api::UserInfo;
use spokesync_proto::Digest;
use spokesync_runtime::{ApiError, Kube, Name, ResourceType};

use super::expiring::Expiring;

/// How long an answer is used again. So a right that is taken away ends within the first of these.
const ALLOWED_FOR: Duration = Duration::from_secs(10);
const DENIED_FOR: Duration = Duration::from_secs(30);
const REVIEWS_AT_A_TIME: usize = 8;

/// A verb on a resource. An empty namespace or name stands for all.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Permission {
    verb: &'static str,
    group: String,
    resource: String,
    namespace: String,
    name: String,
}

impl Permission {
    pub fn on(verb: &'static str, resource: &ResourceType, name: &Name) -> Self {
        let Name { namespace, name } = name.clone();
        Self { verb, group: resource.group.clone(), resource: resource.plural.clone(), namespace, name }
    }

    pub fn in_namespace(verb: &'static str, resource: &ResourceType, namespace: &str) -> Self {
        Self::on(verb, resource, &Name::new(namespace, ""))
    }

    fn everywhere(&self) -> Self {
        Self { namespace: String::new(), name: String::new(), ..self.clone() }
    }
}

impl fmt::Display for Permission {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.verb, self.resource)?;
        for (before, part) in [(".", &self.group), (" ", &self.name), (" in the namespace ", &self.namespace)]
        {
            if !part.is_empty() {
                write!(f, "{before}{part}")?;
            }
        }
        Ok(())
    }
}

pub struct Rights {
    kube: Kube,
    answers: Expiring<bool>,
}

impl Rights {
    pub fn new(kube: Kube) -> Self {
        Self { kube, answers: Expiring::default() }
    }

    /// Asks anew, as an action must.
    pub async fn review(&self, user: &UserInfo, permission: &Permission) -> Result<bool, ApiError> {
        let reviews =
            ResourceType::new("authorization.k8s.io", "v1", "SubjectAccessReview", "subjectaccessreviews");
        let spec = json!({"user": user.username, "groups": user.groups, "extra": user.extra, "resourceAttributes": permission});
        let question = json!({"apiVersion": reviews.api_version(), "kind": reviews.kind, "spec": spec});
        let review = self.kube.create(&reviews, "", &question).await?;
        Ok(review.decode::<Value>().is_ok_and(|review| review["status"]["allowed"] == true))
    }

    pub async fn allows(&self, user: &UserInfo, permission: &Permission) -> Result<bool, ApiError> {
        let key = Digest::of(serde_json::to_vec(&(user, permission)).map_err(ApiError::unanswered)?);
        if let Some(is_allowed) = self.answers.get(key) {
            return Ok(is_allowed);
        }
        let is_allowed = self.review(user, permission).await?;
        self.answers.put(key, is_allowed, if is_allowed { ALLOWED_FOR } else { DENIED_FOR });
        Ok(is_allowed)
    }

    /// Returns those of the permissions that the user lacks. One that the user has in all namespaces is asked about
    /// only once.
    pub async fn lacking(
        &self,
        user: &UserInfo,
        permissions: Vec<Permission>,
    ) -> Result<Vec<Permission>, ApiError> {
        let mut wide = Vec::from_iter(permissions.iter().map(Permission::everywhere));
        wide.sort();
        wide.dedup();
        let wide = self.each_lacking(user, wide).await?;
        self.each_lacking(
            user,
            permissions.into_iter().filter(|it| wide.contains(&it.everywhere())).collect(),
        )
        .await
    }

    async fn each_lacking(
        &self,
        user: &UserInfo,
        permissions: Vec<Permission>,
    ) -> Result<Vec<Permission>, ApiError> {
        let reviews = stream::iter(permissions).map(|permission| async move {
            Ok::<_, ApiError>((!self.allows(user, &permission).await?).then_some(permission))
        });
        let lacking: Vec<_> = reviews.buffered(REVIEWS_AT_A_TIME).try_collect().boxed().await?;
        Ok(lacking.into_iter().flatten().collect())
    }
}
