//! One interface's counters.

use anyhow::Result;
use bytemuck::Zeroable;
use ratelimit_common::{
    Action, Reason, Verdict,
    layout::SLOTS,
    tally::{Count, Tally},
};

use super::{
    map::{Kind, Map},
    maps,
    pins::{self, Pins},
};

/// A tally of pin layout 1: 24 counts, then samplers.
type OldTally = [Count; 32];

/// By slot.
#[derive(Clone)]
pub struct Tallies {
    pub current: Map<u32, Tally>,
    /// What a program of layout 1 counted. It is added in and never copied, so no crash can lose or double a count.
    inherited: Option<Map<u32, OldTally>>,
}

impl Tallies {
    /// What is pinned for an interface, or else new ones.
    pub fn open(pins: Option<&Pins>, interface: &str) -> Result<Self> {
        let [current, old] = pins::tallies(interface);
        let has_old = pins.map(|pins| pins.get(&old)).transpose()?.flatten().is_some();
        Ok(Self {
            current: maps::plain(pins, &current, Kind::PerCpuArray, SLOTS as u32)?,
            inherited: has_old.then(|| maps::plain(pins, &old, Kind::PerCpuArray, SLOTS as u32)).transpose()?,
        })
    }

    pub fn pin_names(&self, interface: &str) -> impl Iterator<Item = String> + use<> {
        pins::tallies(interface).into_iter().take(1 + usize::from(self.inherited.is_some()))
    }

    pub fn pin(&self, pins: &Pins, interface: &str) -> Result<()> {
        let [current, old] = pins::tallies(interface);
        pins.put(&current, self.current.fd())?;
        self.inherited.iter().try_for_each(|inherited| pins.put(&old, inherited.fd()))
    }

    pub fn reset(&self, slot: u32) -> Result<()> {
        self.current.put(&slot, &vec![Tally::zeroed(); self.current.width()])?;
        Ok(self.inherited.iter().try_for_each(|map| map.put(&slot, &vec![OldTally::zeroed(); map.width()]))?)
    }

    /// Every counter of these slots that is not zero, summed over the CPUs. A frame that was answered counts as dropped.
    pub fn counts(&self, slots: impl IntoIterator<Item = u32>) -> Result<Vec<(Verdict, Count)>> {
        let mut counts = Vec::new();
        for slot in slots {
            let current = self.current.get(&slot)?.unwrap_or_default();
            let old = self.inherited.as_ref().map(|map| map.get(&slot)).transpose()?.flatten().unwrap_or_default();
            for reason in Reason::ALL {
                for verdict in [Action::Drop, Action::Pass].map(|action| Verdict { slot, reason, action }) {
                    let old = old_cell(verdict).into_iter().flat_map(|cell| old.iter().map(move |tally| tally[cell]));
                    let count: Count = current.iter().map(|tally| tally.get(verdict)).chain(old).sum();
                    counts.extend((count.packets != 0).then_some((verdict, count)));
                }
            }
        }
        Ok(counts)
    }
}

/// Layout 1 had eight reasons to pass, eight to refuse, and those eight again for dry runs.
fn old_cell(verdict: Verdict) -> Option<usize> {
    match (verdict.reason as usize, verdict.drops()) {
        (cell @ 0..8, false) | (cell @ 8..16, true) => Some(cell),
        (cell @ 8..16, false) => Some(cell + 8),
        (0..8, true) | (16.., _) => None,
    }
}
