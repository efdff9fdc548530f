//! From the rows of all clusters to a collector's result. No expression is evaluated here.

use std::cmp::Ordering;

use spokesync_api::{AggregationError, CollectorResult, Destination, RowError, names::ClusterName};

use super::{
    collector::{Collector, Role, Row},
    datum::Datum,
};

pub struct Table {
    pub result: CollectorResult,
    /// The lines for the `status.errors` of the Binding that names the collector.
    pub faults: Vec<String>,
}

type Cells<'a> = &'a [Result<Datum, String>];

/// Builds a collector's result from `rows`, which must be sorted by cluster. Rows that do not fit into `room` bytes are
/// left out, and `room` is reduced by the bytes that are used.
pub fn tabulate<'a>(
    collector: &Collector,
    rows: impl Iterator<Item = (&'a ClusterName, &'a Row)> + Clone,
    room: &mut usize,
) -> Table {
    let columns = &collector.columns;
    let kept = rows.clone().filter_map(|(cluster, row)| match row {
        Row::Kept(cells) => Some((cluster, &cells[..])),
        Row::Dropped | Row::FilterFailed(_) => None,
    });
    let mut table = Table { result: CollectorResult::default(), faults: Vec::new() };
    table.result.name = collector.name.clone();
    table.result.column_names = columns.iter().map(|column| column.name.clone()).collect();

    let filter_error = rows.clone().find_map(|(cluster, row)| match row {
        Row::FilterFailed(error) => Some(("", cluster, error)),
        Row::Dropped | Row::Kept(_) => None,
    });
    let cell_errors = columns.iter().enumerate().filter_map(|(index, column)| {
        kept.clone()
            .find_map(|(cluster, cells)| Some((column.name.as_str(), cluster, cells[index].as_ref().err()?)))
    });
    for (column, cluster, error) in filter_error.into_iter().chain(cell_errors) {
        let wec = Destination { cluster_id: cluster.to_string() };
        table.result.row_errors.push(RowError { wec, column_name: column.into(), error: error.clone() });
    }

    let output: Vec<Vec<Datum>> = if columns.iter().all(|column| column.role == Role::Select) {
        let cell = |cell: &Result<Datum, String>| cell.clone().unwrap_or(Datum::Null);
        kept.take(collector.limit).map(|(_, cells)| cells.iter().map(cell).collect()).collect()
    } else {
        table.aggregate(collector, kept.filter(|(_, cells)| cells.iter().all(Result::is_ok)).collect())
    };
    for data in output {
        let row = spokesync_api::Row { columns: data.iter().map(Datum::to_cell).collect() };
        let Some(left) = room.checked_sub(serde_json::json!(row).to_string().len() + 1) else {
            table.faults.push(format!(
                "the result of collector {} is too large to store, so rows are left out",
                collector.name
            ));
            break;
        };
        *room = left;
        table.result.rows.push(row);
    }
    table
}

impl Table {
    fn aggregate(
        &mut self,
        collector: &Collector,
        mut rows: Vec<(&ClusterName, Cells<'_>)>,
    ) -> Vec<Vec<Datum>> {
        let keys = collector.columns.iter().filter(|column| column.role == Role::GroupBy).count();
        for (index, column) in
            collector.columns.iter().enumerate().skip(keys).filter(|(_, c)| c.role != Role::Count)
        {
            let error = match rows.iter().find(|(_, cells)| number(&cells[index]).is_none()) {
                Some((cluster, _)) => {
                    let name = &collector.name;
                    let column = &column.name;
                    self.faults
                        .push(format!("column {column} of collector {name} has a subject that is no number"));
                    format!("the subject is no number on cluster {cluster}, and counts as 0")
                }
                None if column.role == Role::Average && rows.is_empty() && keys == 0 => {
                    "no values to average".into()
                }
                None => continue,
            };
            self.result.aggregation_errors.push(AggregationError { column_name: column.name.clone(), error });
        }

        let order = |(_, a): &(_, Cells<'_>), (_, b): &(_, Cells<'_>)| {
            let pairs = a[..keys].iter().flatten().zip(b[..keys].iter().flatten());
            pairs.fold(Ordering::Equal, |so_far, (a, b)| so_far.then_with(|| a.group_order(b)))
        };
        // The sort is stable, so each sum is taken in the order of the clusters' names.
        rows.sort_by(order);
        let groups: Vec<_> =
            if keys == 0 { vec![&rows[..]] } else { rows.chunk_by(|a, b| order(a, b).is_eq()).collect() };
        let combine = |group: &[(_, Cells<'_>)]| {
            let cell = |(index, role)| fold(role, group.iter().map(|(_, cells)| &cells[index]));
            collector.columns.iter().map(|column| column.role).enumerate().map(cell).collect()
        };
        groups.into_iter().take(collector.limit).map(combine).collect()
    }
}

fn number(cell: &Result<Datum, String>) -> Option<f64> {
    cell.as_ref().ok()?.as_number()
}

fn fold<'a>(role: Role, cells: impl ExactSizeIterator<Item = &'a Result<Datum, String>> + Clone) -> Datum {
    let count = cells.len();
    let numbers = cells.clone().map(|cell| number(cell).unwrap_or(0.0));
    let sum = || numbers.clone().fold(0.0, |sum, number| sum + number);
    match role {
        Role::Select | Role::GroupBy => cells.flatten().next().cloned().unwrap_or(Datum::Null),
        Role::Count => Datum::Integer(count as i128),
        Role::Sum => Datum::Double(sum()),
        Role::Average => Datum::Double(sum() / count as f64),
        Role::Minimum => Datum::Double(numbers.fold(f64::INFINITY, f64::min)),
        Role::Maximum => Datum::Double(numbers.fold(f64::NEG_INFINITY, f64::max)),
    }
}
