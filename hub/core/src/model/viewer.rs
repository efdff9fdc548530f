use spokesync_api::Right;
use spokesync_proto::{Digest, tls::ClusterCertificate};

/// Someone who looks into clusters, as their certificate names them.
#[derive(Clone, Debug, PartialEq)]
pub struct Viewer {
    pub right: Right,
    /// The namespace of their Inspection.
    pub namespace: String,
    pub public_key: Digest,
}

impl Viewer {
    /// The common name of a viewer's certificate. It has a colon, so that no cluster can have it as its name. The
    /// namespace is the organizational unit.
    pub fn common_name(right: Right) -> String {
        format!("viewer:{}", right.kind())
    }

    pub fn of(certificate: &ClusterCertificate) -> Option<Self> {
        let right = Right::ALL.into_iter().find(|right| Self::common_name(*right) == certificate.cluster)?;
        Some(Self { right, namespace: certificate.join_id.clone(), public_key: certificate.public_key })
    }
}
