//! Lists that keep themselves current.

mod crowdsec;
mod downloads;
mod geo;
mod network;

use ratelimit_tests::{Daemon, Program, Sandbox, eventually, frames::udp, sh};
use rustix::process::Signal;
use serde_json::Value;

const A: &str = "203.0.113.1";
const B: &str = "203.0.113.2";
const SERVER: &str = "127.0.0.1:8000";

fn host() -> Sandbox {
    let sandbox = Sandbox::enter();
    sandbox.idle_interface("d0");
    sandbox
}

fn flags(sandbox: &Sandbox, config: &str) -> String {
    format!("--iface d0 --config {}", sandbox.write("c.toml", config))
}

fn feed(name: &str, url: &str, keys: &str) -> String {
    format!("[[feed]]\nname = '{name}'\nurl = '{url}'\n{keys}\n")
}

/// The feed `drop`, which is fetched each second.
fn deny_feed(url: &str) -> String {
    feed("drop", url, "action = 'deny'\nevery = '1s'")
}

fn passes(source: &str) -> bool {
    Program::on("d0").passes(&udp(source))
}

/// Of the first source.
fn status(daemon: &Daemon) -> Value {
    daemon.status()["feeds"][0].take()
}

#[track_caller]
fn await_error(daemon: &Daemon, words: &str) {
    let has_words = || status(daemon)["last_error"].as_str().is_some_and(|error| error.contains(words));
    eventually(&format!("the error says {words:?}"), has_words);
}

#[track_caller]
fn await_entries(daemon: &Daemon, entries: u64) {
    let is_current = |status: Value| status["entries"] == entries && status["last_error"].is_null();
    eventually(&format!("it has {entries} entries"), || is_current(status(daemon)));
}

fn stop(mut daemon: Daemon) {
    assert_eq!(daemon.process.stop(Signal::INT), Some(0));
}

/// In the sandbox only. Returns the file, to write to again.
fn replace_in_etc(sandbox: &Sandbox, name: &str, text: &str) -> String {
    let file = sandbox.write(name, text);
    sh(&format!("mount --bind {file} /etc/{name}"));
    file
}
