//! The console's flags, and where it is served.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use reqwest::Url;
use spokesync_runtime::daemon;
use tokio::net::TcpListener;

use super::access::{Oidc, OidcOptions};

#[derive(clap::Args)]
#[command(next_help_heading = "The console")]
#[group(id = "console")]
pub struct Options {
    /// Where the web console is served, over plain HTTP [default: nowhere]
    #[arg(long, env = "SPOKESYNC_CONSOLE_LISTEN", value_name = "ADDRESS")]
    console_listen: Option<SocketAddr>,
    /// Where users reach the console, such as https://fleet.example.com [default: http:// and --console-listen]
    #[arg(long, env = "SPOKESYNC_CONSOLE_URL", value_name = "URL", value_parser = origin)]
    console_url: Option<String>,
    #[command(flatten)]
    oidc: OidcOptions,
}

fn origin(text: &str) -> Result<String, &'static str> {
    let is_an_origin = |url: &Url| ["http", "https"].contains(&url.scheme()) && url.path() == "/";
    let url = Url::parse(text).ok().filter(is_an_origin);
    url.map(|url| url.origin().ascii_serialization())
        .ok_or("write http:// or https:// and a host, with no path, as the console needs a host of its own")
}

/// Each replica has one, whether or not it leads.
pub struct Site {
    pub listener: TcpListener,
    /// Where the other replicas reach it.
    pub address: SocketAddr,
    /// Where users reach it, with no slash at the end.
    pub url: String,
    pub(super) oidc: Option<Oidc>,
}

impl Site {
    /// Returns `None` if the console is off. `own_ip` is where the other replicas reach this one.
    pub fn open(options: &Options, own_ip: IpAddr) -> anyhow::Result<Option<Self>> {
        let Some(address) = options.console_listen else { return Ok(None) };
        let listener = daemon::listen(address, "--console-listen")?;
        let bound = listener.local_addr()?;
        let or = |ip| if bound.ip().is_unspecified() { SocketAddr::new(ip, bound.port()) } else { bound };
        let url = options.console_url.clone();
        let url = url.unwrap_or_else(|| format!("http://{}", or(Ipv4Addr::LOCALHOST.into())));
        Ok(Some(Self { listener, address: or(own_ip), oidc: Oidc::new(&options.oidc, &url)?, url }))
    }
}
