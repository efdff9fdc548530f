//! The `spokesync` command line. Results go to stdout, and all else to stderr. This crate is
//! internal to spokesync.

mod archive;
mod backup;
mod bootstrap;
mod ca;
mod chart;
mod clusters;
mod confirm;
mod console;
mod diff;
mod explain;
mod history;
mod import;
pub mod inspect;
mod lease;
mod manifests;
mod names;
mod output;
mod owner;
mod render;
mod requests;
mod rollout;
mod status;
mod steer;
mod store_keys;
mod token;
mod until;
mod wait;

use std::{env, io, process::ExitCode};

use clap::{CommandFactory, FromArgMatches, parser::ValueSource};
use spokesync_runtime::{KubeArgs, SYSTEM_NAMESPACE, error_line};

use self::names::Namespaces;

/// Operates a spokesync hub, through the hub's API server.
#[derive(clap::Parser)]
#[command(name = "spokesync", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten, next_help_heading = "The hub")]
    kube: KubeArgs,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Show the fleet on one screen, problems first
    Status(status::Status),
    /// Print a link that signs you in to the web console, once
    Console(console::Console),
    /// List the clusters
    Clusters(clusters::Clusters),
    /// Say where an object goes and why, or why not
    Explain(explain::Explain),
    /// Print an object as one cluster receives it
    Render(render::Render),
    /// Show what each cluster would gain, change and lose if files were applied to the hub, or a branch were merged, or between two revisions
    Diff(diff::Diff),
    /// Print objects of any type from inside clusters
    Get(inspect::Get),
    /// Print the Events from inside clusters
    Events(inspect::Events),
    /// Print the logs of pods inside clusters
    Logs(inspect::Logs),
    /// Show all that a policy or a Delivery has on one cluster, with its health and drift, down to pods
    Tree(inspect::Tree),
    /// Wait until a policy or a Delivery, as it is now, has reached its clusters
    Wait(wait::Wait),
    /// List the revisions of a policy or a Delivery, and which clusters have each
    History(history::Show),
    /// Follow, steer and approve a staged rollout, or go back to an earlier revision
    #[command(subcommand)]
    Rollout(rollout::Command),
    /// Fetch and render now, and retry what has failed
    Reconcile(steer::Reconcile),
    /// Stop a Source, a Delivery or a cluster from changing
    Suspend(steer::Suspension),
    /// Resume a suspended Source, Delivery or cluster
    Resume(steer::Suspension),
    /// Confirm deletions that the deletion brake is holding back
    Confirm(confirm::Confirm),
    /// Write the Helm chart of the hub or of the agent to a file, and print the file's path
    Chart(chart::Chart),
    /// Prepare the keys of the hub chart's store. The store's pod runs this
    #[command(hide = true)]
    StoreKeys(store_keys::StoreKeys),
    /// Manage the tokens with which clusters join
    #[command(subcommand)]
    Token(token::Command),
    /// Manage the CA that signs the certificates of the hub and its clusters
    #[command(subcommand)]
    Ca(ca::Command),
    /// Save all that the hub needs, in a file or a bucket
    Backup(backup::Backup),
    /// Write a backup into an API server on which no hub is running
    Restore(backup::Restore),
    /// Have the hub take its own Deliveries and policies from a git repository
    Bootstrap(bootstrap::Bootstrap),
    /// Move in from Flux, Argo CD or KubeStellar
    #[command(subcommand)]
    Import(import::Command),
    /// Print a script that completes commands and flags
    #[command(after_help = "Example:\n  source <(spokesync completion bash)")]
    Completion { shell: clap_complete::Shell },
}

/// The commands and their flags.
pub fn command() -> clap::Command {
    let help = "The namespace of what the command works on: the object that it names, or the hub's tokens, CA and records";
    Cli::command().mut_arg("namespace", |flag| flag.help(help).hide_default_value(true))
}

pub async fn main() -> ExitCode {
    let matches = command().get_matches();
    let cli = Cli::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());
    let has_namespace_flag = matches.value_source("namespace") == Some(ValueSource::CommandLine);
    let namespaces = Namespaces {
        object: has_namespace_flag.then(|| cli.kube.namespace.clone()),
        hub: env::var("SPOKESYNC_NAMESPACE").unwrap_or(SYSTEM_NAMESPACE.into()),
    };
    let failure = match cli.command {
        // These commands have another meaning for 1.
        Command::Diff(_) | Command::Import(import::Command::Flux(_) | import::Command::Argocd(_)) => 2,
        _ => 1,
    };
    cli.run(&namespaces).await.unwrap_or_else(|error| {
        // A broken pipe, as after `| head`, is not worth a message.
        if error.downcast_ref::<io::Error>().is_none_or(|error| error.kind() != io::ErrorKind::BrokenPipe) {
            eprintln!("error: {}", output::plain(&error_line(error.as_ref())));
        }
        failure.into()
    })
}

impl Cli {
    async fn run(self, namespaces: &Namespaces) -> anyhow::Result<ExitCode> {
        let kube = &self.kube;
        let is_about_the_fleet =
            matches!(self.command, Command::Status(_) | Command::Clusters(_) | Command::Confirm(_));
        if is_about_the_fleet && namespaces.object.is_some() {
            output::no_effect("-n", "this command is about the whole fleet");
        }
        match self.command {
            Command::Diff(diff) => return diff.run(kube, namespaces).await,
            Command::Get(get) => return get.run(kube, namespaces).await,
            Command::Events(events) => return events.run(kube, namespaces).await,
            Command::Logs(logs) => return logs.run(kube, namespaces).await,
            Command::Tree(tree) => return tree.run(kube, namespaces).await,
            Command::History(history) => return history.run(kube, namespaces).await,
            Command::Import(import) => return import.run(kube).await,
            Command::Bootstrap(bootstrap) => bootstrap.run(kube).await,
            Command::Status(status) => status.run(kube, namespaces).await,
            Command::Console(console) => console.run(kube, namespaces).await,
            Command::Clusters(clusters) => clusters.run(kube, namespaces).await,
            Command::Explain(explain) => explain.run(kube, namespaces).await,
            Command::Render(render) => render.run(kube, namespaces).await,
            Command::Wait(wait) => wait.run(kube, namespaces).await,
            Command::Rollout(command) => command.run(kube, namespaces).await,
            Command::Reconcile(reconcile) => reconcile.run(kube, namespaces).await,
            Command::Suspend(suspension) => suspension.set(true, kube, namespaces).await,
            Command::Resume(suspension) => suspension.set(false, kube, namespaces).await,
            Command::Confirm(confirm) => confirm.run(kube, namespaces).await,
            Command::Chart(chart) => chart.run(),
            Command::StoreKeys(keys) => keys.run(kube).await,
            Command::Token(command) => command.run(kube).await,
            Command::Ca(command) => command.run(kube).await,
            Command::Backup(backup) => backup.run(kube).await,
            Command::Restore(restore) => restore.run(kube).await,
            Command::Completion { shell } => {
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut Self::command(), "spokesync", &mut script);
                output::print(&String::from_utf8_lossy(&script))
            }
        }?;
        Ok(ExitCode::SUCCESS)
    }
}
