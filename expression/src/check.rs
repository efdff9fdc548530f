//! The `passIf` of a rollout's check.

use crate::{Expression, Variables, format_double};

pub struct PassIf(Expression);

impl PassIf {
    pub fn compile(source: &str) -> Result<Self, String> {
        Expression::compile(source, &["result", "baseline"]).map(Self)
    }

    pub fn reads_the_baseline(&self) -> bool {
        self.0.reads("baseline")
    }

    /// Judges one measurement, and returns why it has failed if it has. `results` has the value of each series.
    /// `baseline` has those from the clusters with the old revision, or is `None` if there is no such cluster.
    pub fn judge(&self, results: &[f64], baseline: Option<&[f64]>) -> Result<(), String> {
        let lacks_data = |values: &[f64]| values.is_empty() || values.iter().any(|value| value.is_nan());
        if lacks_data(results) {
            return Err("the query gives no data".into());
        }
        if baseline.is_some_and(lacks_data) {
            return Err("the query gives no data on the clusters with the old revision".into());
        }
        let baseline = baseline.map(median);
        let mut variables = Variables::default();
        variables.set("baseline", baseline.map_or(cel::Value::Null, cel::Value::Float));
        for result in results {
            variables.set("result", cel::Value::Float(*result));
            let holds = variables.evaluate(&self.0, |value| match value {
                cel::Value::Bool(truth) => Ok(*truth),
                _ => Err("it is not true or false".into()),
            });
            let mut values = format!("result {}", format_double(*result));
            if self.reads_the_baseline() {
                values += &format!(" and baseline {}", baseline.map_or("null".into(), format_double));
            }
            match holds {
                Ok(true) => {}
                Ok(false) => return Err(format!("passIf is false for {values}")),
                Err(error) => return Err(format!("passIf fails for {values}: {error}")),
            }
        }
        Ok(())
    }
}

/// `values` must not be empty.
fn median(values: &[f64]) -> f64 {
    let mut sorted = values.to_vec();
    sorted.sort_by(f64::total_cmp);
    f64::midpoint(sorted[(sorted.len() - 1) / 2], sorted[sorted.len() / 2])
}

#[cfg(test)]
mod tests {
    use super::*;

    fn judge(source: &str, results: &[f64], baseline: Option<&[f64]>) -> String {
        PassIf::compile(source).unwrap().judge(results, baseline).err().unwrap_or("passed".into())
    }

    #[test]
    fn every_series_must_pass_and_no_data_never_does() {
        assert_eq!(judge("result < 1", &[0.5, 0.0], None), "passed");
        assert_eq!(judge("result == 1", &[1.0], None), "passed");
        assert_eq!(judge("result < 1", &[0.5, 2.0], None), "passIf is false for result 2");
        assert_eq!(judge("true", &[], None), "the query gives no data");
        assert_eq!(judge("!(result > 1)", &[f64::NAN], None), "the query gives no data");
        assert!(judge("result", &[1.0], None).contains("not true or false"));
    }

    #[test]
    fn the_baseline_is_the_median_and_is_null_only_without_old_clusters() {
        let relative = "baseline == null || result <= baseline * 1.5";
        assert_eq!(judge(relative, &[3.0], Some(&[100.0, 2.0, 1.0])), "passed");
        assert_eq!(
            judge(relative, &[3.5], Some(&[1.0, 3.0])),
            "passIf is false for result 3.5 and baseline 2"
        );
        assert_eq!(judge(relative, &[9.0], None), "passed");
        assert!(judge(relative, &[9.0], Some(&[])).contains("no data on the clusters"));
        assert!(judge("result <= baseline", &[9.0], None).starts_with("passIf fails"));
    }
}
