//! One string as a Go template. The library's errors are rewritten, because they would quote the values of properties.

use gtmpl_ng::{Context, ExecError, FuncError, Limits, ParseError, Template, Value, funcs};
use spokesync_expression::{EVALUATION_DEADLINE, contained};

use super::scan::{Reads, scan};
use crate::clusters::Values;

/// The most output that templates may produce. No Kubernetes object can be larger.
pub const MAX_OUTPUT_BYTES: usize = 1536 * 1024;
const MAX_ITERATIONS: usize = 100_000;
/// The most memory for all the variables and arguments that are alive at once.
const MAX_MEMORY_BYTES: usize = 128 * 1024 * 1024;

pub struct Text {
    template: Template,
    pub reads: Reads,
    confidential: bool,
    /// One value's share of `MAX_MEMORY_BYTES`.
    max_value_bytes: usize,
}

/// A cluster's properties, as the value of `.` (dot) in a template.
pub struct Dot {
    context: Context,
    bytes: usize,
}

impl Dot {
    pub fn new(properties: Values) -> Self {
        let bytes = properties.iter().map(|(key, value)| key.len() + value.len() + 100).sum();
        // A missing member of an `Object` is an error, and that of a `Map` is not.
        let dot = Value::Object(properties.into_iter().map(|(key, value)| (key, value.into())).collect());
        Self { context: Context::from(dot), bytes }
    }
}

impl Text {
    /// Parses a template. Errors may quote its text, unless it is `confidential`.
    pub fn parse(text: &str, confidential: bool) -> Result<Self, String> {
        let scan = scan(text)?;
        let max_value_bytes = MAX_MEMORY_BYTES / scan.slots;
        let limits = Limits::default()
            .with_total_iterations(MAX_ITERATIONS)
            .with_output_bytes(MAX_OUTPUT_BYTES)
            .with_function_output(max_value_bytes.min(MAX_OUTPUT_BYTES))
            .with_deadline(EVALUATION_DEADLINE);
        let mut template = Template::with_limits(limits);
        template.add_func("index", index);
        template.add_func("printf", printf);
        template.add_func("eq", |args| funcs::eq(comparable(args)?));
        template.add_func("ne", |args| funcs::ne(comparable(args)?));
        let explain = |error| match error {
            ParseError::MaxParseDepth(depth) => format!("it is nested more than {depth} levels deep"),
            ParseError::WithContext(at, _) if confidential => format!("syntax error in line {}", at.line),
            ParseError::WithContext(at, cause) => format!("syntax error in line {}: {cause}", at.line),
            _ if confidential => "syntax error".into(),
            other => format!("syntax error: {other}"),
        };
        contained(|| template.parse(text).map_err(explain))?;
        Ok(Self { template, reads: scan.reads, confidential, max_value_bytes })
    }

    pub fn render(&self, dot: &Dot) -> Result<String, String> {
        if dot.bytes > self.max_value_bytes {
            return Err("it has too many variables or arguments for properties of this size".into());
        }
        contained(|| self.template.render(&dot.context).map_err(|error| explain(error, self.confidential)))
    }
}

/// Turns an error of the library into a message that quotes no value. The library returns its errors as text, so they
/// are told apart by their prefix.
fn explain(error: ExecError, confidential: bool) -> String {
    const WITHOUT_VALUES: [&str; 5] = [
        "the render ",
        "a function produced ",
        "exceeded the maximum ",
        "a comparison ",
        "only maps and objects ",
    ];
    let (line, message) = match &error {
        ExecError::Structured(error) => (format!(" in line {}", error.context.line), error.message.clone()),
        other => (String::new(), other.to_string()),
    };
    if let Some((name, _)) = message.strip_prefix("no field `").and_then(|rest| rest.split_once('`')) {
        format!("the cluster has no property {}", if confidential { "that it asks for" } else { name })
    } else if message.starts_with("template ") {
        "it calls a template that is not defined".into()
    } else if WITHOUT_VALUES.iter().any(|start| message.starts_with(start)) {
        message
    } else if message.starts_with("range over ") {
        "a range is too long".into()
    } else {
        format!(
            "the action{line} fails: it has the wrong number or type of arguments, or an index out of range"
        )
    }
}

/// Refuses to compare a string with a value of another type. In Go, `eq .replicas 3` is an error. The library would
/// quietly take the wrong branch.
fn comparable(args: &[Value]) -> Result<&[Value], FuncError> {
    let strings = args.iter().filter(|arg| matches!(arg, Value::String(_))).count();
    if strings == 0 || strings == args.len() {
        return Ok(args);
    }
    Err(FuncError::Generic(
        "a comparison mixes a string with another type; every property is a string".into(),
    ))
}

/// Replaces the library's `index`, so that a missing property gives an empty string. Go likewise gives a map's zero
/// value for a missing key.
fn index(args: &[Value]) -> Result<Value, FuncError> {
    match args {
        [Value::Object(properties), Value::String(key)] => {
            Ok(properties.get(key).cloned().unwrap_or("".into()))
        }
        _ => funcs::index(args),
    }
}

/// Runs `printf` only if its output is estimated to be within the limit. The library checks a result's size only once
/// it is made, and one format can ask for gigabytes.
fn printf(args: &[Value]) -> Result<Value, FuncError> {
    if let [Value::String(format), rest @ ..] = args {
        let size = |arg: &Value| match arg {
            Value::Number(number) if format.contains('*') => {
                number.as_i64().map_or(0, |n| n.unsigned_abs() as usize)
            }
            other => other.to_string().len(),
        };
        let widths = format.split('%').skip(1).flat_map(|verb| {
            let flags = verb.split(char::is_alphabetic).next().unwrap_or_default();
            flags.split(|c: char| !c.is_ascii_digit()).map(|digits| digits.parse().unwrap_or(0))
        });
        let sizes = rest.iter().map(size);
        // With `%[1]s`, any verb can take the largest argument.
        let content = if format.contains('[') {
            sizes.max().unwrap_or(0).saturating_mul(format.matches('%').count())
        } else {
            sizes.fold(0, usize::saturating_add)
        };
        if widths.fold(content, usize::saturating_add) > MAX_OUTPUT_BYTES {
            return Err(FuncError::Generic("the render would print too much".into()));
        }
    }
    funcs::printf(args)
}
