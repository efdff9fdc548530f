//! Explains an object on the hub.

use std::{collections::BTreeMap, fmt};

use serde::Serialize;
use spokesync_api::{ClusterReport, Finding, Modulation, names::ClusterName};
use spokesync_hub_core::view::{Explanation, Owner, key_of};
use spokesync_proto::ObjectKey;
use spokesync_runtime::{RawObject, ResourceType};

use super::{
    Inquiry, destination,
    sent::{self, Sending},
    write_states,
};
use crate::{
    output::{BAD, GOOD, HEADING, plain, some_of},
    owner::{ObjectState, OwnerStatus, PolicyStatus, problem_of},
};

/// How many policies that do not select the object are shown without `-o`. A hub may have a thousand policies that have
/// nothing to do with the object.
const SHOWN_MISSES: usize = 10;

#[derive(Serialize)]
pub struct Answer {
    object: String,
    cluster: Option<ClusterName>,
    #[serde(flatten)]
    explanation: Explanation,
    /// The object's state on each cluster that it goes to.
    states: BTreeMap<ClusterName, String>,
    /// The components of Deliveries that send an object of the same name.
    #[serde(flatten)]
    sending: Sending,
}

impl Answer {
    pub(super) async fn new(
        inquiry: &Inquiry<'_>,
        resource: &ResourceType,
        object: &RawObject,
    ) -> anyhow::Result<Self> {
        let preview = inquiry.preview(None).await?;
        let rows = inquiry.rows().await?;
        let view = preview.view();
        let key = key_of(resource, object);
        let explanation = view.explain(resource, object, inquiry.cluster.as_ref());
        let mut states = BTreeMap::<_, ObjectState>::new();
        for owner in explanation.owners.iter().filter(|owner| sends(owner)) {
            let mut status = PolicyStatus::read(inquiry.kube, &owner.name).await?;
            status.compare_with(view);
            for cluster in &owner.clusters {
                let row = rows.get(cluster.as_str());
                let found = row.and_then(|row| finding(&row.report, &owner.name, &key));
                let state = if owner.frozen {
                    ObjectState::Frozen
                } else {
                    let is_connected = row.is_some_and(|row| row.connected);
                    status.object_state(Some(&key.to_string()), cluster, is_connected).refined_by(found)
                };
                let worst = states.remove(cluster).into_iter().fold(state, Ord::min);
                states.insert(cluster.clone(), worst);
            }
        }
        let mut states =
            BTreeMap::from_iter(states.into_iter().map(|(cluster, state)| (cluster, state.to_string())));
        let mut sending = Sending::default();
        // Rendering Deliveries takes time, so it is done only if the answer might otherwise be a false "goes to no
        // cluster".
        if states.is_empty() && explanation.never_delivered.is_none() {
            let mut found = sent::search(inquiry, preview, &rows, |clause| *clause.key() == key).await?;
            sending = found.remove(&key).unwrap_or_default();
            states.clone_from(&sending.states);
        }
        Ok(Self { object: key.to_string(), cluster: inquiry.cluster.clone(), explanation, states, sending })
    }
}

fn sends(owner: &Owner) -> bool {
    owner.treatment.is_some() && !owner.clusters.is_empty()
}

/// What a cluster's own report says is wrong with the object.
fn finding<'a>(report: &'a ClusterReport, binding: &str, key: &ObjectKey) -> Option<&'a Finding> {
    let unit = report.units.iter().find(|unit| unit.owner.name == binding && unit.component.is_empty())?;
    problem_of(unit, key)
}

impl fmt::Display for Answer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { object, cluster, explanation, states, sending } = self;
        if let Some(reason) = explanation.never_delivered {
            return writeln!(f, "{HEADING}{object} is never delivered:{HEADING:#} {reason}.");
        }
        writeln!(f, "{HEADING}{object} {}.{HEADING:#}", destination(cluster.as_ref(), states.len()))?;
        write_states(f, states)?;
        sending.fmt(f)?;

        let (selecting, others): (Vec<_>, Vec<_>) =
            explanation.owners.iter().partition(|owner| owner.treatment.is_some());
        selecting.iter().chain(others.iter().take(SHOWN_MISSES)).try_for_each(|owner| describe(f, owner))?;
        match (explanation.owners.len(), others.len().saturating_sub(SHOWN_MISSES)) {
            (0, _) => writeln!(f, "\nThere is no BindingPolicy.")?,
            (_, 0) => {}
            (_, more) => writeln!(f, "\n{more} more do not select it; -o yaml has all.")?,
        }
        for transform in &explanation.transforms {
            writeln!(
                f,
                "\nCustomTransform {} removes {}",
                transform.name,
                plain(&transform.remove.join(", "))
            )?;
        }
        if explanation.expands_templates {
            writeln!(
                f,
                "\nIts templates are expanded for each cluster; `spokesync render` shows the result."
            )?;
        }
        Ok(())
    }
}

fn describe(f: &mut fmt::Formatter<'_>, owner: &Owner) -> fmt::Result {
    let verdict = match (&owner.treatment, &owner.cluster_miss) {
        (None, _) => "does not select it".into(),
        (Some(_), Some(_)) => "selects it, but not this cluster".into(),
        (Some(_), None) if owner.clusters.is_empty() => "selects it, but no cluster".into(),
        (Some(treatment), None) => {
            format!("{GOOD}sends it{GOOD:#} to {}{}", some_of(&owner.clusters), options(treatment))
        }
    };
    writeln!(f, "\n{} {} {verdict}", owner.kind, owner.name)?;
    for clause in owner.clauses.iter().filter(|clause| owner.treatment.is_none() || clause.miss.is_none()) {
        writeln!(f, "  {}: {}", clause.field, plain(clause.miss.as_deref().unwrap_or("matches")))?;
    }
    if owner.treatment.is_some()
        && let Some(miss) = &owner.cluster_miss
    {
        writeln!(f, "  {miss}")?;
    }
    let word = if owner.frozen { "frozen" } else { "error" };
    owner.errors.iter().take(3).try_for_each(|error| writeln!(f, "  {BAD}{word}:{BAD:#} {}", plain(error)))
}

fn options(treatment: &Modulation) -> String {
    let options = [
        (treatment.create_only, "createOnly"),
        (treatment.want_singleton_reported_state, "wantSingletonReportedState"),
        (treatment.want_multi_wec_reported_state, "wantMultiWECReportedState"),
        (!treatment.status_collectors.is_empty(), "statusCollectors"),
    ];
    let set = Vec::from_iter(options.into_iter().filter_map(|(is_set, name)| is_set.then_some(name)));
    if set.is_empty() { String::new() } else { format!(", with {}", set.join(" and ")) }
}
