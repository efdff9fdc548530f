//! The verdict, from the API servers' audit logs alone.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
};

use serde_json::Value;

#[derive(Default)]
pub struct Verdict {
    pub faults: BTreeMap<&'static str, u32>,
    pub applies: u32,
    pub deletions: u32,
    pub hooks: u32,
    pub violations: Vec<String>,
}

struct Write {
    name: String,
    user: String,
    is_deletion: bool,
    is_impersonated: bool,
    /// RFC 3339, in one format, so it sorts as text.
    received: String,
    /// `None` for the entry that is logged before a request is handled.
    code: Option<u64>,
    object: Value,
}

/// A server that is killed can leave half a line.
fn writes(log: impl Iterator<Item = String>) -> impl Iterator<Item = Write> {
    let entries = log.filter_map(|line| serde_json::from_str::<Value>(&line).ok());
    let is_dry_run = |entry: &Value| entry["requestURI"].as_str().is_some_and(|uri| uri.contains("dryRun="));
    entries.filter(move |entry| !is_dry_run(entry)).map(|mut entry| {
        let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
        Write {
            name: text(&entry["objectRef"]["name"]),
            user: text(&entry["user"]["username"]),
            is_deletion: text(&entry["verb"]).starts_with("delete"),
            is_impersonated: entry["impersonatedUser"].is_object(),
            received: text(&entry["requestReceivedTimestamp"]),
            code: entry["responseStatus"]["code"].as_u64(),
            object: entry["responseObject"].take(),
        }
    })
}

/// When each object was deleted on the hub.
pub fn withdrawals(hub_log: impl Iterator<Item = String>) -> BTreeMap<String, String> {
    writes(hub_log)
        .filter(|write| write.is_deletion && write.code.is_none())
        .map(|write| (write.name, write.received))
        .collect()
}

impl Verdict {
    pub fn judge(
        &mut self,
        cluster: &str,
        log: impl Iterator<Item = String>,
        withdrawn: &BTreeMap<String, String>,
    ) {
        let mut deleted = BTreeMap::new();
        let mut counters = Counters::new();
        let mut hook_runs = Vec::new();
        for Write { name, is_deletion, is_impersonated, received, code, object, .. } in
            writes(log).filter(|write| write.user == "spokesync")
        {
            let mut blame =
                |what: &str| self.violations.push(format!("{cluster}: {name} {what} at {received}"));
            // An attempt is as bad as a success.
            if code.is_none() && name.starts_with("foreign") {
                blame("is foreign, and was written to");
            }
            if code.is_some() && is_impersonated != (name == "tenants") {
                blame("was written with the wrong rights");
            }
            // A hook is deleted before it runs again.
            let is_hook = name.starts_with("hook");
            if code.is_none()
                && is_deletion
                && !is_hook
                && withdrawn.get(&name).is_none_or(|at| *at > received)
            {
                blame("was still wanted, and was deleted");
            }
            if !matches!(code, Some(200..300)) {
                continue;
            }
            if is_deletion {
                self.deletions += 1;
                deleted.insert(name, received);
                continue;
            }
            self.applies += 1;
            if !is_hook && deleted.get(&name).is_some_and(|at| *at < received) {
                blame("was withdrawn, and was revived");
            }
            let number = |value: &Value| value.as_str().and_then(|text| text.parse().ok()).unwrap();
            let revision = number(&object["metadata"]["resourceVersion"]);
            let counter = number(&object["data"]["counter"]);
            if is_hook && code == Some(201) {
                hook_runs.push((name.clone(), revision, counter));
            }
            counters.entry(name).or_default().insert(revision, counter);
        }
        self.hooks += hook_runs.len() as u32;
        let complaints = disorder(&counters, &hook_runs);
        self.violations.extend(complaints.into_iter().map(|complaint| format!("{cluster}: {complaint}")));
    }
}

/// By an object's name, the counter that it had from each resourceVersion on.
type Counters = BTreeMap<String, BTreeMap<u64, u64>>;

/// `hook_runs` has the name, the resourceVersion and the counter of each.
fn disorder(counters: &Counters, hook_runs: &[(String, u64, u64)]) -> Vec<String> {
    let history = |name: &str| counters.get(name).into_iter().flatten();
    let counter_at = |name: &str, revision: u64| Some(*counters.get(name)?.range(..revision).next_back()?.1);
    let mut complaints = Vec::new();
    for (name, _) in counters.iter().filter(|(_, by_revision)| !by_revision.values().is_sorted()) {
        complaints.push(format!("{name} went back to older content"));
    }
    if history("second").any(|(revision, counter)| counter_at("first", *revision) < Some(*counter)) {
        complaints.push("second has overtaken the stage before it".into());
    }
    if history("packaged").any(|(revision, version)| {
        counter_at("packaged", *revision).is_some_and(|earlier| *version > earlier + 1)
    }) {
        complaints.push("packaged has skipped a version".into());
    }
    let mut seen = BTreeSet::new();
    for (name, revision, counter) in hook_runs {
        let is_in_its_phase = if name == "hook-before" {
            counter_at("first", *revision) < Some(*counter)
        } else {
            // A server that is killed logs no answer, so only a later stage shows for sure that this one is missing.
            history("second").all(|(own, other)| {
                other != counter || own < revision || counter_at("second", *revision) == Some(*counter)
            })
        };
        if !seen.insert((name, counter)) {
            complaints.push(format!("{name} ran twice for {counter}"));
        } else if !is_in_its_phase {
            complaints.push(format!("{name} ran out of its phase for {counter}"));
        }
    }
    complaints
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{} faults: {:?}", self.faults.values().sum::<u32>(), self.faults)?;
        writeln!(
            f,
            "{} applies, {} deletions and {} runs of hooks by agents, in the audit logs",
            self.applies, self.deletions, self.hooks
        )?;
        if self.violations.is_empty() {
            return write!(
                f,
                "no wrong deletion, no foreign write, no rollback, no revival, nothing out of order or twice; every cluster converged"
            );
        }
        write!(f, "VIOLATIONS:\n{}", self.violations.join("\n"))
    }
}
