//! The flag `--source NAME=REF`.

use std::str::FromStr;

use anyhow::Context;
use spokesync_api::Source;
use spokesync_hub::preview::Branch;
use spokesync_runtime::{Kube, Name, RawObject, ResourceType};

use crate::names::{Namespaces, missing_object};

#[derive(Clone)]
pub struct BranchFlag {
    namespace: Option<String>,
    source: String,
    reference: String,
}

impl FromStr for BranchFlag {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let parts =
            text.split_once('=').filter(|(source, reference)| !source.is_empty() && !reference.is_empty());
        let (source, reference) = parts.ok_or("write it as NAME=REF, such as fleet=refs/pull/7/merge")?;
        let (namespace, source) = match source.split_once('/') {
            Some((namespace, source)) => (Some(namespace.into()), source),
            None => (None, source),
        };
        Ok(Self { namespace, source: source.into(), reference: reference.into() })
    }
}

impl BranchFlag {
    pub fn resolve(&self, namespaces: &Namespaces) -> Branch {
        let namespace = self.namespace.as_ref().or(namespaces.object.as_ref()).unwrap_or(&namespaces.hub);
        Branch { namespace: namespace.clone(), name: self.source.clone(), reference: self.reference.clone() }
    }
}

pub async fn read_source(kube: &Kube, name: &Name) -> anyhow::Result<RawObject> {
    let sources = ResourceType::of::<Source>();
    match kube.get(&sources, name).await.with_context(|| format!("cannot read the Source {name}"))? {
        Some(source) => Ok(source),
        None => Err(missing_object(kube, &sources, name).await),
    }
}
