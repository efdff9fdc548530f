//! The result of `diff`, and its form for a terminal.

use std::{collections::BTreeMap, fmt};

use serde::Serialize;

use super::changes::{Change, Effect, Group};
use crate::output::{BAD, GOOD, HEADING, NOTABLE, count, plain, some_of};

#[derive(Serialize)]
pub struct Forecast {
    /// The errors that the change would introduce, by the title of the object that would have them.
    pub errors: BTreeMap<String, Vec<String>>,
    pub groups: Vec<Group>,
    /// The owners whose changes cannot all be previewed, each with the stage that reads from a cluster. What comes
    /// after that stage may change too.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub unforeseen: BTreeMap<String, String>,
}

impl Forecast {
    pub fn is_empty(&self) -> bool {
        self.errors.is_empty() && self.groups.is_empty() && self.unforeseen.is_empty()
    }

    /// One sentence on how many clusters would change. `stress` marks the part about losses.
    pub fn summary(&self, stress: impl Fn(String) -> String) -> String {
        let clusters = |test: fn(&Change) -> bool| {
            let groups = self.groups.iter().filter(|group| group.changes.iter().any(test));
            groups.map(|group| group.clusters.len()).sum()
        };
        match (clusters(|_| true), clusters(|change| change.effect == Effect::Lose)) {
            (0, _) => "No cluster would change.".into(),
            (changed, 0) => format!("{} would change, and lose nothing.", count(changed, "cluster")),
            (changed, losing) => {
                let losses = stress(format!("{losing} would lose objects"));
                format!("{} would change, and {losses}.", count(changed, "cluster"))
            }
        }
    }
}

impl fmt::Display for Forecast {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (owner, errors) in &self.errors {
            writeln!(f, "{BAD}{} would have errors:{BAD:#}", plain(owner))?;
            errors.iter().try_for_each(|error| writeln!(f, "  {}", plain(error)))?;
            writeln!(f)?;
        }
        for Group { clusters, changes } in &self.groups {
            writeln!(f, "{HEADING}{} would:{HEADING:#}", some_of(clusters))?;
            changes.iter().try_for_each(|change| write!(f, "{change}"))?;
            writeln!(f)?;
        }
        for (owner, stage) in &self.unforeseen {
            let owner = plain(owner);
            writeln!(
                f,
                "{NOTABLE}{owner} may change or lose objects after {stage}{NOTABLE:#}, which reads from a cluster.\n"
            )?;
        }
        if !self.unforeseen.is_empty() {
            writeln!(f, "As far as can be seen from here:")?;
        }
        writeln!(f, "{}", self.summary(|losses| format!("{BAD}{losses}{BAD:#}")))
    }
}

impl fmt::Display for Change {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (style, verb) = match self.effect {
            Effect::Lose => (BAD, "LOSE  "),
            Effect::Change => (NOTABLE, "change"),
            Effect::Gain => (GOOD, "gain  "),
        };
        let note = self.note.map(|note| format!(" ({note})")).unwrap_or_default();
        writeln!(f, "  {style}{verb}{style:#} {}{note}", plain(&self.object))?;
        for line in self.diff.lines() {
            let style = match line.chars().next() {
                Some('-') => BAD,
                Some('+') => GOOD,
                _ => anstyle::Style::new(),
            };
            writeln!(f, "    {style}{}{style:#}", plain(line))?;
        }
        Ok(())
    }
}
