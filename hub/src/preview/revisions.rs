//! What differs between two revisions of one owner, or between two of its clusters.

use std::collections::BTreeMap;

use anyhow::{bail, ensure};
use spokesync_api::names::ClusterName;
use spokesync_hub_core::{Input, model::OwnerId};
use spokesync_proto::DesiredState;
use spokesync_render::render::Secrets;
use spokesync_runtime::Name;

use super::{Preview, compare::group, forecast::Forecast};
use crate::shell::now;

type Outcomes = BTreeMap<ClusterName, DesiredState>;

/// What has turned up while the two sides were rendered.
#[derive(Default)]
struct Findings {
    secrets: Secrets,
    unforeseen: BTreeMap<String, String>,
}

impl Findings {
    fn compare(self, before: &Outcomes, after: &Outcomes) -> anyhow::Result<Forecast> {
        let groups = group(before, after, &self.secrets.finder()?);
        Ok(Forecast { groups, unforeseen: self.unforeseen, ..Forecast::default() })
    }
}

impl Preview {
    /// Compares two revisions on the clusters that the owner selects now.
    pub async fn compare_revisions(
        &mut self,
        owner: &OwnerId,
        [from, to]: [i64; 2],
    ) -> anyhow::Result<Forecast> {
        self.render_owner(owner).await?;
        let mut findings = Findings::default();
        let before = self.outcomes_at(owner, Some(from), &mut findings).await?;
        let after = self.outcomes_at(owner, Some(to), &mut findings).await?;
        findings.compare(&before, &after)
    }

    /// What the second cluster has that differs from the first. Each is at the revision that is given with it.
    pub(super) async fn compare_clusters(
        &mut self,
        owner: &OwnerId,
        [(first, from), (second, to)]: [(ClusterName, Option<i64>); 2],
    ) -> anyhow::Result<Forecast> {
        self.render_owner(owner).await?;
        let mut findings = Findings::default();
        let before = self.outcomes_at(owner, from, &mut findings).await?.remove(&first);
        let after = self.outcomes_at(owner, to, &mut findings).await?.remove(&second);
        let [before, after] = [before, after].map(|side| [(second.clone(), side.unwrap_or_default())].into());
        findings.compare(&before, &after)
    }

    pub(super) async fn render_owner(&mut self, owner: &OwnerId) -> anyhow::Result<()> {
        match owner.as_delivery() {
            Some(id) => self.render_deliveries(Some(&Name::new(id.namespace(), id.name()))).await,
            None => Ok(()),
        }
    }

    /// What the owner has on each of its clusters, at a revision of its history or as it is now.
    async fn outcomes_at(
        &mut self,
        owner: &OwnerId,
        revision: Option<i64>,
        findings: &mut Findings,
    ) -> anyhow::Result<Outcomes> {
        if let Some(number) = revision {
            self.hub.handle(Input::SupposedRevision(owner.clone(), number), now());
            self.settle().await?;
        }
        let view = self.view();
        let error = match revision {
            Some(number) => view.replay_error(owner, number),
            None => view.errors(owner).into_iter().next(),
        };
        if let Some(error) = error {
            bail!("{error}");
        }
        findings.secrets.extend(&view.secrets());
        findings.unforeseen.extend(view.blind_spots().into_iter().map(|spot| (spot.owner, spot.stage)));
        let of_the_owner = |cluster: &ClusterName| {
            let mut desired = view.outcome(cluster);
            desired.retain(|unit, _| OwnerId::of_unit(unit).as_ref() == Some(owner));
            (cluster.clone(), desired)
        };
        let in_reach = |cluster: &&ClusterName| self.live.as_ref().is_none_or(|live| live.reaches(cluster));
        let outcomes = Outcomes::from_iter(view.destinations(owner).filter(in_reach).map(of_the_owner));
        ensure!(
            !outcomes.is_empty(),
            "{} selects no cluster, so there is nothing to render it for",
            view.title(owner)
        );
        Ok(outcomes)
    }
}
