//! An expander that gives each cluster its own part of an address pool, by the cluster's label `number`.
//!
//! ```yaml
//! - name: subnet
//!   grpc: {expander: subnets, config: {pool: 10.0.0.0/8, prefix: 16}}
//! ```
//!
//! Later stages see `outputs.subnet.cidr`. With `configMap: NAME` in the config, it gives that object instead.

use std::{fs, net::SocketAddr, path::PathBuf};

use anyhow::Context;
use clap::Parser;
use ipnet::Ipv4Net;
use serde::Deserialize;
use serde_json::{Value, json};
use spokesync_proto::expander::{
    EvaluateRequest, EvaluateResponse, ValidateRequest, ValidateResponse,
    evaluate_response::Result as Evaluation,
    expander_server::{Expander, ExpanderServer},
};
use tonic::{
    Request, Response,
    transport::{Certificate, Identity, Server, ServerTlsConfig},
};

#[derive(Parser)]
struct Options {
    #[arg(long)]
    listen: SocketAddr,
    /// A folder with tls.crt and tls.key, and with the ca.crt that the hub's certificate is from
    #[arg(long)]
    tls: PathBuf,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct Config {
    pool: String,
    prefix: u8,
    config_map: Option<String>,
}

fn parse(config: &[u8]) -> anyhow::Result<(Config, Ipv4Net)> {
    let config: Config = serde_json::from_slice(config)?;
    let pool: Ipv4Net = config.pool.parse().context("pool")?;
    pool.subnets(config.prefix).context("prefix")?;
    Ok((config, pool))
}

fn evaluate(request: &EvaluateRequest) -> anyhow::Result<Evaluation> {
    let (config, pool) = parse(&request.config)?;
    let context = serde_json::from_slice::<Value>(&request.context)?;
    let Some(number) = context["cluster"]["labels"]["number"].as_str() else {
        return Ok(Evaluation::Wait("the cluster has no label number".into()));
    };
    let index: u16 = number.parse().context("the label number")?;
    let subnet = pool
        .subnets(config.prefix)?
        .nth(index.into())
        .with_context(|| format!("{pool} has no part {index}"))?;
    let data = json!({"cidr": subnet.to_string()});
    Ok(match config.config_map {
        None => Evaluation::Outputs(data.to_string().into()),
        Some(name) => {
            let object =
                json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name}, "data": data});
            Evaluation::Manifests(object.to_string().into())
        }
    })
}

struct Subnets;

#[tonic::async_trait]
impl Expander for Subnets {
    async fn validate(&self, request: Request<ValidateRequest>) -> tonic::Result<Response<ValidateResponse>> {
        let errors = parse(&request.get_ref().config).err().map(|error| format!("{error:#}"));
        Ok(Response::new(ValidateResponse { errors: errors.into_iter().collect() }))
    }

    async fn evaluate(&self, request: Request<EvaluateRequest>) -> tonic::Result<Response<EvaluateResponse>> {
        // A gRPC status would mean "ask again", and the same question would fail again.
        let result =
            evaluate(request.get_ref()).unwrap_or_else(|error| Evaluation::Error(format!("{error:#}")));
        Ok(Response::new(EvaluateResponse { result: Some(result) }))
    }
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let Options { listen, tls } = Options::parse();
    let read = |name: &str| fs::read(tls.join(name)).with_context(|| format!("cannot read {name}"));
    let tls = ServerTlsConfig::new()
        .identity(Identity::from_pem(read("tls.crt")?, read("tls.key")?))
        .client_ca_root(Certificate::from_pem(read("ca.crt")?));
    Ok(Server::builder().tls_config(tls)?.add_service(ExpanderServer::new(Subnets)).serve(listen).await?)
}
