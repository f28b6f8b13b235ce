//! `cargo xtask`: everything that is done to the project rather than by it.

mod architecture;
mod debian;
mod dist;
mod ebpf;
mod proxies;
mod release;
mod setup;
mod test;
mod vm;

use std::path::Path;

use anyhow::Result;
use clap::Parser;
use xshell::Shell;

#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Install the programs that the tests and the benchmark need
    Setup,
    /// Compile the XDP program into ratelimit-user/bpf
    BuildEbpf {
        /// Change nothing, and fail if the committed object does not match the source
        #[arg(long)]
        check: bool,
    },
    /// Run rustfmt and clippy on every crate
    Lint,
    /// Run every test, as root, installing what is missing
    Test {
        /// Passed to `cargo test`
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        arguments: Vec<String>,
    },
    /// Feed mutated input to each parser, and compare the bytecode with `replay`
    Fuzz(test::Fuzz),
    /// Run every feature under changing floods, through kills, reloads and rule changes
    Soak {
        /// How many of those
        #[arg(long, default_value_t = 1000, value_parser = clap::value_parser!(u32).range(20..=100_000))]
        changes: u32,
    },
    /// Measure the release build against its rivals
    Bench {
        /// Sections to run; all by default
        sections: Vec<String>,
    },
    /// Boot Debian's kernels under QEMU, and run the data-path and lifecycle tests there
    Vm(vm::Options),
    /// Make a .deb and a tarball in target/dist
    Dist(dist::Options),
    /// Show the limiter at work, between two network namespaces
    Demo {
        /// Passed to the demo
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        arguments: Vec<String>,
    },
}

/// `cargo run` describes this package in variables that would make the cargo started from here rebuild others.
#[expect(unsafe_code, reason = "changing the environment")]
fn forget_own_package() {
    for (name, _) in std::env::vars_os() {
        if ["CARGO_PKG_", "CARGO_MANIFEST_"].iter().any(|start| name.to_string_lossy().starts_with(start)) {
            // SAFETY: there is no other thread yet.
            unsafe { std::env::remove_var(name) };
        }
    }
}

fn main() -> Result<()> {
    forget_own_package();
    let shell = Shell::new()?;
    shell.change_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("..").canonicalize()?);
    match Task::parse() {
        Task::Setup => setup::packages(&shell, setup::TEST_PACKAGES).and_then(|()| proxies::fetch(&shell)),
        Task::BuildEbpf { check } => ebpf::build(&shell, check),
        Task::Lint => test::lint(&shell),
        Task::Test { arguments } => test::test(&shell, &arguments),
        Task::Fuzz(options) => test::fuzz(&shell, &options),
        Task::Soak { changes } => test::soak(&shell, changes),
        Task::Bench { sections } => test::bench(&shell, &sections),
        Task::Vm(options) => vm::run(&shell, &options),
        Task::Dist(options) => dist::run(&shell, &options),
        Task::Demo { arguments } => test::demo(&shell, &arguments),
    }
}
