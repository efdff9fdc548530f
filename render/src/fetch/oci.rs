//! Pulls from an OCI registry. This does not use a client library, as those take no client certificate, and read
//! manifests of any size.

use std::{fs::File, io::Read};

use anyhow::{Context, ensure};
use reqwest::{Method, Response, StatusCode, Url, header};
use serde::Deserialize;
use serde_json::Value;
use spokesync_api::OciSource;

use super::{
    Fetch, Snapshot,
    access::{Access, registry_host},
    cosign,
    http::{self, Http, header_of},
};
use crate::{Limits, Range, tree::Tree};

const MANIFESTS: &str =
    "application/vnd.oci.image.manifest.v1+json, application/vnd.docker.distribution.manifest.v2+json";

const MANIFESTS_AND_INDEXES: &str = "application/vnd.oci.image.manifest.v1+json, \
    application/vnd.docker.distribution.manifest.v2+json, application/vnd.oci.image.index.v1+json";
const MAX_SMALL_BLOB_BYTES: u64 = 4 << 20;

pub struct Repository {
    /// The repository's URL in the registry's API. It ends with a slash.
    url: Url,
    name: String,
    access: Access,
    http: Http,
    login: Option<String>,
}

pub async fn fetch(fetch: &Fetch, source: &OciSource) -> anyhow::Result<Snapshot> {
    let mut repository = Repository::new(&source.url, &fetch.access)?;
    let wanted = source.r#ref.clone().unwrap_or_default();
    let revision = match &fetch.pin {
        Some(pin) => pin.clone(),
        None if !wanted.digest.is_empty() => wanted.digest,
        None => {
            let tag = match (wanted.semver.as_str(), wanted.tag.as_str()) {
                ("", "") => "latest".into(),
                ("", tag) => tag.into(),
                (range, _) => repository.highest_tag(range, &fetch.limits).await?,
            };
            format!("{tag}@{}", repository.digest_of(&tag).await?)
        }
    };
    if let Some(unchanged) = fetch.unchanged(&revision) {
        return Ok(unchanged);
    }
    let digest = revision.rsplit('@').next().unwrap_or_default();
    let mut signatures = Vec::new();
    if let Some(keys) = &fetch.trusted_keys {
        signatures.push(cosign::verify(&mut repository, digest, format!("artifact {revision}"), keys).await?);
    }
    let (layer, media_type) = repository.layer(digest, &source.media_type, &fetch.limits).await?;
    let mut tree = Tree::new(fetch.limits)?;
    tokio::task::block_in_place(|| tree.unpack("", layer, false))?;
    let is_a_chart = media_type == super::charts::CHART_LAYER;
    Ok(Snapshot { is_a_chart, signatures, ..fetch.finish(revision, tree)? })
}

/// The path of a manifest, a blob or a list of referrers, below the repository's URL.
fn path(kind: &str, reference: &str) -> anyhow::Result<String> {
    ensure!(is_plain(reference, ":"), "a digest is malformed");
    Ok(format!("{kind}/{reference}"))
}

fn is_plain(word: &str, more: &str) -> bool {
    word.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_')
        && word.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c) || more.contains(c))
}

impl Repository {
    pub fn new(url: &str, access: &Access) -> anyhow::Result<Self> {
        let given = access.url(url)?;
        let host = registry_host(given.authority());
        let name = given.path().trim_matches('/');
        ensure!(
            name.split('/').all(|part| is_plain(part, "")),
            "{url} does not name a repository; a tag goes into ref"
        );
        let url =
            Url::parse(&format!("{}://{host}/v2/{name}/", if access.insecure { "http" } else { "https" }))?;
        let http = Http::new(&url, access)?;
        let login = access.registry_authorization(host, name)?;
        Ok(Self { url, name: name.into(), access: access.clone(), http, login })
    }

    async fn send(&mut self, method: Method, path: &str) -> anyhow::Result<Response> {
        http::successful(self.ask(method, path, MANIFESTS).await?)
    }

    async fn ask(&mut self, method: Method, path: &str, accept: &str) -> anyhow::Result<Response> {
        let url = self.url.join(path)?;
        let headers = [(header::ACCEPT, accept)];
        let response = self.http.send(method.clone(), &url, &headers).await?;
        // A server that the registry has redirected to must not get the registry's login by asking for it.
        let is_challenge =
            response.status() == StatusCode::UNAUTHORIZED && response.url().origin() == self.url.origin();
        if is_challenge && let Some(challenge) = header_of(&response, "www-authenticate") {
            self.http.authorization = self.answer(challenge).await?;
            return self.http.send(method, &url, &headers).await;
        }
        Ok(response)
    }

    /// Reads a manifest, an index or a list of referrers. Returns null if the registry does not have it.
    pub async fn document(&mut self, kind: &str, reference: &str) -> anyhow::Result<Value> {
        let response = self.ask(Method::GET, &path(kind, reference)?, MANIFESTS_AND_INDEXES).await?;
        // Registries without the referrers API refuse it in several ways.
        let is_refused = kind == "referrers" && response.status().is_client_error();
        if is_refused || response.status() == StatusCode::NOT_FOUND {
            return Ok(Value::Null);
        }
        Ok(http::json(response).await?.0)
    }

    pub async fn small_blob(&mut self, digest: &str) -> anyhow::Result<Vec<u8>> {
        let limits = Limits { download_bytes: MAX_SMALL_BLOB_BYTES, ..Limits::default() };
        let mut bytes = Vec::new();
        self.blob(digest, &limits).await?.read_to_end(&mut bytes)?;
        Ok(bytes)
    }

    async fn blob(&mut self, digest: &str, limits: &Limits) -> anyhow::Result<File> {
        let (file, actual) =
            http::download(self.send(Method::GET, &path("blobs", digest)?).await?, limits).await?;
        ensure!(digest == format!("sha256:{actual}"), "the layer does not have the digest {digest}");
        Ok(file)
    }

    /// Answers a `WWW-Authenticate` challenge, and returns the value for the `Authorization` header. As the protocol
    /// requires, the login goes to the token service that the registry itself names.
    async fn answer(&self, challenge: &str) -> anyhow::Result<Option<String>> {
        #[derive(Deserialize)]
        struct Grant {
            token: Option<String>,
            access_token: Option<String>,
        }
        let challenges =
            http_auth::parse_challenges(challenge).ok().context("the registry's challenge is malformed")?;
        let Some(bearer) =
            challenges.iter().find(|challenge| challenge.scheme.eq_ignore_ascii_case("bearer"))
        else {
            return Ok(self.login.clone());
        };
        let parameter = |name: &str| {
            bearer.params.iter().find(|(key, _)| *key == name).map(|(_, value)| value.to_unescaped())
        };
        let mut realm =
            self.access.url(&parameter("realm").context("the registry names no token service")?)?;
        if let Some(service) = parameter("service") {
            realm.query_pairs_mut().append_pair("service", &service);
        }
        realm.query_pairs_mut().append_pair("scope", &format!("repository:{}:pull", self.name));
        let mut service = Http::new(&realm, &self.access)?;
        service.authorization = self.login.clone();
        let (grant, _): (Grant, _) = http::json(service.send(Method::GET, &realm, &[]).await?).await?;
        Ok(Some(format!(
            "Bearer {}",
            grant.token.or(grant.access_token).context("the token service gives no token")?
        )))
    }

    /// Returns the highest tag in `range`, and its digest. An exact version is first asked for directly, as a registry
    /// need not allow listing its tags.
    pub async fn find(&mut self, range: &str, limits: &Limits) -> anyhow::Result<(String, String)> {
        let version = range.trim().trim_start_matches('=').trim();
        let mut refusal = None;
        if semver::Version::parse(version.trim_start_matches('v')).is_ok() {
            match self.digest_of(version).await {
                Ok(digest) => return Ok((version.into(), digest)),
                // The tag may be spelt otherwise, as with a `v`.
                Err(error) => refusal = Some(error),
            }
        }
        let tag = self.highest_tag(range, limits).await.map_err(|error| match refusal {
            Some(refusal) => anyhow::anyhow!("{refusal:#}; and {error:#}"),
            None => error,
        })?;
        self.digest_of(&tag).await.map(|digest| (tag, digest))
    }

    pub async fn highest_tag(&mut self, range: &str, limits: &Limits) -> anyhow::Result<String> {
        #[derive(Deserialize)]
        struct Page {
            tags: Option<Vec<String>>,
        }
        let parsed = range.parse::<Range>()?;
        let mut tags: Vec<String> = Vec::new();
        let mut next = Some("tags/list?n=1000".to_owned());
        while let Some(path) = next {
            let response = self.send(Method::GET, &path).await?;
            next = header_of(&response, "link")
                .and_then(|link| Some(link.split_once('<')?.1.split_once('>')?.0.into()));
            tags.extend(http::json::<Page>(response).await?.0.tags.unwrap_or_default());
            limits.check_entries(tags.len())?;
        }
        parsed
            .highest_tag(tags, |tag| tag.replace('_', "+"))
            .with_context(|| format!("{} has no tag in the range {range:?}", self.name))
    }

    pub async fn digest_of(&mut self, tag: &str) -> anyhow::Result<String> {
        let tag = tag.replace('+', "_");
        let path = format!("manifests/{tag}");
        ensure!(is_plain(&tag, ""), "{tag:?} is not a tag");
        match header_of(&self.send(Method::HEAD, &path).await?, "docker-content-digest") {
            Some(digest) => Ok(digest.into()),
            None => Ok(format!(
                "sha256:{}",
                http::json::<serde::de::IgnoredAny>(self.send(Method::GET, &path).await?).await?.1
            )),
        }
    }

    /// Downloads the manifest's first layer of this media type, or of any type if `media_type` is empty. Returns the
    /// layer and its media type.
    pub async fn layer(
        &mut self,
        manifest: &str,
        media_type: &str,
        limits: &Limits,
    ) -> anyhow::Result<(File, String)> {
        #[derive(Deserialize)]
        struct Manifest {
            layers: Vec<Layer>,
        }
        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct Layer {
            media_type: String,
            digest: String,
        }
        let (Manifest { layers }, digest) =
            http::json(self.send(Method::GET, &path("manifests", manifest)?).await?).await?;
        ensure!(manifest == format!("sha256:{digest}"), "the manifest does not have the digest {manifest}");
        let layer = layers.iter().find(|layer| media_type.is_empty() || layer.media_type == media_type);
        let layer = layer.with_context(|| format!("the manifest has no layer of type {media_type:?}"))?;
        Ok((self.blob(&layer.digest, limits).await?, layer.media_type.clone()))
    }
}

#[cfg(test)]
mod tests {
    use spokesync_proto::Digest;

    use super::*;
    use crate::{
        block_on,
        fetch::{access::tests::with, http::tests::serve},
    };

    fn repository(answers: &[&str]) -> (Repository, std::thread::JoinHandle<Vec<String>>) {
        let (url, requests) = serve(answers.iter().map(|answer| answer.to_string()).collect());
        let access = Access { insecure: true, ..with(&[("username", "a"), ("password", "b")]) };
        (Repository::new(&format!("oci://{}/shop/web", url.authority()), &access).unwrap(), requests)
    }

    #[test]
    fn a_login_is_traded_for_a_token_and_tags_are_read_in_pages() {
        let (mut repository, requests) = repository(&[
            "401 Unauthorized\nWWW-Authenticate: Bearer realm=\"SELFtoken\",service=\"a,b\"",
            "200 OK\n\n{\"token\": \"t\"}",
            "200 OK\nLink: </v2/shop/web/tags/list?last=1>; rel=\"next\"\n\n{\"tags\": [\"1.0.0\"]}",
            "200 OK\n\n{\"tags\": [\"1.1.0_7\", \"2.0.0\"]}",
        ]);
        assert_eq!(block_on(repository.highest_tag("1.x", &Limits::default())).unwrap(), "1.1.0_7");
        let requests = requests.join().unwrap();
        assert!(
            requests[1].contains("service=a%2Cb&scope=repository%3Ashop%2Fweb%3Apull")
                && requests[1].contains("Basic YTpi")
        );
        assert!(requests[3].contains("last=1") && requests[3].contains("Bearer t"));
    }

    #[test]
    fn content_that_does_not_have_its_digest_is_refused() {
        let manifest =
            format!(r#"{{"layers": [{{"mediaType": "x", "digest": "sha256:{}"}}]}}"#, Digest::of("real"));
        let answer = format!("200 OK\n\n{manifest}");
        let digest = format!("sha256:{}", Digest::of(&manifest));
        let (mut repository, _) = repository(&[&format!("{answer} "), &answer, "200 OK\n\nforged"]);
        for culprit in ["the manifest does not", "the layer does not"] {
            assert!(
                block_on(repository.layer(&digest, "", &Limits::default()))
                    .unwrap_err()
                    .to_string()
                    .contains(culprit)
            );
        }
    }
}
