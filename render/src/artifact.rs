use std::{
    collections::BTreeSet,
    fs,
    ops::Bound,
    path::{Path, PathBuf},
};

use anyhow::{Context, bail, ensure};
use spokesync_proto::Digest;
use tempfile::TempDir;

use crate::yaml::MAX_FILE_BYTES;

/// Plain files in a folder, which goes with it. Paths are relative, with `/` between their parts; that
/// of the folder itself is empty.
#[derive(Debug)]
pub struct Artifact {
    pub(crate) folder: TempDir,
    pub(crate) files: BTreeSet<String>,
    /// Links that lead to nothing inside.
    pub(crate) dropped: BTreeSet<String>,
    pub digest: Digest,
    pub size: u64,
}

/// Where `path` leads from the folder `base`. `None` if that is outside.
pub fn resolve(base: &str, path: &str) -> Option<String> {
    let mut parts = Vec::new();
    for part in base.split('/').chain(path.split('/')) {
        match part {
            "" | "." => {}
            ".." => drop(parts.pop()?),
            name => parts.push(name),
        }
    }
    (!path.starts_with('/')).then(|| parts.join("/"))
}

pub fn parent(path: &str) -> &str {
    path.rsplit_once('/').map_or("", |(parent, _)| parent)
}

/// What stands before the paths in this folder.
pub fn prefix(folder: &str) -> String {
    if folder.is_empty() { String::new() } else { format!("{folder}/") }
}

pub(crate) fn under<'a>(
    paths: &'a BTreeSet<String>,
    folder: &str,
) -> impl Iterator<Item = &'a str> + use<'a> {
    let prefix = prefix(folder);
    let from = paths.range::<str, _>((Bound::Included(prefix.as_str()), Bound::Unbounded));
    from.map(String::as_str).take_while(move |path| path.starts_with(&prefix))
}

impl Artifact {
    pub(crate) fn root(&self) -> &Path {
        self.folder.path()
    }

    pub(crate) fn on_disk(&self, path: &str) -> PathBuf {
        self.root().join(path)
    }

    pub(crate) fn is_file(&self, path: &str) -> bool {
        self.files.contains(path)
    }

    /// The file or folder that `path` names from `base`.
    pub(crate) fn find(&self, base: &str, path: &str) -> anyhow::Result<String> {
        let found = resolve(base, path).with_context(|| format!("{path} is outside the Source"))?;
        let mut way =
            std::iter::successors(Some(found.as_str()), |path| (!path.is_empty()).then(|| parent(path)));
        way.try_for_each(|path| self.refuse_dropped(path))?;
        let exists = found.is_empty() || self.is_file(&found) || under(&self.files, &found).next().is_some();
        ensure!(exists, "there is no {found} in the Source, or it is ignored");
        Ok(found)
    }

    fn refuse_dropped(&self, path: &str) -> anyhow::Result<()> {
        if self.dropped.contains(path) {
            bail!("{path} is a link that leads outside the Source, or nowhere");
        }
        Ok(())
    }

    /// Leaving out what a dropped link might have led to would have it deleted from clusters.
    pub(crate) fn files_under(
        &self,
        folder: &str,
        matters: impl Fn(&str) -> bool,
    ) -> anyhow::Result<Vec<&str>> {
        // Any of them may have been meant for a folder.
        let may_matter = |link: &&str| matters(link) || matters(&format!("{link}/any.yaml"));
        under(&self.dropped, folder).filter(may_matter).try_for_each(|link| self.refuse_dropped(link))?;
        Ok(under(&self.files, folder).filter(|path| matters(path)).collect())
    }

    /// Changes with the files in this folder, and with no others.
    pub(crate) fn digest_of(&self, folder: &str) -> anyhow::Result<Digest> {
        if folder.is_empty() {
            return Ok(self.digest);
        }
        under(&self.files, folder).try_fold(Digest::default(), |digest, path| {
            Ok(Digest::of_parts([digest.as_bytes(), path.as_bytes(), &self.read(path)?]))
        })
    }

    pub(crate) fn read(&self, path: &str) -> anyhow::Result<Vec<u8>> {
        let path = self.find("", path)?;
        ensure!(self.is_file(&path), "{path:?} is a folder, not a file");
        ensure!(
            fs::metadata(self.on_disk(&path))?.len() <= MAX_FILE_BYTES as u64,
            "{path} is larger than 64 MiB"
        );
        fs::read(self.on_disk(&path)).with_context(|| format!("cannot read {path}"))
    }
}
