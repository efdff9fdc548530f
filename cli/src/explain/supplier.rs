//! Explains a supplier, which is an object that policies, Deliveries or instances use: a Source, Package, Facade,
//! TenantGrant, CustomTransform or StatusCollector.

use std::fmt;

use anyhow::Context;
use serde::Serialize;
use spokesync_api::{CustomTransform, Facade, Package, Source, StatusCollector, TenantGrant};
use spokesync_hub::preview::NO_POLICY;
use spokesync_hub_core::model::ControlKind;
use spokesync_runtime::{RawObject, ResourceType};

use super::Inquiry;
use crate::{
    output::{HEADING, plain, some_of},
    owner::{StoredObject, readiness},
    status::Checked,
};

fn serves_policies(resource: &ResourceType) -> bool {
    [ResourceType::of::<CustomTransform>(), ResourceType::of::<StatusCollector>()].contains(resource)
}

pub fn is_one(resource: &ResourceType) -> bool {
    let kinds = [
        ResourceType::of::<Source>,
        ResourceType::of::<Package>,
        ResourceType::of::<Facade>,
        ResourceType::of::<TenantGrant>,
    ];
    kinds.iter().any(|kind| kind() == *resource) || serves_policies(resource)
}

#[derive(Serialize)]
pub struct Answer {
    kind: String,
    name: String,
    /// The reason of the supplier's `Ready` condition.
    reason: String,
    message: String,
    /// The titles of the objects that use the supplier.
    users: Vec<String>,
}

impl Answer {
    pub(super) async fn new(
        inquiry: &Inquiry<'_>,
        resource: &ResourceType,
        object: &RawObject,
    ) -> anyhow::Result<Self> {
        let kind = resource.kind.clone();
        let name = object.name.name.clone();
        let control = ControlKind::of(resource).context("it is none of the hub's kinds")?;
        if serves_policies(resource) {
            let users = inquiry.preview(None).await?.view().users(control, &object.name);
            let first = object.decode::<Checked>()?.findings().next();
            let (reason, message) = first.unwrap_or(("Valid", "the hub finds no fault in it".into()));
            return Ok(Self { kind, name, reason: reason.into(), message, users });
        }
        let mut preview = inquiry.preview(Some(NO_POLICY)).await?;
        preview.read_deliveries(None).await?;
        let conditions = object.decode::<StoredObject>()?.status().unwrap_or_default().conditions;
        let (reason, message) = readiness(&conditions);
        Ok(Self {
            reason: if reason.is_none() { "Behind".into() } else { reason.to_string() },
            message: message.into(),
            users: preview.view().users(control, &object.name),
            kind,
            name,
        })
    }
}

impl fmt::Display for Answer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { kind, name, reason, message, users } = self;
        let users =
            if users.is_empty() { "not in use".into() } else { format!("used by {}", some_of(users)) };
        writeln!(f, "{HEADING}{kind} {name} is {}.{HEADING:#}", plain(&users))?;
        writeln!(f, "  {}", plain(&format!("{reason}: {message}")))
    }
}
