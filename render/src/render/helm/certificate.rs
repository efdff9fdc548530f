//! What must be known of a generated certificate.

use std::{collections::BTreeSet, net::IpAddr, ops::Range, sync::LazyLock};

use regex::Regex;
use serde_json::Value;
use x509_parser::{
    extensions::{GeneralName, ParsedExtension},
    pem::parse_x509_pem,
};

const LONGEST_NOTICE_SECONDS: i64 = 30 * 86_400;

pub struct Certificate {
    common_name: String,
    names: BTreeSet<String>,
    key_id: Vec<u8>,
    issuers_key_id: Vec<u8>,
    start: i64,
    pub end: i64,
}

pub fn pem_blocks(text: &str) -> Vec<Range<usize>> {
    static BLOCK: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r"-----BEGIN [A-Z ]+-----[^-]+-----END [A-Z ]+-----").expect("it is constant")
    });
    BLOCK.find_iter(text).map(|block| block.range()).collect()
}

impl Certificate {
    pub fn parse(text: &str) -> Option<Self> {
        let (_, pem) = parse_x509_pem(text.as_bytes()).ok()?;
        let x509 = pem.parse_x509().ok()?;
        let common_name = x509.subject().iter_common_name().next().and_then(|name| name.as_str().ok());
        let mut certificate = Self {
            common_name: common_name.unwrap_or_default().into(),
            names: BTreeSet::new(),
            key_id: Vec::new(),
            issuers_key_id: Vec::new(),
            start: x509.validity().not_before.timestamp(),
            end: x509.validity().not_after.timestamp(),
        };
        for extension in x509.extensions() {
            match extension.parsed_extension() {
                ParsedExtension::SubjectAlternativeName(names) => {
                    certificate.names.extend(names.general_names.iter().filter_map(name_of))
                }
                ParsedExtension::SubjectKeyIdentifier(id) => certificate.key_id = id.0.to_vec(),
                ParsedExtension::AuthorityKeyIdentifier(issuer) => {
                    certificate.issuers_key_id =
                        issuer.key_identifier.iter().flat_map(|id| id.0.to_vec()).collect()
                }
                _ => {}
            }
        }
        Some(certificate)
    }

    /// The time from which the certificate is due for renewal: when a third of its life is left, or 30 days if that is
    /// less.
    pub fn due(&self) -> i64 {
        self.end - ((self.end - self.start) / 3).min(LONGEST_NOTICE_SECONDS)
    }

    pub fn is_issued_by(&self, ca: &Self) -> bool {
        // A certificate that has its issuer's name does not say whose key has signed it.
        self.issuers_key_id == ca.key_id
            || self.issuers_key_id.is_empty() && self.common_name == ca.common_name
    }

    /// Whether a call with these arguments would have made a certificate for the same names.
    pub fn is_for(&self, function: &str, arguments: &[Value]) -> bool {
        let lists = arguments.iter().skip(1).take(if function.starts_with("genCA") { 0 } else { 2 });
        let names = lists.filter_map(Value::as_array).flatten().filter_map(Value::as_str);
        let names =
            names.map(|name| name.parse().map_or(name.to_owned(), |address: IpAddr| address.to_string()));
        arguments.first().is_some_and(|name| *name == *self.common_name)
            && BTreeSet::from_iter(names) == self.names
    }
}

fn name_of(name: &GeneralName<'_>) -> Option<String> {
    match *name {
        GeneralName::DNSName(name) => Some(name.into()),
        GeneralName::IPAddress(bytes) => {
            let four = <[u8; 4]>::try_from(bytes).map(IpAddr::from);
            four.or_else(|_| <[u8; 16]>::try_from(bytes).map(IpAddr::from))
                .ok()
                .map(|address| address.to_string())
        }
        _ => None,
    }
}
