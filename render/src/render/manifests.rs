//! The `manifests` stage, which reads plain YAML and JSON files.

use anyhow::ensure;
use spokesync_api::Stage;

use tokio::task::block_in_place;

use super::{MAX_OUTPUT_BYTES, Work, decrypt::Decrypted};
use crate::{
    Artifact,
    artifact::parent,
    yaml::{self, Object},
};

/// Other tools' files that Flux ignores. Only names that no manifest would have are listed.
const OTHER_TOOLS_FILES: [&str; 6] =
    [".drone.yml", ".flux.yaml", ".gitlab-ci.yml", ".goreleaser.yml", ".sops.yaml", ".travis.yml"];

impl Work<'_> {
    pub(super) async fn manifests(&mut self, stage: &Stage) -> anyhow::Result<Vec<Object>> {
        let files = stage.manifests.clone().unwrap_or_default();
        if !files.inline.is_empty() {
            return block_in_place(|| yaml::objects("inline", files.inline.as_bytes()));
        }
        let artifact = self.request.recipe.files(stage)?;
        let path = artifact.find("", &files.path)?;
        let paths = if artifact.is_file(&path) {
            vec![&*path]
        } else {
            let is_in_reach = |file: &str| !files.skip_subfolders || parent(file) == path;
            artifact.files_under(&path, |file| {
                yaml::is_manifest(file) && !is_hidden(&path, file) && is_in_reach(file)
            })?
        };
        let decrypted = self.decrypt(stage.source_ref.as_ref(), artifact, &paths).await?;
        let mut objects = Vec::new();
        read_each(artifact, &decrypted, paths, |path, bytes| {
            if !is_skipped(&yaml::text(path, bytes)?) {
                objects.extend(yaml::objects(path, bytes)?);
            }
            Ok(())
        })?;
        Ok(objects)
    }
}

/// Whether `file` belongs to another tool, or is in a dot folder such as `.github` below the folder `listed`.
pub fn is_hidden(listed: &str, file: &str) -> bool {
    let below = parent(file).get(listed.len()..).unwrap_or_default();
    below.split('/').any(|name| name.starts_with('.'))
        || file.rsplit('/').next().is_some_and(|name| OTHER_TOOLS_FILES.contains(&name))
}

/// Whether the file has Argo CD's comment for a file that only looks like a manifest.
fn is_skipped(file: &str) -> bool {
    let mut comments = file.lines().filter_map(|line| line.trim_start().strip_prefix('#'));
    comments.any(|comment| comment.trim_start().starts_with("+argocd:skip-file-rendering"))
}

pub fn read_each(
    artifact: &Artifact,
    decrypted: &Decrypted,
    paths: Vec<&str>,
    mut take: impl FnMut(&str, &[u8]) -> anyhow::Result<()>,
) -> anyhow::Result<()> {
    block_in_place(|| {
        let mut total = 0;
        for path in paths {
            let bytes = decrypted.read(artifact, path)?;
            total += bytes.len();
            ensure!(total <= MAX_OUTPUT_BYTES, "the files are larger than {} MiB", MAX_OUTPUT_BYTES >> 20);
            take(path, &bytes)?;
        }
        Ok(())
    })
}
