//! Real processes under random faults and steady edits: two hubs, and two clusters with two agents each.

mod author;
mod judge;
mod workload;

use std::{
    thread::{self, sleep},
    time::{Duration, Instant},
};

use fastrand::Rng;
pub use judge::{Verdict, withdrawals};

use self::{
    author::Author,
    workload::{Workload, contents},
};
use crate::{
    Daemon, Fleet, Lab, free_address,
    proxy::{Break, Proxy},
};

/// Longer than a lost lease, a silent stream and the slowest repair, one after another.
const CONVERGENCE_LIMIT: Duration = Duration::from_secs(150);

/// A daemon that is started again when it has been killed.
struct Process<'a> {
    start: Box<dyn Fn() -> Daemon + 'a>,
    daemon: Daemon,
    /// When it is to be woken or started, and whether it is only frozen.
    down: Option<(Instant, bool)>,
}

impl<'a> Process<'a> {
    fn new(start: impl Fn() -> Daemon + 'a) -> Self {
        Self { daemon: start(), start: Box::new(start), down: None }
    }

    fn recover(&mut self, now: Instant) {
        match self.down.take_if(|(until, _)| *until <= now) {
            Some((_, true)) => self.daemon.signal("CONT"),
            Some((_, false)) => self.daemon = (self.start)(),
            // No fault here is one that a daemon may exit for.
            None if self.down.is_none() => self.daemon.assert_running(),
            None => {}
        }
    }
}

pub fn run(duration: Duration, seed: u64) -> Verdict {
    let lab = Lab::start(&["east", "west"]);
    let mut random = Rng::with_seed(seed);
    let (lab, fleet) = (&lab, &Fleet::new(&lab, "spokesync-system"));
    let addresses = [fleet.address, free_address()];
    // Short, so that renewals fall among the faults.
    let mut hubs = addresses
        .map(|address| Process::new(move || fleet.start_replica(address, &["--cert-lifetime", "40s"])));
    let token = crate::eventually(|| fleet.cli("token create --uses 2"));
    let proxies: Vec<_> = lab.clusters.iter().map(|_| addresses.map(Proxy::start)).collect();
    let mut agents = [0, 0, 1, 1].map(|index: usize| {
        let api = &lab.clusters[index];
        let token = token.clone();
        let hubs = proxies[index].each_ref().map(|proxy| proxy.address);
        Process::new(move || {
            let mut command = fleet.agent_dialling(&hubs, api, &api.name);
            command.args(["--token", &token]);
            lab.spawn("agent", command)
        })
    });
    let mut workload = Workload::start(lab, random.fork());
    let mut author = Author::start(lab, random.fork());

    let mut verdict = Verdict::default();
    let end = Instant::now() + duration;
    thread::scope(|scope| {
        scope.spawn(move || {
            while Instant::now() < end {
                let _ = workload.step();
                sleep(Duration::from_millis(50));
            }
        });
        let authoring = scope.spawn(|| {
            let mut outages = 0;
            while Instant::now() < end {
                outages += u32::from(author.step());
                sleep(Duration::from_secs(1));
            }
            outages
        });
        while Instant::now() < end {
            let fault = inject(&mut random, lab, [&mut hubs[..], &mut agents[..]], &proxies);
            *verdict.faults.entry(fault).or_default() += 1;
            for _ in 0..random.u32(10..70) {
                hubs.iter_mut().chain(&mut agents).for_each(|process| process.recover(Instant::now()));
                sleep(Duration::from_millis(100));
            }
        }
        verdict.faults.insert("git down", authoring.join().unwrap());
    });
    hubs.iter_mut()
        .chain(&mut agents)
        .for_each(|process| process.recover(Instant::now() + CONVERGENCE_LIMIT));
    proxies.iter().flatten().for_each(|proxy| proxy.delay.send_modify(|delay| *delay = Duration::ZERO));

    let mut wanted = contents(&lab.hub);
    let deadline = Instant::now() + CONVERGENCE_LIMIT;
    wanted.extend(author.finish());
    for api in &lab.clusters {
        while contents(api) != wanted && Instant::now() < deadline {
            sleep(Duration::from_millis(250));
        }
        let found = contents(api);
        let differing =
            wanted.keys().chain(found.keys()).filter(|name| wanted.get(*name) != found.get(*name));
        verdict.violations.extend(differing.map(|name| format!("{}: {name} did not converge", api.name)));
    }
    let mut withdrawn = withdrawals(lab.audit_log(&lab.hub));
    withdrawn.append(&mut author.withdrawn);
    lab.clusters.iter().for_each(|api| verdict.judge(&api.name, lab.audit_log(api), &withdrawn));
    if !verdict.violations.is_empty() {
        eprintln!("{}", fleet.cli("status").unwrap_or_else(|error| error));
        hubs.iter().chain(&agents).for_each(|process| process.daemon.print_end_of_log());
    }
    verdict
}

/// Each fault is a real one: it is never aimed at a process that is down already.
fn inject(
    random: &mut Rng,
    lab: &Lab,
    mut daemons: [&mut [Process<'_>]; 2],
    proxies: &[[Proxy; 2]],
) -> &'static str {
    loop {
        let links = &proxies[random.usize(..proxies.len())];
        let is_agent = random.u8(..3) > 0;
        let group = &mut daemons[usize::from(is_agent)];
        let victim = &mut group[random.usize(..group.len())];
        let after = |seconds: u64| Instant::now() + Duration::from_secs(seconds);
        return match random.u32(..100) {
            0..45 if victim.down.is_some() => continue,
            0..22 => {
                victim.daemon.kill();
                victim.down = Some((after(random.u64(0..5)), false));
                if is_agent { "agent killed" } else { "hub killed" }
            }
            22..45 => {
                victim.daemon.signal("STOP");
                victim.down = Some((after(random.u64(1..25)), true));
                if is_agent { "agent frozen" } else { "hub frozen" }
            }
            45..50 => {
                lab.restart_server(random.choice(lab.apis().collect::<Vec<_>>()).unwrap());
                "API server killed"
            }
            50..72 => {
                links.iter().for_each(|proxy| proxy.break_connections(Break::Cut));
                "link cut"
            }
            72..80 => {
                links.iter().for_each(|proxy| proxy.break_connections(Break::HalfOpen));
                "link half open"
            }
            _ => {
                let delay = Duration::from_millis(random.u64(10..400));
                links.iter().for_each(|proxy| proxy.delay.send_modify(|current| *current = delay));
                "link delayed"
            }
        };
    }
}
