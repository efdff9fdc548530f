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
    /// The clusters that are left out, by their error.
    failures: BTreeMap<String, Vec<ClusterName>>,
}

impl Findings {
    fn compare(self, title: String, before: &Outcomes, mut after: Outcomes) -> anyhow::Result<Forecast> {
        after.retain(|cluster, _| before.contains_key(cluster));
        let groups = group(before, &after, &self.secrets.finder()?);
        let describe = |(error, clusters): (String, Vec<ClusterName>)| match &clusters[..] {
            [only] => format!("{only} is left out: {error}"),
            _ => format!("{} and {} more are left out: {error}", clusters[0], clusters.len() - 1),
        };
        let errors = Vec::from_iter(self.failures.into_iter().map(describe));
        let errors = BTreeMap::from_iter((!errors.is_empty()).then_some((title, errors)));
        Ok(Forecast { groups, errors, unforeseen: self.unforeseen, ..Forecast::default() })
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
        let before = self.outcomes_at(owner, Some(from), None, &mut findings).await?;
        let after = self.outcomes_at(owner, Some(to), None, &mut findings).await?;
        findings.compare(self.view().title(owner), &before, after)
    }

    /// What the second cluster has that differs from the first. Each is at the revision that is given with it.
    pub(super) async fn compare_clusters(
        &mut self,
        owner: &OwnerId,
        [(first, from), (second, to)]: [(ClusterName, Option<i64>); 2],
    ) -> anyhow::Result<Forecast> {
        self.render_owner(owner).await?;
        let mut findings = Findings::default();
        let before = self.outcomes_at(owner, from, Some(&first), &mut findings).await?;
        let after = self.outcomes_at(owner, to, Some(&second), &mut findings).await?;
        let before = before.into_values().map(|outcome| (second.clone(), outcome)).collect();
        findings.compare(self.view().title(owner), &before, after)
    }

    pub(super) async fn render_owner(&mut self, owner: &OwnerId) -> anyhow::Result<()> {
        match owner.as_delivery() {
            Some(id) => self.render_deliveries(Some(&Name::new(id.namespace(), id.name()))).await,
            None => Ok(()),
        }
    }

    /// What the owner has on each of its clusters, or on `only` one, at a revision of its history or as it is now. It
    /// fails if that is known for none.
    async fn outcomes_at(
        &mut self,
        owner: &OwnerId,
        revision: Option<i64>,
        only: Option<&ClusterName>,
        findings: &mut Findings,
    ) -> anyhow::Result<Outcomes> {
        if let Some(number) = revision {
            self.hub.handle(Input::SupposedRevision(owner.clone(), number), now());
            self.settle().await?;
        }
        let view = self.view();
        if revision.is_none()
            && let Some(error) = view.errors(owner).into_iter().next()
        {
            bail!("{error}");
        }
        findings.secrets.extend(&view.secrets());
        findings.unforeseen.extend(view.blind_spots().into_iter().map(|spot| (spot.owner, spot.stage)));
        let is_meant = |cluster: &&ClusterName| {
            only.is_none_or(|only| only == *cluster)
                && self.live.as_ref().is_none_or(|live| live.reaches(cluster))
        };
        let (mut outcomes, mut last_error) = (Outcomes::new(), None);
        for cluster in view.destinations(owner).filter(is_meant) {
            if let Some(error) = revision.and_then(|number| view.replay_error(owner, number, cluster)) {
                findings.failures.entry(error.clone()).or_default().push(cluster.clone());
                last_error = Some(error);
            } else {
                let mut desired = view.outcome(cluster);
                desired.retain(|unit, _| OwnerId::of_unit(unit).as_ref() == Some(owner));
                outcomes.insert(cluster.clone(), desired);
            }
        }
        if let Some(error) = last_error.filter(|_| outcomes.is_empty()) {
            bail!("{error}");
        }
        ensure!(
            !outcomes.is_empty(),
            "{} selects no cluster, so there is nothing to render it for",
            view.title(owner)
        );
        Ok(outcomes)
    }
}
