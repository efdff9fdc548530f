//! Follows a change to the hub's objects through to what each cluster would be sent.

use std::collections::BTreeMap;

use anyhow::bail;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de::Error};
use spokesync_api::{Source, names::ClusterName};
use spokesync_hub_core::{
    model::{DeliveryId, OwnerId, managed_clusters},
    view::View,
};
use spokesync_proto::{DesiredState, Directive, Reserved, UnitId};
use spokesync_runtime::{RawObject, ResourceType, discovery::Served};

use super::{
    Preview,
    branch::Branch,
    compare,
    dry_run::{Write, dry_run},
    forecast::Forecast,
    hub_objects::{HubObjects, Writes},
    retention,
};

/// How many times a change is followed through Deliveries that deliver Deliveries to the hub.
const MAX_NESTING: usize = 10;

type Objects = Vec<(ResourceType, RawObject)>;

/// Writes to the hub's API server that have not been made.
#[derive(Serialize, Deserialize)]
pub struct Change {
    /// The kinds that CRDs among the objects add.
    pub kinds: Vec<Served>,
    /// The objects as they would be stored, or the objects that would be deleted.
    #[serde(serialize_with = "write_objects", deserialize_with = "read_objects")]
    pub objects: Objects,
    pub is_a_deletion: bool,
    /// The Sources that follow other references. Each is among `objects`.
    pub branches: Vec<Branch>,
}

fn write_objects<S: Serializer>(objects: &Objects, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_seq(
        objects.iter().map(|(resource, object)| (resource, String::from_utf8_lossy(&object.json))),
    )
}

fn read_objects<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Objects, D::Error> {
    let objects = Vec::<(ResourceType, String)>::deserialize(deserializer)?.into_iter();
    objects
        .map(|(resource, json)| Ok((resource, RawObject::parse(json).map_err(D::Error::custom)?)))
        .collect()
}

fn outcomes(view: View<'_>) -> BTreeMap<ClusterName, DesiredState> {
    view.cluster_names().map(|name| (name.clone(), view.outcome(name))).collect()
}

/// Each cluster's desired state after the change. A Delivery with `dryRun` withdraws nothing. A preview that hears from
/// no cluster cannot tell that by itself, so the units that such a Delivery had before are held here.
fn outcomes_after(
    view: View<'_>,
    before: &BTreeMap<ClusterName, DesiredState>,
) -> BTreeMap<ClusterName, DesiredState> {
    let mut after = outcomes(view);
    let is_a_dry_run = |id: &&UnitId| {
        DeliveryId::of_unit(id).and_then(|owner| view.delivery_spec(&owner)).is_some_and(|spec| spec.dry_run)
    };
    for (cluster, desired) in &mut after {
        let kept = before.get(cluster).into_iter().flat_map(DesiredState::keys).filter(is_a_dry_run);
        desired.extend(kept.map(|id| (id.clone(), Directive::hold(Reserved::default()).into())));
    }
    after
}

fn errors(view: View<'_>) -> BTreeMap<String, Vec<String>> {
    let of_owners = view.owners().map(|owner| (view.title(&owner), view.errors(&owner)));
    of_owners.chain(view.supplier_errors()).collect()
}

/// Points the Sources among `objects` that have a branch at its reference.
fn follow_branches(branches: &[Branch], objects: &mut Objects) -> anyhow::Result<()> {
    for (_, object) in objects.iter_mut().filter(|(resource, _)| *resource == ResourceType::of::<Source>()) {
        if let Some(branch) = branches.iter().rfind(|branch| branch.source() == object.name) {
            *object = branch.apply_to(object)?;
        }
    }
    Ok(())
}

impl Preview {
    /// What the change would do to clusters.
    pub async fn forecast(&mut self, change: Change) -> anyhow::Result<Forecast> {
        let Change { kinds, mut objects, is_a_deletion, branches } = change;
        follow_branches(&branches, &mut objects)?;
        let bears_on_deliveries = |(resource, RawObject { name, .. }): &(ResourceType, RawObject)| {
            let namespace = if resource.kind == "Namespace" { &name.name } else { &name.namespace };
            resource.group == "spokesync.io"
                || *resource == managed_clusters()
                || self.view().why_unserved(namespace).is_none()
        };
        if objects.iter().any(bears_on_deliveries) {
            self.render_deliveries(None).await?;
        }
        let view = self.view();
        let mut notes = Vec::new();
        if self.live.is_none() {
            notes.extend(view.first_errors().map(|(name, error)| {
                format!("{name} does not render here as it is, so what it would lose is not shown: {error}")
            }));
        }
        let before = outcomes(view);
        let mut known_errors = errors(view);
        let known_blind_spots = view.blind_spots();
        let versions = view.delivery_versions();
        let mut secrets = view.secrets();
        let mut hub_objects = HubObjects::default();
        hub_objects.advance(view);
        if is_a_deletion {
            self.suppose_deleted(objects).await?;
        } else {
            self.suppose(kinds, objects).await?;
        }
        // These writes would be checked with the hub's rights, and not with the tenant's.
        let refusals = if self.tenant().is_some() {
            Vec::new()
        } else {
            self.suppose_hub_writes(hub_objects, &branches).await?
        };
        let view = self.view();
        secrets.extend(&view.secrets());
        let secrets = secrets.finder()?;

        // If a Delivery's spec or inputs change, its old errors are reported again, because they hide what the change
        // would do.
        let new_versions = view.delivery_versions();
        known_errors.retain(|owner, _| versions.get(owner) == new_versions.get(owner));

        for id in view.delivery_ids() {
            let title = view.title(&OwnerId::Delivery(id.clone()));
            let Some(spec) =
                view.delivery_spec(id).filter(|_| versions.get(&title) != new_versions.get(&title))
            else {
                continue;
            };
            let field =
                [(spec.suspend, "suspend"), (spec.dry_run, "dryRun")].into_iter().find(|(is_set, _)| *is_set);
            notes.extend(
                field.map(|(_, field)| {
                    format!("{title} has {field}, so it changes nothing while that is set.")
                }),
            );
        }
        let mut errors = errors(view);
        if errors.values().any(|errors| !errors.is_empty())
            && let Some(error) = self.properties_error.as_ref()
        {
            bail!("cannot read the clusters' properties, which templates may need: {error}");
        }
        errors.retain(|owner, errors| {
            errors.retain(|error| known_errors.get(owner).is_none_or(|known| !known.contains(error)));
            !errors.is_empty()
        });
        let blind_spots = view.blind_spots();
        let new_spots = blind_spots.symmetric_difference(&known_blind_spots);
        let unforeseen = new_spots.map(|spot| (spot.owner.clone(), spot.stage.clone())).collect();
        let after = outcomes_after(view, &before);
        // The dry run on the hub's own cluster finds its refusals.
        if let Some(live) = &self.live {
            let mut forecast = live.dry_run(&before, &after, &secrets).await?;
            forecast.notes.append(&mut notes);
            return Ok(Forecast { errors, unforeseen, ..forecast });
        }
        for (object, error) in refusals {
            let mut message = format!("{error:#}");
            if secrets.are_in(&message) {
                message = "the hub refuses it, with a message that quotes a secret value".into();
            }
            errors.entry(object).or_default().push(message);
        }
        let groups = compare::group(&before, &after, &secrets);
        Ok(Forecast { errors, groups, unforeseen, notes, ..Forecast::default() })
    }

    /// Supposes that what the hub would now deliver to itself is written, and then what follows from that. Returns the
    /// objects that the hub's API server would refuse.
    async fn suppose_hub_writes(
        &mut self,
        mut hub_objects: HubObjects,
        branches: &[Branch],
    ) -> anyhow::Result<Vec<(String, anyhow::Error)>> {
        let write = Write::AgentApply { may_lack_the_right: self.live.is_some() };
        let mut refusals = Vec::new();
        for _ in 0..MAX_NESTING {
            let Writes { applied, deleted } = hub_objects.advance(self.view());
            if applied.is_empty() && deleted.is_empty() {
                return Ok(refusals);
            }
            let mut deleted = dry_run(&self.kube, deleted, None, Write::Delete).await?;
            deleted.objects.retain(|(_, live)| retention::prune_mark(&live.json) != Some(false));
            let mut applied = dry_run(&self.kube, applied, None, write).await?;
            refusals.extend(deleted.refusals.into_iter().chain(applied.refusals));
            // A repository can hold its own Source.
            follow_branches(branches, &mut applied.objects)?;
            self.suppose(applied.kinds, applied.objects).await?;
            if !deleted.objects.is_empty() {
                self.suppose_deleted(deleted.objects).await?;
            }
        }
        bail!("what the hub delivers to itself would still change after {MAX_NESTING} rounds")
    }
}
