//! The last release, built from git history, for the tests of upgrades.

use anyhow::{Context, Result};
use xshell::{Shell, cmd};

use crate::ebpf::cache;

const COMMIT: &str = "5431ab9d332390674e85a02c70bbda41b88c6a52";
/// Beside the current binary, where the tests look.
const INSTALLED: &str = "target/debug/ratelimit-user-released";

pub fn install(shell: &Shell) -> Result<()> {
    let binary = cache()?.join(COMMIT);
    if !binary.exists() {
        let source = shell.create_temp_dir()?;
        let archive =
            cmd!(shell, "git archive {COMMIT}").output().context("the upgrade tests need a full git clone")?;
        let _inside = shell.push_dir(source.path());
        cmd!(shell, "tar -x").stdin(archive.stdout).run()?;
        cmd!(shell, "cargo build --locked --bin ratelimit-user --target-dir target --config profile.dev.debug=false")
            .run()?;
        cmd!(shell, "install -D target/debug/ratelimit-user {binary}").run()?;
    }
    Ok(cmd!(shell, "install -D {binary} {INSTALLED}").run()?)
}
