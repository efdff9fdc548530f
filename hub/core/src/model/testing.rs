//! Inputs for the tests of all parts.

use proptest::test_runner::{Config, RngSeed};
use serde::de::DeserializeOwned;
use serde_json::Value;
use spokesync_runtime::{RawObject, ResourceType, discovery::Served, watch::WatchEvent};

use super::job_limits::STACK_BYTES;

pub fn yaml<T: DeserializeOwned>(text: &str) -> T {
    serde_saphyr::from_str(text).unwrap()
}

pub fn raw(object: Value) -> RawObject {
    RawObject::parse(object.to_string()).unwrap()
}

/// The events with which a watch of these objects begins.
pub fn listing(objects: &[Value]) -> Vec<WatchEvent> {
    let objects = Vec::from_iter(objects.iter().cloned().map(raw));
    let names = objects.iter().map(|object| object.name.clone()).collect();
    let end = WatchEvent::Listed { names, revision: Default::default() };
    objects.into_iter().map(WatchEvent::Present).chain([end]).collect()
}

pub fn served(group: &str, kind: &str, namespaced: bool) -> Served {
    let resource = ResourceType::new(group, "v1", kind, &format!("{}s", kind.to_lowercase()));
    Served { resource, namespaced, watchable: true, status_subresource: true }
}

/// A proptest configuration that runs the same cases every time.
pub fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}

/// Runs the work on a stack as deep as that of a job.
pub fn with_deep_stack<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    let builder = std::thread::Builder::new().stack_size(STACK_BYTES);
    std::thread::scope(|scope| builder.spawn_scoped(scope, work).unwrap().join().unwrap())
}
