//! What bans cost the daemon, and how long it takes to answer while it is busy.

use std::{
    fs,
    net::Ipv4Addr,
    time::{Duration, Instant},
};

use ratelimit_tests::{
    Daemon, Program, Sandbox, eventually,
    flood::Flood,
    frames::udp,
    http_get,
    web::{Web, response},
};
use serde_json::json;

use crate::{footprint::field, median, packets::random_prefixes};

const BANNING: &str = "new_sources = 'off'\nrule = [{ name = 'r', rate = '1/h', ban = { after = 1, for = '1h' } }]";

fn address(n: u32) -> String {
    Ipv4Addr::from(0x0b00_0000 + 7 * n).to_string()
}

/// On `count` interfaces, with nothing stored.
fn start(count: usize, config: &str) -> (Sandbox, Daemon) {
    let sandbox = Sandbox::enter();
    let names = Vec::from_iter((0..count).map(|n| format!("d{n}")));
    names.iter().for_each(|name| sandbox.idle_interface(name));
    sandbox.write("list", "192.0.2.1");
    sandbox.write("key", "key");
    let config = sandbox.write("c.toml", format!("interfaces = {names:?}\n{config}"));
    (sandbox, Daemon::start(&format!("--config {config}")))
}

fn seconds(work: impl FnOnce()) -> f64 {
    let begun = Instant::now();
    work();
    begun.elapsed().as_secs_f64()
}

/// Nanoseconds on a CPU, and bytes written.
fn usage(daemon: &Daemon) -> [u64; 2] {
    let process = format!("/proc/{}", daemon.process.child.id());
    let threads = fs::read_dir(format!("{process}/task")).unwrap().flatten();
    let cpu = threads.filter_map(|thread| field(&fs::read_to_string(thread.path().join("schedstat")).ok()?, "")).sum();
    [cpu, field(&fs::read_to_string(format!("{process}/io")).unwrap(), "wchar:").unwrap()]
}

fn cost_of_bans(held: u32) {
    let (_sandbox, daemon) = start(1, BANNING);
    let program = Program::on("d0");
    let ban = |n| _ = program.passed(&udp(address(n)), 2);
    (0..held).for_each(ban);
    std::thread::sleep(Duration::from_secs(5));
    let before = usage(&daemon);
    for n in held..held + 100 {
        ban(n);
        std::thread::sleep(Duration::from_millis(100));
    }
    let after = usage(&daemon);
    assert_eq!(daemon.status()["bans"]["automatic"], held + 100);
    println!("| {held} | {:.2}% | {:.1} |", (after[0] - before[0]) as f64 / 1e8, (after[1] - before[1]) as f64 / 1e4);
}

fn answers_during(name: &str, daemon: &Daemon, work: impl FnOnce() + Send) {
    let asks: [&dyn Fn(); 3] = [&|| _ = daemon.run("status").ok(), &|| _ = daemon.run("top --json").ok(), &|| {
        _ = http_get("127.0.0.1:9715", "/metrics")
    }];
    let (mut times, mut turns) = (Vec::new(), asks.iter().cycle());
    let took = std::thread::scope(|scope| {
        let working = scope.spawn(|| seconds(work));
        while times.is_empty() || !working.is_finished() {
            times.push(1e3 * seconds(turns.next().unwrap()));
            std::thread::sleep(Duration::from_millis(10));
        }
        working.join().unwrap()
    });
    let worst = times.iter().copied().fold(0.0, f64::max);
    println!("| {name} | {took:.2} | {:.0} | {worst:.0} |", median(times));
}

pub fn run() {
    println!("| Automatic bans held | CPU, at ten more a second | Written, kB/s |\n|--:|--:|--:|");
    [600, 60_000].into_iter().for_each(cost_of_bans);

    println!("\n| Work | Takes, s | Median answer, ms | Slowest, ms |\n|---|--:|--:|--:|");
    for (name, interfaces, entries) in
        [("A reload of 1,000,000 entries", 1, 1_000_000), ("A reload of 64 interfaces", 64, 9)]
    {
        let (sandbox, daemon) = start(interfaces, "rate = '100/m'\ndeny_files = 'list'");
        sandbox.write("list", random_prefixes(entries));
        answers_during(name, &daemon, || _ = daemon.run("reload").ok());
    }
    let (sandbox, daemon) = start(1, BANNING);
    let list = sandbox.write("list", String::from_iter((0..100_000).map(|n| address(n) + "\n")));
    answers_during("100,000 bans in one command", &daemon, || _ = daemon.run(&format!("ban --file {list}")).ok());
    let program = Program::on("d0");
    answers_during("A storm of 60,000 automatic bans", &daemon, || {
        let flood = Flood::repeating(program.fd(), "32.0.0.0/3", 2);
        for _ in 0..60 {
            flood.send(2000);
            std::thread::sleep(Duration::from_millis(50));
        }
    });

    let (_sandbox, daemon) = start(1, "[crowdsec]\napi_key_file = 'key'\nevery = '1s'");
    let decision = |n| json!({"id": n, "scope": "Ip", "type": "ban", "value": address(n), "duration": "4h"});
    let all = response("200 OK", &json!({"new": Vec::from_iter((0..100_000).map(decision))}).to_string());
    let (web, program) = (Web::start("127.0.0.1:8080", "{}"), Program::on("d0"));
    web.answer_with(
        move |request| if request.contains("startup") { all.clone() } else { response("200 OK", r#"{"new":[]}"#) },
    );
    web.await_requests(1);
    answers_during("100,000 decisions from CrowdSec", &daemon, || {
        eventually("the last is in force", || !program.passes(&udp(address(99_999))))
    });
}
