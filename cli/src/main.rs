#[tokio::main(flavor = "current_thread")]
async fn main() -> std::process::ExitCode {
    spokesync_cli::main().await
}
