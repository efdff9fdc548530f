use std::{env, process::ExitCode};

use clap::Parser;
use spokesync_hub::{EXPAND_TEMPLATES, Options, expand_templates};
use spokesync_runtime::daemon;

// The C library's allocator keeps what a large render has freed, once for each thread that has run one.
#[global_allocator]
static ALLOCATOR: tikv_jemallocator::Jemalloc = tikv_jemallocator::Jemalloc;

fn main() -> ExitCode {
    if env::args_os().nth(1).is_some_and(|first| first == EXPAND_TEMPLATES) {
        expand_templates()
    } else {
        serve()
    }
}

fn serve() -> ExitCode {
    let options = Options::parse();
    // The hub runs as a spawned task, so that it can hand work to other tasks without waking another thread.
    let format = options.log_format;
    spokesync_hub::block_on(daemon::main(format, async { tokio::spawn(spokesync_hub::run(options)).await? }))
}
