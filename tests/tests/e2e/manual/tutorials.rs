//! Follows the tutorials word for word, against the fleet of `make demo`.

use std::{fs, os::unix::fs::symlink, path::Path};

use spokesync_tests::{
    demo::{self, Demo},
    isolated, repository, run, search_path,
};

use super::pages::Page;

#[test]
fn the_demo_ends_on_a_healthy_fleet_and_the_tutorials_run_against_it() {
    let lab = demo::start_lab();
    let demo = Demo::start(&lab);
    demo.tell_story();
    demo.expect_no_problems();

    let checkout = lab.folder().join("checkout");
    fs::create_dir_all(checkout.join(".lab")).unwrap();
    fs::write(checkout.join(".lab/demo.env"), demo.environment()).unwrap();
    symlink(repository().join("examples"), checkout.join("examples")).unwrap();
    for page in ["docs/start/tutorial.md", "docs/start/platform.md"] {
        follow(&Page::read(repository().join(page)), &checkout);
    }
    demo.expect_no_problems();

    let reference = fs::read_to_string(repository().join("docs/reference/metrics.md")).unwrap();
    for daemon in &demo.daemons {
        for line in daemon.probe("/metrics").lines().filter(|line| line.starts_with("# TYPE spokesync_")) {
            assert!(reference.contains(&format!("`{}`", line.split(' ').nth(2).unwrap())), "{line}");
        }
    }
}

/// Runs all of a page's commands in one shell. Each must succeed, unless it is shown to print an error.
fn follow(page: &Page, checkout: &Path) {
    let mut commands = Vec::from_iter(page.blocks().iter().flat_map(|block| block.commands()));
    commands.retain(|command| command.line.trim() != "make demo");
    let output_file = |index: usize| checkout.join(format!("output-{index}"));
    let mut script = String::from("set -e\n");
    for (index, command) in commands.iter().enumerate() {
        let fails = command.output.iter().any(|line| line.starts_with("error:"));
        let ending = if fails { " && exit 1" } else { "" };
        script += &format!("{{ {}\n}} >'{}' 2>&1{ending}\n", command.line, output_file(index).display());
    }
    let mut shell = isolated("/bin/sh".as_ref());
    let result = run(shell
        .env("PATH", search_path())
        .env("HOME", checkout)
        .current_dir(checkout)
        .args(["-c", &script]));

    for (index, command) in commands.iter().enumerate() {
        let printed = fs::read_to_string(output_file(index)).unwrap();
        let has_ended_the_script = result.is_err() && !output_file(index + 1).exists();
        assert!(!has_ended_the_script, "{} failed:\n{printed}", command.line);
        let mut lines = printed.lines();
        for shown in command.output.iter().filter(|line| !line.is_empty()) {
            assert!(
                lines.any(|line| fits(line, shown)),
                "{} should print {shown:?}:\n{printed}",
                command.line
            );
        }
    }
    (0..commands.len()).for_each(|index| fs::remove_file(output_file(index)).unwrap());
}

/// Whether a line is as the page shows it. The widths of columns may differ, and `…` stands for any text.
fn fits(line: &str, shown: &str) -> bool {
    let [line, shown] = [line, shown].map(|text| Vec::from_iter(text.split_whitespace()).join(" "));
    let mut parts = shown.split('…');
    let mut rest = line.strip_prefix(parts.next().unwrap());
    for part in parts {
        rest = if part.is_empty() {
            rest.map(|_| "")
        } else {
            rest.and_then(|rest| Some(rest.split_once(part)?.1))
        };
    }
    rest == Some("")
}
