//! What a fleet asks of Redis, and how well it keeps to one budget of packets.

use std::{
    net::Ipv4Addr,
    thread::sleep,
    time::{Duration, Instant},
};

use ratelimit_tests::{
    Program, Sandbox, eventually,
    fleet::{Node, Redis},
    frames::udp,
};

const CLUSTER: &str = "[cluster]\nredis = '127.0.0.1'\n";
const PACKETS: &str =
    "interfaces = 'IFACE'\nmax_sources = 16384\n[[rule]]\nname = 'r'\nrate = '100/s'\nshared = true\n";
const PHASE: Duration = Duration::from_secs(2);
const FLOOD: Duration = Duration::from_secs(10);

/// Scripts, commands with those inside scripts, and seconds of CPU that Redis spends each second while `work` repeats.
fn load(redis: &Redis, length: Duration, mut work: impl FnMut()) -> [f64; 3] {
    let names = ["cmdstat_evalsha:calls=", "total_commands_processed:", "used_cpu_user:", "used_cpu_sys:"];
    let (before, start) = (redis.statistics(names), Instant::now());
    while start.elapsed() < length {
        work();
    }
    let (after, seconds) = (redis.statistics(names), start.elapsed().as_secs_f64());
    let [scripts, commands, user, system] = std::array::from_fn(|index| (after[index] - before[index]) / seconds);
    [scripts, commands, user + system]
}

/// The longest that a ban took to be enforced by every node, of five.
fn ban_latency(nodes: &[Node], programs: &[Program]) -> Duration {
    let time = |n: usize| {
        let (source, start) = (format!("198.51.100.{n}"), Instant::now());
        nodes[n % nodes.len()].run(&format!("ban {source}")).ok();
        // Each is asked less often than its rate allows.
        programs.iter().for_each(|program| eventually("the ban arrives", || !program.passes(&udp(&source))));
        start.elapsed()
    };
    (0..5).map(time).max().unwrap()
}

/// Prints its rows of the first table, and returns that of the second.
fn packets<const COUNT: usize>() -> String {
    let (sandbox, redis) = (Sandbox::enter(), Redis::start());
    let nodes = Node::fleet::<COUNT>(&sandbox, &format!("{PACKETS}{CLUSTER}"));
    let programs = nodes.each_ref().map(Node::program);
    let print = |traffic: &str, [scripts, commands, cpu]: [f64; 3]| {
        println!("| {COUNT} | {traffic} | {scripts:.0} | {commands:.0} | {:.2}% |", 100.0 * cpu);
    };
    let row = |traffic: &str, length, work: &mut dyn FnMut()| {
        let each = load(&redis, length, work).map(|figure| figure / COUNT as f64);
        print(traffic, each);
        each
    };
    let idle = row("none", PHASE, &mut || sleep(PHASE));
    let latency = ban_latency(&nodes, &programs);

    let (frame, mut admitted) = (udp("203.0.113.1"), 0);
    row("one source floods", FLOOD, &mut || {
        admitted += programs.iter().map(|program| program.passed(&frame, 4)).sum::<usize>();
        sleep(Duration::from_millis(4));
    });
    let mut forged = (0x0a00_0000..).map(|n| udp(Ipv4Addr::from(n)));
    row("forged sources flood", PHASE, &mut || {
        programs.iter().zip(&mut forged).for_each(|(program, frame)| _ = program.passes(&frame));
    });

    // One node is enough to keep at its cap, and the others' share is then that of the first row.
    let mut heavy = (0x0b00_0000..).map(|n| udp(Ipv4Addr::from(n)));
    let mut overload = || {
        heavy.by_ref().take(30).for_each(|frame| _ = programs[0].passed(&frame, 20));
        sleep(Duration::from_millis(2));
    };
    load(&redis, PHASE / 4, &mut overload);
    let busy = load(&redis, PHASE, overload);
    let others = idle.map(|figure| figure * (COUNT - 1) as f64);
    print("more heavy sources than it may report", [0, 1, 2].map(|index| busy[index] - others[index]));

    let budget = 100.0 + 100.0 * FLOOD.as_secs_f64();
    format!("| {COUNT} | {admitted} | {:.2} | {} |", admitted as f64 / budget, latency.as_millis())
}

/// On a thread of its own, as a sandbox is never left.
fn apart<T: Send + 'static>(work: fn() -> T) -> T {
    std::thread::spawn(work).join().unwrap()
}

pub fn run() {
    println!("What each node asks of Redis, with a shared packet rule of 100/s:\n");
    println!("| Nodes | Traffic to the node | Scripts/s | Commands/s, with those in scripts | Of a Redis core |");
    println!("|--:|---|--:|--:|--:|");
    let rows = [apart(packets::<3>), apart(packets::<30>)];
    println!("\n| Nodes | Admitted of a {FLOOD:?} flood on all | Budgets | Slowest ban to reach all, ms |");
    println!("|--:|--:|--:|--:|\n{}", rows.join("\n"));
}
