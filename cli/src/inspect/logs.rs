use std::{process::ExitCode, sync::LazyLock, time::Duration};

use regex::Regex;
use spokesync_api::Right;
use spokesync_proto::wire::{LogLines, LogQuestion, Question, item::Item, question::Subject};
use spokesync_runtime::{KubeArgs, abbreviate};

use super::{Scope, answers::Event, namespace_of};
use crate::{
    names::Namespaces,
    output::{self, plain},
};

/// How many lines of each log are printed for a selector, as in kubectl.
const TAIL_WITH_A_SELECTOR: i64 = 10;

#[derive(clap::Args)]
#[command(after_help = "Examples:\n  spokesync logs web-6b7f9-x2k4q -n shop --cluster oslo --previous\n  \
                        spokesync logs deployment/web -n shop --clusters env=prod --tail 5 -f")]
pub struct Logs {
    /// A pod, or TYPE/NAME for the pods of a workload or a Service
    #[arg(value_name = "POD", required_unless_present = "selector", conflicts_with = "selector")]
    object: Option<String>,
    /// Read the pods whose labels match, as in app=web
    #[arg(long, short = 'l')]
    selector: Option<String>,
    /// The container [default: each pod's default container]
    #[arg(long, short, value_name = "NAME")]
    container: Option<String>,
    /// Read all containers, init containers too
    #[arg(long, conflicts_with = "container")]
    all_containers: bool,
    /// Go on printing new lines, for at most an hour
    #[arg(long, short)]
    follow: bool,
    /// Read the log of the container's last run, as after a crash
    #[arg(long, short)]
    previous: bool,
    /// Print only this many of the last lines, or all for -1 [default: all, or 10 with -l]
    #[arg(long, value_name = "LINES", allow_negative_numbers = true)]
    tail: Option<i64>,
    /// Print only the lines that are newer than this, as in 5m
    #[arg(long, value_name = "DURATION", value_parser = humantime::parse_duration)]
    since: Option<Duration>,
    /// Start each line with its time
    #[arg(long)]
    timestamps: bool,
    /// Start each line with its pod and container, even if there is only one
    #[arg(long)]
    prefix: bool,
    #[command(flatten)]
    scope: Scope,
}

/// The lines, each after `prefix`. Colours are dropped, and all other control characters but tabs are escaped.
fn lines(prefix: &str, text: &[u8]) -> String {
    static COLOUR: LazyLock<Option<Regex>> = LazyLock::new(|| Regex::new("\x1b\\[[0-9;]*m").ok());
    let text = String::from_utf8_lossy(text);
    let text = COLOUR.as_ref().map_or(text.clone(), |colour| colour.replace_all(&text, ""));
    let harmless = |line: &str| Vec::from_iter(line.split('\t').map(plain)).join("\t");
    text.lines().map(|line| format!("{prefix}{}\n", harmless(line))).collect()
}

impl Logs {
    pub async fn run(self, args: &KubeArgs, namespaces: &Namespaces) -> anyhow::Result<ExitCode> {
        let kube = args.connect().await?;
        let session = self.scope.open(&kube, namespaces, Right::Logs).await?;
        let object = self.object.unwrap_or_default();
        let (kind, name) = object.split_once('/').unwrap_or(("pods", &object));
        let tail = self.tail.or(self.selector.is_some().then_some(TAIL_WITH_A_SELECTOR));
        let subject = Some(Subject::Logs(LogQuestion {
            namespace: namespace_of(&kube, namespaces, false),
            r#type: kind.into(),
            name: name.into(),
            label_selector: self.selector.unwrap_or_default(),
            container: self.container.unwrap_or_default(),
            all_containers: self.all_containers,
            follow: self.follow,
            previous: self.previous,
            timestamps: self.timestamps,
            tail_lines: tail.and_then(|lines| lines.try_into().ok()),
            since_seconds: self.since.map(|since| since.as_secs().max(1)),
        }));
        let mut answers = session.ask(Question { subject, ..Question::default() }).await?;
        while let Some(event) = answers.next().await {
            if let Event::Item(cluster, Item::Log(LogLines { source, is_one_of_several, text })) = event {
                let source = plain(&abbreviate(&source, 320));
                let prefix = if self.scope.is_wide() {
                    format!("[{cluster}/{source}] ")
                } else if is_one_of_several || self.prefix {
                    format!("[{source}] ")
                } else {
                    String::new()
                };
                output::print(&lines(&prefix, &text))?;
            }
        }
        answers.finish()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_log_cannot_control_the_terminal_or_pose_as_another() {
        let log = b"\x1b[1;31mred\x1b[0m\tcell\r\n\x1b]0;title\x07\r[lima/db] forged\n\xff";
        let expected = "> red\tcell\n> \\u{1b}]0;title\\u{7}\\r[lima/db] forged\n> \u{fffd}\n";
        assert_eq!(lines("> ", log), expected);
    }
}
