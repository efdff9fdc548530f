//! Evaluates CEL over JSON, in such a way that no expression can hang, abort or panic its caller. This crate is
//! internal to spokesync.

pub mod check;
mod json;
pub mod lookup;
mod meter;
pub mod readiness;

use std::{
    collections::BTreeSet,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{Arc, LazyLock},
    time::Duration,
};

use cel::{
    Context, Env, ExecutionError, IdedExpr,
    common::ast::{EntryExpr, Expr},
};
use serde_json::Value;
use spokesync_runtime::abbreviate;

pub use self::json::{format_double, to_cel, to_json};
use self::meter::{MAX_STEPS, Meter};

/// A time limit for an evaluation. The other limits on work count steps, so that they give the same verdict on every
/// machine. The time limit catches the few steps whose cost cannot be known beforehand.
pub const EVALUATION_DEADLINE: Duration = Duration::from_secs(2);
const MAX_SOURCE_BYTES: usize = 4096;
const OBJECT_VARIABLES: [&str; 5] = ["self", "metadata", "spec", "status", "data"];
const NO_SUCH_KEY: &str = "no such key";
const OUT_OF_RANGE: &str = "index out of range";
const TYPES: [&str; 11] =
    ["bool", "bytes", "double", "google", "int", "list", "map", "null_type", "string", "type", "uint"];

static ENV: LazyLock<Arc<Env>> = LazyLock::new(|| Arc::new(Env::stdlib()));

/// Runs library code on a user's text, and turns a panic into an ordinary error about that text. Parsers recurse, and a
/// stack overflow ends the process, so the code runs on a deep stack. Pages of that stack that are never touched cost
/// nothing.
pub fn contained<T>(evaluate: impl FnOnce() -> Result<T, String>) -> Result<T, String> {
    const STACK_BYTES: usize = 32 * 1024 * 1024;
    let guarded =
        || catch_unwind(AssertUnwindSafe(evaluate)).unwrap_or_else(|_| Err("it cannot be evaluated".into()));
    stacker::maybe_grow(STACK_BYTES, STACK_BYTES, guarded)
}

pub struct Expression {
    metered: IdedExpr,
    reads: BTreeSet<String>,
}

impl Expression {
    pub fn compile(source: &str, variables: &[&str]) -> Result<Self, String> {
        if source.len() > MAX_SOURCE_BYTES {
            return Err(format!("it is longer than {MAX_SOURCE_BYTES} bytes"));
        }
        contained(|| {
            let program = ENV.compile(source).map_err(|errors| {
                let first = errors.errors.first().map(|e| format!(" at {}:{}: {}", e.pos.0, e.pos.1, e.msg));
                abbreviate(&format!("it does not parse{}", first.unwrap_or_default()), 300)
            })?;
            let mut free = BTreeSet::new();
            free_names(program.expression(), &[], &mut free)?;
            if let Some(name) = free.iter().find(|name| !variables.contains(name) && !TYPES.contains(name)) {
                return Err(format!("there is no variable {name}, only {}", variables.join(", ")));
            }
            let mut metered = program.expression().clone();
            meter::instrument(&mut metered);
            Ok(Self { metered, reads: free.into_iter().map(String::from).collect() })
        })
    }

    pub fn reads(&self, variable: &str) -> bool {
        self.reads.contains(variable)
    }
}

fn free_names<'a>(expr: &'a IdedExpr, bound: &[&'a str], free: &mut BTreeSet<&'a str>) -> Result<(), String> {
    let children: Vec<&IdedExpr> = match &expr.expr {
        Expr::Struct(message) => return Err(format!("there is no type {}", message.type_name)),
        Expr::Literal(_) | Expr::Unspecified => Vec::new(),
        Expr::Ident(name) => {
            if !bound.contains(&name.as_str()) {
                free.insert(name.trim_start_matches('.'));
            }
            Vec::new()
        }
        Expr::Select(select) => vec![&select.operand],
        Expr::Call(call) => call.target.as_deref().into_iter().chain(&call.args).collect(),
        Expr::List(list) => list.elements.iter().collect(),
        Expr::Map(map) => Vec::from_iter(map.entries.iter().flat_map(|entry| match &entry.expr {
            EntryExpr::MapEntry(entry) => vec![&entry.key, &entry.value],
            EntryExpr::StructField(field) => vec![&field.value],
        })),
        Expr::Comprehension(c) => {
            let inner = [bound, &[&c.iter_var, &c.accu_var], c.iter_var2.as_deref().as_slice()].concat();
            free_names(&c.loop_step, &inner, free)?;
            vec![&c.iter_range]
        }
    };
    children.into_iter().try_for_each(|child| free_names(child, bound, free))
}

/// The variables that expressions can read, and a budget of steps that those expressions share.
pub struct Variables {
    context: Context<'static, 'static>,
    meter: Meter,
}

impl Default for Variables {
    fn default() -> Self {
        let mut context = Context::with_env(ENV.clone());
        let meter = Meter::install(&mut context);
        meter.refill();
        Self { context, meter }
    }
}

impl Variables {
    /// Sets the variables of `OBJECT_VARIABLES` from `object`, but only the variables that one of `readers` reads.
    fn of_object<'a>(object: &Value, readers: impl Iterator<Item = &'a Expression> + Clone) -> Self {
        let mut variables = Self::default();
        for name in OBJECT_VARIABLES {
            if !readers.clone().any(|reader| reader.reads(name)) {
                continue;
            }
            let part = if name == "self" { Some(object) } else { object.get(name) };
            variables.set(name, to_cel(part.cloned().unwrap_or(Value::Object(Default::default()))));
        }
        variables
    }

    /// Evaluates an expression to JSON. Returns `None` if the result is null, or if the expression reads a key or an
    /// index that does not exist.
    pub fn field(&self, expression: &Expression) -> Result<Option<Value>, String> {
        match self.evaluate(expression, to_json) {
            Err(error) if error.starts_with(NO_SUCH_KEY) || error == OUT_OF_RANGE => Ok(None),
            result => result.map(|value| Some(value).filter(|value| !value.is_null())),
        }
    }

    pub fn set(&mut self, name: &str, value: impl Into<cel::Value>) {
        self.context.add_variable_from_value(name, value.into());
    }

    pub fn refill(&self) {
        self.meter.refill();
    }

    pub fn evaluate<T>(
        &self,
        expression: &Expression,
        read: impl FnOnce(&cel::Value) -> Result<T, String>,
    ) -> Result<T, String> {
        contained(|| {
            let result = self.context.resolve(&expression.metered);
            // The meter is checked whatever the result is, because `|| true` can hide the meter's error.
            if self.meter.has_run_out() {
                return Err(format!("it takes more than {MAX_STEPS} steps, or too long"));
            }
            read(&result.map_err(explain)?)
        })
    }
}

/// Turns an error into a message. Most errors get a text of our own, because the library's texts print whole values,
/// and print maps in no fixed order.
fn explain(error: ExecutionError) -> String {
    let text = match &error {
        ExecutionError::NoSuchKey(key) => format!("{NO_SUCH_KEY}: {key}"),
        ExecutionError::UndeclaredReference(name) => format!("no such function: {name}"),
        ExecutionError::DivisionByZero(_) | ExecutionError::RemainderByZero(_) => "division by zero".into(),
        ExecutionError::Overflow(..) => "integer overflow".into(),
        ExecutionError::IndexOutOfBounds(_) => OUT_OF_RANGE.into(),
        ExecutionError::UnsupportedBinaryOperator(operator, left, right) => {
            format!("no such overload: {operator} of {} and {}", left.type_of(), right.type_of())
        }
        ExecutionError::NoSuchOverload(_)
        | ExecutionError::UnexpectedType { .. }
        | ExecutionError::FunctionError { .. } => error.to_string(),
        _ => "no such overload: an operand has the wrong type".into(),
    };
    abbreviate(&text, 300)
}
