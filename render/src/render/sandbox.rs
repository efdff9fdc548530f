//! Templates run in processes of their own, under a limit on memory. Fuel counts a template's steps but not
//! their size, and forty steps can ask for a terabyte.
//!
//! A worker reads one order from each line of its input. It answers with a line that has the length of what
//! follows, which is the text or an error.

use std::{
    fs,
    io::{self, BufRead, Write},
    path::{Path, PathBuf},
    process::{ExitCode, Stdio},
    sync::{Mutex, PoisonError},
};

use anyhow::{Context, anyhow, bail};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    process::{Child, ChildStdin, ChildStdout},
    runtime::Handle,
};

use super::{
    jinja::{Loader, expand_here},
    within_deadline,
};
use crate::{
    Artifact,
    artifact::resolve,
    process::{Program, failure},
    yaml,
};

/// A program that is given this as its first argument must call `expand_templates`.
pub const EXPAND_TEMPLATES: &str = "--internal-expand-templates";
const NAME: &str = "jinja";
/// How many idle workers are kept for later templates. Starting a worker costs more than most templates do.
const IDLE_WORKERS: usize = 2;

#[derive(Serialize, Deserialize)]
struct Order {
    name: String,
    template: String,
    context: Value,
    includes: Option<Includes>,
}

#[derive(Serialize, Deserialize)]
struct Includes {
    /// An artifact's folder, which has no links.
    folder: PathBuf,
    /// The paths that cannot be read, each with the reason.
    gaps: Vec<(String, String)>,
}

pub struct Sandbox {
    program: PathBuf,
    idle: Mutex<Vec<Worker>>,
}

struct Worker {
    child: Child,
    orders: ChildStdin,
    answers: BufReader<ChildStdout>,
}

impl Sandbox {
    /// Makes a sandbox whose workers are further processes of the program that is running.
    pub fn of_this_program() -> anyhow::Result<Self> {
        let program = std::env::current_exe().context("cannot find its own program")?;
        Ok(Self { program, idle: Mutex::default() })
    }

    /// Expands a template in a worker. This blocks the thread.
    pub(super) fn expand(
        &self,
        name: &str,
        template: &str,
        context: &Value,
        includes: Option<&Artifact>,
    ) -> anyhow::Result<String> {
        let includes = includes.map(|files| Includes {
            folder: files.root().into(),
            gaps: files.gaps.iter().map(|(path, gap)| (path.clone(), gap.explain(path))).collect(),
        });
        let order =
            Order { name: name.into(), template: template.into(), context: context.clone(), includes };
        let idle = || self.idle.lock().unwrap_or_else(PoisonError::into_inner);
        let waiting = idle().pop().and_then(Worker::if_alive);
        let mut worker = waiting.map_or_else(|| Worker::start(&self.program), Ok)?;
        let answer = Handle::current().block_on(within_deadline(name, worker.ask(&order)))?;
        let mut idle = idle();
        if idle.len() < IDLE_WORKERS {
            idle.push(worker);
        }
        answer.map_err(|error| anyhow!(error))
    }
}

impl Worker {
    fn start(program: &Path) -> anyhow::Result<Self> {
        let mut program = Program::at(program, NAME, Path::new("/"));
        program.command.arg(EXPAND_TEMPLATES).stdin(Stdio::piped());
        // The hub's allocator would keep the addresses of freed memory, and those count towards the limit.
        program.command.env("_RJEM_MALLOC_CONF", "retain:false,background_thread:false,dirty_decay_ms:0");
        let mut child = program.spawn()?;
        let orders = child.stdin.take().context("it has no pipes")?;
        let answers = child.stdout.take().context("it has no pipes")?;
        Ok(Self { child, orders, answers: BufReader::new(answers) })
    }

    fn if_alive(mut self) -> Option<Self> {
        matches!(self.child.try_wait(), Ok(None)).then_some(self)
    }

    /// Sends an order, and reads the answer. The inner error is the template's. After an outer error, the worker cannot
    /// be used again.
    async fn ask(&mut self, order: &Order) -> anyhow::Result<Result<String, String>> {
        self.orders.write_all(format!("{}\n", serde_json::to_string(order)?).as_bytes()).await?;
        let mut header = String::new();
        self.answers.read_line(&mut header).await?;
        let Some((verdict, length)) = header.trim_end().split_once(' ') else {
            let mut complaints = Vec::new();
            self.child.stderr.take().context("it has no pipes")?.read_to_end(&mut complaints).await?;
            bail!(failure(NAME, self.child.wait().await?, &complaints));
        };
        let mut text = vec![0; length.parse()?];
        self.answers.read_exact(&mut text).await?;
        let text = String::from_utf8(text)?;
        Ok(if verdict == "ok" { Ok(text) } else { Err(text) })
    }
}

fn loader(Includes { folder, gaps }: Includes) -> Loader {
    Box::new(move |path| {
        let inside = resolve("", path).with_context(|| format!("{path} is outside the Source"))?;
        if let Some((_, why)) = gaps.iter().find(|(gap, _)| Path::new(&inside).starts_with(gap)) {
            bail!("{why}");
        }
        let bytes = fs::read(folder.join(&inside))
            .ok()
            .with_context(|| format!("there is no {inside} in the Source"))?;
        Ok(yaml::text(path, &bytes)?.into())
    })
}

/// The main loop of a worker process. It ends when its input does.
pub fn expand_templates() -> ExitCode {
    let serve = || {
        for line in io::stdin().lock().lines() {
            let Order { name, template, context, includes } = serde_json::from_str(&line?)?;
            let (verdict, text) = match expand_here(&name, &template, &context, includes.map(loader)) {
                Ok(text) => ("ok", text),
                Err(error) => ("error", format!("{error:#}")),
            };
            let mut output = io::stdout().lock();
            write!(output, "{verdict} {}\n{text}", text.len())?;
            output.flush()?;
        }
        anyhow::Ok(())
    };
    serve().inspect_err(|error| eprintln!("{error:#}")).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}
