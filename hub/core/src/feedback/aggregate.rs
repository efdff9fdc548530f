//! Merges the statuses that an object has on several clusters into one. The result claims no more than the worst of
//! them.

use std::{cmp::Reverse, collections::BTreeSet};

use jiff::Timestamp;
use serde_json::{Map, Value, json};
use spokesync_proto::GroupKind;

const FAILURE_TYPES: [&str; 3] = ["ReplicaFailure", "Failed", "FailureTarget"];

/// Merges the statuses of one object. `statuses` are in the order of their clusters' names, with `{}` for a cluster
/// that has not reported.
pub fn aggregate(kind: &GroupKind, statuses: &[Value]) -> Value {
    let mut status = Map::new();
    let field = |name| statuses.iter().map(move |status| &status[name]);
    let counters = |name| field(name).map(|counter| counter.as_i64().unwrap_or(0));
    let mut conditions = merge_conditions(statuses);

    let (minimums, maximums): (&[&str], &[&str]) = match kind.parts() {
        ("apps", "Deployment") => (
            &["replicas", "updatedReplicas", "readyReplicas", "availableReplicas", "observedGeneration"],
            &["unavailableReplicas"],
        ),
        ("apps", "ReplicaSet") => (
            &["replicas", "fullyLabeledReplicas", "readyReplicas", "availableReplicas", "observedGeneration"],
            &[],
        ),
        ("apps", "DaemonSet") => (
            &[
                "currentNumberScheduled",
                "desiredNumberScheduled",
                "updatedNumberScheduled",
                "numberReady",
                "numberAvailable",
                "observedGeneration",
            ],
            &["numberMisscheduled"],
        ),
        ("apps", "StatefulSet") => {
            for name in ["currentRevision", "updateRevision"] {
                if let Some(revision) = merge(&Vec::from_iter(field(name))) {
                    status.insert(name.into(), revision);
                }
            }
            (
                &[
                    "replicas",
                    "currentReplicas",
                    "updatedReplicas",
                    "readyReplicas",
                    "availableReplicas",
                    "observedGeneration",
                ],
                &[],
            )
        }
        ("batch", "Job") => {
            let started = field("startTime").filter(|time| time.is_string()).min_by_key(|time| instant(time));
            if let Some(started) = started {
                status.insert("startTime".into(), started.clone());
            }
            if field("completionTime").all(Value::is_string)
                && let Some(completed) = field("completionTime").max_by_key(|time| instant(time))
            {
                status.insert("completionTime".into(), completed.clone());
            }
            conditions.retain(|condition| condition["status"] == "True");
            (&["active", "succeeded", "failed"], &[])
        }
        _ => {
            status = merge_maps(&Vec::from_iter(statuses));
            (&[], &[])
        }
    };
    status.extend(minimums.iter().map(|name| (name.to_string(), json!(counters(*name).min()))));
    status.extend(maximums.iter().map(|name| (name.to_string(), json!(counters(*name).max()))));
    if !conditions.is_empty() {
        status.insert("conditions".into(), conditions.into());
    }
    status.into()
}

/// Merges the values that one field has on the clusters. Returns `None` if they have nothing in common.
fn merge(values: &[&Value]) -> Option<Value> {
    let first = *values.first()?;
    if values.iter().any(|value| std::mem::discriminant(*value) != std::mem::discriminant(first)) {
        return None;
    }
    match first {
        Value::Null => None,
        Value::Bool(_) => Some(values.iter().all(|value| **value == true).into()),
        Value::String(_) => values.iter().all(|value| *value == first).then(|| first.clone()),
        Value::Number(_) => {
            // Two large integers can round to the same double, so the integers are compared too.
            let size = |value: &Value| (value.as_f64(), value.is_f64(), value.as_i64());
            values
                .iter()
                .copied()
                .reduce(|least, value| if size(value) < size(least) { value } else { least })
                .cloned()
        }
        Value::Object(_) => Some(merge_maps(values).into()),
        Value::Array(items) => {
            if values.iter().any(|value| value.as_array().map(Vec::len) != Some(items.len())) {
                return None;
            }
            (0..items.len())
                .map(|index| merge(&Vec::from_iter(values.iter().map(|value| &value[index]))))
                .collect()
        }
    }
}

fn merge_maps(maps: &[&Value]) -> Map<String, Value> {
    let keys = maps.first().and_then(|first| first.as_object()).into_iter().flat_map(Map::keys);
    keys.filter_map(|key| Some((key.clone(), merge(&Vec::from_iter(maps.iter().map(|map| &map[key])))?)))
        .collect()
}

fn conditions_of(status: &Value) -> impl Iterator<Item = &Value> {
    status["conditions"].as_array().into_iter().flatten()
}

fn merge_conditions(statuses: &[Value]) -> Vec<Value> {
    let types: BTreeSet<_> =
        statuses.iter().flat_map(conditions_of).filter_map(|c| c["type"].as_str()).collect();
    let merge_type = |name: &str| {
        let entries =
            statuses.iter().filter_map(|status| conditions_of(status).find(|entry| entry["type"] == name));
        let count = |status: &str| entries.clone().filter(|entry| entry["status"] == status).count();
        let status = if FAILURE_TYPES.contains(&name) {
            if count("True") > 0 { "True" } else { "False" }
        } else if count("False") > 0 {
            "False"
        } else if count("True") == statuses.len() {
            "True"
        } else {
            "Unknown"
        };
        // The newest entry wins. If several are equally new, `min_by_key` gives the first.
        let age = |entry: &&Value| Reverse(instant(&entry["lastTransitionTime"]));
        let witness = entries.clone().filter(|entry| entry["status"] == status).min_by_key(age).cloned();
        let mut merged = witness
            .unwrap_or(json!({"type": name, "status": status, "reason": "NotReported", "message": ""}));
        if let Some(latest) = entries.min_by_key(age).and_then(|entry| entry.get("lastTransitionTime")) {
            merged["lastTransitionTime"] = latest.clone();
        }
        merged
    };
    types.into_iter().map(merge_type).collect()
}

fn instant(time: &Value) -> Option<Timestamp> {
    time.as_str()?.parse().ok()
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*, sample::select};

    use super::*;
    use crate::model::testing::{seeded, yaml};

    #[track_caller]
    fn check(kind: &str, statuses: &str, expected: &str) {
        let group = match kind {
            "Job" => "batch",
            "Widget" => "example.com",
            _ => "apps",
        };
        let times = |text: &str| {
            text.replace("T1", "'2020-01-01T09:00:00+09:00'").replace("T2", "'2020-01-01T01:00:00Z'")
        };
        assert_eq!(
            aggregate(&GroupKind::new(group, kind), &yaml::<Vec<_>>(&times(statuses))),
            yaml::<Value>(&times(expected))
        );
    }

    #[test]
    fn workload_counters_take_the_worst_and_a_missing_one_is_zero() {
        check(
            "Deployment",
            "[{replicas: 2, readyReplicas: 2, collisionCount: 1}, {replicas: 2, unavailableReplicas: 2, collisionCount: 1}]",
            "{replicas: 2, unavailableReplicas: 2, updatedReplicas: 0, readyReplicas: 0, availableReplicas: 0, observedGeneration: 0}",
        );
        check(
            "ReplicaSet",
            "[{replicas: 3, fullyLabeledReplicas: 3, observedGeneration: 4}, {replicas: 2, fullyLabeledReplicas: 5, observedGeneration: 5}]",
            "{replicas: 2, fullyLabeledReplicas: 3, readyReplicas: 0, availableReplicas: 0, observedGeneration: 4}",
        );
        check(
            "DaemonSet",
            "[{numberReady: 3, numberMisscheduled: 1}, {}]",
            "{currentNumberScheduled: 0, desiredNumberScheduled: 0, updatedNumberScheduled: 0, numberReady: 0,
              numberAvailable: 0, observedGeneration: 0, numberMisscheduled: 1}",
        );
        check(
            "StatefulSet",
            "[{currentReplicas: 1, currentRevision: a, updateRevision: c}, {currentReplicas: 2, currentRevision: b, updateRevision: c}]",
            "{replicas: 0, currentReplicas: 1, updatedReplicas: 0, readyReplicas: 0, availableReplicas: 0,
              observedGeneration: 0, updateRevision: c}",
        );
    }

    #[test]
    fn a_job_is_complete_only_when_it_is_so_everywhere() {
        let done = |time| {
            format!(
                "{{succeeded: 1, startTime: {time}, completionTime: {time}, conditions: [{{type: Complete, status: 'True'}}]}}"
            )
        };
        let first = done("T1");
        let second = done("T2");
        check(
            "Job",
            &format!("[{second}, {{active: 1, startTime: T1}}, {{}}]"),
            "{active: 0, succeeded: 0, failed: 0, startTime: T1}",
        );
        check(
            "Job",
            &format!("[{second}, {first}]"),
            "{active: 0, succeeded: 1, failed: 0, startTime: T1, completionTime: T2, conditions: [{type: Complete, status: 'True'}]}",
        );
    }

    #[test]
    fn any_other_kind_keeps_what_holds_everywhere() {
        check(
            "Widget",
            "[{n: 2, big: 9007199254740993, b: true, same: a, differs: a, type: 1, none: null, one: 1, map: {n: 0.5, s: a},
               list: [1, {s: a}], uneven: [1], unmergeable: [a]},
              {n: 1.5, big: 9007199254740992, b: false, same: a, differs: b, type: '1', none: null, map: {n: 3, s: b},
               list: [2, {s: b}], uneven: [1, 1], unmergeable: [b]}]",
            "{n: 1.5, big: 9007199254740992, b: false, same: a, map: {n: 0.5}, list: [1, {}]}",
        );
        check("Widget", "[{n: 1}, {}]", "{}");
    }

    #[test]
    fn conditions_merge_by_type() {
        let conditions = |lists: &[&str], merged: &str| {
            let statuses: Vec<_> = lists.iter().map(|list| format!("{{conditions: [{list}]}}")).collect();
            check("Widget", &format!("[{}]", statuses.join(",")), &format!("conditions: [{merged}]"));
        };
        let entry = |kind, status, reason, time| {
            format!("{{type: {kind}, status: '{status}', reason: {reason}, lastTransitionTime: {time}}}")
        };
        let up = entry("A", "True", "Up", "T2");
        let down = entry("A", "False", "Down", "T1");
        conditions(&[&up, &down], &entry("A", "False", "Down", "T2"));
        conditions(&[&entry("A", "True", "Older", "T1"), &up, &entry("A", "True", "Tied", "T2")], &up);
        conditions(
            &[&up, ""],
            "{type: A, status: Unknown, reason: NotReported, message: '', lastTransitionTime: T2}",
        );
        let failed = entry("Failed", "True", "Broke", "T1");
        conditions(&[&format!("{failed}, {down}"), ""], &format!("{down}, {failed}"));
        let sound = entry("ReplicaFailure", "False", "Fine", "T1");
        conditions(&[&sound, ""], &sound);
    }

    fn status() -> impl Strategy<Value = Value> {
        let leaf = select(vec![
            json!(null),
            json!(true),
            json!(false),
            json!(1),
            json!(1.0),
            json!(2),
            json!("a"),
            json!("b"),
        ]);
        let value = leaf.prop_recursive(2, 6, 2, |inner| {
            prop_oneof![
                vec(inner.clone(), 0..3).prop_map(Value::from),
                inner.prop_map(|member| json!({"k": member}))
            ]
        });
        let condition = (select(&["Ready", "Failed"][..]), select(&["True", "False", "Unknown"][..]));
        (value, 0..3, vec(condition, 0..3)).prop_map(|(value, replicas, conditions)| {
            let conditions = conditions.into_iter().map(|(kind, status)| json!({"type": kind, "status": status}));
            json!({"value": value, "replicas": replicas, "active": replicas, "conditions": Vec::from_iter(conditions)})
        })
    }

    /// Statuses that each have a different time. The order of the clusters matters only when times are equal.
    fn statuses() -> impl Strategy<Value = Vec<Value>> {
        vec(status(), 2..5).prop_map(|mut statuses| {
            for (index, status) in statuses.iter_mut().enumerate() {
                let time = json!(format!("2020-01-01T00:00:0{index}Z"));
                status["startTime"] = time.clone();
                status["completionTime"] = time.clone();
                for condition in status["conditions"].as_array_mut().unwrap() {
                    condition["lastTransitionTime"] = time.clone();
                    condition["reason"] = json!(index);
                }
            }
            statuses
        })
    }

    proptest! {
        #![proptest_config(seeded(300))]

        #[test]
        fn the_order_of_reports_does_not_matter(
            (statuses, shuffled) in statuses().prop_flat_map(|all| (Just(all.clone()), Just(all).prop_shuffle())),
            (group, kind) in select(&[("apps", "Deployment"), ("batch", "Job"), ("example.com", "Widget")][..]),
        ) {
            let kind = GroupKind::new(group, kind);
            prop_assert_eq!(aggregate(&kind, &statuses), aggregate(&kind, &shuffled));
        }
    }
}
