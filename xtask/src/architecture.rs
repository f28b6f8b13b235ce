//! The processors that the project is built for, and how to build for the other one.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use object::Object;
use serde_json::Value;
use xshell::{Shell, cmd};

use crate::{ebpf, setup};

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Architecture {
    #[value(alias = "x86_64")]
    Amd64,
    #[value(alias = "aarch64")]
    Arm64,
}

impl Architecture {
    pub const HOST: Self = if cfg!(target_arch = "aarch64") { Self::Arm64 } else { Self::Amd64 };

    pub fn of(program: &Path) -> Result<Self> {
        let bytes = std::fs::read(program).with_context(|| format!("cannot read {}", program.display()))?;
        match object::File::parse(&*bytes).map(|file| file.architecture()) {
            Ok(object::Architecture::X86_64) => Ok(Self::Amd64),
            Ok(object::Architecture::Aarch64) => Ok(Self::Arm64),
            _ => bail!("{} is not a Linux program for amd64 or arm64", program.display()),
        }
    }

    pub fn debian(self) -> &'static str {
        match self {
            Self::Amd64 => "amd64",
            Self::Arm64 => "arm64",
        }
    }

    /// As `uname -m`, Rust and QEMU name it.
    pub fn machine(self) -> &'static str {
        match self {
            Self::Amd64 => "x86_64",
            Self::Arm64 => "aarch64",
        }
    }

    /// Names Debian's library folders, and starts the names of its compiler and binutils.
    pub fn triplet(self) -> String {
        format!("{}-linux-gnu", self.machine())
    }

    /// Installs its compiler, binutils and C library, if they are missing.
    pub fn install_tools(self, shell: &Shell) -> Result<()> {
        if self == Self::HOST {
            return setup::packages(shell, &["binutils"]);
        }
        let compiler = format!("gcc-{}", self.triplet().replace('_', "-"));
        setup::packages(shell, &["binutils", &compiler, &format!("libc6-dev-{}-cross", self.debian())])
    }

    /// Runs cargo with arguments that end in a target's name, and returns that program.
    pub fn build(self, shell: &Shell, arguments: &[&str]) -> Result<PathBuf> {
        self.build_with(shell, arguments, &[])
    }

    /// `last` follow cargo's own arguments.
    pub fn build_with(self, shell: &Shell, arguments: &[&str], last: &[String]) -> Result<PathBuf> {
        let mut cargo = cmd!(shell, "cargo {arguments...} --locked --message-format json-render-diagnostics");
        if self != Self::HOST {
            self.install_tools(shell)?;
            ebpf::install_rust_source(shell, &ebpf::active_toolchain(shell)?)?;
            let target = format!("{}-unknown-linux-gnu", self.machine());
            // The standard library is built from the source that BPF needs anyway. Telling stable cargo that it may
            // would make it rebuild much of the usual folder.
            cargo = cargo
                .args(["--target", &target, "--target-dir", "target/cross", "-Zbuild-std"])
                .args(["--config", &format!("target.{target}.linker='{}-gcc'", self.triplet())])
                .env("RUSTC_BOOTSTRAP", "1");
        }
        let (name, messages) = (arguments.last().copied().unwrap_or_default(), cargo.args(last).read()?);
        let mut messages = messages.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
        messages
            .find_map(|message| {
                message["executable"].as_str().filter(|_| message["target"]["name"] == name).map(From::from)
            })
            .with_context(|| format!("cargo did not build {name}"))
    }
}
