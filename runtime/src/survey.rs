//! What a daemon reports of itself, and of the cluster that it runs on.

use std::{convert::Infallible, env::consts, time::Duration};

use k8s_openapi::{api::core::v1::Node, apimachinery::pkg::version::Info};
use tokio::{sync::mpsc, time::sleep};

use crate::{ApiError, Backoff, Kube, ResourceType, View};

pub const INTERVAL: Duration = Duration::from_secs(60);

/// Facts about this program's installation that only the installer knows.
#[derive(Clone, Debug, Default, clap::Args)]
pub struct Packaging {
    /// The container image that this program runs in. Used only in reports
    #[arg(long = "own-image", env = "SPOKESYNC_OWN_IMAGE", default_value = "", hide_default_value = true)]
    pub image: String,
    /// The tool that installed this program, such as helm. Used only in reports
    #[arg(
        long,
        env = "SPOKESYNC_MANAGED_BY",
        default_value = "",
        hide_default_value = true,
        value_name = "TOOL"
    )]
    pub managed_by: String,
}

/// The platform of this program, as Kubernetes spells it.
pub fn platform() -> String {
    let architecture = match consts::ARCH {
        "x86_64" => "amd64",
        "aarch64" => "arm64",
        other => other,
    };
    format!("{}/{architecture}", consts::OS)
}

#[derive(Clone, Debug, PartialEq)]
pub struct Survey {
    pub server_version: String,
    pub platform: String,
    /// The number of nodes, or `None` if they may not be listed or the server has no such kind.
    pub nodes: Option<u32>,
}

/// Sends a survey at once, and then every minute, until the future is dropped.
pub async fn keep_surveying<T>(
    kube: Kube,
    results: mpsc::Sender<T>,
    wrap: impl Fn(Survey) -> T,
) -> Infallible {
    let mut backoff = Backoff::jittered(Duration::from_secs(1), INTERVAL);
    loop {
        match survey(&kube).await {
            Ok(survey) => {
                backoff.reset();
                let _ = results.send(wrap(survey)).await;
                sleep(INTERVAL).await;
            }
            Err(error) => {
                tracing::warn!(%error, "cannot read the cluster's version and nodes; retrying");
                sleep(backoff.next_delay()).await;
            }
        }
    }
}

pub async fn survey(kube: &Kube) -> Result<Survey, ApiError> {
    let version = kube.read("/version", "application/json").await?;
    let version: Info = serde_json::from_slice(&version).map_err(ApiError::unreadable)?;
    // One page is enough to count the nodes, because it says how many more there are.
    let first_page =
        kube.list(&ResourceType::of::<Node>(), "", View::Metadata, &[("limit", "1")], usize::MAX).await;
    let nodes = match first_page {
        Ok(page) => page.and_then(|page| page.total?.try_into().ok()),
        Err(error) if matches!(error.code(), Some(403 | 404)) => None,
        Err(error) => return Err(error),
    };
    Ok(Survey { server_version: version.git_version, platform: version.platform, nodes })
}
