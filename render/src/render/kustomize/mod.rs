//! `kustomize build`, for a folder and for patches.

mod check;

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    sync::LazyLock,
};

use anyhow::{Context, ensure};
use regex::Regex;
use serde_json::{Value, json};
use spokesync_api::{Kustomize, ObjectPatch, Stage, Target};
use spokesync_proto::Digest;
use spokesync_runtime::to_yaml;
use tokio::task::block_in_place;

use self::check::{Inputs, check};
use super::{
    MAX_OUTPUT_BYTES, Matcher, Work, decrypt::Decrypted, edits::Edits, manifests, overlay::Overlay,
    within_deadline,
};
use crate::{
    Artifact,
    artifact::{parent, prefix},
    process::Program,
    workspace::scratch,
    yaml::{self, Dialect, Object},
};

const FILE_NAMES: [&str; 3] = ["kustomization.yaml", "kustomization.yml", "Kustomization"];
/// The file from which kustomize reads objects. They may hold what a chart has looked up, which must not reach the
/// disk.
const OBJECTS: &str = "/dev/stdin";

impl Work<'_> {
    pub(super) async fn kustomize(&mut self, stage: &Stage, spec: &Kustomize) -> anyhow::Result<Vec<Object>> {
        let recipe = &self.request.recipe;
        let artifact = &**recipe.files(stage)?;
        let source = stage.source_ref.as_ref();
        let folder = artifact.find("", &artifact.original(&artifact.find("", &spec.path)?))?;
        ensure!(!artifact.is_file(&folder), "{folder} is a file, not a folder");
        let (bases, loose) = contents(artifact, &folder)?;
        let decrypted = self.decrypt(source, artifact, &loose).await?;
        let objects = loose_objects(artifact, &decrypted, loose, &mut self.warnings)?;
        let bases = Vec::from_iter(bases.iter().map(|base| artifact.original(base)));
        let components = spec
            .components
            .iter()
            .map(|component| Ok(artifact.original(&artifact.find(&folder, component)?)));
        let components = components.collect::<anyhow::Result<Vec<_>>>().context("components")?;
        let Inputs { folders, settings, data } =
            block_in_place(|| check(artifact, [&bases[..], &components].concat()))?;
        if folders.is_empty() && objects.is_empty() {
            return Ok(Vec::new());
        }

        // Settings are never decrypted, as the paths in their plaintext have not been checked.
        let data_paths = Vec::from_iter(data.difference(&settings).map(String::as_str));
        let Decrypted(plaintexts) = self.decrypt(source, artifact, &data_paths).await?;
        let mut replacements = BTreeMap::from_iter(
            plaintexts.into_iter().map(|(path, plaintext)| (path, plaintext.content.clone())),
        );
        let namespace = recipe.component.target_namespace.as_deref().filter(|_| !spec.keep_namespaces);
        let edits = Edits { spec, components: &components, namespace };
        let own_file = kustomization_files(artifact, &folder).next();
        if let Some(file) = &own_file
            && let Some(text) = block_in_place(|| edits.of_file(file, &artifact.read(file)?))?
        {
            replacements.insert(file.clone(), text.into());
        }
        let overlay = (!replacements.is_empty()).then(|| Overlay {
            artifact,
            folders,
            files: &settings | &data,
            replacements,
        });
        // The artifact and the build each have a temporary folder, and so the two are side by side.
        let root =
            format!("{}{}/", if overlay.is_some() { "" } else { "../" }, folder_name(artifact).display());
        let resources = Vec::from_iter(bases.iter().map(|base| format!("{root}{base}")));
        let mut kustomization = json!({"resources": resources, "namespace": namespace});
        if own_file.is_none() {
            edits.apply(&mut kustomization, &root);
        }
        let built = self.build(kustomization, &objects, overlay).await.map_err(|error| {
            if error.is::<super::Failure>() {
                return error;
            }
            let artifact_prefix = format!("{}/", artifact.root().display());
            let message = format!("{error:#}").replace(&artifact_prefix, "").replace(&root, "");
            anyhow::anyhow!(message)
        })?;
        Ok(named(built, &format!("the build of {}", if folder.is_empty() { "." } else { &folder })))
    }

    pub(super) async fn patch(
        &self,
        objects: &[Object],
        patches: &[ObjectPatch],
    ) -> anyhow::Result<Vec<Object>> {
        let entry = |ObjectPatch { patch, target }: &ObjectPatch| {
            // kustomize takes a list in YAML's flow style for JSON, and refuses it.
            let operations = yaml::document("patch", patch.as_bytes()).ok();
            let operations = operations.filter(|list| list.as_array().is_some_and(|list| !list.is_empty()));
            let patch = operations.map_or_else(|| patch.clone(), |list| list.to_string());
            json!({"patch": patch, "target": target.as_ref().map(for_kustomize)})
        };
        let kustomization = json!({"resources": [], "patches": Vec::from_iter(patches.iter().map(entry)), "sortOptions": {"order": "fifo"}});
        Ok(named(self.build(kustomization, objects, None).await?, "the patched objects"))
    }

    async fn build(
        &self,
        mut kustomization: Value,
        objects: &[Object],
        overlay: Option<Overlay<'_>>,
    ) -> anyhow::Result<Vec<Object>> {
        let text =
            String::from_iter(objects.iter().map(|object| format!("---\n{}\n", to_yaml(&object.object))));
        if !objects.is_empty()
            && let Some(resources) = kustomization["resources"].as_array_mut()
        {
            resources.push(OBJECTS.into());
        }
        let kustomization = to_yaml(&kustomization);
        let run = async {
            let folder = scratch()?;
            fs::write(folder.path().join(FILE_NAMES[0]), &kustomization)?;
            let lay_out =
                |overlay: &Overlay<'_>| overlay.lay_out(&folder.path().join(folder_name(overlay.artifact)));
            let _open_files = block_in_place(|| overlay.as_ref().map(lay_out).transpose())?;
            let mut program = Program::new("kustomize", folder.path())?.reading(text.as_str());
            program.command.args(["build", "--load-restrictor=LoadRestrictionsNone", "."]);
            let output = within_deadline("kustomize", async {
                program
                    .output(MAX_OUTPUT_BYTES as u64)
                    .await
                    .map_err(|error| anyhow::anyhow!(without_quotations(&format!("{error:#}"))))
            })
            .await?;
            let bytes = output.len();
            Ok((output, bytes))
        };
        let replaced = overlay.as_ref().map(Overlay::digest).unwrap_or_default();
        let key = Digest::of_parts([kustomization.as_bytes(), text.as_bytes(), replaced.as_bytes()]);
        let output = self.renderer.builds.get(key, run).await?;
        block_in_place(|| yaml::objects("the output of kustomize", &output))
    }
}

fn folder_name(artifact: &Artifact) -> &std::ffi::OsStr {
    artifact.root().file_name().unwrap_or_default()
}

/// Cuts an error where it starts to quote. kustomize quotes patches and literals whole, and they may hold a Secret's
/// data.
fn without_quotations(message: &str) -> String {
    static QUOTATION: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r"(?s)(literal sources? |config: `|\[patch: |patch: \||JSON patch from |line \[).*")
            .expect("it is constant")
    });
    QUOTATION.replace(message, "$1…").into()
}

/// Makes each object's place its kind and name in `whole`. A line number in an output that nobody sees would not help.
fn named(objects: Vec<Object>, whole: &str) -> Vec<Object> {
    let name = |object: &Value| {
        [&object["kind"], &object["metadata"]["name"]]
            .map(|part| part.as_str().unwrap_or_default().to_owned())
            .join(" ")
    };
    objects
        .into_iter()
        .map(|Object { object, .. }| Object { place: format!("{} in {whole}", name(&object)), object })
        .collect()
}

/// Rewrites a target for kustomize, which would take an empty group for any group and not for the core group.
fn for_kustomize(target: &Target) -> Target {
    Target { group: target.group.as_ref().map(|group| format!("({group})")), ..target.clone() }
}

/// Returns a warning for each patch whose target matches no object, neither before nor after patching.
pub(super) fn idle_patches(patches: &[ObjectPatch], before: &[Object], after: &[Object]) -> Vec<String> {
    let is_idle = |target: &Target| {
        Matcher::new(target).is_ok_and(|matcher| {
            !before.iter().chain(after).any(|manifest| matcher.matches_as_written(&manifest.object))
        })
    };
    let targets =
        patches.iter().enumerate().filter_map(|(index, patch)| Some((index, patch.target.as_ref()?)));
    targets
        .filter(|(_, target)| is_idle(target))
        .map(|(index, target)| {
            format!("PatchUnused: the target {} of patches[{index}] matches no object", json!(target))
        })
        .collect()
}

fn kustomization_files<'a>(artifact: &'a Artifact, folder: &str) -> impl Iterator<Item = String> + use<'a> {
    FILE_NAMES.map(|name| prefix(folder) + name).into_iter().filter(|path| artifact.is_file(path))
}

/// Returns the outermost folders under `folder` that have a kustomization, and the manifests outside them.
fn contents<'a>(artifact: &'a Artifact, folder: &str) -> anyhow::Result<(Vec<String>, Vec<&'a str>)> {
    let has_kustomization = |folder: &str| kustomization_files(artifact, folder).next().is_some();
    if has_kustomization(folder) {
        return Ok((vec![folder.into()], Vec::new()));
    }
    let mut bases = BTreeSet::new();
    let mut loose = Vec::new();
    let matters = |path: &str| yaml::is_manifest(path) || path.ends_with(FILE_NAMES[2]);
    for path in artifact.files_under(folder, |path| matters(path) && !manifests::is_hidden(folder, path))? {
        let above = std::iter::successors(Some(parent(path)), |path| Some(parent(path)))
            .take_while(|above| above.len() > folder.len());
        if let Some(base) = above.filter(|above| has_kustomization(above)).last() {
            bases.insert(base.to_owned());
        } else if yaml::is_manifest(path) {
            loose.push(path);
        }
    }
    Ok((bases.into_iter().collect(), loose))
}

fn loose_objects(
    artifact: &Artifact,
    decrypted: &Decrypted,
    paths: Vec<&str>,
    warnings: &mut Vec<String>,
) -> anyhow::Result<Vec<Object>> {
    let mut objects = Vec::new();
    manifests::read_each(artifact, decrypted, paths, |path, bytes| {
        for (line, document) in yaml::documents_in(Dialect::Kustomize, path, bytes)? {
            match document.get("apiVersion").or(document.get("kind")) {
                Some(_) => yaml::add(&mut objects, format!("{path}:{line}"), document)?,
                None => warnings
                    .push(format!("NotAnObject: {path}:{line} has no apiVersion and kind, and is skipped")),
            }
        }
        Ok(())
    })?;
    Ok(objects)
}
