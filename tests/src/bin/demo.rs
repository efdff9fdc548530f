//! `make demo`: a hub and three clusters on this machine, and the main job from end to end.

use std::{
    fs,
    io::{self, IsTerminal, stdin, stdout},
    path::PathBuf,
};

use clap::Parser;
use spokesync_runtime::daemon::raise_file_limit;
use spokesync_tests::{
    Browser,
    demo::{self, Demo},
    repository,
};

const ENVIRONMENT: &str = ".lab/demo.env";

/// Runs a hub and three clusters on this machine.
#[derive(Parser)]
struct Options {
    /// Then add this many simulated clusters
    #[arg(long, value_name = "COUNT", value_parser = clap::value_parser!(u16).range(1..=5000))]
    simulated: Option<u16>,
    /// Save a picture of the console's first page, and end
    #[arg(long, value_name = "FILE")]
    screenshot: Option<PathBuf>,
}

fn main() -> io::Result<()> {
    let options = Options::parse();
    raise_file_limit().map_err(io::Error::other)?;
    std::env::set_current_dir(repository())?;
    println!("Starting four real Kubernetes API servers: a hub, and the clusters oslo, lima and pune.");
    println!(
        "There are no nodes, so no container runs. Kubernetes' own controllers create the pods, and the demo"
    );
    println!("marks each as ready, unless its image is {}.", demo::BAD_IMAGE);
    let lab = demo::start_lab();
    let demo = Demo::start(&lab);
    demo.tell_story();

    let _simulated = options.simulated.map(|count| demo.add_simulated_clusters(count.into()));

    if let Some(file) = options.screenshot {
        let browser = Browser::start(&lab);
        browser.sign_in(&demo.console_link());
        browser.expect("#waiting", "needs an approval");
        browser.emulate((1280, 980), "light");
        browser.screenshot(&file);
    } else if stdin().is_terminal() && stdout().is_terminal() {
        fs::create_dir_all(".lab")?;
        fs::write(ENVIRONMENT, demo.environment())?;
        println!("\n== The fleet stays up. Go on with docs/start/tutorial.md, in another terminal:");
        println!("\n. {ENVIRONMENT}\nspokesync status");
        println!("\nThis link opens the console, once. `spokesync console` prints another.");
        println!("\n{}", demo.console_link());
        println!("\nThe logs are in {}. Press Enter to stop and remove it all.", lab.folder().display());
        stdin().read_line(&mut String::new())?;
        fs::remove_file(ENVIRONMENT)?;
    } else {
        println!("\nThe fleet is removed now. It stays up only when the demo runs in a terminal.");
    }
    Ok(())
}
