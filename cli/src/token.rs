use std::{env, fmt, time::Duration};

use anyhow::{Context, ensure};
use jiff::Timestamp;
use serde::Serialize;
use spokesync_api::{
    WorkloadCluster,
    names::{ClusterName, is_label_key, is_label_value, label},
};
use spokesync_hub::{
    charts::split_image,
    join::{Grant, MAX_USES, TokenRecord, create_token, list_tokens, token_id},
};
use spokesync_proto::{HubAddress, Token};
use spokesync_runtime::{Kube, KubeArgs, Name, ResourceType, SYSTEM_NAMESPACE};

use crate::{
    names::unknown,
    output::{self, Output},
};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Create a token and print it. It cannot be shown again
    #[command(
        after_help = "Example:\n  spokesync token create --cluster oslo --label env=prod --hub hub.example.com:7443"
    )]
    Create(Create),
    /// List the tokens that have been created
    List(Output),
    /// Revoke tokens. Clusters that have joined with them stay joined
    Revoke {
        /// An ID from `token list`, or the token itself
        #[arg(required = true, value_name = "ID")]
        ids: Vec<String>,
    },
}

impl Command {
    pub async fn run(self, args: &KubeArgs) -> anyhow::Result<()> {
        let kube = &args.connect().await?;
        let namespace = &args.namespace;
        match self {
            Self::Create(create) => create.run(kube, namespace).await,
            Self::List(output) => {
                let mut tokens = list_tokens(kube, namespace).await?;
                tokens.sort_by_key(|token| token.grant.expires);
                output.print(&Listing(tokens))
            }
            Self::Revoke { ids } => revoke(kube, namespace, &ids).await,
        }
    }
}

#[derive(Serialize)]
struct Listing(Vec<TokenRecord>);

impl fmt::Display for Listing {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let cells = |TokenRecord { id, grant, used, retired, .. }: &TokenRecord| {
            let state = if *used >= grant.uses as usize {
                "UsedUp"
            } else if *retired || grant.expires <= Timestamp::now() {
                "Expired"
            } else {
                "Usable"
            };
            let cluster = grant.cluster.as_ref().map_or("<any>", ClusterName::as_str);
            let cluster = format!("{cluster}{}", if grant.replace { " (replace)" } else { "" });
            let uses = format!("{used}/{}", grant.uses);
            let expires = format!("{:.0}", grant.expires);
            [id.clone(), state.into(), cluster, uses, expires, output::labels(&grant.labels)]
        };
        f.write_str(&output::table(
            ["ID", "STATE", "CLUSTER", "USES", "EXPIRES", "LABELS"],
            self.0.iter().map(cells),
        ))
    }
}

async fn revoke(kube: &Kube, namespace: &str, words: &[String]) -> anyhow::Result<()> {
    let tokens = list_tokens(kube, namespace).await?;
    let find = |word: &String| {
        // The word is cut short, so that a mistyped token is not repeated in the error.
        let id = word.parse::<Token>().map_or_else(|_| format!("{word:.16}"), |token| token_id(&token));
        let found = tokens.iter().find(|token| token.id == id);
        found.ok_or_else(|| unknown("token", &id, tokens.iter().map(|token| &token.id)))
    };
    for token in words.iter().map(find).collect::<Result<Vec<_>, _>>()? {
        token.revoke(kube).await.with_context(|| format!("cannot revoke {}", token.id))?;
        eprintln!("Revoked {}.", token.id);
    }
    Ok(())
}

#[derive(Debug, clap::Args)]
pub struct Create {
    /// The only cluster name that the token can claim [default: any name that is not in use]
    #[arg(long, env = "SPOKESYNC_CLUSTER", value_name = "NAME")]
    cluster: Option<ClusterName>,
    /// Move the name in --cluster from the cluster that has it to a new cluster, keeping its WorkloadCluster
    #[arg(long, env = "SPOKESYNC_REPLACE", requires = "cluster")]
    replace: bool,
    /// A label for the new WorkloadCluster. May be repeated, or list several with commas
    #[arg(long = "label", env = "SPOKESYNC_LABEL", value_name = "KEY=VALUE", value_delimiter = ',', value_parser = parse_label)]
    labels: Vec<(String, String)>,
    /// How long the token is valid
    #[arg(long, env = "SPOKESYNC_TTL", default_value = "24h", value_name = "DURATION", value_parser = humantime::parse_duration)]
    ttl: Duration,
    /// How many joins the token allows
    #[arg(long, env = "SPOKESYNC_USES", default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..=i64::from(MAX_USES)))]
    uses: u32,
    /// Where agents reach the hub. If given, the command that installs an agent is also printed, on stderr
    #[arg(long, env = "SPOKESYNC_HUB", value_name = "HOST:PORT", value_delimiter = ',')]
    hub: Vec<HubAddress>,
    /// The agent's chart, for the install command that --hub prints [default: the one that is built in]
    #[arg(long, env = "SPOKESYNC_CHART")]
    chart: Option<String>,
    /// The image that you pushed, for the install command that --hub prints
    #[arg(long, env = "SPOKESYNC_IMAGE", value_name = "REPOSITORY[:TAG]")]
    image: Option<String>,
}

fn parse_label(text: &str) -> anyhow::Result<(String, String)> {
    let (key, value) = text.split_once('=').context("a label is written KEY=VALUE")?;
    ensure!(is_label_key(key), "{key:?} is not a Kubernetes label key");
    ensure!(is_label_value(value), "{value:?} is not a Kubernetes label value");
    ensure!(key != label::CLUSTER_NAME, "the hub sets {key} itself");
    Ok((key.into(), value.into()))
}

impl Create {
    async fn run(self, kube: &Kube, namespace: &str) -> anyhow::Result<()> {
        ensure!(!self.ttl.is_zero(), "--ttl must be more than zero");
        let expires = Timestamp::now()
            .checked_add(self.ttl)
            .ok()
            .context("--ttl would end after the year 9999; give a shorter one")?;
        self.name_idle_flags(kube).await;
        let cluster = self.cluster.clone();
        let labels = self.labels.iter().cloned().collect();
        let grant = Grant { cluster, replace: self.replace, labels, expires, uses: self.uses };
        let token = create_token(kube, namespace, grant).await?.reveal();
        output::print(&format!("{token}\n")).context("cannot print the token")?;
        if !self.hub.is_empty() {
            let naming = if self.cluster.is_some() { "" } else { ", with its name for NAME" };
            eprintln!("\nRun this against the cluster{naming}:\n\n{}", self.install_line(&token)?);
        }
        Ok(())
    }

    async fn name_idle_flags(&self, kube: &Kube) {
        for (flag, is_given) in [("--chart", self.chart.is_some()), ("--image", self.image.is_some())] {
            if is_given && self.hub.is_empty() {
                output::no_effect(flag, "only --hub has the command printed that installs an agent");
            }
        }
        if self.labels.is_empty() {
            return;
        }
        let Some(name) = self.cluster.as_ref() else { return };
        if let Ok(Some(_)) =
            kube.get(&ResourceType::of::<WorkloadCluster>(), &Name::global(name.as_str())).await
        {
            let reason = format!(
                "WorkloadCluster {name} exists; change its labels with `kubectl label workloadcluster {name}`"
            );
            output::no_effect("--label", &reason);
        }
    }

    fn install_line(&self, token: &str) -> anyhow::Result<String> {
        let (repository, tag) = self.image.as_deref().map(split_image).unzip();
        let values = [
            ("cluster", Some(self.cluster.as_ref().map_or("NAME", ClusterName::as_str).into())),
            ("hub", Some(Vec::from_iter(self.hub.iter().map(ToString::to_string)).join(","))),
            ("token", Some(token.into())),
            ("image.repository", repository.map(str::to_owned)),
            ("image.tag", tag.flatten()),
        ];
        let chart = match &self.chart {
            Some(chart) => shlex::try_quote(chart)?.into(),
            None => {
                // This program may not be on the PATH, or may be there only as kubectl's plugin.
                let program = env::args_os().next().unwrap_or("spokesync".into());
                format!("\"$({} chart agent)\"", shlex::try_quote(&program.to_string_lossy())?)
            }
        };
        let mut line =
            format!("helm install spokesync-agent {chart} --namespace {SYSTEM_NAMESPACE} --create-namespace");
        for (key, value) in values.into_iter().filter_map(|(key, value)| Some((key, value?))) {
            line += &format!(" --set-literal {key}={}", shlex::try_quote(&value)?);
        }
        Ok(line)
    }
}
