//! A program attached to an interface.

use std::{
    os::fd::{AsFd, OwnedFd},
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use anyhow::{Context, Result, anyhow, bail};
use aya::programs::ProgramInfo;
use aya_obj::generated::{XDP_FLAGS_DRV_MODE, XDP_FLAGS_SKB_MODE};

use super::{
    generic::Generic,
    native,
    network::Interface,
    pins::{self, Pins},
    program::Program,
    sys,
};
use crate::config::Mode;

/// Dropping it detaches the program, unless the link is pinned.
pub struct Link {
    fd: OwnedFd,
    pub ifindex: u32,
    /// Native or generic.
    pub mode: Mode,
    pub generic: Option<Generic>,
    /// None if a crash lost its pin. It is needed only to undo a swap.
    pub program: Option<Program>,
    /// It has come off, and could not be put back.
    is_lost: bool,
    /// As `restore` last found it.
    is_attached: Arc<AtomicBool>,
}

/// Tells whether a link is attached, without keeping it so. It does not ask the kernel, whose answer waits for the RTNL
/// lock, and so for every program swap and driver reset on the host.
#[derive(Clone)]
pub struct LinkStatus(Weak<AtomicBool>, Mode, Option<String>);

impl LinkStatus {
    pub fn mode(&self) -> Option<Mode> {
        self.0.upgrade().is_some_and(|is_attached| is_attached.load(Relaxed)).then_some(self.1)
    }

    pub fn generic_reason(&self) -> Option<String> {
        self.2.clone()
    }
}

impl Link {
    fn new(fd: OwnedFd, ifindex: u32, mode: Mode, generic: Option<Generic>, program: Option<Program>) -> Self {
        Self { fd, ifindex, mode, generic, program, is_lost: false, is_attached: Arc::new(true.into()) }
    }

    pub fn attach(program: Program, interface: &Interface, wanted: Mode) -> Result<Self> {
        let name = &interface.name;
        let attach = |flags| sys::link_create(program.fd.as_fd(), interface.index, flags);
        let failure = |error: std::io::Error| match error.raw_os_error() {
            Some(libc::EBUSY | libc::EEXIST) => anyhow!("{name}, or a device bonded with it, has another XDP program"),
            _ => anyhow!("cannot attach to {name}: {error}"),
        };
        let native = match wanted {
            Mode::Generic => Err("as --mode asks".into()),
            _ => attach(XDP_FLAGS_DRV_MODE).map_err(|error| native::refusal(program.fd.as_fd(), interface, &error)),
        };
        let (fd, mode, generic) = match native {
            Ok(fd) => (fd, Mode::Native, None),
            Err(reason) if wanted == Mode::Native => bail!("cannot attach to {name}: {reason}; or use --mode auto"),
            Err(reason) => {
                let (fd, generic) =
                    Generic::attach(interface, reason, || attach(XDP_FLAGS_SKB_MODE)).map_err(failure)?;
                (fd, Mode::Generic, Some(generic))
            }
        };
        Ok(Self::new(fd, interface.index, mode, generic, Some(program)))
    }

    /// The link that an earlier daemon left on this interface.
    pub fn inherit(pins: &Pins, interface: &Interface, records: &[Generic]) -> Result<Option<Self>> {
        let index = interface.index;
        let (Some(fd), Some((id, mode))) = (pins.get(&format!("{}{index}", pins::LINK))?, interface.xdp) else {
            return Ok(None);
        };
        if pins::link_target(&fd).with_context(|| pins.unknown("a link is not one"))? != (id, index) {
            return Ok(None);
        }
        let name = format!("{}{index}", pins::PROGRAM);
        // After a crash just behind a swap, the pin is of the program before.
        let is_current = ProgramInfo::from_pin(pins.path(&name)).is_ok_and(|program| program.id() == id);
        let program = pins.get(&name)?.filter(|fd| is_current && sys::expect_kind(fd.as_fd(), "bpf-prog").is_ok());
        let program = program.map(Program::from_pin);
        let record = records.iter().find(|record| record.index == index).cloned();
        let generic = (mode == Mode::Generic).then(|| record.unwrap_or(Generic::unknown(index)));
        Ok(Some(Self::new(fd, index, mode, generic, program)))
    }

    pub fn is_on(&self, interface: &Interface) -> bool {
        sys::link_target(self.fd.as_fd()).is_ok_and(|(_, index)| index == interface.index)
    }

    pub fn status(&self) -> LinkStatus {
        LinkStatus(
            Arc::downgrade(&self.is_attached),
            self.mode,
            self.generic.as_ref().map(|generic| generic.reason.clone()),
        )
    }

    /// Attaches the same program again if someone has detached it, which takes no verifier. Says whether it did.
    pub fn restore(&mut self) -> bool {
        let is_attached = sys::link_target(self.fd.as_fd()).is_ok_and(|(_, index)| index != 0);
        self.is_attached.store(is_attached, Relaxed);
        let Some(program) = self.program.as_ref().filter(|_| !self.is_lost && !is_attached) else { return false };
        let flags = if self.mode == Mode::Generic { XDP_FLAGS_SKB_MODE } else { XDP_FLAGS_DRV_MODE };
        let attached = sys::link_create(program.fd.as_fd(), self.ifindex, flags).map(|fd| self.fd = fd);
        self.is_lost = attached.is_err();
        self.is_attached.store(attached.is_ok(), Relaxed);
        attached.is_ok()
    }

    pub fn swap(&self, program: &Program) -> std::io::Result<()> {
        sys::link_update(self.fd.as_fd(), program.fd.as_fd())
    }

    pub fn pin_names(&self) -> [String; 2] {
        [pins::PROGRAM, pins::LINK].map(|kind| format!("{kind}{}", self.ifindex))
    }

    pub fn pin(&self, pins: &Pins) -> Result<()> {
        let [program_pin, link_pin] = self.pin_names();
        if let Some(program) = &self.program {
            pins.put(&program_pin, program.fd.as_fd())?;
        }
        pins.put(&link_pin, self.fd.as_fd())
    }

    pub fn detach(&self) {
        // It fails only if the interface is gone, which detaches as well.
        let _ = sys::link_detach(self.fd.as_fd());
        self.is_attached.store(false, Relaxed);
        self.generic.iter().for_each(Generic::restore_offloads);
    }
}

/// Fails if the interface has an XDP program, which the caller has found is not its own.
pub fn ensure_free(interface: &Interface) -> Result<()> {
    let Some((id, mode)) = interface.xdp else { return Ok(()) };
    let name = &interface.name;
    if let Some(instance) = pins::owner(interface.index) {
        bail!("{name} is already limited by instance \"{instance}\": stop that with {}", instance.command("detach"));
    }
    // Looking a program up by id takes CAP_SYS_ADMIN, which a service lacks.
    let info = aya::programs::loaded_programs().flatten().find(|info| info.id() == id);
    let program = info.as_ref().and_then(ProgramInfo::name_as_str);
    let way_out = match (program, mode) {
        (Some(program), _) if program.starts_with("ratelimit") => {
            "stop the ratelimit-user that runs unpinned or in a container".into()
        }
        (_, Mode::Generic) => format!("stop its owner, or run `ip link set dev {name} xdpgeneric off`"),
        _ => format!("stop its owner, or run `ip link set dev {name} xdp off`"),
    };
    let program = program.map_or(String::new(), |program| format!("{program:?} "));
    bail!("{name} already has the XDP program {program}(id {id}), which was left in place: {way_out}")
}
