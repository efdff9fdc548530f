use std::{collections::BTreeMap, fmt};

use serde::Serialize;
use spokesync_api::{DeliveryStatus, UnitStatus, names::ClusterName};
use spokesync_hub::state::Hub;

use super::{Owner, UNREPORTED, readiness};
use crate::{
    clusters::Row,
    output::{HEADING, count, plain, some_of},
};

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Answer {
    /// `Delivery`, or that of a Facade.
    kind: String,
    delivery: String,
    cluster: Option<ClusterName>,
    /// Why it does not select that one.
    cluster_miss: Option<String>,
    /// On each cluster that it selects.
    states: BTreeMap<ClusterName, String>,
    /// What each component is made of.
    components: BTreeMap<String, Vec<String>>,
    /// From the report of the one cluster.
    units: Vec<UnitStatus>,
}

/// The status names the worst hundred clusters, so any other is no worse than the last of those.
fn state(status: &DeliveryStatus, cluster: &ClusterName) -> String {
    let is_fine = |reason: &str| reason.is_empty();
    match (status.clusters.iter().find(|listed| listed.name == cluster.as_str()), status.clusters.last()) {
        (Some(own), _) if !is_fine(&own.reason) => format!("{}: {}", own.reason, own.message),
        (Some(_), _) => "ready".into(),
        (None, Some(last))
            if is_fine(&last.reason) && status.summary.selected > status.clusters.len() as i64 =>
        {
            "ready".into()
        }
        (None, _) => format!("not known; {}", readiness(&status.conditions).1),
    }
}

impl Answer {
    pub fn new(
        (key, kind, owner): (&str, &str, Owner),
        hub: &Hub,
        only: Option<ClusterName>,
        rows: &BTreeMap<String, Row>,
    ) -> Self {
        let (status, spec) = (owner.status(), hub.delivery_spec(key).cloned().unwrap_or_default());
        let [namespace, name] =
            [owner.metadata.namespace, owner.metadata.name].map(Option::unwrap_or_default);
        let asked = hub.cluster_names().filter(|cluster| only.as_ref().is_none_or(|only| only == *cluster));
        let selected = asked.filter(|cluster| hub.cluster_miss(key, cluster).is_none());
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
            cluster_miss: only.as_ref().and_then(|cluster| hub.cluster_miss(key, cluster)),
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
            units: units
                .filter(|unit| {
                    (&*unit.owner.kind, &unit.owner.namespace, &unit.owner.name) == (kind, &namespace, &name)
                })
                .cloned()
                .collect(),
            kind: kind.into(),
            delivery: name,
            cluster: only,
        }
    }
}

impl fmt::Display for Answer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let verdict = match (&self.cluster, &self.cluster_miss) {
            (Some(cluster), Some(_)) => format!("does not go to {cluster}"),
            (Some(cluster), None) => format!("goes to {cluster}"),
            (None, _) => format!("goes to {}", count(self.states.len(), "cluster")),
        };
        writeln!(f, "{HEADING}{} {} {verdict}.{HEADING:#}", self.kind, self.delivery)?;
        self.cluster_miss.iter().try_for_each(|miss| writeln!(f, "  {}", plain(miss)))?;
        let mut by_state = BTreeMap::<_, Vec<_>>::new();
        self.states.iter().for_each(|(cluster, state)| by_state.entry(state).or_default().push(cluster));
        by_state
            .iter()
            .try_for_each(|(state, clusters)| writeln!(f, "  on {}: {}", some_of(clusters), plain(state)))?;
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
