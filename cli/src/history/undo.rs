use std::time::Duration;

use anyhow::{Context, ensure};
use jiff::Timestamp;
use serde_json::json;
use spokesync_api::{History, Steer, UndoRequest};
use spokesync_runtime::{KubeArgs, Patch};

use super::{Revised, RevisedStatus, WithStatus, describe};
use crate::{
    names::{Namespaces, Reference},
    output::plain,
    until::until,
};

#[derive(clap::Args)]
#[command(
    after_help = "The undo holds until the inputs change. With the number of the newest revision, it ends.\n\n\
                  Example:\n  spokesync rollout undo delivery/shop && spokesync wait delivery/shop"
)]
pub struct Undo {
    /// A BindingPolicy, a Delivery or an instance of a Facade, with or without a rollout
    #[arg(value_name = "KIND/NAME")]
    owner: Reference,
    /// The revision to go back to [default: the last earlier one that was delivered]
    #[arg(long, value_name = "REVISION")]
    to: Option<i64>,
    /// How long to wait for the hub to have the revision at hand
    #[arg(long, env = "SPOKESYNC_TIMEOUT", default_value = "5m", value_name = "DURATION", value_parser = humantime::parse_duration)]
    timeout: Duration,
}

impl Undo {
    pub async fn run(self, args: &KubeArgs, namespaces: &Namespaces) -> anyhow::Result<()> {
        let revised = Revised::find(&self.owner, args, namespaces).await?;
        let Revised { kube, owner, .. } = &revised;
        let annotate = |request: Option<&str>| {
            let patch = Steer::Undo(request.map(String::from)).patch();
            kube.patch(&owner.resource, &owner.name, Patch::Merge(patch))
        };
        let request = json!(UndoRequest { at: Timestamp::now().to_string(), to: self.to }).to_string();
        annotate(Some(&request)).await.with_context(|| format!("cannot change {}", owner.name.name))?;

        let answer = async |object: WithStatus<RevisedStatus>| {
            let history = object.status.unwrap_or_default().history;
            let Some(handled) = history.last_handled_undo.as_ref().filter(|it| it.request == request) else {
                return Ok(Err("the hub has not answered; see `spokesync history` for how it stands".into()));
            };
            ensure!(handled.refusal.is_empty(), "cannot undo {}: {}", revised.title(), handled.refusal);
            Ok(Ok(history))
        };
        let result: anyhow::Result<History> =
            until(kube, (&owner.resource, &owner.name), None, self.timeout, answer).await;
        if result.is_err() {
            // A request that stayed would undo whatever is newest when the hub gets to it.
            drop(annotate(None).await);
        }
        let history = result?;
        let revision = history.in_effect().context("the revision has left the history")?;
        let from = Some(describe(revision)).filter(|text| !text.is_empty());
        let from = from.map(|text| format!(" ({})", plain(&text))).unwrap_or_default();
        if history.undo.is_some() {
            eprintln!(
                "{} goes back to revision {}{from}, until its inputs change.",
                revised.title(),
                revision.number
            );
        } else {
            eprintln!("{} delivers its newest revision, {}{from}.", revised.title(), revision.number);
        }
        Ok(())
    }
}
