//! `kustomize build`, for a folder and for patches.
//!
//! The program may load any file, as real repositories reach out of their folders. So all that a
//! kustomization names is first checked to be in the artifact.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    sync::LazyLock,
};

use anyhow::{Context, bail, ensure};
use regex::Regex;
use serde_json::{Value, json};
use spokesync_api::{Kustomize, ObjectPatch, Stage, Target};
use spokesync_proto::Digest;
use spokesync_runtime::to_yaml;
use tokio::task::block_in_place;

use super::{
    MAX_OUTPUT_BYTES, Matcher, Work, decrypt::Decrypted, edits::Edits, manifests, overlay::Overlay,
    within_deadline,
};
use crate::{
    Artifact,
    artifact::{parent, prefix, resolve},
    process::Program,
    tree::scratch,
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

/// All that a build reads.
#[derive(Default)]
struct Inputs {
    folders: BTreeSet<String>,
    /// The files that can name further files: kustomizations, and the settings of built-in plugins.
    settings: BTreeSet<String>,
    /// The files that those name.
    data: BTreeSet<String>,
}

/// Refuses whatever would have kustomize read outside the artifact, fetch, or run something.
fn check(artifact: &Artifact, mut unchecked: Vec<String>) -> anyhow::Result<Inputs> {
    let mut inputs = Inputs::default();
    while let Some(folder) = unchecked.pop() {
        if !inputs.folders.insert(folder.clone()) {
            continue;
        }
        for file in kustomization_files(artifact, &folder) {
            let mut check =
                Check { artifact, folder: &folder, unchecked: &mut unchecked, inputs: &mut inputs };
            for (line, document) in yaml::documents(&file, &artifact.read(&file)?)? {
                check.fields(&document, false).with_context(|| format!("{file}:{line}"))?;
            }
            inputs.settings.insert(file);
        }
    }
    Ok(inputs)
}

struct Check<'a> {
    artifact: &'a Artifact,
    folder: &'a str,
    /// The folders whose kustomizations have yet to be checked.
    unchecked: &'a mut Vec<String>,
    inputs: &'a mut Inputs,
}

fn texts(value: &Value) -> impl Iterator<Item = &str> {
    value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice).iter().filter_map(Value::as_str)
}

impl Check<'_> {
    /// Checks the fields of a kustomization, of a built-in plugin's settings, or of an entry in either.
    fn fields(&mut self, value: &Value, is_in_a_plugin: bool) -> anyhow::Result<()> {
        if let Some(items) = value.as_array() {
            return items.iter().try_for_each(|item| self.fields(item, is_in_a_plugin));
        }
        for (name, member) in value.as_object().into_iter().flatten() {
            // Go matches names in any case, and takes some other letters for `k` and `s`.
            ensure!(name.is_ascii(), "{name:?} is not a field of a kustomization");
            match name.to_lowercase().as_str() {
                "helmcharts" | "helmglobals" | "helmchartinflationgenerator" => {
                    bail!("{name} is refused; use a helm stage")
                }
                "generators" | "transformers" | "validators" => {
                    ensure!(!is_in_a_plugin, "{name} is refused here");
                    texts(member).try_for_each(|entry| self.plugin(entry).with_context(|| name.clone()))?;
                }
                "resources" | "bases" | "components" | "crds" | "configurations" | "path" | "envs"
                | "env" | "targetfilepath" => {
                    texts(member).try_for_each(|path| self.path(path).map(drop))?;
                }
                "files" => texts(member)
                    .try_for_each(|entry| self.path(entry.rsplit('=').next().unwrap_or(entry)).map(drop))?,
                "patchesstrategicmerge" | "paths" | "patches" => {
                    texts(member)
                        .filter(|entry| !is_inline(entry))
                        .try_for_each(|path| self.path(path).map(drop))?;
                    self.fields(member, is_in_a_plugin)?;
                }
                "patchesjson6902" | "replacements" | "configmapgenerator" | "secretgenerator" | "openapi" => {
                    self.fields(member, is_in_a_plugin)?
                }
                _ => {}
            }
        }
        Ok(())
    }

    fn path(&mut self, path: &str) -> anyhow::Result<String> {
        // kustomize tries paths that start like this as remote first, even where a local folder has the name.
        let starts = ["github.com", "git::", "gh:", "http:", "https:", "ssh:", "file:"];
        let is_remote = path.contains("://")
            || path.split('/').next().is_some_and(|first| first.contains('@'))
            || starts.iter().any(|start| path.to_lowercase().starts_with(start));
        ensure!(
            !is_remote,
            "{:.200} is remote, which is refused; put it into the Source",
            path.rsplit('@').next().unwrap_or(path)
        );
        let found = self.artifact.find(self.folder, path)?;
        // The artifact has a copy in place of a link, and `..` leads elsewhere from there.
        let original = self.artifact.original(self.folder);
        ensure!(
            resolve(&original, path).map(|meant| self.artifact.original(&meant))
                == Some(self.artifact.original(&found)),
            "{path} leads out of a linked folder; refer to {original} in place of the link {}",
            self.folder
        );
        if self.artifact.is_file(&found) {
            self.inputs.data.insert(found.clone());
        } else {
            self.unchecked.push(found.clone());
        }
        Ok(found)
    }

    /// Checks a generator, transformer or validator. It must be built in, and must not come from a folder, whose
    /// kustomization could rewrite it.
    fn plugin(&mut self, entry: &str) -> anyhow::Result<()> {
        let mut bytes = Vec::from(entry);
        if !is_inline(entry) {
            let path = self.path(entry)?;
            bytes = self.artifact.read(&path)?;
            self.inputs.settings.insert(path);
        }
        for Object { object, .. } in yaml::objects(if is_inline(entry) { "inline" } else { entry }, &bytes)? {
            let kind = object["kind"].as_str().unwrap_or_default();
            let is_function = object["metadata"]["annotations"].to_string().contains("config.k");
            ensure!(
                object["apiVersion"] == "builtin" && !kind.contains("Helm") && !is_function,
                "{kind} is a plugin or a function, which is refused"
            );
            self.fields(&object, true)?;
        }
        Ok(())
    }
}

/// Whether an entry is an inline object. kustomize takes what it cannot read as an object for a path or a URL, so an
/// entry that passes here must be harmless as either.
fn is_inline(entry: &str) -> bool {
    let starts = ["apiVersion:", "kind:", "metadata:", "$patch:", "{", "#", "---"];
    starts.iter().any(|start| entry.trim_start().starts_with(start))
        && entry.contains('\n')
        && !entry.contains("../")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tree::tests::artifact;

    #[test]
    fn nothing_outside_the_artifact_can_be_named_at_any_depth() {
        let plugin = |rest: &str| format!("apiVersion: builtin\nmetadata: {{name: a}}\n{rest}\n");
        let check = |kustomization: &str| {
            let artifact = artifact(&[
                ("top/kustomization.yaml", "resources: [../base, ../top]"),
                ("base/Kustomization", kustomization),
                ("base/a.yaml", ""),
                ("base/system:reader.yaml", ""),
                ("base/github.com/a/b/kustomization.yaml", ""),
                ("base/out.yaml", "-> /etc/passwd"),
                (
                    "base/labels.yaml",
                    &plugin("kind: LabelTransformer\nfieldSpecs: [{path: metadata/labels}]"),
                ),
                ("base/reader.yaml", &plugin("kind: PatchTransformer\npath: /etc/passwd")),
                ("base/helm.yaml", &plugin("kind: HelmChartInflationGenerator")),
                ("base/exec.yaml", "{apiVersion: a.test/v1, kind: Exec, metadata: {name: a}}"),
            ]);
            check(&artifact, vec!["top".into()]).map(drop).map_err(|error| format!("{error:#}"))
        };
        assert_eq!(
            check(
                "{resources: [a.yaml, 'system:reader.yaml'], transformers: [labels.yaml], configMapGenerator: [{files: [key=../base/a.yaml]}]}"
            ),
            Ok(())
        );
        for (kustomization, cause) in [
            ("resources: ['https://a.test/x.yaml']", "is remote"),
            ("bases: [github.com/a/b]", "is remote"),
            ("bases: ['GIT::a.test/b']", "is remote"),
            ("Components: ['git@a.test:x']", "is remote"),
            ("re\u{17f}ources: [/etc]", "not a field"),
            ("crds: [../../x]", "outside"),
            ("resources: [out.yaml]", "is a link"),
            ("secretGenerator: [{files: [token=/var/run/token]}]", "outside"),
            ("configMapGenerator: [{envs: [/proc/self/environ]}]", "outside"),
            ("patches: [{path: /etc/passwd}]", "outside"),
            ("patchesStrategicMerge: [/etc/passwd]", "outside"),
            ("replacements: [{path: /etc/passwd}]", "outside"),
            ("openapi: {path: 'http://a.test'}", "is remote"),
            ("helmCharts: []", "use a helm stage"),
            ("transformers: [reader.yaml]", "outside"),
            ("generators: [helm.yaml]", "plugin"),
            ("validators: [exec.yaml]", "plugin"),
            ("transformers: [../top]", "is a folder"),
        ] {
            let error = check(kustomization).unwrap_err();
            assert!(
                error.starts_with("base/Kustomization:1") && error.contains(cause),
                "{kustomization}: {error}"
            );
        }
    }
}
