//! Tables that are printed a part at a time. As in kubectl, a column keeps the widest width that it has had.

use std::collections::BTreeMap;

use console::measure_text_width;
use spokesync_runtime::abbreviate;

use crate::output::plain;

/// The most rows of one cluster that wait to be printed.
const MAX_WAITING: usize = 20_000;
const MAX_COLUMNS: usize = 50;
const LONGEST_CELL: usize = 2000;
/// A wider cell does not widen its column, so that one cell cannot blow up all rows.
const WIDEST_COLUMN: usize = 120;

/// The kind as `-o name` writes it, and the header. Rows that agree in both make up one table.
type Table = (String, Vec<String>);

pub struct Row {
    pub table: Table,
    /// The rows of one cluster are printed in this order, and else as they came.
    pub order: i64,
    pub cells: Vec<String>,
}

#[derive(Default)]
pub struct Rows {
    /// Whether names start with their kinds even while there is only one kind.
    pub names_kinds: bool,
    pub lacks_headers: bool,
    /// The rows of the clusters that are still answering.
    waiting: BTreeMap<String, Vec<Row>>,
    ready: Vec<(String, Row)>,
    /// The table that was printed last, and its widths.
    last: Option<(Table, Vec<usize>)>,
}

impl Rows {
    pub fn add(&mut self, cluster: &str, row: Row) {
        let waiting = self.waiting.entry(cluster.into()).or_default();
        waiting.push(row);
        if waiting.len() >= MAX_WAITING {
            self.release(cluster);
        }
    }

    /// Lets the cluster's rows be printed.
    pub fn release(&mut self, cluster: &str) {
        let rows = self.waiting.remove(cluster).into_iter().flatten();
        self.ready.extend(rows.map(|row| (cluster.into(), row)));
    }

    pub fn release_all(&mut self) {
        for cluster in Vec::from_iter(self.waiting.keys().cloned()) {
            self.release(&cluster);
        }
    }

    /// The text of the rows that have been released since the last call.
    pub fn text(&mut self) -> String {
        let mut places = BTreeMap::new();
        let mut tables = Vec::<(_, Vec<_>)>::new();
        for (cluster, Row { table, order, cells }) in self.ready.drain(..) {
            let place = *places.entry(table.clone()).or_insert(tables.len());
            if place == tables.len() {
                tables.push((table, Vec::new()));
            }
            tables[place].1.push(((cluster, order), cells));
        }
        let mut kinds = tables.iter().map(|(table, _)| table).chain(self.last.iter().map(|(table, _)| table));
        let first = kinds.next().map(|(kind, _)| kind);
        self.names_kinds |= kinds.any(|(kind, _)| Some(kind) != first);
        let mut text = String::new();
        for (table, mut rows) in tables {
            rows.sort_by(|a, b| a.0.cmp(&b.0));
            text += &self.part(table, rows.into_iter().map(|(_, cells)| cells).collect());
        }
        text
    }

    fn part(&mut self, table: Table, mut rows: Vec<Vec<String>>) -> String {
        let (kind, header) = &table;
        if let Some(column) = header.iter().position(|title| title == "NAME").filter(|_| self.names_kinds) {
            rows.iter_mut()
                .filter_map(|row| row.get_mut(column))
                .for_each(|name| *name = format!("{kind}/{name}"));
        }
        let mut text = String::new();
        let mut widths = match self.last.take() {
            Some((last, widths)) if last == table => widths,
            _ if self.lacks_headers => Vec::new(),
            last => {
                text += if last.is_some() { "\n" } else { "" };
                rows.insert(0, header.clone());
                Vec::new()
            }
        };
        for row in &mut rows {
            row.truncate(MAX_COLUMNS);
            widths.resize(widths.len().max(row.len()), 0);
            for (cell, width) in row.iter_mut().zip(&mut widths) {
                *cell = plain(&abbreviate(cell, LONGEST_CELL));
                *width = measure_text_width(cell).min(WIDEST_COLUMN).max(*width);
            }
        }
        for row in rows {
            let pad = |(cell, width): (&String, &usize)| {
                format!("{cell}{}", " ".repeat(3 + width.saturating_sub(measure_text_width(cell))))
            };
            text += String::from_iter(row.iter().zip(&widths).map(pad)).trim_end();
            text.push('\n');
        }
        self.last = Some((table, widths));
        text
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn row(kind: &str, name: &str) -> Row {
        let table = (kind.into(), vec!["NAME".into(), "AGE".into()]);
        Row { table, order: 0, cells: vec![name.into(), "1m".into()] }
    }

    #[test]
    fn a_cluster_is_printed_when_it_has_answered_and_later_rows_keep_the_widths() {
        let mut rows = Rows::default();
        rows.add("oslo", row("pod", "a"));
        rows.add("lima", row("pod", "long-name"));
        rows.release("lima");
        assert_eq!(rows.text(), "NAME        AGE\nlong-name   1m\n");
        rows.release("oslo");
        assert_eq!(rows.text(), "a           1m\n");
    }

    #[test]
    fn each_kind_has_its_table_and_no_cell_controls_the_terminal() {
        let mut rows = Rows::default();
        for (kind, name) in [("pod", "a"), ("job.batch", "b\x1b[2J"), ("pod", "c")] {
            rows.add("oslo", row(kind, name));
        }
        rows.release_all();
        let expected =
            "NAME    AGE\npod/a   1m\npod/c   1m\n\nNAME                   AGE\njob.batch/b\\u{1b}[2J   1m\n";
        assert_eq!(rows.text(), expected);
    }
}
