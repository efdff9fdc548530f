//! HTTP requests for one origin. The origin's credentials, a client certificate included, are never sent along a
//! redirect to another origin.

use std::{
    fs::File,
    io::{Seek, Write},
    time::Duration,
};

use anyhow::{Context, bail, ensure};
use aws_lc_rs::digest::{Context as Hasher, SHA256};
use reqwest::{Certificate, Client, Identity, Method, Response, Url, header, redirect::Policy};
use spokesync_proto::Digest;

use super::{
    Reach,
    access::{Access, is_same_origin},
};
use crate::Limits;

const MAX_REDIRECTS: usize = 8;

pub struct Http {
    origin: Url,
    access: Access,
    client: Client,
    pub authorization: Option<String>,
}

/// Builds an HTTP client that follows no redirect.
pub fn client(access: &Access) -> anyhow::Result<Client> {
    let mut builder = Client::builder()
        .redirect(Policy::none())
        .user_agent("spokesync")
        .connect_timeout(Duration::from_secs(15));
    if access.reach != Reach::Anywhere {
        builder = builder.dns_resolver(access.reach.clone());
    }
    if let Some(pem) = access.authority() {
        let roots = Certificate::from_pem_bundle(pem).ok().filter(|roots| !roots.is_empty());
        builder = builder.tls_certs_merge(roots.context("ca.crt has no certificate in PEM")?);
    }
    if let Some(pem) = access.client_identity()? {
        builder = builder.identity(Identity::from_pem(&pem).context("tls.crt and tls.key cannot be read")?);
    }
    Ok(builder.build()?)
}

/// The URL as messages show it: without its query, which may be a signature.
fn shown(url: &Url) -> &str {
    url.as_str().split('?').next().unwrap_or_default()
}

impl Http {
    pub fn new(origin: &Url, access: &Access) -> anyhow::Result<Self> {
        Ok(Self {
            origin: origin.clone(),
            access: access.clone(),
            client: client(access)?,
            authorization: None,
        })
    }

    pub async fn send(
        &self,
        method: Method,
        url: &Url,
        headers: &[(header::HeaderName, &str)],
    ) -> anyhow::Result<Response> {
        let mut url = url.clone();
        for _ in 0..MAX_REDIRECTS {
            self.access.url(url.as_str())?;
            let is_at_origin = is_same_origin(&url, &self.origin);
            let client = if is_at_origin { self.client.clone() } else { client(&self.access.anonymous())? };
            let mut request = client.request(method.clone(), url.clone());
            for (name, value) in headers {
                request = request.header(name.clone(), *value);
            }
            if is_at_origin && let Some(value) = self.authorization.as_deref() {
                request = request.header(header::AUTHORIZATION, value);
            }
            let response = request
                .send()
                .await
                .map_err(reqwest::Error::without_url)
                .with_context(|| format!("cannot reach {}", shown(&url)))?;
            if response.status().is_redirection()
                && let Some(location) = header_of(&response, header::LOCATION.as_str())
            {
                url = url.join(location).context("a redirect is malformed")?;
            } else {
                return Ok(response);
            }
        }
        bail!("{} redirects more than {MAX_REDIRECTS} times", shown(&url))
    }
}

pub fn header_of<'a>(response: &'a Response, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

pub fn successful(response: Response) -> anyhow::Result<Response> {
    ensure!(response.status().is_success(), "{} answers {}", shown(response.url()), response.status());
    Ok(response)
}

/// Downloads the body into an unnamed temporary file. Returns the file and its SHA-256.
pub async fn download(response: Response, limits: &Limits) -> anyhow::Result<(File, Digest)> {
    let mut response = successful(response)?;
    let mut file = tempfile::tempfile()?;
    let mut hasher = Hasher::new(&SHA256);
    let mut bytes = 0;
    limits.check_download(response.content_length().unwrap_or(0))?;
    while let Some(chunk) = response.chunk().await.map_err(reqwest::Error::without_url)? {
        bytes += chunk.len() as u64;
        limits.check_download(bytes)?;
        hasher.update(&chunk);
        file.write_all(&chunk)?;
    }
    file.rewind()?;
    Ok((file, Digest::from_wire(hasher.finish().as_ref()).unwrap_or_default()))
}

/// Parses a small JSON body. Returns the value and the body's SHA-256.
pub async fn json<T: serde::de::DeserializeOwned>(response: Response) -> anyhow::Result<(T, Digest)> {
    let place = shown(response.url()).to_owned();
    let (file, digest) = download(response, &Limits { download_bytes: 4 << 20, ..Limits::default() }).await?;
    let value = serde_json::from_reader(std::io::BufReader::new(file)).ok();
    Ok((value.with_context(|| format!("the answer of {place} is not the JSON that was expected"))?, digest))
}

#[cfg(test)]
pub mod tests {
    use std::{
        io::{BufRead, BufReader},
        net::TcpListener,
        thread::{JoinHandle, spawn},
    };

    use super::*;
    use crate::block_on;

    /// Starts a server that gives these answers in turn, with `SELF` in a header replaced by the server's URL. Its
    /// thread returns the requests.
    pub fn serve(answers: Vec<String>) -> (Url, JoinHandle<Vec<String>>) {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = Url::parse(&format!("http://{}", listener.local_addr().unwrap())).unwrap();
        let own_url = url.to_string();
        let exchange = move |answer: String| {
            let (mut socket, _) = listener.accept().unwrap();
            let lines =
                BufReader::new(&socket).lines().map(Result::unwrap).take_while(|line| !line.is_empty());
            let request = Vec::from_iter(lines).join("\n");
            let (head, body) = answer.split_once("\n\n").unwrap_or((&answer, ""));
            let _ = write!(
                socket,
                "HTTP/1.0 {}\r\n\r\n{body}",
                head.replace("SELF", &own_url).replace('\n', "\r\n")
            );
            request
        };
        (url, spawn(move || answers.into_iter().map(exchange).collect()))
    }

    #[test]
    fn credentials_follow_a_redirect_only_within_the_origin_and_a_download_has_a_limit() {
        let (other, at_other) = serve(vec![format!("200 OK\n\n{}", "x".repeat(2 << 20))]);
        let (own, at_own) =
            serve(vec!["302 Found\nLocation: /moved".into(), format!("302 Found\nLocation: {other}")]);
        let mut http = Http::new(&own, &Access { insecure: true, ..Access::default() }).unwrap();
        http.authorization = Some("Bearer key".into());
        let limits = Limits { download_bytes: 1 << 20, ..Limits::default() };
        let result = block_on(async { download(http.send(Method::GET, &own, &[]).await?, &limits).await });
        assert!(result.unwrap_err().to_string().contains("larger than the 1 MiB"));
        assert!(at_own.join().unwrap().iter().all(|request| request.contains("Bearer key")));
        assert!(!at_other.join().unwrap()[0].contains("Bearer"));
    }
}
