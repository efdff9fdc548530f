//! Carries out a join: reads what `admission` needs, spends the token, and writes the WorkloadCluster.

use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use serde_json::{Value, json};
use spokesync_api::{
    ClusterIdentity, WorkloadCluster, WorkloadClusterSpec,
    names::{ClusterName, PROPERTIES_NAMESPACE, annotation, label},
};
use spokesync_hub_core::model::managed_clusters;
use spokesync_proto::{Token, random_hex, wire::JoinRequest};
use spokesync_runtime::{
    ApiError, Kube, Labels, Name, Patch, RawObject, ResourceType,
    stored::{Store, StoreError},
};
use tokio::sync::{Mutex, watch};

use super::{
    Authority, Identities, PublicKey,
    admission::{self, Admission, Applicant, Refusal, Registration},
    former,
    tokens::{self, Grant, StoredToken},
};

pub struct Registrar {
    pub kube: Kube,
    pub namespace: String,
    pub hub_cluster_uid: Option<String>,
    pub identities: watch::Receiver<Identities>,
    /// The lock that makes joins run one at a time. Without it, one cluster could get two names.
    pub turn: Mutex<()>,
}

pub struct Joined {
    pub cluster: ClusterName,
    pub join_id: String,
    pub key: PublicKey,
}

#[derive(Debug, thiserror::Error)]
pub enum JoinError {
    #[error(transparent)]
    Refused(#[from] Refusal),
    #[error(transparent)]
    Api(#[from] ApiError),
    #[error(transparent)]
    Store(#[from] StoreError),
    #[error("the WorkloadCluster is being deleted, or the hub has yet to see it")]
    Unsettled,
}

impl Registrar {
    pub async fn join(&self, request: &JoinRequest, authority: &Authority) -> Result<Joined, JoinError> {
        let token: Token = request.token.parse().map_err(|_| Refusal::Malformed("token"))?;
        let key = PublicKey::from_csr(&request.csr).ok_or(Refusal::Malformed("certificate request"))?;
        if !(1..=128).contains(&request.cluster_uid.len()) {
            return Err(Refusal::Malformed("cluster UID").into());
        }
        let name = request.cluster.parse().map_err(|_| Refusal::Malformed("cluster name"))?;
        let applicant = Applicant { name, cluster_uid: request.cluster_uid.clone(), key: key.digest() };

        let mut store = tokens::store(&self.kube, &self.namespace, &token);
        // The token is checked once before taking the lock, so that callers without a valid token hold up nobody.
        if !authority.honours(&load(&mut store, &token, &applicant).await?.ca_pin, Timestamp::now()) {
            return Err(Refusal::OfARetiredCa.into());
        }
        let _turn = self.turn.lock().await;
        let mut stored = load(&mut store, &token, &applicant).await?;

        let record = self
            .kube
            .get(&ResourceType::of::<WorkloadCluster>(), &Name::global(applicant.name.as_str()))
            .await?;
        if record.as_ref().is_some_and(|record| record.deleting) {
            return Err(JoinError::Unsettled);
        }
        let registration = self.registration(&applicant, record.as_ref()).await?;
        let join_id = match admission::admit(&stored, &applicant, registration)? {
            Admission::Repeat { join_id } => join_id,
            Admission::New => {
                // The use of the token is recorded first, so that a crash cannot grant an uncounted use. It is marked
                // as unfinished, so that a crash does not waste the use either.
                stored.claims.insert(applicant.claim());
                stored.unfinished.insert(applicant.claim());
                store.save(&stored).await?;
                self.record(&applicant, record.as_ref(), &stored.grant).await?
            }
        };
        if stored.unfinished.remove(&applicant.claim()) {
            store.save(&stored).await?;
        }
        self.wait_until_seen(&applicant.name, &join_id).await?;
        Ok(Joined { cluster: applicant.name, join_id, key })
    }

    async fn registration(
        &self,
        applicant: &Applicant,
        record: Option<&RawObject>,
    ) -> Result<Registration, ApiError> {
        let name = applicant.name.as_str();
        let meanings = [
            (managed_clusters(), Name::global(name)),
            (ResourceType::of::<ConfigMap>(), Name::new(PROPERTIES_NAMESPACE, name)),
            (ResourceType::of::<Secret>(), Name::new(PROPERTIES_NAMESPACE, name)),
        ];
        let mut name_has_meaning = record.is_some();
        for (resource, name) in &meanings {
            name_has_meaning = name_has_meaning || self.kube.get(resource, name).await?.is_some();
        }
        let identity =
            record.and_then(|record| record.decode::<Value>().ok()).map(|mut r| r["spec"]["identity"].take());
        let identities = self.identities.borrow();
        let mut others = identities.iter().filter(|(other, _)| **other != applicant.name);
        Ok(Registration {
            name_has_meaning,
            holder: identity.and_then(|identity| serde_json::from_value(identity).ok()),
            other_name: others
                .find(|(_, known)| known.cluster_uid == applicant.cluster_uid)
                .map(|(name, _)| name.clone()),
            is_hub_cluster: self.hub_cluster_uid.as_ref() == Some(&applicant.cluster_uid),
        })
    }

    /// Writes the applicant's identity to its WorkloadCluster, which is created if need be, and returns the new join
    /// ID. An existing WorkloadCluster keeps its labels.
    async fn record(
        &self,
        applicant: &Applicant,
        existing: Option<&RawObject>,
        grant: &Grant,
    ) -> Result<String, JoinError> {
        let clusters = ResourceType::of::<WorkloadCluster>();
        let name = applicant.name.as_str();
        let join_id = random_hex();
        let identity = ClusterIdentity {
            cluster_uid: applicant.cluster_uid.clone(),
            join_id: join_id.clone(),
            public_key_sha256: applicant.key.to_string(),
        };
        let mut cluster = WorkloadCluster::new(
            name,
            WorkloadClusterSpec { identity: Some(identity), ..Default::default() },
        );
        if let Some(existing) = existing {
            let patch =
                json!({"metadata": {"resourceVersion": existing.resource_version}, "spec": cluster.spec});
            self.kube.patch(&clusters, &existing.name, Patch::Merge(patch)).await?;
        } else {
            let mut labels = grant.labels.clone();
            let mut annotations = Labels::new();
            // An agent can claim any cluster UID, so only a token that was made for this name restores the former
            // labels.
            if labels.is_empty()
                && grant.cluster.is_some()
                && let Some(former) =
                    former::find(&self.kube, &self.namespace, &applicant.name, &applicant.cluster_uid).await?
            {
                labels = former.labels;
                annotations.extend(former.lent.map(|lent| (annotation::LENT_LABELS.into(), lent)));
            }
            annotations.insert(annotation::FIRST_JOIN.into(), format!("{join_id:.16}"));
            cluster.metadata.annotations = Some(annotations);
            labels.insert(label::CLUSTER_NAME.into(), name.into());
            cluster.metadata.labels = Some(labels);
            self.kube.create(&clusters, "", &cluster).await?;
        }
        Ok(join_id)
    }

    /// Waits until the engine has seen the new identity, so that the agent's first stream is not rejected as revoked.
    async fn wait_until_seen(&self, cluster: &ClusterName, join_id: &str) -> Result<(), JoinError> {
        let mut identities = self.identities.clone();
        let seen = identities
            .wait_for(|identities| identities.get(cluster).is_some_and(|known| known.join_id == join_id));
        let in_time =
            tokio::time::timeout(Duration::from_secs(10), seen).await.is_ok_and(|seen| seen.is_ok());
        if in_time { Ok(()) } else { Err(JoinError::Unsettled) }
    }
}

async fn load(store: &mut Store, token: &Token, applicant: &Applicant) -> Result<StoredToken, JoinError> {
    let stored = store.load::<StoredToken>().await?.filter(|stored| stored.hash == token.hash().to_string());
    let stored = stored.ok_or(Refusal::UnknownToken)?;
    admission::check_token(&stored, applicant, Timestamp::now())?;
    Ok(stored)
}
