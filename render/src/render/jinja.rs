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

/// About a second's work.
const FUEL: u64 = 20_000_000;

/// The parser can recurse once for each token, and `check` runs in no process of its own.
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

/// It blocks.
pub fn expand(
    recipe: &Recipe,
    name: &str,
    template: &str,
    context: &Value,
    includes: Option<&Arc<Artifact>>,
) -> anyhow::Result<String> {
    match recipe.sandbox.as_deref().filter(|_| ["{{", "{%"].iter().any(|start| template.contains(start))) {
        Some(sandbox) => sandbox.expand(name, template, context, includes.map(Arc::as_ref)),
        None => {
            let loader = |files: Arc<Artifact>| Box::new(move |path: &str| read(&files, path)) as Loader;
            expand_here(name, template, context, includes.cloned().map(loader))
        }
    }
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

/// It only parses. Compiling would compute the template's constants, which can be of any size. What is wrong with a long
/// template shows when it is rendered.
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

/// The innermost error is that of the template which was included last.
fn explain(error: &Error) -> String {
    let inner = std::iter::successors(Some(error), |error| std::error::Error::source(*error)?.downcast_ref());
    let error = inner.last().unwrap_or(error);
    let cause = match error.kind() {
        ErrorKind::OutOfFuel => "it takes too many steps; look for a long loop".into(),
        ErrorKind::WriteFailure => format!("its output is larger than {} MiB", MAX_OUTPUT_BYTES >> 20),
        kind => format!("{kind}{}", error.detail().map(|detail| format!(": {detail}")).unwrap_or_default()),
    };
    // It can quote a value of any size.
    format!("{:.1024}:{}: {cause:.16384}", error.name().unwrap_or("template"), error.line().unwrap_or(1))
}

/// Whether it may read other files. It looks for words, as this matters most for a template that is broken.
pub fn may_include(template: &str) -> bool {
    let is_such_a_tag = |tag: &str| {
        let tag = tag.trim_start_matches(['-', '+']).trim_start();
        ["include", "import", "from", "extends"].iter().any(|word| tag.starts_with(word))
    };
    template.split("{%").skip(1).any(is_such_a_tag)
}

fn environment<'a>(includes: Option<Loader>) -> Environment<'a> {
    let mut environment = Environment::new();
    environment.set_undefined_behavior(UndefinedBehavior::Strict);
    environment.set_auto_escape_callback(|_| AutoEscape::None);
    environment.set_fuel(Some(FUEL));
    environment.set_formatter(as_in_yaml);
    // For the name of what is undefined.
    environment.set_debug(true);
    environment.remove_global("debug");
    filters::add_to(&mut environment);
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    if let Some(load) = includes {
        environment.set_loader(move |path| load(path).map(Some).map_err(filters::invalid));
    }
    environment
}

/// The library prints `True` and `None`, of which YAML would take the second for a word.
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
