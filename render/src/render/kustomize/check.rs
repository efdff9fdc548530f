//! Checks that all that a kustomization names is in the artifact. kustomize is allowed to load any file, as real
//! repositories reach out of their folders.

use std::collections::BTreeSet;

use anyhow::{Context, bail, ensure};
use serde_json::Value;

use super::kustomization_files;
use crate::{
    Artifact,
    artifact::resolve,
    yaml::{self, Object},
};

/// All that a build reads.
#[derive(Default)]
pub struct Inputs {
    pub folders: BTreeSet<String>,
    /// The files that can name further files: kustomizations, and the settings of built-in plugins.
    pub settings: BTreeSet<String>,
    /// The files that those name.
    pub data: BTreeSet<String>,
}

/// Refuses whatever would have kustomize read outside the artifact, fetch, or run something.
pub fn check(artifact: &Artifact, mut unchecked: Vec<String>) -> anyhow::Result<Inputs> {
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
