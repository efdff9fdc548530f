//! For a Delivery, or an instance of a Facade.

use std::{collections::BTreeMap, fmt};

use serde::Serialize;
use spokesync_api::{DeliveryStatus, UnitStatus, names::ClusterName};
use spokesync_hub_core::{
    model::{DeliveryId, OwnerId},
    view::View,
};

use super::{Rows, destination, write_states};
use crate::{
    delivery::{Owner, readiness, warnings},
    output::{HEADING, count, plain},
    rollout::setback,
    until::UNREPORTED,
};

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Answer {
    /// `Delivery`, or that of a Facade.
    kind: String,
    delivery: String,
    cluster: Option<ClusterName>,
    /// Why it does not select that one.
    cluster_miss: Option<String>,
    /// What bears on all of them.
    problems: Vec<String>,
    /// On each cluster that it selects.
    states: BTreeMap<ClusterName, String>,
    /// What each component is made of.
    components: BTreeMap<String, Vec<String>>,
    /// From the report of the one cluster.
    units: Vec<UnitStatus>,
}

/// The status names the worst hundred clusters, so any other is no worse than the last of those.
fn state(status: &DeliveryStatus, cluster: &ClusterName) -> String {
    match (status.clusters.iter().find(|listed| listed.name == cluster.as_str()), status.clusters.last()) {
        (Some(own), _) if !own.reason.is_none() => format!("{}: {}", own.reason, own.message),
        (Some(_), _) => "ready".into(),
        (None, Some(last))
            if last.reason.is_none() && status.summary.selected > status.clusters.len() as i64 =>
        {
            "ready".into()
        }
        (None, _) => format!("not known; {}", readiness(&status.conditions).1),
    }
}

fn problems(status: &DeliveryStatus) -> Vec<String> {
    let whole = (status.clusters.is_empty() && !status.conditions.is_empty())
        .then(|| readiness(&status.conditions).1);
    setback(&status.rollout).into_iter().chain(whole.map(Into::into)).chain(warnings(status)).collect()
}

impl Answer {
    pub fn by_status(owner: Owner, only: Option<ClusterName>) -> Self {
        let status = owner.status();
        let listed =
            status.iter().flat_map(|status| status.clusters.iter().map(move |cluster| (status, cluster)));
        let states = listed.filter_map(|(status, cluster)| {
            let name =
                cluster.name.parse().ok().filter(|name| only.as_ref().is_none_or(|only| only == name))?;
            let state = state(status, &name);
            Some((name, state))
        });
        Self {
            states: states.collect(),
            problems: status.as_ref().map_or(vec![UNREPORTED.into()], problems),
            kind: owner.kind,
            delivery: owner.metadata.name.unwrap_or_default(),
            cluster: only,
            ..Self::default()
        }
    }

    pub fn new(
        id: &DeliveryId,
        owner: Owner,
        view: View<'_>,
        only: Option<ClusterName>,
        rows: &Rows,
    ) -> Self {
        let status = owner.status();
        let spec = view.delivery_spec(id).cloned().unwrap_or_default();
        let miss = |cluster| view.cluster_miss(&OwnerId::Delivery(id.clone()), cluster);
        let [namespace, name] =
            [owner.metadata.namespace, owner.metadata.name].map(Option::unwrap_or_default);
        let unserved = view.why_unserved(&namespace);
        let asked = view.cluster_names().filter(|cluster| only.as_ref().is_none_or(|only| only == *cluster));
        let selected = asked.filter(|cluster| miss(cluster).is_none());
        let describe = |stage: &spokesync_api::Stage| {
            if let Some(get) = &stage.get {
                return format!(
                    "fields of {} {} on the {}",
                    get.kind,
                    get.name,
                    format!("{:?}", get.from).to_lowercase()
                );
            } else if let Some(grpc) = &stage.grpc {
                return format!("expander {}", grpc.expander);
            }
            let (files, other) = (
                stage.manifests.as_ref().or(stage.jinja.as_ref()),
                if stage.jinja.is_some() { "template" } else { "manifests" },
            );
            let (kind, path) = match (&stage.helm, &stage.kustomize) {
                (Some(helm), _) => ("chart", helm.chart.as_str()),
                (_, Some(kustomize)) => ("kustomization", kustomize.path.as_str()),
                _ => (other, files.map_or("", |files| &files.path)),
            };
            match stage.source_ref.as_ref().filter(|_| files.is_none_or(|files| files.inline.is_empty())) {
                Some(source) => {
                    format!("{kind} {} of Source {}", if path.is_empty() { "." } else { path }, source.name)
                }
                None => format!("inline {kind}"),
            }
        };
        let units =
            only.iter().filter_map(|cluster| rows.get(cluster.as_str())).flat_map(|row| &row.report.units);
        Self {
            cluster_miss: only.as_ref().and_then(miss).filter(|_| unserved.is_none()),
            problems: unserved
                .map_or_else(|| status.iter().flat_map(problems).collect(), |cause| vec![cause]),
            states: selected
                .map(|cluster| {
                    (
                        cluster.clone(),
                        status.as_ref().map_or(UNREPORTED.into(), |status| state(status, cluster)),
                    )
                })
                .collect(),
            components: spec
                .components
                .iter()
                .map(|component| {
                    let package =
                        component.package_ref.iter().map(|package| format!("Package {}", package.name));
                    (component.name.clone(), package.chain(component.stages.iter().map(describe)).collect())
                })
                .collect(),
            units: units.filter(|unit| DeliveryId::of_subject(&unit.owner) == *id).cloned().collect(),
            kind: owner.kind,
            delivery: name,
            cluster: only,
        }
    }
}

impl fmt::Display for Answer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let verdict = destination(self.cluster.as_ref(), self.states.len());
        writeln!(f, "{HEADING}{} {} {verdict}.{HEADING:#}", self.kind, self.delivery)?;
        self.cluster_miss
            .iter()
            .chain(&self.problems)
            .try_for_each(|line| writeln!(f, "  {}", plain(line)))?;
        write_states(f, &self.states)?;
        for (name, stages) in &self.components {
            writeln!(f, "\nComponent {name}: {}", plain(&stages.join(", then ")))?;
            for unit in self.units.iter().filter(|unit| unit.component == *name) {
                let at = if unit.revision.is_empty() {
                    String::new()
                } else {
                    format!(" at {}", plain(&unit.revision))
                };
                let (total, earlier) = (unit.objects.total as usize, &unit.ready_revision);
                // What has not been rendered has no count, whatever the cluster keeps.
                let with = (total > 0).then(|| format!(", with {}", count(total, "object")));
                let before = (!["", &unit.revision].contains(&earlier.as_str()))
                    .then(|| format!("; last ready at {}", plain(earlier)));
                writeln!(f, "  {:?}{at}{}", unit.state, String::from_iter(with.into_iter().chain(before)))?;
                for problem in &unit.problems {
                    writeln!(
                        f,
                        "  {}",
                        plain(&format!(
                            "{} {}: {}",
                            problem.subject.kind, problem.subject.name, problem.message
                        ))
                    )?;
                }
            }
        }
        Ok(())
    }
}
