use std::{env, process::ExitCode};

use spokesync_hub::{EXPAND_TEMPLATES, expand_templates};

fn main() -> ExitCode {
    if env::args_os().nth(1).is_some_and(|first| first == EXPAND_TEMPLATES) {
        expand_templates()
    } else {
        spokesync_hub::block_on(spokesync_cli::main())
    }
}
