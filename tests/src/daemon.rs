//! A process that the lab has started.

use std::{
    fs,
    io::{Read, Write},
    net::TcpStream,
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::{Child, Command, ExitStatus},
};

use serde_json::Value;

use crate::eventually;

/// Dropping it kills it. If a test is failing, that also prints the end of its log.
pub struct Daemon {
    name: String,
    child: Child,
    log: PathBuf,
}

impl Daemon {
    /// `group` is a process group, or 0 for a new one.
    pub(crate) fn start(mut command: Command, folder: &Path, name: &str, group: i32) -> Self {
        let log = tempfile::Builder::new().prefix(&format!("{name}-")).suffix(".log").tempfile_in(folder);
        let (file, log) = log.unwrap().keep().unwrap();
        command.stdout(file.try_clone().unwrap()).stderr(file).process_group(group);
        let child = command.spawn().unwrap_or_else(|error| panic!("cannot start {name}: {error}"));
        Self { name: name.into(), child, log }
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn log(&self) -> String {
        fs::read_to_string(&self.log).unwrap_or_default()
    }

    /// The first line of its JSON log that has `text` in it.
    #[track_caller]
    pub fn wait_for_log(&self, text: &str) -> Value {
        eventually(|| {
            let log = self.log();
            let line =
                log.lines().find(|line| line.contains(text)).and_then(|line| serde_json::from_str(line).ok());
            line.ok_or_else(|| format!("{} has not logged {text:?}", self.name))
        })
    }

    pub fn print_end_of_log(&self) {
        let log = self.log();
        let lines: Vec<_> = log.lines().collect();
        eprintln!("--- {}\n{}", self.name, lines[lines.len().saturating_sub(25)..].join("\n"));
    }

    pub fn assert_running(&mut self) {
        assert_eq!(self.child.try_wait().unwrap(), None, "{} has ended", self.name);
    }

    #[track_caller]
    pub fn wait_for_exit(&mut self) -> ExitStatus {
        eventually(|| self.child.try_wait().unwrap().ok_or_else(|| format!("{} is still running", self.name)))
    }

    /// Sends SIGTERM, and expects a clean end.
    #[track_caller]
    pub fn stop(&mut self) {
        self.assert_running();
        self.signal("TERM");
        assert!(self.wait_for_exit().success(), "{} did not end cleanly", self.name);
    }

    pub fn signal(&self, name: &str) {
        let kill = Command::new("sh").args(["-c", "kill -s $0 $1", name, &self.id().to_string()]).status();
        assert!(kill.unwrap().success());
    }

    pub fn kill(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }

    /// The whole answer to a GET on its `--metrics-listen` address.
    pub fn probe(&self, path: &str) -> String {
        let line = self.wait_for_log("serving metrics and probes");
        let mut socket = TcpStream::connect(line["address"].as_str().unwrap()).unwrap();
        socket.write_all(format!("GET {path} HTTP/1.0\r\n\r\n").as_bytes()).unwrap();
        let mut answer = String::new();
        socket.read_to_string(&mut answer).unwrap();
        answer
    }

    /// The sum of the series that start with `prefix`.
    pub fn metric(&self, prefix: &str) -> f64 {
        sum_of_series(&self.probe("/metrics"), |series| series.starts_with(prefix))
    }
}

pub(crate) fn sum_of_series(metrics: &str, counts: impl Fn(&str) -> bool) -> f64 {
    let samples =
        metrics.lines().filter_map(|line| line.rsplit_once(' ')).filter(|(series, _)| counts(series));
    samples.map(|(_, value)| value.parse::<f64>().unwrap()).sum()
}

impl Drop for Daemon {
    fn drop(&mut self) {
        self.kill();
        if std::thread::panicking() {
            self.print_end_of_log();
        }
    }
}
