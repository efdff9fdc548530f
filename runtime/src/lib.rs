//! What every spokesync program needs from Kubernetes and from its process. Internal to spokesync.

mod client;
mod connections;
pub mod daemon;
pub mod discovery;
mod error;
mod event;
mod foreign;
mod kubeconfig;
mod lanes;
pub mod lease;
pub mod metrics;
mod object;
mod retry;
pub mod special;
mod spellings;
pub mod stored;
mod suggestion;
pub mod survey;
pub mod table;
pub mod watch;
mod work_queue;
mod yaml;

#[cfg(test)]
mod tests;

pub use client::{Identity, Kube, Patch, View, identity};
pub use error::ApiError;
pub use event::Event;
pub use foreign::ForeignConfig;
pub use kubeconfig::{KubeArgs, SYSTEM_NAMESPACE};
pub use lanes::Lanes;
pub use object::{Labels, Name, RawObject, ResourceType, Revision};
pub use retry::Backoff;
pub use spellings::escaped_forms;
pub use suggestion::{no_such, suggestion};
pub use work_queue::WorkQueue;
pub use yaml::to_yaml;

/// Formats an error and its causes on one line. A cause that its parent already quotes is left out.
pub fn error_line(error: &(dyn std::error::Error + 'static)) -> String {
    let mut line = String::new();
    for cause in std::iter::successors(Some(error), |error| error.source()) {
        let text = cause.to_string();
        if !line.contains(&text) {
            line += if line.is_empty() { "" } else { ": " };
            line += &text;
        }
    }
    line.split_whitespace().collect::<Vec<_>>().join(" ")
}

/// A number with its noun, as in `1 cluster` or `2 clusters`.
pub fn count(number: impl std::fmt::Display, noun: &str) -> String {
    let number = number.to_string();
    format!("{number} {noun}{}", if number == "1" { "" } else { "s" })
}

/// Cuts text from an outside source to a length that fits into a status or a log line.
pub fn abbreviate(text: &str, max_bytes: usize) -> String {
    if text.len() <= max_bytes {
        text.into()
    } else {
        format!("{}…", &text[..text.floor_char_boundary(max_bytes)])
    }
}
