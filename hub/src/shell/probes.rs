//! Whether the programs and the expanders that renders need are there, for the FleetReport.

use spokesync_api::Component;
use spokesync_render::{Data, program_version, render::probe_expander};
use spokesync_runtime::abbreviate;

pub async fn programs() -> Vec<Component> {
    let probe = async |name: &'static str| match program_version(name).await {
        Ok(version) => Component { name: name.into(), version, ready: true, ..Component::default() },
        Err(error) => Component { name: name.into(), message: format!("{error:#}"), ..Component::default() },
    };
    vec![probe("helm").await, probe("kustomize").await]
}

pub async fn expanders(expanders: Vec<(String, Data)>) -> Vec<Component> {
    let probe = |(name, settings): (String, Data)| async move {
        let error = probe_expander(&settings).await.err().map(|error| abbreviate(&format!("{error:#}"), 300));
        Component { name, ready: error.is_none(), message: error.unwrap_or_default(), ..Component::default() }
    };
    futures::future::join_all(expanders.into_iter().map(probe)).await
}
