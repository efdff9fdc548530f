//! An assembled chart, made ready for any number of runs of helm.

use std::{
    collections::BTreeSet,
    fs::{self, File},
    os::unix::fs::symlink,
    path::Path,
    sync::{LazyLock, OnceLock},
};

use anyhow::{Context, ensure};
use regex::Regex;
use spokesync_proto::wire::Api;
use tempfile::TempDir;

use super::{assembly::describe, rewrite};
use crate::{
    Artifact, Limits,
    artifact::{parent, under},
    budget,
    render::scope::kinds_of,
    tree::Tree,
    workspace::scratch,
    yaml,
};

/// The suffix that makes the name of a template's marker file, which tells the hub that the template is next. The
/// marker sorts directly after its template, and so helm renders it directly before.
pub const MARKER_SUFFIX: &str = "!";
const MAX_OUTLETS: usize = 100_000;

pub struct Chart {
    pub files: Artifact,
    pub name: String,
    pub habits: Habits,
    /// The kinds that the CRDs in the chart's own `crds/` define. Helm installs those CRDs before it renders.
    pub kinds: Vec<Api>,
    /// The folder for `--output-dir`. Only with that flag does helm read from an API server without also having the
    /// server validate the result. Each file that helm may write there is a link to helm's standard output, so nothing
    /// reaches the disk.
    pub outlets: TempDir,
    limits: Limits,
    traced: OnceLock<Artifact>,
}

/// What some text may do as a template.
#[derive(Clone, Copy, Default)]
pub struct Habits {
    pub needs_rewriting: bool,
    pub reads_the_revision: bool,
}

impl Habits {
    pub fn note(&mut self, text: &str) {
        static REVISION: LazyLock<Regex> = LazyLock::new(|| {
            Regex::new(r#"\.Revision\b|"Revision"|(toYaml|to\w*Json) +\$?\.Release\b|\.Release *\|"#)
                .expect("it is constant")
        });
        if text.contains("{{") {
            self.needs_rewriting = self.needs_rewriting || rewrite::may_need_rewriting(text);
            self.reads_the_revision = self.reads_the_revision || REVISION.is_match(text);
        }
    }
}

/// Returns a file's path within the chart or subchart that has it.
fn inner_path(mut path: &str) -> &str {
    while let Some((_, rest)) = path.strip_prefix("charts/").and_then(|rest| rest.split_once('/')) {
        path = rest;
    }
    path
}

fn is_template(path: &str) -> bool {
    inner_path(path).starts_with("templates/")
}

fn is_partial(path: &str) -> bool {
    path.rsplit('/').next().is_some_and(|name| name.starts_with('_'))
}

impl Chart {
    /// Prepares the files of an assembled chart. This blocks the thread.
    pub fn new(files: Artifact, limits: Limits) -> anyhow::Result<Self> {
        let mut habits = Habits::default();
        for path in
            files.files.keys().filter(|path| !inner_path(path).starts_with("crds/") && !path.ends_with(".md"))
        {
            habits.note(&String::from_utf8_lossy(&files.read(path)?));
        }
        let name = describe(&files, "", "Chart.yaml")?.name;
        let outlets = scratch()?;
        lay_outlets(&files, "", outlets.path(), &name, &mut 0)?;
        let mut kinds = Vec::new();
        for path in under(&files.files, "crds").filter(|path| yaml::is_manifest(path)) {
            let mark = budget::mark();
            let crds = yaml::objects(path, &files.read(path)?)?;
            kinds.extend(crds.iter().flat_map(|crd| kinds_of(&crd.object)));
            budget::rewind(mark);
        }
        Ok(Self { files, name, habits, kinds, outlets, limits, traced: OnceLock::new() })
    }

    /// Returns a rewritten copy of the chart, which tells the hub of each template and of each generated value. This
    /// blocks the thread.
    pub fn traced(&self) -> anyhow::Result<&Artifact> {
        if let Some(traced) = self.traced.get() {
            return Ok(traced);
        }
        let mut tree = Tree::new(self.limits)?;
        for path in self.files.files.keys() {
            if !is_template(path) {
                tree.add(path, File::open(self.files.on_disk(path))?, false)?;
                continue;
            }
            let text = rewrite::rewrite(&String::from_utf8_lossy(&self.files.read(path)?));
            tree.add(path, text.as_bytes(), false)?;
            if !is_partial(path) {
                tree.add(
                    &format!("{path}{MARKER_SUFFIX}"),
                    &br#"{{ include "spokesync.enter" . }}"#[..],
                    false,
                )?;
            }
        }
        tree.add("templates/_spokesync.tpl", rewrite::library().as_bytes(), false)?;
        let traced = tree.finish(None)?;
        Ok(self.traced.get_or_init(|| traced))
    }
}

/// Creates under `to` a link to standard output for each file that helm may write for a chart and its subcharts. `from`
/// is the prefix of the chart's files, and `name` is what helm calls that chart.
fn lay_outlets(files: &Artifact, from: &str, to: &Path, name: &str, count: &mut usize) -> anyhow::Result<()> {
    ensure!(
        !name.contains(['/', '\n']) && !["", ".", ".."].contains(&name),
        "{name:?} is not the name of a chart"
    );
    let to = to.join(name);
    let outputs =
        ["templates", "crds"].into_iter().flat_map(|folder| under(&files.files, &format!("{from}{folder}")));
    for path in outputs.chain([format!("{from}Chart.yaml").as_str()]) {
        *count += 1;
        ensure!(
            *count <= MAX_OUTLETS,
            "with its subcharts and their aliases, it has more than {MAX_OUTLETS} templates"
        );
        let outlet = to.join(&path[from.len()..]);
        if !outlet.is_symlink() {
            fs::create_dir_all(outlet.parent().context("it has no folder")?)?;
            symlink("/dev/stdout", outlet)?;
        }
    }
    let mut dependencies = Vec::new();
    for file in ["Chart.yaml", "requirements.yaml"] {
        dependencies
            .extend(describe(files, from.trim_end_matches('/'), file)?.dependencies.into_iter().flatten());
    }
    let subcharts =
        (0..).map(|slot| format!("{from}charts/{slot}/Chart.yaml")).take_while(|path| files.is_file(path));
    for description in subcharts {
        let folder = parent(&description);
        let subchart = describe(files, folder, "Chart.yaml")?.name;
        let aliases = dependencies.iter().filter(|other| other.name == subchart && !other.alias.is_empty());
        for name in BTreeSet::from_iter(aliases.map(|other| &other.alias).chain([&subchart])) {
            lay_outlets(files, &format!("{folder}/"), &to.join("charts"), name, count)?;
        }
    }
    Ok(())
}
