//! A Source's credentials, and where they may go.

use std::collections::BTreeMap;

use anyhow::{Context, bail, ensure};
use base64::{Engine, prelude::BASE64_STANDARD};
use reqwest::Url;
use serde::Deserialize;

use super::Reach;
use crate::Data;

#[derive(Clone, Default)]
pub struct Access {
    pub secret: Data,
    pub certificates: Data,
    pub insecure: bool,
    pub reach: Reach,
}

pub fn is_same_origin(one: &Url, other: &Url) -> bool {
    let origin = |url: &Url| {
        let port = url.port_or_known_default().unwrap_or(22);
        (url.scheme().to_owned(), url.host_str().map(str::to_lowercase), port)
    };
    origin(one) == origin(other)
}

impl Access {
    /// Reads a key of the Secret as text, without the line break that an editor or `echo` puts at the end.
    pub fn text(&self, key: &str) -> Option<String> {
        let text = String::from_utf8_lossy(self.secret.get(key)?);
        Some(text.trim_start_matches('\u{feff}').trim_end_matches(['\r', '\n']).to_owned())
            .filter(|text| !text.is_empty())
    }

    pub(super) fn require(&self, key: &str) -> anyhow::Result<String> {
        self.text(key).with_context(|| format!("the Secret of secretRef has no key {key}"))
    }

    pub(super) fn authority(&self) -> Option<&[u8]> {
        let found =
            self.certificates.get("ca.crt").or(self.secret.get("ca.crt")).or(self.secret.get("caFile"));
        found.map(Vec::as_slice)
    }

    /// The client certificate and its key, in PEM.
    pub(super) fn client_identity(&self) -> anyhow::Result<Option<Vec<u8>>> {
        match (self.certificates.get("tls.crt"), self.certificates.get("tls.key")) {
            (Some(certificate), Some(key)) => Ok(Some([&certificate[..], b"\n", key].concat())),
            (None, None) => Ok(None),
            _ => bail!("the Secret of certSecretRef needs both tls.crt and tls.key, or neither"),
        }
    }

    /// The value of the `Authorization` header, if the Secret has a token or a login.
    pub(super) fn authorization(&self) -> anyhow::Result<Option<String>> {
        let header = match (self.text("bearerToken"), self.text("username"), self.text("password")) {
            (Some(token), ..) => format!("Bearer {token}"),
            (_, None, None) => return Ok(None),
            _ => basic(&self.require("username")?, &self.require("password")?),
        };
        ensure!(!header.contains(char::is_control), "bearerToken has a line break in it");
        Ok(Some(header))
    }

    /// The value of the `Authorization` header for a repository in a registry. If `.dockerconfigjson` has several
    /// logins for the host, the one whose path is the longest prefix of the repository wins, as for the kubelet.
    pub(super) fn registry_authorization(
        &self,
        host: &str,
        repository: &str,
    ) -> anyhow::Result<Option<String>> {
        #[derive(Deserialize)]
        struct Config {
            auths: BTreeMap<String, Login>,
        }
        #[derive(Default, Deserialize)]
        #[serde(default)]
        struct Login {
            username: String,
            password: String,
            auth: String,
        }
        let Some(json) = self.text(".dockerconfigjson") else { return self.authorization() };
        let config: Config =
            serde_json::from_str(&json).ok().context(".dockerconfigjson is not Docker's JSON")?;
        let fitting = config.auths.iter().filter_map(|(name, login)| {
            let mut parts = name.rsplit("://").next()?.split('/').filter(|part| !part.is_empty()).peekable();
            parts.next().filter(|name| registry_host(name) == host)?;
            // The version of the registry's API is no part of a repository's name.
            parts.next_if(|part| ["v1", "v2"].contains(part));
            let path = Vec::from_iter(parts);
            let is_above = repository.split('/').take(path.len()).eq(path.iter().copied());
            Some(((is_above, path.len()), login))
        });
        let fitting = Vec::from_iter(fitting);
        // Docker itself ignores the path, which is safe if the host has only one login.
        let best = fitting.iter().filter(|((is_above, _), _)| *is_above || fitting.len() == 1);
        let (_, login) = best
            .max_by_key(|(rank, _)| rank)
            .with_context(|| format!(".dockerconfigjson has no login for {host}/{repository}"))?;
        Ok(Some(if login.auth.is_empty() {
            basic(&login.username, &login.password)
        } else {
            format!("Basic {}", login.auth)
        }))
    }

    /// Parses a URL, and checks that the Source may use it. The error does not repeat the text, which may have a
    /// password in it.
    pub(super) fn url(&self, text: &str) -> anyhow::Result<Url> {
        let url = Url::parse(text).context("the URL is malformed")?;
        let has_login = url.password().is_some() || url.scheme() != "ssh" && !url.username().is_empty();
        ensure!(!has_login, "the URL has credentials in it; put them into the Secret of secretRef");
        ensure!(url.host_str().is_some_and(|host| !host.starts_with('-')), "the URL names no host");
        // Only an IP address is checked here. A host name is checked when it is resolved.
        if let Some(address) = url.host_str().and_then(|host| host.trim_matches(['[', ']']).parse().ok()) {
            self.reach.check(address)?;
        }
        match url.scheme() {
            "http" => ensure!(self.insecure, "{url} is plain HTTP, which needs insecure: true"),
            "https" | "ssh" | "oci" => {}
            other => bail!("a URL cannot start with {other}:"),
        }
        Ok(url)
    }

    /// Returns the access for another origin. That gets no credentials, but its certificate may be from the same CA.
    pub(super) fn anonymous(&self) -> Self {
        let authority = self.authority().map(|pem| ("ca.crt".to_owned(), pem.to_vec()));
        Self {
            secret: Data::default(),
            certificates: Data::new(authority.into_iter().collect()),
            insecure: self.insecure,
            reach: self.reach.clone(),
        }
    }
}

fn basic(username: &str, password: &str) -> String {
    format!("Basic {}", BASE64_STANDARD.encode(format!("{username}:{password}")))
}

/// Returns the host that serves a registry. Docker Hub goes by other names than that of its server.
pub fn registry_host(name: &str) -> &str {
    if matches!(name, "docker.io" | "index.docker.io") { "registry-1.docker.io" } else { name }
}

#[cfg(test)]
pub mod tests {
    use super::*;

    pub fn with(keys: &[(&str, &str)]) -> Access {
        let secret =
            Data::new(keys.iter().map(|(key, value)| (key.to_string(), value.as_bytes().into())).collect());
        Access { secret, ..Access::default() }
    }

    #[test]
    fn a_url_with_a_password_or_another_scheme_is_refused_and_not_repeated() {
        for url in [
            "https://me:hunter2@a.test/",
            "https://hunter2@a.test",
            "ssh://git:hunter2@a.test",
            "ssh://-oX/y",
            "file:///etc",
            "ext::sh",
            "http://a.test",
        ] {
            assert!(
                Access::default().url(url).is_err_and(|error| !format!("{error:#}").contains("hunter2")),
                "{url}"
            );
        }
        let url = |text| Access::default().url(text).unwrap();
        assert!(is_same_origin(&url("ssh://git@A.test/x"), &url("ssh://a.test:22/y")));
        assert!(!is_same_origin(&url("https://a.test"), &url("https://a.test:8443")));
    }

    #[test]
    fn a_login_is_read_as_people_save_it_and_only_for_its_own_registry() {
        assert_eq!(
            with(&[("username", "a\n"), ("password", "b\r\n")]).authorization().unwrap().unwrap(),
            "Basic YTpi"
        );
        assert!(
            with(&[("username", "a")]).authorization().unwrap_err().to_string().contains("no key password")
        );
        let docker =
            with(&[(".dockerconfigjson", r#"{"auths": {"https://index.docker.io/v1/": {"auth": "YTpi"}}}"#)]);
        assert_eq!(
            docker.registry_authorization(registry_host("docker.io"), "a").unwrap().unwrap(),
            "Basic YTpi"
        );
        assert!(docker.registry_authorization("ghcr.io", "a").is_err());
    }

    #[test]
    fn the_login_with_the_longest_fitting_path_counts() {
        let auths = r#"{"auths": {"r.test": {"auth": "all"}, "r.test/te": {"auth": "te"}, "r.test/team/": {"auth": "team"}}}"#;
        let login = |name| {
            with(&[(".dockerconfigjson", auths)]).registry_authorization("r.test", name).unwrap().unwrap()
        };
        assert_eq!([login("team/c"), login("teams/c")], ["Basic team", "Basic all"]);
    }
}
