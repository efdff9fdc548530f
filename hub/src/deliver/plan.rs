//! One Delivery, as far as it is the same for all its clusters.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use serde_json::Value;
use spokesync_api::{
    DeletionPolicy, DeliverySpec, DriftMode, LabelSelector, Reason, ServiceAccountReference, ValuesKind,
    names::annotation,
};
use spokesync_proto::{
    Digest, UnitId,
    wire::{ContentTerms, Terms, terms::Drift},
};
use spokesync_render::{fetch::ChartName, render::Rendered};
use spokesync_runtime::Labels;

use super::{
    Key, Part, Surroundings,
    check::check,
    configs::{fits, name_pattern},
    key, namespace_of,
    part::{Choice, chart_of},
    route::label,
};
use crate::{
    resolve::{Selection, Selector},
    rollout::Strategy,
    status::outlook::Outlook,
    tenancy::Pass,
};

/// All that a plan is made from.
pub struct Brief {
    pub spec: Result<DeliverySpec, String>,
    /// The whole object but for its status.
    pub owner: Value,
    pub is_deleting: bool,
    pub instance: Option<InstanceTerms>,
}

/// How an instance of a Facade differs from a Delivery.
#[derive(PartialEq)]
pub struct InstanceTerms {
    /// Its name and generation.
    pub facade: (Arc<str>, i64),
    /// A cluster must match one of these too.
    pub narrowing: Option<Vec<LabelSelector>>,
    pub service_account: Option<ServiceAccountReference>,
    pub plural: String,
    pub status_from: BTreeMap<String, String>,
    pub refusal: Option<Outlook>,
}

pub struct Plan {
    pub key: Key,
    pub spec: DeliverySpec,
    /// What templates see as `owner`.
    pub owner: Arc<Value>,
    pub instance: Option<InstanceTerms>,
    pub is_deleting: bool,
    /// Nothing is sent without it, as a deletion could then skip the order and the manner of a removal.
    pub has_finalizer: bool,
    /// Then `spec` is only a stand-in.
    pub is_unreadable: bool,
    pub attempt: String,
    /// A cluster must match one of each list.
    selectors: Result<Vec<Vec<Selector>>, Outlook>,
    /// If it has a rollout, and that is valid.
    pub strategy: Option<Strategy>,
    /// Through other Deliveries.
    pub is_in_cycle: bool,
    /// The Deliveries that it depends on.
    pub needs: BTreeSet<Key>,
    pub sources: BTreeSet<Key>,
    pub packages: BTreeSet<Key>,
    pub parts: Vec<Part>,
    /// See `DeliveryStatus::observed_inputs`.
    pub inputs: BTreeMap<String, String>,
}

/// `namespace` is empty for that of `own`.
fn reference(own: &str, namespace: &str, name: &str) -> Key {
    key(if namespace.is_empty() { namespace_of(own) } else { namespace }, name)
}

impl Plan {
    /// `system` is the hub's namespace. It has no parts until `refresh`.
    pub fn new(own: &Key, Brief { spec, owner, is_deleting, instance }: Brief, system: &str) -> Self {
        let namespace = namespace_of(own);
        let selectors = || {
            let spec = spec.as_ref().map_err(|error| Outlook::failed(Reason::InvalidSpec, error))?;
            let (mut lists, mut errors) = (vec![check(spec, namespace, system)?], Vec::new());
            instance.iter().flat_map(|terms| terms.refusal.clone()).try_for_each(Err)?;
            let narrowing = instance.iter().flat_map(|terms| &terms.narrowing);
            lists.extend(
                narrowing.map(|list| Selector::compile_all(list, "spec.clusterSelectors", &mut errors)),
            );
            errors.first().map_or(Ok(lists), |error| Err(Outlook::failed(Reason::InvalidSpec, error)))
        };
        let (selectors, is_unreadable) = (selectors(), spec.is_err());
        // One that cannot be read may be suspended.
        let spec = spec.unwrap_or(DeliverySpec { suspend: true, ..DeliverySpec::default() });
        let stages = spec.components.iter().flat_map(|component| &component.stages);
        let packages = spec.components.iter().filter_map(|component| component.package_ref.as_ref());
        Self {
            key: own.clone(),
            attempt: owner["metadata"]["annotations"][annotation::RECONCILE_AT]
                .as_str()
                .map(|at| format!("{:.16}", Digest::of(at).to_string()))
                .unwrap_or_default(),
            needs: spec
                .depends_on
                .iter()
                .map(|other| reference(own, &other.namespace, &other.name))
                .collect(),
            sources: stages
                .filter_map(|stage| Some(key(namespace, &stage.source_ref.as_ref()?.name)))
                .collect(),
            packages: packages.map(|package| reference(own, &package.namespace, &package.name)).collect(),
            strategy: spec.rollout.as_ref().and_then(|rollout| Strategy::compile(rollout).ok()),
            spec,
            owner: owner.into(),
            instance,
            is_deleting,
            has_finalizer: false,
            is_unreadable,
            selectors,
            is_in_cycle: false,
            parts: Vec::new(),
            inputs: BTreeMap::new(),
        }
    }

    pub fn is_of(&self, Brief { spec, owner, is_deleting, instance }: &Brief) -> bool {
        (&*self.owner, self.is_deleting, &self.instance) == (owner, *is_deleting, instance)
            && spec.as_ref().map_or(self.is_unreadable, |spec| *spec == self.spec)
    }

    pub fn namespace(&self) -> &str {
        namespace_of(&self.key)
    }

    pub(super) fn reference(&self, namespace: &str, name: &str) -> Key {
        reference(&self.key, namespace, name)
    }

    /// Whether it needs a TenantGrant for this Package.
    pub fn borrows(&self, package: &str) -> bool {
        self.instance.is_none() && namespace_of(package) != self.namespace()
    }

    /// Why nothing of it may change.
    pub fn fault(&self) -> Option<Outlook> {
        let cycle = || {
            self.is_in_cycle.then(|| {
                Outlook::failed(
                    Reason::DependencyCycle,
                    "it depends on itself, through other Deliveries; remove one dependsOn",
                )
            })
        };
        self.selectors.as_ref().err().cloned().or_else(cycle)
    }

    /// `system` is the hub's namespace.
    pub fn selects(&self, labels: &Labels, system: &str) -> Selection {
        let Ok(lists) = &self.selectors else { return Selection::No };
        let owners = [system, self.namespace()];
        let mut verdicts = lists.iter().map(|list| Selection::of(list, labels, &owners));
        // An instance's own list only narrows that of its Facade.
        let first = verdicts.next().unwrap_or(Selection::No);
        if verdicts.any(|verdict| verdict == Selection::No) { Selection::No } else { first }
    }

    /// Whether a cluster's labels or annotations can bear on what it gets.
    pub fn may_read_clusters(&self) -> bool {
        self.parts.iter().any(|part| {
            part.route.is_some() || part.recipe.as_ref().is_ok_and(|(recipe, _)| recipe.reads_the_cluster())
        })
    }

    /// By its component's own `suspend`.
    pub fn suspends(&self, unit: &UnitId) -> bool {
        self.parts
            .iter()
            .zip(&self.spec.components)
            .any(|(part, component)| part.id == *unit && component.suspend)
    }

    /// Stands for what its components are rendered from, once all of that is there.
    pub fn revision(&self) -> Option<Digest> {
        let active = self.parts.iter().filter(|part| !self.suspends(&part.id));
        let revisions: Option<Vec<_>> =
            active.map(|part| part.recipe.is_ok().then(|| part.revision.as_bytes())).collect();
        revisions.map(Digest::of_parts)
    }

    pub fn regenerate_at(&self) -> Option<jiff::Timestamp> {
        self.owner["metadata"]["annotations"][annotation::REGENERATE_AT].as_str()?.parse().ok()
    }

    pub fn orphans(&self) -> bool {
        self.spec.deletion_policy == DeletionPolicy::Orphan
    }

    pub fn charts_of<'a>(&'a self, source: &'a str) -> impl Iterator<Item = ChartName> + use<'a> {
        let stages = self.spec.components.iter().flat_map(|component| &component.stages);
        stages
            .filter(move |stage| stage.source_ref.as_ref().is_some_and(|own| own.name == source))
            .filter_map(chart_of)
    }

    pub fn reads(&self, kind: ValuesKind, name: &str) -> bool {
        let mut references = self.spec.components.iter().flat_map(|component| &component.values_from);
        references.any(|from| {
            from.kind == kind
                && (from.name == name || name_pattern(&from.name).is_some_and(|pattern| fits(&pattern, name)))
        })
    }

    pub fn refresh(&mut self, around: &Surroundings<'_>) {
        let facade = self.instance.iter().map(|terms| &terms.facade);
        let mut inputs = BTreeMap::from_iter(
            facade.map(|(name, generation)| (format!("Facade/{name}"), generation.to_string())),
        );
        self.parts =
            self.spec.components.iter().map(|component| self.part(component, around, &mut inputs)).collect();
        self.inputs = inputs;
    }

    /// Empty for the agent itself.
    pub fn identity(&self, pass: &Pass<'_>) -> String {
        let own = self.instance.as_ref().and_then(|terms| terms.service_account.as_ref());
        own.map_or_else(|| pass.identity.clone(), |account| account.user(self.namespace()))
    }

    /// Without what belongs to a content.
    pub fn terms(&self, pass: &Pass<'_>, is_suspended: bool) -> Terms {
        let drift = match self.spec.drift.mode {
            DriftMode::Correct => Drift::Correct,
            DriftMode::Report => Drift::Report,
            DriftMode::Disabled => Drift::Disabled,
        };
        Terms {
            priority: self.spec.priority.min(pass.max_priority),
            identity: self.identity(pass),
            drift: drift.into(),
            suspended: self.spec.suspend || is_suspended,
            orphans: self.orphans(),
            stops_on_conflict: self.spec.stop_on_conflict,
            reloads: self.spec.reload_on_config_change,
            attempt: self.attempt.clone(),
            ..Terms::default()
        }
    }

    /// The part may want what others drop. `may_last` is whether its render can stay away for ever.
    pub fn awaiting(&self, part: &Part, may_last: bool, terms: Terms) -> Terms {
        let may_last = may_last && !part.is_loading;
        let footprint = if may_last { part.footprint.to_wire() } else { Default::default() };
        Terms { awaited_sources: self.scopes(part), may_last, footprint, ..terms }
    }

    pub fn content_terms(&self, part: &Part, choice: Choice<'_>, rendered: &Rendered) -> ContentTerms {
        let (component, origin) =
            (&choice.recipe.component, choice.release.map_or(&part.origin, |release| &release.origin));
        ContentTerms {
            // It changes with each commit, which would otherwise have each cluster store all its units again.
            revision: if self.spec.rollout.is_some() { origin.revision.clone() } else { String::new() },
            package: choice.release.map(|release| label(&release.spec)).unwrap_or_default(),
            waits: component.wait,
            timeout_seconds: component.timeout.0.as_secs().try_into().unwrap_or(u32::MAX),
            needs: component
                .depends_on
                .iter()
                .map(|sibling| UnitId::component(&self.key, sibling).to_string())
                .collect(),
            sources: self.scopes(part),
            has_chart: choice.recipe.has_chart(),
            rendition: rendered.rendition.clone(),
            releases: rendered.releases.clone(),
            inheritance: rendered.inheritance.clone(),
            install_inputs: rendered.install_inputs.map(Digest::to_wire).unwrap_or_default(),
            partial: rendered.wait.is_some(),
        }
    }

    /// Where an object can move from and to by one change: its repositories, and the Delivery itself.
    pub fn scopes(&self, part: &Part) -> Vec<String> {
        let repositories = part.repositories.iter().cloned();
        BTreeSet::from_iter(repositories.chain([format!("Delivery/{}", self.key)])).into_iter().collect()
    }
}
