//! What the agent must know after a restart to prune all that it should and nothing else: which
//! kinds it may have created objects of, and which units it has had. Both are stored before they
//! are acted on.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
use spokesync_proto::{GroupKind, UnitId};
use spokesync_runtime::{ResourceType, stored::Record};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Ledger {
    pub kinds: BTreeSet<ResourceType>,
    pub units: BTreeSet<UnitId>,
}

impl Record for Ledger {
    const TYPE: &'static str = "spokesync.io/agent-ledger";
    const VERSION: u32 = 1;
}

impl Ledger {
    pub fn has_kind(&self, kind: &GroupKind) -> bool {
        self.kinds.iter().any(|known| (known.group.as_str(), known.kind.as_str()) == kind.parts())
    }
}

/// The ledger, and the one write of it that may be under way.
pub struct Bookkeeping {
    /// What is stored, whether or not that write lands.
    pub certain: Ledger,
    writing: Option<Ledger>,
    pub error: Option<String>,
}

impl Bookkeeping {
    pub fn new(stored: Ledger) -> Self {
        Self { certain: stored, writing: None, error: None }
    }

    pub fn is_writing(&self) -> bool {
        self.writing.is_some()
    }

    /// Returns the ledger to write, if a write should start.
    pub fn request(&mut self, wanted: Ledger) -> Option<Ledger> {
        if self.is_writing() || wanted == self.certain {
            return None;
        }
        self.certain.kinds.retain(|kind| wanted.has_kind(&GroupKind::new(&kind.group, &kind.kind)));
        self.certain.units.retain(|unit| wanted.units.contains(unit));
        Some(self.writing.insert(wanted).clone())
    }

    pub fn record(&mut self, result: Result<(), String>) {
        self.error = result.err();
        if let Some(written) = self.writing.take_if(|_| self.error.is_none()) {
            self.certain = written;
        }
    }
}
