//! The `spokesync` command line. Results go to stdout, and all else to stderr. This crate is
//! internal to spokesync.

mod ca;
mod clusters;
mod confirm;
mod token;

use spokesync_runtime::KubeArgs;

/// Operates a spokesync hub, through the hub's API server.
#[derive(Debug, clap::Parser)]
#[command(name = "spokesync", version)]
pub struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten, next_help_heading = "The hub")]
    kube: KubeArgs,
}

#[derive(Debug, clap::Subcommand)]
enum Command {
    /// Tokens with which clusters join
    #[command(subcommand)]
    Token(token::Command),
    /// The CA that vouches for the hub and its clusters
    #[command(subcommand)]
    Ca(ca::Command),
    /// Let deletions go ahead that the deletion brake holds
    Confirm(confirm::Confirm),
}

impl Cli {
    pub async fn run(self) -> anyhow::Result<()> {
        match self.command {
            Command::Token(token::Command::Create(create)) => create.run(&self.kube).await,
            Command::Ca(command) => command.run(&self.kube).await,
            Command::Confirm(confirm) => confirm.run(&self.kube).await,
        }
    }
}
