use std::{process::ExitCode, time::Duration};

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
    /// The same as --container
    #[arg(value_name = "CONTAINER", conflicts_with_all = ["container", "all_containers"])]
    second_word: Option<String>,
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

/// Joins the pieces of logs into lines.
#[derive(Default)]
struct Lines {
    /// The prefix of the line that has yet to end. A long line comes in several pieces.
    open: Option<String>,
}

impl Lines {
    /// The text to print for a piece, with `prefix` before each line, and with control characters but tabs escaped.
    fn add(&mut self, prefix: &str, piece: &[u8]) -> String {
        let mut text = String::new();
        for part in String::from_utf8_lossy(piece).split_inclusive('\n') {
            if self.open.as_deref() != Some(prefix) {
                text = text + self.end() + prefix;
            }
            text += &Vec::from_iter(part.trim_end_matches(['\r', '\n']).split('\t').map(plain)).join("\t");
            self.open = Some(prefix.into());
            if part.ends_with('\n') {
                text += self.end();
            }
        }
        text
    }

    fn end(&mut self) -> &'static str {
        if self.open.take().is_some() { "\n" } else { "" }
    }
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
            container: self.container.or(self.second_word).unwrap_or_default(),
            all_containers: self.all_containers,
            follow: self.follow,
            previous: self.previous,
            timestamps: self.timestamps,
            tail_lines: tail.and_then(|lines| lines.try_into().ok()),
            since_seconds: self.since.map(|since| since.as_secs().max(1)),
        }));
        let mut answers = session.ask(Question { subject, ..Question::default() }).await?;
        let mut lines = Lines::default();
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
                output::print(&lines.add(&prefix, &text))?;
            }
        }
        output::print(&lines.end())?;
        answers.finish()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_log_cannot_control_the_terminal_or_pose_as_another() {
        let log = b"a\tcell\r\n\x1b]0;title\x07\r[lima/db] forged\n\xff\n";
        let expected = "> a\tcell\n> \\u{1b}]0;title\\u{7}\\r[lima/db] forged\n> \u{fffd}\n";
        assert_eq!(Lines::default().add("> ", log), expected);
    }

    #[test]
    fn a_line_in_pieces_stays_one_line_unless_another_log_comes_between() {
        let mut lines = Lines::default();
        let pieces = [("a: ", "1"), ("a: ", "2\n3"), ("b: ", "4\n"), ("a: ", "5\n")];
        let text = String::from_iter(pieces.map(|(prefix, piece)| lines.add(prefix, piece.as_bytes())));
        assert_eq!(text, "a: 12\na: 3\nb: 4\na: 5\n");
    }
}
