//! Real clients and servers beside floods from forged addresses.

mod daemon;
mod dns;
mod tcp;

use ratelimit_tests::{Daemon, Sandbox};

/// A daemon on `tap0` with this config.
fn start(host: &Sandbox, config: &str, flags: &str) -> Daemon {
    Daemon::start(&format!("--iface tap0 --config {} {flags}", host.write("config.toml", config)))
}

/// A shipped config, without its interface.
fn example(name: &str) -> String {
    let path = format!("{}/../ratelimit-user/dist/examples/{name}.toml", env!("CARGO_MANIFEST_DIR"));
    std::fs::read_to_string(path).unwrap().replace("interfaces = [\"eth0\"]", "")
}

fn challenged(daemon: &Daemon) -> u64 {
    daemon.count(&[("verdict", "drop"), ("reason", "challenged")])
}

/// `work(1)` to `work(count)`, side by side and a few milliseconds apart.
fn in_parallel<T: Send>(count: u8, work: impl Fn(u8) -> T + Sync) -> Vec<T> {
    std::thread::scope(|scope| {
        let work = &work;
        let spawn = |n| {
            std::thread::sleep(std::time::Duration::from_millis(3));
            scope.spawn(move || work(n))
        };
        Vec::from_iter((1..=count).map(spawn)).into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}
