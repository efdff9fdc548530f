//! The verdict, from the API servers' audit logs alone.

use std::{collections::BTreeMap, fmt};

use serde_json::Value;

#[derive(Default)]
pub struct Verdict {
    pub faults: BTreeMap<&'static str, u32>,
    pub applies: u32,
    pub deletions: u32,
    pub violations: Vec<String>,
}

struct Write {
    name: String,
    user: String,
    is_deletion: bool,
    /// RFC 3339, in one format, so it sorts as text.
    received: String,
    /// `None` for the entry that is logged before a request is handled.
    code: Option<u64>,
    object: Value,
}

/// A server that is killed can leave half a line.
fn writes(log: impl Iterator<Item = String>) -> impl Iterator<Item = Write> {
    log.filter_map(|line| serde_json::from_str::<Value>(&line).ok()).map(|mut entry| {
        let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
        Write {
            name: text(&entry["objectRef"]["name"]),
            user: text(&entry["user"]["username"]),
            is_deletion: text(&entry["verb"]).starts_with("delete"),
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
        let (mut deleted, mut counters) = (BTreeMap::new(), BTreeMap::<_, BTreeMap<u64, u64>>::new());
        for Write { name, is_deletion, received, code, object, .. } in
            writes(log).filter(|write| write.user == "spokesync")
        {
            let mut blame =
                |what: &str| self.violations.push(format!("{cluster}: {name} {what} at {received}"));
            // An attempt is as bad as a success.
            if code.is_none() && name.starts_with("foreign") {
                blame("is foreign, and was written to");
            }
            if code.is_none() && is_deletion && withdrawn.get(&name).is_none_or(|at| *at > received) {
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
            if deleted.get(&name).is_some_and(|at| *at < received) {
                blame("was withdrawn, and was revived");
            }
            let number = |value: &Value| value.as_str().and_then(|text| text.parse().ok()).unwrap();
            counters
                .entry(name)
                .or_default()
                .insert(number(&object["metadata"]["resourceVersion"]), number(&object["data"]["counter"]));
        }
        let rolled_back = counters.iter().filter(|(_, by_revision)| !by_revision.values().is_sorted());
        self.violations
            .extend(rolled_back.map(|(name, _)| format!("{cluster}: {name} went back to older content")));
    }
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{} faults: {:?}", self.faults.values().sum::<u32>(), self.faults)?;
        writeln!(
            f,
            "{} applies and {} deletions by agents, in the audit logs",
            self.applies, self.deletions
        )?;
        if self.violations.is_empty() {
            return write!(
                f,
                "no wrong deletion, no foreign write, no rollback, no revival; every cluster converged"
            );
        }
        write!(f, "VIOLATIONS:\n{}", self.violations.join("\n"))
    }
}
