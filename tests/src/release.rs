//! The last release, which `cargo xtask test` builds from git history.

use std::{path::PathBuf, process::Command};

pub fn binary() -> PathBuf {
    let path = crate::binary().with_file_name("ratelimit-user-released");
    assert!(path.is_file(), "the last release is not built: use `cargo xtask test`");
    path
}

/// The arguments are split at spaces.
pub fn command(arguments: &str) -> Command {
    let mut command = Command::new(binary());
    command.args(arguments.split_whitespace()).env_remove("RATELIMIT_INSTANCE");
    command
}
