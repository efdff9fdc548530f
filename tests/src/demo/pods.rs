//! Stands in for the kubelets that the demo lacks. It runs nothing, and writes the status that a pod would get.

use serde_json::{Value, json};
use spokesync_runtime::{
    Kube, Patch, ResourceType,
    watch::{Query, WatchEvent, follow},
};
use tokio::{sync::mpsc, task::AbortHandle};

use crate::{Api, block_on};

/// A pod with this image never starts.
pub const BAD_IMAGE: &str = "no-such-image";

/// Dropping it stops it.
pub struct PodMarker(AbortHandle);

impl PodMarker {
    pub fn start(api: &Api) -> Self {
        let kube = api.kube.clone();
        Self(block_on(async { tokio::spawn(mark_pods(kube)).abort_handle() }))
    }
}

impl Drop for PodMarker {
    fn drop(&mut self) {
        self.0.abort();
    }
}

async fn mark_pods(kube: Kube) {
    let pods = ResourceType::new("", "v1", "Pod", "pods");
    let (sender, mut events) = mpsc::channel(16);
    let mark = async {
        while let Some(event) = events.recv().await {
            if let WatchEvent::Present(object) = event
                && let Ok(pod) = object.decode::<Value>()
                && pod["status"]["containerStatuses"].is_null()
            {
                // It fails only if the pod has gone meanwhile.
                let _ = kube
                    .patch_status(&pods, &object.name, Patch::Merge(json!({"status": status_of(&pod)})))
                    .await;
            }
        }
    };
    tokio::select! {
        never = follow(kube.clone(), Query::all(pods.clone()), sender, |event| event) => match never {},
        () = mark => {}
    }
}

fn status_of(pod: &Value) -> Value {
    let containers = pod["spec"]["containers"].as_array().unwrap();
    let now = format!("{:.0}", jiff::Timestamp::now());
    let (phase, state) = if containers.iter().any(|container| container["image"] == BAD_IMAGE) {
        let message = format!("Back-off pulling image \"{BAD_IMAGE}\"");
        ("Pending", json!({"waiting": {"reason": "ImagePullBackOff", "message": message}}))
    } else if pod["spec"]["restartPolicy"] == "Always" {
        ("Running", json!({"running": {"startedAt": now}}))
    } else {
        ("Succeeded", json!({"terminated": {"exitCode": 0, "reason": "Completed"}}))
    };
    let is_ready = phase == "Running";
    let status = |container: &Value| json!({"name": container["name"], "image": container["image"], "imageID": "", "restartCount": 0, "ready": is_ready, "state": state});
    json!({
        "phase": phase,
        "conditions": [{"type": "Ready", "status": if is_ready { "True" } else { "False" }, "lastTransitionTime": now}],
        "containerStatuses": Vec::from_iter(containers.iter().map(status)),
    })
}
