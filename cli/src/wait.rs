//! The command `wait`, for every kind of owner.

use std::time::Duration;

use anyhow::Context;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use spokesync_runtime::{KubeArgs, count};

use crate::{
    names::{Namespaces, Reference},
    output,
    owner::{Currency, Goal, Owner, Progress, Target},
    owner::{StoredObject, ensure_status},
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
    /// The state that every cluster of a policy must reach
    #[arg(long = "for", env = "SPOKESYNC_FOR", default_value = "ready", ignore_case = true)]
    goal: Goal,
    /// How long to wait. With 0s, check once
    #[arg(long, env = "SPOKESYNC_TIMEOUT", default_value = "5m", value_name = "DURATION", value_parser = humantime::parse_duration)]
    timeout: Duration,
    /// Do not wait for clusters that are disconnected, unless all are
    #[arg(long, env = "SPOKESYNC_TOLERATE_DISCONNECTED")]
    tolerate_disconnected: bool,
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
        let (resource, object) = self.owner.find(&kube, namespaces).await?;
        let owner = Owner::recognize(&kube, &resource, &object.name).await?.context(
            "only a BindingPolicy, a Binding, a Delivery or a Facade's instance can be waited for; `spokesync explain` names those of an object"
        )?;
        let mut target = Target { goal: self.goal, tolerates_disconnected: self.tolerate_disconnected };
        if owner.id.as_delivery().is_some() {
            ensure_status(&kube, &resource).await?;
            if target.goal == Goal::Healthy {
                output::no_effect("--for", "a Delivery's own `wait` and `readiness` say when it is ready");
                target.goal = Goal::Ready;
            }
        }

        let bar = progress_bar()?;
        let mut currency = Currency::new(&kube, &namespaces.hub, &owner.id, &owner.name);
        let check = async |object: StoredObject| {
            let status = owner.status(&kube, object).await?;
            let progress = status.progress(target);
            bar.update(|state| {
                state.set_len(progress.selected.unsigned_abs());
                state.set_pos(progress.reached.unsigned_abs());
            });
            Ok(if let Some(obstacle) = progress.obstacle {
                Err(obstacle)
            } else if progress.removing > 0 {
                Err(format!(
                    "what is no longer wanted has yet to go from {}; `spokesync status` says what holds it",
                    count(progress.removing as usize, "cluster")
                ))
            } else if currency.is_current(status.basis()).await? {
                Ok(progress)
            } else {
                Err(UNREPORTED.into())
            })
        };
        let Progress { reached, selected, remark, selects_no_object, .. } =
            until(&kube, (&resource, &owner.name), owner.companion(), self.timeout, check).await?;
        bar.finish_and_clear();

        let name = &owner.name.name;
        if selects_no_object {
            eprintln!("{name} selects no object.");
        }
        let goal = if target.goal == Goal::Healthy { "healthy" } else { "ready" };
        let clusters = count(selected as usize, "cluster");
        output::print(&format!("{name} is {goal} on {reached} of {clusters}{remark}.\n"))
    }
}
