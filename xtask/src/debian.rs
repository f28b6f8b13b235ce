//! Packages of any Debian release and architecture, unpacked into a folder and never installed.

use std::path::{Path, PathBuf};

use anyhow::Result;
use xshell::{Cmd, Shell, cmd};

use crate::{architecture::Architecture, setup};

const KEYRING: &str = "/usr/share/keyrings/debian-archive-keyring.gpg";

/// An apt with package lists of its own, so that the host's never sees them.
pub struct Archive<'a> {
    shell: &'a Shell,
    folder: tempfile::TempDir,
    architecture: Architecture,
}

impl<'a> Archive<'a> {
    /// Each source is a mirror and a suite. It is enough that one of them answers.
    pub fn open(shell: &'a Shell, sources: &[&str], architecture: Architecture) -> Result<Self> {
        setup::packages(shell, &["debian-archive-keyring"])?;
        let archive = Self { shell, folder: tempfile::tempdir()?, architecture };
        let folder = archive.folder.path();
        let sources: String =
            sources.iter().map(|source| format!("deb [signed-by={KEYRING}] {source} main\n")).collect();
        shell.write_file(folder.join("sources.list"), sources)?;
        shell.write_file(folder.join("status"), "")?;
        shell.create_dir(folder.join("lists/partial"))?;
        archive.apt("apt-get").args(["update", "-q"]).quiet().ignore_status().ignore_stdout().run()?;
        Ok(archive)
    }

    fn apt(&self, program: &str) -> Cmd<'a> {
        let (folder, architecture) = (self.folder.path().display(), self.architecture.debian());
        self.shell.cmd(program).args([
            format!("-oDir::Etc::SourceList={folder}/sources.list"),
            format!("-oDir::Etc::SourceParts={folder}/lists/partial"),
            format!("-oDir::State::Lists={folder}/lists"),
            format!("-oDir::State::Status={folder}/status"),
            format!("-oDir::Cache={folder}"),
            format!("-oAPT::Architecture={architecture}"),
            format!("-oAPT::Architectures={architecture}"),
            "-oAPT::Sandbox::User=root".into(),
        ])
    }

    /// One a line.
    pub fn names_from(&self, start: &str) -> Result<String> {
        Ok(self.apt("apt-cache").args(["pkgnames", start]).read()?)
    }

    pub fn with_dependencies(&self, packages: &[&str]) -> Result<Vec<String>> {
        let plan =
            self.apt("apt-get").args(["install", "--simulate", "--no-install-recommends"]).args(packages).read()?;
        Ok(plan.lines().filter_map(|line| Some(line.strip_prefix("Inst ")?.split(' ').next()?.into())).collect())
    }

    pub fn unpack(&self, packages: &[impl AsRef<std::ffi::OsStr>], root: &Path) -> Result<()> {
        let downloads = tempfile::tempdir()?;
        let _inside = self.shell.push_dir(downloads.path());
        self.apt("apt-get").args(["download", "-qq"]).args(packages).quiet().run()?;
        extract_all(self.shell, root)
    }
}

/// Of the packages in the shell's folder. A link such as `lib`, to `usr/lib`, is followed and kept.
pub fn extract_all(shell: &Shell, root: &Path) -> Result<()> {
    shell.create_dir(root)?;
    for package in shell.read_dir(".")? {
        let files = cmd!(shell, "dpkg-deb --fsys-tarfile {package}").output()?.stdout;
        cmd!(shell, "tar -x --keep-directory-symlink --no-same-owner -C {root}").stdin(files).quiet().run()?;
    }
    Ok(())
}

/// A folder under `target`, which `fill` makes the first time. One that is left half made is not kept.
pub fn cached(shell: &Shell, name: &str, fill: impl FnOnce(&Path) -> Result<()>) -> Result<PathBuf> {
    let target = shell.create_dir("target")?;
    let folder = target.join(name);
    if !folder.exists() {
        let scratch = tempfile::tempdir_in(shell.create_dir(folder.parent().unwrap_or(&target))?)?;
        fill(&shell.create_dir(scratch.path().join("root"))?)?;
        std::fs::rename(scratch.path().join("root"), &folder)?;
    }
    Ok(folder)
}
