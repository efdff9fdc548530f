//! Reads the manifests that a command is given.

use std::{
    fs::{self, File},
    io::{self, Read},
    path::Path,
    process::Stdio,
    time::Duration,
};

use anyhow::{Context, ensure};
pub use spokesync_render::yaml::Object as Manifest;
use spokesync_render::yaml::{MAX_FILE_BYTES, is_manifest, objects};
use tokio::{process::Command, time::timeout};

const BUILD_DEADLINE: Duration = Duration::from_secs(120);

/// Builds a folder with kustomize, as `kubectl apply -k` does.
pub async fn build(folder: &Path) -> anyhow::Result<Vec<Manifest>> {
    let name = format!("the build of {}", folder.display());
    let mut command = Command::new("kustomize");
    let run = command.args(["build", "--"]).arg(folder).stdin(Stdio::null()).kill_on_drop(true).output();
    let output = timeout(BUILD_DEADLINE, run).await.with_context(|| format!("{name} takes too long"))?;
    let output = output.context("cannot run kustomize, which -k needs on PATH")?;
    ensure!(output.status.success(), "{name} fails: {}", String::from_utf8_lossy(&output.stderr).trim());
    objects(&name, &output.stdout)
}

/// Reads a file, the manifests in a folder, or stdin if `path` is `-`.
pub fn read(path: &Path, is_recursive: bool) -> anyhow::Result<Vec<Manifest>> {
    let cannot_read = || format!("cannot read {}", path.display());
    if path == "-" {
        return read_from("stdin", io::stdin());
    } else if !path.is_dir() {
        return read_from(&path.to_string_lossy(), File::open(path).with_context(cannot_read)?);
    }
    let entries = fs::read_dir(path).and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
    let mut files: Vec<std::path::PathBuf> = entries.with_context(cannot_read)?;
    // As in kubectl, a symbolic link to a folder is not followed.
    files.retain(|file| if file.is_dir() { is_recursive && !file.is_symlink() } else { is_manifest(file) });
    files.sort();
    let mut manifests = Vec::new();
    for file in &files {
        manifests.extend(read(file, is_recursive)?);
    }
    Ok(manifests)
}

fn read_from(name: &str, file: impl Read) -> anyhow::Result<Vec<Manifest>> {
    let mut bytes = Vec::new();
    file.take(MAX_FILE_BYTES as u64 + 1)
        .read_to_end(&mut bytes)
        .with_context(|| format!("cannot read {name}"))?;
    objects(name, &bytes)
}
