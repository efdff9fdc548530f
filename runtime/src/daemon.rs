//! What the hub and the agent share as processes: logs, probes, metrics and a clean shutdown.

use std::{
    fmt::Display,
    io::{self, IsTerminal},
    net::SocketAddr,
    process::ExitCode,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use anyhow::{Context, anyhow};
use axum::{Router, http::StatusCode, routing::get};
use prometheus::proto::MetricFamily;
use tokio::{
    net::{TcpListener, TcpSocket},
    signal::unix::{SignalKind, signal},
};
use tracing_subscriber::EnvFilter;

use crate::{Backoff, error_line};

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
pub enum LogFormat {
    Text,
    Json,
}

/// Logs to stderr, runs `daemon`, and logs its error as one line. `RUST_LOG` sets the level.
pub async fn main(format: LogFormat, daemon: impl Future<Output = anyhow::Result<()>>) -> ExitCode {
    // `kube`'s log is off because it logs each failed request, which our caller also reports, once and with more
    // context.
    let filter = EnvFilter::try_from_default_env().unwrap_or_else(|_| EnvFilter::new("info,kube_client=off"));
    let logs = tracing_subscriber::fmt().with_env_filter(filter).with_writer(io::stderr).with_target(false);
    match format {
        LogFormat::Text => logs.with_ansi(io::stderr().is_terminal()).init(),
        LogFormat::Json => logs.json().flatten_event(true).init(),
    }
    match daemon.await {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            tracing::error!("{}", error_line(error.as_ref()));
            ExitCode::FAILURE
        }
    }
}

/// Starts to catch SIGTERM and SIGINT. The returned future completes when either signal arrives.
pub fn termination() -> io::Result<impl Future<Output = ()>> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
        tracing::info!("shutting down");
    })
}

pub fn listen(address: SocketAddr, flag: &str) -> anyhow::Result<TcpListener> {
    let listen = || {
        let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        socket.set_reuseaddr(true)?;
        socket.bind(address)?;
        // After a restart a whole fleet dials at once. The kernel caps this at `net.core.somaxconn`.
        socket.listen(65_535)
    };
    listen()
        .map_err(|error| anyhow!("cannot listen on {address}: {error}; choose another address with {flag}"))
}

/// Raises the limit on open files, and returns the new limit. Each connection is an open file, and the usual soft limit
/// is only 1,024.
pub fn raise_file_limit() -> anyhow::Result<u64> {
    rlimit::increase_nofile_limit(u64::MAX).context("cannot raise the limit on open files")
}

/// What `/readyz` answers.
#[derive(Clone, Default)]
pub struct Readiness(Arc<AtomicBool>);

impl Readiness {
    pub fn set_ready(&self) {
        self.0.store(true, Ordering::Relaxed);
    }
}

/// Serves `/metrics`, `/healthz` and `/readyz`. `readings` gives the metrics that are worked out only when
/// someone asks. Returns only with an error.
pub async fn serve_probes<F: Future<Output = Vec<MetricFamily>> + Send>(
    address: SocketAddr,
    readiness: Readiness,
    readings: impl Fn() -> F + Clone + Send + Sync + 'static,
) -> anyhow::Result<()> {
    let listener = listen(address, "--metrics-listen")?;
    tracing::info!(address = %listener.local_addr()?, "serving metrics and probes");
    let ready = async move || {
        if readiness.0.load(Ordering::Relaxed) {
            (StatusCode::OK, "ok\n")
        } else {
            (StatusCode::SERVICE_UNAVAILABLE, "starting; the log says what it is waiting for\n")
        }
    };
    let metrics = async move || {
        let mut families = readings().await;
        families.extend(prometheus::gather());
        match prometheus::TextEncoder::new().encode_to_string(&families) {
            Ok(text) => Ok(([(http::header::CONTENT_TYPE, prometheus::TEXT_FORMAT)], text)),
            Err(error) => Err((StatusCode::INTERNAL_SERVER_ERROR, error.to_string())),
        }
    };
    let routes = Router::new()
        .route("/metrics", get(metrics))
        .route("/healthz", get(async || "ok\n"))
        .route("/readyz", get(ready));
    axum::serve(listener, routes).await.context("the metrics server ended")
}

/// Retries a step that the daemon cannot go on without, until it succeeds. So the daemon survives an API server that is
/// down, or RBAC rights that have yet to be granted.
pub async fn insist<T, E: Display, F: Future<Output = Result<T, E>>>(
    step: &str,
    mut attempt: impl FnMut() -> F,
) -> T {
    let mut backoff = Backoff::jittered(Duration::from_millis(250), Duration::from_secs(10));
    loop {
        match attempt().await {
            Ok(value) => return value,
            Err(error) => tracing::warn!(error = %format_args!("{error:#}"), "cannot {step}; retrying"),
        }
        tokio::time::sleep(backoff.next_delay()).await;
    }
}
