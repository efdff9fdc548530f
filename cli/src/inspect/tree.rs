use std::{fmt, process::ExitCode};

use anyhow::Context;
use serde::Serialize;
use spokesync_api::{Right, names::ClusterName};
use spokesync_hub::Node;
use spokesync_proto::wire::{Question, item::Item, question::Subject};
use spokesync_runtime::KubeArgs;

use super::{Route, answers::Event, terms};
use crate::{
    names::{Namespaces, Reference},
    output::{Output, table},
    owner::Owner,
};

/// The most objects that are shown.
const MAX_NODES: usize = 200_000;

#[derive(clap::Args)]
#[command(after_help = "Example:\n  spokesync tree delivery/shop --cluster oslo")]
pub struct Tree {
    /// A BindingPolicy, a Delivery or an instance of a Facade
    #[arg(value_name = "KIND/NAME")]
    owner: Reference,
    /// The cluster to look into
    #[arg(long, env = "SPOKESYNC_CLUSTER", value_name = "NAME")]
    cluster: ClusterName,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    route: Route,
}

#[derive(Serialize)]
struct Inventory {
    /// Each object is followed by its descendants.
    objects: Vec<Node>,
}

/// The lines that lead to each node of a forest, given the nodes' depths in depth-first order.
fn branches(depths: &[usize]) -> Vec<String> {
    // For each depth, whether a later node there has the same parent.
    let mut goes_on = Vec::new();
    let mut branches = Vec::from_iter(depths.iter().rev().map(|&depth| {
        goes_on.resize(depth + 1, false);
        let line = |level: usize| match (level == depth, goes_on[level]) {
            (true, true) => "├─ ",
            (true, false) => "└─ ",
            (false, true) => "│  ",
            (false, false) => "   ",
        };
        let branch = String::from_iter((1..=depth).map(line));
        goes_on[depth] = true;
        branch
    }));
    branches.reverse();
    branches
}

impl fmt::Display for Inventory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.objects.is_empty() {
            return Ok(());
        }
        let depths = Vec::from_iter(self.objects.iter().map(|node| node.depth));
        let rows = self.objects.iter().zip(branches(&depths)).map(|(node, branch)| {
            let standing = Some(node.standing).filter(|it| !["delivered", "descendant"].contains(it));
            let marks = standing.into_iter().chain((!node.drift.is_empty()).then_some("drifted"));
            let remarks = [&node.message, &node.drift].into_iter().filter(|text| !text.is_empty());
            [
                node.component.clone(),
                node.namespace.clone(),
                format!("{branch}{}/{}", node.kind, node.name),
                node.health.into(),
                Vec::from_iter(marks).join(", "),
                Vec::from_iter(remarks.map(String::as_str)).join("; "),
            ]
        });
        let header = ["COMPONENT", "NAMESPACE", "OBJECT", "HEALTH", "MARKS", "MESSAGE"];
        if self.objects.iter().any(|node| !node.component.is_empty()) {
            return f.write_str(&table(header, rows));
        }
        let [_, header @ ..] = header;
        f.write_str(&table(header, rows.map(|[_, row @ ..]| row)))
    }
}

impl Tree {
    pub async fn run(self, args: &KubeArgs, namespaces: &Namespaces) -> anyhow::Result<ExitCode> {
        let kube = args.connect().await?;
        let (resource, object) = self.owner.find(&kube, namespaces).await?;
        let owner = Owner::recognize(&kube, &resource, &object.name).await?;
        let owner = owner.context("only a BindingPolicy, a Delivery or a Facade's instance has a tree")?;
        let terms = terms(Some(&self.cluster), None)?;
        let session = self.route.open(&kube, namespaces, Right::Objects, terms).await?;
        let subject = Some(Subject::Tree(owner.id.to_string()));
        let mut answers = session.ask(Question { subject, ..Question::default() }).await?;
        let mut objects = Vec::new();
        while let Some(event) = answers.next().await {
            match event {
                Event::Item(cluster, _) if objects.len() == MAX_NODES => {
                    answers.reject(&cluster, format!("it has more than {MAX_NODES} objects"));
                }
                Event::Item(_, Item::Node(node)) => objects.push(node.into()),
                _ => {}
            }
        }
        if answers.is_complete() && objects.is_empty() {
            let (cluster, kind, name) = (&self.cluster, &resource.kind, &object.name.name);
            eprintln!("{cluster} has nothing of {kind} {name}; `spokesync explain` says why.");
        }
        if answers.is_complete() || !objects.is_empty() {
            self.output.print(&Inventory { objects })?;
        }
        answers.finish()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_branch_goes_on_only_to_a_sibling() {
        assert_eq!(
            branches(&[0, 1, 2, 2, 1, 2, 0, 1]),
            ["", "├─ ", "│  ├─ ", "│  └─ ", "└─ ", "   └─ ", "", "└─ "]
        );
    }
}
