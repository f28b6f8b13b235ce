//! Runs `on_attack`, on threads of its own.

use std::{
    io::{self, Write},
    process::{Command, Stdio},
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail, ensure};
use tracing::warn;

use crate::policy::detection::Attack;

/// A call that takes longer is killed.
const PATIENCE: Duration = Duration::from_secs(30);
/// Calls at one time. One that hangs does not delay the next attack's.
const MAX_RUNNING: usize = 16;

#[derive(Default)]
pub struct Hook {
    /// Each call holds a clone.
    running: Arc<()>,
}

impl Hook {
    /// Returns at once. `command` is the program and its arguments, or empty.
    pub fn call(&self, command: &[String], attack: &Attack) {
        let Some(program) = command.first().cloned() else { return };
        let failed = format!("on_attack failed for attack {}: {program:?}", attack.id);
        if Arc::strong_count(&self.running) > MAX_RUNNING {
            return warn!("{failed} is still running {MAX_RUNNING} times over");
        }
        let (running, arguments, attack) = (self.running.clone(), command[1..].to_vec(), attack.clone());
        let body = move || {
            run(Command::new(program).args(arguments), &attack).unwrap_or_else(|error| warn!("{failed} {error:#}"));
            drop(running);
        };
        if let Err(error) = thread::Builder::new().name("on_attack".into()).spawn(body) {
            warn!("on_attack cannot be run: {error}");
        }
    }
}

fn run(command: &mut Command, attack: &Attack) -> Result<()> {
    let (json, deadline) = (serde_json::to_string(attack)? + "\n", Instant::now() + PATIENCE);
    let mut child = command.stdin(Stdio::piped()).stdout(io::stderr()).spawn().context("cannot be started")?;
    // It fits the pipe, and a program need not read it.
    _ = child.stdin.take().map(|mut input| input.write_all(json.as_bytes()));
    while Instant::now() < deadline {
        if let Some(status) = child.try_wait()? {
            ensure!(status.success(), "ended with {status}");
            return Ok(());
        }
        thread::sleep(Duration::from_millis(50));
    }
    child.kill()?;
    child.wait()?;
    bail!("was killed after {} seconds", PATIENCE.as_secs())
}
