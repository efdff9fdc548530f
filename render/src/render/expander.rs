//! The `grpc` stage: a call to a service that the hub's operator has named.

use std::{
    collections::HashMap,
    sync::{Mutex, PoisonError},
    time::Duration,
};

use anyhow::{Context, bail, ensure};

use spokesync_api::{Grpc, Reason, ValuesKind, names::EXPANDER_PREFIX};
use spokesync_proto::expander::{
    EvaluateRequest, ValidateRequest, evaluate_response::Result as Evaluation,
    expander_client::ExpanderClient,
};
use spokesync_runtime::{abbreviate, error_line};
use tokio::time::{Instant, timeout};
use tonic::transport::{Certificate, Channel, ClientTlsConfig, Identity};

use super::{Failure, Outcome, Staged, Wait, Work};
use crate::{Data, budget::Metered, yaml};

const DEADLINE: Duration = Duration::from_secs(30);
const MAX_ANSWER_BYTES: usize = 16 << 20;

const SHORT_DEADLINE: Duration = Duration::from_secs(3);
const REST: Duration = Duration::from_secs(5);

/// When a call to each expander last timed out, by the expander's name and the caller's namespace. A call that times
/// out holds up other renders. So the expander then gets no call for a while, and after that must answer `Validate`
/// quickly.
#[derive(Default)]
pub struct Silences(Mutex<HashMap<(String, String), Instant>>);

impl Silences {
    async fn watch<T>(
        &self,
        key: &(String, String),
        patience: Duration,
        answer: impl Future<Output = tonic::Result<tonic::Response<T>>>,
    ) -> anyhow::Result<T> {
        let timeouts = || self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let since = timeouts().get(key).map(Instant::elapsed);
        ensure!(since.is_none_or(|since| since > REST), unavailable(SILENT.into()));
        let deadline = if since.is_some() { patience } else { DEADLINE };
        let answer = timeout(deadline, answer).await;
        match answer {
            Ok(_) => timeouts().remove(key),
            Err(_) => timeouts().insert(key.clone(), Instant::now()),
        };
        read(answer.ok())
    }
}

/// Makes a client from `settings`, the data of the expander's Secret. The client connects at its first call.
fn client(settings: &Data) -> anyhow::Result<ExpanderClient<Channel>> {
    let key = |name: &str| settings.get(name).with_context(|| format!("its Secret has no key {name}"));
    let mut tls = ClientTlsConfig::new().ca_certificate(Certificate::from_pem(key("ca.crt")?));
    if settings.contains_key("tls.crt") || settings.contains_key("tls.key") {
        tls = tls.identity(Identity::from_pem(key("tls.crt")?, key("tls.key")?));
    }
    let address = yaml::text("address", key("address")?)?;
    let malformed = "address is not HOST:PORT";
    ensure!(!address.contains('/'), malformed);
    let endpoint = Channel::from_shared(format!("https://{}", address.trim())).ok().context(malformed)?;
    let channel = endpoint.tls_config(tls).context("its certificates cannot be used")?.connect_lazy();
    // The 16 bytes are room for the protobuf field's tag and length.
    Ok(ExpanderClient::new(channel).max_decoding_message_size(MAX_ANSWER_BYTES + 16))
}

const SILENT: &str = "it does not answer in time";

fn unavailable(message: String) -> Failure {
    Failure { reason: Reason::ExpanderUnavailable, message, is_transient: true }
}

fn read<T>(answer: Option<tonic::Result<tonic::Response<T>>>) -> anyhow::Result<T> {
    match answer {
        Some(Ok(response)) => Ok(response.into_inner()),
        Some(Err(status)) if status.code() == tonic::Code::OutOfRange => {
            bail!("its answer is larger than {} MiB", MAX_ANSWER_BYTES >> 20)
        }
        Some(Err(status)) => bail!(unavailable(
            std::error::Error::source(&status)
                .map_or_else(|| format!("{:?}: {}", status.code(), status.message()), error_line)
        )),
        None => bail!(unavailable(SILENT.into())),
    }
}

/// Checks that an expander answers at all.
pub async fn probe_expander(settings: &Data) -> anyhow::Result<()> {
    read(timeout(DEADLINE, client(settings)?.validate(ValidateRequest { config: "{}".into() })).await.ok())
        .map(drop)
}

impl Work<'_> {
    pub(super) async fn expand(&self, Grpc { expander, config }: &Grpc) -> anyhow::Result<Outcome> {
        let secret = format!("{EXPANDER_PREFIX}{expander}");
        let settings = self.request.recipe.expanders.get(&(ValuesKind::Secret, secret.clone()));
        let mut client = client(settings.with_context(|| format!("the hub has no Secret {secret}"))?)?;
        let config = bytes::Bytes::from(serde_json::to_vec(config)?);
        let silences = &self.renderer.silences;
        let key = (secret, self.request.recipe.owner["metadata"]["namespace"].to_string());
        let errors = silences
            .watch(&key, SHORT_DEADLINE, client.validate(ValidateRequest { config: config.clone() }))
            .await?
            .errors;
        ensure!(errors.is_empty(), "config: {}", errors[..errors.len().min(5)].join("; "));
        let request = EvaluateRequest { config, context: self.context().to_string().into() };
        let response = silences.watch(&key, DEADLINE, client.evaluate(request)).await?;
        Ok(match response.result.context("its answer is empty")? {
            Evaluation::Manifests(text) => {
                let objects = tokio::task::block_in_place(|| yaml::objects("its output", &text))?;
                Outcome::Objects(Staged { objects, ..Staged::default() })
            }
            Evaluation::Outputs(json) => Outcome::Outputs(
                serde_json::from_slice::<Metered>(&json).context("its outputs cannot be read as JSON")?.0,
            ),
            Evaluation::Wait(reason) => Outcome::Wait(Wait::Later(abbreviate(&reason, 500))),
            Evaluation::Error(error) => bail!("{error}"),
        })
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::sleep;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_silent_expander_is_waited_for_in_full_only_once_until_it_answers_again() {
        let silences = Silences::default();
        // Returns whether the call was answered, and how many seconds it took.
        let call = async |namespace: &str, seconds| {
            let key = ("cue".into(), namespace.into());
            let began = Instant::now();
            let answer = async {
                sleep(Duration::from_secs(seconds)).await;
                Ok(tonic::Response::new(()))
            };
            (silences.watch(&key, SHORT_DEADLINE, answer).await.is_ok(), began.elapsed().as_secs())
        };
        assert_eq!([call("a", 99).await, call("a", 0).await], [(false, 30), (false, 0)]);
        assert_eq!([call("b", 6).await, call("a", 6).await], [(true, 6), (false, 3)]);
        sleep(2 * REST).await;
        assert_eq!([call("a", 1).await, call("a", 20).await], [(true, 1), (true, 20)]);
    }
}
