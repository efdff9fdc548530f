//! A history of backups in an S3 bucket.

use std::{env, time::Duration};

use anyhow::{Context, ensure};
use jiff::{Timestamp, civil::DateTime};
use object_store::{
    ClientConfigKey, ObjectStore, ObjectStoreExt, RetryConfig,
    aws::{AmazonS3, AmazonS3Builder, AmazonS3ConfigKey},
    path::Path,
};
use spokesync_render::fetch::{AWS_IDENTITIES, explain_bucket_error};

const SCHEME: &str = "s3://";
const TIME_FORMAT: &str = "%Y%m%dT%H%M%SZ";
const ENDING: &str = ".backup.age";
/// How much of a hub's ID stands in the names of its backups.
const HUB_ID_LENGTH: usize = 8;

/// A bucket, with a path in it: a folder of backups, or one backup.
pub struct Bucket {
    store: AmazonS3,
    name: String,
    path: Path,
}

impl Bucket {
    /// Returns `None` if `place` is no `s3://` URL. The settings are the usual `AWS_*` variables.
    pub fn open(place: &std::path::Path) -> anyhow::Result<Option<Self>> {
        let Some(rest) = place.to_str().and_then(|text| text.strip_prefix(SCHEME)) else { return Ok(None) };
        let (name, path) = rest.split_once('/').unwrap_or((rest, ""));
        ensure!(!name.is_empty(), "a bucket is written s3://BUCKET/FOLDER");
        // The library would otherwise ask the machine's metadata service.
        ensure!(
            AWS_IDENTITIES.iter().any(|variable| env::var_os(variable).is_some()),
            "there is no login for the bucket; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or give the pod an AWS identity"
        );
        let retries =
            RetryConfig { max_retries: 3, retry_timeout: Duration::from_secs(60), ..RetryConfig::default() };
        let builder = AmazonS3Builder::from_env()
            .with_bucket_name(name)
            .with_retry(retries)
            .with_config(AmazonS3ConfigKey::Client(ClientConfigKey::Timeout), "15m");
        let path = Path::parse(path).context("the bucket's folder")?;
        Ok(Some(Self { store: builder.build()?, name: name.into(), path }))
    }

    fn url(&self, path: &Path) -> String {
        format!("{SCHEME}{}/{path}", self.name)
    }

    /// Adds a backup to the folder, and returns its URL. Then it deletes this hub's oldest backups beyond `keep`.
    pub async fn add(
        &self,
        backup: Vec<u8>,
        created: Timestamp,
        hub_id: &str,
        keep: usize,
    ) -> anyhow::Result<String> {
        let name = format!("{}-{hub_id:.HUB_ID_LENGTH$}{ENDING}", created.strftime(TIME_FORMAT));
        let path = self.path.clone().join(name.as_str());
        self.store.put(&path, backup.into()).await.map_err(explain_bucket_error)?;

        let prune = async {
            for old in outdated(self.backups().await?, &path, keep) {
                self.store.delete(&old).await.map_err(explain_bucket_error)?;
            }
            anyhow::Ok(())
        };
        let url = self.url(&path);
        prune.await.with_context(|| format!("{url} is saved, but older backups cannot be deleted"))?;
        Ok(url)
    }

    /// The URLs of the backups in the folder, the newest first.
    pub async fn history(&self) -> anyhow::Result<Vec<String>> {
        Ok(self.backups().await?.iter().map(|path| self.url(path)).collect())
    }

    async fn backups(&self) -> anyhow::Result<Vec<Path>> {
        let listing = self.store.list_with_delimiter(Some(&self.path)).await.map_err(explain_bucket_error)?;
        let paths = listing.objects.into_iter().map(|object| object.location);
        let mut backups = Vec::from_iter(paths.filter(|path| hub_of(path).is_some()));
        backups.sort_by(|one, other| other.cmp(one));
        Ok(backups)
    }

    pub async fn read(&self) -> anyhow::Result<Vec<u8>> {
        ensure!(
            self.path.as_ref().ends_with(ENDING),
            "it is not one backup; `spokesync backup --list {}` names those in a folder",
            self.url(&self.path)
        );
        let object = self.store.get(&self.path).await.map_err(explain_bucket_error)?;
        Ok(object.bytes().await.map_err(explain_bucket_error)?.into())
    }
}

/// The hub whose backup this is. Returns `None` for an object that `Bucket::add` has not named.
fn hub_of(path: &Path) -> Option<&str> {
    let (time, hub) = path.filename()?.strip_suffix(ENDING)?.split_once('-')?;
    (hub.len() == HUB_ID_LENGTH && DateTime::strptime(TIME_FORMAT, time).is_ok()).then_some(hub)
}

/// Those of `backups`, which come newest first, that are to go now that `added` is there. Another hub's backups never
/// do, so a hub that was installed anew and is still empty cannot crowd out the backups of the fleet.
fn outdated(backups: Vec<Path>, added: &Path, keep: usize) -> impl Iterator<Item = Path> {
    let earlier = backups.into_iter().filter(move |path| path != added && hub_of(path) == hub_of(added));
    earlier.skip(keep.saturating_sub(1))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_older_backups_of_the_same_hub_go_and_never_the_new_one() {
        let paths = [
            "a/20990101T000000Z-aaaaaaaa.backup.age",
            "a/20260104T000000Z-aaaaaaaa.backup.age",
            "a/20260103T000000Z-bbbbbbbb.backup.age",
            "a/20260102T000000Z-aaaaaaaa.backup.age",
            "a/keepme-aaaaaaaa.backup.age",
        ]
        .map(Path::from);
        let gone = |keep| Vec::from_iter(outdated(paths.to_vec(), &paths[1], keep));
        assert_eq!(gone(1), [paths[0].clone(), paths[3].clone()]);
        assert_eq!(gone(2), [paths[3].clone()]);
        assert_eq!(gone(3), []);
    }
}
