//! What the daemon does with the attacks that `policy::detection` finds: it tells of them, and stores them.

mod file;
mod hook;
mod status;

pub use self::{
    file::{AttackFile, BaselineFile},
    hook::Hook,
    status::{Status, log},
};
