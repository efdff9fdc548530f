//! `make chaos DURATION=20m SEED=1`

use std::process::ExitCode;

fn main() -> ExitCode {
    let args: Vec<_> = std::env::args().skip(1).collect();
    let parsed = args
        .first()
        .and_then(|text| humantime::parse_duration(text).ok())
        .zip(args.get(1).and_then(|text| text.parse().ok()));
    let Some((duration, seed)) = parsed else {
        eprintln!("usage: chaos DURATION SEED, as in `chaos 20m 1`");
        return ExitCode::from(2);
    };
    let verdict = spokesync_tests::chaos::run(duration, seed);
    println!("{verdict}");
    if verdict.violations.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
