use anyhow::{Context, ensure};
use serde_json::json;
use spokesync_api::{SignIn, SignInStatus};
use spokesync_hub::console::Link;
use spokesync_runtime::{KubeArgs, ResourceType};

use crate::{
    names::Namespaces,
    output::{self, plain},
    requests::{answer_to, create_in_any, who_am_i},
};

#[derive(clap::Args)]
#[command(
    after_help = "It needs the rights to create, list and watch SignIns, in the hub's namespace or in that of -n.\n\n\
                        Example:\n  xdg-open \"$(spokesync console)\""
)]
pub struct Console {
    /// Where you reach the console, such as the address of `kubectl port-forward` [default: the hub's --console-url]
    #[arg(long, env = "SPOKESYNC_CONSOLE_URL", value_name = "URL")]
    url: Option<String>,
}

impl Console {
    pub async fn run(self, args: &KubeArgs, namespaces: &Namespaces) -> anyhow::Result<()> {
        let kube = args.connect().await?;
        let user = who_am_i(&kube).await?;
        let resource = ResourceType::of::<SignIn>();
        let code = Link::new_code();
        let object = json!({
            "apiVersion": resource.api_version(), "kind": resource.kind, "metadata": {"name": Link::name_for(&code)}, "spec": user,
        });
        let created = create_in_any(&kube, &resource, &namespaces.homes(&kube), &object, "-n").await?;
        let SignInStatus { url, refusal } =
            answer_to(&kube, &resource, &created.name).await.context("cannot learn where the console is")?;
        ensure!(refusal.is_empty(), "{refusal}");
        let link = Link { namespace: created.name.namespace, code };
        eprintln!("This link signs you in as {}. It works once, within ten minutes.", plain(&user.username));
        output::print(&format!("{}\n", plain(&link.at(&self.url.unwrap_or(url)))))
    }
}
