use std::io::{self, IsTerminal};

use anyhow::{Context, ensure};
use spokesync_api::{Approval, ApprovalSpec, ApprovalStatus, AwaitedApproval, OwnerName};
use spokesync_runtime::{Kube, KubeArgs, ResourceType};

use super::{Revised, describe};
use crate::{
    names::{Namespaces, Reference},
    output::plain,
    owner::Owner,
    requests::{answer_to, who_am_i},
};

#[derive(clap::Args)]
#[command(
    after_help = "It needs the verb approve on the owner, and the rights to create and watch Approvals.\n\n\
                  Example:\n  spokesync rollout approve delivery/shop --revision 7"
)]
pub struct Approve {
    /// A BindingPolicy, a Delivery or an instance whose rollout awaits an approval
    #[arg(value_name = "KIND/NAME")]
    owner: Reference,
    /// Approve only if this is the revision that waits. Without it, a terminal is asked to confirm
    #[arg(long)]
    revision: Option<i64>,
}

/// Creates the Approval, and returns the hub's answer.
async fn submit(kube: &Kube, namespace: &str, spec: ApprovalSpec) -> anyhow::Result<ApprovalStatus> {
    let approvals = ResourceType::of::<Approval>();
    let created = kube
        .create(&approvals, namespace, &spec.into_object())
        .await
        .context("cannot create the Approval")?;
    answer_to(kube, &approvals, &created.name).await
}

impl Approve {
    pub async fn run(self, args: &KubeArgs, namespaces: &Namespaces) -> anyhow::Result<()> {
        let revised = Revised::find(&self.owner, args, namespaces).await?;
        let title = revised.title();
        let rollout = revised.status.rollout.as_ref().with_context(|| format!("{title} has no rollout"))?;
        let AwaitedApproval { step, revision: number } = rollout
            .awaiting
            .clone()
            .with_context(|| format!("{title} awaits no approval, and its rollout is {}", rollout.state))?;
        if let Some(wanted) = self.revision {
            ensure!(wanted == number, "it is revision {number} that awaits an approval, and not {wanted}");
        }
        // An undecided rollout still names the revision that waited before an edit or an undo.
        let revision =
            revised.status.history.in_effect().filter(|it| it.number == number).with_context(|| {
                format!("revision {number} has been replaced, and the rollout has yet to go on with another")
            })?;
        eprintln!("Revision {number} of {title}, of {}, waits at step {}.", revision.time.0, plain(&step));
        for part in describe(revision).split_terminator("; ") {
            eprintln!("  {}", plain(part));
        }
        if self.revision.is_none() && io::stdin().is_terminal() {
            eprint!("Approve it? [y/N] ");
            let answer = io::stdin().lines().next().transpose()?.unwrap_or_default();
            ensure!(["y", "yes"].contains(&&*answer.trim().to_lowercase()), "nothing is approved");
        }

        let approver = who_am_i(&revised.kube).await?.username;
        let done = format!("Approved revision {number} for step {} as {}.", plain(&step), plain(&approver));
        let digest = revision.digest.clone();
        let Owner { resource, name, .. } = revised.owner;
        let home = if name.namespace.is_empty() { &namespaces.hub } else { &name.namespace };
        let owner = OwnerName { group: resource.group, resource: resource.plural, name: name.name };
        let spec = ApprovalSpec { owner, revision: number, digest, step, approver };
        let ApprovalStatus { recorded, refusal } = submit(&revised.kube, home, spec).await?;
        ensure!(recorded, "the approval does not count: {refusal}");
        eprintln!("{done}");
        Ok(())
    }
}
