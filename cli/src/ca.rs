use std::{io::Write, time::Duration};

use anyhow::Context;
use jiff::Timestamp;
use spokesync_hub::join::Authority;
use spokesync_runtime::KubeArgs;

use crate::clusters;

#[derive(Debug, clap::Subcommand)]
pub enum Command {
    /// Replace the CA. The hub and its connected clusters switch to the new CA within seconds
    Rotate {
        /// How long certificates and tokens of the old CA are still accepted. After a leak, use 0s
        #[arg(long, env = "SPOKESYNC_OVERLAP", default_value = "720h", value_name = "DURATION")]
        #[arg(value_parser = humantime::parse_duration)]
        overlap: Duration,
    },
    /// Show which clusters still lack a certificate from the current CA
    Status,
}

impl Command {
    pub async fn run(self, args: &KubeArgs) -> anyhow::Result<()> {
        let kube = args.connect().await?;
        // The clusters are listed first, so that a command which cannot finish changes nothing.
        let clusters = clusters::list(&kube, "").await?;
        let authority = match self {
            Self::Status => Authority::load(&kube, &args.namespace).await?,
            Self::Rotate { overlap } => {
                let until = Timestamp::now()
                    .checked_add(overlap)
                    .ok()
                    .context("--overlap would end after the year 9999; give a shorter one")?;
                Authority::rotate(&kube, &args.namespace, until).await?
            }
        };

        let mut out = std::io::stdout().lock();
        writeln!(out, "The CA is {}.", authority.name())?;
        if let Some(end) = authority.overlap_end() {
            let verb = if end > Timestamp::now() { "ends" } else { "ended" };
            writeln!(out, "The overlap with the one before {verb} at {end:.0}.")?;
        }
        let joined = clusters.iter().filter(|(_, cluster)| cluster.spec.identity.is_some());
        let behind =
            joined.filter(|(_, c)| c.status.as_ref().is_none_or(|status| status.issuer != authority.name()));
        let behind: Vec<_> = behind.map(|(name, _)| name).collect();
        if behind.is_empty() {
            return Ok(writeln!(out, "Every cluster has a certificate from it.")?);
        }
        writeln!(
            out,
            "These clusters have yet to follow, and do so if they connect within 180 days and four rotations:"
        )?;
        Ok(behind.iter().try_for_each(|name| writeln!(out, "  {name}"))?)
    }
}
