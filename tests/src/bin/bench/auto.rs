//! `--auto` with its defaults, under each flood that it promises to stop.

use std::{
    thread,
    time::{Duration, Instant},
};

use ratelimit_tests::{
    Daemon,
    internet::Family,
    trial::{self, Flood, Kind, Outcome, Scene, Served},
};

const RATE: u32 = 30_000;
const THRESHOLD: f64 = 10_000.0;
/// The promises hold from this long after a flood begins.
const GRACE: Duration = Duration::from_secs(3);
const FLAGS: &str = "--iface tap0 --auto --metrics off";

struct Trial {
    named: f64,
    stopped: f64,
    outcome: Outcome,
    /// The daemon's share of a CPU, and its peak memory in MB: in the flood, and while it starts.
    cpu: f64,
    memory: f64,
    start_memory: f64,
}

/// When the attack is first logged, and from when on no more than is promised gets through.
fn watch(scene: &Scene, daemon: &Daemon, flood: &Flood, kind: Kind, start: Instant) -> (f64, f64) {
    let (mut named, mut readings) = (f64::INFINITY, Vec::new());
    while start.elapsed() < GRACE + Duration::from_millis(500) {
        readings.push((start.elapsed().as_secs_f64(), flood.sent() as f64, scene.leaked() as f64));
        if daemon.process.log().contains(" started: ") {
            named = named.min(start.elapsed().as_secs_f64());
        }
        thread::sleep(Duration::from_millis(80));
    }
    let is_leaking = |span: &&[(f64, f64, f64)]| {
        let (first, last) = (span[0], span[span.len() - 1]);
        let allowed = if kind.is_held_to_the_threshold() {
            1.2 * THRESHOLD * (last.0 - first.0)
        } else {
            0.02 * (last.1 - first.1)
        };
        last.2 - first.2 > allowed
    };
    (named, readings.windows(4).rfind(is_leaking).map_or(named, |span| span[1].0.max(named)))
}

fn trial(kind: Kind, family: Family, is_running: bool) -> Trial {
    let mut scene = Scene::enter(family, Duration::from_millis(1500));
    let early = is_running.then(|| Daemon::start(FLAGS)).inspect(|_| scene.await_regulars());
    let flood = scene.flood(kind, RATE);
    let daemon = early.unwrap_or_else(|| Daemon::start(FLAGS));
    let peak = || daemon.process.peak_memory() as f64 * 1024.0 / 1e6;
    let start_memory = peak();
    daemon.process.reset_peak_memory();
    let (named, stopped) = watch(&scene, &daemon, &flood, kind, Instant::now());
    let before = daemon.process.cpu_seconds();
    let outcome = scene.measure(&flood, 8);
    let cpu = (daemon.process.cpu_seconds() - before) / outcome.seconds;
    if std::env::var_os("RATELIMIT_BENCH_VERBOSE").is_some() {
        eprintln!("{family:?} {is_running} {named:.1} {stopped:.1} {cpu:.3} {:.0} {outcome:?}", peak());
        trial::attacks(&daemon).iter().for_each(|attack| eprintln!("    {}", attack["command"]));
    }
    Trial { named, stopped, outcome, cpu, memory: peak(), start_memory }
}

pub fn run() {
    println!("The worst of four runs: IPv4 and IPv6, each with the daemon running before and started in the flood.\n");
    println!(
        "| Flood | Packets/s | Named after | Stopped after | Reaches the stack | Regulars | New clients | The host's own |"
    );
    println!("|---|--:|--:|--:|--:|--:|--:|--:|");
    let [mut cpu, mut memory, mut start_memory] = [0.0_f64; 3];
    for (kind, name) in Kind::ALL {
        let runs = [true, false].into_iter().flat_map(|is_running| Family::BOTH.map(|family| (family, is_running)));
        // A thread of its own, as a sandbox is never left.
        let run =
            |(family, is_running)| (thread::spawn(move || trial(kind, family, is_running)).join().unwrap(), is_running);
        let trials = Vec::from_iter(runs.map(run));
        let most = |figure: fn(&Trial) -> f64| trials.iter().map(|(trial, _)| figure(trial)).fold(0.0, f64::max);
        let least = |served: &dyn Fn(&Outcome, bool) -> Vec<Served>| {
            let all = trials.iter().flat_map(|(trial, is_running)| served(&trial.outcome, *is_running));
            format!("{:.1}%", 100.0 * all.map(Served::share).fold(1.0, f64::min))
        };
        let leak = if kind.is_held_to_the_threshold() {
            format!("{:.0}/s", most(|trial| trial.outcome.leaked as f64 / trial.outcome.seconds))
        } else {
            format!("{:.2}%", 100.0 * most(|trial| trial.outcome.leaked as f64 / trial.outcome.sent as f64))
        };
        println!(
            "| {name} | {:.0} | {:.1} s | {:.1} s | {leak} | {} | {} | {} |",
            1.0 / most(|trial| trial.outcome.seconds / trial.outcome.sent as f64),
            most(|trial| trial.named),
            most(|trial| trial.stopped),
            // A daemon that starts in a flood knows no regulars.
            least(&|outcome, is_running| Vec::from_iter(is_running.then_some(outcome.regulars))),
            least(&|outcome, is_running| [outcome.newcomers]
                .into_iter()
                .chain((!is_running).then_some(outcome.regulars))
                .collect()),
            least(&|outcome, _| vec![outcome.own]),
        );
        (cpu, memory) = (cpu.max(most(|trial| trial.cpu)), memory.max(most(|trial| trial.memory)));
        start_memory = start_memory.max(most(|trial| trial.start_memory));
    }
    println!("\nThe daemon took at most {:.1}% of a CPU and {memory:.0} MB.", 100.0 * cpu);
    println!("While it loads the program, it takes up to {start_memory:.0} MB for a moment.");
}
