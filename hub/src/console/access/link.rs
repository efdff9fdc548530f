//! One-time links. Each stands for a SignIn, in which the API server has vouched for the user.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use spokesync_api::{SignIn, UserInfo, names::is_dns_label};
use spokesync_proto::{Digest, random_hex};
use spokesync_runtime::{Kube, Name, ResourceType};

use crate::{console::refusal::Refusal, shell::vouching::Claim};

#[derive(Serialize, Deserialize)]
pub struct Link {
    /// The namespace of the SignIn.
    pub namespace: String,
    pub code: String,
}

impl Link {
    pub(crate) const PATH: &str = "/sign-in/link";

    pub fn new_code() -> String {
        random_hex()
    }

    /// The name of the SignIn for a code. Whoever can read SignIns learns no code from it.
    pub fn name_for(code: &str) -> String {
        Digest::of(code).to_string()
    }

    /// The link, for the console at this address.
    pub fn at(&self, console: &str) -> String {
        let query = serde_urlencoded::to_string(self).unwrap_or_default();
        format!("{}{}?{query}", console.trim_end_matches('/'), Self::PATH)
    }

    /// Deletes the SignIn, and returns its user.
    pub(in crate::console) async fn redeem(
        &self,
        kube: &Kube,
        hub_namespace: &str,
    ) -> Result<UserInfo, Refusal> {
        let spent = || {
            Refusal::unauthenticated(
                "this link has been used, or has expired; `spokesync console` makes another",
            )
        };
        if !is_dns_label(&self.namespace) {
            return Err(spent());
        }
        let resource = ResourceType::of::<SignIn>();
        let name = Name::new(&self.namespace, &Self::name_for(&self.code));
        let object = kube.get(&resource, &name).await?.ok_or_else(spent)?;
        // A finalizer would keep a SignIn that has been deleted.
        let is_young =
            object.created.as_ref().is_some_and(|time| Timestamp::now() < time.0 + SignIn::LIFETIME);
        let sign_in =
            object.decode::<SignIn>().ok().filter(|_| is_young && !object.deleting).ok_or_else(spent)?;
        let vouching = Claim::SignIn.vouch(kube, hub_namespace, object.created.clone());
        vouching
            .await
            .map_err(|cause| Refusal::unauthenticated(format!("this link does not count: {cause}")))?;
        // Of two requests with one link, only one can delete the SignIn.
        match kube.delete(&resource, &name, &object.uid, &object.resource_version).await {
            Err(error) if error.is_not_found() || error.is_conflict() => Err(spent()),
            result => Ok(result.map(|()| sign_in.spec)?),
        }
    }
}
