//! The files that a command is given.

use std::{
    fs::{self, File},
    io::{self, Read},
    path::Path,
};

use anyhow::Context;
pub use spokesync_render::yaml::Object as Manifest;
use spokesync_render::yaml::{MAX_FILE_BYTES, is_manifest, objects};

/// A file, the manifests directly in a folder, or `-` for stdin.
pub fn read(path: &Path) -> anyhow::Result<Vec<Manifest>> {
    let cannot_read = || format!("cannot read {}", path.display());
    if path == "-" {
        return read_from("stdin", io::stdin());
    } else if !path.is_dir() {
        return read_from(&path.to_string_lossy(), File::open(path).with_context(cannot_read)?);
    }
    let entries = fs::read_dir(path).and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
    let mut files: Vec<std::path::PathBuf> = entries.with_context(cannot_read)?;
    files.retain(|file| !file.is_dir() && is_manifest(file));
    files.sort();
    files.iter().try_fold(Vec::new(), |mut all, file| {
        all.extend(read(file)?);
        Ok(all)
    })
}

fn read_from(name: &str, file: impl Read) -> anyhow::Result<Vec<Manifest>> {
    let mut bytes = Vec::new();
    file.take(MAX_FILE_BYTES as u64 + 1)
        .read_to_end(&mut bytes)
        .with_context(|| format!("cannot read {name}"))?;
    objects(name, &bytes)
}
