//! Remembers sources that have no bucket, in 16 bits each: a fingerprint and a history.
//!
//! Every one is in a large table, until a later one takes its slot. Those that have repeated themselves are also
//! *invited*: they are in a small table, which first packets do not write and which fits the CPU's cache.
//!
//! CPUs write without a lock. A race can only lose a sighting, as the next forged source might have.

use core::cell::Cell;

use crate::Host;

/// A slot's lowest bits.
const HISTORY: u64 = 0xf;

/// Counts of packets. What is stored of them stops at four and at three.
#[derive(Clone, Copy)]
pub(super) struct History {
    pub seen: u64,
    /// Those that passed without a bucket.
    pub owed: u64,
}

#[inline(always)]
pub(super) fn history<'a>(host: impl Host<'a>, key: u64) -> Option<History> {
    Slot::invitation(host, key).history().or_else(|| Slot::sighting(host, key).history())
}

#[inline(always)]
pub(super) fn record<'a>(host: impl Host<'a>, key: u64, history: History) {
    Slot::sighting(host, key).record(history);
    if history.seen > 1 {
        Slot::invitation(host, key).record(history);
    }
}

#[inline(always)]
pub(super) fn forget<'a>(host: impl Host<'a>, key: u64) {
    Slot::sighting(host, key).clear();
    Slot::invitation(host, key).clear();
}

/// A source's place in one of the tables, whoever holds it now.
#[derive(Clone, Copy)]
pub(super) struct Slot<'a, T> {
    cell: &'a Cell<T>,
    key: u64,
}

impl<'a> Slot<'a, u16> {
    #[inline(always)]
    pub fn sighting(host: impl Host<'a>, key: u64) -> Self {
        Self { cell: host.sighting(key), key }
    }
}

/// Wider, since a stranger that is mistaken for a guest gets a bucket.
impl<'a> Slot<'a, u32> {
    #[inline(always)]
    pub fn invitation(host: impl Host<'a>, key: u64) -> Self {
        Self { cell: host.invitation(key), key }
    }
}

impl<T: Copy + Default + Into<u64> + TryFrom<u64>> Slot<'_, T> {
    #[inline(always)]
    fn fingerprint(self) -> u64 {
        // One of zero matches an empty slot, which is no likelier than that another matches a full one.
        self.key >> (64 - 8 * size_of::<T>()) & !HISTORY
    }

    /// None if the slot is not this source's.
    #[inline(always)]
    pub fn history(self) -> Option<History> {
        let history = self.cell.get().into() ^ self.fingerprint();
        (history <= HISTORY).then_some(History { seen: (history & 3) + 1, owed: history >> 2 })
    }

    #[inline(always)]
    pub fn record(self, History { seen, owed }: History) {
        self.cell.set(T::try_from(self.fingerprint() | owed.min(3) << 2 | (seen - 1).min(3)).unwrap_or_default());
    }

    #[inline(always)]
    fn clear(self) {
        if self.history().is_some() {
            self.cell.set(T::default());
        }
    }
}
