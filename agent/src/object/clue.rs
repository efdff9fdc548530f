//! Finds out why an object is not ready, in the cases where only other objects can tell.

use serde_json::Value;
use spokesync_proto::ObjectKey;

/// Where to look for the reason why an object is not ready.
#[derive(Clone, Debug, PartialEq)]
pub enum Clue {
    /// The pods that match this label selector, in the workload's namespace.
    Pods { selector: String, workload: ObjectKey },
    /// The StorageClass of a claim that no pod has asked for.
    StorageClass(String),
}

#[derive(Clone, Debug, PartialEq)]
pub enum Finding {
    Cause(String),
    /// The claim is not bound until a pod uses it, so it is as ready as it can be.
    AwaitsConsumer,
}

impl Clue {
    /// The clue for an object that is not ready, if it has one.
    pub fn of(key: &ObjectKey, object: &Value) -> Option<Self> {
        let spec = &object["spec"];
        let status = &object["status"];
        let pods = |counter: &str| {
            let has_some = status[counter].as_i64().is_some_and(|count| count > 0);
            let selector = label_selector(&spec["selector"]);
            if !has_some || selector.is_empty() {
                return None;
            }
            Some(Self::Pods { selector, workload: key.clone() })
        };
        match key.kind.parts() {
            ("apps", "Deployment" | "StatefulSet" | "ReplicaSet") => pods("replicas"),
            ("apps", "DaemonSet") => pods("desiredNumberScheduled"),
            ("batch", "Job") => pods("active"),
            ("", "PersistentVolumeClaim") => {
                let is_asked_for =
                    object["metadata"]["annotations"]["volume.kubernetes.io/selected-node"].is_string();
                let is_idle = status["phase"] == "Pending" && spec["volumeName"].is_null() && !is_asked_for;
                let class = spec["storageClassName"].as_str()?;
                (is_idle && !class.is_empty()).then(|| Self::StorageClass(class.into()))
            }
            _ => None,
        }
    }

    /// Reads a finding from one of the objects that the clue leads to.
    pub fn read(&self, object: &Value) -> Option<Finding> {
        match self {
            Self::Pods { workload, .. } if is_anothers(object, workload) => None,
            Self::Pods { .. } => {
                let name = object["metadata"]["name"].as_str()?;
                if !object["metadata"]["deletionTimestamp"].is_null() {
                    return None;
                }
                let trouble = pod_trouble(&object["status"])?;
                Some(Finding::Cause(format!("pod {name}: {trouble}")))
            }
            Self::StorageClass(_) => {
                (object["volumeBindingMode"] == "WaitForFirstConsumer").then_some(Finding::AwaitsConsumer)
            }
        }
    }
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

/// Whether the pod belongs to another workload. That can happen because the selectors of different workloads may
/// overlap.
fn is_anothers(pod: &Value, workload: &ObjectKey) -> bool {
    let mut controllers =
        items(&pod["metadata"]["ownerReferences"]).filter(|owner| owner["controller"] == true);
    controllers.any(|owner| {
        let name = owner["name"].as_str().unwrap_or_default();
        match workload.kind.kind() {
            // The name of a Deployment's ReplicaSet is the Deployment's name followed by a hash.
            "Deployment" => {
                owner["kind"] != "ReplicaSet"
                    || name.rsplit_once('-').is_none_or(|(deployment, _)| deployment != &*workload.name)
            }
            kind => owner["kind"] != kind || name != &*workload.name,
        }
    })
}

pub fn label_selector(selector: &Value) -> String {
    let labels = selector["matchLabels"].as_object().into_iter().flatten();
    let equalities = labels.filter_map(|(key, value)| Some(format!("{key}={}", value.as_str()?)));
    let expressions = items(&selector["matchExpressions"]).filter_map(|expression| {
        let key = expression["key"].as_str()?;
        let values = Vec::from_iter(items(&expression["values"]).filter_map(Value::as_str)).join(",");
        Some(match expression["operator"].as_str()? {
            "Exists" => key.into(),
            "DoesNotExist" => format!("!{key}"),
            operator => format!("{key} {} ({values})", operator.to_lowercase()),
        })
    });
    Vec::from_iter(equalities.chain(expressions)).join(",")
}

/// What keeps a pod from running, in the words of the scheduler or the kubelet.
pub fn pod_trouble(status: &Value) -> Option<String> {
    let told = |state: &Value| {
        let words = [&state["reason"], &state["message"]].into_iter().filter_map(Value::as_str);
        Vec::from_iter(words).join(": ")
    };
    let is_unscheduled =
        |condition: &&Value| condition["type"] == "PodScheduled" && condition["status"] == "False";
    if let Some(condition) = items(&status["conditions"]).find(is_unscheduled) {
        return Some(told(condition));
    }
    items(&status["initContainerStatuses"]).chain(items(&status["containerStatuses"])).find_map(|container| {
        let name = container["name"].as_str()?;
        let waiting = &container["state"]["waiting"];
        let trouble = match waiting["reason"].as_str()? {
            "ContainerCreating" | "PodInitializing" => return None,
            // The kubelet's message changes with each backoff, and says nothing about the crash.
            "CrashLoopBackOff" => match container["lastState"]["terminated"]["exitCode"].as_i64() {
                Some(code) => {
                    let reason = container["lastState"]["terminated"]["reason"].as_str().unwrap_or("Error");
                    format!("CrashLoopBackOff, after {reason} with exit code {code}")
                }
                None => "CrashLoopBackOff".into(),
            },
            _ => told(waiting),
        };
        Some(format!("container {name} is in {trouble}"))
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use spokesync_proto::GroupKind;

    use super::*;

    fn web() -> ObjectKey {
        GroupKind::new("apps", "Deployment").object("shop", "web")
    }

    #[test]
    fn a_pod_of_another_workload_is_not_blamed() {
        let is_blamed = |kind: &str, name: &str| {
            let owners = json!([{"controller": true, "kind": kind, "name": name}]);
            let status = json!({"conditions": [{"type": "PodScheduled", "status": "False"}]});
            let pod = json!({"metadata": {"name": "p", "ownerReferences": owners}, "status": status});
            Clue::Pods { selector: "app=a".into(), workload: web() }.read(&pod).is_some()
        };
        assert!(is_blamed("ReplicaSet", "web-5d9c"));
        assert!(!is_blamed("ReplicaSet", "web-canary-5d9c") && !is_blamed("Job", "web-1"));
    }

    #[test]
    fn pods_are_looked_for_by_the_whole_selector_and_only_if_there_are_some() {
        let selector = json!({"matchLabels": {"app": "a"}, "matchExpressions": [
            {"key": "b", "operator": "NotIn", "values": ["x", "y"]}, {"key": "c", "operator": "DoesNotExist"},
        ]});
        let clue = |replicas| {
            let object = json!({"spec": {"selector": selector}, "status": {"replicas": replicas}});
            Clue::of(&web(), &object)
        };
        assert_eq!(clue(1), Some(Clue::Pods { selector: "app=a,b notin (x,y),!c".into(), workload: web() }));
        assert_eq!(clue(0), None);
    }

    #[test]
    fn a_pod_that_is_only_starting_has_no_trouble() {
        let trouble = |reason| {
            let last = json!({"terminated": {"reason": "OOMKilled", "exitCode": 137}});
            let container = json!({"name": "c", "state": {"waiting": {"reason": reason}}, "lastState": last});
            pod_trouble(&json!({"initContainerStatuses": [container]}))
        };
        assert_eq!(trouble("PodInitializing"), None);
        assert_eq!(
            trouble("CrashLoopBackOff").unwrap(),
            "container c is in CrashLoopBackOff, after OOMKilled with exit code 137"
        );
    }
}
