//! Has agents make the measurements of a rollout's checks.

use spokesync_hub_core::effects::{MeasureDone, MeasureJob, Probing};
use spokesync_proto::{
    MAX_SAMPLES,
    wire::{read::Subject, reading},
};
use spokesync_render::render::{Reader, Silence};
use spokesync_runtime::abbreviate;
use tokio::task::spawn_blocking;

/// The values that a query gives on one cluster. Returns `None` if the cluster's link has broken.
async fn sample(
    reader: &Reader,
    Probing { identity, query, .. }: &Probing,
) -> Option<Result<Vec<f64>, String>> {
    Some(match reader.read(identity, Subject::Metric(query.clone())).await {
        Ok(reading::Result::Samples(samples)) if samples.values.len() <= MAX_SAMPLES => Ok(samples.values),
        Ok(reading::Result::Failure(cause)) => Err(abbreviate(&cause, 400)),
        Ok(_) => Err("the agent's answer is to another question".into()),
        Err(Silence::Disconnected) => return None,
        Err(Silence::Late) => Err("the agent does not answer, or is too old for checks".into()),
    })
}

/// Makes one measurement. `readers` are those of the job's subject, and then of its baseline.
pub async fn measure(job: MeasureJob, readers: Vec<Reader>) -> MeasureDone {
    let MeasureJob { id, turn, subject, baseline, pass_if } = job;
    let probings = std::iter::once(&subject).chain(&baseline);
    let samples =
        futures::future::join_all(readers.iter().zip(probings).map(|(reader, it)| sample(reader, it)));
    let mut samples = samples.await.into_iter();
    let result = match samples.next().flatten() {
        None => None,
        Some(Err(cause)) => Some(Err(cause)),
        Some(Ok(results)) => {
            // A cluster of the baseline that fails gives no data. If all do, the measurement fails.
            let old = Vec::from_iter(samples.flatten().flatten().flatten());
            let old = if baseline.is_empty() { None } else { Some(old) };
            spawn_blocking(move || pass_if.judge(&results, old.as_deref())).await.ok()
        }
    };
    MeasureDone { id, turn, result }
}
