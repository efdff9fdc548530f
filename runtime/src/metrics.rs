//! Metrics in the process's one registry. No label has a value for each workload object.

use prometheus::{
    Histogram, HistogramOpts, IntCounter, IntCounterVec, IntGauge, IntGaugeVec, Opts, core::Collector,
    proto::MetricFamily,
};

pub fn counter(name: &str, help: &str) -> IntCounter {
    register(IntCounter::new(name, help))
}

pub fn counters(name: &str, help: &str, labels: &[&str]) -> IntCounterVec {
    register(IntCounterVec::new(Opts::new(name, help), labels))
}

pub fn gauge(name: &str, help: &str) -> IntGauge {
    register(IntGauge::new(name, help))
}

/// A histogram of seconds, from 5 ms to five minutes.
pub fn durations(name: &str, help: &str) -> Histogram {
    let buckets = vec![0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 300.0];
    register(Histogram::with_opts(HistogramOpts::new(name, help).buckets(buckets)))
}

/// Makes gauges for a single scrape, which the registry does not keep. Returns `None` if there are no values.
pub fn reading<'a>(
    name: &str,
    help: &str,
    label: &str,
    values: impl Iterator<Item = (&'a str, i64)>,
) -> Option<MetricFamily> {
    readings(name, help, [label], values.map(|(key, value)| ([key], value)))
}

/// Like `reading`, with any number of labels.
pub fn readings<'a, const N: usize>(
    name: &str,
    help: &str,
    labels: [&str; N],
    values: impl Iterator<Item = ([&'a str; N], i64)>,
) -> Option<MetricFamily> {
    let gauges = IntGaugeVec::new(Opts::new(name, help), &labels).expect("metric names are valid constants");
    values.for_each(|(keys, value)| gauges.with_label_values(&keys).add(value));
    gauges.collect().pop().filter(|family| !family.get_metric().is_empty())
}

fn register<M: Collector + Clone + 'static>(metric: prometheus::Result<M>) -> M {
    let metric = metric.expect("metric names are valid constants");
    prometheus::register(Box::new(metric.clone())).expect("each metric is defined once");
    metric
}
