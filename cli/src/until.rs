//! Waits for one object to reach some state.

use std::time::Duration;

use anyhow::{Context, bail};
use serde::{Deserialize, de::DeserializeOwned};
use spokesync_runtime::{
    Kube, Name, ResourceType,
    watch::{Query, WatchEvent, follow},
};
use tokio::{sync::mpsc, time::sleep};

pub const UNREPORTED: &str =
    "the hub has not reported on it as it is now; see whether it runs, with `spokesync status`";

#[derive(Deserialize)]
pub struct WithStatus<S> {
    pub status: Option<S>,
}

/// Calls `check` with each state of the object until it returns a result. Until then, `check` returns a message that
/// says what is missing. After `timeout` this fails with the last such message, but not before `check` has run once.
///
/// If `also` names a kind, a change to the object of that kind and the same name also causes a check.
pub async fn until<K: DeserializeOwned, T>(
    kube: &Kube,
    (resource, name): (&ResourceType, &Name),
    also: Option<ResourceType>,
    timeout: Duration,
    mut check: impl AsyncFnMut(K) -> anyhow::Result<Result<T, String>>,
) -> anyhow::Result<T> {
    let (sender, mut events) = mpsc::channel(1);
    let (other_sender, mut other_events) = mpsc::channel(1);
    let follow_other = async {
        match also {
            Some(other) => follow(kube.clone(), Query::one(other, name), other_sender, drop).await,
            None => std::future::pending().await,
        }
    };
    let look = async {
        let mut deadline = std::pin::pin!(sleep(timeout));
        let mut missing = None;
        let mut latest = None;
        loop {
            tokio::select! {
                Some(event) = events.recv() => match event {
                    WatchEvent::Present(object) => latest = Some(object),
                    WatchEvent::Deleted(_) => bail!("{} was deleted", name.name),
                    WatchEvent::Listed { names, .. } if names.is_empty() => bail!("{} was deleted", name.name),
                    WatchEvent::Failed(error) if missing.is_none() => return Err(error).context("cannot read the status"),
                    _ => {}
                },
                () = &mut deadline, if missing.is_some() => {
                    bail!("gave up on {} after {}: {}", name.name, humantime::format_duration(timeout), missing.unwrap_or_default());
                }
                Some(()) = other_events.recv() => {}
                // The check may depend on other objects too, so it is also repeated every second.
                () = sleep(Duration::from_secs(1)) => {}
            }
            if let Some(object) = &latest {
                match check(object.decode().context("it cannot be read")?).await? {
                    Ok(result) => return Ok(result),
                    Err(lack) => missing = Some(lack),
                }
            }
        }
    };
    tokio::select! {
        never = follow(kube.clone(), Query::one(resource.clone(), name), sender, |event| event) => match never {},
        never = follow_other => match never {},
        result = look => result,
    }
}
