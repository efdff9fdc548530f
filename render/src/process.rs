//! Runs programs such as git and helm: with no environment but what is given, no shell, a limit on output and memory,
//! and nothing left running when the caller stops waiting.

use std::{
    fs::OpenOptions,
    io::Write,
    os::unix::fs::OpenOptionsExt,
    path::Path,
    process::{ExitStatus, Stdio},
    sync::LazyLock,
    time::Duration,
};

use anyhow::{Context, ensure};
use prometheus::IntCounterVec;
use rustix::process::{Pid, Signal, kill_process_group};
use spokesync_runtime::metrics;
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWriteExt},
    process::{Child, Command},
};

const MAX_ERROR_BYTES: u64 = 16 * 1024;
/// The limit on heap and stacks. A few lines of a template can ask for any amount.
const MAX_MEMORY_BYTES: u64 = 1 << 30;

static RUNS: LazyLock<IntCounterVec> = LazyLock::new(|| {
    metrics::counters(
        "spokesync_hub_program_runs_total",
        "Starts of programs such as git, helm, kustomize and sops, and of the workers that run templates.",
        &["program"],
    )
});

/// A program has ended with a failure.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct Exit {
    pub code: Option<i32>,
    message: String,
}

/// Writes a file for a program to read.
pub fn write_private(path: &Path, content: &[u8], mode: u32) -> anyhow::Result<()> {
    let mut file = OpenOptions::new().write(true).create(true).truncate(true).mode(mode).open(path)?;
    Ok(file.write_all(content)?)
}

pub struct Program {
    name: &'static str,
    pub command: Command,
    input: Vec<u8>,
}

/// A program's process group, which is killed on drop, so that children such as git's ssh end with the program.
struct Group(Option<Pid>);

impl Drop for Group {
    fn drop(&mut self) {
        if let Some(group) = self.0 {
            let _ = kill_process_group(group, Signal::KILL);
        }
    }
}

impl Program {
    pub fn new(name: &'static str, folder: &Path) -> anyhow::Result<Self> {
        let path = which::which(name).ok().with_context(|| format!("{name} is not on PATH; install it"))?;
        Ok(Self::at(&path, name, folder))
    }

    pub fn at(path: &Path, name: &'static str, folder: &Path) -> Self {
        let mut command = Command::new(path);
        command.env_clear().current_dir(folder).process_group(0).kill_on_drop(true);
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        Self { name, command, input: Vec::new() }
    }

    /// Gives the program `input` on stdin. This is for data that must not be written to disk.
    pub fn reading(mut self, input: impl Into<Vec<u8>>) -> Self {
        self.command.stdin(Stdio::piped());
        Self { input: input.into(), ..self }
    }

    pub async fn output(self, max_bytes: u64) -> anyhow::Result<Vec<u8>> {
        let mut output = Vec::new();
        self.run(&mut output, max_bytes).await.map(|_| output)
    }

    pub fn spawn(mut self) -> anyhow::Result<Child> {
        RUNS.with_label_values(&[self.name]).inc();
        let child = self.command.spawn().with_context(|| format!("cannot start {}", self.name))?;
        #[cfg(target_os = "linux")]
        if let Some(child) = pid(&child) {
            use rustix::process::{Resource, Rlimit, prlimit};
            let limit = Rlimit { current: Some(MAX_MEMORY_BYTES), maximum: Some(MAX_MEMORY_BYTES) };
            // `prlimit` fails only if the program has ended, or has a lower limit already.
            let _ = prlimit(Some(child), Resource::Data, limit);
        }
        Ok(child)
    }

    /// Runs the program to its end, and returns the start of what it has written to stderr.
    pub async fn run(mut self, output: &mut (impl Write + Send), max_bytes: u64) -> anyhow::Result<Vec<u8>> {
        let name = self.name;
        let input = std::mem::take(&mut self.input);
        let mut child = self.spawn()?;
        let stdin = child.stdin.take();
        let feed = async move {
            if let Some(mut stdin) = stdin {
                // If the program stops reading, its own error says why.
                let _ = stdin.write_all(&input).await;
            }
            anyhow::Ok(())
        };
        let mut group = Group(pid(&child));
        let stdout = child.stdout.take().context("it has no pipes")?;
        let mut stderr = child.stderr.take().context("it has no pipes")?;
        let complaints = async {
            let mut text = Vec::new();
            (&mut stderr).take(MAX_ERROR_BYTES).read_to_end(&mut text).await?;
            tokio::io::copy(&mut stderr, &mut tokio::io::sink()).await?;
            anyhow::Ok(text)
        };
        let ((), (), complaints) =
            tokio::try_join!(feed, copy(stdout, output, max_bytes), complaints).with_context(|| name)?;
        let status = child.wait().await?;
        // The program has ended, so its ID may be reused by another process, which must not be killed.
        group.0 = None;
        ensure!(status.success(), Exit { code: status.code(), message: failure(name, status, &complaints) });
        Ok(complaints)
    }
}

fn pid(child: &Child) -> Option<Pid> {
    Pid::from_raw(child.id()?.try_into().ok()?)
}

/// Why a program has failed, from what it wrote to stderr.
pub fn failure(name: &str, status: ExitStatus, complaints: &[u8]) -> String {
    let text = String::from_utf8_lossy(complaints);
    let is_exhausted_go = text.contains("fatal error: ")
        && ["out of memory", "cannot allocate memory"].iter().any(|words| text.contains(words));
    if is_exhausted_go || text.starts_with("memory allocation of ") {
        return format!("{name} needs more than {} MiB of memory", MAX_MEMORY_BYTES >> 20);
    }
    let is_cause = |line: &&str| {
        !["Use --debug", "level=WARN", "level=INFO", "# Warning", "hint:"]
            .iter()
            .any(|noise| line.starts_with(noise))
    };
    let words = Vec::from_iter(text.lines().filter(is_cause).flat_map(str::split_whitespace)).join(" ");
    if words.is_empty() {
        format!("{name}: {status}")
    } else {
        format!("{name}: {}", words.trim_start_matches("Error: "))
    }
}

async fn copy(mut from: impl AsyncRead + Unpin, to: &mut impl Write, max_bytes: u64) -> anyhow::Result<()> {
    let mut buffer = vec![0; 64 * 1024];
    let mut total = 0;
    while let count @ 1.. = from.read(&mut buffer).await? {
        total += count as u64;
        ensure!(total <= max_bytes, "its output is larger than {} MiB", max_bytes >> 20);
        to.write_all(&buffer[..count])?;
    }
    Ok(())
}

/// The version of `helm` or `kustomize`.
pub async fn program_version(name: &'static str) -> anyhow::Result<String> {
    let mut program = Program::new(name, Path::new("/"))?;
    program.command.arg("version");
    if name == "helm" {
        program.command.arg("--template={{.Version}}");
    }
    let output = tokio::time::timeout(Duration::from_secs(30), program.output(1024))
        .await
        .context("it does not answer")??;
    Ok(String::from_utf8_lossy(&output).trim().into())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::block_on;

    fn shell(script: &str, folder: &Path) -> Program {
        let mut program = Program::new("sh", folder).unwrap();
        program.command.args(["-c", script]);
        program
    }

    #[test]
    fn a_program_gets_no_environment_and_only_so_much_output() {
        let run = |script, limit| block_on(shell(script, Path::new("/")).output(limit));
        assert_eq!(run("echo \"[$HOME$CARGO]\"", 9).unwrap(), b"[]\n");
        assert!(
            format!("{:#}", run("while :; do echo more; done", 1 << 20).unwrap_err())
                .contains("larger than 1 MiB")
        );
        assert_eq!(run("echo 'Error: no' >&2; exit 1", 9).unwrap_err().to_string(), "sh: no");
    }

    #[test]
    fn a_program_that_is_given_up_ends_with_its_children() {
        let folder = tempfile::tempdir().unwrap();
        let child =
            || std::fs::read_to_string(folder.path().join("child")).ok().filter(|id| id.ends_with('\n'));
        block_on(async {
            let started = async {
                while child().is_none() {
                    tokio::time::sleep(Duration::from_millis(5)).await;
                }
            };
            tokio::select! {
                result = shell("/bin/sleep 600 & echo $! > child; wait", folder.path()).output(9) => panic!("{result:?}"),
                () = started => {}
            }
        });
        let has_ended = || {
            std::thread::sleep(Duration::from_millis(5));
            std::fs::read_to_string(format!("/proc/{}/stat", child().unwrap().trim()))
                .map_or(true, |stat| stat.contains(") Z"))
        };
        assert!((0..6000).any(|_| has_ended()));
    }
}
