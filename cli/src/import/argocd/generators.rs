//! Expands an ApplicationSet into Applications. A cluster generator is not expanded, and becomes a selector.

use std::collections::BTreeSet;

use globset::{GlobBuilder, GlobMatcher};
use serde_json::{Value, json};
use spokesync_render::{parent, yaml};

use super::{application::Application, placeholder, template::Parameters};
use crate::import::{
    checkout::Checkout,
    fields::{Fields, items, text},
    findings::Findings,
};

/// The most Applications that one set may come to.
const MAX_GENERATED: usize = 100_000;

struct Generators<'a> {
    fields: Fields,
    is_go: bool,
    checkout: Option<&'a Checkout>,
    findings: &'a mut Findings,
}

pub fn expand(
    set: &Value,
    checkout: Option<&Checkout>,
    findings: &mut Findings,
) -> Result<Vec<Application>, String> {
    let mut fields = Fields::of(set);
    let is_go = fields.flag("goTemplate");
    let template = fields.take("template");
    fields.take("goTemplateOptions");
    let keeps_objects = fields.flag("syncPolicy.preserveResourcesOnDeletion");
    fields.lost(&["strategy"], "give the Delivery a rollout with steps", findings);
    let paths = fields.each("generators");
    let mut generators = Generators { fields, is_go, checkout, findings };
    let mut all = Vec::new();
    for path in paths {
        all.extend(generators.run(&path)?);
    }
    let Generators { fields, findings, .. } = generators;
    let set_name = fields.id.name.clone();
    let title = fields.title.clone();
    let is_whole = fields.finish(findings);

    let mut applications = Vec::new();
    for parameters in all {
        let mut object = parameters.fill(&template, is_go)?;
        if !object["spec"].is_object() || !object["metadata"].is_object() {
            return Err("its template lacks metadata or spec".into());
        }
        object["kind"] = "Application".into();
        if !keeps_objects {
            object["metadata"]["finalizers"] = json!([super::application::FINALIZER]);
        }
        let own_name = placeholder::removed(text(&object["metadata"]["name"]));
        let name = if own_name.contains(char::is_alphanumeric) { own_name } else { set_name.clone() };
        applications.push(Application {
            object,
            name,
            title: title.clone(),
            selector: parameters.selector,
            is_whole,
        });
    }
    Ok(applications)
}

impl Generators<'_> {
    fn run(&mut self, path: &str) -> Result<Vec<Parameters>, String> {
        let kinds = Vec::from_iter(
            self.fields.peek(path).as_object().into_iter().flatten().map(|(kind, _)| kind.clone()),
        );
        let kind = kinds.iter().find(|kind| *kind != "selector").map_or("", String::as_str);
        let path = format!("{path}.{kind}");
        let mut all = match kind {
            "list" => self.list(&path),
            "clusters" => vec![self.clusters(&path)],
            "git" => self.git(&path)?,
            "matrix" => self.matrix(&path)?,
            other => return Err(format!("the generator {other} has no counterpart")),
        };
        let values = self.fields.take(&format!("{path}.values"));
        for parameters in &mut all {
            if values.is_object() {
                parameters.add("values", &parameters.fill(&values, self.is_go)?);
            }
        }
        Ok(all)
    }

    fn list(&mut self, path: &str) -> Vec<Parameters> {
        let of_element = |element: &Value| {
            let mut parameters = Parameters::default();
            parameters.add("", element);
            parameters
        };
        items(&self.fields.take(&format!("{path}.elements"))).iter().map(of_element).collect()
    }

    fn clusters(&mut self, path: &str) -> Parameters {
        let selector = self.fields.take(&format!("{path}.selector"));
        let advice =
            "give each WorkloadCluster the name, the labels and the annotations that it has in Argo CD";
        self.findings.step(&self.fields.title, advice);
        Parameters {
            selector: Some(if selector.is_object() { selector } else { json!({}) }),
            ..Parameters::default()
        }
    }

    fn matrix(&mut self, path: &str) -> Result<Vec<Parameters>, String> {
        let mut all = vec![Parameters::default()];
        for path in self.fields.each(&format!("{path}.generators")) {
            if self.fields.peek(&path).to_string().contains("{{")
                && all.iter().any(|own| !own.values.is_empty() || own.selector.is_some())
            {
                return Err("one generator of its matrix reads the parameters of the other".into());
            }
            let factor = self.run(&path)?;
            if all.len() * factor.len() > MAX_GENERATED {
                return Err(format!("it makes more than {MAX_GENERATED} Applications"));
            }
            let join = |(left, right): (&Parameters, &Parameters)| Parameters {
                values: right.values.clone().into_iter().chain(left.values.clone()).collect(),
                selector: left.selector.clone().or(right.selector.clone()),
            };
            all =
                all.iter().flat_map(|left| factor.iter().map(move |right| (left, right))).map(join).collect();
        }
        Ok(all)
    }

    fn git(&mut self, path: &str) -> Result<Vec<Parameters>, String> {
        let url = self.fields.text(&format!("{path}.repoURL"));
        let checkout = self.checkout.filter(|checkout| checkout.is_at(&url));
        let checkout = checkout.ok_or("its git generator reads a repository that -f does not name")?;
        self.fields.take(&format!("{path}.revision"));
        self.fields.take(&format!("{path}.requeueAfterSeconds"));
        let advice = "spec.generators.git: it was expanded once, so a folder or a file that is added later needs a Delivery";
        self.findings.gap(&self.fields.title, advice);

        let mut all = Vec::new();
        let files = Vec::from_iter(checkout.files.paths_under(""));
        let above = files.iter().flat_map(|file| {
            std::iter::successors(Some(parent(file)), |folder| (!folder.is_empty()).then(|| parent(folder)))
        });
        let is_shown =
            |folder: &&str| !folder.is_empty() && !folder.split('/').any(|name| name.starts_with('.'));
        let folders = BTreeSet::from_iter(above.filter(is_shown));
        for folder in self.matching(&format!("{path}.directories"), folders, true)? {
            all.push(of_path(folder));
        }
        // In a pattern for files, a star also stands for slashes.
        for file in self.matching(&format!("{path}.files"), files, false)? {
            let document = checkout.files.read(file).and_then(|bytes| yaml::document(file, &bytes));
            let document = document.map_err(|error| format!("{error:#}"))?;
            for content in document.as_array().map_or(std::slice::from_ref(&document), Vec::as_slice) {
                let mut parameters = of_path(parent(file));
                parameters.add("path.filename", &json!(file.rsplit('/').next()));
                parameters.add("", content);
                all.push(parameters);
            }
        }
        Ok(all)
    }

    /// Takes a list of patterns, and returns the paths that one of them includes and none excludes.
    fn matching<'p>(
        &mut self,
        list: &str,
        paths: impl IntoIterator<Item = &'p str>,
        stops_at_slashes: bool,
    ) -> Result<Vec<&'p str>, String> {
        let mut rules: Vec<(GlobMatcher, bool)> = Vec::new();
        for rule in self.fields.each(list) {
            let pattern = self.fields.text(&format!("{rule}.path"));
            let glob = GlobBuilder::new(pattern.trim_start_matches("./"))
                .literal_separator(stops_at_slashes)
                .build();
            let glob = glob.map_err(|error| error.to_string())?;
            rules.push((glob.compile_matcher(), self.fields.flag(&format!("{rule}.exclude"))));
        }
        let matches = |path: &str, excludes: bool| {
            rules.iter().any(|(glob, own)| *own == excludes && glob.is_match(path))
        };
        Ok(paths.into_iter().filter(|path| matches(path, false) && !matches(path, true)).collect())
    }
}

/// The parameters for a folder, under their names in both syntaxes.
fn of_path(folder: &str) -> Parameters {
    let segments = Vec::from_iter(folder.split('/'));
    let base = segments.last().copied().unwrap_or_default();
    let normalized = base.to_lowercase().replace(|c: char| !c.is_ascii_alphanumeric() && c != '.', "-");
    let mut parameters = Parameters::default();
    parameters.add("path", &json!(folder));
    parameters.add(
        "path",
        &json!({"path": folder, "basename": base, "basenameNormalized": normalized, "segments": segments}),
    );
    for (index, segment) in segments.iter().enumerate() {
        parameters.add(&format!("path[{index}]"), &json!(segment));
    }
    parameters
}
