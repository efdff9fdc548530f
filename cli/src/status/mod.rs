mod deliveries;
mod feeds;
mod overview;

use std::{
    collections::BTreeMap,
    io::{IsTerminal, Write, stdout},
    time::Duration,
};

use anyhow::bail;
use jiff::Timestamp;
use k8s_openapi::api::coordination::v1::Lease;
use spokesync_api::{
    Binding, BindingPolicy, Delivery, Facade, Package, Source, TenantGrant, WorkloadCluster, names::HUB_LEASE,
};
use spokesync_runtime::{Kube, KubeArgs, Name, ResourceType, watch::Query};

use self::{
    feeds::Feeds,
    overview::{Overview, Records, is_held},
};
use crate::output::Output;

const REDRAW: Duration = Duration::from_millis(500);
const CLEAR_SCREEN: &[u8] = b"\x1b[H\x1b[2J";

#[derive(clap::Args)]
pub struct Status {
    /// Show it again whenever it changes
    #[arg(long, short, env = "SPOKESYNC_WATCH")]
    watch: bool,
    #[command(flatten)]
    output: Output,
}

/// For commands that show stored status. Not all who may see that may see the hub's Lease.
pub async fn warn_without_hub(kube: &Kube, namespace: &str) {
    let Ok(lease) = kube.get(&ResourceType::of::<Lease>(), &Name::new(namespace, HUB_LEASE)).await else {
        return;
    };
    if !lease.and_then(|lease| lease.decode().ok()).is_some_and(|lease| is_held(&lease, Timestamp::now())) {
        eprintln!("No hub is running in namespace {namespace}, so states are as they were last written.");
    }
}

impl Status {
    pub async fn run(self, args: &KubeArgs) -> anyhow::Result<()> {
        let kube = args.connect().await?;
        let mut feeds = Feeds::new(kube);
        let [clusters, policies, bindings, sources, packages, deliveries, facades, grants] = [
            ResourceType::of::<WorkloadCluster>(),
            ResourceType::of::<BindingPolicy>(),
            ResourceType::of::<Binding>(),
            ResourceType::of::<Source>(),
            ResourceType::of::<Package>(),
            ResourceType::of::<Delivery>(),
            ResourceType::of::<Facade>(),
            ResourceType::of::<TenantGrant>(),
        ]
        .map(|resource| feeds.follow(Query::all(resource)));
        feeds.load().await;
        if let Some(error) = feeds.mirrors.iter().find_map(|mirror| mirror.error.as_ref()) {
            bail!("cannot read the fleet: {error}; check --kubeconfig, and that a hub has run there");
        }
        // Not all who may see the fleet may see the hub's Lease.
        let lease =
            feeds.follow(Query::one(ResourceType::of::<Lease>(), &Name::new(&args.namespace, HUB_LEASE)));

        let (mut shown, mut instances) = (None, BTreeMap::new());
        loop {
            let all: Vec<Facade> = feeds.mirrors[facades].decode();
            for Facade { spec, .. } in
                all.iter().filter(|own| own.status.as_ref().is_some_and(|own| own.instances > 0))
            {
                let kind =
                    ResourceType::new(&spec.group, &spec.version, &spec.names.kind, &spec.names.plural);
                instances.entry(kind.clone()).or_insert_with(|| feeds.follow(Query::all(kind)));
            }
            feeds.load().await;
            let mirrors = &feeds.mirrors;
            let records = Records {
                namespace: args.namespace.clone(),
                clusters: mirrors[clusters].decode(),
                policies: mirrors[policies].decode(),
                bindings: mirrors[bindings].decode(),
                suppliers: [sources, packages, facades, grants]
                    .iter()
                    .flat_map(|feed| mirrors[*feed].decode())
                    .collect(),
                deliveries: [&deliveries]
                    .into_iter()
                    .chain(instances.values())
                    .flat_map(|feed| mirrors[*feed].decode())
                    .collect(),
                lease: mirrors[lease].is_listed.then(|| mirrors[lease].decode().pop().unwrap_or_default()),
                outage: mirrors[clusters].error.clone(),
            };
            let overview = Overview::new(records, Timestamp::now());
            let state = Some(serde_json::to_string(&overview)?);
            if state != shown {
                self.show(&overview, shown.is_none())?;
                shown = state;
            }
            if !self.watch {
                return Ok(());
            }
            feeds.run_for(REDRAW).await;
        }
    }

    fn show(&self, overview: &Overview, is_first: bool) -> anyhow::Result<()> {
        if self.watch && self.output.format.is_none() && stdout().is_terminal() {
            stdout().write_all(CLEAR_SCREEN)?;
            // What scrolled off would be the problems.
            let ((rows, columns), text) = (console::Term::stdout().size(), overview.to_string());
            let lines = text.lines().take(usize::from(rows).saturating_sub(1));
            return crate::output::print(&String::from_iter(
                lines.map(|line| console::truncate_str(line, columns.into(), "…") + "\n"),
            ));
        } else if !is_first && !matches!(self.output.format, Some(crate::output::Format::Json)) {
            stdout().write_all(b"---\n")?;
        }
        self.output.print(overview)
    }
}
