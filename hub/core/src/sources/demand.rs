//! What later parts need of Sources, ConfigMaps and Secrets. They say so by a value, and are told when any of it changes.

use std::collections::{BTreeMap, BTreeSet};

use spokesync_api::{ValuesKind, names::EXPANDER_PREFIX};
use spokesync_render::fetch::ChartName;

use crate::model::{DeliveryId, Key};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Reader {
    Source(Key),
    Package(Key),
    Delivery(DeliveryId),
    Enrolment,
    /// The probes of expanders, for the FleetReport.
    Probes,
}

/// All that one reader needs. An empty one withdraws the last.
#[derive(Clone, Default, PartialEq)]
pub struct Demand {
    /// Each Source with the charts that are asked of it.
    pub sources: BTreeMap<Key, BTreeSet<ChartName>>,
    /// When this changes, those Sources are fetched again.
    pub request: String,
    pub configs: BTreeSet<ConfigName>,
}

pub type Demands = Vec<(Reader, Demand)>;

/// Names a ConfigMap or a Secret, or all that fit a pattern.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ConfigName {
    pub namespace: String,
    pub kind: ValuesKind,
    /// See `name_pattern`.
    pub pattern: String,
}

impl ConfigName {
    pub fn new(namespace: &str, kind: ValuesKind, pattern: &str) -> Self {
        Self { namespace: namespace.into(), kind, pattern: pattern.into() }
    }

    /// The Secrets that register expanders. `system` is the hub's namespace.
    pub fn of_expanders(system: &str) -> Self {
        Self::new(system, ValuesKind::Secret, &format!("{EXPANDER_PREFIX}*"))
    }
}
