//! The task that owns the ban table, and keeps the kernel, the gate and the fleet in step with it.
//!
//! A change takes effect first and is stored afterwards, so a full disk stops nothing.

mod edit;
mod fleet;
mod restore;
mod sync;

pub use self::sync::{BanSync, listing};
