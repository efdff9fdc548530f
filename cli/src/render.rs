use anyhow::{bail, ensure};
use serde_json::Value;
use spokesync_api::names::ClusterName;
use spokesync_hub::Preview;
use spokesync_hub_core::{model::OwnerId, view::key_of};
use spokesync_runtime::KubeArgs;

use crate::{
    delivery::{self, NO_POLICY},
    names::{Namespaces, Reference, check_cluster},
    output::Format,
};

#[derive(clap::Args)]
#[command(
    after_help = "A Secret is printed with its values.\n\nExample:\n  spokesync render configmap/settings -n shop --cluster oslo"
)]
pub struct Render {
    /// An object on the hub, a Delivery, or an instance of a Facade
    #[arg(value_name = "KIND/NAME")]
    object: Reference,
    /// The cluster to render it for
    #[arg(long, env = "SPOKESYNC_CLUSTER", value_name = "NAME")]
    cluster: ClusterName,
    /// The output format
    #[arg(long = "output", short = 'o', env = "SPOKESYNC_OUTPUT", default_value = "yaml")]
    format: Format,
}

impl Render {
    pub async fn run(self, args: &KubeArgs, namespaces: &Namespaces) -> anyhow::Result<()> {
        let kube = args.connect().await?;
        let cluster = &self.cluster;
        let (resource, object) = self.object.find(&kube, namespaces).await?;
        let owner = delivery::delivery_id(&kube, &resource, &object.name).await?;
        let preview = Preview::load(&kube, &namespaces.hub, owner.as_ref().map(|_| NO_POLICY)).await?;
        check_cluster(preview.view(), cluster)?;
        if let Some(key) = owner {
            return delivery::render::run(preview, (&key, &object.name), cluster, self.format).await;
        }
        let view = preview.view();
        let key = key_of(&resource, &object);
        let desired = view.desired_state(cluster);
        if let Some(clause) = desired.values().find_map(|directive| directive.unit.as_ref()?.get(&key)) {
            return self.format.print(&serde_json::from_slice::<Value>(clause.manifest.json())?);
        }
        let holders = desired.iter().filter(|(_, directive)| directive.reserved.objects.contains(&key));
        let errors = Vec::from_iter(
            holders.filter_map(|(id, _)| OwnerId::of_unit(id)).flat_map(|owner| view.errors(&owner)),
        );
        ensure!(errors.is_empty(), "{key} cannot be sent to {cluster} at present: {}", errors.join("; "));
        bail!("{key} does not go to {cluster}; `spokesync explain` says why")
    }
}
