//! What differs between two revisions of one owner, on the clusters that it selects now.

use std::{collections::BTreeMap, str::FromStr};

use anyhow::{Context, bail, ensure};
use spokesync_api::names::ClusterName;
use spokesync_hub::preview::{Forecast, Preview, compare::group};
use spokesync_hub_core::model::OwnerId;
use spokesync_proto::DesiredState;
use spokesync_render::render::Secrets;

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
    let only = owner.as_binding().map_or("", |name| name);
    let mut preview =
        Preview::load(&revised.kube, &namespaces.hub, Some(only).filter(|name| !name.is_empty())).await?;
    if owner.as_delivery().is_some() {
        preview.render_deliveries(Some(&revised.owner.name)).await?;
    }
    let mut secrets = Secrets::default();
    let mut unforeseen = Vec::new();
    let mut outcome_at = async |number| {
        preview.suppose_revision(owner.clone(), number).await?;
        let view = preview.view();
        if let Some(error) = view.replay_error(owner, number) {
            bail!("{error}");
        }
        secrets.extend(&view.secrets());
        unforeseen.extend(view.blind_spots().into_iter().map(|spot| (spot.owner, spot.stage)));
        let of_the_owner = |cluster: &ClusterName| {
            let mut desired: DesiredState = view.outcome(cluster);
            desired.retain(|unit, _| OwnerId::of_unit(unit).as_ref() == Some(owner));
            (cluster.clone(), desired)
        };
        Ok(BTreeMap::from_iter(view.destinations(owner).map(of_the_owner)))
    };
    let before = outcome_at(numbers[0]).await?;
    let after = outcome_at(numbers[1]).await?;
    ensure!(
        !after.is_empty(),
        "{} selects no cluster, so there is nothing to render it for",
        revised.title()
    );
    let groups = group(&before, &after, &secrets.finder()?);
    Ok(Forecast { groups, unforeseen: unforeseen.into_iter().collect(), ..Forecast::default() })
}
