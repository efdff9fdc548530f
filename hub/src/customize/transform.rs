//! CustomTransforms: JSONPath queries, and the removal of what they select.

mod cost;
mod patterns;

use std::collections::BTreeSet;

use serde_json::Value;
use serde_json_path::{JsonPath, PathElement};
use spokesync_api::CustomTransformSpec;
use spokesync_runtime::abbreviate;

use self::cost::{Cost, Shape};
use crate::jobs::contained;

const MAX_ENTRIES: usize = 256;

/// One entry of `spec.remove`.
#[derive(Clone, Debug, PartialEq)]
pub struct Removal {
    /// Names it in an error.
    origin: String,
    path: JsonPath,
    cost: Cost,
}

/// The entries that can be used, and what is wrong with the others.
pub fn compile(name: &str, spec: &CustomTransformSpec) -> (Vec<Removal>, Vec<String>) {
    let (mut removals, mut errors) = (Vec::new(), Vec::new());
    for (index, text) in spec.remove.iter().take(MAX_ENTRIES).enumerate() {
        match parse(text) {
            Ok((path, cost)) => {
                removals.push(Removal {
                    origin: format!("spec.remove[{index}] of CustomTransform {name}"),
                    path,
                    cost,
                });
            }
            Err(cause) => errors.push(format!("spec.remove[{index}] is skipped: {cause}")),
        }
    }
    if spec.remove.len() > MAX_ENTRIES {
        errors.push(format!(
            "spec.remove[{MAX_ENTRIES}] and all after it are skipped: that is the most entries"
        ));
    }
    (removals, errors)
}

fn parse(text: &str) -> Result<(JsonPath, Cost), String> {
    // A block scalar in YAML ends with a line break.
    let text = text.trim();
    if text == "$" {
        return Err("it would remove the whole object".into());
    }
    let cost = Cost::of(text)?;
    let path = contained(|| {
        JsonPath::parse(text).map_err(|error| {
            let error = abbreviate(&error.to_string(), 200);
            format!("it is no JSONPath query such as $.spec.replicas or $.metadata.labels['a.io/b']: {error}")
        })
    })?;
    Ok((path, cost))
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Step {
    Member(String),
    Element(usize),
}

/// An error leaves `object` half done.
pub fn apply(removals: &[Removal], object: &mut Value) -> Result<(), String> {
    // Removing only makes it smaller.
    let shape = Shape::of(object);
    for Removal { origin, path, cost } in removals {
        let locations =
            cost.allows(&shape).then(|| patterns::within_limits(|| locate(path, object))).flatten();
        let locations =
            locations.ok_or_else(|| format!("{origin} takes too much work on it; narrow the query"))?;
        // Last first, so that no removal shifts an element that is still to go.
        locations.iter().rev().filter(|location| !is_protected(location)).for_each(|at| remove(object, at));
    }
    Ok(())
}

fn locate(path: &JsonPath, object: &Value) -> BTreeSet<Vec<Step>> {
    let step = |element: &PathElement<'_>| match element {
        PathElement::Name(name) => Step::Member((*name).into()),
        PathElement::Index(index) => Step::Element(*index),
    };
    path.query_located(object).locations().map(|location| location.iter().map(step).collect()).collect()
}

fn is_protected(location: &[Step]) -> bool {
    match location {
        [Step::Member(top)] => ["apiVersion", "kind", "metadata"].contains(&top.as_str()),
        [Step::Member(top), Step::Member(field)] => {
            top == "metadata" && (field == "name" || field == "namespace")
        }
        _ => false,
    }
}

fn remove(value: &mut Value, location: &[Step]) {
    match (value, location) {
        (Value::Object(members), [Step::Member(name)]) => drop(members.remove(name)),
        (Value::Array(items), [Step::Element(index)]) if *index < items.len() => drop(items.remove(*index)),
        (value, [step, rest @ ..]) => {
            let child = match step {
                Step::Member(name) => value.get_mut(name),
                Step::Element(index) => value.get_mut(index),
            };
            child.into_iter().for_each(|child| remove(child, rest));
        }
        (_, []) => {}
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::resolve::tests::yaml;

    fn run(queries: &[&str], mut object: Value) -> Result<Value, String> {
        let remove = queries.iter().map(|query| query.to_string()).collect();
        let (removals, errors) = compile("t", &CustomTransformSpec { remove, ..Default::default() });
        apply(&removals, &mut object)?;
        if errors.is_empty() { Ok(object) } else { Err(errors.join("; ")) }
    }

    #[test]
    fn what_a_query_selects_is_removed_and_emptied_parents_stay() {
        let ports = "p: [{n: a, x: 1}, {n: debug, x: 2}, {n: c}]";
        let cases: [(&[&str], &str, &str); 13] = [
            (&["$.spec.replicas\n"], "spec: {replicas: 1}", "spec: {}"),
            (&["$.l[\"a.io/b\"]", "$.absent[3].x"], "l: {a.io/b: 1, c: 2}", "l: {c: 2}"),
            (&["$.p[*].n"], ports, "p: [{x: 1}, {x: 2}, {}]"),
            (&["$.p[?(@.n == 'debug')]"], ports, "p: [{n: a, x: 1}, {n: c}]"),
            (&["$.p[?match(@.n, 'de.*') || !@.x]"], ports, "p: [{n: a, x: 1}]"),
            (
                &["$.p[?search(@.n, 'bu')].x", "$.p[?match(@.n, 'bu')]"],
                ports,
                "p: [{n: a, x: 1}, {n: debug}, {n: c}]",
            ),
            (&["$.p[?@.n == $.p[0].n]"], ports, "p: [{n: debug, x: 2}, {n: c}]"),
            (&["$..x"], "{x: {x: 1}, y: [{x: 1}]}", "y: [{}]"),
            (&["$.l[0, 2, 0, -1]"], "l: [0, 1, 2, 3, 4]", "l: [1, 3]"),
            (&["$.l[2:11]"], "l: [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11]", "l: [0, 1, 11]"),
            (&["$.l[0]", "$.l[0]"], "l: [0, 1, 2]", "l: [2]"),
            (&["$['[[[[[[[[[[,$..?']"], "{'[[[[[[[[[[,$..?': 1}", "{}"),
            (
                &["$..*"],
                "{apiVersion: v1, kind: K, metadata: {name: a, namespace: b, labels: {name: c}}, spec: {kind: d}}",
                "{apiVersion: v1, kind: K, metadata: {name: a, namespace: b}}",
            ),
        ];
        for (queries, before, after) in cases {
            assert_eq!(run(queries, yaml(before)), Ok(yaml(after)), "{queries:?}");
        }
    }

    #[test]
    fn a_bad_entry_is_named_and_the_rest_apply() {
        let remove = ["$", ".a", "$.a", "{.a}", "$.a-b"].map(String::from).into();
        let (removals, errors) = compile("t", &CustomTransformSpec { remove, ..Default::default() });
        assert_eq!(removals.len(), 1);
        let named: Vec<_> = errors.iter().map(|error| error.split(' ').next().unwrap()).collect();
        assert_eq!(named, ["spec.remove[0]", "spec.remove[1]", "spec.remove[3]", "spec.remove[4]"]);
    }

    #[test]
    fn a_query_that_would_hang_or_abort_is_refused() {
        let deep = (0..40).fold(json!(1), |inner, _| json!([inner]));
        let wide = json!({"l": vec!["aaaa"; 5000], "pattern": "\\pL{900}"});
        let cases = [
            (format!("$[?{}@.a{}]", "(".repeat(400), ")".repeat(400)), json!({}), "nested"),
            (format!("${}{}", "[?@".repeat(25), "]".repeat(25)), json!({}), "nested"),
            (format!("$.{}", "a".repeat(2000)), json!({}), "longer"),
            (format!("${}", "[0,0,0,0]".repeat(30)), deep.clone(), "too much work"),
            (format!("${}", "..*".repeat(12)), deep, "too much work"),
            ("$..[?$..[?$..*]]".into(), wide.clone(), "too much work"),
            ("$.l[?match(@, $.pattern)]".into(), wide.clone(), "too much work"),
        ];
        for (query, object, cause) in cases {
            assert!(run(&[&query], object).is_err_and(|error| error.contains(cause)), "{query}");
        }
        assert!(
            run(&["$..[?@ == $.pattern]", "$.l[?match(@, 'a+')]"], wide)
                .is_ok_and(|rest| rest == json!({"l": []}))
        );
    }
}
