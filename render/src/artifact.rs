use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    ops::Bound,
    path::{Path, PathBuf},
};

use anyhow::{Context, bail, ensure};
use spokesync_proto::Digest;
use tempfile::TempDir;

use crate::yaml::MAX_FILE_BYTES;

/// Plain files in a temporary folder, which is deleted when the artifact is dropped. Paths are relative, with `/`
/// between their parts. The path of the folder itself is empty.
#[derive(Debug)]
pub struct Artifact {
    pub(crate) folder: TempDir,
    /// The path of each file, with a digest of that path and the file's content.
    pub(crate) files: BTreeMap<String, Digest>,
    pub(crate) gaps: BTreeMap<String, Gap>,
    /// The folder that each link to a folder leads to. The artifact has a copy of it in the link's place.
    pub(crate) originals: BTreeMap<String, String>,
    /// The paths that each kustomization, chart and template may name outside its own folder.
    pub(crate) references: BTreeMap<String, Vec<String>>,
    pub digest: Digest,
    pub size: u64,
}

/// Why the artifact lacks the content of a path that the Source has. A render that went on without that content would
/// delete the objects in it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Gap {
    Link,
    Submodule,
    LfsPointer,
}

impl Gap {
    pub(crate) fn explain(self, path: &str) -> String {
        match self {
            Self::Link => format!("{path} is a link that leads outside the Source, or nowhere"),
            Self::Submodule => format!(
                "{path} is a git submodule, which is not fetched; set spec.git.submodules on the Source, or list it in spec.ignore"
            ),
            Self::LfsPointer => {
                format!("{path} is stored in Git LFS, which is not fetched; commit the file itself")
            }
        }
    }
}

/// Resolves `path` against the folder `base`. Returns `None` if the result is outside the artifact.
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

/// The Source has nothing at this path.
#[derive(Debug, thiserror::Error)]
#[error("there is no {0} in the Source, or it is ignored")]
pub struct Missing(String);

/// The path itself, and the folders above it.
fn ancestors(path: &str) -> impl Iterator<Item = &str> {
    std::iter::successors(Some(path), |path| (!path.is_empty()).then(|| parent(path)))
}

pub fn parent(path: &str) -> &str {
    path.rsplit_once('/').map_or("", |(parent, _)| parent)
}

/// The prefix of all paths in this folder: the folder and a slash, or nothing for the root.
pub fn prefix(folder: &str) -> String {
    if folder.is_empty() { String::new() } else { format!("{folder}/") }
}

pub(crate) fn under<'a, T>(
    paths: &'a BTreeMap<String, T>,
    folder: &str,
) -> impl Iterator<Item = &'a str> + use<'a, T> {
    let prefix = prefix(folder);
    let from = paths.range::<str, _>((Bound::Included(prefix.as_str()), Bound::Unbounded));
    from.map(|(path, _)| path.as_str()).take_while(move |path| path.starts_with(&prefix))
}

impl Artifact {
    pub(crate) fn root(&self) -> &Path {
        self.folder.path()
    }

    pub(crate) fn on_disk(&self, path: &str) -> PathBuf {
        self.root().join(path)
    }

    /// The paths of the files in a folder and its subfolders.
    pub fn paths_under<'a>(&'a self, folder: &str) -> impl Iterator<Item = &'a str> + use<'a> {
        under(&self.files, folder)
    }

    pub fn is_file(&self, path: &str) -> bool {
        self.files.contains_key(path)
    }

    /// The file or folder that `path` names from `base`.
    pub(crate) fn find(&self, base: &str, path: &str) -> anyhow::Result<String> {
        let found = resolve(base, path).with_context(|| format!("{path} is outside the Source"))?;
        ancestors(&found).try_for_each(|path| self.refuse_gap(path))?;
        let has_content = under(&self.files, &found).chain(under(&self.gaps, &found)).next().is_some();
        let exists = found.is_empty() || self.is_file(&found) || has_content;
        ensure!(exists, Missing(found));
        Ok(found)
    }

    /// The path without links that `path` stands for.
    pub(crate) fn original(&self, path: &str) -> String {
        let mut path = path.to_owned();
        for _ in 0..crate::tree::LINK_DEPTH {
            let link = ancestors(&path).find_map(|link| self.originals.get_key_value(link));
            let Some((link, target)) = link else { break };
            path = format!("{target}{}", &path[link.len()..]);
        }
        path
    }

    fn refuse_gap(&self, path: &str) -> anyhow::Result<()> {
        match self.gaps.get(path) {
            Some(gap) => bail!(gap.explain(path)),
            None => Ok(()),
        }
    }

    /// Lists the files under `folder` that `matters` accepts. Fails if a gap may hide such a file.
    pub(crate) fn files_under(
        &self,
        folder: &str,
        matters: impl Fn(&str) -> bool,
    ) -> anyhow::Result<Vec<&str>> {
        let may_be_a_folder = |path: &str| !self.is_file(path);
        let may_matter =
            |gap: &&str| matters(gap) || may_be_a_folder(gap) && matters(&format!("{gap}/any.yaml"));
        under(&self.gaps, folder).filter(may_matter).try_for_each(|gap| self.refuse_gap(gap))?;
        Ok(under(&self.files, folder).filter(|path| matters(path)).collect())
    }

    /// Returns a digest that changes with the file or folder at `path`, and with whatever the kustomizations and charts
    /// in it refer to. A render is repeated only if this changes, so it must cover all that the render can read.
    pub(crate) fn footprint(&self, path: &str) -> Digest {
        let mut seen = BTreeSet::new();
        let mut open = Vec::from_iter(resolve("", path));
        let mut sum = Digest::default();
        while let Some(path) = open.pop() {
            if path.is_empty() {
                return self.digest_with_gaps();
            }
            if !seen.insert(path.clone()) {
                continue;
            }
            for file in under(&self.files, &path).chain([path.as_str()]) {
                sum = sum.combine(self.files.get(file).copied().unwrap_or_default(), u128::wrapping_add);
                open.extend(self.references.get(file).into_iter().flatten().cloned());
            }
            open.extend(under(&self.originals, &path).chain([path.as_str()]).map(|path| self.original(path)));
            for gap in
                under(&self.gaps, &path).chain(ancestors(&path).filter(|path| self.gaps.contains_key(*path)))
            {
                sum = sum.combine(Digest::of(gap), u128::wrapping_add);
            }
        }
        sum
    }

    /// Returns a digest that, unlike `digest`, also covers the paths whose content has not been fetched.
    pub fn digest_with_gaps(&self) -> Digest {
        self.gaps
            .keys()
            .fold(self.digest, |digest, gap| Digest::of_parts([digest.as_bytes(), gap.as_bytes()]))
    }

    /// Returns a digest of the files in this folder, and of no others.
    pub(crate) fn digest_of(&self, folder: &str) -> anyhow::Result<Digest> {
        if folder.is_empty() {
            return Ok(self.digest);
        }
        under(&self.files, folder).try_fold(Digest::default(), |digest, path| {
            Ok(Digest::of_parts([digest.as_bytes(), path.as_bytes(), &self.read(path)?]))
        })
    }

    pub fn read(&self, path: &str) -> anyhow::Result<Vec<u8>> {
        let path = self.find("", path)?;
        ensure!(self.is_file(&path), "{path:?} is a folder, not a file");
        ensure!(
            fs::metadata(self.on_disk(&path))?.len() <= MAX_FILE_BYTES as u64,
            "{path} is larger than 64 MiB"
        );
        fs::read(self.on_disk(&path)).with_context(|| format!("cannot read {path}"))
    }
}
