//! Runs a small fleet that uses each stored format, and keeps all that its programs have written.

use std::{fs, io::Write, path::Path, thread::sleep, time::Duration};

use flate2::{Compression, write::GzEncoder};
use serde_json::json;
use spokesync_hub::join::{Authority, CA_SECRET};
use spokesync_runtime::RawObject;

use super::{CLUSTER, GIT_SERVER, NAMESPACE, identity, move_git_server, serve_git, tap::Tap};
use crate::{Fleet, Lab, eventually};

/// How long the certificate and the token last. The CA lasts 20 years.
const LIFETIME: &str = "87600h";
/// An API server makes these by itself, or they expire.
const LEFT_OUT: [&str; 8] = [
    "/events/",
    "/leases/",
    "/masterleases/",
    "/flowschemas/",
    "/prioritylevelconfigurations/",
    "/apiservices/",
    "/clusterroles/",
    "/clusterrolebindings/",
];

/// `folder` has the inputs: `cluster.yaml`, `hub.yaml`, `instance.yaml` and `repository/`.
pub fn record(folder: &Path) {
    let lab = Lab::start(&[CLUSTER]);
    let fleet = Fleet::new(&lab, NAMESPACE);
    let oslo = &lab.clusters[0];
    let web = serve_git(folder, &lab.folder().join("git"));
    let input = |name: &str| fs::read_to_string(folder.join(name)).unwrap().replace(GIT_SERVER, &web.url);
    let mut hub = fleet.start_hub(&["--cert-lifetime", LIFETIME]);
    fleet.join(oslo, "env=prod").stop();
    fs::write(folder.join("token"), fleet.token(&format!("--label env=test --ttl {LIFETIME}"))).unwrap();

    let secret = lab.hub.get(&format!("secrets/{NAMESPACE}/{CA_SECRET}")).to_string();
    let authority = Authority::from_secret(&RawObject::parse(secret).unwrap()).unwrap();
    let tapped = |name: &str, work: &dyn Fn()| {
        let as_hub = authority.server_config(Duration::from_hours(1)).unwrap();
        let tap = Tap::start(fleet.address, as_hub, identity(oslo).open().unwrap().tls);
        fleet.expect_connected(CLUSTER, false);
        let mut agent = lab.spawn("agent", fleet.agent_dialling(&[tap.address], oslo, CLUSTER));
        fleet.expect_connected(CLUSTER, true);
        work();
        // Reports and the ledger are written at leisure.
        sleep(Duration::from_secs(15));
        agent.stop();
        for (end, bytes) in ["agent", "hub"].into_iter().zip(tap.finish()) {
            fs::write(folder.join(format!("{name}-{end}.grpc")), bytes).unwrap();
        }
    };
    tapped("first", &|| {
        oslo.apply(&input("cluster.yaml"));
        lab.hub.apply(&input("hub.yaml"));
        eventually(|| lab.hub.try_kubectl(&["apply", "--filename=-"], &input("instance.yaml")));
        oslo.expect("jobs/shop/once", "{}");
        let times = "startTime: '2026-01-01T00:00:00Z', completionTime: '2026-01-01T00:00:01Z'";
        let conditions = "[{type: SuccessCriteriaMet, status: 'True'}, {type: Complete, status: 'True'}]";
        oslo.patch_status("jobs/shop/once", &format!("{{succeeded: 1, {times}, conditions: {conditions}}}"));
        for owner in ["bp/shop", "bdg/notice", "delivery/chart", "delivery/packaged", "delivery/staged"] {
            fleet.cli(&format!("wait {owner} --timeout 60s")).unwrap();
        }
        // As its time to live would.
        oslo.delete("jobs/shop/once");
        lab.hub.patch(&format!("configmaps/{NAMESPACE}/staged"), "data: {key: bad}");
        oslo.expect("configmaps/shop/staged", "data: {key: bad}");
    });
    tapped("again", &|| {});

    fleet.cli(&format!("backup {}", folder.join("fleet.backup").display())).unwrap();
    hub.stop();
    let mut contents = lab.contents();
    contents.0.retain(|(key, _)| !LEFT_OUT.iter().any(|part| key.contains(part)));
    move_git_server(&mut contents, &web.url, GIT_SERVER);
    let mut file =
        GzEncoder::new(fs::File::create(folder.join("etcd.json.gz")).unwrap(), Compression::best());
    file.write_all(json!(contents.to_json()).to_string().as_bytes()).unwrap();
    file.finish().unwrap();
}
