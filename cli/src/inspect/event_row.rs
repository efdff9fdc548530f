//! An Event as a row of a table, with the columns of `kubectl events`.

use jiff::Timestamp;
use spokesync_hub::EventRow;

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
pub fn cells(event: EventRow, now: Timestamp) -> [(&'static str, String); 5] {
    let mut seen = age(event.last_seen, now);
    if event.count > 1 {
        seen += &format!(" (x{} over {})", event.count, age(event.first_seen, now));
    }
    [
        ("LAST SEEN", seen),
        ("TYPE", event.r#type),
        ("REASON", event.reason),
        ("OBJECT", event.object),
        ("MESSAGE", event.message),
    ]
}
