//! The XDP program in the kernel: its maps, pins and links. The only module with aya or `unsafe`.

mod bans;
mod data_path;
mod fleet;
mod limiter;
mod link;
mod map;
mod maps;
pub mod network;
mod overrides;
mod pins;
mod program;
mod requirements;
mod simulation;
mod sources;
pub mod ssh;
mod sys;
mod tallies;

use rustix::time::{ClockId, Timespec, clock_getres, clock_gettime};

pub use self::{
    bans::Bans,
    limiter::{Limiter, Setup},
    overrides::Overrides,
    pins::{attached_links, remove_pins},
    requirements::check_host,
    simulation::Simulation,
    sys::{release_free_memory, test_run},
};

fn nanos(time: Timespec) -> u64 {
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}

/// The clock that the XDP program reads.
pub fn now() -> u64 {
    nanos(clock_gettime(ClockId::Monotonic))
}

fn tick_ns() -> u64 {
    nanos(clock_getres(ClockId::MonotonicCoarse))
}
