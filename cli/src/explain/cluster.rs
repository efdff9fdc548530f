//! Explains a cluster.

use std::{collections::BTreeMap, fmt};

use serde::Serialize;
use spokesync_api::{UnitState, names::ClusterName};
use spokesync_runtime::{RawObject, count};

use super::Inquiry;
use crate::{
    clusters::Row,
    output::{HEADING, labels, plain},
};

/// How many lines of each list are shown without `-o`.
const SHOWN: usize = 10;

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Answer {
    #[serde(flatten)]
    row: Row,
    selected_by: Vec<String>,
    /// For each owner that does not select the cluster, the reason why.
    misses: BTreeMap<String, String>,
    /// A line for each unit that is not ready on the cluster.
    problems: Vec<String>,
}

impl Answer {
    pub(super) async fn new(inquiry: &Inquiry<'_>, object: &RawObject) -> anyhow::Result<Self> {
        let mut preview = inquiry.preview(None).await?;
        preview.read_deliveries(None).await?;
        let view = preview.view();
        let row = Row::new(object.decode()?);
        let name: ClusterName = row.name.parse()?;
        let owners = view.owners().map(|owner| (view.title(&owner), view.cluster_miss(&owner, &name)));
        let (selecting, others): (Vec<_>, Vec<_>) = owners.partition(|(_, miss)| miss.is_none());
        let unready = row.report.units.iter().filter(|unit| unit.state != UnitState::Ready);
        let problems = unready.map(|unit| {
            let part = if unit.component.is_empty() {
                String::new()
            } else {
                format!(", component {}", unit.component)
            };
            format!("{} {}{part} is {:?}: {}", unit.owner.kind, unit.owner.name, unit.state, unit.message)
        });
        Ok(Self {
            selected_by: selecting.into_iter().map(|(owner, _)| owner).collect(),
            misses: others.into_iter().filter_map(|(owner, miss)| Some((owner, miss?))).collect(),
            problems: problems.collect(),
            row,
        })
    }
}

fn write_list(f: &mut fmt::Formatter<'_>, heading: &str, lines: &[String]) -> fmt::Result {
    if !lines.is_empty() {
        writeln!(f, "\n{heading}:")?;
    }
    lines.iter().take(SHOWN).try_for_each(|line| writeln!(f, "  {}", plain(line)))?;
    if lines.len() > SHOWN {
        writeln!(f, "  and {} more; -o yaml has all", lines.len() - SHOWN)
    } else {
        Ok(())
    }
}

impl fmt::Display for Answer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { row, selected_by, misses, problems } = self;
        writeln!(f, "{HEADING}Cluster {} is {}.{HEADING:#}", row.name, plain(&row.state))?;
        if !row.message.is_empty() {
            writeln!(f, "  {}", plain(&row.message))?;
        }
        writeln!(f, "  labels: {}", plain(&labels(&row.labels)))?;
        if row.held_deletions > 0 {
            let objects = count(row.held_deletions as usize, "object");
            writeln!(
                f,
                "  the removal of {objects} is held; `spokesync confirm {}` says why, and asks",
                row.name
            )?;
        }
        if selected_by.is_empty() {
            writeln!(f, "\nNo policy or Delivery selects it.")?;
        }
        write_list(f, "Selected by", selected_by)?;
        write_list(f, "Not ready there", problems)?;
        let misses = Vec::from_iter(misses.iter().map(|(owner, miss)| format!("{owner}: {miss}")));
        write_list(f, "Not selected by", &misses)
    }
}
