//! Memory, start-up time, and how fast the daemon answers under a flood.

use std::{collections::HashMap, time::Instant};

use ratelimit_tests::{Sandbox, flood::Flood};

use crate::{
    median,
    packets::{RANDOM, Subject, random_prefixes},
};

pub fn field(text: &str, name: &str) -> Option<u64> {
    text.lines().find_map(|line| line.strip_prefix(name)?.split_whitespace().next()?.parse().ok())
}

/// The daemon's resident memory and that of its maps, in megabytes.
fn megabytes(subject: &Subject) -> [f64; 2] {
    let process = format!("/proc/{}", subject.daemon.process.child.id());
    let files = std::fs::read_dir(format!("{process}/fdinfo")).unwrap();
    let details = files.filter_map(|file| std::fs::read_to_string(file.ok()?.path()).ok());
    let maps: HashMap<_, _> =
        details.filter_map(|text| Some((field(&text, "map_id:")?, field(&text, "memlock:")?))).collect();
    let resident = field(&std::fs::read_to_string(format!("{process}/status")).unwrap(), "VmRSS:").unwrap() * 1024;
    [resident, maps.values().sum()].map(|bytes| bytes as f64 / 1e6)
}

fn milliseconds_for_status_in_a_flood(subject: &Subject) -> f64 {
    let flood = Flood::repeating(subject.program.fd(), RANDOM, 4);
    flood.send(2_000_000);
    std::thread::scope(|scope| {
        let flooding = scope.spawn(|| flood.send(5_000_000));
        let ask = || {
            let begun = Instant::now();
            subject.daemon.status();
            begun.elapsed().as_secs_f64() * 1e3
        };
        median(std::iter::once(ask()).chain(std::iter::from_fn(|| (!flooding.is_finished()).then(ask))))
    })
}

pub fn run() {
    let sandbox = Sandbox::enter();
    let list = |count: usize| format!("--deny-file {}", sandbox.write(&count.to_string(), random_prefixes(count)));
    println!(
        "| Settings | Start-up, s | Idle daemon, MB | Maps, MB | `status` in a flood, ms |\n|---|--:|--:|--:|--:|"
    );
    let cases = [
        ("Default", String::new()),
        ("Ten times `--max-sources`", "--max-sources 2621440".into()),
        ("`sliding-log`", "--algorithm sliding-log".into()),
        ("150,000 denied prefixes", list(150_000)),
        ("1,000,000 denied prefixes", list(1_000_000)),
    ];
    for (index, (name, arguments)) in cases.into_iter().enumerate() {
        let begun = Instant::now();
        let subject = Subject::start(&sandbox, &format!("a{index}"), &format!("--rate 100/m {arguments}"));
        let (seconds, [daemon, maps]) = (begun.elapsed().as_secs_f64(), megabytes(&subject));
        let answer = milliseconds_for_status_in_a_flood(&subject);
        println!("| {name} | {seconds:.2} | {daemon:.0} | {maps:.0} | {answer:.0} |");
        subject.stop();
    }
}
