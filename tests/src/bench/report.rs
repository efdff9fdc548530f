//! Figures, their targets, and how they are shown.

use std::fmt;

use serde_json::{Value, json};

#[derive(Default)]
pub struct Report {
    pub sections: Vec<Section>,
}

pub struct Section {
    pub title: &'static str,
    pub figures: Vec<Figure>,
}

pub struct Figure {
    pub name: &'static str,
    unit: &'static str,
    pub target: Target,
    /// One value for each round.
    pub ours: Vec<f64>,
    /// The floor, or whatever else the name says that it is compared with. May be empty.
    pub reference: Vec<f64>,
}

#[derive(Clone, Copy)]
pub enum Target {
    None,
    /// For the median, as a multiple of the reference's.
    Times(f64),
    /// For the median, as a difference from the reference's.
    Plus(f64),
    /// For every round.
    AtMost(f64),
}

/// By nearest rank.
pub fn percentile(values: &[f64], percent: usize) -> f64 {
    let mut sorted = values.to_vec();
    sorted.sort_by(f64::total_cmp);
    sorted[(sorted.len() * percent).div_ceil(100).max(1) - 1]
}

pub fn median(values: &[f64]) -> f64 {
    percentile(values, 50)
}

impl Section {
    pub fn new(title: &'static str) -> Self {
        Self { title, figures: Vec::new() }
    }

    pub fn add(&mut self, name: &'static str, unit: &'static str, target: Target, ours: f64) {
        self.figure(name, unit, target).ours.push(ours);
    }

    pub fn compare(
        &mut self,
        name: &'static str,
        unit: &'static str,
        target: Target,
        (ours, reference): (f64, f64),
    ) {
        let figure = self.figure(name, unit, target);
        figure.ours.push(ours);
        figure.reference.push(reference);
    }

    fn figure(&mut self, name: &'static str, unit: &'static str, target: Target) -> &mut Figure {
        let index = self.figures.iter().position(|figure| figure.name == name).unwrap_or_else(|| {
            self.figures.push(Figure { name, unit, target, ours: Vec::new(), reference: Vec::new() });
            self.figures.len() - 1
        });
        &mut self.figures[index]
    }
}

impl Figure {
    pub fn ratio(&self) -> Option<f64> {
        let reference = (!self.reference.is_empty()).then(|| median(&self.reference));
        reference.filter(|reference| *reference > 0.0).map(|reference| median(&self.ours) / reference)
    }

    pub fn is_met(&self) -> Option<bool> {
        Some(match self.target {
            Target::None => return None,
            Target::Times(limit) => median(&self.ours) <= limit * median(&self.reference),
            Target::Plus(limit) => median(&self.ours) <= limit + median(&self.reference),
            Target::AtMost(limit) => percentile(&self.ours, 100) <= limit,
        })
    }

    fn spread(&self, values: &[f64]) -> String {
        if values.is_empty() {
            return String::new();
        }
        let [least, middle, most] = [0, 50, 100].map(|percent| rounded(percentile(values, percent)));
        let range = if least == most { String::new() } else { format!("({least}–{most})") };
        Vec::from_iter([&middle, self.unit, &range].into_iter().filter(|part| !part.is_empty())).join(" ")
    }
}

fn rounded(value: f64) -> String {
    let decimals = match value {
        _ if value.fract() == 0.0 => 0,
        ..10.0 => 2,
        ..100.0 => 1,
        _ => 0,
    };
    format!("{value:.decimals$}")
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::None => Ok(()),
            Self::Times(limit) => write!(f, "≤ {limit} ×"),
            Self::Plus(limit) => write!(f, "≤ {limit} more"),
            Self::AtMost(limit) => write!(f, "≤ {limit}"),
        }
    }
}

/// A Markdown table, padded for a terminal.
impl fmt::Display for Section {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let row = |figure: &Figure| {
            let verdict = if figure.is_met() == Some(false) { ", **missed**" } else { "" };
            [
                figure.name.into(),
                figure.spread(&figure.ours),
                figure.spread(&figure.reference),
                figure.ratio().map(|ratio| format!("{ratio:.2}")).unwrap_or_default(),
                format!("{}{verdict}", figure.target),
            ]
        };
        let mut rows =
            vec![["Median (least–most)", "spokesync", "Reference", "Ratio", "Target"].map(String::from)];
        rows.extend(self.figures.iter().map(row));
        let widths: [_; 5] =
            std::array::from_fn(|column| rows.iter().map(|row| row[column].chars().count()).max().unwrap());
        rows.insert(1, widths.map(|width| "-".repeat(width)));
        writeln!(f, "### {}\n", self.title)?;
        for row in rows {
            let cells: Vec<_> =
                row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}")).collect();
            writeln!(f, "| {} |", cells.join(" | "))?;
        }
        Ok(())
    }
}

impl Report {
    pub fn to_json(&self) -> Value {
        let figure = |figure: &Figure| {
            json!({
                "name": figure.name, "unit": figure.unit, "rounds": figure.ours, "referenceRounds": figure.reference,
                "median": median(&figure.ours), "ratio": figure.ratio(), "target": figure.target.to_string(),
                "met": figure.is_met(),
            })
        };
        let section = |section: &Section| json!({"title": section.title, "figures": Vec::from_iter(section.figures.iter().map(figure))});
        self.sections.iter().map(section).collect()
    }
}
