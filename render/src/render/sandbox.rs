//! A tenant's template runs in a process of its own. Fuel counts its steps but not their size, and forty
//! steps can ask for a terabyte.

use std::{
    fs,
    io::{self, Write},
    path::{Path, PathBuf},
    process::ExitCode,
};

use anyhow::Context;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio::runtime::Handle;

use super::{
    MAX_OUTPUT_BYTES,
    jinja::{Loader, expand_here},
    within_deadline,
};
use crate::{artifact::resolve, process::Program, tree::scratch, yaml};

/// A program that is given this as its first argument must call `expand_template`.
pub const EXPAND_TEMPLATE: &str = "--internal-expand-template";
const ORDER_FILE: &str = "order.json";

#[derive(Serialize, Deserialize)]
struct Order {
    name: String,
    template: String,
    context: Value,
    /// An artifact's folder, which has no links.
    includes: Option<PathBuf>,
}

pub fn expand(
    program: &Path,
    name: &str,
    template: &str,
    context: &Value,
    includes: Option<&Path>,
) -> anyhow::Result<String> {
    let order = Order {
        name: name.into(),
        template: template.into(),
        context: context.clone(),
        includes: includes.map(Into::into),
    };
    let folder = scratch()?;
    fs::write(folder.path().join(ORDER_FILE), serde_json::to_vec(&order)?)?;
    let mut program = Program::at(program, "jinja", folder.path());
    program.command.arg(EXPAND_TEMPLATE);
    let output =
        Handle::current().block_on(within_deadline(name, program.output(MAX_OUTPUT_BYTES as u64)))?;
    Ok(String::from_utf8(output)?)
}

pub fn expand_template() -> ExitCode {
    let run = || {
        let Order { name, template, context, includes } = serde_json::from_slice(&fs::read(ORDER_FILE)?)?;
        let loader = |folder: PathBuf| -> Loader {
            Box::new(move |path| {
                let inside = resolve("", path).with_context(|| format!("{path} is outside the Source"))?;
                let bytes = fs::read(folder.join(&inside))
                    .ok()
                    .with_context(|| format!("there is no {inside} in the Source"))?;
                Ok(yaml::text(path, &bytes)?.into())
            })
        };
        let text = expand_here(&name, &template, &context, includes.map(loader))?;
        anyhow::Ok(io::stdout().write_all(text.as_bytes()).and_then(|()| io::stdout().flush())?)
    };
    run().inspect_err(|error| eprintln!("{error:#}")).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}
