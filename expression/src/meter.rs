//! A cost limit for CEL, which the library lacks: a short expression can run for years or fill all
//! memory. Each operand is routed through a function that charges for its size before it is used.

use std::{
    mem,
    sync::{Arc, Mutex, PoisonError},
    time::Instant,
};

use cel::{
    Context, ExecutionError, FunctionContext, IdedExpr,
    common::{
        ast::{CallExpr, EntryExpr, Expr, operators},
        types::{CelBytes, CelList, CelString},
        value::{CowVal, Val},
    },
};

use crate::EVALUATION_DEADLINE;

/// The budget of an evaluation, in steps. Each value costs one step, and one more for every 16 bytes of text.
pub const MAX_STEPS: u64 = 250_000;
/// `OPERAND` and `RANGE` are the names of the meter's functions. No CEL source text can spell these names.
const OPERAND: &str = "@operand";
const RANGE: &str = "@range";

/// Routes the operands of `expr` through the meter.
pub fn instrument(expr: &mut IdedExpr) {
    match &mut expr.expr {
        Expr::Call(call) => {
            // The library recognizes the steps that macros expand to by their shape, so that shape must not change.
            let is_macro_step = call.args.iter().any(has_accumulator);
            // Indexing a value, or asking for its size, costs the same however large the value is.
            let looks_only = [operators::INDEX, "size"].contains(&call.func_name.as_str());
            let operands = call.target.as_deref_mut().into_iter().chain(&mut call.args);
            for (index, operand) in operands.enumerate() {
                let is_free = is_macro_step || looks_only && index == 0;
                if is_free { instrument(operand) } else { route(operand, OPERAND) }
            }
        }
        Expr::Comprehension(comprehension) => {
            route(&mut comprehension.iter_range, RANGE);
            instrument(&mut comprehension.loop_step);
        }
        Expr::List(list) => list.elements.iter_mut().for_each(|element| route(element, OPERAND)),
        Expr::Map(map) => {
            for entry in &mut map.entries {
                if let EntryExpr::MapEntry(entry) = &mut entry.expr {
                    route(&mut entry.key, OPERAND);
                    route(&mut entry.value, OPERAND);
                }
            }
        }
        Expr::Select(select) => instrument(&mut select.operand),
        Expr::Ident(_) | Expr::Literal(_) | Expr::Struct(_) | Expr::Unspecified => {}
    }
}

fn route(expr: &mut IdedExpr, function: &str) {
    instrument(expr);
    let id = expr.id;
    let args = vec![mem::take(expr)];
    *expr = IdedExpr { id, expr: Expr::Call(CallExpr { func_name: function.into(), target: None, args }) };
}

fn has_accumulator(expr: &IdedExpr) -> bool {
    matches!(&expr.expr, Expr::Ident(name) if name.starts_with('@'))
}

#[derive(Clone)]
pub struct Meter(Arc<Mutex<Budget>>);

struct Budget {
    steps: u64,
    started: Instant,
}

type Function = Box<
    dyn for<'a, 'b> Fn(&mut FunctionContext<'a, 'b>) -> Result<CowVal<'a, 'b>, ExecutionError> + Send + Sync,
>;

impl Meter {
    pub fn install(context: &mut Context<'_, '_>) -> Self {
        let meter = Self(Arc::new(Mutex::new(Budget { steps: 0, started: Instant::now() })));
        let for_operands = meter.clone();
        let for_ranges = meter.clone();
        let operand: Function = Box::new(move |call| for_operands.pass(call));
        let range: Function = Box::new(move |call| for_ranges.pass(call).map(in_stable_order));
        // No other function has these names, so adding them cannot fail.
        let _ = context.add_function(OPERAND, operand);
        let _ = context.add_function(RANGE, range);
        meter
    }

    pub fn refill(&self) {
        self.with(|budget| *budget = Budget { steps: MAX_STEPS, started: Instant::now() });
    }

    pub fn has_run_out(&self) -> bool {
        self.with(|budget| budget.steps == 0)
    }

    fn with<T>(&self, act: impl FnOnce(&mut Budget) -> T) -> T {
        act(&mut self.0.lock().unwrap_or_else(PoisonError::into_inner))
    }

    fn pass<'a, 'b>(&self, call: &mut FunctionContext<'a, 'b>) -> Result<CowVal<'a, 'b>, ExecutionError> {
        let affordable = |value: &CowVal<'_, '_>| {
            self.with(|budget| {
                if budget.started.elapsed() > EVALUATION_DEADLINE {
                    budget.steps = 0;
                }
                charge(value.as_ref(), &mut budget.steps)
            })
        };
        call.args.pop().filter(affordable).ok_or(ExecutionError::MissingArgumentOrTarget)
    }
}

/// Subtracts the cost of `value`, and of all that it contains, from `steps`. Returns whether any steps are left.
fn charge(value: &dyn Val, steps: &mut u64) -> bool {
    let text = value.downcast_ref::<CelString>().map(|text| text.inner().len());
    let bytes = text.or_else(|| value.downcast_ref::<CelBytes>().map(|bytes| bytes.inner().len()));
    *steps = steps.saturating_sub(1 + bytes.unwrap_or(0) as u64 / 16);
    if let Some(iterable) = value.as_iterable() {
        let mut items = iterable.iter();
        let map = if is_map(value) { value.as_indexer() } else { None };
        while let Some(item) = items.next().filter(|item| charge(*item, steps)) {
            if let Some(map) = map
                && let Ok(member) = map.get(item)
            {
                charge(member.as_ref(), steps);
            }
        }
    }
    *steps > 0
}

fn is_map(value: &dyn Val) -> bool {
    value.get_type().name() == "map"
}

/// Replaces a map by the sorted list of its keys. A map yields its keys in a different order on each run, which would
/// make a result flap.
fn in_stable_order<'a, 'b>(range: CowVal<'a, 'b>) -> CowVal<'a, 'b> {
    if !is_map(range.as_ref()) {
        return range;
    }
    let Some(map) = range.as_iterable() else { return range };
    let mut items = map.iter();
    let mut keys = Vec::new();
    while let Some(key) = items.next() {
        keys.push(key.clone_as_boxed());
    }
    keys.sort_by_cached_key(|key| {
        cel::Value::try_from(key.as_ref())
            .ok()
            .and_then(|key| TryInto::<cel::objects::Key>::try_into(key).ok())
    });
    CowVal::owned(CelList::from(keys))
}
