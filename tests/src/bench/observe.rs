//! What the benchmark sees for itself: arrivals by its own watches, writes by the API servers' counts,
//! and memory and CPU time by the kernel's.

use std::{
    collections::HashSet,
    fs,
    thread::sleep,
    time::{Duration, Instant},
};

use futures::FutureExt;
use spokesync_runtime::{
    RawObject, ResourceType,
    watch::{Query, WatchEvent, follow},
};
use tokio::{sync::mpsc, task::JoinSet, time::timeout};

use super::size::Size;
use crate::{Api, Daemon, block_on};

pub const PATIENCE: Duration = Duration::from_secs(600);

pub struct Watcher {
    events: mpsc::Receiver<(Instant, WatchEvent)>,
    _task: JoinSet<()>,
}

impl Watcher {
    /// Returns once it has listed what is there, which it then ignores.
    pub fn start(api: &Api, resource: ResourceType, namespace: &str) -> Self {
        let query = Query { namespace: namespace.into(), ..Query::all(resource) };
        let (sender, mut events) = mpsc::channel(65_536);
        let mut task = JoinSet::new();
        block_on(async {
            task.spawn(follow(api.kube.clone(), query, sender, |event| (Instant::now(), event)).map(drop));
            while !matches!(events.recv().await.unwrap().1, WatchEvent::Listed { .. }) {}
        });
        Self { events, _task: task }
    }

    /// When the first object arrived that `is_last` accepts.
    pub fn until(&mut self, mut is_last: impl FnMut(RawObject) -> bool) -> Instant {
        loop {
            let next = block_on(async { timeout(PATIENCE, self.events.recv()).await });
            if let (at, WatchEvent::Present(object)) = next.expect("an object has not arrived").unwrap()
                && is_last(object)
            {
                return at;
            }
        }
    }

    pub fn sees_removals(&mut self, mut count: usize) {
        while count > 0 {
            let next = block_on(async { timeout(PATIENCE, self.events.recv()).await });
            count -= usize::from(matches!(
                next.expect("an object has not gone").unwrap().1,
                WatchEvent::Deleted(_)
            ));
        }
    }

    pub fn sees(&mut self, text: &str) -> Instant {
        self.until(|object| String::from_utf8_lossy(&object.json).contains(text))
    }

    /// When the first of them arrived, and when the last.
    pub fn sees_objects(&mut self, count: usize) -> (Instant, Instant) {
        let mut names = HashSet::new();
        let first = self.until(|object| names.insert(object.name));
        (
            first,
            if count == 1 {
                first
            } else {
                self.until(|object| names.insert(object.name) && names.len() == count)
            },
        )
    }
}

pub fn milliseconds(start: Instant, end: Instant) -> f64 {
    (end - start).as_secs_f64() * 1000.0
}

/// Times `action` once for each index, with a pause before each.
pub fn sample(count: usize, pause_ms: u64, mut action: impl FnMut(usize) -> Instant) -> Vec<f64> {
    let timed = |index| {
        sleep(Duration::from_millis(pause_ms));
        milliseconds(Instant::now(), action(index))
    };
    (0..count).map(timed).collect()
}

/// Leases are renewed whether or not anything happens, by the API server itself too.
pub fn writes(api: &Api) -> f64 {
    api.writes_to(|resource| resource != "leases")
}

/// Returns when none of them has had a write for that long.
pub fn wait_for_quiet<'a>(apis: impl IntoIterator<Item = &'a Api>, seconds: f64) {
    let apis = Vec::from_iter(apis);
    let seconds = Size::new(seconds, 0.3).get();
    let started = Instant::now();
    let count = || apis.iter().map(|api| writes(api)).sum::<f64>();
    let mut last = count();
    loop {
        sleep(Duration::from_secs_f64(seconds));
        if std::mem::replace(&mut last, count()) == last {
            return;
        }
        assert!(started.elapsed() < PATIENCE, "the writes do not end");
    }
}

pub fn peak_mebibytes(daemon: &Daemon) -> f64 {
    peak_mebibytes_of(daemon.id())
}

pub fn peak_mebibytes_of(process: u32) -> f64 {
    mebibytes(process, "VmHWM:")
}

pub fn resident_mebibytes(daemon: &Daemon) -> f64 {
    mebibytes(daemon.id(), "VmRSS:")
}

fn mebibytes(process: u32, field: &str) -> f64 {
    let status = fs::read_to_string(format!("/proc/{process}/status")).unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix(field)).unwrap();
    line.trim().trim_end_matches(" kB").parse::<f64>().unwrap() / 1024.0
}

pub fn cpu_seconds(daemon: &Daemon) -> f64 {
    let stat = fs::read_to_string(format!("/proc/{}/stat", daemon.id())).unwrap();
    // User and system time, in hundredths of a second.
    let times = stat.rsplit_once(") ").unwrap().1.split(' ').skip(11).take(2);
    times.map(|ticks| ticks.parse::<f64>().unwrap()).sum::<f64>() / 100.0
}
