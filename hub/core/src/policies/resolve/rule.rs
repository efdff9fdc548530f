//! What one Binding selects: by its policy's clauses, or by its own lists.

use std::collections::{BTreeMap, BTreeSet};

use spokesync_api::{BindingPolicySpec, BindingSpec, DownsyncClause, Modulation, names::label};
use spokesync_proto::{ObjectKey, wire::ResourcePattern};
use spokesync_runtime::{Labels, Name, ResourceType, abbreviate};

use crate::{model::Selector, placement::ClusterSelector};

#[derive(Clone, Debug, PartialEq)]
pub enum Rule {
    Policy { clusters: ClusterSelector, clauses: Vec<Clause> },
    Listing { clusters: ClusterSelector, objects: Listed },
}

/// The objects that a Binding lists, by API group and resource.
pub type Listed = BTreeMap<(String, String), BTreeMap<Name, Modulation>>;

/// An object, as far as selection looks at it.
pub struct Candidate<'a> {
    pub resource: &'a ResourceType,
    pub key: &'a ObjectKey,
    pub labels: &'a Labels,
    /// The labels of the object's Namespace. They are `None` for a cluster-scoped object, and while the Namespace has
    /// not been seen.
    pub namespace_labels: Option<&'a Labels>,
    /// The object's namespace is or was a tenant's.
    pub is_a_tenants: bool,
}

/// One compiled entry of a policy's `spec.downsync`. A list that passes everything, whether it was empty or held a
/// wildcard, is `None` here.
#[derive(Clone, Debug, PartialEq)]
pub struct Clause {
    group: Option<String>,
    resources: Option<BTreeSet<String>>,
    namespaces: Option<BTreeSet<String>>,
    /// The namespaces that the clause lists by name, even if it also has a wildcard.
    named_namespaces: BTreeSet<String>,
    names: Option<BTreeSet<String>>,
    namespace_selectors: Option<Vec<Selector>>,
    object_selectors: Option<Vec<Selector>>,
    modulation: Modulation,
}

/// What a clause asks of an object.
#[derive(Clone, Copy)]
enum Test {
    Group,
    Resources,
    Scope,
    Namespaces,
    Names,
    ObjectSelectors,
    NamespaceSelectors,
    Tenant,
}

impl Rule {
    /// Compiles a policy's rule. The error lists all that makes the policy invalid.
    pub fn of_policy(spec: &BindingPolicySpec) -> Result<Self, Vec<String>> {
        let mut errors = Vec::new();
        let selectors = Selector::compile_all(&spec.cluster_selectors, "spec.clusterSelectors", &mut errors);
        let clusters = ClusterSelector::Labels { selectors, narrowing: None };
        let compile =
            |(index, clause)| Clause::compile(clause, &format!("spec.downsync[{index}]"), &mut errors);
        let clauses = spec.downsync.iter().enumerate().map(compile).collect();
        if errors.is_empty() { Ok(Self::Policy { clusters, clauses }) } else { Err(errors) }
    }

    pub fn of_binding(spec: &BindingSpec) -> Self {
        let mut objects = Listed::new();
        for (namespace, reference) in spec.workload.references() {
            let of_resource =
                objects.entry((reference.group.clone(), reference.resource.clone())).or_default();
            of_resource
                .entry(Name::new(namespace, &reference.name))
                .or_default()
                .merge(&reference.modulation);
        }
        let clusters = spec.destinations.iter().map(|destination| destination.cluster_id.clone()).collect();
        Self::Listing { clusters: ClusterSelector::Names(clusters), objects }
    }

    pub fn clusters(&self) -> &ClusterSelector {
        let (Self::Policy { clusters, .. } | Self::Listing { clusters, .. }) = self;
        clusters
    }

    /// How the object is to be treated, if it is selected.
    pub fn selects(&self, candidate: &Candidate<'_>) -> Option<Modulation> {
        match self {
            Self::Policy { clauses, .. } => {
                let matching = clauses.iter().filter(|clause| clause.first_miss(candidate).is_none());
                matching.fold(None, |merged: Option<Modulation>, clause| {
                    let mut merged = merged.unwrap_or_default();
                    merged.merge(&clause.modulation);
                    Some(merged)
                })
            }
            Self::Listing { objects, .. } => {
                let Candidate { resource, key, .. } = candidate;
                let of_resource = objects.get(&(resource.group.clone(), resource.plural.clone()))?;
                of_resource.get(&Name::new(&key.namespace, &key.name)).cloned()
            }
        }
    }

    /// Lists the field path of each part of the rule that could select the object. With each path comes the reason why
    /// that part does not select the object, or `None` if it does.
    pub fn explain(&self, candidate: &Candidate<'_>) -> Vec<(String, Option<String>)> {
        let Self::Policy { clauses, .. } = self else {
            return vec![(
                "spec.workload".into(),
                self.selects(candidate).is_none().then(|| "it is not listed".into()),
            )];
        };
        let miss = |clause: &Clause| clause.first_miss(candidate).map(|test| clause.explain(test, candidate));
        clauses
            .iter()
            .enumerate()
            .map(|(index, clause)| (format!("spec.downsync[{index}]"), miss(clause)))
            .collect()
    }

    /// Why the rule does not select a cluster with these labels.
    pub fn explain_cluster(&self, labels: &Labels) -> String {
        let ClusterSelector::Labels { selectors, .. } = self.clusters() else {
            return "spec.destinations does not list it".into();
        };
        if selectors.is_empty() {
            "it has no clusterSelectors".into()
        } else if Selector::any_matches(selectors, labels) {
            format!(
                "a tenant has enrolled it, and clusterSelectors does not ask for {}",
                label::OWNER_NAMESPACE
            )
        } else {
            Selector::explain_all("clusterSelectors", selectors, "the cluster", labels)
        }
    }

    /// Whether any object of this resource could be selected.
    pub fn reaches(&self, resource: &ResourceType, namespaced: bool) -> bool {
        self.reaches_scope(&resource.group, Some(&resource.plural), namespaced)
    }

    /// Whether the rule could select any object of the resources that match `pattern`. Little more than their API group
    /// is known, so they are assumed to be namespaced.
    pub fn may_reach(&self, pattern: &ResourcePattern) -> bool {
        self.reaches_scope(pattern.group(), pattern.resource.as_deref(), true)
    }

    fn reaches_scope(&self, group: &str, resource: Option<&str>, namespaced: bool) -> bool {
        match self {
            Self::Policy { clauses, .. } => {
                clauses.iter().any(|clause| clause.reaches(group, resource, namespaced))
            }
            Self::Listing { objects, .. } => {
                objects.keys().any(|listed| listed.0 == group && resource.is_none_or(|name| listed.1 == name))
            }
        }
    }

    /// A message for each resource or API group that a policy's clauses name and that `is_known` rejects. `is_known` is
    /// given a group and a resource, where `None` stands for any.
    pub fn unknown_resources(&self, is_known: impl Fn(Option<&str>, Option<&str>) -> bool) -> Vec<String> {
        let Self::Policy { clauses, .. } = self else { return Vec::new() };
        let mut lines = Vec::new();
        for (index, Clause { group, resources, .. }) in clauses.iter().enumerate() {
            let group = group.as_deref();
            let within = group.map(|group| format!(" in the API group {group:?}")).unwrap_or_default();
            let unknown = resources.iter().flatten().filter(|resource| !is_known(group, Some(resource)));
            let mut unknown = Vec::from_iter(unknown.map(|resource| format!("resource {resource:.64}")));
            if resources.is_none() && !is_known(group, None) {
                unknown.push("resource".into());
            }
            lines.extend(unknown.iter().map(|what| {
                format!(
                    "spec.downsync[{index}]: the hub has no {what}{within} that it can deliver; use a name from \
                     `kubectl api-resources`, or install its CRD"
                )
            }));
        }
        lines
    }

    pub fn names_group(&self, group: &str) -> bool {
        match self {
            Self::Policy { clauses, .. } => {
                clauses.iter().any(|clause| clause.group.as_deref() == Some(group))
            }
            Self::Listing { objects, .. } => objects.keys().any(|listed| listed.0 == group),
        }
    }

    pub fn reads_namespace_labels(&self) -> bool {
        matches!(self, Self::Policy { clauses, .. } if clauses.iter().any(|c| c.namespace_selectors.is_some()))
    }
}

impl Clause {
    fn compile(spec: &DownsyncClause, field: &str, errors: &mut Vec<String>) -> Self {
        let names = |list: &[String]| {
            (!list.is_empty() && !list.iter().any(|name| name == "*")).then(|| list.iter().cloned().collect())
        };
        let errors_before = errors.len();
        let mut selectors = |list, name| {
            let selectors = Selector::compile_all(list, &format!("{field}.{name}"), errors);
            (!selectors.is_empty() && !selectors.iter().any(Selector::matches_everything))
                .then_some(selectors)
        };
        let clause = Self {
            group: spec.api_group.clone(),
            resources: names(&spec.resources),
            namespaces: names(&spec.namespaces),
            named_namespaces: spec.namespaces.iter().cloned().collect(),
            names: names(&spec.object_names),
            namespace_selectors: selectors(&spec.namespace_selectors, "namespaceSelectors"),
            object_selectors: selectors(&spec.object_selectors, "objectSelectors"),
            modulation: spec.modulation.clone(),
        };
        if errors.len() == errors_before && clause.rules_nothing_out() {
            errors.push(format!(
                "{field}: this clause would select every object on the hub; narrow it by apiGroup, resources, \
                 namespaces, names or labels"
            ));
        }
        clause
    }

    fn rules_nothing_out(&self) -> bool {
        self.group.is_none()
            && [&self.resources, &self.namespaces, &self.names].iter().all(|list| list.is_none())
            && [&self.namespace_selectors, &self.object_selectors].iter().all(|list| list.is_none())
    }

    fn reaches(&self, group: &str, resource: Option<&str>, namespaced: bool) -> bool {
        self.group.as_ref().is_none_or(|wanted| wanted == group)
            && resource.is_none_or(|resource| lists(&self.resources, resource))
            && (namespaced || (self.namespaces.is_none() && self.namespace_selectors.is_none()))
    }

    fn first_miss(
        &self,
        Candidate { resource, key, labels, namespace_labels, is_a_tenants }: &Candidate<'_>,
    ) -> Option<Test> {
        Some(if self.group.as_ref().is_some_and(|wanted| *wanted != resource.group) {
            Test::Group
        } else if !lists(&self.resources, &resource.plural) {
            Test::Resources
        } else if !self.reaches(&resource.group, None, !key.namespace.is_empty()) {
            Test::Scope
        } else if !lists(&self.namespaces, &key.namespace) {
            Test::Namespaces
        } else if !lists(&self.names, &key.name) {
            Test::Names
        } else if !any_matches(&self.object_selectors, Some(labels)) {
            Test::ObjectSelectors
        } else if !any_matches(&self.namespace_selectors, *namespace_labels) {
            Test::NamespaceSelectors
        } else if *is_a_tenants && !self.named_namespaces.contains(&*key.namespace) {
            // Otherwise a broad clause would deliver a tenant's objects too, and with the agent's rights.
            Test::Tenant
        } else {
            return None;
        })
    }

    fn explain(
        &self,
        test: Test,
        Candidate { resource, key, labels, namespace_labels, .. }: &Candidate<'_>,
    ) -> String {
        let lacks = |field, list: &Option<BTreeSet<String>>, name: &str| {
            let list = Vec::from_iter(list.iter().flatten().map(|entry| format!("{entry:?}"))).join(", ");
            format!("{name} is not among its {field}, which are [{}]", abbreviate(&list, 200))
        };
        let fails = |field, selectors: &Option<Vec<Selector>>, whose, labels: Option<&Labels>| {
            Selector::explain_all(
                field,
                selectors.as_deref().unwrap_or_default(),
                whose,
                labels.unwrap_or(&Labels::new()),
            )
        };
        match test {
            Test::Group => format!(
                "apiGroup is {:?}, not {:?}",
                self.group.as_deref().unwrap_or_default(),
                resource.group
            ),
            Test::Resources => lacks("resources", &self.resources, &resource.plural),
            Test::Tenant => {
                format!(
                    "{} is or was a tenant's namespace, which namespaces must list by name",
                    key.namespace
                )
            }
            Test::Scope => "it asks for a namespace, and the object is cluster-scoped".into(),
            Test::Namespaces => lacks("namespaces", &self.namespaces, &key.namespace),
            Test::Names => lacks("objectNames", &self.names, &key.name),
            Test::ObjectSelectors => {
                fails("objectSelectors", &self.object_selectors, "the object", Some(labels))
            }
            Test::NamespaceSelectors => {
                fails("namespaceSelectors", &self.namespace_selectors, "its Namespace", *namespace_labels)
            }
        }
    }
}

fn lists(list: &Option<BTreeSet<String>>, name: &str) -> bool {
    list.as_ref().is_none_or(|list| list.contains(name))
}

fn any_matches(selectors: &Option<Vec<Selector>>, labels: Option<&Labels>) -> bool {
    let matches = |selector: &Selector| labels.is_some_and(|labels| selector.matches(labels));
    selectors.as_ref().is_none_or(|selectors| selectors.iter().any(matches))
}
