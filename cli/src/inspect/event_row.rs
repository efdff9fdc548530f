//! An Event as a row of a table, with the columns of `kubectl events`.

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Event;

pub fn last_seen(event: &Event) -> Option<Timestamp> {
    let of_series = event.series.as_ref().and_then(|series| series.last_observed_time.as_ref());
    let last = of_series.map(|time| time.0).or(event.last_timestamp.as_ref().map(|time| time.0));
    last.or_else(|| first_seen(event))
}

fn first_seen(event: &Event) -> Option<Timestamp> {
    let first = event.first_timestamp.as_ref().or(event.metadata.creation_timestamp.as_ref());
    event.event_time.as_ref().map(|time| time.0).or(first.map(|time| time.0))
}

fn age(then: Option<Timestamp>, now: Timestamp) -> String {
    match then.map(|then| (now.as_second() - then.as_second()).max(0)) {
        None => "<unknown>".into(),
        Some(seconds @ ..120) => format!("{seconds}s"),
        Some(seconds @ ..10_800) => format!("{}m", seconds / 60),
        Some(seconds @ ..172_800) => format!("{}h", seconds / 3600),
        Some(seconds) => format!("{}d", seconds / 86_400),
    }
}

/// The cells, each with the title of its column.
pub fn cells(event: Event, now: Timestamp) -> [(&'static str, String); 5] {
    let mut seen = age(last_seen(&event), now);
    if let Some(count @ 2..) = event.series.as_ref().and_then(|series| series.count).or(event.count) {
        seen += &format!(" (x{count} over {})", age(first_seen(&event), now));
    }
    let about = event.involved_object;
    [
        ("LAST SEEN", seen),
        ("TYPE", event.type_.unwrap_or_default()),
        ("REASON", event.reason.unwrap_or_default()),
        ("OBJECT", format!("{}/{}", about.kind.unwrap_or_default(), about.name.unwrap_or_default())),
        ("MESSAGE", event.message.unwrap_or_default().trim().into()),
    ]
}
