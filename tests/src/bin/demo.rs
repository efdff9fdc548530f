//! `make demo`: a hub and three clusters on this machine, and the main job from end to end.

use std::{
    fs,
    io::{self, IsTerminal, stdin, stdout},
};

use spokesync_tests::{
    demo::{self, Demo},
    repository,
};

const ENVIRONMENT: &str = ".lab/demo.env";

fn main() -> io::Result<()> {
    std::env::set_current_dir(repository())?;
    println!("Starting four real Kubernetes API servers: a hub, and the clusters oslo, lima and pune.");
    println!(
        "There are no nodes, so no container runs. Kubernetes' own controllers create the pods, and the demo"
    );
    println!("marks each as ready, unless its image is {}.", demo::BAD_IMAGE);
    let lab = demo::start_lab();
    let demo = Demo::start(&lab);
    demo.tell_story();

    if stdin().is_terminal() && stdout().is_terminal() {
        fs::create_dir_all(".lab")?;
        fs::write(ENVIRONMENT, demo.environment())?;
        println!("\n== The fleet stays up. Go on with docs/start/tutorial.md, in another terminal:");
        println!("\n. {ENVIRONMENT}\nspokesync status");
        println!("\nThe logs are in {}. Press Enter to stop and remove it all.", lab.folder().display());
        stdin().read_line(&mut String::new())?;
        fs::remove_file(ENVIRONMENT)?;
    } else {
        println!("\nThe fleet is removed now. It stays up only when the demo runs in a terminal.");
    }
    Ok(())
}
