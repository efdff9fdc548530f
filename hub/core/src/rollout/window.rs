//! A maintenance window.

use croner::{
    Cron,
    parser::{CronParser, Seconds, Year},
};
use jiff::{Timestamp, tz::TimeZone};
use spokesync_api::RolloutWindow;
use spokesync_runtime::Labels;

use crate::model::Selector;

#[derive(Clone, Debug)]
pub struct Window {
    selectors: Vec<Selector>,
    schedule: Cron,
    duration: std::time::Duration,
    zone: TimeZone,
}

impl Window {
    /// Compiles a window. Each fault goes to `errors`, named by its path below `field`.
    pub fn compile(spec: &RolloutWindow, field: &str, errors: &mut Vec<String>) -> Option<Self> {
        let selectors =
            Selector::compile_all(&spec.cluster_selectors, &format!("{field}.clusterSelectors"), errors);
        let parser = CronParser::builder().seconds(Seconds::Disallowed).year(Year::Disallowed);
        let epoch = Timestamp::UNIX_EPOCH.to_zoned(TimeZone::UTC);
        let comes_round = |schedule: Cron| match schedule.find_next_occurrence(&epoch, true) {
            Ok(_) => Ok(schedule),
            Err(_) => Err("there is no such day".into()),
        };
        let schedule =
            parser.build().parse(&spec.schedule).map_err(|error| error.to_string()).and_then(comes_round);
        if let Err(fault) = &schedule {
            errors.push(format!(
                "{field}.schedule: {:?} is not a cron schedule of five fields: {fault}",
                spec.schedule
            ));
        }
        let zone = TimeZone::get(&spec.time_zone).ok().filter(|zone| !zone.is_unknown());
        if zone.is_none() {
            errors.push(format!(
                "{field}.timeZone: {:?} is not an IANA time zone, such as Europe/Oslo",
                spec.time_zone
            ));
        }
        if spec.duration.0.is_zero() {
            errors.push(format!("{field}.duration: it would never be open"));
        }
        Some(Self { selectors, schedule: schedule.ok()?, duration: spec.duration.0, zone: zone? })
    }

    pub fn is_for(&self, labels: &Labels) -> bool {
        self.selectors.iter().any(|selector| selector.matches(labels))
    }

    /// When the window opens next, or when it opened if it is open. Its duration is elapsed time, even across a
    /// daylight saving change.
    pub fn opening(&self, now: Timestamp) -> Timestamp {
        let closed_by_now = now.checked_sub(self.duration).unwrap_or(Timestamp::MIN);
        let start = self.schedule.find_next_occurrence(&closed_by_now.to_zoned(self.zone.clone()), false);
        start.map_or(Timestamp::MAX, |start| start.timestamp())
    }
}
