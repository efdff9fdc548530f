//! What the console's first page costs as the fleet grows, and what open pages take from delivery.

use std::{
    thread::sleep,
    time::{Duration, Instant},
};

use reqwest::{Client, header};
use serde_json::json;
use tokio::task::JoinSet;

use super::{
    agents::{Agents, SHARDS},
    objects::{config_map, core, create, namespace, policy},
    observe::{cpu_seconds, milliseconds, resident_mebibytes, sample, wait_for_quiet},
    report::{Section, Target, median},
    size::Size,
};
use crate::{Daemon, Fleet, Lab, block_on, free_address};

const OWNERS: Size<usize> = Size::new(1000, 3);
const PAGES: u32 = 20;
/// How often an open page asks again.
const REFRESH: Size<Duration> = Size::new(Duration::from_secs(2), Duration::from_millis(100));
/// A little more than the time for which the hub keeps its census after the last request.
const FORGOTTEN: Size<Duration> = Size::new(Duration::from_secs(125), Duration::ZERO);
const EDITS_IN_A_ROUND: usize = 3;
const SHOP: &str = "shop";

pub fn measure(rounds: u32) -> Section {
    let mut section = Section::new("The console, with 1,000 owners on 10,000 simulated clusters");
    let small = {
        let lab = Lab::start(&[]);
        Rig::start(&lab, Size::new(1000, 2).get()).load_pages(rounds)
    };
    let lab = Lab::start(&[]);
    let rig = Rig::start(&lab, Size::new(10_000, 4).get());
    // The hub works for the console until well after the last look, so these cannot go in turns.
    let before = rig.edit("before", rounds);
    let unseen = resident_mebibytes(&rig.hub);
    let large = rig.load_pages(rounds);
    let pages = rig.open_pages();
    let idle_cpu = cpu_seconds(&rig.hub);
    sleep(5 * REFRESH.get());
    let idle_cpu = (cpu_seconds(&rig.hub) - idle_cpu) / (5 * REFRESH.get()).as_secs_f64() * 100.0;
    let watched = rig.edit("watched", rounds);
    let seen = resident_mebibytes(&rig.hub);
    close(pages);
    sleep(FORGOTTEN.get());
    let after = rig.edit("after", rounds);

    for times in large.times.into_iter().zip(small.times) {
        section.compare("Fleet page, against 1,000 clusters: time", "ms", Target::Times(3.0), times);
    }
    let sizes = (large.kilobytes, small.kilobytes);
    section.compare("Fleet page, against 1,000 clusters: size", "kB", Target::Times(3.0), sizes);
    section.add(
        "Fleet page with its script and styles",
        "kB",
        Target::AtMost(300.0),
        large.kilobytes + rig.assets(),
    );
    section.compare(
        "First look, against 1,000 clusters (once)",
        "ms",
        Target::None,
        (large.first, small.first),
    );
    for (watched, (before, after)) in watched.into_iter().zip(before.into_iter().zip(after)) {
        let times = (watched, before.midpoint(after));
        section.compare(
            "One edit to all beside 20 open pages, against none",
            "ms",
            Target::Times(1.1),
            times,
        );
    }
    section.add("Hub's CPU with those pages and no edit", "% of a core", Target::None, idle_cpu);
    section.compare("Hub's memory with them, against before", "MiB", Target::None, (seen, unseen));
    section
}

/// Fails if a page has failed.
fn close(mut pages: JoinSet<()>) {
    assert!(pages.try_join_next().is_none(), "a page has not loaded");
}

struct Rig<'a> {
    agents: Agents,
    hub: Daemon,
    lab: &'a Lab,
    clusters: usize,
    url: String,
    /// It has a token that may list everything.
    client: Client,
}

struct PageLoads {
    /// The time of the load that has found the hub without a census.
    first: f64,
    /// The median of each round.
    times: Vec<f64>,
    kilobytes: f64,
}

impl<'a> Rig<'a> {
    /// One policy selects all clusters, and each of the others a hundredth.
    fn start(lab: &'a Lab, clusters: usize) -> Self {
        eprintln!("console: {clusters} clusters");
        let (fleet, address) = (Fleet::new(lab, "spokesync-system"), free_address());
        let hub = fleet.start_hub(&[&format!("--console-listen={address}")]);
        let agents = Agents::start(&fleet, clusters);
        create(&lab.hub, [namespace(SHOP)]);
        create(&lab.hub, (0..OWNERS.get()).map(|index| config_map(SHOP, index, "")));
        let owner = |index: usize| {
            let mut clause = core("configmaps", SHOP);
            clause["objectNames"] = json!([format!("c{index}")]);
            let labels = if index == 0 { json!({}) } else { json!({"shard": (index % SHARDS).to_string()}) };
            policy(&format!("p{index}"), labels, json!([clause]))
        };
        create(&lab.hub, (0..OWNERS.get()).map(owner));
        let in_shard = |owner: usize| (owner % SHARDS..clusters).step_by(SHARDS).count();
        let objects = clusters + (1..OWNERS.get()).map(in_shard).sum::<usize>();
        agents.until(|tally| tally.objects >= objects);

        lab.hub.kubectl("create serviceaccount viewer");
        lab.hub.kubectl(
            "create clusterrolebinding viewer --clusterrole=cluster-admin --serviceaccount=default:viewer",
        );
        let bearer = format!("Bearer {}", lab.hub.kubectl("create token viewer").trim());
        let headers = header::HeaderMap::from_iter([(header::AUTHORIZATION, bearer.parse().unwrap())]);
        let client = Client::builder().default_headers(headers).build().unwrap();
        let rig = Self { agents, hub, lab, clusters, url: format!("http://{address}"), client };
        rig.wait_for_quiet();
        rig
    }

    fn wait_for_quiet(&self) {
        wait_for_quiet([&self.lab.hub], 1.0 + self.clusters as f64 / 5000.0);
    }

    fn load(&self, path: &str) -> impl Future<Output = String> + use<> {
        let request = self.client.get(format!("{}{path}", self.url));
        async { request.send().await.unwrap().error_for_status().unwrap().text().await.unwrap() }
    }

    fn assets(&self) -> f64 {
        let size = |name| block_on(self.load(&format!("/assets/{name}"))).len();
        ["console.css", "console.js", "icon.svg"].map(size).iter().sum::<usize>() as f64 / 1000.0
    }

    fn load_pages(&self, rounds: u32) -> PageLoads {
        let mut page = String::new();
        let mut time = |count| {
            median(&sample(count, 20, |_| {
                page = block_on(self.load("/?by=group"));
                Instant::now()
            }))
        };
        let first = time(1);
        let times = (0..rounds).map(|_| time(Size::new(50, 1).get())).collect();
        let heading = format!("{} clusters {} owners", self.clusters, OWNERS.get());
        assert!(page.replace(',', "").contains(&heading), "{page}");
        PageLoads { first, times, kilobytes: page.len() as f64 / 1000.0 }
    }

    fn open_pages(&self) -> JoinSet<()> {
        let mut pages = JoinSet::new();
        for index in 0..PAGES {
            let request = self.client.get(format!("{}/?by=group", self.url));
            let page = async move {
                tokio::time::sleep(REFRESH.get() * index / PAGES).await;
                loop {
                    let response = request.try_clone().unwrap().send().await.unwrap();
                    response.error_for_status().unwrap().bytes().await.unwrap();
                    tokio::time::sleep(REFRESH.get()).await;
                }
            };
            block_on(async { drop(pages.spawn(page)) });
        }
        pages
    }

    /// For each round, the median time in which an edit reaches all clusters.
    fn edit(&self, mark: &str, rounds: u32) -> Vec<f64> {
        let once = |round: u32, index: usize| {
            let goal = self.agents.tally().objects + self.clusters;
            let start = Instant::now();
            create(&self.lab.hub, [config_map(SHOP, 0, &format!("{mark} {round} {index}"))]);
            let time = milliseconds(start, self.agents.until(|tally| tally.objects >= goal));
            self.wait_for_quiet();
            time
        };
        let round = |round| median(&Vec::from_iter((0..EDITS_IN_A_ROUND).map(|index| once(round, index))));
        (0..rounds).map(round).collect()
    }
}
