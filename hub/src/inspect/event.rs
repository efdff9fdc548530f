//! An Event from a cluster, as the command line and the console show it.

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Event;
use schemars::JsonSchema;
use serde::Serialize;

#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct EventRow {
    #[schemars(with = "Option<String>")]
    pub first_seen: Option<Timestamp>,
    #[schemars(with = "Option<String>")]
    pub last_seen: Option<Timestamp>,
    pub count: i32,
    pub r#type: String,
    pub reason: String,
    /// What the Event is about, as `Kind/name`.
    pub object: String,
    pub message: String,
}

impl From<Event> for EventRow {
    fn from(event: Event) -> Self {
        let first = event.first_timestamp.or(event.metadata.creation_timestamp).map(|time| time.0);
        let first_seen = event.event_time.map(|time| time.0).or(first);
        let series = event.series.unwrap_or_default();
        let last = series.last_observed_time.map(|time| time.0).or(event.last_timestamp.map(|time| time.0));
        let about = event.involved_object;
        Self {
            first_seen,
            last_seen: last.or(first_seen),
            count: series.count.or(event.count).unwrap_or(1),
            r#type: event.type_.unwrap_or_default(),
            reason: event.reason.unwrap_or_default(),
            object: format!("{}/{}", about.kind.unwrap_or_default(), about.name.unwrap_or_default()),
            message: event.message.unwrap_or_default().trim().into(),
        }
    }
}

/// The field selector for the Events about objects of this name.
pub fn events_about(name: &str) -> String {
    format!("involvedObject.name={}", name.replace('\\', "\\\\").replace(',', "\\,").replace('=', "\\="))
}
