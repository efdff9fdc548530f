use std::process::ExitCode;

use clap::Parser;
use spokesync_agent::Options;
use spokesync_runtime::daemon;

// The agent waits for its API server far more than it computes, and every thread costs memory.
#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let options = Options::parse();
    daemon::main(options.log_format, spokesync_agent::run(options)).await
}
