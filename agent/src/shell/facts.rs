//! Keeps the core informed of the facts about the cluster, such as its version and the kinds that it serves.
//!
//! A chart leaves out objects of kinds that the cluster seems not to serve, and those objects are then deleted. So a
//! kind counts as gone only when it has been missing twice, and never while its group does not answer. The kinds are
//! stored, because an aggregated API is most likely to be down just when the agent starts.

use std::{collections::BTreeSet, convert::Infallible, sync::Arc, time::Duration};

use serde::{Deserialize, Serialize};
use spokesync_proto::wire::{Api, Facts};
use spokesync_runtime::{
    ApiError, Backoff, Kube, ResourceType,
    daemon::insist,
    discovery::discover,
    stored::{Record, Store, StoreError},
    survey::{INTERVAL, Packaging, Survey, platform, survey},
};
use tokio::{
    sync::{Notify, mpsc},
    time::timeout,
};

use crate::state::Input;

const SECRET: &str = "spokesync-agent-kinds";

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
struct Served {
    /// The served kinds, each with whether it is namespaced.
    kinds: BTreeSet<(ResourceType, bool)>,
}

impl Record for Served {
    const TYPE: &'static str = "spokesync.io/agent-kinds";
    const VERSION: u32 = 1;
}

/// Surveys the cluster every minute, and sends the facts to the core. Discovery shows a new CRD only after a moment, so
/// after `nudge` the surveys come at shorter intervals for a while.
pub async fn follow_facts(
    kube: Kube,
    namespace: String,
    packaging: Packaging,
    nudge: Arc<Notify>,
    inputs: mpsc::Sender<Input>,
) -> Infallible {
    let load = || async {
        match Store::new(&kube, &namespace, SECRET).load::<Served>().await {
            Err(StoreError::Api(error)) => Err(error),
            loaded => Ok(loaded.ok().flatten().unwrap_or_default()),
        }
    };
    let mut stored = insist("read the kinds that the cluster last served", load).await;
    let mut store = Store::new(&kube, &namespace, SECRET);
    let mut earlier = stored.clone();
    let mut sooner = None::<Backoff>;
    let hurry = || Backoff::jittered(Duration::from_millis(100), INTERVAL);
    loop {
        match look(&kube, &earlier, &packaging).await {
            Ok((facts, served)) => {
                let _ = inputs.send(Input::Surveyed(facts)).await;
                if served != stored {
                    match store.overwrite(&served).await {
                        Ok(()) => stored = served.clone(),
                        Err(error) => tracing::warn!(%error, "cannot store the cluster's kinds; retrying"),
                    }
                }
                earlier = served;
            }
            Err(error) => {
                tracing::warn!(%error, "cannot read the cluster's version and kinds; retrying");
                sooner = sooner.or_else(|| Some(hurry()));
            }
        }
        if timeout(sooner.as_mut().map_or(INTERVAL, Backoff::next_delay), nudge.notified()).await.is_ok() {
            sooner = Some(hurry());
        }
    }
}

async fn look(kube: &Kube, earlier: &Served, packaging: &Packaging) -> Result<(Facts, Served), ApiError> {
    let Survey { server_version, platform: server_platform, nodes } = survey(kube).await?;
    let discovery = discover(kube).await?;
    let known = earlier.kinds.iter();
    let silent = known.filter(|(resource, _)| discovery.silent_groups.contains(&resource.group)).cloned();
    let answering = discovery.versions.into_iter().map(|served| (served.resource, served.namespaced));
    let served = Served { kinds: answering.chain(silent).collect() };
    let api = |(ResourceType { group, version, kind, plural }, namespaced)| Api {
        group,
        version,
        kind,
        resource: plural,
        namespaced,
    };
    let apis = served.kinds.union(&earlier.kinds).cloned().map(api).collect();
    let silent_apis = discovery.silent_versions.into_iter().collect();
    let Packaging { image, managed_by } = packaging.clone();
    let facts = Facts {
        server_version,
        server_platform,
        nodes,
        platform: platform(),
        image,
        managed_by,
        apis,
        silent_apis,
    };
    Ok((facts, served))
}
