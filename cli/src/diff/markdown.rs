//! A forecast as a comment on a pull request. All text that comes from a repository or a cluster is set as code, so
//! that it can neither format the comment nor mention anyone.

use spokesync_hub::preview::{Forecast, Gravity, Group, ObjectChange};
use spokesync_runtime::count;

use super::words::summary;
use crate::output::{plain, some_of};

/// GitHub refuses a comment of more than 65,536 characters. The rest is room for what a pipeline adds.
const MAX_BYTES: usize = 60_000;

pub fn comment(forecast: &Forecast) -> String {
    let errors = match forecast.errors.len() {
        0 => String::new(),
        number => format!("**{} would have errors.** ", count(number, "object")),
    };
    let heading = format!("### {errors}{}\n", summary(forecast, |bad| format!("**{bad}**")));
    // The lists say what would happen. The diffs are details, so they get the room that is left.
    let mut blocks = Vec::new();
    for (owner, errors) in &forecast.errors {
        blocks.push(Block::Line(format!("\n#### {} would have errors\n\n", code(owner))));
        blocks.extend(errors.iter().map(|error| Block::Line(format!("- {}\n", code(error)))));
    }
    for (owner, stage) in &forecast.unforeseen {
        let (owner, stage) = (code(owner), code(stage));
        blocks.push(Block::Line(format!(
            "\n{owner} may also change or lose objects after {stage}, which reads from a cluster.\n"
        )));
    }
    for (reason, clusters) in &forecast.unanswered {
        blocks.push(Block::Line(format!(
            "\n{} did not answer: {}\n",
            code(&some_of(clusters)),
            code(reason)
        )));
    }
    for Group { clusters, changes } in &forecast.groups {
        blocks.push(Block::Line(format!("\n#### {}\n\n", code(&some_of(clusters)))));
        blocks.extend(changes.iter().map(|change| Block::Line(list_item(change))));
        let diffs = changes.iter().filter(|change| !change.diff.is_empty());
        blocks.extend(diffs.map(|change| Block::Diff(details(change))));
    }
    let room = MAX_BYTES - heading.len();
    heading + &fit(&blocks, room)
}

enum Block {
    Line(String),
    Diff(String),
}

/// Joins the blocks that fit into `room` bytes, and says how many do not.
fn fit(blocks: &[Block], mut room: usize) -> String {
    let mut take = |text: &str| room.checked_sub(text.len()).map(|left| room = left).is_some();
    let lines = blocks.iter().filter_map(|block| match block {
        Block::Line(line) => Some(line),
        Block::Diff(_) => None,
    });
    let all_lines = lines.clone().count();
    let lines_shown = lines.take_while(|line| take(line)).count();
    let (mut text, mut lines_seen, mut diffs_left_out) = (String::new(), 0, 0);
    for block in blocks {
        match block {
            Block::Line(line) => {
                lines_seen += 1;
                if lines_seen <= lines_shown {
                    text += line;
                }
            }
            Block::Diff(diff) if lines_shown == all_lines && take(diff) => text += diff,
            Block::Diff(_) => diffs_left_out += 1,
        }
    }
    if lines_shown < all_lines || diffs_left_out > 0 {
        let (lines, diffs) = (count(all_lines - lines_shown, "more line"), count(diffs_left_out, "diff"));
        text += &format!(
            "\n**{lines} and {diffs} do not fit in a comment.** Run the command without `-o markdown`.\n"
        );
    }
    text
}

fn list_item(change: &ObjectChange) -> String {
    let (verb, gravity) = change.effect.verb();
    let stress = if gravity == Gravity::Grave { "**" } else { "" };
    let note = change.note.as_ref().map(|note| format!(" ({})", code(note))).unwrap_or_default();
    format!("- {stress}{verb}{stress} {}{note}\n", code(&change.object))
}

fn details(change: &ObjectChange) -> String {
    let lines: String = change.diff.lines().map(|line| plain(line) + "\n").collect();
    let fence = fence_around(&lines, 3);
    // Markdown is not read inside the line of an HTML tag, so the summary has blank lines around it.
    format!(
        "\n<details><summary>\n\n{}\n\n</summary>\n\n{fence}diff\n{lines}{fence}\n\n</details>\n",
        code(&change.object)
    )
}

fn code(text: &str) -> String {
    let text = plain(text);
    let fence = fence_around(&text, 1);
    let padding = if text.contains('`') { " " } else { "" };
    format!("{fence}{padding}{text}{padding}{fence}")
}

/// A run of at least `least` backticks that is longer than any in `text`.
fn fence_around(text: &str, least: usize) -> String {
    let longest = text.split(|c| c != '`').map(str::len).max().unwrap_or_default();
    "`".repeat(least.max(longest + 1))
}

#[cfg(test)]
mod tests {
    use spokesync_hub::preview::Effect;

    use super::*;

    fn forecast(changes: Vec<ObjectChange>) -> Forecast {
        let groups = vec![Group { clusters: vec!["oslo".parse().unwrap()], changes }];
        Forecast { groups, ..Forecast::default() }
    }

    fn change(effect: Effect, object: &str, diff: &str) -> ObjectChange {
        ObjectChange { effect, object: object.into(), note: None, diff: diff.into() }
    }

    #[test]
    fn text_from_a_repository_cannot_end_its_code_block() {
        let text =
            comment(&forecast(vec![change(Effect::Change, "Role/`@all\n# x", " ````\n+</details>\n")]));
        assert!(text.contains("- change `` Role/`@all\\n# x ``\n"), "{text}");
        assert!(text.contains("`````diff\n ````\n+</details>\n`````\n"), "{text}");
    }

    #[test]
    fn a_long_forecast_gives_up_diffs_before_it_gives_up_objects() {
        let edits = |number: usize| {
            let diff = "+a line\n".repeat(100);
            let edits =
                (0..number).map(move |index| change(Effect::Change, &format!("ConfigMap/a/{index}"), &diff));
            comment(&forecast([change(Effect::Lose, "Service/a/web", "")].into_iter().chain(edits).collect()))
        };
        let (fitting, long, endless) = (edits(5), edits(500), edits(5000));
        assert!(!fitting.contains("do not fit") && fitting.matches("```diff").count() == 5);
        assert!(
            long.contains("`ConfigMap/a/499`")
                && long.contains("```diff")
                && long.contains("**0 more lines and")
        );
        assert!(
            endless.contains("**lose** `Service/a/web`") && endless.contains("and 5000 diffs do not fit")
        );
        assert!(long.len() < 65_536 && endless.len() < 65_536);
    }
}
