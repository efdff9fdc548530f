//! A Delivery's custom rule for when an object is ready. The hub validates the rule, and the agent evaluates it.

use serde_json::Value;

use crate::{Expression, OBJECT_VARIABLES, Variables};

pub struct Rule {
    ready_if: Expression,
    failed_if: Option<Expression>,
}

#[derive(Debug, PartialEq)]
pub enum Readiness {
    Ready,
    NotYet(String),
    Failed,
}

impl Rule {
    /// Compiles the rule's two CEL expressions. `failed_if` may be empty.
    pub fn compile(ready_if: &str, failed_if: &str) -> Result<Self, String> {
        let compile = |field, source| {
            Expression::compile(source, &OBJECT_VARIABLES).map_err(|error| format!("{field}: {error}"))
        };
        let failed_if = if failed_if.is_empty() { None } else { Some(compile("failedIf", failed_if)?) };
        Ok(Self { ready_if: compile("readyIf", ready_if)?, failed_if })
    }

    /// Evaluates the rule on an object. An evaluation error can quote the object, so for a Secret the error is left
    /// out.
    pub fn judge(&self, object: &Value, is_secret: bool) -> Readiness {
        let generations =
            object["status"]["observedGeneration"].as_i64().zip(object["metadata"]["generation"].as_i64());
        if generations.is_some_and(|(observed, latest)| observed != latest) {
            return Readiness::NotYet("its controller has not observed its latest generation".into());
        }
        let variables = Variables::of_object(object, self.failed_if.iter().chain([&self.ready_if]));
        let holds = |expression| {
            variables.evaluate(expression, |value| match value {
                cel::Value::Bool(truth) => Ok(*truth),
                _ => Err("it is not true or false".into()),
            })
        };
        if self.failed_if.as_ref().is_some_and(|failed_if| holds(failed_if) == Ok(true)) {
            return Readiness::Failed;
        }
        match holds(&self.ready_if) {
            Ok(true) => Readiness::Ready,
            Err(error) if !is_secret => Readiness::NotYet(format!("readyIf does not hold: {error}")),
            _ => Readiness::NotYet("readyIf does not hold".into()),
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn failure_goes_first_and_what_is_missing_stale_or_too_costly_is_not_ready_yet() {
        let rule = Rule::compile("status.phase != 'New'", "self.status.phase == 'Lost'").unwrap();
        let judge = |status| rule.judge(&json!({"metadata": {"generation": 2}, "status": status}), false);
        assert_eq!(judge(json!({"phase": "Up", "observedGeneration": 2})), Readiness::Ready);
        assert_eq!(judge(json!({"phase": "Lost"})), Readiness::Failed);
        for status in [json!({}), json!({"phase": "New"}), json!({"phase": "Lost", "observedGeneration": 1})]
        {
            assert!(matches!(judge(status), Readiness::NotYet(_)));
        }
        let costly = Rule::compile("data.all(a, data.all(b, data.all(c, true)))", "").unwrap();
        let judge = |length| costly.judge(&json!({"data": vec![0; length]}), true);
        assert_eq!(
            [judge(2), judge(500)],
            [Readiness::Ready, Readiness::NotYet("readyIf does not hold".into())]
        );
    }
}
