//! The fields of a component that can differ by cluster, such as `path: clusters/{{ cluster.name }}`.
//!
//! They decide what is fetched, so the hub's core expands them itself. That is safe because these templates are short,
//! and have only the part of Jinja whose cost is bounded: no loops, no variables and no repetition.

use std::sync::LazyLock;

use anyhow::{Context, anyhow, bail, ensure};
use minijinja::{
    AutoEscape, Environment, Error, ErrorKind, Output, State, UndefinedBehavior, filters,
    machinery::{Token, tokenize},
    value::{Serde, ValueKind},
};
use serde_json::{Value, json};
use spokesync_api::{
    ComponentSpec, Stage, is_template,
    names::{is_dns_label, is_dns_subdomain},
};

use crate::{
    Range,
    render::{jinja, stage_title},
};

const MAX_TOKENS: usize = 100;
const MAX_BYTES: usize = 1024;

#[derive(Clone, Copy)]
enum Meaning {
    Path,
    Version,
    Namespace,
    ReleaseName,
}

/// One field that has a template.
struct Field<'a> {
    title: String,
    meaning: Meaning,
    text: &'a mut String,
}

fn fields_of_stages(stages: &mut [Stage]) -> Vec<Field<'_>> {
    let mut fields = Vec::new();
    for (index, stage) in stages.iter_mut().enumerate() {
        let title = stage_title(stage, index);
        let mut add = |name: &str, meaning, text| {
            fields.push(Field { title: format!("{title}: {name}"), meaning, text })
        };
        for files in stage.manifests.iter_mut().chain(&mut stage.jinja) {
            add("path", Meaning::Path, &mut files.path);
        }
        if let Some(kustomize) = &mut stage.kustomize {
            add("path", Meaning::Path, &mut kustomize.path);
        }
        if let Some(helm) = &mut stage.helm {
            add("chart", Meaning::Path, &mut helm.chart);
            add("version", Meaning::Version, &mut helm.version);
            add("releaseName", Meaning::ReleaseName, &mut helm.release_name);
            for file in &mut helm.values_files {
                add("valuesFiles", Meaning::Path, &mut file.path);
            }
        }
    }
    fields.retain(|field| is_template(field.text));
    fields
}

fn fields(component: &mut ComponentSpec) -> Vec<Field<'_>> {
    let mut fields = fields_of_stages(&mut component.stages);
    if let Some(text) = &mut component.target_namespace
        && is_template(text)
    {
        fields.push(Field { title: "targetNamespace".into(), meaning: Meaning::Namespace, text });
    }
    fields
}

/// Whether some field of the component differs by cluster.
pub fn varies(component: &ComponentSpec) -> bool {
    !fields(&mut component.clone()).is_empty()
}

/// The titles of the stages' fields that have templates.
pub fn templated_fields(stages: &[Stage]) -> Vec<String> {
    fields_of_stages(&mut stages.to_vec()).into_iter().map(|field| field.title).collect()
}

/// Returns the stage with each templated path cut down to the folder that holds whatever it can come to.
pub fn widened(stage: &Stage) -> Stage {
    let mut stage = stage.clone();
    for Field { meaning, text, .. } in fields_of_stages(std::slice::from_mut(&mut stage)) {
        if matches!(meaning, Meaning::Path) {
            let literal = text.split('{').next().unwrap_or_default();
            text.truncate(literal.rfind('/').unwrap_or(0));
        }
    }
    stage
}

/// What is wrong with the component's templates, whatever the cluster.
pub fn template_faults(component: &ComponentSpec) -> Vec<String> {
    let fault = |field: Field<'_>| Some(format!("{}: {:#}", field.title, check(field.text).err()?));
    fields(&mut component.clone()).into_iter().filter_map(fault).collect()
}

/// Returns the component with its templates expanded. `cluster` is what they see under that name.
pub fn for_cluster(component: &ComponentSpec, cluster: &Value) -> anyhow::Result<ComponentSpec> {
    let mut variant = component.clone();
    let context = minijinja::Value::from(Serde(json!({"cluster": cluster})));
    for Field { title, meaning, text } in fields(&mut variant) {
        *text = expand(text, meaning, &context).context(title)?;
    }
    Ok(variant)
}

fn check(template: &str) -> anyhow::Result<()> {
    ensure!(template.len() <= MAX_BYTES, "the template is longer than {MAX_BYTES} bytes");
    let tokens = Vec::from_iter(tokenize(template, false, Default::default()).map_while(Result::ok));
    ensure!(tokens.len() <= MAX_TOKENS, "the template has more than {MAX_TOKENS} words and signs");
    for pair in tokens.windows(2) {
        match (&pair[0].0, &pair[1].0) {
            (Token::BlockStart, Token::Ident("if" | "elif" | "else" | "endif")) => {}
            (Token::BlockStart, _) => bail!("the only statement that this field can have is if"),
            (_, Token::Mul | Token::Pow | Token::Mod) => bail!("this field can have no arithmetic"),
            _ => {}
        }
    }
    jinja::check("the template", template)
}

fn expand(template: &str, meaning: Meaning, context: &minijinja::Value) -> anyhow::Result<String> {
    static ENVIRONMENT: LazyLock<Environment<'static>> = LazyLock::new(environment);
    check(template)?;
    let text = ENVIRONMENT.render_str(template, context).map_err(|error| anyhow!(jinja::cause(&error)))?;
    let text = text.trim();
    // An empty path would be the Source's root, and an empty version the newest.
    ensure!(!text.is_empty(), "it comes to nothing");
    ensure!(text.len() <= MAX_BYTES, "it comes to more than {MAX_BYTES} bytes");
    let empty_names = |path: &str| path.trim().split('/').filter(|name| name.is_empty()).count();
    match meaning {
        Meaning::Path => {
            ensure!(
                empty_names(text) <= empty_names(template),
                "it comes to {text:?}, in which a name is empty"
            );
        }
        Meaning::Version => drop(text.parse::<Range>()?),
        Meaning::Namespace => {
            ensure!(is_dns_label(text), "it comes to {text:?}, which cannot name a namespace")
        }
        Meaning::ReleaseName => {
            ensure!(
                text.len() <= 53 && is_dns_subdomain(text),
                "it comes to {text:?}, which cannot name a release"
            );
        }
    }
    Ok(text.into())
}

fn environment() -> Environment<'static> {
    let mut environment = Environment::empty();
    environment.set_undefined_behavior(UndefinedBehavior::Strict);
    environment.set_auto_escape_callback(|_| AutoEscape::None);
    // In debug mode, an error names the variable that is undefined.
    environment.set_debug(true);
    environment.set_formatter(as_data);
    environment.add_filter("default", filters::default);
    environment.add_filter("lower", filters::lower);
    environment.add_filter("upper", filters::upper);
    environment.add_filter("trim", filters::trim);
    environment.add_filter("replace", replace);
    environment.add_test("defined", minijinja::tests::is_defined);
    environment.add_test("undefined", minijinja::tests::is_undefined);
    environment
}

fn refusal(message: String) -> Error {
    Error::new(ErrorKind::InvalidOperation, message)
}

/// Prints a value, unless it could lead out of the folder that the template's own text names.
fn as_data(output: &mut Output<'_>, _: &mut State<'_, '_>, value: &minijinja::Value) -> Result<(), Error> {
    if value.is_undefined() {
        // This fails with the library's own error, which names what is undefined.
        value.get_attr("")?;
    }
    if !matches!(value.kind(), ValueKind::String | ValueKind::Number) {
        return Err(refusal(format!("it prints a {}, not text", value.kind())));
    }
    let text = value.to_string();
    if text.split('/').any(|name| matches!(name.trim(), "." | "..")) || is_template(&text) {
        return Err(refusal(format!("the value {text:.100} would lead elsewhere")));
    }
    Ok(output.write_str(&text)?)
}

/// The library's filter has no limit, and a chain of it would grow without end.
fn replace(text: &str, old: &str, new: &str) -> Result<String, Error> {
    if text.len().max(new.len()) > MAX_BYTES {
        return Err(refusal(format!("replace takes at most {MAX_BYTES} bytes")));
    }
    Ok(text.replace(old, new))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn expanded(template: &str, meaning: Meaning) -> Result<String, String> {
        let cluster = json!({
            "name": "oslo",
            "labels": {"tier": "Edge", "blank": "", "a.test/zone": "n1", "version": "1.10"},
            "annotations": {"team": "a/b", "up": "../lima", "root": "/etc", "here": ".", "code": "{{ 1 }}"},
        });
        let context = minijinja::Value::from(Serde(json!({"cluster": cluster})));
        expand(template, meaning, &context).map_err(|error| format!("{error:#}"))
    }

    #[test]
    fn a_template_reads_the_cluster() {
        for (template, path) in [
            ("clusters/{{ cluster.name }}/", "clusters/oslo/"),
            ("../{{ cluster.labels['a.test/zone'] }}.yaml", "../n1.yaml"),
            ("{{ cluster.labels.tier | lower }}/{{ cluster.annotations.team }}", "edge/a/b"),
            ("v{{ cluster.labels.none | default('') }}.yaml", "v.yaml"),
            ("{% if cluster.labels.gpu is defined %}gpu{% else %}plain{% endif %}", "plain"),
            ("{{ cluster.labels.version | replace('.', '-') }}", "1-10"),
        ] {
            assert_eq!(expanded(template, Meaning::Path).as_deref(), Ok(path));
        }
    }

    #[test]
    fn a_value_that_is_missing_empty_or_leads_elsewhere_is_refused() {
        for (template, meaning, cause) in [
            ("clusters/{{ cluster.labels.env }}", Meaning::Path, "cluster.labels.env"),
            ("clusters/{{ cluster.labels.blank }}", Meaning::Path, "a name is empty"),
            ("clusters/{{ cluster.labels.blank }}/", Meaning::Path, "a name is empty"),
            ("{{ cluster.annotations.root }}", Meaning::Path, "a name is empty"),
            ("clusters/{{ cluster.annotations.up }}", Meaning::Path, "lead elsewhere"),
            ("clusters/{{ cluster.annotations.here }}", Meaning::Path, "lead elsewhere"),
            ("{{ cluster.annotations.code }}", Meaning::Path, "lead elsewhere"),
            ("{{ cluster.labels }}", Meaning::Path, "not text"),
            ("{{ cluster.labels.blank }}", Meaning::Version, "comes to nothing"),
            ("{{ cluster.labels.tier }}", Meaning::Version, "Edge"),
            ("{{ cluster.labels.tier }}", Meaning::Namespace, "cannot name a namespace"),
            ("-{{ cluster.name }}", Meaning::ReleaseName, "cannot name a release"),
        ] {
            let error = expanded(template, meaning).unwrap_err();
            assert!(error.contains(cause), "{template}: {error}");
        }
    }

    #[test]
    fn nothing_in_a_template_can_grow_or_loop() {
        let doubling = format!("{{{{ 'aaaaaaaa'{} }}}}", "|replace('a','aaaaaaaa')".repeat(12));
        for (template, cause) in [
            ("{{ 'a' * 99999999999 }}", "no arithmetic"),
            ("{% for a in cluster.name %}{{ a }}{% endfor %}", "only statement"),
            ("{%- set a = 1 %}", "only statement"),
            ("{{ range(99999) }}", "unknown"),
            (&doubling, "replace takes"),
            (&format!("{{{{ {} }}}}", "(".repeat(500)), "more than 100"),
        ] {
            let error = expanded(template, Meaning::Path).unwrap_err();
            assert!(error.contains(cause), "{template}: {error}");
        }
    }
}
