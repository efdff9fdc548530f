use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Condition, Period};

/// Where the hub fetches files from, and how often. Set exactly one of `git`, `s3`, `azureBlob`, `oci`, `helm` and
/// `configMap`.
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
    {
        "rule": "!has(self.verify) || has(self.git) || has(self.oci) || has(self.helm) && self.helm.url.startsWith('oci://')",
        "message": "verify needs git, oci, or helm with an oci:// URL",
    },
    {
        "rule": "!has(self.verify) || (has(self.git) ? !has(self.verify.provider) : !has(self.verify.mode))",
        "message": "verify.mode is for git, and verify.provider for oci and helm",
    },
]))]
pub struct SourceSpec {
    /// Fetches the files of a git repository, over HTTPS or SSH.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub git: Option<GitSource>,
    /// Fetches the files of a bucket in Amazon S3, or in any store with an S3 API.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub s3: Option<S3Source>,
    /// Fetches the files of a container in Azure Blob Storage.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub azure_blob: Option<AzureBlobSource>,
    /// Fetches the files in one layer of an artifact in an OCI registry.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub oci: Option<OciSource>,
    /// Fetches charts from a Helm chart repository. Only the charts that `helm` stages name are fetched.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub helm: Option<HelmSource>,
    /// Takes the files from a ConfigMap in the Source's namespace, with one file for each key. The ConfigMap is
    /// watched, so `interval` does not apply.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub config_map: Option<LocalReference>,
    /// A Secret in the Source's namespace with credentials, under the keys that Flux uses. Git over HTTPS takes
    /// `username` and `password`, `bearerToken`, or the keys of a GitHub App; git over SSH takes `known_hosts` and
    /// `identity`; S3 takes `accesskey` and `secretkey`; Azure takes `accountKey`, `sasKey` or the keys of an Entra ID
    /// sign-in; OCI takes `.dockerconfigjson`; Helm takes that, or `username` and `password`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub secret_ref: Option<LocalReference>,
    /// A Secret in the Source's namespace with TLS certificates: a CA to trust in `ca.crt`, a client certificate in
    /// `tls.crt` and `tls.key`, or both.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cert_secret_ref: Option<LocalReference>,
    /// Accepts only content that one of the given keys has signed. It works for git, for OCI artifacts, and for charts
    /// in a registry. Content that fails is never rendered.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub verify: Option<Verification>,
    /// Decrypts the files that SOPS has encrypted, when a Delivery reads them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub decryption: Option<Decryption>,
    /// Lets a git server or a registry ask for a fetch at once, by a request to `status.webhookPath`. The hub needs
    /// `--webhook-listen`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub webhook: Option<Webhook>,
    /// If true, the hub may fetch over plain HTTP. This does not turn off the verification of TLS certificates.
    #[serde(default, skip_serializing_if = "crate::is_false")]
    pub insecure: bool,
    /// Patterns for the files to leave out, in gitignore syntax. They are applied after those of any `.sourceignore`
    /// files.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub ignore: String,
    /// How often the hub checks for a new revision. It must be at least `5s`, and the default is `1m`.
    #[serde(default = "Period::minutes::<1>")]
    pub interval: Period,
    /// How long one fetch may take before it fails and is retried. The default is `1m`.
    #[serde(default = "Period::minutes::<1>")]
    pub timeout: Period,
    /// If true, the hub stops checking for new revisions, and Deliveries go on using the files that were last fetched.
    #[serde(default, skip_serializing_if = "crate::is_false")]
    pub suspend: bool,
}

impl SourceSpec {
    /// The names of all Secrets that the Source refers to.
    pub fn secrets(&self) -> impl Iterator<Item = &str> {
        let references = [
            self.secret_ref.as_ref(),
            self.cert_secret_ref.as_ref(),
            self.verify.as_ref().map(|verify| &verify.secret_ref),
            self.decryption.as_ref().map(|decryption| &decryption.secret_ref),
            self.webhook.as_ref().map(|webhook| &webhook.secret_ref),
        ];
        references.into_iter().flatten().map(|secret| secret.name.as_str())
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Verification {
    /// A Secret in the Source's namespace with the public keys to trust. For git, each of its values holds armored PGP
    /// keys, or SSH keys with one on each line. For OCI and Helm, each value whose name ends in `.pub` holds a cosign
    /// key.
    pub secret_ref: LocalReference,
    /// For git, what must be signed: the commit (`HEAD`, the default), the tag that `ref` names (`Tag`), or both
    /// (`TagAndHEAD`).
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub mode: Option<VerificationMode>,
    /// For OCI and Helm, the tool that has made the signatures. It can only be `cosign`, which is the default.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub provider: Option<VerificationProvider>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum VerificationMode {
    #[default]
    #[serde(rename = "HEAD")]
    Head,
    Tag,
    #[serde(rename = "TagAndHEAD")]
    TagAndHead,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum VerificationProvider {
    Cosign,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Decryption {
    /// A Secret in the Source's namespace with private keys: age keys under names that end in `.agekey`, and armored
    /// PGP keys under names that end in `.asc`. In the hub's namespace it can also hold the logins of cloud key
    /// services, under Flux's names.
    pub secret_ref: LocalReference,
    /// The tool that has encrypted the files. It can only be `sops`, which is the default.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub provider: Option<DecryptionProvider>,
    /// If true, a file is accepted although it was edited without SOPS after its encryption. By default, the file's MAC
    /// must match.
    #[serde(default, skip_serializing_if = "crate::is_false", rename = "ignoreMAC")]
    pub ignore_mac: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum DecryptionProvider {
    Sops,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Webhook {
    /// A Secret in the Source's namespace whose key `token` holds the secret that the sender signs with, or sends.
    pub secret_ref: LocalReference,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct LocalReference {
    /// The name of the object that is referred to.
    #[schemars(length(min = 1, max = 253))]
    pub name: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct GitSource {
    /// The repository's URL. It starts with `https://`, `http://` or `ssh://`, or has the form `git@host:path`. It must
    /// not contain a password: put credentials in `secretRef`.
    #[schemars(pattern(r"^((https?|ssh)://|\w[\w.-]*@[\w.-]+:)\S+$"))]
    pub url: String,
    /// The revision to fetch. If several fields are set, the first of `commit`, `name`, `semver`, `tag` and `branch` is
    /// used. The default is the repository's default branch.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub r#ref: Option<GitRef>,
    /// If true, the repository's submodules are fetched too. Otherwise, rendering a folder that contains a submodule
    /// fails unless `ignore` leaves it out.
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
    /// The name of a branch, whose newest commit is fetched.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub branch: String,
    /// The name of the tag to fetch.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub tag: String,
    /// A range of semantic versions, such as `>=1.2 <2`. The highest tag in the range is fetched.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub semver: String,
    /// The full name of the git reference to fetch, such as `refs/pull/7/head`.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub name: String,
    /// The commit to fetch, as all 40 hexadecimal digits of its hash. If `branch` is set too, the commit must be on
    /// that branch.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    #[schemars(pattern(r"^([0-9a-f]{40})?$"))]
    pub commit: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct S3Source {
    /// The URL of the S3 service, such as `https://s3.eu-north-1.amazonaws.com`.
    pub endpoint: String,
    /// The name of the bucket.
    #[schemars(pattern(r"^[A-Za-z0-9][-._A-Za-z0-9]*$"))]
    pub bucket: String,
    /// The bucket's region. The default is `us-east-1`.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub region: String,
    /// If set, only the objects whose key starts with this prefix are fetched. The prefix remains part of the files'
    /// paths.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub prefix: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct AzureBlobSource {
    /// The URL of the storage account, such as `https://ACCOUNT.blob.core.windows.net`.
    pub endpoint: String,
    /// The name of the container.
    #[schemars(pattern(r"^[$a-z0-9][-a-z0-9]*$"))]
    pub container: String,
    /// If set, only the blobs whose name starts with this prefix are fetched. The prefix remains part of the files'
    /// paths.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub prefix: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct OciSource {
    /// The artifact's repository, as `oci://HOST/REPOSITORY`. Give the tag or digest in `ref`, not here.
    #[schemars(pattern(r"^oci://\S+$"))]
    pub url: String,
    /// The version of the artifact to fetch. If several fields are set, the first of `digest`, `semver` and `tag` is
    /// used. The default is the tag `latest`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub r#ref: Option<OciRef>,
    /// The media type of the layer to unpack. By default, the artifact's first layer is unpacked.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub media_type: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct OciRef {
    /// The tag of the artifact to fetch.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub tag: String,
    /// A range of semantic versions, such as `>=1.2 <2`. The highest tag in the range is fetched.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub semver: String,
    /// The digest of the manifest to fetch, as `sha256:` and 64 hexadecimal digits.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    #[schemars(pattern(r"^(sha256:[0-9a-f]{64})?$"))]
    pub digest: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct HelmSource {
    /// The URL of the chart repository: either the HTTP or HTTPS folder that holds its `index.yaml`, or the `oci://`
    /// prefix under which its charts are stored.
    #[schemars(pattern(r"^(https?|oci)://\S+$"))]
    pub url: String,
}

/// What the hub has fetched from this Source, and whether the last fetch succeeded.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct SourceStatus {
    /// The `metadata.generation` that this status describes.
    pub observed_generation: i64,
    /// The last value of the annotation `spokesync.io/reconcile-at` for which a fetch has ended. `spokesync reconcile`
    /// sets a new value to request a fetch.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub last_handled_reconcile_at: String,
    /// The Source's conditions. `Ready` is true if the last fetch succeeded. `Reconciling` is present while the hub is
    /// fetching or retrying, and `Stalled` while the Source is invalid or its namespace needs a TenantGrant.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub conditions: Vec<Condition>,
    /// The result of the last successful fetch. Deliveries go on using it while later fetches fail.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub artifact: Option<ArtifactStatus>,
    /// For git over SSH, the public key with which the hub signs in. Register it with the git server, for example as a
    /// deploy key. If `secretRef` has no `identity`, the hub generates the key.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub public_key: String,
    /// With `spec.verify`, the signatures that the hub has checked on the content that is in use.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub signatures: Vec<Signature>,
    /// With `spec.webhook`, the path on the hub's webhook port to which a sender posts.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub webhook_path: String,
    /// Warnings about the Source's Secrets, such as a key that nothing reads. At most 10 are listed.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub warnings: Vec<String>,
}

/// A signature that one of the Source's trusted keys has made.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Signature {
    /// What is signed: a commit, a tag, an artifact or a chart.
    pub subject: String,
    /// The key that has signed it: its owner or its name in the Secret, and its fingerprint.
    pub signer: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ArtifactStatus {
    /// The revision that was fetched, such as `main@sha1:…` for git or `1.2.3@sha256:…` for OCI.
    pub revision: String,
    /// A digest of the paths, executable bits and contents of the fetched files. Ignored files do not count.
    pub digest: String,
    /// The total size of the fetched files in bytes. Ignored files do not count.
    pub size: i64,
    /// When the artifact's revision or digest last changed.
    pub last_update_time: Time,
}
