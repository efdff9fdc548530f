//! Which addresses the hub connects to on someone's behalf.

use std::{
    net::{IpAddr, Ipv6Addr, SocketAddr},
    sync::Arc,
};

use anyhow::{Context, ensure};
use ipnet::IpNet;
use reqwest::dns::{Addrs, Name, Resolve, Resolving};

/// EC2's metadata service, which over IPv6 is not link-local.
const EC2_METADATA: Ipv6Addr = Ipv6Addr::new(0xfd00, 0xec2, 0, 0, 0, 0, 0, 0x254);

#[derive(Clone, Debug, Default, PartialEq)]
pub enum Reach {
    #[default]
    Anywhere,
    /// A tenant may not reach the hub's own machine or its cloud's metadata service, except in the listed networks. Nor
    /// may a tenant use the hub's cloud identity.
    Tenant(Arc<[IpNet]>),
}

fn is_local(address: IpAddr) -> bool {
    match address {
        IpAddr::V4(v4) => v4.is_loopback() || v4.is_link_local() || v4.octets()[0] == 0,
        IpAddr::V6(v6) => {
            v6.is_loopback() || v6.is_unicast_link_local() || v6.is_unspecified() || v6 == EC2_METADATA
        }
    }
}

impl Reach {
    pub(super) fn check(&self, address: IpAddr) -> anyhow::Result<()> {
        let Self::Tenant(allowed) = self else { return Ok(()) };
        let address = address.to_canonical();
        ensure!(
            !is_local(address) || allowed.iter().any(|network| network.contains(&address)),
            "{address} is a loopback or link-local address, which a tenant reaches only by the hub's --tenant-source-allow"
        );
        Ok(())
    }

    async fn addresses(&self, host: &str, port: u16) -> anyhow::Result<Vec<SocketAddr>> {
        let found = tokio::net::lookup_host((host.trim_matches(['[', ']']), port)).await;
        let addresses = Vec::from_iter(found.with_context(|| format!("cannot resolve {host}"))?);
        for address in &addresses {
            self.check(address.ip())?;
        }
        Ok(addresses)
    }

    /// Resolves and checks `host`, and returns the address to connect to. This is for a client that would otherwise
    /// resolve the name itself, and might get a different answer. Returns `None` if any address is allowed.
    pub async fn pin(&self, host: &str, port: u16) -> anyhow::Result<Option<SocketAddr>> {
        if *self == Self::Anywhere {
            return Ok(None);
        }
        // IPv4 is preferred, as more machines have a route for it.
        let address = self.addresses(host, port).await?.into_iter().min_by_key(SocketAddr::is_ipv6);
        address.with_context(|| format!("{host} has no address")).map(Some)
    }
}

impl Resolve for Reach {
    fn resolve(&self, name: Name) -> Resolving {
        let reach = self.clone();
        Box::pin(async move { Ok(Box::new(reach.addresses(name.as_str(), 0).await?.into_iter()) as Addrs) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fetch::Access;

    #[test]
    fn a_tenant_reaches_no_local_address_however_it_is_spelt_but_those_that_are_allowed() {
        let access =
            Access { reach: Reach::Tenant(["127.0.0.2/32".parse().unwrap()].into()), ..Access::default() };
        let is_allowed = |host: &&str| access.url(&format!("https://{host}/")).is_ok();
        let local = [
            "127.0.0.1",
            "0x7f.1",
            "2130706433",
            "0.0.0.0",
            "169.254.0.1",
            "[::1]",
            "[::]",
            "[fe80::1]",
            "[::ffff:127.0.0.1]",
        ];
        assert_eq!(local.into_iter().find(is_allowed), None);
        assert!(["127.0.0.2", "10.0.0.1", "[2001:db8::1]", "a.test"].iter().all(is_allowed));
        assert!(access.reach.check(EC2_METADATA.into()).is_err());
        assert!(Access::default().url("https://127.0.0.1").is_ok());
    }
}
