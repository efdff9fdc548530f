//! CustomTransforms: JSONPath queries, and the removal of what they select.

mod cost;
mod patterns;

use std::{collections::HashSet, ptr, time::Instant};

use serde_json::Value;
use serde_json_path::JsonPath;
use spokesync_api::CustomTransformSpec;
use spokesync_expression::{EVALUATION_DEADLINE, contained};
use spokesync_runtime::abbreviate;

use self::cost::{Cost, Shape};
use super::IDENTITY;

const MAX_ENTRIES: usize = 256;
/// The most parser steps for all of a transform's entries together. The limit keeps parsing so short that it needs no
/// job.
const MAX_PARSE_STEPS: usize = 32 * 1024;
/// The most node visits for all the entries that apply to one object together.
const MAX_VISITS: u64 = 2_000_000;

/// One entry of `spec.remove`.
#[derive(Clone, Debug, PartialEq)]
pub struct Removal {
    /// How error messages name this entry.
    origin: String,
    path: JsonPath,
    cost: Cost,
}

/// The entries that can be used, and what is wrong with the others.
pub fn compile_removals(name: &str, spec: &CustomTransformSpec) -> (Vec<Removal>, Vec<String>) {
    let mut removals = Vec::new();
    let mut errors = Vec::new();
    let mut steps = MAX_PARSE_STEPS;
    for (index, text) in spec.remove.iter().take(MAX_ENTRIES).enumerate() {
        match parse(text, &mut steps) {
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

fn parse(text: &str, steps: &mut usize) -> Result<(JsonPath, Cost), String> {
    // A block scalar in YAML ends with a line break.
    let text = text.trim();
    if text == "$" {
        return Err("it would remove the whole object".into());
    }
    let cost = Cost::of(text)?;
    *steps = steps
        .checked_sub(cost.parse_steps)
        .ok_or("the entries together are too long and too deeply nested")?;
    let path = contained(|| {
        JsonPath::parse(text).map_err(|error| {
            let error = abbreviate(&error.to_string(), 200);
            format!("it is no JSONPath query such as $.spec.replicas or $.metadata.labels['a.io/b']: {error}")
        })
    })?;
    Ok((path, cost))
}

/// Removes what the queries select from `object`. After an error, only some of the removals have been made.
pub fn apply(removals: &[Removal], object: &mut Value) -> Result<(), String> {
    // The object is measured only once, because removals can only make it smaller.
    let shape = Shape::of(object);
    let started = Instant::now();
    let mut visits = 0u64;
    for Removal { origin, path, cost } in removals {
        visits = visits.saturating_add(cost.visits(&shape));
        let is_affordable = visits <= MAX_VISITS && started.elapsed() < EVALUATION_DEADLINE;
        let select = || HashSet::from_iter(path.query(object).into_iter().map(ptr::from_ref));
        let too_much_work = || format!("{origin} takes too much work on it; narrow the query");
        if !is_affordable {
            return Err(too_much_work());
        }
        let mut selected = patterns::within_limits(select).ok_or_else(too_much_work)?;
        for protected in IDENTITY.iter().chain(&["/metadata"]).filter_map(|pointer| object.pointer(pointer)) {
            selected.remove(&ptr::from_ref(protected));
        }
        if !selected.is_empty() {
            *object = without(object, &selected);
        }
    }
    Ok(())
}

/// A copy of `value` without the `removed` nodes. Nodes are identified by their address, because their paths could be
/// far larger than the object.
fn without(value: &Value, removed: &HashSet<*const Value>) -> Value {
    let stays = |child: &Value| !removed.contains(&ptr::from_ref(child));
    match value {
        Value::Object(members) => {
            let members = members.iter().filter(|(_, member)| stays(member));
            Value::Object(members.map(|(name, member)| (name.clone(), without(member, removed))).collect())
        }
        Value::Array(items) => {
            items.iter().filter(|item| stays(item)).map(|item| without(item, removed)).collect()
        }
        leaf => leaf.clone(),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::model::testing::yaml;

    fn run(queries: &[&str], mut object: Value) -> Result<Value, String> {
        let remove = queries.iter().map(|query| query.to_string()).collect();
        let (removals, errors) = compile_removals("t", &CustomTransformSpec { remove, ..Default::default() });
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
    fn a_long_name_is_not_copied_for_each_node_below_it() {
        let name = "k".repeat(100_000);
        assert_eq!(run(&["$.*[*]"], json!({&name: vec![0; 100_000]})), Ok(json!({name: []})));
    }

    #[test]
    fn a_bad_entry_is_named_and_the_rest_apply() {
        let remove = ["$", ".a", "$.a", "{.a}", "$.a-b"].map(String::from).into();
        let (removals, errors) = compile_removals("t", &CustomTransformSpec { remove, ..Default::default() });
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
            (
                format!("${}[?{}{}", "[?@".repeat(7), ["@"; 320].join("||"), "]".repeat(8)),
                json!({}),
                "together",
            ),
            (
                format!("$..[?count($.l[?{}])>0]", ["@.a"; 150].join("||")),
                json!({"l": vec![1; 450]}),
                "too much work",
            ),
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
