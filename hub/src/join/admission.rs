//! The rules that decide whether a cluster may join.

use jiff::Timestamp;
use spokesync_api::{
    ClusterIdentity,
    names::{ClusterName, label},
};
use spokesync_proto::Digest;

use super::tokens::StoredToken;

pub struct Applicant {
    pub name: ClusterName,
    pub cluster_uid: String,
    pub key: Digest,
}

impl Applicant {
    /// Identifies this applicant in the token's record.
    pub fn claim(&self) -> String {
        let parts = [self.name.as_str().as_bytes(), self.cluster_uid.as_bytes(), self.key.as_bytes()];
        Digest::of_parts(parts).to_string()[..32].into()
    }

    fn holds(&self, identity: &ClusterIdentity) -> bool {
        identity.cluster_uid == self.cluster_uid && identity.public_key_sha256 == self.key.to_string()
    }
}

/// What the hub knows of the applicant's name and cluster.
#[derive(Default)]
pub struct Registration {
    /// Whether the hub has a WorkloadCluster, a ManagedCluster or properties under this name, which the applicant would
    /// inherit.
    pub name_has_meaning: bool,
    pub holder: Option<ClusterIdentity>,
    /// The name under which this cluster has already joined, if it differs from the name that it asks for.
    pub other_name: Option<ClusterName>,
    pub is_hub_cluster: bool,
}

#[derive(Debug, PartialEq)]
pub enum Admission {
    /// The applicant has joined already, and missed the answer.
    Repeat {
        join_id: String,
    },
    New,
}

/// Why a join is refused. Each message says what is wrong and what to do, as it appears in the agent's log.
#[derive(Debug, PartialEq, thiserror::Error)]
pub enum Refusal {
    #[error("the request has a malformed {0}")]
    Malformed(&'static str),
    #[error("the hub does not know this token; make a new one with `spokesync token create`")]
    UnknownToken,
    #[error("the token expired at {0:.0}; make a new one with `spokesync token create`")]
    Expired(Timestamp),
    #[error(
        "the token is from before the hub's CA was replaced; make a new one with `spokesync token create`"
    )]
    OfARetiredCa,
    #[error("the token has been used up; make a new one with `spokesync token create`")]
    UsedUp,
    #[error("the token is for cluster {0}; use that as --cluster, or make another token")]
    ForAnotherName(ClusterName),
    #[error(
        "the name {0} is taken; choose another --cluster, or claim it with `spokesync token create --cluster {0}`"
    )]
    NameTaken(ClusterName),
    #[error(
        "the name {0} belongs to another cluster; choose another --cluster, or move it with \
         `spokesync token create --cluster {0} --replace`"
    )]
    HeldByAnotherCluster(ClusterName),
    #[error("this cluster has joined as {0}; use that as --cluster, or delete that WorkloadCluster first")]
    JoinedUnderAnotherName(ClusterName),
    #[error(
        "this agent uses the hub's own API server; check its --kubeconfig, or, if that is meant, make a token \
         with `--label spokesync.io/hub=true`"
    )]
    HubCluster,
    #[error("the token was made for a Cluster that is no longer enrolled")]
    NotEnrolled,
}

/// Makes the checks that need nothing but the token. They come first, so that the holder of a spent token learns
/// nothing about which names exist.
pub fn check_token(token: &StoredToken, applicant: &Applicant, now: Timestamp) -> Result<(), Refusal> {
    let grant = &token.grant;
    if now >= grant.expires {
        return Err(Refusal::Expired(grant.expires));
    }
    if token.claims.len() >= grant.uses as usize && !token.claims.contains(&applicant.claim()) {
        return Err(Refusal::UsedUp);
    }
    match &grant.cluster {
        Some(name) if *name != applicant.name => Err(Refusal::ForAnotherName(name.clone())),
        _ => Ok(()),
    }
}

/// Decides whether the applicant may join. The token must have passed `check_token`.
pub fn admit(
    token: &StoredToken,
    applicant: &Applicant,
    registration: Registration,
) -> Result<Admission, Refusal> {
    let grant = &token.grant;
    let claim = applicant.claim();
    if token.claims.contains(&claim) {
        if let Some(holder) = registration.holder.as_ref().filter(|holder| applicant.holds(holder)) {
            return Ok(Admission::Repeat { join_id: holder.join_id.clone() });
        }
        // The applicant joined with this token, and has been revoked since.
        if !token.unfinished.contains(&claim) {
            return Err(Refusal::UsedUp);
        }
    }
    if registration.is_hub_cluster && grant.labels.get(label::HUB_CLUSTER).is_none_or(|value| value != "true")
    {
        return Err(Refusal::HubCluster);
    }
    if grant.cluster.is_some()
        && grant.labels.contains_key(label::OWNER_NAMESPACE)
        && !registration.name_has_meaning
    {
        return Err(Refusal::NotEnrolled);
    }
    if let Some(name) = registration.other_name {
        return Err(Refusal::JoinedUnderAnotherName(name));
    }
    let held_by_another =
        registration.holder.is_some_and(|holder| holder.cluster_uid != applicant.cluster_uid);
    if held_by_another && !(grant.replace && grant.cluster.is_some()) {
        return Err(Refusal::HeldByAnotherCluster(applicant.name.clone()));
    }
    if registration.name_has_meaning && grant.cluster.is_none() {
        return Err(Refusal::NameTaken(applicant.name.clone()));
    }
    Ok(Admission::New)
}

#[cfg(test)]
mod tests {
    use spokesync_proto::Token;

    use super::*;
    use crate::join::Grant;

    fn name(name: &str) -> ClusterName {
        name.parse().unwrap()
    }

    fn oslo() -> Applicant {
        Applicant { name: name("oslo"), cluster_uid: "uid-1".into(), key: Digest::of("key") }
    }

    fn token(cluster: Option<&str>, replace: bool) -> StoredToken {
        let expires = Timestamp::from_second(100).unwrap();
        let grant =
            Grant { cluster: cluster.map(name), replace, labels: Default::default(), expires, uses: 1 };
        StoredToken::new(&Token::generate(Digest::default()), grant)
    }

    fn held_by(cluster_uid: &str, key: &str) -> Registration {
        let public_key_sha256 = Digest::of(key).to_string();
        let holder =
            ClusterIdentity { cluster_uid: cluster_uid.into(), join_id: "j".into(), public_key_sha256 };
        Registration { name_has_meaning: true, holder: Some(holder), ..Registration::default() }
    }

    fn decide(token: &StoredToken, registration: Registration) -> Result<Admission, Refusal> {
        check_token(token, &oslo(), Timestamp::UNIX_EPOCH)?;
        admit(token, &oslo(), registration)
    }

    #[test]
    fn a_name_with_a_meaning_needs_a_token_made_for_it() {
        let reserved = || Registration { name_has_meaning: true, ..Registration::default() };
        assert_eq!(decide(&token(None, false), Registration::default()), Ok(Admission::New));
        assert_eq!(decide(&token(None, false), reserved()), Err(Refusal::NameTaken(name("oslo"))));
        assert_eq!(
            decide(&token(None, false), held_by("uid-1", "lost")),
            Err(Refusal::NameTaken(name("oslo")))
        );
        assert_eq!(decide(&token(Some("oslo"), false), reserved()), Ok(Admission::New));
        assert_eq!(decide(&token(Some("oslo"), false), held_by("uid-1", "lost")), Ok(Admission::New));
        assert_eq!(
            decide(&token(Some("lima"), false), reserved()),
            Err(Refusal::ForAnotherName(name("lima")))
        );
    }

    #[test]
    fn a_name_belongs_to_one_cluster_and_the_reverse() {
        let taken = Err(Refusal::HeldByAnotherCluster(name("oslo")));
        assert_eq!(decide(&token(Some("oslo"), false), held_by("uid-2", "other")), taken);
        assert_eq!(decide(&token(None, true), held_by("uid-2", "other")), taken);
        assert_eq!(decide(&token(Some("oslo"), true), held_by("uid-2", "other")), Ok(Admission::New));

        let known = Registration { other_name: Some(name("lima")), ..Registration::default() };
        assert_eq!(
            decide(&token(Some("oslo"), true), known),
            Err(Refusal::JoinedUnderAnotherName(name("lima")))
        );
    }

    #[test]
    fn a_used_token_repeats_or_finishes_its_own_join_and_does_nothing_else() {
        let mut used = token(None, false);
        used.claims.insert(oslo().claim());
        assert_eq!(decide(&used, held_by("uid-1", "key")), Ok(Admission::Repeat { join_id: "j".into() }));
        assert_eq!(decide(&used, Registration::default()), Err(Refusal::UsedUp));
        let other_key = Applicant { key: Digest::of("other"), ..oslo() };
        assert_eq!(check_token(&used, &other_key, Timestamp::UNIX_EPOCH), Err(Refusal::UsedUp));

        used.unfinished.insert(oslo().claim());
        assert_eq!(decide(&used, Registration::default()), Ok(Admission::New));
    }

    #[test]
    fn a_token_ends_at_its_expiry() {
        let token = token(None, false);
        assert_eq!(
            check_token(&token, &oslo(), token.grant.expires),
            Err(Refusal::Expired(token.grant.expires))
        );
    }

    #[test]
    fn an_enrolments_token_ends_with_its_record() {
        let mut token = token(Some("oslo"), false);
        token.grant.labels.insert(label::OWNER_NAMESPACE.into(), "team".into());
        assert_eq!(decide(&token, Registration::default()), Err(Refusal::NotEnrolled));
        assert_eq!(
            decide(&token, Registration { name_has_meaning: true, ..Registration::default() }),
            Ok(Admission::New)
        );
    }

    #[test]
    fn the_hubs_own_cluster_joins_only_on_purpose() {
        let own = || Registration { is_hub_cluster: true, ..Registration::default() };
        let mut token = token(None, false);
        assert_eq!(decide(&token, own()), Err(Refusal::HubCluster));
        token.grant.labels.insert(label::HUB_CLUSTER.into(), "true".into());
        assert_eq!(decide(&token, own()), Ok(Admission::New));
    }
}
