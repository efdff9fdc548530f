//! How results are shown. Styles are dropped where stdout is no terminal, or `NO_COLOR` is set.

use std::{fmt::Display, io::Write};

use anstyle::{AnsiColor, Style};
use serde::Serialize;
use tabwriter::TabWriter;

pub const HEADING: Style = Style::new().bold();
pub const GOOD: Style = AnsiColor::Green.on_default();
pub const NOTABLE: Style = AnsiColor::Yellow.on_default();
pub const BAD: Style = AnsiColor::Red.on_default();

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Format {
    Json,
    Yaml,
}

impl Format {
    pub fn print(self, value: &impl Serialize) -> anyhow::Result<()> {
        Ok(std::io::stdout().write_all(self.text(value)?.as_bytes())?)
    }

    /// The value as a document in which all that could control a terminal is escaped.
    pub fn text(self, value: &impl Serialize) -> anyhow::Result<String> {
        let needs_escape = |c: char| is_harmful(c) && c != '\n' && c != '\t';
        if matches!(self, Self::Yaml) {
            let yaml = serde_saphyr::to_string(value)?;
            // YAML has escapes only in quotes, so such a document is written as JSON, which is YAML too.
            if !yaml.contains(needs_escape) {
                return Ok(yaml);
            }
        }
        let mut text = String::new();
        for c in serde_json::to_string_pretty(value)?.chars() {
            if needs_escape(c) { text += &format!("\\u{:04x}", u32::from(c)) } else { text.push(c) }
        }
        Ok(text + "\n")
    }
}

#[derive(clap::Args)]
pub struct Output {
    /// Print the full result in a machine-readable format
    #[arg(long = "output", short = 'o', env = "SPOKESYNC_OUTPUT")]
    pub format: Option<Format>,
}

impl Output {
    pub fn print(&self, result: &(impl Serialize + Display)) -> anyhow::Result<()> {
        self.format.map_or_else(|| print(result), |format| format.print(result))
    }
}

pub fn print(text: &impl Display) -> anyhow::Result<()> {
    Ok(anstream::stdout().write_all(text.to_string().as_bytes())?)
}

pub fn no_effect(flag: &str, reason: &str) {
    eprintln!("{flag} has no effect here, as {}.", plain(reason));
}

fn is_harmful(c: char) -> bool {
    // These separate lines, or change the direction in which a terminal lays out the text.
    c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// Escapes control characters, so that text from a cluster or a file cannot control the terminal.
pub fn plain(text: &str) -> String {
    text.chars().map(|c| if is_harmful(c) { c.escape_debug().to_string() } else { c.into() }).collect()
}

/// Lays out a table as kubectl does.
pub fn table<const N: usize>(header: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> String {
    let rows = [header.map(String::from)].into_iter().chain(rows);
    let text: String = rows.map(|row| row.map(|cell| plain(&cell)).join("\t") + "\n").collect();
    let mut aligned = TabWriter::new(Vec::new()).padding(3);
    // Writing to a Vec cannot fail.
    let _ = aligned.write_all(text.as_bytes());
    let aligned = aligned.into_inner().unwrap_or_default();
    String::from_utf8_lossy(&aligned).lines().map(|line| line.trim_end().to_owned() + "\n").collect()
}

/// Lists the first few names, as in `a, b, c, d, e and 7 more`.
pub fn some_of(names: &[impl Display]) -> String {
    const SHOWN: usize = 5;
    let shown = Vec::from_iter(names.iter().take(SHOWN).map(ToString::to_string)).join(", ");
    if names.len() > SHOWN { format!("{shown} and {} more", names.len() - SHOWN) } else { shown }
}

/// Formats labels as `--selector` takes them.
pub fn labels<'a>(labels: impl IntoIterator<Item = (&'a String, &'a String)>) -> String {
    Vec::from_iter(labels.into_iter().map(|(key, value)| format!("{key}={value}"))).join(",")
}
