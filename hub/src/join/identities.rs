use std::collections::HashMap;

use spokesync_api::{ClusterIdentity, names::ClusterName};
use spokesync_proto::tls::ClusterCertificate;

/// The identity that holds each cluster name.
pub type Identities = HashMap<ClusterName, ClusterIdentity>;

/// Whether a certificate belongs to the identity on record for its cluster. The public key is compared as well as the
/// join ID, so that a stolen CA key alone does not let anyone pose as a cluster.
pub fn is_on_record(identities: &Identities, certificate: &ClusterCertificate) -> bool {
    identities.get(certificate.cluster.as_str()).is_some_and(|known| {
        known.join_id == certificate.join_id && known.public_key_sha256 == certificate.public_key.to_string()
    })
}

#[cfg(test)]
mod tests {
    use std::time::SystemTime;

    use spokesync_proto::Digest;

    use super::*;

    #[test]
    fn a_certificate_needs_both_the_join_and_the_key_on_record() {
        let public_key_sha256 = Digest::of("key").to_string();
        let identity = ClusterIdentity { cluster_uid: "u".into(), join_id: "j".into(), public_key_sha256 };
        let identities = Identities::from([("oslo".parse().unwrap(), identity)]);
        let enrolled = |cluster: &str, join_id: &str, key: &str| {
            let cluster = cluster.into();
            let join_id = join_id.into();
            let now = SystemTime::now();
            let issuer = String::new();
            let public_key = Digest::of(key);
            is_on_record(
                &identities,
                &ClusterCertificate { cluster, join_id, issuer, public_key, not_before: now, not_after: now },
            )
        };
        assert!(enrolled("oslo", "j", "key"));
        assert!(
            !enrolled("lima", "j", "key")
                && !enrolled("oslo", "old", "key")
                && !enrolled("oslo", "j", "other")
        );
    }
}
