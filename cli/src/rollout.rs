use std::{collections::BTreeMap, fmt, time::Duration};

use anyhow::{Context, bail, ensure};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde::Deserialize;
use spokesync_api::{Condition, Reason, RolloutState, RolloutStatus, Steer, StepProgress, names::annotation};
use spokesync_hub_core::model::OwnerId;
use spokesync_runtime::{Kube, KubeArgs, Patch, count};

use crate::{
    history,
    names::{Namespaces, Reference},
    output::{BAD, GOOD, NOTABLE, Output, plain, table},
    owner::{Basis, Currency, Owner},
    until::{UNREPORTED, until},
};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Follow a rollout until it is complete, or has failed
    #[command(
        after_help = "Example:\n  kubectl apply -f shop.yaml && spokesync rollout status bindingpolicy/shop"
    )]
    Status(Status),
    /// Stop the rollout from reaching more clusters, so that several edits go out as one revision
    Pause(Target),
    /// Resume a paused rollout
    Resume(Target),
    /// Retry a revision that has halted or was rolled back
    Retry(Target),
    /// Let the revision that awaits an approval into its step
    Approve(history::Approve),
    /// Go back to an earlier revision, without an edit
    Undo(history::Undo),
}

#[derive(clap::Args)]
pub struct Target {
    /// A BindingPolicy or a Delivery that has spec.rollout, or an instance whose Facade has one
    #[arg(value_name = "KIND/NAME")]
    owner: Reference,
}

#[derive(clap::Args)]
pub struct Status {
    #[command(flatten)]
    target: Target,
    /// Follow the rollout. With --watch=false, show its current state and succeed whatever that state is
    #[arg(long, short, env = "SPOKESYNC_WATCH", default_value = "true", default_missing_value = "true", num_args = 0..=1, require_equals = true, action = clap::ArgAction::Set)]
    watch: bool,
    /// How long to wait
    #[arg(long, env = "SPOKESYNC_TIMEOUT", default_value = "24h", value_name = "DURATION", value_parser = humantime::parse_duration)]
    timeout: Duration,
    #[command(flatten)]
    output: Output,
}

/// What a policy, a Delivery and an instance have in common.
#[derive(Deserialize)]
struct WithRollout {
    kind: String,
    metadata: ObjectMeta,
    #[serde(default)]
    spec: CommonSpec,
    #[serde(default)]
    status: CommonStatus,
}

#[derive(Default, Deserialize)]
struct CommonSpec {
    rollout: Option<serde::de::IgnoredAny>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct CommonStatus {
    observed_generation: i64,
    conditions: Vec<Condition>,
    rollout: Option<RolloutStatus>,
    /// A policy has `content_digest`, and a Delivery has `observed_inputs`.
    content_digest: String,
    observed_inputs: BTreeMap<String, String>,
}

struct Found {
    kube: Kube,
    owner: Owner,
    object: WithRollout,
}

impl Command {
    pub async fn run(self, args: &KubeArgs, namespaces: &Namespaces) -> anyhow::Result<()> {
        let is_a_retry = matches!(self, Self::Retry(_));
        let (target, steer, done) = match self {
            Self::Approve(approve) => return approve.run(args, namespaces).await,
            Self::Undo(undo) => return undo.run(args, namespaces).await,
            Self::Status(status) => {
                let found = status.target.find(args, namespaces).await?;
                return status.run(found, &namespaces.hub).await;
            }
            Self::Pause(target) => (target, Steer::Pause(true), "Paused"),
            Self::Resume(target) => (target, Steer::Pause(false), "Resumed"),
            Self::Retry(target) => (target, Steer::Reconcile(Timestamp::now().to_string()), "Retrying"),
        };
        let Found { kube, owner: Owner { resource, name, .. }, object } =
            &target.find(args, namespaces).await?;
        if is_a_retry {
            let has_failures = object.status.rollout.as_ref().is_some_and(|rollout| rollout.failed > 0);
            ensure!(has_failures, "nothing has failed in the rollout of {}", name.name);
        } else {
            ensure!(
                !object.is_an_instance(),
                "an instance's rollout is paused in its Facade, by spec.delivery.rollout.paused"
            );
        }
        kube.patch(resource, name, Patch::Merge(steer.patch()))
            .await
            .with_context(|| format!("cannot change {}", name.name))?;
        eprintln!("{done} the rollout of {} {}.", resource.kind, name.name);
        Ok(())
    }
}

impl Target {
    async fn find(&self, args: &KubeArgs, namespaces: &Namespaces) -> anyhow::Result<Found> {
        let kube = args.connect().await?;
        let (resource, object) = self.owner.find(&kube, namespaces).await?;
        let owner = Owner::recognize_revised(&kube, &resource, &object.name)
            .await?
            .context("only a BindingPolicy, a Delivery or a Facade's instance has a rollout")?;
        let object: WithRollout =
            object.decode().with_context(|| format!("{} cannot be read", object.name.name))?;
        object.check()?;
        Ok(Found { kube, owner, object })
    }
}

impl WithRollout {
    fn is_an_instance(&self) -> bool {
        !["BindingPolicy", "Delivery"].contains(&&*self.kind)
    }

    fn check(&self) -> anyhow::Result<()> {
        let name = self.metadata.name.as_deref().unwrap_or_default();
        let (has_rollout, field) = if self.is_an_instance() {
            (self.status.rollout.is_some() || !self.is_observed(), "rollout from its Facade")
        } else {
            (self.spec.rollout.is_some(), "spec.rollout")
        };
        ensure!(has_rollout, "{name} has no {field}, so its changes go to all clusters at once");
        Ok(())
    }

    fn is_observed(&self) -> bool {
        self.metadata.generation == Some(self.status.observed_generation)
    }

    /// The error that keeps the hub from making a revision of the owner, if there is any.
    fn error(&self) -> Option<&str> {
        if !self.is_observed() {
            return None;
        }
        let reasons = [
            Reason::ReconcileError,
            Reason::InvalidSpec,
            Reason::DependencyCycle,
            Reason::RenderFailed,
            Reason::LookupFailed,
            Reason::SourceNotFound,
            Reason::FetchFailed,
            Reason::VerificationFailed,
        ];
        let failed = self.status.conditions.iter().find(|condition| {
            ["Synced", "Ready"].contains(&&*condition.r#type) && reasons.contains(&condition.reason)
        });
        failed.map(|condition| &*condition.message)
    }

    /// The rollout's status, if it is about the current spec and the latest request to reconcile.
    fn rollout(&self) -> Option<&RolloutStatus> {
        if !self.is_observed() {
            return None;
        }
        let annotations = self.metadata.annotations.as_ref();
        let request = annotations.and_then(|annotations| annotations.get(annotation::RECONCILE_AT));
        let rollout = self.status.rollout.as_ref();
        rollout.filter(|rollout| request.is_none_or(|request| *request == rollout.last_handled_reconcile_at))
    }
}

impl Status {
    async fn run(self, Found { kube, owner, object }: Found, namespace: &str) -> anyhow::Result<()> {
        if !self.watch {
            let missing = object.error().unwrap_or(UNREPORTED);
            let rollout = object.status.rollout.as_ref().context(missing.to_owned())?;
            if let Some(error) = object.error() {
                eprintln!("This may be of an earlier revision, as there is an error: {}", plain(error));
            }
            return self.output.print(&Progress(rollout));
        }
        let Owner { id, resource, name } = owner;
        let mut currency = Currency::new(&kube, namespace, &id, &name);
        let mut is_current = async |status: &CommonStatus| {
            let basis = match &id {
                OwnerId::Binding(_) => Basis::Content(status.content_digest.clone()),
                OwnerId::Delivery(_) => Basis::Inputs(status.observed_inputs.clone()),
            };
            currency.is_current(basis).await
        };
        let screen = ProgressBar::new_spinner().with_style(ProgressStyle::with_template("{msg}")?);
        let screen = screen.with_finish(ProgressFinish::AndClear);
        let mut last_line = String::new();
        let check = async |owner: WithRollout| {
            owner.check()?;
            if let Some(error) = owner.error()
                && is_current(&owner.status).await?
            {
                bail!("{error}");
            }
            let Some(rollout) = owner.rollout() else { return Ok(Err(UNREPORTED.into())) };
            let has_ended =
                !rollout.undecided && (rollout.state.has_failed() || rollout.state == RolloutState::Complete);
            if has_ended {
                if is_current(&owner.status).await? {
                    return Ok(Ok(rollout.clone()));
                }
                return Ok(Err(UNREPORTED.into()));
            }
            let line = format!("{}: {}", Progress(rollout).headline(), plain(&rollout.message));
            screen.set_message(anstream::adapter::strip_str(&Progress(rollout).to_string()).to_string());
            if screen.is_hidden()
                && !rollout.undecided
                && std::mem::replace(&mut last_line, line.clone()) != line
            {
                eprintln!("{line}");
            }
            Ok(Err(line))
        };
        let rollout = until(&kube, (&resource, &name), None, self.timeout, check).await?;
        screen.finish_and_clear();
        self.output.print(&Progress(&rollout))?;
        ensure!(
            !rollout.state.has_failed(),
            "the rollout has failed; change {}, or run `spokesync rollout retry`",
            name.name
        );
        Ok(())
    }
}

#[derive(serde::Serialize)]
struct Progress<'a>(&'a RolloutStatus);

impl Progress<'_> {
    fn headline(&self) -> String {
        let RolloutStatus { state, step, updated, steps, .. } = self.0;
        let at = if step.is_empty() { String::new() } else { format!(" at step {}", plain(step)) };
        let total: i64 = steps.iter().map(|step| step.clusters).sum();
        format!("{state}{at}, {updated} of {} updated", count(total as usize, "cluster"))
    }
}

impl fmt::Display for Progress<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let RolloutStatus { state, message, steps, .. } = self.0;
        let style = match state {
            RolloutState::Complete => GOOD,
            RolloutState::Halted | RolloutState::RolledBack => BAD,
            _ => NOTABLE,
        };
        writeln!(f, "{style}{}{style:#}", self.headline())?;
        message.split_terminator("; ").try_for_each(|part| writeln!(f, "  {}", plain(part)))?;
        let cells =
            |StepProgress { name, clusters, updated, updating, failed, waiting, skipped, .. }: &StepProgress| {
                let [updating, failed, waiting, skipped] =
                    [updating, failed, waiting, skipped].map(i64::to_string);
                [name.clone(), format!("{updated}/{clusters}"), updating, failed, waiting, skipped]
            };
        let header = ["STEP", "UPDATED", "UPDATING", "FAILED", "WAITING", "SKIPPED"];
        write!(f, "\n{}", table(header, steps.iter().map(cells)))
    }
}
