use std::process::ExitCode;

use clap::Parser;
use spokesync_hub::Options;
use spokesync_runtime::daemon;

#[tokio::main]
async fn main() -> ExitCode {
    let options = Options::parse();
    // As a task, it hands work to the others without waking another thread.
    let format = options.log_format;
    daemon::main(format, async { tokio::spawn(spokesync_hub::run(options)).await? }).await
}
