//! Looking into clusters: who may, how a question reaches one agent, and how it is put to many.

mod event;
mod fan_out;
mod node;
mod quotas;
mod relay;

use std::time::Duration;

use jiff::Timestamp;
use spokesync_hub_core::{model::Viewer, requests::Reach};
use tokio::time::sleep;

pub use self::{
    event::{EventRow, events_about},
    fan_out::fan_out,
    node::Node,
    relay::Relay,
};
use crate::shell::EngineHandle;

/// How often the right behind an open read is checked again.
const RECHECK: Duration = Duration::from_secs(1);

/// What the viewer may look into now, or why the viewer may not look at all.
pub async fn reach_of(engine: &EngineHandle, viewer: &Viewer) -> Result<Reach, String> {
    let viewer = viewer.clone();
    let reach = engine.ask(move |view| view.reach(&viewer, Timestamp::now())).await;
    reach.unwrap_or_else(|| Err("the hub is shutting down".into()))
}

/// Shows `observe` the viewer's reach again and again. Returns when the right has ended or `observe` fails, with the
/// reason.
pub async fn watch_reach(
    engine: &EngineHandle,
    viewer: &Viewer,
    mut observe: impl FnMut(Reach) -> Result<(), String>,
) -> String {
    loop {
        sleep(RECHECK).await;
        if let Err(reason) = reach_of(engine, viewer).await.and_then(&mut observe) {
            return reason;
        }
    }
}
