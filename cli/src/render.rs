use anyhow::{bail, ensure};
use serde_json::{Value, json};
use spokesync_api::{Right, names::ClusterName};
use spokesync_hub::preview::{LiveRequest, NO_POLICY, Preview, Rendering};
use spokesync_hub_core::{model::OwnerId, view::key_of};
use spokesync_runtime::KubeArgs;

use crate::{
    inspect::{Route, terms},
    names::{Namespaces, Reference, check_cluster},
    output::{Format, no_effect, plain},
    owner::delivery_id,
};

#[derive(clap::Args)]
#[command(
    after_help = "A Secret is printed with its values, except with --live.\n\nExample:\n  spokesync render configmap/settings -n shop --cluster oslo"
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
    /// Have the hub render a Delivery, with its own credentials and programs, and with what the cluster says
    #[arg(long)]
    live: bool,
    #[command(flatten)]
    route: Route,
}

impl Render {
    pub async fn run(self, args: &KubeArgs, namespaces: &Namespaces) -> anyhow::Result<()> {
        let kube = args.connect().await?;
        let cluster = &self.cluster;
        let (resource, object) = self.object.find(&kube, namespaces).await?;
        let delivery = delivery_id(&kube, &resource, &object.name).await?;
        match &delivery {
            Some(id) if self.live => {
                let session =
                    self.route.open(&kube, namespaces, Right::Objects, terms(Some(cluster), None)?).await?;
                let request = LiveRequest::Render(OwnerId::Delivery(id.clone()).to_string());
                return self.print(session.preview(&request).await?);
            }
            None if self.live => {
                no_effect("--live", "only a Delivery's objects depend on what the cluster says")
            }
            _ => {}
        }
        let mut preview = Preview::load(&kube, &namespaces.hub, delivery.as_ref().map(|_| NO_POLICY)).await?;
        check_cluster(preview.view(), cluster)?;
        if let Some(id) = delivery {
            return self.print(preview.render(&id, cluster).await?);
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

    fn print(&self, Rendering { objects, notes }: Rendering) -> anyhow::Result<()> {
        notes.iter().for_each(|note| eprintln!("{}", plain(note)));
        self.format.print(&json!({"apiVersion": "v1", "kind": "List", "items": objects}))
    }
}
