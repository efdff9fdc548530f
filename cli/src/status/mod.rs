mod deliveries;
mod overview;

use std::{
    collections::BTreeMap,
    io::{IsTerminal, Write, stdout},
    time::Duration,
};

use anyhow::bail;
use futures::FutureExt;
use jiff::Timestamp;
use k8s_openapi::api::coordination::v1::Lease;
use serde::de::DeserializeOwned;
use spokesync_api::{Binding, BindingPolicy, Delivery, Package, Source, WorkloadCluster, names::HUB_LEASE};
use spokesync_runtime::{
    Kube, KubeArgs, Name, RawObject, ResourceType,
    watch::{Query, WatchEvent, follow},
};
use tokio::{sync::mpsc, task::JoinSet, time::sleep};

use self::overview::{Overview, Records, is_held};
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

#[derive(Default)]
struct Mirror {
    objects: BTreeMap<Name, RawObject>,
    is_listed: bool,
    error: Option<String>,
}

impl Mirror {
    fn observe(&mut self, event: WatchEvent) {
        match event {
            WatchEvent::Present(object) => drop(self.objects.insert(object.name.clone(), object)),
            WatchEvent::Deleted(object) => drop(self.objects.remove(&object.name)),
            WatchEvent::Listed { names, .. } => {
                self.objects.retain(|name, _| names.contains(name));
                (self.is_listed, self.error) = (true, None);
            }
            WatchEvent::Resumed => self.error = None,
            WatchEvent::Failed(error) => self.error = Some(error.to_string()),
        }
    }

    fn decode<T: DeserializeOwned>(&self) -> Vec<T> {
        self.objects.values().filter_map(|object| object.decode().ok()).collect()
    }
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
        let queries = [
            Query::all(ResourceType::of::<WorkloadCluster>()),
            Query::all(ResourceType::of::<BindingPolicy>()),
            Query::all(ResourceType::of::<Binding>()),
            Query::all(ResourceType::of::<Source>()),
            Query::all(ResourceType::of::<Package>()),
            Query::all(ResourceType::of::<Delivery>()),
            Query::one(ResourceType::of::<Lease>(), &Name::new(&args.namespace, HUB_LEASE)),
        ];
        let ((sender, mut events), mut watches) = (mpsc::channel(32), JoinSet::new());
        for (index, query) in queries.into_iter().enumerate() {
            watches.spawn(follow(kube.clone(), query, sender.clone(), move |event| (index, event)).map(drop));
        }
        let mut mirrors: [Mirror; 7] = Default::default();
        while mirrors.iter().any(|mirror| !mirror.is_listed && mirror.error.is_none())
            && let Some((index, event)) = events.recv().await
        {
            mirrors[index].observe(event);
        }
        // Not all who may see the fleet may see the hub's Lease.
        if let Some(error) = mirrors[..6].iter().find_map(|mirror| mirror.error.as_ref()) {
            bail!("cannot read the fleet: {error}; check --kubeconfig, and that a hub has run there");
        }

        let mut shown = None;
        loop {
            let [clusters, policies, bindings, sources, packages, deliveries, lease] = &mirrors;
            let records = Records {
                clusters: clusters.decode(),
                policies: policies.decode(),
                bindings: bindings.decode(),
                sources: sources.decode(),
                packages: packages.decode(),
                deliveries: deliveries.decode(),
                lease: lease.is_listed.then(|| lease.decode().pop().unwrap_or_default()),
                outage: clusters.error.clone(),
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
            let mut pause = std::pin::pin!(sleep(REDRAW));
            while let Some((index, event)) =
                tokio::select! { event = events.recv() => event, () = &mut pause => None }
            {
                mirrors[index].observe(event);
            }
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
