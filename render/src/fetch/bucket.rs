//! Buckets, through the `object_store` library.

use std::env;

use anyhow::{Context, anyhow};
use futures::{StreamExt, TryStreamExt, stream};
use object_store::{
    ClientOptions, GetOptions, ObjectMeta, ObjectStore, RetryConfig,
    aws::AmazonS3Builder,
    client::{HttpClient, HttpConnector},
    path::Path,
};
use spokesync_api::S3Source;
use spokesync_proto::Digest;

use super::{Access, Fetch, Reach, Snapshot, http};
use crate::{
    artifact::parent,
    tree::{IGNORE_FILE, Tree},
};

const DOWNLOADS_AT_A_TIME: usize = 8;
/// The environment variables that a cloud sets in a pod that has an AWS identity.
pub const AWS_IDENTITIES: [&str; 3] =
    ["AWS_ACCESS_KEY_ID", "AWS_WEB_IDENTITY_TOKEN_FILE", "AWS_CONTAINER_CREDENTIALS_FULL_URI"];

/// Gives the library our HTTP client, which uses the Source's certificates and follows no redirect.
#[derive(Debug)]
pub struct Connector(pub reqwest::Client);

impl HttpConnector for Connector {
    fn connect(&self, _: &ClientOptions) -> object_store::Result<HttpClient> {
        Ok(HttpClient::new(self.0.clone()))
    }
}

/// Lets the library retry only once. The hub retries the whole fetch, and reports the failure in the meantime.
pub fn few_retries() -> RetryConfig {
    RetryConfig { max_retries: 1, ..RetryConfig::default() }
}

pub fn s3(source: &S3Source, access: &Access) -> anyhow::Result<impl ObjectStore + use<>> {
    let endpoint = access.url(&source.endpoint).context("endpoint")?;
    let builder = if !access.secret.is_empty() {
        AmazonS3Builder::new()
            .with_access_key_id(access.require("accesskey")?)
            .with_secret_access_key(access.require("secretkey")?)
    } else if access.reach == Reach::Anywhere && AWS_IDENTITIES.iter().any(|name| env::var_os(name).is_some())
    {
        AmazonS3Builder::from_env()
    } else {
        // The library would otherwise ask the node's metadata service.
        AmazonS3Builder::new().with_skip_signature(true)
    };
    let builder =
        builder.with_endpoint(endpoint.as_str().trim_end_matches('/')).with_bucket_name(&source.bucket);
    let builder = builder.with_region(if source.region.is_empty() { "us-east-1" } else { &source.region });
    Ok(builder.with_retry(few_retries()).with_http_connector(Connector(http::client(access)?)).build()?)
}

/// Reduces an error of the library to its cause. The full error quotes URLs, whose query may be a signature, and how
/// long each attempt took.
pub fn explain_bucket_error(error: object_store::Error) -> anyhow::Error {
    let causes = std::iter::successors(Some(&error as &dyn std::error::Error), |error| error.source());
    let cause = causes.last().map(ToString::to_string).unwrap_or_default();
    let code = cause.split_once("<Code>").and_then(|(before, rest)| Some((before, rest.split_once('<')?.0)));
    match code {
        Some((before, code)) => anyhow!("{} {code}", before.split('<').next().unwrap_or_default().trim()),
        None => anyhow!("{}", cause.split('?').next().unwrap_or_default()),
    }
}

pub async fn fetch(fetch: &Fetch, store: impl ObjectStore, prefix: &str) -> anyhow::Result<Snapshot> {
    let mut listing = store.list(Some(&Path::parse(parent(prefix)).context("prefix")?));
    let mut objects = Vec::new();
    let mut seen = 0;
    while let Some(object) =
        listing.try_next().await.map_err(explain_bucket_error).context("cannot list it")?
    {
        seen += 1;
        fetch.limits.check_entries(seen)?;
        if object.location.as_ref().starts_with(prefix) {
            objects.push(object);
        }
    }
    objects.sort_by(|one, other| one.location.cmp(&other.location));
    let names = objects
        .iter()
        .flat_map(|object| [object.location.as_ref(), object.e_tag.as_deref().unwrap_or_default()]);
    let revision = format!("sha256:{}", Digest::of_parts(names.map(str::as_bytes)));
    if let Some(unchanged) = fetch.unchanged(&revision) {
        return Ok(unchanged);
    }
    // Web consoles make an empty object for each folder, and the library drops the slash at the end of its key.
    let keys = objects.iter().map(|object| (object.location.to_string(), ())).collect();
    objects.retain(|object| {
        object.size > 0 || crate::artifact::under(&keys, object.location.as_ref()).next().is_none()
    });

    // The rules come first, so that what they leave out is not downloaded.
    let (rules, mut rest): (Vec<_>, Vec<_>) =
        objects.into_iter().partition(|object| object.location.filename() == Some(IGNORE_FILE));
    let mut tree = Tree::new(fetch.limits)?;
    let mut bytes = 0;
    download(fetch, &store, rules, &mut tree, &mut bytes).await?;
    let rules = tree.ignore_rules(&fetch.spec.ignore)?;
    rest.retain(|object| !rules.ignore(object.location.as_ref()));
    download(fetch, &store, rest, &mut tree, &mut bytes).await?;
    fetch.finish(revision, tree)
}

async fn download(
    fetch: &Fetch,
    store: &impl ObjectStore,
    objects: Vec<ObjectMeta>,
    tree: &mut Tree,
    bytes: &mut u64,
) -> anyhow::Result<()> {
    *bytes = objects.iter().fold(*bytes, |sum, object| sum.saturating_add(object.size));
    fetch.limits.check_download(*bytes)?;
    let get = |object: ObjectMeta| async move {
        let content =
            read(store, &object).await.with_context(|| format!("cannot download {}", object.location))?;
        anyhow::Ok((object.location, content))
    };
    let mut contents = stream::iter(objects).map(get).buffer_unordered(DOWNLOADS_AT_A_TIME);
    while let Some((key, content)) = contents.try_next().await? {
        tree.add(key.as_ref(), &content[..], false)?;
    }
    Ok(())
}

/// Downloads an object, but only if it has not changed since it was listed, so that the revision matches the content.
async fn read(store: &impl ObjectStore, object: &ObjectMeta) -> anyhow::Result<Vec<u8>> {
    let mut content = Vec::new();
    if object.size > 0 {
        let options = GetOptions { if_match: object.e_tag.clone(), ..GetOptions::default() };
        let mut chunks =
            store.get_opts(&object.location, options).await.map_err(explain_bucket_error)?.into_stream();
        while let Some(chunk) = chunks.try_next().await.map_err(explain_bucket_error)? {
            content.extend_from_slice(&chunk);
            anyhow::ensure!(content.len() as u64 <= object.size, "it is larger than the listing says");
        }
    }
    Ok(content)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Limits, block_on, fetch::http::tests::serve};

    #[test]
    fn a_key_that_leaves_the_tree_fails_the_fetch_on_any_page() {
        let page = |key: &str, more: &str| {
            let object = format!(
                "<Contents><Key>{key}</Key><Size>0</Size><LastModified>2020-01-01T00:00:00Z</LastModified></Contents>"
            );
            format!("200 OK\n\n<ListBucketResult>{object}{more}</ListBucketResult>")
        };
        let (url, requests) = serve(vec![
            page("a", "<NextContinuationToken>next</NextContinuationToken>"),
            page("b/../../c", ""),
        ]);
        let fetch = Fetch {
            spec: serde_json::from_value(
                serde_json::json!({"s3": {"endpoint": url.as_str(), "bucket": "b"}}),
            )
            .unwrap(),
            access: Access {
                insecure: true,
                ..crate::fetch::access::tests::with(&[("accesskey", "a"), ("secretkey", "b")])
            },
            files: Default::default(),
            charts: Default::default(),
            trusted_keys: Default::default(),
            previous: None,
            pin: None,
            limits: Limits::default(),
        };
        let error = format!("{:#}", block_on(fetch.run()).unwrap_err());
        assert!(error.contains("illegal character sequence \"..\""), "{error}");
        assert!(requests.join().unwrap()[1].contains("continuation-token=next"));
    }
}
