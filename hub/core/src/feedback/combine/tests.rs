use jiff::Timestamp;
use proptest::{collection::vec, prelude::*, sample::select};
use serde_json::{Value, json};
use spokesync_proto::GroupKind;

use super::*;
use crate::model::{
    ObjectStatus,
    testing::{seeded, with_deep_stack, yaml},
};

/// A combiner with one object, under a Binding that names the collectors `a` and `b`.
#[derive(Default)]
struct Rig {
    combiner: Combiner,
    statuses: ObjectStatuses,
    destinations: BTreeSet<ClusterName>,
    object: Value,
    running: Vec<CombineJob>,
}

fn subject() -> Subject {
    (GroupKind::new("apps", "Deployment").object("shop", "web"), "p".into())
}

impl Rig {
    fn update(&mut self, moved: &BTreeSet<ClusterName>) {
        let json = self.object.to_string();
        let original = Original { substance: Digest::of(&json), json: json.into() };
        let named = ["a".into(), "b".into()];
        let request = CombineRequest {
            named: &named,
            original: Some(&original),
            destinations: &self.destinations,
            moved,
        };
        self.combiner.update(&subject(), request);
    }

    fn set_destination(&mut self, cluster: &str, selected: bool) {
        let cluster: ClusterName = cluster.parse().unwrap();
        if selected {
            self.destinations.insert(cluster.clone());
        } else {
            self.destinations.remove(&cluster);
        }
        self.update(&[cluster].into());
    }

    fn report(&mut self, cluster: &str, status: &Value) {
        let cluster: ClusterName = cluster.parse().unwrap();
        let status =
            ObjectStatus { json: status.to_string().into(), generation: 1, applied: None, changed_at: None };
        self.statuses.record(&cluster, &subject().0, Some(status), Timestamp::UNIX_EPOCH);
        self.combiner.update_row(&subject().0, &cluster);
    }

    /// Finishes the jobs under way and starts the next. Returns how many rows were evaluated.
    fn step(&mut self) -> usize {
        let mut rows = 0;
        for job in mem::take(&mut self.running) {
            let done = job.run();
            rows += if let CombineDone::Evaluated(_, rows) = &done { rows.len() } else { 0 };
            self.combiner.finish(done);
        }
        if !self.combiner.take_changes().outdated.is_empty() {
            self.update(&BTreeSet::new());
        }
        self.running.extend(std::iter::from_fn(|| self.combiner.next_job(&self.statuses)));
        rows
    }

    fn work(&mut self) -> usize {
        let mut rows = self.step();
        while !self.running.is_empty() {
            rows += self.step();
        }
        rows
    }

    /// A rig with `spec` as collector `a`, and four clusters, of which `north` has not reported.
    fn with_collector(spec: Value) -> Self {
        let mut rig =
            Self { object: json!({"spec": {"replicas": 3}, "large": vec!["x"; 3000]}), ..Self::default() };
        rig.combiner.set_collector("a", Some(&serde_json::from_value(spec).unwrap()));
        for cluster in ["west", "south", "north", "east"] {
            rig.set_destination(cluster, true);
        }
        for (cluster, status) in
            [("west", "{up: 1, v: '2.5'}"), ("east", "{up: 3, v: 1.0}"), ("south", "{up: 1, v: many}")]
        {
            rig.report(cluster, &yaml(status));
        }
        with_deep_stack(|| rig.work());
        rig
    }

    fn result(&self) -> CollectorResult {
        let errors = self.combiner.errors_of("a");
        self.combiner.results(&subject()).unwrap().0.pop().unwrap_or_else(|| panic!("{errors:?}"))
    }
}

/// A collector's result as text: its rows, then `!cluster/column` for each row error, and `?column` for each
/// aggregation error.
fn table(spec: &str) -> String {
    let result = Rig::with_collector(yaml(spec)).result();
    let cell = |cell: &spokesync_api::Cell| {
        cell.string
            .clone()
            .or(cell.float.clone())
            .or(cell.bool.map(|truth| truth.to_string()))
            .unwrap_or(cell.r#type.clone())
    };
    let rows = result.rows.iter().map(|row| Vec::from_iter(row.columns.iter().map(cell)).join(" "));
    let row_errors =
        result.row_errors.iter().map(|error| format!("!{}/{}", error.wec.cluster_id, error.column_name));
    let others = result.aggregation_errors.iter().map(|error| format!("?{}", error.column_name));
    Vec::from_iter(rows.chain(row_errors).chain(others)).join(", ")
}

/// The encoded value of the expression on the cluster `east`.
fn cell(expression: &str) -> Result<Value, String> {
    let spec = json!({"filter": "inventory.name == 'east'", "select": [{"name": "c", "def": expression}]});
    let rig = Rig::with_collector(spec);
    rig.combiner.errors_of("a").unwrap().first().cloned().map_or(Ok(()), Err)?;
    let mut result = rig.result();
    result.row_errors.pop().map_or(Ok(json!(result.rows[0].columns[0])), |error| Err(error.error))
}

#[test]
fn select_filter_and_limit() {
    let select = "select: [{name: wec, def: inventory.name}, {name: up, def: returned.status.up}]";
    assert_eq!(table(&format!("{{{select}, limit: 2}}")), "east 3, north Null, !north/up");
    assert_eq!(table(&format!("{{{select}, limit: 1}}")), "east 3, !north/up");
    assert_eq!(
        table(&format!("{{{select}, limit: 0, filter: 'returned.status.up == 1'}}")),
        "south 1, west 1, !north/"
    );
    assert_eq!(table(&format!("{{{select}, filter: 'null'}}")), "");
    assert_eq!(table(&format!("{{{select}, filter: inventory.name}}")), "!east/");
    let when = "select: [{name: t, def: propagation.lastReturnedUpdateTimestamp}], limit: 2";
    assert_eq!(table(&format!("{{{when}}}")), "1970-01-01T00:00:00Z, 0001-01-01T00:00:00Z");
}

#[test]
fn aggregators() {
    let all = |subject: &str| {
        let fields = ["SUM", "AVG", "MIN", "MAX"]
            .map(|name| format!("{{name: {name}, type: {name}, subject: '{subject}'}}"));
        format!("combinedFields: [{{name: count, type: COUNT}}, {}]", fields.join(", "))
    };
    assert_eq!(table(&format!("{{{}, filter: 'false'}}", all("1"))), "0 0 NaN +Inf -Inf, ?AVG");
    assert_eq!(table(&all("1000000")), "4 4e+06 1e+06 1e+06 1e+06");
    let reported = format!("{{{}, filter: has(returned.status.v)}}", all("returned.status.v"));
    assert_eq!(table(&reported), "3 3.5 1.1666666666666667 0 2.5, ?SUM, ?AVG, ?MIN, ?MAX");
    let rig = Rig::with_collector(yaml(&reported));
    assert!(rig.result().aggregation_errors[0].error.contains("south"));
    assert_eq!(rig.combiner.results(&subject()).unwrap().1.len(), 4);
}

#[test]
fn groups() {
    let grouped = |def: &str, more: &str| {
        table(&format!(
            "{{groupBy: [{{name: key, def: \"{def}\"}}], combinedFields: [{{name: count, type: COUNT}}{more}]}}"
        ))
    };
    let pods = ", {name: pods, type: SUM, subject: returned.status.up}";
    assert_eq!(
        grouped("returned.status.up == obj.spec.replicas", pods),
        "false 2 2, true 1 3, !north/key, !north/pods"
    );
    let by_cluster = |values: &str| grouped(&format!("{{{values}}}[inventory.name]"), "");
    assert_eq!(
        by_cluster("'east': 'a', 'north': 2, 'south': true, 'west': null"),
        "Null 1, true 1, 2 1, a 1"
    );
    assert_eq!(by_cluster("'east': 10, 'north': 1.0, 'south': 1u, 'west': 1"), "1 3, 10 1");
    assert_eq!(
        by_cluster("'east': 9007199254740993, 'north': [], 'south': {}, 'west': 9007199254740992"),
        "9007199254740992 1, 9007199254740993 1, !north/key"
    );
    assert_eq!(grouped("obj.missing", ""), "!east/key");
}

#[test]
fn encodings() {
    for (expression, encoded) in [
        ("''", "{type: String, string: ''}"),
        ("obj.spec.replicas + 39", "{type: Number, float: '42'}"),
        ("18446744073709551615u", "{type: Number, float: '18446744073709551615'}"),
        ("false", "{type: Bool, bool: false}"),
        ("null", "{type: 'Null'}"),
        ("obj.spec", "{type: Object, object: {replicas: 3}}"),
        (
            "[1, 'x', 0.5, null, duration('1500ms'), {1: b'a'}]",
            "{type: Array, array: [1, x, 0.5, null, 1.5s, {'1': YQ==}]}",
        ),
        ("timestamp('2020-01-01T09:00:00+09:00')", "{type: String, string: '2020-01-01T00:00:00Z'}"),
        ("duration('1m30s')", "{type: String, string: 90s}"),
        ("{'c': 1, 'a': 1, 'd': 1, 'b': 1}.map(key, key)", "{type: Array, array: [a, b, c, d]}"),
        ("[1, 2, 3].filter(n, n > 1).map(n, n < 3, n * 2)", "{type: Array, array: [4]}"),
        (
            "[1, 2].exists_one(n, n == 2) && [0, 1].exists(n, 1 / n == 1) && 'abc'.matches('b')",
            "{type: Bool, bool: true}",
        ),
        ("type(returned.status.v) == double && (obj.missing || true)", "{type: Bool, bool: true}"),
        ("size(obj.large.filter(x, obj.large[0] == x))", "{type: Number, float: '3000'}"),
    ] {
        assert_eq!(cell(expression), Ok(yaml(encoded)), "{expression}");
    }
    for (double, text) in [
        ("2.0", "2"),
        ("0.5", "0.5"),
        ("999999.0", "999999"),
        ("1e6", "1e+06"),
        ("0.0001", "0.0001"),
        ("0.000015", "1.5e-05"),
        ("-1.25e100", "-1.25e+100"),
        ("0.0", "0"),
        ("0.0 / 0.0", "NaN"),
        ("-1.0 / 0.0", "-Inf"),
    ] {
        assert_eq!(cell(double).unwrap()["float"], text);
    }
    assert_eq!(cell("returned.status.availableReplicas"), Err("no such key: availableReplicas".into()));
}

#[test]
fn an_invalid_collector_says_why_and_counts_as_missing() {
    let select = "select: [{name: a, def: '1'}]";
    let count = "combinedFields: [{name: c, type: COUNT}]";
    for (spec, error) in [
        (format!("{select}, {count}"), "spec.select cannot be used with"),
        ("groupBy: [{name: a, def: '1'}]".into(), "spec.groupBy needs combinedFields"),
        ("filter: 'true'".into(), "needs select or combinedFields"),
        (format!("{select}, limit: -1"), "spec.limit must not be negative"),
        (
            "combinedFields: [{name: c, type: COUNT, subject: '1'}]".into(),
            "spec.combinedFields[0]: COUNT takes no",
        ),
        ("combinedFields: [{name: c, type: MIN}]".into(), "MIN needs a subject"),
        ("combinedFields: [{name: c, type: count}]".into(), "spec.combinedFields[0].type is not"),
        ("select: [{name: '', def: '1'}]".into(), "spec.select[0].name must have"),
        (format!("groupBy: [{{name: c, def: '1'}}], {count}"), "spec.combinedFields[0].name: an earlier"),
        (format!("{select}, filter: '1 +'"), "spec.filter: it does not parse"),
        (
            "select: [{name: a, def: '[1].all(x, x) && x'}]".into(),
            "spec.select[0].def: there is no variable x",
        ),
    ] {
        let rig = Rig::with_collector(yaml(&format!("{{{spec}}}")));
        let errors = rig.combiner.errors_of("a").unwrap().join("; ");
        assert!(errors.contains(error), "{spec}: {errors}");
        assert_eq!(
            (rig.combiner.is_usable("a"), rig.combiner.results(&subject()).unwrap().0.len()),
            (Some(false), 0)
        );
    }
}

#[test]
fn an_expression_that_would_hang_or_abort_is_refused() {
    let ten = "[0,1,2,3,4,5,6,7,8,9]";
    for (expression, cause) in [
        (format!("{}1{}", "(".repeat(2000), ")".repeat(2000)), "does not parse"),
        (format!("1{}", "+1".repeat(2000)), "limit of 96"),
        (format!("obj{}", ".a".repeat(2000)), "limit of 96"),
        (format!("obj{}", "[0]".repeat(1300)), "limit of 96"),
        (format!("{}1", "true?1:".repeat(500)), "limit of 96"),
        (format!("{}+", " ".repeat(70_000)), "longer"),
        (format!("{}true{}", format!("{ten}.all(x,").repeat(8), ")".repeat(8)), "steps"),
        (format!("{}false{} || true", format!("{ten}.exists(x,").repeat(8), ")".repeat(8)), "steps"),
        (format!("['xxxxxxxx']{}", ".map(s, s + s)".repeat(60)), "steps"),
        (format!("[1]{}", ".map(s, [s, s])".repeat(60)), "steps"),
        ("obj.large.map(x, obj)".into(), "steps"),
        ("obj.large.all(x, obj == obj)".into(), "steps"),
        (format!("[1]{}", ".map(s, [[[[s]]]])".repeat(30)), "nested"),
        (format!("['xxxxxxxx']{}", ".map(s, s + s)".repeat(14)), "larger"),
    ] {
        let result = cell(&expression);
        assert!(result.as_ref().is_err_and(|error| error.contains(cause)), "{expression:.60}: {result:?}");
    }
}

#[test]
fn a_row_has_one_budget_however_many_columns_it_has() {
    let columns = (0..64).map(|n| json!({"name": n.to_string(), "def": "obj.large.all(x, x == x)"}));
    let rig =
        Rig::with_collector(json!({"select": Vec::from_iter(columns), "filter": "inventory.name == 'east'"}));
    assert!((30..64).contains(&rig.result().row_errors.len()));
}

#[test]
fn a_result_too_large_to_store_is_cut() {
    let large = format!("['xxxxxxxx']{}[0]", ".map(s, s + s)".repeat(12));
    let rig = Rig::with_collector(
        json!({"select": Vec::from_iter((0..8).map(|n| json!({"name": n.to_string(), "def": large})))}),
    );
    assert_eq!(rig.result().rows.len(), 2);
    assert!(rig.combiner.results(&subject()).unwrap().1[0].contains("too large"));
}

#[test]
fn a_report_evaluates_its_own_row_only_and_an_object_that_nobody_reads_none() {
    let mut rig = Rig::with_collector(yaml("select: [{name: up, def: returned.status.up}]"));
    for up in 2..9 {
        rig.report("east", &json!({"up": up}));
    }
    assert_eq!(rig.work(), 1);
    rig.object = json!({"changed": true});
    rig.update(&BTreeSet::new());
    assert_eq!(rig.work(), 0);
}

#[derive(Clone, Debug)]
enum Change {
    Report(&'static str, i32),
    Destination(&'static str, bool),
    Object(i32),
    Collector(&'static str, Option<&'static str>),
    /// The jobs under way finish, having missed whatever came since they started.
    Step,
}

fn change() -> impl Strategy<Value = Change> {
    let cluster = || select(&["east", "north", "west"][..]);
    let spec = select(vec![
        None,
        Some("select: [{name: a, def: '1 +'}]"),
        Some("{select: [{name: a, def: inventory.name}, {name: b, def: '6 / returned.status.n'}], limit: 2}"),
        Some(
            "{filter: returned.status.n >= obj.n, combinedFields: [{name: a, type: AVG, subject: returned.status.n}]}",
        ),
        Some(
            "{groupBy: [{name: a, def: returned.status.n == obj.n}], combinedFields: [{name: b, type: COUNT}]}",
        ),
    ]);
    prop_oneof![
        3 => (cluster(), 0..4).prop_map(|(cluster, n)| Change::Report(cluster, n)),
        2 => (cluster(), prop::bool::weighted(0.7)).prop_map(|(cluster, selected)| Change::Destination(cluster, selected)),
        1 => (0..4).prop_map(Change::Object),
        2 => (select(&["a", "b"][..]), spec).prop_map(|(name, spec)| Change::Collector(name, spec)),
        5 => Just(Change::Step),
    ]
}

proptest! {
    #![proptest_config(seeded(150))]

    #[test]
    fn incremental_results_equal_those_from_scratch(changes in vec(change(), 1..50)) {
        let mut rig = Rig::default();
        let mut collectors = BTreeMap::new();
        rig.update(&BTreeSet::new());
        for change in changes {
            match change {
                Change::Report(cluster, n) => rig.report(cluster, &json!({"n": n})),
                Change::Destination(cluster, selected) => rig.set_destination(cluster, selected),
                Change::Object(n) => {
                    rig.object = json!({"n": n});
                    rig.update(&BTreeSet::new());
                }
                Change::Collector(name, spec) => {
                    rig.combiner.set_collector(name, spec.map(yaml).as_ref());
                    collectors.insert(name, spec);
                }
                Change::Step => drop(rig.step()),
            }
        }
        rig.work();
        let incremental = rig.combiner.results(&subject());

        rig.combiner = Combiner::default();
        for (name, spec) in &collectors {
            rig.combiner.set_collector(name, spec.map(yaml).as_ref());
        }
        rig.update(&BTreeSet::new());
        rig.work();
        prop_assert!(incremental.is_some());
        prop_assert_eq!(incremental, rig.combiner.results(&subject()));
    }
}
