//! The time, without reading the clock for every packet.

use crate::{Host, Path};

/// Set in `State::tick` during a capture.
const CAPTURING: u64 = 1 << 63;

/// A reading of the fine clock from earlier in this tick.
#[derive(Clone, Copy, Debug)]
pub struct Now {
    /// Never later than the true time.
    pub earliest: u64,
}

impl Now {
    /// The first packet of a tick reads the fine clock, on the full path.
    #[inline(always)]
    pub fn read<'a>(host: impl Host<'a>, path: Path) -> Option<Self> {
        let state = host.state();
        let mut tick = host.tick();
        if state.tick.get() == tick {
            return Some(Self::of_last_tick(host));
        }
        path.full()?;
        // No tick looks like this, so all frames take the full path, and the short one need not ask about captures.
        if state.tick_time.get() < host.cache().controls.capture_until.get() {
            tick |= CAPTURING;
        }
        if state.tick.get() != tick {
            // The time goes first: a CPU that sees the new tick must not pair it with the old time.
            state.tick_time.set(host.clock());
            state.tick.set(tick);
        }
        Some(Self::of_last_tick(host))
    }

    #[inline(always)]
    pub fn is_capturing<'a>(host: impl Host<'a>) -> bool {
        host.state().tick.get() & CAPTURING != 0
    }

    /// For a packet that has been through [`Self::read`].
    #[inline(always)]
    pub fn of_last_tick<'a>(host: impl Host<'a>) -> Self {
        Self { earliest: host.state().tick_time.get() }
    }

    /// Not earlier than the true time, unless the kernel's tick runs late.
    #[inline(always)]
    pub fn latest<'a>(self, host: impl Host<'a>) -> u64 {
        self.earliest + host.config().tick_slack_ns
    }

    /// Reads the fine clock only when the tick leaves the answer open.
    #[inline(always)]
    pub fn is_before<'a>(self, host: impl Host<'a>, time: u64) -> bool {
        self.latest(host) < time || (self.earliest < time && host.clock() < time)
    }
}
