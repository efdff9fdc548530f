//! A kubeconfig that someone else has written. It is not trusted, so it is refused if it names a program or a file.

use std::net::SocketAddr;

use anyhow::{Context, anyhow, ensure};
use kube::config::{Config, KubeConfigOptions, Kubeconfig};

use crate::{Kube, kubeconfig::first_line};

pub struct ForeignConfig(Config);

impl ForeignConfig {
    pub async fn parse(text: &str) -> anyhow::Result<Self> {
        // The library's error is dropped, because it quotes the kubeconfig.
        let kubeconfig = Kubeconfig::from_yaml(text).ok().context("it is not a kubeconfig")?;
        let users = kubeconfig.auth_infos.iter().flat_map(|named| &named.auth_info).flat_map(|user| {
            [
                ("exec", user.exec.is_some()),
                ("auth-provider", user.auth_provider.is_some()),
                ("tokenFile", user.token_file.is_some()),
                ("client-certificate", user.client_certificate.is_some()),
                ("client-key", user.client_key.is_some()),
            ]
        });
        let clusters = kubeconfig.clusters.iter().flat_map(|named| &named.cluster).flat_map(|cluster| {
            [
                ("certificate-authority", cluster.certificate_authority.is_some()),
                ("proxy-url", cluster.proxy_url.is_some()),
                ("insecure-skip-tls-verify", cluster.insecure_skip_tls_verify == Some(true)),
            ]
        });
        for (field, is_there) in users.chain(clusters) {
            ensure!(
                !is_there,
                "it has {field}, which is refused; it must hold its certificates or token itself"
            );
        }
        let config = Config::from_custom_kubeconfig(kubeconfig, &KubeConfigOptions::default()).await;
        let config = config.map_err(|error| anyhow!(first_line(&error.into())))?;
        ensure!(config.cluster_url.scheme_str() == Some("https"), "its server is not https://");
        Ok(Self(config))
    }

    /// The host and port of its API server.
    pub fn server(&self) -> (&str, u16) {
        let url = &self.0.cluster_url;
        (url.host().unwrap_or_default().trim_matches(['[', ']']), url.port_u16().unwrap_or(443))
    }

    /// Makes a client. If `address` is given, the client connects to it, whatever the server's name resolves to by
    /// then.
    pub fn connect(mut self, address: Option<SocketAddr>) -> anyhow::Result<Kube> {
        if let Some(address) = address {
            self.0.tls_server_name = self.0.tls_server_name.take().or(Some(self.server().0.into()));
            self.0.cluster_url = format!("https://{address}{}", self.0.cluster_url.path()).parse()?;
        }
        Kube::new(self.0)
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    fn refusal(cluster: &str, user: &str) -> Option<String> {
        let text = format!(
            "{{current-context: a, contexts: [{{name: a, context: {{cluster: a, user: a}}}}],
              clusters: [{{name: a, cluster: {{{cluster}}}}}], users: [{{name: a, user: {{{user}}}}}]}}"
        );
        ForeignConfig::parse(&text).now_or_never().unwrap().err().map(|error| error.to_string())
    }

    #[test]
    fn programs_files_proxies_and_unverified_servers_are_refused() {
        const SERVER: &str = "server: 'https://a.test'";
        assert_eq!(refusal(SERVER, "token: t"), None);
        for user in [
            "exec: {command: sh}",
            "auth-provider: {name: gcp}",
            "tokenFile: /t",
            "client-certificate: /c",
            "client-key: /k",
        ] {
            assert!(refusal(SERVER, user).unwrap().contains(user.split(':').next().unwrap()), "{user}");
        }
        for cluster in
            ["certificate-authority: /c", "proxy-url: 'http://p.test'", "insecure-skip-tls-verify: true"]
        {
            assert!(
                refusal(&format!("{SERVER}, {cluster}"), "").unwrap().contains("is refused"),
                "{cluster}"
            );
        }
        assert!(refusal("server: 'http://a.test'", "").unwrap().contains("not https"));
        assert_eq!(refusal(SERVER, "token: [hunter2").unwrap(), "it is not a kubeconfig");
    }
}
