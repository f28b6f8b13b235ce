//! The task that owns the ban table, and keeps the kernel, the gate and the fleet in step with it.
//!
//! A change takes effect first and is stored afterwards, so a full disk stops nothing.

mod crowdsec;
mod edit;
mod files;
mod fleet;
mod restore;
mod sync;

pub use self::{
    files::BanFile,
    sync::{BanSync, listing},
};
