//! What an import has to tell its user. Equal findings about many objects are said once.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
};

use crate::output::plain;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Weight {
    Gap,
    Step,
    Needless,
}

/// For each finding, the objects that it is about.
#[derive(Default)]
pub struct Findings(BTreeMap<(Weight, String), BTreeSet<String>>);

impl Findings {
    fn add(&mut self, weight: Weight, subject: &str, message: String) {
        self.0.entry((weight, message)).or_default().insert(subject.into());
    }

    /// Something that has no counterpart, or could not be read.
    pub fn gap(&mut self, subject: &str, message: impl Into<String>) {
        self.add(Weight::Gap, subject, message.into());
    }

    /// Something that the user must do for the result to work.
    pub fn step(&mut self, subject: &str, message: impl Into<String>) {
        self.add(Weight::Step, subject, message.into());
    }

    /// Something that is left out because its purpose is served anyway.
    pub fn needless(&mut self, subject: &str, message: impl Into<String>) {
        self.add(Weight::Needless, subject, message.into());
    }

    pub fn has_gaps(&self) -> bool {
        self.0.keys().any(|(weight, _)| *weight == Weight::Gap)
    }
}

impl fmt::Display for Findings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut last = None;
        for ((weight, message), subjects) in &self.0 {
            if last.replace(*weight) != Some(*weight) {
                let heading = match weight {
                    Weight::Gap => "Not carried over",
                    Weight::Step => "For you to do",
                    Weight::Needless => "Not needed",
                };
                writeln!(f, "{heading}:")?;
            }
            writeln!(f, "  {}", plain(message))?;
            for subject in subjects {
                writeln!(f, "      {}", plain(subject))?;
            }
        }
        Ok(())
    }
}
