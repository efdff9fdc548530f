//! `explain`, for what Deliveries and instances draw on.

use std::fmt;

use serde::Serialize;
use spokesync_api::{Facade, Package, Source, TenantGrant};
use spokesync_hub::state::Hub;
use spokesync_runtime::{RawObject, ResourceType};

use super::{Owner, readiness};
use crate::output::{HEADING, plain, some_of};

pub fn is_one(resource: &ResourceType) -> bool {
    let kinds = [
        ResourceType::of::<Source>,
        ResourceType::of::<Package>,
        ResourceType::of::<Facade>,
        ResourceType::of::<TenantGrant>,
    ];
    kinds.iter().any(|kind| kind() == *resource)
}

#[derive(Serialize)]
pub struct Answer {
    kind: String,
    name: String,
    /// Of `Ready`.
    reason: String,
    message: String,
    /// What draws on it.
    users: Vec<String>,
}

impl Answer {
    pub fn new(resource: &ResourceType, object: &RawObject, hub: &Hub) -> anyhow::Result<Self> {
        let conditions = object.decode::<Owner>()?.status().unwrap_or_default().conditions;
        let (reason, message) = readiness(&conditions);
        Ok(Self {
            kind: resource.kind.clone(),
            name: object.name.name.clone(),
            reason: if reason.is_empty() { "Behind" } else { reason }.into(),
            message: message.into(),
            users: hub.users(&resource.kind, &object.name),
        })
    }
}

impl fmt::Display for Answer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { kind, name, reason, message, users } = self;
        let users =
            if users.is_empty() { "named by nothing".into() } else { format!("used by {}", some_of(users)) };
        writeln!(f, "{HEADING}{kind} {name} is {}.{HEADING:#}", plain(&users))?;
        writeln!(f, "  {}", plain(&format!("{reason}: {message}")))
    }
}
