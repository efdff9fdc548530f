//! The lab: real etcd, kube-apiserver, hub and agent processes on loopback, for the end-to-end
//! tests, the benchmark and the demo. It is test code, so whatever goes wrong in it is a panic.
#![allow(clippy::panic, clippy::unwrap_used)]

mod api;
pub mod bench;
mod browser;
pub mod chaos;
mod daemon;
pub mod demo;
mod etcd;
mod fleet;
mod git;
mod lab;
mod log_server;
pub mod node;
mod programs;
mod proxy;
pub mod release;
mod web;

use std::{
    sync::LazyLock,
    thread::sleep,
    time::{Duration, Instant},
};

pub use api::{Api, matches};
pub use browser::Browser;
pub use daemon::Daemon;
pub use fleet::Fleet;
pub use git::Repository;
pub use lab::{Lab, free_address};
pub use log_server::LogServer;
pub use programs::{isolated, kubernetes_path, product, repository, run, search_path};
pub use proxy::{Break, Proxy};
use tokio::runtime::Runtime;
pub use web::{Tls, Web};

/// Far above anything that a working system needs, even on a busy machine.
const PATIENCE: Duration = Duration::from_secs(60);

/// Repeats `check` until it succeeds. Its last error says what was awaited in vain.
#[track_caller]
pub fn eventually<T>(check: impl FnMut() -> Result<T, String>) -> T {
    eventually_within(PATIENCE, Duration::from_millis(20), check)
}

#[track_caller]
fn eventually_within<T>(
    patience: Duration,
    pause: Duration,
    mut check: impl FnMut() -> Result<T, String>,
) -> T {
    let started = Instant::now();
    loop {
        match check() {
            Ok(value) => return value,
            Err(state) if started.elapsed() > patience => panic!("gave up waiting: {state}"),
            Err(_) => sleep(pause),
        }
    }
}

pub fn block_on<T>(future: impl Future<Output = T>) -> T {
    static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| Runtime::new().unwrap());
    RUNTIME.block_on(future)
}
