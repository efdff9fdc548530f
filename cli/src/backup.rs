use std::{
    fs::File,
    io::{self, IsTerminal, Read},
    num::NonZeroUsize,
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
    Kube, KubeArgs, Name, RawObject, ResourceType, count,
    lease::{LEASE_DURATION, holder},
};
use tempfile::NamedTempFile;
use tokio::time::{Instant, sleep};

use crate::{
    archive::{
        self,
        bucket::Bucket,
        encryption::{self, Recipient},
        file::{self, Contents},
    },
    output,
};

#[derive(clap::Args)]
#[command(
    after_help = "A backup holds the CA's key and the selected Secrets. It is not encrypted unless you give --age-recipient.\n\n\
                  Examples:\n  spokesync backup fleet.backup\n  spokesync backup s3://backups/fleet --age-recipient age1..."
)]
pub struct Backup {
    /// The file to write, - for stdout, or a folder in a bucket as s3://BUCKET/FOLDER
    #[arg(value_name = "DESTINATION")]
    file: PathBuf,
    /// Encrypt the backup to this public age key. May be repeated, or list several with commas. A bucket needs one
    #[arg(long = "age-recipient", env = "SPOKESYNC_AGE_RECIPIENT", hide_env_values = true)]
    #[arg(value_name = "KEY", value_delimiter = ',')]
    recipients: Vec<String>,
    /// How many of this hub's backups stay in the bucket's folder. Older ones are deleted [default: all]
    #[arg(long, env = "SPOKESYNC_KEEP", value_name = "BACKUPS")]
    keep: Option<NonZeroUsize>,
    /// Take no backup, and list those in the bucket's folder, the newest first
    #[arg(long)]
    list: bool,
}

#[derive(clap::Args)]
pub struct Restore {
    /// A file that `spokesync backup` wrote, - for stdin, or the s3:// URL of one backup
    #[arg(value_name = "BACKUP")]
    file: PathBuf,
    /// The file with the private age key, for an encrypted backup
    #[arg(
        long = "age-identity",
        env = "SPOKESYNC_AGE_IDENTITY",
        hide_env_values = true,
        value_name = "FILE"
    )]
    identities: Option<PathBuf>,
}

impl Backup {
    pub async fn run(self, args: &KubeArgs) -> anyhow::Result<()> {
        let bucket = Bucket::open(&self.file)?;
        if self.list {
            let history = bucket.context("--list needs a bucket, as s3://BUCKET/FOLDER")?.history().await;
            let urls = history.with_context(|| format!("cannot list {}", self.file.display()))?;
            return output::print(&String::from_iter(urls.into_iter().map(|url| url + "\n")));
        }
        let recipients = encryption::parse_recipients(&self.recipients)?;
        let is_piped = self.file == Path::new("-");
        ensure!(
            !is_piped || !io::stdout().is_terminal(),
            "a backup is not printed on a terminal; name a file"
        );
        ensure!(
            bucket.is_none() || !recipients.is_empty(),
            "a backup holds the CA's key, so it goes to a bucket only when encrypted; give --age-recipient"
        );
        if bucket.is_none() && self.keep.is_some() {
            output::no_effect("--keep", "only a bucket keeps a history");
        }

        let kube = args.connect().await?;
        let name = Name::new(&args.namespace, CA_SECRET);
        let secret = kube.get(&ResourceType::of::<Secret>(), &name).await.context("cannot read the CA")?;
        let secret = secret
            .with_context(|| format!("there is no Secret {name}; check --kubeconfig and --namespace"))?;
        let hub_id = Authority::from_secret(&secret)?.hub_id().to_owned();
        let authority = secret.decode()?;

        let mut items = archive::clusters(&kube).await?;
        let clusters = count(items.len(), "cluster");
        items.extend(archive::workload(&kube, &args.namespace).await?);
        items.extend(archive::deliveries(&kube, &args.namespace).await?);
        items.extend(archive::revisions(&kube, &args.namespace).await?);
        for resource in [ResourceType::of::<ConfigMap>(), ResourceType::of::<Secret>()] {
            items.extend(archive::properties(&kube, resource).await?);
        }
        let contents =
            Contents { created: Timestamp::now(), authority, items: archive::without_repeats(items)? };
        let write = async {
            if let Some(bucket) = bucket {
                let mut encrypted = Vec::new();
                encryption::write(&contents, &recipients, &mut encrypted)?;
                let keep = self.keep.map_or(usize::MAX, NonZeroUsize::get);
                output::print(&(bucket.add(encrypted, contents.created, &hub_id, keep).await? + "\n"))
            } else if is_piped {
                encryption::write(&contents, &recipients, io::stdout())
            } else {
                save(&contents, &recipients, &self.file)
            }
        };
        write.await.with_context(|| format!("cannot write {}", self.file.display()))?;
        eprintln!("Saved the CA and {}, with {clusters}.", count(contents.items.len(), "object"));
        Ok(())
    }
}

/// Writes the backup through a temporary file. Only its owner can read that file, and an earlier backup stays intact
/// until the new backup is complete.
fn save(contents: &Contents, recipients: &[Recipient], path: &Path) -> anyhow::Result<()> {
    ensure!(
        !path.metadata().is_ok_and(|existing| !existing.is_file()),
        "it is not a regular file; use - for stdout"
    );
    // A slip of the hand must not replace the private key that lies beside the backups.
    if let Ok(existing) = File::open(path) {
        let mut start = Vec::new();
        existing.take(32).read_to_end(&mut start)?;
        ensure!(
            start.is_empty() || start.starts_with(file::MAGIC) || start.starts_with(encryption::MAGIC),
            "it exists, and is not a backup; name another file, or delete that one first"
        );
    }
    let file = NamedTempFile::new_in(std::path::absolute(path)?.parent().unwrap_or(Path::new("/")))?;
    encryption::write(contents, recipients, &file)?;
    file.as_file().sync_all()?;
    Ok(file.persist(path).map(drop)?)
}

impl Restore {
    pub async fn run(self, args: &KubeArgs) -> anyhow::Result<()> {
        let (contents, authority) =
            self.open().await.with_context(|| format!("cannot use {}", self.file.display()))?;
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

    async fn open(&self) -> anyhow::Result<(Contents, Authority)> {
        let identities = self.identities.as_deref();
        let contents = if let Some(bucket) = Bucket::open(&self.file)? {
            encryption::read(&bucket.read().await?[..], identities)?
        } else if self.file == Path::new("-") {
            encryption::read(io::stdin(), identities)?
        } else {
            encryption::read(File::open(&self.file)?, identities)?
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
