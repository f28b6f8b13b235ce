//! Loads the embedded object.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use anyhow::{Context, Result, anyhow, bail};
use aya::{
    Ebpf, EbpfLoader, VerifierLogLevel,
    maps::Map,
    programs::{ProgramError, SchedClassifier, Xdp},
};
use ratelimit_common::layout::{ProgramConfig, Variant};

use super::{requirements, sys};

static OBJECT: &[u8] = aya::include_bytes_aligned!("../../bpf/ratelimit.o");

pub struct Program {
    pub fd: OwnedFd,
}

impl Program {
    /// `maps` are the real ones, by the names of their stand-ins in the object.
    pub fn load<'a>(
        config: &ProgramConfig,
        maps: impl Iterator<Item = (&'a str, BorrowedFd<'a>)>,
        debug: bool,
    ) -> Result<Self> {
        let mut object = Self::open(config, maps, debug)?;
        let name = Variant::of(config.features).program;
        let program: &mut Xdp = object.program_mut(name).context("the object has no program")?.try_into()?;
        program.load().map_err(|error| refusal("XDP", error))?;
        let fd = program.fd()?.as_fd().try_clone_to_owned()?;
        tracing::debug!("the verifier went through {:?} instructions", program.info()?.verified_instruction_count());
        Ok(Self { fd })
    }

    pub fn load_egress<'a>(
        config: &ProgramConfig,
        maps: impl Iterator<Item = (&'a str, BorrowedFd<'a>)>,
        debug: bool,
    ) -> Result<OwnedFd> {
        let mut object = Self::open(config, maps, debug)?;
        let program: &mut SchedClassifier =
            object.program_mut("ratelimit_out").context("the object has no program")?.try_into()?;
        program.load().map_err(|error| refusal("egress", error))?;
        Ok(program.fd()?.as_fd().try_clone_to_owned()?)
    }

    fn open<'a>(
        config: &ProgramConfig,
        maps: impl Iterator<Item = (&'a str, BorrowedFd<'a>)>,
        debug: bool,
    ) -> Result<Ebpf> {
        let object = EbpfLoader::new()
            .btf(None)
            .verifier_log_level(if debug {
                VerifierLogLevel::DEBUG | VerifierLogLevel::STATS
            } else {
                VerifierLogLevel::STATS
            })
            .override_global("CONFIG", bytemuck::bytes_of(config), true)
            .override_global("LIMITS", bytemuck::bytes_of(&config.limits), true)
            .load(OBJECT)
            .map_err(|error| requirements::explain(anyhow::Error::new(error).context("cannot open the XDP program")))?;

        for (name, real) in maps {
            let Some(
                Map::Array(map) | Map::HashMap(map) | Map::PerCpuArray(map) | Map::LpmTrie(map) | Map::RingBuf(map),
            ) = object.map(name)
            else {
                bail!("the XDP program has no map {name}");
            };
            sys::redirect(map.fd().as_fd(), real)?;
        }
        Ok(object)
    }

    pub fn from_pin(fd: OwnedFd) -> Self {
        Self { fd }
    }
}

fn refusal(kind: &str, error: ProgramError) -> anyhow::Error {
    let ProgramError::LoadError { io_error, verifier_log } = error else { return error.into() };
    let log = verifier_log.to_string();
    let end: Vec<&str> = log.lines().rev().take(200).collect();
    tracing::debug!("the verifier's log ends:\n{}", end.iter().rev().copied().collect::<Vec<_>>().join("\n"));
    let is_summary = |line: &&&str| {
        ["processed ", "stack depth", "verification time", "subprog "].iter().any(|start| line.starts_with(start))
    };
    let cause =
        end.iter().find(|line| !line.is_empty() && !is_summary(line)).unwrap_or(&"--log-level debug shows more");
    requirements::explain(anyhow!(io_error).context(format!("the kernel refused the {kind} program ({cause})")))
}
