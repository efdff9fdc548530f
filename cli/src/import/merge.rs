//! Merges the equal definitions of many clusters into one Delivery.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use serde_json::{Value, json};
use spokesync_api::is_template;

use super::{
    fields::{ObjectId, tidy},
    naming::{as_name, free_name},
};

/// One of the other tool's objects, as the spec of a Delivery without its clusters and its dependencies.
pub struct Definition {
    pub id: ObjectId,
    /// The name and the namespace that its Delivery should have.
    pub name: String,
    pub namespace: String,
    pub destination: Destination,
    pub spec: Value,
    pub allows_empty: bool,
    /// The definitions for the same cluster that must be ready first.
    pub needs: BTreeSet<ObjectId>,
}

#[derive(Clone, PartialEq)]
pub enum Destination {
    Cluster(String),
    /// The clusters that a label selector matches.
    Selector(Value),
}

pub enum Clusters {
    Named(BTreeSet<String>),
    Selected(Value),
}

pub struct Merged {
    pub name: String,
    pub namespace: String,
    pub clusters: Clusters,
    pub spec: Value,
    pub allows_empty: bool,
}

impl Definition {
    fn cluster(&self) -> Option<&str> {
        if let Destination::Cluster(name) = &self.destination { Some(name) } else { None }
    }

    /// The spec with `variable` for the cluster's name, in the fields that take templates.
    fn generalized(&self, variable: &str) -> Value {
        let mut spec = self.spec.clone();
        if let Some(cluster) = self.cluster() {
            for_templated_fields(&mut spec, &mut |text| {
                if !is_template(text) {
                    *text = replace_word(text, cluster, variable);
                }
            });
        }
        spec
    }
}

/// Visits the fields of a Delivery's spec that take templates.
pub fn for_templated_fields(spec: &mut Value, visit: &mut impl FnMut(&mut String)) {
    let mut field = |object: &mut Value, pointer: &str| {
        if let Some(Value::String(text)) = object.pointer_mut(pointer) {
            visit(text);
        }
    };
    fn list<'a>(object: &'a mut Value, pointer: &str) -> impl Iterator<Item = &'a mut Value> {
        object.pointer_mut(pointer).and_then(Value::as_array_mut).into_iter().flatten()
    }
    for component in list(spec, "/components") {
        field(component, "/targetNamespace");
        for stage in list(component, "/stages") {
            for pointer in
                ["/manifests/path", "/kustomize/path", "/helm/chart", "/helm/version", "/helm/releaseName"]
            {
                field(stage, pointer);
            }
            for file in list(stage, "/helm/valuesFiles") {
                field(file, "");
                field(file, "/path");
            }
        }
    }
}

/// Replaces `word` wherever no letter or digit stands next to it.
fn replace_word(text: &str, word: &str, new: &str) -> String {
    let mut result = String::new();
    let mut done = 0;
    for (start, _) in text.match_indices(word) {
        let end = start + word.len();
        if !text[..start].ends_with(char::is_alphanumeric) && !text[end..].starts_with(char::is_alphanumeric)
        {
            result += &text[done..start];
            result += new;
            done = end;
        }
    }
    result + &text[done..]
}

/// Numbers the keys, so that equal keys get the same number. The numbers are in the order of the keys' first use.
fn number(keys: impl Iterator<Item = String>) -> Vec<usize> {
    let mut numbers = HashMap::new();
    keys.map(|key| {
        let next = numbers.len();
        *numbers.entry(key).or_insert(next)
    })
    .collect()
}

fn members(groups: &[usize]) -> BTreeMap<usize, Vec<usize>> {
    let mut members = BTreeMap::<_, Vec<_>>::new();
    for (index, group) in groups.iter().enumerate() {
        members.entry(*group).or_default().push(index);
    }
    members
}

pub fn merge(mut definitions: Vec<Definition>, variable: &str) -> Vec<Merged> {
    definitions.iter_mut().for_each(|definition| tidy(&mut definition.spec));
    let key = |definition: &Definition, spec: &Value| {
        let selector =
            if let Destination::Selector(selector) = &definition.destination { Some(selector) } else { None };
        json!([definition.namespace, selector, definition.allows_empty, spec]).to_string()
    };
    // Only a definition that is equal to no other as it stands is tried with a template for its cluster's name.
    let literal = number(definitions.iter().map(|definition| key(definition, &definition.spec)));
    let sizes = members(&literal);
    let specs = Vec::from_iter(definitions.iter().zip(&literal).map(|(definition, group)| {
        if sizes[group].len() > 1 { definition.spec.clone() } else { definition.generalized(variable) }
    }));
    let mut groups = number(definitions.iter().zip(&specs).map(|(definition, spec)| key(definition, spec)));

    // Definitions stay together only if they also depend on the same Deliveries. Each split can cause another.
    let positions: BTreeMap<_, _> = definitions
        .iter()
        .enumerate()
        .map(|(index, definition)| ((definition.cluster(), &definition.id), index))
        .collect();
    let needs = |index: usize, groups: &[usize]| -> BTreeSet<usize> {
        let definition = &definitions[index];
        definition
            .needs
            .iter()
            .filter_map(|need| Some(groups[*positions.get(&(definition.cluster(), need))?]))
            .collect()
    };
    loop {
        let finer =
            number((0..groups.len()).map(|index| format!("{} {:?}", groups[index], needs(index, &groups))));
        if finer == groups {
            break;
        }
        groups = finer;
    }

    let members = members(&groups);
    let names = names(&definitions, &members);
    let merge_group = |(group, members): (&usize, &Vec<usize>)| {
        let first = &definitions[members[0]];
        let clusters = BTreeSet::from_iter(members.iter().filter_map(|index| definitions[*index].cluster()));
        let mut spec = if clusters.len() > 1 { specs[members[0]].clone() } else { first.spec.clone() };
        let dependency = |need: usize| {
            let (namespace, name) = &names[&need];
            json!({"name": name, "namespace": (*namespace != first.namespace).then_some(namespace)})
        };
        spec["dependsOn"] =
            needs(members[0], &groups).into_iter().filter(|need| need != group).map(dependency).collect();
        Merged {
            name: names[group].1.clone(),
            namespace: first.namespace.clone(),
            clusters: match &first.destination {
                Destination::Selector(selector) => Clusters::Selected(selector.clone()),
                Destination::Cluster(_) => Clusters::Named(clusters.into_iter().map(String::from).collect()),
            },
            spec,
            allows_empty: first.allows_empty,
        }
    };
    members.iter().map(merge_group).collect()
}

/// The namespace and the name of each group's Delivery. Where groups want the same name, each adds what tells it apart.
fn names(
    definitions: &[Definition],
    groups: &BTreeMap<usize, Vec<usize>>,
) -> BTreeMap<usize, (String, String)> {
    let wish = |members: &[usize]| {
        let first = &definitions[members[0]];
        let has_one_name = members.iter().all(|index| definitions[*index].name == first.name);
        match first.cluster() {
            Some(cluster) if !has_one_name => as_name(&replace_word(&first.name, cluster, "")),
            _ => as_name(&first.name),
        }
    };
    let mut rivals = BTreeMap::<_, Vec<&Definition>>::new();
    for members in groups.values() {
        let first = &definitions[members[0]];
        rivals.entry((&first.namespace, wish(members))).or_default().push(first);
    }
    let mut taken = BTreeSet::new();
    let mut names = BTreeMap::new();
    for (group, members) in groups {
        let first = &definitions[members[0]];
        let mut name = wish(members);
        let rivals = &rivals[&(&first.namespace, name.clone())];
        if rivals.iter().any(|rival| rival.id.kind != first.id.kind) && first.id.kind == "HelmRelease" {
            name += "-release";
        }
        let of_this_kind = || rivals.iter().filter(|rival| rival.id.kind == first.id.kind);
        if of_this_kind().any(|rival| rival.id.namespace != first.id.namespace) {
            name = format!("{}-{name}", first.id.namespace);
        }
        if of_this_kind()
            .any(|rival| rival.id.namespace == first.id.namespace && rival.cluster() != first.cluster())
        {
            name = format!("{name}-{}", first.cluster().unwrap_or_default());
        }
        let name = free_name(&as_name(&name), |name| taken.contains(&(&first.namespace, name.to_owned())));
        taken.insert((&first.namespace, name.clone()));
        names.insert(*group, (first.namespace.clone(), name));
    }
    names
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each definition is its name, its cluster, its path and what it needs.
    fn merged(definitions: &[[&str; 4]]) -> Vec<String> {
        let id = |name: &str| ObjectId::new("Kustomization", "flux-system", name);
        let definition = |[name, cluster, path, need]: &[&str; 4]| Definition {
            id: id(name),
            name: name.to_string(),
            namespace: "hub".into(),
            destination: Destination::Cluster(cluster.to_string()),
            spec: json!({"components": [{"stages": [{"kustomize": {"path": path}}]}]}),
            allows_empty: false,
            needs: [id(need)].into(),
        };
        let show = |Merged { name, clusters, spec, .. }| {
            let Clusters::Named(clusters) = clusters else { unreachable!() };
            let path = &spec["components"][0]["stages"][0]["kustomize"]["path"];
            format!("{name} {clusters:?} {path} {}", spec["dependsOn"][0]["name"]).replace('"', "")
        };
        merge(definitions.iter().map(definition).collect(), "$C").into_iter().map(show).collect()
    }

    #[test]
    fn a_cluster_becomes_a_template_only_where_that_makes_definitions_equal() {
        assert_eq!(
            merged(&[
                ["web", "prod", "apps/prod", ""],
                ["web", "prod2", "apps/prod", ""],
                ["own", "prod", "products/prod.d", ""],
                ["own", "prod2", "products/prod2.d", ""],
                ["lone", "prod", "lone/prod", ""],
            ]),
            [
                "web {prod, prod2} apps/prod null",
                "own {prod, prod2} products/$C.d null",
                "lone {prod} lone/prod null"
            ]
        );
    }

    #[test]
    fn equal_definitions_part_where_their_dependencies_do() {
        assert_eq!(
            merged(&[
                ["base", "oslo", "one", ""],
                ["web", "oslo", "web", "base"],
                ["top", "oslo", "top", "web"],
                ["base", "lima", "two", ""],
                ["web", "lima", "web", "base"],
                ["top", "lima", "top", "web"],
            ])[3..],
            ["base-lima {lima} two null", "web-lima {lima} web base-lima", "top-lima {lima} top web-lima"]
        );
    }
}
