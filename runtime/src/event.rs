use jiff::Timestamp;
use serde_json::json;

use crate::{Kube, Name, ResourceType};

/// A Kubernetes Event, which `kubectl describe` shows under an object.
#[derive(Clone, Debug, PartialEq)]
pub struct Event {
    pub resource: ResourceType,
    pub name: Name,
    pub uid: String,
    pub is_warning: bool,
    pub reason: String,
    pub message: String,
}

impl Event {
    /// Creates the Event. Events are best effort, so a failure is logged and not retried.
    pub async fn record(self, kube: &Kube) {
        let Self { resource, name, uid, is_warning, reason, message } = self;
        let now = Timestamp::now().strftime("%Y-%m-%dT%H:%M:%SZ").to_string();
        let event = json!({
            "metadata": {"generateName": "spokesync-"},
            "involvedObject": {
                "apiVersion": resource.api_version(), "kind": resource.kind,
                "namespace": name.namespace, "name": name.name, "uid": uid,
            },
            "type": if is_warning { "Warning" } else { "Normal" }, "reason": reason, "message": message,
            "source": {"component": "spokesync"}, "firstTimestamp": now, "lastTimestamp": now, "count": 1,
        });
        let namespace = if name.namespace.is_empty() { "default" } else { &name.namespace };
        if let Err(error) =
            kube.create(&ResourceType::new("", "v1", "Event", "events"), namespace, &event).await
        {
            tracing::warn!(%resource, %name, %error, "cannot record an Event");
        }
    }
}
