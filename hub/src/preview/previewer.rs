//! Previews that the hub makes for viewers, with its own programs and credentials, and with the real clusters.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use anyhow::{Context, bail, ensure};
use serde::{Deserialize, Serialize};
use spokesync_api::{Right, names::ClusterName};
use spokesync_hub_core::{
    model::{OwnerId, Settings, Viewer, hold},
    requests::Reach,
};
use spokesync_proto::DesiredState;
use spokesync_runtime::{Kube, discovery::discover};
use tokio::{
    runtime::Handle,
    sync::{Semaphore, oneshot},
    task::spawn_blocking,
    time::timeout,
};

use super::{NO_POLICY, Preview, change::Change, forecast::Forecast, live::Live};
use crate::inspect::{Relay, watch_reach};

/// How long a preview may take, with the wait for its turn.
const DEADLINE: Duration = Duration::from_mins(10);

/// What a viewer asks. An owner is given as `OwnerId` writes it.
#[derive(Serialize, Deserialize)]
pub enum LiveRequest {
    /// The `Forecast` of a change.
    Change(Change),
    /// The `Forecast` of sending what the owner wants now.
    Owner(String),
    /// The `Rendering` of an owner for the one cluster in reach.
    Render(String),
}

/// What the console compares of one owner.
pub enum Comparison {
    Revisions([i64; 2]),
    /// Two clusters, each with the revision that it runs if the owner has a history.
    Clusters([(ClusterName, Option<i64>); 2]),
    /// What the owner wants, with what the clusters have.
    Live,
}

pub struct Previewer {
    kube: Kube,
    settings: Settings,
    relay: Arc<Relay>,
    /// A preview holds a second core, so only one runs for the hub's namespace, and one for all tenants.
    turns: [Arc<Semaphore>; 2],
}

impl LiveRequest {
    /// The right that the request needs. A change can hold any template, so it can read more than a look can.
    pub fn right(&self) -> Right {
        if matches!(self, Self::Change(_)) { Right::Changes } else { Right::Objects }
    }
}

impl Previewer {
    pub fn new(kube: Kube, settings: Settings, relay: Arc<Relay>) -> Self {
        Self { kube, settings, relay, turns: [(); 2].map(|()| Semaphore::new(1).into()) }
    }

    /// Answers a request in JSON with its result in JSON. The request is read only when its turn has come.
    pub async fn answer(
        self: &Arc<Self>,
        viewer: Viewer,
        reach: Reach,
        request: impl Future<Output = Result<Vec<u8>, String>>,
    ) -> Result<Vec<u8>, String> {
        let (asker, asked) = (viewer.clone(), reach.clone());
        let run =
            async move |previewer: &Self, request: Vec<u8>| previewer.run(&asker, asked, &request).await;
        let work = self.in_turn(reach.is_a_tenants, request, run);
        let observe = |now: Reach| {
            let mut targets = reach.targets.iter();
            let lost =
                targets.find(|(name, then)| now.targets.get(*name).is_none_or(|now| !then.still_holds(now)));
            lost.map_or(Ok(()), |(name, _)| Err(format!("{name} is no longer in reach")))
        };
        tokio::select! {
        result = work => result,
        reason = watch_reach(self.relay.engine(), &viewer, observe) => Err(reason),
        }
    }

    /// Makes a comparison on the clusters in `reach`. The caller has checked the right to look.
    pub async fn compare(
        self: &Arc<Self>,
        mut reach: Reach,
        owner: OwnerId,
        comparison: Comparison,
    ) -> Result<Forecast, String> {
        if !matches!(comparison, Comparison::Live) {
            // Revisions are rendered without asking any cluster, so that nothing of one can get into the diff.
            reach.targets.values_mut().for_each(|target| target.obstacle = Some("it is not asked"));
        }
        let is_a_tenants = reach.is_a_tenants;
        let run = async move |previewer: &Self, ()| {
            let mut preview = previewer.start(reach, Some(&owner)).await?;
            match comparison {
                Comparison::Revisions(numbers) => preview.compare_revisions(&owner, numbers).await,
                Comparison::Clusters(sides) => preview.compare_clusters(&owner, sides).await,
                Comparison::Live => against_the_clusters(preview, &owner).await,
            }
        };
        self.in_turn(is_a_tenants, async { Ok(()) }, run).await
    }

    /// Waits for its turn, then for `input`, and then does the work. Dropping the future ends the work.
    async fn in_turn<I: Send + 'static, T: Send + 'static>(
        self: &Arc<Self>,
        is_a_tenants: bool,
        input: impl Future<Output = Result<I, String>>,
        work: impl AsyncFnOnce(&Self, I) -> anyhow::Result<T> + Send + 'static,
    ) -> Result<T, String> {
        let result = timeout(DEADLINE, async {
            let turn = self.turns[usize::from(is_a_tenants)].clone().acquire_owned().await;
            let input = input.await?;
            let previewer = self.clone();
            let (_awaited, abandoned) = oneshot::channel::<()>();
            // A core computes for long stretches. On a thread of its own, it keeps no worker from the hub's own core.
            let thread = spawn_blocking(move || {
                let _turn = turn;
                Handle::current().block_on(async {
                    tokio::select! {
                        result = work(&previewer, input) => result.map_err(|error| format!("{error:#}")),
                        _ = abandoned => Err(String::new()),
                    }
                })
            });
            thread.await.map_err(|_| "the preview has failed")?
        });
        result.await.map_err(|_| "the preview takes more than 10 minutes; ask fewer clusters")?
    }

    /// Starts a preview of one owner, or of all.
    async fn start(&self, reach: Reach, owner: Option<&OwnerId>) -> anyhow::Result<Preview> {
        let live = Live::new(self.relay.clone(), reach, owner.and_then(OwnerId::as_delivery).cloned());
        let only_policy = owner.map(|owner| owner.as_binding().map_or(NO_POLICY, |name| name));
        Preview::start(&self.kube.apart()?, self.settings.clone(), only_policy, Some(live)).await
    }

    async fn run(&self, viewer: &Viewer, reach: Reach, request: &[u8]) -> anyhow::Result<Vec<u8>> {
        let request: LiveRequest = serde_json::from_slice(request)
            .ok()
            .context("the hub cannot read the request; use the version of spokesync that the hub has")?;
        ensure!(viewer.right == request.right(), "that needs the kind {}", request.right().kind());
        let tenant = reach.is_a_tenants.then_some(viewer.namespace.as_str());
        let owner = match &request {
            LiveRequest::Change(change) => self.check_change(change, tenant).await.map(|()| None)?,
            LiveRequest::Owner(owner) | LiveRequest::Render(owner) => Some(own_owner(owner, tenant)?),
        };
        let only_cluster =
            reach.targets.first_key_value().map(|(name, target)| (name.clone(), target.obstacle));
        let delivery = owner.as_ref().and_then(OwnerId::as_delivery);
        let mut preview = self.start(reach, owner.as_ref()).await?;
        Ok(match (request, &owner) {
            (LiveRequest::Change(change), _) => serde_json::to_vec(&preview.forecast(change).await?)?,
            (LiveRequest::Owner(_), Some(owner)) => {
                serde_json::to_vec(&against_the_clusters(preview, owner).await?)?
            }
            _ => {
                let (id, (cluster, obstacle)) =
                    delivery.zip(only_cluster).context("name a Delivery and a cluster")?;
                if let Some(obstacle) = obstacle {
                    bail!("{cluster} cannot be asked: {obstacle}");
                }
                serde_json::to_vec(&preview.render(id, &cluster).await?)?
            }
        })
    }

    /// Checks that a tenant's change stays in the tenant's namespace. The client has made its own dry runs, but nothing
    /// proves that.
    async fn check_change(&self, change: &Change, tenant: Option<&str>) -> anyhow::Result<()> {
        let Some(tenant) = tenant else { return Ok(()) };
        let served = discover(&self.kube).await.context("cannot learn which kinds there are")?.versions;
        ensure!(change.kinds.is_empty(), "a tenant cannot preview a new kind");
        for (resource, object) in &change.objects {
            let is_namespaced = served.iter().any(|served| served.resource == *resource && served.namespaced);
            ensure!(
                is_namespaced && object.name.namespace == tenant && !object.name.name.contains('/'),
                "a tenant can preview only objects in its own namespace, and {} {} is not in {tenant}",
                resource.kind,
                object.name
            );
        }
        Ok(())
    }
}

fn own_owner(owner: &str, tenant: Option<&str>) -> anyhow::Result<OwnerId> {
    let owner = OwnerId::parse(owner).context("the request names no owner")?;
    let is_in = |tenant| owner.as_delivery().is_some_and(|id| id.namespace() == tenant);
    ensure!(tenant.is_none_or(is_in), "a tenant can ask only about the owners in its own namespace");
    Ok(owner)
}

/// What would change if each cluster got what the owner wants now.
async fn against_the_clusters(mut preview: Preview, owner: &OwnerId) -> anyhow::Result<Forecast> {
    preview.render_owner(owner).await?;
    let view = preview.view();
    let title = view.title(owner);
    ensure!(view.owners().any(|known| known == *owner), "the hub does not serve {title}");
    let is_suspended =
        owner.as_delivery().and_then(|id| view.delivery_spec(id)).is_some_and(|spec| spec.suspend);
    ensure!(
        !is_suspended,
        "{title} is suspended, so it is not rendered; resume it, or give `spokesync diff` a file in which it is not"
    );
    let present = |cluster| {
        let units = view.held_units(cluster).filter(|unit| OwnerId::of_unit(unit).as_ref() == Some(owner));
        DesiredState::from_iter(units.map(|unit| (unit.clone(), hold().into())))
    };
    let before = view.cluster_names().map(|cluster| (cluster.clone(), present(cluster))).collect();
    let after =
        view.cluster_names().map(|cluster| (cluster.clone(), view.wanted_by(owner, cluster))).collect();
    let live = preview.live.as_ref().context("the preview has no clusters")?;
    let forecast = live.dry_run(&before, &after, &view.secrets().finder()?).await?;
    let errors =
        BTreeMap::from_iter(Some((title, view.errors(owner))).filter(|(_, errors)| !errors.is_empty()));
    let unforeseen = view.blind_spots().into_iter().map(|spot| (spot.owner, spot.stage)).collect();
    Ok(Forecast { errors, unforeseen, ..forecast })
}
