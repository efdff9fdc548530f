use std::process::ExitCode;

use clap::Parser;
use spokesync_hub::Options;
use spokesync_runtime::daemon;

#[tokio::main]
async fn main() -> ExitCode {
    let options = Options::parse();
    daemon::main(options.log_format, spokesync_hub::run(options)).await
}
