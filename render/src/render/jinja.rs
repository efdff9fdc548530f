//! Jinja, with no clock, no randomness and no file outside the Source.

use std::{io, sync::Arc};

use anyhow::anyhow;
use minijinja::{AutoEscape, Environment, Error, ErrorKind, Output, State, UndefinedBehavior, value::Serde};
use serde_json::Value;
use spokesync_api::{Files, Stage};
use spokesync_expression::contained;

use super::{MAX_OUTPUT_BYTES, Recipe, filters};
use crate::{
    Artifact,
    yaml::{self, Object},
};

/// The limit on a template's steps, which is about a second's work.
const FUEL: u64 = 20_000_000;

/// The most tokens that `check` parses. The parser can recurse once for each token, and `check` does not run in a
/// worker process.
const MAX_CHECKED_TOKENS: usize = 2000;

/// Reads a template that another includes.
pub type Loader = Box<dyn Fn(&str) -> anyhow::Result<String> + Send + Sync>;

pub fn stage(recipe: &Recipe, stage: &Stage, files: &Files, context: &Value) -> anyhow::Result<Vec<Object>> {
    let artifact = stage.source_ref.as_ref().map(|_| recipe.files(stage)).transpose()?;
    let (name, template) = match files.inline.as_str() {
        "" => (files.path.as_str(), read(recipe.files(stage)?, &files.path)?),
        inline => ("inline", inline.into()),
    };
    yaml::objects(
        &format!("the output of {name}"),
        expand(recipe, name, &template, context, artifact)?.as_bytes(),
    )
}

fn read(artifact: &Artifact, path: &str) -> anyhow::Result<String> {
    Ok(yaml::text(path, &artifact.read(path)?)?.into())
}

/// Expands a template, in a worker process if the recipe has a sandbox and the template has any tags or expressions.
/// This blocks the thread.
pub fn expand(
    recipe: &Recipe,
    name: &str,
    template: &str,
    context: &Value,
    includes: Option<&Arc<Artifact>>,
) -> anyhow::Result<String> {
    let has_jinja_syntax = ["{{", "{%"].iter().any(|start| template.contains(start));
    if has_jinja_syntax && let Some(sandbox) = recipe.sandbox.as_deref() {
        return sandbox.expand(name, template, context, includes.map(Arc::as_ref));
    }
    let loader = |files: Arc<Artifact>| Box::new(move |path: &str| read(&files, path)) as Loader;
    expand_here(name, template, context, includes.cloned().map(loader))
}

pub fn expand_here(
    name: &str,
    template: &str,
    context: &Value,
    includes: Option<Loader>,
) -> anyhow::Result<String> {
    let render = || {
        let mut output = Bounded(Vec::new());
        let result = environment(includes)
            .template_from_named_str(name, template)
            .and_then(|template| template.render_captured_to(Serde(context), &mut output).map(drop));
        result.map(|()| String::from_utf8_lossy(&output.0).into_owned()).map_err(|error| explain(&error))
    };
    contained(render).map_err(|error| anyhow!(error))
}

/// Checks a template's syntax. It only parses, because compiling would compute the template's constants, which can be
/// of any size. A long template is not checked, so its errors show only when it is rendered.
pub fn check(name: &str, template: &str) -> anyhow::Result<()> {
    let tokens = minijinja::machinery::tokenize(template, false, Default::default());
    if tokens.map_while(Result::ok).nth(MAX_CHECKED_TOKENS).is_some() {
        return Ok(());
    }
    let parse = || {
        minijinja::machinery::parse(template, name, Default::default())
            .map(drop)
            .map_err(|error| explain(&error))
    };
    contained(parse).map_err(|error| anyhow!(error))
}

/// Describes the innermost error, which is the one in the template that was included last.
fn explain(error: &Error) -> String {
    let inner = std::iter::successors(Some(error), |error| std::error::Error::source(*error)?.downcast_ref());
    let error = inner.last().unwrap_or(error);
    // The error can quote a value of any size, so the message is cut.
    format!(
        "{:.1024}:{}: {:.16384}",
        error.name().unwrap_or("template"),
        error.line().unwrap_or(1),
        cause(error)
    )
}

/// Describes an error without its place.
pub fn cause(error: &Error) -> String {
    match error.kind() {
        ErrorKind::OutOfFuel => "it takes too many steps; look for a long loop".into(),
        ErrorKind::WriteFailure => format!("its output is larger than {} MiB", MAX_OUTPUT_BYTES >> 20),
        kind => format!("{kind}{}", error.detail().map(|detail| format!(": {detail}")).unwrap_or_default()),
    }
}

/// Whether a template may read other files. This searches for words and does not parse, because the result matters most
/// for a template that is broken.
pub fn may_include(template: &str) -> bool {
    let reads_a_file = |tag: &str| {
        let tag = tag.trim_start_matches(['-', '+']).trim_start();
        ["include", "import", "from", "extends"].iter().any(|word| tag.starts_with(word))
    };
    template.split("{%").skip(1).any(reads_a_file)
}

fn environment<'a>(includes: Option<Loader>) -> Environment<'a> {
    let mut environment = Environment::new();
    environment.set_undefined_behavior(UndefinedBehavior::Strict);
    environment.set_auto_escape_callback(|_| AutoEscape::None);
    environment.set_fuel(Some(FUEL));
    environment.set_formatter(as_in_yaml);
    // In debug mode, an error names the variable that is undefined.
    environment.set_debug(true);
    environment.remove_global("debug");
    filters::add_to(&mut environment);
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    if let Some(load) = includes {
        environment.set_loader(move |path| load(path).map(Some).map_err(filters::invalid));
    }
    environment
}

/// Prints booleans and none as YAML spells them. The library would print `True` and `None`, and YAML takes `None` for a
/// string.
fn as_in_yaml(
    output: &mut Output<'_>,
    state: &mut State<'_, '_>,
    value: &minijinja::Value,
) -> Result<(), Error> {
    filters::ensure_defined(state, value)?;
    match value.kind() {
        minijinja::value::ValueKind::None => Ok(output.write_str("null")?),
        minijinja::value::ValueKind::Bool => Ok(write!(output, "{}", value.is_true())?),
        _ => minijinja::escape_formatter(output, state, value),
    }
}

struct Bounded(Vec<u8>);

impl io::Write for Bounded {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.0.len() + bytes.len() > MAX_OUTPUT_BYTES {
            Err(io::ErrorKind::FileTooLarge.into())
        } else {
            self.0.write(bytes)
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
