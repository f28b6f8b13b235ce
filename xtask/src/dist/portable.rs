//! The program to package, linked so that it runs on older distributions than the builder's.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use xshell::{Shell, cmd};

use crate::{
    architecture::Architecture,
    debian::{Archive, cached},
    setup,
};

/// Debian 11, with glibc 2.31. It moves from the first to the second some time after its support ends.
const OLD_DEBIAN: &[&str] = &["http://deb.debian.org/debian bullseye", "http://archive.debian.org/debian bullseye"];
const LIBRARIES: &[&str] = &["libc6", "libc6-dev", "libgcc-s1"];

pub struct Program {
    pub path: PathBuf,
    pub architecture: Architecture,
    /// The root of the libraries that it is run with. None for the host's.
    libraries: Option<PathBuf>,
}

impl Program {
    pub fn given(shell: &Shell, path: &Path) -> Result<Self> {
        let architecture = Architecture::of(path)?;
        architecture.install_tools(shell)?;
        let libraries = (architecture != Architecture::HOST).then(|| Path::new("/usr").join(architecture.triplet()));
        Ok(Self { path: path.canonicalize()?, architecture, libraries })
    }

    /// A program needs the newest version of each function in the C library that it was linked against.
    pub fn build(shell: &Shell, architecture: Architecture, profile: &str) -> Result<Self> {
        architecture.install_tools(shell)?;
        let sysroot = sysroot(shell, architecture)?;
        let (root, triplet) = (sysroot.display(), architecture.triplet());
        let link = [
            format!("--sysroot={root}"),
            format!("-B{root}/usr/lib/{triplet}"),
            format!("-L{root}/usr/lib/{triplet}"),
            format!("-L{root}/lib/{triplet}"),
        ];
        let flags = Vec::from_iter(["--".into()].into_iter().chain(link.map(|flag| format!("-Clink-arg={flag}"))));
        let arguments = ["rustc", "--profile", profile, "--package", "ratelimit-user", "--bin", "ratelimit-user"];
        Ok(Self { path: architecture.build_with(shell, &arguments, &flags)?, architecture, libraries: Some(sysroot) })
    }

    /// What it prints. For one that was built here, this also proves that it runs on the old C library.
    pub fn output(&self, shell: &Shell, arguments: &[&str]) -> Result<Vec<u8>> {
        let (path, machine) = (&self.path, self.architecture.machine());
        let command = match &self.libraries {
            Some(libraries) => {
                setup::packages(shell, &["qemu-user"])?;
                cmd!(shell, "qemu-{machine} -L {libraries} {path}")
            }
            None => shell.cmd(path),
        };
        Ok(command.args(arguments).output()?.stdout)
    }

    /// The oldest glibc that it runs on, such as `2.30`.
    pub fn glibc(&self, shell: &Shell) -> Result<String> {
        let path = &self.path;
        let needs = cmd!(shell, "readelf --version-info --wide {path}").read()?;
        let versions = needs.split("Name: GLIBC_").skip(1).filter_map(|rest| rest.split(' ').next());
        let newest = versions.max_by_key(|version| Vec::from_iter(version.split('.').flat_map(str::parse::<u32>)));
        newest.map(String::from).context("the program is not linked against glibc")
    }
}

fn sysroot(shell: &Shell, architecture: Architecture) -> Result<PathBuf> {
    cached(shell, &format!("sysroot/{}", architecture.debian()), |root| {
        Archive::open(shell, OLD_DEBIAN, architecture)?.unpack(LIBRARIES, root)?;
        // An absolute link would lead to the host's library.
        for link in cmd!(shell, "find {root} -type l -lname '/*'").read()?.lines() {
            let target = root.join(std::fs::read_link(link)?.strip_prefix("/")?);
            cmd!(shell, "ln --symbolic --relative --force --no-dereference {target} {link}").quiet().run()?;
        }
        Ok(())
    })
}
