//! The commands `reconcile`, `suspend` and `resume`.

use std::time::Duration;

use anyhow::{Context, bail, ensure};
use jiff::Timestamp;
use serde::Deserialize;
use serde_json::json;
use spokesync_api::{Condition, Delivery, Reason, Source, Steer, WorkloadCluster, names::annotation};
use spokesync_runtime::{KubeArgs, Patch, ResourceType};

use crate::owner::{delivery_id, ensure_status, readiness};
use crate::{
    names::{Namespaces, Reference, unknown},
    output::{self, plain},
    until::{UNREPORTED, until},
};

#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  git push && spokesync reconcile delivery/shop && spokesync wait delivery/shop"
)]
pub struct Reconcile {
    /// A Source, a Delivery with all its Sources, or an instance of a Facade
    #[arg(value_name = "KIND/NAME")]
    object: Reference,
    /// Make its charts generate new passwords, keys and certificates on all its clusters. The old ones are lost
    #[arg(long)]
    regenerate: bool,
    /// How long to wait for the fetch and the render
    #[arg(long, env = "SPOKESYNC_TIMEOUT", default_value = "5m", value_name = "DURATION", value_parser = humantime::parse_duration)]
    timeout: Duration,
}

#[derive(Deserialize)]
struct Reconciled {
    #[serde(default)]
    status: Status,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Status {
    last_handled_reconcile_at: String,
    conditions: Vec<Condition>,
}

impl Reconcile {
    pub async fn run(self, args: &KubeArgs, namespaces: &Namespaces) -> anyhow::Result<()> {
        let kube = args.connect().await?;
        let (resource, object) = self.object.find(&kube, namespaces).await?;
        ensure!(
            resource == ResourceType::of::<Source>()
                || delivery_id(&kube, &resource, &object.name).await?.is_some(),
            "only a Source, a Delivery or a Facade's instance can be reconciled"
        );
        let name = &object.name;
        let request = Timestamp::now().to_string();
        let mut patch = Steer::Reconcile(request.clone()).patch();
        if self.regenerate {
            ensure!(resource.kind != "Source", "a Source generates nothing; name a Delivery or an instance");
            patch["metadata"]["annotations"][annotation::REGENERATE_AT] = json!(request);
        }
        let patch = Patch::Merge(patch);
        kube.patch(&resource, name, patch).await.with_context(|| format!("cannot annotate {}", name.name))?;
        ensure_status(&kube, &resource)
            .await
            .context("the hub has been asked, but its answer will not show")?;
        let check = async |Reconciled { status }| {
            Ok(match readiness(&status.conditions) {
                _ if status.last_handled_reconcile_at != request => Err(UNREPORTED.into()),
                (Reason::Loading | Reason::Fetching | Reason::Rendering | Reason::Reading, message) => {
                    Err(message.into())
                }
                (Reason::Suspended, _) => bail!("{} is suspended; see `spokesync resume`", name.name),
                (
                    Reason::FetchFailed
                    | Reason::VerificationFailed
                    | Reason::RenderFailed
                    | Reason::LookupFailed
                    | Reason::InvalidSpec
                    | Reason::NotFound
                    | Reason::SourceNotFound
                    | Reason::NamespaceNotServed
                    | Reason::ExpanderUnavailable
                    | Reason::PackageNotFound
                    | Reason::PackageNotGranted,
                    message,
                ) => bail!("{message}"),
                (_, message) => Ok(message.to_owned()),
            })
        };
        let message = until(&kube, (&resource, name), None, self.timeout, check).await?;
        let done = if resource.kind == "Source" { "fetched" } else { "reconciled" };
        output::print(&format!("{} is {done}: {}\n", name.name, plain(&message)))
    }
}

#[derive(clap::Args)]
pub struct Suspension {
    /// A Source, a Delivery or a WorkloadCluster
    #[arg(value_name = "KIND/NAME")]
    object: Reference,
    /// Act on only this component of the Delivery
    #[arg(long, env = "SPOKESYNC_COMPONENT", value_name = "NAME")]
    component: Option<String>,
}

impl Suspension {
    pub async fn set(self, suspend: bool, args: &KubeArgs, namespaces: &Namespaces) -> anyhow::Result<()> {
        let kube = args.connect().await?;
        let (resource, object) = self.object.find(&kube, namespaces).await?;
        let kinds = [
            ResourceType::of::<Delivery>(),
            ResourceType::of::<Source>(),
            ResourceType::of::<WorkloadCluster>(),
        ];
        ensure!(kinds.contains(&resource), "only a Source, a Delivery or a WorkloadCluster can be suspended");
        let (patch, what) = match &self.component {
            None => (
                Patch::Merge(Steer::Suspend(suspend).patch()),
                format!("{} {}", resource.kind, object.name.name),
            ),
            Some(name) => {
                ensure!(resource == kinds[0], "only a Delivery has components");
                let components = object.decode::<Delivery>()?.spec.components;
                let Some(index) = components.iter().position(|component| component.name == *name) else {
                    return Err(unknown(
                        "component",
                        name,
                        components.iter().map(|component| &component.name),
                    ));
                };
                let place = format!("/spec/components/{index}");
                let steps = json!([
                    {"op": "test", "path": format!("{place}/name"), "value": name},
                    {"op": "add", "path": format!("{place}/suspend"), "value": suspend},
                ]);
                (Patch::Json(steps), format!("component {name} of {}", object.name.name))
            }
        };
        kube.patch(&resource, &object.name, patch).await.with_context(|| format!("cannot change {what}"))?;
        eprintln!("{} {what}.", if suspend { "Suspended" } else { "Resumed" });
        Ok(())
    }
}
