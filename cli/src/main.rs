use std::process::ExitCode;

use clap::Parser;
use spokesync_cli::Cli;

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    match Cli::parse().run().await {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {}", spokesync_runtime::error_line(error.as_ref()));
            ExitCode::FAILURE
        }
    }
}
