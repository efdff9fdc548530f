//! The benchmark. Each figure stands beside its floor, which is measured in the same run and in turns
//! with it. `docs/promises/performance.md` has the method.

mod agents;
mod broadcast;
mod charts;
mod components;
mod console;
mod delivery;
mod facades;
mod git;
mod heavy;
mod looking;
mod objects;
mod observe;
mod plot;
mod rendering;
mod report;
mod repository;
mod rollout;
mod scale;
mod secrets;
mod size;

use std::{fs, path::PathBuf};

pub use agents::{Agents, SimulatedCluster, Trouble};
use clap::ValueEnum;
use git::Renderer;
pub use observe::writes;
use report::Report;
use spokesync_runtime::daemon::raise_file_limit;

/// Measures spokesync against plain clients that do the same work.
#[derive(clap::Parser)]
#[command(name = "bench", args_conflicts_with_subcommands = true)]
pub struct Options {
    /// [default: all]
    parts: Vec<Part>,
    /// Only try the parts, with a few objects and clusters. The figures then mean nothing
    #[arg(long)]
    tiny: bool,
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u32).range(1..))]
    rounds: u32,
    /// Also write every round's figures here
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,
    /// Also draw the ratios here
    #[arg(long, value_name = "FILE")]
    svg: Option<PathBuf>,
    #[command(subcommand)]
    role: Option<broadcast::Role>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Part {
    /// 1,000 and 10,000 objects to two real clusters
    Delivery,
    /// Memory beside large Secrets that no policy selects
    Secrets,
    /// 1,000 and 10,000 simulated clusters
    Scale,
    /// 1,000 policies on 1,000 simulated clusters
    Policies,
    /// 1,000 kustomizations to one real cluster
    Rendering,
    /// 1,000 Helm releases on one real cluster
    Releases,
    /// 100 Deliveries from one repository, each to 500 simulated clusters
    Repository,
    /// A chart with large CRDs, from a large index
    Heavy,
    /// 1,000 and 10,000 components on one real cluster
    Components,
    /// A plain chart to 1,000 simulated clusters, and one with secrets to 200
    Charts,
    /// A staged rollout over 5,000 simulated clusters
    Rollout,
    /// 100 rollouts at once over 1,000 simulated clusters
    Rollouts,
    /// 1,000 instances of a Facade to one real cluster
    Facades,
    /// Looking into one real cluster, and into 1,000 simulated ones
    Looking,
    /// The console, with 1,000 owners on 1,000 and on 10,000 simulated clusters
    Console,
}

/// The names of all parts.
pub fn parts() -> impl Iterator<Item = String> {
    Part::value_variants().iter().map(|part| part.to_possible_value().unwrap().get_name().into())
}

pub fn run(mut options: Options) -> Result<(), String> {
    let files = raise_file_limit().map_err(|error| format!("{error:#}"))?;
    if let Some(role) = options.role {
        role.play();
        return Ok(());
    }
    if options.parts.is_empty() {
        options.parts = Part::value_variants().into();
    }
    crate::programs::use_default_memory();
    if options.tiny {
        size::make_tiny();
    } else if files < 11_000
        && options.parts.iter().any(|part| matches!(part, Part::Scale | Part::Rollout | Part::Console))
    {
        return Err(format!(
            "the large fleets need 11,000 open files, and {files} are allowed; raise `ulimit -Hn`"
        ));
    }
    let save = |report: &Report| {
        let files =
            [(&options.json, format!("{:#}\n", report.to_json())), (&options.svg, plot::draw(report))];
        for (path, text) in files {
            let Some(path) = path else { continue };
            fs::write(path, text).map_err(|error| format!("cannot write {path:?}: {error}"))?;
        }
        Ok::<_, String>(())
    };

    // It is saved before the run and after each part, so that neither a wrong path nor a part that fails costs an hour.
    let mut report = Report::default();
    save(&report)?;
    for part in options.parts {
        let sections = match part {
            Part::Delivery => vec![delivery::measure(options.rounds)],
            Part::Secrets => vec![secrets::measure(options.rounds)],
            Part::Scale => scale::measure_fleets(options.rounds),
            Part::Policies => vec![scale::measure_policies(options.rounds)],
            Part::Rollout => vec![rollout::measure(options.rounds)],
            Part::Facades => vec![facades::measure(options.rounds)],
            Part::Looking => looking::measure(options.rounds),
            Part::Console => vec![console::measure(options.rounds)],
            Part::Charts => vec![charts::measure(options.rounds)],
            Part::Rendering => vec![rendering::measure(options.rounds, Renderer::Kustomize)],
            Part::Releases => vec![rendering::measure(options.rounds, Renderer::Helm)],
            Part::Repository => vec![repository::measure(options.rounds)],
            Part::Heavy => vec![heavy::measure(options.rounds)],
            Part::Components => vec![components::measure(options.rounds)],
            Part::Rollouts => vec![rollout::measure_many(options.rounds)],
        };
        sections.iter().for_each(|section| println!("{section}"));
        report.sections.extend(sections);
        save(&report)?;
    }
    Ok(())
}

/// Runs both, and in every other round the second goes first.
fn in_turns<A, B>(round: u32, a: impl FnOnce() -> A, b: impl FnOnce() -> B) -> (A, B) {
    if round.is_multiple_of(2) {
        (a(), b())
    } else {
        let b = b();
        (a(), b)
    }
}
