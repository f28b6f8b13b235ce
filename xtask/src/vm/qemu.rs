//! Boots a guest, and reads how its tests ended.

use std::{
    fs,
    io::{BufRead, BufReader},
    path::{Path, PathBuf},
    process::{Command, Stdio},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail, ensure};

use crate::architecture::Architecture;

/// A boot takes seconds.
const BOOT_LIMIT: Duration = Duration::from_secs(180);
const PARAMETERS: &[&str] = &[
    "loglevel=4 panic=-1 oops=panic no_timer_check ratelimit.vm",
    "rdinit=/lib/systemd/systemd systemd.unit=tests.service systemd.show_status=no",
    // Hardening only slows an emulator down. Above all, it translates a program anew at every random address.
    "norandmaps mitigations=off init_on_alloc=0 hardened_usercopy=off cryptomgr.notests",
];

pub struct Board {
    cpu: &'static str,
    /// They connect the character device `report` to `second_port`.
    arguments: &'static [&'static str],
    console: &'static str,
    pub second_port: &'static str,
}

pub fn board(architecture: Architecture) -> Board {
    match architecture {
        Architecture::Amd64 => Board {
            cpu: "qemu64,+rdrand",
            arguments: &["-serial", "chardev:report"],
            console: "console=ttyS0",
            second_port: "/dev/ttyS1",
        },
        // The core of Graviton 2 and Ampere Altra.
        Architecture::Arm64 => Board {
            cpu: "neoverse-n1",
            arguments: &["-machine", "virt", "-device", "pci-serial,chardev=report"],
            console: "console=ttyAMA0",
            second_port: "/dev/ttyS0",
        },
    }
}

pub struct Machine {
    /// Goes before each line that the guest prints.
    pub name: String,
    pub architecture: Architecture,
    pub image: PathBuf,
    pub initramfs: PathBuf,
    pub cpus: u32,
    pub counts_instructions: bool,
}

impl Machine {
    pub fn run(&self, limit: Duration) -> Result<()> {
        let (port, board) = (tempfile::NamedTempFile::new()?, board(self.architecture));
        let (cpu, clock, parameters): (_, &[_], &[_]) = if self.counts_instructions {
            ("max", &["-icount", "shift=0,sleep=off"], &["ratelimit.icount tsc=reliable tsc_early_khz=1000000"])
        } else {
            (board.cpu, &[], &[])
        };
        let mut qemu = Command::new(format!("qemu-system-{}", self.architecture.machine()))
            .args(clock)
            // With a thread for each CPU, QEMU may run a stale copy of code that the kernel has patched, and crash it.
            .args(["-accel", "tcg,thread=single", "-cpu", cpu, "-smp", &self.cpus.to_string()])
            .args(["-m", "2G", "-no-reboot", "-nodefaults", "-nic", "none", "-display", "none"])
            .args(["-serial", "stdio", "-chardev", &format!("file,id=report,path={}", port.path().display())])
            .args(board.arguments)
            .args(["-append", &[&[board.console], PARAMETERS, parameters].concat().join(" ")])
            .args([Path::new("-kernel"), &self.image, Path::new("-initrd"), &self.initramfs])
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .spawn()?;
        let (name, console) = (self.name.clone(), BufReader::new(qemu.stdout.take().context("no console")?));
        let echo = std::thread::spawn(move || {
            for line in console.split(b'\n').map_while(Result::ok) {
                println!(
                    "{name}{}{}",
                    if name.is_empty() { "" } else { " | " },
                    String::from_utf8_lossy(&line).trim_end()
                );
            }
        });

        let report = || fs::read_to_string(&port).unwrap_or_default();
        let start = Instant::now();
        while qemu.try_wait()?.is_none() {
            let limit = if report().is_empty() { BOOT_LIMIT } else { limit };
            if start.elapsed() > limit {
                qemu.kill()?;
                qemu.wait()?;
                ensure!(!report().is_empty(), "it did not boot in {} s", limit.as_secs());
                bail!("the tests did not end in {} minutes: raise --timeout", limit.as_secs() / 60);
            }
            std::thread::sleep(Duration::from_millis(200));
        }
        let _ = echo.join();
        match report().split_whitespace().nth(1) {
            Some("0") => Ok(()),
            Some(_) => bail!("tests failed"),
            None => bail!("the guest stopped before its tests had ended"),
        }
    }
}
