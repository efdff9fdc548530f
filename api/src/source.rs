use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Condition, Period};

/// Where the files are. Exactly one of `git`, `s3`, `azureBlob`, `oci`, `helm` and `configMap`.
#[derive(CustomResource, Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "spokesync.io",
    version = "v1alpha1",
    kind = "Source",
    namespaced,
    status = "SourceStatus",
    doc = "A Source has the hub fetch files, for Deliveries to render.",
    printcolumn = r#"{"name":"Ready","type":"string","jsonPath":".status.conditions[?(@.type==\"Ready\")].status"}"#,
    printcolumn = r#"{"name":"Revision","type":"string","jsonPath":".status.artifact.revision"}"#,
    printcolumn = r#"{"name":"Message","type":"string","jsonPath":".status.conditions[?(@.type==\"Ready\")].message"}"#,
    printcolumn = r#"{"name":"Age","type":"date","jsonPath":".metadata.creationTimestamp"}"#
)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [
    {
        "rule": "[has(self.git), has(self.s3), has(self.azureBlob), has(self.oci), has(self.helm), has(self.configMap)].exists_one(x, x)",
        "message": "give exactly one of git, s3, azureBlob, oci, helm and configMap",
    },
    {"rule": "duration(self.interval) >= duration('5s')", "message": "interval must be at least 5s"},
]))]
pub struct SourceSpec {
    /// A git repository.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub git: Option<GitSource>,
    /// A bucket in any store that speaks S3.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub s3: Option<S3Source>,
    /// A container in Azure Blob Storage.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub azure_blob: Option<AzureBlobSource>,
    /// An artifact in an OCI registry.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub oci: Option<OciSource>,
    /// A chart repository.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub helm: Option<HelmSource>,
    /// A ConfigMap, of which each key is a file. It is watched, not polled.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub config_map: Option<LocalReference>,
    /// A Secret with credentials, under the keys that Flux uses.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub secret_ref: Option<LocalReference>,
    /// A Secret with `ca.crt`, or with `tls.crt` and `tls.key`, or with all three.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cert_secret_ref: Option<LocalReference>,
    /// Permits plain HTTP. Certificates are always checked.
    #[serde(default, skip_serializing_if = "crate::is_false")]
    pub insecure: bool,
    /// Files to leave out, in gitignore syntax. It is applied after any `.sourceignore` files.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub ignore: String,
    /// How often to look for a new revision.
    #[serde(default = "Period::minutes::<1>")]
    pub interval: Period,
    /// How long one fetch may take.
    #[serde(default = "Period::minutes::<1>")]
    pub timeout: Period,
    /// Stay on the present artifact.
    #[serde(default, skip_serializing_if = "crate::is_false")]
    pub suspend: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct LocalReference {
    /// In the same namespace.
    #[schemars(length(min = 1, max = 253))]
    pub name: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct GitSource {
    /// `https://`, `http://`, `ssh://` or `git@host:path`, without a password.
    #[schemars(pattern(r"^((https?|ssh)://|\w[\w.-]*@[\w.-]+:)\S+$"))]
    pub url: String,
    /// The first that is set counts: `commit`, `name`, `semver`, `tag`, `branch`. Without any, the
    /// repository's default branch.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub r#ref: Option<GitRef>,
    /// Fetch its submodules too.
    #[serde(default, skip_serializing_if = "crate::is_false")]
    pub submodules: bool,
}

impl GitSource {
    pub fn is_ssh(&self) -> bool {
        !["https://", "http://"].iter().any(|scheme| self.url.starts_with(scheme))
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct GitRef {
    /// A branch to follow.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub branch: String,
    /// A tag.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub tag: String,
    /// The highest tag in this range, such as `>=1.2 <2`.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub semver: String,
    /// A full name, such as `refs/pull/7/head`.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub name: String,
    /// A commit's 40 digits. With `branch`, it must be on that branch.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    #[schemars(pattern(r"^([0-9a-f]{40})?$"))]
    pub commit: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct S3Source {
    /// Such as `https://s3.eu-north-1.amazonaws.com`.
    pub endpoint: String,
    /// Its name.
    #[schemars(pattern(r"^[A-Za-z0-9][-._A-Za-z0-9]*$"))]
    pub bucket: String,
    /// `us-east-1` if it is not given.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub region: String,
    /// Only the keys that start with this. It stays in the paths.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub prefix: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct AzureBlobSource {
    /// Such as `https://ACCOUNT.blob.core.windows.net`.
    pub endpoint: String,
    /// Its name.
    #[schemars(pattern(r"^[$a-z0-9][-a-z0-9]*$"))]
    pub container: String,
    /// Only the blobs whose name starts with this. It stays in the paths.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub prefix: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct OciSource {
    /// `oci://HOST/REPOSITORY`, without a tag.
    #[schemars(pattern(r"^oci://\S+$"))]
    pub url: String,
    /// The first that is set counts: `digest`, `semver`, `tag`. Without any, the tag `latest`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub r#ref: Option<OciRef>,
    /// The media type of the layer to unpack. Without it, the first layer is unpacked.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub media_type: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct OciRef {
    /// A tag.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub tag: String,
    /// The highest tag in this range.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub semver: String,
    /// The digest of the manifest.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    #[schemars(pattern(r"^(sha256:[0-9a-f]{64})?$"))]
    pub digest: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct HelmSource {
    /// Where its `index.yaml` is, or an `oci://` prefix of its charts.
    #[schemars(pattern(r"^(https?|oci)://\S+$"))]
    pub url: String,
}

/// What has been fetched.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct SourceStatus {
    /// The generation that the status describes.
    pub observed_generation: i64,
    /// The value of the annotation `spokesync.io/reconcile-at` for which it has been fetched.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub last_handled_reconcile_at: String,
    /// `Ready`: the last fetch succeeded. `Reconciling` and `Stalled` are there while they are true.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub conditions: Vec<Condition>,
    /// The last good fetch. It stays in use while fetching fails.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub artifact: Option<ArtifactStatus>,
    /// For SSH: the public key that the server must know.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub public_key: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ArtifactStatus {
    /// As the server names it, such as `main@sha1:…`.
    pub revision: String,
    /// A digest of the paths, executable bits and contents that are not ignored.
    pub digest: String,
    /// The size of those contents, in bytes.
    pub size: i64,
    /// When the revision or the digest last changed.
    pub last_update_time: Time,
}
