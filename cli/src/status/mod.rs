mod deliveries;
mod feeds;
mod overview;

use std::{
    collections::BTreeMap,
    io::{IsTerminal, Write, stdout},
    time::Duration,
};

use anyhow::{bail, ensure};
use jiff::Timestamp;
use k8s_openapi::api::coordination::v1::Lease;
use spokesync_api::{
    Binding, BindingPolicy, CustomTransform, Delivery, Facade, Package, Source, StatusCollector, TenantGrant,
    WorkloadCluster,
};
use spokesync_runtime::{KubeArgs, ResourceType, watch::Query};

pub use self::overview::Checked;
use self::{
    feeds::Feeds,
    overview::{Overview, Records},
};
use crate::{
    lease::find_lease,
    names::{NO_HUB, Namespaces},
    output::Output,
};

const REDRAW: Duration = Duration::from_millis(500);
const CLEAR_SCREEN: &[u8] = b"\x1b[H\x1b[2J";

#[derive(clap::Args)]
pub struct Status {
    /// Show the status again whenever it changes
    #[arg(long, short, env = "SPOKESYNC_WATCH")]
    watch: bool,
    #[command(flatten)]
    output: Output,
}

impl Status {
    pub async fn run(self, args: &KubeArgs, namespaces: &Namespaces) -> anyhow::Result<()> {
        let kube = args.connect().await?;
        let lease = find_lease(&kube, &namespaces.hub).await.map(|(name, _)| name);
        let namespace = lease.as_ref().map_or(&namespaces.hub, |lease| &lease.namespace).clone();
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
            ensure!(!error.is_not_found(), NO_HUB);
            bail!("cannot read the fleet: {error}; check --kubeconfig and --context");
        }
        let lease = lease.map(|name| feeds.follow(Query::one(ResourceType::of::<Lease>(), &name)));
        let checked = [ResourceType::of::<CustomTransform>(), ResourceType::of::<StatusCollector>()]
            .map(|resource| feeds.follow(Query::all(resource)));

        let mut shown = None;
        let mut instances = BTreeMap::new();
        loop {
            for Facade { spec, status, .. } in feeds.mirrors[facades].decode::<Facade>() {
                let has_instances = status.is_some_and(|status| status.instances > 0);
                if !has_instances {
                    continue;
                }
                let kind =
                    ResourceType::new(&spec.group, &spec.version, &spec.names.kind, &spec.names.plural);
                instances.entry(kind.clone()).or_insert_with(|| feeds.follow(Query::all(kind)));
            }
            feeds.load().await;
            let mirrors = &feeds.mirrors;
            let lease_mirror = lease.map(|feed| &mirrors[feed]).filter(|mirror| mirror.is_listed);
            let supplier_feeds = [sources, packages, facades, grants];
            let delivery_feeds = [&deliveries].into_iter().chain(instances.values());
            let records = Records {
                namespace: namespace.clone(),
                checked: checked.iter().flat_map(|feed| mirrors[*feed].decode()).collect(),
                unreadable: (checked.iter().chain(instances.values()))
                    .filter_map(|feed| Some(mirrors[*feed].error.as_ref()?.to_string()))
                    .collect(),
                clusters: mirrors[clusters].decode(),
                policies: mirrors[policies].decode(),
                bindings: mirrors[bindings].decode(),
                suppliers: supplier_feeds.iter().flat_map(|feed| mirrors[*feed].decode()).collect(),
                deliveries: delivery_feeds.flat_map(|feed| mirrors[*feed].decode()).collect(),
                lease: lease_mirror.map(|mirror| mirror.decode().pop().unwrap_or_default()),
                outage: mirrors[clusters].error.as_ref().map(ToString::to_string),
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
            // The text is cut to fit the screen, because the problems are at the top and would scroll off.
            let (rows, columns) = console::Term::stdout().size();
            let text = overview.to_string();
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
