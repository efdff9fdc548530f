//! One folder for all of a daemon's temporary files, so that the next process can remove what a killed one has left.
//!
//! A process holds a lock on its folder for as long as it lives. So a folder that can be locked is abandoned, and
//! several hubs can share one temporary directory.

use std::{
    env,
    fs::{self, File},
    io,
    path::{Path, PathBuf},
};

use anyhow::Context;
use tempfile::TempDir;

const PREFIX: &str = "spokesync-workspace-";

/// A temporary folder. It is in the workspace, if this process has claimed one.
pub fn scratch() -> anyhow::Result<TempDir> {
    tempfile::Builder::new().prefix("spokesync-").tempdir().context("cannot make a temporary folder")
}

/// Dropping it removes the folder.
pub struct Workspace {
    path: PathBuf,
    _lock: File,
}

impl Workspace {
    /// Removes abandoned workspaces from the temporary directory, and has this process use a new one from now on.
    pub fn claim() -> io::Result<Self> {
        let workspace = Self::claim_in(&env::temp_dir())?;
        tempfile::env::override_temp_dir(&workspace.path)
            .map_err(|_| io::Error::other("this process has a workspace already"))?;
        Ok(workspace)
    }

    fn claim_in(parent: &Path) -> io::Result<Self> {
        for entry in fs::read_dir(parent)?.flatten() {
            let is_a_workspace = entry.file_name().to_string_lossy().starts_with(PREFIX)
                && entry.file_type().is_ok_and(|kind| kind.is_dir());
            if is_a_workspace
                && let Ok(folder) = File::open(entry.path())
                && folder.try_lock().is_ok()
                && let Err(error) = fs::remove_dir_all(entry.path())
            {
                tracing::warn!(%error, path = %entry.path().display(), "cannot remove an earlier process's files");
            }
        }
        // The folder gets its name only when it is locked, or another process could take it for abandoned.
        let unnamed = tempfile::Builder::new().prefix("").rand_bytes(12).tempdir_in(parent)?;
        let lock = File::open(unnamed.path())?;
        lock.lock()?;
        let suffix = unnamed.path().file_name().unwrap_or_default().to_string_lossy();
        let path = parent.join(format!("{PREFIX}{suffix}"));
        fs::rename(unnamed.path(), &path)?;
        Ok(Self { path, _lock: lock })
    }
}

impl Drop for Workspace {
    fn drop(&mut self) {
        // What is still being written stays, until the next process finds it.
        let _ = fs::remove_dir_all(&self.path);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_abandoned_workspace_is_removed_and_nothing_else_is() {
        let parent = tempfile::tempdir().unwrap();
        let live = Workspace::claim_in(parent.path()).unwrap();
        let [abandoned, foreign] =
            ["spokesync-workspace-old", "spokesync-other"].map(|name| parent.path().join(name));
        for folder in [&abandoned, &foreign] {
            fs::create_dir_all(folder.join("artifact")).unwrap();
        }
        std::os::unix::fs::symlink(&foreign, parent.path().join("spokesync-workspace-link")).unwrap();

        let next = Workspace::claim_in(parent.path()).unwrap();
        assert!(live.path.exists() && foreign.join("artifact").exists() && !abandoned.exists());
        let path = next.path.clone();
        drop(next);
        assert!(!path.exists());
    }
}
