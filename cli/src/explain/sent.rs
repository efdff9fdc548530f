//! Explains an object that Deliveries send. Such an object exists only in their renders, so this module renders them.

use std::{collections::BTreeMap, fmt};

use anyhow::bail;
use serde::Serialize;
use spokesync_api::{Reason, UnitState, UnitStatus, names::ClusterName};
use spokesync_hub::preview::{NO_POLICY, Preview};
use spokesync_hub_core::{
    model::{DeliveryId, OwnerId},
    view::View,
};
use spokesync_proto::{Clause, ObjectKey};

use super::{Inquiry, Rows, destination, write_states};
use crate::{
    names::{Missing, Reference, check_cluster},
    output::{GOOD, HEADING, plain, some_of},
    owner::problem_of,
};

#[derive(Default, Serialize)]
pub struct Sending {
    /// The object's state on each cluster that it goes to.
    #[serde(skip)]
    pub states: BTreeMap<ClusterName, String>,
    /// For each component that sends the object, the clusters that it sends the object to.
    components: BTreeMap<String, Vec<ClusterName>>,
    /// For each Delivery that sends the object only to other clusters than the one asked about, why not to that one.
    elsewhere: BTreeMap<String, String>,
}

#[derive(Serialize)]
pub struct Answer {
    object: String,
    cluster: Option<ClusterName>,
    states: BTreeMap<ClusterName, String>,
    #[serde(flatten)]
    sending: Sending,
}

fn state(unit: Option<&UnitStatus>, key: &ObjectKey) -> String {
    let Some(unit) = unit else {
        return "not known, as the cluster's report does not list its component".into();
    };
    if unit.reason != Reason::RolledBack
        && let Some(problem) = problem_of(unit, key)
    {
        format!("{}: {}", problem.reason, problem.message)
    } else if unit.state == UnitState::Ready {
        "applied".into()
    } else {
        format!("not confirmed, as its component is {:?} ({}): {}", unit.state, unit.reason, unit.message)
    }
}

/// Renders all Deliveries, and returns each object that `is_meant` accepts, with the components that send it and the
/// clusters that get it.
pub(super) async fn search(
    inquiry: &Inquiry<'_>,
    mut preview: Preview,
    rows: &Rows,
    is_meant: impl Fn(&Clause) -> bool,
) -> anyhow::Result<BTreeMap<ObjectKey, Sending>> {
    preview.render_deliveries(None).await?;
    let view = preview.view();
    let mut found = BTreeMap::<_, Sending>::new();
    // Most clusters share their renders, so the matches are cached by the render's digest.
    let mut hits = BTreeMap::new();
    for (key, cluster) in
        view.delivery_ids().flat_map(|key| view.cluster_names().map(move |name| (key, name)))
    {
        let owner = OwnerId::Delivery(key.clone());
        for (id, render) in view.rendered(key, cluster).unwrap_or_default() {
            let content = render.ok().and_then(|render| render.unit);
            let (Some(content), Some((_, component))) = (content, id.as_component()) else { continue };
            let meant = || {
                let clauses = content.clauses().filter(|clause| is_meant(clause));
                Vec::from_iter(clauses.map(|clause| clause.key().clone()))
            };
            for object in hits.entry(content.digest()).or_insert_with(meant).iter() {
                let sending = found.entry(object.clone()).or_default();
                if let Some(asked) = &inquiry.cluster
                    && asked != cluster
                {
                    sending.elsewhere.entry(view.title(&owner)).or_insert_with(|| {
                        let miss = view.cluster_miss(&owner, asked);
                        miss.unwrap_or_else(|| format!("what it renders for {asked} lacks it"))
                    });
                    continue;
                }
                let mut units = rows.get(cluster.as_str()).into_iter().flat_map(|row| &row.report.units);
                let unit = units
                    .find(|unit| unit.component == component && DeliveryId::of_subject(&unit.owner) == *key);
                sending.states.insert(cluster.clone(), state(unit, object));
                let title = format!("Component {component} of {}", view.title(&owner));
                sending.components.entry(title).or_default().push(cluster.clone());
            }
        }
    }
    if found.values().any(|sending| !sending.states.is_empty()) {
        found.retain(|_, sending| !sending.states.is_empty());
        found.values_mut().for_each(|sending| sending.elsewhere.clear());
    } else {
        for id in view.delivery_ids() {
            if let Some(cause) = why_unrendered(view, id) {
                let title = view.title(&OwnerId::Delivery(id.clone()));
                eprintln!("{title} may be meant to send it, but {}", plain(&cause));
            }
        }
    }
    Ok(found)
}

/// Why a search may miss some of this Delivery's objects.
fn why_unrendered(view: View<'_>, id: &DeliveryId) -> Option<String> {
    let owner = OwnerId::Delivery(id.clone());
    if let Some(error) = view.errors(&owner).first() {
        return Some(format!("does not render here: {error}"));
    }
    let spec = view.delivery_spec(id)?;
    if spec.suspend {
        Some("is suspended, and so is not rendered".into())
    } else if let Some(component) = spec.components.iter().find(|component| component.suspend) {
        Some(format!("its component {} is suspended, and so is not rendered", component.name))
    } else if view.destinations(&owner).next().is_none() {
        Some("selects no cluster".into())
    } else {
        None
    }
}

impl Answer {
    /// Explains an object that is not on the hub. Returns `None` if no Delivery sends it either.
    pub(super) async fn of_missing(
        inquiry: &Inquiry<'_>,
        typed: &Reference,
        missing: &Missing,
    ) -> anyhow::Result<Option<Self>> {
        // A Delivery can send a kind that the hub does not serve, so the typed kind may not have been resolved.
        let is_of_its_kind = |clause: &Clause| {
            let kind = &clause.key().kind;
            let (word, group) = typed.kind.split_once('.').unwrap_or((&typed.kind, ""));
            match &missing.resource {
                Some(resource) => kind.parts() == (&resource.group, &resource.kind),
                None => {
                    [&*kind.kind().to_lowercase(), &clause.manifest.resource].contains(&word)
                        && ["", kind.group()].contains(&group)
                }
            }
        };
        let is_meant = |clause: &Clause| {
            let ObjectKey { namespace, name, .. } = clause.key();
            let is_in_namespace =
                inquiry.namespaces.object.iter().all(|asked| ["", asked].contains(&&**namespace));
            **name == typed.name && is_in_namespace && is_of_its_kind(clause)
        };
        let Ok(preview) = Preview::load(inquiry.kube, &inquiry.namespaces.hub, Some(NO_POLICY)).await else {
            return Ok(None);
        };
        if let Some(cluster) = &inquiry.cluster {
            check_cluster(preview.view(), cluster)?;
        }
        let mut found = search(inquiry, preview, &inquiry.rows().await?, is_meant).await?;
        if found.len() > 1 {
            bail!("Deliveries send {}; choose one with -n", some_of(&Vec::from_iter(found.keys())));
        }
        Ok(found.pop_first().map(|(key, sending)| Self {
            object: key.to_string(),
            cluster: inquiry.cluster.clone(),
            states: sending.states.clone(),
            sending,
        }))
    }
}

impl fmt::Display for Sending {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (component, clusters) in &self.components {
            writeln!(f, "\n{} {GOOD}sends it{GOOD:#} to {}", plain(component), some_of(clusters))?;
        }
        for (delivery, cause) in &self.elsewhere {
            writeln!(f, "\n{} sends it, but not to this cluster\n  {}", plain(delivery), plain(cause))?;
        }
        Ok(())
    }
}

impl fmt::Display for Answer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let verdict = destination(self.cluster.as_ref(), self.states.len());
        writeln!(f, "{HEADING}{} {verdict}.{HEADING:#}", plain(&self.object))?;
        write_states(f, &self.states)?;
        self.sending.fmt(f)
    }
}
