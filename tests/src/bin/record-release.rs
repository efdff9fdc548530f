//! See `tests/releases/README.md`.

use std::{path::Path, process::ExitCode};

fn main() -> ExitCode {
    let Some(folder) = std::env::args_os().nth(1) else {
        eprintln!("usage: record-release FOLDER");
        return ExitCode::from(2);
    };
    spokesync_tests::release::record(Path::new(&folder));
    ExitCode::SUCCESS
}
