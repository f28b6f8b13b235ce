//! The egress programs on the limiter's interfaces.

use std::{
    fmt,
    os::fd::{AsFd, OwnedFd},
};

use anyhow::{Context, Result};

use super::{
    clsact,
    network::Interface,
    pins::{self, Pins},
    sys,
};

/// Marks the error of an egress program that could not be loaded or attached.
#[derive(Debug)]
pub struct NoEgress(pub String);

impl fmt::Display for NoEgress {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "cannot watch what leaves {}", self.0)
    }
}

enum Hook {
    Link(OwnedFd),
    Filter { owns_qdisc: bool },
}

struct Egress {
    ifindex: u32,
    hook: Hook,
    /// None until this daemon has replaced an inherited one.
    program: Option<OwnedFd>,
}

impl Egress {
    fn attach(program: OwnedFd, ifindex: u32) -> Result<Self> {
        let hook = match sys::tcx_link_create(program.as_fd(), ifindex) {
            Ok(link) => Hook::Link(link),
            // The kernel knows no such link.
            Err(error) if error.raw_os_error() == Some(libc::EINVAL) => {
                Hook::Filter { owns_qdisc: clsact::attach(program.as_fd(), ifindex)? }
            }
            Err(error) => return Err(error.into()),
        };
        Ok(Self { ifindex, hook, program: Some(program) })
    }

    fn is_attached(&self) -> bool {
        match &self.hook {
            Hook::Link(link) => sys::link_target(link.as_fd()).is_ok_and(|(_, index)| index == self.ifindex),
            Hook::Filter { .. } => clsact::is_attached(self.ifindex),
        }
    }

    fn replace(&mut self, program: OwnedFd) -> Result<()> {
        match &mut self.hook {
            Hook::Link(link) if sys::link_update(link.as_fd(), program.as_fd()).is_ok() => {}
            Hook::Link(link) => *link = sys::tcx_link_create(program.as_fd(), self.ifindex)?,
            Hook::Filter { owns_qdisc } => *owns_qdisc |= clsact::attach(program.as_fd(), self.ifindex)?,
        }
        self.program = Some(program);
        Ok(())
    }

    /// A filter is held by no pin. Its program's pin tells `detach` to remove it.
    fn pin(&self) -> Option<(String, &OwnedFd)> {
        let (kind, fd) = match &self.hook {
            Hook::Link(link) => (pins::EGRESS, link),
            Hook::Filter { owns_qdisc } => (pins::FILTERS[usize::from(*owns_qdisc)], self.program.as_ref()?),
        };
        Some((format!("{kind}{}", self.ifindex), fd))
    }

    fn detach(&self) {
        match &self.hook {
            Hook::Link(link) => drop(sys::link_detach(link.as_fd())),
            Hook::Filter { owns_qdisc } => clsact::detach(self.ifindex, *owns_qdisc),
        }
    }
}

#[derive(Default)]
pub struct Egresses(Vec<Egress>);

impl Egresses {
    /// What an earlier daemon left.
    pub fn inherit(pins: &Pins, interfaces: &[Interface]) -> Result<Self> {
        let mut all = Vec::new();
        for ifindex in interfaces.iter().map(|interface| interface.index) {
            if let Some(link) = pins.get(&format!("{}{ifindex}", pins::EGRESS))? {
                all.push(Egress { ifindex, hook: Hook::Link(link), program: None });
            }
            for (kind, owns_qdisc) in pins::FILTERS.into_iter().zip([false, true]) {
                let program = pins.get(&format!("{kind}{ifindex}"))?;
                all.extend(program.map(|program| Egress {
                    ifindex,
                    hook: Hook::Filter { owns_qdisc },
                    program: Some(program),
                }));
            }
        }
        Ok(Self(all))
    }

    pub fn indexes(&self) -> Vec<u32> {
        self.0.iter().map(|egress| egress.ifindex).collect()
    }

    /// Replaces the interface's program, or gives it its first.
    pub fn put(&mut self, interface: &Interface, program: Result<OwnedFd>) -> Result<()> {
        let put =
            program.and_then(|program| match self.0.iter_mut().find(|egress| egress.ifindex == interface.index) {
                Some(egress) => egress.replace(program),
                None => Egress::attach(program, interface.index).map(|egress| self.0.push(egress)),
            });
        put.context(NoEgress(interface.name.clone()))
    }

    pub fn keep_only(&mut self, indexes: &[u32]) {
        self.0.extract_if(.., |egress| !indexes.contains(&egress.ifindex)).for_each(|egress| egress.detach());
    }

    /// Attaches again those that someone has detached. Says whether there were any.
    pub fn restore(&mut self) -> bool {
        let lost = self.0.iter_mut().filter(|egress| !egress.is_attached());
        lost.filter_map(|egress| egress.replace(egress.program.as_ref()?.try_clone().ok()?).ok()).count() > 0
    }

    pub fn pins(&self) -> impl Iterator<Item = (String, &OwnedFd)> {
        self.0.iter().filter_map(Egress::pin)
    }
}
