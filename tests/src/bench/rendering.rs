//! Many Deliveries from one git repository, to one real cluster.

use std::time::Instant;

use super::{
    git::{OBJECTS_IN_A_FOLDER, Renderer, publish, time_runs},
    in_turns,
    objects::{NAMESPACE, config_map, create, namespace, resource, stamped},
    observe::{Watcher, milliseconds, peak_mebibytes, wait_for_quiet},
    report::{Section, Target},
    size::Size,
};
use crate::{Api, Fleet, Lab};

const DELIVERIES: Size<usize> = Size::new(1000, 3);

pub fn measure(rounds: u32, renderer: Renderer) -> Section {
    let mut section = Section::new(match renderer {
        Renderer::Kustomize => "1,000 kustomizations to one cluster",
        Renderer::Helm => "1,000 Helm releases on one cluster",
    });
    for round in 0..rounds {
        eprintln!("{}: round {} of {rounds}", section.title, round + 1);
        measure_once(round, renderer, &mut section);
    }
    section
}

fn time_until_all_are_on(cluster: &Api, name: &str, start: impl FnOnce()) -> f64 {
    create(cluster, [namespace(name)]);
    let mut watcher = Watcher::start(cluster, resource("v1", "ConfigMap"), name);
    let started = Instant::now();
    start();
    milliseconds(started, watcher.sees_objects(DELIVERIES.get() * OBJECTS_IN_A_FOLDER).1)
}

fn measure_once(round: u32, renderer: Renderer, section: &mut Section) {
    let lab = Lab::start(&["east"]);
    let fleet = Fleet::new(&lab, NAMESPACE);
    let east = &lab.clusters[0];
    let hub = fleet.start_hub(&[]);
    let agent = fleet.join(east, "env=prod");
    let count = DELIVERIES.get();
    let (repository, _web) =
        publish(&lab, &Vec::from_iter((0..count).flat_map(|it| renderer.folder(it, ""))));

    let deliver = || {
        let deliveries = (0..count).map(|number| renderer.delivery(number));
        let time = time_until_all_are_on(east, "ours", || create(&lab.hub, deliveries));
        wait_for_quiet(lab.apis(), 2.0);
        time
    };
    let do_it_plainly = || {
        let objects = (0..count * OBJECTS_IN_A_FOLDER).map(|index| stamped(config_map("floor", index, "")));
        let floor = time_until_all_are_on(east, "floor", || create(east, objects));
        (floor, time_runs(count, |number| renderer.command(&repository, &format!("d{number}"))))
    };
    let (ours, (floor, renders)) = in_turns(round, deliver, do_it_plainly);
    let (name, limit, reference) = match renderer {
        Renderer::Kustomize => {
            ("All delivered, against twice the floor plus the renders", 1.0, 2.0 * floor + renders)
        }
        Renderer::Helm => ("All delivered, against the floor plus the renders", 1.3, floor + renders),
    };
    section.compare(name, "ms", Target::Times(limit), (ours, reference));
    section.add("The floor for their 4,000 objects", "ms", Target::None, floor);
    section.add("Their 1,000 renders, by the program alone", "ms", Target::None, renders);
    section.add("Hub's peak memory", "MiB", Target::AtMost(150.0), peak_mebibytes(&hub));
    section.add("Agent's peak memory", "MiB", Target::None, peak_mebibytes(&agent));
}
