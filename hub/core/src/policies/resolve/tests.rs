use proptest::{
    collection::{btree_map, vec},
    option,
    prelude::*,
    sample::select,
};
use serde_json::json;
use spokesync_api::{BindingPolicySpec, DownsyncClause, LabelRequirement, LabelSelector};
use spokesync_runtime::{ApiError, Labels, Name, watch::WatchEvent};

use super::*;
use crate::{
    effects::WatchChange,
    model::{
        Kinds, Selector,
        testing::{raw, seeded, served, yaml},
    },
};

/// A resolver with a fake API server.
struct World {
    resolver: Resolver,
    objects: BTreeMap<ObjectKey, Labels>,
    watched: BTreeSet<GroupKind>,
    watches: BTreeMap<GroupKind, WatchId>,
}

const KINDS: [(&str, &str); 4] =
    [("", "Namespace"), ("", "ConfigMap"), ("apps", "Deployment"), ("x.io", "Global")];

fn is_namespaced(kind: &str) -> bool {
    matches!(kind, "ConfigMap" | "Deployment")
}

fn object(key: &ObjectKey, labels: &Labels) -> RawObject {
    raw(json!({"metadata": {"namespace": key.namespace, "name": key.name, "labels": labels}}))
}

impl World {
    fn new() -> Self {
        let mut resolver = Resolver::new("system");
        let served = KINDS.map(|(group, kind)| served(group, kind, is_namespaced(kind))).into();
        resolver.set_kinds(Kinds { served, ..Kinds::default() });
        Self { resolver, objects: BTreeMap::new(), watched: BTreeSet::new(), watches: BTreeMap::new() }
    }

    fn set_object(&mut self, key: ObjectKey, labels: Option<Labels>, heard: bool) {
        let event = match &labels {
            Some(labels) => WatchEvent::Present(object(&key, labels)),
            None => WatchEvent::Deleted(object(&key, &Labels::new())),
        };
        match labels {
            Some(labels) => self.objects.insert(key.clone(), labels),
            None => self.objects.remove(&key),
        };
        match self.watches.get(&key.kind) {
            Some(id) if heard => self.resolver.observe(&key.kind, *id, event),
            Some(_) => self.list(&key.kind),
            None => {}
        }
    }

    fn list(&mut self, kind: &GroupKind) {
        let of_kind = || self.objects.iter().filter(|(key, _)| key.kind == *kind);
        let names = of_kind().map(|(key, _)| Name::new(&key.namespace, &key.name)).collect();
        let present = of_kind().map(|(key, labels)| WatchEvent::Present(object(key, labels)));
        for event in present.chain([WatchEvent::Listed { names, revision: Default::default() }]) {
            self.resolver.observe(kind, self.watches[kind], event);
        }
    }

    /// Starts and stops watches, and returns the kinds that await their list.
    fn start_watches(&mut self) -> Vec<GroupKind> {
        let changes = self.resolver.plan_watches(&mut self.watched).into_iter();
        let start = |change| match change {
            WatchChange::Start { kind, id, .. } => {
                Some(self.watches.entry(kind).insert_entry(id).key().clone())
            }
            WatchChange::Stop(kind) => self.watches.remove(&kind).and(None),
        };
        changes.filter_map(start).collect()
    }

    fn catch_up(&mut self) {
        for kind in self.start_watches() {
            self.list(&kind);
        }
    }
}

fn selected(clause: &str) -> String {
    let mut world = World::new();
    let objects = [
        (0, "", "shop", "{team: a}"),
        (1, "shop", "one", "{app: web}"),
        (1, "other", "two", "{}"),
        (1, "system", "private", "{}"),
        (2, "shop", "three", "{app: db}"),
        (3, "", "four", "{app: web}"),
    ];
    for (kind, namespace, name, labels) in objects {
        let key = GroupKind::new(KINDS[kind].0, KINDS[kind].1).object(namespace, name);
        world.set_object(key, Some(yaml(labels)), true);
    }
    match Rule::of_policy(&yaml(&format!("downsync: [{clause}]"))) {
        Ok(rule) => world.resolver.set_rule(&"p".into(), Some(rule)),
        Err(errors) => return errors.join("; "),
    }
    world.catch_up();
    let names: BTreeSet<_> =
        world.resolver.workload("p").unwrap().objects.keys().map(|key| &*key.name).collect();
    Vec::from_iter(names).join(" ")
}

#[test]
fn a_clause_matches_when_all_its_fields_pass() {
    for (clause, names) in [
        ("", ""),
        ("{apiGroup: ''}", "one shop two"),
        ("{apiGroup: '*'}", ""),
        ("{apiGroup: apps, resources: ['*', other]}", "three"),
        ("{resources: [ConfigMap, cm, configmap]}", ""),
        ("{namespaces: [shop]}", "one three"),
        ("{namespaces: ['']}", ""),
        ("{namespaces: ['*'], objectNames: [four, one]}", "four one"),
        ("{namespaceSelectors: [{matchLabels: {team: a}}]}", "one three"),
        ("{namespaceSelectors: [{}], apiGroup: x.io}", "four"),
        ("{objectSelectors: [{matchLabels: {app: db}}, {matchLabels: {team: a}}]}", "shop three"),
        (
            "{objectSelectors: [{matchExpressions: [{key: app, operator: NotIn, values: [web]}]}]}",
            "shop three two",
        ),
        ("{objectNames: ['t*', One]}", ""),
        ("{objectNames: [one]}, {objectNames: [two]}", "one two"),
    ] {
        assert_eq!(selected(clause), names, "{clause}");
    }
}

#[test]
fn a_policy_is_invalid_if_a_selector_is_malformed_or_a_clause_rules_nothing_out() {
    let expression = |text| format!("{{objectSelectors: [{{matchExpressions: [{text}]}}]}}");
    for (clause, error) in [
        ("{resources: ['*']}".into(), "spec.downsync[0]: this clause would select every object"),
        ("{objectSelectors: [{}], namespaces: []}".into(), "would select every object"),
        ("{namespaceSelectors: [{matchLabels: {'a b': c}}]}".into(), "\"a b\" is not a label key"),
        (expression("{key: a, operator: Near}"), "matchExpressions[0]: operator \"Near\" is not"),
        (expression("{key: a, operator: NotIn}"), "needs values"),
        (expression("{key: a, operator: Exists, values: [b]}"), "takes no values"),
        (expression("{key: a, operator: In, values: ['b:c']}"), "is not a label value"),
    ] {
        assert!(selected(&clause).contains(error), "{clause}: {}", selected(&clause));
    }
}

#[test]
fn a_kind_that_cannot_be_listed_is_unknown_not_empty() {
    let mut world = World::new();
    world.resolver.set_rule(&"p".into(), Rule::of_policy(&yaml("downsync: [{apiGroup: apps}]")).ok());
    world.start_watches();
    let gaps = |world: &World| world.resolver.gaps(world.resolver.workload("p").unwrap());
    assert!(gaps(&world).loading);

    let kind = GroupKind::new("apps", "Deployment");
    world.resolver.observe(
        &kind,
        world.watches[&kind],
        WatchEvent::Failed(ApiError::refused(403, "forbidden")),
    );
    assert!(
        gaps(&world).unknown[0].matches("apps", "deployments")
            && gaps(&world).errors[0].contains("forbidden")
    );
    world.list(&kind);
    assert_eq!(gaps(&world), Default::default());
}

/// Selection as the manual states it, with no regard for speed.
mod plain {
    use super::*;

    pub fn selector_matches(selector: &LabelSelector, labels: &Labels) -> bool {
        selector.match_labels.iter().all(|(key, value)| labels.get(key) == Some(value))
            && selector.match_expressions.iter().all(|LabelRequirement { key, operator, values }| {
                match (operator.as_str(), labels.get(key)) {
                    ("In", value) => value.is_some_and(|value| values.contains(value)),
                    ("NotIn", value) => value.is_none_or(|value| !values.contains(value)),
                    ("Exists", value) => value.is_some(),
                    (_, value) => value.is_none(),
                }
            })
    }

    fn clause_matches(
        clause: &DownsyncClause,
        key: &ObjectKey,
        objects: &BTreeMap<ObjectKey, Labels>,
    ) -> bool {
        let lists = |list: &[String], name: &str| {
            list.is_empty() || list.iter().any(|item| item == "*" || item == name)
        };
        let namespace = objects.get(&GroupKind::namespace().object("", &key.namespace));
        let passes = |selector: &LabelSelector| {
            *selector == LabelSelector::default() || namespace.is_some_and(|l| selector_matches(selector, l))
        };
        clause.api_group.as_ref().is_none_or(|group| group == key.kind.group())
            && lists(&clause.resources, &format!("{}s", key.kind.kind().to_lowercase()))
            && lists(&clause.namespaces, &key.namespace)
            && lists(&clause.object_names, &key.name)
            && (clause.namespace_selectors.is_empty() || clause.namespace_selectors.iter().any(passes))
            && (clause.object_selectors.is_empty()
                || clause.object_selectors.iter().any(|s| selector_matches(s, &objects[key])))
    }

    /// Each selected object, and whether it is createOnly.
    pub fn objects(
        policy: &BindingPolicySpec,
        objects: &BTreeMap<ObjectKey, Labels>,
    ) -> BTreeMap<ObjectKey, bool> {
        let verdict = |key: &ObjectKey| {
            let matching = policy.downsync.iter().filter(|clause| clause_matches(clause, key, objects));
            Some((key.clone(), matching.map(|clause| clause.modulation.create_only).max()?))
        };
        objects.keys().filter_map(verdict).collect()
    }
}

#[derive(Clone, Debug)]
enum Change {
    /// An object is written or deleted. Unless `heard` is true, the watch misses that, and it shows only in the next
    /// list.
    Object {
        key: ObjectKey,
        labels: Option<Labels>,
        heard: bool,
    },
    Cluster(String, Option<Labels>),
    Policy(String, Option<BindingPolicySpec>),
}

fn word(commands: &'static [&'static str]) -> impl Strategy<Value = String> {
    select(commands).prop_map(String::from)
}

fn labels() -> impl Strategy<Value = Labels> {
    btree_map(word(&["k", "l"]), word(&["1", "2"]), 0..3)
}

fn selectors(most: usize) -> impl Strategy<Value = Vec<LabelSelector>> {
    let requirement =
        (word(&["k", "l"]), word(&["In", "NotIn", "Exists", "DoesNotExist"]), word(&["1", "2"])).prop_map(
            |(key, operator, value)| LabelRequirement {
                key,
                values: operator.ends_with("In").then_some(value).into_iter().collect(),
                operator,
            },
        );
    let selector = (btree_map(word(&["k", "l"]), word(&["1", "2"]), 0..2), vec(requirement, 0..2));
    vec(
        selector
            .prop_map(|(match_labels, match_expressions)| LabelSelector { match_labels, match_expressions }),
        0..=most,
    )
}

fn change() -> impl Strategy<Value = Change> {
    let names = || prop_oneof![2 => Just(Vec::new()), 1 => vec(word(&["a", "b", "*"]), 1..3)];
    let resources = vec(word(&["namespaces", "configmaps", "deployments", "globals", "*"]), 0..3);
    let clause = (
        option::weighted(0.3, word(&["", "apps"])),
        resources,
        names(),
        names(),
        selectors(1),
        selectors(2),
        any::<bool>(),
    )
        .prop_map(
            |(
                api_group,
                resources,
                namespaces,
                object_names,
                namespace_selectors,
                object_selectors,
                create_only,
            )| {
                let modulation = Modulation { create_only, ..Modulation::default() };
                DownsyncClause {
                    api_group,
                    resources,
                    namespaces,
                    object_names,
                    namespace_selectors,
                    object_selectors,
                    modulation,
                }
            },
        );
    let policy =
        (selectors(2), vec(clause, 0..4)).prop_map(|(cluster_selectors, downsync)| BindingPolicySpec {
            adoption: Default::default(),
            cluster_selectors,
            downsync,
            rollout: None,
            history_limit: None,
        });
    let key = (select(&KINDS[..]), word(&["a", "b"]), word(&["a", "b"])).prop_map(
        |((group, kind), namespace, name)| {
            GroupKind::new(group, kind).object(if is_namespaced(kind) { &namespace } else { "" }, &name)
        },
    );
    prop_oneof![
        4 => (key, option::weighted(0.8, labels()), prop::bool::weighted(0.8)).prop_map(|(key, labels, heard)| Change::Object { key, labels, heard }),
        1 => (word(&["east", "west"]), option::weighted(0.8, labels())).prop_map(|(name, labels)| Change::Cluster(name, labels)),
        2 => (word(&["p", "q"]), option::weighted(0.8, policy)).prop_map(|(name, policy)| Change::Policy(name, policy)),
    ]
}

fn set<V>(map: &mut BTreeMap<String, V>, name: String, value: Option<V>) {
    match value {
        Some(value) => map.insert(name, value),
        None => map.remove(&name),
    };
}

proptest! {
    #![proptest_config(seeded(200))]

    #[test]
    fn incremental_resolution_equals_a_plain_matcher(changes in vec(change(), 1..60)) {
        let mut world = World::new();
        let mut clusters = BTreeMap::new();
        let mut policies = BTreeMap::new();
        // This set is kept up to date from the reported changes alone, as the hub's units are.
        let mut followed: BTreeSet<(BindingName, ObjectKey)> = BTreeSet::new();
        for change in changes {
            match change {
                Change::Object { key, labels, heard } => world.set_object(key, labels, heard),
                Change::Cluster(name, labels) => set(&mut clusters, name, labels),
                Change::Policy(name, policy) => {
                    let policy = policy.filter(|policy| Rule::of_policy(policy).is_ok());
                    let rule = policy.as_ref().and_then(|policy| Rule::of_policy(policy).ok());
                    world.resolver.set_rule(&name.as_str().into(), rule);
                    set(&mut policies, name, policy);
                }
            }
            world.catch_up();
            for (name, keys) in world.resolver.take_changes().objects {
                for key in keys {
                    if world.resolver.workload(&name).is_some_and(|p| p.objects.contains_key(&key)) {
                        followed.insert((name.clone(), key));
                    } else {
                        followed.remove(&(name.clone(), key));
                    }
                }
            }

            let mut selected = BTreeSet::new();
            for (name, policy) in &policies {
                let workload = world.resolver.workload(name).unwrap();
                let objects = plain::objects(policy, &world.objects);
                selected.extend(objects.keys().map(|key| (name.as_str().into(), key.clone())));
                prop_assert_eq!(BTreeMap::from_iter(workload.objects.iter().map(|(k, m)| (k.clone(), m.create_only))), objects);
                let ClusterSelector::Labels { selectors, .. } = workload.rule.clusters() else { unreachable!() };
                for labels in clusters.values() {
                    let is_selected = policy.cluster_selectors.iter().any(|s| plain::selector_matches(s, labels));
                    prop_assert_eq!(Selector::any_matches(selectors, labels), is_selected);
                }
            }
            prop_assert_eq!(&followed, &selected);
            let has_body = |key: &&ObjectKey| world.resolver.catalog().body(key).is_some();
            prop_assert!(world.objects.keys().filter(has_body).all(|key| selected.iter().any(|(_, k)| k == key)));
        }
    }
}
