//! Sorts the hub's replies into the items of each cluster, and keeps track of which clusters have answered.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, VecDeque},
    fmt::Display,
    process::ExitCode,
    time::Duration,
};

use anyhow::bail;
use spokesync_proto::{
    chunks::Assembler,
    inspect::MAX_ITEM_BYTES,
    wire::{self, Reply, item::Item, reply::Part},
};
use spokesync_runtime::{abbreviate, count};
use tokio::time::{Instant, Interval, MissedTickBehavior, interval_at, sleep_until};
use tonic::{Code, Status, Streaming};

use crate::output::{plain, some_of};

/// How long rows may wait for others, so that they can be aligned.
const PAUSE: Duration = Duration::from_millis(250);
/// The most notes and errors that are kept of one cluster.
const MAX_REMARKS: usize = 110;

/// The hub's own words, or else what has happened to the connection.
pub(super) fn reason(status: &Status) -> String {
    let is_the_hubs = matches!(
        status.code(),
        Code::Aborted | Code::PermissionDenied | Code::InvalidArgument | Code::Unauthenticated
    );
    if is_the_hubs {
        status.message().into()
    } else {
        format!("the connection to the hub has ended: {}", status.message())
    }
}

pub enum Event {
    /// A part of this cluster's answer.
    Item(String, Item),
    /// No more comes from this cluster.
    Ended(String),
    /// It is time to print what has come.
    Pause,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Remark {
    Note(String),
    Error(String),
    /// The cluster's answer is missing or cut short, for this reason.
    Silence(String),
}

pub struct Answers {
    replies: Option<Streaming<Reply>>,
    follows: bool,
    deadline: Instant,
    pauses: Interval,
    asked: usize,
    /// The clusters whose answers have yet to end.
    open: HashMap<String, Assembler>,
    events: VecDeque<Event>,
    remarks: BTreeMap<Remark, BTreeSet<String>>,
    remarks_made: HashMap<String, usize>,
    /// Why the whole call has ended early.
    failure: Option<String>,
}

impl Answers {
    pub(super) fn new(replies: Streaming<Reply>, follows: bool, time_limit: Duration) -> Self {
        let mut pauses = interval_at(Instant::now() + PAUSE, PAUSE);
        pauses.set_missed_tick_behavior(MissedTickBehavior::Delay);
        Self {
            replies: Some(replies),
            follows,
            deadline: Instant::now() + time_limit,
            pauses,
            asked: 0,
            open: HashMap::new(),
            events: VecDeque::new(),
            remarks: BTreeMap::new(),
            remarks_made: HashMap::new(),
            failure: None,
        }
    }

    /// Returns `None` when nothing more comes. `finish` then says whether anything is missing.
    pub async fn next(&mut self) -> Option<Event> {
        while self.events.is_empty() {
            let replies = self.replies.as_mut()?;
            let reply = tokio::select! {
                reply = replies.message() => reply.map_err(|status| reason(&status)),
                _ = self.pauses.tick() => return Some(Event::Pause),
                () = sleep_until(self.deadline) => Err("the hub has stopped answering".into()),
            };
            match reply {
                Ok(Some(reply)) => self.take(reply),
                ended => (self.replies, self.failure) = (None, ended.err()),
            }
        }
        self.events.pop_front()
    }

    fn take(&mut self, Reply { clusters, cluster, part }: Reply) {
        self.asked += clusters.len();
        self.open.extend(clusters.into_iter().map(|name| (name, Assembler::new(MAX_ITEM_BYTES))));
        match (part, self.open.get_mut(&cluster)) {
            (Some(Part::Data(data)), Some(assembler)) => assembler.push(&data),
            (Some(Part::Ended(reason)), Some(_)) => self.end(&cluster, Some(Remark::Silence(reason))),
            _ => {}
        }
        while let Some(assembler) = self.open.get_mut(&cluster) {
            match assembler.pop() {
                Ok(None) => break,
                Ok(Some(wire::Item { item })) => match item {
                    Some(Item::End(_)) => self.end(&cluster, None),
                    Some(Item::Failure(text)) => {
                        self.end(&cluster, Some(Remark::Error(abbreviate(&text, 1000))))
                    }
                    Some(Item::Error(text)) => self.remark(&cluster, Remark::Error(abbreviate(&text, 1000))),
                    Some(Item::Note(text)) => self.remark(&cluster, Remark::Note(abbreviate(&text, 1000))),
                    item => self.events.extend(item.map(|item| Event::Item(cluster.clone(), item))),
                },
                Err(error) => self.reject(&cluster, error),
            }
        }
    }

    /// Gives up on a cluster whose answer makes no sense.
    pub fn reject(&mut self, cluster: &str, cause: impl Display) {
        self.events.retain(|event| !matches!(event, Event::Item(from, _) if from == cluster));
        self.end(cluster, Some(Remark::Silence(format!("its answer cannot be read: {cause}"))));
    }

    fn end(&mut self, cluster: &str, remark: Option<Remark>) {
        if let Some(remark) = remark {
            self.remarks_made.remove(cluster);
            self.remark(cluster, remark);
        }
        self.open.remove(cluster);
        self.events.push_back(Event::Ended(cluster.into()));
    }

    fn remark(&mut self, cluster: &str, remark: Remark) {
        let made = self.remarks_made.entry(cluster.into()).or_default();
        *made += 1;
        if *made > MAX_REMARKS {
            return;
        }
        // Whoever follows may never see the end.
        if self.follows && !(matches!(remark, Remark::Note(_)) && self.remarks.contains_key(&remark)) {
            eprintln!("{}", self.sentence(&remark, &[cluster]));
        }
        self.remarks.entry(remark).or_default().insert(cluster.into());
    }

    fn sentence(&self, remark: &Remark, clusters: &[&str]) -> String {
        plain(&match remark {
            Remark::Note(note) => format!("{}: {note}.", some_of(clusters)),
            Remark::Error(error) => format!("error: {}: {error}", some_of(clusters)),
            Remark::Silence(reason) if self.asked == 1 => {
                format!("error: {} did not answer: {reason}", some_of(clusters))
            }
            Remark::Silence(reason) => {
                let asked = count(self.asked, "cluster");
                format!(
                    "error: {} of {asked} did not answer ({reason}): {}",
                    clusters.len(),
                    clusters.join(", ")
                )
            }
        })
    }

    /// Whether each cluster has answered in full, and without an error.
    pub fn is_complete(&self) -> bool {
        let is_a_note = |remark: &Remark| matches!(remark, Remark::Note(_));
        self.asked > 0 && self.open.is_empty() && self.failure.is_none() && self.remarks.keys().all(is_a_note)
    }

    /// Prints the clusters' remarks, with equal ones said once, and names the clusters that did not answer.
    pub fn finish(mut self) -> anyhow::Result<ExitCode> {
        let is_complete = self.is_complete();
        if !self.follows {
            if self.asked > 1 && !self.open.is_empty() {
                let cut_short = self.open.drain().map(|(cluster, _)| cluster).collect();
                self.remarks.insert(Remark::Silence("the call has ended".into()), cut_short);
            }
            for (remark, clusters) in &self.remarks {
                eprintln!("{}", self.sentence(remark, &Vec::from_iter(clusters.iter().map(String::as_str))));
            }
        }
        match self.failure {
            Some(failure) => bail!(failure),
            None if self.asked == 0 => bail!("no cluster in reach matches --clusters"),
            None => Ok(if is_complete { ExitCode::SUCCESS } else { ExitCode::FAILURE }),
        }
    }
}
