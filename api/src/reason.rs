//! The words that say why something is in the state that it is in.

use std::{borrow::Cow, fmt};

use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

macro_rules! reasons {
    ($($word:ident),* $(,)?) => {
        /// The `reason` of a condition, a unit or an object. It is stored and sent as the variant's name.
        #[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub enum Reason {
            /// There is nothing to explain. It is stored as the empty text.
            #[default]
            None,
            $($word,)*
            /// A word of another program, or of a later version. It is passed on as it is.
            Other(Box<str>),
        }

        impl Reason {
            pub const fn as_str(&self) -> &str {
                match self {
                    Self::None => "",
                    $(Self::$word => stringify!($word),)*
                    Self::Other(word) => word,
                }
            }
        }

        impl From<&str> for Reason {
            fn from(word: &str) -> Self {
                match word {
                    "" => Self::None,
                    $(stringify!($word) => Self::$word,)*
                    _ => Self::Other(word.into()),
                }
            }
        }
    };
}

reasons! {
    // An object on a cluster.
    ApplyFailed, Conflict, Contested, Drifted, HeldBy, HookBlocked, HookFailed, HookRunning, KindNotServed,
    NotCurrent, OwnedByOCM, RemovalWaits, RemoveFailed, Reserved, StatusTooLarge, StoreFailed, Suspended,
    Terminating, Unhealthy, WatchFailed,
    // An object that is left in place.
    Adopted, HoldsData, Marked, Occupied, Orphaned,
    // A render.
    ExpanderUnavailable, Incompatible, LookupFailed, Reading, RenderFailed, Rendering, Unreachable,
    WaitingForValues,
    // A unit on a cluster.
    Applying, CertificateExpired, CertificateExpires, DependantsExist, DependencyNotReady, DryRunPassed, Held,
    LeftBehind, NotSynced, RemovalBlocked, Removing, Retained, SiblingFailed, StoppedByConflict,
    TenantsCluster, Timeout,
    // A rollout.
    NoEarlierUnit, ProgressDeadlineExceeded, RolledBack, RolloutHalted, RolloutWaiting,
    // A policy or a Delivery.
    Available, Compliant, Creating, Deleting, Delivered, DependencyCycle, MayDiffer, NoClustersSelected,
    Pending, ReconcileError, ReconcilePaused, ReconcileSuccess, Unavailable,
    // Any kind on the hub.
    Accepted, Invalid, InvalidSpec, Loading, NamespaceNotServed, NotFound, ReadFailed,
    // A Source or a Package.
    ArtifactUnavailable, DuplicateVersion, FetchFailed, Fetched, Fetching, InUse, InvalidContent,
    NoUpgradePath, PackageNotFound, PackageNotGranted, Pinned, SourceNotFound,
    // A Facade or an instance.
    CRDDeleted, CRDExists, CRDMismatch, CRDNotFound, FacadeInvalid, FacadeTerminating, IncompatibleSchema,
    InstancesExist, InvalidSchema, InvalidStatus, Served, ServedWithoutStatus,
    // A cluster.
    AgentInstalled, AwaitingConfirmation, CatchingUp, ClockSkew, DeletionsHeld, Disconnected,
    DuplicateIdentity, EnrolmentFailed, NoneHeld, NotJoined, Ready, StreamClosed, StreamOpen,
    // The whole fleet.
    NoProblems, Problems,
}

impl Reason {
    pub fn is_none(&self) -> bool {
        *self == Self::None
    }
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_str())
    }
}

impl Serialize for Reason {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.as_str())
    }
}

impl<'de> Deserialize<'de> for Reason {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Ok(String::deserialize(deserializer)?.as_str().into())
    }
}

/// The schema allows any text, so that a later version can add words.
impl JsonSchema for Reason {
    fn inline_schema() -> bool {
        true
    }

    fn schema_name() -> Cow<'static, str> {
        String::schema_name()
    }

    fn json_schema(generator: &mut SchemaGenerator) -> Schema {
        String::json_schema(generator)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn every_word_is_stored_as_it_was_read() {
        let words = json!(["", "CRDDeleted", "FromALaterAgent"]);
        let reasons: Vec<Reason> = serde_json::from_value(words.clone()).unwrap();
        assert_eq!(reasons, [Reason::None, Reason::CRDDeleted, Reason::Other("FromALaterAgent".into())]);
        assert_eq!(json!(reasons), words);
    }
}
