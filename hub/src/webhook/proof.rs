//! How a request shows that its sender knows a Source's token. The body is only ever hashed.

use aws_lc_rs::{constant_time::verify_slices_are_equal, hmac};
use base64::{Engine, prelude::BASE64_STANDARD};
use hyper::http::request::Parts;
use percent_encoding::percent_decode_str;
use spokesync_proto::Digest;

/// The headers that have an HMAC of the body in hexadecimal digits, perhaps after the name of the hash. GitHub and
/// Gitea send the first, Bitbucket the second, and Flux's generic sender the last.
const SIGNATURES: [&str; 7] = [
    "x-hub-signature-256",
    "x-hub-signature",
    "x-gitea-signature",
    "x-forgejo-signature",
    "x-gogs-signature",
    "x-nexus-webhook-signature",
    "x-signature",
];

/// A check under way.
pub enum Proof {
    /// The request has the token itself.
    Token,
    /// The request has a signature, which must be the HMAC of its body.
    Signature { claimed: Vec<u8>, hash: Box<hmac::Context> },
}

impl Proof {
    /// Returns `None` if no body could make the request good.
    pub fn begin(request: &Parts, token: &[u8]) -> Option<Self> {
        // Digests are compared, so that the time taken says nothing of the token's length.
        let is_the_token = |text: &Vec<u8>| {
            verify_slices_are_equal(Digest::of(text).as_bytes(), Digest::of(token).as_bytes()).is_ok()
        };
        if token.is_empty() {
            return None;
        }
        if tokens(request).iter().any(is_the_token) {
            return Some(Self::Token);
        }
        let signature = SIGNATURES.iter().find_map(|name| request.headers.get(*name))?.to_str().ok()?;
        let claimed = hex::decode(signature.rsplit('=').next()?).ok()?;
        let algorithms = [hmac::HMAC_SHA256, hmac::HMAC_SHA512, hmac::HMAC_SHA1_FOR_LEGACY_USE_ONLY];
        let algorithm = algorithms.into_iter().find(|algorithm| algorithm.tag_len() == claimed.len())?;
        Some(Self::Signature {
            claimed,
            hash: hmac::Context::with_key(&hmac::Key::new(algorithm, token)).into(),
        })
    }

    pub fn read(&mut self, part_of_the_body: &[u8]) {
        if let Self::Signature { hash, .. } = self {
            hash.update(part_of_the_body);
        }
    }

    pub fn holds(self) -> bool {
        match self {
            Self::Token => true,
            Self::Signature { claimed, hash } => {
                verify_slices_are_equal(hash.sign().as_ref(), &claimed).is_ok()
            }
        }
    }
}

/// All that a request offers as the token. GitLab has a header of its own, most registries send `Authorization`, and
/// Docker Hub and Quay can be given nothing but a URL.
fn tokens(request: &Parts) -> Vec<Vec<u8>> {
    let header = |name: &str| request.headers.get(name).map(|value| value.as_bytes());
    let mut tokens = Vec::from_iter(header("x-gitlab-token").map(Vec::from));
    if let Some(authorization) = header("authorization") {
        tokens.push(authorization.into());
        let after = |scheme: &[u8]| {
            let (start, rest) = authorization.split_at_checked(scheme.len())?;
            start.eq_ignore_ascii_case(scheme).then_some(rest)
        };
        tokens.extend(after(b"Bearer ").map(Vec::from));
        let login = after(b"Basic ").and_then(|login| BASE64_STANDARD.decode(login).ok());
        tokens.extend(login.and_then(|login| Some(login.splitn(2, |byte| *byte == b':').nth(1)?.to_vec())));
    }
    let in_the_query =
        request.uri.query().unwrap_or_default().split('&').find_map(|pair| pair.strip_prefix("token="));
    tokens.extend(in_the_query.map(|token| percent_decode_str(token).collect()));
    tokens
}

#[cfg(test)]
mod tests {
    use super::*;

    fn holds(query: &str, header: (&str, &str), token: &str) -> bool {
        let request = hyper::Request::post(format!("/hooks/a/b?{query}")).header(header.0, header.1);
        Proof::begin(&request.body(()).unwrap().into_parts().0, token.as_bytes()).is_some_and(|mut proof| {
            proof.read(b"what do ya want ");
            proof.read(b"for nothing?");
            proof.holds()
        })
    }

    /// The key, the text and the hashes are test case 2 of RFC 4231 and of RFC 2202.
    #[test]
    fn each_senders_proof_holds_for_its_token_and_for_no_other() {
        let sha256 = "5bdcc146bf60754e6a042426089575c75a003f089d2739839dec58b964ec3843";
        let named = format!("sha256={sha256}");
        for (query, header) in [
            ("", ("X-Hub-Signature-256", &*named)),
            ("", ("X-Hub-Signature", &named)),
            ("", ("X-Gitea-Signature", sha256)),
            ("", ("X-Nexus-Webhook-Signature", "effcdf6ae5eb2fa2d27416d5f184df9c259a7c79")),
            ("", ("X-Gitlab-Token", "Jefe")),
            ("", ("Authorization", "Jefe")),
            ("", ("Authorization", "bearer Jefe")),
            ("", ("Authorization", "Basic YTpKZWZl")),
            ("a=b&token=J%65fe", ("Accept", "*/*")),
        ] {
            assert!(holds(query, header, "Jefe"), "{header:?}");
            assert!(!holds(query, header, "Jefa"), "{header:?}");
        }
        assert!(!holds("", ("X-Hub-Signature-256", &named[..named.len() - 2]), "Jefe"));
        assert!(!holds("", ("X-Hub-Signature-256", "sha256="), "Jefe"));
        assert!(!holds("token=", ("X-Gitlab-Token", ""), ""));
    }
}
