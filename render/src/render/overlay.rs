//! A view of an artifact in which some files have other content. Other renders share the artifact, so the view is a
//! tree of links.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs::{self, File},
    io::{self, Write},
    os::unix::fs::symlink,
    path::Path,
};

use spokesync_proto::Digest;

use crate::{Artifact, artifact::parent};

pub struct Overlay<'a> {
    pub artifact: &'a Artifact,
    /// The view has only these folders and files. Folders cannot be links, because kustomize resolves a link to a
    /// folder, and would then leave the view.
    pub folders: BTreeSet<String>,
    pub files: BTreeSet<String>,
    pub replacements: BTreeMap<String, Vec<u8>>,
}

impl Overlay<'_> {
    pub fn digest(&self) -> Digest {
        Digest::of_parts(self.replacements.iter().flat_map(|(path, content)| [path.as_bytes(), content]))
    }

    /// Lays the view out at `root`. The replaced files can be read for as long as the returned files are open.
    pub fn lay_out(&self, root: &Path) -> io::Result<Vec<File>> {
        let parents = self.files.iter().map(|file| parent(file));
        for folder in BTreeSet::from_iter(parents.chain(self.folders.iter().map(String::as_str))) {
            fs::create_dir_all(root.join(folder))?;
        }
        let mut open = Vec::new();
        for path in &self.files {
            match self.replacements.get(path) {
                Some(content) => {
                    let mut file = private_file(&root.join(path))?;
                    file.write_all(content)?;
                    open.push(file);
                }
                None => symlink(self.artifact.on_disk(path), root.join(path))?,
            }
        }
        Ok(open)
    }
}

/// Makes a file in memory that `path` leads to. It may get plaintext, which must not reach the disk, even if this
/// process is killed.
#[cfg(target_os = "linux")]
fn private_file(path: &Path) -> io::Result<File> {
    use std::os::fd::AsRawFd;

    use rustix::fs::{MemfdFlags, memfd_create};

    let file = File::from(memfd_create("spokesync", MemfdFlags::CLOEXEC)?);
    symlink(format!("/proc/{}/fd/{}", fs::read_link("/proc/self")?.display(), file.as_raw_fd()), path)?;
    Ok(file)
}

/// Only the command line runs on other systems, for a user who has the keys anyway.
#[cfg(not(target_os = "linux"))]
fn private_file(path: &Path) -> io::Result<File> {
    use std::os::unix::fs::OpenOptionsExt;

    File::options().write(true).create_new(true).mode(0o600).open(path)
}
