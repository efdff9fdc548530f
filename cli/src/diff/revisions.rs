//! What differs between two revisions of one owner, on the clusters that it selects now.

use std::str::FromStr;

use anyhow::{Context, ensure};
use spokesync_hub::preview::{Forecast, Preview};

use crate::{history::Revised, names::Namespaces};

/// `A..B`, or `A` for the difference to the newest revision.
#[derive(Clone, Copy)]
pub struct Range(i64, Option<i64>);

impl FromStr for Range {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let number = |text: &str| {
            text.parse().map_err(|_| "write it as A..B, with two numbers from `spokesync history`")
        };
        match text.split_once("..") {
            Some((from, to)) if !to.is_empty() => Ok(Self(number(from)?, Some(number(to)?))),
            _ => Ok(Self(number(text.trim_end_matches(".."))?, None)),
        }
    }
}

pub async fn compare(
    revised: &Revised,
    Range(from, to): Range,
    namespaces: &Namespaces,
) -> anyhow::Result<Forecast> {
    let history = &revised.status.history;
    let newest = history.revisions.first().with_context(|| format!("{} has no revision", revised.title()))?;
    let numbers = [from, to.unwrap_or(newest.number)];
    for number in numbers {
        ensure!(
            history.get(number).is_some(),
            "{} has no revision {number}; see `spokesync history`",
            revised.title()
        );
    }
    let owner = &revised.owner.id;
    let only = owner.as_binding().map(|name| &**name);
    Preview::load(&revised.kube, &namespaces.hub, only).await?.compare_revisions(owner, numbers).await
}
