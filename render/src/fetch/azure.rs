//! The ways of signing in to Azure Blob Storage.

use std::{fs, path::Path};

use anyhow::{Context, anyhow, ensure};
use aws_lc_rs::digest;
use base64::{
    Engine,
    prelude::{BASE64_STANDARD, BASE64_URL_SAFE_NO_PAD},
};
use object_store::azure::{MicrosoftAzure, MicrosoftAzureBuilder, split_sas};
use rustls::pki_types::{CertificateDer, pem::PemObject};
use serde_json::json;
use spokesync_api::AzureBlobSource;

use super::{
    Access, Reach,
    bucket::{Connector, few_retries},
    http, jwt,
};

const AUTHORITY: &str = "https://login.microsoftonline.com";

/// Makes the client for a Source's container. `folder` must exist for as long as the client is used.
pub fn store(source: &AzureBlobSource, access: &Access, folder: &Path) -> anyhow::Result<MicrosoftAzure> {
    let endpoint = access.url(&source.endpoint).context("endpoint")?;
    // Emulators and some private clouds have the account in the path.
    let in_path = endpoint.path_segments().and_then(|mut parts| parts.find(|part| !part.is_empty()));
    let account = in_path.or(endpoint.host_str().and_then(|host| host.split('.').next())).unwrap_or_default();
    let builder = sign_in(access, folder)?.with_account(account).with_container_name(&source.container);
    let builder =
        builder.with_endpoint(endpoint.as_str().trim_end_matches('/').into()).with_retry(few_retries());
    // The library's error for a malformed key would quote some of the key.
    builder
        .with_http_connector(Connector(http::client(access)?))
        .build()
        .map_err(|_| anyhow!("the credentials are malformed"))
}

fn sign_in(access: &Access, folder: &Path) -> anyhow::Result<MicrosoftAzureBuilder> {
    let builder = MicrosoftAzureBuilder::new();
    if let Some(key) = access.text("accountKey") {
        return Ok(builder.with_access_key(key));
    } else if let Some(token) = access.text("sasKey") {
        return Ok(builder.with_sas_authorization(split_sas(&token).ok().context("sasKey is malformed")?));
    } else if access.secret.is_empty() {
        return Ok(builder.with_skip_signature(true));
    }
    let client = access.require("clientId").context("without accountKey or sasKey")?;
    if access.text("clientSecret").or(access.text("clientCertificate")).is_none() {
        ensure!(
            access.reach == Reach::Anywhere,
            "a tenant cannot use the hub's managed identity; give clientSecret or clientCertificate"
        );
        return Ok(MicrosoftAzureBuilder::from_env().with_client_id(client));
    }
    let tenant = access.require("tenantId")?;
    let authority = access.text("authorityHost").unwrap_or(AUTHORITY.into());
    let authority =
        access.url(&authority).context("authorityHost")?.as_str().trim_end_matches('/').to_owned();
    let builder = builder.with_authority_host(&authority).with_tenant_id(&tenant).with_client_id(&client);
    if let Some(secret) = access.text("clientSecret") {
        return Ok(builder.with_client_secret(secret));
    }
    // The library cannot sign in with a certificate, but it presents any signed assertion that is in a file.
    let file = folder.join("assertion");
    fs::write(&file, assertion(access, &client, &format!("{authority}/{tenant}/oauth2/v2.0/token"))?)?;
    Ok(builder.with_federated_token_file(file.to_string_lossy()))
}

fn assertion(access: &Access, client: &str, audience: &str) -> anyhow::Result<String> {
    const FORM: &str = "clientCertificate must be PEM, with a certificate and an unencrypted RSA key";
    let pem = access.require("clientCertificate")?;
    let chain: Vec<_> =
        CertificateDer::pem_slice_iter(pem.as_bytes()).collect::<Result<_, _>>().ok().context(FORM)?;
    let thumbprint = digest::digest(&digest::SHA256, chain.first().context(FORM)?);
    let mut header =
        json!({"alg": "PS256", "typ": "JWT", "x5t#S256": BASE64_URL_SAFE_NO_PAD.encode(thumbprint)});
    if matches!(access.text("clientCertificateSendChain").as_deref(), Some("true" | "1")) {
        header["x5c"] = chain.iter().map(|certificate| BASE64_STANDARD.encode(certificate)).collect();
    }
    let now = jiff::Timestamp::now().as_second();
    let claims = json!({
        "aud": audience, "iss": client, "sub": client, "jti": spokesync_proto::random_hex(), "nbf": now - 60, "exp": now + 540,
    });
    jwt::sign(&pem, &header, &claims).context(FORM)
}
