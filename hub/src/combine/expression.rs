//! CEL expressions over one row.

use std::{
    collections::{BTreeSet, HashMap},
    sync::{Arc, LazyLock},
    time::SystemTime,
};

use cel::{
    Context, Env, ExecutionError, IdedExpr,
    common::ast::{EntryExpr, Expr},
};
use jiff::Timestamp;
use serde_json::Value;
use spokesync_runtime::abbreviate;

use super::{
    datum::Datum,
    meter::{self, MAX_STEPS, Meter},
};
use crate::jobs::contained;

const MAX_SOURCE_BYTES: usize = 4096;
const MAX_VALUE_BYTES: usize = 64 * 1024;
const VARIABLES: [&str; 4] = ["inventory", "obj", "returned", "propagation"];
const TYPES: [&str; 11] =
    ["bool", "bytes", "double", "google", "int", "list", "map", "null_type", "string", "type", "uint"];

static ENV: LazyLock<Arc<Env>> = LazyLock::new(|| Arc::new(Env::stdlib()));

pub struct Expression {
    metered: IdedExpr,
    pub reads_object: bool,
}

impl Expression {
    pub fn compile(source: &str) -> Result<Self, String> {
        if source.len() > MAX_SOURCE_BYTES {
            return Err(format!("it is longer than {MAX_SOURCE_BYTES} bytes"));
        }
        let program = contained(|| {
            ENV.compile(source).map_err(|errors| {
                let first = errors.errors.first().map(|e| format!(" at {}:{}: {}", e.pos.0, e.pos.1, e.msg));
                abbreviate(&format!("it does not parse{}", first.unwrap_or_default()), 300)
            })
        })?;
        let mut free = BTreeSet::new();
        free_names(program.expression(), &[], &mut free)?;
        if let Some(name) = free.iter().find(|name| !VARIABLES.contains(name) && !TYPES.contains(name)) {
            return Err(format!("there is no variable {name}, only {}", VARIABLES.join(", ")));
        }
        let mut metered = program.expression().clone();
        meter::instrument(&mut metered);
        Ok(Self { metered, reads_object: free.contains("obj") })
    }
}

fn free_names<'a>(expr: &'a IdedExpr, bound: &[&'a str], free: &mut BTreeSet<&'a str>) -> Result<(), String> {
    let children: Vec<&IdedExpr> = match &expr.expr {
        Expr::Struct(message) => return Err(format!("there is no type {}", message.type_name)),
        Expr::Literal(_) | Expr::Unspecified => Vec::new(),
        Expr::Ident(name) => {
            free.extend((!bound.contains(&name.as_str())).then(|| name.trim_start_matches('.')));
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

/// The variables of one object, and of one of its clusters at a time.
pub struct Scope {
    context: Context<'static, 'static>,
    meter: Meter,
}

impl Scope {
    pub fn new(object: &[u8]) -> Self {
        let mut context = Context::with_env(ENV.clone());
        let meter = Meter::install(&mut context);
        context.add_variable_from_value("obj", map_of(object));
        Self { context, meter }
    }

    pub fn enter_cluster(&mut self, name: &str, status: &[u8], changed_at: Option<Timestamp>) {
        let never = || chrono::DateTime::from_timestamp(-62_135_596_800, 0).unwrap_or_default();
        let changed_at = changed_at.map_or_else(never, |time| SystemTime::from(time).into()).fixed_offset();
        for (variable, member, value) in [
            ("inventory", "name", name.into()),
            ("returned", "status", map_of(status)),
            ("propagation", "lastReturnedUpdateTimestamp", cel::Value::Timestamp(changed_at)),
        ] {
            self.context.add_variable_from_value(variable, HashMap::from([(member, value)]));
        }
    }

    /// The expressions of one row share one budget.
    pub fn begin_row(&self) {
        self.meter.refill();
    }

    pub fn evaluate(&self, expression: &Expression) -> Result<Datum, String> {
        let datum = contained(|| {
            let result = self.context.resolve(&expression.metered);
            // Also where `|| true` has hidden the error.
            if self.meter.has_run_out() {
                return Err(format!("the row takes more than {MAX_STEPS} steps, or too long"));
            }
            Datum::of(&result.map_err(explain)?)
        })?;
        if datum.bytes() > MAX_VALUE_BYTES {
            return Err(format!("the value is larger than {MAX_VALUE_BYTES} bytes"));
        }
        Ok(datum)
    }
}

/// Anything but a JSON object is an empty map.
fn map_of(json: &[u8]) -> cel::Value {
    to_cel(Value::Object(serde_json::from_slice(json).unwrap_or_default()))
}

/// The library's own conversion makes `uint` of a count, to which no literal can then be added.
fn to_cel(value: Value) -> cel::Value {
    match value {
        Value::Null => cel::Value::Null,
        Value::Bool(truth) => cel::Value::Bool(truth),
        Value::Number(n) => {
            n.as_i64().map_or_else(|| cel::Value::Float(n.as_f64().unwrap_or(f64::NAN)), cel::Value::Int)
        }
        Value::String(text) => text.into(),
        Value::Array(items) => Vec::from_iter(items.into_iter().map(to_cel)).into(),
        Value::Object(members) => {
            members.into_iter().map(|(key, member)| (key, to_cel(member))).collect::<HashMap<_, _>>().into()
        }
    }
}

/// The library's other errors print whole values, and maps in no fixed order.
fn explain(error: ExecutionError) -> String {
    let text = match &error {
        ExecutionError::NoSuchKey(key) => format!("no such key: {key}"),
        ExecutionError::UndeclaredReference(name) => format!("no such function: {name}"),
        ExecutionError::DivisionByZero(_) | ExecutionError::RemainderByZero(_) => "division by zero".into(),
        ExecutionError::Overflow(..) => "integer overflow".into(),
        ExecutionError::IndexOutOfBounds(_) => "index out of range".into(),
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
