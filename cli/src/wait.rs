use std::time::Duration;

use anyhow::{Context, bail, ensure};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde::Deserialize;
use spokesync_api::{Binding, BindingPolicy, BindingStatus, Condition};
use spokesync_hub::Preview;
use spokesync_runtime::{
    Backoff, Kube, KubeArgs, Name, ResourceType,
    watch::{Query, WatchEvent, follow},
};
use tokio::{sync::mpsc, time::sleep};

use crate::{
    delivery,
    names::{Namespaces, Reference},
    output::{self, count, some_of},
};

#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  kubectl apply -f shop.yaml && spokesync wait bindingpolicy/shop --for healthy"
)]
pub struct Wait {
    /// A BindingPolicy, a hand-made Binding, a Delivery or an instance of a Facade
    #[arg(value_name = "KIND/NAME")]
    owner: Reference,
    /// What every cluster must have reached. A Delivery says that itself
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

#[derive(Clone, Copy, PartialEq)]
enum Source {
    /// Its status is written sooner, and so shows the progress.
    Policy,
    /// Its status says which content it is about, and so decides.
    Binding,
}

#[derive(Deserialize)]
struct WithStatus {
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
        if delivery::key_of(&kube, &resource, &object.name).await?.is_some() {
            return delivery::wait::run(
                &kube,
                (&resource, &object.name),
                self.timeout,
                self.tolerate_disconnected,
                progress_bar()?,
            )
            .await;
        }
        ensure!(
            resource == policies || resource == bindings,
            "only a BindingPolicy, a Binding, a Delivery or a Facade's instance can be waited for; `spokesync explain` names those of an object"
        );
        let (sender, events) = mpsc::channel(1);
        let watch = |resource, source| {
            follow(
                kube.clone(),
                Query::one(resource, &Name::global(&self.owner.name)),
                sender.clone(),
                move |event| (source, event),
            )
        };
        let status = tokio::select! {
            never = watch(policies, Source::Policy) => match never {},
            never = watch(bindings, Source::Binding) => match never {},
            status = self.await_goal(&kube, &namespaces.hub, events) => status?,
        };
        if status.summary.as_ref().is_some_and(|summary| summary.objects == 0) {
            eprintln!("{} selects no object.", self.owner.name);
        }
        let (reached, all) = self.progress(&status);
        let goal = if self.goal == Goal::Ready { "ready" } else { "healthy" };
        let rest = if reached < all { "; the rest are disconnected" } else { "" };
        output::print(&format!(
            "{} is {goal} on {reached} of {}{rest}.\n",
            self.owner.name,
            count(all as usize, "cluster")
        ))
    }

    async fn current_content(&self, kube: &Kube, namespace: &str) -> anyhow::Result<String> {
        let name = &self.owner.name;
        Preview::load(kube, namespace, Some(name))
            .await?
            .hub
            .content_digest(name)
            .with_context(|| format!("{name} was deleted"))
    }

    async fn await_goal(
        &self,
        kube: &Kube,
        namespace: &str,
        mut events: mpsc::Receiver<(Source, WatchEvent)>,
    ) -> anyhow::Result<BindingStatus> {
        let mut backoff = Backoff::jittered(Duration::from_secs(1), Duration::from_secs(10));
        let mut deadline = std::pin::pin!(sleep(self.timeout));
        let mut content = self.current_content(kube, namespace).await?;
        let mut look_again = Box::pin(sleep(backoff.next_delay()));
        let (mut verdict, mut latest, mut lists) = (BindingStatus::default(), None, 0);
        let bar = progress_bar()?;
        // The policy must agree: after an edit and its revert, the Binding may not have shown either.
        while lists < 2
            || verdict.content_digest != content
            || !latest.iter().chain([&verdict]).all(|status| self.is_reached(status))
        {
            tokio::select! {
                Some((source, event)) = events.recv() => match event {
                    WatchEvent::Present(object) => {
                        let status = object.decode().map(|object: WithStatus| object.status).unwrap_or_default();
                        let (reached, all) = self.progress(&status);
                        bar.update(|state| {
                            state.set_len(all);
                            state.set_pos(reached);
                        });
                        if source == Source::Binding { verdict = status } else { latest = Some(status) }
                    }
                    WatchEvent::Deleted(_) if source == Source::Binding => verdict = BindingStatus::default(),
                    WatchEvent::Listed { .. } => lists += 1,
                    WatchEvent::Failed(error) if lists < 2 => return Err(error).context("cannot read the status"),
                    _ => {}
                },
                // The content may have changed again, and the hub then never reports on this one.
                () = &mut look_again, if verdict.content_digest != content => {
                    content = self.current_content(kube, namespace).await?;
                    look_again = Box::pin(sleep(backoff.next_delay()));
                }
                () = &mut deadline, if lists >= 2 => {
                    let missing = self.missing(latest.as_ref().unwrap_or(&verdict));
                    bail!("gave up on {} after {}: {missing}", self.owner.name, humantime::format_duration(self.timeout));
                }
            }
        }
        Ok(verdict)
    }

    fn progress(&self, status: &BindingStatus) -> (u64, u64) {
        let summary = status.summary.clone().unwrap_or_default();
        let reached = if self.goal == Goal::Ready { summary.up_to_date } else { summary.healthy };
        (reached.unsigned_abs(), summary.clusters.unsigned_abs())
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
        if let Some(error) = message("Synced") {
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
        parts.extend((!cut_off.is_empty()).then(|| format!("disconnected: {}", some_of(&cut_off))));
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
