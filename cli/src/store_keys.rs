//! `store-keys`, which the pod of the hub chart's store runs before its API server starts.
//!
//! The keys are made here and not in the chart, because `helm template` cannot see what an earlier render made, and so
//! would replace them every time.

use std::{collections::BTreeMap, fs, path::PathBuf};

use anyhow::Context;
use base64::{Engine, prelude::BASE64_STANDARD};
use k8s_openapi::api::core::v1::Secret;
use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DnType, ExtendedKeyUsagePurpose, IsCa, KeyPair,
    KeyUsagePurpose,
};
use serde_json::json;
use spokesync_proto::random_hex;
use spokesync_runtime::{Kube, KubeArgs, Name, Patch, ResourceType, to_yaml};
use time::{Duration, OffsetDateTime};

/// The one name in the store's certificate. Each kubeconfig asks for it, so the certificate suits any address.
const SERVER_NAME: &str = "store.spokesync.internal";
const LIFETIME: Duration = Duration::days(7300);
const KEY_NAMES: [&str; 5] = ["ca.crt", "tls.crt", "tls.key", "accounts.key", "token"];

type Files = BTreeMap<&'static str, String>;

#[derive(clap::Args)]
pub struct StoreKeys {
    /// The Secret that keeps the keys. They are made if it does not exist
    #[arg(long, value_name = "NAME")]
    keys_secret: String,
    /// The Secret that gets the administrator's kubeconfig
    #[arg(long, value_name = "NAME")]
    admin_secret: String,
    /// Where other pods reach the store
    #[arg(long, value_name = "HOST:PORT")]
    service: String,
    /// Where the containers of the store's own pod reach it
    #[arg(long, value_name = "HOST:PORT")]
    local: String,
    /// Where to write the files for those containers
    #[arg(long, value_name = "FOLDER")]
    folder: PathBuf,
}

impl StoreKeys {
    pub async fn run(self, args: &KubeArgs) -> anyhow::Result<()> {
        let kube = args.connect().await?;
        let name = Name::new(&args.namespace, &self.keys_secret);
        let mut files = match read_keys(&kube, &name)
            .await
            .with_context(|| format!("cannot read Secret {name}"))?
        {
            Some(keys) => keys,
            None => {
                let keys = new_keys()?;
                let metadata = json!({"name": name.name, "namespace": name.namespace});
                let secret = json!({"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "data": encode(&keys)});
                // Unlike a create, an apply can be allowed for one name alone.
                write_secret(&kube, &name, Patch::Apply(to_yaml(&secret).into())).await?;
                eprintln!("Made the store's keys, in Secret {name}.");
                keys
            }
        };
        let admin = Files::from([("kubeconfig", kubeconfig(&files, &self.service)?)]);
        // The agent may apply this Secret, without data, as the same field manager. Two applies would undo each other.
        let patch = Patch::Merge(json!({"data": encode(&admin)}));
        write_secret(&kube, &Name::new(&args.namespace, &self.admin_secret), patch).await?;

        files.insert("kubeconfig", kubeconfig(&files, &self.local)?);
        files.insert("tokens.csv", format!("{},admin,admin,system:masters\n", files["token"]));
        for (file, content) in files {
            let path = self.folder.join(file);
            fs::write(&path, content).with_context(|| format!("cannot write {}", path.display()))?;
        }
        Ok(())
    }
}

async fn read_keys(kube: &Kube, name: &Name) -> anyhow::Result<Option<Files>> {
    let Some(secret) = kube.get(&ResourceType::of::<Secret>(), name).await? else { return Ok(None) };
    let mut data = secret.decode::<Secret>().ok().and_then(|secret| secret.data).unwrap_or_default();
    let mut keys = Files::new();
    for key in KEY_NAMES {
        let text = data.remove(key).and_then(|value| String::from_utf8(value.0).ok());
        keys.insert(key, text.with_context(|| format!("it has no {key}; delete it to have new keys made"))?);
    }
    Ok(Some(keys))
}

fn encode(files: &Files) -> BTreeMap<&str, String> {
    files.iter().map(|(key, text)| (*key, BASE64_STANDARD.encode(text))).collect()
}

async fn write_secret(kube: &Kube, name: &Name, patch: Patch) -> anyhow::Result<()> {
    let written = kube.patch(&ResourceType::of::<Secret>(), name, patch).await;
    written.map(drop).map_err(|error| anyhow::anyhow!("cannot write Secret {name}: {}", error.describe(true)))
}

fn new_keys() -> anyhow::Result<Files> {
    let params = |common_name: &str, hosts: Vec<String>| {
        let mut params = CertificateParams::new(hosts)?;
        params.distinguished_name.push(DnType::CommonName, common_name);
        // A client's clock may be behind.
        params.not_before = OffsetDateTime::now_utc() - Duration::hours(1);
        params.not_after = params.not_before + LIFETIME;
        anyhow::Ok(params)
    };
    let mut authority = params("spokesync store", Vec::new())?;
    authority.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    authority.key_usages = vec![KeyUsagePurpose::KeyCertSign];
    let authority = CertifiedIssuer::self_signed(authority, KeyPair::generate()?)?;

    let mut server = params("store", vec![SERVER_NAME.into()])?;
    server.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
    let server_key = KeyPair::generate()?;
    let accounts_key = KeyPair::generate()?;
    Ok(Files::from([
        ("ca.crt", authority.pem()),
        ("tls.crt", server.signed_by(&server_key, &authority)?.pem()),
        ("tls.key", server_key.serialize_pem()),
        // The API server cannot derive the public half from a key in PKCS #8, and reads both halves from this file.
        ("accounts.key", accounts_key.serialize_pem() + &accounts_key.public_key_pem()),
        ("token", random_hex()),
    ]))
}

fn kubeconfig(keys: &Files, address: &str) -> anyhow::Result<String> {
    let cluster = json!({
        "server": format!("https://{address}"),
        "tls-server-name": SERVER_NAME,
        "certificate-authority-data": BASE64_STANDARD.encode(&keys["ca.crt"]),
    });
    Ok(serde_json::to_string_pretty(&json!({
        "apiVersion": "v1",
        "kind": "Config",
        "current-context": "store",
        "contexts": [{"name": "store", "context": {"cluster": "store", "user": "admin"}}],
        "users": [{"name": "admin", "user": {"token": keys["token"]}}],
        "clusters": [{"name": "store", "cluster": cluster}],
    }))? + "\n")
}
