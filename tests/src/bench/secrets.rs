//! What large Secrets cost that no policy selects, while one selects others.

use serde_json::{Value, json};

use super::{
    objects::{core, create, filler, namespace, policy, resource},
    observe::{Watcher, peak_mebibytes},
    report::{Section, Target},
    size::Size,
};
use crate::{Fleet, Lab};

const SMALL_SECRETS: Size<usize> = Size::new(600, 2);
const LARGE_SECRETS: Size<usize> = Size::new(5000, 2);

fn secret(namespace: &str, name: &str, value: &str) -> Value {
    json!({
        "apiVersion": "v1", "kind": "Secret", "metadata": {"namespace": namespace, "name": name},
        "stringData": {"value": value},
    })
}

/// The rounds without them all come first, as they take too long to create for turns.
pub fn measure(rounds: u32) -> Section {
    let lab = Lab::start(&["east"]);
    let fleet = Fleet::new(&lab, "spokesync-system");
    let east = &lab.clusters[0];
    for api in lab.apis() {
        create(api, ["a-small", "b-large", "ours"].map(namespace));
        // These are listed first, so that pages have grown by the time that the large ones come.
        create(api, (0..SMALL_SECRETS.get()).map(|index| secret("a-small", &format!("s{index}"), "small")));
    }
    let mut hub = fleet.start_hub(&[]);
    let mut agent = fleet.join(east, "env=prod");
    create(&lab.hub, [policy("ours", json!({}), json!([core("secrets", "ours")]))]);
    [&mut agent, &mut hub].into_iter().for_each(|daemon| daemon.stop());

    let mut watcher = Watcher::start(east, resource("v1", "Secret"), "ours");
    let mut delivered = 0..;
    let mut deliver_one = || {
        let name = format!("delivered-{}", delivered.next().unwrap());
        create(&lab.hub, [secret("ours", &name, "wanted")]);
        watcher.sees(&name);
    };
    let mut peaks = |meanwhile: &dyn Fn()| {
        let mut daemons = [fleet.start_hub(&[]), fleet.start_agent(east, &[])];
        deliver_one();
        meanwhile();
        deliver_one();
        let peaks = daemons.each_ref().map(peak_mebibytes);
        daemons.iter_mut().rev().for_each(|daemon| daemon.stop());
        peaks
    };
    eprintln!("secrets: without them");
    let without: Vec<_> = (0..rounds).map(|_| peaks(&|| {})).collect();
    eprintln!("secrets: with them");
    let add_large_ones = || {
        let value = filler(100 * 1024, 0);
        lab.apis().for_each(|api| {
            create(api, (0..LARGE_SECRETS.get()).map(|index| secret("b-large", &format!("s{index}"), &value)))
        });
    };
    let arriving = peaks(&add_large_ones);

    let mut section = Section::new("5,000 unselected Secrets of 100 KiB, against none");
    for without in &without {
        let with = peaks(&|| {});
        section.compare("Peak memory from start: hub", "MiB", Target::Plus(20.0), (with[0], without[0]));
        section.compare("Peak memory from start: agent", "MiB", Target::Plus(20.0), (with[1], without[1]));
    }
    section.compare(
        "Peak memory as they are created: hub",
        "MiB",
        Target::Plus(20.0),
        (arriving[0], without[0][0]),
    );
    section.compare(
        "Peak memory as they are created: agent",
        "MiB",
        Target::Plus(20.0),
        (arriving[1], without[0][1]),
    );
    section
}
