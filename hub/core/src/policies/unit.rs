//! Builds a unit from each Binding's objects, and decides the directive for each cluster: to run that unit, or to hold
//! what it has.

use std::{
    borrow::Cow,
    collections::{BTreeMap, BTreeSet},
    mem,
    sync::Arc,
    time::Instant,
};

use serde::Deserialize;
use spokesync_api::{
    Reason, UnitState,
    marks::Marks,
    names::{ClusterName, annotation},
};
use spokesync_proto::{Clause, Digest, Directive, Manifest, ObjectKey, Reserved, Unit, UnitId};

use super::{
    customize::{Customizer, Form},
    replay::ReplayedUnit,
    resolve::{Resolver, Workload},
    status::DestinationFacts,
};
use crate::{
    clusters::{ClusterState, Link},
    history::{Course, Inputs},
    model::{Assignment, PolicyRecording, Recording, Status},
    placement::Placement,
    rollout::RolloutGate,
};

/// The largest size of a unit. There is a limit because each agent holds its units in memory.
const MAX_UNIT_BYTES: usize = 256 * 1024 * 1024;

/// The settings of a Binding, apart from the rule that selects its objects and clusters.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct BindingOptions {
    pub mode: BindingMode,
    /// A template error holds only the clusters that it occurs for.
    pub isolates_errors: bool,
    /// The Binding's policy has `adoption: Own`.
    pub owns: bool,
    /// The UID of the Binding's policy, or of the Binding itself if it is hand-made.
    pub owner_uid: String,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum BindingMode {
    #[default]
    Live,
    /// The Binding's rule is only a record of what was last selected, so nothing may change on any cluster.
    Frozen,
    /// The Binding is frozen because the spec cannot be used. Its author may have meant any cluster, so the unit is
    /// held on all of them.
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
    /// The unit's ID. All desired states and streams share this one copy, because they compare it at each change.
    pub id: UnitId,
    /// What the policy's stored `status.rollout` allows, if the policy has a rollout.
    pub gate: Option<RolloutGate>,
    pub course: Course,
    pub replays: BTreeMap<i64, Result<ReplayedUnit, Status>>,
    owns: bool,
    /// What the unit reserves, if it has all that the Binding is known to ask for. Only then can it be a revision.
    complete: Option<Arc<Reserved>>,
    /// The content for all clusters. Objects with templates are in it unexpanded.
    unit: Unit,
    templated: BTreeSet<ObjectKey>,
    /// Selected objects whose body is being fetched.
    awaited: BTreeSet<ObjectKey>,
    /// Selected objects whose first `CustomizeJob` has not finished.
    unrendered: BTreeSet<ObjectKey>,
    /// Selected objects that cannot be delivered, and why.
    undeliverable: BTreeMap<ObjectKey, String>,
    /// The unit has gained an object since its directives were made.
    has_gained: bool,
    /// The clusters whose entry in `per_cluster` is outdated. `None` means all clusters.
    stale: Option<BTreeSet<ClusterName>>,
    /// The directive for each destination that has no entry in `per_cluster`.
    common: Arc<Directive>,
    per_cluster: BTreeMap<ClusterName, Arc<Directive>>,
    /// When this hub process last saw the unit's content change.
    pub changed_at: Option<Instant>,
    /// The unit is waiting for objects to be read or rendered, which takes only a moment.
    pub loading: bool,
    /// Nothing of the unit may change on any cluster, whether or not that cluster is a destination.
    pub on_hold: bool,
    /// What keeps the unit from being all that the Binding asks for.
    pub errors: Vec<String>,
    /// At least one of `errors` keeps objects from every cluster.
    is_incomplete: bool,
    /// Problems that might keep objects out of the unit, but are not known to.
    pub remarks: Vec<String>,
}

impl BindingUnit {
    pub fn new(binding: &str) -> Self {
        Self {
            id: UnitId::binding(binding),
            gate: None,
            course: Course::default(),
            replays: BTreeMap::new(),
            owns: false,
            complete: None,
            unit: Unit::default(),
            templated: BTreeSet::new(),
            awaited: BTreeSet::new(),
            unrendered: BTreeSet::new(),
            undeliverable: BTreeMap::new(),
            has_gained: true,
            stale: None,
            common: Directive::hold(Reserved::everything()).into(),
            per_cluster: BTreeMap::new(),
            changed_at: None,
            loading: true,
            on_hold: true,
            errors: Vec::new(),
            is_incomplete: false,
            remarks: Vec::new(),
        }
    }

    /// The digest of the unit's content before template expansion.
    pub fn digest(&self) -> Digest {
        self.unit.digest()
    }

    /// The directive for what the Binding selects now, whatever the cluster's course.
    pub fn newest(&self, cluster: &ClusterName) -> &Arc<Directive> {
        self.per_cluster.get(cluster).unwrap_or(&self.common)
    }

    pub fn replay(&self, number: i64) -> Result<&ReplayedUnit, Status> {
        match self.replays.get(&number) {
            Some(replay) => replay.as_ref().map_err(Status::clone),
            None => Err(Status::pending(Reason::Loading, format!("revision {number} is being read"))),
        }
    }

    /// The directive of the earlier revision that the cluster gets, if it gets one.
    pub fn detour(&self, cluster: &ClusterName) -> Option<Result<Directive, Status>> {
        let replay = self.replay(self.course.of(cluster)?.number);
        Some(replay.and_then(|replay| replay.directive(cluster, self.owns)))
    }

    pub fn directive(&self, cluster: &ClusterName) -> Cow<'_, Arc<Directive>> {
        let Some(detour) = self.detour(cluster) else { return Cow::Borrowed(self.newest(cluster)) };
        Cow::Owned(Arc::new(detour.unwrap_or_else(|obstacle| {
            // A revision that is being read may have any object.
            Directive::hold(if obstacle.is_brief() { Reserved::everything() } else { Reserved::default() })
        })))
    }

    /// Sets `SetUnit::revision` for all clusters that get the newest content. Call it after each `conclude`.
    pub fn set_revision(&mut self, revision: u64) {
        if self.common.revision != revision {
            Arc::make_mut(&mut self.common).revision = revision;
        }
    }

    /// The digest of the unit as a revision, or `None` while the unit is not complete.
    pub fn inputs_digest(&self) -> Option<Digest> {
        self.complete.as_ref().map(|_| self.digest())
    }

    pub fn inputs(&self, selected: &BTreeSet<ClusterName>) -> Option<Inputs> {
        let mut inputs = Inputs { digest: self.inputs_digest()?, ..Inputs::default() };
        if !self.templated.is_empty() {
            for cluster in selected {
                if let Some(digest) = self.newest(cluster).digest() {
                    inputs.choices.insert(cluster, digest);
                }
            }
        }
        Some(inputs)
    }

    pub fn recording(&self) -> Option<Recording> {
        let reserved = self.complete.clone()?;
        let recording =
            PolicyRecording { unit: self.unit.clone(), templated: self.templated.clone(), reserved };
        Some(Recording::Policy(recording.into()))
    }

    /// The gate that the cluster is behind, if any.
    fn gate_of(&self, cluster: &ClusterName) -> Option<&RolloutGate> {
        if self.course.is_a_newcomer(cluster) { None } else { self.gate.as_ref() }
    }

    /// Whether an error on the hub keeps something from a cluster. `is_offered` says whether that cluster is offered
    /// the unit's content, as opposed to being told to hold.
    pub fn falls_short(&self, is_offered: bool) -> bool {
        if is_offered { self.is_incomplete } else { !self.loading }
    }

    /// The digest of what the cluster is offered. Returns `None` while the cluster is told to hold.
    pub fn target(&self, cluster: &ClusterName) -> Option<Digest> {
        self.directive(cluster).unit.as_ref().map(Unit::digest)
    }

    /// The cluster's directive as it is handed to the link, which includes the gate of the policy's rollout.
    pub fn staged_directive(&self, name: &ClusterName, cluster: &ClusterState) -> Arc<Directive> {
        let staging = self.gate_of(name).map(|gate| {
            let target = self.target(name);
            let confirmation = cluster.units.get(&self.id).filter(|report| Some(report.digest) == target);
            gate.for_cluster(name, target).staging(confirmation)
        });
        let directive = self.directive(name).into_owned();
        let revision = if self.course.of(name).is_some() { directive.revision } else { self.common.revision };
        if (directive.staging, directive.revision) == (staging, revision) {
            directive
        } else {
            Directive { staging, revision, ..Arc::unwrap_or_clone(directive) }.into()
        }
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
                .gate_of(name)
                .and_then(|gate| gate.for_cluster(name, target).status(last, report.is_some())),
        }
    }

    pub fn assignment<'a>(&'a self, name: &'a ClusterName, cluster: &'a ClusterState) -> Assignment<'a> {
        let destination = self.destination_facts(name, cluster);
        let is_offered = destination.offered;
        let report = if is_offered { destination.report } else { None };
        let waits_for_its_turn =
            destination.in_rollout.as_ref().is_some_and(|status| status.reason == Reason::RolloutWaiting);
        let is_behind = !destination.is_up_to_date() && !waits_for_its_turn;
        let cluster_status =
            destination.in_rollout.unwrap_or_else(|| Status::of_report(report, destination.connected));
        let status = match (is_offered, self.falls_short(is_offered)) {
            (false, _) if let Some(Err(obstacle)) = self.detour(name) => obstacle,
            (false, true) => Status::failed(
                Reason::NotSynced,
                "the cluster keeps what it has; see the owner's status.errors",
            ),
            (false, false) => Status::pending(Reason::Held, "the hub is still reading what it selects"),
            (true, true) if cluster_status.state != UnitState::Failed => Status::failed(
                Reason::NotSynced,
                "not all that is selected is sent; see the owner's status.errors",
            ),
            (true, _) => cluster_status,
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
        let marks = flux_marks(manifest);
        if let Err(cause) = marks.check() {
            return self.undeliverable.extend([(key.clone(), cause.as_str().into())]);
        }
        let returns_status = modulation.returns_status() && !key.kind.is_namespace() && !key.kind.is_crd();
        self.unit.put(Clause {
            manifest: manifest.clone(),
            handling: None,
            create_only: modulation.create_only || marks.create_only(),
            want_status: returns_status || !modulation.status_collectors.is_empty(),
        });
    }

    /// Marks the directives of these clusters as outdated. The Binding has gained or lost them, or the template
    /// expansion of some object has changed for them.
    pub fn update_clusters<'a>(&mut self, clusters: impl IntoIterator<Item = &'a ClusterName>) {
        if let Some(stale) = &mut self.stale {
            stale.extend(clusters.into_iter().cloned());
        }
    }

    pub fn update_all_clusters(&mut self) {
        self.stale = None;
    }

    /// Decides, after any number of updates, whether each cluster is to run the unit or to hold what it has. Returns
    /// the destinations whose directive may have changed.
    pub fn conclude(&mut self, inputs: &UnitInputs<'_>, options: &BindingOptions) -> BTreeSet<ClusterName> {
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
        self.complete = None;
        self.owns = options.owns;
        if self.loading {
            // A partial unit is never sent: it could lack a Namespace, or be followed by a template error. The last
            // directives can stay meanwhile, unless an object may be moving to this Binding from another one.
            let must_reserve = is_reading || self.has_gained;
            return if must_reserve {
                self.say_to_all(Directive::hold(Reserved::everything()), placement)
            } else {
                BTreeSet::new()
            };
        }
        self.has_gained = false;

        let template_errors = self.template_errors(inputs, options);
        self.on_hold =
            options.mode != BindingMode::Live || !template_errors.is_empty() && !options.isolates_errors;
        let has_gaps = !gaps.errors.is_empty() || !self.awaited.is_empty();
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
        self.complete = (!has_gaps).then(|| reserved.clone());
        if self.templated.is_empty() {
            return self.say_to_all(
                Directive { reserved, owns: options.owns, ..Directive::set(self.unit.clone()) },
                placement,
            );
        }

        self.common = Directive::hold(Reserved::everything()).into();
        let stale = self.stale.replace(BTreeSet::new()).unwrap_or_else(|| {
            self.per_cluster.clear();
            placement.selected.clone()
        });
        let hold = std::cell::LazyCell::new(hold);
        for cluster in &stale {
            self.per_cluster.remove(cluster);
            if placement.selected.contains(cluster) {
                let set = self.expanded(cluster, customizer).map(|unit| Directive {
                    reserved: reserved.clone(),
                    owns: options.owns,
                    ..Directive::set(unit)
                });
                self.per_cluster.insert(cluster.clone(), set.unwrap_or_else(|| hold.clone()).into());
            }
        }
        stale
    }

    fn say_to_all(&mut self, directive: Directive, placement: &Placement) -> BTreeSet<ClusterName> {
        self.stale = None;
        if mem::take(&mut self.per_cluster).is_empty() && directive == *self.common {
            return BTreeSet::new();
        }
        self.common = directive.into();
        placement.selected.clone()
    }

    /// The unit with its templates expanded for one cluster, or `None` if an expansion is missing. It shares all
    /// clauses without templates with the units of the other clusters.
    fn expanded(&self, cluster: &ClusterName, customizer: &Customizer) -> Option<Unit> {
        let mut unit = self.unit.clone();
        for key in &self.templated {
            let manifest = customizer.rendering(key)?.manifest_for(cluster)?.clone();
            unit.put(Clause { manifest, ..self.unit.get(key)?.clone() });
        }
        Some(unit)
    }

    /// The template errors to report. For each object that fails to expand, they are those of its first failing
    /// destination.
    fn template_errors(
        &self,
        UnitInputs { placement, customizer, .. }: &UnitInputs<'_>,
        options: &BindingOptions,
    ) -> Vec<String> {
        let effect = if options.isolates_errors {
            "the failing clusters are held".into()
        } else {
            format!(
                "all clusters are held; annotate `{}: cluster` to hold only failing ones",
                annotation::TEMPLATE_ERRORS
            )
        };
        let mut lines = Vec::new();
        for key in &self.templated {
            let Some(rendering) = customizer.rendering(key) else { continue };
            let first_failure =
                rendering.failed.iter().find(|(cluster, _)| placement.selected.contains(*cluster));
            let Some((cluster, errors)) = first_failure else { continue };
            for error in errors {
                lines.push(format!("cannot expand {key} for {cluster}: {error} ({effect})"));
            }
        }
        lines
    }
}

/// The object's labels and annotations, if it may have a mark of Flux. Most objects have none, and are not parsed.
fn flux_marks(manifest: &Manifest) -> Marks {
    #[derive(Default, Deserialize)]
    struct Head {
        metadata: Marks,
    }
    match str::from_utf8(manifest.json()) {
        Ok(json) if json.contains("toolkit.fluxcd.io/") => {
            serde_json::from_str::<Head>(json).unwrap_or_default().metadata
        }
        _ => Marks::default(),
    }
}
