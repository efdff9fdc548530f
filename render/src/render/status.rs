//! A Facade's `statusFrom`.

use serde_json::{Map, Value};
use spokesync_expression::{Expression, Variables, to_cel};

use super::{Recipe, Work};

const VARIABLES: [&str; 5] = ["values", "cluster", "component", "owner", "outputs"];
const MAX_FIELD_BYTES: usize = 16 * 1024;

/// Compiles one field of `statusFrom`. `plural` is the Facade's plural name, by which the expression can also refer to
/// the instance.
pub fn compile_status_field(source: &str, plural: &str) -> Result<Expression, String> {
    Expression::compile(source, &[&VARIABLES[..], &[plural]].concat())
}

/// The result of evaluating `statusFrom` for an instance.
#[derive(Clone, Debug, Default)]
pub struct StatusFields {
    pub values: Map<String, Value>,
    /// The error of the first field that has failed, and so is left out.
    pub error: Option<String>,
}

impl Work<'_> {
    /// Evaluates `statusFrom`. A field that fails is left out, with a warning. This blocks the thread.
    pub(super) fn status(&mut self) -> StatusFields {
        let Recipe { status_from, plural, .. } = &*self.request.recipe;
        if status_from.is_empty() {
            return StatusFields::default();
        }
        let mut variables = Variables::default();
        let mut status = StatusFields::default();
        for (name, value) in self.context().as_object().into_iter().flatten() {
            variables.set(name, to_cel(value.clone()));
        }
        for (name, source) in status_from {
            let error = match compile_status_field(source, plural)
                .and_then(|expression| variables.field(&expression))
            {
                Ok(Some(value)) if value.to_string().len() > MAX_FIELD_BYTES => {
                    format!("it is larger than {} KiB", MAX_FIELD_BYTES >> 10)
                }
                Ok(Some(value)) => {
                    status.values.insert(name.clone(), value);
                    continue;
                }
                Ok(None) => continue,
                Err(error) => error,
            };
            let warning = self.values.redact(format!("statusFrom.{name}: {error}"));
            status.error.get_or_insert_with(|| warning.clone());
            self.warnings.push(warning);
        }
        status
    }
}
