use std::{
    fmt,
    net::{Ipv4Addr, Ipv6Addr, SocketAddr},
    str::FromStr,
};

use http::uri::Authority;

/// The host and port at which an agent dials the hub.
#[derive(Clone, Debug)]
pub struct HubAddress {
    authority: String,
    /// Whether the hub is in the agent's own process, where no proxy could reach it.
    pub is_own: bool,
}

impl HubAddress {
    /// The address of a hub in this process, which listens on `bound`.
    pub fn own(mut bound: SocketAddr) -> Self {
        if bound.ip().is_unspecified() {
            bound.set_ip(if bound.is_ipv4() {
                Ipv4Addr::LOCALHOST.into()
            } else {
                Ipv6Addr::LOCALHOST.into()
            });
        }
        Self { authority: bound.to_string(), is_own: true }
    }
}

impl FromStr for HubAddress {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let is_plain = |a: &Authority| !a.host().is_empty() && a.port().is_some() && !text.contains('@');
        let authority = text.trim().parse().ok().filter(is_plain);
        let authority =
            authority.ok_or("write it as HOST:PORT, with no scheme, such as hub.example.com:7443")?;
        Ok(Self { authority: authority.to_string(), is_own: false })
    }
}

impl fmt::Display for HubAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.authority.fmt(f)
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
