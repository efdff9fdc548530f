//! The web console, which the leader serves from its core's read-only view. It stores nothing.
//!
//! `server` finds out who asks, by `access`, and hands the request to one of the `screens` as a `Visit`. A screen returns
//! plain data, which goes out as JSON, or through a template in `web/` that escapes all text. `census` keeps the copy
//! of the fleet's state that screens read, and `actions` has all that writes.

mod access;
mod actions;
mod census;
mod html;
mod openapi;
mod refusal;
mod screens;
mod server;
mod sign_in;
mod site;
mod visit;

use std::sync::Arc;

use spokesync_runtime::Kube;
use tokio::sync::watch;

pub use self::access::Link;
pub(crate) use self::site::{Options, Site};
use self::{
    access::{Expiring, Oidc, Rights, Sessions},
    census::CensusKeeper,
    html::Templates,
};
use crate::{inspect::Relay, join::Authority, preview::Previewer};

/// What all requests share during one term as the leader.
pub(crate) struct Console {
    kube: Kube,
    /// The hub's own namespace.
    namespace: String,
    url: String,
    relay: Arc<Relay>,
    previewer: Arc<Previewer>,
    census: CensusKeeper,
    sessions: Sessions,
    rights: Rights,
    oidc: Option<Oidc>,
    templates: Templates,
    /// The looks into clusters that were logged a moment ago. An open page repeats its look every few seconds.
    logged_looks: Expiring<()>,
}

impl Console {
    /// Returns only with an error. Dropping the future ends every connection.
    pub async fn serve(
        site: &Site,
        kube: &Kube,
        namespace: &str,
        (authority, relay, previewer): (watch::Receiver<Arc<Authority>>, Arc<Relay>, Arc<Previewer>),
    ) -> anyhow::Result<()> {
        // On connections of its own, so that its reviews never queue before the hub's writes.
        let kube = kube.apart()?;
        let console = Arc::new(Self {
            namespace: namespace.into(),
            url: site.url.clone(),
            census: CensusKeeper::new(relay.engine().clone()),
            sessions: Sessions::new(kube.clone(), authority, site.url.starts_with("https://")),
            rights: Rights::new(kube.clone()),
            oidc: site.oidc.clone(),
            templates: Templates::new()?,
            logged_looks: Expiring::default(),
            kube,
            relay,
            previewer,
        });
        tracing::info!(address = %site.listener.local_addr()?, url = site.url, "serving the console");
        tokio::select! {
            never = console.census.keep() => match never {},
            never = server::serve(&site.listener, console.clone()) => match never {},
        }
    }
}
