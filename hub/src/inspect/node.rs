//! An object in an owner's tree, as the command line and the console show it. It comes from an agent, so each text is
//! cut to a limit.

use schemars::JsonSchema;
use serde::Serialize;
use spokesync_proto::wire::{
    self,
    node::{Health, Standing},
};
use spokesync_runtime::abbreviate;

/// The deepest indentation.
const MAX_DEPTH: usize = 16;

#[derive(Serialize, JsonSchema)]
pub struct Node {
    /// Zero for an object of the owner itself. Each object is followed by its descendants.
    pub depth: usize,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub component: String,
    pub group: String,
    pub kind: String,
    pub namespace: String,
    pub name: String,
    pub health: &'static str,
    pub standing: &'static str,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub drift: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub message: String,
}

impl From<wire::Node> for Node {
    fn from(node: wire::Node) -> Self {
        let health = match node.health() {
            Health::Unknown => "Unknown",
            Health::Healthy => "Healthy",
            Health::Unhealthy => "Unhealthy",
            Health::Failed => "Failed",
            Health::Pending => "Pending",
            Health::Missing => "Missing",
        };
        let standing = match node.standing() {
            Standing::Delivered => "delivered",
            Standing::Adopted => "adopted",
            Standing::LeftInPlace => "left in place",
            Standing::WaitingToGo => "waiting to go",
            Standing::Hook => "hook",
            Standing::Foreign => "not ours",
            Standing::Descendant => "descendant",
        };
        let wire::ObjectKey { group, kind, namespace, name } = node.object.unwrap_or_default();
        let [component, group, kind, namespace, name] =
            [node.component, group, kind, namespace, name].map(|word| abbreviate(&word, 253));
        let [drift, message] = [node.drift, node.message].map(|text| abbreviate(&text, 1000));
        let depth = (node.depth as usize).min(MAX_DEPTH);
        Self { depth, component, group, kind, namespace, name, health, standing, drift, message }
    }
}
