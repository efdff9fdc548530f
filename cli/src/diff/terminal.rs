//! A forecast as text for a terminal.

use std::fmt;

use spokesync_hub::preview::{Forecast, Gravity, Group, ObjectChange};

use super::words::summary;
use crate::output::{BAD, GOOD, HEADING, NOTABLE, plain, some_of};

pub struct ForTerminal<'a, T>(pub &'a T);

impl fmt::Display for ForTerminal<'_, Forecast> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Forecast { errors, groups, unforeseen, unanswered, notes: _ } = self.0;
        for (owner, errors) in errors {
            writeln!(f, "{BAD}{} would have errors:{BAD:#}", plain(owner))?;
            errors.iter().try_for_each(|error| writeln!(f, "  {}", plain(error)))?;
            writeln!(f)?;
        }
        for Group { clusters, changes } in groups {
            writeln!(f, "{HEADING}{} would:{HEADING:#}", some_of(clusters))?;
            changes.iter().try_for_each(|change| write!(f, "{}", ForTerminal(change)))?;
            writeln!(f)?;
        }
        for (reason, clusters) in unanswered {
            writeln!(f, "{BAD}{} did not answer:{BAD:#} {}\n", some_of(clusters), plain(reason))?;
        }
        for (owner, stage) in unforeseen {
            let (owner, stage) = (plain(owner), plain(stage));
            writeln!(
                f,
                "{NOTABLE}{owner} may change or lose objects after {stage}{NOTABLE:#}, which reads from a cluster.\n"
            )?;
        }
        if !unforeseen.is_empty() {
            writeln!(f, "As far as can be seen from here:")?;
        }
        writeln!(f, "{}", summary(self.0, |bad| format!("{BAD}{bad}{BAD:#}")))
    }
}

impl fmt::Display for ForTerminal<'_, ObjectChange> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ObjectChange { effect, object, note, diff } = self.0;
        let (style, verb) = match effect.verb() {
            (verb, Gravity::Grave) => (BAD, verb.to_uppercase()),
            (verb, Gravity::Notable) => (NOTABLE, verb.into()),
            (verb, Gravity::Harmless) => (GOOD, verb.into()),
        };
        let note = note.as_ref().map(|note| format!(" ({})", plain(note))).unwrap_or_default();
        writeln!(f, "  {style}{verb:6}{style:#} {}{note}", plain(object))?;
        for line in diff.lines() {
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
