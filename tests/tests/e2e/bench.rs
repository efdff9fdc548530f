//! Each part of the benchmark runs at a tiny size, so that none can break unseen. No time is judged.

use std::path::Path;

use spokesync_tests::{bench::parts, kubernetes_path, product, run, search_path};

#[test]
fn every_part_of_the_benchmark_runs_and_gives_figures() {
    for part in parts() {
        let folder = tempfile::tempdir().unwrap();
        let [json, svg] = ["run.json", "run.svg"].map(|name| folder.path().join(name));
        let mut command = product("bench");
        // With the programs at hand, it starts no build of its own.
        let programs = Path::new(command.get_program()).parent().unwrap().to_owned();
        command.env("OTHER_PROGRAMS", programs).env("PATH", search_path());
        command.env("KUBERNETES_BIN", kubernetes_path("kubectl").parent().unwrap());
        command.args([&part, "--tiny", "--rounds=1", "--json"]).arg(&json).arg("--svg").arg(svg);
        run(&mut command).unwrap_or_else(|error| panic!("{part}: {error}"));
        let sections: Vec<serde_json::Value> = serde_json::from_slice(&std::fs::read(json).unwrap()).unwrap();
        let figures =
            Vec::from_iter(sections.iter().flat_map(|section| section["figures"].as_array().unwrap()));
        assert!(
            !figures.is_empty() && figures.iter().all(|figure| figure["median"].is_number()),
            "{part}: {figures:?}"
        );
    }
}
