#[tokio::main]
async fn main() -> std::process::ExitCode {
    spokesync_cli::main().await
}
