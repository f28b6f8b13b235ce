//! Daemons that share through a real Redis or Memcached.

mod access;
mod bans;
mod budgets;
mod config;
mod faults;
mod gate;
mod memcached;
mod metrics;
mod scripts;
mod sentinel;
mod upgrade;

const CLUSTER: &str = "[cluster]\nredis = 'redis://127.0.0.1:6379'\n";
/// For tests of exactness, which a busy machine must not turn into tests of the fallback.
const PATIENT: &str = "timeout = '10s'\n";

/// A node that only enforces bans.
fn xdp() -> String {
    format!("interfaces = 'IFACE'\n{CLUSTER}")
}

/// A gate with one rule, `api`, that is keyed by `X-API-Key` and has these further keys.
fn gate(rule: &str, cluster: &str) -> String {
    format!("[gate]\nlisten = 'GATE'\n[[gate.rule]]\nname = 'api'\nkey = 'header:X-API-Key'\n{rule}\n{cluster}")
}
