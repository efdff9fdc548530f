//! A Source as it would be if it followed another branch.

use anyhow::bail;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use spokesync_runtime::{Name, RawObject};

#[derive(Serialize, Deserialize)]
pub struct Branch {
    /// The namespace and the name of the Source.
    pub namespace: String,
    pub name: String,
    /// A branch, a commit or a full name such as `refs/tags/v2`, or an OCI tag or digest.
    pub reference: String,
}

impl Branch {
    pub fn source(&self) -> Name {
        Name::new(&self.namespace, &self.name)
    }

    /// Returns the Source as it would be if it followed this reference.
    pub(super) fn apply_to(&self, source: &RawObject) -> anyhow::Result<RawObject> {
        let mut source: Value = source.decode()?;
        let reference = &self.reference;
        let (kind, field) = if source["spec"]["git"].is_object() {
            ("git", git_field(reference))
        } else if source["spec"]["oci"].is_object() {
            ("oci", if reference.starts_with("sha256:") { "digest" } else { "tag" })
        } else {
            bail!("the Source {} has no branches or tags, as it is neither git nor oci", self.name);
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
