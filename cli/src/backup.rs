use std::{
    fs::File,
    io::{self, IsTerminal},
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, ensure};
use jiff::Timestamp;
use k8s_openapi::api::{
    coordination::v1::Lease,
    core::v1::{ConfigMap, Secret},
};
use spokesync_api::{WorkloadCluster, names::HUB_LEASE};
use spokesync_hub::{
    install,
    join::{Authority, CA_SECRET},
};
use spokesync_runtime::{
    Kube, KubeArgs, Name, RawObject, ResourceType,
    lease::{LEASE_DURATION, holder},
};
use tempfile::NamedTempFile;
use tokio::time::{Instant, sleep};

use crate::{
    archive::{self, file::Contents},
    output::count,
};

#[derive(clap::Args)]
#[command(
    after_help = "The file holds the CA's key and the selected Secrets, unencrypted.\n\nExample:\n  spokesync backup fleet.backup"
)]
pub struct Backup {
    /// The file to write, or - for stdout
    file: PathBuf,
}

#[derive(clap::Args)]
pub struct Restore {
    /// A file that `spokesync backup` wrote, or - for stdin
    file: PathBuf,
}

impl Backup {
    pub async fn run(self, args: &KubeArgs) -> anyhow::Result<()> {
        let is_piped = self.file == Path::new("-");
        ensure!(
            !is_piped || !io::stdout().is_terminal(),
            "a backup is not printed on a terminal; name a file"
        );
        let kube = args.connect().await?;
        let name = Name::new(&args.namespace, CA_SECRET);
        let secret = kube.get(&ResourceType::of::<Secret>(), &name).await.context("cannot read the CA")?;
        let secret = secret
            .with_context(|| format!("there is no Secret {name}; check --kubeconfig and --namespace"))?;
        Authority::from_secret(&secret)?;
        let authority = secret.decode()?;

        let mut items = archive::clusters(&kube).await?;
        let clusters = count(items.len(), "cluster");
        items.extend(archive::workload(&kube, &args.namespace).await?);
        items.extend(archive::deliveries(&kube, &args.namespace).await?);
        for resource in [ResourceType::of::<ConfigMap>(), ResourceType::of::<Secret>()] {
            items.extend(archive::properties(&kube, resource).await?);
        }
        let contents =
            Contents { created: Timestamp::now(), authority, items: archive::without_repeats(items)? };
        let written = if is_piped {
            archive::file::write(&contents, io::stdout())
        } else {
            save(&contents, &self.file)
        };
        written.with_context(|| format!("cannot write {}", self.file.display()))?;
        eprintln!("Saved the CA and {}, with {clusters}.", count(contents.items.len(), "object"));
        Ok(())
    }
}

/// Writes the backup through a temporary file. Only its owner can read that file, and an earlier backup stays intact
/// until the new backup is complete.
fn save(contents: &Contents, path: &Path) -> io::Result<()> {
    if path.metadata().is_ok_and(|existing| !existing.is_file()) {
        return Err(io::Error::other("it is not a regular file; use - for stdout"));
    }
    let file = NamedTempFile::new_in(std::path::absolute(path)?.parent().unwrap_or(Path::new("/")))?;
    archive::file::write(contents, &file)?;
    file.as_file().sync_all()?;
    Ok(file.persist(path).map(drop)?)
}

impl Restore {
    pub async fn run(self, args: &KubeArgs) -> anyhow::Result<()> {
        let (contents, authority) =
            self.open().with_context(|| format!("cannot use {}", self.file.display()))?;
        let kube = args.connect().await?;
        let namespace = &args.namespace;
        ensure!(
            !hub_runs(&kube, namespace).await?,
            "a hub is running in namespace {namespace}; stop it first"
        );
        let present = kube.get(&ResourceType::of::<Secret>(), &Name::new(namespace, CA_SECRET)).await?;
        let present = present.as_ref().map(Authority::from_secret).transpose();
        let present =
            present.context("the CA that is here cannot be read; to replace it, delete it first")?;
        let has_authority = present.map(|ca| ca.hub_id() == authority.hub_id());
        if has_authority == Some(false) {
            ensure!(
                !has_other_fleet(&kube, &contents).await?,
                "this is the hub of another fleet, whose clusters would be locked out; check --kubeconfig"
            );
        }

        install(&kube, namespace).await.context("cannot install the CRDs and namespaces")?;
        archive::plant(&kube, &contents.items, archive::OnFailure::Stop).await?;
        // The CA is written last, so that agents refuse a hub that starts on half a restore. If this fleet's CA is
        // already there it is kept, as it may have been rotated since the backup.
        if has_authority != Some(true) {
            authority.store(&kube, namespace).await.context("cannot write the CA")?;
        }
        eprintln!("Restored the backup of {:.0}. Start the hub where agents can reach it.", contents.created);
        Ok(())
    }

    fn open(&self) -> anyhow::Result<(Contents, Authority)> {
        let contents = if self.file == Path::new("-") {
            archive::file::read(io::stdin())?
        } else {
            archive::file::read(File::open(&self.file)?)?
        };
        contents.items.iter().try_for_each(|item| item.head().map(drop))?;
        let secret = RawObject::parse(contents.authority.get().to_owned())
            .ok()
            .context("it has no CA, so it is damaged; use another copy of it")?;
        Ok((contents, Authority::from_secret(&secret)?))
    }
}

/// Whether a hub is running. This looks for a renewal of the Lease instead of reading its timestamps, as clocks may
/// differ.
async fn hub_runs(kube: &Kube, namespace: &str) -> anyhow::Result<bool> {
    let read = async || {
        let lease = kube.get(&ResourceType::of::<Lease>(), &Name::new(namespace, HUB_LEASE)).await;
        let lease =
            lease.context("cannot read the hub's Lease")?.and_then(|lease| lease.decode::<Lease>().ok());
        anyhow::Ok(lease.filter(|lease| holder(lease).is_some()))
    };
    let first = read().await?;
    let started = Instant::now();
    // The wait is longer than the Lease lasts, because a standby takes over from a dead leader only when the Lease has
    // expired.
    while first.is_some() && started.elapsed() < LEASE_DURATION + Duration::from_secs(1) {
        sleep(Duration::from_millis(250)).await;
        match read().await? {
            now if now == first => {}
            now => return Ok(now.is_some()),
        }
    }
    Ok(false)
}

/// Whether some cluster has joined this hub with a join ID that the backup does not have.
async fn has_other_fleet(kube: &Kube, contents: &Contents) -> anyhow::Result<bool> {
    let join_ids = |items: &[archive::Item]| {
        let clusters = items.iter().filter(|item| item.resource == ResourceType::of::<WorkloadCluster>());
        let identities =
            clusters.filter_map(|item| item.head().ok()?.decode::<WorkloadCluster>().ok()?.spec.identity);
        std::collections::BTreeSet::from_iter(identities.map(|identity| identity.join_id))
    };
    Ok(!join_ids(&archive::clusters(kube).await?).is_subset(&join_ids(&contents.items)))
}
