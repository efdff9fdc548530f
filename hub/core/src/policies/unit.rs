//! Each Binding's objects as a unit, and what the hub may therefore say of it to each cluster.

use std::{
    collections::{BTreeMap, BTreeSet},
    mem,
    sync::Arc,
    time::Instant,
};

use spokesync_api::{
    Reason, UnitState,
    names::{ClusterName, annotation},
};
use spokesync_proto::{Clause, Digest, Directive, ObjectKey, Reserved, Unit, UnitId};

use super::{
    customize::{Customizer, Form},
    resolve::{Resolver, Workload},
    status::DestinationFacts,
};
use crate::{
    clusters::{ClusterState, Link},
    model::{Assignment, Status},
    placement::Placement,
    rollout::RolloutGate,
};

/// Each agent holds its units in memory.
const MAX_UNIT_BYTES: usize = 256 * 1024 * 1024;

/// What a Binding's owner says besides its rule.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct BindingOptions {
    pub mode: BindingMode,
    /// A template error holds only the clusters that it occurs for.
    pub isolates_errors: bool,
    /// Its policy has `adoption: Own`.
    pub owns: bool,
    /// The UID of its policy, or of the Binding if it is hand-made.
    pub owner_uid: String,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum BindingMode {
    #[default]
    Live,
    /// Its rule is only what was last stored, so nothing may change on any cluster.
    Frozen,
    /// Frozen, with a spec that cannot be used: any cluster may be one that it means.
    Unusable,
}

/// What a unit is made from.
pub struct UnitInputs<'a> {
    pub workload: &'a Workload,
    pub placement: &'a Placement,
    pub resolver: &'a Resolver,
    pub customizer: &'a Customizer,
}

pub struct BindingUnit {
    /// One copy for all desired states and streams, which compare it at each change.
    pub id: UnitId,
    /// What its policy's stored rollout allows, if it has one.
    pub gate: Option<RolloutGate>,
    /// Templated objects are in it unexpanded.
    unit: Unit,
    templated: BTreeSet<ObjectKey>,
    /// Selected objects whose body is being fetched.
    awaited: BTreeSet<ObjectKey>,
    /// Selected objects whose first job is under way.
    unrendered: BTreeSet<ObjectKey>,
    /// Selected objects that cannot be delivered, and why.
    undeliverable: BTreeMap<ObjectKey, String>,
    /// It has gained an object since its directives were made.
    has_gained: bool,
    /// The clusters whose own directive is outdated; `None` for all.
    stale: Option<BTreeSet<ClusterName>>,
    /// For each destination that has none of its own.
    common: Directive,
    own: BTreeMap<ClusterName, Directive>,
    /// When this process last saw its content change.
    pub changed_at: Option<Instant>,
    /// It is waiting for the moment that it takes to read or render what it needs.
    pub loading: bool,
    /// Nothing of it may change on any cluster, be that a destination or not.
    pub on_hold: bool,
    /// What keeps the unit from being all that the Binding asks for.
    pub errors: Vec<String>,
    /// Some of that keeps objects from every cluster.
    is_incomplete: bool,
    /// What might, but is not known to.
    pub remarks: Vec<String>,
}

impl BindingUnit {
    pub fn new(binding: &str) -> Self {
        Self {
            id: UnitId::binding(binding),
            gate: None,
            unit: Unit::default(),
            templated: BTreeSet::new(),
            awaited: BTreeSet::new(),
            unrendered: BTreeSet::new(),
            undeliverable: BTreeMap::new(),
            has_gained: true,
            stale: None,
            common: Directive::hold(Reserved::everything()),
            own: BTreeMap::new(),
            changed_at: None,
            loading: true,
            on_hold: true,
            errors: Vec::new(),
            is_incomplete: false,
            remarks: Vec::new(),
        }
    }

    /// The digest of its content before template expansion.
    pub fn digest(&self) -> Digest {
        self.unit.digest()
    }

    pub fn directive(&self, cluster: &ClusterName) -> &Directive {
        self.own.get(cluster).unwrap_or(&self.common)
    }

    /// Whether an error on the hub keeps something from a cluster that is offered the unit, or is not.
    pub fn falls_short(&self, is_offered: bool) -> bool {
        if is_offered { self.is_incomplete } else { !self.loading }
    }

    /// The digest of what the cluster is offered. Returns `None` while it is told to hold.
    pub fn target(&self, cluster: &ClusterName) -> Option<Digest> {
        self.directive(cluster).unit.as_ref().map(Unit::digest)
    }

    /// The directive as the link gets it, behind the gate of its policy's rollout.
    pub fn staged_directive(&self, name: &ClusterName, cluster: &ClusterState) -> Directive {
        let staging = self.gate.as_ref().map(|gate| {
            let target = self.target(name);
            let confirmation = cluster.units.get(&self.id).filter(|report| Some(report.digest) == target);
            gate.for_cluster(name, target).staging(confirmation)
        });
        Directive { staging, ..self.directive(name).clone() }
    }

    pub fn destination_facts<'a>(
        &self,
        name: &'a ClusterName,
        cluster: &'a ClusterState,
    ) -> DestinationFacts<'a> {
        let target = self.target(name);
        let last = cluster.units.get(&self.id);
        let report = last.filter(|report| target.is_none_or(|digest| digest == report.digest));
        DestinationFacts {
            name,
            connected: cluster.link != Link::Disconnected,
            offered: target.is_some(),
            report,
            in_rollout: self
                .gate
                .as_ref()
                .and_then(|gate| gate.for_cluster(name, target).status(last, report.is_some())),
        }
    }

    pub fn assignment<'a>(&'a self, name: &'a ClusterName, cluster: &'a ClusterState) -> Assignment<'a> {
        let destination = self.destination_facts(name, cluster);
        let is_offered = destination.offered;
        let report = if is_offered { destination.report } else { None };
        let waits_for_its_turn =
            destination.in_rollout.iter().any(|own| own.reason == Reason::RolloutWaiting);
        let is_behind = !destination.is_up_to_date() && !waits_for_its_turn;
        let own = destination.in_rollout.unwrap_or_else(|| Status::of_report(report, destination.connected));
        let status = match (is_offered, self.falls_short(is_offered)) {
            (false, true) => Status::failed(
                Reason::NotSynced,
                "the cluster keeps what it has; see the owner's status.errors",
            ),
            (false, false) => Status::pending(Reason::Held, "the hub is still reading what it selects"),
            (true, true) if own.state != UnitState::Failed => Status::failed(
                Reason::NotSynced,
                "not all that is selected is sent; see the owner's status.errors",
            ),
            (true, _) => own,
        };
        Assignment {
            unit: &self.id,
            objects: self.unit.object_count(),
            report,
            origin: None,
            reverted_to: None,
            is_under_way: !is_offered || status.is_under_way(),
            is_behind,
            status,
        }
    }

    pub fn update_object(&mut self, key: &ObjectKey, inputs: &UnitInputs<'_>) {
        let was_known = self.unit.get(key).is_some() | self.awaited.remove(key) | self.unrendered.remove(key);
        self.undeliverable.remove(key);
        self.templated.remove(key);
        self.unit.remove(key);
        self.stale = None;
        let Some(modulation) = inputs.workload.objects.get(key) else { return };
        self.has_gained |= !was_known;

        let body = inputs.resolver.catalog().body(key).map(|body| &body.manifest);
        let manifest = match (body, inputs.customizer.rendering(key).map(|rendering| &rendering.form)) {
            (None, _) => return self.awaited.extend([key.clone()]),
            (_, Some(None)) => return self.unrendered.extend([key.clone()]),
            (Some(Err(cause)), _) | (_, Some(Some(Form::Failed(cause)))) => {
                return self.undeliverable.extend([(key.clone(), cause.clone())]);
            }
            (Some(Ok(manifest)), None) | (_, Some(Some(Form::Shared(manifest)))) => manifest,
            (_, Some(Some(Form::Templated(manifest, _)))) => {
                self.templated.insert(key.clone());
                manifest
            }
        };
        let returns_status = modulation.returns_status() && !key.kind.is_namespace() && !key.kind.is_crd();
        self.unit.put(Clause {
            manifest: manifest.clone(),
            handling: None,
            create_only: modulation.create_only,
            want_status: returns_status || !modulation.status_collectors.is_empty(),
        });
    }

    /// These clusters came, went, or have another expansion of some object.
    pub fn update_clusters<'a>(&mut self, clusters: impl IntoIterator<Item = &'a ClusterName>) {
        if let Some(stale) = &mut self.stale {
            stale.extend(clusters.into_iter().cloned());
        }
    }

    pub fn update_all_clusters(&mut self) {
        self.stale = None;
    }

    /// Decides between set and hold, after any number of updates. Returns the destinations that
    /// may have something new to hear.
    pub fn conclude(&mut self, inputs: &UnitInputs<'_>, options: &BindingOptions) -> Vec<ClusterName> {
        let UnitInputs { workload, placement, resolver, customizer } = inputs;
        let gaps = resolver.gaps(workload);
        let kinds = &resolver.catalog().kinds;
        let is_on_its_way = |key: &ObjectKey| kinds.get(&key.kind).is_some_and(|kind| kind.error().is_none());
        let is_reading = gaps.loading || self.awaited.iter().any(is_on_its_way);
        let mut renderings = self.templated.iter().filter_map(|key| customizer.rendering(key));
        let is_rendering = !self.unrendered.is_empty()
            || renderings.any(|rendering| !rendering.pending.is_disjoint(&placement.selected));
        self.loading = is_reading || is_rendering;
        self.on_hold = true;
        if self.loading {
            // What was last said can stand meanwhile, unless an object may be on its way here from
            // another Binding. Half a unit could lack a Namespace, or precede a template error.
            let must_reserve = is_reading || self.has_gained;
            return if must_reserve {
                self.say_to_all(Directive::hold(Reserved::everything()), placement)
            } else {
                Vec::new()
            };
        }
        self.has_gained = false;

        let template_errors = self.template_errors(inputs, options);
        self.on_hold =
            options.mode != BindingMode::Live || !template_errors.is_empty() && !options.isolates_errors;
        self.errors = gaps.errors;
        self.remarks = gaps.remarks;
        self.errors
            .extend(self.undeliverable.iter().map(|(key, cause)| format!("{key} is not delivered: {cause}")));
        self.is_incomplete = !self.errors.is_empty();
        self.errors.extend(template_errors);
        if self.unit.bytes() > MAX_UNIT_BYTES {
            self.on_hold = true;
            self.errors
                .push(format!("its objects are more than {MAX_UNIT_BYTES} bytes, so it is frozen; split it"));
        }

        let reserve = |mut objects: BTreeSet<_>| {
            objects.extend(workload.guarded.iter().cloned());
            Reserved { objects, resources: gaps.unknown.clone() }
        };
        let hold = || Directive::hold(reserve(workload.objects.keys().cloned().collect()));
        if self.on_hold {
            return self.say_to_all(hold(), placement);
        }
        let reserved =
            Arc::new(reserve(self.awaited.iter().chain(self.undeliverable.keys()).cloned().collect()));
        if self.templated.is_empty() {
            return self.say_to_all(
                Directive { reserved, owns: options.owns, ..Directive::set(self.unit.clone()) },
                placement,
            );
        }

        self.common = Directive::hold(Reserved::everything());
        let stale = self.stale.replace(BTreeSet::new()).unwrap_or_else(|| {
            self.own.clear();
            placement.selected.clone()
        });
        let hold = std::cell::LazyCell::new(hold);
        for cluster in &stale {
            self.own.remove(cluster);
            if placement.selected.contains(cluster) {
                let set = self.expanded(cluster, customizer).map(|unit| Directive {
                    reserved: reserved.clone(),
                    owns: options.owns,
                    ..Directive::set(unit)
                });
                self.own.insert(cluster.clone(), set.unwrap_or_else(|| hold.clone()));
            }
        }
        stale.into_iter().collect()
    }

    fn say_to_all(&mut self, directive: Directive, placement: &Placement) -> Vec<ClusterName> {
        self.stale = None;
        if mem::take(&mut self.own).is_empty() && directive == self.common {
            return Vec::new();
        }
        self.common = directive;
        placement.selected.iter().cloned().collect()
    }

    /// It shares all but its templated clauses with every other cluster's.
    fn expanded(&self, cluster: &ClusterName, customizer: &Customizer) -> Option<Unit> {
        let mut unit = self.unit.clone();
        for key in &self.templated {
            let manifest = customizer.rendering(key)?.manifest_for(cluster)?.clone();
            unit.put(Clause { manifest, ..self.unit.get(key)?.clone() });
        }
        Some(unit)
    }

    /// For each failing object, the errors of its first failing destination.
    fn template_errors(
        &self,
        UnitInputs { placement, customizer, .. }: &UnitInputs<'_>,
        options: &BindingOptions,
    ) -> Vec<String> {
        let effect = match options.isolates_errors {
            true => "the failing clusters are held".into(),
            false => format!(
                "all clusters are held; annotate `{}: cluster` to hold only failing ones",
                annotation::TEMPLATE_ERRORS
            ),
        };
        let mut lines = Vec::new();
        for (key, rendering) in
            self.templated.iter().filter_map(|key| Some((key, customizer.rendering(key)?)))
        {
            if let Some((cluster, errors)) =
                rendering.failed.iter().find(|(c, _)| placement.selected.contains(*c))
            {
                lines.extend(
                    errors
                        .iter()
                        .map(|error| format!("cannot expand {key} for {cluster}: {error} ({effect})")),
                );
            }
        }
        lines
    }
}
