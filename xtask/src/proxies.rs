//! Servers that the tests need, and that Debian 12 lacks or should not set up. They are unpacked into
//! target/proxies and never installed.

use std::path::Path;

use anyhow::{Context, Result};
use xshell::{Shell, cmd};

const TRAEFIK: &str = "traefik=3.7";
/// The first Debian with a Caddy of 2.11.3 or later, which treats the snippet's placeholders differently.
const CADDY_SOURCE: &str =
    "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] http://deb.debian.org/debian forky main";

type Fetch = fn(&Shell, &Path) -> Result<&'static str>;

pub fn fetch(shell: &Shell) -> Result<()> {
    let folder = shell.create_dir("target/proxies")?;
    for (name, fetch) in [("traefik", traefik as Fetch), ("caddy", caddy), ("crowdsec", crowdsec)] {
        let program = folder.join(name);
        if !program.exists() {
            let scratch = tempfile::tempdir_in(&folder)?;
            let _inside = shell.push_dir(scratch.path());
            let fetched = fetch(shell, scratch.path())
                .with_context(|| format!("cannot fetch {name}: put a current one at {}", program.display()))?;
            std::fs::rename(scratch.path().join(fetched), program)?;
        }
    }
    Ok(())
}

fn traefik(shell: &Shell, scratch: &Path) -> Result<&'static str> {
    cmd!(shell, "micromamba create -qy --root-prefix {scratch}/mamba -p {scratch}/root -c conda-forge {TRAEFIK}")
        .run()?;
    Ok("root/bin/traefik")
}

/// With package lists of its own, so that the host's apt never sees that Debian.
fn caddy(shell: &Shell, scratch: &Path) -> Result<&'static str> {
    shell.write_file("sources.list", CADDY_SOURCE)?;
    shell.create_dir("lists/partial")?;
    let scratch = scratch.display();
    let options = &[
        format!("-oDir::Etc::SourceList={scratch}/sources.list"),
        format!("-oDir::Etc::SourceParts={scratch}/lists/partial"),
        format!("-oDir::State::Lists={scratch}/lists"),
        format!("-oDir::Cache={scratch}"),
        "-oAPT::Sandbox::User=root".into(),
    ];
    cmd!(shell, "apt-get -q {options...} update").run()?;
    cmd!(shell, "apt-get -q {options...} download caddy/forky").run()?;
    let archive = shell.read_dir(".")?.into_iter().filter(|path| path.extension().is_some_and(|kind| kind == "deb"));
    cmd!(shell, "dpkg-deb --extract {archive...} root").run()?;
    Ok("root/usr/bin/caddy")
}

/// A folder with `crowdsec` and `cscli`. Installing the package would register this host with CrowdSec's central API.
fn crowdsec(shell: &Shell, _: &Path) -> Result<&'static str> {
    let download = || cmd!(shell, "apt-get -q -oAPT::Sandbox::User=root download crowdsec").run();
    download()
        .or_else(|_| crate::setup::as_root(shell, "apt-get").args(["update", "-q"]).run().and_then(|()| download()))?;
    let archive = shell.read_dir(".")?;
    cmd!(shell, "dpkg-deb --extract {archive...} root").run()?;
    Ok("root/usr/bin")
}
