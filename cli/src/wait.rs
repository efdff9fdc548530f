use std::time::Duration;

use anyhow::{Context, ensure};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde::Deserialize;
use spokesync_api::{Binding, BindingPolicy, BindingStatus, Compliance, Condition, names::annotation};
use spokesync_hub_core::model::DeliveryId;
use spokesync_runtime::{Kube, KubeArgs, Name, ResourceType};

use crate::{
    currency::{Basis, Currency},
    delivery::{self, Owner},
    names::{Namespaces, Reference},
    output::{self, count, plain, some_of},
    rollout::setback,
    until::{UNREPORTED, until},
};

#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  kubectl apply -f shop.yaml && spokesync wait bindingpolicy/shop --for healthy"
)]
pub struct Wait {
    /// A BindingPolicy, a hand-made Binding, a Delivery or an instance of a Facade
    #[arg(value_name = "KIND/NAME")]
    owner: Reference,
    /// What every cluster of a policy must have reached
    #[arg(long = "for", env = "SPOKESYNC_FOR", default_value = "ready", ignore_case = true)]
    goal: Goal,
    /// When to give up. 0s looks once
    #[arg(long, env = "SPOKESYNC_TIMEOUT", default_value = "5m", value_name = "DURATION", value_parser = humantime::parse_duration)]
    timeout: Duration,
    /// Do not wait for clusters that are disconnected, unless all are
    #[arg(long, env = "SPOKESYNC_TOLERATE_DISCONNECTED")]
    tolerate_disconnected: bool,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Goal {
    /// It has applied every object
    #[value(alias = "condition=ready")]
    Ready,
    /// Every object is also current there, as after a Deployment's rollout
    #[value(alias = "condition=healthy")]
    Healthy,
}

/// What the status of any owner says, in the same terms.
struct Progress {
    reached: i64,
    all: i64,
    /// On how many clusters something that was dropped is still there.
    removing: i64,
    /// Why the goal is not reached.
    lack: Option<String>,
    basis: Basis,
    /// What the line that reports success ends with.
    remark: String,
    is_empty: bool,
}

impl Progress {
    /// The error says what is missing.
    async fn decide(self, currency: &mut Currency<'_>) -> anyhow::Result<Result<Self, String>> {
        Ok(if let Some(lack) = self.lack {
            Err(lack)
        } else if self.removing > 0 {
            Err(format!(
                "what is no longer wanted has yet to go from {}; `spokesync status` says what holds it",
                count(self.removing as usize, "cluster")
            ))
        } else if currency.is_current(self.basis.clone()).await? {
            Ok(self)
        } else {
            Err(UNREPORTED.into())
        })
    }
}

#[derive(Deserialize)]
struct WithStatus {
    #[serde(default)]
    status: BindingStatus,
}

fn progress_bar() -> anyhow::Result<ProgressBar> {
    let style = ProgressStyle::with_template("{bar:30} {pos}/{len} clusters, {elapsed}")?;
    let bar = ProgressBar::new(0).with_style(style).with_finish(ProgressFinish::AndClear);
    bar.enable_steady_tick(Duration::from_millis(250));
    Ok(bar)
}

impl Wait {
    pub async fn run(self, args: &KubeArgs, namespaces: &Namespaces) -> anyhow::Result<()> {
        let kube = args.connect().await?;
        let (policies, bindings) = (ResourceType::of::<BindingPolicy>(), ResourceType::of::<Binding>());
        let (resource, object) = self.owner.find(&kube, namespaces).await?;
        let (name, key) = (&object.name, delivery::delivery_id(&kube, &resource, &object.name).await?);
        ensure!(
            key.is_some() || resource == policies || resource == bindings,
            "only a BindingPolicy, a Binding, a Delivery or a Facade's instance can be waited for; `spokesync explain` names those of an object"
        );
        if key.is_some() {
            delivery::ensure_status(&kube, &resource).await?;
            if self.goal == Goal::Healthy {
                output::no_effect("--for", "a Delivery's own `wait` and `readiness` say when it is ready");
            }
        }
        let (bar, mut currency) = (progress_bar()?, Currency::new(&kube, &namespaces.hub, name));
        let check = async |owner: Owner| {
            let progress = match &key {
                Some(key) => self.of_delivery(key, owner),
                None => self.of_policy(&kube, name).await?,
            };
            bar.update(|state| {
                state.set_len(progress.all.unsigned_abs());
                state.set_pos(progress.reached.unsigned_abs());
            });
            progress.decide(&mut currency).await
        };
        let also = (resource == policies).then_some(bindings);
        let Progress { reached, all, remark, is_empty, .. } =
            until(&kube, (&resource, name), also, self.timeout, check).await?;
        bar.finish_and_clear();
        if is_empty {
            eprintln!("{} selects no object.", name.name);
        }
        let goal = if self.goal == Goal::Healthy && key.is_none() { "healthy" } else { "ready" };
        output::print(&format!(
            "{} is {goal} on {reached} of {}{remark}.\n",
            name.name,
            count(all as usize, "cluster")
        ))
    }

    fn of_delivery(&self, key: &DeliveryId, owner: Owner) -> Progress {
        let request = owner.metadata.annotations.as_ref().and_then(|all| all.get(annotation::RECONCILE_AT));
        let status = owner
            .status()
            .filter(|status| request.map_or("", String::as_str) == status.last_handled_reconcile_at);
        let status = status.unwrap_or_default();
        let summary = &status.summary;
        let lacks_only_the_absent = status.compliance_state == Some(Compliance::Unknown)
            && summary.pending == 0
            && summary.compliant > 0;
        let is_reached = status.compliance_state == Some(Compliance::Compliant)
            || self.tolerate_disconnected && lacks_only_the_absent;
        let caveat = delivery::caveat(&status.conditions).map(|caveat| format!(", but {}", plain(caveat)));
        let rest = if summary.compliant < summary.selected {
            "; the rest are disconnected or suspended"
        } else {
            ""
        };
        Progress {
            reached: summary.compliant,
            all: summary.selected,
            removing: summary.removing,
            lack: (!is_reached).then(|| {
                setback(&status.rollout).unwrap_or_else(|| delivery::readiness(&status.conditions).1.into())
            }),
            remark: caveat.unwrap_or_default() + rest,
            is_empty: false,
            basis: Basis::Inputs(key.clone(), status.observed_inputs),
        }
    }

    /// A policy's status is written sooner, and that of its Binding says which content it is about. Both must agree:
    /// after an edit and its revert, the Binding may not have shown either.
    async fn of_policy(&self, kube: &Kube, name: &Name) -> anyhow::Result<Progress> {
        let read = async |resource: ResourceType| {
            let found = kube.get(&resource, name).await.context("cannot read the status")?;
            anyhow::Ok(
                found.map(|found| found.decode().map(|found: WithStatus| found.status).unwrap_or_default()),
            )
        };
        let binding = read(ResourceType::of::<Binding>()).await?.unwrap_or_default();
        let policy = read(ResourceType::of::<BindingPolicy>()).await?.unwrap_or_else(|| binding.clone());
        let ((reached, all), summary) = (self.progress(&policy), policy.summary.clone().unwrap_or_default());
        let is_reached = self.is_reached(&policy) && self.is_reached(&binding);
        Ok(Progress {
            reached,
            all,
            removing: summary.removing.max(binding.summary.map_or(0, |summary| summary.removing)),
            lack: (!is_reached).then(|| self.missing(&policy)),
            remark: if reached < all { "; the rest are disconnected" } else { "" }.into(),
            is_empty: summary.objects == 0,
            basis: Basis::Content(binding.content_digest),
        })
    }

    fn progress(&self, status: &BindingStatus) -> (i64, i64) {
        let summary = status.summary.clone().unwrap_or_default();
        let reached = if self.goal == Goal::Ready { summary.up_to_date } else { summary.healthy };
        (reached, summary.clusters)
    }

    fn is_reached(&self, status: &BindingStatus) -> bool {
        let (summary, holds) =
            (status.summary.clone().unwrap_or_default(), |name| Condition::holds(&status.conditions, name));
        let reaches_the_connected =
            holds("Synced") && summary.clusters > summary.disconnected && status.waiting_for.is_empty();
        match (self.goal, self.tolerate_disconnected) {
            (Goal::Ready, false) => holds("Ready"),
            (Goal::Healthy, false) => holds("Healthy"),
            (Goal::Ready, true) => reaches_the_connected,
            (Goal::Healthy, true) => {
                reaches_the_connected && summary.healthy + summary.disconnected >= summary.clusters
            }
        }
    }

    fn missing(&self, status: &BindingStatus) -> String {
        if status.summary.is_none() || self.is_reached(status) {
            let hint =
                status.errors.first().map_or("see whether it runs, with `spokesync status`", String::as_str);
            return format!("the hub has not reported on its current content; {hint}");
        }
        let message = |name| {
            Condition::find(&status.conditions, name)
                .filter(|c| c.status != "True")
                .map(|c| c.message.clone())
        };
        if let Some(error) = message("Synced").or_else(|| setback(&status.rollout)) {
            return error;
        }
        let minds_absence = !self.tolerate_disconnected
            || status.summary.as_ref().is_some_and(|s| s.disconnected == s.clusters);
        let cut_off = status.problems.iter().filter(|problem| problem.object.is_empty() && minds_absence);
        let cut_off = Vec::from_iter(cut_off.map(|problem| &problem.cluster));
        let failures = status.problems.iter().filter(|problem| !problem.object.is_empty());
        let mut parts = Vec::from_iter(
            (!status.waiting_for.is_empty())
                .then(|| format!("not confirmed by {}", some_of(&status.waiting_for))),
        );
        if !cut_off.is_empty() {
            parts.push(format!("disconnected: {}", some_of(&cut_off)));
        }
        parts.extend(
            failures
                .take(3)
                .map(|problem| format!("{} on {}: {}", problem.object, problem.cluster, problem.message)),
        );
        if parts.is_empty() {
            message(if self.goal == Goal::Healthy && self.progress(status).1 > 0 {
                "Healthy"
            } else {
                "Ready"
            })
            .unwrap_or_default()
        } else {
            parts.join("; ")
        }
    }
}
