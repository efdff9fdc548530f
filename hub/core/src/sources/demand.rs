//! What later parts of the pipeline need of Sources, ConfigMaps and Secrets. Each reader states its needs as a
//! `Demand`, and is told when anything in it changes.

use std::collections::{BTreeMap, BTreeSet};

use spokesync_api::{ValuesKind, names::EXPANDER_PREFIX};
use spokesync_render::fetch::ChartName;

use crate::model::{DeliveryId, Key};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Reader {
    Source(Key),
    Package(Key),
    Delivery(DeliveryId),
    Notifier(Key),
    Enrolment,
    /// The probes of expanders, for the FleetReport.
    Probes,
}

/// All that one reader needs. An empty demand withdraws the reader's previous demand.
#[derive(Clone, Default, PartialEq)]
pub struct Demand {
    /// The Sources that are needed, each with the charts that are asked of it.
    pub sources: BTreeMap<Key, BTreeSet<ChartName>>,
    /// An opaque value. When it changes, all of `sources` are fetched again.
    pub request: String,
    pub configs: BTreeSet<ConfigName>,
}

pub type Demands = Vec<(Reader, Demand)>;

/// The name of one ConfigMap or Secret, or a pattern for the names of several.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ConfigName {
    pub namespace: String,
    pub kind: ValuesKind,
    /// A plain name, or a pattern as `name_pattern` makes it.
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
