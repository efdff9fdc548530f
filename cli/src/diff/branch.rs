//! `--source NAME=REF`: a Source as it would be if it followed another branch.

use std::str::FromStr;

use anyhow::{Context, bail};
use serde_json::{Value, json};
use spokesync_api::Source;
use spokesync_runtime::{Kube, Name, RawObject, ResourceType};

use crate::names::{Namespaces, missing_object};

#[derive(Clone)]
pub struct Branch {
    namespace: Option<String>,
    source: String,
    reference: String,
}

impl FromStr for Branch {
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

impl Branch {
    pub fn name(&self, namespaces: &Namespaces) -> Name {
        let namespace = self.namespace.as_ref().or(namespaces.object.as_ref()).unwrap_or(&namespaces.hub);
        Name::new(namespace, &self.source)
    }

    pub async fn read_source(&self, kube: &Kube, namespaces: &Namespaces) -> anyhow::Result<RawObject> {
        let (sources, name) = (ResourceType::of::<Source>(), self.name(namespaces));
        match kube.get(&sources, &name).await.with_context(|| format!("cannot read the Source {name}"))? {
            Some(source) => Ok(source),
            None => Err(missing_object(kube, &sources, &name).await),
        }
    }

    /// Returns the Source as it would be if it followed this reference.
    pub fn apply_to(&self, source: &RawObject) -> anyhow::Result<RawObject> {
        let mut source: Value = source.decode()?;
        let reference = &self.reference;
        let (kind, field) = if source["spec"]["git"].is_object() {
            ("git", git_field(reference))
        } else if source["spec"]["oci"].is_object() {
            ("oci", if reference.starts_with("sha256:") { "digest" } else { "tag" })
        } else {
            bail!("the Source {} has no branches or tags, as it is neither git nor oci", self.source);
        };
        source["spec"][kind]["ref"] = json!({field: reference});
        // A suspended Source would stay at the revision in its status.
        source["spec"]["suspend"] = false.into();
        source["status"].take();
        source["metadata"]["generation"] =
            json!(source["metadata"]["generation"].as_i64().unwrap_or_default() + 1);
        Ok(RawObject::parse(source.to_string())?)
    }
}

fn git_field(reference: &str) -> &'static str {
    if reference.starts_with("refs/") {
        "name"
    } else if reference.len() == 40 && reference.bytes().all(|byte| byte.is_ascii_hexdigit()) {
        "commit"
    } else {
        "branch"
    }
}
