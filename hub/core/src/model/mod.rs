//! The data types that all parts share, and the caches that watches fill.

mod assignment;
mod configs;
mod job_limits;
mod key;
mod kinds;
mod notice;
mod owner;
mod recording;
mod report;
mod selector;
mod settings;
mod status;
mod store;
#[cfg(test)]
pub mod testing;
mod viewer;
mod write;

pub use self::{
    assignment::{Assignment, AssignmentChanges, Edit, Origin, hold},
    configs::{ChangedNames, ConfigCache, fits, joint_version, name_pattern},
    job_limits::{CLUSTERS_PER_JOB, STACK_BYTES, sliced},
    key::{Key, key, name_of, namespace_of},
    kinds::{
        ControlKind, Kinds, OptionalWatch, WatchId, Watched, managed_clusters, metadata_of,
        without_private_secrets,
    },
    notice::{Notice, Synopsis},
    owner::{BindingName, DeliveryId, OwnerId},
    recording::{
        DeliveryRecording, PolicyRecording, REVISION_SECRET, RecordedChart, RecordedConfig, RecordedSource,
        Recording, RevisionId,
    },
    report::{AgentInfo, Holdings, Listing, ObjectProblem, ObjectStatus, Remains, Report, UnitReport},
    selector::{Match, Selector},
    settings::{Now, Settings},
    status::Status,
    store::{Record, Store, Table},
    viewer::Viewer,
    write::{Step, Write, WriteKey, is_refusal, status_digest},
};
