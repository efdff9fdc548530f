//! Keeps the core told what the cluster is, and which kinds it serves.

use std::{collections::BTreeSet, convert::Infallible, sync::Arc, time::Duration};

use spokesync_proto::wire::{Api, Facts};
use spokesync_runtime::{
    ApiError, Backoff, Kube, ResourceType,
    discovery::discover,
    survey::{INTERVAL, Packaging, Survey, platform, survey},
};
use tokio::{
    sync::{Notify, mpsc},
    time::timeout,
};

use crate::state::Input;

/// Each with whether it is namespaced.
type Served = BTreeSet<(ResourceType, bool)>;

/// It looks every minute. Discovery follows a new CRD by a moment, so after `nudge` it looks sooner.
pub async fn follow_facts(
    kube: Kube,
    packaging: Packaging,
    nudge: Arc<Notify>,
    inputs: mpsc::Sender<Input>,
) -> Infallible {
    let (mut earlier, mut sooner) = (Served::new(), None::<Backoff>);
    let hurry = || Backoff::jittered(Duration::from_millis(100), INTERVAL);
    loop {
        match look(&kube, &mut earlier, &packaging).await {
            Ok(facts) => drop(inputs.send(Input::Surveyed(facts)).await),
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

/// A chart leaves out what the cluster seems not to serve, and that is then deleted. So a kind is gone
/// only when it has been missing twice, and never while its group does not answer.
async fn look(kube: &Kube, earlier: &mut Served, packaging: &Packaging) -> Result<Facts, ApiError> {
    let (Survey { server_version, platform: server_platform, nodes }, discovery) =
        (survey(kube).await?, discover(kube).await?);
    let mut served =
        Served::from_iter(discovery.versions.into_iter().map(|served| (served.resource, served.namespaced)));
    served.extend(
        earlier.iter().filter(|(resource, _)| discovery.silent_groups.contains(&resource.group)).cloned(),
    );
    let api = |(ResourceType { group, version, kind, plural }, namespaced)| Api {
        group,
        version,
        kind,
        resource: plural,
        namespaced,
    };
    let apis = served.union(earlier).cloned().map(api).collect();
    *earlier = served;
    let Packaging { image, managed_by } = packaging.clone();
    Ok(Facts { server_version, server_platform, nodes, platform: platform(), image, managed_by, apis })
}
