//! JSONPath's `match` and `search`. They replace the library's own, which compile their pattern
//! anew for each node, with no useful limit on its size.

use std::{cell::RefCell, collections::HashMap, time::Instant};

use regex::{Regex, RegexBuilder};
use serde_json::Value;
use serde_json_path::functions::{LogicalType, ValueType};
use spokesync_expression::EVALUATION_DEADLINE;

const MAX_PATTERNS: usize = 64;
const MAX_COMPILED_BYTES: usize = 1024 * 1024;

/// The state of the query that this thread is running. The library's functions can take no context.
#[derive(Default)]
struct Run {
    /// The cache of compiled patterns. The value is `None` for a malformed pattern, which matches nothing.
    compiled: HashMap<String, Option<Regex>>,
    started: Option<Instant>,
    exceeded: bool,
}

thread_local! {
    static RUN: RefCell<Run> = RefCell::default();
}

/// Runs a query. Returns `None` if its patterns exceeded a limit, because the result cannot be trusted then.
pub fn within_limits<T>(query: impl FnOnce() -> T) -> Option<T> {
    let result = query();
    (!RUN.take().exceeded).then_some(result)
}

fn test(text: &ValueType<'_>, pattern: &ValueType<'_>, wrap: fn(&str) -> String) -> LogicalType {
    let (Some(Value::String(text)), Some(Value::String(pattern))) = (text.as_value(), pattern.as_value())
    else {
        return LogicalType::False;
    };
    RUN.with_borrow_mut(|Run { compiled, started, exceeded }| {
        *exceeded |= compiled.len() > MAX_PATTERNS
            || started.get_or_insert_with(Instant::now).elapsed() > EVALUATION_DEADLINE;
        if *exceeded {
            return LogicalType::False;
        }
        let regex = compiled.entry(wrap(pattern)).or_insert_with_key(|pattern| {
            let regex = RegexBuilder::new(pattern).crlf(true).size_limit(MAX_COMPILED_BYTES).build();
            *exceeded |= matches!(regex, Err(regex::Error::CompiledTooBig(_)));
            regex.ok()
        });
        regex.as_ref().is_some_and(|regex| regex.is_match(text)).into()
    })
}

#[serde_json_path::function(name = "match")]
fn matches_whole(text: ValueType, pattern: ValueType) -> LogicalType {
    test(&text, &pattern, |pattern| format!("^(?:{pattern})$"))
}

#[serde_json_path::function(name = "search")]
fn matches_part(text: ValueType, pattern: ValueType) -> LogicalType {
    test(&text, &pattern, str::to_owned)
}
