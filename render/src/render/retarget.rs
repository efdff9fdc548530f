//! Flux sets `targetNamespace` in the kustomization itself. An overlay gives the same result, unless the
//! kustomization's own `replacements` copy a namespace. Then the kustomization must be edited. Other renders share the
//! artifact, so the edited copy is put in a tree of links to the artifact's files.

use std::{fs, io, os::unix::fs::symlink, path::Path};

use serde_json::Value;
use spokesync_runtime::to_yaml;

use crate::{Artifact, yaml};

pub struct Retargeted<'a> {
    pub artifact: &'a Artifact,
    /// The path of the kustomization in the artifact.
    path: String,
    text: String,
}

impl<'a> Retargeted<'a> {
    /// Edits the kustomization at `path` to set `namespace`. Returns `None` where an overlay will do.
    pub fn of(artifact: &'a Artifact, path: String, namespace: &str) -> anyhow::Result<Option<Self>> {
        let documents = yaml::documents(&path, &artifact.read(&path)?)?;
        let may_copy_namespace = |kustomization: &Value| {
            ["replacements", "transformers", "vars"].iter().any(|field| kustomization.get(field).is_some())
        };
        let mut kustomizations = documents.into_iter().map(|(_, document)| document);
        let Some(mut kustomization) = kustomizations.find(may_copy_namespace) else { return Ok(None) };
        kustomization["namespace"] = namespace.into();
        Ok(Some(Self { artifact, path, text: to_yaml(&kustomization) }))
    }

    /// Makes `root` look like the artifact, but for the kustomization.
    pub fn lay_out(&self, root: &Path) -> io::Result<()> {
        let mut original = self.artifact.root().to_owned();
        let mut copy = root.to_owned();
        for part in self.path.split('/') {
            fs::create_dir(&copy)?;
            for entry in fs::read_dir(&original)? {
                let name = entry?.file_name();
                if name != part {
                    symlink(original.join(&name), copy.join(&name))?;
                }
            }
            original.push(part);
            copy.push(part);
        }
        fs::write(copy, &self.text)
    }
}
