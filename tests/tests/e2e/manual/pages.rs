//! Reads the manual's Markdown, as far as the tests need it.

use std::{
    collections::BTreeSet,
    fs,
    path::{Path, PathBuf},
};

use spokesync_tests::repository;

pub struct Page {
    pub path: PathBuf,
    text: String,
}

/// A fenced block of code.
pub struct Block {
    pub language: String,
    pub line_number: usize,
    pub text: String,
}

/// What a block has the reader run.
pub struct Command {
    pub line: String,
    /// The lines that it is shown to print. An `sh` block shows none.
    pub output: Vec<String>,
}

/// The files under `folder` whose names end so, in the order of their paths.
pub fn files_under(folder: &Path, ending: &str) -> Vec<PathBuf> {
    let mut files = Vec::new();
    for path in fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
        if path.is_dir() {
            files.extend(files_under(&path, ending));
        } else if path.to_string_lossy().ends_with(ending) {
            files.push(path);
        }
    }
    files.sort();
    files
}

pub fn all_pages() -> Vec<Page> {
    let top = ["README.md", "ARCHITECTURE.md", "CHANGELOG.md"].map(|name| repository().join(name));
    top.into_iter().chain(files_under(&repository().join("docs"), ".md")).map(Page::read).collect()
}

impl Page {
    pub fn read(path: PathBuf) -> Self {
        Self { text: fs::read_to_string(&path).unwrap(), path }
    }

    pub fn blocks(&self) -> Vec<Block> {
        let mut blocks = Vec::new();
        let mut lines = self.text.lines().zip(1..);
        while let Some((line, line_number)) = lines.next() {
            let Some(language) = line.trim_start().strip_prefix("```") else { continue };
            let indent = line.len() - line.trim_start().len();
            let body = lines.by_ref().map(|(line, _)| line).take_while(|line| line.trim() != "```");
            let text =
                String::from_iter(body.map(|line| format!("{}\n", line.get(indent..).unwrap_or_default())));
            blocks.push(Block { language: language.into(), line_number, text });
        }
        blocks
    }

    /// The text outside the blocks of code.
    fn prose(&self) -> String {
        self.text.split("```").step_by(2).collect()
    }

    pub fn links(&self) -> Vec<String> {
        let prose = self.prose();
        prose.split("](").skip(1).map(|rest| rest.split(')').next().unwrap().into()).collect()
    }

    /// The anchors that GitHub gives the headings.
    pub fn anchors(&self) -> BTreeSet<String> {
        let anchor = |heading: &str| {
            let mut words = heading.trim_start_matches('#').trim().to_lowercase().replace(' ', "-");
            words.retain(|letter| letter.is_alphanumeric() || letter == '-' || letter == '_');
            words
        };
        self.prose().lines().filter(|line| line.starts_with('#')).map(anchor).collect()
    }
}

impl Block {
    pub fn commands(&self) -> Vec<Command> {
        let text = self.text.replace("\\\n", " ");
        let mut commands = Vec::new();
        if self.language == "sh" {
            commands.push(Command { line: text, output: Vec::new() });
        } else if self.language == "console" {
            for line in text.lines() {
                if let Some(line) = line.strip_prefix("$ ") {
                    commands.push(Command { line: line.into(), output: Vec::new() });
                } else if let Some(command) = commands.last_mut() {
                    command.output.push(line.into());
                }
            }
        }
        commands
    }
}
