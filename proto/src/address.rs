use std::{fmt, str::FromStr};

use http::uri::Authority;

/// The host and port at which an agent dials the hub.
#[derive(Clone, Debug)]
pub struct HubAddress(Authority);

impl FromStr for HubAddress {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let is_plain = |a: &Authority| !a.host().is_empty() && a.port().is_some() && !text.contains('@');
        let authority = text.trim().parse().ok().filter(is_plain);
        authority.map(Self).ok_or("write it as HOST:PORT, with no scheme, such as hub.example.com:7443")
    }
}

impl fmt::Display for HubAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_is_a_host_and_a_port() {
        for good in ["hub.example.com:7443", "10.0.0.1:443", "[::1]:7443", " hub:1 "] {
            assert_eq!(good.parse::<HubAddress>().unwrap().to_string(), good.trim());
        }
        for bad in ["", "hub", ":7443", "hub:", "hub:99999", "https://hub:7443", "me@hub:7443", "hub:1/x"] {
            assert!(bad.parse::<HubAddress>().is_err(), "{bad}");
        }
    }
}
