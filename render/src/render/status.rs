//! A Facade's `statusFrom`.

use serde_json::{Map, Value};
use spokesync_expression::{Expression, Variables, to_cel};

use super::{Recipe, Work};

const VARIABLES: [&str; 5] = ["values", "cluster", "component", "owner", "outputs"];
const MAX_FIELD_BYTES: usize = 16 * 1024;

/// `plural` is the Facade's, which is one more name for the instance.
pub fn compile_status_field(source: &str, plural: &str) -> Result<Expression, String> {
    Expression::compile(source, &[&VARIABLES[..], &[plural]].concat())
}

impl Work<'_> {
    /// One that fails is left out, with a warning. It blocks.
    pub(super) fn status(&mut self) -> Map<String, Value> {
        let Recipe { status_from, plural, .. } = &*self.request.recipe;
        if status_from.is_empty() {
            return Map::new();
        }
        let (mut variables, mut status) = (Variables::default(), Map::new());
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
                Ok(value) => {
                    status.extend(value.map(|value| (name.clone(), value)));
                    continue;
                }
                Err(error) => error,
            };
            self.warnings.push(self.values.redact(format!("statusFrom.{name}: {error}")));
        }
        status
    }
}
