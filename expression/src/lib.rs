//! CEL over JSON, such that no expression can hang, abort or panic its caller. Internal to spokesync.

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

/// The limits on work count steps, so that they give the same verdict on every machine. This one
/// catches the few steps whose cost cannot be told beforehand.
pub const EVALUATION_DEADLINE: Duration = Duration::from_secs(2);
const MAX_SOURCE_BYTES: usize = 4096;
const OBJECT_VARIABLES: [&str; 5] = ["self", "metadata", "spec", "status", "data"];
const NO_SUCH_KEY: &str = "no such key";
const OUT_OF_RANGE: &str = "index out of range";
const TYPES: [&str; 11] =
    ["bool", "bytes", "double", "google", "int", "list", "map", "null_type", "string", "type", "uint"];

static ENV: LazyLock<Arc<Env>> = LazyLock::new(|| Arc::new(Env::stdlib()));

/// Runs a library on a user's text. If it panics, that is one more error in that text. Parsers recurse,
/// and a stack that overflows ends the process, so this one is deep; pages that are never touched cost nothing.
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

/// Variables, and a budget that the expressions over them share.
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
    /// Those of `OBJECT_VARIABLES` that any of the expressions reads.
    fn of_object<'a>(object: &Value, readers: impl Iterator<Item = &'a Expression> + Clone) -> Self {
        let mut variables = Self::default();
        for name in
            OBJECT_VARIABLES.into_iter().filter(|name| readers.clone().any(|reader| reader.reads(name)))
        {
            let part = if name == "self" { Some(object) } else { object.get(name) };
            variables.set(name, to_cel(part.cloned().unwrap_or(Value::Object(Default::default()))));
        }
        variables
    }

    /// `None` if it is null, or reads what is not there.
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
            // Also where `|| true` has hidden the error.
            if self.meter.has_run_out() {
                return Err(format!("it takes more than {MAX_STEPS} steps, or too long"));
            }
            read(&result.map_err(explain)?)
        })
    }
}

/// The library's other errors print whole values, and maps in no fixed order.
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
