//! What can be known of a stage without rendering it.

use anyhow::Context;
use spokesync_api::{LocalReference, Stage};
use spokesync_proto::Digest;

use super::{helm, jinja};
use crate::{
    artifact::{prefix, resolve},
    budget,
    fetch::Snapshot,
};

/// Returns a digest that changes with the files that a stage may read from the Source `name`, and as seldom as possible
/// with other files. It reads nothing from disk.
pub fn footprint(stage: &Stage, name: &str, source: &Snapshot) -> Digest {
    let footprint_of =
        |path: &str| source.artifact.as_ref().map(|files| files.footprint(path)).unwrap_or_default();
    let is_this_source =
        |reference: &Option<LocalReference>| reference.as_ref().is_some_and(|own| own.name == name);
    match stage {
        Stage { helm: Some(helm), .. } => {
            let mut digests = Vec::new();
            if is_this_source(&stage.source_ref) {
                let Ok((files, folder)) = helm::locate(source, helm) else { return Digest::default() };
                for file in helm.values_files.iter().filter(|file| file.source_ref.is_none()) {
                    digests.push(files.footprint(&format!("{}{}", prefix(&folder), file.path)));
                }
                digests.push(files.footprint(&folder));
            }
            for file in helm.values_files.iter().filter(|file| is_this_source(&file.source_ref)) {
                digests.push(footprint_of(&file.path));
            }
            Digest::of_parts(digests.iter().map(Digest::as_bytes))
        }
        Stage { kustomize: Some(kustomize), .. } => {
            let Some(files) = &source.artifact else { return Digest::default() };
            let folder = prefix(&files.original(&resolve("", &kustomize.path).unwrap_or_default()));
            let components =
                kustomize.components.iter().map(|path| files.footprint(&format!("{folder}{path}")));
            components
                .fold(files.footprint(&kustomize.path), |sum, digest| sum.combine(digest, u128::wrapping_add))
        }
        Stage { manifests: Some(files), .. } => footprint_of(&files.path),
        Stage { jinja: Some(files), .. } if files.inline.is_empty() => footprint_of(&files.path),
        Stage { jinja: Some(files), .. } if !jinja::may_include(&files.inline) => Digest::default(),
        _ => footprint_of(""),
    }
}

/// Checks a stage as far as that is possible without values or a cluster, and without reading a file.
pub fn inspect(stage: &Stage, source: Option<&Snapshot>) -> anyhow::Result<()> {
    let check = jinja::check;
    let files = || {
        source
            .and_then(|source| source.artifact.as_ref())
            .context("its Source is a chart repository, which has no files; use a helm stage with a chart")
    };
    match stage {
        Stage { helm: Some(helm), .. } => {
            let (files, folder) = helm::locate(source.context("it needs a sourceRef")?, helm)?;
            let required = helm.values_files.iter().filter(|file| !file.optional);
            let mut paths = required.map(|file| file.path.as_str()).chain(["Chart.yaml"]);
            paths.try_for_each(|path| files.find(&folder, path).map(drop))?;
            check("valuesTemplate", &helm.values_template)
        }
        Stage { get: Some(get), .. } => check("name", &get.name).and(check("namespace", &get.namespace)),
        Stage { grpc: Some(_), .. } => Ok(()),
        Stage { kustomize: Some(kustomize), .. } => files()?.find("", &kustomize.path).map(drop),
        Stage { jinja: Some(template), .. } if !template.inline.is_empty() => {
            check("inline", &template.inline)
        }
        Stage { manifests: Some(manifests), .. } if !manifests.inline.is_empty() => {
            budget::within_now(budget::TENANT_BYTES, || {
                crate::yaml::objects("inline", manifests.inline.as_bytes()).map(drop)
            })
        }
        Stage { jinja, manifests, .. } => {
            files()?.find("", jinja.iter().chain(manifests).next().map_or("", |input| &input.path)).map(drop)
        }
    }
}
