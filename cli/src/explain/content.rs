//! What an owner sends: the objects that a policy selects, or the components of a Delivery.

use std::{collections::BTreeMap, fmt};

use serde::Serialize;
use spokesync_api::{Stage, UnitStatus, names::ClusterName};
use spokesync_hub_core::{
    model::{DeliveryId, OwnerId},
    view::View,
};
use spokesync_runtime::count;

use super::Rows;
use crate::output::{plain, some_of};

#[derive(Serialize)]
#[serde(untagged)]
pub enum Content {
    Objects {
        objects: Vec<String>,
    },
    Components {
        /// What each component is made of.
        components: BTreeMap<String, Vec<String>>,
        /// The status of the components on the cluster that was asked about, as that cluster reports it.
        units: Vec<UnitStatus>,
    },
}

impl Content {
    pub fn new(view: View<'_>, owner: &OwnerId, cluster: Option<&ClusterName>, rows: &Rows) -> Self {
        let id = match owner {
            OwnerId::Binding(name) => {
                return Self::Objects {
                    objects: view.selected_by(name).map(|(_, key)| key.to_string()).collect(),
                };
            }
            OwnerId::Delivery(id) => id,
        };
        let mut components = BTreeMap::new();
        for component in view.delivery_spec(id).into_iter().flat_map(|spec| &spec.components) {
            let package = component.package_ref.iter().map(|package| format!("Package {}", package.name));
            let parts = package.chain(component.stages.iter().map(describe_stage));
            components.insert(component.name.clone(), parts.collect());
        }
        let row = cluster.and_then(|cluster| rows.get(cluster.as_str()));
        let units = row.into_iter().flat_map(|row| &row.report.units);
        let units = units.filter(|unit| DeliveryId::of_subject(&unit.owner) == *id);
        Self::Components { components, units: units.cloned().collect() }
    }
}

fn describe_stage(stage: &Stage) -> String {
    if let Some(get) = &stage.get {
        let place = format!("{:?}", get.from).to_lowercase();
        return format!("fields of {} {} on the {place}", get.kind, get.name);
    }
    if let Some(grpc) = &stage.grpc {
        return format!("expander {}", grpc.expander);
    }
    let files = stage.manifests.as_ref().or(stage.jinja.as_ref());
    let (kind, path) = match (&stage.helm, &stage.kustomize) {
        (Some(helm), _) => ("chart", helm.chart.as_str()),
        (_, Some(kustomize)) => ("kustomization", kustomize.path.as_str()),
        _ if stage.jinja.is_some() => ("template", files.map_or("", |files| &files.path)),
        _ => ("manifests", files.map_or("", |files| &files.path)),
    };
    let is_inline = files.is_some_and(|files| !files.inline.is_empty());
    match &stage.source_ref {
        Some(source) if !is_inline => {
            format!("{kind} {} of Source {}", if path.is_empty() { "." } else { path }, source.name)
        }
        _ => format!("inline {kind}"),
    }
}

fn write_unit(f: &mut fmt::Formatter<'_>, unit: &UnitStatus) -> fmt::Result {
    write!(f, "  {:?}", unit.state)?;
    if !unit.revision.is_empty() {
        write!(f, " at {}", plain(&unit.revision))?;
    }
    // A unit that has not been rendered has no count of objects, even if the cluster still keeps some.
    if unit.objects.total > 0 {
        write!(f, ", with {}", count(unit.objects.total as usize, "object"))?;
    }
    if !unit.ready_revision.is_empty() && unit.ready_revision != unit.revision {
        write!(f, "; last ready at {}", plain(&unit.ready_revision))?;
    }
    writeln!(f)?;
    for problem in &unit.problems {
        let line = format!("{} {}: {}", problem.subject.kind, problem.subject.name, problem.message);
        writeln!(f, "  {}", plain(&line))?;
    }
    Ok(())
}

impl fmt::Display for Content {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Objects { objects } if objects.is_empty() => {
                writeln!(f, "\nIt selects no object. Explain an object to see which test it fails.")
            }
            Self::Objects { objects } => {
                writeln!(f, "\nIt selects {}: {}", count(objects.len(), "object"), plain(&some_of(objects)))
            }
            Self::Components { components, units } => {
                for (name, stages) in components {
                    writeln!(f, "\nComponent {name}: {}", plain(&stages.join(", then ")))?;
                    for unit in units.iter().filter(|unit| unit.component == *name) {
                        write_unit(f, unit)?;
                    }
                }
                Ok(())
            }
        }
    }
}
