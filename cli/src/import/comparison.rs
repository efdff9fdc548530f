//! Compares what the new hub selects with what KubeStellar's own Bindings list.

use std::collections::BTreeSet;

use anyhow::Context;
use spokesync_api::{Binding, BindingSpec};
use spokesync_hub_core::{model::OwnerId, view::View};
use spokesync_runtime::{
    Kube, Name, ResourceType, count,
    watch::{Query, list_all},
};

use crate::output::{self, plain};

pub async fn print(wds: &Kube, view: View<'_>) -> anyhow::Result<()> {
    let bindings = list_all(wds, &Query::all(ResourceType::of::<Binding>())).await;
    let mut lines = Vec::new();
    let mut compared = BTreeSet::new();
    for object in bindings.context("cannot read the source's Bindings, to compare them")? {
        let name = object.name.name.clone();
        let binding: Binding =
            object.decode().with_context(|| format!("cannot read the source's Binding {name}"))?;
        for difference in differences(&binding.spec, &name, view) {
            lines.push(format!("{name}: {difference}"));
        }
        compared.insert(name);
    }
    let owners = Vec::from_iter(view.owners());
    let unbound = owners.iter().filter_map(OwnerId::as_binding).filter(|name| !compared.contains(&***name));
    lines.extend(unbound.map(|name| format!("{name}: the source has no Binding to compare it with")));
    lines.iter().try_for_each(|line| output::print(&format!("{}\n", plain(line))))?;
    if lines.is_empty() {
        eprintln!(
            "This hub selects the same objects and clusters as the source's {}.",
            count(compared.len(), "Binding")
        );
    } else {
        eprintln!(
            "Found {} from the source's Bindings; `spokesync explain` says why.",
            count(lines.len(), "difference")
        );
    }
    Ok(())
}

fn object(group: &str, resource: &str, name: &Name) -> String {
    format!("{resource}{}{group} {name}", if group.is_empty() { "" } else { "." })
}

fn differences(theirs: &BindingSpec, name: &str, view: View<'_>) -> Vec<String> {
    let references = theirs.workload.references();
    let listed = references
        .map(|(namespace, entry)| object(&entry.group, &entry.resource, &Name::new(namespace, &entry.name)));
    let destinations =
        theirs.destinations.iter().map(|destination| format!("cluster {}", destination.cluster_id));
    let theirs = BTreeSet::from_iter(listed.chain(destinations));
    let selected = view.selected_by(name).map(|(resource, key)| {
        object(&resource.group, &resource.plural, &Name::new(&key.namespace, &key.name))
    });
    let clusters = view.destinations(&OwnerId::Binding(name.into()));
    let ours = BTreeSet::from_iter(selected.chain(clusters.map(|name| format!("cluster {name}"))));
    let lacking = theirs.difference(&ours).map(|what| format!("only the source selects {what}"));
    lacking.chain(ours.difference(&theirs).map(|what| format!("only this hub selects {what}"))).collect()
}
